"""Choose other values for each argument, from what the reference does with it."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from npu_kit.cases.calls import drawn_arguments
from npu_kit.cases.case import Case
from npu_kit.cases.edits import Rules, followers, is_mask, lengths_between
from npu_kit.cases.parsing import parse_drawn
from npu_kit.cases.reading import Reading, Use, read
from npu_kit.dtypes import DTYPES, same_bits
from npu_kit.errors import BadInput
from npu_kit.hunt.lengths import if_legal
from npu_kit.hunt.trials import Trials, with_values
from npu_kit.ops.op import Input, Option
from npu_kit.ops.own.parameters import ABSENT, GIVEN, REQUIRED, Parameter, signature_of
from npu_kit.ops.own.patterns import DRAWN_AS

Change = dict[str, Any]  # keywords of a case. Its `values` hold single inputs, and join those that the case has
_MOST = 16  # arguments of one kind, and constants of one argument
_LARGE = (300, 3000, 70000)  # past the integers that bfloat16 holds, past float16's, and past 16 bits


def changed(case: Case | None, *changes: Change) -> Case | None:
    """Return the case with these changes, or None if that is illegal."""
    for change in changes:
        values = change.get("values")
        joined = {"values": with_values(case, values)} if case and isinstance(values, dict) else {}
        case = if_legal(case, **change | joined)
    return case


class Variations:
    """The changes that an audit makes to the arguments of one case."""

    def __init__(self, base: Case, trials: Trials, also: Mapping[str, Any]) -> None:
        self.base, self.trials, self.op, self.call = base, trials, base.operator, drawn_arguments(base)
        self._readings = {str(base): read(self.call)}
        self.reading = self._readings[str(base)]
        self.wanted = trials.wanted = [change for name, values in also.items() for change in self._asked(name, values)]
        if self.op.is_from_call and self.numbers is not None:  # another flag may make the reference read it
            readings = self._readings.values()
            trials.unread = [name for name in self.call.names if not any(r.uses[name].is_read for r in readings)]

    def _asked(self, name: str, values: Any) -> Iterator[Change]:
        """Yield a change for each value that `also` lists for an argument. Raise `BadInput` if one does not fit."""
        keys, tensors = self.trials.find(name, "also")
        if len(tensors or keys) > 1 or {*keys} & self.trials.pinned or {*tensors} & {*self.trials.kept}:
            raise BadInput(
                f"also= must name one number or tensor that is not kept, and {name!r} is none. Remove it from also= or "
                "from keep=."
            )
        for value in values if isinstance(values, list | tuple | range) else [values]:
            if tensors and value is not None and str(value) != ABSENT:
                yield from ({"values": {tensors[0].lower(): parse_drawn(text)}} for text in _as_values(value))
            elif keys:
                value = ABSENT if value is None and self.op.is_from_call else value
                yield {keys[0]: self.base.changed(**{keys[0]: value}).setting(keys[0])}
            else:
                yield {"absent": self.base.changed(absent=tensors[0]).absent}

    @cached_property
    def numbers(self) -> list[Change]:
        """Other values for the numbers, flags and words that the reference reads. Optional arguments are left out."""
        fixed = self.trials.pinned | followers(self.call).keys()
        options = {key: o for key, o in self.op.options.items() if key not in fixed and self._may_vary(o)}
        each = [
            [{key: value} for value in self._others(key, option)] for key, option in list(options.items())[: 2 * _MOST]
        ]
        found = [change for changes in each if self._matter({}, changes) for change in changes]
        switches = [change for change in found if not isinstance(next(iter(change.values())), float)][:6]
        for changes in (changes for changes in each if changes and changes[0] not in found):
            if switch := next((switch for switch in switches if self._matter(switch, changes)), None):
                found += [switch | change for change in changes]  # a number that is read only under a flag
        return found

    def _may_vary(self, option: Option) -> bool:
        if not isinstance(option, Parameter):
            return not option.is_complete
        own = signature_of(self.trials.kernel).get(option.name) if self.trials.kernel else option
        return not option.is_in_table and (
            option.is_passed or (own is not None and repr(own.default) == repr(option.default))
        )

    def _others(self, key: str, option: Option) -> list[Any]:
        """Return 0, 1, another size and both sides of each constant; or the other truth value; or the other words."""
        now, listed = self.base.options[key], () if self.op.is_from_call else option.others
        constants = self.reading.compared[key].constants
        found: list[Any] = [not now] if isinstance(now, bool) else []
        if isinstance(now, str) and now != GIVEN and self.op.is_from_call:  # a word that equals none meets them all
            constants = constants | self._read(self.base.changed(**{key: "?"})).compared[key].constants
            found = [*option.others, *sorted(word for word, _ in constants)]
        elif type(now) is int:
            sizes = [2 * now or 2, now // 2 if now > 3 else 3 * now or 8]
            found = [0, 1, *_sides(constants), *sizes * (not listed)]
        elif type(now) is float:
            sides = [c + side * half * (abs(c) or 1) for c, side in sorted(constants)[:_MOST] for half in (0, 0.5)]
            factors = () if listed else (0.3,) if 0 < now < 1 else (0.3, 2.5)  # a share stays below 1
            found = [0.0, 1.0, *sides, *(float(f"{factor * now or factor:.3g}") for factor in factors)]
            found = [float(value) for value in found if math.isfinite(value)]
        found += [ABSENT] * (getattr(option, "fallback", REQUIRED) is not REQUIRED)
        return [value for value in dict.fromkeys(found) if value != now and value not in listed]

    def _read(self, case: Case) -> Reading:
        if str(case) not in self._readings:
            self._readings[str(case)] = read(drawn_arguments(case))
        return self._readings[str(case)]

    def _matter(self, setting: Change, changes: list[Change]) -> bool:
        """Return whether, under a setting, the reference computes anything otherwise after one of these changes."""
        if not self.op.is_from_call:
            return True
        case = changed(self.base, setting)
        before = self._read(case or self.base)
        others = [
            self._read(other) for change in changes if (other := changed(case, change)) and self.trials.is_legal(other)
        ]
        is_optional = not setting and any(ABSENT in change.values() for change in changes) and len(changes) == 1
        return is_optional or any(r.steps != before.steps or not same_bits(r.outputs, before.outputs) for r in others)

    def _tensors(self, *, floats: bool) -> list[tuple[Input, Tensor, Use]]:
        """Return the floating-point inputs, or the others, whose values the audit may change."""
        held = (*self.trials.kept, *self.trials.unread)
        return [
            (spec, x, self._use(spec.name))
            for spec, x in zip(self.base.inputs, self.call.inputs, strict=True)
            if x is not None
            and x.numel()
            and x.is_floating_point() == floats
            and spec.name not in held
            and not spec.derived
        ][:_MOST]

    def _use(self, name: str) -> Use:
        return next((r.uses[name] for r in self._readings.values() if r.uses[name].is_read), Use())

    @cached_property
    def integers(self) -> list[Change]:
        """Placeholders, both ends of each axis, repeats and large values for integers; and other masks."""
        return [
            {"values": {spec.name: text}}
            for spec, x, use in self._tensors(floats=False)
            for text in self._for_integers(spec, x, use)
        ]

    def _for_integers(self, spec: Input, x: Tensor, use: Use) -> Iterator[str]:
        owned = self.op.arguments.state if self.op.is_from_call and x.itemsize > 1 else {}  # type: ignore[attr-defined]
        # The entries of a table must fit each other, as those of a permutation do. Only lengths are free.
        if use.is_hidden or spec.name in owned or (spec.role == "table" and not (use.is_extent and x.dim() == 1)):
            return
        if is_mask(x, use):
            yield from (
                "planted(0, 0)",
                "planted(1, 0)",
                "planted(0, 0.5)",
                "spread()",
                "flipped()",
                "planted(1, 1)",
                "planted(0, 1)",
            )
            return
        rules = Rules.of(x, use, lengths_between(self.call, self.call))
        is_free = (
            rules.limit is None
            and not use.is_extent
            and (self.op.is_from_call or (not spec.make and spec.values in DRAWN_AS.values()))
        )
        info, sides = torch.iinfo(x.dtype), sorted(_sides(use.constants), key=abs)[:8]
        yield from (f"planted({value}, {share})" for value in sides if value < 0 for share in (0, 0.5))
        yield from ("spread()", "repeated()") if rules.limit is not None or use.is_extent else ()
        for value in (
            dict.fromkeys([0, 1, *sides, *[rules.high] * (rules.limit is not None)])
            if is_free or use.is_extent or use.bounds
            else ()
        ):
            yield from (f"planted({value}, {share})" for share in ((0, 0.5, 1) if value <= 0 else (0.5,)))
        if is_free and x.itemsize == 1:
            yield f"integers({info.min}, {info.max}) with ({info.min}, {info.max})"
        elif is_free and use.is_number:
            yield from [f"integers({rules.low}, {rules.low + 7})"] * (rules.low == rules.high)
            yield from (f"shifted({sign * by})" for by in _LARGE for sign in (1, -1)[: 1 + (rules.low < -1)])

    @cached_property
    def floats(self) -> list[Change]:
        """Other sizes for the inputs that have a dtype of their own, and both sides of the constants of any input."""
        found = []
        for spec, x, use in self._tensors(floats=True):
            texts = list(_for_own_dtype(x)) if spec.dtype else []
            for c in sorted({c for c, _ in use.constants if c and abs(c) < torch.finfo(x.dtype).max / 2})[:4]:
                is_exact = x.dtype in DTYPES.values() and torch.tensor(c, dtype=x.dtype).item() == c
                texts.append(f"normal({c}, {abs(c) / 8})" + f" with ({c})" * is_exact)
            found += [{"values": {spec.name: text}} for text in texts]
        return found

    @cached_property
    def peaks(self) -> list[Change]:
        """Inputs in which the entry that an index points to is by far the largest or the smallest of its row."""
        names = [
            spec.name for spec, _, _ in self._tensors(floats=True) if any(u.bounds for u in self.reading.uses.values())
        ]
        return [{"values": {name: f"peaked({by})"}} for name in names for by in (12, 6, 20, 100, -100)]

    @cached_property
    def unused(self) -> list[Change]:
        """NaN throughout each floating-point input. That is legal only where the reference's results do not show it."""
        return [
            {"values": {spec.name: "planted(nan, 1)"}, "backward": False} for spec, _, _ in self._tensors(floats=True)
        ]


def _sides(constants: set[tuple[Any, int]]) -> list[int]:
    """Return the integers on both sides of each constant."""
    small = sorted((c, side) for c, side in constants if abs(c) <= 2**17)[:_MOST]
    return list(
        dict.fromkeys((math.ceil(c) if side < 0 else math.floor(c)) + step for c, side in small for step in (0, side))
    )


def _for_own_dtype(x: Tensor) -> Iterator[str]:
    """Yield distributions of the size of `x`, and far from it. What has one sign, as a scale does, keeps it."""
    top = torch.finfo(x.dtype).max
    low, high, size = x.double().min().item(), x.double().max().item(), x.double().abs().mean().item()
    if not -1e3 < low <= high < math.inf and high <= 0:  # a mask that is added to scores
        yield f"choice(0, 0, {low})"
        return
    for scale in (
        float(f"{factor * (size if 0 < size < math.inf else 1):.3g}") for factor in (1, 0.1, 10, 1e-3, 1e3, 1e-8, 1e6)
    ):
        if 8 * scale < top:
            sign = 1 if 0 <= low <= high > 0 else -1 if 0 > low <= high <= 0 else 0
            yield (
                f"uniform({min(sign * scale / 2, sign * scale * 2)}, {max(sign * scale / 2, sign * scale * 2)})"
                if sign
                else f"normal(0, {scale})"
            )


def _as_values(value: Any) -> list[str]:
    """Return the `values` that put a user's value into a tensor: a number, a whole tensor or a distribution."""
    if isinstance(value, Tensor | list | tuple):
        return [f"cycle({', '.join(map(str, torch.as_tensor(value).double().flatten().tolist()))})"]
    number = {"true": "1", "false": "0"}.get(str(value).lower(), str(value))
    return [number] if "(" in number else [f"planted({number}, {share})" for share in (0, 0.5)]
