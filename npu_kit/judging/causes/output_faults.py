"""Causes in which the kernel had the right result, and then changed it. They need no second run of the formula."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.estimate import Z_LIMIT
from npu_kit.budget.row_scales import NARROWEST_ROW, RowScales
from npu_kit.budget.score import Scores
from npu_kit.budget.tally import Points
from npu_kit.devices.placing import PREFILL
from npu_kit.judging.assessment import Evidence, assess
from npu_kit.judging.causes.fitting import MAX_WORK, CandidateCause, Kind, wrong_points


def _shown(claim: str, test: Callable[[Points, np.ndarray], Any], kind: Kind = Kind.OUTPUT) -> CandidateCause:
    def fits(evidence: Evidence) -> bool:
        points, wrong = wrong_points(evidence)
        with np.errstate(all="ignore"):
            return bool(wrong.any() and np.all(test(points, wrong)))

    return CandidateCause(claim, fits, kind)


def output_faults(evidence: Evidence) -> Iterator[CandidateCause]:
    points, wrong = wrong_points(evidence)
    name = evidence.assessment.failing[0].name
    with np.errstate(all="ignore"):
        usable = wrong & np.isfinite(points.got / points.want)
        factor, offset = (np.median(x[usable]) if usable.any() else np.nan for x in _differences(points))
        limit, smallest = (np.abs(x[wrong]).max(initial=0) for x in (points.got, points.want))

    def near(p: Points, expected: np.ndarray, gain: float = 1) -> bool:
        judged = np.isfinite(p.sigma + p.want)
        left = np.abs(p.got - expected)[judged]  # it must be a small part of the error, and within the budget
        return (
            (p.z > 0).sum() > 8
            and 3 * left.sum() < p.error[judged].sum()
            and (left <= gain * (1.5 * p.allowed + 2 * p.ulp)[judged]).all()
        )

    yield _shown(f"never writes part or all of {name}: what out= held is still there", lambda p, w: p.got[w] == PREFILL)
    yield _shown("does not propagate NaN: it returns a number for it", lambda p, w: np.isnan(p.want[w]))
    yield _shown(f"saturates: it clamps {name} at {limit:.6g} in size", _is_clamped)
    yield _shown(f"flushes small results to zero: all below about {smallest:.2g}", _is_flushed)
    yield _shown(f"truncates {name} toward zero instead of rounding to nearest", partial(_is_cut, toward=0))
    yield _shown(f"truncates {name} downward instead of rounding to nearest", partial(_is_cut, toward=-1))
    yield _shown(f"rounds {name} away from zero, not to nearest", partial(_is_cut, toward=1))
    if factor:
        claim = f"flips the sign of {name}" if factor == -1 else f"scales {name} by a constant factor of {factor:.7g}"
        yield _shown(claim, lambda p, w: near(p, p.want * factor, max(1, abs(factor))), Kind.CONSTANT)
    else:
        yield _shown(
            f"returns zeros for {name}, as if it were missing or never written, or a step had overflowed",
            lambda p, w: len(p.got) > 1 and not p.got.any(),
        )
    yield _shown(
        f"adds a constant offset of {offset:.3g} to {name}", lambda p, w: near(p, p.want + offset), Kind.CONSTANT
    )


def scaled_rows(evidence: Evidence) -> Iterator[CandidateCause]:
    """Yield the cause that each row is right but for a factor of its own."""
    if size := _largest_row_scale(evidence):
        claim = f"scales rows of {evidence.assessment.failing[0].name} by wrong factors, up to {100 * size:.2g}% off"
        claim += ", as with an estimate of rsqrt or of a reciprocal, or a rounded one" * (size < 0.01)
        yield CandidateCause(claim, lambda each: each is evidence or bool(_largest_row_scale(each)), Kind.REPLAY)


def _largest_row_scale(evidence: Evidence) -> float:
    """Return the largest relative error of a row, if such errors explain the failure. Otherwise return 0."""
    call, figures, found = evidence.call, evidence.assessment.failing[0], [0.0]

    def observe(name: str, got: Tensor, scores: Scores) -> None:
        if name == figures.name:
            fit = RowScales(scores, got.shape[-1])
            scale = fit.of(scores.got)
            left = (scores.got - (fit.want * (1 + scale[:, None])).flatten()).abs()
            is_rounding = left <= 2 * scores.ulp + Z_LIMIT * scores.sigma
            one_rounding = scores.ulp / 2 + Z_LIMIT * scores.sigma + (fit.want * fit.sigma[:, None]).abs().flatten()
            rounds_once = (left <= one_rounding).double().mean() > 0.995  # a second rounding scales rows a little, too
            is_most = figures.scaled_rows or 1.5 * left.sum() < scores.error.sum() or rounds_once
            fits = is_rounding.all() and is_most and got.shape[-1] >= NARROWEST_ROW
            found.append(scale.abs().where(scale.abs() > Z_LIMIT * fit.sigma, 0).max().item() if fits else torch.inf)

    is_small = call.op.work(call.inputs, call.options) <= MAX_WORK and not evidence.settings.shaken
    if is_small and not figures.is_gradient and figures.shape[-1:] >= (NARROWEST_ROW,) and "float" in figures.dtype:
        assess(call, evidence.observed.of_pass(backward=False), evidence.settings, observe)
    return max(found) if max(found) < 0.5 else 0


def _differences(points: Points) -> tuple[np.ndarray, np.ndarray]:
    return points.got / points.want, points.got - points.want


def _is_clamped(points: Points, wrong: np.ndarray) -> bool:
    """Return whether every wrong result is the largest or the smallest of all, and its truth lies beyond."""
    got, want, low, high = points.got[wrong], points.want[wrong], np.fmin.reduce(points.got), np.fmax.reduce(points.got)
    beyond = ((got == high) & (want > high)) | ((got == low) & (want < low))
    return bool(low < high and len(got) > 2 and (beyond & np.isfinite(got) & (got != 0)).all())


def _is_flushed(points: Points, wrong: np.ndarray) -> bool:
    top = np.abs(points.want[wrong]).max()
    return bool(top < 1e-3 and not points.got[np.abs(points.want) <= top].any())


def _is_cut(points: Points, wrong: np.ndarray, toward: int) -> bool:
    """Return whether the errors are within one ulp, and on one side wherever the budget is narrow enough to tell."""
    side = {0: np.sign(points.want), -1: 1, 1: -np.sign(points.want)}[toward]
    shortfall, margin = (points.want - points.got) * side, Z_LIMIT * points.sigma
    telling = np.isfinite(shortfall) & (margin < 4 * points.ulp) & (points.error > 0.1 * points.ulp)
    within = ~(points.error > points.ulp + margin)
    in_ulps = (shortfall / points.ulp)[telling]  # a wrong scale is on one side too, but goes further
    return bool(within.all() and len(in_ulps) >= 16 and (in_ulps > 0).mean() > 0.98 and np.median(in_ulps) < 0.9)
