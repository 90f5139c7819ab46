"""Kernels of the gated experts: routing, grouped matmuls over each expert's rows, and the per-token sums."""
