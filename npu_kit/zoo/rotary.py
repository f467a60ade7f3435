"""Kernels for rotary."""

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import fused, with_backward


def _turned(x: Tensor, mode: str) -> Tensor:
    index, half = torch.arange(x.shape[-1]), x.shape[-1] // 2
    partner = index.roll(half) if mode == "half" else index ^ 1
    return torch.where(partner > index, -x[..., partner], x[..., partner])


@sound("rotary")
def stepwise(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Rounds both products to the dtype."""
    return (x * cos + _turned(x, mode) * sin).to(x.dtype)


@sound("rotary")
@fused
def in_float32(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Rounds once."""
    return torch.addcmul(x * cos, _turned(x, mode), sin)


@faulty("rotary", "bfloat16 float32", r"\bmode\b|half|interleav")
def always_half(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Ignores `mode`."""
    return stepwise(x, cos, sin)


@faulty("rotary", "float16 float32", say.TAIL, r"power of (2|two)|\b(6[456]|96)\b")
def whole_tiles_only(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Copies what lies after the last whole tile of 64, so width 96 goes wrong."""
    width = x.shape[-1]
    return torch.where(torch.arange(width) < (width // 64 * 64 or width), stepwise(x, cos, sin, mode), x)


@faulty("rotary", "float16 float32", r"\bsign|direction|other way|backwards|opposite|negat")
def turns_the_other_way(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Negates the wrong half."""
    return stepwise(x, cos, -sin, mode)


@faulty("rotary", "float32 bfloat16", say.GRADIENT)
def backward_turns_forward(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """Reuses the forward kernel for the gradient of x, without negating sin."""
    return (x * cos + with_backward(_turned(x, mode), [x], lambda g: [_turned(g, mode)]) * sin).to(x.dtype)
