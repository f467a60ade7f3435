"""Give integer tensors other shapes and values, within the rules that a sound kernel may rely on.

Indices stay within their axis, what is sorted stays sorted, and offsets and counts still cover their axis.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from npu_kit.cases.case import Case
from npu_kit.cases.reading import REFUSED, Reading, Use, read
from npu_kit.cases.values import EDITS, Values, parse_values
from npu_kit.core.records import Call
from npu_kit.errors import BadInput
from npu_kit.ops.own.example import Example

_READINGS: WeakKeyDictionary[Example, Reading] = WeakKeyDictionary()


@dataclass(frozen=True)
class Rules:
    """What holds for the values of an integer tensor, and goes on holding in each variation of it."""

    low: int
    high: int
    limit: int | None  # the largest value that its axis allowed before, if it has one. `high` is then that of now
    order: int  # along the last axis: 1 if it rises, -1 if it falls, else 0
    are_ends: bool  # it rises to the length of an axis, as offsets do
    are_counts: bool  # its running sums do that
    starts_at_zero: bool  # as offsets may
    distinct: int  # along so many of the last axes no value occurs twice

    @classmethod
    def of(cls, x: Tensor, use: Use, lengths: dict[int, int]) -> Rules:
        """Return the rules that `x` keeps. `lengths` maps the lengths of the call's axes to those that they get."""
        x = torch.atleast_1d(x.long())
        top, steps = int(x.max()), x.diff()
        limits = [(n + more, lengths.get(n, n) + more) for n, more in use.bounds if use.constants or n + more >= top]
        limit, high = min(limits, default=(None, top))
        is_list = use.is_extent and x.dim() == 1 and bool(x.min() >= 0)
        are_ends = is_list and bool((steps >= 0).all()) and top in lengths and limit in (None, top)
        are_counts = is_list and not are_ends and limit is None and int(x.sum()) in lengths
        if are_ends or are_counts:
            x = x.cumsum(0) if are_counts else x
            limit, high = int(x[-1]), lengths[int(x[-1])]
        order = 1 if are_ends or are_counts else int((steps >= 0).all()) - int((steps <= 0).all())
        plain = x if limit is None else x.where((x >= 0) & (x <= limit), -1 - torch.arange(x.numel()).view(x.shape))
        distinct = next((n for n in (x.dim(), 1) if plain.flatten(-n).sort().values.diff().all()), 0)
        is_index = not (are_ends or are_counts) and any(more == -1 for _, more in use.bounds)
        low = int(x.min()) if limit is None else int(not is_index and (plain != 0).all())  # a length may have to be 1
        starts_at_zero = is_list and order == 1 and not are_counts and not x[0]
        return cls(low, high, limit, order, are_ends, are_counts, starts_at_zero, distinct)

    def drawn(self, shape: tuple[int, ...], random: np.random.Generator) -> Tensor:
        """Draw values from the whole range, its upper end included."""
        span, width = self.high - self.low + 1, math.prod(shape[-self.distinct :])
        if span < 1 or (self.distinct and width > span and (self.are_ends or self.are_counts)):
            raise BadInput("An axis is too short for the indices or offsets that point into it. Use a larger shape.")
        if self.distinct and width <= span:
            rows = [random.choice(span, width, replace=False) for _ in range(min(64, math.prod(shape) // width))]
            found = np.resize(rows, math.prod(shape))
        else:
            found = random.integers(span, size=math.prod(shape))
        found[0] = found[0] if span - 1 in found else span - 1
        x = torch.from_numpy(found + self.low).view(shape)
        return (
            replace(self, are_counts=False, are_ends=True).arranged(x).diff(prepend=x[:1] * 0) if self.are_counts else x
        )

    def arranged(self, x: Tensor) -> Tensor:
        """Return the values in their order, and with their ends or their sum."""
        y = torch.atleast_1d(x)
        if self.are_counts:
            return y.index_add(0, y.argmax()[None], self.high - y.sum(0, keepdim=True))
        y = y.sort(descending=self.order < 0).values if self.order else y
        if self.starts_at_zero:
            y[0] = y[0].clamp(max=0)
        if self.are_ends:
            if self.starts_at_zero and len(y) < 2 and self.high:
                raise BadInput("Offsets need a start and an end. Give the tensor at least two elements.")
            y = y.clamp(0, self.high)
            y[-1] = self.high
        return y.view(x.shape)


def lengths_between(old: Call, new: Call) -> dict[int, int]:
    """Map each length in one call to that in the other: of axes, of axes that are flattened, and of numbers."""
    found = {o.default: new.options.get(key, o.default) for key, o in old.op.options.items() if type(o.default) is int}
    pairs = [(a.shape, b.shape) for a, b in zip(old.inputs, new.inputs, strict=True) if a is not None]
    spans = [(a[i:j], b[i:j]) for a, b in pairs for i, j in combinations(range(len(a) + 1), 2)]
    found |= {math.prod(a): math.prod(b) for a, b in sorted(spans, key=lambda span: -len(span[0]))}
    return {was: now for was, now in found.items() if type(now) is int and (was > 1 or was == now == 1)}


def _integers(call: Call) -> dict[str, Tensor]:
    pairs = zip(call.names, call.inputs, strict=True)
    return {name: x for name, x in pairs if x is not None and x.numel() and not x.is_floating_point()}


def _random(case: Case, name: str) -> np.random.Generator:
    return np.random.default_rng([case.seed, zlib.crc32(name.encode())])


def _example(op: Example) -> tuple[Call, dict[str, Use]]:
    """Return the example's own call, and the reference's use of each tensor in it."""
    call = Call(op, [x.detach().cpu() for x in op.arguments.tensors], {})
    if _integers(call) and op not in _READINGS:
        _READINGS[op] = replace(read(call), outputs=[])
    return call, _READINGS.get(op, Reading()).uses


def fitted(call: Call, case: Case) -> Call:
    """Return a variation of an example with integer tensors and numbers that fit its shapes. Other calls do fit."""
    if not isinstance(call.op, Example):
        return call
    is_alike = [x.shape for x in call.inputs] == [x.shape for x in call.op.arguments.tensors]
    if is_alike and all(value is call.op.options[key].default for key, value in case.options.items()):
        return replace(call, options={})
    example, uses = _example(call.op)
    lengths, tensors, olds = lengths_between(example, call), _integers(call), _integers(example)
    for name, x in tensors.items():
        values = case.setting_for("values", name, "table")
        is_given = values and parse_values(values).kind not in EDITS
        if name not in olds or is_given or (case.holds(name) and x.shape == olds[name].shape):
            continue
        rules, y = Rules.of(olds[name], uses[name], lengths), x.long()
        if x.shape == olds[name].shape and rules.limit in (None, rules.high):
            continue
        if rules.limit is not None:  # placeholders stay
            fresh = rules.drawn(x.shape, _random(case, name))
            y = y.where(y < 0, fresh).where(y <= rules.limit, y - rules.limit + rules.high)
        elif rules.distinct and x.itemsize > 1 and olds[name].numel() > 1 and rules.high - rules.low < 2**62:
            room = rules.low + x.numel() - 1 if uses[name].is_number and not uses[name].is_extent else rules.high
            y = replace(rules, high=max(rules.high, room)).drawn(x.shape, _random(case, name))
        tensors[name] = rules.arranged(y).to(x.dtype)
    return _settled(call, case, tensors, olds, uses)


def _settled(call: Call, case: Case, new: dict[str, Tensor], old: dict[str, Tensor], uses: dict[str, Use]) -> Call:
    """Return the call with new tensors. Starts stay before their ends, and numbers follow what they measure."""
    for a, b in permutations([name for name in old if name in new and uses[name].is_extent], 2):
        if old[a].shape == old[b].shape and new[a].shape == new[b].shape and (old[a] <= old[b]).all():
            new[a] = new[a].minimum(new[b]).to(new[a].dtype)
    call = replace(call, inputs=[new.get(name, x) for name, x in zip(call.names, call.inputs, strict=True)])
    if not isinstance(call.op, Example):
        return call
    given = {key: value for key, value in case.options.items() if value is not call.op.options[key].default}
    following = {key: n for key, n in followers(call).items() if n != case.options[key] and not case.holds(key)}
    followed = replace(call, options=following | given)
    return (
        followed
        if not following or REFUSED not in read(followed, most_steps=200).hazards
        else replace(call, options=given)
    )


def followers(call: Call) -> dict[str, int]:
    """Return the numbers that measure a tensor in the example, with what they come to in this call.

    Such a number equals the length of an axis, the largest of some integers or the longest step between offsets. One
    with `max` in its name may also be above the last two.
    """
    options: Any = call.op.options
    numbers = {key: p.default for key, p in options.items() if type(p.default) is int and p.default > 1}
    if not numbers or not isinstance(call.op, Example):
        return {}
    (example, uses), sizes, tensors = _example(call.op), [], _integers(call)
    for name, old, new in zip(call.names, example.inputs, call.inputs, strict=True):
        sizes += [(was, now, False) for was, now in zip(old.shape, new.shape, strict=True)]
        if name in tensors and old.numel() and old.itemsize > 1:
            sizes.append((int(old.max()), int(new.max()), uses[name].is_extent))
            if old.dim() == 1 < min(len(old), len(new)) and uses[name].is_extent and (old.diff() >= 0).all():
                sizes.append((int(old.diff().max()), int(new.diff().max()), True))
    found: dict[str, int] = {}
    for key, n in numbers.items():
        equal = [now for was, now, _ in sizes if was == n and options[key].is_passed]
        above = [max(n, now) for was, now, is_extent in sizes if is_extent and was < n and "max" in key]
        found |= {key: max(equal or above)} if equal or above else {}
    return found


def edited(call: Call, case: Case) -> Call:
    """Return the call with the edits that the case's `values` ask for, such as `planted(-1, 0.5)`."""
    asked = {spec.name: case.setting_for("values", spec.name, spec.role) for spec in case.inputs if case.values}
    edits = {name: parse_values(text) for name, text in asked.items() if text and text != "usual()"}
    tensors = {name: x for name, x in zip(call.names, call.inputs, strict=True) if x is not None and x.numel()}
    if not (edits := {name: edit for name, edit in edits.items() if edit.kind in EDITS and name in tensors}):
        return call
    # An example shows its rules better than a small variation of it does, unless an option keeps it from reading one.
    model, uses = _example(call.op) if isinstance(call.op, Example) else (call, Reading().uses)
    if not all(uses[name].is_read and name in _integers(model) for name in _integers(call)):
        model, uses = call, read(call).uses
    new, lengths = _integers(call), lengths_between(model, call)
    for name, edit in edits.items():
        x = tensors[name]
        if edit.kind == "peaked":
            new[name] = _peaked(x, edit.arguments[0], _integers(call), read(call).uses)
        elif x.is_floating_point():
            call.op.expect(edit.kind == "planted", f"{edit} is for integers, and {name} is floating-point")
            new[name] = _edited(x.double(), edit).to(x.dtype)
        else:
            rules = Rules.of(old := _integers(model)[name], uses[name], lengths)
            if edit.kind == "spread":
                rules = replace(rules, low=0, high=1, distinct=0) if is_mask(old, uses[name]) else rules
            y = rules.arranged(
                rules.drawn(x.shape, _random(case, name)) if edit.kind == "spread" else _edited(x.long(), edit)
            )
            is_within = rules.limit is None or uses[name].constants or y.max() <= max(rules.high, x.max())
            call.op.expect(is_within and y.to(x.dtype).long().equal(y), f"{name} cannot hold {edit}")
            new[name] = y.to(x.dtype)
    return _settled(call, case, new, _integers(model), uses)


def is_mask(x: Tensor, use: Use) -> bool:
    """Return whether an integer tensor holds flags."""
    return x.dtype is torch.bool or (not use.bounds and bool(x.min() >= 0) and int(x.max()) == 1)


def _edited(x: Tensor, edit: Values) -> Tensor:
    flat = x.flatten().clone()
    if edit.kind == "planted":  # in the middle; at both ends and evenly between them; or everywhere
        value, share = edit.arguments
        if not (x.is_floating_point() or value.is_integer()):
            raise BadInput(f"An integer tensor cannot hold {value}. Give a whole number.")
        places = torch.linspace(0, len(flat) - 1, min(math.ceil(share * len(flat)), len(flat))).round().long()
        flat[places if len(places) > 1 else len(flat) // 2] = value if x.is_floating_point() else int(value)
    elif edit.kind == "repeated":
        flat[2::2] = flat[1:-1:2].clone()
    else:
        flat = 1 - flat if edit.kind == "flipped" else flat + int(edit.arguments[0])
    return flat.view(x.shape)


def _peaked(x: Tensor, by: float, integers: dict[str, Tensor], uses: dict[str, Use]) -> Tensor:
    """Return `x` with `by` added where an index points. The index has an entry, or a few, for each row of `x`."""
    for name, index in integers.items():
        for axis in (axis for axis in reversed(range(x.dim())) if (x.shape[axis], -1) in uses[name].bounds):
            rows = x.movedim(axis, -1).shape[:-1]
            if x.is_floating_point() and (index.shape[: len(rows)] == rows or index.numel() == rows.numel()):
                at = index.long().reshape(*rows, -1)
                peaks = torch.zeros(*rows, x.shape[axis]).scatter(-1, at.clamp(0, x.shape[axis] - 1), by)
                return (x.double() + peaks.movedim(-1, axis)).to(x.dtype)
    raise BadInput("peaked needs a floating-point input, and an index with an entry for each of its rows.")
