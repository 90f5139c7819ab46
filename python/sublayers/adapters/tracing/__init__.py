"""Matches a forward method by symbolic tracing, and guards what the trace assumed."""
