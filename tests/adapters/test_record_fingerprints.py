"""The command that records fingerprints, on a release of timm whose SpatialGatingUnit is not recorded."""

import json
import shutil
from importlib.metadata import version

import pytest

import record_fingerprints
import sublayers
from record_fingerprints import FAMILIES, Family
from sublayers.adapters.fingerprints import verification
from sublayers.adapters.models.spatial_gate import GATING_BLOCK, GATING_UNIT

mlp_mixer = pytest.importorskip("timm.models.mlp_mixer")

OLDER_RELEASE = {"0123456789": "1.0.0"}
TEST_MODULE = """
import pytest
from timm.models.mlp_mixer import SpatialGatingUnit

import sublayers
from patching import OpCounter, make_input, patch_copy

def run_unit(backend="torch"):
    with sublayers.use_backend(backend), OpCounter():
        patch_copy(SpatialGatingUnit(8, 4))(make_input(2, 4, 8, device="cpu"))
        sublayers.glu(*make_input(2, 8, device="cpu"))

def test_unit():
    {first_test}

def test_other():
    {second_test}
"""


@pytest.fixture
def fingerprint_path(tmp_path, monkeypatch):
    directory = shutil.copytree(verification.FINGERPRINT_DIRECTORY, tmp_path / "fingerprints")
    path = directory / "timm.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {GATING_UNIT: OLDER_RELEASE}))
    monkeypatch.setattr(verification, "FINGERPRINT_DIRECTORY", directory)
    verification.load_fingerprints.cache_clear()
    yield path
    verification.load_fingerprints.cache_clear()


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Runs it on a family with two tests, and returns the exit code and the summary line."""

    def run(first_test="run_unit()", second_test="pass", prefix=GATING_UNIT, keyword="test"):
        test_path = tmp_path / f"{tmp_path.name}.py"  # pytest caches modules by name.
        test_path.write_text(TEST_MODULE.format(first_test=first_test, second_test=second_test))
        monkeypatch.setitem(FAMILIES, "unit", Family((prefix,), (test_path,), keyword))
        return record_fingerprints.main(["unit"]), capsys.readouterr().out.splitlines()[-1]

    return run


def is_unit_patched():
    return bool(sublayers.patch(mlp_mixer.SpatialGatingUnit(8, 4)).patched)


def test_passing_tests_add_the_fingerprint_and_keep_older_ones(fingerprint_path, run_command):
    expected = json.loads(fingerprint_path.read_text())
    assert not is_unit_patched()
    assert run_command() == (0, f"unit: recorded {GATING_UNIT}")
    assert is_unit_patched()

    actual = json.loads(recorded_text := fingerprint_path.read_text())
    (fingerprint,) = actual[GATING_UNIT].keys() - OLDER_RELEASE.keys()
    expected[GATING_UNIT][fingerprint] = version("timm")
    assert actual == expected
    assert run_command() == (0, "unit: passed, already recorded")
    assert fingerprint_path.read_text() == recorded_text


REJECTED_RUNS = {
    "failure": ({"second_test": "assert False"}, "TESTS_FAILED"),
    "skip": ({"second_test": "pytest.skip()"}, "::test_other"),
    "expected failure": ({"second_test": "pytest.xfail()"}, "::test_other"),
    "skipped module": ({"second_test": "pass\npytest.importorskip('absent_library')"}, "pytest skipped"),
    "no tests": ({"keyword": "absent_keyword"}, "NO_TESTS_COLLECTED"),
    "patched but not called": ({"first_test": "patch_copy(SpatialGatingUnit(8, 4))"}, "no test ran"),
    "original forward on a CPU": ({"first_test": "run_unit('auto')"}, "no test ran"),
    "untested class": ({"prefix": "timm.models.mlp_mixer.SpatialGating"}, GATING_BLOCK),
}


@pytest.mark.parametrize(("options", "reason"), REJECTED_RUNS.values(), ids=REJECTED_RUNS)
def test_any_other_run_records_nothing(options, reason, fingerprint_path, run_command):
    previous_text = fingerprint_path.read_text()
    exit_code, summary = run_command(**options)
    assert exit_code == 1
    assert summary.startswith("unit: not recorded, because ")
    assert reason in summary
    assert fingerprint_path.read_text() == previous_text
    assert not is_unit_patched()


def test_an_unknown_family_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        record_fingerprints.main(["t6"])
    assert "FAMILY must be one of t5, " in capsys.readouterr().err


def test_each_recorded_class_belongs_to_one_family():
    paths = set(verification.FINGERPRINT_DIRECTORY.glob("*.json"))
    paths.remove(verification.FINGERPRINT_DIRECTORY / "espnet.json")  # Later releases have these in espnet2.
    assert {path.stem for path in paths} == {family.package for family in FAMILIES.values()}
    for path in paths:
        for class_name in verification.load_fingerprints(path.stem):
            matches = [class_name.startswith(family.module_prefixes) for family in FAMILIES.values()]
            assert sum(matches) == 1, class_name
