"""LoRA adapters as arguments of `glu_experts` and `expert_linear`: gradients, costs and bad input."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import sublayers
from compiled_code import assert_kernels_compile
from environment import DEVICE
from generic import require_pairs, skip_kernels, warm_up
from sublayers._ops.experts import backend_torch, reference
from sublayers._runtime.hardware import get_gpu
from sublayers._testing.harness import compute_expected, get_candidate_pairs, run_fwd_bwd, run_pair
from sublayers._testing.opinfo import get_float_tensors
from sublayers._testing.opinfos.builders import BF16, F16, F32
from sublayers._testing.opinfos.experts import get_in_proj_arguments, make_sample
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.cases import make_case
from sublayers._tools.bench.experts import run_merged
from sublayers._tools.bench.memory import measure_peak_bytes

OPINFO, LINEAR = OPINFOS["glu_experts"], OPINFOS["expert_linear"]
ADAPTERS = ("lora_in_a", "lora_in_b", "lora_down_a", "lora_down_b")
FROZEN = ("x", "expert_weight")


def make_arguments(dtype, features="", sizes=(6, 24, 16, 8), experts=3, ranks=(8, 3), **options):
    sample = make_sample("", dtype, sizes, experts, 2, features, ranks=ranks, **{"lora_scale": 0.7} | options)
    return sample.make_arguments(DEVICE)


def remove_adapters(arguments):
    return {name: value for name, value in arguments.items() if not name.startswith("lora_")}


def get_all_pairs(arguments):
    return [
        *require_pairs(OPINFO, "torch", arguments),
        *get_candidate_pairs(OPINFO, arguments, "triton", all_gpus=DEVICE.type == "cpu"),
    ]


@pytest.mark.quick
def test_the_reference_is_that_of_merged_weights():
    arguments = make_arguments(torch.float64, "b_in b_down invalid")
    expected = run_fwd_bwd(lambda **inputs: run_merged(reference.glu_experts, **inputs), arguments)
    torch.testing.assert_close(run_fwd_bwd(OPINFO.reference, arguments), expected)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_each_gradient_alone_has_its_inputs_saved(dtype, recompute):
    experts = make_arguments(dtype, "b_in b_down invalid", recompute=recompute)
    for opinfo, arguments in ((OPINFO, experts), (LINEAR, get_in_proj_arguments(experts))):
        expected, (pair,) = compute_expected(opinfo, arguments), require_pairs(opinfo, "torch", arguments)
        for needs_grad in [(), *((name,) for name in get_float_tensors(arguments))]:
            expected.assert_close(run_pair(pair, arguments, needs_grad))


@pytest.mark.parametrize(
    ("needs_grad", "recompute"),
    [((), False), (("lora_down_a",), False), (("lora_in_a", "lora_down_b"), True)],
    ids=str,
)
def test_kernels_serve_partial_gradients(needs_grad, recompute):
    arguments = make_arguments(BF16, recompute=recompute)
    expected, pairs = compute_expected(OPINFO, arguments), get_all_pairs(arguments)
    assert len(pairs) > 1
    for pair in pairs:
        expected.assert_close(run_pair(pair, arguments, needs_grad))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_unused_experts_adapters_are_not_read_and_get_zero_gradients(dtype):
    """This replays a plan, also of the `grouped_mm` candidate, with float32 adapters."""
    arguments = make_arguments(dtype, "unused invalid")
    expected = compute_expected(OPINFO, arguments)
    for name in ADAPTERS:
        arguments[name] = arguments[name].float()
        arguments[name][1] = torch.nan
    for pair in get_all_pairs(arguments):
        warm_up(pair, arguments)
        results = run_pair(pair, arguments)
        expected.assert_close({name: result.to(dtype) for name, result in results.items()})
        assert not any(results[name][1].any() for name in ADAPTERS)


@pytest.mark.parametrize(
    ("routing_weight", "grad_value", "a_value", "b_value", "lora_scale"),
    [
        pytest.param(2**-10, 64, 2**-10, 2048, 1.0, id="large_b"),
        pytest.param(2**-10, 16, 512, 2**-2, 1.0, id="large_a"),
        pytest.param(1024, 2**-14, 2**-2, 2**-14, 1.0, id="small_gradient"),
        pytest.param(1, 4096, 512, 2**-12, 2**-6, id="small_lora_scale"),
    ],
)
def test_float16_gradients_stay_in_range_where_eager_does(
    routing_weight, grad_value, a_value, b_value, lora_scale
):
    arguments = make_arguments(F16, ranks=(0, 8), lora_scale=lora_scale)
    arguments["x"] /= 8
    for name, value in (
        ("expert_weight", routing_weight),
        ("lora_down_a", a_value),
        ("lora_down_b", b_value),
    ):
        arguments[name].fill_(value)
    grad = torch.full((6, 8), grad_value, dtype=F16, device=DEVICE)
    expected = compute_expected(OPINFO, arguments, grad)
    assert all(result.isfinite().all() for result in expected.eager.values())
    for pair in get_all_pairs(arguments)[:2]:
        expected.assert_close(run_pair(pair, arguments, grad=grad))


def test_float16_gradients_of_a_do_not_underflow_while_b_is_small():
    arguments = make_arguments(F16, "float32", (16, 64, 32, 64), experts=2, ranks=(8, 8))
    for name in ("lora_in_b", "lora_down_b"):
        arguments[name] *= 1e-4 / arguments[name].std()
    grad = (1e-3 * torch.randn(16, 64, device=DEVICE)).half()
    needs_grad = "x", "lora_in_a", "lora_down_a"
    exact = compute_expected(OPINFO, arguments, grad, needs_grad).exact
    for pair in get_all_pairs(arguments):
        results = run_pair(pair, arguments, needs_grad, grad)
        for name in needs_grad:  # Unscaled, the error is 0.02.
            assert (results[name] - exact[name]).norm() < 0.002 * exact[name].norm(), (pair, name)


def test_pytorch_backend_reads_no_value_while_a_graph_is_captured(monkeypatch):
    arguments = make_arguments(F32, "invalid")
    expected, (pair,) = compute_expected(OPINFO, arguments), require_pairs(OPINFO, "torch", arguments)
    monkeypatch.setattr(backend_torch, "is_capturing", lambda device: True)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: pytest.fail("the offsets were read"))
    expected.assert_close(run_pair(pair, arguments))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "needs_grad", [(*FROZEN, *ADAPTERS), ("x",), *((name,) for name in ADAPTERS)], ids=str
)
def test_the_flop_formulas_count_what_runs(needs_grad, recompute):
    args = OPINFO.make_args(make_arguments(F32, ranks=(8, 16), recompute=recompute))
    with FlopCounterMode(display=False) as counter:
        output, *saved = OPINFO.op.forward.torch(args, True)
    assert counter.get_total_flops() == args.count_flops()
    with FlopCounterMode(display=False) as counter:
        assert OPINFO.op.backward.torch(args, saved, output, needs_grad).keys() == {*needs_grad}
    assert counter.get_total_flops() == args.count_backward_flops(needs_grad)


class AllocationRecorder(TorchDispatchMode):
    """Records the most elements in any result that is not a view."""

    max_numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.max_numel = max(self.max_numel, result.numel())
        return result


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_rank_8_costs_little_more_than_frozen_experts(backend):
    adapted = make_arguments(F32, sizes=(512, 256, 96, 256), experts=32, ranks=(8, 8))

    def measure_step(arguments):
        def run_step():
            run_fwd_bwd(OPINFO.function, arguments, (*FROZEN, *ADAPTERS), arguments["x"])

        with FlopCounterMode(display=False) as counter:
            run_step()
        return counter.get_total_flops(), measure_peak_bytes(run_step, DEVICE)

    with sublayers.use_backend(backend), skip_kernels():
        (flops, peak), (frozen_flops, frozen_peak) = map(measure_step, (adapted, remove_adapters(adapted)))
    print(f"FLOPs {flops} / {frozen_flops}, peak bytes {peak} / {frozen_peak}")
    assert frozen_flops < flops <= 1.2 * frozen_flops
    assert frozen_peak < peak <= 1.6 * frozen_peak

    args, recorder = OPINFO.make_args(adapted), AllocationRecorder()
    forward, backward = (
        each.torch
        if backend == "torch"
        else each.kernels[backend](args.get_problem(), get_gpu(DEVICE))[0].run
        for each in OPINFO.op.passes
    )
    with skip_kernels(), recorder:
        output, *saved = forward(args, True)
        backward(args, saved, output, (*FROZEN, *ADAPTERS))
    assert recorder.max_numel <= 1024 * 256 < adapted["w_down"].numel()  # one result for each assignment


@pytest.mark.quick
@pytest.mark.parametrize(("recompute", "megabytes"), [(False, 240), (True, 38)])
def test_saved_bytes_at_qwen3s_sizes(recompute, megabytes):
    arguments, saved = make_case("glu_experts", "lora-8192x2048x768x128x8").sample.make_arguments("meta"), []
    for name in (*FROZEN, *ADAPTERS):
        arguments[name].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        OPINFO.function(**arguments, recompute=recompute)
    parameters = [arguments[name] for name in ("w_in", "w_down", *ADAPTERS)]
    activations = [tensor for tensor in saved if not any(tensor is each for each in parameters)]
    assert round(sum(tensor.nbytes for tensor in activations) / 1e6) == megabytes


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, b: a, TypeError, r"lora_in must be a pair of tensors \(a, b\), or None, got Tensor"),
        (lambda a, b: (a, b, b), TypeError, "lora_in must be a pair .* got 3 items"),
        (lambda a, b: (a, None), TypeError, r"lora_in\[1\] must be a tensor, got NoneType"),
        (
            lambda a, b: (a.half(), b),
            TypeError,
            r"lora_in\[0\] must have the dtype of x, .* got torch.float16",
        ),
        (lambda a, b: (a, b.to("meta")), ValueError, r"lora_in\[1\] must be on the device of x"),
        (
            lambda a, b: (a[0], b),
            ValueError,
            r"lora_in\[0\] must have the shape \[experts, rank, width\], got",
        ),
        (lambda a, b: (b, a), ValueError, r"lora_in\[0\] must .* = \[3, 32, 24\], got \[3, 32, 8\]"),
        (lambda a, b: (a, b[..., 1:]), ValueError, r"lora_in\[1\] must .* = \[3, 32, 8\], got \[3, 32, 7\]"),
        (lambda a, b: (a[:, :0], b[..., :0]), ValueError, r"lora_in\[0\] must have a rank of at least 1"),
    ],
)
def test_bad_adapters_raise(change, error, message):
    arguments = make_arguments(BF16)
    lora_in = change(arguments["lora_in_a"], arguments["lora_in_b"])
    with pytest.raises(error, match=message):
        sublayers.glu_experts(**remove_adapters(arguments), lora_in=lora_in)


@pytest.mark.full
@pytest.mark.compiles
@pytest.mark.parametrize("arch", [80, 90, 120])
def test_kernels_fit_and_have_no_register_race(arch):
    assert_kernels_compile(
        arch, *(f"glu_experts/{each.name}" for each in OPINFO.samples if "lora" in each.name)
    )
