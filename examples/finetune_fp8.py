"""Fine-tune a language model with LoRA, in bfloat16 and with FP8 feed-forwards, and compare held-out losses.

    python examples/finetune_fp8.py [--model NAME_OR_DIRECTORY] [--precisions bfloat16 fp8] [--seeds 0 1]

The text is Python's reference manual, whose last tenth is held out. A seed sets the adapters' initial values
and the order of the batches. The "torch" backend is forced, so that every feed-forward runs in FP8, however
small it is. A CPU emulates the FP8 products.
"""

import argparse
import functools
import warnings
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch import Tensor
from training import get_default_text, parse_positive

import sublayers
from sublayers._ops.fp8 import recipe

PRECISIONS = {"bfloat16": None, "fp8": "fp8"}  # the argument of `patch` for each
LORA_RANK, LEARNING_RATE, WARMUP_STEPS = 8, 5e-4, 10
NUM_EVAL_WINDOWS, EVAL_BATCH_SIZE = 32, 8


def upcast_cpu_matmuls(library: torch.library.Library) -> None:
    """While `library` exists, compute bfloat16 matmuls in float32 with one rounding, as a GPU does.

    PyTorch's own are far slower on a CPU without bfloat16 instructions.
    """

    def run_matmul(kernel: Any, keys: Any, *args: Tensor, **kwargs: Any) -> Tensor:
        if args[0].dtype != torch.bfloat16:
            return kernel.call_boxed(keys, *args, **kwargs)
        return kernel.call_boxed(keys, *(tensor.float() for tensor in args), **kwargs).bfloat16()

    def run_in_place(out: Tensor, *args: Tensor, **kwargs: Any) -> Tensor:
        return out.copy_(torch.addmm(out, *args, **kwargs))

    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for name in ("mm", "addmm", "bmm"):
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(
                name, functools.partial(run_matmul, kernel), "CPU", with_keyset=True, allow_override=True
            )
        library.impl("addmm_", run_in_place, "CPU", allow_override=True)


def load_windows(options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """The training windows, and `NUM_EVAL_WINDOWS` held-out ones at even intervals."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(get_default_text(), verbose=False).input_ids, device=options.device)
    if not 2 <= options.context <= len(tokens) // 10:
        raise ValueError(f"--context must be from 2 to {len(tokens) // 10}, got {options.context}")
    windows = tokens.unfold(0, options.context, options.context)
    training, held_out = windows.tensor_split([len(windows) - len(windows) // 10])
    return training, held_out[:: max(len(held_out) // NUM_EVAL_WINDOWS, 1)][:NUM_EVAL_WINDOWS]


def load_model(options: argparse.Namespace, seed: int) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16, attn_implementation="eager", use_cache=False
    )
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    return peft.get_peft_model(model, config).to(options.device)


@torch.no_grad()
def compute_loss(model: Any, windows: Tensor, precision: str) -> float:
    sublayers.patch(model.eval(), precision=PRECISIONS[precision])
    losses = [model(batch, labels=batch).loss * len(batch) for batch in windows.split(EVAL_BATCH_SIZE)]
    return float(sum(losses) / len(windows))


def train_adapters(
    model: Any, windows: Tensor, options: argparse.Namespace, precision: str, seed: int
) -> int:
    """Returns the count of FP8 products."""
    sublayers.patch(model.train(), precision=PRECISIONS[precision])
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], LEARNING_RATE, fused=True
    )
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, WARMUP_STEPS, options.steps)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))
    indices = order[torch.arange(options.steps * options.batch_size) % len(order)]
    product_count, scaled_mm = 0, recipe.scaled_mm

    def count_product(*args: Any) -> Tensor:
        nonlocal product_count
        product_count += 1
        return scaled_mm(*args)

    for batch in windows[indices].split(options.batch_size):
        with mock.patch.object(recipe, "scaled_mm", count_product):
            model(batch, labels=batch).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return product_count


def compare_precisions(options: argparse.Namespace) -> None:
    training, held_out = load_windows(options)
    for precision in options.precisions:
        loss = compute_loss(load_model(options, 0), held_out, precision)
        print(f"untuned: held-out loss {loss:.4f} in {precision}", flush=True)
        for seed in options.seeds:
            model = load_model(options, seed)
            product_count = train_adapters(model, training, options, precision, seed)
            losses = ", ".join(
                f"{compute_loss(model, held_out, name):.4f} in {name}"
                for name in dict.fromkeys(("bfloat16", precision))
            )
            print(
                f"{precision}, seed {seed}: {product_count} FP8 products, held-out loss {losses}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on huggingface.co, or a directory",
    )
    add("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--steps", type=parse_positive, default=200)
    add("--batch-size", type=parse_positive, default=1)
    add("--context", type=parse_positive, default=96, help="tokens in a window")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    library = torch.library.Library("aten", "IMPL")
    upcast_cpu_matmuls(library)
    try:
        with sublayers.use_backend("torch"):
            compare_precisions(options)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
