"""What relative attention allocates, launches and multiplies. Large shapes run on meta tensors."""

import collections
import itertools
import re
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from environment import BACKENDS, DEVICE, ON_GPU, ROOT
from generic import set_launch_hook
from sublayers._ops.rel_attention import backend_torch, torch_blocks
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._testing.harness import CandidatePair, run_pair
from sublayers._testing.opinfo import TensorFactory, get_float_tensors
from sublayers._testing.opinfos.rel_attention import make_tensors
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.rel_attention import get_cases

pytestmark = pytest.mark.skipif("triton" not in BACKENDS, reason="counts the Triton kernels")
interpreted = pytest.mark.skipif(ON_GPU, reason="counts in the interpreter")

OPINFO = OPINFOS["rel_attention"]
CASES = {case.sample.name: case for case in get_cases(small=False)}
H100 = KNOWN_GPUS[90]


class PeakMemory(TorchDispatchMode):
    """The peak bytes of new storage alive at once, on any device."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        old, new = (
            {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}
            for tree in ((args, kwargs), result)
        )
        self.alive |= new - old
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.alive))
        return result


def get_launch_arguments(arguments, backend="triton", gpu=H100, is_training=True):
    """Run the default candidates; return each Triton kernel's arguments by its short name."""

    args, launches = OPINFO.make_args(arguments), {}
    forward, backward = (
        op_pass.torch if backend == "torch" else op_pass.kernels[backend](args.get_problem(), gpu)[0].run
        for op_pass in OPINFO.op.passes
    )

    def record_launch(kernel, inputs):
        name = kernel.__name__.removeprefix("rel_attention_").removesuffix("_kernel")
        launches[name] = tree_map_only(torch.Tensor, torch.Tensor.data_ptr, inputs)

    with pytest.MonkeyPatch.context() as patch, simulate_gpu(gpu):
        set_launch_hook(patch, record_launch)
        results = forward(args, is_training)
        if is_training:
            backward(args, results, results[0], tuple(get_float_tensors(args._asdict())))
    return launches


def measure_peak(arguments, **options):
    with PeakMemory() as memory:
        get_launch_arguments(arguments, **options)
    return memory.bytes


def make_inputs(*shape, device="meta", **options):
    return make_tensors(TensorFactory(torch.bfloat16, device), shape) | options


@pytest.mark.quick
@pytest.mark.parametrize("options", ["none", "every", "deterministic"])
def test_ten_times_the_length_takes_at_most_eleven_times_the_memory(options, request):
    def measure_training_peak(length):
        arguments = make_inputs(2, 8, length, length, 44)
        if options == "every":
            mask = torch.empty(length, length, dtype=torch.bool, device="meta")
            arguments |= {"attn_mask": mask, "key_mask": mask[:2], "dropout_p": 0.1, "chunk": (16, None)}
        return measure_peak(arguments)

    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(options == "deterministic")
    assert 0 < measure_training_peak(45000) <= 11 * measure_training_peak(4500)


def test_torch_backend_trains_in_linear_memory():
    short, long = (
        measure_peak(make_inputs(1, 1, length, length, 16, device=DEVICE), backend="torch")
        for length in (400, 4000)
    )
    assert long <= 11 * short
    assert long < 4000 * 4000  # less than a byte for each score


@pytest.mark.parametrize("terms", ["r", "r_key", "dropout"])
def test_torch_backend_fills_the_scratch_limit_on_a_gpu(terms, monkeypatch):
    """Fewer, larger blocks take fewer launches. Meta tensors also prove that nothing reads a value."""
    arguments = make_tensors(TensorFactory(torch.float32, "meta"), (8, 12, 512, 512, 64))
    arguments["key_mask"] = torch.empty(8, 512, dtype=torch.bool, device="meta")
    args = OPINFO.make_args(arguments | ({"r_key": arguments["r"]} if terms == "r_key" else {}))
    if terms == "dropout":
        args = args._replace(dropout_p=0.1, seed=torch.empty(1, dtype=torch.int64, device="meta"))
    first_blocks = lambda *inputs: itertools.islice(torch_blocks.iter_blocks(*inputs), 2)  # noqa: E731
    monkeypatch.setattr(backend_torch, "iter_blocks", first_blocks)
    with PeakMemory() as forward:
        results = OPINFO.op.forward.torch(args, True)
    with PeakMemory() as backward:
        gradients = OPINFO.op.backward.torch(
            args, results, results[0], tuple(get_float_tensors(args._asdict()))
        )
    for memory, outputs in ((forward, results), (backward, gradients.values())):
        linear_bytes = sum(tensor.nbytes for tensor in (*outputs, args.k, args.v))
        assert 2**25 < memory.bytes - linear_bytes <= 2**26


def test_an_hour_of_audio_runs_in_under_a_gigabyte():
    arguments = CASES["hour-of-audio"].sample.make_arguments("meta")
    r_bias = 4 * 8 * 90000
    assert measure_peak(arguments, is_training=False) == arguments["q"].nbytes + r_bias  # and the output
    # The PyTorch backend's peak depends on the keys, and on one block of queries.
    few_queries = arguments | {"q": arguments["q"][:, :, :64]}
    few_queries["key_mask"] = torch.empty(1, 45000, dtype=torch.bool, device="meta")
    table_copy = 45000 * 8 * 128 * 4  # the half that only the other queries use
    assert (
        measure_peak(few_queries, backend="torch", is_training=False) + table_copy + arguments["q"].nbytes
        < 1e9
    )


@pytest.mark.parametrize(
    ("name", "megabytes"),
    [
        ("two-sided-2048x2048-d64", (2785, 146)),
        ("two-sided-8192x8192-d64", (10804, 223)),
        ("causal-8192x8192-d128", (3355, 171)),
    ],
)
def test_documented_peaks(name, megabytes):
    """The table in docs/performance.md: eager's and the kernels' peaks in training."""
    arguments = CASES[name].sample.make_arguments("meta")
    workload = CASES[name].implementations["eager"](arguments)
    with PeakMemory() as eager:
        torch.autograd.grad(workload.forward(), workload.leaves, arguments["q"])
    assert (round(eager.bytes / 1e6), round(measure_peak(arguments) / 1e6)) == megabytes


@pytest.mark.quick
def test_expanded_table_and_projected_heads_are_read_in_place():
    arguments = make_inputs(2, 2, 3, 3, 16, device=DEVICE)
    packed = TensorFactory(torch.bfloat16, DEVICE).normal(2, 3, 3, 2, 16)  # [B, L, (q, k, v), H, D]
    arguments |= dict(zip("qkv", packed.permute(2, 0, 3, 1, 4), strict=True))
    arguments["r"] = arguments["r"].expand(2, -1, -1, -1)
    launches = get_launch_arguments(arguments)
    for kernel in ("fwd", "bwd_dkdv", "bwd_dq"):
        assert launches[kernel]["inputs"][:3] == tuple(arguments[name].data_ptr() for name in "kvr")
    assert OPINFO.function(**arguments).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_table_that_must_be_converted_is_converted_once(backend):
    shared = make_inputs(4, 2, 8, 300, 41)
    expanded = shared | {"r": shared["r"].expand(4, -1, -1, -1)}
    assert measure_peak(expanded, backend=backend, is_training=False) == measure_peak(
        shared, backend=backend, is_training=False
    )


@pytest.mark.parametrize("gpu", KNOWN_GPUS.values(), ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(("heads", "queries", "keys"), [(8, 1, 16384), (16, 64, 3928), (8, 128, 3928)])
def test_few_queries_fill_the_gpu(gpu, heads, queries, keys):
    launches = get_launch_arguments(make_inputs(1, heads, queries, keys, 128, causal=True), gpu=gpu)
    assert "fwd_combine" in launches
    assert all(launches[name]["grid"][0] >= gpu.num_sms for name in ("fwd", "bwd_dq", "bwd_dkdv"))
    assert "fwd_combine" not in get_launch_arguments(make_inputs(4, heads, keys, keys, 128), gpu=gpu)


@pytest.mark.parametrize("name", [name for name in CASES if re.search("-(2048|512)", name)])
def test_a_step_takes_at_most_six_launches(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from counting import record_launches

    opinfo = OPINFOS[CASES[name].op]
    args = opinfo.make_args(CASES[name].sample.make_arguments("meta"))
    forward, backward = (
        op_pass.kernels["triton"](args.get_problem(), H100)[0].run for op_pass in opinfo.op.passes
    )

    def run_step():
        results = forward(args, True)
        backward(args, results, results[0], tuple(get_float_tensors(args._asdict())))

    fills = 2 * (name == "deberta-512")  # which zero the gradients of unused table rows
    with simulate_gpu(H100):
        assert 3 <= len(record_launches(run_step)) <= 6 + fills


def test_lengths_do_not_specialise_the_kernels():
    def get_constants(batch, query_length, key_length):
        arguments = make_inputs(batch, 4, query_length, key_length, 64)
        arguments |= {"k": arguments["k"].permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)}  # as XLNet's
        return {
            name: [getattr(inputs["strides"], tensor)[2] for tensor in "kvr"]
            for name, inputs in get_launch_arguments(arguments).items()
            if "inputs" in inputs
        }

    assert get_constants(2, 1000, 1000) == get_constants(3, 1111, 1234)


@pytest.fixture
def count_calls(monkeypatch):
    """Runs a problem in tiles of 64 x 64, and counts the calls that each kernel makes of a function."""
    from sublayers.triton_kernels.rel_attention import bwd_dkdv, bwd_dq, fwd

    def add_counter(module, name):
        calls, function = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(1) or function(*args))
        return calls

    def measure(arguments, *names, opinfo=OPINFO):
        counters = [add_counter(*each) for each in zip(itertools.cycle((fwd, bwd_dq, bwd_dkdv)), names)]
        config_name = "triton/64x64-w4-s3"
        run_pair(
            CandidatePair(
                opinfo, "triton", config_name, f"{config_name}+64x64-w4-s3", H100._replace(num_sms=1)
            ),
            arguments,
        )
        return [len(calls) for calls in counters]

    return measure


TILE_COUNTERS = ("needs_mask",) * 3


def make_interval_mask(length, first, end):
    return (torch.arange(length) >= first) & (torch.arange(length) < end)


@interpreted
@pytest.mark.parametrize(
    ("options", "visited", "masked"),
    [
        pytest.param({}, 16, 0, id="two-sided"),
        pytest.param({"causal": True}, 10, 4, id="causal"),
        pytest.param({"window": (64, 0)}, 7, 7, id="window"),
        pytest.param({"chunk": (64, 1)}, 7, 0, id="chunk"),
        pytest.param({"key_mask": make_interval_mask(256, 0, 64)[None]}, 4, 0, id="right-padding"),
        pytest.param({"key_mask": make_interval_mask(256, 128, 256)[None]}, 8, 0, id="left-padding"),
        pytest.param(
            dict.fromkeys(("query_mask", "key_mask"), make_interval_mask(256, 0, 128)[None]),
            4,
            0,
            id="ragged",
        ),
        pytest.param(
            {"attn_mask": torch.block_diag(*[torch.ones(128, 128)] * 2).bool()}, 8, 0, id="documents"
        ),
    ],
)
def test_masked_tiles_are_skipped_and_full_blocks_are_not_masked(options, visited, masked, count_calls):
    """Of 4 x 4 tiles, in each of the three kernels."""
    arguments = make_inputs(1, 1, 256, 256, 16, device=DEVICE, **options)
    counts = count_calls(arguments, *TILE_COUNTERS, "apply_mask", "apply_mask", "apply_mask_transposed")
    assert counts == [visited] * 3 + [masked] * 3


@interpreted
def test_packed_sequences_visit_only_their_own_tiles(count_calls):
    arguments = make_inputs(1, 1, 300, 300, 16, device=DEVICE)
    arguments |= {name: arguments[name][0].transpose(0, 1) for name in "qkv"}
    arguments |= {"cu_seqlens": torch.tensor([0, 10, 10, 138, 202]), "max_seqlen": 300}
    assert count_calls(arguments, *TILE_COUNTERS, opinfo=OPINFOS["rel_attention_varlen"]) == [1 + 4 + 1] * 3


@interpreted
def test_clamped_tiles_compute_no_position_term(count_calls):
    """With w2v-BERT's table three diagonals of tiles compute it, however long the input."""
    arguments = make_inputs(1, 1, 256, 256, 16, device=DEVICE, clamp=True, zero_index=64)
    arguments["r"] = arguments["r"][:, :73]
    assert (
        count_calls(arguments, *TILE_COUNTERS, "shift_qr", "shift_qr", "compute_position_scores_t")
        == [16] * 3 + [3 + 4 + 3] * 3
    )


@interpreted
def test_an_iteration_loads_and_adds_once_for_128_queries(monkeypatch):
    """On Hopper at a head size of 64. An iteration's count is what one more tile of keys adds."""
    from triton.runtime.interpreter import InterpreterBuilder

    element_counts, kernel = collections.Counter(), []
    set_launch_hook(monkeypatch, lambda launched, inputs: kernel.append(launched.__name__))

    def add_counter(access, position):
        original = getattr(InterpreterBuilder, access)

        def count_access(builder, *args):
            element_counts[kernel[-1], access] += args[position].data.size
            return original(builder, *args)

        monkeypatch.setattr(InterpreterBuilder, access, count_access)

    add_counter("create_masked_load", 0)
    add_counter("create_atomic_rmw", 1)

    def count_per_iteration(forward, backward):
        totals = []
        for key_length in (192, 256):
            element_counts.clear()
            pair = CandidatePair(OPINFO, "triton", forward, backward, H100._replace(num_sms=1))
            run_pair(pair, make_inputs(1, 1, 256, key_length, 64, device=DEVICE), ("q", "r"))
            totals.append(element_counts.copy())
        difference = totals[1] - totals[0]
        return [  # for each of the two blocks
            difference["rel_attention_fwd_kernel", "create_masked_load"] / 2,
            difference["rel_attention_bwd_dq_kernel", "create_masked_load"] / 2,
            difference["rel_attention_bwd_dq_kernel", "create_atomic_rmw"] / 2,
        ]

    op_args = OPINFO.make_args(CASES["two-sided-2048x2048-d64"].sample.make_arguments("meta"))
    defaults = (
        op_pass.kernels["triton"](op_args.get_problem(), H100)[0].name for op_pass in OPINFO.op.passes
    )
    tile, scalars = 64 * 64, 64  # for all 128 queries; bwd_dq loads each tile of the table twice
    assert count_per_iteration(*defaults) == [3 * tile + scalars, 4 * tile + scalars, tile + scalars]


@pytest.mark.parametrize("layout", ["masks", "packed"])
def test_torch_backend_multiplies_what_a_loop_over_the_samples_does(layout):
    lengths = [512, 300, 100, 40]

    def count_flops(opinfo, arguments):
        args = opinfo.make_args(arguments)
        with FlopCounterMode(display=False) as counter:
            opinfo.op.forward.torch(args, False)
        return counter.get_total_flops()

    arguments = make_inputs(4, 1, 512, 512, 16, device="cpu")
    mask = torch.arange(512) < torch.tensor(lengths)[:, None]
    if layout == "masks":
        batched_flops = count_flops(OPINFO, arguments | {"query_mask": mask, "key_mask": mask})
    else:
        arguments |= {name: arguments[name].transpose(1, 2)[mask] for name in "qkv"}
        arguments |= {"cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)]), "max_seqlen": 512}
        batched_flops = count_flops(OPINFOS["rel_attention_varlen"], arguments)
    assert batched_flops == sum(
        count_flops(OPINFO, make_inputs(1, 1, length, length, 16, device="cpu")) for length in lengths
    )


def test_a_window_costs_pytorch_linear_time():
    def count_flops(length):
        with FlopCounterMode(display=False) as counter:
            get_launch_arguments(
                make_inputs(1, 1, length, length, 16, device=DEVICE, window=(64, 64)), backend="torch"
            )
        return counter.get_total_flops()

    assert 0 < count_flops(4096) < 4.4 * count_flops(1024)
