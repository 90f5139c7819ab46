"""A checkpoint gives the gradients of the same step without one, whatever changes before backward."""

import contextlib
import functools
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import DEVICE
from generic import parametrize_opinfos
from mixtures import make_mixture
from patching import LlamaLike, OpCounter, make_input, patch_copy
from stacks import MODULES, PATCHED, WIDTH, Model, compute_loss, make_batch
from sublayers._runtime.autograd import checkpointing
from sublayers._runtime.dispatch.selection import Selection
from sublayers._runtime.launch.hooks import register_hook

pytestmark = pytest.mark.quick

reentrant = functools.partial(checkpoint, use_reentrant=True)
non_reentrant = functools.partial(checkpoint, use_reentrant=False)
parametrize_checkpoints = pytest.mark.parametrize(
    "wrap", [reentrant, non_reentrant], ids=["reentrant", "non-reentrant"]
)
parametrize_phases = pytest.mark.parametrize("phase", ["forward", "backward"])


def call_directly(function, *args):
    return function(*args)


def make_feed_forward():
    module = LlamaLike().to(DEVICE)
    module.drop.p = 0.3
    return patch_copy(module)


def make_lora(**options):
    from adapted import add_lora

    return patch_copy(add_lora(lora_dropout=0.3), **options)


def make_mixture_block(name, call):
    layer = make_mixture(name, num_experts_per_tok=2).model.layers[0]
    return patch_copy(Model(layer.mlp if name == "mixtral" else layer.feed_forward, call).to(DEVICE))


def make_t5_encoder():
    from attention_models import MODELS

    encoder = MODELS["t5"].build(DEVICE, dropout_rate=0.3, num_layers=1).encoder.train()
    return patch_copy(Model(encoder, lambda inner, x: inner(inputs_embeds=x)[0]))


def make_case_model(case):
    return case.build_pair(dropout_p=0.3)[0]


MODEL_FACTORIES = {
    "feed-forward": make_feed_forward,
    "lora": make_lora,
    "lora-chunks": functools.partial(make_lora, chunk_tokens=8),
    "mixtral": functools.partial(make_mixture_block, "mixtral", lambda inner, x: inner(x)),
    "llama4": functools.partial(make_mixture_block, "llama4_text", lambda inner, x: inner(x)[0]),
    "t5": make_t5_encoder,
    "GLUExperts": lambda: Model(
        sublayers.nn.GLUExperts(4, WIDTH, 8, device=DEVICE),
        lambda inner, x: inner(x[0], *x[0, :, :4].topk(2)[::-1]),
    ),
} | {name: functools.partial(make_case_model, case) for name, case in (MODULES | PATCHED).items()}


@pytest.fixture(params=MODEL_FACTORIES)
def model(request, monkeypatch):
    if request.param == "t5":  # Even these short inputs then take the fused attention.
        for name in ("_MAX_SHORT_QUERIES", "_MAX_SHORT_SCORES", "_MAX_SHORT_SCORES_CPU"):
            monkeypatch.setattr(f"sublayers.adapters.models.attention.common.{name}", 0)
    return MODEL_FACTORIES[request.param]()


class PassThroughMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def add_hook(module):
    return module.register_forward_hook(lambda *_: None)


def wrap_attribute(owner, name):
    """As a profiler does."""
    function = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: function(*args, **kwargs))


CHANGES = {
    "FlopCounterMode": lambda: FlopCounterMode(display=False),
    "function mode": PassThroughMode,
    "use_backend": lambda: sublayers.use_backend("torch"),
    **{
        f"wrapped F.{name}": functools.partial(wrap_attribute, F, name)
        for name in ("linear", "silu", "gelu", "dropout", "softmax", "layer_norm")
    },
}


def compute_gradients(model, run, change=contextlib.nullcontext, phase="forward"):
    """The gradients of a step in which `change` is entered for `phase` alone."""
    model.zero_grad()
    x = make_batch().requires_grad_()
    torch.manual_seed(0)
    with change() if phase == "forward" else contextlib.nullcontext():
        loss = compute_loss(run(x))
    with change() if phase == "backward" else contextlib.nullcontext():
        loss.backward()
    return {"input": x.grad} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_checkpoints_change_no_gradient(model, change, phase, label):
    def run_region(x):
        return model(x.sin()).sin()

    expected = compute_gradients(model, run_region, change, phase)
    for wrap in (reentrant, non_reentrant):
        actual = compute_gradients(model, functools.partial(wrap, run_region), change, phase)
        prefix = f"{label}, {wrap.keywords}: "
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, msg=prefix.__add__)


@parametrize_phases
def test_mode_or_setting_around_one_phase(model, phase):
    for label, change in CHANGES.items():
        assert_checkpoints_change_no_gradient(model, change, phase, label)


@parametrize_phases
def test_hook_on_any_submodule_during_one_phase(model, phase):
    with sublayers.use_backend("torch"):  # gMLP is then fused on a CPU too.
        for name, module in model.named_modules():
            if type(module).forward is not nn.Module.forward:  # A container is never called.
                assert_checkpoints_change_no_gradient(model, functools.partial(add_hook, module), phase, name)


@parametrize_checkpoints
@parametrize_phases
def test_function_mode_inside_the_checkpoint_during_one_phase(wrap, phase):
    """`Tensor.backward` suspends a function mode around it, so this one is entered by the region."""
    model, modes = make_feed_forward(), []

    def run_region(x):
        with PassThroughMode() if modes else contextlib.nullcontext():
            return model(x)

    @contextlib.contextmanager
    def enable_mode():
        modes.append(True)
        yield
        modes.clear()

    actual = compute_gradients(model, functools.partial(wrap, run_region), enable_mode, phase)
    torch.testing.assert_close(actual, compute_gradients(model, run_region, enable_mode, phase))


@parametrize_checkpoints
@parametrize_opinfos
def test_op_is_replayed_on_the_backend_of_its_forward_pass(opinfo, wrap):
    arguments = opinfo.basic.make_arguments(DEVICE)
    name = next(name for name, value in arguments.items() if torch.is_tensor(value))
    gradients = []
    for call in (call_directly, wrap):
        x, selections = arguments[name].detach().requires_grad_(), []
        with sublayers.use_backend("torch"):
            output = call(
                lambda x: compute_loss(get_first_output(opinfo.function(**arguments | {name: x}))), x
            )
        with sublayers.use_backend("triton"), register_hook(Selection, selections.append):
            output.backward()
        assert {each.candidate.name for each in selections} == {"torch"}
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def get_first_output(output):
    return output[0] if isinstance(output, tuple) else output


def call_with_and_without_hook(model, wrap, x):
    """Three calls of one module, of which the second is not fully fused."""
    x = wrap(model, x)
    with add_hook(model.drop):
        x = wrap(model, x)
    return wrap(model, x)


@parametrize_checkpoints
def test_each_checkpoint_of_a_shared_module_repeats_its_own_path(wrap):
    model = make_feed_forward()
    actual = compute_gradients(model, functools.partial(call_with_and_without_hook, model, wrap))
    expected = compute_gradients(model, functools.partial(call_with_and_without_hook, model, call_directly))
    torch.testing.assert_close(actual, expected)


def offload_saved_tensors(function, *args):
    with torch.autograd.graph.save_on_cpu():
        return function(*args)


@parametrize_checkpoints
@pytest.mark.parametrize(
    "inner",
    [call_directly, reentrant, non_reentrant, offload_saved_tensors],
    ids=["direct", "reentrant", "non-reentrant", "save_on_cpu"],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@parametrize_phases
def test_nested_regions_with_several_calls(wrap, inner, phase):
    model = make_feed_forward()
    change = functools.partial(add_hook, model.down_proj)

    def run_region(inner, x):
        return call_with_and_without_hook(model, inner, x).sin()

    actual = compute_gradients(model, lambda x: wrap(functools.partial(run_region, inner), x), change, phase)
    expected = compute_gradients(model, functools.partial(run_region, call_directly), change, phase)
    torch.testing.assert_close(actual, expected)


@parametrize_checkpoints
def test_repeated_backward_on_another_thread(wrap):
    model, gradients = make_feed_forward(), []
    for call in (call_directly, wrap):
        x = make_batch().requires_grad_()
        torch.manual_seed(0)
        with add_hook(model.drop):
            loss = compute_loss(call(model, x))
        with ThreadPoolExecutor(1) as executor:
            for _ in range(2):
                executor.submit(loss.backward, retain_graph=True).result()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


class CustomCheckpoint(torch.autograd.Function):
    """Has the structure of DeepSpeed's and Megatron's."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        torch.manual_seed(0)
        with torch.enable_grad():
            ctx.function(x).backward(grad)
        return None, x.grad


@parametrize_phases
def test_another_librarys_reentrant_checkpoint(phase):
    model = make_feed_forward()
    change = functools.partial(add_hook, model.drop)
    actual = compute_gradients(model, functools.partial(CustomCheckpoint.apply, model), change, phase)
    torch.testing.assert_close(actual, compute_gradients(model, model, change, phase))


@parametrize_checkpoints
def test_patching_again_before_backward(wrap):
    model = make_feed_forward()
    expected = compute_gradients(model, model)

    def patch_again():
        sublayers.patch(model, chunk_tokens=4)
        return contextlib.nullcontext()

    actual = compute_gradients(model, functools.partial(wrap, model), patch_again, "backward")
    torch.testing.assert_close(actual, expected)


def compile_model(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@parametrize_checkpoints
@pytest.mark.parametrize("prepare", [lambda model: model, compile_model], ids=["eager", "compiled"])
@pytest.mark.parametrize("change", [sublayers.patch, sublayers.unpatch])
def test_patch_or_unpatch_before_backward(wrap, prepare, change):
    model = make_feed_forward()
    if change is sublayers.patch:
        sublayers.unpatch(model)
    expected, classes = compute_gradients(model, model), []

    def apply_change():
        change(model)
        classes.append(type(model))
        return contextlib.nullcontext()

    actual = compute_gradients(model, functools.partial(wrap, prepare(model)), apply_change, "backward")
    torch.testing.assert_close(actual, expected)
    assert classes == [type(model)]
    assert (type(model) is LlamaLike) == (change is sublayers.unpatch)


@parametrize_checkpoints
def test_checkpoints_from_before_during_and_after_a_patch_share_a_backward_pass(wrap):
    model = make_feed_forward()

    def run_three_calls(call, x):
        for change in (sublayers.unpatch, sublayers.patch, sublayers.unpatch):
            change(model)
            x = call(model, x)
        return x

    actual = compute_gradients(model, functools.partial(run_three_calls, wrap))
    torch.testing.assert_close(
        actual, compute_gradients(model, functools.partial(run_three_calls, call_directly))
    )


def assert_compiled_replay_repeats_forward(model, change):
    """Each step reuses the graphs of those before it, whichever state they were traced in."""
    compiled = compile_model(model)
    for wrap, phase in itertools.product((reentrant, non_reentrant), ("forward", "backward")):
        with torch._dynamo.config.patch(recompile_limit=16):
            expected = compute_gradients(model, compiled, change, phase)
            actual = compute_gradients(model, functools.partial(wrap, compiled), change, phase)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "suffix"),
    [
        ("feed-forward", "drop"),
        pytest.param("lora", "down_proj", marks=pytest.mark.full),
        pytest.param("lora-chunks", "down_proj", marks=pytest.mark.full),
        pytest.param("SwiGLU", "down_proj", marks=pytest.mark.full),
        pytest.param("llama4", "router", marks=pytest.mark.full),
        pytest.param("t5", "SelfAttention", marks=pytest.mark.full),
    ],
    indirect=["model"],
)
@pytest.mark.filterwarnings("ignore:sublayers does not apply chunk_tokens")
def test_hook_in_a_compiled_module_during_one_phase(model, suffix):
    child = next(module for name, module in model.named_modules() if name.endswith(suffix))
    assert_compiled_replay_repeats_forward(model, functools.partial(add_hook, child))


@pytest.mark.full
@pytest.mark.parametrize("name", ["wrapped F.linear", "wrapped F.silu", "wrapped F.dropout", "use_backend"])
def test_setting_around_one_phase_of_a_compiled_module(name):
    assert_compiled_replay_repeats_forward(make_feed_forward(), CHANGES[name])


@parametrize_checkpoints
@pytest.mark.parametrize("make_model", [make_feed_forward, MODEL_FACTORIES["SwiGLU"]], ids=["patched", "own"])
def test_compiled_module_in_an_eager_checkpoint(make_model, wrap):
    model = make_model()
    actual = compute_gradients(model, functools.partial(wrap, compile_model(model)))
    torch.testing.assert_close(actual, compute_gradients(model, model))


@parametrize_checkpoints
def test_both_passes_are_fused_for_frozen_weights(wrap):
    model = patch_copy(LlamaLike().to(DEVICE).requires_grad_(False))
    with OpCounter() as counter:
        compute_gradients(model, functools.partial(wrap, lambda x: model(x.sin()).sin()))
    assert counter.counts == {"glu_ffn": 2, "glu_ffn_backward": 1}


def test_replay_that_cannot_draw_the_same_mask_raises():
    class OtherDropout(nn.Dropout):
        pass

    model = make_feed_forward()
    output = reentrant(model, make_input(3, WIDTH, device=DEVICE).requires_grad_())
    model.drop = OtherDropout(0.3)
    with pytest.raises(RuntimeError, match=r"1 dropout masks in the forward pass .* LlamaLike and 0 in its"):
        output.sum().backward()


@parametrize_checkpoints
@pytest.mark.parametrize("runs_backward", [False, True])
def test_log_is_freed_with_the_graph(wrap, runs_backward, monkeypatch):
    logs, log_class = weakref.WeakSet(), checkpointing._CallLog
    monkeypatch.setattr(checkpointing, "_CallLog", lambda: logs.add(log := log_class()) or log)
    output = wrap(make_feed_forward(), make_batch().requires_grad_())
    assert len(logs) == 1
    if runs_backward:
        output.sum().backward()
    del output
    gc.collect()
    assert not logs
    assert checkpointing.state.decisions is None
