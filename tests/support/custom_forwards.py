"""Ways to write a gated feed-forward. Every class here has the same children."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from patching import FUSED, GATE_ALONE, LlamaLike, randomize_parameters

CLAMP = False


class Halves(nn.Module):
    """A gate without projections, as Flux2 has."""

    def __init__(self):
        super().__init__()
        self.act = nn.SiLU()

    def forward(self, z):
        gate, up = z.chunk(2, -1)
        return self.act(gate) * up


class Pair(nn.Module):
    def forward(self, gate, up):
        return F.gelu(gate) * up


class Projected(nn.Module):
    """A gate with its projection, as diffusers has."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(16, 48)

    def forward(self, x):
        up, gate = self.proj(x).chunk(2, -1)
        return up * F.gelu(gate)


class Helpers(LlamaLike):
    def gating(self, gate, up):
        return self.act(gate) * up

    @staticmethod
    def static_gating(gate, up, activation=F.relu):
        return activation(gate) * up


def build_module(forward):
    module = type("CustomMLP", (Helpers,), {"forward": forward})()
    module.packed = nn.Linear(16, 48)
    module.norm_in, module.norm = nn.LayerNorm(16), nn.LayerNorm(24)
    module.function, module.hidden = F.gelu, 24
    module.halves, module.pair = Halves(), Pair()
    module.branch = nn.Sequential(nn.Linear(16, 24), nn.SiLU())
    module.net = nn.ModuleList([Projected(), nn.Dropout(0.0), nn.Linear(24, 16)])
    module.scale, module.optional = 2.0, nn.Identity()
    return randomize_parameters(module)


def run_ffn(self, x):
    return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


def activate_second_half(self, x):
    up, gate = torch.chunk(self.packed(x), 2, -1)
    return self.down_proj(up * F.silu(gate))


def multiply_in_place(self, x):
    up = self.up_proj(x)
    up *= self.act(self.gate_proj(x))
    return self.down_proj(up)


def with_split(split):
    def forward(self, x):
        gate, up = split(self, self.packed(x))
        return self.down_proj(self.act(gate) * up)

    return forward


def with_bounds(apply_bounds):
    def forward(self, x):
        gate, up = apply_bounds(self, self.gate_proj(x), self.up_proj(x))
        return self.down_proj(self.act(gate) * up)

    return forward


def with_activation(activation):
    return lambda s, x: s.down_proj(activation(s.gate_proj(x)) * s.up_proj(x))


def run_module_list(self, x):
    for layer in self.net:
        x = layer(x)
    return x


def with_optional_arguments(self, x, ignored=None, shift=None, **others):
    return run_ffn(self, x) if shift is None else run_ffn(self, x + shift)


def add_residual_in_place(self, x):
    y = run_ffn(self, x)
    y += x
    return y


def with_early_return(condition):
    """The standard forward, except that it returns its input when `condition` is true."""
    scope = globals() | {"pytest": pytest}  # an object that a forward must not depend on
    exec(f"f = lambda s, x: x if {condition} else s.down_proj(s.act(s.gate_proj(x)) * s.up_proj(x))", scope)
    return scope["f"]


SUPPORTED = {
    "scale": (with_bounds(lambda s, g, u: (g * s.scale, u)), FUSED),
    "limit": (with_bounds(lambda s, g, u: (torch.clamp(g, max=0.5), u.clip(-0.5, 0.5))), FUSED),
    "all bounds": (with_bounds(lambda s, g, u: ((2 * g).clamp_max(1), 1 + u.clamp(min=-1, max=1))), FUSED),
    "inline silu": (with_activation(lambda g: g.sigmoid() * g), FUSED),
    "inline quick_gelu": (with_activation(lambda g: g * torch.sigmoid(g * 1.702)), FUSED),
    "inline relu2": (with_activation(lambda g: F.relu(g) ** 2), FUSED),
    "scaled output": (lambda s, x: x + s.scale * run_ffn(s, x), FUSED),
    "output scaled by a parameter": (lambda s, x: run_ffn(s, x) * s.norm_in.weight, FUSED),
    "scaled postact": (lambda s, x: s.down_proj(s.act(s.gate_proj(x)) * s.up_proj(x) * 0.5), GATE_ALONE),
    "dropped output": (lambda s, x: F.dropout(run_ffn(s, x), 0.0, s.training), FUSED),
    "keywords": (
        lambda s, x: s.down_proj(torch.mul(F.silu(input=s.gate_proj(x)), other=s.up_proj(x))),
        FUSED,
    ),
    "chunk by keywords": (with_split(lambda s, z: torch.chunk(input=z, chunks=2, dim=-1)), FUSED),
    "positive axis": (with_split(lambda s, z: z.chunk(2, dim=1)), FUSED),
    "split": (with_split(lambda s, z: z.split(s.hidden, dim=-1)), FUSED),
    "split by a list": (with_split(lambda s, z: torch.split(z, [s.hidden, s.hidden], -1)), FUSED),
    "split in the middle": (with_split(lambda s, z: z.split(z.size(-1) // 2, -1)), FUSED),
    "tensor_split": (with_split(lambda s, z: z.tensor_split(2, dim=-1)), FUSED),
    "slices": (with_split(lambda s, z: (z[..., s.hidden :], z[..., : s.hidden])), FUSED),
    "slices in the middle": (with_split(lambda s, z: (z[..., : (n := z.shape[-1] // 2)], z[..., n:])), FUSED),
    "slices of a matrix": (with_split(lambda s, z: (z[:, :24], z[:, 24:])), FUSED),
    "glu": (lambda s, x: s.down_proj(F.glu(s.packed(x))), FUSED),
    "helper method": (lambda s, x: s.down_proj(s.gating(s.gate_proj(x), s.up_proj(x))), FUSED),
    "static method": (lambda s, x: s.down_proj(s.static_gating(s.gate_proj(x), up=s.up_proj(x))), FUSED),
    "helper function": (lambda s, x: run_ffn(s, x), FUSED),
    "attribute compared by identity": (
        lambda s, x: x if (s.limit is None) is False else run_ffn(s, x),
        FUSED,
    ),
    "global": (with_early_return("CLAMP"), FUSED),
    "child gate": (lambda s, x: s.down_proj(s.halves(s.packed(x))), FUSED),
    "child gate of two": (lambda s, x: s.down_proj(s.pair(s.gate_proj(x), s.up_proj(x))), FUSED),
    "sequential branch": (lambda s, x: s.down_proj(s.branch(x) * s.up_proj(x)), FUSED),
    "list": (run_module_list, FUSED),
    "list by index": (lambda s, x: s.net[-1](s.net[0](x)), FUSED),
    "optional arguments": (with_optional_arguments, FUSED),
    "residual": (lambda s, x: x + s.drop(run_ffn(s, s.norm_in(x))), FUSED),
    "residual, then a norm": (lambda s, x: s.norm_in(torch.add(run_ffn(s, x), other=x)), FUSED),
    "residual in place": (add_residual_in_place, FUSED),
    "names that mislead": (lambda s, x: s.down_proj(s.gate_proj(x) * s.act(s.up_proj(x))), FUSED),
    "function": (lambda s, x: s.down_proj(F.gelu(s.gate_proj(x), approximate="tanh") * s.up_proj(x)), FUSED),
    "method": (lambda s, x: s.down_proj(s.gate_proj(x).sigmoid().mul(s.up_proj(x))), FUSED),
    "function attribute": (lambda s, x: s.down_proj(s.function(s.gate_proj(x)) * s.up_proj(x)), FUSED),
    "bilinear": (lambda s, x: s.down_proj(s.gate_proj(x) * s.up_proj(x)), FUSED),
    "packed": (activate_second_half, FUSED),
    "in place": (multiply_in_place, FUSED),
    "norm after": (lambda s, x: s.norm_in(s.down_proj(s.act(s.gate_proj(x)) * s.up_proj(x))), FUSED),
    "norm before": (lambda s, x: s.down_proj(s.act(s.gate_proj(h := s.norm_in(x))) * s.up_proj(h)), FUSED),
    "norm inside": (lambda s, x: s.down_proj(s.norm(s.act(s.gate_proj(x)) * s.up_proj(x))), GATE_ALONE),
    "no down projection": (lambda s, x: s.act(s.gate_proj(x)) * s.up_proj(x), GATE_ALONE),
}
