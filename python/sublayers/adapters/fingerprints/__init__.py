"""Verifies third-party classes by the hashes of their source. The JSON files are generated."""
