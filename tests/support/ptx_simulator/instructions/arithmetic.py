"""Integer and floating-point arithmetic, comparisons and conversions."""

import functools

import numpy as np

from ..block import Block
from ..datatypes import STORAGE_DTYPES, flush_subnormals, get_bit_width, round_to_float32
from ..parser import Instruction
from .registry import register_handler

_ELEMENTWISE_FUNCTIONS = {
    "abs": np.abs,
    "add": np.add,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "cos": np.cos,
    "ex2": np.exp2,
    "lg2": np.log2,
    "mul": np.multiply,
    "neg": np.negative,
    "rcp": np.reciprocal,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "sin": np.sin,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "tanh": np.tanh,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
_INTEGER_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _read_sources(block: Block, instruction: Instruction) -> list[np.ndarray]:
    ptx_type = instruction.types[-1]
    sources = [block.read_values(operand, ptx_type) for operand in instruction.operands[1:]]
    if "ftz" in instruction.modifiers:
        return [flush_subnormals(source) for source in sources]
    return sources


def _write_result(block: Block, instruction: Instruction, values: np.ndarray) -> None:
    for modifier in instruction.modifiers:
        match modifier:
            case "rz" | "rm" | "rp":
                values = round_to_float32(values, modifier)
            case "approx" | "full" if instruction.types[0] == "f32":
                values = _perturb_last_bit(values)
            case "ftz":
                values = flush_subnormals(values)
            case "relu":
                values = np.maximum(values, 0)
            case "sat":
                values = np.fmin(np.fmax(values, 0), 1)
    block.write_values(instruction.operands[0], values, instruction.types[0])


def _perturb_last_bit(values: np.ndarray) -> np.ndarray:
    """Adds a hashed -1, 0 or 1 ulp, as approximate instructions may. Powers of two stay exact."""
    bits = values.view(np.uint32)
    mantissa = bits & 0x7FFFFF
    perturbed = bits + (bits * 2654435761 >> 13) % 3 - 1
    return np.where((mantissa > 1) & (mantissa < 0x7FFFFF), perturbed, bits).view(np.float32)


@register_handler(f"({'|'.join(_ELEMENTWISE_FUNCTIONS)})( rn| approx)?( ftz)?")
def execute_elementwise(block: Block, instruction: Instruction) -> None:
    _write_result(
        block, instruction, _ELEMENTWISE_FUNCTIONS[instruction.opcode](*_read_sources(block, instruction))
    )


@register_handler("fma r[nzmp]( ftz)?")
def execute_fma(block: Block, instruction: Instruction) -> None:
    a, b, c = _read_sources(block, instruction)
    _write_result(block, instruction, a.astype(np.float64) * b + c)


@register_handler("(min|max)( ftz)?( NaN)?( relu| xorsign abs)?")
def execute_min_max(block: Block, instruction: Instruction) -> None:
    minimum, maximum = (np.minimum, np.maximum) if "NaN" in instruction.modifiers else (np.fmin, np.fmax)
    function = minimum if instruction.opcode == "min" else maximum
    sources = _read_sources(block, instruction)
    if "xorsign" in instruction.modifiers:  # a symmetric clamp
        magnitude = function(*np.abs(sources))
        result = np.where(np.logical_xor(*np.signbit(sources)), -magnitude, magnitude)
    else:
        result = functools.reduce(function, sources)
    _write_result(block, instruction, result)


@register_handler("(mul|mad) (lo|hi|wide)")
def execute_integer_multiply(block: Block, instruction: Instruction) -> None:
    (mode,), (ptx_type,), operands = instruction.modifiers, instruction.types, instruction.operands
    a, b = block.read_bits(operands[1], ptx_type), block.read_bits(operands[2], ptx_type)
    width = get_bit_width(ptx_type)
    if mode == "lo":
        product = a * b
    elif mode == "wide":
        ptx_type = f"{ptx_type[0]}{2 * width}"
        product = a.astype(STORAGE_DTYPES[ptx_type]) * b
    else:
        wide_dtype = object if width == 64 else STORAGE_DTYPES[f"{ptx_type[0]}64"]
        product = (a.astype(wide_dtype) * b.astype(wide_dtype) >> width).astype(a.dtype)
    if instruction.opcode == "mad":
        product = product + block.read_bits(operands[3], ptx_type)
    block.write_bits(operands[0], product)


@register_handler("div( rn| approx| full)?( ftz)?|rem")
def execute_divide(block: Block, instruction: Instruction) -> None:
    dividend, divisor = _read_sources(block, instruction)
    if dividend.dtype.kind == "f":
        result = dividend / divisor
    else:  # truncates toward zero, unlike `//`
        remainder = np.fmod(dividend, divisor)
        result = remainder if instruction.opcode == "rem" else (dividend - remainder) // divisor
    _write_result(block, instruction, result)


@register_handler(f"setp (({'|'.join(_COMPARISONS)})u?|nan|num)( ftz)?")
def execute_setp(block: Block, instruction: Instruction) -> None:
    a, b = _read_sources(block, instruction)
    comparison = instruction.modifiers[0]
    if a.dtype.kind != "f":
        result = _COMPARISONS[comparison](a, b)
    else:
        is_unordered = np.isnan(a) | np.isnan(b)
        if comparison in ("nan", "num"):
            result = is_unordered ^ (comparison == "num")
        else:
            result = np.where(is_unordered, comparison.endswith("u"), _COMPARISONS[comparison[:2]](a, b))
    # `p|q` gets the two halves of a packed comparison, or else a result and its negation.
    results = result.reshape(-1, 2).T if instruction.types[0].endswith("x2") else (result, ~result)
    for register, predicate in zip(instruction.operands[0].split("|"), results, strict=False):
        block.write_bits(register, predicate)


@register_handler("selp")
def execute_selp(block: Block, instruction: Instruction) -> None:
    (destination, if_true, if_false, predicate), (ptx_type,) = instruction.operands, instruction.types
    choices = block.read_bits(if_true, ptx_type), block.read_bits(if_false, ptx_type)
    block.write_bits(destination, np.where(block.read_bits(predicate, "pred"), *choices))


@register_handler("cvt( rn| r[nzmp]i)?( ftz)?( sat)?|cvt rn satfinite")
def execute_cvt(block: Block, instruction: Instruction) -> None:
    sources = _read_sources(block, instruction)
    # In a packed result the first source is the upper half.
    values = sources[0] if len(sources) == 1 else np.stack(sources[::-1], axis=1).ravel()
    for modifier in _INTEGER_ROUNDINGS.keys() & instruction.modifiers:
        values = _INTEGER_ROUNDINGS[modifier](values)
    if instruction.types[0][0] in "su":
        if "sat" in instruction.modifiers or values.dtype.kind == "f":
            limits = np.iinfo(STORAGE_DTYPES[instruction.types[0]])
            values = np.nan_to_num(values.astype(np.longdouble)).clip(limits.min, limits.max)
        block.write_values(instruction.operands[0], values, instruction.types[0])
    else:
        _write_result(block, instruction, values)
