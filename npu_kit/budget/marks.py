"""What a formula may tell the budget about how kernels compute it. On plain tensors, no mark changes a value."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.deciding import without_false_doubt
from npu_kit.budget.estimate import EPS32, Z_LIMIT, Arithmetic, Estimate, Rounding, rounding_variance
from npu_kit.budget.movement import rounded_to
from npu_kit.budget.shaking import Shaker
from npu_kit.budget.tensor import BudgetTensor, plainly

Differentiated = tuple[Tensor, Callable[[Tensor], tuple[Tensor | None, ...]]]


@plainly
def stored(x: Tensor) -> Tensor:
    """Mark a value that kernels keep in the case's dtype. It matters to ops that round only where marked."""
    if isinstance(x, BudgetTensor) and not (x.arithmetic and x.arithmetic.as_written):  # there its own dtype holds
        x.estimate.rounding = Rounding.STORED
    return x


@plainly
def over_rows(x: Tensor) -> Tensor:
    """Mark the terms of a weight's gradient, which some kernels add up in a narrower accumulator than other sums."""
    is_narrow = isinstance(x, BudgetTensor) and x.arithmetic and x.arithmetic.row_accumulator
    return BudgetTensor(x.estimate, x.arithmetic.over_rows(), x.dtype) if is_narrow else x  # type: ignore[attr-defined]


@plainly
def from_stored_output(inner: Tensor, p: Any, grad: Any, dim: int) -> Tensor:
    """Mark softmax's `inner` = Σ p·grad as one that a kernel with rounded operands gets from its rounded output.

    Flash attention takes it from output × upstream gradient. Those terms do not cancel where one of `grad` does.
    """
    if isinstance(inner, BudgetTensor) and inner.arithmetic and inner.arithmetic.operands:
        terms = p.estimate.square.sum(dim, keepdim=True) * grad.estimate.square.mean(dim, keepdim=True)
        inner.estimate.widen(rounding_variance(terms + inner.estimate.square, inner.arithmetic.operands))
    return inner


@plainly
def rounded(x: Tensor) -> Tensor:
    """Round `x` to the case's dtype, as a kernel is known to. Near a tie, either neighbour is right."""
    if not isinstance(x, BudgetTensor) or not x.arithmetic:
        return x
    return BudgetTensor(
        Estimate((y := rounded_to(x.arithmetic.dtype, x.estimate, x.arithmetic)).value, y.variance), x.arithmetic
    )


@plainly
def slack(x: Tensor, absolute: float, *, times: Tensor | None = None) -> Tensor:
    """Add an error with σ = `absolute`, optionally times another value, that the usual way to compute `x` has."""
    if isinstance(x, BudgetTensor) and not (x.arithmetic and x.arithmetic.values_only):
        size = times.estimate.square if isinstance(times, BudgetTensor) else x.estimate.value.new_ones(())
        x.estimate.widen(size * absolute**2)
    return x


def less_maximum(x: Tensor, top: Tensor) -> Tensor:
    """Return `x - top`, with the error of subtracting a rounded logsumexp, as many kernels do.

    That allows under 1%. A row that a large finite mask hides loses its whole sum that way, and that is a fault.
    """
    return slack(x - top, EPS32 / 2, times=top.clamp(-(2.0**16), 2.0**16))


def as_one_plus(x: Tensor) -> Tensor:
    """Add the error of computing `x` as (1 + t) / 2: the rounding of a step of size 1, even where `x` is tiny."""
    if isinstance(x, BudgetTensor) and x.arithmetic and (step := x.arithmetic.for_dtype(x.dtype).step).itemsize == 2:
        slack(x, torch.finfo(step).eps / 12**0.5 / 4)
    return x


@plainly
def either(stable: Tensor, usual: Tensor, *, is_same: bool = True) -> Tensor:
    """Return `stable` with the wider of its own budget and that of `usual`, another form of the same value.

    Unless `is_same`, `usual` is only the part of that form through which a shared error comes.
    """
    if isinstance(stable, BudgetTensor) and isinstance(usual, BudgetTensor) and usual.estimate.variance is not None:
        own, other = stable.estimate.variance, usual.estimate.variance
        if is_same and stable.arithmetic and isinstance(stable.arithmetic.reader, Shaker):  # errors are in the values
            other = other + (usual.estimate.tame - stable.estimate.tame).square()
        stable.estimate.widen(other if own is None else (other - own).clamp_min(0))
    return stable


@plainly
def arbitrary(x: Tensor) -> Tensor:
    """Return `x` without error or gradient, for a value that cancels out of the result, as softmax's shift does."""
    return (
        BudgetTensor(Estimate(x.estimate.value), x.arithmetic, x.dtype) if isinstance(x, BudgetTensor) else x.detach()
    )


@plainly
def unspecified(x: Tensor, where: Tensor) -> Tensor:
    """Mark the elements at `where` as ones that the op does not define."""
    if isinstance(x, BudgetTensor):
        x.estimate.unspecified = where.estimate.value if isinstance(where, BudgetTensor) else where
        x.estimate.give_up(x.estimate.unspecified)
    return x


@plainly
def encoded(x: Tensor, encode: Callable[[Tensor], Tensor], decode: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `encode(x)`: integers that each hold one or more rounded values of `x`, along its last axis.

    A kernel's integers are right if each value that they hold is what `x` rounds to, somewhere within its budget.
    """
    if not isinstance(x, BudgetTensor):
        return encode(x)
    value, noise = x.estimate.value, without_false_doubt(x.estimate).noise(x.arithmetic or Arithmetic())
    reach = value * 0 if noise is None else Z_LIMIT * noise.sqrt()
    codes, low, high = encode(value), *(decode(encode(value + side * reach)) for side in (-1, 1))

    def as_good(own: Tensor) -> Tensor:
        held = decode(own)
        return (((low <= held) & (held <= high)) + reach * 0).unflatten(-1, (codes.shape[-1], -1)).amin(-1)

    return BudgetTensor(Estimate(codes, choice=as_good), x.arithmetic)


class _Pullback(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, formula: Callable[..., Any], *inputs: Any) -> Tensor:
        output, context.pullback = formula(*inputs)
        return output.detach()  # the pullback holds `output`, which must not hold the graph in turn

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (None, *context.pullback(*grads))


def with_backward(formula: Callable[..., Differentiated]) -> Callable[..., Tensor]:
    """Give a formula its own backward pass, for an op whose kernels do not run autograd's.

    `formula` returns its output, and a function from that output's gradient to those of its positional inputs.
    """

    @wraps(formula)
    def differentiable(*inputs: Any, **options: Any) -> Tensor:
        return _Pullback.apply(lambda *tensors: formula(*tensors, **options), *inputs)

    return differentiable
