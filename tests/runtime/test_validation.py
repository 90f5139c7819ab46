"""A kernel is validated before its first use; each kind of bug is injected."""

import contextlib
import itertools
import json
import multiprocessing
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import DEVICE, ON_GPU, assert_success, run_python
from generic import parametrize_opinfos, set_launch_hook
from sublayers._ops.glu.args import GateArgs
from sublayers._runtime.config import BackendConfig
from sublayers._runtime.dispatch import disk_cache, selection, synthetic, validation
from sublayers._runtime.dispatch.candidates import Candidate, ForwardInputs, OpPass
from sublayers._runtime.hardware import KNOWN_GPUS, get_gpu, simulate_gpu
from sublayers._runtime.launch import hooks, plan_cache
from sublayers._testing.harness import compute_expected, run_fwd_bwd
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.cases import get_all_cases

pytestmark = pytest.mark.filterwarnings("error:sublayers drops")

GATE = OPINFOS["glu"].op.forward


def restart_process():
    for cache in (
        disk_cache._entries,
        selection._orders,
        validation._validated,
        validation._rejections,
        validation._warned,
        plan_cache,
    ):
        cache.clear()


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("SUBLAYERS_CACHE_DIR", str(tmp_path))
    if not ON_GPU:
        monkeypatch.setattr(validation, "MAX_VALIDATION_BYTES", 2**17)
    restart_process()
    with simulate_gpu(get_gpu(DEVICE), ("triton",)):
        yield tmp_path
    restart_process()


class Kernel:
    """A launch that computes the gate, but for the bug in its name."""

    def __init__(self, name, args, output, runs):
        self.name, self.args, self.output, self.runs = name, args, output, runs

    def get_hash(self):
        if "uncompilable" in self.name:
            raise RuntimeError("Failed to find C compiler")
        return self.name

    def run(self):
        is_real = bool((self.args.gate == 2).all())
        self.runs.append((self.name, "real" if is_real else "synthetic"))
        if "unlaunchable" in self.name:
            raise RuntimeError("too many resources requested for launch")
        if "oom" in self.name and not is_real:
            raise torch.OutOfMemoryError
        self.output.copy_(GATE.torch(self.args, False)[0])
        if "wrong" in self.name:
            self.output.mul_(1.01)
        if "racy" in self.name and len(self.output) > 100:  # one tile, and only on a busy GPU
            self.output[-8:] = 0


class FakePass:
    def __init__(self, *names):
        self.runs = []
        candidates = [Candidate(f"triton/{name}", self.make_launcher(name)) for name in names]
        self.op_pass = OpPass("gate.forward", GATE.torch, {"triton": lambda problem, gpu: candidates})

    def make_launcher(self, name):
        def run(args, save):
            (output,) = args.make_empty_results(save)
            hooks.submit_launch(Kernel(name, args, output, self.runs))
            return [output]

        return run

    def select(self, rows=10):
        self.runs.clear()
        gate = torch.full((rows, 8), 2.0, device=DEVICE)
        selected, results = selection.select_and_run(
            self.op_pass,
            BackendConfig("auto", False),
            ForwardInputs(GateArgs(gate, gate, "silu", True), False),
        )
        torch.testing.assert_close(results[0], torch.nn.functional.silu(gate) * gate)
        return selected


def test_a_pass_is_stored_and_serves_every_length():
    fake = FakePass("good")
    assert fake.select().candidate.name == "triton/good"
    assert fake.runs == [("good", "synthetic"), ("good", "synthetic"), ("good", "real")]
    restart_process()
    fake.select(rows=1000)
    assert fake.runs == [("good", "real")]


BUGS = {
    "uncompilable": "does not compile or launch: RuntimeError: Failed to find C compiler",
    "unlaunchable": "does not compile or launch: RuntimeError: too many resources",
    "wrong": "disagrees with PyTorch",
    "racy": "disagrees with PyTorch",
}


@pytest.mark.parametrize(("bug", "reason"), BUGS.items(), ids=BUGS)
def test_buggy_candidate_is_dropped_with_one_warning_and_the_next_runs(bug, reason):
    fake = FakePass(bug, "good")
    for is_first in (True, False):
        with pytest.warns(UserWarning, match=f"drops triton/{bug} .*{reason}.*Please report") as warned:
            selected = fake.select()
        assert len(warned) == 1
        runs = [*fake.runs]
        assert selected.candidate.name == fake.select(rows=50).candidate.name == "triton/good"
        assert (bug, "real") not in runs
        # A mismatch is stored. A failure to launch may have a transient cause, and is tried again.
        assert ((bug, "synthetic") in runs) == (bug == "unlaunchable" or (is_first and "disagrees" in reason))
        restart_process()


def test_pytorch_runs_when_all_are_dropped():
    with pytest.warns(UserWarning, match="drops"):
        selected = FakePass("wrong", "unlaunchable").select()
    assert selected.candidate.name == "torch"
    assert selected.is_cacheable


def test_running_out_of_memory_stores_no_result(cache_directory):
    fake = FakePass("oom")
    for _ in range(2):
        selected = fake.select()
        assert (selected.candidate.name, selected.is_cacheable) == ("torch", False)
        assert fake.runs == [("oom", "synthetic")]
    assert not [*cache_directory.iterdir()]


def test_nothing_is_checked_during_graph_capture(monkeypatch):
    gate, selections = torch.randn(4, 8, device=DEVICE), []
    with hooks.register_hook(selection.Selection, lambda each: selections.append(each.candidate.name)):
        for capturing in (True, True, False, True):
            monkeypatch.setattr(validation, "is_capturing", lambda device, result=capturing: result)
            sublayers.glu(gate, gate)
    assert [name == "torch" for name in selections] == [True, True, False, False]


def test_the_check_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("SUBLAYERS_VERIFY", "0")
    (fake := FakePass("good")).select()
    assert fake.runs == [("good", "real")]


@pytest.mark.parametrize(
    "damage", [b"", b"\xff{", b"[]", b'{"result": 1}', b'{"result": "pass"}'], ids=range(5)
)
def test_damaged_result_is_recomputed(cache_directory, damage):
    (fake := FakePass("good")).select()
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(damage)
    restart_process()
    fake.select()
    assert ("good", "synthetic") in fake.runs
    assert json.loads(entry.read_text())["result"] == "passed"


def select_repeatedly(barrier):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    barrier.wait()
    for _ in range(10):
        restart_process()
        assert FakePass("wrong", "good").select().candidate.name == "triton/good"


@pytest.mark.skipif(ON_GPU, reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_share_one_cache(cache_directory):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    processes = [context.Process(target=select_repeatedly, args=[barrier]) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    results = sorted(
        json.loads(entry.read_text())["result"].split()[0] for entry in cache_directory.iterdir()
    )
    assert results == ["disagrees", "passed"]


@pytest.mark.quick
@parametrize_opinfos
def test_real_kernels_pass_and_the_generator_is_left_alone(opinfo, cache_directory):
    arguments, selections = opinfo.basic.make_arguments(DEVICE), []
    with hooks.register_hook(selection.Selection, selections.append):
        results = run_fwd_bwd(opinfo.function, arguments)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    assert "torch" not in [each.candidate.name for each in selections]
    assert {json.loads(entry.read_text())["result"] for entry in cache_directory.iterdir()} == {"passed"}
    compute_expected(opinfo, arguments).assert_close(results)


def test_the_check_is_invisible_and_a_stored_result_costs_no_launch():
    def record_step():
        events = []

        class Ops(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                events.append(func)
                return func(*args, **(kwargs or {}))

        gate = torch.ones(4, 8, device=DEVICE, requires_grad=True)
        pack_hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: events.append(t.shape) or t.detach(), lambda t: t
        )
        with enable_memory_checks() as launched, Ops(), pack_hooks:
            sublayers.glu(gate, gate).sum().backward()
        restart_process()
        return events, len(launched)

    (first, first_count), (second, second_count) = record_step(), record_step()
    assert first == second
    assert first_count > second_count == 2


@parametrize_opinfos
def test_resized_problems_launch_the_kernels_of_every_benchmark_case(opinfo, monkeypatch):
    op, gpu = opinfo.op, KNOWN_GPUS[90]

    def get_variants(op_pass, candidate, args):
        """Each kernel with its compile-time constants and its absent arguments."""
        seen = set()

        def record_launch(kernel, arguments):
            constexprs = {
                name for name, hint in kernel.fn.__annotations__.items() if "constexpr" in str(hint)
            }
            constants = [item for item in arguments.items() if item[0] in constexprs or item[1] is None]
            seen.add((kernel.__name__, repr(constants)))

        set_launch_hook(monkeypatch, record_launch)
        candidate.run(*(opinfo.make_backward_inputs(args) if op_pass.forward else (args, True)))
        return seen

    def resize_args(args, fields):
        def make_like(tensor, shape):
            return tensor.new_empty_strided(shape, synthetic._get_strides_like(tensor, shape))

        tensors = {
            field: make_like(tensor, fields[field])
            for field in fields.keys() & op.roles.keys()
            if (tensor := getattr(args, field)) is not None
        }
        return synthetic._resize_args(args, fields | tensors)

    with simulate_gpu(gpu, ("triton",)):
        for case, op_pass in itertools.product(get_all_cases(small=False), op.passes):
            if case.op == opinfo.name:
                args = opinfo.make_args(case.sample.make_arguments("meta"))
                candidate = selection.rank_candidates(
                    op_pass, args.get_problem(), "auto", args[0].device, gpu
                )[0][0]
                resized = [
                    resize_args(args, fields) for fields in synthetic.get_validation_sizes(args, 2**28)
                ]
                checked = {
                    variant
                    for small_args in resized
                    for variant in get_variants(op_pass, candidate, small_args)
                }
                assert get_variants(op_pass, candidate, args) <= checked, case.sample.name


WITHOUT_A_C_COMPILER = """
import torch, sublayers
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from triton.backends.nvidia import driver

driver.CudaDriver.is_active = staticmethod(lambda: True)
gate = torch.randn(4, 8)
with simulate_gpu(KNOWN_GPUS[90], ("triton",)):
    torch.testing.assert_close(sublayers.glu(gate, gate), torch.nn.functional.silu(gate) * gate)
"""


@pytest.mark.quick
@pytest.mark.compiles
def test_real_triton_without_a_c_compiler_gives_a_warning_and_the_right_result(cache_directory):
    paths = {"TRITON_CACHE_DIR": str(cache_directory / "triton"), "TRITON_LIBCUDA_PATH": str(cache_directory)}
    process = run_python("-c", WITHOUT_A_C_COMPILER, PATH="", **paths)
    assert_success(process)
    assert "drops triton/gate for glu.forward" in process.stderr
    assert "Failed to find C compiler" in process.stderr


@pytest.mark.skipif(ON_GPU, reason="rejects every candidate of the one backend that is simulated")
@pytest.mark.parametrize("behind_dispatcher", [False, True])
def test_attention_backward_follows_a_forward_whose_default_was_rejected(behind_dispatcher, monkeypatch):
    opinfo, selections = OPINFOS["rel_attention"], []

    def compare(op_pass, candidate, inputs):
        return "passed" if op_pass.forward else "disagrees with PyTorch: injected"

    monkeypatch.setattr(validation, "_compare_with_pytorch", compare)
    with (
        pytest.warns(UserWarning, match="drops triton"),
        hooks.register_hook(selection.Selection, selections.append),
        FlopCounterMode(display=False) if behind_dispatcher else contextlib.nullcontext(),
    ):
        run_fwd_bwd(opinfo.function, opinfo.basic.make_arguments(DEVICE))
    assert [each.candidate.name for each in selections] == ["torch", "torch"]
