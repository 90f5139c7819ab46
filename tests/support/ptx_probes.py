"""Small kernels and deliberate bugs for the PTX simulator. Import this only in `ptx_worker`'s process."""

import re
from unittest import mock

import torch
import triton
import triton.language as tl

import ptx_cases
from dequantization import assert_all_codes_decode, run_dequantize_kernel
from ptx_simulator.driver import simulate_launches
from sublayers.triton_kernels import launch
from sublayers.triton_kernels.rel_attention import scores


@triton.jit
def copy_kernel(source, destination, load_count, store_count, BLOCK: tl.constexpr):
    indices = tl.arange(0, BLOCK)
    tl.store(destination + indices, tl.load(source + indices, indices < load_count), indices < store_count)


def copy_elements(size, load_count, store_count):
    """Runs `copy_kernel` on tensors of `size` elements, and returns the destination."""
    source, destination = torch.arange(float(size)), torch.zeros(size)
    with simulate_launches(ptx_cases.get_gpu(80)):
        arguments = {"source": source, "destination": destination, "BLOCK": triton.next_power_of_2(size)}
        launch.launch(
            copy_kernel, (1,), source.device, load_count=load_count, store_count=store_count, **arguments
        )
    return destination.tolist()


def check_edited_ptx(op_name, sample_name, arch, pattern, replacement):
    """Checks a sample with every match of `pattern` in its PTX replaced."""
    ptx_cases.check_sample(op_name, sample_name, arch, edit_ptx=lambda ptx: re.sub(pattern, replacement, ptx))


@triton.jit
def shift_kernel(first, second, output, SHIFT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    # The pointers are aligned, so a thread holds adjacent columns, as it does in attention's kernels.
    offsets = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(output + offsets, SHIFT(tl.load(first + offsets), tl.load(second + offsets)))


def shift_tiles(shift_name, first, second):
    """Applies a function of attention's `scores` to two float32 NumPy tiles."""
    tensors = {
        "first": torch.tensor(first),
        "second": torch.tensor(second),
        "output": torch.zeros(first.shape),
    }
    constants = {"SHIFT": getattr(scores, shift_name), "ROWS": first.shape[0], "COLUMNS": first.shape[1]}
    with simulate_launches(ptx_cases.get_gpu(90)):
        launch.launch(shift_kernel, (1,), torch.device("cpu"), **tensors, **constants)
    return tensors["output"].numpy()


@triton.jit
def shift_rows_by_division(left, right, shifts):
    """`scores._shift_rows` with `// 8` and `% 8` for its `>> 3` and `& 7`. Triton 3.6 miscompiles it."""
    BLOCK: tl.constexpr = left.shape[1]
    row, column_group, column_in_group = scores.split_indices(left)
    column = shifts[:, None, None] + column_in_group
    index = (row // 8 * 16 * BLOCK + column // 8 * 64 + row % 8 * 8 + column % 8) + column_group * 64
    layout = tl.where(tl.arange(0, BLOCK)[None, :] >= 0, left, right)
    return scores.gather_flat(
        tl.permute(scores._join_fragments(left, right), (0, 4, 2, 1, 3, 5)), index, layout
    )


def check_attention_shifted_by_division():
    """Needs a process of its own, since a JIT function caches the hash of its callees."""
    with mock.patch.object(scores, "_shift_rows", shift_rows_by_division):
        ptx_cases.check_sample("rel_attention", "basic", 90, ptx_cases.INFERENCE)


def check_all_codes_decode(weight_format, dtype):
    with simulate_launches(ptx_cases.get_gpu(80)):
        assert_all_codes_decode(run_dequantize_kernel, weight_format, dtype, "cpu")
