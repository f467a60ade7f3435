"""Kernels for matmul and linear."""

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import as_stored, dot, fused, hf32, plus, rounded, truncated, with_backward, with_gradient_of


def _partial_products(a: Tensor, b: Tensor, depth: int) -> Iterator[Tensor]:
    """Yield the product of each slice of `depth` terms of the inner axis. There is always at least one."""
    slices = zip(a.detach().split(depth, -1), b.detach().split(depth, max(b.dim() - 2, 0)), strict=True)
    return (left @ right for left, right in slices)


def _accumulated(a: Tensor, b: Tensor, depth: int, dtype: torch.dtype) -> Tensor:
    """Return a float32 product whose running sum is rounded to `dtype` every `depth` terms."""
    a, b, total = a.float(), b.float(), torch.zeros(())
    for part in _partial_products(a, b, depth):
        total = (total + part).to(dtype).float()
    return with_gradient_of(a @ b, total)


@sound("matmul")
@fused
def blocked(a: Tensor, b: Tensor) -> Tensor:
    """Adds slices of 32 terms in order, in float32."""
    return _accumulated(a, b, 32, torch.float32)


@sound("matmul")
def split_k(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Splits the inner axis in four, keeps the parts in float32, and copies into `out`."""
    y = _accumulated(a, b, a.shape[-1] // 4 + 1, torch.float32).to(a.dtype)
    return y if out is None else out.copy_(y)


@sound("matmul")
@fused
def truncating_unit(a: Tensor, b: Tensor) -> Tensor:
    """A matrix unit that adds 16 exact products at a time and truncates its float32 sum."""
    total = torch.zeros(())
    for part in _partial_products(a.double(), b.double(), 16):
        total = truncated(part + total, torch.float32)
    return with_gradient_of(a @ b, total)


@faulty("matmul", "float32", say.FEWER_BITS)
def hf32_operands(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies operands of 11 mantissa bits."""
    return hf32(a) @ hf32(b)


@faulty("matmul", "float32", say.FEWER_BITS, r"\b1[4-8](\.\d)? (correct |mantissa )?bits")
def three_bfloat16_products(a: Tensor, b: Tensor) -> Tensor:
    """Splits each operand into two bfloat16 parts, which hold only 16 bits."""
    a_high, b_high = rounded(a, torch.bfloat16), rounded(b, torch.bfloat16)
    a_low, b_low = rounded(a - a_high, torch.bfloat16), rounded(b - b_high, torch.bfloat16)
    return with_gradient_of(a @ b, a_high @ b_high + (a_high @ b_low + a_low @ b_high).nan_to_num(0, 0, 0))


@faulty("matmul", "float16 bfloat16", say.ACCUMULATOR)
def narrow_accumulator(a: Tensor, b: Tensor) -> Tensor:
    """Rounds its sum to the dtype every 16 terms."""
    return _accumulated(a, b, 16, a.dtype).to(a.dtype)


@faulty("matmul", "bfloat16 float16", say.ACCUMULATOR, say.ROUNDS_EARLY, r"\b1,?02[45]\b")
def narrow_split_k(a: Tensor, b: Tensor) -> Tensor:
    """Splits an inner axis longer than 1,024, and adds the parts in the dtype."""
    return _accumulated(a, b, 1024, a.dtype).to(a.dtype)


@faulty("matmul", "float16 float32", say.TAIL)
@fused
def drops_inner_tail(a: Tensor, b: Tensor) -> Tensor:
    """Leaves out the terms after the last whole tile of 64, if there is one."""
    depth = a.shape[-1] // 64 * 64 or a.shape[-1]
    return a[..., :depth] @ b.narrow(max(b.dim() - 2, 0), 0, depth)


@faulty("matmul", "float32 float16", say.EMPTY, r"never writ|not writ|unwritten")
def empty_inner_not_written(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Writes nothing when the inner size is 0."""
    y = dot(a, b)
    out = torch.full_like(y, 0.5) if out is None else out  # stands for memory that was used before
    return out.copy_(y) if a.shape[-1] else out


@faulty("matmul", "bfloat16 float32", say.STRIDED)
def ignores_strides_of_b(a: Tensor, b: Tensor) -> Tensor:
    """Reads the second operand as if it were contiguous."""
    return dot(a, as_stored(b))


@sound("linear")
@fused
def linear_blocked(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Adds slices of 128 terms in order, then the bias, in float32."""
    return plus(_accumulated(x, weight.t(), 128, torch.float32), bias)


@sound("linear")
@fused
def linear_bias_first(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Starts the accumulator at the bias."""
    start = torch.zeros(()) if bias is None else bias
    return with_gradient_of(plus(x @ weight.t(), bias), sum(_partial_products(x, weight.t(), 16), start))


@faulty("linear", "bfloat16 float16", say.ROUNDS_EARLY, r"before .*bias|twice")
def linear_rounds_before_bias(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Stores the product in the dtype, then adds the bias."""
    return plus(dot(x, weight.t()), bias).to(x.dtype)


@faulty("linear", "float16 float32", r"bias|\b51[23]\b")
@fused
def linear_bias_in_every_split(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Adds the bias once for each 512 terms."""
    return plus(x @ weight.t(), None if bias is None else bias * max(-(-x.shape[-1] // 512), 1))


@faulty("linear", "float32 bfloat16", say.GRADIENT)
@fused
def linear_averages_bias_gradient(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Averages the bias gradient over the rows."""
    rows = max(x.shape[:-1].numel(), 1)
    return plus(x @ weight.t(), None if bias is None else with_backward(bias, [bias], lambda g: [g / rows]))


@faulty("linear", "float16", say.SATURATES)
def linear_saturates(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Gives ±65,504 in place of Inf."""
    y, limit = plus(x.float() @ weight.float().t(), bias), torch.finfo(x.dtype).max
    return with_gradient_of(y, y.clamp(-limit, limit).to(x.dtype))
