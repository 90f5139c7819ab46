"""Whether the modules of an encoder may receive packed tokens.

Besides attention, each must transform every token independently, and have no hook that expects `[B, L, C]`.
"""

from collections.abc import Iterable

from torch import nn

from ...._runtime.compat import assume_constant_result
from ....nn._bindings import get_qualified_name
from ..._matcher import ORIGINAL_CLASS_ATTR
from ...fingerprints.verification import iter_wrapped
from .encoder import get_wrapped_child
from .hooks import has_unknown_hook

_ACTIVATIONS = ("GELU", "Hardswish", "LeakyReLU", "Mish", "ReLU", "SiLU", "Sigmoid", "Tanh")
# Prefixes of the qualified names of tokenwise forwards, and of decorators that forward their arguments.
_TOKENWISE_PREFIXES = (
    *(f"torch.nn.modules.activation.{name}." for name in _ACTIVATIONS),
    "torch.nn.modules.container.Sequential.",
    "torch.nn.modules.dropout.Dropout.",
    "torch.nn.modules.linear.",
    "torch.nn.modules.module._forward_unimplemented",  # ModuleList and the other containers
    "torch.nn.modules.normalization.LayerNorm.",
    "torch.nn.modules.normalization.RMSNorm.",
    "torch.nn.modules.sparse.Embedding.",
    "transformers.activations.",
    "transformers.modeling_layers.",
    "transformers.utils.",
    "peft.tuners.ia3.layer.Linear.",
    "peft.tuners.lora.bnb.",
    "peft.tuners.lora.dora.DoraLinearLayer.",
    "peft.tuners.lora.layer.Embedding.",
    "peft.tuners.lora.layer.Linear.",
    "peft.utils.other.AuxiliaryTrainingWrapper.",
    "bitsandbytes.nn.modules.Linear",
    "apex.normalization.",
)


def find_packing_conflict(encoder: nn.Module, child_names: Iterable[str], modeling_module: str) -> str | None:
    """Describe a module under these children of `encoder` that needs the padded layout, or return None.

    The layers that `modeling_module` defines are tokenwise, except for the attention that is replaced.
    """
    pending = [(name, encoder._modules[name]) for name in child_names]
    checked_classes: set[type] = set()
    while pending:
        name, module = pending.pop()
        if module is None or name == "parametrizations":  # These transform weights.
            continue
        if has_unknown_hook(module):
            return f"its {name} ({type(module).__name__}) has a hook, which would receive packed tokens"
        if type(module) not in checked_classes and get_wrapped_child(module) is None:
            if not _is_tokenwise(type(module), modeling_module):
                return f"its {name} ({type(module).__name__}) may mix tokens"
            checked_classes.add(type(module))
        pending += module._modules.items()
    return None


@assume_constant_result
def _is_tokenwise(cls: type[nn.Module], modeling_module: str) -> bool:
    prefixes = (*_TOKENWISE_PREFIXES, f"{modeling_module}.")
    forward = getattr(cls, ORIGINAL_CLASS_ATTR, cls).forward
    return all(get_qualified_name(function).startswith(prefixes) for function in iter_wrapped(forward))
