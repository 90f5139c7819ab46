"""One process's training loop: checkpoints, offloaded activations, loss scaling, and the meta device."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import sublayers
from environment import DEVICE
from generic import parametrize_opinfos
from stacks import (
    MODEL_CASES,
    MODULES,
    PATCHED,
    assert_same_step,
    compute_loss,
    expect_kernels,
    make_batch,
    parametrize_cases,
    parametrize_tested_backend,
    run_step,
    use_pytorch,
    use_tested_backend,
)
from sublayers._testing.comparator import check_accuracy
from sublayers._testing.harness import compute_expected, run_fwd_bwd


def make_selective_checkpoint(saves):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)


# Each with whether it runs our forward again.
CHECKPOINTS = [
    (functools.partial(checkpoint, use_reentrant=True), True),
    (functools.partial(checkpoint, use_reentrant=False), True),
    (
        make_selective_checkpoint(lambda op: op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)),
        True,
    ),
    (make_selective_checkpoint(lambda op: op.namespace == "sublayers"), False),
]


@pytest.mark.quick
@parametrize_cases(MODEL_CASES)
@parametrize_tested_backend
def test_checkpointed_step_with_dropout_equals_an_ordinary_one(case):
    model, x = case.build_pair(dropout_p=0.3)[0], make_batch(1)

    def region(x):
        return model(x.sin())  # Our backward asks for the replay, in which PyTorch's ops must record too.

    with expect_kernels() as baseline_launches:
        expected = run_step(model, x, region)
    for wrap, replays in CHECKPOINTS:
        with expect_kernels() as launches:
            results = run_step(model, x, functools.partial(wrap, region))
        # A GPU adds some gradients atomically, in any order.
        torch.testing.assert_close(results, expected, **({} if x.is_cuda else {"rtol": 0, "atol": 0}))
        assert (len(launches) > len(baseline_launches)) == (replays and bool(baseline_launches))


@pytest.mark.parametrize("wrap", [CHECKPOINTS[1][0], CHECKPOINTS[3][0]], ids=["all", "selective"])
@parametrize_tested_backend
def test_compiled_checkpoint_replays_dropout(wrap):
    torch.compiler.reset()
    model, x = MODULES["SwiGLU"].build_original(dropout_p=0.3), make_batch()
    compiled = torch.compile(lambda x: wrap(model, x), fullgraph=True, backend="aot_eager")
    with use_tested_backend():
        compiled(x.clone().requires_grad_())
    assert_same_step(model, model, x, compiled)


@parametrize_opinfos
@parametrize_tested_backend
def test_saved_tensors_may_come_back_with_other_strides(opinfo):
    """Offloading hooks return copies, and a copy need not keep the strides or the alignment."""

    def copy_with_other_strides(tensor):
        reverse = tuple(reversed(range(tensor.ndim)))
        buffer = tensor.new_empty(tensor.numel() + 1)[1:]
        return buffer.view(tensor.shape[::-1]).permute(reverse).copy_(tensor)

    arguments = opinfo.basic.make_arguments(DEVICE)
    with (
        expect_kernels(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, copy_with_other_strides),
    ):
        results = run_fwd_bwd(opinfo.function, arguments)
    compute_expected(opinfo, arguments).assert_close(results)


def run_scaled_steps(model, x, scales):
    """For each scale, whether the optimiser stepped; and the last unscaled gradients."""
    optimizer, stepped = torch.optim.SGD(model.parameters(), lr=0.0), []
    optimizer.register_step_post_hook(lambda *_: stepped.__setitem__(-1, True))
    for scale in scales:
        stepped.append(False)
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=scale)
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.float16):
            loss = compute_loss(model(x))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    return stepped, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy sees the overflow.
@parametrize_cases(MODEL_CASES)
@parametrize_tested_backend
def test_gradient_scaler_sees_an_overflow_and_then_steps(case):
    (model, original), x, scales = case.build_pair(), make_batch(), (2.0**20, 2.0**5)
    with expect_kernels():
        stepped, gradients = run_scaled_steps(model, x, scales)
    with use_pytorch():
        expected_steps, eager = run_scaled_steps(original, x, scales)
        exact = run_step(original.double(), x.double())
    assert stepped == expected_steps == [False, True]
    assert gradients.keys() == eager.keys()
    assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}
    # As one vector: a few of them are zero but for rounding.
    joined = [torch.cat([values[name].flatten() for name in eager]) for values in (gradients, eager, exact)]
    check_accuracy("gradients", joined[0].half(), joined[1].half(), joined[2])


@parametrize_cases(MODULES)
@parametrize_tested_backend
def test_module_built_on_meta_is_initialised_as_one_built_directly(case):
    def initialize(module):
        torch.manual_seed(0)
        module.reset_parameters()
        return module

    with torch.device("meta"):
        module = case.make(0.0)
    with expect_kernels():  # whose memory checks fill `to_empty`'s memory with NaN
        output = case.call(initialize(module.to_empty(device=DEVICE)), make_batch())
        assert torch.equal(output, case.call(initialize(case.make(0.0).to(DEVICE)), make_batch()))


@parametrize_cases(PATCHED)
@parametrize_tested_backend
def test_model_patched_on_meta_is_loaded_and_trained(case):
    original = case.build_original()
    with torch.device("meta"):
        model = type(original)(case.make(0.0), case.call)
    assert sublayers.patch(model).patched
    model.to_empty(device=DEVICE).load_state_dict(original.state_dict())
    for name, buffer in original.named_buffers():  # State dicts leave out the tables of frequencies.
        model.get_buffer(name).copy_(buffer)
    assert_same_step(model, original, make_batch())


@parametrize_cases(MODEL_CASES)
@parametrize_tested_backend
def test_inference_mode_between_training_steps(case):
    model, original = case.build_pair()
    with torch.inference_mode():
        with expect_kernels():
            output = model(make_batch(1))
        with use_pytorch():
            torch.testing.assert_close(output, original(make_batch(1)), rtol=1e-4, atol=1e-4)
    assert_same_step(model, original, make_batch(1))
