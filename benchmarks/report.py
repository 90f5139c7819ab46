"""Write the timing tables and plots of docs/performance.md from benchmarks/results/."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from sublayers._tools.bench.results import Comparison, Row, group_rows, make_comparisons
from sublayers._tools.bench.table import format_markdown

ROOT = Path(__file__).resolve().parent.parent


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(format_markdown(header, rows))


def format_timing_row(compared: Comparison) -> list[str]:
    def format_speedup(other: Row | None) -> str:
        if other is None or (ratio := compared.get_speedup(other)) is None:
            return ""
        loss = ratio < 1 and other is not compared.bound
        return f"{'**' * loss}{ratio:.2f}x{'**' * loss} ({other['implementation']})"

    default, eager = compared.default, compared.eager
    return [
        compared.label,
        f"{default['median_ms']:.3f} ± {default['spread_ms'] / 2:.3f}",
        *map(format_speedup, (eager, compared.baseline, compared.bound)),
        f"{default['median_ms'] / default['floor_ms']:.2f}x" if "floor_ms" in default else "",
        " / ".join(f"{row['peak_bytes'] / 1e6:.0f}" for row in (default, eager) if row),
    ]


def plot_speedups(compared: Sequence[Comparison], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(compared)), layout="constrained")
    axes = figure.subplots()
    for shift, name in ((-0.2, "eager"), (0.2, "baseline")):
        ratios = [each.get_speedup(getattr(each, name)) or 1 for each in compared]
        positions = [index + shift for index in range(len(compared))]
        axes.barh(positions, [ratio - 1 for ratio in ratios], 0.4, left=1, label=f"against the best {name}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(compared)), [each.label for each in compared], fontsize=7)
    axes.set(xscale="log", xlabel="speed-up; left of 1 is a loss", title=title, ylim=(len(compared), -1))
    axes.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def select_complete_rows(runs: Iterable[Row]) -> list[Row]:
    """The rows of each case and direction, from the stage that timed it beside the most baselines."""
    selected: dict[tuple[object, ...], list[Row]] = {}
    for run in runs:
        for names, rows in group_rows(run["rows"], "op", "case", "dtype", "direction").items():
            selected[names] = max(
                selected.get(names, []), rows, key=lambda rows: sum("candidate" not in row for row in rows)
            )
    return [row for rows in selected.values() for row in rows]


def format_model_row(compared: Row) -> list[str]:
    setup, original, patched = (compared[key] for key in ("setup", "original", "patched"))
    mode = "generate" if setup["new_tokens"] else "checkpointing" if setup["checkpointing"] else "training"
    mode += f", LoRA of rank {setup['lora']}" if setup.get("lora") else ""
    return [
        f"{compared['model']}, {mode}, {' x '.join(map(str, setup['input_shape']))}",
        f"{patched['median_ms']:.1f} / {original['median_ms']:.1f}",
        f"{patched['peak_bytes'] / 1e6:.0f} / {original['peak_bytes'] / 1e6:.0f}",
    ]


def format_timings(results: Path, docs: Path) -> str:
    sections = []
    for directory in sorted({file.parent for file in results.glob("*/*.json")}):
        runs = [json.loads(file.read_text()) for file in sorted(directory.glob("*.json"))]
        runs = [run for run in runs if "rows" in run]
        if not (compared := list(make_comparisons(select_complete_rows(runs)))):
            continue
        environment = runs[0]["environment"]
        models = [format_model_row(each) for run in runs for each in run.get("comparisons", ())]
        hardware = environment["gpu"] or "CPU"
        plot_speedups(compared, hardware, docs / "plots" / f"{directory.name}.png")
        header = ["Case", "ms", "Eager", "Best baseline", "Bound", "Roofline", "Peak MB, fused / eager"]
        failed = [row for run in runs for row in run["unmeasured"] if "error" in row]
        sections += [
            f"### {hardware}",
            f"torch {environment['torch']}, Triton {environment.get('triton')}. Losses are in bold.",
            format_table(header, map(format_timing_row, compared)),
            *[format_table(["Model", "ms, patched / original", "Peak MB, patched / original"], models)]
            * bool(models),
            *(
                f"Failed: {row['op']} {row['case']} {row['direction']} {row['implementation']}."
                for row in failed
            ),
            f"![Speed-ups on the {hardware}](plots/{directory.name}.png)",
        ]
    return "\n\n".join(sections) or "No run on a GPU is recorded, so no target has been measured."


def render_page(results: Path, docs: Path) -> str:
    """The text of performance.md, with its marked section regenerated."""
    start, end = "<!-- timed -->", "<!-- /timed -->"
    before, after = re.split(f"(?s){start}.*{end}", (docs / "performance.md").read_text())
    return f"{before}{start}\n{format_timings(results, docs)}\n{end}{after}"


if __name__ == "__main__":
    (ROOT / "docs/performance.md").write_text(render_page(ROOT / "benchmarks/results", ROOT / "docs"))
