"""Loads quantised checkpoints for LoRA. Importing it also registers `experts_implementation="sublayers"`."""

from typing import Any

from torch import nn

from ..adapters._swap import register_wrapper_hook
from ..adapters.models.experts.packed import PackedLoRALayer, PackedModule
from . import _implementation  # noqa: F401
from ._loading import load_quantized

__all__ = ["get_peft_model", "load_quantized"]


def get_peft_model(model: nn.Module, lora_config: Any, **kwargs: Any) -> Any:
    """Add LoRA to a model of `load_quantized`, in place, as `peft.get_peft_model` does to other models.

    `target_parameters` may name the experts' `gate_up_proj` and `down_proj`, in gpt-oss too, and
    `target_modules` may name dense FP8 layers. The saved adapter loads with peft alone onto the dequantised
    model, and can be merged there; on packed weights, merging raises. To load a saved adapter onto the packed
    model, pass `peft.LoraConfig.from_pretrained(directory)`, and call `load_adapter(directory, "default")`
    on the result. A saved config freezes the adapter: to continue training, first set its `inference_mode`
    to False.

    Args:
        model: A model of `load_quantized`. On any other, this is `peft.get_peft_model`.
        lora_config: A `peft.LoraConfig`.
        **kwargs: Passed to `peft.get_peft_model`.

    Returns:
        The `peft.PeftModel`.

    Raises:
        TypeError: `lora_config` is no `LoraConfig`.
        ValueError: A packed layer is the target of a variant such as DoRA, or of an initialisation that reads
            the base weight, such as PiSSA.
    """
    from ._peft import add_lora  # peft is optional

    return add_lora(model, lora_config, **kwargs)


def _check_adapter_layer(parent: nn.Module, name: str, child: Any) -> None:
    """peft's own layers would take the stored values for the weight."""
    if name == "base_layer" and isinstance(child, PackedModule) and not isinstance(parent, PackedLoRALayer):
        raise TypeError(
            f"{type(parent).__module__}.{type(parent).__name__} cannot adapt the quantised weights of "
            f"{type(child).__name__}: use sublayers.transformers.get_peft_model, which also says how to load "
            "a saved adapter"
        )


nn.modules.module.register_module_module_registration_hook(_check_adapter_layer)
register_wrapper_hook()
