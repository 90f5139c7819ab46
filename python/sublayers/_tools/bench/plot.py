"""Draws time and memory against size: a row of panels for each function, dtype and direction."""

import io
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .cases import parse_case_name
from .results import Row, get_kind, group_rows, is_measured

_STYLES: dict[str, dict[str, Any]] = {
    "default": {"color": "black", "linewidth": 2.5, "zorder": 3},
    "variant": {"linestyle": "--", "linewidth": 0.8},
    "bound": {"linestyle": ":"},
}


def get_image_formats() -> list[str]:
    return sorted({*Figure().canvas.get_supported_filetypes()} - {"pgf"})  # that one needs LaTeX


def render_image(rows: list[Row], title: str, image_format: str) -> bytes:
    image = io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False}):  # names come from files and the command line
        draw_figure(rows, title).savefig(image, format=image_format, dpi=110)
    return image.getvalue()


def draw_figure(rows: list[Row], title: str) -> Figure:
    groups = group_rows(filter(is_measured, rows), "op", "dtype", "direction")
    figure = Figure(figsize=(11, 0.4 + 3.2 * len(groups)), layout="constrained")
    figure.suptitle(title)
    for panels, (names, group) in zip(
        figure.subplots(len(groups), 2, squeeze=False), groups.items(), strict=True
    ):
        label, sizes = _find_varying_size(group)
        positions = sizes or {case: index for index, case in enumerate(_sort_cases_by_size(group))}
        for axes, field, unit, divisor in zip(
            panels, ("median_ms", "peak_bytes"), ("time, ms", "peak memory, MiB"), (1, 2**20), strict=True
        ):
            for (name,), series in group_rows(group, "implementation").items():
                points = sorted((positions[row["case"]], row[field] / divisor) for row in series)
                axes.plot(
                    *zip(*points, strict=True), marker="o", label=name, **_STYLES.get(get_kind(name), {})
                )
            axes.set(title=" ".join(filter(None, names)), xlabel=label, ylabel=unit)
            _configure_axes(axes, positions, numeric=bool(sizes), values=[row[field] for row in group])
        panels[0].legend(fontsize=7)
    return figure


def _configure_axes(axes: Any, positions: dict[str, int], numeric: bool, values: list[float]) -> None:
    if numeric:
        axes.set_xscale("log")
        axes.set_xticks(list(positions.values()), map(str, positions.values()))
    else:
        axes.set_xticks(list(positions.values()), list(positions), rotation=20, ha="right", fontsize=7)
    if 0 < 10 * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    else:
        axes.set_ylim(bottom=0)
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def _find_varying_size(rows: list[Row]) -> tuple[str, dict[str, int]]:
    """The name of the one size in which the cases differ and its value in each, if there is such a one."""
    parsed = {row["case"]: parse_case_name(row["op"], row["case"]) for row in rows}
    shapes = {case: each[0] for case, each in parsed.items() if each}
    if len(shapes) == len(parsed) and len({frozenset(each[1]) for each in parsed.values() if each}) == 1:
        columns = {axis: [shape[axis] for shape in shapes.values()] for axis in next(iter(shapes.values()))}
        varying = {axis: column for axis, column in columns.items() if len({*column}) > 1}
        if len({tuple(column) for column in varying.values()}) == 1:  # queries and keys may grow together
            return " and ".join(varying), dict(zip(shapes, next(iter(varying.values())), strict=True))
    return "case, by size", {}


def _sort_cases_by_size(rows: list[Row]) -> list[str]:
    work = {
        case: max((row.get("flops", 0), row.get("bytes", 0), row["peak_bytes"]) for row in group)
        for (case,), group in group_rows(rows, "case").items()
    }
    return sorted(work, key=work.__getitem__)
