"""From an audit's failed cases to findings: a cause, the smallest case, and a script."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from npu_kit.cases.case import Case
from npu_kit.errors import BadInput
from npu_kit.hunt.lengths import elements_of, steps_of
from npu_kit.hunt.repeating import with_repeating_inputs
from npu_kit.hunt.shrink import Shrinker
from npu_kit.judging.assessment import Evidence
from npu_kit.judging.causes.explaining import Explanation, explain
from npu_kit.judging.checking import run_case
from npu_kit.judging.result import Result
from npu_kit.reproducers.script import reproducer

_WITNESSES = 6  # other failures that an explanation is tested on
_PLAIN = ("ordinary values", "options", "awkward sizes", "mixtures")
_ABOUT_MEMORY = ("layouts", "out= and in-place", "storage formats")


@dataclass(frozen=True)
class Failure:
    family: str
    case: Case
    result: Result

    @property
    def rank(self) -> tuple[bool, bool]:
        """The failure's worth as a lead. The best has a wrong output and elements to point at."""
        failing = [figures for figures in self.result.figures.values() if not figures.passed]
        if self.result.cause:
            return False, False
        return failing[0].is_gradient, not failing[0].failed


class Smallest(Result):
    def __bool__(self) -> bool:
        """Return True, since `if found.smallest:` asks whether there is one."""
        return True


@dataclass(frozen=True)
class Finding:
    cause: str
    smallest: Result
    reproducer: str
    hints: list[str]


def tried(case: Case, *, may_refuse: bool = False) -> Result | None:
    """Run a case, and look for no cause. Return None for a variation of an example that its reference refuses."""
    try:
        return run_case(case, explains=False, may_refuse=may_refuse)
    except BadInput:
        if not case.operator.is_from_call:
            raise
        return None


def diagnose(failed: list[Failure], families: dict[str, list[Result]], pinned: set[str]) -> Iterator[Finding]:
    """Yield a finding for each fault. Where ordinary memory passes, a failure in other memory is its own fault."""
    ordinary = all(result.passed for result in families["ordinary values"])
    groups: dict[bool, list[Failure]] = {}
    for failure in failed:
        groups.setdefault(ordinary and failure.family in _ABOUT_MEMORY, []).append(failure)
    for failures in groups.values():
        if groups.get(True, failures) is failures or any(failure.family != "mixtures" for failure in failures):
            yield _finding(failures, pinned)


def as_it_is(failure: Failure) -> Finding:
    result = failure.result
    return Finding(result.cause or "", Smallest(**vars(result)), reproducer(result, math.inf), [])


def _finding(failed: list[Failure], pinned: set[str]) -> Finding:
    """Shrink the best lead, and explain it with the other failures as witnesses."""
    lead = min(failed, key=lambda failure: failure.rank)
    lead = _if_unrepeatable(lead) or lead
    shrinker = Shrinker(lead.case, lead.result, tried, pinned)
    shrinker.shrink()
    conditions = list(shrinker.conditions.values())
    if lead.result.cause:
        found = Explanation(
            lead.result.cause.rstrip(".") + f"; only {' and '.join(conditions)}" * bool(conditions) + ".", []
        )
    else:
        may_be_noise = not {"layout", "form", "format", "call_history"} & set(shrinker.conditions)
        found = explain(_witnesses(lead, failed), conditions, may_be_noise=may_be_noise, has_size=shrinker.has_size)
    smallest = run_case(shrinker.case, shrinker.result.launch.call if shrinker.result.launch else None)
    if smallest.verdict is not lead.result.verdict:  # a race need not show again
        smallest = shrinker.result
    smallest = replace(smallest, cause=found.cause)
    script = reproducer(with_repeating_inputs(smallest), math.inf)
    return Finding(found.cause, Smallest(**vars(smallest)), script, found.hints)


def _if_unrepeatable(lead: Failure) -> Failure | None:
    """Repeat the failed case, and return it if its results vary. A race shows in whichever case it hits."""
    if lead.result.cause or lead.case.call_history:
        return None
    case = lead.case.changed(repeats=12)
    result = run_case(case, explains=False)
    if result.passed:
        result = replace(
            lead.result, cause="The kernel is not repeatable: a call failed once, and then passed 12 times."
        )
    return Failure(lead.family, case, result) if result.cause and not result.passed else None


def _witnesses(lead: Failure, failed: list[Failure]) -> list[Evidence]:
    """Choose small failures that differ from each other. Sizes tell tiles apart, and values tell formulas apart."""
    usable = [
        f
        for f in failed
        if f is not lead and not f.result.cause and elements_of(f.case) < 2**17 and steps_of(f.case) <= 16
    ]
    others = [failure for failure in usable if failure.family in _PLAIN] or usable
    spread = others[:: max(1, math.ceil(len(others) / _WITNESSES))]
    wider = [failure for failure in usable if failure.family == "value range"][:1]
    chosen = {id(f): f for f in (lead, *spread, *wider)}
    return [failure.result.evidence for failure in chosen.values() if failure.result.evidence]
