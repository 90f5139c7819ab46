"""Triton kernels and their configs. Nothing here imports an op."""
