"""What `compare` returns."""

import collections
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    median_ms: float
    spread_ms: float  # the interquartile range
    peak_bytes: int  # the peak of the bytes that the step allocates in tensors


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`, which describes its attributes. Prints as a table."""

    original: Measurement
    patched: Measurement
    difference: float
    grad_difference: float | None
    routes: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"{'':<10}{'median ms':>12}{'spread ms':>12}{'peak MiB':>12}"]
        for name, each in (("original", self.original), ("patched", self.patched)):
            lines.append(
                f"{name:<10}{each.median_ms:12.3f}{each.spread_ms:12.3f}{each.peak_bytes / 2**20:12.2f}"
            )
        gradients = (
            "no gradients" if self.grad_difference is None else f"{self.grad_difference:.1e} in the gradients"
        )
        lines += [
            "",
            self._format_summary(),
            f"Relative difference: {self.difference:.1e} in the result, {gradients}.",
            "",
        ]
        return "\n".join([*lines, *self._format_routes()])

    def _format_summary(self) -> str:
        if all(route.startswith(("the original forward", "not called")) for route in self.routes.values()):
            return "Nothing was fused in this step, so patch gains nothing here."
        original, patched = self.original, self.patched
        speed = f"{original.median_ms / patched.median_ms:.2f}x as fast"
        if not (spread := max(original.spread_ms, patched.spread_ms)):
            speed += " (in one run, which may be noise)"
        elif abs(original.median_ms - patched.median_ms) <= spread:
            speed += " (within the spread)"
        ratio = patched.peak_bytes / original.peak_bytes if original.peak_bytes else None
        memory = "" if ratio is None else f", with {ratio:.0%} of the peak"
        return f"Patched, the step is {speed}{memory}."

    def _format_routes(self) -> list[str]:
        groups = collections.defaultdict(list)
        for name, route in self.routes.items():
            groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), route].append(name)
        lines = []
        for (pattern, route), names in groups.items():
            lines.append(
                f"{pattern} ({len(names)} modules)" if len(names) > 1 else names[0] or "(the model itself)"
            )
            lines += [f"    {part}" for part in route.split(" | ")]
        return lines or ["The model has no module of a kind that sublayers fuses."]
