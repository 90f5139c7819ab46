"""Run `-m MODULE ...` or `SCRIPT ...` as Python would, over the stub driver.

Kernels are compiled for an H100 and launched, but compute nothing, so no result is checked. All work stays in
this process, whose time is therefore that of one core.
"""

import os
import runpy
import sys
from typing import Any
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it when it is imported

import stub_driver
from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers._testing import harness
from sublayers._tools import workers
from sublayers._tools.bench import runner


def run_in_process(function: Any, tasks: Any, jobs: int, needs_restart: Any) -> Any:
    return ((task, function(task)) for task in tasks)


with (
    stub_driver.activate(
        KNOWN_GPUS[90]._replace(num_sms=3)
    ),  # or a case that fills the GPU would fill the CPU
    mock.patch.object(harness, "KNOWN_GPUS", {}),
    mock.patch.object(harness, "check_accuracy", return_value=0.0),
    mock.patch.object(runner, "assert_close"),
    mock.patch.object(workers, "run_tasks", run_in_process),
):
    as_module = sys.argv[1] == "-m"
    sys.argv = sys.argv[1 + as_module :]
    try:
        (runpy.run_module if as_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    finally:
        print(f"The stub driver took {stub_driver.get_launch_count()} launches.", file=sys.stderr)
