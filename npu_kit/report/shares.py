"""The plot of a drift: its largest shares, by op and by module."""

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from npu_kit.capture.drift.attribution import Drift
from npu_kit.report import style
from npu_kit.report.plots import Picture

_KINDS = {  # colour and hatching
    "rounding": (style.BLUE, ""),
    "fault": (style.VERMILION, "xx"),
    "known issue": (style.AMBER, "//"),
    "choice": (style.PURPLE, ".."),
    "other ranks": (style.GREEN, "||"),
    "not judged": (style.GREY, "--"),
}


def _in_lines(label: str) -> str:
    """Break a long label before its module, so that it leaves room for the bars."""
    return label.replace(" in ", "\nin ", 1) if len(label) > 40 else label


def plot_shares(drift: Drift, count: int) -> Figure:
    """Plot the `count` largest shares of a drift by op and by module, each with its percentage of all shares."""
    shares, modules = drift.shares[:count], dict(list(drift.modules.items())[:count])
    figure = Picture(figsize=(12, 1.6 + 0.34 * len(shares)), layout="constrained")
    by_op, by_module = figure.subplots(1, 2, sharex=True)
    worst = {each.module: each.kind for each in drift.shares if each.is_fault}
    rows = {
        by_op: [(f"{each.op} in {each.module or 'the script'}", each.share, each.kind) for each in shares],
        by_module: [(name or "the script", share, worst.get(name, "")) for name, share in modules.items()],
    }
    for (axes, bars), title in zip(rows.items(), ("By op", "By module"), strict=True):
        for at, (_, share, kind) in enumerate(bars):
            colour, hatch = _KINDS.get(kind, (style.SKY, ""))
            axes.barh(at, share, color=colour, hatch=hatch, edgecolor="white")
        axes.set_yticks(range(len(bars)), [_in_lines(label) for label, *_ in bars], fontsize=9, parse_math=False)
        percentages = axes.secondary_yaxis("right")
        percentages.set_yticks(range(len(bars)), [style.share_of(share, drift.explained) for _, share, _ in bars])
        percentages.tick_params(length=0)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda value, _: style.number(value))
        axes.axvline(0, color=style.INK, linewidth=0.8)
        axes.axvline(drift.total, color=style.INK, linestyle="--", linewidth=1)
        axes.set(title=title, xlabel="share of the drift (dashed: all of it)")
        axes.invert_yaxis()
    kinds = {kind: look for kind, look in _KINDS.items() if any(each.kind == kind for each in shares)}
    keys = [
        Patch(facecolor=colour, hatch=hatch, edgecolor="white", label=kind) for kind, (colour, hatch) in kinds.items()
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=max(len(keys), 1), frameon=False)
    emulated = f". {style.EMULATED}" * any(result.emulated for result in drift.findings.results)
    figure.suptitle(f"The metric lies {drift.total:+.2e} from its float64 value{emulated}")
    return figure
