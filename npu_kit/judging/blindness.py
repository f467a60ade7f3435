"""Decide when a check saw too little of a tensor to count as a pass, and sharpen it first."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch

from npu_kit.budget.adding import in_sorted_order
from npu_kit.budget.sensitivity import BLIND
from npu_kit.budget.tally import FEW, Figures
from npu_kit.judging.assessment import Assessment, Evidence, assess

_LIMITS = {"float32": 0.002, "float64": 0.002, "float16": 0.02}  # of the sensitivity. Any other format has `BLIND`
_OF_A_FEW = 0.025  # a loss has no other elements to show an error in
_QUITE_BLIND = 0.25  # a known issue's budget is there to be wide, but it must not cover just any result
_SUSPECT = 1e-5  # a larger relative error in float32 is worth the measured budget
_DEEP = 32  # steps of a forward pass


def sharpened(evidence: Evidence) -> Evidence:
    """Judge a pass again by a sharper budget, where the rules' may hide an error. Return the evidence that counts.

    A measured budget stands, whatever it finds. A replayed order of adding can only confirm the pass.
    """
    call, observed, settings, first = evidence.call, evidence.observed, evidence.settings, evidence.assessment
    figures = [f for f in first.figures.values() if f.count]
    is_deep = first.steps >= _DEEP * (3 if observed.grads else 1)
    is_blunt = any((f.sensitivity or 0) > _limit(f, first.formats) for f in figures)
    is_suspect = any(_is_suspect(f, first.formats) for f in figures)
    in_doubt = bool(doubts_about(first))
    # The catalogue's formulas lose their budget at NaN and Inf for good, and an audit has many such cases.
    is_plain = call.op.arithmetic.sees_dtypes
    may_shake = (is_deep and (is_plain or call.is_finite)) or (is_plain and not call.op.arithmetic.rounds_inside)
    is_hopeless = settings.shaken or any(f.wrong_non_finite or not f.finite for f in figures)
    if may_shake and not is_hopeless and (in_doubt or is_suspect or (is_deep and is_blunt and is_plain)):
        again = assess(call, observed, shaken := replace(settings, shaken="always"))
        for name in doubts_about(again).keys() - doubts_about(first).keys() if again.passed else ():
            again.figures[name], again.points[name] = first.figures[name], first.points[name]
        evidence, in_doubt = Evidence(call, observed, shaken, again), again.passed and bool(doubts_about(again))
    if in_doubt and is_blunt and call.op.may_sort and all((f.sensitivity or 0) <= BLIND for f in figures):
        in_turn = replace(settings, arithmetic={"on_sum": partial(in_sorted_order, key=None)})
        if (again := assess(call, observed, in_turn)).passed and not doubts_about(again):
            return Evidence(call, observed, in_turn, again)
    return evidence


def _is_suspect(f: Figures, formats: Iterable[torch.dtype]) -> bool:
    is_float32 = all(each.itemsize > 2 for each in formats) and f.dtype == "float32"
    return is_float32 and min((f.sensitivity or 0) / 2, 2**-f.correct_bits) > _SUSPECT


def _limit(f: Figures, formats: Iterable[torch.dtype]) -> float:
    """Return the largest sensitivity with which a tensor passes. It follows the narrowest format in its budget."""
    if f.is_gradient and f.dtype == "bfloat16":  # so far a few layers' rounding goes
        return _QUITE_BLIND
    names = (f.dtype, *(str(each).removeprefix("torch.") for each in formats))
    return max(*(_LIMITS.get(name, BLIND) for name in names), _OF_A_FEW * (f.count <= FEW))


def sensitivity_of(f: Figures, formats: Iterable[torch.dtype]) -> float | None:
    """Return the error that would have kept a tensor from passing.

    A budget may be wider than the limit and yet not blind. A result then passes only if its error is below the limit.
    """
    limit = _limit(f, formats)
    return limit if limit < (f.sensitivity or 0) <= BLIND and 2**-f.correct_bits < 0.95 * limit else f.sensitivity


def doubts_about(assessment: Assessment, *, is_widened: bool = False) -> dict[str, str]:
    """Say, for each tensor of which too little was judged, why. `is_widened` means under an allowed deviation.

    Each tensor stands by itself: a large one that was judged says nothing of a small one that was not.
    """
    doubts = {name: _doubt(f, assessment.formats, is_widened) for name, f in assessment.figures.items()}
    return {name: doubt for name, doubt in doubts.items() if doubt}


def _doubt(f: Figures, formats: Iterable[torch.dtype], is_widened: bool) -> str | None:
    advice = "Try smaller inputs or weights, shorter sums or a wider dtype."
    if f.count and not f.finite:
        return f"every true value of {f.name} is NaN or beyond the dtype, so none of its numbers was judged."
    if 2 * f.judged < f.count:
        return (
            f"only {f.judged / f.count:.0%} of {f.name} could be judged: elsewhere the budget is as large as the "
            f"values, or they are out of range. {advice}"
        )
    if f.wrong_non_finite:
        return (
            f"{f.wrong_non_finite} elements of {f.name} are NaN or Inf for a finite true value, "
            "where the formula itself overflows or meets NaN or Inf."
        )
    if f.unvouched:
        return (
            f"{f.unvouched} elements of {f.name} have no useful budget, and are near neither their true value nor any "
            "other that the reference could give. Try inputs without near ties, masked rows or overflow."
        )
    seen = sensitivity_of(f, formats) or 0
    if seen > (_QUITE_BLIND if is_widened else _limit(f, formats)):
        size = f"{100 * seen:.2g}%" if seen < 0.1 else f"{seen:.0%}" if seen < 10 else "any size"
        return f"the check is blind: {f.name} would have passed with a relative error of {size}. {advice}"
    return None
