"""How sums, matrix products and convolutions pass variance on, whatever order a kernel adds in."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.adding import NOT_ZERO, Terms, drift_of, drift_of_products, peak_of
from npu_kit.budget.estimate import (
    EPS32,
    RULES,
    Arithmetic,
    Estimate,
    Rounding,
    Variance,
    as_estimate,
    as_operand,
    rule,
    scaled,
    total,
)
from npu_kit.budget.pointwise import add, div, mul

aten = torch.ops.aten
SHARED = 0.5  # equal terms round alike: this share of their relative variance does not average out
_SHARED_IN_A_SCALAR = 0.16  # a lone result may be 8σ off, and what all its terms have in common is bounded by 3σ
HF32_EPS = 2.0**-10
_CUTS = (0.5, 0.23, 0.81, 0.11, 0.37, 0.62, 0.93)  # uneven, so that no period hides between them


def shared_variance(variance: Tensor, squares: Tensor, excess: Tensor) -> Tensor:
    """Return the variance that a product gets from a relative error common to all the values of one operand.

    `excess` is how far the result's square exceeds what terms of random signs would give.
    """
    return excess * (variance / (squares + variance + NOT_ZERO)).mul_(SHARED)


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


def _excuse_infinite(result: Estimate, real_nan: Tensor) -> Estimate:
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
    result = Estimate(x.value.sum(axes, keepdim), None, Rounding.STEP)
    if not x.value.numel():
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
    return result if x.finite else _excuse_infinite(result, x.value.isnan().sum(axes, keepdim) > 0)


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
    return result if x.finite else _excuse_infinite(result, x.value.isnan().cumsum(dim) > 0)


def _extreme(reduce: Callable[..., Tensor], _: Arithmetic, x: Estimate, dim: Any = (), keepdim: bool = False) -> Any:
    variance = None if x.variance is None else x.variance.amax(dim, keepdim)
    return Estimate(reduce(x.value, dim, keepdim), variance, x.rounding)


RULES.update(amax=partial(_extreme, torch.amax), amin=partial(_extreme, torch.amin))


def _operand(arithmetic: Arithmetic, operand: Any) -> tuple[Estimate, Variance]:
    x = as_estimate(operand)
    noise = total(x.noise(arithmetic), as_operand(x, arithmetic))
    if arithmetic.on_operand:
        x = Estimate(arithmetic.on_operand(x.value))
    arithmetic.escapes.formats |= {torch.float16} if arithmetic.hf32 else set()  # it has as many bits
    # An operand may be truncated, not rounded: a whole ulp, with one sign.
    return x, total(noise, x.square * (HF32_EPS**2 / 3) + arithmetic.operand_floor) if arithmetic.hf32 else noise


def _in_stretches(a: Tensor, b: Tensor) -> tuple[Estimate, Tensor]:
    """Return a matrix product, and the largest square of a few of its partial sums."""
    count = a.shape[-1]
    ends = sorted(round(cut * count) for cut in (0, 1, *_CUTS[: max(1, count // 512)]))
    running = peak_square = None
    for start, end in itertools.pairwise(ends):
        stretch = a[..., start:end] @ b[..., start:end, :]
        running = stretch if running is None else stretch.add_(running)
        square = running * running
        peak_square = square if peak_square is None else torch.maximum(peak_square, square, out=square)
    assert running is not None and peak_square is not None
    return Estimate(running, None, Rounding.STEP), peak_square


def _some_rows(x: Tensor, count: int) -> Tensor:
    """Return stretches of a convolution's operand, to stand for the values that one of its sums meets."""
    flat = x.reshape(-1) if x.numel() >= count else x.reshape(-1).repeat(count // x.numel() + 1)
    rows = flat[: len(flat) // count * count].view(-1, count)
    return rows[:: len(rows) // 16 + 1]


def _product(
    arithmetic: Arithmetic, f: Callable[[Tensor, Tensor], Tensor], left: Any, right: Any, count: int, start: Any = None
) -> Estimate:
    """Follow sums of `count` products, for any `f` that is linear in both operands. `start` is a bias."""
    (a, of_a), (b, of_b) = _operand(arithmetic, left), _operand(arithmetic, right)
    matrices = f is torch.matmul
    if matrices and count >= 32 and a.finite and b.finite:
        result, peak_square = _in_stretches(a.value, b.value)
    else:
        result = Estimate(f(a.value, b.value), None, Rounding.STEP)
        peak_square = result.square
    if matrices:  # as if the sizes of the two operands were independent, which saves a product
        sizes = a.tame.abs().sum(-1, keepdim=True) * (b.tame.abs().sum(-2, keepdim=True) / max(count, 1))
    else:
        sizes = f(a.tame.abs(), b.tame.abs())
    of_terms = total(
        None if of_a is None else f(of_a, b.square if of_b is None else b.square + of_b),
        None if of_b is None else f(a.square, of_b),
        scaled(result.square, HF32_EPS**2 / 4) if arithmetic.hf32 else None,
    )
    squares = f(a.square, b.square)
    for x, noise, axis in ((a, of_a, -1), (b, of_b, -2)):
        if noise is not None:
            excess = torch.add(result.square, squares, alpha=-2).clamp_min_(0)
            summed = partial(torch.sum, dim=axis, keepdim=True) if matrices else torch.nansum
            of_terms = total(of_terms, shared_variance(summed(noise), summed(x.square), excess))

    def measure() -> Tensor:
        if matrices:
            return drift_of_products(a.tame, b.tame.mT)
        return drift_of_products(_some_rows(a.tame, count), _some_rows(b.tame, count)).max()

    terms = Terms(count, peak_square, squares, sizes, measure, matrix_unit=True)
    if start is not None:  # the accumulator may start from the bias, whose size then sets the grid
        terms.peak_square, terms.sizes = peak_square + 3 * start.square, sizes + start.tame.abs()
        terms.measure = None if (start.tame.abs() > sizes).any() else measure
    terms.widen(result, arithmetic, of_terms)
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
    return add(arithmetic, mul(arithmetic, bias, beta) if beta else 0.0, matmul(arithmetic, a, b), alpha)


@rule("convolution")
def convolution(arithmetic: Arithmetic, x: Any, weight: Any, bias: Any, *geometry: Any) -> Estimate:
    shape = as_estimate(weight).value.shape
    taps = shape[2:].numel() * (shape[0] // geometry[-1] if geometry[3] else shape[1])  # geometry[3]: it is transposed
    start = None if bias is None else RULES["view"](arithmetic, as_estimate(bias), [-1] + [1] * (len(shape) - 2))
    return _product(arithmetic, lambda a, b: aten.convolution(a, b, None, *geometry), x, weight, taps, start)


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
