"""Compare every kernel with float64, on this GPU or else in Triton's interpreter."""

import argparse
import collections
import importlib.util
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import torch

from ..._runtime.dispatch import backends
from ..._testing.registry import OPINFOS
from .. import checking, diagnosis, workers
from ..bench.memory import get_total_bytes
from ..checking import Outcome, Task
from ..options import UsageError, check_minimums
from .info import get_default_device, get_environment

_JOB_BYTES = 3 * 2**30  # the GPU memory and the host memory that a process may use
_MIN_TASKS_PER_JOB = 8  # fewer would not amortise a process's start-up in the interpreter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", action="append", choices=OPINFOS, help="only this function; may be repeated")
    parser.add_argument("--backend", choices=("triton", "cuda"), help="only this backend")
    parser.add_argument("--thorough", action="store_true", help="every sample with every candidate and dtype")
    parser.add_argument("--jobs", type=int, help="processes at once (default: as cores and memory allow)")
    parser.add_argument(
        "--repeats",
        type=int,
        help="runs of each case that fills the GPU; 0 leaves them out (default: 20, or 2 in the interpreter)",
    )


def run(options: argparse.Namespace) -> int:
    check_minimums(options, jobs=1, repeats=0)
    device = get_default_device()
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type == "cpu" and not is_interpreted and backends.get_unsupported_reason("triton", device):
        if importlib.util.find_spec("numpy") is None:
            raise UsageError("there is no GPU, and Triton's interpreter needs NumPy: pip install numpy")
        # Triton reads this when it is imported, and importing torch's FLOP counter has done that.
        return subprocess.call(
            sys.orig_argv, executable=sys.executable, env=os.environ | {"TRITON_INTERPRET": "1"}
        )

    print(f"Checking on {get_environment()['gpu'] or 'the CPU, in the Triton interpreter'}.", flush=True)
    tasks, start = _make_tasks(options, device), time.monotonic()
    jobs = max(min(options.jobs or _get_default_jobs(device, len(tasks)), len(tasks)), 1)
    print(f"{len(tasks)} cases, {jobs} at a time.", flush=True)
    passed: collections.Counter[bool] = collections.Counter()
    for num_done, (task, (status, detail)) in enumerate(_run_tasks(tasks, jobs), 1):
        passed[status == "ok"] += 1
        progress = f"[{num_done}/{len(tasks)}, {time.monotonic() - start:.0f} s]"
        print(f"{'ok' if status == 'ok' else 'FAIL':<6}{task}: {detail}  {progress}", flush=True)
    if passed[False] and device.type == "cuda":
        for message in diagnosis.find_triton_setup_errors():
            print(f"A likely cause: {message}.")
    print(f"{passed[True]} passed, {passed[False]} failed")
    return 0 if tasks and not passed[False] else 1


def _make_tasks(options: argparse.Namespace, device: torch.device) -> list[Task]:
    repeats = (20 if device.type == "cuda" else 2) if options.repeats is None else options.repeats
    queues = []
    for backend in [options.backend] if options.backend else ["triton", "cuda"]:
        if reason := backends.get_unsupported_reason(backend, device):
            print(f"Not checked: the {backend} backend, because {reason}.")
            continue
        for op in dict.fromkeys(options.op or OPINFOS):
            if backend in OPINFOS[op].backends:
                queues.append(list(checking.make_tasks(op, backend, device, options.thorough, repeats)))
    # Interleaved: an op's neighbouring tasks share kernels, which two processes would both compile.
    return [task for group in itertools.zip_longest(*queues) for task in group if task]


def _get_default_jobs(device: torch.device, tasks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    jobs = min(cores, 16, get_total_bytes(torch.device("cpu")) // _JOB_BYTES)
    if device.type == "cuda":
        return min(jobs, torch.cuda.mem_get_info(device)[0] // _JOB_BYTES)
    return min(jobs, tasks // _MIN_TASKS_PER_JOB)


def _run_tasks(tasks: list[Task], jobs: int) -> Iterator[tuple[Task, Outcome]]:
    out_of_memory = []
    for task, outcome in workers.run_tasks(
        checking.run_task, tasks, jobs, needs_restart=_needs_worker_restart
    ):
        if outcome and outcome.status == "out of memory" and jobs > 1:
            out_of_memory.append(task)
        else:
            yield task, outcome or Outcome("FAIL", "its process died")
    for task in out_of_memory:  # retried alone
        yield task, checking.run_task(task)


def _needs_worker_restart(outcome: Outcome) -> bool:
    """After an illegal access, all CUDA work in a process fails. PyTorch and Triton both say "CUDA"."""
    return outcome.status == "FAIL" and "cuda" in outcome.detail.lower()
