"""`audit` picks the cases itself, and hunts for faults."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from npu_kit.backends import find_backend
from npu_kit.budget.threads import torch_threads
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import lower_keys
from npu_kit.core.records import Call
from npu_kit.devices.launch import Launch
from npu_kit.errors import BadInput, Unsupported, unknown
from npu_kit.hunt.cases import TIERS, Hunt
from npu_kit.hunt.diagnosis import Failure, as_it_is, diagnose, tried
from npu_kit.hunt.lengths import if_legal
from npu_kit.hunt.sweeping import arity_of, subject_of
from npu_kit.judging.notes import notes_on
from npu_kit.judging.result import WORST_FIRST, Outcome, Result, Verdict, overall_verdict, seen
from npu_kit.judging.verifying import case_of
from npu_kit.ops import Op
from npu_kit.ops.own.example import Example

_NOTES = 8  # of those that single cases have
_SWEEP = "every 16-bit input"


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Outcome):
    """The verdict on a kernel over many cases, with the smallest case that fails."""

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
        """The sensitivity of the op's ordinary case. Each of the others has its own."""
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
            # No kernel has to take two dtypes, and most refuse by raising.
            if (result := tried(trial, may_refuse=bool(trial.weight_dtype) and "weight_dtype" not in pinned)) is None:
                continue
            families.setdefault(family, []).append(result.without_tensors())
            if result.verdict in (Verdict.FAIL, Verdict.ERROR):
                failed.append(Failure(family, trial, result))
            if result.lost_device:
                break
        is_cut_short = bool(failed) and failed[-1].result.lost_device  # then nothing can be shrunk
        verdict, cause = (Verdict.ERROR, None) if is_cut_short else _verdict(families)
        leads = [failure for failure in failed if failure.result.verdict is verdict]
        findings = [as_it_is(failed[-1])] if is_cut_short else list(diagnose(leads, families, pinned))
    found = Audit(f"{tier.lower()} audit of {subject_of(families['ordinary values'][0])}", verdict, cause, families)
    notes = [f"The audit ended at its case {len(found.results)}. The others were not tried."] * is_cut_short
    if findings:
        first, *others = findings
        found = replace(found, cause=first.cause, smallest=first.smallest, reproducer=first.reproducer)
        notes += [*first.hints, *(f"Another fault: {f.cause} See {f.smallest.as_python()}" for f in others)]
    return replace(found, notes=notes + _notes(found, hunt), seconds=time.perf_counter() - started)


def _forms(case: Case) -> list[str]:
    """Return the forms besides the plain one for which the kernel has a parameter."""
    try:
        launch = Launch(case, Call(case.operator, case.placeholders, case.options), find_backend(case.device))
    except Unsupported:
        return []
    parameters = launch.interface.parameters
    return ["out", "aliased"] * ("out" in parameters) + ["inplace"] * ("inplace" in parameters)


def _trials(hunt: Hunt) -> Iterator[tuple[str, Case]]:
    """Yield the hunt's cases with their families, and then a sweep if the op has one 16-bit input."""
    yield from hunt.cases()
    case = hunt.default
    if (
        case.dtype != "float32"
        and not case.operator.is_from_call
        and arity_of(case) == 1
        and not hunt.pinned & {"shape", "values"}
    ):
        options = [(name, other) for name, option in case.operator.options.items() for other in option.others]
        for changes in [{}, *({name: other} for name, other in options if name not in hunt.pinned)]:
            if swept := if_legal(case, shape=2**16, values="patterns(0, 1)", **changes):
                yield _SWEEP, swept


def _verdict(families: dict[str, list[Result]]) -> tuple[Verdict, str | None]:
    """Return the audit's verdict, and the cause of the first case that has it."""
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
    """Return the notes on the audit as a whole, and the commonest notes of its cases."""
    results = found.results
    occurred = {name for result in results for name in result.known}
    absent = dict.fromkeys(name for result in results for name in result.known_absent if name not in occurred)
    notes = [
        f"The known issue {name} did not occur in any case. If it is fixed, limit its versions." for name in absent
    ]
    notes += [f"Not tried, since too large: {name} of {min(ns)} and more." for name, ns in hunt.too_large.items()]
    notes += ["Not tried: out= and in-place forms, since the kernel has no such parameter."] * (not hunt.forms)
    general = Counter(note for r in results for note in r.notes if note not in notes_on(r.figures, r.verdict))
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
