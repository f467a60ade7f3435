"""Where a kernel fails: in which part of the tensor, at which inputs, and with what kind of result."""

from collections.abc import Sequence

import numpy as np

from npu_kit.audit.fitting import wrong_points
from npu_kit.budget.tally import Figures
from npu_kit.ops.reductions import TILES
from npu_kit.result import Evidence

_TELLING = 8  # elements: fewer could fall into a pattern by chance


def common_place(failures: Sequence[Evidence]) -> str | None:
    """Where the failed elements lie, unless in most failures they are scattered."""
    failing = [evidence.assessment.failing[0] for evidence in failures]
    places = [_place(figures) for figures in failing]
    scattered = sum(not place and 2 * f.failed <= f.count for place, f in zip(places, failing, strict=True))
    shown = list(filter(None, places))
    enough = len(shown) > scattered and (places[0] or 2 * failing[0].failed <= failing[0].count or len(shown) > 1)
    return max(shown, key=lambda words: "tile" in words) if enough else None


def _place(figures: Figures) -> str | None:
    """A run of indices that holds every failed element, in the order of memory or along one axis."""
    if not figures.failed_from:
        return None
    box = enumerate(zip(figures.failed_from, figures.failed_to, figures.shape, strict=True))
    runs = [("", (*figures.failed_run, figures.count)), *((f" along axis {axis}", run) for axis, run in box)]
    found = [words + axis for axis, run in runs if (words := _run(figures, *run))]
    return max(found, key=lambda words: "tile" in words, default=None)


def _run(figures: Figures, first: int, last: int, length: int) -> str | None:
    def no_accident(span: int) -> bool:
        return (span / length) ** figures.failed < 0.01

    tails = (length % tile for tile in TILES if tile < length and 3 * (length % tile) <= length)
    if (tail := next((tail for tail in tails if length - tail <= first), 0)) and no_accident(tail):
        return f"only in the last, partial tile (the tail, from index {length - tail} of {length})"
    if figures.failed < _TELLING or not no_accident(last + 1 - first):
        return None
    filled = figures.failed / (figures.count * (length - first) / length)  # of all that follows the first failure
    at_a_tile = first >= 32 and first in TILES  # what goes wrong there may fade, as a lost state does
    if 16 * first >= length and (at_a_tile or filled > (0.3 if first >= 64 else 0.9)):
        return f"only beyond a size: from index {first} of {length}"
    return f"only at the indices {first} to {last} of {length}" if 4 * (last + 1 - first) <= length else None


def inputs(evidence: Evidence) -> str | None:
    """A range of one input that holds every failed element, and few others."""
    points, wrong = wrong_points(evidence)
    for name, x in points.inputs.items():
        bad, size = x[wrong], np.abs(x)
        if name.startswith("grad ") or not len(bad):
            continue
        if np.isnan(bad).all() or np.isinf(bad).all() or (bad == 0).all():
            return f"only where {name} is {'NaN' if np.isnan(bad[0]) else 'infinite' if bad[0] else 'exactly zero'}"
        bad = bad[~np.isnan(bad)]
        low, high, smallest, largest = bad.min(), bad.max(), np.abs(bad).min(), np.abs(bad).max()
        ranges = {
            f"only for large inputs, beyond a value: {name} ≥ {low:.4g}": (low > 0, x >= low),
            f"only for negative inputs, beyond a value: {name} ≤ {high:.4g}": (high < 0, x <= high),
            f"only for large inputs, beyond a value: |{name}| ≥ {smallest:.4g}": (low < 0 < high, size >= smallest),
            f"only for small inputs, |{name}| ≤ {largest:.4g}": (True, size <= largest),
            f"only in a range of values, {name} from {low:.4g} to {high:.4g}": (True, (x >= low) & (x <= high)),
        }
        for words, (applies, inside) in ranges.items():
            outside = np.isfinite(x) & ~inside
            if applies and min(len(bad), outside.sum()) >= max(_TELLING, len(bad) / 20) and wrong[inside].mean() > 0.5:
                return words
    return None


def symptom(evidence: Evidence) -> str:
    """What the wrong elements look like: "<name> is ..."."""
    figures, (points, wrong) = evidence.assessment.failing[0], wrong_points(evidence)
    got, want = points.got[wrong], points.want[wrong]
    if figures.failed and (~np.isfinite(got)).mean() > 0.5 and np.isfinite(want).any():
        finite = all(x is None or x.isfinite().all() for x in evidence.call.inputs)
        words = f"{'NaN' if np.isnan(got).any() else 'Inf'} where the true value is finite"
        return f"{name_of_tensor(figures)} is {words}{' (an overflow, or 0/0, on finite inputs)' if finite else ''}"
    if figures.failed and not got.any():
        return f"{name_of_tensor(figures)} is zero where it should not be"
    extent = f"outside the budget at {figures.failed} of {figures.count} elements"
    extent = extent if figures.failed else f"too noisy as a whole (rms z {figures.rms_z:.2g})"
    return f"{name_of_tensor(figures)} is {extent}, with {figures.correct_bits:.1f} correct bits of precision"


def name_of_tensor(figures: Figures) -> str:
    return figures.name.replace("grad ", "the gradient of ", 1) if figures.is_gradient else figures.name
