"""The docs' examples run, their links resolve, and the performance page matches the results."""

import importlib
import json
import re
import shutil

import pytest
import torch

from environment import ROOT, assert_success, run_python
from sublayers.adapters.fingerprints import verification

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_examples(page):
    return "".join(re.findall(r"```py\w*\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    """A directory in which the names of the examples' pretrained models are paths of tiny ones."""
    transformers, directory = pytest.importorskip("transformers"), tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 384}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    for saved in transformers.LlamaForCausalLM(config), transformers.ByT5Tokenizer():
        for size in ("135M", "1.7B"):
            saved.save_pretrained(directory / f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    config = transformers.GraniteMoeConfig(num_attention_heads=2, **sizes)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(
        directory / "ibm-granite/granite-3.1-1b-a400m-instruct"
    )
    checkpoint = importlib.import_module("checkpoints").write_checkpoint("gpt_oss", directory / "openai")
    checkpoint.quantized.rename(directory / "openai/gpt-oss-20b")
    return directory


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, tiny_models, monkeypatch):
    monkeypatch.chdir(tiny_models)
    names = {"__name__": "example"}
    exec(extract_examples(page), names)
    tensors = [value for value in names.values() if isinstance(value, torch.Tensor)]
    for module in (value for value in names.values() if isinstance(value, torch.nn.Module)):
        tensors += [each.grad if each.grad is not None else each for each in module.parameters()]
    assert tensors
    assert all(tensor.isfinite().all() for tensor in tensors)


def test_named_files_exist():
    """A path in the contributors' pages starts at the repository's root or at the package's."""
    pages = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"`((?:_\w+|triton_kernels|csrc|tests|benchmarks|examples|python)/[\w/.]+)`", pages)
    roots = ROOT, ROOT / "python/sublayers"
    assert len(paths) > 30
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_every_verified_model_is_on_the_page_of_supported_models():
    page = (ROOT / "docs/supported-models.md").read_text()
    model_types = {class_name.split(".")[2] for class_name in verification.load_fingerprints("transformers")}
    assert len(model_types) > 10
    assert [name for name in model_types if f"`{name}`" not in page] == []


@pytest.fixture
def report(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for page in PAGES:
        shutil.copy(page, tmp_path)
    return __import__("report")


def test_generated_tables_are_current(report, tmp_path):
    page = report.render_page(ROOT / "benchmarks/results", tmp_path)
    assert page == (ROOT / "docs/performance.md").read_text()


def test_performance_page_shows_losses(report, tmp_path):
    times = {"eager": 6, "eager-bmm": 4, "sublayers": 2, "sublayers[other]": 0.1, "liger": 1, "copy": 0.5}
    common = {
        "op": "glu",
        "case": "c",
        "direction": "train",
        "spread_ms": 0,
        "peak_bytes": 3e6,
        "floor_ms": 0.4,
    }
    rows = [common | {"implementation": name, "median_ms": time} for name, time in times.items()]
    failure = common | {"implementation": "flex", "error": "no"}
    run = {
        "format_version": 1,
        "environment": {"gpu": "G", "torch": "2"},
        "rows": rows,
        "unmeasured": [failure],
    }
    (tmp_path / "g").mkdir()
    (tmp_path / "g/bench-glu.json").write_text(json.dumps(run))
    text = report.format_timings(tmp_path, tmp_path)
    assert "| 2.00x (eager-bmm) | **0.50x** (liger) | 0.25x (copy) | 5.00x | 3 / 3 |" in text
    assert "Failed: glu c train flex." in text
    assert (tmp_path / "plots/g.png").stat().st_size > 1000


@pytest.mark.full
def test_benchmarking_page_has_a_row_for_each_host_time():
    printed = assert_success(run_python("benchmarks/host_time.py", "--runs", 1)).splitlines()[1:]
    section = (ROOT / "docs/benchmarking.md").read_text().split("## Host time")[1]
    listed = re.findall(r"^\| `?([\w ]+)`? \| \d+ \|", section.lower(), re.MULTILINE)
    assert [line.rsplit(maxsplit=6)[0].lower() for line in printed] == listed
