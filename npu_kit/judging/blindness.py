"""Decide when a check saw too little of a tensor to count as a pass."""

from npu_kit.budget.sensitivity import BLIND
from npu_kit.budget.tally import Figures

_QUITE_BLIND = 0.25  # a known issue's budget is there to be wide, but it must not cover just any result


def doubts_about(figures: dict[str, Figures], *, is_widened: bool) -> dict[str, str]:
    """Say, for each tensor of which too little was judged, why. `is_widened` means under an allowed deviation.

    Each tensor stands by itself: a large one that was judged says nothing of a small one that was not.
    """
    return {name: doubt for name, f in figures.items() if (doubt := _doubt(f, _QUITE_BLIND if is_widened else BLIND))}


def _doubt(f: Figures, blind: float) -> str | None:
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
            "where the formula overflows too."
        )
    blind = _QUITE_BLIND if f.is_gradient and f.dtype == "bfloat16" else blind  # so far a few layers' rounding goes
    if f.sensitivity is not None and f.sensitivity > blind:
        size = f"{f.sensitivity:.0%}" if f.sensitivity < 10 else "any size"
        return f"the check is blind: {f.name} would have passed with a relative error of {size}. {advice}"
    return None
