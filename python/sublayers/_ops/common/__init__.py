"""What the ops and their kernels share: activations, gating and dropout."""
