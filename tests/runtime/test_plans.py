"""What a warm call costs, and that its key distinguishes everything that a plan may depend on."""

import gc
import sys
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import sublayers
from environment import DEVICE
from generic import (
    parametrize_backends,
    parametrize_opinfos,
    require_pairs,
    set_launch_hook,
    skip_kernels,
    warm_up,
)
from sublayers._ops.glu.args import GateArgs
from sublayers._runtime.dispatch import disk_cache, selection, validation
from sublayers._runtime.hardware import get_gpu, simulate_gpu
from sublayers._runtime.launch import capture, plan_cache
from sublayers._runtime.launch.codegen import LaunchCodegen
from sublayers._testing.harness import compute_expected, run_fwd_bwd, run_pair
from sublayers._testing.opinfo import TensorFactory, get_float_tensors
from sublayers._testing.registry import OPINFOS
from sublayers.triton_kernels import launch

pytestmark = pytest.mark.quick


class LaunchReached(Exception):
    pass


def raise_at_launch(launch):
    raise LaunchReached


@parametrize_opinfos
@pytest.mark.parametrize("is_training", [False, True], ids=["inference", "training"])
def test_warm_call_reaches_its_first_launch_in_30_python_calls(opinfo, is_training, monkeypatch):
    arguments, calls = opinfo.basic.make_arguments(DEVICE), []
    for tensor in get_float_tensors(arguments).values():
        tensor.requires_grad_(is_training)
    with sublayers.use_backend("triton"):
        with skip_kernels():
            opinfo.function(**arguments)
            opinfo.function(**arguments)
        monkeypatch.setattr(launch.TritonLaunch, "run", raise_at_launch)
        set_launch_hook(monkeypatch, print)  # On a GPU too, a launch then goes through `run`.
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        try:
            opinfo.function(**arguments)
        except LaunchReached:
            pass
        finally:
            sys.setprofile(None)
    assert calls[-1] == "raise_at_launch"
    assert len(calls) <= 30, calls


@parametrize_opinfos
def test_each_sample_is_selected_for_once(opinfo, monkeypatch):
    """Also one with an empty tensor, as LoRA's backward has without a down adapter."""
    for sample in (sample for sample in opinfo.samples if not sample.slow):
        arguments = sample.make_arguments(DEVICE)
        with sublayers.use_backend("triton"), skip_kernels(), monkeypatch.context() as patch:
            run_fwd_bwd(opinfo.function, arguments)
            patch.setattr(
                selection,
                "select_and_run",
                lambda *_, name=sample.name: pytest.fail(f"{name} selected again"),
            )
            run_fwd_bwd(opinfo.function, arguments)


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.name())
        return func(*args, **(kwargs or {}))


@parametrize_backends
def test_plans_behind_the_dispatcher_are_right(opinfo, backend):
    arguments = opinfo.basic.make_arguments(DEVICE)
    pair = require_pairs(opinfo, backend, arguments)[0]
    with OpRecorder() as mode:
        warm_up(pair, opinfo.basic.make_arguments(DEVICE))
        results = run_pair(pair, arguments)
    assert {f"sublayers::{opinfo.op.name}", f"sublayers::{opinfo.op.name}_backward"} <= mode.names
    compute_expected(opinfo, arguments).assert_close(results)


def test_observers_see_a_call_that_is_warm():
    gate, seen = torch.randn(4, 8, device=DEVICE), []
    for _ in range(3):
        sublayers.glu(gate, gate)

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    with Functions():
        sublayers.glu(gate, gate)
    assert "sublayers.glu.default" in seen
    with torch.profiler.profile() as profiler:
        sublayers.glu(gate, gate)
    assert "sublayers::glu" in {event.name for event in profiler.events()}


def make_random(*shape):
    return torch.randn(*shape, device=DEVICE)


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(lambda: make_random(8, 4).T, id="strides"),
        pytest.param(lambda: make_random(33)[1:].view(4, 8), id="alignment"),
        pytest.param(lambda: make_random(8).expand(4, 8), id="broadcast"),
        pytest.param(lambda: torch._neg_view(make_random(4, 8)), id="negated"),
        pytest.param(lambda: make_random(8, 8)[4:], id="offset"),
    ],
)
def test_warm_plan_is_right_for_another_layout(other):
    with sublayers.use_backend("triton"):
        same = make_random(4, 8)
        for _ in range(3):
            sublayers.glu(same, same)
        gate, up = other(), make_random(4, 8)
        torch.testing.assert_close(sublayers.glu(gate, up), torch.nn.functional.silu(gate) * up)


@parametrize_opinfos
def test_bad_input_is_rejected_after_good_input(opinfo):
    arguments = opinfo.basic.make_arguments(DEVICE)
    with sublayers.use_backend("torch"):
        opinfo.function(**arguments)
        for bad in opinfo.bad_inputs:
            with pytest.raises(bad.error, match=bad.message):
                opinfo.function(**arguments | bad.change(arguments))


def test_options_that_are_equal_but_of_another_type_are_checked():
    z = make_random(4, 8)
    sublayers.glu_packed(z, gate_first=True)
    with pytest.raises(TypeError, match="gate_first"):
        sublayers.glu_packed(z, gate_first=1.0)


def test_each_setting_has_its_own_key():
    def make_key():
        return plan_cache.make_key("owner", ())

    keys = [make_key()]
    for block in (
        sublayers.use_backend("torch"),
        sublayers.autotune(),
        torch.no_grad(),
        torch.autocast(DEVICE.type, torch.bfloat16),
        torch.autocast(DEVICE.type, torch.float16),
    ):
        with block:
            keys.append(make_key())
    torch.use_deterministic_algorithms(True)
    keys.append(make_key())
    torch.use_deterministic_algorithms(False)
    assert make_key() == keys[0]
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    keys.append(make_key())
    matmul.fp32_precision = before
    assert len({*keys}) == len(keys)


def test_a_signature_is_selected_for_once_and_captured_only_if_it_repeats(monkeypatch):
    events = []
    for module, name in ((selection, "select_and_run"), (capture, "capture_launches")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, f=original: events.append(f.__name__) or f(*args))
    with sublayers.use_backend("triton"), skip_kernels():
        for rows in (1, 2, 3, 3, 3, 3):
            sublayers.glu(make_random(rows, 8), make_random(rows, 8))
    assert events == [*["select_and_run"] * 3, "capture_launches"]


def test_new_length_in_a_stack_runs_its_candidate_once_and_selects_and_validates_nothing(monkeypatch):
    monkeypatch.setattr(validation, "MAX_VALIDATION_BYTES", 2**12)
    events = []
    for owner, name in (
        (selection, "_make_order"),
        (validation, "_validate_kernel"),
        (disk_cache, "load_field"),
        (capture, "capture_launches"),
        (GateArgs, "make_empty_results"),
    ):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, f=original: events.append(f.__name__) or f(*args))

    def run_layers(rows, num_layers):
        events.clear()
        for _ in range(num_layers):
            gate, up = make_random(rows, 8), make_random(rows, 8)
            torch.testing.assert_close(sublayers.glu(gate, up), torch.nn.functional.silu(gate) * up)
        return events

    with simulate_gpu(get_gpu(DEVICE), ("triton",)):
        assert "_make_order" in run_layers(9, 6)
        for rows in (10, 11):
            assert run_layers(rows, 6) == ["capture_launches", "make_empty_results"]
        run_layers(12, 1)
        assert run_layers(13, 1) == ["make_empty_results"]


def test_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_ENTRIES", 5)
    for rows in (*range(1, 20), 1):
        assert sublayers.glu(torch.zeros(rows, 8), torch.ones(rows, 8)).shape == (rows, 8)
    assert len(plan_cache._entries) == 5


@parametrize_opinfos
def test_plans_hold_no_tensor(opinfo):
    def get_storage_refs():
        values = opinfo.basic.make(TensorFactory(torch.bfloat16, DEVICE))
        arguments = {
            name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in values.items()
        }
        tensors = [
            *get_float_tensors(arguments).values(),
            *run_fwd_bwd(opinfo.function, arguments).values(),
        ]
        return [weakref.ref(tensor.untyped_storage()) for tensor in tensors]

    gc.disable()  # nor may a cycle keep one until the next collection
    try:
        with sublayers.use_backend("triton"), skip_kernels():
            references = [reference for _ in range(3) for reference in get_storage_refs()]
        assert plan_cache._entries
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_replays_draw_new_dropout_masks():
    arguments = OPINFOS["glu_ffn"].basic.make_arguments(DEVICE) | {"dropout_p": 0.5}
    with sublayers.use_backend("triton"):
        outputs = [sublayers.glu_ffn(**arguments) for _ in range(4)]
    assert not torch.equal(outputs[2], outputs[3])


def test_generated_code_has_no_closure_variables():
    """Python compiles those in quadratic time, which a call of 1,000 chunks would feel."""
    codegen = LaunchCodegen([x := torch.ones(2)])
    codegen.add_line(f"{codegen.format_tensor(x)}.add_({codegen.add_constant(3)})")
    replay = codegen.build_function([x])
    assert replay.__closure__ is None
    assert replay(torch.zeros(2))[0].tolist() == [3, 3]
