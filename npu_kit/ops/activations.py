"""Ops of one input, element by element."""

import math
from functools import partial

import torch
from torch import Tensor

from npu_kit.budget.estimate import EPS32
from npu_kit.budget.marks import Differentiated, as_one_plus, slack, with_backward
from npu_kit.ops import handwritten
from npu_kit.ops.op import Op, one_of


def gate(x: Tensor) -> Tensor:
    """Return the sigmoid of `x`, for use as a factor on another value, with an absolute error in its budget.

    Kernels often form it as (1 + tanh(x / 2)) / 2, whose error is absolute.
    """
    return slack(torch.sigmoid(x), EPS32)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * as_one_plus(gate(math.sqrt(8 / math.pi) * (x + 0.044715 * (x * x * x))))
    return x * as_one_plus(0.5 * torch.erfc(x * -math.sqrt(0.5)))  # the true value must not cancel, as 1 + erf does


def silu(x: Tensor) -> Tensor:
    return x * gate(x)


def fast_gelu(x: Tensor) -> Tensor:
    return x * gate(1.702 * x)


@with_backward
def softplus(x: Tensor) -> Differentiated:
    """Return log(1 + eˣ). The budget allows for rounding 1 + t, since log(1 + t) is as usual as log1p(t)."""
    return slack(x.clamp_min(0) + torch.log1p(torch.exp(-x.abs())), EPS32 / 2), lambda grad: (grad * gate(x),)


def mish(x: Tensor) -> Tensor:
    return x * torch.tanh(softplus(x))


def _hard_sigmoid(x: Tensor) -> Tensor:
    return (x / 6 + 0.5).clamp(0, 1)


_SMOOTH_RELUS = {
    "computes the erf form of gelu": gelu,
    "computes the tanh approximation of gelu": partial(gelu, approximate="tanh"),
    "computes the sigmoid approximation of gelu, x·sigmoid(1.702x)": fast_gelu,
    "computes silu, x·sigmoid(x)": silu,
    "computes hardswish, with a piecewise linear sigmoid": lambda x: x * _hard_sigmoid(x),
    "computes mish": mish,
    "computes relu": torch.relu,
}
SMOOTH_RELUS = {claim: lambda x, f=f, **_: f(x) for claim, f in _SMOOTH_RELUS.items()}

OPS = (
    Op(
        "relu",
        torch.relu,
        grade="exact",
        backward_grade="exact",
        rivals={
            "returns its input unchanged (the identity), negative values included": lambda x: x * 1,
            "has slope 1 at exactly zero, where torch's convention is 0": lambda x: x.clamp_min(0),
            "has slope 1/2 at exactly zero, where torch's convention is 0": lambda x: (x + x.abs()) / 2,
            "is a leaky relu with slope 0.01": lambda x: torch.where(x > 0, x, 0.01 * x),
            "computes abs(x)": torch.abs,
        },
    ),
    Op(
        "gelu",
        gelu,
        options={"approximate": one_of("none", "tanh")},
        rivals=SMOOTH_RELUS,
        handwritten=handwritten.SMOOTH_RELU,
    ),
    Op("silu", silu, rivals=SMOOTH_RELUS, handwritten=handwritten.SMOOTH_RELU),
    Op("fast_gelu", fast_gelu, rivals=SMOOTH_RELUS, handwritten=handwritten.SMOOTH_RELU),
    Op("mish", mish, rivals=SMOOTH_RELUS, handwritten=handwritten.SMOOTH_RELU),
    Op(
        "softplus",
        softplus,
        handwritten=handwritten.SOFTPLUS,
        rivals={
            "computes relu": torch.relu,
            **{
                f"returns x itself above a threshold of {t}, where torch's is 20": lambda x, t=t: torch.where(
                    x > t, x, softplus(x)
                )
                for t in (4, 5, 6, 8, 10, 12)
            },
        },
    ),
    Op(
        "sigmoid",
        torch.sigmoid,
        backward_grade="stepwise",
        handwritten=handwritten.SIGMOID,
        rivals={"computes a piecewise linear (hard) sigmoid": _hard_sigmoid},
    ),
    Op(
        "tanh",
        torch.tanh,
        backward_grade="stepwise",
        handwritten=handwritten.TANH,
        rivals={"computes a piecewise linear (hard) tanh": lambda x: x.clamp(-1, 1)},
    ),
    Op(
        "exp",
        torch.exp,
        values="normal(0, 2)",
        backward_grade="stepwise",
        handwritten=handwritten.EXP,
        rivals={"computes 2ˣ": torch.exp2},
    ),
    Op(
        "log",
        torch.log,
        values="loguniform(0.001, 1000)",
        handwritten=handwritten.LOG,
        rivals={
            "computes log2": torch.log2,
            "computes log1p": torch.log1p,
            **{
                f"adds an eps of {eps:g} to its input": lambda x, eps=eps: (x + eps).log()
                for eps in (1e-6, 1e-8, 1e-12)
            },
        },
    ),
)
