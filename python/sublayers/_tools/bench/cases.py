"""Every benchmark case: the listed ones, and those parsed from a name that contains a shape."""

import re

from . import experts, glu, lora, models, rel_attention, spatial_gate, timm_models, token_mix
from .case import Case

_OPS = glu, lora, experts, token_mix, spatial_gate, rel_attention
SHAPE_FORMATS = {
    name: shape_format for module in _OPS for name, shape_format in module.get_shape_formats().items()
}


def get_all_cases(small: bool) -> list[Case]:
    """The cases for a GPU, or if `small` the ones that a CPU runs quickly."""
    return [case for module in (*_OPS, timm_models, models) for case in module.get_cases(small)]


def parse_case_name(op: str, name: str) -> tuple[dict[str, int], list[str]] | None:
    """The sizes by axis and the options that `name` gives, or None if it does not match the op's format."""
    if op not in SHAPE_FORMATS:
        return None
    shape_format = SHAPE_FORMATS[op]
    *options, shape = (rel_attention.expand_case_name(name) if op == "rel_attention" else name).split("-")
    sizes = shape.lower().split("x")
    if len(sizes) != len(shape_format.axes) or not {*options} <= {*shape_format.options}:
        return None
    if not all(re.fullmatch("[1-9][0-9]{0,9}", size) for size in sizes):
        return None
    return dict(zip(shape_format.axes, map(int, sizes), strict=True)), options


def make_case(op: str, name: str) -> Case | None:
    """The case of `op` that `name` describes, if any. Raises ValueError for inconsistent sizes."""
    if (parsed := parse_case_name(op, name)) is None:
        return None
    sizes, options = parsed
    case = SHAPE_FORMATS[op].make(*sizes.values(), **dict.fromkeys(options, True))
    return case._replace(sample=case.sample._replace(name=name))
