"""Every class that uses transformers' registry of experts, patched, against its original loop in float64."""

import collections
import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import sublayers
from patching import OpCounter, make_input, randomize_parameters, run_forward_backward

transformers = pytest.importorskip("transformers")

WIDTH, EXPERTS = 16, 4
GUESSES = [
    ("^(use|is)_|bias$|after", False),
    ("eps", 1e-5),
    ("limits$", [1.5]),
    ("limit|clip|cap", 1.5),
    ("alpha", 1.702),
    ("beta", 2.0),
    ("(^|_)act(ivation)?($|_)", "silu"),
    ("idx", 0),
    ("per_tok|top_?k", 2),
    ("experts$", EXPERTS),
    ("intermediate|ffn|expert_hidden", 24),
    ("size|dim|width|^d_", WIDTH),
]


def guess_value(name):
    for pattern, value in GUESSES:
        if re.search(pattern, name):
            return value
    raise AttributeError(name)


class AnyConfig:
    _experts_implementation = "eager"

    def __getattr__(self, name):
        return self if name.endswith("_config") else guess_value(name)

    def __deepcopy__(self, memo):
        return self


def find_registered_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"^@use_experts_implementation.*?^class (\w+)", path.read_text(), re.S | re.M):
            yield f"transformers.models.{path.parent.name}.{path.stem}", name


def build_experts(module_name, class_name):
    cls = getattr(importlib.import_module(module_name), class_name)
    arguments = {
        name: AnyConfig() if name == "config" else guess_value(name)
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.default is parameter.empty or "limit" in name
    }
    return randomize_parameters(cls(**arguments)).double()


def call(module, x):
    index = make_input(len(x), EXPERTS, device="cpu").topk(2).indices
    return module(x, index, x[:, :2].sin())


def patch_and_validate(original):
    """The detail that `patch` reports, after checking the ops, the output and the gradients."""
    name, module = type(original).__name__, copy.deepcopy(original)
    x = 6 * make_input(11, WIDTH, device="cpu", dtype=torch.float64)  # on both sides of every limit
    detail = sublayers.patch(module).details[""]
    with OpCounter() as counter:
        actual = run_forward_backward(module, x, call)
    assert counter.counts["glu_experts" if detail == "fused experts" else "expert_linear"], name
    expected = run_forward_backward(original, x, call)
    assert actual.keys() == expected.keys(), name
    sources = [inspect.getsource(type(part)) for part in original.modules()]
    tolerance = 1e-6 if re.search(r"\.float\(\)|float32", "".join(sources)) else 1e-12
    for key, value in expected.items():
        assert (actual[key] - value).abs().max() < tolerance * value.abs().max(), (name, key)
    return detail


@pytest.mark.filterwarnings("ignore")
def test_every_registered_class_is_patched_and_computes_the_same():
    details = collections.defaultdict(list)
    for module_name, name in find_registered_classes():
        original = build_experts(module_name, name)
        details[patch_and_validate(original)].append(name)
        if "limit is not None" in inspect.getsource(type(original)):
            original.limit = None
            assert patch_and_validate(original) == "fused experts"

    for detail, names in details.items():
        print(f"{len(names)} {detail}: {', '.join(names)}")
    assert len(details["fused experts"]) > 0.85 * sum(map(len, details.values())) > 40
