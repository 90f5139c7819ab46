"""Where the tests run. Importing this first turns the interpreter on when there is no GPU."""

import concurrent.futures
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
# A PYTHONPATH for scripts that import the benchmarks' modules.
BENCHMARKS_PATH = os.pathsep.join(
    [str(ROOT / "benchmarks"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
)

# The path of an extension built for the CUDA emulator; only the CUDA backend is tested then.
HOST_EXTENSION = os.environ.get("SUBLAYERS_TEST_HOST_EXTENSION")
ON_GPU = torch.cuda.is_available() and not HOST_EXTENSION
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
BACKENDS = ("cuda",) if HOST_EXTENSION else ("torch", "triton", "cuda") if ON_GPU else ("torch", "triton")

# Tests name the candidate that they expect, which timing on a shared GPU could change.
os.environ["SUBLAYERS_AUTOTUNE"] = "0"

if not ON_GPU:
    assert "triton" not in sys.modules or os.environ.get("TRITON_INTERPRET") == "1"
    os.environ["TRITON_INTERPRET"] = "1"


def load_extension(path):
    # pybind11 returns the module that it has already created under a name.
    spec = importlib.util.spec_from_file_location(f"{Path(path).parent.name}._C", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_python(*arguments, executable=sys.executable, cwd=ROOT, **variables):
    """Run Python as a user would: without the interpreter setting that the tests made."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)


def assert_success(process):
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
    return process.stdout


def run_two_ranks(script, directory):
    """The stdout of `script RANK RENDEZVOUS_FILE` for two ranks, which connect over loopback."""

    def run_rank(rank):
        variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        path = Path(__file__).with_name(script)
        return run_python(path, rank, directory / "rendezvous", TRITON_INTERPRET="1", **variables)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        processes = list(pool.map(run_rank, range(2)))
    assert [process.returncode for process in processes] == [0, 0], [p.stderr[-3000:] for p in processes]
    return [process.stdout for process in processes]
