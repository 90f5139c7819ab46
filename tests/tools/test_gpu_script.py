"""A dry run of `make gpu`, which also drives `info`, `check` and `bench --json`."""

import itertools
import json
import os
import re
import sys
import time

import pytest

from environment import BENCHMARKS_PATH, ON_GPU, ROOT, assert_success, run_python
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.cases import get_all_cases
from sublayers._tools.bench.results import load_results


def run_stage(name, directory, *flags):
    """What it printed, and its one file."""
    flags = "--timeout", 3600, *flags  # a stage's own is for 16 idle cores
    printed = assert_success(run_python("benchmarks/gpu.py", name, "--output", directory, *flags))
    assert [file.name for file in directory.iterdir()] == [f"{name}.json"]
    return printed, json.loads((directory / f"{name}.json").read_text())


@pytest.mark.full
def test_check_stage(tmp_path):
    printed, results = run_stage("check", tmp_path, "--installed", "--op", "glu_packed")
    assert "backend torch   available" in printed
    (job,) = results["jobs"]
    assert job["verdict"] == "passed"
    assert "ok    glu_packed basic bfloat16 triton/gate" in job["output"]


@pytest.mark.full
@pytest.mark.skipif(ON_GPU, reason="the stub driver cannot share a process with a real driver")
def test_first_stage_checks_and_then_times_the_candidates_over_the_stub_driver(tmp_path):
    _, results = run_stage("first", tmp_path, "--installed", "--op", "glu", "--rehearse")
    assert [job["name"] for job in results["jobs"]] == ["check", "race"]
    assert all(re.search(r"driver took [1-9]\d* launches", job["output"]) for job in results["jobs"])
    timed = {(row["key"]["step"], row["candidate"]) for row in results["rows"] if "candidate" in row}
    assert timed == {*itertools.product(("glu.forward", "glu.backward"), ("triton/gate", "torch"))}


@pytest.mark.skipif(ON_GPU, reason="the stub driver cannot share a process with a real driver")
def test_quick_stage_times_the_default_kernel_beside_eager(tmp_path):
    printed, results = run_stage("quick", tmp_path, "--installed", "--op", "glu", "--rehearse")
    assert [row["implementation"] for row in results["rows"]] == ["eager", "sublayers"] * 2
    assert {row.get("checked_against") for row in results["rows"]} == {None, "eager"}
    assert re.search(r"glu \S+ float32 train: [\d.]+ ms \(eager [\d.]+\) on triton/gate", printed)


@pytest.fixture
def stages(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return __import__("stages")


@pytest.fixture
def run(stages, tmp_path):
    return stages.Run([], [], False, False, time.monotonic(), time.monotonic() + 60, tmp_path)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_first_two_minutes_cover_every_function(stages, run, monkeypatch):
    name, stage = next(iter(stages.STAGES.items()))
    assert (name, stage.seconds, stage.overlaps_build) == ("quick", 120, True)
    run.cases = [(case.op, case.sample.name) for case in get_all_cases(small=False)]
    commands = {}
    monkeypatch.setattr(run, "execute", commands.update)
    stage.run(run)
    assert sorted(case.partition(":")[0] for case in commands["race"][-len(OPINFOS) :]) == sorted(OPINFOS)


def test_the_fp8_targets_are_headline_cases(run):
    run.cases, run.on_gpu = [(case.op, case.sample.name) for case in get_all_cases(small=False)], True
    assert {*run.headline} >= {("glu_ffn", "fp8-8192x4096x14336"), ("lora_gate", "fp8-8192x4096x14336x16")}


def test_the_tests_stage_names_files_that_exist(stages):
    assert all(path.exists() for path in stages.GENERIC_TESTS)
    names = {path.name for path in stages.find_gpu_test_files()}
    assert names >= {"test_recycled_memory.py", "test_experts_large.py"}


@pytest.mark.parametrize(("status", "verdict"), [(0, "passed"), (1, "FAILED")])
def test_the_build_runs_beside_the_stage_and_its_failure_stops_nothing(
    status, verdict, stages, run, monkeypatch
):
    import gpu

    monkeypatch.setenv("PYTHONPATH", "sources")
    started = run.temporary_directory / "started"
    installs = {"build": ["sh", "-c", f'until [ -e "$0" ]; do sleep 0.05; done; exit {status}', started]}
    gpu.run_stage(stages.Stage(lambda run: started.touch(), 60, overlaps_build=True), run, installs)
    assert ([outcome.status for outcome in run.outcomes], installs) == ([verdict], {})
    assert os.environ["PYTHONPATH"].split(os.pathsep) == [str(gpu.SITE / "build")] * (status == 0) + [
        "sources"
    ]


def test_rows_are_written_and_printed_while_the_stage_runs(run, tmp_path, capsys):
    import gpu

    row = {"op": "glu", "case": "3x5", "direction": "train", "implementation": "sublayers", "error": "wrong"}
    run.add_result_file().write_text(json.dumps({"environment": {"torch": "2"}, "unmeasured": [row]}))
    with gpu.write_continuously(run, {"gpu": None}, path := tmp_path / "stage.json"):
        wait_until(path.exists)
        assert load_results(path) == ({"gpu": None, "torch": "2"}, [row])
    assert capsys.readouterr().out.count("train: NOT TIMED: wrong") == 1


def test_stages_fit_their_time_limits(stages):
    seconds = [each.seconds for each in stages.STAGES.values()]
    assert max(seconds) < 8 * 60
    assert sum(seconds) < 25 * 60


@pytest.mark.full
def test_bench_stage_writes_the_documented_format(tmp_path):
    _, results = run_stage("bench-glu", tmp_path, "--installed", "--op", "glu_packed")
    assert results["format_version"] == 1
    assert "gpu" in results["environment"]
    rows = {(row["direction"], row["implementation"]): row for row in results["rows"]}
    for direction in ("forward", "train"):
        for name in ("eager", "sublayers", "torch.compile"):
            row = rows[direction, name]
            assert (row["op"], bool(row["case"])) == ("glu_packed", True)
            assert row["median_ms"] > 0 < row["peak_bytes"]
        assert rows[direction, "sublayers"]["checked_against"] == "eager"
        assert rows[direction, "sublayers"]["floor_ms"] > 0


@pytest.mark.full
def test_whole_models_are_compared_with_their_originals(tmp_path):
    assert_success(run_python("benchmarks/whole_models.py", "--json", tmp_path / "models.json"))
    comparisons = json.loads((tmp_path / "models.json").read_text())["comparisons"]
    setups = [each["setup"] for each in comparisons]
    assert any(setup["checkpointing"] for setup in setups)
    assert any(setup["new_tokens"] for setup in setups)
    assert all(each["routes"] and each["patched"]["median_ms"] > 0 for each in comparisons)


LOCK_SCRIPT = """
import fcntl, pathlib, sys
import torch, triton
import gpu_lock
from torch._inductor.runtime.benchmarking import TritonBenchmarker

def report(moment):
    with open(sys.argv[1]) as other:
        try:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            print(moment, "free")
        except BlockingIOError:
            print(moment, "held")

def backend(graph, inputs):
    report("dynamo")
    TritonBenchmarker.benchmark_gpu()
    report("dynamo")
    return graph

def failing_compiler():
    report("triton")
    raise ValueError

triton.compiler.compile = failing_compiler
TritonBenchmarker.benchmark_gpu = lambda: report("autotuning")
with gpu_lock.get_gpu_lock(pathlib.Path(sys.argv[1])).hold():
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    try:
        triton.compiler.compile()
    except ValueError:
        report("timing")
report("after")
"""


@pytest.mark.quick
def test_a_process_holds_the_gpu_lock_except_while_it_compiles(tmp_path):
    printed = assert_success(run_python("-c", LOCK_SCRIPT, tmp_path / "lock", PYTHONPATH=BENCHMARKS_PATH))
    assert printed.splitlines() == [
        *("dynamo free", "autotuning held", "dynamo free"),
        *("triton free", "timing held", "after free"),
    ]


HANG_SCRIPT = """
import pathlib, sys, time
import gpu_lock

lock = gpu_lock.GpuLock(pathlib.Path(sys.argv[1]), timeout=1)
with lock.hold():
    with lock.hold(False):
        time.sleep(1.5)
    print("compiled", flush=True)
    time.sleep(600)
"""


def test_a_process_that_hangs_with_the_lock_exits(tmp_path):
    process = run_python("-c", HANG_SCRIPT, tmp_path / "lock", PYTHONPATH=BENCHMARKS_PATH)
    assert (process.returncode, process.stdout) == (1, "compiled\n")
    assert "Timeout (0:00:01)" in process.stderr


@pytest.mark.full
@pytest.mark.parametrize("name", ["tests", "sanitizer"])
def test_other_stages_build_for_themselves(name, tmp_path):
    _, results = run_stage(name, tmp_path, "--op", "glu")
    assert {job["verdict"] for job in results["jobs"]} == {"passed"}


def test_a_crash_or_a_hang_hides_no_other_result(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import jobs

    commands = {
        "crash": ["sh", "-c", "echo before; kill -SEGV $$"],
        "absent": ["no-such-program"],
        "fine": [sys.executable, "-S", "-c", "print('fine')"],
        "hang": ["sh", "-c", "echo started; sleep 600 & wait"],
        "late": ["true"],
    }
    outcomes = jobs.run_commands(commands, time.monotonic() + 5, workers=1)
    assert [outcome.status for outcome in outcomes] == ["FAILED", "FAILED", "passed", *["OUT OF TIME"] * 2]
    assert [outcomes[index].output for index in (0, 2, 3)] == ["before\n", "fine\n", "started\n"]


def test_a_command_can_print_its_summary_at_the_deadline(stages):
    script = "from signal import *; signal(SIGINT, lambda *_: print('summary')); pause()"
    commands = {"tests": [sys.executable, "-S", "-c", script]}
    (outcome,) = stages.jobs.run_commands(commands, time.monotonic() + 5, workers=1)
    assert (outcome.status, outcome.output) == ("OUT OF TIME", "summary\n")
