"""The stages of `make gpu`: which commands each runs, and in how much time."""

import dataclasses
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jobs

ROOT = Path(__file__).resolve().parent.parent
CORES = len(os.sched_getaffinity(0))
JOBS = min(CORES, 16)
PYTEST = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
PYTEST.append("--continue-on-collection-errors")
GENERIC_TESTS = [ROOT / "tests/generic" / f"test_{name}.py" for name in ("edge_cases", "autograd", "stress")]

OP_GROUPS = {
    "glu": ["glu_ffn", "glu", "glu_ffn_packed", "glu_packed", "lora_gate"],
    "experts": ["glu_experts", "expert_linear"],
    "attention": ["rel_attention", "rel_attention_varlen"],
    "mixing": ["token_mlp", "spatial_gate", "token_matmul"],
    "models": ["timm", "model", "transformers"],
}
OPS = [op for group in OP_GROUPS.values() for op in group]
# The cases of the tables of targets in docs/performance.md and docs/benchmarking.md.
HEADLINE = {
    "glu_ffn": r"16384x768x2048|(8|8192|fp8-8192)x4096x14336",
    "glu": r"8192x14336",
    "lora_gate": r"(fp8-)?8192x4096x14336x16",
    "glu_experts": r"(8192|lora-8192|16|8|1)x2048x768x128x8|mxfp4-gptoss-.*",
    "token_mlp": r"mixer-b16",
    "spatial_gate": r"gmlp-s|toeplitz-512|causal-toeplitz-2048",
    "rel_attention": r".*-d\d+",
}
KERNEL_NAMES = (
    "glu_",
    "lora_",
    "experts_",
    "token_",
    "spatial_gate",
    "weight_grad",
    "rel_attention",
    "sublayers",
)

Row = dict[str, Any]
Commands = Mapping[str, Sequence[object]]
Cases = list[tuple[str, str]]  # the op and the name of each


@dataclasses.dataclass
class Run:
    """The state of a running stage. Times are readings of `time.monotonic`."""

    cases: Cases
    wide_cases: Cases
    on_gpu: bool
    is_dry_run: bool
    start: float
    deadline: float
    temporary_directory: Path
    outcomes: list[jobs.Outcome] = dataclasses.field(default_factory=list)
    files: list[Path] = dataclasses.field(default_factory=list)

    def make_python_command(self, *arguments: object) -> list[object]:
        return [sys.executable, *[ROOT / "benchmarks/dry_run.py"] * self.is_dry_run, *arguments]

    def make_cli_command(self, *arguments: object) -> list[object]:
        return self.make_python_command("-m", "sublayers", *arguments)

    def add_result_file(self) -> Path:
        """A path for a command's JSON, which is merged into the stage's results."""
        self.files.append(self.temporary_directory / f"{len(self.files)}.json")
        return self.files[-1]

    def make_timing_command(self, script: str, lock_timeout: int = 60) -> list[object]:
        flags = ["--jobs", JOBS, "--json", self.add_result_file()]
        flags += ["--lock-timeout", lock_timeout] * self.on_gpu
        return self.make_python_command(ROOT / "benchmarks" / script, *flags)

    def execute(self, commands: Commands, workers: int = 1, until: float = 1) -> None:
        """Stop the running jobs once the fraction `until` of the stage's remaining time has passed."""
        self.outcomes.extend(jobs.run_commands(commands, self._get_deadline(until), min(workers, CORES)))

    def get_cases(self, ops: Sequence[str]) -> Cases:
        return [case for op in ops for case in self.cases if case[0] == op]

    @property
    def functions(self) -> list[str]:
        return [op for op in OPS if self.get_cases([op]) and op not in OP_GROUPS["models"]]

    @property
    def headline(self) -> Cases:
        """On a CPU there are only small cases, and all of them count as headline cases."""
        cases = self.get_cases(list(HEADLINE))
        return [(op, name) for op, name in cases if not self.on_gpu or re.fullmatch(HEADLINE[op], name)]

    def _get_deadline(self, fraction: float) -> float:
        return self.deadline - (1 - fraction) * (self.deadline - time.monotonic())


def _repeat_flag(flag: str, values: Sequence[str]) -> list[str]:
    return [argument for value in values for argument in (flag, value)]


IMPLEMENTATION_FLAGS = _repeat_flag("--implementation", ["eager", "sublayers"])


def _format_cases(cases: Cases) -> list[str]:
    return [f"{op}:{name}" for op, name in cases]


def _benchmark(run: Run, cases: Cases, *flags: object, until: float = 1) -> None:
    if cases:
        run.execute(
            {"race": [*run.make_timing_command("race.py"), *flags, *_format_cases(cases)]}, until=until
        )


def run_quick(run: Run) -> None:
    """The first case of each function, checked against eager and timed beside it.

    Only the default Triton kernels are compiled: the extension is still being built, and neither the timing
    nor the validation of "auto" runs. So a kernel that fails gives an error, and no fallback's time.
    """
    if cases := [run.get_cases([op])[0] for op in run.functions]:
        race = ["env", "SUBLAYERS_AUTOTUNE=0", "SUBLAYERS_VERIFY=0", *run.make_timing_command("race.py", 40)]
        run.execute({"race": [*race, *IMPLEMENTATION_FLAGS, "--runs", 10, *_format_cases(cases)]})


def run_wide(run: Run) -> None:
    cases = [case for case in run.wide_cases if case[0] not in OP_GROUPS["models"]]
    _benchmark(run, cases, "--wide", *IMPLEMENTATION_FLAGS, "--implementation", "grouped_mm", "--runs", 10)


def run_compiled_models(run: Run) -> None:
    _benchmark(
        run, [case for case in run.wide_cases if case[0] in OP_GROUPS["models"]], "--wide", "--runs", 10
    )


def run_wide_baselines(run: Run) -> None:
    _benchmark(run, run.wide_cases, "--wide", "--runs", 10)


def run_check(run: Run, until: float = 1) -> None:
    if run.functions:
        run.execute(
            {"check": run.make_cli_command("check", *_repeat_flag("--op", run.functions))}, until=until
        )


def run_first(run: Run) -> None:
    run_check(run, until=0.45)
    _benchmark(run, run.headline, *IMPLEMENTATION_FLAGS, "--candidates", "--runs", 10)


def run_baselines(run: Run) -> None:
    _benchmark(run, run.headline, "--runs", 20)


def run_models(run: Run) -> None:
    """Without torch.compile, which takes minutes for a model of full depth."""
    if run.get_cases(["model"]):
        run.execute({"compare": run.make_timing_command("whole_models.py")}, until=0.7)
    _benchmark(run, run.get_cases(OP_GROUPS["models"]), *IMPLEMENTATION_FLAGS, "--runs", 10)


def find_gpu_test_files() -> list[Path]:
    """Collecting all the tests would take long, and import libraries that a bare machine lacks."""
    return [
        path for path in sorted(ROOT.glob("tests/*/test_*.py")) if re.search(r"mark\.gpu\b", path.read_text())
    ]


def run_tests(run: Run) -> None:
    commands: dict[str, list[object]] = {}
    if len(run.functions) == len(OPS) - len(OP_GROUPS["models"]):
        commands |= {
            f"GPU tests of {path.name}": [*PYTEST, path, "-m", "gpu"] for path in find_gpu_test_files()
        }
        commands |= {
            f"tests/{area}": [*PYTEST, ROOT / "tests" / area] for area in ("runtime", "nn", "stacks")
        }
    for op in run.functions:
        commands[f"generic tests of {op}"] = [*PYTEST, *GENERIC_TESTS, "--function", op]
    run.execute(commands, workers=12)


def run_rest(run: Run) -> None:
    cases = [case for case in run.get_cases(run.functions) if case not in run.headline]
    # What is left of attention is the hour of audio, which is slow and has no eager implementation.
    attention = [case for case in cases if case[0] in OP_GROUPS["attention"]]
    _benchmark(
        run,
        [case for case in cases if case not in attention],
        *IMPLEMENTATION_FLAGS,
        "--candidates",
        "--runs",
        10,
        until=0.75,
    )
    _benchmark(run, attention, "--runs", 2)


def run_sanitizer(run: Run) -> None:
    filters = _repeat_flag("--kernel-name", [f"kns={name}" for name in KERNEL_NAMES])
    # Inside PyTorch's cached blocks an overrun would go unseen.
    prefix = [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "compute-sanitizer",
        "--error-exitcode",
        "1",
        *filters,
    ]
    commands = {
        f"{tool} {op} on {backend}": [
            *([*prefix, "--tool", tool] if run.on_gpu else []),
            *run.make_cli_command("check", "--op", op, "--backend", backend, "--jobs", 1, "--repeats", 0),
        ]
        for tool in (["memcheck", "racecheck"] if run.on_gpu else ["no sanitizer without a GPU:"])
        for backend in (["cuda", "triton"] if run.on_gpu else ["triton"])
        for op in run.functions
        if not op.endswith("_packed")  # the same kernels
    }
    run.execute(commands, workers=12)


def run_op_group(ops: list[str], run: Run) -> None:
    """Every case of some ops, with every candidate and baseline."""
    _benchmark(run, run.get_cases(ops), "--candidates")


class Stage(NamedTuple):
    run: Callable[[Run], None]
    seconds: int  # the build included
    overlaps_build: bool = False


STAGES = {
    "quick": Stage(run_quick, 120, overlaps_build=True),
    "first": Stage(run_first, 280),
    "wide": Stage(run_wide, 200),
    "peers": Stage(run_baselines, 200),
    "compiled": Stage(run_compiled_models, 170),
    "models": Stage(run_models, 150),
    "tests": Stage(run_tests, 170),
    "rest": Stage(run_rest, 100),
    "sanitizer": Stage(run_sanitizer, 100),
}
# Run only when named.
PARTS = {"check": Stage(run_check, 460), "bench-wide": Stage(run_wide_baselines, 460)} | {
    f"bench-{name}": Stage(partial(run_op_group, ops), 460) for name, ops in OP_GROUPS.items()
}
BY_NAME = STAGES | PARTS
