"""Detect from one short call whether a model's memory is quadratic in the sequence length."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OpRecorder(TorchDispatchMode):
    """Records the tensors with two token axes, and counts the ops that would synchronise a GPU."""

    def __init__(self, length):
        super().__init__()
        self.min_size, self.dense, self.num_syncs = length // 2, [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.num_syncs += op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default)
        for value in result if isinstance(result, tuple | list) else [result]:
            if torch.is_tensor(value) and sum(size >= self.min_size for size in value.shape) > 1:
                self.dense.append((op, value.dtype, value.shape))
        return result
