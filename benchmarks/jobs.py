"""Runs commands in parallel against one deadline, so that none can hide another's result."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, NoReturn

_INTERRUPT_TIMEOUT_SECONDS = 3  # for a command to print its summary

_running: set[int] = set()  # process groups


class Outcome(NamedTuple):
    name: str
    status: str  # "passed", "FAILED" or "OUT OF TIME"
    seconds: float
    output: str


def run_commands(commands: Mapping[str, Sequence[object]], deadline: float, workers: int) -> list[Outcome]:
    """`deadline` is a reading of `time.monotonic`. Commands start in order."""

    def run_command(name: str) -> Outcome:
        start = time.monotonic()
        status, output = _run_until(deadline, [str(argument) for argument in commands[name]])
        outcome = Outcome(name, status, time.monotonic() - start, output)
        print(f"{status:<12}{outcome.seconds:5.0f} s  {name}", flush=True)
        return outcome

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(run_command, commands))


def kill_all_and_exit(status: int) -> NoReturn:
    """A signal to this process does not reach the commands' groups, which would go on using the GPU."""
    for group in list(_running):
        _kill_group(group)
    os._exit(status)  # or other threads would start the remaining commands


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _run_until(deadline: float, command: list[str]) -> tuple[str, str]:
    if time.monotonic() >= deadline:
        return "OUT OF TIME", ""
    try:
        process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            stdin=subprocess.DEVNULL,
            process_group=0,
        )
    except OSError as error:
        return "FAILED", str(error)
    _running.add(process.pid)
    try:
        output, _ = process.communicate(timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest prints its failures only when it stops
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_INTERRUPT_TIMEOUT_SECONDS)
        _kill_group(process.pid)  # with its compilers and workers, which hold the pipe
        return "OUT OF TIME", process.communicate()[0]
    finally:
        _running.discard(process.pid)
    return "FAILED" if process.returncode else "passed", output
