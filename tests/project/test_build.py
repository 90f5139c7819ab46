"""Wheels and source installs, used outside the checkout as a user would."""

import inspect
import os
import re
import shutil
import subprocess
import tarfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils import cpp_extension
from triton import knobs

from environment import ON_GPU, ROOT, assert_success, run_python
from host_build import NVCC
from sublayers import __version__
from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers._runtime.launch import extension

pytestmark = pytest.mark.skipif(ON_GPU, reason="builds fetch their tools from the network")
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="needs nvcc")
NO_NVCC = {"CUDA_HOME": "/nonexistent"}

USE = """
import sys, torch, sublayers
assert sublayers.__file__.startswith(sys.argv[1]), sublayers.__file__
from sublayers._runtime.launch import extension
from sublayers.triton_kernels import launch
assert launch.__file__.startswith(sys.argv[1]), launch.__file__
x = torch.full((3, 8), 2.0, requires_grad=True)
with sublayers.use_backend("triton"):
    sublayers.glu(x, x, activation="relu").sum().backward()
assert x.grad.eq(4).all()
print(torch.__version__, extension.get_unsupported_reason(x.device))
"""


@pytest.fixture
def source(tmp_path):
    """What a clone holds, in a directory whose name needs quoting."""
    directory = tmp_path / "my sources"
    for name in ("csrc", "python", "triton_kernels"):
        shutil.copytree(
            ROOT / name, directory / name, ignore=shutil.ignore_patterns("*.so", "*.egg-info", "*.pyc")
        )
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, directory)
    return directory


def install_package(what, target, **variables):
    assert_success(
        run_python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", target, what, **variables)
    )
    assert not (target / "triton_kernels").exists()
    return target


def use_package(target, *more_paths):
    path = os.pathsep.join(map(str, (target, *more_paths)))
    return assert_success(
        run_python("-c", USE, target, cwd=target.parent, PYTHONPATH=path, TRITON_INTERPRET="1")
    )


def list_device_code(binary):
    listing = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-lelf", "-lptx", binary], text=True)
    return {*re.findall(r"sm_\d+[af]?\.(?:cubin|ptx)", listing)}


@pytest.mark.full
@needs_nvcc
def test_wheel_is_small_free_of_torch_and_serves_two_versions(tmp_path):
    architectures = (
        extension.load_extension().architectures
    )  # compiled already, when the package was installed
    variables = {"SUBLAYERS_LABEL": "1", "TORCH_CUDA_ARCH_LIST": architectures}
    assert_success(run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT, **variables))
    (wheel,) = tmp_path.glob(f"sublayers-{__version__}+cu*.sm*.whl")
    assert wheel.stat().st_size < 15e6 * len(architectures.split(";"))

    target = install_package(wheel, tmp_path / "site")
    (binary,) = target.glob("sublayers/_C*.so")
    codes = {f"sm_{entry.removesuffix('+PTX').replace('.', '')}.cubin" for entry in architectures.split(";")}
    assert {code for code in list_device_code(binary) if code.endswith("cubin")} == codes
    links = subprocess.check_output(["readelf", "--dynamic", "--dyn-syms", "--wide", binary], text=True)
    assert not re.search("torch|c10|libcuda|cudaLaunch", links)

    outputs = [use_package(target)]
    if (other_torch := ROOT / "build" / "other-torch").exists():  # `make test` fetches it
        outputs.append(use_package(target, other_torch))
    assert len({output.split()[0] for output in outputs}) == len(outputs)
    assert all("CUDA kernels need CUDA tensors" in output for output in outputs)


@needs_nvcc
def test_binary_holds_just_the_architectures_asked_for(source):
    for kernels in {*source.glob("csrc/*/*.cu"), source / "csrc/module.cpp"} - {
        source / "csrc/common/probe.cu"
    }:
        kernels.unlink()  # minutes of compiling that would show nothing more
    variables = {"SUBLAYERS_LABEL": "1", "TORCH_CUDA_ARCH_LIST": " 12.0+PTX 9.0a;Ada;"}
    assert_success(run_python("-m", "build", "--wheel", "--no-isolation", cwd=source, **variables))
    (wheel,) = source.glob("dist/*.whl")
    assert re.match(rf"sublayers-{__version__}\+cu\d+\.sm89ptx\.sm90a\.sm120ptx-", wheel.name)
    (binary,) = source.glob("build/lib.*/sublayers/_C*.so")
    assert list_device_code(binary) == {
        "sm_89.cubin",
        "sm_89.ptx",
        "sm_90a.cubin",
        "sm_120.cubin",
        "sm_120.ptx",
    }


@needs_nvcc
def test_two_builds_at_once_each_get_their_own_binary(source, tmp_path):
    ninja = tmp_path / "ninja"
    ninja.write_text('#!/bin/sh\necho "$OWNER" > "$2/_C.so"\nsleep 2\n')
    ninja.chmod(0o755)

    def build_binary(owner):
        variables = {"OWNER": owner, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        assert_success(run_python("setup.py", "build_ext", "--build-lib", owner, cwd=source, **variables))
        return next(source.glob(f"{owner}/sublayers/_C*.so")).read_text().strip()

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(build_binary, ["first", "second"])] == ["first", "second"]


@needs_nvcc
@pytest.mark.parametrize("entry", ["90", "8.0a", "7.5a", "99.0", "Turin", "8.0,9.0", "$(false)"])
def test_bad_architecture_is_rejected_before_compiling(source, entry):
    process = run_python("setup.py", "build_ext", cwd=source, TORCH_CUDA_ARCH_LIST=f"9.0;{entry}")
    assert process.returncode != 0
    assert "must list architectures among 8.0, " in process.stderr
    assert f"got {entry!r}" in process.stderr
    assert not (source / "build").exists()


@pytest.fixture
def select_architectures(source, tmp_path):
    """Runs `setup.py --version` with a stub toolkit that knows every architecture, and one sm_89 GPU."""
    codes = " ".join(f"sm_{code}" for code in (75, 80, 86, 87, 89, 90, 100, 103, 107, 110, 120, 121))
    (bin_directory := tmp_path / "bin").mkdir()
    for name, output in {"nvcc": f"release 13.2, {codes}", "nvidia-smi": "8.9"}.items():
        (bin_directory / name).write_text(f"#!/bin/sh\necho {output}\n")
        (bin_directory / name).chmod(0o755)
    variables = {"CUDA_HOME": str(tmp_path), "PATH": str(bin_directory), "SUBLAYERS_LABEL": "1"}
    return lambda arch_list: run_python(
        "setup.py", "--version", cwd=source, TORCH_CUDA_ARCH_LIST=arch_list, **variables
    )


@pytest.mark.parametrize(
    ("arch_list", "expected_label", "skipped"),
    [
        ("7.5 8.0 8.6 9.0 10.0 12.0+PTX", "sm80.sm86.sm90.sm100.sm120ptx", ["7.5"]),  # NVIDIA's containers
        ("Maxwell;7.0+PTX;Hopper", "sm90ptx", ["Maxwell, 7.0+PTX"]),
        ("native", "sm89", []),
    ],
)
def test_architectures_below_sm_80_are_skipped(select_architectures, arch_list, expected_label, skipped):
    process = select_architectures(arch_list)
    assert assert_success(process).strip() == f"{__version__}+cu132.{expected_label}"
    assert re.findall("Skipping (.+) in TORCH_CUDA_ARCH_LIST", process.stderr) == skipped


def test_list_without_a_usable_architecture_is_an_error(select_architectures):
    process = select_architectures("7.0 Turing")
    assert process.returncode != 0
    assert "got '7.0 Turing'. The kernels need 8.0 or newer" in process.stderr


def test_every_architecture_name_means_what_it_does_in_torch(select_architectures, monkeypatch):
    names = re.findall(r"\('([A-Z][\w+]+)', '\d", inspect.getsource(cpp_extension._get_cuda_arch_flags))
    assert {"Kepler+Tesla", "Hopper"} <= {*names}
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", " ".join(names))
    targets = {flag.rpartition("=")[2] for flag in cpp_extension._get_cuda_arch_flags()}
    codes = sorted(int(target.removeprefix("sm_")) for target in targets if target.startswith("sm_"))
    expected = [f"sm{code}{'ptx' * (f'compute_{code}' in targets)}" for code in codes if code >= 80]
    label = assert_success(select_architectures(" ".join(names))).strip().partition("+cu132.")[2]
    assert label.split(".") == expected


def test_skipping_the_cuda_build_gives_a_pure_wheel(source, tmp_path):
    (source / "python/sublayers/_C.so").touch()  # What an editable install leaves must stay out of it.
    variables = {"SUBLAYERS_SKIP_CUDA_BUILD": "1", "TORCH_CUDA_ARCH_LIST": "7.5"}
    assert_success(run_python("-m", "build", "--no-isolation", cwd=source, **variables))
    target = install_package(source / f"dist/sublayers-{__version__}-py3-none-any.whl", tmp_path / "site")
    assert not [*target.rglob("*.so"), *source.glob("build/cuda")]
    assert "installed without its CUDA extension" in use_without_checkout(target)


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        (NO_NVCC, "nvcc was not found"),
        ({"SUBLAYERS_SKIP_CUDA_BUILD": "1"}, "SUBLAYERS_SKIP_CUDA_BUILD=1 is set"),
    ],
)
def test_no_cuda_build_is_an_error_on_request(source, variables, reason):
    process = run_python("setup.py", "--version", cwd=source, SUBLAYERS_REQUIRE_CUDA="1", **variables)
    assert process.returncode != 0
    assert f"SUBLAYERS_REQUIRE_CUDA=1, but {reason}" in process.stderr


WITH_AND_WITHOUT_NVCC = pytest.mark.parametrize(
    ("variables", "message"),
    [
        pytest.param(NO_NVCC, "installed without its CUDA extension", id="triton-alone"),
        pytest.param(
            {"TORCH_CUDA_ARCH_LIST": "8.0"},
            "need CUDA tensors",
            id="cuda",
            marks=[pytest.mark.full, needs_nvcc],
        ),
    ],
)


def use_without_checkout(target):
    # An editable install's finder would supply the checkout's extension to any copy of the package.
    (target / "sitecustomize.py").write_text(
        "import sys\nsys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"
    )
    return use_package(target)


@WITH_AND_WITHOUT_NVCC
def test_source_distribution_builds(source, tmp_path, variables, message):
    assert_success(run_python("-m", "build", "--sdist", "--no-isolation", cwd=source, **variables))
    (archive,) = source.glob("dist/*.tar.gz")
    with tarfile.open(archive) as files:
        shipped = {name.partition("/csrc/")[2] for name in files.getnames()}
    assert shipped >= {str(path.relative_to(ROOT / "csrc")) for path in (ROOT / "csrc").rglob("*")}
    assert message in use_without_checkout(install_package(archive, tmp_path / "site", **variables))


@pytest.mark.full
@WITH_AND_WITHOUT_NVCC
def test_install_from_a_git_url(source, tmp_path, variables, message):
    source = source.rename(tmp_path / "repository")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "All"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    assert message in use_without_checkout(
        install_package(f"git+file://{source}", tmp_path / "site", **variables)
    )


def test_wheel_for_another_gpu_warns_once_with_the_remedy(monkeypatch):
    probe = lambda device: "cudaErrorNoKernelImageForDevice"  # noqa: E731
    built = SimpleNamespace(device_type="cuda", cuda_version="13.0", architectures="9.0", probe=probe)
    monkeypatch.setattr(extension, "load_extension", lambda: built)
    monkeypatch.setattr(extension, "get_gpu", lambda device: KNOWN_GPUS[89])
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert all(
            extension.get_unsupported_reason.__wrapped__(torch.device("cuda", index)) for index in (0, 1, 0)
        )
    (warning,) = warned
    assert re.search(
        r"continues with its Triton .* RTX 4090 .* `make wheel ARCH=8\.9`$", str(warning.message)
    )
