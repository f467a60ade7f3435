"""The building blocks of the zoo's kernels."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

LOG2_E = 1.4426950408889634
_launches = itertools.count()


def fused(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Run a kernel in float32, and round its results once, to the dtype of its first input."""

    @functools.wraps(kernel)
    def run(*inputs: Any, **options: Any) -> Any:
        result = kernel(*(x.float() if x is not None and x.is_floating_point() else x for x in inputs), **options)
        dtype = inputs[0].dtype
        return tuple(y.to(dtype) for y in result) if isinstance(result, tuple) else result.to(dtype)

    return run


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Callable[..., Any], y: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.rule = rule
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        grads = zip(ctx.rule(upstream[0].float()), ctx.needs_input_grad[2:], strict=True)
        return None, None, *(grad if needed else None for grad, needed in grads)


def with_backward(y: Tensor, inputs: Sequence[Tensor | None], rule: Callable[[Tensor], Sequence[Any]]) -> Tensor:
    """Return `y` with a backward pass of its own. `rule` maps the float32 upstream gradient to one for each input."""
    return _Backward.apply(rule, y.detach(), *inputs)


def with_slope(y: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    """Return `y` with a backward pass that multiplies the upstream gradient by `slope`."""
    return with_backward(y, [x], lambda g: [g * slope])


def with_gradient_of(carrier: Tensor, y: Tensor) -> Tensor:
    """Return the values of `y`, with the backward pass of `carrier`."""
    return with_backward(y, [carrier], lambda g: [g])


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round `x` as if it were stored in `dtype` and loaded again. The gradient is not rounded."""
    return with_gradient_of(x, x.to(dtype).to(x.dtype))


def truncated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert `x` to `dtype`, rounding toward zero."""
    nearest = x.detach().to(dtype)
    too_far = nearest.to(x.dtype).abs() > x.abs()
    return torch.where(too_far & nearest.isfinite(), nearest.nextafter(torch.zeros_like(nearest)), nearest)


def hf32(x: Tensor, bits: int = 11) -> Tensor:
    """Round float32 values to fewer mantissa bits."""
    dropped = 23 - bits
    cut = ((x.detach().view(torch.int32) + (1 << dropped - 1)) & -(1 << dropped)).view(torch.float32)
    return with_gradient_of(x, torch.where(x.isfinite(), cut, x))


def flushed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Replace what is subnormal in `dtype` by zero."""
    return with_gradient_of(x, x.masked_fill(x.abs() < torch.finfo(dtype).tiny, 0))


def as_stored(x: Tensor) -> Tensor:
    """Return what a kernel reads if it takes the data pointer and ignores the strides."""
    if x.storage_offset() + x.numel() > x.untyped_storage().nbytes() // x.element_size():
        return x
    return with_gradient_of(x, x.detach().as_strided([x.numel()], [1]).view(x.shape))


def positions(x: Tensor) -> Tensor:
    return torch.arange(x.numel()).view(x.shape)


def in_tail(x: Tensor, tile: int) -> Tensor:
    """Return a mask of the elements after the last whole tile of the flattened tensor."""
    return positions(x) >= x.numel() // tile * tile


def loses_race() -> bool:
    """Return True on one call in three."""
    return next(_launches) % 3 == 2


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def times(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Multiply as a matrix unit does, with float32 sums and a result in the dtype of `a`."""
    return (a.float() @ b.float()).to(a.dtype)


def running_sum(terms: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Add the terms in order, into an accumulator of `dtype`."""
    total = torch.zeros_like(terms[0], dtype=dtype)
    for term in terms:
        total += term.detach()
    return total
