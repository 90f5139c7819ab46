"""Launches kernels, and captures launches as generated code that later calls replay."""
