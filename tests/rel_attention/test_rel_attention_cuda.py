"""What is particular to the CUDA kernels of relative attention. test_host_cuda.py runs this without a GPU."""

import random

import pytest
import torch

import host_build
import sublayers
from environment import BACKENDS, DEVICE, HOST_EXTENSION
from generic import check_backend, require_pairs
from sublayers._ops.rel_attention import passes
from sublayers._runtime.config import override_config
from sublayers._runtime.dispatch import selection
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._runtime.launch import extension
from sublayers._testing.harness import compute_expected, make_grad_output, run_fwd_bwd, run_pair
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.opinfos.rel_attention import make_tensors
from sublayers._testing.registry import OPINFOS

OPINFO = OPINFOS["rel_attention"]

needs_cuda = pytest.mark.skipif("cuda" not in BACKENDS, reason="runs the CUDA kernels")


def make_inputs(*shape, dtype=torch.bfloat16, **sizes):
    return make_tensors(TensorFactory(dtype, DEVICE), shape, **sizes)


@pytest.fixture
def deterministic(request):
    torch.use_deterministic_algorithms(getattr(request, "param", True))
    yield
    torch.use_deterministic_algorithms(False)


@needs_cuda
@pytest.mark.parametrize(
    ("seed", "deterministic"),
    [pytest.param(seed, seed % 3 == 0, marks=[pytest.mark.full] * (seed >= 6)) for seed in range(120)],
    indirect=["deterministic"],
)
def test_several_tiles_of_every_width_under_random_masks(seed, deterministic):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    query_length, key_length = rng.choice(
        [(rng.randint(1, 40), 530), (rng.randint(100, 270), rng.randint(100, 270))]
    )
    head_size, value_size = rng.choice([(41, 41), (64, 24), (44, 72), (128, 128), (100, 64)])
    dtype = rng.choice([torch.float16, torch.bfloat16])
    arguments = make_inputs(
        rng.randint(1, 2), 1, query_length, key_length, head_size, value_size=value_size, dtype=dtype
    )
    options = {
        "causal": True,
        "window": (rng.randint(20, 200), rng.randint(0, 90)),
        "chunk": (rng.randint(8, 100), rng.choice([None, 2])),
        "dropout_p": 0.2,
        "key_mask": (torch.rand(len(arguments["q"]), key_length, generator=generator) < 0.8).to(DEVICE),
        "attn_mask": torch.ones(key_length, query_length, dtype=torch.bool, device=DEVICE)
        .tril(key_length // 2)
        .triu(-400)
        .T,
        "query_mask": (torch.rand(len(arguments["q"]), query_length, generator=generator) < 0.8).to(DEVICE),
    }
    check_backend(
        OPINFO, "cuda", arguments | {name: value for name, value in options.items() if rng.random() < 0.35}
    )


@needs_cuda
def test_deterministic_blocks_take_several_tiles_and_share_no_accumulator(deterministic, monkeypatch):
    arguments = make_inputs(3, 1, 40, 300, 72) | {"window": (150, 10)}
    pair, launch, launches = require_pairs(OPINFO, "cuda", arguments)[0], extension.launch_kernel, []
    pair = pair._replace(gpu=pair.gpu._replace(num_sms=3))
    monkeypatch.setattr(
        extension, "launch_kernel", lambda *inputs: (launches.append(inputs), launch(*inputs))
    )
    first = run_pair(pair, arguments)
    compute_expected(OPINFO, arguments).assert_close(first)
    torch.testing.assert_close(run_pair(pair, arguments), first, rtol=0, atol=0)

    params = launches[-1][-1]
    assert params.num_splits > 1
    assert params.dq_split_stride == 3 * params.dq_accum.strides[0] > 0
    assert params.dr_split_stride == 3 * params.dr_accum.strides[0] > 0


@needs_cuda
def test_an_infinite_masked_query_gives_zeros_when_its_keys_are_split():
    arguments = make_inputs(1, 1, 3, 530, 16) | {"query_mask": torch.arange(3, device=DEVICE)[None] != 1}
    expected = compute_expected(OPINFO, arguments)
    arguments["q"][0, 0, 1, 0] = torch.inf
    expected.assert_close(run_pair(require_pairs(OPINFO, "cuda", arguments)[0], arguments))


@needs_cuda
@pytest.mark.parametrize("best_backend", ["triton/", "cuda/"])
def test_auto_gives_backward_the_backend_of_forward(best_backend, monkeypatch):
    """Even if the other's backward were measured to be the fastest."""

    def find_fastest(name, candidates):
        is_forward = candidates[0].run.func is passes.run_forward
        kernels = (each for each in candidates if each.name != "torch")
        return next((each for each in kernels if each.name.startswith(best_backend) == is_forward), None)

    monkeypatch.setattr(selection, "_find_candidate", find_fastest)
    monkeypatch.setenv("SUBLAYERS_VERIFY", "0")
    arguments = make_inputs(1, 1, 40, 60, 64, offset=4.0) | {"dropout_p": 0.1}
    with (
        override_config(measures=True),
        simulate_gpu(KNOWN_GPUS[80], ("triton", "cuda")),
        enable_memory_checks() as launches,
    ):
        results = run_fwd_bwd(OPINFO.function, arguments)
    assert launches
    assert all(name.startswith(best_backend) for name in launches)
    compute_expected(OPINFO, arguments).assert_close(results)


@needs_cuda
@pytest.mark.parametrize("backends", [("cuda", "triton"), ("cuda", "torch")], ids="-".join)
def test_another_backward_can_replace_one_that_fails_validation(backends):
    arguments = make_inputs(1, 1, 40, 60, 64, offset=4.0) | {"dropout_p": 0.1}
    expected, op = compute_expected(OPINFO, arguments), OPINFO.op
    torch.manual_seed(0)
    args = OPINFO.make_args(arguments)
    results = op.forward_op(*op.schema.pack_forward(args, True, (backends[0], False)))
    needs_grad, grad = args._fields[:6], make_grad_output(results[0])
    inputs = args, results, grad, needs_grad
    gradients = op.backward_op(*op.schema.pack_backward(inputs, (backends[1], False), ""))
    expected.assert_close({"output": results[0], **dict(zip(needs_grad, gradients, strict=True))})


@pytest.mark.skipif(HOST_EXTENSION is None, reason="the emulator counts the reads of shared memory")
def test_masked_tiles_are_skipped():
    def count_smem_reads(**options):
        arguments = make_inputs(1, 1, 384, 384, 64) | options
        run_pair(require_pairs(OPINFO, "cuda", arguments)[0], arguments)
        return sum(row.ideal for row in host_build.pop_bank_report())

    unmasked, index = count_smem_reads(), torch.arange(384)
    assert count_smem_reads(causal=True) < 0.7 * unmasked
    assert count_smem_reads(window=(8, 8)) < 0.5 * unmasked
    assert count_smem_reads(key_mask=index[None] < 128) < 0.4 * unmasked
    assert count_smem_reads(query_mask=index[None] < 128) < 0.4 * unmasked
    assert count_smem_reads(clamp=True, zero_index=4, r=make_inputs(1, 1, 5, 5, 64)["r"]) < 0.85 * unmasked
    assert count_smem_reads(attn_mask=index[:, None] // 128 == index // 128) < 0.4 * unmasked


@needs_cuda
@pytest.mark.parametrize(
    ("sizes", "limit"),
    [
        ({"value_size": 129}, "head sizes up to 128, got D = 16 and Dv = 129"),
        ({"dtype": torch.float32}, "float16 and bfloat16, got torch.float32"),
    ],
)
def test_limits_are_named(sizes, limit):
    with sublayers.use_backend("cuda"), pytest.raises(RuntimeError, match=limit):
        OPINFO.function(**make_inputs(1, 1, 3, 3, 16, **sizes))


@needs_cuda
def test_unsupported_terms_are_named():
    arguments = make_inputs(1, 1, 3, 3, 16)
    terms = {
        "r": None,
        "position_bias": None,
        "r_key": arguments["r"],
        "distance_bias": arguments["r"][..., 0],
    }
    with sublayers.use_backend("cuda"), pytest.raises(RuntimeError, match="r_key or distance_bias or r=None"):
        OPINFO.function(**arguments | terms)


@pytest.mark.parametrize(
    ("arch", "head_size", "default_backend"),
    [
        (80, 64, "cuda"),
        (89, 44, "cuda"),
        (120, 128, "cuda"),
        (80, 32, "triton"),
        (90, 64, "triton"),
        (100, 64, "triton"),
    ],
)
def test_default_backend(arch, head_size, default_backend):
    problem = OPINFO.make_args(make_inputs(1, 1, 3, 3, head_size)).get_problem()
    for op_pass in OPINFO.op.passes:
        candidates = [
            candidate
            for get_candidates in op_pass.kernels.values()
            for candidate in get_candidates(problem, KNOWN_GPUS[arch])
        ]
        assert max(candidates, key=lambda candidate: candidate.priority).name.startswith(default_backend)
