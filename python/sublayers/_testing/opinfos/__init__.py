"""The samples, bad inputs and mutations of each op."""
