"""Maps a checkpoint's keys for packed weights and scales to parameter names. Saving reverses each mapping."""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import MergeModulelist, SplitModulelist, WeightConverter, WeightRenaming

from ..adapters.models.experts.packed import PackedExperts


def make_gpt_oss_renamings() -> list[Any]:
    """To the dequantised model's names, so that one `LoraConfig` serves both."""
    return [
        WeightRenaming(rf"\.experts\.{name}{stored_suffix}", rf"\.experts\.{name}{suffix}")
        for name in PackedExperts.weight_names
        for stored_suffix, suffix in (("_blocks", "(?!_)"), ("_scales", "_scale_inv"))
    ]


def add_scale_conversions(conversions: list[Any], scale_name: str) -> list[Any]:
    """Load each layer's tensor `scale_name` as `conversions` load its `weight`."""
    renamings = make_gpt_oss_renamings()
    if scale_name == "scale":
        renamings.append(WeightRenaming(r"^(?!.*\.experts\.\d)(.+)\.scale", r"\1.weight_scale_inv"))
    stackers = [
        each for each in conversions if type(getattr(each, "operations", [None])[0]) is MergeModulelist
    ]
    converters = [_make_scale_converter(each, scale_name) for each in stackers]
    # In transformers 5.17 a weight's pattern matches its scale too, and saving reverses this order.
    return renamings + converters + conversions + converters


def _make_scale_converter(weight_converter: Any, scale_name: str) -> Any:
    merge, *operations = weight_converter.operations
    converter = WeightConverter(
        [source.removesuffix("weight") + scale_name for source in weight_converter._original_source_patterns],
        [f"{target}_scale_inv" for target in weight_converter._original_target_patterns],
        [_StackScales(merge.dim), *operations],
    )
    converter.scope_prefix = weight_converter.scope_prefix
    converter.base_model_prefix = weight_converter.base_model_prefix
    return converter


class _StackScales(MergeModulelist):
    @property
    def reverse_op(self) -> Any:
        return _SplitScales(self.dim)


class _SplitScales(SplitModulelist):
    """In transformers 5.17 the base class also removes a scale's axis of one block."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        stack = next(iter(input_dict.values()))
        shape = (stack[0] if isinstance(stack, list) else stack).shape[1:]
        return {key: scale.view(shape) for key, scale in super().convert(input_dict, *args, **kwargs).items()}
