"""Sorting, and picking by rank. Between values that are within each other's budget, the order is a kernel's choice."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.branches import JUMP
from npu_kit.budget.estimate import RULES, Z_LIMIT, Arithmetic, Estimate, as_estimate, rounded_number, rule, total


@rule("sort")
def sort(arithmetic: Arithmetic, x: Estimate, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    values, order = x.value.sort(dim=dim, descending=descending, stable=True)
    noise = x.noise(arithmetic)
    if not x.value.dim() or x.value.shape[dim] < 2:
        return Estimate(values, x.variance, x.rounding), Estimate(order)
    reach = torch.zeros_like(values) if noise is None else Z_LIMIT * noise.gather(dim, order).sqrt()
    count = values.shape[dim] - 1
    gaps = values.diff(dim=dim).abs()
    close = ~(gaps > reach.narrow(dim, 0, count) + reach.narrow(dim, 1, count))
    if stable and noise is None:
        close.zero_()
    doubt = torch.zeros_like(values)
    for start in (0, 1):
        doubt.narrow(dim, start, count).masked_fill_(close, math.nan)
    variance = None
    if x.variance is not None:  # a neighbour may take the place, and bring its own error
        variance = torch.where(doubt == 0, x.variance.gather(dim, order), x.variance.amax(dim, keepdim=True))
    return Estimate(values, variance, x.rounding), Estimate(order, doubt)


@rule("topk")
def topk(arithmetic: Arithmetic, x: Estimate, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(RULES["slice"](arithmetic, part, dim, 0, k) for part in sort(arithmetic, x, dim, largest))


def _place_of(largest: bool, arithmetic: Arithmetic, x: Estimate, dim: int | None = None, keepdim: bool = False) -> Any:
    """Of exactly equal inputs the first wins, as torch documents."""
    if dim is None:
        place = _place_of(largest, arithmetic, RULES["view"](arithmetic, x, [-1]), 0)
        return RULES["view"](arithmetic, place, [1] * x.value.dim()) if keepdim else place
    first = RULES["slice"](arithmetic, sort(arithmetic, x, dim, largest, stable=True)[1], dim, 0, 1)
    return first if keepdim else RULES["squeeze"](arithmetic, first, dim)


def _extreme_and_place(name: str, arithmetic: Arithmetic, x: Estimate, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return RULES[f"a{name}"](arithmetic, x)
    return RULES[f"a{name}"](arithmetic, x, dim, keepdim), RULES[f"arg{name}"](arithmetic, x, dim, keepdim)


def _equality(test: Callable[..., Tensor], arithmetic: Arithmetic, a: Any, b: Any) -> Estimate:
    """Values that are close may round to the same number. Those that are equal are taken to stay so."""
    a, b = (as_estimate(rounded_number(arithmetic, x)) for x in (a, b))
    result, doubt = Estimate(test(a.value, b.value)), total(a.noise(arithmetic), b.noise(arithmetic))
    if doubt is None:
        return result
    close = (a.tame - b.tame).square() < Z_LIMIT**2 * doubt
    return result.widen(torch.where(close & (a.value != b.value), JUMP, doubt * 0))


def _over_flags(reduce: Callable[..., Tensor], arithmetic: Arithmetic, x: Estimate, *along: Any, **named: Any) -> Any:
    """`any` and `all` are in doubt wherever one of their flags is."""
    if x.variance is None or x.value.is_floating_point():
        return reduce(x.value, *along, **named)
    return Estimate(reduce(x.value, *along, **named), JUMP * torch.ops.aten.any(x.variance, *along, **named).double())


RULES.update(any=partial(_over_flags, torch.ops.aten.any), all=partial(_over_flags, torch.ops.aten.all))
RULES.update(argmax=partial(_place_of, True), argmin=partial(_place_of, False))
RULES.update(max=partial(_extreme_and_place, "max"), min=partial(_extreme_and_place, "min"))
RULES.update(eq=partial(_equality, torch.eq), ne=partial(_equality, torch.ne))
RULES["signbit"] = lambda arithmetic, x: Estimate(x.value.signbit(), RULES["lt"](arithmetic, x, 0.0).variance)
