"""The cases of an audit. They come from the op's description, so a new op needs nothing here."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from npu_kit.audit.lengths import Length, elements_of, if_legal, lengths_of, name_of_length, resized, steps_of, thinned
from npu_kit.case import FORMATS, LAYOUTS, Case
from npu_kit.dtypes import DTYPES

Cases = Iterator[Case | None]  # None where a case would be illegal
LONG_AXIS = 70001  # past a 16-bit index, and past float16's largest value


@dataclass(frozen=True)
class Tier:
    lengths: tuple[int, ...]
    elements: int  # in a case, unless no legal one is that small
    steps: int  # of the long sequence
    mixtures: int


_AROUND_TILES = tuple(2**power + offset for power in range(3, 15) for offset in (-1, 0, 1))
TIERS = {
    "quick": Tier((0, 1, 2, 3, 7, 16, 17, 31, 33, 64, 65, 96, 127, 129, 256, 517, 1023, 1025, 4099), 2**18, 300, 24),
    "deep": Tier(tuple(sorted({*range(41), 96, 100, 192, 517, 768, 1000, 4099, *_AROUND_TILES})), 2**21, 1100, 600),
}


class Hunt:
    """Each family of cases aims at one way in which kernels go wrong. Simple cases come first."""

    def __init__(self, case: Case, pinned: Iterable[str], tier: Tier, forms: Iterable[str], has_formats: bool) -> None:
        """The keys in `pinned` keep the values that they have in `case`."""
        self.op, self.tier, self.forms, self.has_formats = case.operator, tier, list(forms), has_formats
        self.default, self.pinned, self.info = case, set(pinned), torch.finfo(DTYPES[case.dtype])
        self.random = random.Random(case.seed)
        self.time = self.op.time_axis(case.options) if self.op.time_axis else None
        # 15 rows, so that a kernel that sees only a flat tensor has a tail too.
        short = resized(case, 0, min(case.shape[0], 15)) if self.time is None else resized(case, self.time, 3)
        self.base = short or case
        self.floats = [spec for spec in case.inputs if spec.dtype is None and spec.name not in case.absent]
        self.too_large: dict[str, list[int]] = {}  # by length
        self._thin = [thinned(self.base, to, followers=fixed) for fixed in (False, True) for to in (3, 2, 1)]

    def cases(self) -> Iterator[tuple[str, Case]]:
        families = {
            "ordinary values": iter([self.base, self.default, if_legal(self.base, backward=False)]),
            "options": self._options(),
            "awkward sizes": self._sizes(),
            "value range": (self._with(values=values) for values in self._ranges()),
            "zeros and kinks": self._kinks(),
            "constant and offset rows": (self._with(values=values) for values in self._rows()),
            "NaN, Inf and subnormals": self._specials(),
            "layouts": self._layouts(),
            "out= and in-place": self._forms(),
            "storage formats": self._formats(),
            "the op's own hard cases": (self._with(**keywords) for keywords in self.op.hard_cases),
            "long sums and sequences": self._long(),
            "an axis past 65,536": (self._stretched(length, LONG_AXIS) for length in lengths_of(self.base)),
            "repeated calls": (if_legal(case, repeats=8) for case in (self.base, self._stretched(0, 1025))),
            "mixtures": (self._mixture() for _ in range(self.tier.mixtures)),
        }
        seen = set()
        for family, cases in families.items():
            for case in filter(None, cases):
                kept = all(case.keywords()[key] == self.default.keywords()[key] for key in self.pinned - {"seed"})
                if kept and str(case) not in seen:
                    seen.add(str(case))
                    yield family, case

    def _with(self, **changes: Any) -> Case | None:
        return if_legal(self.base, **changes)

    def _choices(self) -> dict[str, list[Any]]:
        choices = {name: [o.default, *o.others] for name, o in {**self.op.options, **self.op.sizes}.items()}
        optional = [spec.name for spec in self.base.inputs if spec.optional]
        choices["absent"] = list(dict.fromkeys([None, *optional, ", ".join(optional) or None]))
        shapes = [(*lead, *self.base.shape[-1:]) for lead in ((), (6,), (2, 4), (2, 4, 2), (2, 2, 1, 3))]
        choices["shape"] = [self.base.shape, *(shape for shape in [(), *shapes] if self._with(shape=shape))]
        return {name: values for name, values in choices.items() if len(values) > 1 and name not in self.pinned}

    def _options(self) -> Cases:
        """Each value alone, then rows that hold every legal pair of values."""
        settings = [(name, value) for name, values in self._choices().items() for value in values[1:]]
        for name, value in settings:
            yield (case := self._with(**{name: value}))
            if name in self.op.options:  # an option may select another code path, with its own range and tail
                yield from (if_legal(case, values=values) for values in (self._whole_range(), "normal(0, 0.01)"))
                yield if_legal(case, values="uniform(-20, 20) with (nan, 0)")
        pairs = [dict(pair) for pair in itertools.combinations(settings, 2) if pair[0][0] != pair[1][0]]
        pairs = [pair for pair in pairs if self._with(**pair)]
        while pairs:
            row: dict[str, Any] = {}
            for pair in pairs:
                if all(row.get(name, value) == value for name, value in pair.items()) and self._with(**row | pair):
                    row |= pair
            pairs = [pair for pair in pairs if any(row.get(name, ...) != value for name, value in pair.items())]
            yield self._with(**row)

    def _stretched(self, length: Length, to: int, *, max_steps: int = 40) -> Case | None:
        """The other lengths are as thin as they must be to keep the case small."""
        legal = [case for thin in self._thin if (case := resized(thin, length, to) or resized(thin, length, 2 * to))]
        small = [case for case in legal if elements_of(case) <= self.tier.elements] or legal[-1:]
        if small and (steps_of(small[0]) > max_steps or elements_of(small[0]) > 20 * self.tier.elements):
            self.too_large.setdefault(name_of_length(self.base, length), []).append(to)
            return None
        return small[0] if small else None

    def _sizes(self) -> Cases:
        for n, length in itertools.product(self.tier.lengths, lengths_of(self.base)):
            if n or isinstance(length, int):  # a size counts channels, and there is always one
                yield self._stretched(length, n)
        yield from self._thin[:3]

    def _whole_range(self) -> str:
        return f"magnitudes({self.info.tiny:.3g}, {0.99 * self.info.max:.3g})"

    def _ranges(self) -> Iterator[Any]:
        scales = (1, 0.1, 10, 1e-2, 100, 1e-3, 1e3, 1e-4, 1e4, 1e-7, 1e7, 1e-15, 1e15)
        yield from (f"normal(0, {scale})" for scale in scales if self.info.tiny < scale < self.info.max / 6)
        yield from ("uniform(-8, 8)", "uniform(-30, 30)", "uniform(-120, 120)", "uniform(0, 1)", "uniform(0.9, 1.1)")
        yield from ("magnitudes(0.0001, 10000)", self._whole_range(), "normal(0, 1) with (300, -300)")
        yield from ({"grad": f"normal(0, {scale})"} for scale in (1e-3, 300))
        yield from ({"all": f"normal(0, {scale})"} for scale in (1e-3, 30) if len(self.floats) > 1)
        for role in dict.fromkeys(spec.role for spec in self.floats if len(self.floats) > 1):
            yield from ({role: f"normal(0, {scale})"} for scale in (0.01, 1, 10, 1000))

    def _kinks(self) -> Cases:
        yield from (
            self._with(values=values) for values in ("integers(-6, 6)", "cycle(0, -0, 1, -1, 0)", "constant(0)")
        )
        yield self._with(values={"grad": "choice(0, 0, 1)"})
        yield self._with(values={"weight": "choice(0, 0.1, -0.1)"})

    def _rows(self) -> Iterator[str]:
        yield from ("constant(1)", "constant(-3.3)")
        for offset in (10, 100, 1000, 40000, -100, -1000, -20000):
            yield f"normal({offset}, {max(1.0, 4 * abs(offset) * self.info.eps):.3g})"
        if self.info.max > 1e10:
            yield "normal(-1e10, 1e8)"
        yield from ("ramp(-10, 10)", "ramp(200, -200)")  # last, since in them a value looks like a place

    def _specials(self) -> Cases:
        for spec, special in itertools.product(self.floats[:7], ("nan", "inf", "-inf")):
            if special == "nan" or spec.role in ("data", "state"):
                yield self._with(values={spec.name: f"{spec.values.partition(' with')[0]} with ({special})"})
        yield self._with(values={"grad": "normal(0, 1) with (nan)", "data": "uniform(0.5, 1.5)"})
        yield self._with(values=f"magnitudes({self.info.tiny * self.info.eps:.3g}, {4 * self.info.tiny:.3g})")

    def _layouts(self) -> Cases:
        names = [spec.name for spec in self.base.inputs[:7]] + ["grad"]
        yield from (self._with(layout={name: layout}) for name in names for layout in LAYOUTS[1:])

    def _forms(self) -> Cases:
        yield from (self._with(form=form) for form in self.forms)
        if "out" in self.forms:
            yield from (self._with(form="out", layout={"out": layout}) for layout in LAYOUTS[1:-1])
            for length, n in itertools.product(lengths_of(self.base), (0, 1, 33)):
                yield if_legal(self._stretched(length, n), form="out")
        yield from (self._with(form=form, layout="stepped") for form in self.forms)

    def _formats(self) -> Cases:
        for number in FORMATS.values() if self.has_formats else ():
            yield from (self._with(format=number, shape=shape) for shape in (self.base.shape, (2, 17, 5, 18)))
            yield self._with(format={self.floats[0].name: number, "grad": number})

    def _long(self) -> Cases:
        for length in lengths_of(self.base):
            if length == self.time:
                yield self._stretched(length, self.tier.steps, max_steps=2 * self.tier.steps)
                continue
            wide = resized(self.base, length, 5000)  # enough long sums of either sign for some to cancel
            yield wide if wide and elements_of(wide) <= self.tier.elements else None
            for n, values in ((300, "uniform(0.5, 1)"), (5000, "constant(0.7)"), (LONG_AXIS, "uniform(0.5, 1)")):
                yield if_legal(self._stretched(length, n), values={"all": values, "grad": values})

    def _mixture(self) -> Case | None:
        """Awkward sizes on two axes at once, with any options, values and layout."""
        pick, case = self.random.choice, self.base
        for name, values in self._choices().items():
            case = if_legal(case, **{name: pick(values)}) or case
        for length in self.random.sample(list(lengths_of(case)), min(2, len(lengths_of(case)))):
            n = pick([n for n in self.tier.lengths if n])
            other = resized(case, length, n) or resized(case, length, 2 * n)
            if other and steps_of(other) <= 20 and elements_of(other) <= math.isqrt(self.tier.elements) * 128:
                case = other
        drawn = pick([None, None, "normal(0, 0.05)", "uniform(-10, 10)", "uniform(0, 2)", "integers(-2, 2)"])
        layout = pick([None, None, None, *LAYOUTS[1:-1]])
        return if_legal(case, values=drawn, layout=layout, seed=self.random.randrange(1000))
