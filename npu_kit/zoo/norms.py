"""Kernels for layer_norm, rms_norm and add_rms_norm."""

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import fused, loses_race, plus, running_sum, times, with_backward, with_gradient_of

Maybe = Tensor | None
EPS = r"\beps"


def _mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)


def _centred(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` less its row's mean, and the row's variance."""
    centred = x - _mean(x)
    return centred, _mean(centred * centred)


def _standardised(x: Tensor, eps: float) -> Tensor:
    centred, variance = _centred(x)
    return centred * torch.rsqrt(variance + eps)


@sound("layer_norm")
@fused
def two_passes(x: Tensor, weight: Maybe, bias: Maybe, eps: float = 1e-5) -> Tensor:
    """The mean, then the variance about it, differentiated by autograd."""
    return plus(times(_standardised(x, eps), weight), bias)


@sound("layer_norm")
@fused
def welford(x: Tensor, weight: Maybe, bias: Maybe, eps: float = 1e-5) -> Tensor:
    """Merges the moments of tiles of 64 in one pass, and has a backward pass of its own."""
    seen, mean, squares = 0, torch.zeros(()), torch.zeros(())
    for tile in x.detach().split(64, -1):
        width, step = tile.shape[-1], _mean(tile) - mean
        share = width / max(seen + width, 1)
        squares = squares + _centred(tile)[1] * width + step * (seen * share) * step
        seen, mean = seen + width, mean + step * share
    rstd = 1 / (squares / seen + eps).sqrt()
    unit = (x - mean) * rstd
    return plus(
        times(with_backward(unit, [x], lambda g: [(g - _mean(g) - unit * _mean(g * unit)) * rstd]), weight), bias
    )


@faulty("layer_norm", "float16 float32 bfloat16", r"n ?[-−] ?1|unbiased|bessel")
@fused
def unbiased_variance(x: Tensor, weight: Maybe, bias: Maybe, eps: float = 1e-5) -> Tensor:
    """Divides the variance by n - 1."""
    (centred, variance), n = _centred(x), x.shape[-1]
    return plus(times(centred * torch.rsqrt(variance * (n / max(n - 1, 1)) + eps), weight), bias)


@faulty("layer_norm", "float32 float16", r"one.pass|single.pass|cancel|mean of (the )?squares|E\[x")
@fused
def one_pass_variance(x: Tensor, weight: Maybe, bias: Maybe, eps: float = 1e-5) -> Tensor:
    """Takes the variance as E[x²] - E[x]², which cancels on an offset row."""
    return plus(times((x - _mean(x)) * torch.rsqrt(_mean(x * x) - _mean(x) ** 2 + eps), weight), bias)


@faulty("layer_norm", "bfloat16 float32", EPS)
@fused
def eps_outside_root(x: Tensor, weight: Maybe, bias: Maybe, eps: float = 1e-5) -> Tensor:
    """Adds eps to the standard deviation."""
    centred, variance = _centred(x)
    return plus(times(centred / (variance.sqrt() + eps), weight), bias)


@faulty("layer_norm", "float16 float32", r"absent|without .*weight|no weight|weight is None")
def bias_needs_weight(x: Tensor, weight: Maybe, bias: Maybe, eps: float = 1e-5) -> Tensor:
    """Skips the bias when there is no weight."""
    return two_passes(x, weight, None if weight is None else bias, eps=eps)


@faulty("layer_norm", "float32 bfloat16", say.UNREPEATABLE)
@fused
def races_in_backward(x: Tensor, weight: Maybe, bias: Maybe, eps: float = 1e-5) -> Tensor:
    """Now and then, the first row's share of the bias gradient is lost."""
    y = times(_standardised(x, eps), weight)
    rows = x.shape[:-1].numel()
    return with_backward(
        plus(y, bias), [y, bias], lambda g: [g, g.reshape(rows, x.shape[-1])[int(loses_race()) :].sum(0)]
    )


def _rms_scaled(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(_mean(x * x) + eps)


@sound("rms_norm")
@fused
def rms_by_rsqrt(x: Tensor, weight: Maybe, eps: float = 1e-6) -> Tensor:
    """Multiplies by rsqrt, and has a backward pass of its own."""
    rstd = torch.rsqrt(_mean(x * x) + eps)
    unit = x * rstd
    return times(with_backward(unit, [x], lambda g: [(g - unit * _mean(g * unit)) * rstd]), weight)


@sound("rms_norm")
@fused
def rms_by_division(x: Tensor, weight: Maybe, eps: float = 1e-6) -> Tensor:
    """Applies the weight first, then divides by the root."""
    return times(x, weight) / (_mean(x * x) + eps).sqrt()


@faulty("rms_norm", "float16", r"squares?|overflow", say.ROUNDS_EARLY)
def rms_squares_in_float16(x: Tensor, weight: Maybe, eps: float = 1e-6) -> Tensor:
    """Squares in float16, which overflows from 256."""
    wide = x.float()
    return times(wide * torch.rsqrt(_mean(with_gradient_of(wide * wide, (x * x).float())) + eps), weight).to(x.dtype)


@faulty("rms_norm", "bfloat16 float32", EPS)
def rms_fixed_eps(x: Tensor, weight: Maybe, eps: float = 1e-6) -> Tensor:
    """Always uses an eps of 1e-6."""
    return rms_by_rsqrt(x, weight)


@faulty("rms_norm", "bfloat16 float32", r"1 ?\+ ?w|weight ?\+ ?1|adds 1|gemma")
@fused
def rms_offset_weight(x: Tensor, weight: Maybe, eps: float = 1e-6) -> Tensor:
    """Scales by 1 + weight, as Gemma does."""
    return times(_rms_scaled(x, eps), None if weight is None else 1 + weight)


@faulty("rms_norm", "bfloat16 float16", say.ACCUMULATOR, say.GRADIENT)
def rms_narrow_weight_gradient(x: Tensor, weight: Maybe, eps: float = 1e-6) -> Tensor:
    """Adds up the weight's gradient with 16-bit atomics."""
    unit = _rms_scaled(x.float(), eps)

    def backward(g: Tensor) -> list[Tensor]:
        rows = (g * unit).reshape(x.shape[:-1].numel(), x.shape[-1])
        return [times(g, weight), running_sum([rows[:0].sum(0), *rows], x.dtype)]

    return with_backward(times(unit, weight).to(x.dtype), [unit, weight], backward)


@sound("add_rms_norm")
def add_then_norm(x: Tensor, residual: Tensor, weight: Maybe, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Stores the sum, and the normalised value before the weight, in the dtype."""
    total = x + residual
    return times(rms_by_rsqrt(total, None, eps=eps), weight).to(x.dtype), total


@sound("add_rms_norm")
@fused
def add_in_float32(x: Tensor, residual: Tensor, weight: Maybe, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalises the sum before it is rounded."""
    return add_then_norm(x, residual, weight, eps)


@faulty("add_rms_norm", "bfloat16 float32", r"residual|before (the )?add")
@fused
def add_after_statistic(x: Tensor, residual: Tensor, weight: Maybe, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Takes the mean square of x alone."""
    return times((x + residual) * torch.rsqrt(_mean(x * x) + eps), weight), x + residual


@faulty("add_rms_norm", "float16 float32", say.OVERWRITES)
def add_into_residual(x: Tensor, residual: Tensor, weight: Maybe, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Leaves the sum in the residual."""
    y, total = add_then_norm(x, residual, weight, eps)
    if residual.is_contiguous():
        residual.data.copy_(total.detach())
    return y, total
