"""Sorting, and picking by rank. Between values that are within each other's budget, the order is a kernel's choice."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.branches import JUMP
from npu_kit.budget.estimate import (
    RULES,
    Z_LIMIT,
    Arithmetic,
    Escapes,
    Estimate,
    as_estimate,
    rounded_number,
    rule,
    total,
)


def _ranked(
    arithmetic: Arithmetic,
    x: Estimate,
    dim: int,
    descending: bool,
    count: int | None,
    stable: Any,
    ordered: bool = True,
) -> Any:
    """Return the first `count` values in order, and their places. Unless `ordered`, any order of those is right."""
    values, order = x.value.sort(dim=dim, descending=descending, stable=True)
    noise = x.noise(arithmetic)
    if not x.value.dim() or (x.value.shape[dim] < 2 and count != 0):
        return Estimate(values, x.variance, x.rounding), Estimate(order)
    reach = torch.zeros_like(values) if noise is None else Z_LIMIT * noise.expand(values.shape).sqrt()
    reach_in_order, pairs = reach.gather(dim, order), max(values.shape[dim] - 1, 0)
    close = ~(values.diff(dim=dim).abs() > reach_in_order.narrow(dim, 0, pairs) + reach_in_order.narrow(dim, 1, pairs))
    in_turn = noise is None and (stable or arithmetic.first_wins)
    doubt = torch.zeros_like(values)
    for start in () if in_turn or arithmetic.swaps is not None else (0, 1):
        doubt.narrow(dim, start, pairs).masked_fill_(close, math.nan)

    def first(of: Tensor) -> Tensor:
        return of if count is None else of.narrow(dim, 0, count)

    choice = None if in_turn else partial(_as_good, x.value, reach, dim, first(order), descending, ordered)
    candidates = torch.zeros_like(values).scatter_(dim, order, _near_the_first(values, reach_in_order, dim, count))
    if choice and arithmetic.swaps in (0, 1):
        order = order.gather(dim, _swapped(close, dim, arithmetic.swaps))
    elif choice and arithmetic.swaps is not None:
        lowest, length = _equals(values, dim)
        escapes, ranks = arithmetic.escapes, torch.ones_like(order).cumsum(dim) - 1
        escapes.longest_tie = max(escapes.longest_tie, int(first(length).max()) if first(length).numel() else 0)
        order = order.gather(dim, lowest + (ranks - lowest + max(arithmetic.swaps - 1, 0)) % length)
    order, doubt = first(order), first(doubt)
    if choice:
        order, doubt = _given_the_kernels(arithmetic, choice, order, doubt, dim)
    arithmetic.escapes.has_ties |= bool(doubt.isnan().any())
    variance = None
    if x.variance is not None:  # a neighbour may take the place, and bring its own error
        variance = torch.where(doubt == 0, x.variance.gather(dim, order), x.variance.amax(dim, keepdim=True))
    ranked = Estimate(x.value.gather(dim, order), variance, x.rounding)
    return ranked, Estimate(order, doubt, choice=choice, candidates=candidates)


def _given_the_kernels(
    arithmetic: Arithmetic, choice: Callable[[Tensor], Tensor], order: Tensor, doubt: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    """Return the order and its doubt, with the kernel's own indices wherever it returned some that are as good."""
    rows = order.numel() // max(order.shape[dim], 1)
    for returned in (y for y in arithmetic.returned if 0 < y.numel() <= order.numel() and y.numel() % rows == 0):
        count, own = returned.numel() // rows, order.clone()
        own.narrow(dim, 0, count).copy_(returned.reshape(own.narrow(dim, 0, count).shape))
        as_good = choice(torch.where(torch.ones_like(own).cumsum(dim) <= count, own, -1)).narrow(dim, 0, count)
        is_right = (as_good == 1).all(dim, keepdim=True)
        if 2 * is_right.sum() > rows:
            doubt = doubt.clone()
            doubt.narrow(dim, 0, count).copy_(as_good * 0)
            return torch.where(is_right, own, order), doubt
    return order, doubt


def _swapped(close: Tensor, dim: int, parity: int) -> Tensor:
    """Return the ranks, with each pair of close neighbours exchanged whose first rank has this parity."""
    close = close.movedim(dim, -1)
    pairs = (close & (torch.arange(close.shape[-1]) % 2 == parity)).long()
    steps = torch.nn.functional.pad(pairs, (0, 1)) - torch.nn.functional.pad(pairs, (1, 0))
    return (torch.arange(steps.shape[-1]) + steps).movedim(-1, dim)


def _equals(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return, for each of the sorted values, the rank of the first that equals it, and how many do."""
    runs = (values != values.roll(1, dim)).cumsum(dim).movedim(dim, -1).contiguous()
    start, end = (torch.searchsorted(runs, runs, right=right).movedim(-1, dim) for right in (False, True))
    return start, end - start


def _near_the_first(values: Tensor, reach: Tensor, dim: int, count: int | None) -> Tensor:
    """Return 1 for the first `count` sorted values, and for those that could take the last one's place."""
    if not count:
        return torch.ones_like(values)
    last, of_last = (x.narrow(dim, count - 1, 1) for x in (values, reach))
    near = (~((values - last).abs() > reach + of_last)).double()
    near.narrow(dim, 0, count).fill_(1)
    return near


def _as_good(
    x: Tensor, reach: Tensor, dim: int, order: Tensor, descending: bool, ordered: bool, chosen: Tensor
) -> Tensor:
    """Return 1 where a kernel's index points, once only, at a value that the budget cannot tell from the right one.

    The result is 0 where it does not, and NaN where either value has no budget.
    """
    legal = chosen.long().reshape(order.shape).clamp(0, x.shape[dim] - 1)
    if not ordered:
        order = order.gather(
            dim, x.gather(dim, legal).argsort(dim=dim, descending=descending, stable=True).argsort(dim)
        )
    is_legal = legal == chosen.reshape(order.shape)
    uses = torch.zeros_like(x).scatter_add_(dim, legal, is_legal.to(x.dtype)).gather(dim, legal)
    got, want, room = x.gather(dim, legal), x.gather(dim, order), reach.gather(dim, legal) + reach.gather(dim, order)
    alike = (got == want) | ((got - want).abs() <= room) | (got.isnan() & want.isnan())
    return ((alike & is_legal & (uses == 1)) + room * 0).reshape(chosen.shape)


@rule("sort")
def sort(arithmetic: Arithmetic, x: Estimate, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _ranked(arithmetic, x, dim, descending, None, stable)


@rule("topk")
def topk(arithmetic: Arithmetic, x: Estimate, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _ranked(arithmetic, x, dim, largest, k, False, sorted)


def _place_of(largest: bool, arithmetic: Arithmetic, x: Estimate, dim: int | None = None, keepdim: bool = False) -> Any:
    along = RULES["view"](arithmetic, x, [-1]) if dim is None or not x.value.dim() else x
    along = along if largest else RULES["neg"](arithmetic, along)  # NaN wins either way
    place = _ranked(arithmetic, along, dim or 0, True, 1, False)[1]
    shaped = RULES["view"](arithmetic, place, x.value.argmax(dim, keepdim).shape)
    shaped.choice, shaped.candidates = place.choice, place.candidates
    return shaped


def _extreme_and_place(name: str, arithmetic: Arithmetic, x: Estimate, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return RULES[f"a{name}"](arithmetic, x)
    return RULES[f"a{name}"](arithmetic, x, dim, keepdim), RULES[f"arg{name}"](arithmetic, x, dim, keepdim)


def given_ties_of_integers(arithmetic: Arithmetic, primitive: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Run a call on integers. Equal ones keep torch's order, unless a kernel returned one that is as good."""
    name, results = primitive.overloadpacket.__name__, primitive(*arguments, **keywords)
    has_values = isinstance(results, tuple)
    if name not in (("sort", "topk", "max", "min") if has_values else ("argmax", "argmin")):
        return results
    (x, *rest), places = arguments, results[1] if has_values else results
    returned = [y.reshape(places.shape).long() for y in arithmetic.returned if y.numel() == places.numel()]
    if any(map(places.equal, returned)) or not x.double().to(x.dtype).equal(x):
        return results
    for own in returned:
        given = replace(arithmetic, returned=[own], escapes=Escapes(), swaps=None)
        ranked = RULES[name](given, Estimate(x.double()), *rest, **keywords)
        if own.equal((ranked[1] if has_values else ranked).value):
            return (ranked[0].value.to(x.dtype), own.clone()) if has_values else own.clone()
    return results


def _equality(test: Callable[..., Tensor], arithmetic: Arithmetic, a: Any, b: Any) -> Estimate:
    """Follow == or !=. Close values may round to the same number, and equal ones are taken to stay equal."""
    a, b = (as_estimate(rounded_number(arithmetic, x)) for x in (a, b))
    result, doubt = Estimate(test(a.value, b.value)), total(a.noise(arithmetic), b.noise(arithmetic))
    if doubt is None:
        return result
    close = (a.tame - b.tame).square() < Z_LIMIT**2 * doubt
    return result.widen(torch.where(close & (a.value != b.value), JUMP, doubt * 0))


def _over_flags(reduce: Callable[..., Tensor], arithmetic: Arithmetic, x: Estimate, *along: Any, **named: Any) -> Any:
    """Follow `any` or `all`, which is in doubt wherever one of its flags is."""
    if x.variance is None or x.value.is_floating_point():
        return reduce(x.value, *along, **named)
    return Estimate(reduce(x.value, *along, **named), JUMP * torch.ops.aten.any(x.variance, *along, **named).double())


RULES.update(any=partial(_over_flags, torch.ops.aten.any), all=partial(_over_flags, torch.ops.aten.all))
RULES.update(argmax=partial(_place_of, True), argmin=partial(_place_of, False))
RULES.update(max=partial(_extreme_and_place, "max"), min=partial(_extreme_and_place, "min"))
RULES.update(eq=partial(_equality, torch.eq), ne=partial(_equality, torch.ne))
RULES["signbit"] = lambda arithmetic, x: Estimate(x.value.signbit(), RULES["lt"](arithmetic, x, 0.0).variance)
