"""Checking, benchmarking and the command line."""
