"""The grade that each pass of a kernel must reach, and the best one that it does reach."""

from dataclasses import replace

import torch

from npu_kit.core.records import Call, Observed
from npu_kit.judging.assessment import BudgetSettings, Evidence, assess
from npu_kit.ops.op import Grade


def _passes(observed: Observed) -> dict[str, bool]:
    return {"forward": False, "backward": True} if observed.grads else {"forward": False}


def grades_required(call: Call, observed: Observed, settings: BudgetSettings) -> dict[str, str]:
    return {name: settings.grade(call, backward=backward) for name, backward in _passes(observed).items()}


def grades_reached(evidence: Evidence) -> dict[str, str | None]:
    """Return the best grade of each pass, or None for one that meets no grade."""
    return {name: _best_grade(evidence, backward) for name, backward in _passes(evidence.observed).items()}


def _best_grade(evidence: Evidence, backward: bool) -> Grade | None:
    call, settings = evidence.call, evidence.settings
    observed = evidence.observed.of_pass(backward=backward)
    figures = [f for f in evidence.assessment.figures.values() if f.is_gradient == backward]
    required, passed = settings.grade(call, backward=backward), all(f.passed for f in figures)

    def meets(grade: Grade) -> bool:
        if required != "exact" and (grade == required or call.dtype is torch.float32):  # there the two are one
            return passed
        return assess(call, observed, replace(settings, require=grade), stop_early=True).passed

    if settings.options or settings.autocast:  # it is known to round on the way
        return "stepwise" if passed else None
    if passed and (required == "exact" or all(f.max_abs == 0 for f in figures)):
        return "exact"
    if all(f.needs_no_budget for f in figures) or meets("fused"):
        return "fused"
    return "stepwise" if meets("stepwise") else None
