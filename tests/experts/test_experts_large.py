"""More than 2^31 pre-activations, in which an offset of 32 bits would overflow."""

import pytest
import torch

from environment import DEVICE, ON_GPU
from generic import require_pairs
from sublayers._testing.harness import Expected, compute_expected, make_grad_output, run_pair
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.opinfos.experts import make_expert_index
from sublayers._testing.registry import OPINFOS

OPINFO = OPINFOS["glu_experts"]
NUM_EXPERTS, TOP_K, WIDTH = 6, 2, 64
MIN_GPU_BYTES = 24 * 2**30


@pytest.mark.parametrize("recompute", [False, True], ids=["saved", "recomputed"])
@pytest.mark.parametrize(
    ("boundary", "hidden", "block_size"),
    [pytest.param(2**31, 4096, 200, marks=pytest.mark.gpu, id="2^31"), pytest.param(2**10, 16, 6, id="2^10")],
)
def test_rows_past_the_boundary_are_accurate(boundary, hidden, block_size, recompute):
    """Copies of one block of tokens fill `boundary` pre-activations, and a last block is stored after them.

    Only that block uses the last two experts. So the reference needs each block once, even for their weights.
    """
    if ON_GPU and torch.cuda.get_device_properties(DEVICE).total_memory < MIN_GPU_BYTES:
        pytest.skip("needs 24 GiB of GPU memory")
    factory = TensorFactory(torch.bfloat16, DEVICE)
    first_index = make_expert_index(factory, block_size, NUM_EXPERTS - TOP_K, TOP_K)
    last_index = make_expert_index(factory, block_size, TOP_K, TOP_K) + NUM_EXPERTS - TOP_K
    blocks = {
        "x": factory.normal(2 * block_size, WIDTH),
        "w_in": factory.weight(NUM_EXPERTS, 2 * hidden, WIDTH),
        "w_down": factory.weight(NUM_EXPERTS, WIDTH, hidden),
        "expert_index": torch.cat([first_index, last_index]),
        "expert_weight": factory.normal(2 * block_size, TOP_K, std=0.3, mean=0.6),
        "recompute": recompute,
    }
    num_copies = boundary // (block_size * TOP_K * 2 * hidden) + 1
    rows = torch.arange(2 * block_size, device=DEVICE)
    rows = torch.cat([rows[:block_size].repeat(num_copies), rows[block_size:]])
    assert (len(rows) - block_size) * TOP_K * 2 * hidden > boundary

    def select_comparable(results, token_rows=slice(None)):
        return {
            name: result[-TOP_K:] if name.startswith("w_") else result[token_rows]
            for name, result in results.items()
        }

    grad = make_grad_output(blocks["x"])
    eager, exact, reduction, _ = compute_expected(OPINFO, blocks, grad)
    expected = Expected(select_comparable(eager, rows), select_comparable(exact, rows), reduction)
    arguments = blocks | {name: blocks[name][rows] for name in OPINFO.batched}
    for pair in require_pairs(OPINFO, "triton", arguments):
        expected.assert_close(select_comparable(run_pair(pair, arguments, grad=grad[rows])))
        torch.cuda.empty_cache()  # other test processes share the GPU
