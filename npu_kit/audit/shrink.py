"""Shrink a failure. Whatever cannot be taken from a case is a condition of its fault."""

from collections.abc import Callable, Iterator
from typing import Any

from npu_kit.audit.lengths import Length, if_legal, lengths_of, name_of_length, resized, steps_of
from npu_kit.case import Case
from npu_kit.result import Result

_SHORT = 8  # below this every length is tried; above it, the boundary is found by halving
_FORMS = {"out": "with out=", "aliased": "when out= is the input itself (aliased)", "inplace": "in place"}


def _kind(result: Result) -> tuple[Any, ...]:
    """Two results of one kind are taken for the same failure."""
    first = result.evidence.assessment.failing[:1] if result.evidence else []
    return result.verdict, bool(result.cause), [(figures.is_gradient, figures.failed > 0) for figures in first]


class Shrinker:
    """Simpler means: fewer keywords, then plainer values, then fewer and shorter axes."""

    def __init__(
        self, case: Case, result: Result, run: Callable[[Case], Result], pinned: set[str], effort: int
    ) -> None:
        """`effort` bounds the search, in calls of a simple op. It is a count, so that audits repeat exactly."""
        self.case, self.result, self._run, self._pinned, self._effort = case, result, run, pinned, effort
        self._tried: dict[str, Result] = {}
        self._needed: dict[str, str] = {}

    def shrink(self) -> None:
        self._drop_keywords()
        for values in self._plainer_values():
            if self._adopt(if_legal(self.case, values=values)):
                break
        self._shorten()
        self._drop_keywords()

    def _outcome(self, case: Case | None) -> Result | None:
        if case is not None and str(case) not in self._tried and self._effort > 0:
            self._effort -= steps_of(case)
            self._tried[str(case)] = self._run(case)
        return self._tried.get(str(case))

    def _adopt(self, case: Case | None) -> bool:
        result = self._outcome(case)
        if case is None or result is None or _kind(result) != _kind(self.result):
            return False
        self.case, self.result = case, result
        return True

    def _drop_keywords(self) -> None:
        self._adopt(if_legal(self.case, backward=False))
        keys = ("layout", "format", "form", "absent", "weight_dtype", *self.case.settings, "values", "seed")
        for key in keys:
            value = self.case.keywords(brief=True).get(key)
            if (
                value is None
                or key in self._pinned
                or key in lengths_of(self.case)
                and self.case.operator.sizes[key].default
            ):
                continue
            plain = if_legal(self.case, **{key: None})
            if self._adopt(plain):
                self._needed.pop(key, None)
            elif key != "seed" and (result := self._outcome(plain)) and result.passed:
                self._needed.setdefault(key, _condition(key, value))

    def _plainer_values(self) -> Iterator[Any]:
        """The inputs of the worst element alone; before that, for a fault that needs no special values, ones."""
        if self.case.values is None:
            yield from ("constant(1)", "cycle(1, -2, 3)")
        for row in self.result.worst(1):
            inputs = [value for name, value in row["inputs"].items() if not name.startswith("grad ")]
            yield from [f"cycle({', '.join(map(repr, inputs))})"] if inputs else []

    def _shorten(self) -> None:
        for length, now in lengths_of(self.case).items():
            if now and not any(self._adopt(resized(self.case, length, n)) for n in range(1, min(now, _SHORT + 1))):
                self._halve(length, _SHORT, now)
        while self.case.shape[:1] == (1,) and len(self.case.shape) > 1:
            if not self._adopt(if_legal(self.case, shape=self.case.shape[1:])):
                break

    def _halve(self, length: Length, passes: int, fails: int) -> None:
        """Tile boundaries go first: a fault at awkward sizes is not monotonic in the size."""
        for n in (2**power + extra for power in range(3, fails.bit_length()) for extra in (0, 1, 2)):
            if n < fails and self._adopt(resized(self.case, length, n)):
                fails = n
            elif n < fails:
                passes = n
        while fails - passes > 1:
            middle = (passes + fails) // 2
            case = resized(self.case, length, middle) or resized(self.case, length, middle + 1)
            if case is not None and case != self.case and self._adopt(case):
                fails = lengths_of(case)[length] or 0
            else:
                passes = middle

    def conditions(self, *, sizes: bool) -> list[str]:
        """Each was seen to matter: the same case passed without it."""
        lengths = {name_of_length(self.case, length): n for length, n in lengths_of(self.case).items() if sizes}
        words = [f"when {name} is empty (size 0)" for name, n in lengths.items() if n == 0]
        words += [f"when the size of {name} reaches {n}" for name, n in lengths.items() if n and n > _SHORT]
        return [*self._needed.values(), *words]


def _condition(key: str, value: Any) -> str:
    each = value if isinstance(value, dict) else {"input": value}
    if key == "layout":
        return " and ".join(f"with a strided, non-contiguous {name} ({layout})" for name, layout in each.items())
    if key == "format":
        return " and ".join(f"with {name} in storage format {number}" for name, number in each.items())
    if key == "values":
        return " and ".join(f"with {name} drawn from {values}" for name, values in each.items())
    return {"form": _FORMS.get(str(value), ""), "absent": f"with {value} absent"}.get(key, f"with {key}={value}")
