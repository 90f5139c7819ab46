"""Compile what the launchers would launch at the benchmark shapes, and report on the SASS.

Needs no GPU. Each direction of a case says what "auto" selects on the architecture, and what that launches.
Without --all, its kernels are those of Triton's first candidate.
"""

import argparse
import functools
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it when it is imported

import torch
import triton
from triton.backends.compiler import GPUTarget

import sass
from counting import count_tensor_bytes, record_launches
from sublayers._runtime.autograd.op import Op
from sublayers._runtime.dispatch import selection
from sublayers._runtime.dispatch.candidates import Candidate, OpPass, UnsupportedProblemError
from sublayers._runtime.hardware import KNOWN_GPUS, Gpu, simulate_gpu
from sublayers._runtime.launch.hooks import TritonLaunchEvent, register_hook
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench.case import Case
from sublayers._tools.bench.cases import get_all_cases
from sublayers._tools.cli.bench import find_cases
from sublayers._tools.options import DTYPES, UsageError

CSRC = Path(__file__).resolve().parent.parent / "csrc"
CUDA_TYPES = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float"}
CUDA_SOURCES = {"glu": "glu/gate.cu", "glu_ffn": "glu/decode.cu", "token_matmul": "token_mix/*.cu"}  # or op/
NVCC = shutil.which("nvcc")

Row = dict[str, Any]


class CompilingDriver:
    """All that Triton asks of its driver in order to compile."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps one cache of kernels for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)


def compute_occupancy(stats: Row, gpu: Gpu) -> Row:
    """The resident blocks per SM, and the fraction of SMs that are idle over the launch."""
    by_registers = 65536 // (math.ceil(stats["registers"] / 8) * 8 * 32 * stats["warps"])
    by_shared = (gpu.shared_bytes + 1024) // (stats["shared_bytes"] + 1024)  # the driver reserves 1 KB
    by_warps = (48 if gpu.arch in (89, 120) else 64) // stats["warps"]
    occupancy: Row = {"blocks_per_multiprocessor": min(by_registers, by_shared, by_warps)}
    if "blocks" in stats:
        num_waves = stats["blocks"] / gpu.num_sms
        occupancy["idle_share"] = round(1 - num_waves / math.ceil(num_waves), 3)
    return occupancy


@functools.cache  # many cases and candidates launch the same kernel
def _analyze_cubin(cubin: bytes) -> Row:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        (stats,) = sass.analyze_cubin(Path(file.name))
    return stats


def compile_launches(gpu: Gpu, candidate: Candidate, *arguments: Any) -> list[Row]:
    """Run a candidate on meta tensors, and describe each Triton kernel that it launches."""
    rows: list[Row] = []

    def compile_launch(kernel: Any, kernel_args: dict[str, Any]) -> None:
        compiled = kernel.warmup(**kernel_args)
        stats = _analyze_cubin(compiled.asm["cubin"]).copy()
        stats |= {"shared_bytes": compiled.metadata.shared, "warps": compiled.metadata.num_warps}
        stats |= {"blocks": math.prod(kernel_args["grid"]), "bytes": count_tensor_bytes(kernel_args)}
        rows.append({"kernel": stats.pop("symbol"), **stats, **compute_occupancy(stats, gpu)})

    triton.runtime.driver.set_active(CompilingDriver(gpu.arch))
    with register_hook(TritonLaunchEvent, lambda event: compile_launch(*event)), simulate_gpu(gpu):
        candidate.run(*arguments)
    return rows


def get_triton_candidates(op_pass: OpPass, args: Any, gpu: Gpu) -> list[Candidate]:
    try:
        return sorted(
            op_pass.kernels["triton"](args.get_problem(), gpu), key=lambda candidate: -candidate.priority
        )
    except UnsupportedProblemError:
        return []


class PassCase(NamedTuple):
    """One pass of a benchmark case, on meta tensors."""

    labels: Row
    op: Op
    op_pass: OpPass
    arguments: tuple[Any, ...]

    def select_candidate(self, gpu: Gpu, backend: str = "auto") -> Candidate:
        problem, device = self.arguments[0].get_problem(), torch.device("meta")
        with simulate_gpu(gpu, ("triton", "cuda")):
            options, _ = selection.rank_candidates(self.op_pass, problem, backend, device, gpu)
        return options[0]

    def count_launches(self, gpu: Gpu) -> Row:
        """The launches and bytes of the candidate that "auto" picks."""
        candidate = self.select_candidate(gpu)
        with simulate_gpu(gpu):
            launches = record_launches(lambda: candidate.run(*self.arguments))
        return {
            "auto": candidate.name,
            "launches": len(launches),
            "torch_launches": sum(each.backend == "torch" for each in launches),
            "direction_bytes": sum(each.bytes for each in launches),
        }


def make_pass_cases(case: Case, dtype: torch.dtype) -> Iterator[PassCase]:
    opinfo, labels = OPINFOS[case.op], {"op": case.op, "case": case.sample.name}
    op, args = opinfo.op, opinfo.make_args({**case.sample.make_arguments("meta", dtype), **case.op_options})
    is_training = "train" in case.directions
    yield PassCase(labels | {"direction": "forward"}, op, op.forward, (args, is_training))
    if is_training:
        yield PassCase(labels | {"direction": "backward"}, op, op.backward, opinfo.make_backward_inputs(args))


def make_triton_rows(direction: PassCase, gpu: Gpu, options: argparse.Namespace) -> Iterator[Row]:
    """A row's "default" marks the candidate that runs under --backend, or under "auto" without it."""
    candidates, counts = (
        get_triton_candidates(direction.op_pass, direction.arguments[0], gpu),
        direction.count_launches(gpu),
    )
    default = candidates[0].name if options.backend and candidates else counts["auto"]
    candidates.sort(key=lambda candidate: candidate.name != default)
    for candidate in candidates[: None if options.all else 1]:
        for stats in compile_launches(gpu, candidate, *direction.arguments):
            yield (
                direction.labels
                | {"candidate": candidate.name, "default": candidate.name == default}
                | stats
                | counts
            )


def make_summary(direction: PassCase, gpu: Gpu) -> Row:
    """The counts; and where Triton runs, its kernel with the most matrix instructions in a loop."""
    row = direction.labels | direction.count_launches(gpu)
    if kernels := compile_launches(gpu, direction.select_candidate(gpu), *direction.arguments):
        main = max(
            kernels,
            key=lambda stats: (
                sum(stats["loop"].get(name, 0) for name in sass.MATRIX_OPCODES),
                stats["bytes"],
            ),
        )
        row |= {
            field: main[field]
            for field in ("kernel", "registers", "stack_bytes", "blocks_per_multiprocessor", "idle_share")
        }
        row["loop_instructions"] = sum(main["loop"].values())
    return row


def make_cuda_rows(op: str, gpu: Gpu, options: argparse.Namespace) -> Iterator[Row]:
    """Every kernel of the op's files that has the dtype, or none, as its first template argument."""
    sources = sorted(CSRC.glob(CUDA_SOURCES.get(op, f"{op}/*.cu")))
    if sources and NVCC is None:
        print(f"nvcc is not on the PATH, so the CUDA kernels of {op} are left out", file=sys.stderr)
        return
    others = [name for dtype, name in CUDA_TYPES.items() if dtype != options.dtype]
    for source in sources:
        for stats in compile_cuda(source, gpu):
            if not any(re.search(rf"<{name}\b", stats["kernel"]) for name in others):
                yield {
                    "op": op,
                    "case": "any",
                    "direction": "any",
                    "candidate": "cuda",
                    "default": True,
                } | stats


def compile_cuda(source: Path, gpu: Gpu) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        cubin = Path(directory, "kernels.cubin")
        flags = ["-std=c++20", "-O3", f"-arch=sm_{gpu.arch}", "-cubin", "--keep", f"--keep-dir={directory}"]
        subprocess.run([str(NVCC), *flags, source, "-o", cubin], check=True)
        entries = Path(directory, f"{source.stem}.ptx").read_text().split(".entry ")[1:]
        ptx = {entry.partition("(")[0]: entry for entry in entries}
        for stats in sass.analyze_cubin(cubin):
            symbol = stats.pop("symbol")
            # Shared memory is sized at launch, so csrc/common/ptx.cuh leaves its size in a comment.
            shared = re.findall(r"// shared bytes: (\d+)", ptx[symbol])
            threads = re.findall(r"\.maxntid (\d+)", ptx[symbol])
            name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True)
            name = name.strip().replace("(anonymous namespace)::", "").replace("sublayers::", "")
            stats |= {"shared_bytes": max(map(int, shared), default=0), "warps": int(threads[0]) // 32}
            yield {"kernel": name, **stats, **compute_occupancy(stats, gpu)}


def format_row(row: Row) -> str:
    notable = (*sass.MATRIX_OPCODES, "UTMALDG", "LDGSTS", "LDG", "SHFL", "BAR", "LDL", "STL")
    lines = [
        f"{row['op']} {row['case']} {row['direction']} {row['candidate']} {row['kernel']}: "
        f"{row['registers']} registers, {row['stack_bytes']} B stack, {row['shared_bytes']} B shared, "
        f"{row['blocks_per_multiprocessor']} blocks per SM"
        + (f", {row['blocks']} blocks, {row['bytes'] / 1e6:.0f} MB" if "blocks" in row else "")
    ]
    if "auto" in row:
        lines.append(
            f'    "auto" picks {row["auto"]}: {row["launches"]} launches, {row["torch_launches"]} of them '
            f"PyTorch's, and {row['direction_bytes'] / 1e6:.0f} MB"
        )
    for loop in row["loops"]:
        counts = ", ".join(f"{loop[opcode]} {opcode}" for opcode in notable if opcode in loop)
        lines.append(
            f"    {'main loop' if loop is row['loop'] else 'loop'} of {sum(loop.values())}: {counts}"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, choices=KNOWN_GPUS, required=True)
    parser.add_argument("--op", action="append", choices=OPINFOS, help="only this function; may be repeated")
    parser.add_argument("--case", action="append", help="only this benchmark case or shape; may be repeated")
    parser.add_argument("--backend", choices=("triton", "cuda"), help="only this backend")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--all", action="store_true", help="every candidate, not only the first")
    parser.add_argument("--json", action="store_true", help="print a JSON list with a row for each kernel")
    parser.add_argument("--summary", action="store_true", help="print JSON with a row for each direction")
    options = parser.parse_args()

    ops = options.op or list(OPINFOS)
    listed = [case for case in get_all_cases(small=False) if case.op in ops]
    names = [case.sample.name for case in listed]
    cases = [case for case in listed if case.sample.name in (options.case or names)]
    try:
        for shape in dict.fromkeys(name for name in options.case or () if name not in names):
            cases += find_cases(shape, ops, listed, [])
    except UsageError as error:
        parser.error(str(error))

    gpu, rows = KNOWN_GPUS[options.arch], []
    if gpu.arch < 89 or options.dtype == "float32":  # FP8 does not apply
        cases = [case for case in cases if "precision" not in case.op_options]
    pass_cases = [direction for case in cases for direction in make_pass_cases(case, DTYPES[options.dtype])]
    if options.summary:
        print(
            "[",
            ",\n".join(json.dumps(make_summary(direction, gpu)) for direction in pass_cases),
            "]",
            sep="\n",
        )
        return
    sources = [
        make_triton_rows(direction, gpu, options) for direction in pass_cases if options.backend != "cuda"
    ]
    if options.backend != "triton":
        sources += [make_cuda_rows(op, gpu, options) for op in dict.fromkeys(case.op for case in cases)]
    for source in sources:
        for row in source:
            rows.append(row)
            if not options.json:
                print(format_row(row), flush=True)
    if options.json:
        print(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
