"""Time sublayers beside eager PyTorch, torch.compile and installed baselines."""

import argparse
import importlib.util
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from ..._testing.opinfo import get_float_tensors
from ..bench import results, table
from ..bench.case import Case
from ..bench.cases import SHAPE_FORMATS, get_all_cases, make_case
from ..bench.memory import get_total_bytes
from ..bench.results import Row
from ..bench.runner import get_default_dtypes, measure_case
from ..bench.wide import get_wide_cases
from ..options import DTYPES, UsageError, check_minimums
from .info import NO_GPU_NOTICE, get_default_device, get_environment
from .output import Output, redirect_messages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, description in (
        ("--op", "only this function"),
        ("--case", "a listed case, or any shape, such as 4096x1024x2816"),
        ("--implementation", "only this implementation"),
    ):
        parser.add_argument(flag, action="append", default=[], help=f"{description}; may be repeated")
    parser.add_argument(
        "--dtype",
        action="append",
        choices=DTYPES,
        help="may be repeated (default: bfloat16 on a GPU, float32 on a CPU)",
    )
    parser.add_argument(
        "--wide",
        action="store_true",
        help="use the list of few tokens, ragged batches and whole models, in several dtypes",
    )
    parser.add_argument("--candidates", action="store_true", help="also time each candidate of sublayers")
    parser.add_argument("--runs", type=int, default=30, help="timed runs for each measurement (default: 30)")
    parser.add_argument("--list", action="store_true", help="list the cases, and time nothing")
    parser.add_argument(
        "--json", metavar="FILE", help="write the results here as well; - is the standard output"
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw time and memory against size: .png, .svg or .pdf"
    )
    parser.add_argument(
        "--from", type=Path, dest="stored", metavar="FILE", help="show stored results, and time nothing"
    )
    parser.epilog = "Shapes: " + "; ".join(
        f"{op} {shape_format}" for op, shape_format in SHAPE_FORMATS.items()
    )


def run(options: argparse.Namespace) -> int:
    check_minimums(options, runs=2)
    json_file = None if options.json is None else Output("--json", options.json)
    plot_file = None if options.plot is None else _make_plot_output(options.plot, json_file)
    source: Iterable[Row]
    if options.stored:
        _check_stored_options(options, json_file, plot_file)
        environment, source = _load_rows(options)
    else:
        environment, cases = get_environment(), _select_cases(options, get_default_device())
        if options.list:
            for case in cases:
                print(case.op, case.sample.name, " ".join(case.implementations), sep="\t")
            return 0
        source = _measure_cases(cases, options, get_default_device())

    rows: list[Row] = []

    def collect_rows(source: Iterable[Row]) -> Iterator[Row]:
        for row in source:
            rows.append(row)
            if json_file and not json_file.is_stream and not options.stored:  # a killed run keeps its rows
                json_file.write_json(results.make_document(environment, rows))
            yield row

    try:
        with redirect_messages(json_file, plot_file):
            _print_rows(collect_rows(source), environment)
    finally:
        rows = list(source) if options.stored else rows  # all of them, even if printing failed
        if json_file and rows:
            json_file.write_json(results.make_document(environment, rows))
    if plot_file:
        _write_plot(rows, environment, plot_file)
    return int(any("error" in row and row["implementation"].startswith("sublayers") for row in rows))


def _measure_cases(cases: list[Case], options: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    for case in cases:
        for dtype in _get_dtypes(case, options, device):
            yield from measure_case(
                case, device, options.runs, options.implementation, options.candidates, dtype
            )


def _get_dtypes(case: Case, options: argparse.Namespace, device: torch.device) -> list[torch.dtype]:
    return [DTYPES[name] for name in dict.fromkeys(options.dtype or ())] or [
        *get_default_dtypes(case, device)
    ]


def _print_rows(rows: Iterable[Row], environment: Row) -> None:
    print(environment.get("gpu") or NO_GPU_NOTICE, flush=True)
    for names, case_rows in itertools.groupby(rows, lambda row: (row["op"], row["case"], row.get("dtype"))):
        print(f"\n{' '.join(filter(None, names))}" + ("" if environment.get("gpu") else " (CPU)"), flush=True)
        for _, group in itertools.groupby(case_rows, lambda row: row["direction"]):
            print(*table.format_rows(list(group)), sep="\n", flush=True)


def _check_choices(flag: str, values: Iterable[str], choices: list[str]) -> None:
    for value in values:
        if value not in choices:
            raise UsageError(f"--{flag} must be one of {', '.join(dict.fromkeys(choices))}, got {value!r}")


def get_case_lists(is_wide: bool, device: torch.device) -> tuple[list[Case], list[Case]]:
    """The listed cases for `device`, and those for the other kind of device."""
    get_cases = get_wide_cases if is_wide else get_all_cases
    return get_cases(device.type == "cpu"), get_cases(device.type != "cpu")


def _select_cases(options: argparse.Namespace, device: torch.device) -> list[Case]:
    defaults, others = get_case_lists(options.wide, device)
    _check_choices("op", options.op, [case.op for case in defaults])
    ops = list(dict.fromkeys(options.op or [case.op for case in defaults]))
    defaults, others = ([case for case in cases if case.op in ops] for cases in (defaults, others))
    cases = [
        case for name in dict.fromkeys(options.case) for case in find_cases(name, ops, defaults, others)
    ] or defaults
    _check_choices(
        "implementation", options.implementation, [name for case in cases for name in case.implementations]
    )
    for case in cases if options.case else ():
        _check_memory(case, max(dtype.itemsize for dtype in _get_dtypes(case, options, device)), device)
    return cases


def find_cases(name: str, ops: list[str], defaults: list[Case], others: list[Case]) -> list[Case]:
    """The listed cases of that name, or else a case for each op whose shape format it matches."""
    for cases in (defaults, others):
        if matches := [case for case in cases if case.sample.name == name]:
            return matches
    try:
        matches = [case for op in ops if (case := make_case(op, name))]
    except ValueError as error:
        raise UsageError(f"--case {name}: {error}") from None
    if not matches:
        listed = ", ".join(dict.fromkeys(case.sample.name for case in defaults))
        shapes = "".join(f", or {SHAPE_FORMATS[op]} for {op}" for op in ops if op in SHAPE_FORMATS)
        raise UsageError(
            f"--case must be one of {listed}{shapes}{', with positive sizes' * bool(shapes)}; got {name!r}"
        )
    return matches


def _check_memory(case: Case, itemsize: int, device: torch.device) -> None:
    try:
        num_elements = sum(
            tensor.numel() for tensor in get_float_tensors(case.sample.make_arguments("meta")).values()
        )
    except RuntimeError:  # its size overflows 64 bits
        num_elements = 2**63
    # The inputs, and their gradients from the implementation that is checked and from the first.
    if (min_bytes := 3 * num_elements * itemsize) > get_total_bytes(device):
        raise UsageError(
            f"--case {case.sample.name} needs at least {min_bytes / 2**30:,.0f} GiB for {case.op}, "
            f"and {device} has {get_total_bytes(device) / 2**30:.0f}"
        )


def _check_stored_options(
    options: argparse.Namespace, json_file: Output | None, plot_file: Output | None
) -> None:
    for flag, output in (("--json", json_file), ("--plot", plot_file)):
        if output and output.overwrites(options.stored):
            raise UsageError(
                f"{flag} {output.name!r} would overwrite the file that --from reads: name another file"
            )
    for flag in ("list", "candidates"):
        if getattr(options, flag):
            raise UsageError(f"--{flag} does not apply to --from, which shows stored results")


def _load_rows(options: argparse.Namespace) -> tuple[Row, list[Row]]:
    try:
        environment, rows = results.load_results(options.stored)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--from must name a file that --json wrote, got {str(options.stored)!r}: {error}"
        ) from None
    for field in ("op", "case", "dtype", "implementation"):
        if selected := getattr(options, field):
            _check_choices(field, selected, [row[field] for row in rows if field in row])
            rows = [row for row in rows if row.get(field) in selected]
    # The file lists the unmeasured rows separately.
    return environment, [
        row
        for group in results.group_rows(rows, "op", "case", "dtype", "direction").values()
        for row in group
    ]


def _make_plot_output(name: str, json_file: Output | None) -> Output:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs Matplotlib: pip install matplotlib")
    from ..bench import plot

    output = Output("--plot", name)
    if _get_image_format(output) not in plot.get_image_formats():
        raise UsageError(f"--plot must end in one of .{', .'.join(plot.get_image_formats())}, got {name!r}")
    if json_file and output.is_same_file(json_file):
        raise UsageError(f"--plot and --json must name two files, got {name!r} for both")
    return output


def _get_image_format(output: Output) -> str:
    return Path(output.name).suffix[1:].lower() or "png"


def _write_plot(rows: list[Row], environment: Row, output: Output) -> None:
    from ..bench import plot

    if not any(map(results.is_measured, rows)):
        raise UsageError("--plot has nothing to draw, since nothing was measured")
    output.write(plot.render_image(rows, environment.get("gpu") or NO_GPU_NOTICE, _get_image_format(output)))
