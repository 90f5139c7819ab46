"""Which changes to a library's source switch fusion off."""

import ast
import importlib.util
import inspect
import sys

import pytest

import sublayers
from sublayers.adapters._fingerprint import read_definition

FORWARD = """
class SpatialGatingUnit(nn.Module):
    def forward(self, x):
        u, v = x.chunk(2, dim=-1)
        v = self.norm(v)
        v = self.proj(v.transpose(-1, -2))
        return u * v.transpose(-1, -2)
"""
HARMLESS = {
    "nothing": {},
    "comment and layout": {"v = self.norm(v)": "v = self.norm(\n# Channels last.\n v,\n)"},
    "docstring": {"x):": 'x):\n        """Gate\nthe input."""'},
    "annotations": {"x):": "x: int) -> int:\n        u: int", "v = self.norm": "v: int = self.norm"},
    "local names": {"u, v": "kept, v", "u *": "kept *"},
}
HARMFUL = {
    "swapped names": {"u, v": "v, u"},
    "constant": {"dim=-1": "dim=-2"},
    "operator": {"u *": "u +"},
    "argument": {"x):": "x, mask=None):"},
    "decorator": {"    def": "    @torch.no_grad()\n    def"},
}


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Builds the unit of a release of timm whose source has some changes."""
    mlp_mixer = pytest.importorskip("timm.models.mlp_mixer")

    def build(changes):
        source = FORWARD
        for old, new in changes.items():
            assert old in source
            source = source.replace(old, new)
        (tmp_path / "release.py").write_text(f"import torch\nfrom torch import nn\n{source}")
        spec = importlib.util.spec_from_file_location(mlp_mixer.__name__, tmp_path / "release.py")
        monkeypatch.setitem(sys.modules, spec.name, file := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(file)
        unit = mlp_mixer.SpatialGatingUnit(8, 4)
        unit.__class__ = file.SpatialGatingUnit
        return unit

    return build


@pytest.mark.parametrize("changes", HARMLESS.values(), ids=HARMLESS)
def test_a_change_that_computes_nothing_keeps_fusion(changes, release):
    assert sublayers.patch(release(changes)).details == {"": "spatial gate"}


@pytest.mark.parametrize("changes", HARMFUL.values(), ids=HARMFUL)
def test_any_other_change_is_reported(changes, release):
    reason = sublayers.patch(release(changes)).skipped[""]
    assert reason.startswith("this version of SpatialGatingUnit (")


def test_a_change_to_a_helper_is_reported(tmp_path, monkeypatch):
    xlnet = pytest.importorskip("transformers.models.xlnet.modeling_xlnet")
    cls = xlnet.XLNetRelativeAttention
    attention = cls(xlnet.XLNetConfig(d_model=8, n_head=2))
    assert sublayers.patch(attention).patched == [""]

    path, scope = tmp_path / "release.py", {}
    path.write_text("if True:\n" + inspect.getsource(cls.rel_shift_bnij).replace("1:", "2:"))
    exec(compile(path.read_text(), path, "exec"), vars(xlnet), scope)
    monkeypatch.setattr(cls, "rel_shift_bnij", scope["rel_shift_bnij"])
    assert sublayers.patch(attention).skipped[""].startswith("this version of XLNetRelativeAttention (")
    assert type(attention) is cls


# Each body, and its fingerprint on every supported Python.
FUNCTION_BODIES = {
    "import": ("import a.b as c; from . import d", "d68315cd92"),
    "nested format spec": ('return f"{x:{width}} {x!r:>{width}.{width}f}"', "bec72a0a40"),
    "recent Unicode": (r'return "\U0001fae9 \u31e4"', "849ee910fe"),
    "type parameter": ("type Pair[T] = tuple[T, T]", "9d98dcbd74"),
    "other syntax": ("return [y async for y in x], {**x}, lambda *a, b=-1: x[1:, ...]", "4e9f034c04"),
}


@pytest.mark.quick
@pytest.mark.parametrize(("body", "expected"), FUNCTION_BODIES.values(), ids=FUNCTION_BODIES)
def test_fingerprint_is_independent_of_the_python_version(body, expected):
    (function,) = ast.parse(f"def forward(x): {body}").body
    assert read_definition(function).digest == expected
