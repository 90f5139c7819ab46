"""patch on XLNet: its masks, segments, memory and two query streams."""

import pytest
import torch

from dense_tensors import OpRecorder
from patching import (
    OpCounter,
    assert_same_attention,
    make_input,
    patch_copy,
    randomize_parameters,
    run_forward_backward,
)

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.quick


def build_xlnet(device, **options):
    sizes = {"vocab_size": 4, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 8, "mem_len": 4}
    model = transformers.XLNetModel(transformers.XLNetConfig(**sizes | options))
    return randomize_parameters(model).to(device).eval()


PADDED = {"attention_mask": [[0.0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]]}
SEGMENTS = {"token_type_ids": [[3, 3, 0, 1, 1, 2], [1, 1, 1, 1, 1, 2]]}
ORDER = torch.tensor([[3, 0, 5, 1, 4, 2], [5, 4, 3, 2, 1, 0]])
PERMUTED = {
    "perm_mask": (ORDER[:, :, None] <= ORDER[:, None]).float().tolist(),
    "target_mapping": torch.eye(6)[torch.tensor([[1, 4], [0, 5]])].tolist(),
}


@pytest.mark.parametrize(
    ("config", "inputs", "memory", "num_calls"),
    [
        pytest.param({}, {}, False, 2, id="no mask"),
        pytest.param({"bi_data": True, "clamp_len": 2}, PADDED, True, 2, id="padding and memory"),
        pytest.param({}, PADDED | SEGMENTS, True, 2, id="segments"),
        pytest.param({"attn_type": "uni", "same_length": True}, {}, True, 2, id="one-sided"),
        pytest.param({}, PERMUTED | SEGMENTS, True, 4, id="two streams"),
        pytest.param({}, {"output_attentions": True}, False, 0, id="weights"),
    ],
)
def test_xlnet(config, inputs, memory, num_calls, device):
    def call(model, x):
        kwargs = {name: torch.tensor(value, device=device) for name, value in inputs.items()}
        kwargs = {
            name: value.to(x.dtype) if value.is_floating_point() else value for name, value in kwargs.items()
        }
        mems = list(make_input(2, 4, 2, 16, device=device, dtype=x.dtype)) if memory else None
        return model(inputs_embeds=x, mems=mems, **kwargs).last_hidden_state

    original = build_xlnet(device, **config)
    # XLNet's two-stream path does not cast its float32 table.
    table = original.relative_positional_encoding
    original.relative_positional_encoding = lambda *args, **kwargs: table(*args, **kwargs).double()
    ops = {"rel_attention": num_calls, "rel_attention_backward": num_calls - ("target_mapping" in inputs)}
    assert_same_attention(original, make_input(2, 6, 16, device=device), ops if num_calls else {}, call)


@pytest.mark.parametrize(
    ("config", "inputs"),
    [
        ({"attn_type": "uni"}, {}),
        ({}, PERMUTED | SEGMENTS),
        ({}, {"token_type_ids": [[9, 9, 9, 20, 20, 0]] * 2}),
    ],
    ids=["one-sided", "two streams", "segments with high numbers"],
)
def test_xlnet_converts_its_dense_masks_once_for_all_layers(config, inputs, device):
    def count_syncs(layers):
        original, x = build_xlnet(device, n_layer=layers, **config), make_input(2, 6, 16, device=device)
        kwargs = {name: torch.tensor(value, device=device) for name, value in inputs.items()}
        kwargs |= {"inputs_embeds": x, "mems": list(make_input(layers, 4, 2, 16, device=device))}
        model = patch_copy(original)
        with OpCounter() as counter, OpRecorder(6) as recorder:
            output = model(**kwargs)[0]
        assert counter.counts["rel_attention"] >= layers
        torch.testing.assert_close(output, original(**kwargs)[0])
        return recorder.num_syncs

    assert count_syncs(3) == count_syncs(1) > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_xlnet_masks_long_inputs_with_a_score_term(dtype, device, monkeypatch):
    """With a memory, and a sample that is all padding."""
    original = build_xlnet(device).to(dtype)
    model, x = patch_copy(original), make_input(2, 6, 16, device=device, dtype=dtype)
    lengths = {"attention_mask": [[4], [0]], "token_type_ids": [[2], [3]]}
    masks = {
        name: (torch.arange(6) < torch.tensor(each)).to(device, torch.long) for name, each in lengths.items()
    }

    def call(model, x):
        return model(inputs_embeds=x, mems=[x[:, :4].detach().transpose(0, 1)] * 2, **masks)[0]

    with_a_mask = run_forward_backward(model, x, call)
    monkeypatch.setattr("sublayers.adapters.models.attention.xlnet._MAX_DENSE_KEYS", 0)
    torch.testing.assert_close(run_forward_backward(model, x, call), with_a_mask)
    if dtype == torch.float64:
        torch.testing.assert_close(with_a_mask, run_forward_backward(original, x, call), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("segments", "num_calls"), [(8, 2), (9, 0)])
def test_xlnet_fuses_up_to_eight_segments(segments, num_calls, device):
    original, x = build_xlnet(device), make_input(1, 11, 16, device=device)
    inputs = {"inputs_embeds": x, "token_type_ids": torch.arange(11, device=device)[None] % segments}
    with OpCounter() as counter:
        torch.testing.assert_close(patch_copy(original)(**inputs)[0], original(**inputs)[0])
    assert counter.counts["rel_attention"] == num_calls
