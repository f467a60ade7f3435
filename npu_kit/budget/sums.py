"""How sums pass variance on, whatever order a kernel adds in."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.adding import Terms, drift_of, peak_of
from npu_kit.budget.estimate import (
    EPS32,
    RULES,
    Arithmetic,
    Estimate,
    Rounding,
    rule,
)
from npu_kit.budget.pointwise import div

SHARED = 0.5  # equal terms round alike: this share of their relative variance does not average out
_SHARED_IN_A_SCALAR = 0.16  # a lone result may be 8σ off, and what all its terms have in common is bounded by 3σ


def with_shared(
    variance: Tensor,
    squares: Tensor,
    result_square: Tensor,
    count: int,
    arithmetic: Arithmetic | None = None,
    each: float = 0,
) -> Tensor:
    """Return the summed variance of a sum's terms, grown by up to their count as far as they are alike.

    Terms that cancel to nothing have had their mean taken off, and so all hold that mean's error. `each` says that the
    terms are themselves sums, of so many.
    """
    alike = torch.where(result_square > 1e-8 * squares, result_square / squares, count)
    if (
        arithmetic and arithmetic.sees_dtypes
    ):  # where most channels have a mean, one without has it in parts that cancel
        alike = alike.clamp_min(alike.median())
    shared = _SHARED_IN_A_SCALAR if (arithmetic or each) and alike.numel() == 1 else SHARED
    shared = shared * each / (1 + shared * (each - 1)) if each and alike.numel() == 1 else shared
    return variance * alike.sub_(1).clamp_min_(0).mul_(shared).add_(1)


def _axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    axes = [dim] if isinstance(dim, int) else list(dim or range(x.dim()))
    return sorted(axis % x.dim() for axis in axes) if x.dim() else []


def excuse_infinite(result: Estimate, real_nan: Tensor) -> Estimate:
    """Give up a sum that is not finite: Inf - Inf depends on the order, and a compensated sum turns Inf into NaN."""
    return result.give_up(~result.value.isfinite() & ~real_nan)


@rule("sum")
def sum_along(
    arithmetic: Arithmetic, x: Estimate, dim: Any = None, keepdim: bool = False, dtype: Any = None, times: float = 1
) -> Any:
    """Follow a sum. `times` is a factor that a kernel may apply to each term, in place of the sum."""
    axes = _axes(x.value, dim)
    if not x.value.is_floating_point():
        return Estimate(x.value.sum(axes, keepdim), None if x.variance is None else x.variance.sum(axes, keepdim))
    if not axes:
        return x
    result, arithmetic.escapes.has_sums = Estimate(x.value.sum(axes, keepdim), None, Rounding.STEP), True
    if arithmetic.values_only or not x.value.numel():
        return result
    rows, shape = x.tame.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes)), result.value.shape
    noise, squares = x.noise(arithmetic), x.square.sum(axes, keepdim)

    def measure() -> Tensor:
        drift = drift_of(rows, rescaled=noise is not None)
        if noise is None and math.frexp(times)[0] != 0.5:
            drift = torch.maximum(drift, drift_of(rows * times, rescaled=False) / 4)  # such kernels add in lanes
        return drift.reshape(shape)

    terms = Terms(
        rows.shape[-1], peak_of(rows).square_().view(shape), squares, x.tame.abs().sum(axes, keepdim), measure
    )
    of_terms = (
        None
        if noise is None
        else with_shared(noise.sum(axes, keepdim), squares, result.square, terms.count, arithmetic)
    )
    if arithmetic.on_sum and x.finite:  # what is left is that a computed term may round the other way
        left = None if of_terms is None else of_terms + terms.peak_square * (terms.count / 96 * EPS32**2)
        return Estimate(arithmetic.on_sum(rows).reshape(shape), left, Rounding.STEP)
    terms.widen(result, arithmetic, of_terms).terms = rows
    return result if x.finite else excuse_infinite(result, x.value.isnan().sum(axes, keepdim) > 0)


@rule("mean")
def mean_along(arithmetic: Arithmetic, x: Estimate, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    count = math.prod(x.value.shape[axis] for axis in _axes(x.value, dim))
    summed = sum_along(arithmetic, x, dim, keepdim, times=1 / max(count, 1))
    summed.rounding = Rounding.NONE  # it is divided while still in the accumulator
    return div(arithmetic, summed, count)


@rule("cumsum")
def cumsum(arithmetic: Arithmetic, x: Estimate, dim: int, dtype: Any = None) -> Estimate:
    result = Estimate(x.value.cumsum(dim), None, Rounding.STEP)
    noise, squares, count = x.noise(arithmetic), x.square.cumsum(dim), x.value.size(dim) if x.value.dim() else 1

    def measure() -> Tensor:
        return drift_of(x.tame.movedim(dim, -1), rescaled=True).unsqueeze(dim)

    terms = Terms(count, result.square.cummax(dim).values, squares, x.tame.abs().cumsum(dim), measure)
    of_terms = None if noise is None else with_shared(noise.cumsum(dim), squares, result.square, count)
    terms.widen(result, arithmetic, of_terms)
    return result if x.finite else excuse_infinite(result, x.value.isnan().cumsum(dim) > 0)


def _extreme(reduce: Callable[..., Tensor], _: Arithmetic, x: Estimate, dim: Any = (), keepdim: bool = False) -> Any:
    variance = None if x.variance is None else x.variance.amax(dim, keepdim)
    return Estimate(reduce(x.value, dim, keepdim), variance, x.rounding)


RULES.update(amax=partial(_extreme, torch.amax), amin=partial(_extreme, torch.amin))
