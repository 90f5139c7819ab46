"""Microseconds of CPU time that the host spends on a call and on a training step, beside eager PyTorch.

The tensors are tiny, so that host overhead dominates. Without a GPU, Triton's own launcher runs over the stub
driver. "New" has sizes that have not been seen, though its kernels are compiled. A model's row has 6 layers,
and is the median over steps whose length, or whose cache, grows by one token each. Patched modules run their
original forward at these sizes; with SUBLAYERS_BACKEND=triton they show the cost of the fused path.
"""

import argparse
import contextlib
import copy
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it when it is imported

import torch
from torch import Tensor, nn

import stub_driver
import sublayers
from sublayers._runtime.launch import plan_cache
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.registry import OPINFOS

# The shapes of each function's leading arguments.
SHAPES: dict[str, list[tuple[int, ...]]] = {
    "glu": [(2, 32), (2, 32)],
    "glu_packed": [(2, 64)],
    "glu_ffn": [(1, 2, 16), (32, 16), (32, 16), (16, 32)],
    "glu_ffn_packed": [(1, 2, 16), (64, 16), (16, 32)],
    "token_matmul": [(1, 8, 16), (8, 8), (8,)],
    "token_mlp": [(1, 8, 16), (8, 8), (8,), (8, 8), (8,)],
    "spatial_gate": [(1, 8, 32), (8, 8), (8,)],
    "rel_attention": [(1, 1, 4, 16)] * 3 + [(1, 7, 16), (1, 16), (1, 16)],
}
LLAMA = "patched Llama"
# Each model's type in transformers, and whether it decodes.
MODELS = {
    "DeBERTa": ("deberta-v2", False),
    "MPNet": ("mpnet", False),
    "ModernBERT": ("modernbert", False),
    "XLNet decoding": ("xlnet", True),
    "Llama decoding": ("llama", True),
}
CONFIGS: dict[str, dict[str, Any]] = {
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
    "modernbert": dict.fromkeys(f"{token}_token_id" for token in ("pad", "bos", "eos", "cls", "sep")),
    "xlnet": {"d_head": 16, "d_inner": 32, "attn_type": "uni"},
}
LENGTHS = range(3, 15)
COLUMNS = ("call", "eager", "new", "step", "eager", "new")


class Row(NamedTuple):
    name: str
    fused: Callable[[], Tensor]
    eager: Callable[[], Tensor]
    leaves: list[Tensor]


def make_row(name: str, factory: TensorFactory) -> Row:
    if name == LLAMA:
        return make_llama_row(factory)
    tensors = [factory.normal(*shape).requires_grad_() for shape in SHAPES[name]]
    fused, eager = OPINFOS[name].function, OPINFOS[name].reference
    return Row(name, functools.partial(fused, *tensors), functools.partial(eager, *tensors), tensors)


def make_llama_row(factory: TensorFactory) -> Row:
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    config = LlamaConfig(hidden_size=16, intermediate_size=32, num_attention_heads=1)
    eager, x = LlamaMLP(config).to(factory.device, factory.dtype), factory.normal(1, 2, 16).requires_grad_()
    sublayers.patch(fused := copy.deepcopy(eager))
    leaves = [x, *fused.parameters(), *eager.parameters()]
    return Row(LLAMA, functools.partial(fused, x), functools.partial(eager, x), leaves)


def measure_row(row: Row, runs: int) -> list[float]:
    """The minimum microseconds for each of COLUMNS. Fused and eager calls alternate, to share any load."""
    grad = torch.ones_like(row.eager())
    clock_seconds = min(-time.process_time() + time.process_time() for _ in range(100))  # a system call

    def time_call(function: Callable[[], Tensor], is_training: bool, new: bool = False) -> float:
        for leaf in row.leaves:
            leaf.grad = None
        if new:
            plan_cache.clear()
        with torch.set_grad_enabled(is_training):
            start = time.process_time()
            output = function()
            if is_training:
                output.backward(grad)
            return 1e6 * (time.process_time() - start - clock_seconds)

    times: list[float] = []
    for is_training in (False, True):
        warm = [(time_call(row.fused, is_training), time_call(row.eager, is_training)) for _ in range(runs)]
        times += map(min, zip(*warm, strict=True))
        with enable_memory_checks() as launches:
            time_call(row.fused, is_training)
        if not launches and row.name in SHAPES:
            sys.exit(f"{row.name} launched no kernel, so its time would be PyTorch's")
        times.append(min(time_call(row.fused, is_training, new=True) for _ in range(runs // 10 + 1)))
    return times


def measure_model(name: str, device: torch.device, runs: int) -> list[float]:
    """The microseconds for each of COLUMNS. A model that decodes has no training step."""
    import transformers

    model_type, is_decoding = MODELS[name]
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 6}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=8, **sizes, **CONFIGS.get(model_type, {})
    )
    eager = transformers.AutoModel.from_config(config).to(device)
    sublayers.patch(fused := copy.deepcopy(eager))
    cache_name, use_cache = (
        ("mems", "use_mems") if model_type == "xlnet" else ("past_key_values", "use_cache")
    )

    def time_steps(model: nn.Module, is_training: bool, new: bool = False) -> list[float]:
        times: list[float] = []
        cache: Any = None
        if new:
            plan_cache.clear()
        for length in LENGTHS:
            ids = torch.ones((2, 1 if is_decoding else length), dtype=torch.long, device=device)
            options = {cache_name: cache, use_cache: True} if is_decoding else {"attention_mask": ids}
            model.train(is_training).zero_grad()
            with torch.set_grad_enabled(is_training):
                start = time.process_time()
                output = model(ids, **options)
                if is_training:
                    output[0].sum().backward()
                times.append(1e6 * (time.process_time() - start))
            cache = output.get(cache_name)
        return times

    times: list[float] = []
    for is_training in (False,) if is_decoding else (False, True):
        time_steps(fused, is_training)
        variants = (fused, False), (eager, False), (fused, True)
        sweeps = [[time_steps(model, is_training, new) for model, new in variants] for _ in range(runs)]
        times += [statistics.median(map(min, zip(*each, strict=True))) for each in zip(*sweeps, strict=True)]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", action="append", choices=[*SHAPES, LLAMA, *MODELS], help="may be repeated")
    parser.add_argument("--models", action="store_true", help="time whole models instead of functions")
    parser.add_argument("--runs", type=int, default=2000, help="of each warm call; a model has 1/100 as many")
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    factory = TensorFactory(torch.bfloat16, "cuda" if on_gpu else "cpu")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the stub leaves results unwritten, and a CPU is slow on such values
    print(f"{'':<16}", *(f"{column:>7}" for column in COLUMNS))
    with contextlib.nullcontext() if on_gpu else stub_driver.activate(assemble=False):
        for name in options.row or (MODELS if options.models else [*SHAPES, LLAMA]):
            if name in MODELS:
                times = measure_model(name, factory.device, options.runs // 100 + 1)
            else:
                times = measure_row(make_row(name, factory), options.runs)
            print(f"{name:<16}", *(f"{each:>7.0f}" for each in times), flush=True)


if __name__ == "__main__":
    main()
