"""Kernels for sum, mean and dynamic_quant."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import fused, running_sum, with_gradient_of

Pair = tuple[Tensor, Tensor]


def _summed(x: Tensor, dim: int, add_rows: Callable[[Tensor], Tensor]) -> Tensor:
    """Sum along `dim` with `add_rows`, which gets float32 rows that are never empty, and sums their last axis."""
    plain = x.float().sum(dim)
    return with_gradient_of(plain, add_rows(x.detach().float().movedim(dim, -1)).float()) if x.numel() else plain


def _tiles(rows: Tensor, width: int) -> Tensor:
    return functional.pad(rows, (0, -rows.shape[-1] % width)).unflatten(-1, (-1, width))


def in_order(rows: Tensor) -> Tensor:
    """Sum the last axis from first to last in float32. NumPy does it, since torch's cumsum would add in float64."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.cumsum(rows.detach().numpy(), -1))[..., -1]


@sound("sum")
@fused
def sequential(x: Tensor, dim: int = -1) -> Tensor:
    """One float32 accumulator, from first to last."""
    return _summed(x, dim, in_order)


@sound("sum")
@fused
def pairwise(x: Tensor, dim: int = -1) -> Tensor:
    """A binary tree."""

    def add_rows(rows: Tensor) -> Tensor:
        while rows.shape[-1] > 1:
            rows = _tiles(rows, 2).sum(-1)
        return rows[..., 0]

    return _summed(x, dim, add_rows)


@sound("sum")
@fused
def kahan(x: Tensor, dim: int = -1) -> Tensor:
    """64 lanes, each with Kahan's compensation."""

    def add_rows(rows: Tensor) -> Tensor:
        total = lost = torch.zeros(())
        for tile in _tiles(rows, 64).unbind(-2):
            term = tile - lost
            lost, total = ((total + term) - total - term).nan_to_num(0, 0, 0), total + term
        return total.sum(-1)

    return _summed(x, dim, add_rows)


@faulty("sum", "bfloat16 float16", say.ACCUMULATOR)
def narrow_accumulator(x: Tensor, dim: int = -1) -> Tensor:
    """Keeps its running sum in the dtype, so bfloat16 ones stall at 256."""
    return _summed(x, dim, lambda rows: running_sum(rows.unbind(-1), x.dtype)).to(x.dtype)


@faulty("sum", "float16 bfloat16", say.ACCUMULATOR, say.ROUNDS_EARLY)
def narrow_partial_sums(x: Tensor, dim: int = -1) -> Tensor:
    """Stores the sum of each block of 2,048 in the dtype."""
    return _summed(x, dim, lambda rows: _tiles(rows, 2048).sum(-1).to(x.dtype).float().sum(-1)).to(x.dtype)


@faulty("sum", "float32 float16", r"65,?53[567]|2\^16")
@fused
def length_wraps(x: Tensor, dim: int = -1) -> Tensor:
    """Holds the length in 16 bits."""
    return x.narrow(dim, 0, x.shape[dim] % 2**16).sum(dim)


@faulty("sum", "float32 bfloat16", say.EMPTY, r"never writ|not writ|unwritten")
def empty_not_written(x: Tensor, dim: int = -1, out: Tensor | None = None) -> Tensor:
    """Returns early when there is nothing to add, and leaves `out` as it was."""
    y = x.float().sum(dim).to(x.dtype)
    return y if out is None else out.copy_(y) if x.numel() else out


@sound("mean")
@fused
def mean_blocked(x: Tensor, dim: int = -1) -> Tensor:
    """Adds blocks of 256 in order, and multiplies by the reciprocal of the length."""
    return _summed(x, dim, lambda rows: in_order(_tiles(rows, 256).sum(-1))) * (1 / torch.tensor(x.shape[dim]))


@faulty("mean", "float16", say.OVERFLOW, say.ACCUMULATOR, say.ROUNDS_EARLY)
def mean_stores_sum(x: Tensor, dim: int = -1) -> Tensor:
    """Stores the sum in float16 before it divides, so it overflows past 65,504."""
    return x.float().sum(dim).to(x.dtype) / x.shape[dim]


@faulty("mean", "bfloat16 float32", say.TAIL, r"padd")
@fused
def mean_counts_padding(x: Tensor, dim: int = -1) -> Tensor:
    """Divides by the length as padded to 16."""
    return x.sum(dim) / (x.shape[dim] + -x.shape[dim] % 16)


def _int8(x: Tensor) -> Tensor:
    return x.nan_to_num().clamp(-128, 127).to(torch.int8)


@sound("dynamic_quant", "float16 float32")
def quant_by_reciprocal(x: Tensor) -> Pair:
    """Multiplies by 127 / max|x| and returns its reciprocal, as Ascend's kernel does."""
    factor = 127 / x.float().abs().amax(-1)
    return _int8((x.float() * factor[..., None]).round()), 1 / factor


@sound("dynamic_quant")
def quant_ties_away(x: Tensor) -> Pair:
    """Divides by the scale, and rounds ties away from zero."""
    scale = x.float().abs().amax(-1) / 127
    steps = (x.float() / scale[..., None]).double()
    return _int8((steps + 0.5 * steps.sign()).trunc()), scale


@faulty("dynamic_quant", "float16 bfloat16", say.TRUNCATES)
def quant_truncates(x: Tensor) -> Pair:
    """Casts to int8 without rounding."""
    scale = x.float().abs().amax(-1) / 127
    return _int8(x.float() / scale[..., None]), scale


@faulty("dynamic_quant", "bfloat16 float16", r"\b128\b")
def quant_by_128(x: Tensor) -> Pair:
    """Divides the range by 128."""
    scale = x.float().abs().amax(-1) / 128
    return _int8((x.float() / scale[..., None]).round()), scale


@faulty("dynamic_quant", "float16 bfloat16", r"\babs|negative|magnitude|signed")
def quant_signed_maximum(x: Tensor) -> Pair:
    """Takes the largest value, not the largest magnitude."""
    scale = x.float().amax(-1).abs() / 127
    return _int8((x.float() / scale[..., None]).round()), scale
