"""Test one explanation of a failure against the outputs that the kernel gave."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import torch

from npu_kit.budget.estimate import Z_LIMIT
from npu_kit.budget.tally import Points
from npu_kit.errors import BadInput
from npu_kit.judging.assessment import Evidence, assess
from npu_kit.ops.op import Formula

# True: it fits. False: it is refuted. None: its own budget is too wide here for a fit to mean anything.
Fit = bool | None
_MAX_STEPS = 256  # of a recurrent op, whose dozens of rivals would take minutes
_SAME_BITS = 0.95  # a library function may differ between devices now and then
# A wrong formula need not be defined for every call.
_UNDEFINED = (BadInput, RuntimeError, TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError)
MAX_WORK = 2**22  # elements: a rival runs in one piece


class Kind(IntEnum):
    """The kinds of cause, the most specific first."""

    FORMULA = 0  # another formula
    SETTING = 1  # the right one, with another option or input
    REPLAY = 2  # other arithmetic, bit for bit
    CONSTANT = 3  # a fitted factor or offset
    OUTPUT = 4  # the right result, changed afterwards
    UNSTABLE = 5  # from here on, only a wider budget
    NOISE = 6  # one that predicts errors everywhere, and so no pattern


@dataclass(frozen=True)
class CandidateCause:
    claim: str  # "the kernel <does this>"
    fits: Callable[[Evidence], Fit]
    kind: Kind


def wrong_points(evidence: Evidence) -> tuple[Points, np.ndarray]:
    """Return the points of the first tensor that fails, and which of them are wrong."""
    figures = evidence.assessment.failing[0]
    points = evidence.assessment.points[figures.name]
    return points, points.z > (Z_LIMIT if figures.failed else min(figures.rms_limit, figures.max_z / 2))


def breaks_down(evidence: Evidence) -> bool:
    """Return whether most of the wrong results are NaN, Inf or zero."""
    points, wrong = wrong_points(evidence)
    return bool((~np.isfinite(points.got[wrong]) | (points.got[wrong] == 0)).mean() > 0.5)


def held_to(evidence: Evidence, *, nearer: bool = False, **changes: Any) -> Fit:
    """Test whether the results pass once the budget's settings have these changes.

    Only the pass that fails is judged again, since a kernel's two passes may be wrong in different ways.
    With `nearer`, the fit must come from other true values, and not just from a wider budget.
    """
    call, backward = evidence.call, evidence.assessment.failing[0].is_gradient
    steps = call.op.steps(call.inputs, call.options) * (3 if backward else 1)
    if call.op.work(call.inputs, call.options) > MAX_WORK or steps > _MAX_STEPS:
        return False
    if (
        evidence.settings.shaken or evidence.assessment.failing[0].fails_without_budget
    ):  # each trial would take many runs
        return False
    observed = evidence.observed.of_pass(backward=backward)
    try:
        again = assess(evidence.call, observed, replace(evidence.settings, **changes), stop_early=True)
    except _UNDEFINED:
        return False
    if not again.passed:
        return False
    name, (points, wrong) = evidence.assessment.failing[0].name, wrong_points(evidence)
    before, after = evidence.assessment.figures[name], again.figures[name]
    if nearer and not (np.isfinite(points.got[wrong]).any() and points.got.any()):  # many a formula gives NaN or zeros
        return None
    is_number = np.isfinite(points.got[wrong]) & (points.got[wrong] != 0)
    if after.unvouched > after.wrong_non_finite and is_number.mean() > 0.25:
        return None  # wrong numbers have only lost their budget
    if nearer and not after.unvouched and 4 * after.judged > before.judged and after.max_abs < np.inf == before.max_abs:
        return True  # it has NaN where the kernel has, and the kernel's numbers elsewhere
    if after.judged < before.judged and breaks_down(evidence):
        is_there = before.judged - after.judged <= 4 * before.failed
        return (is_there and not nearer) or None  # the kernel breaks down where this formula does
    if after.judged < before.judged / 2:
        return None
    if nearer and before.count < 4 and 30 * again.points[name].allowed.max() > before.max_abs:
        return None  # so few numbers would agree with many a formula
    is_nearer = after.max_abs < before.max_abs / 2 or after.mean_ulp < before.mean_ulp * 0.8 or before.max_z == np.inf
    fills_budget = after.max_z > 0.05  # a far wider budget would cover any small fault
    return (is_nearer if nearer else fills_budget) or None


def supposing(claim: str, kind: Kind, **changes: Any) -> CandidateCause:
    return CandidateCause(claim, partial(held_to, nearer=kind < Kind.UNSTABLE, **changes), kind)


def replays(formula: Formula, dtype: torch.dtype | None, evidence: Evidence) -> Fit:
    """Test whether torch, running the formula in `dtype` or the inputs' own, gets the kernel's very bits."""
    call, figures, (points, wrong) = evidence.call, evidence.assessment.failing[0], wrong_points(evidence)
    names = call.result_names
    try:
        own = call.run_plainly(formula, [name == figures.name or None for name in names[-len(call.names) :]], dtype)
        replayed = own.results[names.index(figures.name)]
    except _UNDEFINED:
        return False
    got = replayed.detach().to(getattr(torch, figures.dtype)).double().numpy()[tuple(points.index.T)]
    same = (got == points.got) | (np.isnan(got) & np.isnan(points.got))
    if not wrong.any() or min(same.mean(), same[wrong].mean()) < _SAME_BITS:
        return False
    return len(np.unique(points.got[wrong])) > 3 or None  # a few zeros or NaN may agree by chance


def looks_like_rounding(evidence: Evidence) -> bool:
    """Return whether the errors look like rounding, which is random and touches many elements.

    A wrong scale errs to one side, a wrong tile in few elements, and an approximation alike at neighbouring inputs.
    """
    points = wrong_points(evidence)[0]
    is_off = points.telling & (points.error > 0.55 * points.ulp)
    sides = np.sign((points.got - points.want)[is_off] * points.want[is_off])
    is_rare, is_one_sided = 50 * len(sides) < points.telling.sum(), len(sides) > 16 and abs(sides.mean()) > 0.9
    if (is_rare or is_one_sided) and not breaks_down(evidence):
        return False
    if len(evidence.call.inputs) > 1 or evidence.assessment.failing[0].is_gradient or "x" not in points.inputs:
        return True
    usable = np.flatnonzero(np.isfinite(points.error + points.sigma) & np.isfinite(points.got) & (points.got != 0))
    in_order = usable[np.unique(points.inputs["x"][usable], return_index=True)[1]]
    errors = np.clip((points.got[in_order] - points.want[in_order]) / points.ulp[in_order], -4, 4)
    return len(errors) < 64 or bool(errors[1:] @ errors[:-1] < 0.5 * errors @ errors)
