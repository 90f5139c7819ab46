"""Makes a model and a step for it from a name or directory of transformers or timm."""

import importlib
import importlib.util
import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..bench.memory import get_total_bytes, is_out_of_memory
from ..options import UsageError


@dataclass(frozen=True)
class Request:
    name: str
    device: torch.device
    dtype: torch.dtype
    batch: int | None
    length: int | None
    lora: int | None
    checkpointing: bool
    new_tokens: int | None  # None to train
    random_weights: bool
    ragged: bool


class Workload(NamedTuple):
    model: nn.Module
    step: Callable[[nn.Module], Tensor]
    shape: tuple[int, ...]  # of the input


def import_library(name: str, purpose: str) -> Any:
    if importlib.util.find_spec(name) is None:
        raise UsageError(f"{purpose} needs {name}: pip install {name}")
    module = importlib.import_module(name)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it reports each retry
    return module


def get_first_line(error: Exception | str) -> str:
    """With the next one, if it only introduces that."""
    text = re.sub(r":\s*\n\s*", ": ", str(error).strip())
    return next(iter(text.splitlines()), type(error).__name__)


def make_load_error(request: Request, what: str, error: Exception | str) -> UsageError:
    hint = " (--random-weights needs none)" if what == "weights" else ""
    return UsageError(f"cannot load the {what} of {request.name!r}: {get_first_line(error)}{hint}")


def check_memory(request: Request, meta_model: nn.Module, activations: int = 0) -> None:
    """Reject a model that cannot fit, before fetching it. `activations` is a lower bound, in elements."""
    num_parameters = sum(parameter.numel() for parameter in meta_model.parameters())
    weights = num_parameters * request.dtype.itemsize
    gradients = 0 if request.lora or request.new_tokens else weights
    # The CPU holds `compare`'s copy of the weights, and the gradients of both models.
    min_bytes = {torch.device("cpu"): weights + 2 * gradients}
    min_bytes[request.device] = (
        min_bytes.get(request.device, 0) + weights + gradients + activations * request.dtype.itemsize
    )
    for device, num_bytes in min_bytes.items():
        if num_bytes > get_total_bytes(device):
            raise UsageError(
                f"{request.name!r} is too large: with {num_parameters / 1e9:.2f} billion parameters "
                f"and this batch it needs {num_bytes / 2**30:,.0f} GiB or more on {device}, "
                f"which has {get_total_bytes(device) / 2**30:.0f}"
            )


def add_lora(model: nn.Module, rank: int | None) -> nn.Module:
    if rank is None:
        return model
    peft = import_library("peft", "--lora")
    # Adapters that start at zero would leave half of the gradients zero too.
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def apply_liger(model: Any) -> None:
    """Apply Liger Kernel as transformers' `Trainer` does, which ignores a model that Liger does not know."""
    if importlib.util.find_spec("liger_kernel") is None:
        raise UsageError("--liger needs liger-kernel: pip install liger-kernel")
    liger = importlib.import_module("liger_kernel.transformers.monkey_patch")
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if getattr(getattr(model, "config", None), "model_type", None) not in liger.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise UsageError(f"--liger is not supported by {type(model).__name__}")
    liger._apply_liger_kernel_to_instance(model=model)


def make_training_step(
    request: Request, inputs: dict[str, Tensor], call: Callable[..., tuple[Tensor, Tensor | None]]
) -> Callable[[nn.Module], Tensor]:
    """Forward and backward. `call(model, **inputs)` gives the output, and the model's loss if any."""

    def step(model: nn.Module) -> Tensor:
        # Models checkpoint only in training, so the step in eval mode might not fit with the whole batch.
        rows = slice(1 if request.checkpointing and not model.training else None)
        output, loss = call(model, **{name: tensor[rows] for name, tensor in inputs.items()})
        if loss is None:
            loss = -output.float().log_softmax(-1)[..., 0].mean()
        # The output shows a difference that the loss averages out.
        result = loss if model.training else output
        del output
        loss.backward()
        return result

    return step


def report_first_step_error(
    request: Request, step: Callable[[nn.Module], Tensor]
) -> Callable[[nn.Module], Tensor]:
    """The first step is the original's, so its error is due to the input. Later ones keep their traceback."""
    is_first = True

    def run_step(model: nn.Module) -> Tensor:
        nonlocal is_first
        try:
            return step(model)
        except Exception as error:  # a config may hold values that only forward rejects
            if not is_first or is_out_of_memory(error):
                raise
            reason = f"{type(error).__name__}: {get_first_line(error)}"
            raise UsageError(f"{request.name!r} fails without patch, so check its config: {reason}") from None
        finally:
            is_first = False

    return run_step


def get_timm_name(name: str) -> str | None:
    """What `timm.create_model` calls the model, or None if it is not timm's."""
    if (config := Path(name, "config.json")).is_file():
        try:
            keys = json.loads(config.read_text("utf-8"))
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {str(config)!r} as JSON in UTF-8: {error}") from None
        is_timm = isinstance(keys, dict) and "architecture" in keys and "model_type" not in keys
        return f"local-dir:{name}" if is_timm else None
    bare_name = name.removeprefix("timm/")
    if (
        "/" not in bare_name
        and importlib.util.find_spec("timm")
        and import_library("timm", name).is_model(bare_name)
    ):
        return bare_name
    return (
        f"hf-hub:{name}" if bare_name != name else name if name.startswith(("hf-hub:", "hf_hub:")) else None
    )
