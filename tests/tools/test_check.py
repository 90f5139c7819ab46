"""`python -m sublayers check` and `info`."""

import itertools
import os
import re
import signal
import sysconfig

import pytest
import torch
import triton

from environment import DEVICE, assert_success, run_python
from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers._testing import harness
from sublayers._testing.registry import OPINFOS
from sublayers._tools import checking, diagnosis, workers
from sublayers._tools.bench.cases import make_case
from sublayers.triton_kernels.glu import gate as kernels

GLU = ("check", "--op", "glu", "--backend", "triton")


def test_bad_arguments(get_usage_error):
    assert "invalid choice: 'swiglu'" in get_usage_error("check", "--op", "swiglu")
    assert "--jobs must be at least 1, got 0" in get_usage_error("check", "--jobs", 0)
    assert "--repeats must be at least 0, got -1" in get_usage_error("check", "--repeats", -1)
    assert "required: command" in get_usage_error()


def test_check_fails_on_a_wrong_kernel_and_goes_on(main, monkeypatch, capsys):
    launch = kernels.launch

    def launch_swapped(*args, gate, up, grad, **rest):
        gate, up = (up, gate) if grad is None else (gate, up)
        launch(*args, gate=gate, up=up, grad=grad, **rest)

    monkeypatch.setattr(kernels, "launch", launch_swapped)
    assert main(*GLU, "--jobs", 1) == 1
    output = capsys.readouterr().out
    assert "FAIL  glu basic bfloat16 triton/gate: Mismatch" in output
    assert "ok    glu identity-one-column" in output


def test_two_processes_run_each_case_once_and_show_progress(main, capsys):
    assert main(*GLU, "--jobs", 2, "--repeats", 3) == 0
    lines = re.findall(r"^ok +(.+): .* \[(\d+)/(\d+), \d+ s\]$", capsys.readouterr().out, re.MULTILINE)
    expected = [str(task) for task in checking.make_tasks("glu", "triton", DEVICE, False, 3)]
    assert sorted(label for label, _, _ in lines) == sorted(expected)
    assert [(int(done), int(total)) for _, done, total in lines] == [
        (index + 1, len(expected)) for index in range(len(expected))
    ]
    assert "(full GPU, 3 times)" in expected[-1]


def test_a_crashed_or_failed_worker_is_replaced():
    signals = [signal.SIGKILL, signal.SIGKILL, signal.SIGKILL]
    assert list(workers.run_tasks(signal.raise_signal, signals, 2, bool)) == 3 * [(signal.SIGKILL, None)]
    for needs_restart, processes in ((True, {5}), (False, {1, 2})):
        ran = workers.run_tasks(
            os.readlink, 5 * ["/proc/self"], 2, lambda _, needs_restart=needs_restart: needs_restart
        )
        assert len({process for _, process in ran}) in processes


def test_a_result_that_goes_wrong_in_a_later_run_fails(monkeypatch):
    run, count = harness.run_pair, itertools.count(1)

    def run_with_race(*arguments):
        results = run(*arguments)
        if next(count) == 4:
            results["up"][17] = 0
        return results

    monkeypatch.setattr(harness, "run_pair", run_with_race)
    *_, task = checking.make_tasks("glu", "triton", DEVICE, False, 5)
    status, detail = checking.run_task(task)
    assert status == "FAIL"
    assert "correct in run 1 but not in run 4, possibly from a race: up:" in detail


@pytest.mark.parametrize("op", OPINFOS)
def test_every_op_has_a_case_that_fills_the_gpu(op):
    for gpu in KNOWN_GPUS.values():
        output = OPINFOS[op].function(
            **make_case(op, checking.get_full_occupancy_shapes(gpu.num_sms)[op][0]).sample.make_arguments(
                "meta"
            )
        )
        assert output.numel() > 2 * gpu.num_sms * 128 * 64  # twice over, in large tiles


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "absent", "there is no C compiler for Triton's launcher"),
        ("CC", "absent", "absent', which is not a program"),
        ("TRITON_LIBCUDA_PATH", "absent", "Triton does not find libcuda.so.1"),
        ("TRITON_CACHE_DIR", "file/cache", "cannot be written (Not a directory): set TRITON_CACHE_DIR"),
    ],
)
def test_info_says_why_triton_would_fail(variable, value, message, main, monkeypatch, tmp_path, capsys):
    for name in ("file", "libcuda.so.1"):
        (tmp_path / name).touch()
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert not list(diagnosis.find_triton_setup_errors())
    monkeypatch.setenv(variable, str(tmp_path / value))
    assert main("info") == 0
    assert message in capsys.readouterr().out


@pytest.mark.quick
@pytest.mark.parametrize("arch", [80, 90, 100, None])
@pytest.mark.parametrize("variable", ["TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"])
def test_only_the_ptxas_for_the_gpu_is_probed(variable, arch, monkeypatch, tmp_path):
    not_executable = tmp_path / "assembler"
    not_executable.touch()
    monkeypatch.setenv(variable, str(not_executable))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: arch is not None)
    monkeypatch.setattr(diagnosis, "get_gpu", lambda device: KNOWN_GPUS[arch])
    first_blackwell_arch = 100 if triton.__version__.startswith("3.6.") else 90
    is_used = arch is None or ("BLACKWELL" in variable) == (arch >= first_blackwell_arch)
    messages = [message for message in diagnosis.find_triton_setup_errors() if str(not_executable) in message]
    assert len(messages) == is_used
    assert all(variable in message for message in messages)


def test_missing_headers_and_a_build_without_cuda_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *names: tmp_path)
    assert any("Python headers are missing" in message for message in diagnosis.find_triton_setup_errors())
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in diagnosis.explain_missing_gpu()


def test_memory_checks_leave_the_device_context_working():
    script = """
import torch
from sublayers._testing.memory_checks import enable_memory_checks
with enable_memory_checks(), torch.device("cpu"):
    torch.zeros(1)
with torch.device("meta"):
    assert torch.empty(1).is_meta
"""
    assert_success(run_python("-c", script))
