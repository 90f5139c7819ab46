"""Triton's compiler rejects some of what its interpreter runs, so an op's samples are compiled too."""

from environment import BENCHMARKS_PATH, assert_success, run_python

COMPILE = """
import argparse, sys
from machine_code import KNOWN_GPUS, OPINFOS, Case, make_pass_cases, make_triton_rows

gpu, options = KNOWN_GPUS[int(sys.argv[1])], argparse.Namespace(backend="triton", all=False)
for op, name in (argument.split("/") for argument in sys.argv[2:]):
    (sample,) = (sample for sample in OPINFOS[op].samples if sample.name == name)
    for direction in make_pass_cases(Case(op, sample, {}), sample.dtype):
        for row in make_triton_rows(direction, gpu, options):
            print(row["shared_bytes"] <= gpu.shared_bytes and not row["wgmma_hazards"], name, row["kernel"])
"""


def assert_kernels_compile(arch, *samples):
    lines = assert_success(run_python("-c", COMPILE, arch, *samples, PYTHONPATH=BENCHMARKS_PATH)).splitlines()
    assert lines
    assert not [line for line in lines if not line.startswith("True")]
