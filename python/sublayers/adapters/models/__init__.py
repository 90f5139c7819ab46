"""The adapters, with one file for each kind of layer."""
