"""How arithmetic and library functions pass variance on, element by element."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.estimate import (
    EPS32,
    RULES,
    TINY32,
    Z_LIMIT,
    Arithmetic,
    Estimate,
    Rounding,
    Variance,
    as_estimate,
    rounding_variance,
    rule,
    scaled,
    total,
    underflow_variance,
)

MAX_SPREAD = 0.25  # a bounded function that moves more than this within the budget has lost track of its input
_IN_ANY_RANGE = 2.0**13


def _step(arithmetic: Arithmetic, value: Tensor, variance: Variance) -> Estimate:
    if arithmetic.on_step:
        value = arithmetic.on_step(value)
    return Estimate(value, None, Rounding.STEP).widen(variance)


def _excuse_invalid(result: Estimate, a: Estimate, b: Estimate) -> Estimate:
    """Give up a new NaN, since Inf - Inf, 0 × Inf and 0 / 0 depend on the order of steps. An old NaN must go on."""
    return result.give_up(result.value.isnan() & ~a.value.isnan() & ~b.value.isnan())


def _add(arithmetic: Arithmetic, a: Any, b: Any, alpha: float, sign: int) -> Estimate:
    a, b = as_estimate(a), as_estimate(b if alpha == 1 else mul(arithmetic, b, alpha))
    of_a, of_b = a.noise(arithmetic), b.noise(arithmetic)
    variance = total(of_a, of_b)
    if (of_a is None) != (of_b is None):  # the computed term may be added in two parts, with a rounding between
        variance = total(variance, rounding_variance((a if of_a is None else b).square, arithmetic.step))
    result = _step(arithmetic, torch.add(a.value, b.value, alpha=sign), scaled(variance, 2) if a is b else variance)
    if a.adding and b.adding:  # one accumulator may run on from the first sum through the terms of the second
        result.widen((a.square + b.square + result.square).mul_(min(a.adding, b.adding)))
    result.adding = max(a.adding, b.adding)
    return result if arithmetic.values_only or (a.finite and b.finite) else _excuse_invalid(result, a, b)


@rule("add")
def add(arithmetic: Arithmetic, a: Any, b: Any, alpha: float = 1) -> Estimate:
    return _add(arithmetic, a, b, alpha, 1)


@rule("sub")
def sub(arithmetic: Arithmetic, a: Any, b: Any, alpha: float = 1) -> Estimate:
    return _add(arithmetic, a, b, alpha, -1)


@rule("rsub")
def rsub(arithmetic: Arithmetic, a: Any, b: Any, alpha: float = 1) -> Estimate:
    return _add(arithmetic, b, a, alpha, -1)


@rule("neg")
def neg(arithmetic: Arithmetic, x: Estimate) -> Estimate:
    return Estimate(-x.value, x.variance, x.rounding, factors=x.factors)


@rule("mul")
def mul(arithmetic: Arithmetic, a: Any, b: Any) -> Estimate:
    if isinstance(b, int | float) and b and math.isfinite(b):
        a = as_estimate(a)
        exact = abs(math.frexp(b)[0]) == 0.5
        result = _step(arithmetic, a.value * b, scaled(a.variance if exact else a.noise(arithmetic), b * b))
        result.factors, result.rounding = a.factors, max(a.rounding, Rounding.STEP)
        return result
    a, b = as_estimate(a), as_estimate(b)
    of_a, of_b = a.noise(arithmetic), b.noise(arithmetic)
    variance = total(
        None if of_a is None else of_a * (b.square if of_b is None else b.square + of_b),
        None if of_b is None else of_b * a.square,
    )
    result = _step(arithmetic, a.value * b.value, scaled(variance, 2) if a is b else variance)
    if arithmetic.values_only:
        return result
    if arithmetic.step is torch.float16:
        result.factors = ((a.factors or (a.square,)) + (b.factors or (b.square,)))[-6:]
        if len(result.factors) > 2:  # in another order the small factors underflow, and the large ones scale that up
            gain = reduce(torch.mul, (square.clamp_min(1) for square in result.factors))
            result.widen(gain * underflow_variance(torch.float16))
    if a.finite and b.finite:
        return result
    for x, noise, other in ((a, of_a, b), (b, of_b, a)):
        # Inf times a computed factor meets 0 × Inf if the factor underflows, and Inf - Inf if it is multiplied out.
        result.give_up((other.value.isnan() & (x.value == 0)) | (other.value.isinf() & (noise is not None)))
    return _excuse_invalid(result, a, b)


@rule("div")
def div(arithmetic: Arithmetic, a: Any, b: Any, rounding_mode: str | None = None) -> Estimate:
    if rounding_mode:
        return RULES[rounding_mode](arithmetic, div(arithmetic, a, b))
    a, b = as_estimate(a), as_estimate(b)
    result = _step(arithmetic, a.value / b.value, None)
    if arithmetic.values_only:
        return result
    of_b = b.noise(arithmetic)
    divisor = b.square if b.finite else b.value.square().nan_to_num(1.0, math.inf)
    passed_on = total(a.noise(arithmetic), scaled(of_b, result.square))
    # Kernels divide by multiplying with an approximate reciprocal.
    result.widen(total(result.square * EPS32**2, None if passed_on is None else passed_on / divisor))
    if of_b is not None and b.value.is_floating_point():  # a count that is in doubt is still no less than 1
        result.give_up(of_b * (2 * Z_LIMIT) ** 2 > divisor)  # the budget reaches toward the pole
    return result if result.finite else _excuse_invalid(result, a, b)


@dataclass(frozen=True)
class Library:
    """A library function: within about one float32 ulp of the truth, or within `floor` of it."""

    function: Callable[[Tensor], Tensor]
    floor: float = TINY32
    bounded: bool = False
    exponent: Callable[[Tensor], Tensor] | None = None  # exp(t) is often exp2(t * log2(e)), which rounds t
    slope: Callable[[Tensor], Tensor] | None = None
    ulps: float = 1
    is_root: bool = False

    def __call__(self, arithmetic: Arithmetic, x: Estimate) -> Estimate:
        result = _step(arithmetic, self.function(x.value), None)
        result.slope = partial(self.slope, x.value) if self.slope else None
        if arithmetic.values_only:
            return result
        own = result.square * (self.ulps * EPS32) ** 2
        if self.exponent:
            exponent = self.exponent(x.tame)
            own.addcmul_(own * exponent, exponent, value=0.25)
        return result.widen(total(own.add_(self.floor**2), self._passed_on(x, result, x.noise(arithmetic))))

    def _passed_on(self, x: Estimate, y: Estimate, noise: Variance) -> Variance:
        """Return the variance that `x` causes in `y`, from the function's real spread over the budget.

        The derivative would say too little where the function is flat.
        """
        if noise is None:
            return None
        if self.function is torch.exp and y.finite and noise.numel() and noise.max() < 1e-8:
            return noise * y.square  # over so short a reach exp is straight, and this saves two thirds of the work
        if not x.peak < _IN_ANY_RANGE:  # an overflow does no harm where the function is flat
            own = 0.0 if x.variance is None else x.variance
            noise = torch.where(noise.isnan() & (self.function(x.value * math.inf) == y.value), own, noise)
        reach = noise.sqrt().mul_(Z_LIMIT)
        if self.is_root:  # a sum of zeros' squares is not going to be negative
            reach.masked_fill_((x.value == 0) & (noise < 1e-12), 0)
        above, below = self.function(x.value + reach), self.function(x.value - reach)
        at_edge = None if y.finite else y.value.isnan() & ~(above.isnan() & below.isnan())  # of the function's domain
        spread = torch.maximum(above.sub_(y.value).abs_(), below.sub_(y.value).abs_())
        if self.bounded:
            spread.masked_fill_((spread > MAX_SPREAD), math.nan)
        variance = spread.div_(Z_LIMIT).square_()
        if x.finite and y.finite:
            return variance
        variance = torch.where(x.value.isfinite() & y.value.isfinite(), variance, noise * 0)
        return variance if at_edge is None else variance.masked_fill_(at_edge, math.nan)


RULES.update(
    exp=Library(torch.exp, exponent=lambda x: x),
    exp2=Library(torch.exp2),
    expm1=Library(torch.expm1, exponent=torch.relu),
    log=Library(torch.log),
    log2=Library(torch.log2),
    log10=Library(torch.log10),
    log1p=Library(torch.log1p),
    sqrt=Library(torch.sqrt, is_root=True),
    rsqrt=Library(torch.rsqrt),
    sigmoid=Library(
        torch.sigmoid, bounded=True, exponent=lambda x: x.clamp_max(0), slope=lambda x: x.sigmoid() * (-x).sigmoid()
    ),
    tanh=Library(torch.tanh, bounded=True, slope=lambda x: x.cosh() ** -2),
    atan=Library(torch.atan, bounded=True),
    # The usual polynomials for these have a small absolute error, not a small relative one.
    erf=Library(torch.erf, floor=2 * EPS32, bounded=True),
    erfc=Library(torch.erfc, floor=2 * EPS32, bounded=True),
    sin=Library(torch.sin, floor=EPS32, bounded=True),
    cos=Library(torch.cos, floor=EPS32, bounded=True),
    reciprocal=lambda arithmetic, x: div(arithmetic, 1.0, x),
)


@rule("pow")
def power(arithmetic: Arithmetic, base: Any, exponent: Any) -> Estimate:
    if not isinstance(exponent, int | float):
        base, exponent = as_estimate(base), as_estimate(exponent)
        size = RULES["exp"](
            arithmetic, mul(arithmetic, RULES["log"](arithmetic, RULES["abs"](arithmetic, base)), exponent)
        )
        variance = None if size.variance is None else size.variance.where(base.value != 0, 0)
        return Estimate(base.value.double() ** exponent.value, variance, Rounding.STEP)
    if exponent == 1:
        return base
    return (
        mul(arithmetic, base, base)
        if exponent == 2
        else Library(lambda x: x**exponent, is_root=0 < exponent < 1)(arithmetic, base)
    )


def _times_slope(arithmetic: Arithmetic, grad: Any, y: Estimate, usual: Estimate) -> Estimate:
    """Return `grad` times the true slope, with the variance of the `usual` slope that kernels take from `y`."""
    if y.slope:
        usual = Estimate(y.slope(), usual.variance, usual.rounding, factors=usual.factors)
    return mul(arithmetic, grad, usual)


@rule("sigmoid_backward")
def sigmoid_backward(arithmetic: Arithmetic, grad: Any, y: Estimate) -> Estimate:
    return _times_slope(arithmetic, grad, y, mul(arithmetic, y, sub(arithmetic, 1.0, y)))


@rule("tanh_backward")
def tanh_backward(arithmetic: Arithmetic, grad: Any, y: Estimate) -> Estimate:
    return _times_slope(arithmetic, grad, y, sub(arithmetic, 1.0, mul(arithmetic, y, y)))
