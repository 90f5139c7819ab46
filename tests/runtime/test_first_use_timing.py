"""At a problem's first use, "auto" times its default beside the library candidate. The timer is injected."""

import contextlib
import itertools
import json
import logging
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import sublayers
from environment import BENCHMARKS_PATH, DEVICE, ON_GPU, assert_success, run_python
from sublayers._ops.glu.args import GateArgs
from sublayers._runtime import config
from sublayers._runtime.dispatch import disk_cache, first_use_timing, selection, timing
from sublayers._runtime.dispatch.candidates import Candidate, ForwardInputs, OpPass, Priority
from sublayers._runtime.dispatch.plan import Plan
from sublayers._runtime.hardware import get_gpu, simulate_gpu
from sublayers._runtime.launch import hooks
from sublayers._testing.registry import OPINFOS

pytestmark = pytest.mark.quick

FUSED, LIBRARY = "triton/fused", "triton/cublas"


class FakeOp:
    """A pass whose candidates compute the gate, and take the seconds that a test assigns them."""

    def __init__(self, monkeypatch):
        self.runs, self.timed_seconds = [], []
        self.candidates = [
            self.make_candidate(FUSED),
            self.make_candidate("triton/second", priority=Priority.LOW),
            self.make_candidate(LIBRARY, priority=Priority.LOW, uses_library=True),
        ]
        self.op_pass = OpPass(
            "fake.forward", OPINFOS["glu"].op.forward.torch, {"triton": lambda *_: self.candidates}
        )
        self.set_seconds([2e-4], [1e-4])
        monkeypatch.setattr(first_use_timing, "measure_seconds", self.measure_seconds)

    def make_candidate(self, name, **fields):
        def run(args, save):
            self.runs.append(name)
            args.gate.tolist()  # prevents a capture, so that each run is counted
            return self.op_pass.torch(args, save)

        return Candidate(name, run, **fields)

    def set_seconds(self, fused, library):
        self.seconds = {FUSED: itertools.cycle(fused), LIBRARY: itertools.cycle(library)}

    def measure_seconds(self, call, device, num_runs):
        call()
        seconds = next(self.seconds[self.runs[-1]])
        self.timed_seconds.append(seconds * num_runs)
        return seconds

    def make_plan(self):
        backend_config = config.BackendConfig("auto", config.current.autotune)
        return Plan(
            self.op_pass, backend_config, DEVICE, lambda t: ForwardInputs(GateArgs(*t, "silu", True), False)
        )

    def select(self, rows=10, hidden=8):
        """The candidate that a first call with a new plan runs."""
        self.runs.clear()
        self.timed_seconds.clear()
        gate = torch.randn(rows, hidden, device=DEVICE)
        (output,) = self.make_plan().run([gate, gate])
        torch.testing.assert_close(output, torch.nn.functional.silu(gate) * gate)
        return self.runs[-1]


def restart_process():
    disk_cache._entries.clear()
    selection._orders.clear()


@pytest.fixture
def op(monkeypatch, tmp_path):
    monkeypatch.setenv("SUBLAYERS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_entries", {})
    monkeypatch.setattr(first_use_timing, "_spent_seconds", 0.0)
    monkeypatch.setattr(first_use_timing, "is_timed_device", lambda device: True)
    with simulate_gpu(get_gpu(DEVICE), ("triton",)), config.override_config(measures=True):
        yield FakeOp(monkeypatch)


def test_slow_default_loses_and_the_log_says_by_how_much(op, caplog):
    with caplog.at_level(logging.DEBUG, logger="sublayers"):
        assert op.select() == LIBRARY
    assert set(op.runs) == {FUSED, LIBRARY}
    assert caplog.messages[-1].endswith(f"measured 2.00x as fast as the default, {FUSED}")


def test_library_default_is_timed_beside_the_first_fused_kernel(op):
    op.candidates[2] = op.candidates[2]._replace(priority=Priority.HIGH)
    op.set_seconds([1e-4], [2e-4])
    assert op.select() == FUSED


@pytest.mark.parametrize(
    ("fused", "library"),
    [([1e-4], [0.91e-4]), ([1e-4], [0.4e-4, 0.8e-4, 1.2e-4]), ([1e-4, 1e-4, 1e-4, 9e-3], [1e-4])],
    ids=["small gain", "wide spread", "outliers"],
)
def test_noise_keeps_the_default(op, fused, library):
    op.set_seconds(fused, library)
    assert op.select() == FUSED
    assert op.timed_seconds


def test_stored_result_serves_new_lengths_and_processes_without_another_run(op):
    op.select()
    op.select(rows=11)
    assert op.runs == [LIBRARY]
    restart_process()
    op.select(rows=16)
    assert op.runs == [LIBRARY]


def test_processes_that_time_at_once_agree_on_the_first_stored_result(op, tmp_path, monkeypatch):
    op.select()
    (path,) = tmp_path.iterdir()
    first_result = path.read_bytes()
    path.unlink()
    restart_process()

    def measure_while_another_process_stores(*arguments):
        path.write_bytes(first_result)
        return op.measure_seconds(*arguments)

    op.set_seconds([1e-4], [5e-4])
    monkeypatch.setattr(first_use_timing, "measure_seconds", measure_while_another_process_stores)
    assert op.select() == LIBRARY
    assert op.timed_seconds
    assert path.read_bytes() == first_result


def test_damaged_result_is_replaced(op, tmp_path):
    op.select()
    (path,) = tmp_path.iterdir()
    path.write_bytes(b"\xff{")
    restart_process()
    assert op.select() == json.loads(path.read_bytes())["fastest"] == LIBRARY


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_error_leaves_the_built_in_order_and_stores_nothing(op, error, tmp_path, monkeypatch):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(first_use_timing, "measure_seconds", raise_error)
    assert op.select() == FUSED
    assert not [*tmp_path.iterdir()]
    op.select(rows=11)
    assert op.runs == [FUSED]


@pytest.fixture(params=["capture", "distributed", "deterministic", "disabled"])
def untimed_mode(request, monkeypatch):
    """Yields a function that enters the mode, and returns whether stored results apply in it."""

    def enter_mode():
        if request.param == "capture":
            monkeypatch.setattr(first_use_timing, "is_capturing", lambda device: True)
        elif request.param == "distributed":
            monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
            monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
        elif request.param == "deterministic":
            torch.use_deterministic_algorithms(True)
        else:
            stack.enter_context(config.override_config(measures=False))
        return request.param in ("capture", "distributed")

    with contextlib.ExitStack() as stack:
        yield enter_mode
    torch.use_deterministic_algorithms(False)


def test_modes_that_time_nothing(op, untimed_mode):
    assert op.select() == LIBRARY
    restart_process()
    uses_stored_results = untimed_mode()
    op.select(hidden=16)
    assert op.runs == [FUSED]
    op.select()
    assert op.runs == [LIBRARY if uses_stored_results else FUSED]


def test_problem_first_met_during_graph_capture_is_timed_afterwards(op, monkeypatch):
    for is_capturing, expected in ((True, FUSED), (False, LIBRARY)):
        monkeypatch.setattr(first_use_timing, "is_capturing", lambda device, result=is_capturing: result)
        assert op.select() == expected


def test_empty_call_does_not_decide_for_calls_of_one_token(op):
    op.select(rows=0)
    assert not op.timed_seconds
    assert op.select(rows=1) == LIBRARY


def test_nothing_is_timed_under_a_profiler(op):
    with torch.profiler.profile():
        op.select()
    assert op.runs == [FUSED]


def test_problem_whose_flops_could_exceed_the_budget_is_not_timed(op, monkeypatch):
    monkeypatch.setattr(GateArgs, "count_flops", lambda args: get_gpu(DEVICE).num_sms * 2e10)
    op.select()
    assert op.runs == [FUSED]


def test_slow_pytorch_candidate_is_aborted(op, monkeypatch, tmp_path):
    del op.candidates[2]
    monkeypatch.setattr(first_use_timing, "time", mock.Mock(perf_counter=itertools.count(0, 0.1).__next__))
    assert op.select() == FUSED
    assert not op.timed_seconds
    assert not [*tmp_path.iterdir()]
    assert first_use_timing._spent_seconds > 0


def test_result_is_stored_where_the_file_system_has_no_hard_links(op, monkeypatch):
    monkeypatch.setattr(Path, "hardlink_to", mock.Mock(side_effect=PermissionError))
    op.select()
    restart_process()
    op.select()
    assert op.runs == [LIBRARY]


def test_kernel_replaces_a_synchronizing_pytorch_candidate_during_graph_capture(op, monkeypatch):
    op.candidates[:] = [op.make_candidate(FUSED, priority=Priority.LOW)]
    monkeypatch.setattr(OpPass, "torch_synchronizes", True)
    gate, backends = torch.randn(4, 8, device=DEVICE), []
    with config.override_config(measures=False):
        plan = op.make_plan()
        for is_capturing in (False, False, False, True, False):
            monkeypatch.setattr(selection, "is_capturing", lambda device, result=is_capturing: result)
            plan.run([gate, gate])
            backends.append(plan.backend)
    assert backends == ["torch", "torch", "torch", "triton", "torch"]


def test_time_is_bounded_for_a_problem_and_for_a_process(op):
    op.set_seconds([0.04], [0.03])
    totals = []
    for hidden in range(1, 20):
        op.select(hidden=hidden)
        totals.append(sum(op.timed_seconds) + 2 * sum(op.timed_seconds[:2]))  # with the untimed runs
    assert 0 < max(totals) <= 0.5
    assert sum(totals) <= 5.25  # the last problem's first runs precede the knowledge of their duration
    assert totals[-1] == 0


def test_autotune_replaces_a_result_of_first_use(op, monkeypatch):
    def measure_time(function, device, runs):
        op.runs.clear()
        function()
        return timing.Timing(1.0 if op.runs == ["triton/second"] else 2.0, 0.0)

    monkeypatch.setattr(timing, "measure_time", measure_time)
    assert op.select() == LIBRARY
    with sublayers.autotune():
        assert op.select() == "triton/second"
    assert op.select() == "triton/second"


def test_hooks_see_only_the_call_itself(op):
    selections = []
    with hooks.register_hook(selection.Selection, selections.append):
        op.select()
    assert [each.candidate.name for each in selections] == [LIBRARY]


OVER_THE_STUB_DRIVER = """
import logging, torch, stub_driver, sublayers
from sublayers._runtime.dispatch import first_use_timing

first_use_timing.is_timed_device = lambda device: True
logging.basicConfig(format="%(message)s")
logging.getLogger("sublayers").setLevel(logging.DEBUG)
shapes = ((8, 16), (32, 16), (32, 16), (16, 32))
tensors = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
with stub_driver.activate(assemble=False):
    sublayers.glu_ffn(*tensors).sum().backward()
    print(stub_driver.get_launch_count())
"""


@pytest.mark.compiles
@pytest.mark.skipif(ON_GPU, reason="the stub driver replaces the real one")
def test_real_candidates_are_timed_once_over_the_stub_driver(tmp_path):
    variables = {
        "PYTHONPATH": BENCHMARKS_PATH,
        "SUBLAYERS_CACHE_DIR": str(tmp_path),
        "SUBLAYERS_AUTOTUNE": "",
    }
    first, second = (run_python("-c", OVER_THE_STUB_DRIVER, **variables) for _ in range(2))
    assert int(assert_success(first)) > int(assert_success(second)) == 2
    first_log, second_log = (
        re.findall(r"^glu_ffn\..* measured .*", run.stderr, re.M) for run in (first, second)
    )
    assert len(first_log) == 2
    assert first_log == second_log
