"""`sublayers compare` on a model for each use case, at its real width, with random weights."""

import argparse
import contextlib
import functools
import importlib.util
import io
import json
import sys
import tempfile
from pathlib import Path

import gpu_lock
from sublayers._tools import workers
from sublayers._tools.bench import results, transformers_models
from sublayers._tools.bench.results import Row
from sublayers._tools.bench.transformers_models import make_config
from sublayers._tools.cli import compare
from sublayers._tools.cli.info import get_default_device, get_environment
from sublayers._tools.cli.output import Output

# A config of transformers, or a name of timm.
MODELS: dict[str, Row | str] = {
    "Llama-3-8B, 4 layers": transformers_models.LLAMA,
    "SmolLM2-135M": transformers_models.SMOLLM,
    "Qwen3-30B-A3B, 4 layers": transformers_models.QWEN3_MOE,
    "DeBERTa-v3-base": transformers_models.DEBERTA,
    "flan-T5-base": transformers_models.FLAN_T5,
    "w2v-BERT, 12 layers": make_config("wav2vec2-bert", 1024, 4096, 12, 16, vocab_size=32, layerdrop=0.0),
    "Mixer-B/16": "mixer_b16_224",
    "gMLP-S": "gmlp_s16_224",
    "tiny Llama": make_config("llama", 128, 256, 2, 4, vocab_size=256),
}
_TEXTS = "--batch 4 --length 2048"
RUNS = [
    ("DeBERTa-v3-base", "--batch 4 --length 2048"),
    ("DeBERTa-v3-base", "--batch 32 --length 512"),
    ("flan-T5-base", "--batch 4 --length 2048"),
    ("flan-T5-base", "--batch 16 --length 512"),
    ("w2v-BERT, 12 layers", "--batch 8 --length 1500"),
    *(("Qwen3-30B-A3B, 4 layers", flags) for flags in (_TEXTS, "--generate --length 128")),
    *(("Llama-3-8B, 4 layers", f"{_TEXTS} {flags}") for flags in ("", "--checkpointing", "--lora 16")),
    *(("Llama-3-8B, 4 layers", f"{_TEXTS} --precision fp8 {flags}") for flags in ("", "--lora 16")),
    ("Llama-3-8B, 4 layers", "--generate --length 128"),
    *(("SmolLM2-135M", f"--batch 16 --length 2048 {flags}") for flags in ("", "--lora 16")),
    ("Mixer-B/16", "--batch 256"),
    ("gMLP-S", "--batch 256"),
]
CPU_RUNS = [("tiny Llama", flags) for flags in ("", "--checkpointing", "--generate --new-tokens 4")]


def measure_model(lock: Path, lock_timeout: float | None, run: tuple[str, str]) -> Row:
    name, flags = run
    try:
        with tempfile.TemporaryDirectory() as directory:
            output, parser = Path(directory, "result.json"), argparse.ArgumentParser()
            compare.add_arguments(parser)
            argv = (
                _prepare_source(MODELS[name], directory),
                "--random-weights",
                "--json",
                str(output),
                *flags.split(),
            )
            with gpu_lock.get_gpu_lock(lock, lock_timeout).hold(), contextlib.redirect_stdout(io.StringIO()):
                compare.run(parser.parse_args(argv))
            result = json.loads(output.read_bytes())
    except Exception as error:  # one model's failure must not hide the others' results
        return _make_error_row(run, f"{type(error).__name__}: {error}"[:1000])
    del result["environment"]
    return result | {"model": name, "routes": sorted({*result["routes"].values()})}


def _prepare_source(model: Row | str, directory: str) -> str:
    """What `compare` loads. The imports take seconds, and so come before the lock."""
    importlib.import_module("peft" if importlib.util.find_spec("peft") else "transformers")
    if isinstance(model, str):
        importlib.import_module("timm")
        return model
    transformers = importlib.import_module("transformers")
    Path(directory, "config.json").write_text(json.dumps(model))
    transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[model["model_type"]]]
    return directory


def _make_error_row(run: tuple[str, str], error: str) -> Row:
    names = {"op": "compare", "case": run[0], "direction": run[1], "implementation": "sublayers"}
    return names | {"error": error}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True, help="rewritten after each model")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--lock-timeout", type=float, help="seconds for which one process may hold the GPU")
    options = parser.parse_args()
    runs, environment, completed = (
        RUNS if get_default_device().type == "cuda" else CPU_RUNS,
        get_environment(),
        {},
    )
    with gpu_lock.create_lock_file() as lock:
        work = functools.partial(measure_model, lock, options.lock_timeout)
        for run, result in workers.run_tasks(
            work, runs, options.jobs, needs_restart=lambda result: "error" in result
        ):
            completed[run] = result or _make_error_row(run, "its process died")
            ordered = [completed[each] for each in runs if each in completed]
            document = results.make_document(environment, [each for each in ordered if "error" in each])
            document["comparisons"] = [each for each in ordered if "error" not in each]
            Output("--json", str(options.json)).write_json(document)
            print(*run, completed[run].get("error", ""), flush=True)
    return int(any("error" in result for result in completed.values()))


if __name__ == "__main__":
    sys.exit(main())
