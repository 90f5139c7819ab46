"""What users may have stored with a release, and the script that stores it for tests/released.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE/python python tests/support/released.py tests/released/VERSION

It adds the files that are missing and whose libraries are installed. Run it on the oldest stack first,
since newer ones read its files. Stored pickles name the classes here, so leave those as they are.
"""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import speech_hosts
import sublayers
from sublayers import models
from sublayers._ops.experts import expert_linear

TOKENS, WIDTH = 6, 8


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(WIDTH, 12), nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class EveryFunction(nn.Module):
    """With options off their defaults, so that an argument that moved in a schema shows."""

    def __init__(self):
        super().__init__()
        shapes = {"inward": (12, WIDTH), "up": (12, WIDTH), "down": (WIDTH, 12), "packed": (24, WIDTH)}
        shapes |= {"bias": (12,), "norm": (WIDTH,), "table": (2, 2 * TOKENS, 4), "head_bias": (2, 4)}
        shapes |= {"toeplitz": (2 * TOKENS - 1,), "token_bias": (TOKENS,)}
        shapes |= {"w1": (12, TOKENS), "w2": (TOKENS, 12)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))

    def forward(self, x):
        z, heads = torch.cat((x, x.flip(1)), -1), x.unflatten(-1, (2, 4)).transpose(1, 2)
        keep = x[..., 0] < 1
        norm = {"norm_weight": self.norm, "norm_bias": -self.norm, "eps": 0.1}
        toeplitz = {"weight": self.toeplitz, "bias": self.token_bias, "toeplitz": True}
        outputs = [
            sublayers.glu(x, x.flip(0), activation="gelu"),
            sublayers.glu_packed(z, activation="relu", gate_first=False),
            sublayers.glu_ffn(x, self.inward, self.up, self.down, self.bias, None, self.norm, recompute=True),
            sublayers.glu_ffn_packed(x, self.packed, self.down, activation="gelu_tanh", gate_first=False),
            sublayers.token_matmul(x, **toeplitz),
            sublayers.token_mlp(x, self.w1, self.bias, self.w2, None, **norm, residual=True),
            sublayers.spatial_gate(
                z, **toeplitz, **norm, causal=True, token_mask=keep, extra=x, input_activation="gelu"
            ),
            sublayers.rel_attention(
                *(heads, heads.flip(2), heads.flip(3), self.table, self.head_bias, -self.head_bias),
                **{"scale": 0.3, "window": (3, 1), "chunk": (2, 1), "key_mask": keep, "zero_index": 7},
                attn_mask=keep[:, None, :, None],
            ),
        ]
        return torch.cat([output.flatten() for output in outputs])


class AddedIn020(nn.Module):
    """The functions and options that 0.2.0 added, each option with a distinct, non-default value."""

    def __init__(self):
        super().__init__()
        shapes = {"w_in": (3, 24, WIDTH), "w_down": (3, WIDTH, 12), "b_in": (3, 24), "b_down": (3, WIDTH)}
        shapes |= {"r": (2, 5, 4), "r_key": (2, 5, 4), "distance_bias": (2, 5), "head_bias": (2, 4)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self.register_buffer("cu_seqlens", torch.tensor([0, 5, 5, 11], dtype=torch.int32))

    def forward(self, x):
        rows, heads = x.flatten(0, 1), x.unflatten(-1, (2, 4)).transpose(1, 2)
        packed, w_in, w_down = rows.unflatten(-1, (2, 4)), self.w_in[0], self.w_down[0]
        routing = _compute_routing(rows)
        gating = {"limit": 0.8, "up_offset": 0.25, "gate_scale": 1.5}
        tables = {"r_key": self.r_key, "distance_bias": self.distance_bias, "clamp": True, "zero_index": 2}
        outputs = [
            sublayers.glu(x, x.flip(0), activation="quick_gelu", **gating),
            sublayers.glu_packed(x, **gating),
            sublayers.glu_ffn(x, w_in[:12], w_in[12:], w_down, chunk_tokens=5, **gating),
            sublayers.glu_ffn_packed(x, w_in, w_down, activation="relu2", chunk_tokens=8, **gating),
            sublayers.glu_experts(
                *(rows, self.w_in, self.w_down, *routing, self.b_in, self.b_down),
                **{"activation": "gelu", "gate_first": False, "interleaved": True, "recompute": True},
                **gating,
            ),
            expert_linear(rows, self.w_in, routing[0], self.b_in),  # Exports of patched experts can hold it.
            sublayers.rel_attention(
                *(heads, heads.flip(2), heads.flip(3), self.r),
                **{"bias_gate": heads[..., 0], "query_mask": x[..., 0] < 1},
                **tables,
            ),
            sublayers.rel_attention_varlen(
                *(packed, packed.flip(0), packed.flip(2), self.r, self.cu_seqlens, TOKENS),
                *(self.head_bias, -self.head_bias),
                **{"scale": 0.3, "causal": True, "window": (3, 0), "bias_gate": packed[..., 1]},
                **tables,
            ),
        ]
        return torch.cat([output.flatten() for output in outputs])


def _compute_routing(rows):
    """`expert_index` and `expert_weight` for the top 2 of 3 experts."""
    expert_weight, expert_index = rows[:, :3].softmax(-1).topk(2)
    return expert_index, expert_weight


def _call_experts(module, x):
    rows = x.flatten(0, 1)
    return module(rows, *_compute_routing(rows))


def _build_lora_feed_forward():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["w1", "w2", "w3"])
    return peft.inject_adapter_in_model(config, FeedForward())


def _build_transformers_module(model_type, class_name, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **options)
    modeling = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    return getattr(modeling, class_name)(config)


def _build_experts(model_type, class_name):
    return _build_transformers_module(
        model_type, class_name, intermediate_size=12, num_local_experts=3, experts_implementation="eager"
    )


def _build_deberta():
    options = {"relative_attention": True, "max_relative_positions": 4, "pos_att_type": ["p2c", "c2p"]}
    return _build_transformers_module("deberta-v2", "DebertaV2Encoder", intermediate_size=4, **options)


def _build_espnet_encoder():
    encoder = speech_hosts.load("espnet2.asr.encoder.conformer_encoder").ConformerEncoder
    options = {"input_layer": "linear", "rel_pos_type": "latest", "max_pos_emb_len": 8}
    return encoder(WIDTH, WIDTH, 2, 4, 1, use_cnn_module=False, **options)


def _make_padding_mask(x):
    return torch.arange(TOKENS, device=x.device) < torch.tensor([[TOKENS], [TOKENS - 2]], device=x.device)


def _timm(block, **options):
    return getattr(pytest.importorskip("timm.models.mlp_mixer"), block)(WIDTH, TOKENS, mlp_ratio=2, **options)


def _language_model(name, **options):
    return models.create(name, vocab_size=8, width=WIDTH, hidden=12, **options)


def _image_model(name):
    return models.create(name, depth=1, width=WIDTH, hidden=12, image_size=4, patch_size=2, classes=3)


def _tokens(x):
    return (x[..., 0].abs() * 100).long() % 8


def _images(model, x):
    return model(x.view(2, 3, 4, 4))


def _call(module, x):
    return module(x)


# For each name: how to build the module, and how to call it.
CASES = {
    "GLUFeedForward": (lambda: sublayers.nn.GLUFeedForward(WIDTH, 12, bias=True, recompute=True), _call),
    "GEGLU": (lambda: sublayers.nn.GEGLU(WIDTH, 12), _call),
    "TokenMixingMLP": (lambda: sublayers.nn.TokenMixingMLP(TOKENS, 12), _call),
    "SpatialGatingUnit": (
        lambda: sublayers.nn.SpatialGatingUnit(WIDTH, TOKENS, heads=2, causal=True),
        _call,
    ),
    "RelativeAttention": (lambda: sublayers.nn.RelativeAttention(WIDTH, 2, bias=True, chunk=(2, 1)), _call),
    "mixer": (lambda: _image_model("mixer_s16"), _images),
    "gmlp": (lambda: _image_model("gmlp_ti16"), _images),
    "amlp": (
        lambda: _language_model("amlp_base", depth=1, max_length=TOKENS, attention_size=4),
        lambda model, x: model(_tokens(x)),
    ),
    "txl": (
        lambda: _language_model("txl_enwik8_base", depth=1, heads=2, cutoffs=(4,), div_val=2),
        lambda model, x: model(_tokens(x))[0],
    ),
    "sandwich": (
        lambda: _language_model("sandwich", order="sf", heads=2, feed_forward="swiglu"),
        lambda model, x: model(_tokens(x)),
    ),
    "patched-feed-forward": (FeedForward, _call),
    "patched-mixer": (lambda: _timm("MixerBlock"), _call),
    "patched-gmlp": (lambda: _timm("SpatialGatingBlock"), _call),
    "patched-attention": (
        lambda: speech_hosts.load("speechbrain.nnet.attention").RelPosMHAXL(WIDTH, 2),
        lambda module, x: module(x, x, x, x.flatten(0, 1)[None, 1:], return_attn_weights=False),
    ),
}
CASES_BY_RELEASE = {"0.1.0": tuple(CASES)}
CASES |= {
    "GLUExperts": (
        lambda: sublayers.nn.GLUExperts(
            3, WIDTH, 12, bias=True, interleaved=True, transposed=True, limit=0.8
        ),
        _call_experts,
    ),
    "SwiGLU": (
        lambda: sublayers.nn.SwiGLU(WIDTH, 12, limit=0.8, up_offset=0.25, gate_scale=1.5, chunk_tokens=5),
        _call,
    ),
    "patched-with-options": (FeedForward, _call),
    "patched-lora": (_build_lora_feed_forward, _call),
    "patched-mixtral-experts": (lambda: _build_experts("mixtral", "MixtralExperts"), _call_experts),
    "patched-gpt-oss-experts": (lambda: _build_experts("gpt_oss", "GptOssExperts"), _call_experts),
    "patched-deberta-encoder": (_build_deberta, lambda module, x: module(x, _make_padding_mask(x).long())[0]),
    "patched-espnet-encoder": (
        _build_espnet_encoder,
        lambda module, x: module(x, _make_padding_mask(x).sum(1))[0],
    ),
}
CASES_BY_RELEASE["0.2.0"] = tuple(CASES)
# The keyword arguments of `patch`, for the cases that pass any.
PATCH_OPTIONS = {
    "patched-with-options": {"recompute": True, "chunk_tokens": 5},
    "patched-gpt-oss-experts": {"recompute": True},
}
# For each exported program: its module. Each calls 8 ops.
PROGRAMS = {"program": EveryFunction, "program-added-in-0.2.0": AddedIn020}


def sample():
    return torch.arange(2 * TOKENS * WIDTH).square().sin().mul(1.5).view(2, TOKENS, WIDTH)


def results(module, call=_call):
    """The output, and all gradients in one vector."""
    x = sample().requires_grad_()
    output = call(module, x)
    inputs = [
        x,
        *(parameter for _, parameter in sorted(module.named_parameters()) if parameter.requires_grad),
    ]
    gradients = torch.autograd.grad(output.sin().sum(), inputs, materialize_grads=True)
    return {
        "output": output.detach(),
        "gradients": torch.cat([each.flatten().to(output.device) for each in gradients]),
    }


def _randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module.eval()


def _store_module(path):
    build, call = CASES[path.stem]
    module = _randomised(build())
    if path.stem.startswith("patched"):
        assert sublayers.patch(module, **PATCH_OPTIONS.get(path.stem, {})).patched
    torch.save({"module": module, "state dict": module.state_dict(), "results": results(module, call)}, path)


@torch.no_grad()
def _store_cache(path):
    module = _randomised(sublayers.nn.RelativeAttention(WIDTH, 2, causal=True))
    cache = sublayers.nn.AttentionCache(4)
    module(sample(), cache=cache)
    torch.save({"module": module, "cache": cache, "output": module(sample(), sample()[:, -4:])}, path)


def _store_program(path):
    module = _randomised(PROGRAMS[path.stem]())
    program = torch.export.export(module, (sample(),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this checkout's path.
    torch.export.save(program, path)
    torch.save(results(module), path.with_suffix(".pt"))


def store(folder):
    files = {f"{name}.pt": _store_module for name in CASES}
    files |= {f"{name}.pt2": _store_program for name in PROGRAMS} | {"cache.pt": _store_cache}
    for name, write in files.items():
        try:
            if not (folder / name).exists():
                write(folder / name)
        except pytest.skip.Exception as missing:
            print(f"{name}: {missing}")


if __name__ == "__main__":
    import released  # So that the pickles name this module, and not `__main__`.

    released.store(Path(sys.argv[1]))
