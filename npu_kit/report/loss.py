"""The plot of what a quantisation scheme loses."""

import numpy as np
from matplotlib.figure import Figure

from npu_kit.judging.loss import Loss
from npu_kit.report import style
from npu_kit.report.plots import Picture


def plot_loss(loss: Loss, title: str) -> Figure:
    """Plot the quantisation error against the value at full precision, beside a histogram of that error."""
    figure, error = Picture(figsize=(10, 3.2), layout="constrained"), loss.quantised - loss.full
    by_value, spread = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    by_value.plot(loss.full, error, ".", color=style.GREEN, markersize=2, rasterized=True)
    by_value.set(xlabel="value at full precision", ylabel="quantised, less full precision")
    spread.hist(
        error,
        np.linspace(error.min(), error.max(), 41) if np.ptp(error) else 1,
        orientation="horizontal",
        color=style.GREEN,
    )
    spread.set(xlabel="elements")
    figure.suptitle(f"{title}\n{loss}", fontsize=10, parse_math=False)
    return figure
