"""cuDNN's fused attention with a gradient for its bias, which PyTorch's own cuDNN backend does not return."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .case import check_16_bits, import_baseline

Tensors = dict[str, Tensor]


class _Options(NamedTuple):
    cudnn: Any
    scale: float
    dropout_p: float
    graphs: dict[str, Callable[[Tensors], None]]  # by name, built at their first use


def make_attention(q: Tensor) -> Callable[..., Tensor]:
    """A replacement for `scaled_dot_product_attention` with a bias, for calls of one shape."""
    cudnn, graphs = import_baseline("cudnn", q), {}  # type: ignore[var-annotated]
    check_16_bits("cudnn", q)

    def attend(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout_p: float, scale: float | None = None
    ) -> Tensor:
        options = _Options(cudnn, scale or q.shape[3] ** -0.5, dropout_p, graphs)
        return _Attention.apply(options, *(tensor.contiguous() for tensor in (q, k, v, bias)))

    return attend


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: _Options, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        tensors = {"q": q, "k": k, "v": v, "bias": bias, "o": torch.empty_like(q)}
        tensors["stats"] = q.new_empty((*q.shape[:3], 1), dtype=torch.float32)
        if options.dropout_p:
            tensors |= {
                name: torch.randint(2**31, (1, 1, 1, 1), device=q.device) for name in ("seed", "offset")
            }
        _run_graph(options, "sdpa", tensors, ("o", "stats"))
        ctx.options, ctx.names = options, list(tensors)
        ctx.save_for_backward(*tensors.values())
        return tensors["o"]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True)) | {"dO": grad.contiguous()}
        gradients = {f"d{name.title()}": torch.empty_like(tensors[name]) for name in ("q", "k", "v", "bias")}
        _run_graph(ctx.options, "sdpa_backward", tensors | gradients, ("dQ", "dK", "dV"))
        return None, *gradients.values()


def _run_graph(options: _Options, method: str, tensors: Tensors, returned: tuple[str, ...]) -> None:
    """`tensors` has the keywords of the graph's `method`, and under `returned` the results of that method."""
    if method not in options.graphs:
        options.graphs[method] = _build_graph(options, method, tensors, returned)
    options.graphs[method](tensors)


def _build_graph(
    options: _Options, method: str, tensors: Tensors, returned: tuple[str, ...]
) -> Callable[[Tensors], None]:
    cudnn, types = options.cudnn, options.cudnn.data_type
    dtypes = {torch.bfloat16: types.BFLOAT16, torch.float16: types.HALF}
    dtypes |= {torch.float32: types.FLOAT, torch.int64: types.INT64}
    graph = cudnn.pygraph(
        io_data_type=dtypes[tensors["q"].dtype],
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
    )
    nodes = {
        name: graph.tensor(
            name=name, dim=[*each.shape], stride=[*each.stride()], data_type=dtypes[each.dtype]
        )
        for name, each in tensors.items()
        if name not in returned
    }
    keywords = nodes | {"attn_scale": options.scale} | ({"generate_stats": True} if method == "sdpa" else {})
    if options.dropout_p:
        keywords["dropout"] = options.dropout_p, keywords.pop("seed"), keywords.pop("offset")
    nodes |= dict(zip(returned, getattr(graph, method)(**keywords), strict=True))
    for name in nodes.keys() & {*returned, "dBias"}:
        nodes[name].set_output(True).set_dim([*tensors[name].shape]).set_stride([*tensors[name].stride()])
        nodes[name].set_data_type(dtypes[tensors[name].dtype])
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace_bytes = max(graph.get_workspace_size(), 1)

    def execute_graph(tensors: Tensors) -> None:
        workspace = tensors["q"].new_empty(workspace_bytes, dtype=torch.uint8)
        graph.execute({node: tensors[name].detach() for name, node in nodes.items()}, workspace)

    return execute_graph
