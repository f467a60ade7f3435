"""How sums, matrix products and convolutions pass variance on, whatever order a kernel adds in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.estimate import (
    HEADROOM,
    RULES,
    Arithmetic,
    Estimate,
    Rounding,
    Variance,
    as_estimate,
    rule,
    scaled,
    total,
    underflow_variance,
)
from npu_kit.budget.pointwise import add, div, mul

aten = torch.ops.aten
SHARED = 0.5  # equal terms round alike: this share of their relative variance does not average out
HF32_EPS = 2.0**-10
_NOT_ZERO = 1e-300


@dataclass
class Terms:
    """What the rounding error of a sum depends on."""

    count: int
    peak_square: Tensor  # of the largest partial sum
    squares: Tensor  # Σ x²
    sizes: Tensor  # Σ |x|
    matrix_unit: bool = False

    def variance(self, accumulator: torch.dtype) -> Tensor:
        """Of adding the terms one by one, the worst of the usual orders."""
        info, n = torch.finfo(accumulator), self.count
        reach = self.peak_square + self.squares
        random_walk = n / 24
        # A matrix unit cuts its sum toward zero after every few products, so that error has one sign.
        truncation = (n / 64) ** 2 if self.matrix_unit and accumulator is torch.float32 else 0
        drift = (self.peak_square / self.sizes.clamp_min(_NOT_ZERO)).square_()  # alike terms round alike
        variance = torch.minimum(drift, self.peak_square).mul_((n / 4) ** 2).add_(reach, alpha=random_walk + truncation)
        variance.mul_(info.eps**2).add_(n * underflow_variance(accumulator))
        limit = (info.max / HEADROOM) ** 2
        return variance.masked_fill_(reach > limit, math.nan) if reach.numel() and reach.max() > limit else variance


def shared_variance(variance: Tensor, squares: Tensor, result_square: Tensor) -> Tensor:
    """Of a relative error that all the values of an operand have in common."""
    return result_square * (variance / (squares + variance + _NOT_ZERO)).mul_(SHARED)


def with_shared(variance: Tensor, squares: Tensor, result_square: Tensor, count: int) -> Tensor:
    """The summed variance of a sum's terms, grown by up to their count as they are alike: zeros are all alike."""
    alike = torch.where(squares > 0, result_square / squares, count)
    return variance * alike.mul_(SHARED).add_(1)


def _axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    axes = [dim] if isinstance(dim, int) else list(dim or range(x.dim()))
    return sorted(axis % x.dim() for axis in axes) if x.dim() else []


def _excuse_infinite(result: Estimate, real_nan: Tensor) -> Estimate:
    """Inf - Inf depends on the order, and a compensated sum turns any Inf into NaN."""
    return result.give_up(~result.value.isfinite() & ~real_nan)


@rule("sum")
def sum_along(arithmetic: Arithmetic, x: Estimate, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    axes = _axes(x.value, dim)
    if not axes or not x.value.is_floating_point():
        return Estimate(x.value.sum(axes, keepdim), None if x.variance is None else x.variance.sum(axes, keepdim))
    result = Estimate(x.value.sum(axes, keepdim), None, Rounding.STEP)
    if not x.value.numel():
        return result
    rows = x.tame.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
    partial_sums = rows.cumsum(-1)
    peak = torch.maximum(partial_sums.amax(-1), -partial_sums.amin(-1)).reshape(result.value.shape)
    squares = x.square.sum(axes, keepdim)
    terms = Terms(rows.shape[-1], peak * peak, squares, x.tame.abs().sum(axes, keepdim))
    result.widen(terms.variance(arithmetic.accumulator))
    if (noise := x.noise(arithmetic)) is not None:
        result.widen(with_shared(noise.sum(axes, keepdim), squares, result.square, terms.count))
    return result if x.finite else _excuse_infinite(result, x.value.isnan().sum(axes, keepdim) > 0)


@rule("mean")
def mean_along(arithmetic: Arithmetic, x: Estimate, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    summed = sum_along(arithmetic, x, dim, keepdim)
    summed.rounding = Rounding.NONE  # it is divided while still in the accumulator
    return div(arithmetic, summed, math.prod(x.value.shape[axis] for axis in _axes(x.value, dim)))


@rule("cumsum")
def cumsum(arithmetic: Arithmetic, x: Estimate, dim: int, dtype: Any = None) -> Estimate:
    result = Estimate(x.value.cumsum(dim), None, Rounding.STEP)
    squares = x.square.cumsum(dim)
    terms = Terms(x.value.size(dim), result.square.cummax(dim).values, squares, x.tame.abs().cumsum(dim))
    result.widen(terms.variance(arithmetic.accumulator))
    if (noise := x.noise(arithmetic)) is not None:
        result.widen(with_shared(noise.cumsum(dim), squares, result.square, terms.count))
    return result if x.finite else _excuse_infinite(result, x.value.isnan().cumsum(dim) > 0)


def _extreme(reduce: Callable[..., Tensor], _: Arithmetic, x: Estimate, dim: Any = (), keepdim: bool = False) -> Any:
    variance = None if x.variance is None else x.variance.amax(dim, keepdim)
    return Estimate(reduce(x.value, dim, keepdim), variance, x.rounding)


RULES.update(amax=partial(_extreme, torch.amax), amin=partial(_extreme, torch.amin))


def _operand(arithmetic: Arithmetic, operand: Any) -> tuple[Estimate, Variance]:
    x = as_estimate(operand)
    noise = x.noise(arithmetic)
    if arithmetic.on_operand:
        x = Estimate(arithmetic.on_operand(x.value))
    # An operand may be truncated, not rounded: a whole ulp, with one sign.
    return x, total(noise, x.square * (HF32_EPS**2 / 3) + arithmetic.operand_floor) if arithmetic.hf32 else noise


def _product(
    arithmetic: Arithmetic, f: Callable[[Tensor, Tensor], Tensor], left: Any, right: Any, count: int, start: Any = None
) -> Estimate:
    """Sums of `count` products, for any `f` that is linear in both operands. `start` is a bias."""
    (a, of_a), (b, of_b) = _operand(arithmetic, left), _operand(arithmetic, right)
    matrices = f is torch.matmul
    if matrices and count >= 32 and a.finite and b.finite:  # the halfway sum stands in for the largest partial sum
        half = f(a.value[..., : count // 2], b.value[..., : count // 2, :])
        result = Estimate(f(a.value[..., count // 2 :], b.value[..., count // 2 :, :]).add_(half), None, Rounding.STEP)
        peak_square = torch.maximum(half.square_(), result.square)
    else:
        result = Estimate(f(a.value, b.value), None, Rounding.STEP)
        peak_square = result.square
    if matrices:  # as if the sizes of the two operands were independent, which saves a product
        sizes = a.tame.abs().sum(-1, keepdim=True) * (b.tame.abs().sum(-2, keepdim=True) / max(count, 1))
    else:
        sizes = f(a.tame.abs(), b.tame.abs())
    if start is not None:  # the accumulator may start from the bias
        peak_square, sizes = peak_square + start.square, sizes + start.tame.abs()
    terms = Terms(count, peak_square, f(a.square, b.square), sizes, matrix_unit=True)
    variance = terms.variance(arithmetic.accumulator)
    if of_a is not None:
        variance += f(of_a, b.square if of_b is None else b.square + of_b)
    if of_b is not None:
        variance += f(a.square, of_b)
    for x, noise, axis in ((a, of_a, -1), (b, of_b, -2)):
        if noise is not None:
            summed = partial(torch.sum, dim=axis, keepdim=True) if matrices else torch.nansum
            variance += shared_variance(summed(noise), summed(x.square), result.square)
    result.widen(total(variance, scaled(result.square, HF32_EPS**2 / 4) if arithmetic.hf32 else None))
    if not (a.finite and b.finite):  # a kernel may skip the products with a zero, and so their NaN
        nans = f(a.value.isnan().double(), (b.value != 0).double()) + f(
            (a.value != 0).double(), b.value.isnan().double()
        )
        _excuse_infinite(result, nans > 0)
    return result if start is None else add(arithmetic, result, start)


@rule("mm", "bmm")
def matmul(arithmetic: Arithmetic, a: Any, b: Any, start: Estimate | None = None) -> Estimate:
    return _product(arithmetic, torch.matmul, a, b, as_estimate(a).value.shape[-1], start)


@rule("mv", "dot")
def times_vector(arithmetic: Arithmetic, a: Any, b: Any) -> Estimate:
    rows, column = as_estimate(a), RULES["unsqueeze"](arithmetic, as_estimate(b), 1)
    return RULES["view"](
        arithmetic, matmul(arithmetic, RULES["unsqueeze"](arithmetic, rows, 0), column), rows.value.shape[:-1]
    )


@rule("addmm", "baddbmm")
def addmm(arithmetic: Arithmetic, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Estimate:
    if beta == 1 and alpha == 1:
        return matmul(arithmetic, a, b, as_estimate(bias))
    return add(arithmetic, mul(arithmetic, bias, beta), matmul(arithmetic, a, b), alpha)


@rule("convolution")
def convolution(arithmetic: Arithmetic, x: Any, weight: Any, bias: Any, *geometry: Any) -> Estimate:
    shape = as_estimate(weight).value.shape
    start = None if bias is None else RULES["view"](arithmetic, as_estimate(bias), [-1] + [1] * (len(shape) - 2))
    return _product(
        arithmetic, lambda a, b: aten.convolution(a, b, None, *geometry), x, weight, shape[1:].numel(), start
    )


@rule("convolution_backward")
def convolution_backward(arithmetic: Arithmetic, grad: Estimate, x: Any, weight: Any, _: Any, *rest: Any) -> Any:
    *geometry, wanted = rest
    x, weight = as_estimate(x), as_estimate(weight)

    def backward(which: int, g: Tensor, image: Tensor, filters: Tensor) -> Tensor:
        only = [position == which for position in range(3)]
        return aten.convolution_backward(g, image, filters, None, *geometry, only)[which]

    channels, taps = grad.value.shape[1], weight.value.shape[2:].numel()
    gradients = (
        partial(
            _product, arithmetic, lambda g, w: backward(0, g, x.value, w), grad, weight, channels // geometry[-1] * taps
        ),
        partial(
            _product, arithmetic, lambda g, a: backward(1, g, a, weight.value), grad, x, grad.value.numel() // channels
        ),
        partial(sum_along, arithmetic, grad, [0, *range(2, grad.value.dim())]),
    )
    return tuple(gradient() if needed else None for gradient, needed in zip(gradients, wanted, strict=True))
