"""More library functions. Each is within a few float32 ulps, or within `floor`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, special

from npu_kit.budget.estimate import EPS32, RULES, Arithmetic, Estimate, Rule, as_estimate, rounding_variance, scaled
from npu_kit.budget.pointwise import Library, power

_BESSEL = ("bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "spherical_bessel_j0", "airy_ai")
_GROWING = ("i1", "modified_bessel_i0", "modified_bessel_i1", "modified_bessel_k0", "modified_bessel_k1")
_SCALED = ("i0e", "i1e", "scaled_modified_bessel_k0", "scaled_modified_bessel_k1", "ndtri")


def _by_series(function: Callable[[Tensor], Tensor], **keywords: Any) -> Library:
    return Library(function, ulps=4, **keywords)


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
    i0=_by_series(torch.i0, exponent=torch.abs),
    special_erfcx=_by_series(special.erfcx, exponent=lambda x: x.clamp_max(0) ** 2),
    special_log_ndtr=_by_series(special.log_ndtr, exponent=lambda x: x.clamp_min(0) ** 2),
    **{f"special_{name}": _by_series(getattr(special, name), floor=4 * EPS32) for name in _BESSEL},
    **{f"special_{name}": _by_series(getattr(special, name), exponent=torch.abs) for name in _GROWING},
    **{f"special_{name}": _by_series(getattr(special, name)) for name in _SCALED},
)


def _polygamma(arithmetic: Arithmetic, order: int, x: Estimate) -> Estimate:
    """Follow polygamma. Below zero, kernels reflect it by way of a sine of πx."""
    return _by_series(partial(torch.polygamma, order), floor=2 * EPS32, exponent=lambda x: 4 * x.clamp_max(0))(
        arithmetic, x
    )


def _power(arithmetic: Arithmetic, base: Any, exponent: Any) -> Any:
    """Follow pow. Kernels take a small whole power by multiplying, and round each product."""
    result = power(arithmetic, base, exponent)
    if isinstance(exponent, int | float) and exponent in (3, 4, -2, -0.5):
        result.widen(rounding_variance(result.square, arithmetic.step) * (5 if exponent == 4 else 1))
    return result


def _in_two_steps(library: Rule, arithmetic: Arithmetic, x: Estimate) -> Estimate:
    """Follow a function that a kernel may compute in two rounded steps: 1 / sqrt(x), or a series over sqrt(x)."""
    result = library(arithmetic, x)
    return result.widen(rounding_variance(result.square, arithmetic.step) if arithmetic.rounds_inside else None)


def _log2(library: Rule, arithmetic: Arithmetic, x: Estimate) -> Estimate:
    result = library(arithmetic, x)
    result.is_whole = (x.value.frexp().mantissa == 0.5) & (True if x.variance is None else x.variance == 0)
    return result


def _ldexp(arithmetic: Arithmetic, x: Any, exponent: Any) -> Estimate:
    """Follow ldexp, which is exact for an integer exponent."""
    x, exponent = as_estimate(x), as_estimate(exponent)
    if exponent.value.is_floating_point():
        return RULES["mul"](arithmetic, x, RULES["exp2"](arithmetic, exponent))
    factor = torch.exp2(exponent.value.double())
    result = Estimate(x.value * factor, None, x.rounding).widen(scaled(x.variance, factor * factor))
    return result if exponent.variance is None else result.give_up(exponent.variance != 0)


RULES.update(log2=partial(_log2, RULES["log2"]), ldexp=_ldexp)
RULES.update(pow=_power, polygamma=_polygamma)
RULES.update({name: partial(_in_two_steps, RULES[name]) for name in ("rsqrt", "special_i0e", "special_i1e")})
