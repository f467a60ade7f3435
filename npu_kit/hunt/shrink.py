"""Shrink a failing case. Whatever cannot be removed from it is a condition of its fault."""

from collections.abc import Callable, Iterator
from typing import Any

from npu_kit.cases.case import Case
from npu_kit.hunt.lengths import Length, elements_of, if_legal, lengths_of, name_of_length, resized, steps_of
from npu_kit.judging.result import Result

_SHORT = 8  # up to here every length is tried; beyond, the boundary is found by halving
_EFFORT = 900  # calls of a simple op. It is a count and not a time, so that audits repeat exactly
_ABOUT_THE_CALL = ("layout", "format", "form", "call_history", "unused_values", "absent", "weight_dtype")
_SETTINGS = {
    "out": "with out=",
    "aliased": "when out= is the input itself (aliased)",
    "inplace": "in place",
    "other_inputs": "after a call with other inputs, which leaves stale state behind",
    "same_memory": "after a call with other values at the same addresses, of which it keeps a stale copy",
    "interleaved": "when another call comes between the forward and the backward pass, and overwrites its state",
}


def _kind(result: Result) -> tuple[Any, ...]:
    """Return a key for a result. Two results with equal keys are taken for the same failure."""
    first = result.evidence.assessment.failing[:1] if result.evidence else []
    return result.verdict, bool(result.cause), [(figures.is_gradient, figures.failed > 0) for figures in first]


class Shrinker:
    """A search for the simplest case that fails in the same way.

    Simpler means fewer keywords, then plainer values, then fewer and shorter axes.
    """

    def __init__(self, case: Case, result: Result, run: Callable[[Case], Result | None], pinned: set[str]) -> None:
        self.case, self.result, self._run, self._pinned = case, result, run, pinned
        self.conditions: dict[Length, str] = {}  # by key or axis; each was seen to matter
        self._tried: dict[str, Result | None] = {}
        self._effort = _EFFORT
        self.has_size = False  # whether one of the conditions is a least size

    def shrink(self) -> None:
        """Simplify `case` step by step, and note in `conditions` what the failure needs."""
        self._adopt(if_legal(self.case, backward=False))
        sizes = {name for name in lengths_of(self.case) if isinstance(name, str)}
        for key in (*_ABOUT_THE_CALL, *self.case.settings, "values", "seed"):
            value = self.case.keywords(brief=True).get(key)
            if value is not None and key not in self._pinned and (key not in sizes or self._follows(key)):
                plain = if_legal(self.case, **{key: None})
                if not self._adopt(plain) and key != "seed" and self._matters(plain):
                    self.conditions[key] = _condition(key, value)
        any(self._adopt(if_legal(self.case, values=values)) for values in self._plainer_values())
        for length in lengths_of(self.case) if "shape" not in self._pinned else ():
            self._shorten(length)
        while self.case.shape[:1] == (1,) and len(self.case.shape) > 1 and "shape" not in self._pinned:
            if not self._adopt(lower := if_legal(self.case, shape=self.case.shape[1:])):
                if len(self.case.shape) > 2 and self._matters(lower):
                    self.conditions["rank"] = f"at rank {len(self.case.shape)}, and not with fewer dimensions"
                break

    def _follows(self, size: str) -> bool:
        return self.case.operator.sizes[size].default is None

    def _outcome(self, case: Case | None) -> Result | None:
        affordable = case and self._effort > 0 and elements_of(case) <= max(4 * elements_of(self.case), 2**18)
        if case and affordable and str(case) not in self._tried:
            self._effort -= steps_of(case) + elements_of(case) // 2**15
            self._tried[str(case)] = self._run(case)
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
        for row in self.result.worst(0 if "values" in self._pinned else 1):
            inputs = [value for name, value in row["inputs"].items() if not name.startswith("grad ")]
            yield from [f"cycle({', '.join(map(repr, inputs))})"] if inputs else []

    def _shorten(self, length: Length) -> None:
        now, name = lengths_of(self.case)[length], name_of_length(self.case, length)
        if now == 0 and self._matters(resized(self.case, length, 2)):
            self.conditions[length] = f"when {name} is empty (size 0)"
        if not now or length in self._pinned:
            return
        if any(self._adopt(resized(self.case, length, n)) for n in range(1, min(now, _SHORT + 1))) or now <= _SHORT:
            return
        shorter = self._halve(length, now)
        if not self._matters(shorter) or not (n := lengths_of(self.case)[length]):
            return
        if n % _SHORT == 0 and all(self._passes(resized(self.case, length, n + more)) for more in (2, n // 2 + 2)):
            self.conditions[length] = f"at whole tiles: when {name} is {n} or a multiple, and not just beside that"
        else:
            whole = self._passes(resized(self.case, length, 1 << n.bit_length()))
            self.has_size |= not (whole and n & (n - 1))
            self.conditions[length] = (
                f"at awkward sizes of {name}, such as {n}, that leave a partial last tile"
                if whole and n & (n - 1)
                else f"beyond a size: when {name} is {n} or larger"
            )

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
        return _SETTINGS[value]
    return f"with {value} absent" if key == "absent" else f"with {key}={value}"
