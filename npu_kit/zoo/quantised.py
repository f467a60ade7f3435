"""Kernels for the quantised products and the quantisers."""

from typing import Any

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound

_FLOAT8 = {"e4m3": (torch.float8_e4m3fn, 8), "e5m2": (torch.float8_e5m2, 15)}
_FLOAT4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _by_column(scale: Tensor, size: int, width: int) -> Tensor:
    return scale[..., torch.arange(width) // (size or width)].float()


@sound("quant_matmul")
def in_wide_integers(x: Tensor, w: Tensor, of_x: Tensor, of_w: Tensor, bias: Any, group_size: int = 0) -> Tensor:
    """Starts from the bias, and multiplies the two scales first."""
    y, size = 0 if bias is None else bias.float(), group_size or x.shape[1]
    for at in range(of_x.shape[1]):
        a, b = (each[:, at * size : (at + 1) * size].double() for each in (x, w))
        y = y + (a @ b.T).float() * (of_x[:, at, None] * of_w[:, at].float())
    return y.to(of_w.dtype)  # type: ignore[union-attr]


@faulty("quant_matmul", "bfloat16 float32", "wrong axis")
def scales_crossed(x: Tensor, w: Tensor, of_x: Tensor, of_w: Tensor, bias: Any, group_size: int = 0) -> Tensor:
    """Takes each scale along the other's axis, where their lengths allow it."""
    if of_x.shape == of_w.shape:
        return in_wide_integers(x, w, of_w, of_x, bias, group_size).to(of_w.dtype)
    return in_wide_integers(x, w, of_x, of_w, bias, group_size)


@faulty("quant_matmul", "float16 float32", "first group", "block")
def one_group_of_scales(x: Tensor, w: Tensor, of_x: Tensor, of_w: Tensor, bias: Any, group_size: int = 0) -> Tensor:
    """Never moves on from the first group's weight scale."""
    return in_wide_integers(x, w, of_x, of_w[:, :1].expand(of_w.shape), bias, group_size)


def _weight_only(x: Tensor, w: Tensor, scale: Tensor, offset: Any, bias: Any, size: int, first: int) -> Tensor:
    if w.dtype is torch.uint8:
        nibbles = [(w.int() >> shift) % 16 for shift in (first, 4 - first)]
        w = (torch.stack(nibbles, -1).flatten(-2) + 8) % 16 - 8
    scale = _by_column(scale, size, x.shape[1])
    weight = w * scale if offset is None else w * scale + _by_column(offset, size, x.shape[1]) * scale
    return torch.nn.functional.linear(x.float(), weight.to(x.dtype).float(), None if bias is None else bias.float()).to(
        x.dtype
    )


@sound("weight_quant_matmul")
def scales_the_offset(x: Tensor, w: Tensor, scale: Tensor, offset: Any, bias: Any, group_size: int = 0) -> Tensor:
    """Forms w·scale + offset·scale, and rounds that to the dtype."""
    return _weight_only(x, w, scale, offset, bias, group_size, 0)


@faulty("weight_quant_matmul", "float16 bfloat16", "nibble")
def high_nibble_first(x: Tensor, w: Tensor, scale: Tensor, offset: Any, bias: Any, group_size: int = 0) -> Tensor:
    """Unpacks int4 the other way round."""
    return _weight_only(x, w, scale, offset, bias, group_size, 4)


@faulty("weight_quant_matmul", "bfloat16 float16", "subtract")
def zero_point(x: Tensor, w: Tensor, scale: Tensor, offset: Any, bias: Any, group_size: int = 0) -> Tensor:
    """Subtracts the offset, as a zero point."""
    return _weight_only(x, w, scale, None if offset is None else -offset, bias, group_size, 0)


def _tops(x: Tensor, size: int) -> Tensor:
    return torch.stack([part.abs().amax(-1) for part in x.float().split(size, -1)], -1)


def _packed(codes: Tensor) -> Tensor:
    return (codes[..., 1::2] * 16 + codes[..., ::2]).to(torch.uint8)


def _mx(x: Tensor, element: str, size: int, to_exponent: Any) -> tuple[Tensor, Tensor]:
    dtype, top = _FLOAT8.get(element, (None, 2))
    exponent = (to_exponent(_tops(x, size).double().log2()) - top).clamp(-127, 127)
    scaled, biased = (
        x.double() / 2 ** _by_column(exponent, size, x.shape[-1]).double(),
        (exponent + 127).to(torch.uint8),
    )
    if dtype:
        return scaled.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype), biased
    distances = (scaled.abs().clamp_max(6)[..., None] - torch.tensor(_FLOAT4)).abs()
    codes = (distances + 1e-12 * (torch.arange(8) % 2)).argmin(-1)  # a tie goes to the even code
    return _packed(codes + 8 * ((scaled < 0) & (codes > 0))), biased


@sound("mx_quant")
def by_logarithm(x: Tensor, element: str = "e4m3", block_size: int = 32) -> tuple[Tensor, Tensor]:
    """Takes floor(log2) in float64, looks float4 up in a table, and never writes -0."""
    return _mx(x, element, block_size, torch.floor)


@faulty("mx_quant", "bfloat16 float32", "exponent")
def exponent_above(x: Tensor, element: str = "e4m3", block_size: int = 32) -> tuple[Tensor, Tensor]:
    """Uses frexp's exponent, which is one more than floor(log2)."""
    return _mx(x, element, block_size, lambda log: log.floor() + 1)


@faulty("mx_quant", "bfloat16 float16", "exponent", "scale")
def wrong_at_powers_of_two(x: Tensor, element: str = "e4m3", block_size: int = 32) -> tuple[Tensor, Tensor]:
    """Its logarithm falls just short of a whole number."""
    return _mx(x, element, block_size, lambda log: (log - 1e-7).floor())


def _groups(x: Tensor, element: str, size: int, to_whole: Any) -> tuple[Tensor, Tensor]:
    scale = _tops(x, size) * (1 / {"int8": 127, "int4": 7, "e4m3": 448}[element])
    scaled = x.double() / _by_column(scale, size, x.shape[-1])
    if element == "e4m3":
        return scaled.clamp(-448, 448).to(torch.float8_e4m3fn), scale
    levels = to_whole(scaled.nan_to_num(0.0)).clamp(-128, 127).long()
    return _packed(levels % 16) if element == "int4" else levels.to(torch.int8), scale


@sound("group_quant")
def ties_upward(x: Tensor, element: str = "int8", group_size: int = 128) -> tuple[Tensor, Tensor]:
    """Adds a half and takes the floor."""
    return _groups(x, element, group_size, lambda scaled: (scaled + 0.5).floor())


@faulty("group_quant", "bfloat16 float32", say.TRUNCATES)
def plain_cast(x: Tensor, element: str = "int8", group_size: int = 128) -> tuple[Tensor, Tensor]:
    """Casts to the integer type without rounding."""
    return _groups(x, element, group_size, torch.trunc)


@faulty("group_quant", "float16 bfloat16", "nibble")
def packs_high_first(x: Tensor, element: str = "int8", group_size: int = 128) -> tuple[Tensor, Tensor]:
    """Puts the first int4 value in the high nibble."""
    y, scale = ties_upward(x, element, group_size)
    return y // 16 + y % 16 * 16 if element == "int4" else y, scale


@sound("dequant_swiglu_quant")
def scales_merged(x: Tensor, of_weight: Tensor, of_token: Tensor, activate_left: bool = True) -> tuple[Tensor, Tensor]:
    """Multiplies the two scales first."""
    left, right = (x * (of_token[:, None] * of_weight)).chunk(2, -1)
    y = torch.nn.functional.silu(left) * right if activate_left else left * torch.nn.functional.silu(right)
    levels, scale = ties_upward(y, "int8", y.shape[1])
    return levels, scale[:, 0]


@faulty("dequant_swiglu_quant", "bfloat16 float32", "halves", "activate_left")
def always_right(x: Tensor, of_weight: Tensor, of_token: Tensor, activate_left: bool = True) -> tuple[Tensor, Tensor]:
    """Activates the second half, as Ascend's kernel does by default."""
    return scales_merged(x, of_weight, of_token, False)
