"""Adaptive input (Baevski and Auli, 2019) and adaptive softmax (Grave et al., 2017), on tied tables."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_PROJECTION_STD = 0.01


class AdaptiveVocabulary(nn.Module):
    """Tokens by descending frequency, in clusters split at `cutoffs`, each `div_val` times narrower.

    The head softmax covers the first cluster and one entry per tail cluster, which has a separate softmax.
    Input and output share the tables, and all projections except the first cluster's.
    """

    def __init__(self, size: int, width: int, cutoffs: Sequence[int], div_val: int, std: float) -> None:
        super().__init__()
        if not isinstance(cutoffs, Sequence) or any(type(cutoff) is not int for cutoff in cutoffs):
            raise TypeError(f"cutoffs must be a sequence of integers, got {cutoffs!r}")
        self.clusters = list(itertools.pairwise((0, *cutoffs, size)))
        if any(start >= end for start, end in self.clusters):
            raise ValueError(f"cutoffs must increase strictly within (0, vocab_size={size}), got {cutoffs!r}")
        widths = [width // div_val**index for index in range(len(self.clusters))]
        if widths[-1] == 0:
            raise ValueError(f"div_val={div_val} reduces width={width} to 0 in the last cluster")
        self.size, self.width, self.std = size, width, std
        sizes = [end - start for start, end in self.clusters]
        self.tables = nn.ParameterList(torch.empty(shape) for shape in zip(sizes, widths, strict=True))
        self.biases = nn.ParameterList(torch.empty(num_rows) for num_rows in sizes)
        # One projection per cluster, followed by the head's.
        dims = [*widths, width] if div_val > 1 else []
        self.projections = nn.ParameterList(torch.empty(width, dim) for dim in dims)
        self.cluster_head = nn.Linear(width, len(cutoffs)) if cutoffs else None

    def reset_parameters(self) -> None:
        for table, bias in zip(self.tables, self.biases, strict=True):
            nn.init.normal_(table, std=self.std)
            nn.init.zeros_(bias)
        for projection in self.projections:
            nn.init.normal_(projection, std=_PROJECTION_STD)

    def forward(self, tokens: Tensor) -> Tensor:
        """The embeddings, scaled by `sqrt(width)`."""
        embedded = self._embed_cluster(0, tokens)
        for index, (start, _) in enumerate(self.clusters[1:], 1):
            embedded = torch.where((tokens >= start)[..., None], self._embed_cluster(index, tokens), embedded)
        return embedded * self.width**0.5

    def compute_log_probs(self, hidden: Tensor) -> Tensor:
        """The log-probability of every token, `[..., size]`."""
        head, head_size = self._compute_head(hidden), self.clusters[0][1]
        tails = [
            head[..., head_size + index - 1, None] + self._compute_tail(index, hidden)
            for index in range(1, len(self.clusters))
        ]
        return torch.cat([head[..., :head_size], *tails], -1) if tails else head

    def compute_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood of each target. A tail cluster is computed only for its targets."""
        hidden, ids = hidden.flatten(0, -2), targets.flatten().long()
        head_targets, tails = ids, []
        for index, (start, end) in enumerate(self.clusters[1:], 1):
            # The last cluster takes out-of-range targets, so that they raise instead of being ignored.
            in_cluster = (ids >= start) if end == self.size else (ids >= start) & (ids < end)
            head_targets = torch.where(in_cluster, self.clusters[0][1] + index - 1, head_targets)
            rows = in_cluster.nonzero()[:, 0]
            tails.append((rows, _gather_columns(self._compute_tail(index, hidden[rows]), ids[rows] - start)))
        log_probs = _gather_columns(self._compute_head(hidden), head_targets)
        for rows, tail in tails:
            log_probs = log_probs.index_add(0, rows, tail)
        return -log_probs.view(targets.shape)

    def _embed_cluster(self, index: int, tokens: Tensor) -> Tensor:
        """Embed all tokens, clamped to cluster `index`: selecting by value would synchronise the GPU."""
        start, end = self.clusters[index]
        if start > 0:
            tokens = tokens.clamp(min=start)
        if end < self.size:
            tokens = tokens.clamp(max=end - 1)
        embedded = F.embedding(tokens - start, self.tables[index])
        return F.linear(embedded, self.projections[index]) if self.projections else embedded

    def _compute_head(self, hidden: Tensor) -> Tensor:
        hidden = hidden @ self.projections[-1] if self.projections else hidden
        logits = F.linear(hidden, self.tables[0], self.biases[0])
        if self.cluster_head is not None:
            logits = torch.cat((logits, self.cluster_head(hidden)), -1)
        return compute_log_softmax(logits)

    def _compute_tail(self, index: int, hidden: Tensor) -> Tensor:
        hidden = hidden @ self.projections[index] if self.projections else hidden
        return compute_log_softmax(F.linear(hidden, self.tables[index], self.biases[index]))


def compute_log_softmax(logits: Tensor) -> Tensor:
    """In at least float32."""
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _gather_columns(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.gather(1, columns[:, None])[:, 0]
