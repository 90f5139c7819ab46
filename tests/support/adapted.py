"""Feed-forwards with peft's LoRA on them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from environment import DEVICE
from patching import LlamaLike, randomize_parameters, with_backward_ops

peft = pytest.importorskip("peft")

ALL_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
WITH_LORA = with_backward_ops(lora_gate=1)


class Packed(nn.Module):
    def __init__(self, width=16, hidden=24):
        super().__init__()
        self.gate_up_proj, self.down_proj = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)
        randomize_parameters(self)

    def forward(self, x):
        up, gate = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


def add_lora(module=None, targets=ALL_PROJECTIONS, name="default", **options):
    """Neither matrix starts at zero, so that no gradient is zero."""
    module = LlamaLike() if module is None else module
    torch.manual_seed(len(name))
    options = {"r": 4, "lora_alpha": 6, "init_lora_weights": False} | options
    config = peft.LoraConfig(target_modules=list(targets), **options)
    return peft.inject_adapter_in_model(config, module, name).to(DEVICE).train()


def cast_base_layers(module, dtype):
    """Float32 adapters on a 16-bit base, as `get_peft_model` leaves them."""
    for name, parameter in module.named_parameters():
        if "lora_" not in name:
            parameter.data = parameter.data.to(dtype)
    return module
