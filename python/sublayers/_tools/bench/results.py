"""The format of results files, and the comparisons that tables and plots draw from their rows."""

import collections
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 1
BOUNDS = ("copy", "limit")  # they compute something else, so they are not baselines

Row = dict[str, Any]

_NAMES = ("op", "case", "direction", "implementation")
_METRICS = ("median_ms", "spread_ms", "peak_bytes")
_STRING_FIELDS = (*_NAMES, "dtype", "error", "skipped")
_NUMBER_FIELDS = (*_METRICS, "floor_ms", "flops", "bytes")


def make_document(environment: Row, rows: list[Row]) -> Row:
    return {
        "format_version": FORMAT_VERSION,
        "environment": environment,
        "rows": [row for row in rows if is_measured(row)],
        "unmeasured": [row for row in rows if not is_measured(row)],
    }


def load_results(path: Path) -> tuple[Row, list[Row]]:
    """The environment and all the rows of a file. Raises ValueError for one that holds no results."""
    results = json.loads(path.read_bytes())
    version = results.get("format_version") if isinstance(results, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"expected a format_version of {FORMAT_VERSION}, got {version!r}")
    for key, cls in (("environment", dict), ("rows", list), ("unmeasured", list)):
        if not isinstance(results.get(key), cls):
            raise ValueError(f"expected a {cls.__name__} under {key!r}, got {results.get(key)!r:.40}")
    if not isinstance(gpu := results["environment"].get("gpu"), str | None):
        raise ValueError(f"expected a string or null under 'gpu', got {gpu!r:.40}")
    for key in ("rows", "unmeasured"):
        for index, row in enumerate(results[key]):
            _check_row(f"entry {index} of {key!r}", row, needs_metrics=key == "rows")
    return results["environment"], results["rows"] + results["unmeasured"]


def _check_row(name: str, row: Any, needs_metrics: bool) -> None:
    """Check every field that a table or a plot reads."""
    if not isinstance(row, dict):
        raise ValueError(f"{name} must be an object, got {row!r:.40}")
    for field in (*_NAMES, *(_METRICS if needs_metrics or is_measured(row) else ())):
        if field not in row:
            raise ValueError(f"{name} has no {field!r}")
    if not needs_metrics and row.keys().isdisjoint(("skipped", "error", "peak_bytes")):
        raise ValueError(f"{name} has neither 'skipped' nor 'error'")
    for field, value in row.items():
        if field in _STRING_FIELDS and not isinstance(value, str):
            raise ValueError(f"{name} has {value!r:.40} for {field!r}, which must be a string")
        if field in _NUMBER_FIELDS and not (type(value) in (int, float) and 0 <= value <= sys.float_info.max):
            raise ValueError(
                f"{name} has {value!r:.40} for {field!r}, which must be a finite number, 0 or more"
            )


def is_measured(row: Row) -> bool:
    return "peak_bytes" in row and "error" not in row and "skipped" not in row


def group_rows(rows: Iterable[Row], *fields: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[tuple(map(row.get, fields))].append(row)
    return groups


def get_kind(implementation: str) -> str:
    """One of "default", "variant" (of sublayers), "eager", "baseline" and "bound"."""
    if implementation.startswith("sublayers"):
        return "default" if implementation == "sublayers" else "variant"
    if implementation in BOUNDS:
        return "bound"
    return "eager" if implementation.startswith("eager") else "baseline"


def get_fastest_by_kind(rows: Iterable[Row]) -> dict[str, Row]:
    slowest_first = sorted(filter(is_measured, rows), key=lambda row: -row["median_ms"])
    return {get_kind(row["implementation"]): row for row in slowest_first}


class Comparison(NamedTuple):
    label: str
    default: Row
    eager: Row | None
    baseline: Row | None
    bound: Row | None

    def get_speedup(self, other: Row | None) -> float | None:
        return None if other is None else other["median_ms"] / self.default["median_ms"]


def make_comparisons(rows: Iterable[Row]) -> Iterator[Comparison]:
    """The default of sublayers against the fastest eager variant, and against the fastest other baseline."""
    for (op, case, direction, dtype), group in group_rows(rows, "op", "case", "direction", "dtype").items():
        fastest = get_fastest_by_kind(group)
        if "default" in fastest:
            others = map(fastest.get, ("eager", "baseline", "bound"))
            yield Comparison(
                " ".join(filter(None, (op, case, dtype, direction))), fastest["default"], *others
            )
