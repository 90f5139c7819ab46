"""Builds csrc/ with ninja. The binary holds no torch symbol, so neither torch nor a GPU is needed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"
OLDEST_ARCHITECTURE = 80
# The names that torch.utils.cpp_extension accepts in TORCH_CUDA_ARCH_LIST.
NAMED_ARCHITECTURES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0;5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


def find_nvcc() -> str | None:
    if sys.platform != "linux":
        return None
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def cuda_version(nvcc: str) -> str:
    return output_of(nvcc, "--version").partition("release ")[2].partition(",")[0]


def is_too_old(entry: str) -> bool:
    match = re.fullmatch(r"(\d)\.(\d)(\+PTX)?", entry)
    return match is not None and int(match[1] + match[2]) < OLDEST_ARCHITECTURE


def choose_architectures(nvcc: str) -> list[str]:
    """Those of TORCH_CUDA_ARCH_LIST, or else those of the GPUs present, or else the default."""
    known = [int(code) for code in re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))]
    usable = [f"{code // 10}.{code % 10}" for code in sorted(known) if code >= OLDEST_ARCHITECTURE]
    # The suffix "a" exists from 9.0 on, and "f" from 10.0 on.
    spellings = {
        f"{number}{suffix}{ptx}"
        for number in usable
        for suffix, since in (("", 0), ("a", 9), ("f", 10))
        for ptx in ("", "+PTX")
        if float(number) >= since
    }

    def exit_with_error(value: str) -> NoReturn:
        sys.exit(
            f"error: TORCH_CUDA_ARCH_LIST (ARCH for make) must list architectures among "
            f"{', '.join(usable)}, as in '{DEFAULT_ARCHITECTURES}', got {value!r}. The kernels need 8.0 "
            f"or newer, and CUDA {cuda_version(nvcc)} knows no others."
        )

    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    requested, skipped = [], []
    for name in [] if arch_list == "native" else arch_list.replace(";", " ").split():
        entries = NAMED_ARCHITECTURES.get(name, name).split(";")
        if spellings.issuperset(entries):
            requested += entries
        elif all(map(is_too_old, entries)):  # Container images list them for all of their extensions.
            skipped.append(name)
        else:
            exit_with_error(name)
    if skipped and not requested:
        exit_with_error(arch_list)
    if skipped:
        print(
            f"Skipping {', '.join(skipped)} in TORCH_CUDA_ARCH_LIST: the kernels need 8.0 or newer",
            file=sys.stderr,
        )
    if not requested and shutil.which("nvidia-smi"):
        present = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()
        requested = [entry for entry in present if entry in usable]
    ordered = sorted({*requested}, key=lambda entry: (float(entry.rstrip("af+PTX")), entry))
    return ordered or DEFAULT_ARCHITECTURES.split(";")


def version() -> str:
    """With SUBLAYERS_LABEL=1 it names the build, as in 0.2.0+cu130.sm80.sm90ptx.

    Not always so, because pip refuses a wheel whose version differs from its source distribution's.
    """
    release = re.findall(r'__version__ = "(.+)"', (ROOT / "python/sublayers/__init__.py").read_text())[0]
    if NVCC is None or os.environ.get("SUBLAYERS_LABEL") != "1":
        return release
    parts = [f"cu{cuda_version(NVCC)}", *(f"sm{entry}" for entry in choose_architectures(NVCC))]
    return f"{release}+{'.'.join(re.sub(r'[.+]', '', part).lower() for part in parts)}"


def gencode_flags(architectures: list[str]) -> list[str]:
    flags = []
    for entry in architectures:
        code = entry.removesuffix("+PTX").replace(".", "")
        flags.append(f"-gencode=arch=compute_{code},code=sm_{code}")
        if entry.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{code},code=compute_{code}")
    return list(dict.fromkeys(flags))


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import fcntl

        import pybind11

        assert NVCC is not None
        architectures = choose_architectures(NVCC)
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        nvcc = [NVCC, "-ccbin", compiler[-1]]
        common = ["-std=c++20", "-O3"]
        commands = {
            "cu": [
                *nvcc,
                *common,
                "-Xcompiler=-fPIC,-fvisibility=hidden",
                "-Xfatbin=-compress-all",
                *gencode_flags(architectures),
            ],
            "cpp": [
                *(*compiler, *common, "-fPIC", "-fvisibility=hidden"),
                *(f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"),
                '-DSUBLAYERS_DEVICE_TYPE="cuda"',
                f'-DSUBLAYERS_CUDA_VERSION="{cuda_version(NVCC)}"',
                f'-DSUBLAYERS_ARCHITECTURES="{";".join(architectures)}"',
            ],
            # Hidden symbols keep the static CUDA runtime apart from the one that PyTorch loads.
            "link": [*nvcc, "-shared", "-cudart=static", "-nodlink", "-Xlinker=--exclude-libs=ALL,-s"],
        }
        # In the source tree, so that a second install or wheel compiles only what has changed.
        folder = ROOT / "build" / "cuda" / "_".join([cuda_version(NVCC), *architectures])
        folder.mkdir(parents=True, exist_ok=True)
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # builds for several Pythons share the folder
            (folder / "build.ninja").write_text(ninja_file(commands))
            subprocess.run([find_ninja(), "-C", folder, "-j", jobs], check=True)
            shutil.copy(folder / "_C.so", target)


def ninja_file(commands: dict[str, list[str]]) -> str:
    def escaped(path: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(path))

    lines = []
    for rule, command in commands.items():
        inputs = "$in" if rule == "link" else "-MD -MF $out.d -c $in"
        lines += [f"rule {rule}", f"  command = {shlex.join(command).replace('$', '$$')} {inputs} -o $out"]
        lines += [] if rule == "link" else ["  depfile = $out.d"]
    sources = sorted([*CSRC.rglob("*.cu"), *CSRC.rglob("*.cpp")])
    objects = {f"{source.relative_to(CSRC)}.o": source for source in sources}
    lines += [f"build {name}: {source.suffix[1:]} {escaped(source)}" for name, source in objects.items()]
    lines.append(f"build _C.so: link {' '.join(objects)}")
    return "\n".join(lines) + "\n"


def find_ninja() -> str:
    # Without build isolation, pip does not put the environment's programs on the PATH.
    return shutil.which("ninja") or str(Path(sysconfig.get_path("scripts"), "ninja"))


SKIP_CUDA_BUILD = os.environ.get("SUBLAYERS_SKIP_CUDA_BUILD") == "1"
NVCC = None if SKIP_CUDA_BUILD else find_nvcc()
if NVCC is None:
    reason = "nvcc was not found (on Linux, in CUDA_HOME or on the PATH)"
    if SKIP_CUDA_BUILD:
        reason = "SUBLAYERS_SKIP_CUDA_BUILD=1 is set"
    if os.environ.get("SUBLAYERS_REQUIRE_CUDA") == "1":
        sys.exit(f"error: SUBLAYERS_REQUIRE_CUDA=1, but {reason}")
    print(f"{reason}: installing sublayers with its Triton kernels alone", file=sys.stderr)

# A top-level `triton_kernels` would shadow the package of that name that Triton's repository ships.
kernel_packages = ["", *(f".{package}" for package in find_packages("triton_kernels"))]
setup(
    version=version(),
    packages=[*find_packages("python"), *(f"sublayers.triton_kernels{name}" for name in kernel_packages)],
    package_dir={"sublayers": "python/sublayers", "sublayers.triton_kernels": "triton_kernels"},
    package_data={"sublayers": ["py.typed", "_core/winners/*.json", "adapters/fingerprints/*.json"]},
    ext_modules=[Extension("sublayers._C", sources=[])] if NVCC else [],
    cmdclass={"build_ext": BuildWithNinja},
)
