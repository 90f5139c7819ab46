"""One package for each op."""
