"""Imports point one way between the layers of the package, and form no cycle between its modules."""

import ast
import graphlib
import importlib.util

import pytest

from environment import ROOT

pytestmark = pytest.mark.quick

# Lowest first. A module belongs to the first prefix that matches.
LAYERS = (
    ("_runtime",),
    ("_ops.common",),
    ("triton_kernels",),
    ("_ops",),
    ("nn",),
    ("models", "adapters", "transformers"),
    ("_testing",),
    ("_tools",),
)
RUNTIME_LAYERS = (("_runtime.launch",), ("_runtime.dispatch",), ("_runtime.autograd",))


def find_modules():
    for directory in (ROOT / "python/sublayers", ROOT / "triton_kernels"):
        for path in directory.rglob("*.py"):
            names = path.relative_to(directory.parent).with_suffix("").parts
            names = names if names[0] == "sublayers" else ("sublayers", *names)
            yield ".".join(names).removesuffix(".__init__"), ".".join(names[:-1]), path


@pytest.fixture(scope="module")
def imports():
    """For each module, those that it imports anywhere, also inside functions and for annotations."""
    modules = {name: (package, path) for name, package, path in find_modules()}
    graph = {name: set() for name in modules}
    for name, (package, path) in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    target = f"{base}.{alias.name}"
                    graph[name] |= {target if target in modules else base} & modules.keys()
    return graph


def get_layer(module, layers):
    path = module.removeprefix("sublayers.") + "."
    matches = (index for index, names in enumerate(layers) for name in names if path.startswith(f"{name}."))
    return next(matches, None)


@pytest.mark.parametrize("layers", [LAYERS, RUNTIME_LAYERS], ids=["package", "runtime"])
def test_no_module_imports_a_higher_layer(imports, layers):
    edges = [
        (source, target, get_layer(source, layers), get_layer(target, layers))
        for source, targets in imports.items()
        for target in targets
    ]
    edges = [edge for edge in edges if None not in edge]
    assert edges
    assert [(source, target) for source, target, layer, target_layer in edges if target_layer > layer] == []


def test_imports_form_no_cycle(imports):
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) == len(imports)
