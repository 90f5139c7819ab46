"""Third-party hooks and overrides take effect, and those that change no result do not prevent fusion."""

import copy
import functools
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import environment
import sublayers
from patching import (
    FUSED,
    GATE_ALONE,
    UNFUSED,
    LlamaLike,
    OpCounter,
    assert_same_results,
    make_input,
    patch_copy,
    run_forward_backward,
)

pytestmark = pytest.mark.quick


@pytest.fixture
def original(device):
    return LlamaLike().to(device)


@pytest.fixture
def x(device):
    return make_input(2, 5, 16, device=device)


def copy_to_swiglu(original):
    module = sublayers.nn.SwiGLU(16, 24, bias=True, device=original.up_proj.weight.device)
    module.load_state_dict(original.state_dict())
    return module


parametrize_fuse = pytest.mark.parametrize("fuse", [patch_copy, copy_to_swiglu])


class RoundingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear:
            args = (args[0], args[1] + (args[1].mul(4).round() / 4 - args[1]).detach(), *args[2:])
        return function(*args, **(kwargs or {}))


class PassThroughMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def wrap_in_mode(mode, call=lambda module, x: module(x)):
    def wrapped(module, x):
        with mode:
            return call(module, x)

    return wrapped


@parametrize_fuse
def test_function_mode_takes_effect(fuse, original, x):
    call = wrap_in_mode(RoundingMode())
    assert not torch.allclose(call(original, x), original(x), atol=0.01)
    assert_same_results(fuse(original), original, x, UNFUSED, call=call)


@parametrize_fuse
def test_function_mode_takes_effect_in_a_compiled_module(fuse, original, x):
    torch.compiler.reset()
    compiled, call = (
        torch.compile(fuse(original), backend="eager", fullgraph=True),
        wrap_in_mode(RoundingMode()),
    )
    torch.testing.assert_close(compiled(x), original(x))
    torch.testing.assert_close(call(compiled, x), call(original, x))


@parametrize_fuse
def test_default_device_does_not_prevent_fusion(fuse, original, x):
    assert_same_results(fuse(original), original, x, FUSED, call=wrap_in_mode(torch.device(x.device)))


def test_checkpoint_replays_outside_a_mode_what_ran_inside_it(original, x):
    module, call = patch_copy(original), functools.partial(checkpoint, use_reentrant=False)
    assert_same_results(module, original, x, UNFUSED, call=wrap_in_mode(PassThroughMode(), call))
    torch.testing.assert_close(run_forward_backward(module, x, call), run_forward_backward(original, x))
    assert_same_results(module, original, x, FUSED)


def double_result(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


REPLACED = {
    "SiLU.forward": (nn.SiLU, "forward", UNFUSED),
    "SiLU.__call__": (nn.SiLU, "__call__", UNFUSED),
    "F.silu": (F, "silu", UNFUSED),
    "Module.__call__": (nn.Module, "__call__", UNFUSED),
    "Linear.forward": (nn.Linear, "forward", GATE_ALONE),
    "Linear.__call__": (nn.Linear, "__call__", GATE_ALONE),
    "F.linear": (F, "linear", GATE_ALONE),
    "Dropout.forward": (nn.Dropout, "forward", GATE_ALONE),
    "F.dropout": (F, "dropout", GATE_ALONE),
    "Tensor.__mul__": (torch.Tensor, "__mul__", UNFUSED),
}


@pytest.fixture
def replace():
    undo = []

    def replace(owner, name):
        previous = vars(owner).get(name)
        undo.append(lambda: delattr(owner, name) if previous is None else setattr(owner, name, previous))
        setattr(owner, name, double_result(getattr(owner, name)))

    yield replace
    undo.pop()()


@pytest.mark.parametrize("patch_first", [True, False], ids=["after", "before"])
@pytest.mark.parametrize(("owner", "name", "ops"), REPLACED.values(), ids=REPLACED)
def test_wrapped_function_takes_effect(owner, name, ops, patch_first, original, x, replace):
    module = patch_copy(original) if patch_first else copy.deepcopy(original)
    unchanged = original(x)
    replace(owner, name)
    if not patch_first:
        sublayers.patch(module)
    with sublayers.use_backend("triton"), OpCounter() as counter:
        output = module(x)
    assert counter.counts == ({"glu": 1} if ops else {})
    torch.testing.assert_close(output, original(x))
    assert not torch.allclose(output, unchanged)


@pytest.mark.parametrize("replaced", ["F.silu", "F.linear", "Linear.forward", "Tensor.__mul__"])
def test_sublayers_module_calls_a_wrapped_function(replaced, original, x, replace):
    module = copy_to_swiglu(original)
    replace(*REPLACED[replaced][:2])
    with sublayers.use_backend("triton"):
        torch.testing.assert_close(module(x), original(x))


def test_function_wrapped_before_the_import_takes_effect_until_it_is_restored():
    script = """
import functools, torch
forward = torch.nn.Linear.forward
torch.nn.Linear.forward = functools.wraps(forward)(lambda self, x: 0 * forward(self, x))
import sublayers
module, x = sublayers.nn.SwiGLU(4, 8), torch.ones(4)
assert not module(x).any()
torch.nn.Linear.forward = forward
output = module(x)
assert "FFN" in output.grad_fn.name().upper()
"""
    environment.assert_success(environment.run_python("-c", script))


def test_activation_that_overrides_call_is_called(original, x):
    class Shifted(nn.SiLU):
        def __call__(self, x):
            return super().__call__(x) + 1

    module = patch_copy(original)
    module.act = original.act = Shifted()
    assert_same_results(module, original, x, UNFUSED)
    assert_same_results(patch_copy(original), original, x, UNFUSED)


def test_kind_of_gelu_is_read_on_each_call(original, x):
    original.act = nn.GELU()
    module = patch_copy(original.double())
    module.act.approximate = original.act.approximate = "tanh"
    torch.testing.assert_close(module(x.double()), original(x.double()))


@pytest.mark.parametrize(
    "register", [nn.Module.register_buffer, object.__setattr__], ids=["buffer", "tensor"]
)
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_weight_that_is_no_parameter_is_found(name, register, original, x):
    module = patch_copy(original)
    for layer in (module.up_proj, original.up_proj):
        value = 2 * getattr(layer, name).detach()
        delattr(layer, name)
        register(layer, name, value)
    with OpCounter() as counter:
        torch.testing.assert_close(module(x), original(x))
    assert counter.counts == {"glu_ffn": 1}


@pytest.mark.parametrize("number", [np.float32, np.float64])
def test_numpy_dropout_rate(number, original, x):
    outputs = []
    for rate in (number(0.25), 0.25):
        original.drop.p = rate
        outputs.append(run_forward_backward(patch_copy(original), x))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


@parametrize_fuse
def test_forward_mode_runs_the_original_on_any_backend(fuse, original, x):
    module = fuse(original)
    with sublayers.use_backend("triton"), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.flip(0))
        torch.testing.assert_close(*(tuple(forward_ad.unpack_dual(m(dual))) for m in (module, original)))


# DeepSpeed's ZeRO-3 and the hub's kernels

ZERO3 = """
import torch

class DeepSpeedZeRoOffload:
    def register(module, instrument):
        module.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
        module.register_forward_hook(instrument(lambda *_: None))
        module.register_forward_hook(lambda *_: None)
"""
NVTX = """
def instrument_w_nvtx(func):
    def wrapped_fn(*args):
        return func(*args)
    return wrapped_fn
"""


def exec_module(name, source):
    scope = {"__name__": name}
    exec(source, scope)
    return SimpleNamespace(**scope)


def test_hooks_of_zero3_leave_the_gate_fused_and_no_others_do(original, x):
    offload = exec_module("deepspeed.runtime.zero.parameter_offload", ZERO3).DeepSpeedZeRoOffload
    instrument = exec_module("deepspeed.utils.nvtx", NVTX).instrument_w_nvtx
    module = patch_copy(original)
    for child in module.modules():
        offload.register(child, instrument)
    assert_same_results(module, original, x, GATE_ALONE)

    zero3_hook = next(iter(module.act._forward_pre_hooks.values()))
    for hook in (instrument(lambda *_: None), functools.wraps(zero3_hook)(lambda *_: None)):
        with module.act.register_forward_hook(hook):
            assert_same_results(module, original, x, UNFUSED)


class HubLayer(nn.Module):
    def forward(self, input):
        return F.silu(input)


@pytest.mark.parametrize(
    ("repository", "layer", "ops"),
    [
        ("kernels-community/activation", "Silu", FUSED),
        ("kernels-community/activation", "Gelu", UNFUSED),
        ("someone/activation", "Silu", UNFUSED),
    ],
)
def test_only_the_hubs_kernel_for_the_same_activation_is_bypassed(
    repository, layer, ops, original, x, monkeypatch
):
    kernels = pytest.importorskip("kernels")
    loaded = kernels.LoadedKernel(
        metadata=None,
        module=SimpleNamespace(layers=SimpleNamespace(**{layer: HubLayer})),
        repo_info=SimpleNamespace(repo_id=repository),
    )
    monkeypatch.setattr(kernels, "get_loaded_kernels", lambda: [loaded])
    original.act = pytest.importorskip("transformers").activations.SiLUActivation()
    module = patch_copy(original)
    downloaded = type("Downloaded", (), {"load": lambda self: HubLayer})()
    with kernels.use_kernel_mapping({"SiLU": {"cpu": downloaded}}, inherit_mapping=False):
        kernels.kernelize(module, mode=kernels.Mode.TRAINING, device="cpu")
    assert module.act.forward.__func__ is HubLayer.forward
    assert_same_results(module, original, x, ops)

    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        module, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True
    )
    torch.testing.assert_close(compiled(x), original(x))
    assert ("glu_ffn" in graphs[0]) == bool(ops)


def test_activation_assigned_its_original_forward_stays_fused(original, x):
    module = patch_copy(original)
    module.act.forward = MethodType(nn.SiLU.forward, module.act)
    assert_same_results(module, original, x, FUSED)


def test_structural_pruning_finds_both_halves_of_a_packed_projection(device):
    pruning = pytest.importorskip("torch_pruning")

    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.packed, self.down = nn.Linear(16, 48), nn.Linear(24, 16)

        def forward(self, x):
            gate, up = self.packed(x).chunk(2, -1)
            return self.down(F.silu(gate) * up)

    original, x = Packed().to(device), make_input(7, 16, device=device)
    module = patch_copy(original)
    for model in (module, original):
        graph = pruning.DependencyGraph().build_dependency(model, example_inputs=x)
        graph.get_pruning_group(model.down, pruning.prune_linear_in_channels, idxs=[1, 5, 6]).prune()
    assert module.packed.out_features == 42
    torch.testing.assert_close(module.state_dict(), original.state_dict())
    assert_same_results(module, original, x, FUSED)
