"""The judge: the only place where a call gets its verdict."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from npu_kit.core.records import Call, Incident, Kind, Observed
from npu_kit.devices.launch import Launch
from npu_kit.errors import InternalError, NoBudgetRule, NoRoom, own_code
from npu_kit.judging.advice import advice
from npu_kit.judging.assessment import Evidence
from npu_kit.judging.causes.explaining import Explanation, explain
from npu_kit.judging.comparison import Comparison, compare
from npu_kit.judging.cropping import piece_of
from npu_kit.judging.gaps import BLIND, Gap
from npu_kit.judging.grades import grades_reached
from npu_kit.judging.loss import Loss
from npu_kit.judging.notes import is_zero_by_accident, notes_on, notes_on_allowance, notes_on_zeros
from npu_kit.judging.policy import Policy
from npu_kit.judging.result import Result, Verdict
from npu_kit.ops.op import Reference

VERDICT_OF = {
    Kind.DAMAGE: Verdict.FAIL,
    Kind.RAISED: Verdict.ERROR,
    Kind.DEVICE_LOST: Verdict.ERROR,
    Kind.INTERNAL: Verdict.ERROR,
    Kind.NOT_TESTED: Verdict.INCONCLUSIVE,
    Kind.REFUSED: Verdict.UNSUPPORTED,
    Kind.NO_ROOM: Verdict.UNSUPPORTED,
}
# Of all the findings about a call, the first in this order is its verdict.
_ORDER = (Verdict.FAIL, Verdict.ERROR, Verdict.INCONCLUSIVE, Verdict.UNSUPPORTED, Verdict.KNOWN, Verdict.PASS)
_KEPT_EVIDENCE = 2**22  # elements: a result does not hold on to larger tensors

Finding = tuple[Verdict, str | None]  # with its cause. That of a numerical failure is found afterwards


@dataclass(frozen=True)
class Origin:
    """Where a call comes from. The result carries this along, and no verdict depends on it."""

    case: dict[str, Any]
    has_own_inputs: bool = False
    is_drawn: bool = False  # the case can draw its tensors again, so that a failure need not keep large ones
    launch: Launch | None = None
    loss: Callable[[Evidence], Loss | None] = lambda _: None  # asked only of a pass, which shows the scheme's own loss
    started: float = field(default_factory=time.perf_counter)


def incident_of(verdict: Verdict, cause: str) -> Incident:
    """Return the incident for which a saved call holds this verdict. A stored pass vouches for nothing."""
    return Incident(next((kind for kind in Kind if VERDICT_OF[kind] is verdict), Kind.NOT_TESTED), cause)


def judge_call(call: Call, observed: Observed, policy: Policy, origin: Origin) -> Result:
    """Judge what was observed against the call's reference, and build the result."""
    comparison, mismatch, incidents = None, None, list(observed.incidents)
    runs = (observed, *observed.other_results)
    try:
        with own_code():
            if observed.outputs or not incidents:
                mismatch = next(filter(None, (run.mismatch(call, any_dtype=policy.any_dtype) for run in runs)), None)
                comparison = None if mismatch else compare(call, observed, policy)
    except (NoBudgetRule, NoRoom, InternalError) as error:
        incidents.append(Incident.of_error(error))
    findings = _findings(mismatch, comparison, incidents, policy)
    verdict, cause = min(findings, key=lambda finding: _ORDER.index(finding[0]))

    details = _details(comparison, verdict, cause, policy, origin) if comparison else {"cause": cause, "notes": []}
    notes = [*observed.notes, *details.pop("notes")]
    if mismatch and policy.explains and not any(run.mismatch(call, any_dtype=True) for run in runs):
        details["cause"] += advice(call, observed, policy, has_other_dtypes=True)
    is_large = sum(x.numel() for x in call.inputs if x is not None) > _KEPT_EVIDENCE
    lets_go = is_large and policy.explains and (verdict.passed or origin.is_drawn)
    return Result(
        origin.case,
        observed.environment,
        verdict,
        notes=notes,
        formats=observed.formats,
        lacked_memory=any(incident.kind is Kind.NO_ROOM for incident in incidents),
        lost_device=any(incident.kind is Kind.DEVICE_LOST for incident in incidents),
        has_own_inputs=origin.has_own_inputs,
        evidence=comparison.evidence if comparison and not lets_go else None,
        launch=None if lets_go else origin.launch,
        seconds=time.perf_counter() - origin.started,
        **details,
    )


def unjudged(case: dict[str, Any], environment: dict[str, Any], incident: Incident, seconds: float = 0) -> Result:
    """Return the result of a call that left no tensors to judge, as when its process died."""
    call, observed = Call(Reference(case["op"], lambda: ()), [], {}), Observed((), None, environment, None, [incident])
    return judge_call(call, observed, Policy(), Origin(case, started=time.perf_counter() - seconds))


def judge_point(
    case: dict[str, Any],
    environment: dict[str, Any],
    gap: Gap,
    fault: str,
    doubt: str | None,
    known: str | None,
) -> Result:
    """Judge one tensor of a model against another implementation's.

    `fault` is the cause if it lies beyond the limit, and `doubt` a reason why that would prove nothing.
    `known` is a deviation that the limit had to allow for.
    """
    if gap.is_beyond:
        return Result(case, environment, Verdict.INCONCLUSIVE if doubt else Verdict.FAIL, doubt or fault)
    if gap.ratio >= 0 and gap.sensitivity <= BLIND:
        return Result(case, environment, Verdict.KNOWN if known else Verdict.PASS, known)
    blind = f"The reference holds NaN, or its own error is so large that one of {BLIND:.0%} would have passed."
    return Result(case, environment, Verdict.INCONCLUSIVE, doubt or blind)


def _findings(
    mismatch: str | None, comparison: Comparison | None, incidents: list[Incident], policy: Policy
) -> Iterator[Finding]:
    """Yield all that can be said of a call. A pass is among it only if every result was compared and is right."""
    if mismatch:
        yield Verdict.FAIL, f"The kernel's results do not fit: {mismatch}."
    for incident in incidents:
        is_refusal = incident.kind is Kind.RAISED and issubclass(incident.error, policy.refusals)
        yield Verdict.UNSUPPORTED if is_refusal else VERDICT_OF[incident.kind], incident.words
    if comparison is None:
        return
    allowed = " ".join(deviation.words for deviation in comparison.deviations)
    if not comparison.is_within and comparison.evidence.assessment.in_doubt:
        yield (
            Verdict.INCONCLUSIVE,
            ("The results differ, but the reference takes a decision that rounding could turn either way."),
        )
    elif not comparison.is_within:
        variation = comparison.variation
        yield Verdict.FAIL, variation and f"The kernel is not repeatable: {variation}, not all within the budget."
    elif doubt := next(iter(comparison.doubts.values()), None):
        opening = f"{allowed} No element lies beyond that" if allowed else "No element failed"
        yield Verdict.INCONCLUSIVE, f"{opening}, but {doubt}"
    elif policy.needs_gradients and "backward" not in comparison.required:
        yield (
            Verdict.INCONCLUSIVE,
            ("Gradients are required, but there were none to judge. The outputs pass with backward=False."),
        )
    elif not policy.may_be_zero and is_zero_by_accident(comparison.evidence):
        yield (
            Verdict.INCONCLUSIVE,
            "Every output is zero, so most wrong kernels would pass too. A weight that starts at zero does this. "
            "Try other values; or, if the zeros are meant, pass may_be_zero=True.",
        )
    else:
        yield (Verdict.KNOWN, allowed) if allowed else (Verdict.PASS, None)


def _details(
    comparison: Comparison, verdict: Verdict, cause: str | None, policy: Policy, origin: Origin
) -> dict[str, Any]:
    """Return the fields of a result that come from its numbers: figures, grades, notes and the cause."""
    evidence, op = comparison.evidence, comparison.evidence.call.op
    looks_closer = policy.explains and not comparison.sampled
    has_grades = looks_closer and op.has_grades and (policy.grades or not verdict.passed)
    reached = grades_reached(evidence) if has_grades else {}
    notes = [*comparison.notes, *notes_on(evidence.assessment.figures)]
    notes += notes_on_zeros(evidence.call) if verdict.passed and not (origin.is_drawn or policy.may_be_zero) else []
    if comparison.variation and verdict is not Verdict.FAIL:
        notes.append(f"{comparison.variation}.")
    if looks_closer and verdict is Verdict.FAIL and not cause:
        found = _explained(evidence)
        is_stepwise = any(reached.get(name) == "stepwise" != grade for name, grade in comparison.required.items())
        cause = found.cause + " Its errors are within the stepwise grade." * bool(
            found.hints and is_stepwise and found.may_be_rounding
        )
        crop = piece_of(evidence) if op.arithmetic.as_written else None
        cause += advice(evidence.call, evidence.observed, policy, may_be_rounding=found.may_be_rounding, crop=crop)
        notes += [*(notes_on_allowance(evidence.assessment) if found.may_be_meant else ()), *found.hints]
    return {
        "cause": cause,
        "notes": notes,
        "required": comparison.required,
        "reached": reached,
        "figures": evidence.assessment.figures,
        "points": evidence.assessment.points,
        "rules": comparison.rules,
        "known": [deviation.name for deviation in comparison.deviations if deviation.name],
        "known_absent": comparison.known_absent if verdict.passed else [],
        "left_out": comparison.left_out,
        "sampled": comparison.sampled,
        "loss": origin.loss(evidence) if looks_closer and verdict.passed else None,
        "time_axis": op.time_axis(evidence.call.options) if op.time_axis else None,
    }


def _explained(evidence: Evidence) -> Explanation:
    """Find the cause. The failure stands even if that search breaks down."""
    try:
        with own_code():
            return explain([evidence])
    except (InternalError, NoRoom) as error:
        return Explanation("The results are outside the budget.", [f"No cause was found. {error}"])
