"""Describe a failure: where it lies in the tensor, in the op's own terms, at which inputs, and with what result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from torch import Tensor

from npu_kit.budget.tally import Figures
from npu_kit.dtypes import bits_of
from npu_kit.judging.assessment import Evidence
from npu_kit.judging.causes.fitting import wrong_points
from npu_kit.ops.op import Term
from npu_kit.ops.reductions import TILES

_TELLING = 8  # elements: fewer could fall into a pattern by chance
_NEAR = 0.15  # how far apart two draws may put a threshold, as a share of it


class _Shape(IntEnum):
    """The shape of the failed part of a tensor. The most informative comes last."""

    RUN = 0
    ONWARD = 1
    SECTION = 2
    TAIL = 3


@dataclass(frozen=True, order=True)
class _Place:
    shape: _Shape
    is_along_an_axis: bool
    words: str


def common_place(failures: Sequence[Evidence], *, but_for_size: bool = False) -> str | None:
    """Return words that say where the failed elements lie, or None if in most failures they are scattered."""
    failing = [evidence.assessment.failing[0] for evidence in failures]
    places = [max(_places(evidence), default=None) for evidence in failures]
    scattered = sum(not place and 2 * f.failed <= f.count for place, f in zip(places, failing, strict=True))
    shown = list(filter(None, places))
    enough = len(shown) > scattered and (places[0] or 2 * failing[0].failed <= failing[0].count or len(shown) > 1)
    best = max(shown, key=lambda place: place.shape is _Shape.TAIL) if enough else None
    return best.words if best and not (but_for_size and best.shape is _Shape.ONWARD) else None


def _places(evidence: Evidence) -> Iterator[_Place]:
    """Yield each range that holds every failed element, along one axis or in the order of memory."""
    f, call = evidence.assessment.failing[0], evidence.call
    if not f.failed_from or _is_swept(call.inputs[0]):
        return
    terms = call.op.terms(f.name.removeprefix("grad ") if f.is_gradient else f.name, len(f.shape), call.options)
    for term, first, last, length in zip(terms, f.failed_from, f.failed_to, f.shape, strict=True):
        if run := _run(f, first, last, length):
            yield _Place(run[0], True, _along(term.name, *run, last, length))
        if term.sections and f.failed >= _TELLING:
            lowest, highest = (at * len(term.sections) // length for at in (first, last))
            yield from [_Place(_Shape.SECTION, True, f"only in the {term.sections[lowest]}")] * (lowest == highest)
    if len(f.shape) > 1 and (run := _run(f, f.failed_run[0], f.failed_run[1], f.count)):
        start, end = (_index_in_words(terms, np.unravel_index(at, f.shape)) for at in (run[1], f.failed_run[1]))
        words = {
            _Shape.TAIL: f"only in the last, partial tile of the tensor's memory (the tail, from {start})",
            _Shape.ONWARD: f"only beyond a size: after the first {run[1]} elements, from {start}",
            _Shape.RUN: f"only from {start} to {end}",
        }
        yield _Place(run[0], False, words[run[0]])


def _is_swept(x: Tensor) -> bool:
    """Return whether the input goes through its dtype's bit patterns, so that a place there stands for a value."""
    steps = bits_of(x).diff() if x.dim() == 1 and len(x) > 256 and x.is_floating_point() else None
    return steps is not None and bool(steps[0] != 0 and (steps == steps[0]).all())


def _index_in_words(terms: Sequence[Term], index: Sequence[np.intp]) -> str:
    return ", ".join(f"{term.name} {at}" for term, at in zip(terms, index, strict=True))


def _along(name: str, shape: _Shape, first: int, last: int, length: int) -> str:
    if shape is _Shape.TAIL:
        return f"only in the last, partial tile (the tail, from {name} {first} of {length})"
    if shape is _Shape.ONWARD:
        return f"only beyond a size: from {name} {first} of {length}"
    return (
        f"only at {name} {first} of {length}" if first == last else f"only from {name} {first} to {last}, of {length}"
    )


def _run(figures: Figures, first: int, last: int, length: int) -> tuple[_Shape, int] | None:
    """Return the shape and the start of the failed range along a length, or None if it could be chance."""

    def no_accident(span: int) -> bool:
        return (span / length) ** figures.failed < 0.01

    tails = (length % tile for tile in TILES if tile < length and 3 * (length % tile) <= length)
    if (tail := next((tail for tail in tails if length - tail <= first), 0)) and no_accident(tail):
        return _Shape.TAIL, length - tail
    if figures.failed < _TELLING or not no_accident(last + 1 - first):
        return None
    filled = figures.failed / (figures.count * (length - first) / length)  # of all that follows the first failure
    at_a_tile = first >= 32 and first in TILES  # what goes wrong there may fade, as a lost state does
    if 16 * first >= length and first < last and (at_a_tile or filled > (0.3 if first >= 64 else 0.9)):
        return _Shape.ONWARD, first
    return (_Shape.RUN, first) if 4 * (last + 1 - first) <= length or first == last else None


def inputs(failures: Sequence[Evidence]) -> str | None:
    """Return words for a range of one input that holds the failed elements of every failure and few others, or None."""
    each = list(map(wrong_points, failures))
    for name in (name for name in each[0][0].inputs if not name.startswith("grad ")):
        known = [(p.inputs[name], wrong, np.isfinite(p.sigma)) for p, wrong in each if name in p.inputs]
        x, wrong, judged = map(np.concatenate, zip(*known, strict=True))
        bad = x[wrong]
        if len(bad) and len(np.unique(x)) > 1 and (np.isnan(bad).all() or np.isinf(bad).all() or (bad == 0).all()):
            return f"only where {name} is {'NaN' if np.isnan(bad[0]) else 'infinite' if bad[0] else 'exactly zero'}"
        x, wrong = x[judged & ~np.isnan(x)], wrong[judged & ~np.isnan(x)]
        low, high, smallest, largest = (_edge(side, wrong) for side in (x, -x, np.abs(x), -np.abs(x)))
        ranges = {
            "only for large inputs, beyond a value: {name} ≥ {low:.3g}": (low > 0, x >= low),
            "only for negative inputs, beyond a value: {name} ≤ {high:.3g}": (high > 0, x <= -high),
            "only for large inputs, beyond a value: |{name}| ≥ {smallest:.3g}": (True, np.abs(x) >= smallest),
            "only for small inputs, |{name}| ≤ {largest:.3g}": (True, np.abs(x) <= -largest),
            "only in a range of values, {name} from {low:.3g} to {high:.3g}": (True, (x >= low) & (x <= -high)),
        }
        for words, (applies, inside) in ranges.items():
            if applies and inside.any() and wrong[inside].mean() > 0.5:
                return words.format(name=name, low=low, high=-high, smallest=smallest, largest=-largest)
    return None


def _edge(x: np.ndarray, wrong: np.ndarray) -> float:
    """Return the least value that fails, or NaN if the draw may just have ended there.

    To count as an edge, it needs several failed values just above it, and several right ones just below.
    """
    bad, good = np.unique(x[wrong]), np.unique(x[~wrong])
    if len(bad) < _TELLING or not np.isfinite(edge := bad[0]):
        return np.nan
    reach = _NEAR * abs(edge)
    return edge if bad[2] <= edge + reach and ((good < edge) & (good >= edge - reach)).sum() >= 3 else np.nan


def symptom(evidence: Evidence) -> str:
    """Return words that say what the wrong elements look like, in the form "<name> is ..."."""
    figures, (points, wrong) = evidence.assessment.failing[0], wrong_points(evidence)
    got, want = points.got[wrong], points.want[wrong]
    if figures.failed and (~np.isfinite(got)).mean() > 0.5 and np.isfinite(want).any():
        finite = evidence.call.is_finite
        words = f"{'NaN' if np.isnan(got).any() else 'Inf'} where the true value is finite"
        return f"{name_of_tensor(figures)} is {words}{' (an overflow, or 0/0, on finite inputs)' if finite else ''}"
    if figures.failed and not got.any():
        return f"{name_of_tensor(figures)} is zero where it should not be"
    if figures.is_scaled and not figures.failed:
        way = "large" if figures.scale > 0 else "small"
        return f"{name_of_tensor(figures)} is {abs(figures.scale):.2%} too {way} on average"
    if figures.scaled_rows and not figures.failed:
        return f"{name_of_tensor(figures)} has {figures.scaled_rows} rows with a wrong scale"
    extent = f"outside the budget at {figures.failed} of {figures.count} elements"
    extent = extent if figures.failed else f"too noisy as a whole (rms z {figures.rms_z:.2g})"
    return f"{name_of_tensor(figures)} is {extent}, with {figures.correct_bits:.1f} correct bits of precision"


def name_of_tensor(figures: Figures) -> str:
    return figures.name.replace("grad ", "the gradient of ", 1) if figures.is_gradient else figures.name
