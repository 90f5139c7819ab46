"""Transformer-XL's attention layer as a module, and its cache for evaluation."""

import copy
import weakref
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._ops.common.band import Band, Chunk, Window
from .._ops.rel_attention.api import rel_attention
from .._ops.rel_attention.validate_args import check_band
from .._runtime import checks
from .._runtime.hardware import get_autocast_dtype
from ._options import check_float_dtype, check_size
from ._weight_tracking import Generation, Versions, WeightTracker

_CACHED_PROJECTIONS = ("k_proj", "v_proj", "r_proj")


class _Tokens(NamedTuple):
    """Keys and values `[B, capacity, H * D]`, of which `start:end` are in use."""

    keys: Tensor
    values: Tensor
    start: int
    end: int
    num_evicted: int = 0  # how many tokens of the stream came before `start`

    def keep_latest(self, num_tokens: int) -> "_Tokens":
        start = max(self.start, self.end - num_tokens)
        return _Tokens(self.keys, self.values, start, self.end, self.num_evicted + start - self.start)

    def get_keys_values(self, num_pad: int) -> list[Tensor]:
        """The keys and the values, each after `num_pad` padding tokens."""
        if num_pad <= self.start:
            return [cached[:, self.start - num_pad : self.end] for cached in (self.keys, self.values)]
        return [F.pad(cached, (0, 0, num_pad, 0)) for cached in self.get_keys_values(0)]


class _Table(NamedTuple):
    """The projected table `[H, R, D]`, for the distances `max_distance` down to `min_distance`."""

    rows: Tensor
    min_distance: int
    max_distance: int
    clamp_len: int | None


class AttentionCache:
    """One layer's projected keys, values and table, cached from segment to segment in evaluation.

    It gives the results of `memory` without projecting old tokens again. These equal the whole sequence's if
    it holds every unmasked key, and attention is causal or chunked. With `chunk`, unless attention is also
    causal, only the last segment may end inside a chunk; a further call raises `ValueError`.

    It belongs to one layer and one batch of streams. A copy, shallow or deep, continues the streams
    independently. Using it raises `RuntimeError` once `k_proj`, `v_proj` or `r_proj` has been changed by
    `load_state_dict` or an optimiser's step or, outside `torch.compile`, by any other in-place op. A write
    through `.data` is not detected, and an unpickled cache accepts the weights of its first call.

    Args:
        memory_length: The number of latest tokens to keep; all of them by default.
    """

    _layer: weakref.ref[nn.Module] | None = None  # Copies and pickles have none until they are used.
    _generation: Generation | None = None  # Copies keep this and the versions, and pickles do not.
    _versions: Versions | None = None
    _owns_capacity = True  # False once a fork may write past `_tokens.end`.

    def __init__(self, memory_length: int | None = None) -> None:
        self.memory_length = _check_optional_count("memory_length", memory_length)
        self._tokens: _Tokens | None = None
        self._table: _Table | None = None

    @property
    def length(self) -> int:
        """The number of cached tokens."""
        return 0 if self._tokens is None else self._tokens.end - self._tokens.start

    def __getstate__(self) -> dict[str, Any]:
        """Without the spare capacity, into which the original continues to write."""
        tokens = self._tokens
        if tokens is not None:
            keys, values = tokens.get_keys_values(0)
            tokens = _Tokens(keys, values, 0, self.length, tokens.num_evicted)
        return vars(self) | {"_tokens": tokens, "_layer": None, "_generation": None, "_versions": None}

    def __copy__(self) -> Self:
        return self._restore_copy(self.__getstate__())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._restore_copy(copy.deepcopy(self.__getstate__(), memo))

    def _restore_copy(self, state: dict[str, Any]) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(state, _generation=self._generation, _versions=self._versions)
        return duplicate

    def _fork_streams(self, memory_length: int | None) -> "AttentionCache":
        """A cache that continues the streams, while this one keeps its value.

        Both share the buffers. The first fork appends in place, and any other copies them first.
        """
        fork = AttentionCache(memory_length)
        fork._owns_capacity, self._owns_capacity = self._owns_capacity, False
        fork._tokens, fork._table, fork._layer = self._tokens, self._table, self._layer
        fork._generation, fork._versions = self._generation, self._versions
        return fork

    def _append_tokens(self, keys: Tensor, values: Tensor) -> _Tokens:
        """The cached tokens followed by new ones. The cache's value is unchanged until `_commit_call`."""
        batch, num_tokens, width = keys.shape
        old = self._tokens
        if old is None:
            return _Tokens(keys, values, 0, num_tokens)
        cached = old.keys[:, old.start : old.end]
        if (cached.shape[::2], cached.dtype, cached.device) != ((batch, width), keys.dtype, keys.device):
            raise ValueError(
                f"cache holds {cached.dtype} keys {list(cached.shape)} on {cached.device}, "
                f"but x gives {keys.dtype} keys {list(keys.shape)} on {keys.device}"
            )
        if num_tokens == 0:
            return old
        if torch.compiler.is_compiling():  # Each branch on the capacity would multiply the number of graphs.
            old_keys, old_values = old.get_keys_values(0)
            keys, values = torch.cat((old_keys, keys), 1), torch.cat((old_values, values), 1)
            return _Tokens(keys, values, 0, keys.shape[1], old.num_evicted)
        if not self._owns_capacity or old.end + num_tokens > old.keys.shape[1]:
            # Grow by a factor of 1.5, so that copying is amortised over segments.
            padding = (0, 0, 0, num_tokens + (self.length + num_tokens) // 2)
            with torch.inference_mode(False):  # Or no other mode could write to them.
                new_keys, new_values = [F.pad(tensor, padding) for tensor in old.get_keys_values(0)]
            old = _Tokens(new_keys, new_values, 0, self.length, old.num_evicted)
        old.keys[:, old.end : old.end + num_tokens] = keys
        old.values[:, old.end : old.end + num_tokens] = values
        # torch 2.11 cannot compile `_replace`.
        return _Tokens(old.keys, old.values, old.start, old.end + num_tokens, old.num_evicted)

    def _check_weights(self, layer: "RelativeAttention", versions: Versions | None) -> None:
        generation = self._generation
        if generation is None or generation.layer() is not layer:  # A copy may serve a copy of the layer.
            return
        if generation.is_stale or (versions is not None and self._versions not in (None, versions)):
            raise RuntimeError(
                "the layer's weights changed after cache was filled, so its keys and values are stale: start "
                "again with a new AttentionCache, or for a model with memory=None"
            )

    def _check_chunk_boundary(self, band: Band) -> None:
        num_tokens = 0 if self._tokens is None else self._tokens.num_evicted + self.length
        if band.chunk_size is not None and band.right != 0 and num_tokens % band.chunk_size:
            raise ValueError(
                f"cache ends inside a chunk, after {num_tokens} tokens, and that chunk's queries did not "
                f"attend to x: pass multiples of the chunk size, {band.chunk_size}, in all calls but the last"
            )

    def _commit_call(
        self, layer: "RelativeAttention", tokens: _Tokens, table: _Table, versions: Versions | None
    ) -> None:
        if tokens.end - tokens.start > self.length:  # `_append_tokens` has copied any shared buffers.
            self._owns_capacity = True
        self._generation, self._versions = layer._weight_tracker.generation, versions
        self._generation.has_cache = True
        self._tokens = tokens if self.memory_length is None else tokens.keep_latest(self.memory_length)
        self._layer, self._table = weakref.ref(layer), table


class RelativeAttention(nn.Module):
    """Multi-head self-attention with Transformer-XL's relative positions, in linear memory.

    The table is `r_proj` of `[sin(d w), cos(d w)]`, for the distance `d` and the frequencies
    `w = 10000 ** (-2i / features)`. The options from `causal` on are attributes, and may be changed
    between calls.

    Args:
        features: Width of the input and of the output.
        heads: Number of heads.
        head_size: Width of a head; `features // heads` by default.
        bias: Whether the query, key, value and output projections have biases.
        own_biases: Whether the layer has a `content_bias` and a `position_bias`. Layers that share the two
            have none, and are given `biases` in each call. A call without them adds no bias.
        causal: As in `rel_attention`.
        window: As in `rel_attention`. Transformer-XL's `same_length` is `(mem_len - 1, 0)`.
        chunk: As in `rel_attention`.
        clamp_len: Distances beyond this one, either way, share its row of the table.
        dropout_p: Dropout on the attention weights, in training mode.
        table_dropout_p: Dropout on the sinusoids, in training mode.
    """

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        head_size: int | None = None,
        bias: bool = False,
        own_biases: bool = True,
        causal: bool = False,
        window: Window | None = None,
        chunk: Chunk | None = None,
        clamp_len: int | None = None,
        dropout_p: float = 0.0,
        table_dropout_p: float = 0.0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.features = check_size("features", features)
        self.heads = check_size("heads", heads)
        if head_size is None and features % heads:
            raise ValueError(
                f"heads must divide features, {features}, unless head_size is given; got {heads}"
            )
        self.head_size = features // heads if head_size is None else check_size("head_size", head_size)
        check_band(causal, window, chunk)
        self.causal, self.window, self.chunk = causal, window, chunk
        self.clamp_len = _check_optional_count("clamp_len", clamp_len)
        self.dropout_p = checks.check_probability("dropout_p", dropout_p)
        self.table_dropout_p = checks.check_probability("table_dropout_p", table_dropout_p)
        checks.check_bool("bias", bias)
        check_float_dtype(dtype)

        inner = heads * self.head_size
        self.q_proj = nn.Linear(features, inner, bias, device, dtype)
        self.k_proj = nn.Linear(features, inner, bias, device, dtype)
        self.v_proj = nn.Linear(features, inner, bias, device, dtype)
        self.r_proj = nn.Linear(features, inner, False, device, dtype)  # Softmax would cancel a bias.
        self.out_proj = nn.Linear(inner, features, bias, device, dtype)
        self.content_bias = self.position_bias = None
        if checks.check_bool("own_biases", own_biases):
            self.content_bias = nn.Parameter(torch.zeros(heads, self.head_size, device=device, dtype=dtype))
            self.position_bias = nn.Parameter(torch.zeros_like(self.content_bias))
        self._weight_tracker = WeightTracker(self, _CACHED_PROJECTIONS)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_weight_tracker"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._weight_tracker = WeightTracker(self, _CACHED_PROJECTIONS)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        prefixes = tuple(f"{prefix}{name}." for name in _CACHED_PROJECTIONS)
        if any(key.startswith(prefixes) for key in state_dict):
            self._weight_tracker.invalidate_caches()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def reset_parameters(self) -> None:
        """Initialise the projections as `nn.Linear` does, and the two biases to zero."""
        for projection in (self.q_proj, self.k_proj, self.v_proj, self.r_proj, self.out_proj):
            projection.reset_parameters()
        for bias in (self.content_bias, self.position_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        *,
        key_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        cache: AttentionCache | None = None,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Attend from `x`, `[B, L, features]`, to the earlier tokens and to `x` itself.

        Args:
            memory: This layer's earlier inputs, `[B, M, features]`. Detach them to stop their gradient.
            key_mask: `[B, M + L]`, True for the unmasked tokens.
            attn_mask: Broadcasts to `[B, heads, L, M + L]`, True for the unmasked pairs.
            cache: Replaces `memory` under `torch.no_grad()`, with `M = cache.length`. The call adds
                `x` to it. Chunks count from the start of its stream, as they do from that of `memory`.
            biases: The content and the position bias, each `[heads, head_size]`, in place of the layer's.

        Returns:
            A tensor of shape `[B, L, features]`.
        """
        if biases is not None and not (isinstance(biases, tuple | list) and len(biases) == 2):
            raise TypeError(f"biases must be a pair of tensors or None, got {type(biases).__name__}")
        content_bias, position_bias = biases or (self.content_bias, self.position_bias)
        checks.check_float_tensors({"x": x}, {"memory": memory, "content_bias": content_bias})
        if (dtype := get_autocast_dtype(x.device)) is not None and x.dtype != torch.float64:
            x, memory = x.to(dtype), None if memory is None else memory.to(dtype)  # once, for all projections
        self._check_inputs(x, memory, cache)
        context = x if memory is None else torch.cat((memory, x), 1)
        keys, values = self.k_proj(context), self.v_proj(context)
        if cache is not None:
            band = check_band(self.causal, self.window, self.chunk)
            versions = self._weight_tracker.read_versions()
            cache._check_weights(self, versions)
            if x.shape[1]:
                cache._check_chunk_boundary(band)
            tokens = cache._append_tokens(keys, values)
            # The op counts chunks from its first key, so masked keys pad the cache's first chunk.
            num_pad = tokens.num_evicted % (band.chunk_size or 1)
            keys, values = tokens.get_keys_values(num_pad)
            if num_pad:
                key_mask, attn_mask = _pad_masks(keys, num_pad, key_mask, attn_mask)
        table = self._get_table(x, keys.shape[1], cache)
        output = rel_attention(
            self._split_heads(self.q_proj(x)),
            self._split_heads(keys),
            self._split_heads(values),
            table.rows,
            content_bias,
            position_bias,
            causal=self.causal,
            window=self.window,
            chunk=self.chunk,
            key_mask=key_mask,
            attn_mask=attn_mask,
            zero_index=None if torch.jit.is_tracing() else table.max_distance,
            dropout_p=float(self.dropout_p) if self.training else 0.0,
        )
        if cache is not None:
            cache._commit_call(self, tokens, table, versions)
        return self.out_proj(output.transpose(1, 2).flatten(2))

    def extra_repr(self) -> str:
        options = ("heads", "causal", "window", "chunk", "clamp_len", "dropout_p", "table_dropout_p")
        return ", ".join(f"{name}={getattr(self, name)}" for name in options)

    def _check_inputs(self, x: Tensor, memory: Tensor | None, cache: AttentionCache | None) -> None:
        if x.ndim != 3 or x.shape[2] != self.features:
            raise ValueError(f"x must have the shape [B, L, {self.features}], got {list(x.shape)}")
        if memory is not None and (memory.ndim != 3 or memory.shape[::2] != x.shape[::2]):
            raise ValueError(
                f"memory must have the shape [{x.shape[0]}, M, {self.features}], got {list(memory.shape)}"
            )
        if cache is None:
            return
        if not isinstance(cache, AttentionCache):
            raise TypeError(f"cache must be an AttentionCache or None, got {type(cache).__name__}")
        owner = None if cache._layer is None else cache._layer()
        if owner is not None and owner is not self:
            raise ValueError(
                "cache holds the keys of another layer: give each layer an AttentionCache of its own"
            )
        if torch.jit.is_tracing():
            raise ValueError("a trace cannot update cache: pass memory instead")
        if memory is not None:
            raise ValueError("cache stands in for memory: pass one of them, not both")
        if torch.is_grad_enabled():
            raise ValueError("cache keeps no gradients: use it under torch.no_grad(), or pass memory")

    def _split_heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (self.heads, self.head_size)).transpose(-3, -2)

    def _get_table(self, x: Tensor, key_length: int, cache: AttentionCache | None) -> _Table:
        """The rows for just the unmasked distances, or a cached table that includes them."""
        band = check_band(self.causal, self.window, self.chunk)
        if torch.jit.is_tracing():  # A trace records no branch on a length, so it gets every distance.
            min_distance, max_distance = 1 - x.shape[1], key_length - 1
        else:
            min_distance, max_distance = band.get_distance_range(max(x.shape[1], 1), max(key_length, 1))
        clamp_len = _check_optional_count("clamp_len", self.clamp_len)
        # A compiled cache's table grows in step with its keys, so that one graph serves until the cache is
        # full, and one more from then on.
        grows_with_keys = cache is not None and torch.compiler.is_compiling()
        if grows_with_keys:
            max_distance = max(max_distance, key_length - 1)
        cached = None if cache is None else cache._table
        if cached is not None and cached.clamp_len == clamp_len:
            if cached.min_distance <= min_distance:
                if max_distance <= cached.max_distance:
                    return cached
                if grows_with_keys:
                    rows = self._project_distances(x, cached.max_distance + 1, max_distance)
                    return _Table(
                        torch.cat((rows, cached.rows), 1), cached.min_distance, max_distance, clamp_len
                    )
            min_distance = min(min_distance, cached.min_distance)
            max_distance = max_distance + max_distance // 2  # The cache is filling.
        return _Table(
            self._project_distances(x, min_distance, max_distance), min_distance, max_distance, clamp_len
        )

    def _project_distances(self, x: Tensor, min_distance: int, max_distance: int) -> Tensor:
        distances = torch.arange(max_distance, min_distance - 1, -1, device=x.device)
        if self.clamp_len is not None:
            distances = distances.clamp(-self.clamp_len, self.clamp_len)
        sinusoids = F.dropout(
            _make_sinusoids(distances, self.features, x.dtype), self.table_dropout_p, self.training
        )
        return self._split_heads(self.r_proj(sinusoids))


def _pad_masks(
    keys: Tensor, num_pad: int, key_mask: Tensor | None, attn_mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The masks for `keys`, from those for all but the first `num_pad` of them."""
    unpadded_shape = keys.shape[0], keys.shape[1] - num_pad
    checks.check_mask("key_mask", key_mask, "x", keys)
    checks.check_mask("attn_mask", attn_mask, "x", keys)
    checks.check_shape("key_mask", key_mask, unpadded_shape, "[B, Lk]")
    if attn_mask is not None and attn_mask.ndim and attn_mask.shape[-1] != 1:
        checks.check_shape("attn_mask", attn_mask, (*attn_mask.shape[:-1], unpadded_shape[1]), "[..., Lk]")
        attn_mask = F.pad(attn_mask, (num_pad, 0))
    mask = keys.new_ones(unpadded_shape, dtype=torch.bool) if key_mask is None else key_mask
    return F.pad(mask, (num_pad, 0)), attn_mask


def _make_sinusoids(distances: Tensor, features: int, dtype: torch.dtype) -> Tensor:
    compute_dtype = torch.promote_types(dtype, torch.float32)  # bfloat16 cannot count past 256.
    exponents = torch.arange(0, features, 2, dtype=compute_dtype, device=distances.device) / features
    angles = distances[:, None] / 10000**exponents
    return torch.cat((angles.sin(), angles[:, : features // 2].cos()), 1).to(dtype)


def _check_optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else check_size(name, value, min_value=0)
