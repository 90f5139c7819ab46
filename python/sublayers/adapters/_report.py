"""What `patch` patched, and what it skipped."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class PatchReport:
    """The result of `patch`. Names are those of `model.named_modules()`. Prints as a table.

    Attributes:
        patched: The modules that are now patched, by this call or an earlier one.
        skipped: For each module that looked like a candidate and was not patched, the reason.
        details: For each patched module, how much of it was fusable when it was patched.
    """

    patched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        outcomes = [("patched", name, self.details.get(name, "")) for name in self.patched]
        outcomes += [("skipped", name, reason) for name, reason in self.skipped.items()]
        groups: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
        for status, name, detail in outcomes:
            groups[status, _get_leaf_name(name), detail].append(name)
        if not groups:
            return "0 patched, 0 skipped: the model has no module of a kind that sublayers fuses"

        rows = [("status", "module", "count", "detail")]
        for (status, _, detail), names in groups.items():
            rows.append((status, _make_name_pattern(names) or "(the model itself)", str(len(names)), detail))
        width = max(len(row[1]) for row in rows)
        lines = [
            f"{status:<7}  {label:<{width}}  {count:>5}  {detail}".rstrip()
            for status, label, count, detail in rows
        ]
        return "\n".join([*lines, f"{len(self.patched)} patched, {len(self.skipped)} skipped"])


def _get_leaf_name(name: str) -> str:
    """The last component of `name` that is not an index."""
    return next((part for part in reversed(name.split(".")) if not part.isdigit()), "")


def _make_name_pattern(names: list[str]) -> str:
    """The common prefix and suffix of `names`, with a star for each index and for the middle."""
    if len(names) == 1:
        return names[0]
    paths = sorted({tuple("*" if part.isdigit() else part for part in name.split(".")) for name in names})
    if len(paths) == 1:
        return ".".join(paths[0])
    head = _get_common_prefix(paths)
    tail = _get_common_prefix([path[len(head) :][::-1] for path in paths])[::-1]
    return re.sub(r"\*(\.\*)+", "*", ".".join((*head, "*", *tail)))


def _get_common_prefix(paths: list[tuple[str, ...]]) -> list[str]:
    columns = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return [parts[0] for parts in columns]
