"""Kernels for gelu."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import as_stored, fused, in_tail, truncated, with_gradient_of, with_slope

Unary = Callable[[Tensor], Tensor]
ROOT_2_OVER_PI, CUBIC = math.sqrt(2 / math.pi), 0.044715
TANH_FORM = r"tanh (form|approx|gelu|variant)|tanh-|approximate=.?tanh"
ERF_FORM = r"\berf|exact (form|gelu)|approximate=.?none|ignores .*approximate"


def _inner(x: Tensor, cubic: float = CUBIC) -> Tensor:
    return ROOT_2_OVER_PI * (x + cubic * x * x * x)


def _slope(x: Tensor, approximate: str, erf: Unary = torch.erf) -> Tensor:
    x = x.detach().clamp(-20, 20)  # the slope is 0 or 1 long before, and x³ stays finite
    if approximate == "tanh":
        t = _inner(x).tanh()
        return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * ROOT_2_OVER_PI * (1 + 3 * CUBIC * x * x)
    return 0.5 * (1 + erf(x * math.sqrt(0.5))) + x * torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def textbook(x: Tensor, approximate: str, erf: Unary = torch.erf, tanh: Unary = torch.tanh) -> Tensor:
    """Compute gelu by the textbook formulas, in the dtype of `x`."""
    odd = tanh(_inner(x)) if approximate == "tanh" else erf(x * math.sqrt(0.5))
    return with_slope(0.5 * x * (1 + odd), x, _slope(x.float(), approximate, erf))


def _erf_series(p: float, *coefficients: float) -> Unary:
    """Return an approximation of erf in the form of Abramowitz and Stegun's 7.1.25 and 7.1.26."""

    def erf(x: Tensor) -> Tensor:
        t, series = 1 / (1 + p * x.abs()), torch.zeros_like(x)
        for coefficient in reversed(coefficients):
            series = (series + coefficient) * t
        return torch.copysign(1 - series * torch.exp(-x * x), x)

    return erf


@sound("gelu")
@fused
def plain(x: Tensor, approximate: str = "none") -> Tensor:
    """The textbook formulas in float32, with a backward pass of its own."""
    return textbook(x, approximate)


@sound("gelu")
@fused
def abramowitz_stegun(x: Tensor, approximate: str = "none") -> Tensor:
    """Takes erf from a five-term series that is good to 1.5e-7."""
    series = _erf_series(0.3275911, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
    return textbook(x, approximate, erf=series)


@sound("gelu")
@fused
def without_cancelling(x: Tensor, approximate: str = "none") -> Tensor:
    """Uses erfc, and a sigmoid for the tanh form."""
    share = torch.sigmoid(2 * _inner(x)) if approximate == "tanh" else 0.5 * torch.erfc(-x * math.sqrt(0.5))
    return with_slope(x * share, x, _slope(x, approximate))


@sound("gelu")
def in_float64(x: Tensor, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    """Computes in float64, and copies into `out`."""
    y = textbook(x.double(), approximate).to(x.dtype)
    return y if out is None else out.copy_(y)


@faulty("gelu", "float16 float32 bfloat16", TANH_FORM)
def always_tanh(x: Tensor, approximate: str = "none") -> Tensor:
    """Uses the tanh form when asked for the exact one."""
    return plain(x, approximate="tanh")


@faulty("gelu", "float32 float16", ERF_FORM)
def always_erf(x: Tensor, approximate: str = "none") -> Tensor:
    """Uses the exact form when asked for the tanh one."""
    return plain(x)


@faulty("gelu", "bfloat16 float16", r"sigmoid|1\.702|fast_gelu|quick")
@fused
def sigmoid_form(x: Tensor) -> Tensor:
    """Is x·sigmoid(1.702 x)."""
    return x * torch.sigmoid(1.702 * x)


@faulty("gelu", "float32 float16", say.OVERFLOW)
@fused
def tanh_overflows(x: Tensor, approximate: str = "none") -> Tensor:
    """Builds tanh from one exponential, so the tanh form is NaN from about 10."""
    return textbook(x, approximate, tanh=lambda u: torch.expm1(2 * u) / (torch.exp(2 * u) + 1))


@faulty("gelu", "float32", r"approximat|polynomial|\bbits\b")
def short_series(x: Tensor) -> Tensor:
    """Takes erf from a three-term series that is good to 2.5e-5."""
    return textbook(x, "none", erf=_erf_series(0.47047, 0.3480242, -0.0958798, 0.7478556))


@faulty("gelu", "float16 bfloat16", say.beyond(r"4|3\.9"))
def cuts_negative_tail(x: Tensor) -> Tensor:
    """Returns 0 below -4."""
    return plain(x).masked_fill(x < -4, 0)


@faulty("gelu", "float16", r"\b1\.(3[6-9]|4)")
def bad_table_entry(x: Tensor) -> Tensor:
    """One entry of its lookup table, for x = 1.375, is 3% too large."""
    y = plain(x)
    return with_gradient_of(y, torch.where(x == 1.375, y * 1.03, y))


@faulty("gelu", "bfloat16 float16", say.TRUNCATES)
def truncates(x: Tensor) -> Tensor:
    """Converts its float32 result toward zero."""
    y = plain(x.float())
    return with_gradient_of(y, truncated(y, x.dtype))


@faulty("gelu", "float16 bfloat16", say.ROUNDS_EARLY)
def stepwise(x: Tensor) -> Tensor:
    """Rounds to 16 bits after every step, where float32 is required."""
    return with_gradient_of(plain(x), textbook(x, "none"))


@faulty("gelu", "bfloat16 float32", say.STRIDED)
def ignores_strides(x: Tensor) -> Tensor:
    """Reads any input as if it were contiguous, so half of a chunk goes wrong."""
    return plain(as_stored(x))


@faulty("gelu", "float32 float16", say.STRIDED, r"never writ|not writ|unwritten")
def loses_strided_out(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Writes into a contiguous copy of `out`."""
    return plain(x) if out is None else out.contiguous().copy_(plain(x))


@faulty("gelu", "float32 float16", say.TAIL, TANH_FORM)
def other_form_in_tail(x: Tensor) -> Tensor:
    """The scalar loop after the last whole vector of 8 uses the tanh form."""
    return torch.where(in_tail(x, 8), plain(x, approximate="tanh"), plain(x))


@faulty("gelu", "float32 float16", say.GRADIENT)
@fused
def backward_of_other_form(x: Tensor) -> Tensor:
    """Pairs the exact forward pass with the backward pass of the tanh form."""
    return with_slope(textbook(x, "none"), x, _slope(x, "tanh"))
