"""The four views of a tensor's errors. Each draws the budget, and each keeps the worst elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from npu_kit.budget.estimate import Z_LIMIT
from npu_kit.budget.tally import Figures, Points
from npu_kit.report import style
from npu_kit.report.charts import Boxes, Dots, Line, Panel
from npu_kit.report.scales import Scale, error_scale, index_scale, log_scale, value_scale
from npu_kit.report.style import STATUSES, Style

_RATIOS = 1e-3, 1e9  # the ends of an axis of error / budget, at their widest
_DECADES = 12  # at most, on an axis of absolute error
_MAPS = (64, 128), (64, 40), (32, 40), (16, 40), (12, 24)  # rows and columns of cells, from fine to coarse
_MAP_BOXES = 300


@dataclass(frozen=True)
class Layer:
    """One tensor of one result. In an overlay it has a colour and a name of its own."""

    figures: Figures
    points: Points
    own: Style | None = None

    @cached_property
    def status(self) -> np.ndarray:
        """The index in `STATUSES` of each point."""
        points = self.points
        outside, unjudged = points.z > Z_LIMIT, np.isnan(points.sigma) & (points.error > 0)
        tests = [outside & np.isinf(points.error), outside & (self.ratio > 10), outside, unjudged, self.ratio > 0.1]
        statuses = [style.NOT_FINITE, style.FAR_OUTSIDE, style.OUTSIDE, style.UNJUDGED, style.WITHIN]
        return np.select(tests, list(map(STATUSES.index, statuses)), STATUSES.index(style.FAR_WITHIN))

    @cached_property
    def failed(self) -> np.ndarray:
        return self.status >= STATUSES.index(style.OUTSIDE)

    @cached_property
    def ratio(self) -> np.ndarray:
        """Each point's error divided by its budget, so that above 1 fails. It is 0 where there is no budget."""
        with np.errstate(all="ignore"):
            ratio = np.where(np.isnan(self.points.sigma), 0, self.points.error / self.points.allowed)
        return np.where(np.isinf(self.points.z) & np.isinf(self.points.error), np.inf, np.nan_to_num(ratio))

    @cached_property
    def error(self) -> np.ndarray:
        """Each point's absolute error. It is Inf only where that is a failure."""
        return np.where(np.isfinite(self.points.error) | (self.points.z > Z_LIMIT), self.points.error, 0)

    @cached_property
    def allowed(self) -> np.ndarray:
        """Each point's budget. It is NaN where there is none, or where the true value is not finite."""
        return np.where(np.isfinite(self.points.want), self.points.allowed, np.nan)

    def dots(self, x: np.ndarray, y: np.ndarray, chosen: np.ndarray | slice = slice(None)) -> list[Dots]:
        x, y, status = x[chosen], y[chosen], self.status[chosen]
        if self.own:
            outside = Style(self.own.colour, "outside its budget", "x")
            groups = {self.own: ~self.failed[chosen], outside: self.failed[chosen]}
        else:
            groups = {look: status == rank for rank, look in enumerate(STATUSES)}
        return [Dots(look, x[member], y[member]) for look, member in groups.items() if member.any()]

    def ring(self, x: np.ndarray, y: np.ndarray) -> list[Dots]:
        """Return a ring around the worst element, if it is outside its budget. An overlay gets none."""
        worst = self.points.worst(1)
        return [Dots(style.WORST, x[worst], y[worst])] if self.failed.any() and not self.own else []


def ratio_scale(ratios: np.ndarray) -> Scale:
    top = np.clip(ratios[np.isfinite(ratios)].max(initial=0), 10, _RATIOS[1])
    return error_scale("error ÷ budget (above 1 fails)", ratios, _RATIOS[0], top)


def absolute_scale(errors: np.ndarray, budgets: np.ndarray, tails: float = 0.05) -> Scale:
    """Return a log scale for absolute errors that reaches the largest one.

    It may leave out the share `tails` of the smallest errors, and of the extreme budgets.
    """
    seen, budgets = (values[np.isfinite(values) & (values > 0)] for values in (errors, budgets))
    budgets = budgets if len(budgets) else np.array([seen.max(initial=1e-7)])
    widest = min(budgets.max(), 100 * np.quantile(budgets, 1 - tails))
    high = min(max(seen.max(initial=0), widest, 1e-150), 1e150)
    low = min(np.quantile(seen, tails) if len(seen) else high / 1e3, np.quantile(budgets, tails), high / 100)
    return error_scale(
        "absolute error |got − true|", np.append(errors, budgets.max()), max(low, high / 10**_DECADES), high
    )


def ratio_budget(x: Scale, y: Scale) -> list[Dots | Boxes]:
    """Return the shaded zone and the line that mark the budget, in a panel whose y is error over budget."""
    zone = Boxes(style.BEYOND_BUDGET, np.array([[*x.limits, 1, y.limits[1]]]))
    return [zone, Line(style.BUDGET, np.array(x.limits), np.ones(2))]


def distribution(layers: Sequence[Layer]) -> Panel:
    """Return a histogram of the errors.

    One layer is drawn in error over budget. Layers have budgets of their own, so an overlay is drawn in absolute error,
    where less is more accurate.
    """
    is_overlay, errors = len(layers) > 1, [layer.error if len(layers) > 1 else layer.ratio for layer in layers]
    x = absolute_scale(np.hstack(errors), np.array([np.nan])) if is_overlay else ratio_scale(errors[0])
    count = max(layer.figures.count for layer in layers)
    sampled = any(len(layer.ratio) < layer.figures.count for layer in layers)
    y = replace(log_scale("elements (estimated)" if sampled else "elements", 1, count * 1.01), low=0.5, margin=0)
    decades = max(1, round(math.log10(x.high / x.low)))
    bins = decades * max(2, 32 // decades)  # so that an edge falls on the budget
    marks: list[Dots | Boxes] = []
    for position, (layer, error) in enumerate(zip(layers, errors, strict=True)):
        slot = np.floor(x.share(x.place(error)) * bins - 1e-9).clip(0).astype(int)
        typical = layer.points.typical
        weights = np.where(typical, layer.figures.count / typical.sum(), 0)
        # A block's worst element stands for itself alone: it shows only where the even sample found nothing.
        judged = layer.status != STATUSES.index(style.UNJUDGED)
        heights = np.maximum(np.bincount(slot, weights * judged), np.bincount(slot, judged))
        statuses = np.zeros(len(heights), int)
        np.maximum.at(statuses, slot, layer.status)
        left = np.arange(len(heights)) + position / len(layers)
        sides = x.value_at(np.stack([left + 0.05, left + 1 / len(layers) - 0.05], 1) / bins)
        bars = np.column_stack([sides, np.full(len(heights), y.low), heights])
        marks += _boxes(bars[heights > 0], statuses[heights > 0], layer.own)
    if not is_overlay:
        zone = Boxes(style.BEYOND_BUDGET, np.array([[1, x.limits[1], *y.limits]]))
        marks = [zone, *marks, Line(style.BUDGET, np.ones(2), np.array(y.limits))]
    return Panel(f"How far off is {layers[0].figures.name}?", x, y, marks)


def _boxes(edges: np.ndarray, statuses: np.ndarray, own: Style | None = None) -> list[Boxes]:
    return (
        [Boxes(own, edges)]
        if own
        else [Boxes(STATUSES[status], edges[statuses == status]) for status in np.unique(statuses)]
    )


def against_input(layers: Sequence[Layer]) -> Panel:
    """Return a panel of the errors against an input's values, or against the true values if no input lines up."""
    names = [name for name in layers[0].points.inputs if all(name in layer.points.inputs for layer in layers)]
    worst = _with_failures(layers)
    names.sort(key=lambda name: name != worst.figures.name)  # a state, against the state that it replaces
    name = max(names, key=lambda name: _separation(worst.points.inputs[name], worst.failed), default=None)
    values = [layer.points.inputs[name] if name else layer.points.want for layer in layers]
    x = value_scale(f"input value: {name}" if name else f"true value of {layers[0].figures.name}", np.hstack(values))
    return _against("At which inputs?" if name else "At which values?", x, values, layers)


def _with_failures(layers: Sequence[Layer]) -> Layer:
    return max(layers, key=lambda layer: bool(layer.failed.any()))


def _separation(values: np.ndarray, failed: np.ndarray) -> float:
    """Return how well an element's value predicts its failure, or 0 unless that is well beyond chance."""
    parts = np.array_split(failed[np.argsort(values)], min(16, len(values)))
    spread = float(np.var([part.mean() for part in parts]))
    return spread if spread > 3 * failed.var() / len(parts[0]) else 0.0


def against_time(layers: Sequence[Layer], axis: int) -> Panel:
    """Return a panel of the errors against the time step, which is the index along `axis`."""
    figures = layers[0].figures
    x = index_scale(f"time step of {figures.name}", figures.shape[axis])
    return _against("Do they grow over time?", x, [layer.points.index[:, axis] for layer in layers], layers)


def _against(title: str, x: Scale, values: list[np.ndarray], layers: Sequence[Layer]) -> Panel:
    y = absolute_scale(np.hstack([layer.error for layer in layers]), np.hstack([layer.allowed for layer in layers]))
    below, dots, above = [], [], list[Dots]()
    for layer, value in zip(layers, values, strict=True):
        dots += layer.dots(x.place(value), y.place(layer.error))
        known = np.isfinite(value) & np.isfinite(layer.allowed)
        if known.any():
            band, line = _budget_along(x, x.place(value[known]), y.place(layer.allowed[known]))
            below += [] if layer.own else [band]
            above.append(replace(line, style=layer.own.budget) if layer.own else line)
        above += layer.ring(x.place(value), y.place(layer.error))
    return Panel(title, x, y, [*below, *dots, *above])


def _budget_along(x: Scale, places: np.ndarray, allowed: np.ndarray) -> tuple[Boxes, Line]:
    """Return the range of the elements' budgets in each slice of x, as boxes, and a line along their top."""
    slices = 48
    slot = np.minimum(x.share(places) * slices, slices - 1).astype(int)
    order = np.lexsort((allowed, slot))
    slots, starts, counts = np.unique(slot[order], return_index=True, return_counts=True)
    least, most = allowed[order][starts], allowed[order][starts + counts - 1]
    edges = np.column_stack([x.value_at(slots / slices), x.value_at((slots + 1) / slices), least, most])
    middles = x.value_at((slots + 0.5 if len(slots) > 1 else np.clip(slots + [-3, 4], 0, slices)) / slices)
    return Boxes(style.BUDGET_RANGE, edges), Line(style.BUDGET, middles, np.resize(most, len(middles)))


def tensor_map(layer: Layer) -> Panel:
    """Return a panel that shows the tensor as a matrix, with each cell in the colour of its worst element."""
    rank, shape = len(layer.figures.shape), (1, 1, *layer.figures.shape)
    index = np.pad(layer.points.index, ((0, 0), (2, 0)))
    rows, columns = math.prod(shape[:-1]), shape[-1]
    places = np.ravel_multi_index(tuple(index.T[:-1]), shape[:-1]), index[:, -1]
    for cells in _MAPS:  # the finest in which every cell has a point, and that is more than speckle
        edges, statuses = _cells(places, layer.status, (rows, columns), np.minimum((rows, columns), cells))
        if statuses.min() >= 0 and len(statuses) <= _MAP_BOXES:
            break
    x = index_scale(f"index along axis {rank - 1}", columns)
    y = index_scale({1: "one row", 2: "index along axis 0"}.get(rank, f"axes 0 to {rank - 2}, flattened"), rows)
    marks: list[Dots | Boxes] = [*_boxes(edges[statuses >= 0], statuses[statuses >= 0]), *layer.ring(*places[::-1])]
    return Panel("Where in the tensor? (worst of each cell)", x, replace(y, downward=True), marks)


def _cells(
    places: tuple[np.ndarray, ...], statuses: np.ndarray, lengths: tuple[int, int], cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges and the worst status of each run of equal cells in a row. A cell without a point has -1."""
    worst = np.full(cells, -1)
    np.maximum.at(
        worst, tuple(at * n // length for at, n, length in zip(places, cells, lengths, strict=True)), statuses
    )
    rows, columns = (np.ceil(np.arange(n + 1) * length / n) - 0.5 for n, length in zip(cells, lengths, strict=True))
    row, first = np.nonzero(np.diff(worst, prepend=-2))
    last = np.nonzero(np.diff(worst, append=-2))[1]
    return np.column_stack([columns[first], columns[last + 1], rows[row], rows[row + 1]]), worst[row, first]


def along_axis(layers: Sequence[Layer]) -> Panel:
    """Return a panel of the worst element at each index, along the axis on which the failures are most confined."""
    shape = layers[0].figures.shape
    worst = _with_failures(layers)
    slots = [at * min(length, 128) // length for at, length in zip(worst.points.index.T, shape, strict=True)]
    spread = [
        (len(set(slot[worst.failed])) or len(set(slot))) / len(set(slot)) + (len(set(slot)) == 1) for slot in slots
    ]
    axis = min(reversed(range(len(shape))), key=spread.__getitem__)
    x, y = index_scale(f"index along axis {axis}", shape[axis]), ratio_scale(np.hstack([a.ratio for a in layers]))
    if len({layer.figures.dtype for layer in layers}) > 1:  # a coarse dtype may well use less of its wider budget
        return _against("At which index?", x, [layer.points.index[:, axis] for layer in layers], layers)
    zone, line = ratio_budget(x, y)
    dots = []
    for layer in layers:
        at = layer.points.index[:, axis]
        order = np.lexsort((layer.ratio, layer.status))[::-1]
        chosen = order[np.unique((at * min(shape[axis], 300) // shape[axis])[order], return_index=True)[1]]
        dots += layer.dots(at, y.place(layer.ratio), chosen)
    return Panel("Worst at each index", x, y, [zone, *dots, line])
