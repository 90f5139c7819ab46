"""Patch a pretrained language model; train, train with checkpointing and generate beside the original.

    python examples/demo.py [--model NAME_OR_DIRECTORY] [--text TEXT] [--dtype DTYPE]

Without a GPU the same Triton kernels run in Triton's interpreter, on a short text.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

# Triton reads TRITON_INTERPRET when it is imported, which torch may do, so a child process looks
# for the GPU.
# ruff: noqa: E402
HAS_GPU = "import torch; assert torch.cuda.get_device_capability() >= (8, 0)"
INTERPRET = (
    os.environ.get("TRITON_INTERPRET") == "1"
    or subprocess.run([sys.executable, "-c", HAS_GPU], capture_output=True, check=False).returncode != 0
)
if INTERPRET:
    os.environ["TRITON_INTERPRET"] = "1"

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import sublayers
from sublayers._tools.bench.memory import measure_peak_bytes

try:
    import transformers
    from tqdm import tqdm
except ModuleNotFoundError as missing:
    sys.exit(f"The demo needs {missing.name}. Install it with: pip install '.[demo]'")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Charles Darwin, On the Origin of Species (1859).
DEFAULT_TEXT = (
    "There is grandeur in this view of life, with its several powers, having been originally "
    "breathed into a few forms or into one; and that, whilst this planet has gone cycling on "
    "according to the fixed law of gravity, from so simple a beginning endless forms most "
    "beautiful and most wonderful have been, and are being, evolved."
)
INTERPRETER_TOKENS = 32
GPU_BATCH, GPU_TOKENS = 8, 512
PROMPT_TOKENS, NEW_TOKENS = 8, 3 if INTERPRET else 32


@dataclass
class Outcome:
    """What one task gave, and what it took."""

    logits: Tensor
    gradients: dict[str, Tensor] = field(default_factory=dict)
    metrics: dict[str, str] = field(default_factory=dict)


Task = Callable[[Any, Tensor], Outcome]


class MatmulCounter(TorchDispatchMode):
    """Counts matmuls, those inside a fused feed-forward included."""

    num_matmuls = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            self.num_matmuls += 1
        elif op.namespace == "sublayers" and name.startswith("glu_ffn"):
            x, weights = args[0], [weight for weight in args[1:4] if weight is not None]
            mean_flops = 2 * x[..., 0].numel() * sum(weight.numel() for weight in weights) / len(weights)
            self.num_matmuls += round(flop_registry[op.overloadpacket](*args, out_val=result) / mean_flops)
        return result


def load_model(name: str, dtype: torch.dtype) -> tuple[Any, transformers.PreTrainedTokenizerBase]:
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        loader: type = transformers.AutoModelForMaskedLM
        if config.is_encoder_decoder:
            loader = transformers.AutoModelForSeq2SeqLM
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loader = transformers.AutoModelForCausalLM
        model = loader.from_pretrained(name, dtype=dtype)  # type: ignore[attr-defined]
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(
            f"Could not load {name!r}. --model takes a language model's name on huggingface.co, "
            f"such as {DEFAULT_MODEL}, or a directory.\n{str(error).strip().splitlines()[0]}"
        )
    return model, tokenizer


def make_batch(tokenizer: transformers.PreTrainedTokenizerBase, text: str) -> Tensor:
    tokens = torch.tensor(tokenizer(text)["input_ids"])
    if len(tokens) < 2:
        sys.exit(f"--text must have at least 2 tokens, got {len(tokens)}")
    if INTERPRET:
        return tokens[None, :INTERPRETER_TOKENS]
    # The text is repeated to fill a batch large enough to time.
    positions = torch.arange(GPU_BATCH * GPU_TOKENS) % len(tokens)
    return tokens[positions].view(GPU_BATCH, GPU_TOKENS)


def train(model: Any, tokens: Tensor) -> Outcome:
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    saved: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        output = model(input_ids=tokens, labels=tokens)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    metrics = {
        "Loss": f"{output.loss.item():.6f}",
        "Activation memory": format_mebibytes(sum(saved.values())),
    }
    return Outcome(output.logits.detach(), gradients, metrics)


def train_with_checkpointing(model: Any, tokens: Tensor) -> Outcome:
    # transformers 5.27 deprecates the only names that 5.17 has.
    prefix = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    getattr(model, f"{prefix}_checkpointing_enable")({"use_reentrant": False})
    # A layer checkpoints in training mode only. Its children stay in eval mode, and so drop nothing.
    for module in model.modules():
        module.training = isinstance(module, transformers.GradientCheckpointingLayer)
    model.config.use_cache = False
    try:
        return train(model, tokens)
    finally:
        getattr(model.eval(), f"{prefix}_checkpointing_disable")()


def generate(model: Any, tokens: Tensor) -> Outcome:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    returns = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(tokens[:1, :PROMPT_TOKENS], do_sample=False, use_cache=True, **lengths, **returns)
    # Later logits would also differ by any token at which the two models diverge.
    return Outcome(output.logits[0], metrics={"Last tokens": str(output.sequences[0, -3:].tolist())})


def measure_task(task: Task, model: nn.Module, tokens: Tensor) -> Outcome:
    outcomes, counter = [], MatmulCounter()
    milliseconds = None if INTERPRET else measure_ms(lambda: task(model, tokens))
    with counter:
        peak = measure_peak_bytes(lambda: outcomes.append(task(model, tokens)), tokens.device)
    (outcome,) = outcomes
    outcome.metrics |= {"Peak memory": format_mebibytes(peak), "Matrix products": str(counter.num_matmuls)}
    if milliseconds is not None:
        outcome.metrics["Time"] = f"{milliseconds:.1f} ms"
    return outcome


def format_mebibytes(count: int) -> str:
    return f"{count / 2**20:.2f} MiB"


@contextlib.contextmanager
def show_progress(model: nn.Module, names: list[str]) -> Iterator[None]:
    """Advance as each named module is called."""
    with tqdm(unit=" fused layers", leave=False) as bar, contextlib.ExitStack() as hooks:

        def advance(*_: object) -> None:
            bar.update()

        for name in names if INTERPRET else ():
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(advance))
        yield


def measure_ms(step: Callable[[], object]) -> float:
    from torch.utils.benchmark import Timer  # Without a GPU its import prints a warning.

    timer = Timer("step()", globals={"step": step})
    timer.timeit(3)
    return float(timer.blocked_autorange(min_run_time=3).median * 1e3)


def compute_relative_difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The norm of the difference over the norm of `expected`, all tensors taken together."""
    pairs = zip(actual, expected, strict=True)
    error = torch.stack([(a.float() - e.float()).square().sum() for a, e in pairs]).sum()
    size = torch.stack([e.float().square().sum() for e in expected]).sum()
    return (error / size).sqrt().item()


def print_comparison(title: str, eager: Outcome, fused: Outcome) -> None:
    print(f"{title:<32}{'original':>22}{'patched':>22}")
    for name, value in eager.metrics.items():
        print(f"  {name:<30}{value:>22}{fused.metrics[name]:>22}")
    logits = compute_relative_difference([fused.logits], [eager.logits])
    largest = (fused.logits.float() - eager.logits.float()).abs().max().item()
    print(f"  Logits: relative difference {logits:.1e}, largest absolute {largest:.1e}")
    if eager.gradients:
        gradients = compute_relative_difference(
            [fused.gradients[name] for name in eager.gradients], list(eager.gradients.values())
        )
        print(f"  Gradients: relative difference {gradients:.1e}, {len(eager.gradients)} tensors")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a directory")
    parser.add_argument("--text", default=DEFAULT_TEXT, help="the text to train on")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32" if INTERPRET else "bfloat16",
        help="default: bfloat16 on a GPU, float32 in the interpreter",
    )
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    device = "cpu" if INTERPRET else "cuda"

    model, tokenizer = load_model(args.model, dtype)
    model.to(device).eval()  # Dropout would make the two runs differ.
    tokens = make_batch(tokenizer, args.text).to(device)
    print(f"{args.model} in {args.dtype}, {tokens.shape[0]} x {tokens.shape[1]} tokens")
    if INTERPRET:
        print("No GPU in use: the Triton kernels run in the interpreter, which is slow. No timing.")
    else:
        print(f"Running on {torch.cuda.get_device_name()}")

    report = sublayers.patch(model)
    print(f"\n{report}\n", flush=True)
    if not report.patched:
        sys.exit(f"{args.model} has nothing to patch. Try a gated model, such as {DEFAULT_MODEL}.")
    tasks: dict[str, Task] = {"A training step": train}
    if model.supports_gradient_checkpointing:
        tasks["The same with checkpointing"] = train_with_checkpointing
    if model.can_generate():
        tasks[f"Generating {NEW_TOKENS} tokens"] = generate
    for title, task in tasks.items():
        sublayers.patch(model)
        backend = sublayers.use_backend("triton") if INTERPRET else contextlib.nullcontext()
        with backend, show_progress(model, report.patched):
            fused = measure_task(task, model, tokens)
        sublayers.unpatch(model)
        print_comparison(title, measure_task(task, model, tokens), fused)
    print(f"For scale, one rounding in {args.dtype} is up to {torch.finfo(dtype).eps / 2:.1e}.")


if __name__ == "__main__":
    main()
