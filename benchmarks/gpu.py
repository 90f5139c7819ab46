"""All checks and measurements that need a GPU, offline and with random weights, most valuable first.

Each stage has a time limit and one results file, which it rewrites as rows arrive. It can run alone on a bare
machine that has torch, Triton, pytest and nvcc. Wheels in wheels/, such as Liger's, are installed beside the
package. Without a GPU the stages run small cases on the CPU.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import stages

ROOT = Path(__file__).resolve().parent.parent
SITE = ROOT / "build" / "gpu" / sys.implementation.cache_tag
_MAX_OUTPUT_LENGTH = 20_000  # of each command's output
_WRITE_INTERVAL_SECONDS = 1


def prepend_python_path(directory: Path) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))


def install_sources() -> None:
    """The package without its extension. Copying it takes no time, and needs no build tool."""
    shutil.rmtree(package := SITE / "sources" / "sublayers", ignore_errors=True)
    for source, target in (("python/sublayers", package), ("triton_kernels", package / "triton_kernels")):
        shutil.copytree(ROOT / source, target, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    prepend_python_path(package.parent)


def make_install_commands(on_gpu: bool) -> dict[str, list[object]]:
    """Each installs into the directory of its name. `nice` lets Triton's compilers run first."""
    pip: list[object] = ["nice", "env", f"SUBLAYERS_REQUIRE_CUDA={on_gpu:d}", sys.executable, "-m", "pip"]
    pip += ["install", "--quiet", "--no-index", "--no-deps", "--upgrade", "--no-build-isolation", "--target"]
    sources = {"build": [ROOT], "wheels": sorted(ROOT.glob("wheels/*.whl"))}
    return {name: [*pip, SITE / name, *paths] for name, paths in sources.items() if paths}


def run_stage(stage: stages.Stage, run: stages.Run, pending_installs: dict[str, list[object]]) -> None:
    """Installs first, or meanwhile if the stage allows. A failed install leaves the Triton kernels usable."""
    with ThreadPoolExecutor(1) as pool:
        overlapped = pool.submit(stage.run, run) if stage.overlaps_build else None
        outcomes = jobs.run_commands(pending_installs, run.deadline, workers=2)
        run.outcomes.extend(outcomes)
        if overlapped:
            overlapped.result()
    for name, status, *_ in outcomes:
        if status != "OUT OF TIME":  # else the next stage continues the build
            del pending_installs[name]
        if status == "passed":
            prepend_python_path(SITE / name)
    if not overlapped:
        stage.run(run)


def merge_results(run: stages.Run, environment: stages.Row) -> stages.Row:
    """All that the commands of a stage wrote and printed, as one file in the format of `bench --json`."""
    parts = [json.loads(file.read_text()) for file in run.files if file.exists()]
    for part in parts:
        environment = environment | part["environment"]  # with the versions of what was installed since
    results = {"format_version": 1, "environment": environment}
    for key in ("rows", "unmeasured", "comparisons"):
        results[key] = [row for part in parts for row in part.get(key, ())]
    results["jobs"] = [
        {"name": name, "verdict": status, "seconds": round(seconds), "output": _truncate_output(output)}
        for name, status, seconds, output in run.outcomes
    ]
    return results


def format_summaries(results: stages.Row) -> Iterator[str]:
    """A line for each default row of sublayers."""

    def get_label(row: stages.Row) -> str:
        return " ".join(row.get(field, "") for field in ("op", "case", "dtype", "direction"))

    eager_ms = {
        get_label(row): row["median_ms"] for row in results["rows"] if row["implementation"] == "eager"
    }
    for row in results["rows"] + results["unmeasured"]:
        if row["implementation"] != "sublayers":
            continue
        if problem := row.get("error") or row.get("skipped"):
            yield f"{get_label(row)}: NOT TIMED: {problem[:200]}"
        else:
            eager = f" (eager {eager_ms[get_label(row)]:.3f})" if get_label(row) in eager_ms else ""
            candidates = ", ".join(dict.fromkeys(each["candidate"] for each in row["selections"]))
            yield f"{get_label(row)}: {row['median_ms']:.3f} ms{eager} on {candidates or 'no op'}"


@contextlib.contextmanager
def write_continuously(run: stages.Run, environment: stages.Row, path: Path) -> Iterator[None]:
    """Writes and prints results as they arrive, so that they survive if this process is killed."""
    printed: set[str] = set()
    is_finished = threading.Event()

    def write_results() -> None:
        results, temporary_path = merge_results(run, environment), path.with_suffix(".tmp")
        temporary_path.write_text(
            json.dumps(results, indent=1).replace(f"{run.temporary_directory}/", "") + "\n"
        )
        temporary_path.replace(path)
        for line in format_summaries(results):
            if line not in printed:
                printed.add(line)
                print(f"{'':<12}{time.monotonic() - run.start:5.0f} s  {line}", flush=True)

    def write_until_finished() -> None:
        while not is_finished.wait(_WRITE_INTERVAL_SECONDS):
            write_results()

    (writer := threading.Thread(target=write_until_finished)).start()
    try:
        yield
    finally:
        is_finished.set()
        writer.join()
        write_results()


def _truncate_output(output: str) -> str:
    """Every failure that `check` reported, and the end of the rest."""
    output = output.replace(f"{ROOT}/", "")
    earlier = re.findall(r"^FAIL .*\n", output[:-_MAX_OUTPUT_LENGTH] + "\n", re.MULTILINE)
    return "".join(earlier) + output[-_MAX_OUTPUT_LENGTH:]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(stages.BY_NAME)}")
    parser.add_argument("--op", action="append", choices=stages.OPS, help="only this op; may be repeated")
    parser.add_argument(
        "--output", type=Path, help="the directory for results (default: benchmarks/results/GPU)"
    )
    parser.add_argument("--timeout", type=int, metavar="SECONDS", help="replaces the limit of each stage")
    parser.add_argument(
        "--installed", action="store_true", help="use the installed package, and build nothing"
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="compile and launch over the stub driver, which runs nothing",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in stages.BY_NAME]:
        parser.error(f"STAGE must be one of {', '.join(stages.BY_NAME)}, got {unknown[0]!r}")
    return options


def main() -> int:
    options, start = parse_arguments(), time.monotonic()
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
    os.environ |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    if not options.installed:
        install_sources()
    survey = [sys.executable, str(ROOT / "benchmarks/survey.py")]
    package = json.loads(subprocess.check_output(survey))
    print(
        "" if options.installed else "Before the extension is built:", package["info"], sep="\n", flush=True
    )
    gpu = None if options.rehearse else package["environment"]["gpu"]
    default = "benchmarks/results/" + re.sub(r"\W+", "-", gpu.lower()) if gpu else "build/rehearsal"
    directory = options.output or ROOT / default
    directory.mkdir(parents=True, exist_ok=True)
    cases, wide_cases = (
        [(op, name) for op, name in package[key] if op in (options.op or stages.OPS)]
        for key in ("cases", "wide_cases")
    )
    pending_installs = {} if options.installed else make_install_commands(bool(gpu))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: jobs.kill_all_and_exit(128 + number))

    failures = []
    for name in options.stages or stages.STAGES:
        stage, path = stages.BY_NAME[name], directory / f"{name}.json"
        seconds = options.timeout or stage.seconds
        print(f"Stage {name}, for at most {seconds} s, into {path}", flush=True)
        with tempfile.TemporaryDirectory() as temporary_directory:
            times = start, start + seconds
            run = stages.Run(
                cases, wide_cases, bool(gpu), options.rehearse, *times, Path(temporary_directory)
            )
            with write_continuously(run, package["environment"], path):
                run_stage(stage, run, pending_installs)
        for outcome in run.outcomes:
            if outcome.status != "passed":
                failures.append(outcome)
                print(f"--- {outcome.name}\n{outcome.output[-600:]}", flush=True)
        start = time.monotonic()
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
