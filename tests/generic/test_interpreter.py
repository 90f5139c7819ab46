"""What triton_kernels/interpreter.py corrects, where the installed Triton may not show the bug."""

import weakref

import pytest
import torch
import triton
import triton.language as tl

from environment import ON_GPU
from sublayers.triton_kernels.launch import launch


@triton.jit
def masked_by_a_scalar_kernel(out, length):
    indices = tl.arange(0, 4)
    tl.store(out + indices, 1.0, (indices < length) & (tl.program_id(0) == 0))


@pytest.mark.quick
@pytest.mark.skipif(ON_GPU, reason="tests the interpreter")
def test_a_mask_with_a_scalar_comparison_is_boolean(monkeypatch):
    """Triton 3.9 rejects any other."""
    from triton.runtime.interpreter import InterpreterBuilder

    masks, store, out = [], InterpreterBuilder.create_masked_store, torch.zeros(4)

    def record_store(builder, pointers, value, mask, *rest):
        masks.append(mask.data.dtype)
        return store(builder, pointers, value, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", record_store)
    launch(masked_by_a_scalar_kernel, (1,), out.device, out=out, length=3)
    assert masks == [bool]
    assert out.tolist() == [1, 1, 1, 0]


@pytest.mark.quick
@pytest.mark.skipif(ON_GPU, reason="tests the interpreter")
def test_a_launch_keeps_no_storage_alive(device):
    out = torch.zeros(4, device=device)
    storage = weakref.ref(out.untyped_storage())
    launch(masked_by_a_scalar_kernel, (1,), out.device, out=out, length=3)
    del out
    assert storage() is None


@pytest.mark.quick
def test_cached_type_metadata_keeps_types_and_handles_apart():
    types = [tl.block_type(dtype, shape) for dtype in (tl.int32, tl.float32) for shape in ([2, 4], [4, 2])]
    tensors = [tl.tensor(handle, type) for handle, type in enumerate(2 * types)]
    assert [tensor.handle for tensor in tensors] == [*range(8)]
    assert [(tensor.dtype, [*tensor.shape]) for tensor in tensors] == 2 * [
        (dtype, shape) for dtype in (tl.int32, tl.float32) for shape in ([2, 4], [4, 2])
    ]
    for _ in range(2):
        with pytest.raises(ValueError, match="power of 2"):
            tl.block_type(tl.int32, [3])


@triton.jit
def matmul_ones_kernel(out):
    ones = tl.full((16, 16), 1.0, tl.float32)
    offs = out + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(offs, tl.dot(ones, ones, tl.load(offs), input_precision="ieee"))


@pytest.mark.quick
@pytest.mark.parametrize(("start", "expected"), [(1, 17), (2**24, 2**24)])
def test_a_float32_matmul_rounds_its_accumulator_at_each_term(device, start, expected):
    out = torch.full((16, 16), float(start), device=device)
    launch(matmul_ones_kernel, (1,), out.device, out=out)
    assert out.unique().tolist() == [expected]


@triton.jit
def cast_kernel(source, target, SIZE: tl.constexpr):
    indices = tl.arange(0, SIZE)
    tl.store(target + indices, tl.load(source + indices).to(target.dtype.element_ty))


def cast_with_kernel(source, dtype):
    target = torch.empty(source.shape, dtype=dtype, device=source.device)
    launch(cast_kernel, (1,), source.device, source=source, target=target, SIZE=len(source))
    return target


@pytest.mark.quick
@pytest.mark.skipif(ON_GPU, reason="tests the interpreter")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_casts_to_and_from_fp8_match_a_gpu(dtype):
    # A carry, a tie, three overflows, a subnormal, an underflow and NaN.
    source = torch.tensor([127, 1.0625, 470, -500, torch.inf, 0.0012, 0.0009, torch.nan], dtype=dtype)
    expected = torch.tensor([128, 1, 448, -448, 448, 2**-9, 0, torch.nan])
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(cast_with_kernel(source, torch.float8_e4m3fn).float(), expected, **exact)
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    torch.testing.assert_close(cast_with_kernel(codes, dtype), codes.to(dtype), **exact)


@triton.jit
def mixed_operands_kernel(out):
    rows, columns = tl.arange(0, 2)[:, None], tl.arange(0, 4)[None, :]
    block = tl.program_id(0)
    wide = (rows + block).to(tl.int64) * 2**32 + columns  # int32 is promoted, and both are broadcast
    tl.store(out + block * 8 + rows * 4 + columns, wide + ((columns + block) * 0.5 * 4).to(tl.int64) * 3)


@pytest.mark.quick
def test_cached_operand_conversions_use_each_calls_values(device):
    """Later blocks take every conversion from the cache."""
    out = torch.zeros(3, 2, 4, dtype=torch.int64, device=device)
    launch(mixed_operands_kernel, (3,), out.device, out=out)
    block, rows, columns = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
    assert torch.equal(out.cpu(), (rows + block) * 2**32 + columns + (columns + block) * 6)
