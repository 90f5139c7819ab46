"""Run each family's tests against the installed release, and record its fingerprints if they pass.

Only while these tests run does `patch` accept a fingerprint that is not recorded.
"""

import argparse
import importlib.metadata
import json
import sys
from typing import NamedTuple

import pytest
import torch

import speech_toolkits
from environment import ROOT
from patching import OpCounter
from sublayers.adapters.fingerprints import verification
from sublayers.adapters.models.attention.masks import GuardedAttention
from supported_models import LIBRARIES


class Family(NamedTuple):
    """The classes of one library that share an adapter, and their tests."""

    module_prefixes: tuple[str, ...]
    test_paths: tuple[str, ...]
    keyword_expression: str  # for pytest's -k

    @property
    def package(self):
        return self.module_prefixes[0].partition(".")[0]


def make_test_paths(*names):
    return tuple(f"tests/adapters/test_patch_{name}.py" for name in names)


ATTENTION_TESTS = make_test_paths(
    "attention_models", "attention_caches", "attention_masks", "attention_parity", "rel_attention", "unpad"
)
TOOLKIT_TESTS = make_test_paths("speech_toolkits", "toolkit_models", "attention_parity")
MIXER_TESTS = make_test_paths("mixers")


def make_transformers_family(model_names, keyword_expression, test_paths=ATTENTION_TESTS):
    prefixes = tuple(f"transformers.models.{name}." for name in model_names)
    return Family(prefixes, test_paths, keyword_expression)


FAMILIES = {
    "t5": make_transformers_family(["t5", "mt5", "umt5"], "t5"),
    "switch": make_transformers_family(["switch_transformers"], "switch_transformers"),
    "deberta": make_transformers_family(["deberta_v2"], "deberta and not deberta-v1"),
    "deberta-v1": make_transformers_family(["deberta"], "deberta-v1"),
    "mpnet": make_transformers_family(["mpnet"], "mpnet"),
    "xlnet": make_transformers_family(["xlnet"], "xlnet", ATTENTION_TESTS + make_test_paths("xlnet")),
    "wavlm": make_transformers_family(["wavlm"], "wavlm"),
    "wav2vec2": make_transformers_family(
        ["wav2vec2_conformer", "wav2vec2_bert", "seamless_m4t", "seamless_m4t_v2"],
        "wav2vec2 or w2v or seamless or conformer",
    ),
    "parakeet": make_transformers_family(["parakeet"], "parakeet or replaced_after_patching"),
    "nemotron": make_transformers_family(["nemotron_asr_streaming"], "nemotron"),
    "granite": make_transformers_family(["granite_speech"], "granite"),
    "fastspeech2": make_transformers_family(["fastspeech2_conformer"], "fastspeech2"),
    "llama4": make_transformers_family(["llama4"], "llama4", ("tests/experts/test_experts_patch.py",)),
    "timm": Family(("timm.",), MIXER_TESTS, "not g_mlp_pytorch and not g-mlp-pytorch"),
    "g-mlp-pytorch": Family(("g_mlp_pytorch.",), MIXER_TESTS, "g_mlp_pytorch or g-mlp-pytorch"),
    "speechbrain": Family(("speechbrain.",), TOOLKIT_TESTS, "speechbrain"),
    "espnet": Family(("espnet2.",), TOOLKIT_TESTS, "espnet or transducer"),
    "enformer": Family(("enformer_pytorch.",), TOOLKIT_TESTS, "enformer"),
    "borzoi": Family(("borzoi_pytorch.",), TOOLKIT_TESTS, "borzoi"),
    "nemo": Family(("nemo.",), TOOLKIT_TESTS, "(nemo and not nemotron) or wrapt"),
}


class VerificationError(Exception):
    """The tests do not show that a family is fused and correct on the installed release."""


class FingerprintCollector:
    """A pytest plugin that collects each `(class_name, fingerprint)` that the tests have run fused."""

    def __init__(self):
        self.skipped_ids = []
        self.identified = set()
        self._identified_with_ops = set()  # by tests in which an `OpCounter` counted an op
        self._called_classes = set()  # whose replacement was called; the others are submodules of these
        self._fused_classes = set()  # whose replacement computed a result in such a test

    def get_verified_fingerprints(self):
        fallback_classes = self._called_classes - self._fused_classes
        return {entry for entry in self._identified_with_ops if entry[0] not in fallback_classes}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        identified, fused_classes, counters = set(), set(), []
        init_counter = OpCounter.__init__

        def accept_fingerprint(class_name, fingerprint):
            identified.add((class_name, fingerprint))
            return True

        def register_counter(counter):
            init_counter(counter)
            counters.append(counter)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(verification, "is_recorded", accept_fingerprint)
            patch.setattr(OpCounter, "__init__", register_counter)
            for cls in (verification.GuardedReplacement, GuardedAttention):
                patch.setattr(cls, "run", self._wrap_run(cls.run, fused_classes))
            result = yield
        self.identified |= identified
        if any(counter.counts for counter in counters):
            self._identified_with_ops |= identified
            self._fused_classes |= fused_classes
        return result

    def _wrap_run(self, run, fused_classes):
        def run_and_record(replacement, /, *args, **kwargs):
            output = run(replacement, *args, **kwargs)
            if not torch.compiler.is_compiling():
                self._called_classes.add(replacement.verified.name)
                if output is not NotImplemented:
                    fused_classes.add(replacement.verified.name)
            return output

        return run_and_record

    def pytest_runtest_logreport(self, report):
        if report.skipped:  # This includes expected failures.
            self.skipped_ids.append(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport


def verify_family(family):
    """The `(class_name, fingerprint)` of each class in `family`. Raises `VerificationError` otherwise."""
    collector = FingerprintCollector()
    options = ["--config-file", ROOT / "pyproject.toml", "--quiet", "-m", "not gpu"]
    arguments = [*options, "-k", family.keyword_expression, *(ROOT / path for path in family.test_paths)]
    exit_code = pytest.main([str(argument) for argument in arguments], plugins=[collector])
    if collector.skipped_ids:
        raise VerificationError(f"pytest skipped {', '.join(collector.skipped_ids)}")
    if exit_code != pytest.ExitCode.OK:
        raise VerificationError(f"pytest exited with {pytest.ExitCode(exit_code).name}")

    class_names = {
        *verification.load_fingerprints(family.package),
        *(name for name, _ in collector.identified),
    }
    expected_names = {name for name in class_names if name.startswith(family.module_prefixes)}
    verified = {entry for entry in collector.get_verified_fingerprints() if entry[0] in expected_names}
    if missing_names := expected_names - {name for name, _ in verified}:
        raise VerificationError(f"no test ran these classes fused: {', '.join(sorted(missing_names))}")
    return verified


def get_installed_version(package):
    search_path = [str(speech_toolkits.INSTALL_DIRECTORY), *sys.path]
    return next(iter(importlib.metadata.distributions(name=LIBRARIES[package], path=search_path))).version


def record_family(family):
    """Add the new fingerprints of `family` to its package's file, and return their class names."""
    new_entries = sorted(entry for entry in verify_family(family) if not verification.is_recorded(*entry))
    if new_entries:
        path = verification.FINGERPRINT_DIRECTORY / f"{family.package}.json"
        fingerprints, version = json.loads(path.read_text()), get_installed_version(family.package)
        for class_name, fingerprint in new_entries:
            fingerprints.setdefault(class_name, {})[fingerprint] = version
        path.write_text(json.dumps(dict(sorted(fingerprints.items())), indent=2) + "\n")
        verification.load_fingerprints.cache_clear()
    return [class_name for class_name, _ in new_entries]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "families",
        nargs="*",
        metavar="FAMILY",
        help=f"any of {', '.join(FAMILIES)}; by default all but nemo, which needs a torch with TorchScript",
    )
    names = parser.parse_args(argv).families or [name for name in FAMILIES if name != "nemo"]
    if unknown_names := [name for name in names if name not in FAMILIES]:
        parser.error(f"FAMILY must be one of {', '.join(FAMILIES)}, got {', '.join(unknown_names)}")

    summary_lines, exit_code = [], 0
    for name in names:
        try:
            class_names = record_family(FAMILIES[name])
        except VerificationError as error:
            status, exit_code = f"not recorded, because {error}", 1
        else:
            status = f"recorded {', '.join(class_names)}" if class_names else "passed, already recorded"
        summary_lines.append(f"{name}: {status}")
    print("", *summary_lines, sep="\n")
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
