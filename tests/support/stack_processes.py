"""One of the two processes of test_stack_distributed.py: `stack_processes.py RANK RENDEZVOUS_FILE`.

Each check compares the gradients of two processes, on the kernels, with those of the unpatched model on
the whole batch in one.
"""

import copy
import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import sublayers
from stacks import (
    MODEL_CASES,
    assert_close,
    compute_loss,
    expect_kernels,
    make_batch,
    run_step,
    set_tested_backend,
    use_pytorch,
)
from sublayers._testing.comparator import check_accuracy
from sublayers._testing.registry import OPINFOS


def get_full_gradients(model):
    return {
        name.replace("._checkpoint_wrapped_module", ""): (
            p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad
        )
        for name, p in model.named_parameters()
        if p.grad is not None
    }


def train_on_local_sample(model, original, wrapper=None):
    """Two steps, since DDP rebuilds its buckets after the first and FSDP frees what it gathered."""
    original = copy.deepcopy(original)
    for _ in range(2):
        model.zero_grad()
        with expect_kernels() as launches:
            (
                2 * compute_loss((model if wrapper is None else wrapper)(make_batch()[dist.get_rank(), None]))
            ).backward()  # Ranks average.
        with use_pytorch():
            run_step(original, make_batch())
        assert_close(get_full_gradients(model), get_full_gradients(original))
        for model_copy in (model, original):
            torch.optim.SGD(model_copy.parameters(), lr=1e-3).step()
    return launches


def shard_model(model, case, mesh, **options):
    for name in case.blocks:
        fully_shard(model.inner.get_submodule(name), mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def check_data_parallel(case, mesh):
    model, original = case.build_pair()
    with use_pytorch():
        used = run_step(original, make_batch())
    for name, parameter in [*model.named_parameters(), *original.named_parameters()]:
        parameter.requires_grad_(name in used)  # Llama is given its embeddings.
    launches = train_on_local_sample(model, original, DistributedDataParallel(model))

    # Sharding costs no fusion, before or after `patch`.
    assert train_on_local_sample(shard_model(case.build_pair()[0], case, mesh), original) == launches
    model = shard_model(case.build_original(), case, mesh)
    assert sublayers.patch(model).patched == sublayers.patch(case.build_original()).patched
    assert train_on_local_sample(model, original) == launches


def check_sharded_children(mesh):
    for name in ("SwiGLU", "SpatialGatingUnit", "RelativeAttention", "gmlp"):
        model, original = MODEL_CASES[name].build_pair()
        for module in model.inner.modules():
            if isinstance(module, torch.nn.LayerNorm) or (
                name != "gmlp" and isinstance(module, torch.nn.Linear)
            ):
                fully_shard(module, mesh=mesh)
        train_on_local_sample(fully_shard(model, mesh=mesh), original)


def check_sharding_from_meta(mesh):
    """The usual recipe for a large model: with checkpoints, in bfloat16."""
    case = MODEL_CASES["llama"]
    original = case.build_original()
    with torch.device("meta"):
        model = type(original)(case.make(0.0), case.call)
    sublayers.patch(model)
    layers = model.inner.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for module in (layers[0], model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    model.to_empty(device="cpu")
    shards = {name: distribute_tensor(p, mesh, [Shard(0)]) for name, p in original.state_dict().items()}
    model.load_state_dict(shards)
    for name, buffer in original.named_buffers():
        model.get_buffer(name).copy_(buffer)

    with expect_kernels():
        (2 * compute_loss(model(make_batch()[dist.get_rank(), None]))).backward()
    eager, exact = (
        run_step(copy.deepcopy(original).to(t), make_batch().to(t)) for t in (torch.bfloat16, torch.float64)
    )
    for name, gradient in get_full_gradients(model).items():
        check_accuracy(name, gradient.bfloat16(), eager[name], exact[name])


def check_tensor_parallel(name, path, mesh):
    """Megatron's plan, alone and with the sequence sharded around the feed-forward."""
    columns = {f"{path}.{child}": ColwiseParallel() for child in ("gate_proj", "up_proj")}
    standard = columns | {f"{path}.down_proj": RowwiseParallel()}
    gathered = PrepareModuleInput(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),))
    sequence = columns | {path: gathered, f"{path}.down_proj": RowwiseParallel(output_layouts=Shard(1))}
    x = make_batch(2, 8)
    for plan, patch_first in ((standard, True), (standard, False), (sequence, True)):
        model, original = MODEL_CASES[name].build_pair()
        if not patch_first:
            sublayers.unpatch(model)
        parallelize_module(model, mesh, plan)
        if not patch_first:
            sublayers.patch(model)
        get_shard = (lambda t: t.chunk(2, 1)[dist.get_rank()]) if plan is sequence else (lambda t: t)
        with expect_kernels():
            results = run_step(model.get_submodule(path), get_shard(x))
        with use_pytorch():
            expected = run_step(original.get_submodule(path), x)
        for key in ("input", "output"):
            assert_close(results[key], get_shard(expected[key]))
        assert_close(get_full_gradients(model), get_full_gradients(original))


def check_dtensors_are_rejected(mesh):
    for opinfo in OPINFOS.values():
        arguments = opinfo.basic.make_arguments("cpu")
        for name in [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]:
            shared = DTensor.from_local(arguments[name], mesh, [Replicate()])
            with pytest.raises(TypeError, match=f"{name} must be a local tensor, got a DTensor: sublayers"):
                opinfo.function(**arguments | {name: shared})


def main(rank, rendezvous):
    dist.init_process_group(
        "gloo", f"file://{rendezvous}", datetime.timedelta(minutes=5), world_size=2, rank=int(rank)
    )
    mesh = dist.init_device_mesh("cpu", (2,))
    checks = [
        *((check_data_parallel, case) for case in MODEL_CASES.values()),
        (check_sharded_children,),
        (check_sharding_from_meta,),
        (check_tensor_parallel, "SwiGLU", "inner"),
        (check_tensor_parallel, "llama", "inner.model.layers.0.mlp"),
        (check_dtensors_are_rejected,),
    ]
    for backend in ("triton", "auto"):
        for check, *arguments in checks:
            with set_tested_backend(backend):
                check(*arguments, mesh)
    dist.destroy_process_group()
    print(f"{len(checks)} checks passed", flush=True)
    os._exit(0)  # The mesh keeps Gloo's threads alive, and they can abort Python's shutdown.


if __name__ == "__main__":
    main(*sys.argv[1:])
