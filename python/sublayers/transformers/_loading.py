"""`load_quantized`, and the quantizer through which `from_pretrained` keeps a checkpoint's weights packed."""

import copy
import os
import re
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._ops.common.quantization import FP8_BLOCK_SIZE
from ..adapters._matcher import UnsupportedError
from ..adapters.models.experts import stacked
from ..adapters.models.experts.gates import get_fused_gate
from ..adapters.models.experts.packed import PackedExperts, find_packed_parameters
from ._checkpoint import StoredWeight, find_quantized_weights
from ._conversions import add_scale_conversions, make_gpt_oss_renamings
from ._linear import PackedLinear

_QUANT_METHOD = "sublayers"
# `AutoConfig.from_pretrained` consumes these, and the model's `from_pretrained` needs them too.
_HUB_KEYWORDS = (
    *("cache_dir", "code_revision", "force_download", "local_files_only", "proxies", "revision"),
    *("subfolder", "token", "trust_remote_code"),
)
_UNSUPPORTED_KEYWORDS = "quantization_config", "gguf_file", "distributed_config", "tp_plan", "tp_size"


def load_quantized(model_class: Any, name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a block-FP8 or MXFP4 checkpoint with its weights still packed, and trainable through LoRA.

    The experts run on `glu_experts`. A dense FP8 layer dequantises its weight in each pass, and saves only
    the packed one for backward. Activations are not quantised, so the results are those of the dequantised
    model. The packed tensors are frozen, keep their dtypes under `model.to(dtype)`, and `save_pretrained`
    writes them unchanged. It works on any device, and downloads no kernel.

    Args:
        model_class: A model class or an auto class of transformers, such as `AutoModelForCausalLM`.
        name_or_path: A safetensors checkpoint whose `quant_method` is `"mxfp4"`, as gpt-oss's is, or `"fp8"`
            with blocks of 128 x 128, as those of Qwen3 and DeepSeek are.
        **kwargs: Passed to `model_class.from_pretrained`. `dtype` applies to the tensors that are not packed.
            Tensor and expert parallelism are not supported; `device_map` is.

    Returns:
        The model. Add adapters to it with `get_peft_model` of this module.

    Raises:
        TypeError: `model_class` has no `from_pretrained`, or a keyword is not supported.
        ValueError: The checkpoint is not quantised in one of these formats, a scale is missing or has the
            wrong shape or dtype, or a quantised layer is of a kind that is not supported.
    """
    if not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"model_class must be a model class of transformers, got {model_class!r}")
    for keyword in _UNSUPPORTED_KEYWORDS:
        if kwargs.pop(keyword, None) is not None:
            raise TypeError(f"load_quantized does not support the keyword {keyword}")
    config = kwargs.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        retained = {key: kwargs[key] for key in _HUB_KEYWORDS if key in kwargs}
        retained |= {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
        config, kwargs = AutoConfig.from_pretrained(
            config or name_or_path, return_unused_kwargs=True, **kwargs
        )
        kwargs |= retained
    config.quantization_config = {
        "quant_method": _QUANT_METHOD,
        "original": _get_quantization_config(config, name_or_path),
        "key_mapping": kwargs.get("key_mapping"),
    }
    # A kernel from the Hub may replace the forward of the experts' parent, and then reads their weights.
    options = {"use_kernels": False, **kwargs, "output_loading_info": True}
    model, loading_info = model_class.from_pretrained(name_or_path, config=config, **options)
    if missing := sorted(key for key in loading_info["missing_keys"] if key.endswith("_scale_inv")):
        raise ValueError(f"no key of the checkpoint maps to the scale {missing[0]}, though its weight loads")
    return (model, loading_info) if kwargs.get("output_loading_info") else model


def _get_quantization_config(config: Any, name_or_path: object) -> dict[str, Any]:
    value = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    if not value:
        raise ValueError(
            f"{name_or_path} is not quantised, since its config has no quantization_config: "
            "load it with from_pretrained, and call sublayers.patch"
        )
    options = dict(value)
    if (method := options.get("quant_method")) not in ("fp8", "mxfp4"):
        raise ValueError(f"the quant_method of {name_or_path} must be 'fp8' or 'mxfp4', got {method!r}")
    if method == "fp8":
        expected = [FP8_BLOCK_SIZE] * 2
        if list((block_size := options.get("weight_block_size", expected)) or ()) != expected:
            raise ValueError(f"the weight_block_size of {name_or_path} must be {expected}, got {block_size}")
        if str(scheme := options.get("activation_scheme", "dynamic")).lower() != "dynamic":
            raise ValueError(f"the activation_scheme of {name_or_path} must be 'dynamic', got {scheme!r}")
    return options


@register_quantization_config(_QUANT_METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, quant_method: str, original: dict[str, Any], key_mapping: Any = None) -> None:
        self.quant_method, self.original, self.key_mapping = quant_method, original, key_mapping


@register_quantizer(_QUANT_METHOD)
class PackedQuantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any) -> list[Any]:
        return add_scale_conversions(weight_conversions, self._scale_name)

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str], **kwargs: Any
    ) -> None:
        conversions = get_model_conversion_mapping(model, self.quantization_config.key_mapping)
        weights = find_quantized_weights(model, checkpoint_files, make_gpt_oss_renamings() + conversions)
        if not weights:
            raise ValueError(
                "the checkpoint has a quantization_config, but no FP8 or MXFP4 tensor that "
                f"{type(model).__name__} loads"
            )
        scale_keys = (scale.key for weight in weights.values() for scale in weight.scales)
        self._scale_name = (
            "scale" if any(key.endswith(".scale") for key in scale_keys) else "weight_scale_inv"
        )
        weights_by_module: dict[str, dict[str, StoredWeight]] = {}
        for name, weight in weights.items():
            path, _, attribute = name.rpartition(".")
            weights_by_module.setdefault(path, {})[attribute] = weight
        for path, module_weights in weights_by_module.items():
            module = model.get_submodule(path)
            pack_module = _pack_linear if isinstance(module, nn.Linear) else _pack_experts
            model.set_submodule(path, pack_module(path, module, module_weights))
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        model.config.quantization_config = self.quantization_config.original
        for tensor in find_packed_parameters(model).values():
            tensor.requires_grad_(False)
        # transformers 5.17 does not cast a tensor that it has renamed, which in DeepSeek-V4 is every one.
        float32_patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(model.config.dtype)]
        for name, parameter in model.named_parameters():
            if name in self._dtypes and not any(re.search(pattern, name) for pattern in float32_patterns):
                parameter.data = parameter.data.to(self._dtypes[name])
        return model


def _pack_linear(path: str, module: Any, weights: dict[str, StoredWeight]) -> PackedLinear:
    is_grouped = type(module).__name__.endswith("GroupedLinear") and hasattr(module, "n_groups")
    if not (type(module) is nn.Linear or is_grouped):
        raise ValueError(f"{path} is quantised, but its class {type(module).__name__} is not supported")
    if weights.keys() != {"weight"} or not weights["weight"].is_fp8:
        raise ValueError(f"the weight of the dense layer {path} must be FP8, got MXFP4")
    tensors = weights["weight"].make_meta_tensors(f"{path}.weight", module.weight.shape)
    return PackedLinear(*tensors, module.bias, module.n_groups if is_grouped else None)


def _pack_experts(path: str, module: Any, weights: dict[str, StoredWeight]) -> PackedExperts:
    prefix = f"{path} is quantised, but its class {type(module).__name__} is not supported"
    try:
        is_stacked = stacked.match_module(module, type(module), recompute=False) is not None
    except UnsupportedError as error:
        raise ValueError(f"{prefix}: {error}") from error
    if not is_stacked:
        raise ValueError(f"{prefix}: it is neither a linear layer nor in transformers' registry of experts")
    gate = get_fused_gate(module) if module.has_gate and not stacked.has_norm(module) else None
    if gate is None:
        raise ValueError(f"{prefix}: glu_experts does not compute its activation or norm")
    if weights.keys() != set(PackedExperts.weight_names):
        raise ValueError(f"both weights of {path} must be quantised, got only {sorted(weights)}")

    tensors: dict[str, Any] = {}
    for name in PackedExperts.weight_names:
        shape = (getattr(module, name).mT if module.is_transposed else getattr(module, name)).shape
        tensors[name], tensors[f"{name}_scale_inv"] = weights[name].make_meta_tensors(f"{path}.{name}", shape)
        tensors[f"{name}_bias"] = getattr(module, f"{name}_bias") if module.has_bias else None
    experts, weight = PackedExperts(tensors, gate), weights["gate_up_proj"]
    if weight.is_stacked and experts.has_split_scale:
        raise ValueError(
            f"{weight.values[0].key} stacks the gate and up projections, whose FP8 blocks are ambiguous "
            f"unless {FP8_BLOCK_SIZE} divides their size, got {tensors['down_proj'].shape[2]}"
        )
    return experts
