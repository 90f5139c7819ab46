"""What users' programs and checkpoints rely on. Run as a script, this prints the snapshot."""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

import sublayers
from sublayers import models, nn

pytestmark = pytest.mark.quick

MODULES = {
    "GLUExperts": lambda: nn.GLUExperts(2, 8, 16, bias=True),
    "GLUFeedForward": lambda: nn.GLUFeedForward(8, 16, bias=True),
    "RelativeAttention": lambda: nn.RelativeAttention(8, 2, bias=True),
    "SpatialGatingUnit": lambda: nn.SpatialGatingUnit(8, 4, toeplitz=True, attention_features=4),
    "TokenMixingMLP": lambda: nn.TokenMixingMLP(4, 6),
    **{name: lambda name=name: models.create(name, device="meta") for name in models.names()},
}


def format_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def get_signatures():
    pytest.importorskip("transformers")
    for package in (sublayers, nn, models, importlib.import_module("sublayers.transformers")):
        for name in package.__all__:
            value, full_name = getattr(package, name), f"{package.__name__}.{name}"
            if name.endswith("Function"):
                # The first paragraph is the signature. Python 3.13 and later dedent docstrings.
                yield full_name, " ".join(value.__doc__.partition("\n\n")[0].split())
            elif callable(value):
                yield full_name, format_signature(value)
                if hasattr(value, "forward"):
                    yield f"{full_name}.forward", format_signature(value.forward)


def format_state_keys(module):
    """Without the numbers of repeated blocks."""
    return " ".join(sorted({re.sub(r"\.\d+\b", ".#", key) for key in module.state_dict()}))


def get_interface():
    return dict(get_signatures()) | {
        f"state dict of {name}": format_state_keys(make()) for name, make in MODULES.items()
    }


def test_interface_is_that_of_the_snapshot():
    assert get_interface() == json.loads(Path(__file__).with_name("interface.json").read_text())


if __name__ == "__main__":
    print(json.dumps(get_interface(), indent=1))
