"""Build the chart of a result: choose its tensor, its panels and the sentences above them."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from npu_kit.errors import BadInput, unknown
from npu_kit.judging.assessment import Assessment
from npu_kit.judging.result import WORST_FIRST, Result
from npu_kit.report import panels
from npu_kit.report.charts import Chart
from npu_kit.report.labels import labels_of
from npu_kit.report.panels import Layer
from npu_kit.report.style import OVERLAY_COLOURS, Style, number


def worst_verdict(results: Sequence[Result]) -> str:
    return str(min((result.verdict for result in results), key=WORST_FIRST.index))


def chosen_tensor(results: Sequence[Result], tensor: str | None) -> str | None:
    """Return the name of the tensor to plot, or None if nothing was measured.

    Unless `tensor` names one, it is the worst that fails, or else the first that is no scalar.
    """
    names = list(dict.fromkeys(name for result in results for name in result.figures))
    if tensor is not None and names and tensor not in names:
        raise unknown("tensor", tensor, names)
    failing = (figures.name for result in results for figures in Assessment(result.figures).failing)
    plural = (figures.name for result in results for figures in result.figures.values() if figures.count > 1)
    return tensor or next(itertools.chain(failing, plural, names), None)


def layer_of(result: Result, tensor: str | None, own: Style | None = None) -> Layer | None:
    """Return one tensor of a result as a layer to plot, or None if the result has no elements of it."""
    if tensor is None or tensor not in result.figures or not result.figures[tensor].count:
        return None
    return Layer(result.figures[tensor], result.points[tensor], own)


def chart_of(result: Result, tensor: str | None = None) -> Chart:
    """Return the chart of one tensor of a result."""
    tensor = chosen_tensor([result], tensor)
    layer = layer_of(result, tensor)
    summary = [*filter(None, [result.cause]), _finding(layer)]
    shown = [] if layer is None else [panels.distribution([layer]), panels.against_input([layer])]
    shown += [panels.tensor_map(layer), _last_panel([result], [layer])] if layer and layer.figures.shape else []
    return Chart(result.title, str(result.verdict), summary, result.emulated, shown)


def overlay_of(results: Sequence[Result], tensor: str | None = None) -> Chart:
    """Return one chart for several results of one op and shape, each shown against its own budget."""
    if not 0 < len(results) <= len(OVERLAY_COLOURS):
        raise BadInput(f"An overlay takes 1 to {len(OVERLAY_COLOURS)} results, not {len(results)}.")
    if len(results) == 1:
        return chart_of(results[0], tensor)
    tensor, labels = chosen_tensor(results, tensor), labels_of(results)
    each = [
        layer_of(result, tensor, Style(colour, label))
        for result, colour, label in zip(results, OVERLAY_COLOURS, labels, strict=False)
    ]
    layers = [layer for layer in each if layer]
    if len({result.op for result in results}) > 1 or len({layer.figures.shape for layer in layers}) > 1:
        raise BadInput("Only results of one op and one shape can be overlaid.")
    summary = [
        f"{label}: {result.verdict}. {_finding(layer) if layer else result.cause or _finding(None)}"
        for label, result, layer in zip(labels, results, each, strict=True)
    ]
    summary[:0] = [_ranking(layers)] if len(layers) > 1 else []
    shown = [panels.distribution(layers), panels.against_input(layers)] if layers else []
    if layers and layers[0].figures.shape:
        shown.append(_last_panel([result for result, layer in zip(results, each, strict=True) if layer], layers))
    title = f"{results[0].op} {'x'.join(map(str, results[0].case['shape']))}: {' against '.join(labels)}"
    return Chart(title, worst_verdict(results), summary, any(result.emulated for result in results), shown)


def _ranking(layers: Sequence[Layer]) -> str:
    ranked = sorted(layers, key=lambda layer: -layer.figures.correct_bits)
    each = (f"{a.own and a.own.label} ({number(a.figures.correct_bits).replace('Inf', 'all')})" for a in ranked)
    return f"The most accurate first, with its correct bits: {', then '.join(each)}."


def _last_panel(results: Sequence[Result], layers: Sequence[Layer]) -> panels.Panel:
    axis = results[0].time_axis
    if axis is None:
        return panels.along_axis(layers)
    in_time = "grad x" if layers[0].figures.is_gradient else next(iter(results[0].figures))
    timed = [found for result, a in zip(results, layers, strict=True) if (found := layer_of(result, in_time, a.own))]
    return panels.against_time(timed, axis) if timed else panels.along_axis(layers)


def _finding(layer: Layer | None) -> str:
    """Return a sentence or two that say how the layer's tensor compares with its budget."""
    if layer is None:
        return "There are no elements to plot."
    f, worst = layer.figures, layer.ratio.max()
    if f.failed:
        sides = list(zip(f.failed_from, f.failed_to, strict=True))
        box = ", ".join(str(a) if a == b else f"{a}:{b + 1}" for a, b in sides)
        where = f", in [{box}]" if math.prod(b + 1 - a for a, b in sides) <= f.count / 2 else ""
        how = "a wrong NaN or Inf" if np.isinf(worst) else f"off by {number(worst)} times its budget"
        return f"{f.name}: {f.failed:,} of {f.count:,} outside the budget{where}. The worst element is {how}."
    if f.truncates:
        return f"{f.name}: each element is within its budget, but all are cut toward zero, not rounded."
    if f.is_scaled:
        return f"{f.name}: each element is within its budget, but together they are scaled by {1 + f.scale:.4f}."
    if not f.passed:
        return (
            f"{f.name}: each element is within its budget, but together they are too far off: "
            f"rms z is {number(f.rms_z)}, and its limit {number(f.rms_limit)}."
        )
    if f.judged < f.count / 2:
        return f"{f.name}: only {f.judged:,} of {f.count:,} elements have a budget small enough to judge them."
    if not layer.points.error.any():
        return f"{f.name}: {f.count:,} of {f.count:,} exact."
    unavoidable = ", by the last rounding alone" if f.needs_no_budget else ""
    return f"{f.name}: 0 of {f.count:,} outside the budget. The worst element uses {worst:.0%} of it{unavoidable}."
