"""Stores the results of autotuning and of validation on disk, one small file for each key.

Files are replaced whole, so processes can share the directory without a lock. A file that cannot be read
or written costs only a new measurement or check.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch

logger = logging.getLogger("sublayers")

_entries: dict[Hashable, dict[str, Any]] = {}


def get_cache_directory() -> Path:
    if directory := os.environ.get("SUBLAYERS_CACHE_DIR"):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sublayers")


def load_field(key: Hashable, field: str) -> str | None:
    """The field of the entry under `key`. The disk is asked once for each key."""
    if key not in _entries:
        _entries[key] = _read_entry(key)
    value = _entries[key].get(field)
    return value if isinstance(value, str) else None


def save_entry(key: Hashable, unless_stored: str | None = None, **fields: Any) -> None:
    """Store `fields` under `key`, or load the stored entry if it has the field `unless_stored`."""
    _entries[key] = entry = {"key": _describe_key(key), **fields}
    try:
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=get_cache_directory()) as temporary_directory:
            temporary_path = Path(temporary_directory, "entry")
            temporary_path.write_text(json.dumps(entry, indent=1))
            if unless_stored is not None:
                try:
                    _get_path(key).hardlink_to(temporary_path)  # atomic, and fails if the file exists
                    return
                except OSError:  # or the file system has no hard links
                    if isinstance((stored := _read_entry(key)).get(unless_stored), str):
                        _entries[key] = stored
                        return
            temporary_path.replace(_get_path(key))
    except OSError as error:
        logger.warning(
            "cannot store a measurement or a validation result in %s: %s", get_cache_directory(), error
        )


def _read_entry(key: Hashable) -> dict[str, Any]:
    try:
        return dict(json.loads(_get_path(key).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def _get_path(key: Hashable) -> Path:
    return get_cache_directory() / f"{hashlib.sha256(_describe_key(key).encode()).hexdigest()[:32]}.json"


def _describe_key(key: Hashable) -> str:
    return f"{key!r} with {_get_versions()}"


@functools.cache
def _get_versions() -> dict[str, str]:
    versions = {"torch": str(torch.__version__)}
    for package in ("sublayers", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
