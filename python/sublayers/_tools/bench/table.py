"""Text tables: the one that `bench` prints for a case and direction, and Markdown."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from .results import Row, get_fastest_by_kind, get_kind, is_measured


def format_rows(rows: list[Row]) -> Iterator[str]:
    """Each row's metrics, and its speed-ups over the fastest eager variant and the fastest other baseline."""
    fastest = get_fastest_by_kind(rows)
    baselines = [fastest[name] for name in ("eager", "baseline") if name in fastest]
    width = max(20, *(len(row["implementation"]) + 1 for row in rows))
    for row in rows:
        metrics = _format_metrics(row, baselines)
        yield f"  {row['direction']:<9}{row['implementation']:<{width}}{metrics}".rstrip()


def _format_metrics(row: Row, baselines: list[Row]) -> str:
    if not is_measured(row):
        return f"FAILED: {row['error']}" if "error" in row else f"skipped: {row.get('skipped')}"
    median, spread, peak = row["median_ms"], row["spread_ms"], row["peak_bytes"] / 2**20
    cells = [f"{median:9.3f} ms", f"spread {spread:7.3f} ms", f"peak {peak:9.1f} MiB"]
    if get_kind(row["implementation"]) != "bound" and median:
        cells += [
            f"{other['median_ms'] / median:5.2f}x as fast as {other['implementation']}" for other in baselines
        ]
    if row.get("floor_ms"):
        cells.append(f"{median / row['floor_ms']:.2f}x the floor of {row['floor_ms']:.3f} ms")
    if "wall_ms" in row:
        cells.append(f"wall {row['wall_ms']:.3f} ms")
    if "selections" in row:
        cells.append(f"ran {format_candidates(row)}")
    return "   ".join(cells)


def format_candidates(row: Row) -> str:
    return ", ".join(dict.fromkeys(each["candidate"] for each in row["selections"])) or "no op"


def format_markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """The lines of a Markdown table. `rows` is consumed lazily."""
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        yield f"| {' | '.join(map(str, cells))} |"


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in format_markdown(header, rows):
        print(line, flush=True)
