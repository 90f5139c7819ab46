"""Empty experts and sequences, while all the allocator's free memory holds NaN.

The memory checks fill only the float tensors that Python allocates. A library matmul may leave the result of
an empty group unwritten, and its memory comes from the allocator directly. On a CPU only the checks apply.
"""

import itertools
import types

import pytest
import torch

from environment import DEVICE, ON_GPU
from generic import OPINFO_BACKENDS, require_pairs
from sublayers._testing.harness import compute_expected, run_fwd_bwd
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.opinfos.experts import get_in_proj_arguments
from sublayers._testing.opinfos.rel_attention import make_tensors


def poison_free_memory():
    """Set every free byte of the CUDA caching allocator to 255, which is NaN in any float dtype."""
    if not ON_GPU:
        return
    spare = [torch.empty(size, dtype=torch.uint8, device=DEVICE) for size in (2**26, *[2**20] * 16)]
    del spare
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                interface = {
                    "shape": (block["size"],),
                    "typestr": "|u1",
                    "data": (address, False),
                    "version": 2,
                }
                torch.as_tensor(
                    types.SimpleNamespace(__cuda_array_interface__=interface), device=DEVICE
                ).fill_(255)
            address += block["size"]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [100, 2**20])
def test_new_tensors_hold_nan_after_poisoning(size):
    torch.zeros(size, device=DEVICE)
    poison_free_memory()
    assert torch.empty(size, device=DEVICE).isnan().all()


def make_experts(factory, used_experts, has_bias=False):
    """Six experts. Aligned widths without biases admit the candidates that use `grouped_mm`."""
    biases = {"b_in": factory.normal(6, 32), "b_down": factory.normal(6, 16)} if has_bias else {}
    return biases | {
        "x": factory.normal(9, 16),
        "w_in": factory.weight(6, 32, 16),
        "w_down": factory.weight(6, 16, 16),
        "expert_index": torch.tensor(used_experts, device=DEVICE).repeat(9, 1),
        "expert_weight": factory.normal(9, 2, std=0.3, mean=0.6),
    }


def make_packed_batch(factory, lengths):
    """Three more tokens belong to no sequence."""
    arguments = make_tensors(factory, (0, 1, 20, 20, 16))
    arguments |= {name: factory.normal(sum(lengths) + 3, 1, 16) for name in "qkv"}
    cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    return arguments | {"cu_seqlens": cu_seqlens, "max_seqlen": 20}


def make_padded_batch(factory, lengths):
    mask = torch.arange(20, device=DEVICE) < torch.tensor(lengths, device=DEVICE)[:, None]
    return make_tensors(factory, (len(lengths), 1, 20, 20, 16)) | {"key_mask": mask, "query_mask": mask}


EXPERT_SAMPLES = {
    "first-middle-and-last-empty": lambda factory: make_experts(factory, (1, 4)),
    "empty-with-biases": lambda factory: make_experts(factory, (2, 6), has_bias=True),
    "all-empty": lambda factory: make_experts(factory, (6, -1)),
}
SAMPLES = {
    "glu_experts": EXPERT_SAMPLES,
    "expert_linear": {
        name: lambda factory, make=make: get_in_proj_arguments(make(factory))
        for name, make in EXPERT_SAMPLES.items()
    },
    "rel_attention_varlen": {
        "first-middle-and-last-empty": lambda factory: make_packed_batch(factory, (0, 20, 0, 0, 7, 0)),
        "all-empty": lambda factory: make_packed_batch(factory, (0, 0)),
    },
    "rel_attention": {"first-and-last-empty": lambda factory: make_padded_batch(factory, (0, 13, 0))},
}


@pytest.mark.parametrize("mode", [pytest.param("device", marks=pytest.mark.gpu), "reduced"])
@pytest.mark.parametrize(
    ("opinfo", "backend", "sample"),
    [
        pytest.param(opinfo, backend, make, id=f"{opinfo.name}-{backend}-{name}")
        for opinfo, backend in OPINFO_BACKENDS
        for name, make in SAMPLES.get(opinfo.name, {}).items()
    ],
)
def test_empty_groups_read_no_recycled_memory(opinfo, backend, sample, mode):
    """The reduced mode runs the first and the last candidate once, which the interpreter can afford."""
    arguments = sample(TensorFactory(torch.bfloat16, DEVICE))
    expected, pairs = compute_expected(opinfo, arguments), require_pairs(opinfo, backend, arguments)

    def run_forward(**inputs):
        poison_free_memory()
        output = opinfo.function(**inputs)
        poison_free_memory()  # what forward has freed, which backward gets next
        return output

    torch.cuda.empty_cache()
    # A plan selects in its first call, captures in its second, and replays in its third.
    for pair in pairs * 3 if mode == "device" else dict.fromkeys([pairs[0], pairs[-1]]):
        with pair.activate() as launches:
            expected.assert_close(run_fwd_bwd(run_forward, arguments))
        assert {name.partition("/")[0] for name in launches} == {backend} - {"torch"}
