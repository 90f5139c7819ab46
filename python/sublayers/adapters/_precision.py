"""Which modules get the `precision` of `patch`, and why others that a user would expect do not."""

from collections.abc import Collection

from torch import nn

from ..nn import GLUFeedForward
from ._report import PatchReport
from ._swap import PATCH_ATTR
from .models.feed_forward import looks_gated
from .models.feed_forward_call import GatedReplacement

type Exclusions = dict[str, list[nn.Module]]


def find_exclusions(model: nn.Module, names: Collection[str], precision: str | None) -> Exclusions:
    """For each of `names`, the modules whose name ends with it, and their descendants."""
    if isinstance(names, str) or not isinstance(names, Collection) or {*map(type, names)} - {str}:
        raise TypeError(f"precision_exclude must be a list of module names, got {names!r}")
    if names and precision is None:
        raise ValueError(f'precision_exclude={names!r} needs precision="fp8", got precision=None')
    exclusions = {}
    for name in names:
        modules = model.named_modules(remove_duplicate=False)
        roots = [module for path, module in modules if f".{path}".endswith(f".{name}")]
        if not roots:
            raise ValueError(
                "precision_exclude must hold names of model.named_modules(), or their last components, "
                f"got {name!r}"
            )
        exclusions[name] = [module for root in roots for module in root.modules()]
    return exclusions


def get_precision_failure(model: nn.Module, report: PatchReport, exclusions: Exclusions) -> str | None:
    """One message for all that `patch` can tell before a call. Children are inspected on each call."""
    excluded_ids = {id(module) for modules in exclusions.values() for module in modules}
    names_by_reason: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if id(module) not in excluded_ids and (
            reason := _get_module_failure(module, report.skipped.get(name))
        ):
            names_by_reason.setdefault(reason, []).append(name or "the model")
    failures = [
        f'precision="fp8" is not applied to {first}{f" and {len(rest)} more" if rest else ""}: {reason}'
        for reason, (first, *rest) in names_by_reason.items()
    ]
    if not failures and not any(map(_is_feed_forward, model.modules())):
        failures.append(f'precision="fp8" is not applied: {type(model).__name__} has no gated feed-forward')
    failures += [
        f"precision_exclude has no effect on {name!r}, which contains no patched feed-forward"
        for name, modules in exclusions.items()
        if not any(_is_patched_ffn(module) or _is_stacked_experts(module) for module in modules)
    ]
    return "; ".join(failures) or None


def _get_module_failure(module: nn.Module, skip_reason: str | None) -> str | None:
    if isinstance(module, GLUFeedForward):
        return "GLUFeedForward takes precision itself" if module.precision is None else None
    if _is_stacked_experts(module):
        return "stacked experts have no FP8 matmuls"
    if skip_reason is not None and looks_gated(module, type(module)):
        return f"patch skipped it, because {skip_reason}"
    return None


def _is_patched_ffn(module: nn.Module) -> bool:
    return isinstance(getattr(vars(module).get(PATCH_ATTR), "replacement", None), GatedReplacement)


def _is_feed_forward(module: nn.Module) -> bool:
    return _is_patched_ffn(module) or isinstance(module, GLUFeedForward)


def _is_stacked_experts(module: nn.Module) -> bool:
    """The name decides only whether to warn. Quantised experts may hold no parameter."""
    return "Experts" in type(module).__name__ and not any(map(_is_feed_forward, module.modules()))
