"""Rival explanations of a failure. Each is a test that the same outputs pass or do not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.assessment import assess
from npu_kit.budget.estimate import Z_LIMIT
from npu_kit.budget.tally import Points
from npu_kit.call import Observed
from npu_kit.dtypes import dtype_name, flush_subnormals, keep_bits
from npu_kit.errors import BadInput
from npu_kit.launch import PREFILL
from npu_kit.ops.op import Formula
from npu_kit.result import Evidence

# True: it fits. False: it is refuted. None: its own budget is too wide here for a fit to mean anything.
Fit = bool | None
_SHORT_TYPES = (torch.float16, torch.bfloat16)
_MAX_WORK = 2**22  # elements: a rival runs in one piece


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


def _breaks_down(evidence: Evidence) -> bool:
    points, wrong = wrong_points(evidence)
    return bool((~np.isfinite(points.got[wrong]) | (points.got[wrong] == 0)).mean() > 0.5)


def _held_to(evidence: Evidence, *, nearer: bool = False, unstable: bool = False, **changes: Any) -> Fit:
    """Only the pass that fails is judged again: a kernel's two passes may be wrong in different ways.

    With `nearer`, the fit must come from other true values, and not just from a wider budget. An `unstable`
    formula also fits by losing all its accuracy, since it does so only on the inputs that it is known for.
    """
    if evidence.call.op.work(evidence.call.inputs, evidence.call.options) > _MAX_WORK:
        return False
    observed, backward = evidence.observed, evidence.assessment.failing[0].is_gradient
    observed = Observed([None] * len(observed.outputs), observed.grads) if backward else Observed(observed.outputs)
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
    if after.judged < before.judged and _breaks_down(evidence):
        return None if nearer else True  # the kernel breaks down where this formula does
    if after.judged < before.judged / 2:
        return unstable or None
    is_nearer = after.max_abs < before.max_abs / 2 or after.mean_ulp < before.mean_ulp * 0.8 or before.max_z == np.inf
    fills_budget = after.max_z > 0.05  # a far wider budget would cover any small fault
    return (is_nearer if nearer else fills_budget) or None


def _if(claim: str, *, loose: bool = False, **changes: Any) -> Suspect:
    return Suspect(
        claim, partial(_held_to, nearer=not loose, **changes), loose, noise=loose and "unstable" not in changes
    )


def _shown(claim: str, test: Callable[[Points, np.ndarray], Any]) -> Suspect:
    def fits(evidence: Evidence) -> bool:
        points, wrong = wrong_points(evidence)
        with np.errstate(all="ignore"):
            return bool(wrong.any() and np.all(test(points, wrong)))

    return Suspect(claim, fits)


def _with_input(formula: Formula, position: int, change: Callable[[Tensor], Tensor]) -> Formula:
    return lambda *xs, **options: formula(*(change(x) if i == position else x for i, x in enumerate(xs)), **options)


def _other_formulas(evidence: Evidence) -> Iterator[Suspect]:
    call, op = evidence.call, evidence.call.op
    yield from (_if(claim, formula=formula) for claim, formula in op.rivals.items())
    for name, option in op.options.items():
        for other in (option.default, *option.others):
            if other != call.options[name]:
                yield _if(f"ignores the option {name}, and computes {name}={other}", options={name: other})
    for position, (name, x) in enumerate(zip(call.names, call.inputs, strict=True)):
        if position and x is not None and x.is_floating_point():
            for like in (torch.zeros_like, torch.ones_like):
                yield _if(f"ignores its input {name}", formula=_with_input(op.formula, position, like))
    if len(op.output_names) > 1:
        yield _if("returns its outputs in swapped order", formula=lambda *xs, **o: op.formula(*xs, **o)[::-1])

    def ignores_upstream(evidence: Evidence) -> Fit:
        ones = [g if g is None else torch.ones_like(g) for g in evidence.call.grad_outputs or ()]
        return bool(ones) and _held_to(replace(evidence, call=replace(evidence.call, grad_outputs=ones)))

    if evidence.assessment.failing[0].is_gradient:
        yield Suspect("ignores the upstream gradient, as if it were all ones", ignores_upstream)


def _other_results(evidence: Evidence) -> Iterator[Suspect]:
    """The right result, spoilt afterwards."""
    points, wrong = wrong_points(evidence)
    name = evidence.assessment.failing[0].name
    with np.errstate(all="ignore"):
        usable = wrong & np.isfinite(points.got / points.want)
        factor, offset = (np.median(x[usable]) if usable.any() else np.nan for x in _differences(points))
        limit, smallest = (np.abs(x[wrong]).max(initial=0) for x in (points.got, points.want))

    def near(p: Points, expected: np.ndarray, gain: float = 1) -> bool:
        judged = np.isfinite(p.sigma + p.want)
        return (p.z > 0).sum() > 8 and (np.abs(p.got - expected) <= 2 * gain * p.allowed)[judged].all()

    yield _shown(f"never writes part or all of {name}: what out= held is still there", lambda p, w: p.got[w] == PREFILL)
    yield _shown("does not propagate NaN: it returns a number for it", lambda p, w: np.isnan(p.want[w]))
    yield _shown(f"saturates: it clamps {name} at {limit:.6g} in size", _is_clamped)
    yield _shown(f"flushes small results to zero, as if all below about {smallest:.2g} were subnormal", _is_flushed)
    yield _shown(f"truncates {name} toward zero instead of rounding to nearest", partial(_is_cut, toward=0))
    yield _shown(f"truncates {name} downward instead of rounding to nearest", partial(_is_cut, toward=-1))
    yield _shown(f"rounds {name} away from zero, not to nearest", partial(_is_cut, toward=1))
    if factor:
        claim = f"flips the sign of {name}" if factor == -1 else f"scales {name} by a constant factor of {factor:.7g}"
        yield _shown(claim, lambda p, w: near(p, p.want * factor, max(1, abs(factor))))
    else:
        yield _shown(
            f"returns zeros for {name}, as if it were missing or never written",
            lambda p, w: len(p.got) > 1 and not p.got.any(),
        )
    yield _shown(f"adds a constant offset of {offset:.3g} to {name}", lambda p, w: near(p, p.want + offset))


def _differences(points: Points) -> tuple[np.ndarray, np.ndarray]:
    return points.got / points.want, points.got - points.want


def _is_clamped(points: Points, wrong: np.ndarray) -> bool:
    """Every wrong result is the largest or the smallest of all, and its truth lies beyond."""
    got, want, low, high = points.got[wrong], points.want[wrong], np.fmin.reduce(points.got), np.fmax.reduce(points.got)
    beyond = ((got == high) & (want > high)) | ((got == low) & (want < low))
    return bool(low < high and (beyond & np.isfinite(got) & (got != 0)).all())


def _is_flushed(points: Points, wrong: np.ndarray) -> bool:
    top = np.abs(points.want[wrong]).max()
    return bool(top < 1e-3 and not points.got[np.abs(points.want) <= top].any())


def _is_cut(points: Points, wrong: np.ndarray, toward: int) -> bool:
    """Within one ulp, and on one side wherever the budget is narrow enough to tell."""
    side = {0: np.sign(points.want), -1: 1, 1: -np.sign(points.want)}[toward]
    shortfall, margin = (points.want - points.got) * side, Z_LIMIT * points.sigma
    telling = np.isfinite(shortfall + margin) & (points.error > 0.1 * points.ulp)
    within = ~(points.error > points.ulp + margin)
    return bool(within.all() and telling.sum() >= 16 and (shortfall[telling] > 0).mean() > 0.98)


def _coarser(evidence: Evidence) -> list[torch.dtype]:
    return [low for low in _SHORT_TYPES if torch.finfo(low).eps > torch.finfo(evidence.call.dtype).eps]


def _other_arithmetic(evidence: Evidence) -> Iterator[Suspect]:
    """Replayed exactly."""
    dtype = evidence.call.dtype
    for bits, like in ((10, "HF32, TF32"), (11, "HF32"), (7, "bfloat16")):
        for truncate in (False, True) if 2.0**-bits > torch.finfo(dtype).eps else ():
            claim = f"has fewer operand bits: it multiplies operands with {bits} mantissa bits ({like})"
            yield _if(claim, arithmetic={"on_operand": partial(keep_bits, bits=bits, truncate=truncate)})
    for low in _coarser(evidence):
        claim = f"rounds its inputs to {dtype_name(low)} precision, which has fewer bits"
        yield _if(claim, on_input=partial(_rounded, dtype=low))
    yield _if("flushes subnormal intermediates to zero", arithmetic={"on_step": partial(flush_subnormals, dtype=dtype)})


def _wider_budgets(evidence: Evidence) -> Iterator[Suspect]:
    dtype, name = evidence.call.dtype, dtype_name(evidence.call.dtype)
    points = wrong_points(evidence)[0]
    for claim, formula in evidence.call.op.weaknesses.items():
        yield _if(claim, loose=True, unstable=True, formula=formula)
    narrow = "has a narrow accumulator: it accumulates its sums in {}, not float32"
    if dtype in _SHORT_TYPES:
        verb = "overflows or underflows" if _breaks_down(evidence) else "rounds"
        claim = f"has only the precision of the stepwise grade, as when it {verb} intermediate values in {name}"
        yield _if(claim, loose=True, require="stepwise", every_step=True)
        yield _if(narrow.format(name), loose=True, require="stepwise", arithmetic={"accumulator": dtype})
    for low in _coarser(evidence):
        got = torch.from_numpy(points.got[points.got == points.got])
        if (_rounded(got, low) == got).float().mean() > 0.99:  # every result has so few bits
            formula, steps = partial(_between_casts, evidence.call.op.formula, low), {"step": low, "store": low}
            claim = f"computes in {dtype_name(low)} precision, with fewer bits than {name}"
            yield _if(claim, loose=True, formula=formula, arithmetic=steps)
            yield _if(narrow.format(dtype_name(low)), loose=True, arithmetic={"accumulator": low, **steps})
    if dtype is torch.float32:
        yield _if("has fewer operand bits in its products, about 10 (HF32, TF32)", loose=True, hf32=True)
        yield from (_if(narrow.format(dtype_name(t)), loose=True, arithmetic={"accumulator": t}) for t in _SHORT_TYPES)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(x.dtype)


def _between_casts(formula: Formula, dtype: torch.dtype, *inputs: Any, **options: Any) -> Any:
    """The budget reads a cast to a 16-bit type as one rounding, and keeps the true value."""

    def cast(x: Any) -> Any:
        return x.to(dtype) if x is not None and x.is_floating_point() else x

    outputs = formula(*map(cast, inputs), **options)
    return tuple(map(cast, outputs)) if isinstance(outputs, tuple) else cast(outputs)


def suspects(evidence: Evidence) -> Iterator[Suspect]:
    """The most specific first."""
    yield from _other_formulas(evidence)
    yield from _other_results(evidence)
    yield from _other_arithmetic(evidence)
    yield from _wider_budgets(evidence)
