"""peft's LoRA layers for packed weights. The class names are peft's, since it tests for them."""

import functools
from typing import Any, NoReturn

import peft
import torch
from peft.tuners import lora
from torch import Tensor, nn

from ..adapters.models.experts.lora import call_base_layer
from ..adapters.models.experts.packed import PackedExperts, PackedLoRALayer, find_packed_parameters
from ._linear import PackedLinear

# The other initialisations read or overwrite the base weight.
_INITIALIZATIONS = True, False, "gaussian", "nora"


def add_lora(model: nn.Module, config: Any, **kwargs: Any) -> Any:
    if not isinstance(config, peft.LoraConfig):
        raise TypeError(f"lora_config must be a peft.LoraConfig, got {type(config).__name__}")
    config._register_custom_module({PackedExperts: ParamWrapper, PackedLinear: Linear})
    peft_model: Any = peft.get_peft_model(model, config, **kwargs)
    # Before the first layer, or `merge_and_unload` would fail after it has removed some adapters.
    tuner = peft_model.base_model
    tuner._check_merge_allowed = functools.partial(_check_merge_allowed, tuner)
    # Every rank has loaded these, and not every backend can broadcast the FP8 dtypes.
    ignored_names = getattr(peft_model, "_ddp_params_and_buffers_to_ignore", ())
    peft_model._ddp_params_and_buffers_to_ignore = [*ignored_names, *find_packed_parameters(peft_model)]
    return peft_model


def _check_merge_allowed(tuner: Any) -> None:
    if any(isinstance(module, PackedLoRALayer) for module in tuner.modules()):
        _raise_merge_error()
    type(tuner)._check_merge_allowed(tuner)


def _raise_merge_error() -> NoReturn:
    raise RuntimeError(
        "an adapter cannot be merged into quantised weights: save it, load it onto the dequantised model "
        "with peft.PeftModel.from_pretrained, and merge it there"
    )


class _Layer(PackedLoRALayer):
    def update_layer(self: Any, *args: Any, **kwargs: Any) -> None:
        config = kwargs["config"]
        if (variant := self.resolve_lora_variant(config=config)) is not None:
            raise ValueError(f"a quantised layer supports only plain LoRA, got {type(variant).__name__}")
        if config.init_lora_weights not in _INITIALIZATIONS:
            raise ValueError(
                f"init_lora_weights must be one of {_INITIALIZATIONS} for a quantised layer, "
                f"got {config.init_lora_weights!r}"
            )
        super().update_layer(*args, **kwargs)  # type: ignore[misc]

    def merge(self, *args: Any, **kwargs: Any) -> None:
        _raise_merge_error()


class Linear(_Layer, lora.Linear):
    def __init__(self, base_layer: Any, *args: Any, parameter_name: str | None = None, **kwargs: Any) -> None:
        name = kwargs.get("target_name")
        if parameter_name is not None:
            raise ValueError(f"{name} is in a quantised linear layer: put that layer in target_modules")
        if base_layer.group_count is not None:
            raise ValueError(
                f"peft has no LoRA for the grouped linear layer {name}: put it in exclude_modules"
            )
        super().__init__(base_layer, *args, **kwargs)


class ParamWrapper(_Layer, lora.ParamWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("parameter_name") not in PackedExperts.weight_names:
            raise ValueError(
                f"LoRA on quantised experts needs target_parameters among {PackedExperts.weight_names}, "
                f"got the target {kwargs.get('target_name')}"
            )
        super().__init__(*args, **kwargs)

    def get_param(self) -> Tensor:
        """A placeholder without values, from which peft takes the factors' shapes, dtype and device."""
        experts: Any = self.get_base_layer()
        values = getattr(experts, self.parameter_name)
        placeholder = torch.empty((), dtype=torch.float32, device=values.device)
        return placeholder.expand(experts.get_weight_shape(self.parameter_name))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        if self.disable_adapters:
            return self.base_layer(x, *args, **kwargs)
        return call_base_layer(self, x, *args, **kwargs)
