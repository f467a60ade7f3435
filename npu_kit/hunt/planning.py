"""The ground that an audit's cases stand on: how far it goes, and legal cases of any size."""

import itertools
import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from npu_kit.cases.case import Case
from npu_kit.dtypes import DTYPES
from npu_kit.hunt.arguments import Change, Variations, changed
from npu_kit.hunt.lengths import Length, elements_of, if_legal, lengths_of, name_of_length, resized, steps_of, thinned
from npu_kit.hunt.trials import Trials, with_values

WIDE = 4099  # a real model's width, and a little more: kernels take another path beyond 4,096


@dataclass(frozen=True)
class Tier:
    """How far an audit goes."""

    lengths: tuple[int, ...]
    elements: int  # in a case, unless no legal one is that small
    steps: int  # of the long sequence
    mixtures: int
    primitives: int  # that an example's reference may run, if it loops over its integers


_AROUND_TILES = tuple(2**power + offset for power in range(3, 15) for offset in (-1, 0, 1))
TIERS = {
    "quick": Tier(
        (0, 1, 2, 3, 7, 16, 17, 31, 33, 64, 65, 96, 127, 129, 256, 512, 517, 1023, 1024, 1025, 4096, WIDE),
        2**18,
        300,
        24,
        600,
    ),
    "deep": Tier(
        tuple(sorted({*range(41), 96, 100, 192, 517, 768, 1000, 4099, *_AROUND_TILES})), 2**21, 1100, 600, 8000
    ),
}


class Plan:
    """The case that an audit varies, and the ways to vary it that several families share."""

    def __init__(
        self, trials: Trials, tier: Tier, forms: Iterable[str], has_formats: bool, also: Mapping[str, Any] | None = None
    ) -> None:
        """Plan the cases around the first of the trials. `also` lists more values for some arguments."""
        case = self.default = trials.default
        self.op, self.tier, self.forms, self.has_formats = case.operator, tier, list(forms), has_formats
        self.trials, self.pinned, self.info = trials, trials.pinned, torch.finfo(DTYPES[case.dtype])
        self.random = random.Random(case.seed)
        self.time = self.op.time_axis(case.options) if self.op.time_axis else None
        # 15 rows, so that a kernel that sees only a flat tensor has a tail too.
        short = resized(case, 0, min((*case.shape, 15)[0], 15)) if self.time is None else resized(case, self.time, 3)
        self.base = short if short and self._keeps_pinned(short) and trials.is_legal(short) else case
        self.variations = Variations(self.base, trials, also or {})
        self.floats = [spec for spec in case.inputs if spec.dtype is None and spec.name not in case.absent]
        self.too_large: dict[str, list[int]] = {}  # by length
        self._too_long: dict[Length, int] = {}  # from here on the reference loops too often
        self._thin = [thinned(self.base, to, followers=fixed) for fixed in (False, True) for to in (3, 2, 1)]

    def _keeps_pinned(self, case: Case) -> bool:
        """Return whether a case has the settings that the user gave. It may add a frozen input, or other integers."""
        first, own = self.default, [spec.name.lower() for spec in case.inputs if spec.dtype]
        values, given = with_values(case, {}), with_values(first, {})
        is_same = {
            "seed": True,
            "backward": case.backward == first.backward or bool(case.frozen and first.backward),
            "values": {name: text for name, text in values.items() if name in given or name not in own} == given,
        }
        return all(is_same[key] if key in is_same else case.setting(key) == first.setting(key) for key in self.pinned)

    def _passed(self, changes: list[Change]) -> list[Change]:
        """Return the changes that are legal, and that the kernel has neither refused nor failed so far."""
        cases = [changed(self.base, change) for change in changes]
        is_open = [str(case) not in self.trials.not_passed and self.trials.is_legal(case) for case in cases]
        return list(itertools.compress(changes, is_open))

    def _with(self, **changes: Any) -> Case | None:
        return if_legal(self.base, **changes)

    def _stretched(self, length: Length, to: int, *, max_steps: int = 40) -> Case | None:
        """Return a case with one length set to `to`, or to twice that if only that is legal.

        The other lengths are cut as far as is needed to keep the case small. Return None if it is still too large, or
        illegal.
        """
        case = None
        for thin in self._thin:
            case = resized(thin, length, to) or resized(thin, length, 2 * to) or case
            if case and elements_of(case) <= self.tier.elements:
                break
        is_large = case and (steps_of(case) > max_steps or elements_of(case) > 20 * self.tier.elements)
        if case and not (is_large := is_large or to >= self._too_long.get(length, math.inf)):
            count = len(self.trials.too_long)
            case = case if self.trials.is_legal(case) else self._with_room(case, length)
            if is_large := not case and len(self.trials.too_long) > count:
                self._too_long[length] = to
        if is_large:
            self.too_large.setdefault(name_of_length(self.base, length), []).append(to)
        return None if is_large else case

    def _with_room(self, case: Case, length: Length) -> Case | None:
        """Return a legal case in which one length is as in this illegal one, or None if none is found.

        Another length may have to stay as it was, or to grow too, as a cache must for more distinct slots.
        """
        to, others = (
            lengths_of(case)[length] or 0,
            {own: n for own, n in lengths_of(self.base).items() if own != length},
        )
        roomy = itertools.chain(
            (resized(case, other, n) for other, n in others.items() if n),
            [resized(self.base, length, to)],
            (resized(case, other, n) for n in (2 * to, to + 1, to - 1) for other in others if n > 0),
        )
        return next((c for c in roomy if c and elements_of(c) <= self.tier.elements and self.trials.is_legal(c)), None)

    def _wide(self, rows: int) -> Case | None:
        case = resized(self.base, 0, rows) if len(self.base.shape) == 2 else None
        wide = case and (resized(case, 1, WIDE) or resized(case, 1, WIDE + 1))
        return wide if wide and elements_of(wide) <= self.tier.elements else None

    def _long_lengths(self) -> list[Length]:
        """Return the lengths along which the op may combine elements.

        The first axis is left out, since it holds rows or samples unless an option says otherwise.
        """
        lengths = [length for length in lengths_of(self.base) if length not in (0, self.time)]
        return lengths[-3:] or list(lengths_of(self.base))
