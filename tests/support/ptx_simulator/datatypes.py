"""Conversions between the bits of PTX types and the NumPy values that instructions compute with.

16-bit floats compute in float32. A packed type such as bf16x2 has two consecutive values for each thread.
"""

import numpy as np

STORAGE_DTYPES = {
    name: np.dtype(dtype)
    for name, dtype in {
        **{f"{kind}{bits}": f"uint{bits}" for kind in "bu" for bits in (8, 16, 32, 64)},
        **{f"s{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **dict.fromkeys(("f16", "bf16", "e4m3x2"), "uint16"),
        **dict.fromkeys(("f16x2", "bf16x2", "s16x2", "u16x2", "tf32"), "uint32"),
        "f32": "float32",
        "f64": "float64",
        "pred": "bool",
    }.items()
}
_HALF_DTYPES = {"s16x2": np.int16, "u16x2": np.uint16}
# The values of the non-negative E4M3 codes: subnormals, normal numbers up to 448, and NaN.
_E4M3_VALUES = np.array(
    [*np.arange(8) / 512, *[(8 + code % 8) * 2.0 ** (code // 8 - 10) for code in range(8, 127)], np.nan],
    np.float32,
)


def get_bit_width(ptx_type: str) -> int:
    return 8 * STORAGE_DTYPES[ptx_type].itemsize


def reinterpret_bits(bits: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Where the widths differ, truncates, or extends by the signedness of `bits`."""
    if bits.itemsize == dtype.itemsize:
        return bits.view(dtype)
    if bits.dtype.kind == "f":
        bits = bits.view(f"u{bits.itemsize}")
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


def decode_values(bits: np.ndarray, ptx_type: str) -> np.ndarray:
    match ptx_type:
        case "bf16" | "bf16x2":
            return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        case "f16" | "f16x2":
            return bits.view(np.float16).astype(np.float32)
        case "s16x2" | "u16x2":
            return bits.view(_HALF_DTYPES[ptx_type])
        case "e4m3x2":
            codes = bits.view(np.uint8)
            return np.where(codes < 128, 1, -1).astype(np.float32) * _E4M3_VALUES[codes & 127]
        case "tf32":  # tensor cores ignore the low 13 bits
            return (bits.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return bits


def encode_values(values: np.ndarray, ptx_type: str) -> np.ndarray:
    """Floats round to nearest even, and integers wrap."""
    dtype = STORAGE_DTYPES[ptx_type]
    match ptx_type:
        case "bf16" | "bf16x2":
            bits = values.astype(np.float32, copy=False).view(np.uint32)
            rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
            return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16).view(dtype)
        case "f16" | "f16x2":
            return values.astype(np.float16).view(dtype)
        case "s16x2" | "u16x2":
            return values.astype(_HALF_DTYPES[ptx_type]).view(dtype)
        case "e4m3x2":  # PTX has only the saturating conversion
            midpoints = (_E4M3_VALUES[:126] + _E4M3_VALUES[1:127]) / 2
            lower, upper = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
            codes = np.where(lower % 2 == 0, lower, upper) | np.signbit(values) << 7
            return np.where(np.isnan(values), 127, codes).astype(np.uint8).view(dtype)
    return values.astype(dtype, copy=False)


def round_to_float32(values: np.ndarray, mode: str) -> np.ndarray:
    """Rounds float64 `values` toward zero ("rz"), minus infinity ("rm") or plus infinity ("rp")."""
    nearest = values.astype(np.float32)
    is_past, direction = {
        "rz": (np.abs(nearest) > np.abs(values), 0),
        "rm": (nearest > values, -np.inf),
        "rp": (nearest < values, np.inf),
    }[mode]
    return np.where(is_past, np.nextafter(nearest, np.float32(direction)), nearest)


def flush_subnormals(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, values * 0, values)
