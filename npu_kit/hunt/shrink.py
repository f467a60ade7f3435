"""Shrink a failing case. Whatever cannot be removed from it is a condition of its fault."""

from collections.abc import Iterator
from typing import Any

import torch

from npu_kit.cases.case import Case
from npu_kit.cases.values import parse_values
from npu_kit.hunt.lengths import Length, elements_of, if_legal, lengths_of, name_of_length, resized, steps_of
from npu_kit.hunt.trials import Trials
from npu_kit.judging.result import Result, Verdict
from npu_kit.ops.own.parameters import ABSENT

_SHORT = 8  # up to here every length is tried; beyond, the boundary is found by halving
_EFFORT = 900  # calls of a simple op. It is a count and not a time, so that audits repeat exactly
_ABOUT_THE_CALL = ("layout", "format", "form", "call_history", "unused_values", "absent", "weight_dtype")
_FORMS = {
    "out": "with out=",
    "aliased": "when out= is the input itself (aliased)",
    "inplace": "in place",
}
HISTORIES = {
    "other_inputs": "after a call with other inputs, which leaves stale state behind",
    "same_memory": "after a call with other values at the same addresses, of which it keeps a stale copy",
    "interleaved": "when another call comes between the forward and the backward pass, and overwrites its state",
    "other_strides": "after a call with another view of the same memory, whose stale strides it goes on using",
    "fewer_rows": "after a call with the first rows of the same memory, whose stale shape it goes on using",
    "other_options": "after a call of the same shapes with the usual options, whose stale values it goes on using",
    "later_call": "after a later call, which overwrites the result that this one has returned",
    "second_backward": "in a second backward pass over the same graph",
}
_EDITS = {
    "planted": "with {0:g} in {name}",
    "repeated": "with repeated values in {name}",
    "flipped": "with {name} flipped",
    "peaked": "with {0:g} added to the entry of {name} that {index} points to",
}


def _kind(result: Result) -> tuple[Any, ...]:
    """Return a key for a result. Two results with equal keys are taken for the same failure."""
    first = result.evidence.assessment.failing[:1] if result.evidence else []
    return result.verdict, bool(result.cause), [(figures.is_gradient, figures.failed > 0) for figures in first]


class Shrinker:
    """A search for the simplest case that fails in the same way.

    Simpler means fewer keywords, then plainer values, then fewer and shorter axes.
    """

    def __init__(self, case: Case, result: Result, trials: Trials, pinned: set[str]) -> None:
        self.case, self.result, self._trials, self._pinned = case, result, trials, pinned
        self.conditions: dict[Length, str] = {}  # by key or axis; each was seen to matter
        self._tried: dict[str, Result | None] = {}
        self._effort = _EFFORT
        self.has_size = False  # whether one of the conditions is a least size

    def shrink(self) -> None:
        """Simplify `case` step by step, and note in `conditions` what the failure needs."""
        self._adopt(if_legal(self.case, backward=False))
        sizes = {name for name in lengths_of(self.case) if isinstance(name, str)}
        if frozen := self.case.frozen:
            self._drop("backward", f"with {' and '.join(frozen)} frozen, so that it needs no gradient", backward=None)
        for key in (*_ABOUT_THE_CALL, *self.case.settings):
            value = self.case.keywords(brief=True).get(key)
            if value is not None and key not in self._pinned and (key not in sizes or self._follows(key)):
                self._drop(key, _condition(self._trials.names.get(key, key), value), **{key: None})
        made_up = {key: name for key, name in self._trials.made_up(self.case).items() if key in self._values}
        for key, name in made_up.items():
            self._drop(key, self._with_edit(name), values={k: v for k, v in self._values.items() if k != key} or None)
        rest = {key: text for key, text in self._values.items() if key not in made_up} if made_up else self.case.values
        if rest and "values" not in self._pinned:
            self._drop(
                "values",
                _condition("values", rest),
                values={k: v for k, v in self._values.items() if k in made_up} or None,
            )
        self._adopt(None if "seed" in self._pinned else if_legal(self.case, seed=None))
        any(self._adopt(if_legal(self.case, values=values)) for values in self._plainer_values())
        for length in lengths_of(self.case) if "shape" not in self._pinned else ():
            self._shorten(length)
        while self.case.shape[:1] == (1,) and len(self.case.shape) > 1 and "shape" not in self._pinned:
            if not self._adopt(lower := if_legal(self.case, shape=self.case.shape[1:])):
                if len(self.case.shape) > 2 and self._matters(lower):
                    self.conditions["rank"] = f"at rank {len(self.case.shape)}, and not with fewer dimensions"
                break

    @property
    def _values(self) -> dict[str, str]:
        return self.case.values if isinstance(self.case.values, dict) else {}

    def _drop(self, key: str, condition: str, /, **plainer: Any) -> None:
        """Take the plainer keywords if the case fails with them too, and else note that it needs what they replace."""
        plain = if_legal(self.case, **plainer)
        is_needed = plain and not self._trials.is_legal(plain)  # as a factor of 0 is, for NaN in its term
        if is_needed or (not self._adopt(plain) and self._matters(plain)):
            self.conditions[key] = condition

    def _with_edit(self, name: str) -> str:
        """Return the words for the made-up values of one input."""
        edit, launch = parse_values(self._values[name.lower()]), self.result.launch
        index = " or ".join(spec.name for spec in self.case.inputs if spec.dtype and not spec.dtype.is_floating_point)
        x = launch.call.inputs[launch.call.names.index(name)] if launch else torch.empty(0)
        if edit.kind == "planted" and x.dtype is torch.bool:
            return f"with {bool(edit.arguments[0])} in {name}"
        if edit.kind in _EDITS or not x.numel():
            return _EDITS.get(edit.kind, f"with {edit} in {{name}}").format(*edit.arguments, name=name, index=index)
        return f"with values from {x.double().min():.6g} to {x.double().max():.6g} in {name}"

    def _follows(self, size: str) -> bool:
        return self.case.operator.sizes[size].default is None

    def _outcome(self, case: Case | None) -> Result | None:
        affordable = case and self._effort > 0 and elements_of(case) <= max(4 * elements_of(self.case), 2**18)
        if case and affordable and str(case) not in self._tried:
            self._effort -= steps_of(case) + elements_of(case) // 2**15
            self._tried[str(case)] = self._trials.run(case)
        return self._tried.get(str(case))

    def _passes(self, case: Case | None) -> bool:
        return bool(self._outcome(case))

    def _adopt(self, case: Case | None) -> bool:
        """Make this case the current one if it fails in the same way, and return whether it does."""
        result = self._outcome(case)
        if case is None or result is None or _kind(result) != _kind(self.result):
            return False
        self.case, self.result = case, result
        return True

    def _matters(self, without: Case | None) -> bool:
        """Return whether `without` passes and the current case fails on other seeds too.

        A rare error can come and go by chance.
        """
        seeds = [{"seed": self.case.seed + more} for more in range(1 if steps_of(self.case) > 40 else 3)]
        return all(
            self._passes(if_legal(without, **seed)) and not self._passes(if_legal(self.case, **seed)) for seed in seeds
        )

    def _plainer_values(self) -> Iterator[str]:
        """Yield plainer `values` to try: small integers, and then the inputs of the worst element alone."""
        if self.case.values is None and "values" not in self._pinned:
            yield "cycle(1, -2, 3)"
        is_free = "values" not in self._pinned and not self._trials.made_up(self.case).keys() & self._values
        if is_free and (launch := self.result.launch) and (rows := self.result.worst(1)):
            operands = launch.call.op.operands(launch.call.inputs, launch.call.options)
            inputs = [value for name, value in rows[0]["inputs"].items() if name in operands]
            yield from [f"cycle({', '.join(map(repr, inputs))})"] if inputs else []

    def _shorten(self, length: Length) -> None:
        now, name = lengths_of(self.case)[length], name_of_length(self.case, length)
        if now in (0, 1) and self._matters(resized(self.case, length, 2)):
            self.conditions[length] = f"when {name} is {'1' if now else 'empty (size 0)'}"
        if not now or length in self._pinned:
            return
        if any(self._adopt(resized(self.case, length, n)) for n in range(1, min(now, _SHORT + 1))) or now <= _SHORT:
            return
        shorter = self._halve(length, now)
        if not self._matters(shorter) or not (n := lengths_of(self.case)[length]):
            return
        if n % _SHORT == 0 and all(self._passes(resized(self.case, length, n + more)) for more in (2, n // 2 + 2)):
            self.conditions[length] = f"at whole tiles: when {name} is {n} or a multiple, and not just beside that"
        elif n & (n - 1) and self._passes(resized(self.case, length, 1 << n.bit_length())):
            self.conditions[length] = f"at awkward sizes of {name}, such as {n}, that leave a partial last tile"
        elif self._fails_beyond(length, n):
            self.conditions[length], self.has_size = f"beyond a size: when {name} is {n} or larger", True
        else:
            self.conditions[length] = f"at some sizes of {name}, such as {n}"

    def _fails_beyond(self, length: Length, least: int) -> bool:
        """Return whether larger lengths than the least fail too, the first case's among them, and no short one does."""
        usual = lengths_of(self._trials.default).get(length) or 0
        sizes = {1 << least.bit_length(), 2 * least + 1, 3 * least, *[usual] * (usual > least), 1, 2, _SHORT}
        found = {
            n: result for n in sorted(sizes) if (result := self._outcome(resized(self.case, length, n))) is not None
        }
        failing = {n for n, result in found.items() if result.verdict in (Verdict.FAIL, Verdict.ERROR)}
        return min(failing, default=0) > least and not any(result.passed for n, result in found.items() if n > least)

    def _halve(self, length: Length, fails: int) -> Case | None:
        """Find the least failing length by bisection, and return the case just shorter than that.

        Tile boundaries are tried first, since a fault in a tail is not monotonic in the size.
        """
        passes = _SHORT
        for n in (2**power + extra for power in range(3, fails.bit_length()) for extra in (0, 1, 2)):
            if n < fails and (case := resized(self.case, length, n)):
                passes, fails = (passes, n) if self._adopt(case) else (n, fails)
        while fails - passes > 1:
            middle = (passes + fails) // 2
            legal = (
                (n, case) for n in range(middle, min(middle + 2, fails)) if (case := resized(self.case, length, n))
            )
            n, case = next(legal, (middle, None))
            passes, fails = (passes, n) if self._adopt(case) else (n, fails)
        return resized(self.case, length, passes) or resized(self.case, length, passes - 1)


def _condition(key: str, value: Any) -> str:
    """Return the words that describe one setting as a condition of a fault."""
    each = value if isinstance(value, dict) else {"input": value}
    if key == "unused_values":
        return f"with {value} in masked or padded places, on which no output should depend"
    if key == "form" and ":" in value:
        return f"when out= is the input {value.partition(':')[2]} (aliased)"
    if key == "layout" and "shared" in each.values():
        return f"when {' and '.join(each)} is the same tensor as the first input (aliased)"
    if key == "layout":
        return " and ".join(f"with a strided, non-contiguous {name} ({layout})" for name, layout in each.items())
    if key == "format":
        return " and ".join(f"with {name} in storage format {number}" for name, number in each.items())
    if key == "values":
        return f"with values such as {next(iter(each.values()))}" + (f" in {', '.join(each)}" if each is value else "")
    if key in ("form", "call_history"):
        return (_FORMS | HISTORIES)[value]
    return f"with {value if key == 'absent' else key} absent" if ABSENT in (key, value) else f"with {key}={value}"
