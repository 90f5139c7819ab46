"""What the tests of relative attention share."""

import contextlib

import pytest
import torch

from environment import BACKENDS

for_each_backend = pytest.mark.parametrize("backend", BACKENDS)
for_each_kernel_backend = pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "torch"])


@contextlib.contextmanager
def use_deterministic(enabled=True):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
