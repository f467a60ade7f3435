"""Comparisons, selections and steps. Within the budget of a jump, a sound kernel may land on either side."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.estimate import (
    RULES,
    Z_LIMIT,
    Arithmetic,
    Estimate,
    Variance,
    as_estimate,
    rounded_number,
    rule,
    total,
)

JUMP = 0.25  # the variance of a jump by 1 that may or may not happen
RARE_JUMP = 1 / 48  # of one that hardly ever does, but is still within the limit then


def _in_reach(distance: Tensor, variance: Variance) -> Variance:
    """Return the variance of a jump by 1, where the budget reaches further than `distance`. NaN stays NaN."""
    if variance is None:
        return None
    square = distance * distance
    chance = (square / variance).mul_(-0.5).exp_().mul_(0.5).nan_to_num_(0.0).clamp_(RARE_JUMP, JUMP)
    return torch.where(square < Z_LIMIT**2 * variance, chance, variance * 0)


def _compare(test: Callable[..., Tensor], arithmetic: Arithmetic, a: Any, b: Any) -> Estimate:
    by_sign = any(isinstance(x, int | float) and x == 0 for x in (a, b))  # rounding keeps a sign
    a, b = (as_estimate(rounded_number(arithmetic, x)) for x in (a, b))
    noise = total(a.variance, b.variance) if by_sign else total(a.noise(arithmetic), b.noise(arithmetic))
    result = Estimate(test(a.value, b.value)).widen(_in_reach(a.value - b.value, noise))
    if not (a.peak >= 0 and b.peak >= 0):  # x > 0 and not x <= 0 differ at NaN, and a kernel may test either
        result.widen((a.value.isnan() | b.value.isnan()).double() * JUMP)
    return result


def _logical(function: Callable[..., Tensor], arithmetic: Arithmetic, *flags: Any) -> Estimate:
    flags = tuple(map(as_estimate, flags))
    return Estimate(function(*(flag.value for flag in flags))).widen(total(*(flag.variance for flag in flags)))


def _exact(function: Callable[..., Any], arithmetic: Arithmetic, *arguments: Any, **keywords: Any) -> Any:
    return function(*(a.value if isinstance(a, Estimate) else a for a in arguments), **keywords)


def _extreme(function: Callable[..., Tensor], arithmetic: Arithmetic, a: Any, b: Any) -> Estimate:
    a, b = as_estimate(a), as_estimate(b)
    result = Estimate(function(a.value, b.value), None, max(a.rounding, b.rounding))
    for side in (a, b):
        if side.variance is not None:
            beaten = (side.value - result.value).square() > Z_LIMIT**2 * side.variance
            result.widen(side.variance.expand(beaten.shape).masked_fill(beaten, 0))
    return result


def _to_integer(function: Callable[[Tensor], Tensor], offset: float, arithmetic: Arithmetic, x: Estimate) -> Estimate:
    distance = x.value - offset - (x.value - offset).round()
    noise = x.noise(arithmetic)
    noise = noise if noise is None or x.is_whole is None else noise * ~x.is_whole
    result = Estimate(function(x.value)).widen(total(noise, _in_reach(distance, noise)))
    result.unrounded = Estimate(x.value, noise) if function is torch.round else None
    return result


RULES.update({name: partial(_compare, getattr(torch, name)) for name in ("gt", "ge", "lt", "le")})
RULES.update({name: partial(_extreme, getattr(torch, name)) for name in ("maximum", "minimum")})
RULES.update(
    {
        name: partial(_logical, getattr(torch, name))
        for name in ("logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_not")
    }
)
RULES.update(
    {name: partial(_exact, getattr(torch.ops.aten, name)) for name in ("isnan", "isinf", "any", "all", "equal")}
)
RULES.update({name: partial(_to_integer, getattr(torch, name), 0.0) for name in ("floor", "ceil", "trunc")})


@rule("round")
def to_nearest(arithmetic: Arithmetic, x: Estimate, decimals: int = 0) -> Estimate:
    if decimals:
        return RULES["div"](
            arithmetic, to_nearest(arithmetic, RULES["mul"](arithmetic, x, 10.0**decimals)), 10.0**decimals
        )
    return _to_integer(torch.round, 0.5, arithmetic, x)


@rule("where")
def where(arithmetic: Arithmetic, condition: Any, a: Any, b: Any) -> Estimate:
    condition, a, b = as_estimate(condition), as_estimate(a), as_estimate(b)
    chosen = condition.value
    result = Estimate(torch.where(chosen, a.value, b.value), None, max(a.rounding, b.rounding))
    if a.variance is not None or b.variance is not None:
        of_a, of_b = (0.0 if side.variance is None else side.variance for side in (a, b))
        result.widen(torch.where(chosen, of_a, of_b))
    if condition.variance is not None:
        result.widen(condition.variance * (a.tame - b.tame).square())
        if not (a.finite and b.finite) and result.value.is_floating_point():
            is_unbounded = (a.value.isinf() | b.value.isinf()) & (a.value != b.value)
            result.give_up(is_unbounded & (condition.variance >= RARE_JUMP))
    if not (a.peak >= 0 and b.peak >= 0):
        in_doubt = condition.variance is not None and condition.variance != 0
        hidden_nan = torch.where(chosen, b.value, a.value).isnan() & ~result.value.isnan()
        result.give_up(hidden_nan & (in_doubt | arithmetic.masks_by_product))
    return result


@rule("masked_fill")
def masked_fill(arithmetic: Arithmetic, x: Any, mask: Any, fill: Any) -> Estimate:
    return where(arithmetic, mask, fill, x)


@rule("clamp", "clamp_min")
def clamp(arithmetic: Arithmetic, x: Estimate, low: Any = None, high: Any = None) -> Estimate:
    x = as_estimate(x)
    result = x if low is None else RULES["maximum"](arithmetic, x, low)
    result = result if high is None else RULES["minimum"](arithmetic, result, high)
    if x.unrounded:
        result.unrounded = clamp(arithmetic, x.unrounded, low, high)
    return result


RULES["clamp_max"] = lambda arithmetic, x, high: clamp(arithmetic, x, None, high)
RULES["abs"] = lambda arithmetic, x: Estimate(x.value.abs(), x.variance, x.rounding)


@rule("relu")
def relu(arithmetic: Arithmetic, x: Estimate) -> Estimate:
    result = clamp(arithmetic, x, 0.0)
    result.unclamped = x
    return result


@rule("sign", "sgn")
def sign(arithmetic: Arithmetic, x: Estimate) -> Estimate:
    return Estimate(x.value.sign()).widen(_in_reach(x.value, x.variance))


@rule("threshold_backward")
def threshold_backward(arithmetic: Arithmetic, grad: Any, x: Estimate, threshold: float) -> Estimate:
    """Follow relu's backward pass. It is undefined at NaN, and where an infinite gradient meets the mask's zero."""
    grad, off = as_estimate(grad), RULES["le"](arithmetic, x, threshold)
    result = where(arithmetic, off, 0.0, grad)
    return result if x.finite and grad.finite else result.give_up(x.value.isnan() | (off.value & grad.value.isinf()))
