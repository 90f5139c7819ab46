"""Kernels of the gated feed-forward: the gate alone, and the two matmuls that fuse it."""
