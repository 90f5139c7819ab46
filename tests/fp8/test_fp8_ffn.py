"""The feed-forward in FP8, against float64 and against the emulation of its recipe."""

import functools
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sublayers
from environment import BACKENDS, DEVICE
from fp8_support import (
    CANDIDATES,
    EMULATION_RTOL,
    EXACT_RTOL,
    assert_relative_errors,
    count_products,
    make_ffn_arguments,
    requires_fp8,
    run_candidate,
)
from generic import apply_mutation
from sublayers._ops.fp8 import recipe
from sublayers._runtime import config
from sublayers._runtime.dispatch import selection
from sublayers._runtime.hardware import get_gpu, simulate_gpu
from sublayers._runtime.launch import hooks
from sublayers._testing.comparator import MismatchError
from sublayers._testing.harness import compute_expected, make_grad_output, run_fwd_bwd
from sublayers._testing.opinfo import Mutation, get_float_tensors
from sublayers._testing.registry import OPINFOS

pytestmark = requires_fp8

FFN, PACKED_FFN = OPINFOS["glu_ffn"], OPINFOS["glu_ffn_packed"]
parametrize_candidates = pytest.mark.parametrize("candidate", CANDIDATES)
requires_triton = pytest.mark.skipif("triton" not in BACKENDS, reason="needs Triton")

OPTIONS = {
    "silu": {},
    "packed-up-first": {"gate_first": False, "dropout_p": 0.25},
    "gelu-recompute": {"activation": "gelu", "recompute": True},
    "packed-gpt-oss": {"gate_first": True, "activation": "quick_gelu", "limit": 7.0, "up_offset": 1.0},
    "sigmoid-chunks": {"activation": "sigmoid", "up_offset": 9.0, "dropout_p": 0.1, "chunk_tokens": 5},
    "relu2-scaled": {"activation": "relu2", "gate_scale": -1.5},
}


def run_forced(candidate, arguments, function=sublayers.glu_ffn):
    with sublayers.use_backend(candidate.partition("/")[0]):
        return run_fwd_bwd(function, arguments)


def get_opinfo(arguments):
    return PACKED_FFN if "w_in" in arguments else FFN


@pytest.mark.quick
@parametrize_candidates
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_error_against_float64_is_that_of_fp8(candidate, dtype):
    arguments = make_ffn_arguments(dtype, num_tokens=16, width=64, hidden=160)
    results, expected = run_candidate(FFN, candidate, arguments), compute_expected(FFN, arguments)
    errors = assert_relative_errors(results, expected.exact, EXACT_RTOL)
    assert min(errors["output"], errors["x"]) > 0.02  # 16 bits would give 0.005
    assert_relative_errors(results, expected.eager, EMULATION_RTOL)


@pytest.mark.parametrize("name", OPTIONS)
def test_options_match_the_emulation_and_both_kernel_candidates_agree(name):
    arguments = make_ffn_arguments(torch.float16, **OPTIONS[name])
    opinfo = get_opinfo(arguments)
    emulated = compute_expected(opinfo, arguments).eager
    results = {candidate: run_candidate(opinfo, candidate, arguments) for candidate in CANDIDATES}
    for result in results.values():
        assert_relative_errors(result, emulated, EMULATION_RTOL)
    if "triton" in BACKENDS:
        torch.testing.assert_close(
            results["triton/fp8-fused"], results["triton/fp8-separate"], rtol=0, atol=0
        )


@parametrize_candidates
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"gate_first": False}, marks=pytest.mark.full)], ids=["separate", "packed"]
)
def test_one_gradient_alone_equals_that_of_a_full_backward(candidate, options):
    arguments = make_ffn_arguments(num_tokens=2, **options)
    opinfo = get_opinfo(arguments)
    expected = run_candidate(opinfo, candidate, arguments)
    for needs_grad in [(), *((name,) for name in get_float_tensors(arguments))]:
        for name, result in run_candidate(opinfo, candidate, arguments, needs_grad).items():
            assert torch.equal(result, expected[name]), name


@parametrize_candidates
def test_zeros_nan_and_a_huge_token_stay_in_their_rows(candidate):
    arguments = make_ffn_arguments(has_bias=False)
    grad = make_grad_output(arguments["x"])
    expected = run_candidate(FFN, candidate, arguments, ("x",), grad)
    x, grad = arguments["x"].clone(), grad.clone()
    x[0], x[1, 3], x[2, 5], x[3] = 0, torch.nan, torch.inf, 3000 * x[3]
    grad[4], grad[5, 7] = 0, torch.inf
    results = run_candidate(FFN, candidate, arguments | {"x": x}, ("x",), grad)

    assert not results["output"][0].any()
    assert not results["x"][[0, 4]].any()
    assert results["output"][[1, 2]].isnan().all()
    assert results["x"][[1, 2, 5]].isnan().all()  # so a gradient scaler sees an overflow
    assert torch.equal(results["output"][4:], expected["output"][4:])
    assert torch.equal(results["x"][6:], expected["x"][6:])
    exact = compute_expected(FFN, arguments | {"x": x[3:4]}, grad[3:4]).exact
    assert_relative_errors({name: result[3:4] for name, result in results.items()}, exact, EXACT_RTOL)


@parametrize_candidates
def test_zero_weights_give_the_bias(candidate):
    arguments = make_ffn_arguments(num_tokens=2)
    results = run_candidate(FFN, candidate, arguments | {"w_down": 0 * arguments["w_down"]}, ("x",))
    assert torch.equal(results["output"], arguments["b_down"].expand(2, -1))
    assert not results["x"].any()


@parametrize_candidates
def test_no_tokens(candidate):
    results = run_forced(candidate, make_ffn_arguments(num_tokens=0))
    assert results["output"].shape == results["x"].shape == (0, 32)
    assert not any(result.any() for result in results.values())


@requires_triton
@pytest.mark.skipif(DEVICE.type == "cuda", reason="mutates the interpreter's kernels")
@pytest.mark.parametrize(
    ("original", "mutated"),
    [
        ("tl.store(scales + row, scale)", "tl.store(scales + row, 1.03 * scale)"),
        ("tl.store(scales + offs_m, scale,", "tl.store(scales + offs_m, 1.01 * scale,"),
    ],
    ids=["rows", "transposed"],
)
def test_a_wrong_scale_is_caught(original, mutated, tmp_path):
    arguments = make_ffn_arguments(num_tokens=2, width=16, hidden=256)
    with apply_mutation(Mutation("fp8.quantize", original, mutated), tmp_path):
        results = run_candidate(FFN, "triton/fp8-separate", arguments)
    with pytest.raises(MismatchError, match="from the FP8 emulation"):
        compute_expected(FFN, arguments).assert_close(results)


@parametrize_candidates
def test_a_replayed_plan_reads_weights_that_changed_without_a_new_version(candidate):
    arguments = make_ffn_arguments(num_tokens=2, has_bias=False)
    results = [run_candidate(FFN, candidate, arguments, ("x",)) for _ in range(3)]
    arguments["w_down"].data.mul_(2)
    doubled = run_candidate(FFN, candidate, arguments, ("x",))
    torch.testing.assert_close(doubled, {name: 2 * each for name, each in results[0].items()}, rtol=0, atol=0)


@requires_triton
@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"recompute": True, "activation": "relu"}, marks=pytest.mark.full)],
    ids=["saved", "recompute"],
)
def test_auto_validates_and_runs_the_fused_gate(options, monkeypatch, tmp_path):
    monkeypatch.setenv("SUBLAYERS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("sublayers._ops.fp8.precision.is_large_enough", lambda *_: True)
    monkeypatch.setattr("sublayers._runtime.dispatch.validation.MAX_VALIDATION_BYTES", 2**15)
    arguments, selections = make_ffn_arguments(torch.float16, **options), []
    with (
        simulate_gpu(get_gpu(DEVICE), ("triton",)),
        config.override_config(measures=False),
        hooks.register_hook(selection.Selection, selections.append),
    ):
        results = run_fwd_bwd(sublayers.glu_ffn, arguments)
    assert [each.candidate.name for each in selections] == ["triton/fp8-fused"] * 2
    assert any(tmp_path.iterdir())
    assert_relative_errors(results, compute_expected(FFN, arguments).eager, EMULATION_RTOL)


@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_no_quantized_tensor_outlives_its_pass(in_checkpoint, monkeypatch):
    arguments, storages, scaled_mm = make_ffn_arguments(), [], recipe.scaled_mm

    def record_operands(a, b, *options):
        storages.extend(weakref.ref(operand.values.untyped_storage()) for operand in (a, b))
        return scaled_mm(a, b, *options)

    monkeypatch.setattr(recipe, "scaled_mm", record_operands)
    arguments["x"].requires_grad_()
    call = functools.partial(sublayers.glu_ffn, **arguments)
    with sublayers.use_backend("torch"):
        output = checkpoint(call, use_reentrant=False) if in_checkpoint else call()
    assert [storage() for storage in storages] == [None] * 6
    output.sum().backward(retain_graph=True)
    assert [storage() for storage in storages] == [None] * (14 if in_checkpoint else 10)


@pytest.mark.full
def test_a_compiled_graph_guards_on_the_size_rule_unless_the_count_depends_on_data(monkeypatch):
    def run_selected(mask, x, **arguments):
        return sublayers.glu_ffn(x if mask is None else x[mask], **arguments)

    torch.compiler.reset()
    monkeypatch.setattr("sublayers._ops.fp8.precision.is_large_enough", lambda tokens, sizes: tokens >= 8)
    compiled = torch.compile(run_selected, fullgraph=True, dynamic=True, backend="eager")
    for num_tokens, is_masked, precision in ((9, False, "fp8"), (7, False, None), (7, True, "fp8")):
        arguments = make_ffn_arguments(num_tokens=num_tokens)
        mask = torch.ones(num_tokens, dtype=torch.bool, device=DEVICE) if is_masked else None
        expected = FFN.reference(**arguments | {"precision": precision})
        assert_relative_errors({"y": compiled(mask, **arguments)}, {"y": expected}, EMULATION_RTOL)


def test_saved_tensors_are_those_of_16_bits():
    def get_saved(precision):
        saved = []
        pack = lambda tensor: saved.append((tensor.shape, tensor.dtype)) or tensor  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            run_forced("torch", make_ffn_arguments() | {"precision": precision})
        return saved

    assert get_saved("fp8") == get_saved(None) != []


@pytest.mark.parametrize(
    ("options", "use_reentrant", "num_products"),
    [({}, False, 3 + 2 + 2), ({"recompute": True}, False, 3 + 2 + 2), ({}, True, 3 + 3 + 2)],
    ids=["saved", "recompute", "reentrant"],
)
def test_a_checkpoint_replays_fp8_without_the_down_projection(options, use_reentrant, num_products):
    """Backward runs outside the block that forces the backend, where this size would get 16 bits."""
    arguments = make_ffn_arguments(dropout_p=0.25, **options)
    expected = run_forced("torch", arguments)
    leaves = {name: tensor.requires_grad_() for name, tensor in get_float_tensors(arguments).items()}
    torch.manual_seed(0)
    with count_products() as products:
        with sublayers.use_backend("torch"):
            run_layer = lambda x: sublayers.glu_ffn(**arguments | {"x": x})  # noqa: E731
            output = checkpoint(run_layer, arguments["x"], use_reentrant=use_reentrant)
        output.backward(make_grad_output(output))
    results = {"output": output, **{name: leaf.grad for name, leaf in leaves.items()}}
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert products.call_count == num_products


@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_autocast_gives_the_results_of_cast_inputs(in_checkpoint):
    arguments = make_ffn_arguments(torch.float16)
    upcast = arguments | {name: tensor.float() for name, tensor in get_float_tensors(arguments).items()}

    def run_with_autocast(**inputs):
        call = functools.partial(sublayers.glu_ffn, **inputs)
        with torch.autocast(DEVICE.type, torch.float16):
            return checkpoint(call, use_reentrant=False) if in_checkpoint else call()

    results, expected = run_forced("torch", upcast, run_with_autocast), run_forced("torch", arguments)
    assert (results["output"].dtype, results["x"].dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("compiler", "options"),
    [
        ("aot_eager", {}),
        pytest.param("aot_eager", {"chunk_tokens": 5}, marks=pytest.mark.full),
        pytest.param("inductor", {}, marks=pytest.mark.full),
    ],
)
def test_compiled_results_are_the_eager_ones(compiler, options):
    torch.compiler.reset()
    compiled = torch.compile(sublayers.glu_ffn, fullgraph=True, dynamic=True, backend=compiler)
    for num_tokens in (12, 7):
        arguments = make_ffn_arguments(num_tokens=num_tokens, **options)
        torch.testing.assert_close(run_forced("torch", arguments, compiled), run_forced("torch", arguments))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_applies_the_size_rule_when_it_runs(strict, monkeypatch):
    class Layer(torch.nn.Module):
        def forward(self, kwargs):
            return sublayers.glu_ffn(**kwargs, precision="fp8")

    monkeypatch.setattr("sublayers._ops.fp8.precision.is_large_enough", lambda tokens, sizes: tokens >= 8)
    tensors = get_float_tensors(make_ffn_arguments())
    shapes = dict.fromkeys(tensors) | {"x": {0: torch.export.Dim("tokens")}}
    program = torch.export.export(Layer(), (tensors,), dynamic_shapes=(shapes,), strict=strict).module()
    for num_tokens, precision in ((9, "fp8"), (7, None)):
        arguments = make_ffn_arguments(num_tokens=num_tokens)
        results = run_fwd_bwd(lambda **kwargs: program(kwargs), get_float_tensors(arguments))
        expected = compute_expected(FFN, arguments | {"precision": precision}).eager
        assert_relative_errors(results, expected, EMULATION_RTOL)


@parametrize_candidates
@pytest.mark.parametrize("name", ["silu", "packed-up-first", "sigmoid-chunks"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_product_is_one_that_a_gpu_accepts(candidate, name, is_transposed):
    """The meta kernel checks layouts, divisibility and scales, unlike the CPU's. This checks the rest."""
    arguments = make_ffn_arguments(device="meta", **OPTIONS[name])
    for key, tensor in get_float_tensors(arguments).items() if is_transposed else ():
        arguments[key] = tensor.T.contiguous().T if tensor.ndim == 2 else tensor.repeat(2)[::2]
    opinfo = get_opinfo(arguments)
    args = opinfo.make_args(arguments)
    with count_products(torch, "_scaled_mm") as products:
        for op_pass, inputs in zip(
            opinfo.op.passes, [(args, True), opinfo.make_backward_inputs(args)], strict=True
        ):
            kernels = (
                ()
                if candidate == "torch"
                else op_pass.kernels["triton"](args.get_problem(), get_gpu(args.device))
            )
            {"torch": op_pass.torch, **{each.name: each.run for each in kernels}}[candidate](*inputs)

    assert products.call_count == {"silu": 5, "packed-up-first": 4, "sigmoid-chunks": 3 * 7}[name]
    for (a, b, scale_a, scale_b, bias), options in products.call_args_list:
        (M, K), N = a.shape, b.shape[1]
        assert (a.dtype, b.dtype, options["out_dtype"]) == (*[torch.float8_e4m3fn] * 2, torch.bfloat16)
        assert (a.stride(), b.shape, b.stride()) == ((K, 1), (K, N), (1, K))
        assert K % 16 == N % 16 == a.storage_offset() == b.storage_offset() == 0
        assert (scale_a.shape, scale_b.shape) == ((M, 1), (1, N))
        assert all(scale.dtype == torch.float32 and scale.is_contiguous() for scale in (scale_a, scale_b))
        assert bias is None or (bias.shape, bias.stride(), bias.dtype) == ((N,), (1,), torch.bfloat16)
