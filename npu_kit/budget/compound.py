"""Primitives beyond the catalogue's: more library functions, and those that torch cannot spell in simpler ones."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.estimate import EPS32, RULES, Arithmetic, rounding_variance
from npu_kit.budget.pointwise import Library, power

RULES.update(
    sinh=Library(torch.sinh, exponent=torch.abs),
    cosh=Library(torch.cosh, exponent=torch.abs),
    tan=Library(torch.tan),
    asin=Library(torch.asin, bounded=True),
    acos=Library(torch.acos, bounded=True),
    asinh=Library(torch.asinh),
    acosh=Library(torch.acosh),
    atanh=Library(torch.atanh),
    erfinv=Library(torch.erfinv),
    # These cross zero away from the origin, where their error is absolute.
    lgamma=Library(torch.lgamma, floor=2 * EPS32),
    digamma=Library(torch.digamma, floor=2 * EPS32),
)


def _power(arithmetic: Arithmetic, base: Any, exponent: Any) -> Any:
    """Kernels take a small whole power by multiplying, and round each product."""
    result = power(arithmetic, base, exponent)
    if isinstance(exponent, int | float) and exponent in (3, 4, -2, -0.5):
        result.widen(rounding_variance(result.square, arithmetic.step) * (5 if exponent == 4 else 1))
    return result


RULES["pow"] = _power


def _var_mean(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    """In two passes. A kernel that takes E[x²] - E[x]² cancels, and fails."""
    axes = list(dim or range(x.dim()))
    mean = x.mean(axes, keepdim=True)
    centred, count = x - mean, math.prod(x.shape[axis] for axis in axes if x.dim())
    variance = (centred * centred).mean(axes, keepdim=keepdim)
    freedom = count - (1 if correction is None else correction)
    return variance * (count / freedom if freedom > 0 else math.inf), mean.view(variance.shape)


def _std_mean(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*arguments, **keywords)
    return variance.sqrt(), mean


def _cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """By doubling. Each result has met as many roundings as it would one by one."""
    reach, length = 1, x.shape[dim] if x.dim() else 1
    while reach < length:
        later = x.narrow(dim, 0, length - reach) * x.narrow(dim, reach, length - reach)
        x, reach = torch.cat([x.narrow(dim, 0, reach), later], dim), 2 * reach
    return x


def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim)
    if not x.shape[dim]:
        return torch.ones_like(x.sum(dim, keepdim))
    last = _cumprod(x, dim).narrow(dim, -1, 1)
    return last if keepdim else last.squeeze(dim)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    turn = torch.where(x.signbit(), torch.full_like(y, math.pi).copysign(y), 0.0)
    return torch.where((x == 0) & (y == 0), 0.0, (y / x.masked_fill((x == 0) & (y == 0), 1)).atan()) + turn


def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    """Without an eps it is NaN wherever logit is."""
    slope = grad / (x * (1 - x))
    return slope + 0 * x.logit() if eps is None else slope.masked_fill((x < eps) | (x > 1 - eps), 0)


SPELLINGS: dict[str, Callable[..., Any]] = {
    "var_mean": _var_mean,
    "std_mean": _std_mean,
    "var": lambda *arguments, **keywords: _var_mean(*arguments, **keywords)[0],
    "std": lambda *arguments, **keywords: _std_mean(*arguments, **keywords)[0],
    "prod": _prod,
    "cumprod": _cumprod,
    "xlogy": lambda x, y: x * torch.where((x == 0) & (y == y), 1.0, y).log(),
    "logit_backward": _logit_backward,
    **dict.fromkeys(
        ("softshrink_backward", "hardshrink_backward"), lambda grad, x, limit: grad.masked_fill(x.abs() <= limit, 0)
    ),
    "atan2": _atan2,
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "remainder": lambda x, y: x - (x / y).floor() * y,
    "fmod": lambda x, y: x - (x / y).trunc() * y,
    "floor_divide": lambda x, y: (x / y).floor(),
}
