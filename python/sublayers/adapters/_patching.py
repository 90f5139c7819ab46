"""`patch` and `unpatch`: which modules of a model are patched, and what the report says of the others."""

import dataclasses
import warnings
from collections.abc import Collection

from torch import nn

from ._matcher import Options, UnsupportedError
from ._precision import find_exclusions, get_precision_failure
from ._registry import find_replacement, wrap_inspection_errors
from ._report import PatchReport
from ._swap import Patch, install_patch, remove_patch
from .models.attention import get_unpadding_adapter


def patch(
    model: nn.Module,
    *,
    recompute: bool = False,
    chunk_tokens: int | None = None,
    unpad: bool = False,
    precision: str | None = None,
    precision_exclude: Collection[str] = (),
) -> PatchReport:
    """Make the supported modules of `model` run on fused ops, in place.

    Parameters, children, hooks and state-dict keys stay as they are, and no other instance of the same
    classes is affected. Patching again replaces the options. A module that cannot be patched is reported and
    left unchanged.

    Args:
        model: Any module. It and all its descendants are considered.
        recompute: Gated feed-forwards save no hidden-size tensor for backward, and recompute two matmuls.
            Quantised projections and adapters are called again in backward. Where a child makes that
            unsafe, as a hook does, one warning gives the reason.
        chunk_tokens: They recompute too, and materialise the hidden layer for at most this many tokens. For
            experts it means `recompute=True`.
        unpad: The encoders of DeBERTa, MPNet, T5, mT5 and UMT5 run their layers on the real tokens alone, and
            return zeros at padded positions. Where this cannot be applied, one warning gives the reason.
        precision: "fp8" runs the large calls of gated feed-forwards in FP8, as in `glu_ffn`, which changes
            results by several percent. LoRA's adapters stay in 16 bits. Stacked experts, and feed-forwards
            with a quantised or hooked projection, keep their dtype, and one warning gives the reason.
        precision_exclude: Modules whose feed-forwards are patched without `precision`. Each is a name of
            `model.named_modules()` or its last components, such as "layers.31".

    Returns:
        A `PatchReport` of the patched modules, and of the skipped ones with the reason for each.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `chunk_tokens` is below 1, `precision` is unknown, or `precision_exclude` names no module
            or lacks `precision`. The model is then unchanged.
    """
    _check_model(model)
    options, report = Options(recompute, chunk_tokens, unpad, precision), PatchReport()
    exclusions = find_exclusions(model, precision_exclude, precision)
    excluded_ids = {id(module) for modules in exclusions.values() for module in modules}
    inlined_ids: set[int] = set()  # Children that a patched parent inlines.
    for name, module in model.named_modules():
        module_options = (
            dataclasses.replace(options, precision=None) if id(module) in excluded_ids else options
        )
        try:
            detail = None if id(module) in inlined_ids else _patch_module(module, module_options, inlined_ids)
        except UnsupportedError as error:
            detail = None
            report.skipped[name] = str(error)
        if detail is None:
            remove_patch(module)
        else:
            report.patched.append(name)
            report.details[name] = detail
    if unpad and (reason := _get_unpad_failure(model, report)):
        warnings.warn(f"unpad=True is not applied: {reason}", stacklevel=2)
    if precision is not None and (message := get_precision_failure(model, report, exclusions)):
        warnings.warn(message, stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Restore the original class and forward of every patched module, in place.

    Args:
        model: A patched model, or any of its submodules.

    Raises:
        TypeError: `model` is not a module.
    """
    _check_model(model)
    for module in model.modules():
        remove_patch(module)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _get_unpad_failure(model: nn.Module, report: PatchReport) -> str | None:
    encoders = [name for name, module in model.named_modules() if get_unpadding_adapter(module) is not None]
    for name in encoders:
        if name in report.skipped:
            return f"patch skipped {name or 'the model'}, because {report.skipped[name]}"
    return None if encoders else f"{type(model).__name__} has no encoder of DeBERTa, MPNet, T5, mT5 or UMT5"


def _patch_module(module: nn.Module, options: Options, inlined_ids: set[int]) -> str | None:
    """The report's detail, or None for an unrelated module."""
    replacement = find_replacement(module, options)
    if replacement is None:
        return None
    with wrap_inspection_errors():
        detail = replacement.describe(module)
        children = [module.get_submodule(path) for path in getattr(replacement, "inlined_children", ())]
    install_patch(module, Patch(replacement, options))
    inlined_ids.update(map(id, children))
    return detail
