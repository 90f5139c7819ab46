"""Rowwise quantisation to FP8, alone and fused with the gate."""
