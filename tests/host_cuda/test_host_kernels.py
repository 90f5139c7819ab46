"""Mutation tests of the CUDA kernels. test_host_cuda.py runs this file under the emulator."""

import shutil
from pathlib import Path

import pytest

import host_build
from environment import DEVICE, HOST_EXTENSION, ROOT, load_extension
from generic import parametrize_backends
from sublayers._runtime.launch import extension
from sublayers._testing.comparator import MismatchError
from sublayers._testing.harness import compute_expected, make_test_matrix, run_pair
from sublayers._testing.registry import OPINFOS

pytestmark = pytest.mark.skipif(HOST_EXTENSION is None, reason="runs under the emulator")


def check_samples(opinfo):
    for sample, dtype, pair in make_test_matrix(opinfo, "cuda", DEVICE, exhaustive=False):
        arguments = sample.make_arguments(DEVICE, dtype)
        compute_expected(opinfo, arguments).assert_close(run_pair(pair, arguments))


@pytest.fixture
def requires_shared_memory(opinfo):
    if opinfo.name in ("glu", "glu_packed"):
        pytest.skip("the gate uses no shared memory")


@parametrize_backends
@pytest.mark.usefixtures("requires_shared_memory")
@pytest.mark.parametrize(
    ("removed", "message"), [("no barrier", "data race"), ("no wait", "pending cp.async")]
)
def test_removed_synchronization_is_detected(opinfo, backend, removed, message, monkeypatch):
    monkeypatch.setenv("SUBLAYERS_TEST_MUTATION", removed)
    with pytest.raises(RuntimeError, match=message):
        check_samples(opinfo)


@pytest.mark.parametrize(
    ("opinfo", "mutation"),
    [
        pytest.param(opinfo, mutation, id=f"{opinfo.name}-cuda-{index}")
        for opinfo in OPINFOS.values()
        for index, mutation in enumerate(opinfo.cuda_mutations)
    ],
)
def test_mutation_is_caught(opinfo, mutation, tmp_path, monkeypatch):
    csrc = Path(shutil.copytree(ROOT / "csrc", tmp_path / "csrc"))
    source = csrc / f"{mutation.module}.cu"
    assert mutation.original in source.read_text()
    source.write_text(source.read_text().replace(mutation.original, mutation.mutated))
    monkeypatch.delenv("LD_PRELOAD")
    mutant = load_extension(host_build.build_target("extension", csrc, tmp_path, f"{mutation.module}.cu"))
    monkeypatch.setattr(extension, "load_extension", lambda: mutant)
    with pytest.raises(MismatchError, match=r"exceeds|finite"):
        check_samples(opinfo)
