"""One of the two processes of test_experts_distributed.py: `experts_processes.py RANK RENDEZVOUS_FILE`.

Each check compares two processes, on the kernels, with the original model on the whole batch in one.
"""

import datetime
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import sublayers
import sublayers.transformers
from mixtures import NUM_EXPERTS, get_experts, make_input_ids, make_mixture, run_training_step
from patching import patch_copy
from stacks import expect_kernels


def assert_same_gradients(model, original, ids):
    with expect_kernels() as launches:
        actual = run_training_step(model, ids)
    assert "triton/experts_weight_grad_kernel" in launches
    expected = run_training_step(original, make_input_ids("cpu"))
    assert actual.keys() == expected.keys()
    for name in sorted(expected.keys() - {"logits", "loss"}):  # both gather in one order
        whole = actual[name].full_tensor() if isinstance(actual[name], DTensor) else actual[name]
        torch.testing.assert_close(whole, expected[name], rtol=1e-4, atol=2e-6, msg=lambda m, n=name: n + m)


def expert_parallel(name, folder, **options):
    original = make_mixture(name).eval()
    original.save_pretrained(folder / name)
    dist.barrier()
    config = DistributedConfig(ep_size=2, **options)
    model = AutoModelForCausalLM.from_pretrained(
        folder / name, experts_implementation="sublayers", distributed_config=config
    )
    assert len(get_experts(model).down_proj.to_local()) == NUM_EXPERTS // 2
    assert_same_gradients(model, original, own_sample() if "fsdp_size" in options else make_input_ids("cpu"))
    assert 'experts_implementation="sublayers"' in str(sublayers.patch(model))


def fully_sharded(name, patch_first):
    original = make_mixture(name)
    model = patch_copy(original) if patch_first else make_mixture(name)
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*[get_experts(model)] * (name != "llama4_text"), model.model.layers[0], model):
        fully_shard(module, mesh=mesh)
    if not patch_first:
        sublayers.patch(model)
    for _ in range(2):  # FSDP frees what it gathered, so the second step has other tensors
        assert_same_gradients(model, original, own_sample())


def own_sample():
    return make_input_ids("cpu")[dist.get_rank(), None]


def main(rank, rendezvous):
    dist.init_process_group(
        "gloo", f"file://{rendezvous}", datetime.timedelta(minutes=5), world_size=2, rank=int(rank)
    )
    folder, shared = Path(rendezvous).parent, {"tp_size": 2, "tp_plan": {}}
    checks = [
        lambda: expert_parallel("qwen3_moe", folder, **shared, ep_implementation="all_to_all"),
        lambda: expert_parallel("gpt_oss", folder, **shared, ep_implementation="all_reduce"),
        lambda: expert_parallel("mixtral", folder, fsdp_size=2),
        lambda: fully_sharded("qwen3_moe", patch_first=True),
        lambda: fully_sharded("gpt_oss", patch_first=False),
        lambda: fully_sharded("llama4_text", patch_first=True),
    ]
    for check in checks:
        check()
    dist.destroy_process_group()
    print(f"{len(checks)} checks passed", flush=True)
    os._exit(0)  # The mesh keeps Gloo's threads alive, and they can abort Python's shutdown.


if __name__ == "__main__":
    main(*sys.argv[1:])
