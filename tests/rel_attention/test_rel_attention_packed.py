"""Packed batches: their results, and the effect of invalid `cu_seqlens`."""

import itertools

import pytest
import torch

from attention import for_each_backend, for_each_kernel_backend, use_deterministic
from environment import DEVICE
from generic import check_backend, require_pairs
from sublayers._ops.rel_attention import backend_torch, torch_blocks
from sublayers._testing.harness import compute_expected, run_fwd_bwd, run_pair
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.opinfos.rel_attention import DENSE, PACKED

SAMPLES = {sample.name: sample for sample in PACKED.samples}


def make_packed_inputs(
    cu_seqlens, num_tokens, max_seqlen, dtype=torch.float16, index_dtype=torch.int32, size=16
):
    factory = TensorFactory(dtype, DEVICE)
    return {
        **{name: factory.normal(num_tokens, 1, size) for name in "qkv"},
        "r": factory.normal(1, 2 * max_seqlen - 1, size),
        "cu_seqlens": torch.tensor(cu_seqlens, dtype=index_dtype, device=DEVICE),
        "max_seqlen": max_seqlen,
    }


@pytest.fixture
def without_host_reads(monkeypatch):
    """The PyTorch backend then works as on a GPU, where it may not read the lengths."""
    for module in (torch_blocks, backend_torch):
        monkeypatch.setattr(module, "is_on_cpu", lambda tensor: False)


@pytest.mark.quick
def test_each_sequence_gives_what_it_gives_alone():
    cu_seqlens, options = [0, 7, 7, 8, 20], {"chunk": (3, 1), "zero_index": 11}
    inputs = make_packed_inputs(cu_seqlens, 23, 12, torch.float64)
    expected = torch.zeros_like(inputs["v"])
    for first, end in itertools.pairwise(cu_seqlens):
        tensors = (inputs[name][first:end].transpose(0, 1)[None] for name in "qkv")
        expected[first:end] = DENSE.reference(*tensors, inputs["r"], **options)[0].transpose(0, 1)
    for function in (PACKED.function, PACKED.reference):
        torch.testing.assert_close(function(**inputs, **options), expected)


@pytest.mark.parametrize("name", SAMPLES)
def test_torch_backend_without_reading_the_lengths(name, without_host_reads):
    check_backend(PACKED, "torch", SAMPLES[name].make_arguments(DEVICE))


@for_each_backend
def test_other_sequences_do_not_matter(backend):
    arguments = make_packed_inputs([0, 9, 9, 29], 33, 20)
    expected = compute_expected(PACKED, arguments)
    for name in "qkv":
        arguments[name][9:] = torch.nan
    results = run_pair(require_pairs(PACKED, backend, arguments)[0], arguments, ("q", "k", "v"))
    expected.assert_close(
        {name: torch.cat([tensors[:9], expected.eager[name][9:]]) for name, tensors in results.items()}
    )


@for_each_backend
def test_deterministic_accumulators_are_shared_by_several_sequences(backend):
    arguments = make_packed_inputs([0, 70, 75, 75, 100, 130], 133, 70) | {"clamp": True, "zero_index": 4}
    arguments["r"] = arguments["r"][:, :9]
    with use_deterministic():
        results = run_pair(require_pairs(PACKED, backend, arguments)[0], arguments)
    compute_expected(PACKED, arguments).assert_close(results)


@for_each_kernel_backend
def test_more_sequences_than_the_fan_out_of_the_search(backend):
    lengths = [5 * (number % 33 == 0) for number in range(133)]
    arguments = make_packed_inputs([0, *itertools.accumulate(lengths)], sum(lengths), 5)
    compute_expected(PACKED, arguments).assert_close(
        run_pair(require_pairs(PACKED, backend, arguments)[0], arguments, ())
    )


@for_each_kernel_backend
@pytest.mark.parametrize("size", [16, 128])
@pytest.mark.parametrize("options", [{"window": (8, 1)}, {"clamp": True}], ids=["window", "clamp"])
def test_an_iteration_that_starts_on_the_last_row_of_the_table(backend, size, options):
    arguments = make_packed_inputs([0, 140, 150], 150, 140, size=size) | {"zero_index": 8} | options
    arguments["r"] = arguments["r"][:, :10]
    compute_expected(PACKED, arguments).assert_close(
        run_pair(require_pairs(PACKED, backend, arguments)[0], arguments)
    )


INVALID_CU_SEQLENS = {
    "decreasing": [0, 60, 10, 70],
    "negative": [-(2**31), -5, 20],
    "past-the-tokens": [0, 30, 2**31 - 1],
    "too-long": [0, 70],
    "past-32-bits": [0, 2**32 + 5, 2**62],
}


@for_each_kernel_backend
@pytest.mark.parametrize("name", INVALID_CU_SEQLENS)
def test_invalid_cu_seqlens_cause_no_out_of_bounds_access(backend, name):
    """The interpreter's bounds checks and AddressSanitizer would report one."""
    index_dtype = torch.int64 if name == "past-32-bits" else torch.int32
    arguments = make_packed_inputs(INVALID_CU_SEQLENS[name], 70, 3, index_dtype=index_dtype)
    with use_deterministic(name in ("decreasing", "past-the-tokens")):
        results = run_pair(require_pairs(PACKED, backend, arguments)[0], arguments)
    assert results["output"].shape == arguments["v"].shape


@pytest.mark.parametrize("name", INVALID_CU_SEQLENS)
def test_invalid_cu_seqlens_are_an_error_on_a_cpu(name):
    arguments = make_packed_inputs(INVALID_CU_SEQLENS[name], 70, 60, index_dtype=torch.int64)
    arguments = {name: value.cpu() if torch.is_tensor(value) else value for name, value in arguments.items()}
    with pytest.raises(ValueError, match=r"cu_seqlens must .* got .* for sequence \d"):
        run_fwd_bwd(PACKED.function, arguments)


@for_each_backend
def test_a_sequence_that_is_too_long_gives_nan_only_in_its_own_rows(backend, without_host_reads):
    arguments = make_packed_inputs([0, 10, 40], 40, 10)
    output = run_pair(require_pairs(PACKED, backend, arguments)[0], arguments, ())["output"]
    assert output[10:].isnan().all()
    first = arguments | {name: arguments[name][:10] for name in "qkv"}
    compute_expected(PACKED, first | {"cu_seqlens": arguments["cu_seqlens"][:2]}).assert_close(
        {"output": output[:10]}
    )
