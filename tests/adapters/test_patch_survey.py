"""Every feed-forward class in transformers: whatever `patch` accepts must compute the same."""

import ast
import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import sublayers

transformers = pytest.importorskip("transformers")

WIDTH = 16
LLAMA_FORWARD = (
    "down_proj = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))\nreturn down_proj"
)


def guess_value(name):
    """A value for any option, chosen so that a scale, a clamp or a dropout changes the output."""
    for pattern, value in [
        ("bias", True),
        ("multipliers", (0.5, 0.25)),
        ("drop", 0.5),
        ("eps", 1e-5),
        ("limit|clip|alpha|sparsity$", 0.5),
        ("(^|_)act(ivation)?($|_)", "silu"),
        ("idx", 0),
        ("^(use|is)_", False),
        ("size|dim|width|features|channels|^d_", WIDTH),
        ("^n(um)?_|mult|ratio|factor|scale", 2),
    ]:
        if re.search(pattern, name):
            return value
    raise AttributeError(name)


class AnyConfig:
    def __getattr__(self, name):
        return self if name.endswith("_config") else guess_value(name)

    def __deepcopy__(self, memo):
        return self


def find_candidate_classes():
    """Yields (module name, class name, forward's body) for classes with linears and a multiplication."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for source in re.findall(r"^class \w+\(nn\.Module\).*?(?=^\S)", path.read_text(), re.S | re.M):
            if source.count("nn.Linear(") < 2 or re.search("attention_|attn|num_heads", source):
                continue
            definition = ast.parse(source).body[0]
            for method in definition.body:
                if getattr(method, "name", None) == "forward":
                    body = ast.unparse(method.body)
                    if " * " in body:
                        module = f"transformers.models.{path.parent.name}.{path.stem}"
                        yield module, definition.name, body


def build_module(module_name, class_name):
    """An instance with guessed options, or None if the class needs more than guesses."""
    try:
        cls = getattr(importlib.import_module(module_name), class_name)
        arguments = {
            name: AnyConfig() if "config" in name else guess_value(name)
            for name, parameter in inspect.signature(cls).parameters.items()
            if parameter.default is parameter.empty and name not in ("args", "kwargs")
        }
        return cls(**arguments).double()
    except Exception:
        return None


def compute_output_and_gradients(module, x):
    x = x.clone().requires_grad_()
    torch.manual_seed(1)  # for a functional dropout
    y = module(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()], allow_unused=True)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
def test_no_class_in_transformers_is_patched_wrongly():
    torch.manual_seed(0)
    patched, skipped, unbuilt, like_llama = [], {}, [], []
    for module_name, class_name, body in find_candidate_classes():
        original = build_module(module_name, class_name)
        if original is None:
            unbuilt.append(class_name)
            continue
        if body == LLAMA_FORWARD:
            like_llama.append(class_name)
        # Only dropout that patch has overlooked is left on, and would show as a difference.
        for child in original.modules():
            if isinstance(child, nn.Dropout):
                child.p = 0.0
        module = copy.deepcopy(original)
        report = sublayers.patch(module)
        if "" not in report.patched:
            skipped[class_name] = report.skipped.get("", "(not reported)")
            continue
        patched.append(class_name)
        first = next(child for child in module.modules() if isinstance(child, nn.Linear))
        x = 30 * torch.randn(2, 3, first.in_features, dtype=torch.float64)  # Past any clamp.
        torch.testing.assert_close(
            compute_output_and_gradients(module, x),
            compute_output_and_gradients(original, x),
            msg=lambda message, name=class_name: f"{name}: {message}",
        )

    print(f"\n{len(patched)} patched, {len(skipped)} skipped, {len(unbuilt)} not built: {unbuilt}")
    print(*(f"{name}: {reason}" for name, reason in skipped.items()), sep="\n")
    assert len(like_llama) > 100
    assert set(like_llama) <= set(patched)


@pytest.mark.parametrize("name", ["Gemma4", "Gemma3n"])
def test_gemma_feed_forward_is_patched(name):
    """Their options are per layer, so the survey cannot guess them."""
    sparsity = {"activation_sparsity_pattern": [0.0, 0.95]} if name == "Gemma3n" else {}
    config = getattr(transformers, f"{name}TextConfig")(
        hidden_size=WIDTH, intermediate_size=32, num_hidden_layers=2, num_kv_shared_layers=0, **sparsity
    )
    modeling = importlib.import_module(f"transformers.models.{name.lower()}.modeling_{name.lower()}")
    original = nn.Sequential(*(getattr(modeling, f"{name}TextMLP")(config, index) for index in range(2)))
    patched, x = copy.deepcopy(original.double()), torch.randn(2, 3, WIDTH, dtype=torch.float64)
    assert list(sublayers.patch(patched).patched) == (["0"] if sparsity else ["0", "1"])
    torch.testing.assert_close(
        compute_output_and_gradients(patched, x), compute_output_and_gradients(original, x)
    )
