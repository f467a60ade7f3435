"""Measure how often the audit, and each other pass rule, is right about the zoo's kernels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from npu_kit.hunt.hunting import audit
from npu_kit.judging.checking import check
from npu_kit.judging.result import Result, Verdict
from npu_kit.rules import RULES
from npu_kit.zoo.labels import Specimen, specimens

if TYPE_CHECKING:
    import pandas as pd

OURS = "npu_kit"
CASES = ("one case", "hard cases")


@dataclass(frozen=True)
class Trial:
    """What the audit and the other rules said of one kernel in one dtype."""

    specimen: Specimen
    dtype: str
    verdict: Verdict  # of the audit
    cause: str | None
    rejected_by: dict[str, set[str]]  # the rules, for "one case" and for "hard cases"

    @property
    def outcome(self) -> str:
        """How the audit did: passed, false alarm, missed, wrong cause or explained. An `error` is a miss."""
        if self.specimen.sound:
            return "passed" if self.verdict.passed else "false alarm"
        if self.verdict is not Verdict.FAIL:
            return "missed"
        return "explained" if self.specimen.is_explained_by(self.cause) else "wrong cause"


def run_trial(specimen: Specimen, dtype: str | None = None, *, tier: str = "quick", seed: int = 0) -> Trial:
    """Check a kernel on its op's default case, and audit it.

    Without `dtype`, a faulty kernel runs in its first dtype, and the sound kernels take turns through theirs.
    """
    turn = specimens().index(specimen) if specimen.sound else 0
    dtype = dtype or specimen.dtypes[turn % len(specimen.dtypes)]
    keywords: dict[str, Any] = {"kernel": specimen.path, "dtype": dtype, "device": "cpu", "seed": seed}
    found = audit(specimen.op, tier=tier, **keywords)
    rejected_by = {
        cases: {rule for rule in (*RULES, OURS) for result in results if _rejects(rule, result)}
        for cases, results in zip(CASES, ([check(specimen.op, **keywords)], found.results), strict=True)
    }
    return Trial(specimen, dtype, found.verdict, found.cause, rejected_by)


def _rejects(rule: str, result: Result) -> bool:
    """Return whether a rule fails this result.

    A warning does not count. Most rules refuse even a right NaN or Inf, and that does not count either.
    """
    if rule == OURS:
        return result.verdict is Verdict.FAIL
    is_wrong = not all(figures.passed for figures in result.figures.values())
    return result.rules.get(rule) == "fail" and (is_wrong or _is_finite(result))


def _is_finite(result: Result) -> bool:
    planted = re.search(r"nan|inf|patterns", str(result.case.get("values")))
    overflows = any(figures.excused for figures in result.figures.values())
    return not planted and not overflows and all(np.isfinite([p.got, p.want]).all() for p in result.points.values())


def mistakes(trials: Sequence[Trial]) -> "pd.DataFrame":
    """Return a table of how many faulty kernels each rule misses, and how many sound ones it rejects."""
    import pandas as pd  # slow to import, and a worker that runs a kernel of the zoo does without it

    def count(rule: str, cases: str, sound: bool) -> int:
        return sum(t.specimen.sound == sound == (rule in t.rejected_by[cases]) for t in trials)

    sound = sum(trial.specimen.sound for trial in trials)
    kinds = {f"missed, of {len(trials) - sound}": False, f"false alarms, of {sound}": True}
    columns = {(cases, kind): label for cases in CASES for kind, label in kinds.items()}
    return pd.DataFrame(
        {column: {rule: count(rule, column[0], label) for rule in (*RULES, OURS)} for column, label in columns.items()}
    )
