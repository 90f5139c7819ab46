"""The comparator, the memory checks and the corrected interpreter, on which all kernel tests rest."""

import pytest
import torch

from environment import ON_GPU

# isort: split

import triton
import triton.language as tl

from sublayers._testing.comparator import MismatchError, check_accuracy
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.opinfo import TensorFactory
from sublayers.triton_kernels.launch import launch

pytestmark = pytest.mark.quick
interpreted = pytest.mark.skipif(ON_GPU, reason="tests the interpreter")


def make_matmul(dtype, K=512):
    factory = TensorFactory(dtype, "cpu")
    a, b = factory.normal(32, K), factory.weight(32, K).T
    return a, b, a.double() @ b.double()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_comparator_accepts_another_order_of_summation_and_rejects_a_lost_term(dtype):
    a, b, exact = make_matmul(dtype)
    sequential = torch.zeros(32, 32)
    for k in range(a.shape[1]):
        sequential += a[:, k, None].float() * b[k].float()
    assert check_accuracy("sum", sequential.to(dtype), a @ b, exact, 512) < 1
    with pytest.raises(MismatchError, match="exceeds"):
        check_accuracy("sum", a[:, :-1] @ b[:-1], a @ b, exact, 512)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda y: y.index_put((torch.tensor(3), torch.tensor(5)), y[3, 5] + 0.25), "maximum error"),
        (lambda y: y * 1.03, "error"),
        (lambda y: y.index_fill(0, torch.tensor(0), torch.nan), "32 of 1024 values differ"),
        (lambda y: y.float(), "expected torch.bfloat16"),
        (lambda y: y[:1], r"got torch.bfloat16 \[1, 32\]"),
    ],
)
def test_comparator_rejects(corrupt, message):
    a, b, exact = make_matmul(torch.bfloat16)
    with pytest.raises(MismatchError, match=message):
        check_accuracy("matmul", corrupt(a @ b), a @ b, exact, 512)


@triton.jit
def dot_kernel(a, b, out, OFFSET: tl.constexpr):
    tile = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + tile, tl.dot(tl.load(a + tile + OFFSET), tl.load(b + tile)).to(tl.bfloat16))


def run_dot(offset):
    a, b, exact = make_matmul(torch.bfloat16, K=32)
    with enable_memory_checks() as launches:
        out = torch.empty(32, 32, dtype=torch.bfloat16)
        assert out.isnan().all()
        launch(dot_kernel, (1,), out.device, a=a, b=b.contiguous(), out=out, OFFSET=offset)
    assert launches == ["triton/dot_kernel"]
    return out, exact


@interpreted
def test_interpreter_multiplies_and_rounds_bfloat16():
    out, exact = run_dot(offset=0)
    assert torch.equal(out, exact.float().bfloat16())


@interpreted
@pytest.mark.parametrize("offset", [-1, 1])
def test_interpreter_rejects_an_overrun(offset):
    with pytest.raises(triton.runtime.errors.InterpreterError, match="is in no tensor"):
        run_dot(offset)


def test_grid_past_the_limit_is_rejected():
    with pytest.raises(ValueError, match=r"a grid of \(1, 65536\) blocks"):
        launch(dot_kernel, (1, 65536), torch.device("meta"))
