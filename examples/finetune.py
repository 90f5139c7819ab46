"""Fine-tune a pretrained language model with transformers' Trainer. `patch` is the only change.

    python examples/finetune.py [FILE] [--model NAME_OR_DIRECTORY] [--steps 20] [--output DIRECTORY]
                                [--lora RANK] [--load-in-4bit | --quantized] [--chunk-tokens N] [--liger]

The last tenth of the text is held out. `--no-patch` runs the same training on the original model.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from training import get_default_text, parse_positive

import sublayers

MAX_EVAL_WINDOWS = 16  # windows


def load_quantized_model(options: argparse.Namespace) -> Any:
    from sublayers.transformers import get_peft_model, load_quantized

    device_map = "auto" if torch.cuda.is_available() else None
    model = load_quantized(transformers.AutoModelForCausalLM, options.model, device_map=device_map)
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    config = make_lora_config(
        options.lora,
        target_parameters=["experts.gate_up_proj", "experts.down_proj"] if has_experts else None,
        # peft has no LoRA for the grouped `o_a_proj`, and the indexer gets no gradient.
        exclude_modules=r".*\.(o_a_proj|indexer\..*)" if model.config.model_type == "deepseek_v4" else None,
    )
    return get_peft_model(model, config)


def make_lora_config(rank: int, **targets: Any) -> Any:
    import peft

    torch.manual_seed(0)  # so that runs with and without --no-patch start from the same adapters
    return peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM", **targets
    )


def load_model(options: argparse.Namespace) -> Any:
    if options.quantized:
        return load_quantized_model(options)
    loading: dict[str, Any] = {}
    if options.load_in_4bit:
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, **loading)
    if options.lora is None:
        return model
    import peft

    return peft.get_peft_model(model, make_lora_config(options.lora))


def finetune(options: argparse.Namespace, output_directory: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = get_default_text() if options.file is None else options.file.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < (min_length := 10 * options.context):
        raise ValueError(
            f"the text must have at least {min_length} tokens for this --context, got {len(tokens)}"
        )
    windows = [
        {"input_ids": row, "labels": row} for row in tokens.unfold(0, options.context, options.context)
    ]
    num_held_out = len(windows) // 10

    model = load_model(options)
    if options.patch:
        print(sublayers.patch(model, chunk_tokens=options.chunk_tokens))

    on_gpu = torch.cuda.is_available()
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=1e-4 if options.lora is None else 5e-4,
        bf16=on_gpu and torch.cuda.is_bf16_supported(),
        dataloader_pin_memory=on_gpu,
        logging_steps=max(options.steps // 10, 1),
        save_strategy="no",
        use_liger_kernel=options.liger,
        gradient_checkpointing=options.quantized,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=windows[:-num_held_out],
        eval_dataset=windows[-num_held_out:][:MAX_EVAL_WINDOWS],
        processing_class=tokenizer,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"held-out loss: {before:.4f} before, {after:.4f} after")
    if not math.isfinite(after):
        raise ValueError("the held-out loss is not finite, so the model is not saved")
    if options.output:
        trainer.save_model(options.output)  # It loads without sublayers.


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="UTF-8 text (default: Python's reference manual)")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on huggingface.co, or a directory",
    )
    add("--steps", type=parse_positive, default=20)
    add("--batch-size", type=parse_positive, default=4)
    add("--context", type=parse_positive, default=128, help="tokens in a window")
    add("--output", metavar="DIRECTORY", help="save the model here, or with --lora its adapters")
    add("--lora", type=parse_positive, metavar="RANK", help="train only adapters, on every linear layer")
    add("--load-in-4bit", action="store_true", help="quantise the frozen weights; needs --lora")
    add("--quantized", action="store_true", help="keep an FP8 or MXFP4 checkpoint packed; needs --lora")
    add(
        "--chunk-tokens", type=parse_positive, metavar="N", help="hold the hidden layer of N tokens at a time"
    )
    add("--liger", action="store_true", help="use Liger Kernel's loss, norms and rotary embedding too")
    add("--no-patch", dest="patch", action="store_false")
    options = parser.parse_args()
    if options.context < 2:
        parser.error("--context must be at least 2, got 1")
    if options.load_in_4bit and options.lora is None:
        parser.error("--load-in-4bit needs --lora, since 4-bit weights cannot be trained")
    if options.quantized and (options.lora is None or options.load_in_4bit):
        parser.error("--quantized needs --lora and excludes --load-in-4bit, since the weights stay as stored")
    if options.chunk_tokens and not options.patch:
        parser.error("--chunk-tokens is an option of patch, so it cannot go with --no-patch")
    if options.liger and not torch.cuda.is_available():
        parser.error("--liger needs a GPU, since Liger's kernels do not run on a CPU")
    try:
        if options.output:  # Before training, so that a bad directory loses nothing.
            Path(options.output).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as output_directory:
            finetune(options, output_directory)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
