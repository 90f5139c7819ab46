"""One of the two processes of test_patch_fp8.py: `fp8_processes.py RANK RENDEZVOUS_FILE`."""

import copy
import datetime
import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import sublayers
from adapted import add_lora
from fp8_support import assert_relative_errors, count_products, get_row_counts
from patching import LlamaLike, make_input, patch_copy

WIDTH, HIDDEN = 64, 96


def compute_gradients(model, x):
    with count_products() as spy:
        model(x.clone().requires_grad_()).float().square().mean().backward()
    gradients = {n.removeprefix("module."): p.grad for n, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    products = get_row_counts(spy)
    return {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in gradients.items()}, products


def check_wrapper(wrapper, has_lora, chunk_tokens):
    """The average over the ranks equals the gradient of one process, with as many FP8 products."""
    model = nn.Sequential(LlamaLike(WIDTH, HIDDEN), LlamaLike(WIDTH, HIDDEN))
    model = patch_copy(add_lora(model) if has_lora else model, precision="fp8", chunk_tokens=chunk_tokens)
    inputs = make_input(2, 16, WIDTH, device="cpu", dtype=torch.bfloat16)
    single = copy.deepcopy(model).bfloat16()
    (first, expected_products), (second, _) = (compute_gradients(single, x) for x in inputs)
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model.bfloat16())
    else:
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*model, model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)), mp_policy=policy)
    for _ in range(2):  # FSDP prefetches from the second step on.
        actual, products = compute_gradients(model, inputs[dist.get_rank()])
        assert products == expected_products != []
        expected = {name: (first[name].float() + second[name].float()) / 2 for name in first}
        assert_relative_errors(actual, expected, torch.finfo(torch.bfloat16).eps)


def main(rank, rendezvous):
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size=2, rank=int(rank))
    cases = list(itertools.product(("ddp", "fsdp2"), (False, True), (None, 8)))
    with sublayers.use_backend("torch"):
        for case in cases:
            check_wrapper(*case)
    dist.destroy_process_group()
    print(f"{len(cases)} checks passed", flush=True)
    os._exit(0)  # The mesh keeps Gloo's threads alive, and they can abort Python's shutdown.


if __name__ == "__main__":
    main(*sys.argv[1:])
