"""The FP8 kernels: their bits, their selection, the bytes that they move, and their machine code."""

import json

import pytest
import torch

pytest.importorskip("triton")

from environment import BENCHMARKS_PATH, DEVICE, assert_success, run_python
from fp8_quantizer import QUANTIZER_CASES, assert_quantizers_agree, make_quantizer_inputs
from fp8_support import make_ffn_arguments, requires_fp8
from sublayers._ops.fp8 import recipe, reference
from sublayers._runtime.dispatch import selection, synthetic, validation
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._runtime.launch.hooks import TritonLaunchEvent, register_hook
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.registry import OPINFOS

FFN, H100 = OPINFOS["glu_ffn"], KNOWN_GPUS[90]


@requires_fp8
@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", QUANTIZER_CASES)
def test_kernels_quantize_as_pytorch_does(name, dtype):
    with enable_memory_checks() as launches:
        assert_quantizers_agree(make_quantizer_inputs(name, dtype, DEVICE))
    assert (launches == ["triton/quantize_rows_kernel"]) == (QUANTIZER_CASES[name][0] >= 256)


@requires_fp8
def test_rows_too_long_for_registers_take_the_tile_kernels(monkeypatch):
    monkeypatch.setattr("sublayers.triton_kernels.fp8.quantize.MAX_HELD_ELEMENTS", 512)
    with enable_memory_checks() as launches:
        assert_quantizers_agree(make_quantizer_inputs("two-rows", torch.bfloat16, DEVICE))
    assert launches == ["triton/row_amax_kernel"] * 2 + ["triton/quantize_tiles_kernel"] * 2


def test_each_row_reaches_448_and_is_rounded_as_the_emulation_is():
    matrix = make_quantizer_inputs("rows", torch.bfloat16, DEVICE)[0][[0, 3, 4, 7]]
    values, scale = recipe.quantize_rows([matrix])
    assert values.float().abs().amax(1).tolist() == [448] * 4
    assert torch.equal(values.float() * scale[:, None], reference.round_rows(matrix))


def make_args(hidden, width=4096):
    return FFN.make_args(
        make_ffn_arguments(num_tokens=8192, width=width, hidden=hidden, has_bias=False, device="meta")
    )


def rank_candidates(op_pass, args):
    with simulate_gpu(H100, ("triton", "cuda")):
        return selection.rank_candidates(op_pass, args.get_problem(), "auto", args.device, H100)[0]


def record_launches(op_pass, candidate, args):
    launches = []
    with simulate_gpu(H100), register_hook(TritonLaunchEvent, launches.append):
        candidate.run(*(FFN.make_backward_inputs(args) if op_pass.forward else (args, True)))
    return launches


@pytest.mark.parametrize(
    ("hidden", "forward", "backward"),
    [
        (16384, "fused separate", "fused separate"),
        (28672, "fused separate", "separate fused"),
        (53248, "separate fused", "separate"),
    ],
)
def test_the_fused_gate_is_the_default_while_a_row_fits_in_registers(hidden, forward, backward):
    for op_pass, expected in zip(FFN.op.passes, (forward, backward), strict=True):
        names = [each.name for each in rank_candidates(op_pass, make_args(hidden)) if each.name != "torch"]
        assert names == [f"triton/fp8-{name}" for name in expected.split()]


def test_only_the_fused_gate_touches_a_hidden_size_tensor():
    args = make_args(14336)
    for op_pass in FFN.op.passes:
        fused, separate = (
            [
                kernel.__name__
                for kernel, arguments in record_launches(op_pass, candidate, args)
                if any(getattr(value, "shape", None) == (8192, 14336) for value in arguments.values())
            ]
            for candidate in rank_candidates(op_pass, args)[:2]
        )
        assert (fused, separate) == (["glu_fp8_kernel"], ["glu_kernel", "quantize_rows_kernel"])


@pytest.mark.parametrize(("width", "hidden"), [(4096, 14336), (8192, 28672)])
def test_validation_launches_the_kernels_of_the_real_call(width, hidden):
    def get_variants(op_pass, candidate, args):
        names = "NUM_BLOCKS", "BLOCK_N", "IS_TRANSPOSED", "ALIGN"
        launches = record_launches(op_pass, candidate, args)
        return {(kernel.__name__, *map(arguments.get, names)) for kernel, arguments in launches}

    args = make_args(hidden, width)
    fields = synthetic.get_validation_sizes(args, validation.MAX_VALIDATION_BYTES)[0]
    shapes = {field: shape for field, shape in fields.items() if field in FFN.op.roles}
    resized = args._replace(**fields | {field: args.x.new_empty(shape) for field, shape in shapes.items()})
    assert synthetic._count_bytes(args, fields) <= validation.MAX_VALIDATION_BYTES
    for op_pass in FFN.op.passes:
        for candidate in rank_candidates(op_pass, args)[:1]:
            assert get_variants(op_pass, candidate, args) <= get_variants(op_pass, candidate, resized)


COMPILE = """
import json, sys, torch
from machine_code import KNOWN_GPUS, OPINFOS, compile_launches, get_triton_candidates

gpu, hidden, opinfo = KNOWN_GPUS[int(sys.argv[1])], int(sys.argv[2]), OPINFOS["glu_ffn"]
shapes = {"x": (8192, 4096), "w_gate": (hidden, 4096), "w_up": (hidden, 4096), "w_down": (4096, hidden)}
tensors = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
args, rows = opinfo.make_args(tensors | {"precision": "fp8"}), []
for op_pass, inputs in zip(opinfo.op.passes, [(args, True), opinfo.make_backward_inputs(args)]):
    rows += compile_launches(gpu, get_triton_candidates(op_pass, args, gpu)[0], *inputs)
print(json.dumps([[row["kernel"], row["stack_bytes"], row["shared_bytes"]] for row in rows]))
"""


@pytest.mark.compiles
@pytest.mark.full
@pytest.mark.parametrize("arch", [89, 90, 120])
@pytest.mark.parametrize("hidden", [14336, 16384, 28672])
def test_default_kernels_compile_without_spills(arch, hidden):
    rows = json.loads(assert_success(run_python("-c", COMPILE, arch, hidden, PYTHONPATH=BENCHMARKS_PATH)))
    kernels = {"quantize_rows_kernel", "row_amax_kernel", "quantize_tiles_kernel", "glu_fp8_kernel"}
    assert kernels <= {kernel for kernel, *_ in rows}
    assert not [row for row in rows if row[1] or row[2] > KNOWN_GPUS[arch].shared_bytes]
