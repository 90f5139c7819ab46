"""The loop that the training scripts share: devices and processes, autocast, saving and resuming."""

import argparse
import ast
import dataclasses
import math
import os
import pickle
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

_ADVICE = "Try a lower --learning-rate"


@dataclasses.dataclass(frozen=True)
class Run:
    """How to train. Each field is also an option of the command line."""

    steps: int = 1000
    batch_size: int = 32
    learning_rate: float = 3e-3
    seed: int = 0
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    autocast: bool = False
    parallel: str = "ddp"
    checkpoint: Path | None = None
    save_every: int = 200


@dataclasses.dataclass(frozen=True)
class Batch:
    """One process's shard of a step's samples."""

    step: int
    size: int  # over all processes
    rows: slice
    generator: torch.Generator  # the same in each process, and for the same step after resuming
    device: torch.device


class Task:
    """What is learnt."""

    identity: dict[str, Any]  # what a checkpoint must agree with
    carried: Any = None  # a list of tensors, if one step leaves any for the next

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        raise NotImplementedError

    def evaluate(self, model: nn.Module, device: torch.device) -> float:
        raise NotImplementedError


def get_default_text() -> str:
    """Python's reference manual. Its topics overlap, and a repeat would be both trained on and held out."""
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def parse_positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parse_rate(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a finite number, zero or more, got {text!r}")
    return float(text)


def _parse_override(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be OPTION=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def main(parser: argparse.ArgumentParser, script: Callable[[argparse.Namespace, Run], None]) -> None:
    """Add the options of `Run` to `parser`, and call `script`, in a process group under torchrun."""
    add = parser.add_argument
    add(
        "--set",
        type=_parse_override,
        action="append",
        default=[],
        metavar="OPTION=VALUE",
        help="a model's option",
    )
    add("--steps", type=parse_positive, default=Run.steps)
    add("--batch-size", type=parse_positive, default=Run.batch_size, help="over all processes")
    add("--learning-rate", type=_parse_rate, default=Run.learning_rate)
    add("--seed", type=int, default=Run.seed)
    add("--device", choices=("cpu", "cuda"), default=Run.device)
    add("--autocast", action="store_true", help="compute in bfloat16")
    add("--parallel", choices=("ddp", "fsdp"), default=Run.parallel, help="how to train under torchrun")
    add("--checkpoint", type=Path, metavar="FILE", help="save here, and resume from here if it exists")
    add("--save-every", type=parse_positive, default=Run.save_every, metavar="STEPS")
    options = parser.parse_args()
    run = Run(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Run)})

    if run.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    if run.parallel == "fsdp" and not dist.is_torchelastic_launched():
        parser.error("--parallel fsdp needs torchrun")
    if run.checkpoint and (run.checkpoint.is_dir() or not os.access(run.checkpoint.parent, os.W_OK)):
        parser.error(
            f"--checkpoint must name a file in a directory that can be written, got {run.checkpoint}"
        )
    if dist.is_torchelastic_launched():
        if run.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if run.device == "cuda" else "gloo")
    try:
        script(options, run)
    except (OSError, TypeError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    if run.parallel == "fsdp" and run.device == "cpu":
        # The mesh keeps Gloo's threads alive, and one that frees a tensor while Python shuts down aborts.
        sys.stdout.flush()
        os._exit(0)


def get_rank_and_world_size() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def train(model: nn.Module, task: Task, run: Run, label: str = "training") -> float:
    """Train `model` in place, and return the task's measure of it on held-out data."""
    (rank, world_size), device = get_rank_and_world_size(), torch.device(run.device)
    if run.batch_size % world_size:
        raise ValueError(
            f"--batch-size must be a multiple of the {world_size} processes, got {run.batch_size}"
        )
    trained = _parallelize(model.to(device).train(), run)
    optimizer = torch.optim.AdamW(
        [
            {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.05},
            {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ],
        lr=run.learning_rate,
        betas=(0.9, 0.98),
        fused=True,
    )
    identity = task.identity | {"batch size": run.batch_size, "seed": run.seed, "processes": world_size}
    identity["learning rate"] = run.learning_rate
    start_step = _resume_training(run.checkpoint, identity, trained, optimizer, task, device)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=run.autocast)

    progress = tqdm(
        range(start_step, run.steps),
        label,
        run.steps,
        leave=False,
        initial=start_step,
        disable=rank > 0 or None,
    )
    for step in progress:
        # Seeded by the step, so that a resumed run draws what an uninterrupted one would.
        generator = torch.Generator().manual_seed(hash((run.seed, step)))
        torch.manual_seed(hash((run.seed, step, rank)))
        with autocast:
            loss = task.compute_loss(
                trained, Batch(step, run.batch_size, slice(rank, None, world_size), generator, device)
            )
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = run.learning_rate * _get_lr_scale(step, run.steps)
        optimizer.step()
        optimizer.zero_grad()
        is_due = (step + 1) % run.save_every == 0 or step + 1 == run.steps
        if is_due or step % 20 == 0:  # Not on each step, as it waits for the GPU.
            _check_finite([loss, *model.parameters()], f"training diverged by step {step + 1}")
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if run.checkpoint and is_due:
            _save_checkpoint(run.checkpoint, identity, trained, optimizer, task, step + 1)

    with torch.no_grad(), autocast:
        measure = task.evaluate(model.eval(), device)
    if not math.isfinite(measure):
        raise ValueError(f"training diverged: the held-out measure is {measure}. {_ADVICE}")
    return measure


def _are_finite(tensors: Iterable[Tensor]) -> Tensor:
    shards = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    return torch.stack([shard.isfinite().all() for shard in shards]).all()


def _check_finite(tensors: Iterable[Tensor], what: str) -> None:
    """All processes stop together, though each holds only its own loss and shards."""
    finite = _are_finite(tensors).int()
    if dist.is_initialized():
        dist.all_reduce(finite, dist.ReduceOp.MIN)
    if not finite:
        raise ValueError(f"{what}: the loss or a weight is not finite, and is not saved. {_ADVICE}")


def _get_lr_scale(step: int, steps: int) -> float:
    return min(10 * (step + 1) / steps, 1) * (1 + math.cos(math.pi * step / steps)) / 2


def _parallelize(model: Any, run: Run) -> nn.Module:
    if not dist.is_initialized():
        return model
    if run.parallel == "ddp":
        return DistributedDataParallel(model)
    mesh = dist.init_device_mesh(run.device, (dist.get_world_size(),))
    # By block: sharding a single projection would hook it, and a hooked child is not fused.
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def _save_checkpoint(
    path: Path,
    identity: dict[str, Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    task: Task,
    step: int,
) -> None:
    rank, world_size = get_rank_and_world_size()
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights, moments = get_state_dict(model, optimizer, options=options)
    carried = [task.carried] * world_size
    if world_size > 1:
        dist.all_gather_object(carried, task.carried)
    if rank > 0:
        return
    # Written to a temporary file and then renamed, so that an interruption leaves the last checkpoint intact.
    temporary_path = path.with_name(f"{path.name}.partial")
    with temporary_path.open("wb") as file:
        state = {
            "identity": identity,
            "step": step,
            "model": weights,
            "optimizer": moments,
            "carried": carried,
        }
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def _load_checkpoint(path: Path) -> dict[str, Any]:
    format_error = ValueError(f"{path} is not a checkpoint of this script, or is cut short")
    try:
        with zipfile.ZipFile(path) as archive:  # `torch.load` ignores the archive's checksums.
            damaged = archive.testzip()
        state = {} if damaged else torch.load(path, map_location="cpu", weights_only=True)
    except (
        RuntimeError,
        EOFError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
        pickle.UnpicklingError,
    ) as error:
        raise format_error from error
    if damaged:
        raise ValueError(f"{path} is damaged: its entry {damaged} fails its checksum")
    if not isinstance(state, dict) or state.keys() != {"identity", "step", "model", "optimizer", "carried"}:
        raise format_error
    if not _are_finite(state["model"].values()):
        raise ValueError(f"{path} is of a run that diverged: a weight is not finite")
    return state


def _resume_training(
    path: Path | None,
    identity: dict[str, Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    task: Task,
    device: torch.device,
) -> int:
    """The number of steps already taken."""
    if path is None or not path.exists():
        return 0
    state = _load_checkpoint(path)
    saved = {"learning rate": identity["learning rate"]} | state["identity"]  # Version 0.1.0 left it out.
    for name in identity | saved:
        if (actual := saved.get(name)) != (expected := identity.get(name)):
            raise ValueError(f"{path} is of another run: its {name} is {actual!r}, not {expected!r}")
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(full_state_dict=True),
    )
    rank = get_rank_and_world_size()[0]
    if state["carried"][rank] is not None:
        task.carried = [tensor.to(device) for tensor in state["carried"][rank]]
    if rank == 0:
        print(f"Resuming from step {state['step']} of {path}")
    return state["step"]
