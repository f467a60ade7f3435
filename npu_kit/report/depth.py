"""The plot of a comparison: the port's error and its limit, against the depth in the model."""

from matplotlib.figure import Figure

from npu_kit.capture.porting.points import Comparison, name_of
from npu_kit.report import style
from npu_kit.report.plots import Picture

_LOOKS = {
    "pass": (style.BLUE, "o", "only rounding"),
    "inconclusive": (style.GREY, "s", "not judged"),
    "fail": (style.VERMILION, "x", "beyond rounding"),
}
_LOWEST, _HIGHEST = 1e-9, 1e3  # an error of zero, and NaN or Inf, are drawn at the edges


def plot_depth(found: Comparison) -> Figure:
    """Plot each point's error in the order of the run. Gradients follow, from the last layer back to the first."""
    figure = Picture(figsize=(10, 3.8), layout="constrained")
    axes, points = figure.subplots(), found.points
    lowest = min((x / 4 for p in points for x in (p.gap.error, p.gap.floor) if _LOWEST < x < _HIGHEST), default=_LOWEST)
    errors = [min(max(point.gap.error, lowest), _HIGHEST) for point in points]
    if not found.is_bitwise:
        limits = [min(max(point.gap.sensitivity, lowest), _HIGHEST) for point in points]
        axes.plot(limits, "--", drawstyle="steps-mid", color=style.INK, linewidth=0.8, label="limit")
    for verdict, (colour, marker, label) in _LOOKS.items():
        if chosen := [n for n, point in enumerate(points) if point.verdict == verdict]:
            label = "same bits" if found.is_bitwise and verdict == "pass" else label
            axes.scatter(
                chosen, [errors[n] for n in chosen], 14 + 30 * (verdict == "fail"), colour, marker=marker, label=label
            )
    ticks = range(0, len(points), len(points) // 12 + 1)
    labels = [name_of(points[n].module) + " (backward)" * points[n].is_gradient for n in ticks]
    axes.set_xticks(ticks, labels, rotation=25, ha="right", fontsize=7, parse_math=False)
    axes.set(yscale="log", ylabel="relative error (zero is at the bottom)", ylim=(lowest / 1.3, None))
    where = f"the two first differ in {name_of(found.first.module)}" if found.first else f"{len(points)} points"
    emulated = f". {style.EMULATED}" * any(result.emulated for result in found.results)
    axes.set_title(f"{found.verdict.upper()}: {where}{emulated}", parse_math=False)
    if points:
        figure.legend(loc="outside right upper", frameon=False)
    return figure
