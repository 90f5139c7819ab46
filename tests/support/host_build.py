"""Builds csrc/ for the CUDA emulator, under AddressSanitizer and UBSan, and runs Python with that build.

python tests/support/host_build.py -m pytest tests/generic/test_accuracy.py -k glu
"""

import ctypes
import fcntl
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11

ROOT = Path(__file__).resolve().parents[2]
EMULATOR = ROOT / "tests" / "host_cuda"
BUILD_DIRECTORY = ROOT / "build" / "host"
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
EMULATOR_SOURCES = ("scheduler", "shared_memory", "banks", "tensor_core")
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def get_compiler_command():
    """g++, with the toolkit's headers."""
    dry_run = subprocess.run([NVCC, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
    return ["g++", "-std=c++20", "-fPIC", *shlex.split(" ".join(re.findall("INCLUDES=(.*)", dry_run.stderr)))]


def build_target(target, csrc=ROOT / "csrc", directory=BUILD_DIRECTORY, only_source=None):
    """Build "extension" or "buggy_kernel". Given `only_source`, other objects are the default build's."""
    common = shlex.join([*get_compiler_command(), f"-I{csrc}", f"-I{EMULATOR}", "-fvisibility=hidden"])
    python = shlex.join([f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"])
    defines = ('DEVICE_TYPE="cpu"', 'CUDA_VERSION="none"', 'ARCHITECTURES="the host"')
    # A mutant only has to give a wrong result, and the sanitizers take most of the compile time.
    kernel_sanitizers = "" if only_source else SANITIZE
    flags = {
        # Fortified longjmp aborts on a stack switch.
        "emulator": "-O3 -U_FORTIFY_SOURCE",
        "kernel": f"-O1 -g1 {kernel_sanitizers} -fno-strict-aliasing -include intrinsics.h -x c++",
        "bindings": f"{python} {shlex.join(f'-DSUBLAYERS_{name}' for name in defines)}",
    }
    lines = [f"rule link\n  command = g++ {SANITIZE} $kind $in -o $out"]
    for rule, options in flags.items():
        command = f"{common} {options}".replace("$", "$$")
        lines.append(f"rule {rule}\n  command = {command} -MD -MF $out.d -c $in -o $out\n  depfile = $out.d")

    def escape_path(path):
        return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    def add_object(rule, source, name=None):
        name = name or f"{source.parent.name}/{source.stem}.o"
        if only_source and source != csrc / only_source:
            return escape_path(BUILD_DIRECTORY / name)
        lines.append(f"build {name}: {rule} {escape_path(source)}")
        return name

    emulator = " ".join(add_object("emulator", EMULATOR / f"{stem}.cpp") for stem in EMULATOR_SOURCES)
    kernels = " ".join(add_object("kernel", source) for source in sorted(csrc.glob("*/*.cu")))
    tag = sys.implementation.cache_tag
    bindings = add_object("bindings", csrc / "module.cpp", f"bindings.{tag}.o")
    outputs = {"extension": f"extension.{tag}.so", "buggy_kernel": "buggy_kernel"}
    lines.append(f"build {outputs['extension']}: link {emulator} {kernels} {bindings}\n  kind = -shared")
    buggy_kernel = add_object("kernel", EMULATOR / "buggy_kernel.cu")
    lines.append(f"build buggy_kernel: link {emulator} {buggy_kernel}")

    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / "lock", "w") as lock:  # test processes share the directory
        fcntl.flock(lock, fcntl.LOCK_EX)
        (directory / "build.ninja").write_text("\n".join(lines) + "\n")
        subprocess.run(
            [Path(ninja.BIN_DIR, "ninja"), "--quiet", "-j2", "-C", directory, outputs[target]], check=True
        )
    return directory / outputs[target]


def get_environment(extension):
    """The environment in which Python can load `extension`, and tests use it as `sublayers._C`."""
    # ASan finds the C++ runtime's exception functions only if libstdc++ is loaded at startup.
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": ":".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0"
        ":alloc_dealloc_mismatch=0:quarantine_size_mb=32",
        "SUBLAYERS_TEST_HOST_EXTENSION": str(extension),
    }


class BankStats(NamedTuple):
    file: str
    line: int
    ideal: int
    actual: int
    function: str

    @property
    def is_allowed(self):
        lines = Path(self.file).read_text().splitlines()[max(self.line - 3, 0) : self.line]
        return any("// bank conflicts:" in line for line in lines)


def parse_bank_report(text):
    rows = (line.split("\t") for line in text.splitlines())
    return [BankStats(file, *map(int, counts), function) for file, *counts, function in rows]


def pop_bank_report():
    """Return the shared-memory wavefront counts since the last call. Requires `get_environment`."""
    pop = ctypes.CDLL(os.environ["SUBLAYERS_TEST_HOST_EXTENSION"]).pop_bank_report
    pop.restype = ctypes.c_char_p
    return parse_bank_report(pop().decode())


if __name__ == "__main__":
    os.execve(
        sys.executable,
        [sys.executable, *sys.argv[1:]],
        os.environ | get_environment(build_target("extension")),
    )
