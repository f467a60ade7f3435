"""Test one explanation of a failure against the outputs that the kernel gave."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from npu_kit.assessment import assess
from npu_kit.budget.estimate import Z_LIMIT
from npu_kit.budget.tally import Points
from npu_kit.errors import BadInput
from npu_kit.result import Evidence

# True: it fits. False: it is refuted. None: its own budget is too wide here for a fit to mean anything.
Fit = bool | None
_MAX_STEPS = 256  # of a recurrent op, whose dozens of rivals would take minutes
MAX_WORK = 2**22  # elements: a rival runs in one piece


@dataclass(frozen=True)
class Suspect:
    claim: str  # "the kernel <does this>"
    fits: Callable[[Evidence], Fit]
    loose: bool = False  # it only widens the budget, so it has to fit every failure
    noise: bool = False  # it predicts errors everywhere, and so no pattern


def wrong_points(evidence: Evidence) -> tuple[Points, np.ndarray]:
    """The points of the first tensor that fails, and which of them are wrong."""
    figures = evidence.assessment.failing[0]
    points = evidence.assessment.points[figures.name]
    return points, points.z > (Z_LIMIT if figures.failed else min(figures.rms_limit, figures.max_z / 2))


def breaks_down(evidence: Evidence) -> bool:
    points, wrong = wrong_points(evidence)
    return bool((~np.isfinite(points.got[wrong]) | (points.got[wrong] == 0)).mean() > 0.5)


def held_to(evidence: Evidence, *, nearer: bool = False, unstable: bool = False, **changes: Any) -> Fit:
    """Only the pass that fails is judged again: a kernel's two passes may be wrong in different ways.

    With `nearer`, the fit must come from other true values, and not just from a wider budget. An `unstable`
    formula also fits by losing all its accuracy, since it does so only on the inputs that it is known for.
    """
    call, backward = evidence.call, evidence.assessment.failing[0].is_gradient
    steps = call.op.steps(call.inputs, call.options) * (3 if backward else 1)
    if call.op.work(call.inputs, call.options) > MAX_WORK or steps > _MAX_STEPS:
        return False
    observed = evidence.observed.of_pass(backward=backward)
    try:
        again = assess(evidence.call, observed, replace(evidence.standard, **changes), stop_early=True)
    except (BadInput, RuntimeError, TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError):
        return False  # a wrong formula need not be defined for this call
    if not again.passed:
        return False
    name, (points, wrong) = evidence.assessment.failing[0].name, wrong_points(evidence)
    before, after = evidence.assessment.figures[name], again.figures[name]
    if nearer and not np.isfinite(points.got[wrong]).any():  # many a formula gives NaN or Inf
        return None
    if after.judged < before.judged and breaks_down(evidence):
        return None if nearer else True  # the kernel breaks down where this formula does
    if after.judged < before.judged / 2:
        return unstable or None
    is_nearer = after.max_abs < before.max_abs / 2 or after.mean_ulp < before.mean_ulp * 0.8 or before.max_z == np.inf
    fills_budget = after.max_z > 0.05  # a far wider budget would cover any small fault
    return (is_nearer if nearer else fills_budget) or None


def supposing(claim: str, *, loose: bool = False, **changes: Any) -> Suspect:
    return Suspect(
        claim, partial(held_to, nearer=not loose, **changes), loose, noise=loose and "unstable" not in changes
    )
