"""What a formula may tell the budget about how kernels compute it. On plain tensors, no mark changes a value."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.estimate import EPS32, Z_LIMIT, Arithmetic, Estimate, Rounding
from npu_kit.budget.movement import rounded_to
from npu_kit.budget.tensor import BudgetTensor, plainly

Differentiated = tuple[Tensor, Callable[[Tensor], tuple[Tensor | None, ...]]]


@plainly
def stored(x: Tensor) -> Tensor:
    """Kernels keep this value in the case's dtype. It matters to ops that round only where marked."""
    if isinstance(x, BudgetTensor) and not (x.arithmetic and x.arithmetic.as_written):  # there its own dtype holds
        x.estimate.rounding = Rounding.STORED
    return x


@plainly
def rounded(x: Tensor) -> Tensor:
    """A kernel that does round this value to the case's dtype. Near a tie it may get either neighbour."""
    if not isinstance(x, BudgetTensor) or not x.arithmetic:
        return x
    return BudgetTensor(
        Estimate((y := rounded_to(x.arithmetic.dtype, x.estimate, x.arithmetic)).value, y.variance), x.arithmetic
    )


@plainly
def slack(x: Tensor, absolute: float, *, times: Tensor | None = None) -> Tensor:
    """The usual way to compute `x` has a further error of this σ, optionally times another value."""
    if isinstance(x, BudgetTensor):
        size = times.estimate.square if isinstance(times, BudgetTensor) else x.estimate.value.new_ones(())
        x.estimate.widen(size * absolute**2)
    return x


def less_maximum(x: Tensor, top: Tensor) -> Tensor:
    """Many kernels subtract a rounded logsumexp, which is as large as the maximum.

    That excuses under 1%. A row that a large finite mask hides loses its whole sum that way, and that is a fault.
    """
    return slack(x - top, EPS32 / 2, times=top.clamp(-(2.0**16), 2.0**16))


def as_one_plus(x: Tensor) -> Tensor:
    """The usual way to compute `x` is (1 + t) / 2, and so has the rounding of a step of size 1 even where x is tiny."""
    if isinstance(x, BudgetTensor) and x.arithmetic and (step := x.arithmetic.for_dtype(x.dtype).step).itemsize == 2:
        slack(x, torch.finfo(step).eps / 12**0.5 / 4)
    return x


@plainly
def either(stable: Tensor, usual: Tensor) -> Tensor:
    """Two forms of one value: the first gives the truth, and the wider of their budgets holds."""
    if isinstance(stable, BudgetTensor) and isinstance(usual, BudgetTensor) and usual.estimate.variance is not None:
        own, other = stable.estimate.variance, usual.estimate.variance
        stable.estimate.widen(other if own is None else (other - own).clamp_min(0))
    return stable


@plainly
def arbitrary(x: Tensor) -> Tensor:
    """A value that cancels out of the result, as softmax's shift does: it has no error and no gradient."""
    return (
        BudgetTensor(Estimate(x.estimate.value), x.arithmetic, x.dtype) if isinstance(x, BudgetTensor) else x.detach()
    )


@plainly
def unspecified(x: Tensor, where: Tensor) -> Tensor:
    """The op does not define these elements."""
    if isinstance(x, BudgetTensor):
        x.estimate.give_up(where.estimate.value if isinstance(where, BudgetTensor) else where)
    return x


@plainly
def encoded(x: Tensor, encode: Callable[[Tensor], Tensor], decode: Callable[[Tensor], Tensor]) -> Tensor:
    """Integers that each hold one or more rounded values of `x`, along its last axis.

    A kernel's are right if each value that they hold is what `x` rounds to, somewhere within its budget.
    """
    if not isinstance(x, BudgetTensor):
        return encode(x)
    value, noise = x.estimate.value, x.estimate.noise(x.arithmetic or Arithmetic())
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
    """For an op whose kernels do not run autograd's backward.

    `formula` returns its output, and a function from that output's gradient to those of its positional inputs.
    """

    @wraps(formula)
    def differentiable(*inputs: Any, **options: Any) -> Tensor:
        return _Pullback.apply(lambda *tensors: formula(*tensors, **options), *inputs)

    return differentiable
