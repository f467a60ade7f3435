"""From an audit's failed cases to findings: a cause, the smallest case, and a script."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from npu_kit.cases.case import Case
from npu_kit.hunt.cases import after_other_options
from npu_kit.hunt.lengths import elements_of, if_legal, resized, steps_of
from npu_kit.hunt.repeating import with_repeating_inputs
from npu_kit.hunt.shrink import HISTORIES, Shrinker
from npu_kit.hunt.trials import Trials
from npu_kit.judging.assessment import Evidence
from npu_kit.judging.causes.explaining import Explanation, explain
from npu_kit.judging.checking import run_case
from npu_kit.judging.result import Result
from npu_kit.ops.own.parameters import ABSENT
from npu_kit.reproducers.script import reproducer

_WITNESSES = 6  # other failures that an explanation is tested on
_FRESH = (11, 13, 20, 28, 44, 52)  # lengths that no family tries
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


def diagnose(failed: list[Failure], families: dict[str, list[Result]], trials: Trials) -> Iterator[Finding]:
    """Yield a finding for each fault. Where ordinary memory passes, a failure in other memory is its own fault."""
    ordinary = all(result.passed for result in families["ordinary values"])
    groups: dict[bool, list[Failure]] = {}
    for failure in failed:
        groups.setdefault(ordinary and failure.family in _ABOUT_MEMORY, []).append(failure)
    for failures in groups.values():
        if groups.get(True, failures) is failures or any(failure.family != "mixtures" for failure in failures):
            yield _finding(failures, trials, ordinary)


def as_it_is(failure: Failure) -> Finding:
    result = failure.result
    return Finding(result.cause or "", Smallest(**vars(result)), reproducer(result, math.inf), [])


def _finding(failed: list[Failure], trials: Trials, has_passed: bool) -> Finding:
    """Shrink the best lead, and explain it with the other failures as witnesses.

    `has_passed` says that the kernel passed on ordinary values.
    """
    lead = min(failed, key=lambda failure: failure.rank)
    stale = _if_stale(lead, trials)
    lead = stale or _if_unrepeatable(lead, trials) or lead
    shrinker = Shrinker(lead.case, lead.result, trials, trials.pinned | ({"call_history"} if stale else set()))
    shrinker.shrink()
    conditions = list(shrinker.conditions.values())
    if shrinker.case.call_history == "other_options":
        changes = [
            f"{trials.names[k]}={v}" for k, v in shrinker.case.options.items() if v != trials.op.options[k].default
        ]
        conditions += [f"with {' and '.join(changes)}", *[HISTORIES["other_options"]] * bool(stale)]
    if lead.result.cause:
        found = Explanation(
            lead.result.cause.rstrip(".") + f"; only {' and '.join(conditions)}" * bool(conditions) + ".", []
        )
    else:
        may_be_noise = not stale and not {"layout", "form", "format", "call_history", "backward"} & set(
            shrinker.conditions
        )
        needed = trials.made_up(lead.case).keys() & shrinker.conditions
        alike = [failure for failure in failed if needed <= trials.made_up(failure.case).keys() and not stale]
        # Whether a size matters is for the shrinker to show. The place of the errors does not.
        has_size = shrinker.has_size or "shape" not in trials.pinned
        found = explain(_witnesses(lead, alike), conditions, may_be_noise=may_be_noise, has_size=has_size)
    floats = [
        spec.name.lower()
        for spec in lead.case.inputs
        if not spec.dtype and lead.case.options.get(spec.name.lower()) != ABSENT
    ]
    made_up = [
        name for key, name in trials.made_up(lead.case).items() if key in shrinker.conditions and key not in floats
    ]
    advice = f" If the kernel need not handle that, pass keep={json.dumps(made_up)}." * bool(made_up and has_passed)
    launch = shrinker.result.launch
    smallest = run_case(launch.case, launch.call) if launch else shrinker.result
    if smallest.verdict is not lead.result.verdict:  # a race need not show again
        smallest = shrinker.result
    smallest = shown = replace(smallest, cause=found.cause + advice)
    # A kernel that remembers its very first call looks, in this process, like one that ignores the number.
    again = trials.run(after_other_options(shrinker.case)) if trials.op.is_from_call else None
    if again is not None and again.verdict is smallest.verdict:
        shown = replace(again, cause=smallest.cause)
    script = reproducer(with_repeating_inputs(shown), math.inf)
    return Finding(found.cause + advice, Smallest(**vars(smallest)), script, found.hints)


def _if_stale(lead: Failure, trials: Trials) -> Failure | None:
    """Return a case that shows it, if the kernel remembers the options that it first met with these shapes.

    The audit's earlier cases have then caused the failure, so it is tried on shapes that none of them had.
    """
    plain = lead.case.changed(call_history=None) if lead.case.call_history == "other_options" else lead.case
    fresh = [resized(plain, 0, n) for n in _FRESH if lead.case.shape and lead.case.options != trials.default.options]
    first, second, *_ = [case for case in fresh if trials.is_legal(case)] + [None, None]
    if not (case := after_other_options(second)) or "shape" in trials.pinned or not trials.run(first):
        return None
    results = [trials.run(if_legal(first, **trials.default.options)), trials.run(case)]
    is_stale = all(result is not None and result.verdict is lead.result.verdict for result in results)
    return Failure(lead.family, case, results[1]) if is_stale and results[1] is not None else None


def _if_unrepeatable(lead: Failure, trials: Trials) -> Failure | None:
    """Repeat the failed case, and return it if its results vary. A race shows in whichever case it hits."""
    if (
        lead.result.cause
        or lead.case.call_history
        or (result := trials.run(case := lead.case.changed(repeats=12))) is None
    ):
        return None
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
