"""`sublayers bench` for many cases at once. Processes compile in parallel, and lock the GPU to measure."""

import argparse
import collections
import contextlib
import functools
import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

import gpu_lock
from sublayers._tools import workers
from sublayers._tools.bench import results, table
from sublayers._tools.bench.case import DIRECTIONS, Case
from sublayers._tools.bench.results import Row
from sublayers._tools.bench.runner import get_default_dtypes, measure_case
from sublayers._tools.cli.bench import find_cases, get_case_lists
from sublayers._tools.cli.info import get_default_device, get_environment
from sublayers._tools.cli.output import Output
from sublayers._tools.options import DTYPES

_PROFILED_RUNS = 3
# By op or by implementation. They are imported before the lock is acquired, since that takes seconds.
_SLOW_IMPORTS = {
    "timm": "timm",
    "transformers": "transformers.modeling_utils",
    "peft": "peft",
    "liger": "liger_kernel.transformers",
    "torchao": "torchao.float8",
    "quack": "quack.mlp",
    "sonicmoe": "sonicmoe",
    "cudnn": "cudnn",
}


class Task(NamedTuple):
    op: str
    case: str
    dtype: str
    direction: str
    implementations: tuple[str, ...]


def find_case(op: str, name: str, is_wide: bool) -> Case:
    lists = get_case_lists(is_wide, get_default_device())
    return find_cases(name, [op], *([case for case in cases if case.op == op] for cases in lists))[0]


def make_tasks(case: Case, options: argparse.Namespace) -> Iterator[Task]:
    """sublayers shares a task with the reference. Each other baseline has its own, where it fails alone."""
    names = [name for name in case.implementations if name in (options.implementation or [name])]
    pair = tuple(name for name in names if name in (next(iter(case.implementations)), "sublayers"))
    groups = [group for group in (pair, *((name,) for name in names if name not in pair)) if group]
    defaults = [str(dtype).removeprefix("torch.") for dtype in get_default_dtypes(case, get_default_device())]
    for dtype, direction, group in itertools.product(options.dtype or defaults, case.directions, groups):
        if len(case.directions) == 1 or direction in (options.direction or DIRECTIONS):
            yield Task(case.op, case.sample.name, dtype, direction, group)


def profile_kernels(step: Callable[[], object]) -> Row:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_RUNS):
            step()
        torch.cuda.synchronize()
    microseconds: dict[str, float] = collections.defaultdict(float)
    assert profiler.profiler is not None
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            microseconds[event.name()[:100]] += event.duration_ns() / 1e3 / _PROFILED_RUNS
    return {"kernels_us": {name: round(total, 1) for name, total in microseconds.items()}}


def measure_task(options: argparse.Namespace, lock_path: Path, task: Task) -> Iterator[Row]:
    lock = gpu_lock.get_gpu_lock(lock_path, options.lock_timeout)
    case = find_case(task.op, task.case, options.wide)._replace(directions=(task.direction,))
    for name in _SLOW_IMPORTS.keys() & {name.partition("-")[0] for name in (task.op, *task.implementations)}:
        with contextlib.suppress(ImportError):
            importlib.import_module(_SLOW_IMPORTS[name])
    candidates = options.candidates and "sublayers" in task.implementations
    settings = options.runs, task.implementations, candidates, DTYPES[task.dtype]
    with lock.hold():
        yield from measure_case(
            case, get_default_device(), *settings, profile_kernels if options.profile else None
        )


def try_measure_task(options: argparse.Namespace, lock_path: Path, task: Task) -> list[Row]:
    rows: list[Row] = []
    try:
        rows.extend(measure_task(options, lock_path, task))  # keeps the rows before a failure
    except Exception as error:  # after an illegal access, even releasing the lock fails
        rows.append(make_error_row(task, f"{type(error).__name__}: {error}"[:1000]))
    return rows


def make_error_row(task: Task, error: str) -> Row:
    names = {field: value for field, value in task._asdict().items() if field != "implementations"}
    return names | {"implementation": task.implementations[-1], "error": error}


def needs_worker_restart(rows: list[Row]) -> bool:
    """After an illegal access, all CUDA work in a process fails. PyTorch and Triton both say "CUDA"."""
    return any("cuda" in row.get("error", "").lower() for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="OP:CASE")
    parser.add_argument("--json", type=Path, required=True, help="rewritten after each case")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--implementation", action="append", default=[])
    parser.add_argument("--direction", action="append", choices=DIRECTIONS, help="of cases that have both")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--wide", action="store_true", help="take the cases from the list of bench --wide")
    parser.add_argument("--lock-timeout", type=float, help="seconds for which one process may hold the GPU")
    parser.add_argument("--candidates", action="store_true")
    parser.add_argument("--profile", action="store_true", help="add each kernel's time; slows later launches")
    options = parser.parse_args()
    # The jobs fill the cores, and share what a baseline's autotuner finds.
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TRITON_CACHE_AUTOTUNING": "1"}
    cases = [find_case(op, name, options.wide) for op, name in (each.split(":", 1) for each in options.cases)]
    tasks = [task for case in cases for task in make_tasks(case, options)]
    # If time runs out, the rows of sublayers exist, and those of training first.
    queue = sorted(
        tasks, key=lambda task: ("sublayers" not in task.implementations, task.direction != "train")
    )
    environment, start, completed = get_environment(), time.monotonic(), {}
    with gpu_lock.create_lock_file() as lock:
        work = functools.partial(try_measure_task, options, lock)
        for task, rows in workers.run_tasks(work, queue, min(options.jobs, len(tasks)), needs_worker_restart):
            completed[task] = (
                [make_error_row(task, "its process died, or exceeded --lock-timeout")]
                if rows is None
                else rows
            )
            ordered = [row for each in tasks for row in completed.get(each, ())]
            Output("--json", str(options.json)).write_json(results.make_document(environment, ordered))
            print(*task, f"[{len(completed)}/{len(tasks)}, {time.monotonic() - start:.0f} s]", flush=True)
    failed = [row for rows in completed.values() for row in rows if "error" in row]
    for row in failed:
        print(row["op"], row["case"], *table.format_rows([row]))
    return int(any(row["implementation"].startswith("sublayers") for row in failed))


if __name__ == "__main__":
    sys.exit(main())
