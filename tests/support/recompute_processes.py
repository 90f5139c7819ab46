"""One of the two processes of test_lora_recompute.py: `recompute_processes.py RANK RENDEZVOUS_FILE`.

The ranks have different counts of chunks, so a collective for each chunk would time out.
"""

import copy
import datetime
import itertools
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

import sublayers
from adapted import add_lora
from patching import LlamaLike, make_input
from sublayers.nn import _replayable


class Block(nn.Module):
    def __init__(self, is_checkpointed):
        super().__init__()
        self.mlp, self.is_checkpointed = LlamaLike(), is_checkpointed

    def forward(self, x):
        return x + (checkpoint(self.mlp, x, use_reentrant=False) if self.is_checkpointed else self.mlp(x))


def is_adapter(module):
    return type(module) is nn.Linear and module.weight.requires_grad


def shard_model(model, version, wraps_adapters):
    units = [module for module in model.modules() if wraps_adapters and is_adapter(module)] + list(model)
    if version == 1:
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=lambda module, recurse, nonwrapped_numel: recurse or module in units,
            use_orig_params=True,
            device_id=torch.device("cpu"),
        )
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in units:
        fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model):
    """The outputs and input gradients of three steps, and the count of saved hidden-size tensors."""
    optimizer, results, saved = torch.optim.SGD(model.parameters(), lr=0.1), [], []
    for _ in range(3):
        x = make_input(7 + 6 * dist.get_rank(), 16, device="cpu").requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
            y = model(x) if not results else None
        y = model(x) if y is None else y
        y.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        results += [y.detach(), x.grad]
    return results, saved.count((len(x), 24))


def check_sharding(version, wraps_adapters, is_checkpointed):
    original = add_lora(nn.Sequential(Block(is_checkpointed), Block(is_checkpointed)))
    model = copy.deepcopy(original)
    sublayers.patch(model, chunk_tokens=4)
    _replayable._issued_warnings.clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual, num_saved = train(shard_model(model, version, wraps_adapters))
    expected, expected_num_saved = train(shard_model(original, version, wraps_adapters))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert num_saved == 0
    assert is_checkpointed or expected_num_saved > 0
    messages = [str(each.message) for each in caught if "sublayers" in str(each.message)]
    assert len(messages) == wraps_adapters, messages
    assert all("FSDP wraps gate_proj.lora_A.default" in message for message in messages), messages


def main(rank, rendezvous):
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size=2, rank=int(rank))
    cases = list(itertools.product((1, 2), (False, True), (False, True)))
    for case in cases:
        check_sharding(*case)
    dist.destroy_process_group()
    print(f"{len(cases)} checks passed", flush=True)
    os._exit(0)  # The mesh keeps Gloo's threads alive, and they can abort Python's shutdown.


if __name__ == "__main__":
    main(*sys.argv[1:])
