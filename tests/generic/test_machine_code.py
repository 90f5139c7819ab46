"""What is launched at the benchmark shapes compiles, fits, has no race, and is the code intended."""

import collections
import json
import shutil
from importlib.metadata import version

import pytest
from triton import knobs

from environment import BENCHMARKS_PATH, ROOT, assert_success, run_python
from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.cases import get_all_cases

pytestmark = pytest.mark.compiles

TENSOR_CORES = {80: "HMMA", 89: "HMMA", 90: "HGMMA", 100: "UTCHMMA", 120: "HMMA"}
FIRST_CASES = {
    case.op: case.sample.name for case in reversed(get_all_cases(small=False)) if case.op in OPINFOS
}
# These launch nearly all the kernels of the other ops. Attention's are in test_rel_attention_code.py.
QUICK_COMPILES = {
    ("glu_ffn", 120),
    *((op, 90) for op in ("glu_ffn", "lora_gate", "glu_experts", "token_mlp", "spatial_gate")),
}


def run_report(arch, *options):
    arguments = ("benchmarks/machine_code.py", "--arch", arch, "--json", *options)
    return json.loads(assert_success(run_python(*arguments)))


def assert_kernels_fit(rows, arch):
    assert rows
    for row in rows:
        assert row["shared_bytes"] <= KNOWN_GPUS[arch].shared_bytes, row
        assert 0 < row["registers"] * 32 * row["warps"] <= 65536, row
        assert not row["wgmma_hazards"], row["kernel"]


def check_main_loops(rows, opcode):
    """Whatever has matrix instructions at all has the architecture's own, prefetches, and never spills."""
    matrix_rows = [row for row in rows if row["default"] and {*row["loop"]} & {*TENSOR_CORES.values()}]
    for row in matrix_rows:
        assert opcode in row["loop"], row
        assert {"LDGSTS", "UTMALDG"} & {*row["loop"]}, row
        assert not {"LDL", "STL"} & {*row["loop"]}, row
        # Where ptxas cannot prove an overlap safe, it puts an arrival and a wait around each HGMMA.
        # Triton does so itself, but with overlap, for the two halves of an operand in registers.
        assert row["loop"].get("WARPGROUP", 0) < max(2 * row["loop"][opcode], 5), row
    return {row["direction"] for row in matrix_rows}


@pytest.mark.parametrize(
    ("op", "arch"),
    [
        pytest.param(op, arch, marks=pytest.mark.quick if (op, arch) in QUICK_COMPILES else pytest.mark.full)
        for op in FIRST_CASES
        for arch in (80, 90, 120)
        if not op.endswith(("_packed", "_varlen"))  # the same kernels
    ],
)
def test_default_triton_kernels(op, arch):
    rows = run_report(arch, "--op", op, "--backend", "triton", "--case", FIRST_CASES[op])
    assert_kernels_fit(rows, arch)
    if (op, arch) == ("rel_attention", 80) and version("triton").startswith("3.6"):
        pytest.xfail("backward spills with this Triton; the CUDA kernels are the default on sm_80")
    if op != "glu" and arch != 120:
        # LoRA's matmuls have too low a rank for wgmma.
        opcode = "HMMA" if op == "lora_gate" else TENSOR_CORES[arch]
        assert check_main_loops(rows, opcode) == {"forward", "backward"}
    if op == "lora_gate":
        assert {row["stack_bytes"] for row in rows if row["kernel"] == "lora_reduce_kernel"} == {0}
    if (op, arch) == ("glu_ffn", 90):
        (backward,) = (row for row in rows if row["direction"] == "backward")
        assert backward["instructions"] < 4300
        assert not backward["stack_bytes"]


@pytest.mark.full
@pytest.mark.parametrize("arch", [80, 90, 120])
def test_no_loop_of_gmlps_gate_spills_with_its_gelu(arch):
    rows = run_report(arch, "--op", "spatial_gate", "--backend", "triton", "--case", "gmlp-s-gelu")
    assert "spatial_gate_sums_kernel" in {row["kernel"] for row in rows}
    assert not [row["kernel"] for row in rows for loop in row["loops"] if {"LDL", "STL"} & {*loop}]


@pytest.mark.full
def test_two_blocks_of_the_feed_forwards_backward_fit_in_99_kb():
    rows = run_report(89, "--op", "glu_ffn", "--backend", "triton", "--case", FIRST_CASES["glu_ffn"])
    assert [row["blocks_per_multiprocessor"] for row in rows if row["direction"] == "backward"] == [2]


@pytest.mark.full
def test_toeplitz_kernels_on_hopper():
    rows = run_report(90, "--op", "token_matmul", "--backend", "triton", "--case", "causal-toeplitz-2048")
    assert "toeplitz_weight_grad_kernel" in {row["kernel"] for row in rows}
    assert_kernels_fit(rows, 90)


def test_summary_names_what_auto_picks_and_counts_pytorchs_launches():
    options = "--arch", 90, "--summary", "--op", "glu_ffn", "--case", "8192x4096x14336"
    forward, backward = json.loads(assert_success(run_python("benchmarks/machine_code.py", *options)))
    assert forward["auto"] == backward["auto"] == "cuda/cublas+gate"
    assert [(row["launches"], row["torch_launches"]) for row in (forward, backward)] == [(4, 3), (7, 6)]
    tokens, width, hidden = 8192, 4096, 14336
    assert forward["direction_bytes"] == 2 * (3 * tokens * width + 3 * width * hidden + 6 * tokens * hidden)


WITH_INLINE_NORM = """
import machine_code
from sublayers.triton_kernels.token_mix import configs

configs.WGMMA_ARCHS = ()
machine_code.main()
"""


@pytest.mark.quick
def test_an_inline_norm_on_hopper_is_found_to_race():
    # Triton 3.9 assembles sm_90 with ptxas 13.4, which avoids the race, so select its older ptxas.
    variables = {"TRITON_PTXAS_BLACKWELL_PATH": knobs.nvidia.ptxas.path, "PYTHONPATH": BENCHMARKS_PATH}
    # Triton 3.6 races only where the channels are unaligned.
    options = "--arch", 90, "--json", "--op", "spatial_gate", "--backend", "triton", "--case", "64x17x66"
    rows = json.loads(assert_success(run_python("-c", WITH_INLINE_NORM, *options, **variables)))
    racing = {row["kernel"] for row in rows if row["wgmma_hazards"]}
    assert {"spatial_gate_kernel"} <= racing <= {"spatial_gate_kernel", "spatial_gate_backward_kernel"}


MATMUL = "HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24"
OTHER_MATMUL = "HGMMA.64x16x16.F32.BF16 R32, gdesc[UR8], R32, gsb0"


@pytest.mark.parametrize(
    ("listing", "races"),
    [
        (f"{MATMUL}, gsb0; MOV R7, R1", True),
        (f"{MATMUL}, gsb0; LOP3.LUT P0, R5, R1, R2, RZ, 0xc0, !PT", True),
        (f"{MATMUL}, gsb0; HGMMA.64x16x16.F32.BF16 R0, gdesc[UR8], RZ, !UPT", True),
        (f"{MATMUL}, gsb0; MOV R8, R4; STS [R1], R4; ISETP.GE.AND P0, PT, R4, R1, PT", False),
        (f"{MATMUL}, gsb0; WARPGROUP.DEPBAR.LE gsb0, 0x0; MOV R4, R1", False),
        (f"{MATMUL}; WARPGROUP.DEPBAR.LE gsb0, 0x0; MOV R4, R1", True),
        (f"{MATMUL}, gsb0; WARPGROUP.DEPBAR.LE gsb0, 0x1; MOV R4, R1", True),
        (f"{MATMUL}, gsb0; {OTHER_MATMUL}; WARPGROUP.DEPBAR.LE gsb0, 0x1; MOV R4, R1", False),
        (f"LDS.128 R4, [R1]; {MATMUL}, gsb0; @P0 BRA `(.L_x_0)", True),
        (f"LDS.128 R4, [R1]; {MATMUL}, gsb0; WARPGROUP.DEPBAR.LE gsb0, 0x0; @P0 BRA `(.L_x_0)", False),
    ],
)
def test_what_counts_as_a_wgmma_hazard(listing, races, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import sass

    text = "\n".join([".L_x_0:", *(f"/*0000*/ {line} ;" for line in listing.split("; "))])
    assert len(sass.find_hazards(*sass.parse_control_flow(text))) == races


@pytest.mark.full
@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("op", FIRST_CASES)
def test_every_triton_kernel_fits(op, dtype, arch):
    assert_kernels_fit(run_report(arch, "--op", op, "--backend", "triton", "--all", "--dtype", dtype), arch)


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="compiles with nvcc")
@pytest.mark.parametrize(
    ("arch", "ops"),
    [
        pytest.param(80, ["glu", "glu_ffn"], id="80-glu"),
        *(pytest.param(arch, [*OPINFOS], id=str(arch), marks=pytest.mark.full) for arch in KNOWN_GPUS),
    ],
)
def test_cuda_kernels(arch, ops):
    rows = run_report(arch, "--backend", "cuda", *(f"--op={op}" for op in ops))
    assert_kernels_fit(rows, arch)
    assert not [row["kernel"] for row in rows if row["stack_bytes"] or row["shared_bytes"] > 99 * 1024]

    matrix_rows = [row for row in rows if "HMMA" in row["loop"]]
    counts = collections.Counter(row["op"] for row in matrix_rows)
    expected_counts = {"glu_ffn": 1, "token_matmul": 9, "rel_attention": 8}
    assert counts == {op: count for op, count in expected_counts.items() if op in ops}
    for row in matrix_rows:
        assert all("LDGSTS" in loop for loop in row["loops"]), row
        if row["op"] != "rel_attention":  # which reads its masks directly, and needs every register
            assert not any("LDG" in loop for loop in row["loops"]), row
            assert 2 * row["registers"] * 32 * row["warps"] <= 65536, row  # two blocks on an SM


@pytest.mark.parametrize(
    ("stage", "examples"),
    [
        pytest.param("front", 4, marks=pytest.mark.quick),
        pytest.param("front", 200, marks=pytest.mark.full),
        pytest.param("whole", 30, marks=pytest.mark.full),
    ],
)
def test_drawn_problems_compile(stage, examples):
    output = assert_success(
        run_python("tests/support/front_end.py", stage, examples, *OPINFOS, PYTHONPATH=BENCHMARKS_PATH)
    )
    assert [name for name, kernels in map(str.split, output.splitlines()) if int(kernels)] == [*OPINFOS]
