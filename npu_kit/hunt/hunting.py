"""`audit` picks the cases itself, and hunts for faults."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from npu_kit.backends import find_backend
from npu_kit.budget.threads import torch_threads
from npu_kit.cases.call import Call
from npu_kit.cases.case import Case
from npu_kit.cases.interface import interface_of
from npu_kit.cases.parsing import lower_keys
from npu_kit.errors import BadInput, Unsupported, unknown
from npu_kit.hunt.cases import TIERS, Hunt
from npu_kit.hunt.diagnosis import Failure, as_it_is, diagnose, tried
from npu_kit.hunt.lengths import if_legal
from npu_kit.hunt.sweeping import arity_of, subject_of
from npu_kit.judging.checking import kernel_for, variant_of
from npu_kit.judging.result import WORST_FIRST, Outcome, Result, Verdict, overall_verdict, seen
from npu_kit.judging.verdicts import notes_on
from npu_kit.judging.verifying import case_of
from npu_kit.ops import Op
from npu_kit.ops.own.example import Example

_NOTES = 8  # of those that single cases have
_SWEEP = "every 16-bit input"


@dataclass(repr=False, eq=False)
class Audit(Outcome):
    title: str
    verdict: Verdict
    cause: str | None
    families: dict[str, list[Result]]  # what was tried
    notes: list[str] = field(default_factory=list)
    smallest: Result | None = None  # the simplest case that still fails
    reproducer: str | None = None  # a script for it
    seconds: float = 0.0

    @property
    def results(self) -> list[Result]:
        return [result for results in self.families.values() for result in results]

    @property
    def emulated(self) -> bool:
        return self.results[0].emulated

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.verdict in (Verdict.FAIL, Verdict.ERROR)]

    @property
    def unjudged(self) -> list[Result]:
        return [result for result in self.results if result.verdict in (Verdict.INCONCLUSIVE, Verdict.UNSUPPORTED)]

    @property
    def left_out(self) -> list[str]:
        """A line for each reason why cases were not judged, with the first such case."""
        groups: dict[str, list[Result]] = {}
        for result in self.unjudged:
            groups.setdefault(re.sub(r"[\d.,]+", "", result.cause or ""), []).append(result)
        most = sorted(groups.values(), key=len, reverse=True)
        lines = [
            f"not judged: {first.title}{f' and {len(rest)} more' * bool(rest)}: {first.cause}"
            for first, *rest in most[:_NOTES]
        ]
        return lines + [f"not judged: {sum(map(len, most[_NOTES:]))} more, in .unjudged"] * (len(most) > _NOTES)

    @property
    def sensitivity(self) -> float | None:
        """Of the op's ordinary case. Each of the others has its own."""
        return next((result.sensitivity for result in self.results if result.passed), None)

    def __repr__(self) -> str:
        lines = [f"{self.verdict.upper()}: {self.title}", *filter(None, [self.cause])]
        lines += [f"known means: {self.verdict.meaning}."] * (self.verdict is Verdict.KNOWN)
        judged = f"judged {len(self.results) - len(self.unjudged)} of {len(self.results)} cases"
        lines += [judged + (f"; on ordinary values {seen(self.sensitivity)}" if self and self.sensitivity else "")]
        lines += ["This ran on an emulated device: it is no evidence about hardware."] * self.emulated
        lines += [f"smallest case: {self.smallest.as_python()}"] if self.smallest else []
        for family, results in self.families.items():
            counts = Counter(result.verdict for result in results)
            lines.append(f"  {family}: {', '.join(f'{counts[v]} {v}' for v in WORST_FIRST if v in counts)}")
        return "\n".join([*lines, *self.left_out, *(f"note: {note}" for note in self.notes)])


def audit(
    op: str | Op | Callable[..., Any], *, tier: str = "quick", args: Any = None, kwargs: Any = None, **keywords: Any
) -> Audit:
    """Hunt for faults in a kernel, forward and backward, and shrink the first one found.

    `op` is an op; or a reference as for `verify`, whose `args` and `kwargs` are the example that the hunt varies.
    The keywords are those of `check`. Any that the audit would vary, such as an option, keeps the value given.
    `tier` is "quick" or "deep". The same seed gives the same cases.
    """
    started, keywords = time.perf_counter(), lower_keys(keywords)
    if isinstance(op, str | Op) == (args is not None or kwargs is not None):
        raise BadInput("An audit takes an op; or else a reference, with args= as an example of a call.")
    if isinstance(op, str | Op):
        case = Case.parse(op, **keywords)
    else:
        case = case_of(Example.of(op, keywords.get("kernel"), args or (), kwargs), keywords.get("kernel"), keywords)
    if str(tier).lower() not in TIERS:
        raise unknown("tier", tier, TIERS)
    pinned = {key for key, value in keywords.items() if value is not None} - {"op", "kernel", "device"}
    backend = find_backend(case.device)
    hunt = Hunt(case, pinned, TIERS[tier.lower()], _forms(case), backend.has_formats)
    families: dict[str, list[Result]] = {}
    failed: list[Failure] = []
    with torch_threads(1):  # small cases run many times slower when their threads have to share cores
        for family, trial in _trials(hunt):
            if (result := tried(trial)) is None:
                continue
            is_refusal = result.verdict is Verdict.ERROR and not result.lost_device
            if is_refusal and trial.weight_dtype and "weight_dtype" not in pinned:
                result.verdict = Verdict.UNSUPPORTED  # no kernel has to take two dtypes, and most refuse by raising
            families.setdefault(family, []).append(result)
            if result.verdict in (Verdict.FAIL, Verdict.ERROR):
                failed.append(Failure(family, trial, result))
            else:
                result.evidence = result.launch = None
            if result.lost_device:
                break
        title = f"{tier.lower()} audit of {subject_of(families['ordinary values'][0])}"
        found = Audit(title, *_verdict(families), families)
        if failed and failed[-1].result.lost_device:  # nothing more can be tried, so nothing can be shrunk
            found.verdict, findings = Verdict.ERROR, [as_it_is(failed[-1])]
            found.notes.append(f"The audit ended at its case {len(found.results)}. The others were not tried.")
        else:
            findings = list(diagnose([f for f in failed if f.result.verdict is found.verdict], families, pinned))
        for finding in findings:
            if found.smallest is None:
                found.cause, found.smallest, found.reproducer = finding.cause, finding.smallest, finding.reproducer
                found.notes += finding.hints
            else:
                found.notes.append(f"Another fault: {finding.cause} See {finding.smallest.as_python()}")
    for failure in failed:
        failure.result.evidence = failure.result.launch = None
    found.notes += _notes(found, hunt)
    found.seconds = time.perf_counter() - started
    return found


def _forms(case: Case) -> list[str]:
    backend = find_backend(case.device)
    try:
        call = Call(case.operator, case.placeholders, case.options)
        parameters = interface_of(kernel_for(case.changed(variant=variant_of(case, backend)), call, backend)).parameters
    except Unsupported:
        return []
    return ["out", "aliased"] * ("out" in parameters) + ["inplace"] * ("inplace" in parameters)


def _trials(hunt: Hunt) -> Iterator[tuple[str, Case]]:
    yield from hunt.cases()
    case = hunt.default
    if (
        case.dtype != "float32"
        and not case.operator.as_written
        and arity_of(case) == 1
        and not hunt.pinned & {"shape", "values"}
    ):
        options = [(name, other) for name, option in case.operator.options.items() for other in option.others]
        for changes in [{}, *({name: other} for name, other in options if name not in hunt.pinned)]:
            if swept := if_legal(case, shape=2**16, values="patterns(0, 1)", **changes):
                yield _SWEEP, swept


def _verdict(families: dict[str, list[Result]]) -> tuple[Verdict, str | None]:
    results = [result for results in families.values() for result in results]
    verdict, ordinary = overall_verdict(result.verdict for result in results), families["ordinary values"]
    if verdict.passed and any(result.verdict is Verdict.INCONCLUSIVE for result in ordinary[:2]):
        return Verdict.INCONCLUSIVE, next(result.cause for result in ordinary if not result.passed)
    cause = next((result.cause for result in results if result.verdict is verdict), None)
    if verdict is Verdict.INCONCLUSIVE:
        why = Counter(result.cause for result in results if not result.passed).most_common(1)[0][0]
        cause = f"Only {sum(map(bool, results))} of {len(results)} cases could be judged. Most often: {why}"
    return verdict, cause


def _notes(found: Audit, hunt: Hunt) -> list[str]:
    results = found.results
    occurred = {name for result in results for name in result.known}
    absent = dict.fromkeys(name for result in results for name in result.known_absent if name not in occurred)
    notes = [
        f"The known issue {name} did not occur in any case. If it is fixed, limit its versions." for name in absent
    ]
    notes += [f"Not tried, since too large: {name} of {min(ns)} and more." for name, ns in hunt.too_large.items()]
    notes += ["Not tried: out= and in-place forms, since the kernel has no such parameter."] * (not hunt.forms)
    general = Counter(note for r in results for note in r.notes if note not in notes_on(r))
    notes += [note for note, _ in general.most_common(_NOTES)]
    if ties := sum(any(f.other_choices for f in result.figures.values()) for result in results):
        notes.append(f"In {ties} cases a tie was broken otherwise than torch does.")
    bounds = [result.covering_allowance for result in found.failures]
    if bounds and all(bounds) and (needed := max(bound["abs"] for bound in bounds)) < 1:
        notes.append(f'If these errors are deliberate, allow={{"abs": {needed:g}, "why": ...}} would cover them.')
    if excused := sum(any(f.excused for f in result.figures.values()) for result in results):
        notes.append(f"In {excused} cases some elements differ where the formula itself overflows or is undefined.")
    if flushed := sum(any(f.flushed for f in result.figures.values()) for result in results):
        notes.append(f"In {flushed} cases subnormal results were flushed to zero.")
    return notes
