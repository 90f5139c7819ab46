"""What `check` runs: every sample and candidate, and repeated full-occupancy cases, which expose races."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._runtime.hardware import get_gpu
from .._testing import harness
from .._testing.comparator import MismatchError
from .._testing.opinfo import Sample
from .._testing.opinfos.glu import get_fp8_option
from .._testing.registry import OPINFOS
from .bench.cases import make_case
from .bench.memory import is_out_of_memory


class Task(NamedTuple):
    """One candidate pair on one sample, by name, so that it can be sent to another process."""

    op: str
    sample: str
    dtype: torch.dtype
    backend: str
    pair: str
    device: torch.device
    repeats: int = 0  # for a sample that is a shape of `get_full_occupancy_shapes`

    def __str__(self) -> str:
        sample = f"{self.sample} (full GPU, {self.repeats} times)" if self.repeats else self.sample
        return f"{self.op} {sample} {str(self.dtype).removeprefix('torch.')} {self.pair}"


class Outcome(NamedTuple):
    status: str  # "ok", "FAIL" or "out of memory"
    detail: str


def get_full_occupancy_shapes(num_sms: int) -> dict[str, list[str]]:
    """Cases with several tiles for each SM and a ragged last one. Float64 needs up to 3 GB."""
    rows, width, hidden, length = (per_sm * num_sms + 8 for per_sm in (64, 8, 16, 4))
    images = f"{2 * num_sms}x196x{8 * (num_sms // 3 + 1)}"
    text = f"causal-toeplitz-{num_sms // 8 + 1}x{length}x{width}"
    attention = f"{num_sms // 4 + 1}x8x{2 * num_sms + 8}x{2 * num_sms + 8}"
    fp8 = f"fp8-{hidden}x{16 * (num_sms // 2 + 1)}x{hidden + 8}"  # its kernels have a block for each token
    return {
        "glu": [f"{rows}x{hidden}"],
        "glu_packed": [f"{rows}x{hidden}"],
        "glu_ffn": [f"{rows}x{width}x{hidden}", f"13x{2 * hidden}x{2 * hidden}", fp8],
        "glu_ffn_packed": [f"{rows}x{width}x{hidden}"],
        "lora_gate": [f"{rows}x{width}x{hidden}x16", f"{rows}x{width}x{hidden}x64"],
        "glu_experts": [
            f"skewed-{32 * num_sms + 8}x{width}x{length}x16x4",
            f"lora-{32 * num_sms + 8}x{width}x{length}x16x4",
            f"gptoss-13x{width}x{length}x16x4",
            f"fp8-{32 * num_sms + 8}x{width}x{length}x16x4",
            f"mxfp4-gptoss-7x{32 * num_sms}x{32 * (num_sms // 8 + 1)}x16x4",
        ],
        "expert_linear": [f"{32 * num_sms + 8}x{width}x{length}x16x4"],
        "token_matmul": [images, text],
        "token_mlp": [f"{images}x384"],
        "spatial_gate": [images, text],
        "rel_attention": [f"{attention}x64", f"causal-{attention}x128"],
        "rel_attention_varlen": [f"{num_sms // 2 + 1}x8x{2 * num_sms + 8}x64"],
    }


def make_tasks(op: str, backend: str, device: torch.device, exhaustive: bool, repeats: int) -> Iterator[Task]:
    opinfo = OPINFOS[op]
    for sample, dtype, pair in harness.make_test_matrix(opinfo, backend, device, exhaustive):
        yield Task(op, sample.name, dtype, backend, str(pair), device)
    for shape in get_full_occupancy_shapes(get_gpu(device).num_sms)[op] if repeats else ():
        sample = _make_sample(op, shape)
        pairs = harness.get_candidate_pairs(opinfo, sample.make_arguments(device), backend)
        for pair in pairs if exhaustive or device.type == "cuda" else pairs[:1]:
            yield Task(op, shape, sample.dtype, backend, str(pair), device, repeats)


def run_task(task: Task) -> Outcome:
    try:
        return Outcome("ok", f"{_check_task(task):.0%} of the error bound")
    except Exception as error:  # one kernel's failure must not hide the others' results
        status = "out of memory" if is_out_of_memory(error) else "FAIL"
        return Outcome(status, f"{type(error).__name__}: {error}")
    finally:
        torch.cuda.empty_cache()  # other processes share the GPU


def _make_sample(op: str, shape: str) -> Sample:
    case = make_case(op, shape.removeprefix("fp8-"))
    assert case is not None
    if not shape.startswith("fp8-"):
        return case.sample
    return case.sample._replace(make=lambda factory: case.sample.make(factory) | get_fp8_option(factory))


def _check_task(task: Task) -> float:
    opinfo = OPINFOS[task.op]
    samples = {sample.name: sample for sample in (opinfo.basic, *opinfo.samples)}
    sample = _make_sample(task.op, task.sample) if task.repeats else samples[task.sample]
    arguments = sample.make_arguments(task.device, task.dtype)
    pairs = harness.get_candidate_pairs(opinfo, arguments, task.backend, all_gpus=task.device.type != "cuda")
    pair = next(pair for pair in pairs if str(pair) == task.pair)

    expected, first = harness.compute_expected(opinfo, arguments), harness.run_pair(pair, arguments)
    ratio = expected.assert_close(first)
    for repeat in range(2, task.repeats + 1):
        results = harness.run_pair(pair, arguments)
        # Atomics may sum in another order, so a changed result is checked against the tolerance.
        if changed := {name: result for name, result in results.items() if not result.equal(first[name])}:
            try:
                ratio = max(ratio, expected.assert_close(changed))
            except MismatchError as error:
                raise MismatchError(
                    f"correct in run 1 but not in run {repeat}, possibly from a race: {error}"
                ) from None
    return ratio
