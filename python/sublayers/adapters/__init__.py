"""Put the fused ops into a model that already exists. See docs/patching.md."""

from ._patching import patch, unpatch
from ._report import PatchReport
from ._swap import restore_patched as restore_patched

__all__ = ["PatchReport", "patch", "unpatch"]
