"""A chart as plain data. `plots` draws one with matplotlib, and `sketch` as SVG for the report."""

from dataclasses import dataclass, field, replace

import numpy as np

from npu_kit.report.scales import Scale
from npu_kit.report.style import BUDGET_RANGE, STATUSES, Style


@dataclass(frozen=True)
class Dots:
    style: Style
    x: np.ndarray
    y: np.ndarray


class Line(Dots):
    """Points that are joined by a line, and not marked."""


@dataclass(frozen=True)
class Boxes:
    style: Style
    edges: np.ndarray  # (boxes, 4): left, right, bottom, top


@dataclass(frozen=True)
class Panel:
    title: str
    x: Scale
    y: Scale
    marks: list[Dots | Boxes]  # in the order of drawing


@dataclass(frozen=True)
class Chart:
    title: str
    verdict: str
    summary: list[str]
    emulated: bool
    panels: list[Panel] = field(default_factory=list)

    def without_cause(self) -> "Chart":
        """Return the chart of one result without its cause, for a place that shows the cause as text."""
        return replace(self, summary=self.summary[-1:])

    @property
    def legend(self) -> list[Style]:
        """The labelled styles of all panels, in the legend's order."""
        styles = dict.fromkeys(mark.style for panel in self.panels for mark in panel.marks if mark.style.label)
        return sorted(
            styles,
            key=lambda style: (
                STATUSES.index(style)
                if style in STATUSES
                else len(STATUSES) + style.dashed + 2 * (style == BUDGET_RANGE)
            ),
        )
