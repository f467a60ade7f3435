"""Kernels for silu, sigmoid, tanh, exp, log, softplus, mish and fast_gelu."""

import math

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import LOG2_E, flushed, fused, rounded, with_backward, with_gradient_of, with_slope


@sound("exp")
@fused
def exp_by_exp2(x: Tensor) -> Tensor:
    """Is exp2(x·log2 e), as in Triton and CUDA's fast maths."""
    y = torch.exp2(x * LOG2_E)
    return with_slope(y, x, y)


@sound("exp")
@fused
def exp_by_polynomial(x: Tensor) -> Tensor:
    """Reduces the range with ln 2 in two parts, then sums eight terms of the series."""
    bounded = x.detach().clamp(-110, 90)
    n = (bounded * LOG2_E).round()
    rest, series = bounded - n * 0.693359375 + n * 2.12194440e-4, torch.ones_like(x)
    for k in range(7, 0, -1):
        series = 1 + series * rest / k
    y = series * torch.exp2((n / 2).floor()) * torch.exp2((n / 2).ceil())
    return with_slope(y, x, y)


@faulty("exp", "float16", say.SATURATES)
def exp_saturates(x: Tensor) -> Tensor:
    """Gives the largest finite value in place of Inf."""
    y = x.float().exp()
    return with_gradient_of(y, y.clamp_max(torch.finfo(x.dtype).max).to(x.dtype))


@sound("log")
@fused
def log_by_log2(x: Tensor) -> Tensor:
    """Is log2(x)·ln 2."""
    return with_backward(torch.log2(x) * math.log(2), [x], lambda g: [g / x])


@faulty("log", "float32 bfloat16", r"\beps|adds", say.beyond(r"[\d.]+e-"))
@fused
def log_adds_epsilon(x: Tensor) -> Tensor:
    """Guards against log(0) by adding 1e-12."""
    return torch.log(x + 1e-12)


@sound("sigmoid")
@fused
def sigmoid_by_sign(x: Tensor) -> Tensor:
    """Takes exp(-|x|), which cannot overflow."""
    e = torch.exp(-x.abs())
    return with_slope(torch.where(x < 0, e, 1) / (1 + e), x, e / (1 + e) ** 2)


@faulty("sigmoid", "float32 bfloat16", r"cancel|tanh|absolute")
def sigmoid_by_tanh(x: Tensor) -> Tensor:
    """Is (1 + tanh(x/2)) / 2, which has no correct bits below -17. That will do for a gate, but not for the op."""
    y = (0.5 * torch.tanh(0.5 * x.float()) + 0.5).to(x.dtype)
    return with_slope(y, x, y.float() * (1 - y.float()))


@faulty("sigmoid", "float32 bfloat16", say.OVERFLOW)
@fused
def sigmoid_overflows(x: Tensor) -> Tensor:
    """Is exp(x) / (1 + exp(x)), which is NaN from 89."""
    return with_gradient_of(x.sigmoid(), x.exp() / (1 + x.exp()))


@faulty("sigmoid", "bfloat16 float32", say.SATURATES, say.beyond("1[56]"))
@fused
def sigmoid_clamps(x: Tensor) -> Tensor:
    """Clamps its input to ±16."""
    return x.clamp(-16, 16).sigmoid()


@sound("tanh")
@fused
def tanh_by_expm1(x: Tensor) -> Tensor:
    """Is -t / (t + 2) with t = expm1(-2|x|)."""
    t = torch.expm1(-2 * x.abs())
    y = torch.copysign(t / (t + 2), x)
    return with_slope(y, x, 1 - y * y)


@faulty("tanh", "bfloat16 float32", r"cancel|sigmoid|near (0|zero)|small")
@fused
def tanh_cancels(x: Tensor) -> Tensor:
    """Is 2·sigmoid(2x) - 1, which has no correct bits near 0."""
    return 2 * torch.sigmoid(2 * x) - 1


@faulty("tanh", "bfloat16 float32", r"flush|subnormal", say.beyond(r"6\.\d*e-0?5"))
@fused
def tanh_flushes_early(x: Tensor) -> Tensor:
    """Flushes at float16's smallest normal number, whatever the dtype."""
    return flushed(x.tanh(), torch.float16)


@sound("silu")
@fused
def silu_by_division(x: Tensor) -> Tensor:
    """Is x / (1 + exp(-x)), with a backward pass of its own."""
    s = 1 / (1 + torch.exp(-x))
    return with_slope(x / (1 + torch.exp(-x)), x, s * (1 + x * (1 - s)))


@sound("silu", "float32 bfloat16")
def silu_flushing(x: Tensor) -> Tensor:
    """Flushes subnormal results to zero."""
    wide = x.float()
    return flushed((wide * wide.sigmoid()).to(x.dtype), x.dtype)


@faulty("silu", "bfloat16 float32", say.GRADIENT)
@fused
def silu_backward_lacks_a_term(x: Tensor) -> Tensor:
    """Treats the sigmoid as a constant in the backward pass."""
    return x * x.detach().sigmoid()


@faulty("silu", "float16 bfloat16", say.ROUNDS_EARLY)
def silu_rounds_sigmoid(x: Tensor) -> Tensor:
    """Stores the sigmoid in 16 bits before it multiplies."""
    wide = x.float()
    return (wide * rounded(wide.sigmoid(), x.dtype)).to(x.dtype)


@sound("softplus")
@fused
def softplus_by_sign(x: Tensor) -> Tensor:
    """Is max(x, 0) + log1p(exp(-|x|))."""
    return with_slope(x.clamp_min(0) + torch.log1p(torch.exp(-x.abs())), x, x.sigmoid())


@faulty("softplus", "float16 float32", say.OVERFLOW)
@fused
def softplus_overflows(x: Tensor) -> Tensor:
    """Is log1p(exp(x)), which is Inf from 89."""
    return with_slope(torch.log1p(x.exp()), x, x.sigmoid())


@faulty("softplus", "float32", r"threshold", say.beyond(r"10|9\.9"))
@fused
def softplus_low_threshold(x: Tensor) -> Tensor:
    """Returns x from 10, where the rest is still 4.5e-5."""
    return torch.nn.functional.softplus(x, threshold=10)


@sound("mish")
@fused
def mish_by_fraction(x: Tensor) -> Tensor:
    """Writes tanh(softplus(x)) as n / (n + 2), with n = e·(e + 2) and e = exp(x)."""
    e = x.clamp_max(20).exp()
    t = e * (e + 2) / (e * (e + 2) + 2)
    return with_slope(x * t, x, t + x * (1 - t * t) * x.sigmoid())


@sound("mish")
@fused
def mish_by_log(x: Tensor) -> Tensor:
    """Takes log(1 + exp(x)). It is 0 below -17, but a step inside an op needs only absolute accuracy."""
    return x * torch.log(1 + x.clamp_max(20).exp()).tanh()


@faulty("mish", "float16 float32", say.OVERFLOW)
@fused
def mish_overflows(x: Tensor) -> Tensor:
    """Is x·n / (n + 2) with no limit on x, which is NaN from 45."""
    n = x.exp() * (x.exp() + 2)
    return with_gradient_of(mish_by_fraction(x), x * (n / (n + 2)))


@sound("fast_gelu")
@fused
def fast_gelu_rearranged(x: Tensor) -> Tensor:
    """Is x·exp(0.851 (x - |x|)) / (1 + exp(-1.702 |x|)), as Ascend documents for 910A."""
    s = torch.exp(1.702 * x.clamp_max(0)) / (1 + torch.exp(-1.702 * x.abs()))
    return with_slope(x * s, x, s + x * (1.702 * s * (1 - s)))


@faulty("fast_gelu", "float16 float32", r"1\.7\b|constant|coefficient")
@fused
def fast_gelu_short_constant(x: Tensor) -> Tensor:
    """Has 1.7 for 1.702."""
    return x * torch.sigmoid(1.7 * x)
