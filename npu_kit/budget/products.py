"""How matrix products and convolutions pass variance on, on a CPU and on a card's matrix unit."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.adding import NOT_ZERO, Terms, drift_of_products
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
from npu_kit.budget.matrix_unit import MatrixUnit
from npu_kit.budget.pointwise import add, mul
from npu_kit.budget.sums import SHARED, excuse_infinite, sum_along

aten = torch.ops.aten
HF32_EPS = 2.0**-10
_CUTS = (0.5, 0.23, 0.81, 0.11, 0.37, 0.62, 0.93)  # uneven, so that no period hides between them
_REPLAYED = 2**22  # products
_AS_COARSE_AS_FLOAT16 = 2.0**-11  # a relative bias


def shared_variance(variance: Tensor, squares: Tensor, excess: Tensor) -> Tensor:
    """Return the variance that a product gets from a relative error common to all the values of one operand.

    `excess` is how far the result's square exceeds what terms of random signs would give.
    """
    return excess * (variance / (squares + variance + NOT_ZERO)).mul_(SHARED)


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
    running = a[..., : ends[1]] @ b[..., : ends[1], :]
    peak_square, spare = running * running, torch.empty_like(running)  # fresh memory of this size is slow
    for start, end in itertools.pairwise(ends[1:]):
        running += torch.matmul(a[..., start:end], b[..., start:end, :], out=spare)
        torch.maximum(peak_square, torch.mul(running, running, out=spare), out=peak_square)
    return Estimate(running, None, Rounding.STEP), peak_square


def _some_rows(x: Tensor, count: int) -> Tensor:
    """Return stretches of a convolution's operand, to stand for the values that one of its sums meets."""
    flat = x.reshape(-1) if x.numel() >= count else x.reshape(-1).repeat(count // x.numel() + 1)
    rows = flat[: len(flat) // count * count].view(-1, count)
    return rows[:: len(rows) // 16 + 1]


def _add_bias(
    result: Estimate, unit: MatrixUnit, f: Any, a: Tensor, b: Tensor, squares: Tensor, of_terms: Variance
) -> None:
    """Widen a product by what a matrix unit loses when it cuts the terms toward zero."""
    size = result.tame.abs()
    if unit.is_narrow:  # most float8 products fit its grid, so a formula would overstate the loss several times
        share, noise = unit.measure(a, b.mT) if f is torch.matmul else (2.0**-11, 2.0**-13)
        result.widen(squares * (1.5 * noise) ** 2)
        bias = size * share
    else:
        running = size / 2  # the running sum's mean size, in the worse of the two directions
        if f is torch.matmul:
            forward = (a * torch.linspace(1, 0, a.shape[-1] + 1, dtype=a.dtype)[:-1]) @ b
            running = forward.abs().maximum((result.tame - forward).abs())
        signs = f(a.sign(), b.sign())  # the losses of terms of opposite signs cancel
        bias = running * signs.abs() * unit.loss
        size = signs * result.tame
    # The bias of an earlier product points the same way, so the two add up whole.
    result.widen(bias * (bias if of_terms is None else bias + 2 * of_terms.sqrt()))
    result.bias = bias * (size > 0)


def _replayed(result: Estimate, unit: MatrixUnit, a: Tensor, b: Tensor, variance: Any) -> Estimate:
    """Return a product whose first rows and columns are the unit's own results, and have only this variance."""
    room, corner = max(_REPLAYED // a.shape[-1], 1), list[slice]()
    for at, length in reversed(list(enumerate(result.value.shape))):
        corner.insert(0, slice(kept := min(length, room if at < result.value.dim() - 1 else math.isqrt(room))))
        room //= kept
    *batch, rows, columns = corner
    a, b = (x.expand(*result.value.shape[:-2], -1, -1)[(*batch, at)] for x, at in ((a, rows), (b.mT, columns)))
    value, wide = result.value.clone(), total(result.variance, result.value * 0)
    assert wide is not None
    value[tuple(corner)] = unit.add_up(a.unsqueeze(-2), b.unsqueeze(-3))
    wide[tuple(corner)] = variance[tuple(corner)]
    return Estimate(value, wide, Rounding.STEP)


def _product(
    arithmetic: Arithmetic, f: Callable[[Tensor, Tensor], Tensor], left: Any, right: Any, count: int, start: Any = None
) -> Estimate:
    """Follow sums of `count` products, for any `f` that is linear in both operands. `start` is a bias."""
    (a, of_a), (b, of_b) = _operand(arithmetic, left), _operand(arithmetic, right)
    matrices = f is torch.matmul
    if arithmetic.values_only:
        result = Estimate(f(a.value, b.value), None, Rounding.STEP)
        return result if start is None else add(arithmetic, result, start)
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
    arithmetic.escapes.longest_product = max(arithmetic.escapes.longest_product, count)
    if (unit := arithmetic.matrix_unit) and count and result.value.numel():
        _add_bias(result, unit, f, a.tame, b.tame, squares, of_terms)
        if unit.is_narrow or unit.loss * count / 2 > _AS_COARSE_AS_FLOAT16:
            arithmetic.escapes.formats.add(torch.float16)
        if arithmetic.replays_unit and matrices and a.finite and b.finite:
            result = _replayed(result, unit, a.value, b.value, total(of_terms, squares * (4 * EPS32) ** 2))
    if not (a.finite and b.finite):  # a kernel may skip the products with a zero, and so their NaN
        nans = f(a.value.isnan().double(), (b.value != 0).double()) + f(
            (a.value != 0).double(), b.value.isnan().double()
        )
        excuse_infinite(result, nans > 0)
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
