"""Selects the candidate that runs a pass, and validates it at its first use."""
