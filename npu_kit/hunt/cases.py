"""Generate the cases of an audit. They come from the op's description, so a new op needs nothing here."""

import itertools
import math
import random
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from npu_kit.cases.case import Case
from npu_kit.cases.layouts import is_plain
from npu_kit.cases.parsing import FORMATS, LAYOUTS
from npu_kit.errors import unknown
from npu_kit.hunt.arguments import Change, changed
from npu_kit.hunt.lengths import elements_of, if_legal, lengths_of, resized, steps_of
from npu_kit.hunt.planning import WIDE, Plan
from npu_kit.ops.own.op import OwnOp
from npu_kit.ops.own.parameters import ABSENT

Cases = Iterator[Case | None]  # None where a case would be illegal
SWEEP = "every 16-bit input"  # the last family
LONG_AXIS = 70001  # past a 16-bit index, and past float16's largest value


class Hunt(Plan):
    """The cases of one audit, in families. Each family aims at one way in which kernels go wrong."""

    def cases(self, only: Collection[str] | None = None) -> Iterator[tuple[str, Case]]:
        """Yield each distinct case after the name of its family. Simple cases come first.

        `only` names the families to try besides the ordinary values.
        """
        families = {
            "ordinary values": iter(
                [*[self.base, self.default][:: -1 if self.op.is_from_call else 1], if_legal(self.base, backward=False)]
            ),
            "options": self._options(),
            "values from also=": self._changed("wanted"),
            "numbers and flags": self._changed("numbers"),
            "integers and masks": self._changed("integers"),
            "awkward sizes": self._sizes(),
            "value range": (self._with(values=values) for values in self._ranges()),
            "other dtypes and thresholds": self._changed("floats"),
            "values at an index": self._changed("peaks"),
            "zeros and kinks": self._kinks(),
            "constant and offset rows": (self._with(values=values) for values in self._rows()),
            "NaN, Inf and subnormals": self._specials(),
            "layouts": self._layouts(),
            "out= and in-place": self._forms(),
            "storage formats": self._formats(),
            "the op's own hard cases": (self._with(**keywords) for keywords in self.op.hard_cases),
            "long sums and sequences": self._long(),
            "whole tiles": self._whole_tiles(),
            "hard values at real widths": self._wide_values(),
            "options at long lengths": self._long_options(),
            "NaN in masked places": self._masked(),
            "two conditions at once": self._pairs(),
            "backward passes": self._backward(),
            "calls in sequence": self._sequences(),
            "an axis past 65,536": (self._stretched(length, LONG_AXIS) for length in lengths_of(self.base)),
            "repeated calls": (if_legal(case, repeats=8) for case in (self.base, self._stretched(0, 1025))),
            "mixtures": (self._mixture() for _ in range(self.tier.mixtures)),
        }
        for name in (name for name in only or () if name not in (*families, SWEEP)):
            raise unknown("family", name, [*families, SWEEP])
        seen = set()
        for family, cases in families.items():
            for case in (
                filter(None, cases) if only is None or family in ("ordinary values", "values from also=", *only) else ()
            ):
                if self._keeps_pinned(case) and str(case) not in seen:
                    seen.add(str(case))
                    # A form that has no backward pass cannot be asked for one.
                    yield family, case if case.has_backward or "form" in self.pinned else case.changed(backward=False)

    def _changed(self, kind: str) -> Cases:
        yield from (changed(self.base, change) for change in getattr(self.variations, kind))

    def _choices(self) -> dict[str, list[Any]]:
        choices = {name: [o.default, *o.others] for name, o in {**self.op.options, **self.op.sizes}.items()}
        optional = [spec.name for spec in self.base.inputs if spec.optional]
        choices["absent"] = list(dict.fromkeys([None, *optional, ", ".join(optional) or None]))
        shapes = [(*lead, *self.base.shape[-1:]) for lead in ((), (6,), (2, 4), (2, 4, 2), (2, 2, 1, 3))]
        choices["shape"] = [self.base.shape, *(shape for shape in [(), *shapes] if self._with(shape=shape))]
        return {name: values for name, values in choices.items() if len(values) > 1 and name not in self.pinned}

    def _options(self) -> Cases:
        """Yield a case for each value of each option alone, and then cases that cover every legal pair of values."""
        for name, value in self._settings:
            yield (case := self._with(**{name: value}))
            if name in self.op.options:  # an option may select another code path, with its own range and tail
                yield from (if_legal(case, values=values) for values in (self._whole_range(), "normal(0, 0.01)"))
                yield if_legal(case, values="uniform(-20, 20) with (nan, 0)")
        yield from (self._with(**row) for row in self._pairwise)

    @cached_property
    def _settings(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, values in self._choices().items() for value in values[1:]]

    @cached_property
    def _pairwise(self) -> list[dict[str, Any]]:
        rows = []
        pairs = [dict(pair) for pair in itertools.combinations(self._settings, 2) if pair[0][0] != pair[1][0]]
        pairs = [pair for pair in pairs if self._with(**pair)]
        while pairs:
            row: dict[str, Any] = {}
            for pair in pairs:
                if all(row.get(name, value) == value for name, value in pair.items()) and self._with(**row | pair):
                    row |= pair
            pairs = [pair for pair in pairs if any(row.get(name, ...) != value for name, value in pair.items())]
            rows.append(row)
        return rows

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
        first, *others = inputs = [spec for spec in self.base.inputs[:7] if spec.name not in self.base.absent]
        shapes = {spec.name: spec.shape for spec in inputs if spec.shape != (1,) * 4}
        shapes |= {"grad": self.base.output_shapes[0]} if self.op.backward_grade and self.base.backward else {}
        tables = [spec.name for spec in inputs if spec.role == "table"]
        for (name, shape), layout in itertools.product(shapes.items(), LAYOUTS[1:]):
            yield (
                None
                if is_plain(shape, layout) or (name in tables and layout == "expanded")
                else self._with(layout={name: layout})
            )
        alike = [spec.name for spec in others if (spec.shape, spec.dtype) == (first.shape, None)]
        alike = [] if self.op.written else alike  # a kernel may take it that what it updates is no other input
        yield from (self._with(layout=dict.fromkeys(names, "shared")) for names in [*zip(alike), alike] if names)

    def _forms(self) -> Cases:
        yield from (self._with(form=form) for form in self.forms)
        if "out" in self.forms:
            yield from (self._with(form="out", layout={"out": layout}) for layout in LAYOUTS[1:-1])
            for length, n in itertools.product(lengths_of(self.base), (0, 1, 33)):
                yield if_legal(self._stretched(length, n), form="out")
        yield from (self._with(form=form, layout="stepped") for form in self.forms)
        aliases = [f"aliased:{spec.name}" for spec in self.floats[1:] if "out" in self.forms]
        yield from (self._with(form=form) for form in aliases)
        # Only a large tensor is shared out between cores, or passes through a buffer more than once.
        large = [self._stretched(len(self.base.shape) - 1, LONG_AXIS), self._stretched(0, 1025), self._wide(15)]
        for case, form in itertools.product(large, [*self.forms, *aliases]):
            yield if_legal(case, form=form) if self._with(form=form) else None

    def _formats(self) -> Cases:
        for number in FORMATS.values() if self.has_formats else ():
            yield from (self._with(format=number, shape=shape) for shape in (self.base.shape, (2, 17, 5, 18)))
            yield self._with(format={self.base.inputs[0].name: number, "grad": number})

    def _long(self) -> Cases:
        for length in lengths_of(self.base):
            if length == self.time:
                yield self._stretched(length, self.tier.steps, max_steps=2 * self.tier.steps)
                continue
            wide = resized(self.base, length, 5000)  # enough long sums of either sign for some to cancel
            yield wide if wide and elements_of(wide) <= self.tier.elements else None
            for n, values in ((300, "uniform(0.5, 1)"), (5000, "constant(0.7)"), (LONG_AXIS, "uniform(0.5, 1)")):
                yield if_legal(self._stretched(length, n), values={"all": values, "grad": values})

    def _whole_tiles(self) -> Cases:
        """Yield cases whose lengths are all whole numbers of tiles at once, which a fast path often needs."""
        for tile in (16, 64, 128, 256):
            case = self._thin[0]
            for length in reversed(lengths_of(case)):
                whole = resized(case, length, tile)
                case = (
                    whole if whole and steps_of(whole) <= 16 and elements_of(whole) <= self.tier.elements / 4 else case
                )
            yield case

    def _wide_values(self) -> Cases:
        rows = list(self._rows())
        offsets = [f"normal({offset}, {max(1.0, offset * self.info.eps):.3g})" for offset in (1000, 100)]
        yield from (if_legal(self._wide(15), values=values) for values in offsets)
        hard = [offsets[0], rows[7], rows[1], "normal(0, 0.001)", "normal(0, 300)", "normal(0, 1) with (300, -300)"]
        hard += [keywords["values"] for keywords in self.op.hard_cases if keywords.keys() == {"values"}]
        for length in self._long_lengths():
            case = self._stretched(length, WIDE)
            is_cheap = case and elements_of(case) <= self.tier.elements / 4 and steps_of(case) == 1
            yield from (if_legal(case, values=values) for values in hard[: None if is_cheap else 2])

    def _long_options(self) -> Cases:
        """Yield a case for every value of an option or a mask, at lengths that take a kernel through many tiles."""
        settings = [{name: value} for name, value in self._settings if name not in ("shape", *lengths_of(self.base))]
        for setting in settings:
            for length in lengths_of(self.base) if "dim" in setting else self._long_lengths()[-2:]:
                yield if_legal(self._stretched(length, 1100), **setting)
            if self.time is not None:
                yield if_legal(self._stretched(self.time, 35), **setting) if "num_layers" not in setting else None
        for setting in settings + self._pairwise[:3] if "kv_len" in self.op.sizes else ():
            thin = resized(self._thin[2], 2, 530)  # as many keys as queries, as a causal mask needs to show a fault
            yield if_legal(thin, **{name: value for name, value in setting.items() if name != "kv_len"})

    def _masked(self) -> Cases:
        """Yield cases with NaN or huge values in the places on which no output should depend.

        The op needs a mask, a length or an index for that, which only an input that is not floating-point can be.
        """
        if any(spec.dtype and not spec.dtype.is_floating_point for spec in self.base.inputs):
            settings = [{}, *({name: value} for name, value in self._settings if name != "shape")]
            yield from (self._with(unused_values="constant(nan)", **setting) for setting in settings)
            yield self._with(unused_values=f"constant({self.info.max / 8:.3g})")

    def _sequences(self) -> Cases:
        large = [self._stretched(0, 1100), *(self._stretched(length, WIDE) for length in self._long_lengths()[-1:])]
        for case, history in itertools.product([self.base, *large], ("other_inputs", "same_memory", "interleaved")):
            yield if_legal(case, call_history=history) if history != "interleaved" or self.base.backward else None
        for case, backward in itertools.product([self.base, large[-1]], (False, self.base.backward)):
            yield if_legal(case, call_history="later_call", backward=backward)
        yield self._with(call_history="other_strides")
        if (rows := (*self.base.shape, 0)[0]) > 1 and len(self.floats) == len(self.base.inputs):
            half = _shapes(resized(self.base, 0, rows // 2))
            is_view = half == [(rows // 2, *s[1:]) if s[:1] == (rows,) else s for s in _shapes(self.base)]
            yield self._with(call_history="fewer_rows") if is_view else None
        changes = self._passed([*({name: value} for name, value in self._settings), *self.variations.numbers])
        for change in {tuple(change): change for change in changes if ABSENT not in change.values()}.values():
            yield after_other_options(changed(self.base, change))

    def _backward(self) -> Cases:
        """Yield a second pass over one graph, and each input frozen in turn, and trained alone."""
        names = [s.name for s in self.base.inputs if (s.dtype or torch.float32).is_floating_point]
        names = [name for name in names if name not in (*self.op.frozen, *self.base.absent)]
        if self.base.backward and self.op.backward_grade:
            yield None if self.base.reuses else self._with(call_history="second_backward")
            for name in names[:7] if len(names) > 1 else ():
                others = [other for other in names if other != name]
                yield from (self._with(backward=f"frozen:{','.join(frozen)}") for frozen in ([name], others))

    def _pairs(self) -> Cases:
        """Yield cases with two conditions, each of which has passed alone. Of each kind a sample is tried."""
        listed = [{name: value} for name, value in self._settings if name in self.op.options or name == "absent"]
        numbers, integers = (
            self._passed(self.variations.wanted + self.variations.numbers),
            self._passed(self.variations.integers),
        )
        options, lengths = self._passed(listed) + numbers, lengths_of(self.base)
        zeros = [
            change for change in options if any(isinstance(v, bool) or v in (0, 1, ABSENT) for v in change.values())
        ]
        single = [resized(self.base, length, 1) for length, n in lengths.items() if n != 1]
        long = [self._stretched(length, 300) for length in self._long_lengths()[-2:] if numbers or integers]
        sizes = [{"values": f"normal(0, {scale})"} for scale in (30, 0.01)]
        masked = [{"unused_values": "constant(nan)", "backward": False}]
        base, made_up = [self.base], numbers + integers
        kinds: list[tuple[int, Sequence[Any], Sequence[Change], Sequence[Change]]] = [
            (4, base, [{}, *zeros], self.variations.unused),
            (12, single, [{}, *options], [{}]),
            (2, single, integers, [{}]),
            (1, base, integers, masked),
            (6, base, made_up, options + integers),
            (4, base, sizes, numbers),
            (1, long, made_up, [{}]),
        ]
        for weight, *parts in kinds:
            pairs = [pair for pair in itertools.product(*parts) if not _arguments(pair[1]) & _arguments(pair[2])]
            random.Random(self.base.seed).shuffle(pairs)
            count = weight * self.tier.mixtures // (6 if self.op.is_from_call or isinstance(self.op, OwnOp) else 16)
            cases = (changed(*pair) for pair in pairs[: 8 * count])
            yield from itertools.islice(filter(self.trials.is_legal, cases), count)

    def _mixture(self) -> Case | None:
        """Return a random case with awkward sizes on two axes at once, and any options, values and layout."""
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


def after_other_options(case: Case | None) -> Case | None:
    """Return the case after a call with the op's usual options, or None unless that call can have the same tensors."""
    usual = case and if_legal(case, **dict.fromkeys(case.options))
    is_alike = (
        case and not case.call_history and _shapes(usual) == _shapes(case) and ABSENT not in case.options.values()
    )
    return if_legal(case, call_history="other_options") if is_alike else None


def _shapes(case: Case | None) -> list[tuple[int, ...]]:
    return [spec.shape for spec in case.inputs] if case else []


def _arguments(change: Change) -> set[str]:
    """Return the keys and the inputs that a change sets."""
    return {name.lower() for key, value in change.items() for name in (value if isinstance(value, dict) else [key])}
