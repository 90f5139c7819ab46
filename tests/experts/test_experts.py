"""What the generic tests cannot know of the experts: routing, idle experts, and indices that name none."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import sublayers
from environment import DEVICE
from generic import each_trial, warm_up
from sublayers._core import settings
from sublayers._core.opinfo import Maker
from sublayers._ops.experts import expert_linear, reference
from sublayers._ops.experts import torch as torch_backend
from sublayers._ops.experts.opinfo import chosen_experts
from sublayers._ops.experts.spec import empty_routing
from sublayers._ops.opinfos import OPINFOS
from sublayers._tools.bench.cases import shaped
from sublayers._tools.guard import guarded
from sublayers._tools.trials import Expected, differentiate, expect, run, trials
from sublayers.triton_kernels import launch
from sublayers.triton_kernels.experts import routing as routing_kernels

OPINFO = OPINFOS["glu_experts"]
each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])


def arguments_of(shape, dtype=torch.bfloat16):
    return shaped("glu_experts", shape).sample.arguments(DEVICE, dtype)


def every_trial(arguments):
    return [trial for backend in ("torch", "triton") for trial in each_trial(OPINFO, backend, arguments)]


MANY = pytest.param(33_000, 2, 5, marks=pytest.mark.full)  # chunks grow from here on


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [(0, 2, 3), (1, 1, 1), (64, 8, 32), (171, 3, 31), (1201, 4, 1024), (2600, 2, 5), MANY],
)
def test_routing_is_a_stable_sort(tokens, top_k, experts):
    index = torch.randint(-2, experts + 2, (tokens, top_k), generator=torch.Generator().manual_seed(0))
    index.view(-1)[::97] += 2**32  # its lower half may name an expert
    slots = index.flatten().tolist()
    bins = [expert if 0 <= expert < experts else experts for expert in slots]
    order = sorted(range(len(slots)), key=bins.__getitem__)
    rows = {slot: row for row, slot in enumerate(order) if bins[slot] < experts}
    counts = torch.tensor(bins, dtype=torch.int64).bincount(minlength=experts + 1)

    for route in (routing_kernels.route, lambda index, out: torch_backend.TorchProducts(out).route(index)):
        routing = empty_routing(index.to(DEVICE), experts)
        with guarded():
            route(index.to(DEVICE), routing)
        assert routing.order.tolist() == order
        assert routing.position.flatten().tolist() == [rows.get(slot, -1) for slot in range(len(slots))]
        assert routing.offsets.tolist() == [0, *counts.cumsum(0).tolist()[:-1]]


ROUTINGS = {
    "all to the first": lambda slots: slots * 0,
    "all to the last": lambda slots: slots * 0 + 3,
    "none": lambda slots: slots * 0 + 4,
    "whole tiles": lambda slots: slots // 16,
    "a row over a tile": lambda slots: slots // 17,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_plan_serves_every_routing(dtype):
    """A plan is recorded on one call's values, and must hold none of them."""
    arguments = arguments_of("24x8x8x4x2", dtype)
    for trial in every_trial(arguments):
        warm_up(trial, arguments)
        for routing in ROUTINGS.values():
            given = arguments | {"expert_index": routing(torch.arange(48, device=DEVICE)).view(24, 2)}
            expect(OPINFO, given).judge(run(trial, given))


@pytest.mark.quick
@pytest.mark.parametrize("shape", ["6x8x16x4x2", "gptoss-6x8x16x4x2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_what_is_not_chosen_is_not_read_and_gets_zeros(shape, dtype):
    arguments = arguments_of(shape, dtype)
    index = torch.tensor([[0, 3], [3, 4], [-1, 0], [2**40, -(2**63)], [3, 3], [0, 3]], device=DEVICE)
    arguments["expert_index"], strays = index, (index < 0) | (index > 3)
    stacks = [name for name in ("w_in", "w_down", "b_in", "b_down") if name in arguments]
    expected = expect(OPINFO, arguments)
    for name in stacks:
        arguments[name][1:3] = torch.nan
    arguments["expert_weight"][strays] = torch.nan
    arguments["x"][3] = torch.nan

    for trial in every_trial(arguments):
        results = run(trial, arguments)
        expected.judge(results)
        assert not any(results[name][1:3].any() for name in stacks)
        assert not results["expert_weight"][strays].any()
        assert not results["output"][3].any()
        assert not results["x"][3].any()


def test_nothing_that_grouped_mm_leaves_unwritten_is_used(monkeypatch):
    grouped_mm, calls = F.grouped_mm, []

    def as_on_a_gpu(left, right, *, offs):
        calls.append(out := grouped_mm(left, right, offs=offs))
        if out.ndim == 2:
            out[offs[-1] :] = torch.nan
        else:
            out[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return out

    monkeypatch.setattr(F, "grouped_mm", as_on_a_gpu)
    arguments = arguments_of("9x72x40x4x2")
    arguments["w_down"] = arguments["w_down"].mT.contiguous().mT
    arguments["expert_index"] = arguments["expert_index"] // 2 * 3 + (arguments["expert_index"] == 3)
    offered = trials(OPINFO, arguments, "triton", every_gpu=True)
    (trial,) = [trial for trial in offered if "grouped" in trial.forward]
    expect(OPINFO, arguments).judge(run(trial, arguments))
    assert len(calls) == 6


def test_pytorch_reads_no_value_while_a_graph_is_captured(monkeypatch):
    arguments = arguments_of("gptoss-9x8x16x4x2")
    arguments["expert_index"][::2, 0] = 4
    expected, (trial,) = expect(OPINFO, arguments), each_trial(OPINFO, "torch", arguments)
    monkeypatch.setattr(torch_backend, "is_capturing", lambda device: True)
    expected.judge(run(trial, arguments))

    call = OPINFO.call({k: v.to("meta") if torch.is_tensor(v) else v for k, v in arguments.items()})
    output, *kept = OPINFO.op.steps[0].torch(call, True)
    needs = ("x", "w_in", "w_down", "expert_weight", "b_in", "b_down")
    assert OPINFO.op.steps[1].torch(call, kept, output, needs).keys() == {*needs}


def test_transposed_weights_are_read_where_they_lie_and_get_gradients_alike(monkeypatch):
    arguments, read = arguments_of("gptoss-5x8x16x3x2"), set()

    def note(kernel, given):
        if given.get("weight") is not None:
            read.add(given["weight"].data_ptr())

    monkeypatch.setattr(launch, "observers", [note])
    for trial in every_trial(arguments):
        results = run(trial, arguments)
        assert results["w_in"].mT.is_contiguous()
        assert results["w_down"].mT.is_contiguous()
    assert read == {arguments["w_in"].data_ptr(), arguments["w_down"].data_ptr()}


@each_backend
@pytest.mark.parametrize(
    ("sizes", "dtype", "transposed", "needs"),
    [
        ((40, 3, 72, 136), torch.float16, False, None),
        ((9, 2, 20, 11), torch.bfloat16, True, None),
        ((9, 1, 8, 8), torch.float32, True, ("x",)),
        ((9, 2, 8, 8), torch.float32, False, ("bias",)),
        ((0, 2, 8, 8), torch.float32, False, None),
    ],
)
def test_projection_alone_matches_float64(backend, sizes, dtype, transposed, needs):
    (tokens, top_k, width, out), make = sizes, Maker(dtype, DEVICE)
    weight, index = make.weight(4, out, width), chosen_experts(make, tokens, 5, top_k)  # a fifth is no expert
    floats = {"x": make.normal(tokens, width), "bias": make.normal(4, out)}
    floats["weight"] = weight.mT.contiguous().mT if transposed else weight
    eager, exact = (
        differentiate(reference.expert_linear, given | {"expert_index": index})
        for given in (floats, {name: tensor.double() for name, tensor in floats.items()})
    )
    for _ in range(3):  # checked, recorded, replayed
        with sublayers.use_backend(backend), guarded() as launches:
            results = differentiate(expert_linear, floats | {"expert_index": index}, needs)
        assert bool(launches) == (backend == "triton")
        Expected(eager, exact, max(sizes)).judge(results)


def test_too_many_slots_for_32_bits_are_refused():
    arguments = arguments_of("1x8x8x2x1")
    for name in OPINFO.batched:
        arguments[name] = arguments[name].expand(2**30 + 1, -1)
    with pytest.raises(
        ValueError, match=r"expert_index must have at most 1073741824 elements, got \[1073741825"
    ):
        sublayers.glu_experts(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["skewed-4104x1032x776x64x6", "gptoss-4104x520x520x8x2", "3x2056x776x64x8"])
def test_full_gpu_is_right_and_repeats_itself(shape):
    arguments = arguments_of(shape)
    expected = expect(OPINFO, arguments)
    for trial in each_trial(OPINFO, "triton", arguments):
        first = run(trial, arguments)
        expected.judge(first)
        for _ in range(20):
            torch.testing.assert_close(run(trial, arguments), first, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_routing():
    arguments = arguments_of("600x64x64x8x2")
    grad = torch.ones_like(arguments["x"])
    for trial in every_trial(arguments):
        graph = torch.cuda.CUDAGraph()
        pins = dict(
            zip((step.name for step in OPINFO.op.steps), (trial.forward, trial.backward), strict=True)
        )
        with (
            sublayers.use_backend(trial.backend),
            settings.pin(pins),
            mock.patch.object(torch, "manual_seed"),
        ):
            differentiate(OPINFO.function, arguments, grad=grad)
            with torch.cuda.graph(graph):
                results = differentiate(OPINFO.function, arguments, grad=grad)
        arguments["expert_index"].add_(3).remainder_(9)
        graph.replay()
        expect(OPINFO, arguments, grad).judge(results)


@pytest.mark.quick
@pytest.mark.parametrize("weight_dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("routing_weight", "grad_value", "w_down_value", "x_scale"),
    [
        pytest.param(0.05, 4096, 1, 1 / 16, id="large_gradient"),
        pytest.param(-0.05, 1, 4096, 1 / 16, id="large_w_down"),
        pytest.param(0, 4096, 1, 1 / 16, id="zero_routing_weight"),
        pytest.param(1024, 2**-14, 2**-14, 1, id="small_gradient"),
        pytest.param(256, 2**-14, 2**-10, 16, id="large_product"),
        pytest.param(2**-14, 1024, 1, 1 / 16, id="small_product"),
    ],
)
def test_float16_backward_applies_the_routing_weight_before_rounding(
    routing_weight, grad_value, w_down_value, x_scale, weight_dtype
):
    """`grad @ w_down` or the weighted product is outside the range of float16, and eager rounds neither."""
    arguments = arguments_of("6x32x16x3x2", torch.float16)
    arguments["x"] *= x_scale
    arguments["w_down"].fill_(w_down_value)
    arguments["expert_weight"] = torch.full((6, 2), routing_weight, dtype=weight_dtype, device=DEVICE)
    grad = torch.full_like(arguments["x"], grad_value)
    expected = expect(OPINFO, arguments, grad)
    assert all(result.isfinite().all() for result in expected.eager.values())
    for trial in trials(OPINFO, arguments, "torch") + trials(OPINFO, arguments, "triton", every_gpu=True):
        expected.judge(run(trial, arguments, grad=grad))
