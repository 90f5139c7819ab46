"""What the gated feed-forward saves, computes and copies."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from environment import BACKENDS, DEVICE
from generic import require_pairs, set_launch_hook
from sublayers._ops.common import dropout
from sublayers._ops.glu import reference
from sublayers._testing.harness import compute_expected, run_pair
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.registry import OPINFOS

NUM_TOKENS, WIDTH, HIDDEN = 40, 16, 136


def make_ffn_arguments():
    factory = TensorFactory(torch.bfloat16, DEVICE)
    in_proj = {name: factory.weight(HIDDEN, WIDTH) for name in ("w_gate", "w_up")}
    return {"x": factory.normal(NUM_TOKENS, WIDTH), **in_proj, "w_down": factory.weight(WIDTH, HIDDEN)}


def count_saved_hidden_tensors(function, **options):
    storages = {}

    def record(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    leaves = {name: tensor.requires_grad_() for name, tensor in make_ffn_arguments().items()}
    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        function(**leaves, **options)
    return sum(size // (NUM_TOKENS * HIDDEN) for size in storages.values())


@pytest.mark.quick
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_forward_saves_two_hidden_tensors_or_none(backend):
    assert count_saved_hidden_tensors(reference.glu_ffn) == 4
    with sublayers.use_backend(backend):
        assert count_saved_hidden_tensors(sublayers.glu_ffn) == 2
        assert count_saved_hidden_tensors(sublayers.glu_ffn, dropout_p=0.5) == 2
        assert count_saved_hidden_tensors(sublayers.glu_ffn, recompute=True) == 0


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each Triton launch."""
    launches = []
    set_launch_hook(monkeypatch, lambda kernel, kernel_args: launches.append(kernel_args))
    return launches


def test_fused_forward_without_gradients_writes_only_postact(launches):
    arguments = make_ffn_arguments()
    for pair in require_pairs(OPINFOS["glu_ffn"], "triton", arguments):
        if "cublas" not in pair.forward:
            run_pair(pair, arguments, needs_grad=())
    assert [(kernel_args["gate"], kernel_args["up"]) for kernel_args in launches] == [(None, None)] * 3


@pytest.mark.parametrize(
    ("needs_grad", "num_matmuls"),
    [(("x",), 3), (("w_down",), 1), (("w_gate",), 2), (("x", "w_gate", "w_up", "w_down"), 6)],
)
def test_only_required_gradients_are_computed(needs_grad, num_matmuls):
    """Counts the matmuls that run, and compares the op's FLOP formula with that count."""
    opinfo, arguments = OPINFOS["glu_ffn"], make_ffn_arguments()
    op_args = opinfo.make_args(arguments)
    _, *saved = opinfo.op.forward.torch(op_args, True)

    class Counter(TorchDispatchMode):
        num_matmuls = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.num_matmuls += op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm_)
            return op(*args, **kwargs or {})

    with Counter() as counter:
        assert opinfo.op.backward.torch(op_args, saved, op_args.x, needs_grad).keys() == {*needs_grad}
    assert counter.num_matmuls == num_matmuls

    leaves = [arguments[name].requires_grad_() for name in needs_grad]
    output = sublayers.glu_ffn(**arguments)
    with FlopCounterMode(display=False) as flops:
        torch.autograd.grad(output, leaves, output)
    assert flops.get_total_flops() == num_matmuls * 2 * NUM_TOKENS * WIDTH * HIDDEN


def test_strided_halves_are_not_copied(launches):
    z = TensorFactory(torch.bfloat16, DEVICE).normal(3, 5, 2 * HIDDEN)
    with sublayers.use_backend("triton"):
        sublayers.glu(*z.chunk(2, -1))
        sublayers.glu_packed(z)
    halves = z.data_ptr(), z[..., HIDDEN:].data_ptr()
    assert [(kernel_args["gate"].data_ptr(), kernel_args["up"].data_ptr()) for kernel_args in launches] == [
        halves,
        halves,
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize(("tokens", "width"), [(8200, 72), (8200, 776), (13, 4104)])
def test_full_occupancy_is_accurate_and_deterministic(backend, tokens, width):
    """The samples leave a GPU nearly idle: no persistent CTA computes a second tile, and no race appears."""
    opinfo, factory, hidden = OPINFOS["glu_ffn"], TensorFactory(torch.bfloat16, DEVICE), 4104
    in_proj = {name: factory.weight(hidden, width) for name in ("w_gate", "w_up")}
    arguments = {"x": factory.normal(tokens, width), **in_proj, "w_down": factory.weight(width, hidden)}
    expected = compute_expected(opinfo, arguments)
    for pair in require_pairs(opinfo, backend, arguments):
        first = run_pair(pair, arguments)
        expected.assert_close(first)
        for _ in range(20):
            torch.testing.assert_close(run_pair(pair, arguments), first, rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("limit", [2.0, 1.7])
def test_gradient_at_the_limit_matches_pytorch(backend, limit):
    boundary = torch.tensor(limit, dtype=torch.bfloat16, device=DEVICE)
    values = torch.stack([boundary.nextafter(boundary * 0), boundary, boundary.nextafter(boundary * 2)])
    arguments = {"gate": values.repeat(2, 1), "up": torch.stack([values, -values]), "limit": limit}
    (pair,) = require_pairs(OPINFOS["glu"], backend, arguments)
    results, eager = run_pair(pair, arguments), compute_expected(OPINFOS["glu"], arguments).eager
    for name in ("gate", "up"):
        assert (results[name] != 0).tolist() == (eager[name] != 0).tolist()
        assert results[name][:, 0].all()
        assert not results[name][:, 2].any()
    assert torch.equal(run_pair(pair, arguments, needs_grad=("up",))["up"], results["up"])


def test_dropout_follows_the_generator():
    arguments = make_ffn_arguments() | {"dropout_p": 0.5}
    (pair, *_) = require_pairs(OPINFOS["glu_ffn"], "triton", arguments)
    first = run_pair(pair, arguments)["output"]
    assert torch.equal(run_pair(pair, arguments)["output"], first)
    with pair.activate():
        assert not torch.equal(sublayers.glu_ffn(**arguments), first)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_mask_is_uncorrelated(p):
    size = 1024
    rows, columns = torch.arange(size)[:, None], torch.arange(size)

    def make_normalized_mask(seed):
        keep_mask = dropout.make_keep_mask(torch.tensor([seed]), rows, columns, p).double()
        return (keep_mask - (1 - p)) / (p * (1 - p)) ** 0.5

    mask = make_normalized_mask(0x0123456789ABCDEF)
    pairs = [
        mask.roll(1, 0),
        mask.roll(1, 1),
        mask.T,
        make_normalized_mask(0x7EDCBA9876543210),
        torch.ones_like(mask),
    ]
    assert all(abs((mask * other).mean()) < 5 / size for other in pairs)
    assert all(0.9 < (mask.sum(axis) / size**0.5).std() < 1.1 for axis in (0, 1))
