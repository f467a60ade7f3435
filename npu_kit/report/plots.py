"""Draw charts with matplotlib.

A grid draws one for every case, so this avoids what is slow there: pyplot, layout engines, mathtext and minor ticks.
"""

import io
import math
import textwrap
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.ticker import FixedFormatter, FixedLocator, NullLocator
from PIL import Image

from npu_kit.judging.result import Result
from npu_kit.report.charts import Boxes, Chart, Line, Panel
from npu_kit.report.result_charts import chart_of, overlay_of
from npu_kit.report.style import EMULATED, EMULATED_COLOUR, INK, VERDICT_COLOURS, Style

# Lengths are in pixels.
_DPI, _WIDTH = 100, 1000
_ROW, _LINE = 255, 18  # the height of a row of panels, and of a line of text
_LEFT, _RIGHT, _ABOVE, _BELOW = 84, 22, 28, 48  # around each panel
_TEXT: dict[str, Any] = {"fontsize": 9, "color": INK, "parse_math": False}


class Picture(Figure):
    """A Figure that shows itself in a notebook without pyplot, as a small PNG."""

    def png(self) -> bytes:
        """Return the figure as a PNG with a palette, which keeps notebooks small."""
        canvas, file = FigureCanvasAgg(self), io.BytesIO()
        with rc_context({"text.hinting": "no_hinting"}):  # hinting each glyph is slow
            canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        image.quantize(255, Image.Quantize.FASTOCTREE).save(file, "png")
        return file.getvalue()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"image/png": self.png()}

    def __repr__(self) -> str:
        return "<Figure of the error against the budget>"


def plot_result(result: Result, tensor: str | None = None) -> Figure:
    """Plot the errors of one output or gradient: by default the worst that fails, or else the first output."""
    return draw(chart_of(result, tensor))


def plot_results(results: Sequence[Result], tensor: str | None = None) -> Figure:
    """Plot several results over each other, to compare devices, dtypes or kernels.

    Args:
        results: Up to four results of one op and one shape.
        tensor: The name of the output or gradient to show, such as "grad x". By default, it is the worst tensor that
            fails, or else the first output.

    Returns:
        A matplotlib figure.

    Example:
        >>> on_cpu = nk.check("gelu", shape=(8, 64), device="cpu")
        >>> emulated = nk.check("gelu", shape=(8, 64), device="emu")
        >>> figure = nk.plot_results([on_cpu, emulated])
    """
    return draw(overlay_of(results, tensor))


def draw(chart: Chart) -> Picture:
    """Draw a chart as a matplotlib figure."""
    title = textwrap.wrap(chart.title, 95 - len(chart.verdict), max_lines=2, placeholder=" …")
    summary = [line for text in chart.summary for line in textwrap.wrap(text, 140, max_lines=2, placeholder=" …")]
    columns = 2 if len(chart.panels) == 4 else max(len(chart.panels), 1)
    rows = math.ceil(len(chart.panels) / columns)
    row = _ROW if rows > 1 else _ROW + 60
    legend = _legend_lines(chart.legend)
    head = 18 + _LINE * (len(title) + len(summary)) + 26 * chart.emulated
    height = head + rows * row + _LINE * len(legend) + 8
    figure = Picture(figsize=(_WIDTH / _DPI, height / _DPI), dpi=_DPI, facecolor="white")
    figure.set_layout_engine("none")

    def write(left: float, top: float, text: str, **look: Any) -> None:
        figure.text(left / _WIDTH, 1 - top / height, text, va="center", **_TEXT | look)

    def badge(colour: str) -> dict[str, Any]:
        return {"weight": "bold", "bbox": {"facecolor": colour, "linewidth": 0, "pad": 3}}

    write(14, 17, chart.verdict.upper(), color="white", fontsize=10, **badge(VERDICT_COLOURS[chart.verdict]))
    for n, line in enumerate(title):
        write(28 + _width(chart.verdict.upper(), 10, "bold"), 17 + n * _LINE, line, fontsize=11, weight="bold")
    if chart.emulated:
        write(14, 24 + _LINE * len(title), EMULATED, **badge(EMULATED_COLOUR))
    for n, line in enumerate(summary):
        write(10, head + 5 - (len(summary) - n) * _LINE, line)
    for n, panel in enumerate(chart.panels):
        left, bottom = n % columns * _WIDTH / columns + _LEFT, height - head - (n // columns + 1) * row + _BELOW
        size = _WIDTH / columns - _LEFT - _RIGHT, row - _ABOVE - _BELOW
        _draw_panel(figure.add_axes((left / _WIDTH, bottom / height, size[0] / _WIDTH, size[1] / height)), panel, size)
    for n, entries in enumerate(legend):
        top = height - 14 - (len(legend) - 1 - n) * _LINE
        for left, style in entries:
            ends = np.array([left, left + 20] if style.dashed else [left + 14]) / _WIDTH
            key = _line(ends, np.full(len(ends), 1 - top / height), style, joined=style.dashed, size=7)
            figure.add_artist(key)
            write(left + 24, top, style.label)
    return figure


@lru_cache(maxsize=256)
def _width(text: str, size: float, weight: str = "normal") -> float:
    font = FontProperties(size=size, weight=weight)
    return RendererAgg(1, 1, _DPI).get_text_width_height_descent(text, font, ismath=False)[0]


def _legend_lines(styles: list[Style]) -> list[list[tuple[float, Style]]]:
    """Break the legend into lines, and return each entry with its left edge."""
    lines: list[list[tuple[float, Style]]] = []
    left = math.inf
    for style in styles:
        width = 40 + _width(style.label, _TEXT["fontsize"])
        if left + width > _WIDTH:
            lines, left = [*lines, []], 10
        lines[-1].append((left, style))
        left += width
    return lines


def _line(x: np.ndarray, y: np.ndarray, style: Style, *, joined: bool, size: float) -> Line2D:
    if joined:
        return Line2D(x, y, color=style.colour, linewidth=1.5, linestyle="--" if style.dashed else "-")
    if style.marker == "ring":
        ring = Line2D(x, y, color=style.colour, linestyle="", marker="o", markersize=9, fillstyle="none")
        ring.set_path_effects([withStroke(linewidth=3.5, foreground="white")])  # so that it shows on brown
        return ring
    edge = 1.1 if style.marker == "x" else 0
    return Line2D(x, y, color=style.colour, linestyle="", marker=style.marker, markersize=size, markeredgewidth=edge)


def _draw_panel(axes: Axes, panel: Panel, size: tuple[float, float]) -> None:
    sides = (
        (axes.xaxis, panel.x, axes.set_xscale, axes.set_xlim),
        (axes.yaxis, panel.y, axes.set_yscale, axes.set_ylim),
    )
    for axis, scale, set_scale, set_limits in sides:
        if scale.kind != "linear":
            set_scale(scale.kind, **({"linear_width": scale.linear_width} if scale.kind == "asinh" else {}))
        set_limits(scale.limits)
        axis.set_major_locator(FixedLocator([at for at, _ in scale.labelled_ticks]))
        axis.set_major_formatter(FixedFormatter([text for _, text in scale.labelled_ticks]))
        axis.set_minor_locator(NullLocator())
        axis.set_label_text(scale.label, **_TEXT)
        axis.set_tick_params(labelsize=8.5)
    axes.xaxis.set_label_coords(0.5, -25 / size[1])
    axes.yaxis.set_label_coords(-60 / size[0], 0.5)
    axes.set_title(panel.title, y=1, x=0, ha="left", weight="bold", **_TEXT)
    axes.spines[["top", "right"]].set_visible(False)
    for order, mark in enumerate(panel.marks):
        if isinstance(mark, Boxes):
            corners = mark.edges[:, [[0, 2], [1, 2], [1, 3], [0, 3]]]
            boxes = PolyCollection(list(corners), facecolors=mark.style.colour, linewidths=0, antialiaseds=False)
            axes.add_collection(boxes, autolim=False).set_zorder(order / 100)
        else:
            marked = (3 if len(mark.x) > 200 else 4.5 if len(mark.x) > 10 else 6) + (mark.style.marker != "o")
            line = _line(mark.x, mark.y, mark.style, joined=isinstance(mark, Line), size=marked)
            axes.add_line(line).set_zorder(order / 100)
