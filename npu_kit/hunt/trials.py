"""Run an audit's cases. A made-up case is skipped unless it is as legal as the first, and a kernel may refuse it."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from npu_kit.cases.calls import drawn_arguments, laid_out
from npu_kit.cases.case import Case
from npu_kit.cases.edits import followers
from npu_kit.cases.reading import REFUSED, TOO_LONG, Reading, read
from npu_kit.cases.values import EDITS, parse_values
from npu_kit.core.records import Call
from npu_kit.dtypes import same_bits
from npu_kit.errors import BadInput, unknown
from npu_kit.judging.checking import run_case
from npu_kit.judging.result import Result, Verdict
from npu_kit.ops.importing import import_named
from npu_kit.ops.own.parameters import ABSENT, has_default

_REFUSALS = (ValueError, AssertionError)  # and NotImplementedError, which is one in any case


def is_part(name: str, whole: str) -> bool:
    """Return whether a name is that of an argument, or of a part of it, as stride[0] is of stride."""
    return name.lower() == whole.lower() or name.lower().startswith((f"{whole.lower()}[", f"{whole.lower()}."))


def with_values(case: Case, values: Mapping[str, str]) -> dict[str, str]:
    """Return a case's `values` as a dict, with these for single inputs."""
    plain = {spec.role: case.values for spec in case.inputs if spec.role in ("data", "state") and case.values}
    return (case.values if isinstance(case.values, dict) else plain) | {name.lower(): v for name, v in values.items()}


class Trials:
    """Runs the variations of one case, and notes which arguments they have varied."""

    def __init__(self, case: Case, pinned: Iterable[str] = (), keep: Iterable[str] = (), steps: int = 600) -> None:
        """`pinned` are keys that stay as they are in `case`. `keep` names arguments, or keys, that do so too.

        A variation of an example is too long if its reference takes more `steps`, and over four times the first's.
        """
        self.default, self.op, keep = case, case.operator, list(keep)
        keep += [self.op.input_names[at] for at in self.op.closed_over]  # a kernel holds its own
        self.kernel = import_named(case.kernel) if isinstance(case.kernel, str) else case.kernel
        self.names = {key: getattr(option, "name", key) for key, option in self.op.options.items()}  # the user's
        found = [self.find(name, "keep") for name in keep]
        self.pinned = {*pinned, *(key for keys, _ in found for key in keys)}
        self.kept = [name for _, tensors in found for name in tensors]
        self.unread: list[str] = []  # tensors whose shapes may change, but not their values
        self.wanted: list[dict[str, Any]] = []  # changes that the user asked for, which only the reference may refuse
        self.not_passed, self.too_long, self._steps = set[str](), set[str](), steps
        self._varied: set[str] = set()
        self._options: dict[str, dict[str, Any] | None] = {}  # as they were drawn, or None for an illegal case

    def find(self, name: str, keyword: str) -> tuple[list[str], list[str]]:
        """Return the keys and the tensors that a user means by a name."""
        keys = [key for key, own in self.names.items() if is_part(own, str(name)) or key == name]
        tensors = [spec.name for spec in self.default.inputs if is_part(spec.name, str(name))]
        if not keys and not tensors and str(name).lower() not in Case.keys(self.op):
            known = [*(spec.name for spec in self.default.inputs), *self.names.values(), *self.op.sizes]
            raise unknown(f"argument in {keyword}=", name, dict.fromkeys(known))
        return (keys, tensors) if keys or tensors else ([name.lower()], [])

    @cached_property
    def first(self) -> Call:
        return drawn_arguments(self.default)

    @cached_property
    def reading(self) -> Reading:
        return read(self.first)

    def made_up(self, case: Case) -> dict[str, str]:
        """Return the arguments to which a case gives values that the op does not list: the user's name, by key."""
        found = {
            key: self.names[key]
            for key, value in case.options.items()
            if value != self.default.options[key] and (self.op.is_from_call or value not in self.op.options[key].others)
        }
        for spec in case.inputs if isinstance(case.values, dict) else ():
            text, usual = case.values.get(spec.name.lower()), self.default.setting_for("values", spec.name, spec.role)
            if text not in (None, usual, "usual()") and (spec.dtype or parse_values(text).kind in EDITS):
                found[spec.name.lower()] = spec.name
        return found

    def is_legal(self, case: Case | None) -> bool:
        """Return whether a case holds what is kept, and breaks no rule of the reference that the first case keeps."""
        if case is None or not (self.op.is_from_call or self.kept or self.made_up(case)):
            return case is not None
        if (key := self._key(case)) not in self._options:
            self._options[key] = None
            with suppress(BadInput):
                call = laid_out(drawn_arguments(self._holding(case)), case)
                self._options[key] = call.options if self._keeps(case, call) and self._is_sound(case, call) else None
        return self._options[key] is not None

    def _key(self, case: Case) -> str:
        """Return what decides whether a case is legal. Most cases differ only in what does not."""
        if (
            self.made_up(case)
            or case.unused_values
            or self.kept
            or "expanded" in str(case.layout)
            or "shared" in str(case.layout)
        ):
            return str(case)
        return str((case.shape, case.settings, case.seed, bool(case.values)))

    def _keeps(self, case: Case, call: Call) -> bool:
        is_drawn = self.kept and not self.op.is_from_call  # so that it depends on the seed
        first = drawn_arguments(self.default.changed(seed=case.seed)) if is_drawn else self.first
        return all(
            _same(first.inputs[at], call.inputs[at])
            and case.setting_for("layout", spec.name, spec.role) not in ("expanded", "shared")
            for at, spec in enumerate(case.inputs if self.kept else ())
            if spec.name in self.kept
        )

    def _is_sound(self, case: Case, call: Call) -> bool:
        is_strict = bool(self.made_up(case) or (case.unused_values and self.op.is_from_call))
        has_integers = any(spec.dtype and not spec.dtype.is_floating_point for spec in case.inputs)
        has_sizes = has_integers or any(type(value) is int for value in case.options.values())
        if not (is_strict or (has_sizes and self.op.is_from_call)):
            return True
        extents = [spec for spec in case.inputs if spec.dtype and self.reading.uses[spec.name].is_extent]
        if any(case.setting_for("layout", spec.name, spec.role) == "expanded" for spec in extents):
            return False  # offsets cannot all be equal
        reading = read(call, max(self._steps, 4 * len(self.reading.steps)) if self.op.is_from_call else math.inf)
        hazards = reading.hazards - self.reading.hazards
        self.too_long |= {str(case)} if TOO_LONG in hazards else set()
        if any(all(_holds(case, key, value) for key, value in change.items()) for change in self.wanted):
            return REFUSED not in hazards
        undefined = reading.undefined - self.reading.undefined
        # A case that is about floating-point values may well give NaN. A new shape should not, as from a masked row.
        return not hazards and not (undefined if is_strict else "NaN" in undefined and not case.values)

    def _holding(self, case: Case, keys: Iterable[str] = ()) -> Case:
        """Return the case with `values` that leave these numbers alone, and all that is kept or never read."""
        held = [*keys, *(key for key in self.pinned & {*case.options} if key in followers(self.first))]
        held += self.kept if case != self.default else []
        held += self.unread if case.values or case.call_history else []
        own = self.default.values if isinstance(self.default.values, dict) else {}
        values = {name: "usual()" for name in held if name.lower() not in own}
        return case.changed(values=with_values(case, values)) if values else case

    def run(self, case: Case | None) -> Result | None:
        """Run a case and judge it, but look for no cause. Return None if the case is illegal."""
        if case is None or (case is not self.default and not self.is_legal(case)):
            return None
        following = (
            (self._options.get(self._key(case)) or {}).keys() - self.made_up(case) if self.op.is_from_call else set()
        )
        result = self._run(self._holding(case), (*_REFUSALS * bool(following), *self.refusals(case)))
        if following and result is not None and result.verdict is Verdict.UNSUPPORTED:
            # A number may equal a length by chance. If the kernel says the same without it, it has refused the shape.
            held = self._run(self._holding(case, following), _REFUSALS)
            is_same = held is not None and held.cause == result.cause
            result = self._run(self._holding(case), self.refusals(case)) if is_same else held or result
        if not result:
            self.not_passed.add(str(case))
        if result is not None and result.launch and result.verdict not in (Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE):
            self._note_varied(result.launch.call)
        return result

    def _note_varied(self, call: Call) -> None:
        first = dict(zip(self.first.names, self.first.inputs, strict=True))
        self._varied |= {self.names[key] for key, value in call.options.items() if value != self.default.options[key]}
        for name, x in zip(call.names, call.inputs, strict=True):
            if name not in (*self._varied, *self.kept) and not _same(first.get(name), x):
                self._varied.add(name)

    def _run(self, case: Case, refusals: tuple[type, ...]) -> Result | None:
        try:
            result = run_case(case, explains=False, refusals=refusals, may_be_zero=True)
            if result.launch and not result.passed:  # if the kernel has raised, the reference has not been asked yet
                case.operator.output_shapes(result.launch.call.inputs, result.launch.call.options)
            return result
        except BadInput:  # the reference refuses it
            if case == self.default or not (self.op.is_from_call or self.made_up(case)):
                raise
            return None

    def refusals(self, case: Case) -> tuple[type, ...]:
        """Return the exceptions with which a kernel may refuse a case, because its arguments or its use are new."""
        options: Any = self.op.options
        absent = [options[key] for key, value in case.options.items() if value == ABSENT and self.op.is_from_call]
        # No kernel has to take two dtypes, or None for an argument that it requires.
        if case.weight_dtype != self.default.weight_dtype or not all(
            has_default(self.kernel or self.op.formula, p) for p in absent
        ):
            return (BaseException,)
        is_new = (case.options, case.absent) != (self.default.options, self.default.absent)
        return _REFUSALS * bool(is_new or self.made_up(case) or case.call_history == "second_backward")

    @property
    def unvaried(self) -> list[str]:
        """The arguments that had one value in all the cases that were judged."""
        passed = [self.names[key] for key, option in self.op.options.items() if getattr(option, "is_passed", True)]
        names = dict.fromkeys([*self.first.names, *passed])
        same = [name for name in names if not any(is_part(other, name) for other in self._varied)]
        return [name for name in same if not any(is_part(name, other) for other in same if len(other) < len(name))]

    @property
    def never_passed(self) -> list[str]:
        """The numbers, flags and words of the reference that the example leaves out, and no case has set."""
        left_out = [key for key, option in self.op.options.items() if not getattr(option, "is_passed", True)]
        return [self.names[key] for key in left_out if self.names[key] not in self._varied]


def _same(a: Any, b: Any) -> bool:
    return a is b or (a is not None and b is not None and a.shape == b.shape and same_bits([a], [b]))


def _holds(case: Case, key: str, value: Any) -> bool:
    """Return whether a case has this setting."""
    return value.items() <= with_values(case, {}).items() if key == "values" else case.setting(key) == value
