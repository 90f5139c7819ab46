"""PEFT, Accelerate, and transformers' Trainer and `generate`, against the unpatched model."""

import copy
import re

import pytest
import torch

import environment
import sublayers
from environment import DEVICE
from patching import patch_copy, randomize_parameters
from stacks import (
    MODEL_CASES,
    assert_close,
    assert_same_step,
    build_llama,
    expect_kernels,
    make_batch,
    parametrize_cases,
    parametrize_tested_backend,
    use_pytorch,
    use_tested_backend,
)

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(1, 32, (8, 6), generator=torch.Generator().manual_seed(0))


def add_lora(model, targets, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@parametrize_cases({name: case for name, case in MODEL_CASES.items() if case.linears})
@parametrize_tested_backend
def test_lora_before_and_after_patch(case):
    after, original = (add_lora(model, case.linears, use_dora=True) for model in case.build_pair())
    before = copy.deepcopy(original)
    sublayers.patch(before)
    for model in (before, after):
        assert_same_step(model, original, make_batch(1))
    with after.disable_adapter():
        with expect_kernels():
            output = after(make_batch(1))
        with use_pytorch():
            assert_close(output, case.build_original()(make_batch(1)))


@parametrize_tested_backend
def test_peft_trains_its_own_copy_of_a_patched_module():
    models = MODEL_CASES["llama"].build_pair()
    model, original = (add_lora(model_copy, ["q_proj"], modules_to_save=["mlp"]) for model_copy in models)
    assert_same_step(model, original, make_batch())


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
@parametrize_tested_backend
def test_trainer_with_checkpointing_accumulation_and_resuming(lora, tmp_path):
    def train(model, directory, **options):
        model = add_lora(model, ["up_proj"], task_type="CAUSAL_LM") if lora else model
        arguments = transformers.TrainingArguments(
            tmp_path / directory,
            **{"max_steps": 2, "save_steps": 1, "optim": "sgd", "learning_rate": 0.5},
            **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
            **{"gradient_checkpointing": True, "dataloader_pin_memory": False, "disable_tqdm": True},
        )
        # The Trainer drops the columns that the signature of `forward` lacks.
        rows = [{"input_ids": row, "labels": row, "unused": 0} for row in TOKENS]
        transformers.Trainer(model, arguments, train_dataset=rows).train(**options)
        return model.state_dict()

    start = randomize_parameters(build_llama()).to(DEVICE)
    expected = train(copy.deepcopy(start), "original")
    with expect_kernels():
        assert_close(train(patch_copy(start), "patched"), expected)
    with expect_kernels():
        halfway = str(tmp_path / "original" / "checkpoint-1")
        assert_close(train(patch_copy(start), "resumed", resume_from_checkpoint=halfway), expected)


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["sampling", "beams", "static cache"],
)
@parametrize_tested_backend
def test_generate_with_left_padding(options):
    def generate(model):
        torch.manual_seed(0)
        tokens = TOKENS[:2].to(DEVICE)
        mask = torch.arange(6, device=DEVICE) >= torch.tensor([[0], [2]], device=DEVICE)
        more = {
            "max_new_tokens": 3,
            "pad_token_id": 0,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        output = model.generate(tokens, attention_mask=mask.long(), **options, **more)
        return output.sequences, output.logits

    original = randomize_parameters(build_llama()).to(DEVICE).eval()
    with expect_kernels():
        assert_close(generate(patch_copy(original)), generate(original))


@parametrize_cases(MODEL_CASES)
@pytest.mark.parametrize("patch_first", [True, False], ids=["offload after", "offload before"])
@parametrize_tested_backend
def test_offloaded_weights(case, patch_first, tmp_path):
    """Each leaf fetches its own weights, so it is called; or a block fetches all, and may be fused."""
    original = case.build_original()
    with torch.no_grad(), use_pytorch():
        expected = original(make_batch(1))
    block = type(original.inner.get_submodule(case.blocks[0])).__name__
    for preloaded in ([], [block]):
        model = copy.deepcopy(original)
        if patch_first:
            sublayers.patch(model)
        accelerate.disk_offload(model, tmp_path, DEVICE, preload_module_classes=preloaded)
        if not patch_first:
            sublayers.patch(model)
        assert all(parameter.is_meta for parameter in model.parameters())
        with torch.no_grad(), expect_kernels() if preloaded else use_tested_backend():
            assert_close(model(make_batch(1)), expected)


@pytest.mark.full
@pytest.mark.parametrize(
    ("training", "patching", "tolerance"),
    [
        ((), (), 1e-3),
        (("--lora", 8), ("--chunk-tokens", 24), 1e-3),
        (("--lora", 8, "--load-in-4bit"), (), 0.02),
    ],
    ids=["all", "lora", "qlora"],
)
def test_example_learns_the_same_with_and_without_patch(training, patching, tolerance):
    def run_example(*options):
        sizes = ("--steps", 3, "--batch-size", 2, "--context", 32, *training)
        output = environment.assert_success(environment.run_python("examples/finetune.py", *sizes, *options))
        assert ("30 patched" in output) == ("--no-patch" not in options)
        return [float(loss) for loss in re.search(r"loss: (\S+) before, (\S+) after", output).groups()]

    before, after = run_example(*patching)
    assert after < before
    assert [before, after] == pytest.approx(
        run_example("--no-patch"), abs=0.02 if environment.ON_GPU else tolerance
    )
