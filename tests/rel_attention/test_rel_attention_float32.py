"""Float32 attention without TF32: its matmul of six bfloat16 products, and where PyTorch is the default."""

import pytest
import torch
import triton
import triton.language as tl

from generic import check_backend
from sublayers._runtime.dispatch.candidates import Priority
from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.opinfos.rel_attention import DENSE, make_tensors
from sublayers.triton_kernels.launch import launch
from sublayers.triton_kernels.rel_attention.matmul import matmul

pytestmark = pytest.mark.quick


@triton.jit
def matmul_kernel(a, b, out):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + offsets, matmul(tl.load(a + offsets), tl.load(b + offsets), None, "bf16x6"))


def run_matmul(a, b):
    out = torch.empty(64, 64, device=a.device)
    launch(matmul_kernel, (1,), out.device, a=a.contiguous(), b=b.contiguous(), out=out)
    return out


@pytest.fixture
def operands(device):
    return torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("offset", [0, 4])
def test_the_matmul_has_float32_accuracy(operands, offset):
    a, b = operands + offset
    expected = a.double() @ b.double()
    assert (run_matmul(a, b) - expected).norm() <= torch.finfo(torch.float32).eps * expected.norm()


def test_transposed_operands_give_the_same_bits(operands):
    a, b = operands
    assert torch.equal(run_matmul(a, b), run_matmul(b.T, a.T).T)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_non_finite_value_reaches_only_its_row_or_column(operands, value):
    a, b = operands
    a[3, 5] = b[7, 9] = value
    torch.testing.assert_close(run_matmul(a, b), (a.double() @ b.double()).float(), equal_nan=True)


def test_tensor_cores_truncate_their_sum(device):
    """Rounded to nearest, 2^24 + 3 would be 2^24 + 4."""
    a = torch.zeros(64, 64, device=device)
    a[:, 0], a[:, 1] = 2**24, 3
    assert run_matmul(a, torch.ones_like(a)).unique().tolist() == [2**24 + 2]


@pytest.mark.parametrize("name", ["one-key", "nan-in-masked-keys"])
def test_16_bit_samples_in_float32(device, name):
    (sample,) = (sample for sample in DENSE.samples if sample.name == name)
    check_backend(DENSE, "triton", sample.make_arguments(device, torch.float32))


@pytest.mark.parametrize(
    ("dtype", "query_length", "head_size", "expected"),
    [
        (torch.float32, 512, 64, Priority.NORMAL),
        (torch.float32, 512, 128, Priority.LOW),
        (torch.float32, 1, 128, Priority.NORMAL),
        (torch.bfloat16, 512, 128, Priority.NORMAL),
    ],
)
def test_pytorch_is_the_default_for_large_float32_heads(dtype, query_length, head_size, expected):
    arguments = make_tensors(TensorFactory(dtype, "meta"), (1, 1, query_length, 512, head_size))
    problem = DENSE.make_args(arguments).get_problem()
    for op_pass in DENSE.op.passes:
        candidates = op_pass.kernels["triton"](problem, KNOWN_GPUS[90])
        assert {candidate.priority for candidate in candidates} == {expected}
