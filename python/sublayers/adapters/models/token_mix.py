"""The token half of timm's Mixer, gMixer and ResMLP blocks.

timm's stem passes the blocks a transposed view, and each residual sum keeps those strides. A patched
block makes its input contiguous, which therefore copies in the first block alone.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._ops.common.gating import Gating
from ..._ops.token_mix.api import token_matmul
from ...nn._bypass import collect_linear_parameters, get_dropout_p, get_linear_parameters, is_unhooked
from ...nn._gated import apply_packed_gate
from ...nn._mixing import get_norm_kwargs, get_token_parameters, is_op_compatible, mix_tokens
from .._children import get_fusable_activation, get_single_input
from .._matcher import Options, Replacement, UnsupportedError
from .._profitability import is_unprofitable
from ..fingerprints.verification import GuardedReplacement, VerifiedClass, verify_child_class, verify_class

MIXER_BLOCK = "timm.models.mlp_mixer.MixerBlock"
RES_BLOCK = "timm.models.mlp_mixer.ResBlock"
MLP = "timm.layers.mlp.Mlp"
GLU_MLP = "timm.layers.mlp.GluMlp"
DROP_PATH = "timm.layers.drop.DropPath"


def match_module(module: nn.Module, cls: type[nn.Module], options: Options, /) -> Replacement | None:
    block = verify_class(module, MIXER_BLOCK, RES_BLOCK)
    if block is None:
        return None
    inner = ResBlockReplacement() if block.name == RES_BLOCK else _match_mixer(module)
    return GuardedReplacement(block, inner)


def _match_mixer(block: Any) -> Replacement:
    mlp = verify_child_class(block, "mlp_tokens", MLP, GLU_MLP)
    if type(block.mlp_tokens.norm) is not nn.Identity:
        raise UnsupportedError("its token MLP has a norm in the middle")
    try:
        drop_path = verify_class(block.drop_path, DROP_PATH)
    except UnsupportedError:  # It is then called, as any other would be.
        drop_path = None
    return MixerBlockReplacement(mlp, drop_path)


class _TokenMlp(NamedTuple):
    """The current state of `mlp_tokens`."""

    tensors: list[Any]  # each layer's weight and bias
    activation: str
    dropout_p: float


@dataclass(frozen=True)
class MixerBlockReplacement:
    """Mixer's token half as one op; gMixer's as two token matmuls around the fused gate."""

    mlp: VerifiedClass
    drop_path: VerifiedClass | None

    def run(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = _get_fusable_input(block, args, kwargs)
        if x is None:
            return NotImplemented
        mlp, drop_path = block.mlp_tokens, block.drop_path
        state = self._inspect_mlp(mlp)
        if isinstance(state, str) or not is_op_compatible(x, state.tensors):
            return NotImplemented
        x = x.contiguous()
        # The op adds the residual too, unless something is dropped in between.
        residual = get_dropout_p(mlp.drop2) == 0 and self._is_identity(drop_path)
        if self.mlp.name == GLU_MLP:
            mixed = _run_gated_token_mlp(x, block.norm1, mlp, state, residual)
        else:
            mixed = mix_tokens(x, block.norm1, *state, residual)
        x = mixed if residual else x + drop_path(mlp.drop2(mixed.mT).mT)
        return x + drop_path(block.mlp_channels(block.norm2(x)))

    def describe(self, block: Any, /) -> str:
        state = self._inspect_mlp(block.mlp_tokens)
        if isinstance(state, str):
            return f"nothing is fused while {state}"
        weight = state.tensors[0]
        if not is_op_compatible(weight, state.tensors):
            return "nothing is fused while the weights of mlp_tokens are quantised, sharded or mixed"
        if self.mlp.name == GLU_MLP:
            return f"{state.activation} gate between two token matmuls"
        channels = getattr(block.norm1, "normalized_shape", (0,))[-1]
        with_norm = get_norm_kwargs(block.norm1, weight, channels) is not None
        return f"{state.activation} token MLP" + (" and its norm" if with_norm else "")

    def _inspect_mlp(self, mlp: Any) -> _TokenMlp | str:
        """The token MLP, or why it has to be called."""
        if not self.mlp.is_unhooked(mlp):
            return "mlp_tokens is hooked or replaced"
        tensors = collect_linear_parameters((mlp.fc1, mlp.fc2))
        if tensors is None:
            return "a layer of mlp_tokens is not a plain nn.Linear"
        activation = get_fusable_activation(mlp.act)
        if activation is None:
            return "mlp_tokens.act is hooked or not a supported activation"
        dropout_p = get_dropout_p(mlp.drop1)
        if dropout_p is None or not is_unhooked(mlp.norm, nn.Identity):
            return "mlp_tokens.drop1 or mlp_tokens.norm is hooked or replaced"
        if self.mlp.name == GLU_MLP and mlp.chunk_dim != -1:
            return "mlp_tokens does not split its last dimension"
        return _TokenMlp(tensors, activation, dropout_p)

    def _is_identity(self, drop_path: Any) -> bool:
        if self.drop_path is not None and self.drop_path.is_unhooked(drop_path):
            return not drop_path.training or drop_path.drop_prob == 0
        return is_unhooked(drop_path, nn.Identity)


def _run_gated_token_mlp(x: Tensor, norm: nn.Module, mlp: Any, state: _TokenMlp, residual: bool) -> Tensor:
    z = token_matmul(norm(x), *state.tensors[:2])
    # The split is along the token axis, so the halves are also those of each flattened sample.
    hidden = apply_packed_gate(z.flatten(1), Gating(state.activation), not mlp.gate_last)
    mixed = token_matmul(mlp.drop1(hidden.unflatten(1, (z.shape[1] // 2, z.shape[2]))), *state.tensors[2:])
    return x + mixed if residual else mixed


class ResBlockReplacement:
    """ResMLP's linear layer along tokens, between its affine norm and its LayerScale."""

    def run(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = _get_fusable_input(block, args, kwargs)
        layer = None if x is None else get_token_parameters(block.linear_tokens, x)
        if x is None or layer is None:
            return NotImplemented
        x = x.contiguous()
        x = x + block.drop_path(block.ls1 * token_matmul(block.norm1(x), *layer))
        return x + block.drop_path(block.ls2 * block.mlp_channels(block.norm2(x)))

    def describe(self, block: Any, /) -> str:
        if get_linear_parameters(block.linear_tokens) is None:
            return "nothing is fused while linear_tokens is not a plain nn.Linear"
        return "token matmul"


def _get_fusable_input(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    x = get_single_input(args, kwargs)
    return x if x is not None and x.ndim == 3 and not is_unprofitable(block, x) else None
