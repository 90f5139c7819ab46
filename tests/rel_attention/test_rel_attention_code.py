"""The SASS of relative attention's kernels, compiled in a subprocess."""

import itertools
import json

import pytest

from environment import assert_success, run_python
from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers.triton_kernels.launch import IS_OLD_TRITON

pytestmark = pytest.mark.compiles

MAIN_KERNELS = ("fwd", "bwd_dq", "bwd_dkdv")


def compile_rows(arch, *options):
    rows = json.loads(
        assert_success(run_python("benchmarks/rel_attention_code.py", "--arch", arch, *options))
    )
    for row in rows:
        assert row["shared_bytes"] <= KNOWN_GPUS[arch].shared_bytes, row
        assert not row["wgmma_hazards"], row["kernel"]
    return [(row["kernel"].removeprefix("rel_attention_").removesuffix("_kernel"), row) for row in rows]


def compile_kernels(arch, *options):
    return dict(compile_rows(arch, *options))


def count_instructions(row):
    return sum(row["loop"].values())


def count_spills(row):
    return sum(loop.get("LDL", 0) + loop.get("STL", 0) for loop in row["loops"])


def assert_pipelined_mma(row, arch, rows=64):
    loop = row["loop"]
    assert ("HGMMA" if arch == 90 and rows >= 64 else "HMMA") in loop, row
    assert "LDGSTS" in loop, row
    assert "LDG" not in loop, row


def assert_wgmma_overlap(row):
    """When ptxas gives up overlapping Hopper's matrix instructions, it fences each with two of these."""
    assert row["loop"].get("WARPGROUP", 0) <= row["loop"].get("HGMMA", 0), row


def assert_efficient_mainloops(kernels, arch, rows=64):
    for name in MAIN_KERNELS:
        assert_pipelined_mma(kernels[name], arch, rows)
        assert_wgmma_overlap(kernels[name])
        assert not count_spills(kernels[name]), kernels[name]
        assert arch != 90 or name == "fwd" or kernels[name]["copies_in_flight"], kernels[name]


@pytest.mark.quick
def test_hopper_at_head_size_64():
    kernels = compile_kernels(90)
    # Two matmuls, a narrow one for the row sums, and one more for the position term.
    assert [kernels[name]["loop"]["HGMMA"] for name in ("yardstick", "fwd")] == [3 * 64 // 16, 4 * 64 // 16]
    assert count_instructions(kernels["fwd"]) <= 2.1 * count_instructions(kernels["yardstick"])
    assert_efficient_mainloops(kernels, 90)
    for name in MAIN_KERNELS:
        assert kernels[name]["blocks_per_multiprocessor"] * kernels[name]["warps"] == 8, kernels[name]


@pytest.mark.full
@pytest.mark.parametrize(("arch", "head"), [(80, 64), (80, 128), (90, 128), (120, 64)])
def test_default_loops(arch, head):
    kernels = compile_kernels(arch, "--head", head)
    assert_efficient_mainloops(kernels, arch)
    if arch == 90:
        # Four matmuls over the head and two over the tile, in steps of 16, with none done twice.
        assert kernels["bwd_dkdv"]["loop"]["HGMMA"] == (4 * head + 2 * 64) // 16


@pytest.mark.parametrize(
    ("options", "arch", "head"),
    [
        pytest.param(*case, marks=[pytest.mark.full] * (case != ("deberta", 90, 64)))
        for case in itertools.product(
            ["deberta", "t5", "wavlm", "shaw", "transformer-xl --packed"], [80, 90], [64, 128]
        )
    ],
)
def test_other_families(options, arch, head):
    kernels = compile_kernels(arch, "--head", head, "--family", *options.split())
    # With a second table, 64 rows of a head of 128 overflow shared memory.
    assert_efficient_mainloops(kernels, arch, rows=32 if (options, head) == ("deberta", 128) else 64)
    # One exponential for each of a thread's 32 scores, and a few for its rows.
    assert max(loop["MUFU"] for loop in kernels["fwd"]["loops"]) <= 36
    if (arch, head) == (90, 64) and "--packed" not in options:
        # The loop over clamped tiles has only the matmuls of standard attention.
        assert min(loop["HGMMA"] for loop in kernels["fwd"]["loops"]) == 3 * 64 // 16


@pytest.mark.full
@pytest.mark.skipif(IS_OLD_TRITON, reason="the counts are those of the latest Triton")
@pytest.mark.parametrize("arch", [80, 90])
def test_float32_instructions_per_pair(arch):
    rows = compile_rows(arch, "--family", "deberta", "--dtype", "float32", "--padded")
    rows = [(name, row) for name, row in rows if name in MAIN_KERNELS]
    assert [name for name, _ in rows] == ["fwd", "bwd_dq", "bwd_dkdv", "bwd_dq"]  # the row sums come first
    forward, *backward = (count_instructions(row) * row["warps"] / (32 * 32) for _, row in rows)
    assert forward <= 8
    assert sum(backward) <= 30
    for name, row in rows:
        assert {"HMMA", "LDGSTS"} <= row["loop"].keys(), row  # the key mask takes plain loads
        assert count_spills(row) <= (16 if name == "fwd" else 160), row


@pytest.mark.quick
def test_one_gradient_alone_compiles_to_less():
    """Omitted results are None, which Triton 3.6 rejects in some expressions that the interpreter accepts."""
    kernels = compile_kernels(90, "--needs", "q")
    assert "bwd_dkdv" not in kernels
    assert not any(opcode.startswith(("RED", "ATOM")) for opcode in kernels["bwd_dq"]["loop"])


@pytest.mark.quick
def test_the_deterministic_kernel_on_hopper():
    assert_wgmma_overlap(compile_kernels(90, "--needs", "r", "--deterministic")["bwd_dr"])


@pytest.mark.full
@pytest.mark.parametrize("head", [64, 128])
def test_masked_and_deterministic_loops_overlap_on_hopper(head):
    rows = compile_rows(90, "--head", head, "--all", "--masks")
    assert {*MAIN_KERNELS, "bwd_dr"} <= dict(rows).keys()
    for _, row in rows:
        assert_wgmma_overlap(row)


@pytest.mark.full
@pytest.mark.parametrize("head", [64, 128])
@pytest.mark.parametrize("arch", [80, 89, 120])
@pytest.mark.parametrize("family", ["transformer-xl", "shaw", "wavlm"])
def test_a_padded_batch_keeps_forwards_layout(family, arch, head):
    """`--masks` has chunks, and so never gets the 128-row tiles, which use the most shared memory."""
    options = "--family", family, "--head", head, "--needs", "v"
    unpadded, padded = (compile_kernels(arch, *options, *more)["fwd"] for more in ((), ("--padded",)))
    assert padded["shared_bytes"] <= unpadded["shared_bytes"] + 1024
    assert padded["loop"]["SHFL"] == unpadded["loop"]["SHFL"]


@pytest.mark.full
def test_the_widest_head_with_every_mask_fits_the_smallest_gpu():
    assert {*MAIN_KERNELS, "mask_bounds"} <= compile_kernels(120, "--head", 256, "--masks").keys()


@pytest.mark.full
@pytest.mark.parametrize("family", ["t5", "shaw", "wavlm"])
def test_dropout_in_the_clamped_loop_fits_the_smallest_gpu(family):
    assert not count_spills(compile_kernels(120, "--family", family, "--dropout", "--needs", "v")["fwd"])


@pytest.mark.full
@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize("head", [16, 64, 128, 256])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float32 --tf32"])
@pytest.mark.parametrize("family", ["transformer-xl", "every-term"])
def test_every_config_fits(family, dtype, head, arch):
    options = "--family", family, "--all", "--masks", "--dtype", *dtype.split()
    kernels = compile_kernels(arch, "--head", head, *options)
    is_unsupported = (family, head) == ("every-term", 256) and dtype != "float16" and arch in (89, 120)
    assert not kernels if is_unsupported else "bwd_dr" in kernels
