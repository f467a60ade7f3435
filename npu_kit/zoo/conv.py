"""Kernels for conv2d."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import fused, hf32, plus, with_backward


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else tuple(size)


def _windows(
    x: Tensor, weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    """Return the windows of `x` as (batch, group, channel, output row, output column, kernel row, kernel column)."""
    x = functional.pad(x, [pad for pad in _pair(padding)[::-1] for _ in range(2)])
    for axis, size, step, gap in zip((2, 3), weight.shape[2:], _pair(stride), _pair(dilation), strict=True):
        x = x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x.unflatten(1, (groups, weight.shape[1]))


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return plus(y.flatten(1, 2), None if bias is None else bias[:, None, None])


@sound("conv2d")
@fused
def im2col(x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
    """Gathers the windows into a matrix, for one product."""
    windows = _windows(x, weight, **geometry)
    return _biased(torch.einsum("ngchwij,gocij->ngohw", windows, weight.unflatten(0, (windows.shape[1], -1))), bias)


@sound("conv2d")
@fused
def tap_by_tap(x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
    """Adds one 1×1 convolution for each position in the kernel."""
    windows = _windows(x, weight, **geometry).flatten(-2)
    taps = zip(windows.unbind(-1), weight.unflatten(0, (windows.shape[1], -1)).flatten(-2).unbind(-1), strict=True)
    return _biased(sum((torch.einsum("ngchw,goc->ngohw", *tap) for tap in taps), torch.zeros(())), bias)


@faulty("conv2d", "float32", say.FEWER_BITS)
def hf32_operands(x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
    """Multiplies operands of 11 mantissa bits, as Ascend does by default."""
    return im2col(hf32(x), hf32(weight), bias, **geometry)


@faulty("conv2d", "float16 float32", r"flip|mirror|revers|true convolution")
def flips_kernel(x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
    """Convolves, where torch correlates."""
    return im2col(x, weight.flip(2, 3), bias, **geometry)


@faulty("conv2d", "bfloat16 float32", r"padd|border|edge")
def pads_with_edge(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Any = 0, **geometry: Any) -> Tensor:
    """Clamps its addresses to the image, and so pads with the edge, not with zeros."""
    for axis, pad in zip((2, 3), _pair(padding), strict=True):
        x = x.index_select(axis, torch.arange(-pad, x.shape[axis] + pad).clamp(0, x.shape[axis] - 1))
    return im2col(x, weight, bias, **geometry)


@faulty("conv2d", "float32 float16", r"group")
def interleaves_groups(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int = 1, **geometry: Any) -> Tensor:
    """Deals the input channels out to the groups in turn."""
    dealt = x.unflatten(1, (weight.shape[1], groups)).transpose(1, 2).flatten(1, 2)
    return im2col(dealt, weight, bias, groups=groups, **geometry)


@faulty("conv2d", "float32 float16", say.GRADIENT, r"stride=3")
def input_gradient_at_stride_3(x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
    """From stride 3, the input gradient lands one column to the right."""
    shift = int(max(_pair(geometry.get("stride", 1))) >= 3)
    return im2col(with_backward(x, [x], lambda g: [g.roll(shift, -1)]), weight, bias, **geometry)


@faulty("conv2d", "float32 float16", r"65,?53[567]|2\^16")
def too_many_channels(x: Tensor, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
    """Output channels past 65,536 stay zero."""
    return im2col(x, weight, bias, **geometry).masked_fill(torch.arange(len(weight))[:, None, None] >= 2**16, 0)
