"""Turn a chart into SVG paths as plain data, without matplotlib, and small enough for a line of results.jsonl."""

from typing import Any

import numpy as np

from npu_kit.judging.result import Result
from npu_kit.report.charts import Boxes, Chart, Dots, Line, Panel
from npu_kit.report.result_charts import chart_of
from npu_kit.report.scales import Scale
from npu_kit.report.style import Style

WIDTH, HEIGHT = 240, 132  # of a panel's frame
_LETTER, _LINE = 6.5, 12  # the width of a digit in a label, and the height of a label
_GRID = 3  # dots that share a cell of this size become one


def sketch_of_result(result: Result) -> dict[str, Any]:
    return sketch_of(chart_of(result))


def sketch_of(chart: Chart) -> dict[str, Any]:
    return {
        "finding": chart.summary[-1],
        "panels": list(map(_panel, chart.panels)),
        "legend": [{"label": style.label, **_look(style)} for style in chart.legend],
    }


def _look(style: Style) -> dict[str, Any]:
    return {"colour": style.colour, "marker": "dashed" if style.dashed else style.marker}


def _pixels(scale: Scale, values: np.ndarray, *, vertical: bool = False) -> np.ndarray:
    first, last = scale.share(np.array(scale.limits))
    share = (scale.share(values) - first) / (last - first)
    return (1 - share) * HEIGHT if vertical else share * WIDTH


def legible(ticks: list[list[Any]], *, vertical: bool) -> list[list[Any]]:
    """Return the ticks, as pixel and label, whose labels do not overlap. The two at the ends are kept first."""
    kept: list[list[Any]] = []
    for at, text in [*ticks[-1:], *ticks[:-1]]:
        room = (_LINE if vertical else _LETTER * (len(text) + len(other) + 1) / 2 for _, other in kept)
        if all(abs(at - place) >= needed for (place, _), needed in zip(kept, room, strict=True)):
            kept.append([at, text])
    return sorted(kept)


def _axis(scale: Scale, *, vertical: bool) -> dict[str, Any]:
    places, texts = np.array([at for at, _ in scale.labelled_ticks]), [text for _, text in scale.labelled_ticks]
    pixels = _pixels(scale, places, vertical=vertical).round().astype(int).tolist()
    return {"label": scale.label, "ticks": [list(tick) for tick in zip(pixels, texts, strict=True)]}


def _panel(panel: Panel) -> dict[str, Any]:
    return {
        "title": panel.title,
        "x": _axis(panel.x, vertical=False),
        "y": _axis(panel.y, vertical=True),
        "paths": [{**_look(mark.style), **_path(panel, mark)} for mark in panel.marks],
    }


def _path(panel: Panel, mark: Dots | Boxes) -> dict[str, str]:
    if isinstance(mark, Boxes):
        sides = np.hstack([_pixels(panel.x, mark.edges[:, :2]), _pixels(panel.y, mark.edges[:, 2:], vertical=True)])
        boxes = sides.round().astype(int).tolist()
        return {"marker": "box", "d": "".join(f"M{a} {c}H{max(b, a + 1)}V{d}H{a}z" for a, b, c, d in boxes)}
    places = np.column_stack([_pixels(panel.y, mark.y, vertical=True), _pixels(panel.x, mark.x)])
    if isinstance(mark, Line):
        return {"d": "M" + " ".join(f"{x:.0f} {y:.0f}" for y, x in places.tolist())}
    if mark.style.marker == "ring":
        return {"d": "".join(f"M{x - 6:.0f} {y:.0f}a6 6 0 1 0 0-.1" for y, x in places.tolist())}
    cells = np.unique((places / _GRID).round().astype(int) @ [1000, 1])
    if mark.style.marker != "o" and len(cells) <= 64:  # more crosses than that would be a blur
        shape = "m-3-3l6 6m0-6l-6 6" if mark.style.marker == "x" else "m0-3l3 5h-6z"
        return {"d": "".join(f"M{cell % 1000 * _GRID} {cell // 1000 * _GRID}{shape}" for cell in cells.tolist())}
    firsts, lasts = cells[np.diff(cells, prepend=-2) > 1].tolist(), cells[np.diff(cells, append=10**9) > 1].tolist()
    runs = (f"M{a % 1000 * _GRID} {a // 1000 * _GRID}h{(b - a) * _GRID}" for a, b in zip(firsts, lasts, strict=True))
    return {"marker": "o", "d": "".join(runs)}
