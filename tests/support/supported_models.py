"""A pytest plugin that writes docs/supported-models.md from what passing tests have patched."""

import collections
import json
import textwrap
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pytest

from environment import ROOT
from sublayers.adapters import _patching
from sublayers.adapters._matcher import UnsupportedError, get_original_class

LIBRARIES = {
    "transformers": "transformers",
    "diffusers": "diffusers",
    "timm": "timm",
    "g_mlp_pytorch": "g-mlp-pytorch",
    "nemo": "nemo-toolkit",
    "espnet": "espnet",
    "espnet2": "espnet",
    "speechbrain": "speechbrain",
    "enformer_pytorch": "enformer-pytorch",
    "borzoi_pytorch": "borzoi-pytorch",
}
KINDS = {
    "feed_forward": "Gated feed-forward",
    "experts": "Experts",
    "attention": "Relative attention",
    "token_mix": "Token mixing",
    "spatial_gate": "Token mixing",
}
INTRODUCTION = """# Supported models

`make supported-models` writes this page from the classes that the tests patch. A feed-forward is
[matched by what it computes](patching.md#which-feed-forwards-are-patched), so classes that are not listed,
including your own, may be patched too; `print(sublayers.patch(model))` shows which.
Models of transformers are listed by their directory's name.
"""
NOT_COVERED = """## Not covered

`patch` ignores every layer without a gate, such as GPT-2's and BERT's feed-forward, and attention
with rotary or absolute positions. It skips the classes below.
Some were built with guessed options, so a released config may pass.

| Reason | Classes |
|---|---|"""

patched = collections.defaultdict(set)  # from a library and a kind of layer to classes
skipped = {}  # from a class to the reason


def pytest_addoption(parser):
    parser.addoption("--save-patched", type=Path, help="write what was patched to this file, and no page")
    parser.addoption("--load-patched", type=Path, help="add what a run on another stack has saved")


def get_library(cls):
    return LIBRARIES.get(cls.__module__.partition(".")[0])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    find, matches, reasons = _patching.find_replacement, [], {}

    def find_and_record(module, options):
        cls = get_original_class(module)
        if not get_library(cls):
            return find(module, options)
        try:
            replacement = find(module, options)
        except UnsupportedError as error:
            reasons[cls] = str(error)
            raise
        if replacement is not None:
            matches.append((cls, type(getattr(replacement, "inner", replacement)).__module__))
        return replacement

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_patching, "find_replacement", find_and_record)
        result = yield  # It raises if the test fails.
    for cls, adapter_module in matches:
        (kind,) = {
            kind
            for prefix, kind in KINDS.items()
            if adapter_module.startswith(f"sublayers.adapters.models.{prefix}")
        }
        patched[get_library(cls), kind].add(cls)
    skipped.update(reasons)
    return result


def format_names(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names), key=str.lower))


def get_label(cls):
    parts = cls.__module__.split(".")
    return parts[2] if parts[:2] == ["transformers", "models"] else cls.__name__


def format_release(library):
    try:
        return f"{library} {version(library)}"
    except PackageNotFoundError:  # The toolkits are kept out of the environment.
        return library


def format_page(rows):
    """Each of `rows` is a library, a kind of layer and the label of a patched class."""
    lines = [INTRODUCTION]
    for library in dict.fromkeys(LIBRARIES.values()):
        lines.append(f"## {format_release(library)}\n")
        for kind in dict.fromkeys(KINDS.values()):
            if labels := [name for *key, name in rows if key == [library, kind]]:
                lines.append(textwrap.fill(f"**{kind}:** {format_names(labels)}", 120) + "\n")
    by_reason, covered = collections.defaultdict(list), set().union(*patched.values())
    for cls, reason in skipped.items():
        if cls not in covered and not reason.startswith("this version"):  # Tests fake those releases.
            by_reason[reason.replace(f"{cls.__name__} is ", "it is ")].append(cls.__name__)
    skipped_rows = [f"| {reason} | {format_names(names)} |" for reason, names in sorted(by_reason.items())]
    return "\n".join([*lines, NOT_COVERED, *skipped_rows]) + "\n"


def pytest_sessionfinish(session, exitstatus):
    if exitstatus != pytest.ExitCode.OK:
        return
    options = session.config.option
    rows = [[*key, get_label(cls)] for key, classes in patched.items() for cls in classes]
    if options.load_patched:
        rows += json.loads(options.load_patched.read_text())
    if options.save_patched:
        options.save_patched.write_text(json.dumps(rows))
    else:
        (ROOT / "docs/supported-models.md").write_text(format_page(rows))
