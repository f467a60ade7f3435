"""From a call and what came back, to a verdict with its grades and notes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch

from npu_kit.assessment import Assessment, Standard, assess
from npu_kit.call import Call, Observed
from npu_kit.dtypes import flush_subnormals
from npu_kit.known import KnownIssue
from npu_kit.ops.op import Grade
from npu_kit.result import Evidence, Result, Verdict
from npu_kit.rules import OtherRules

PASSES = {"forward": False, "backward": True}


def decide(
    result: Result, call: Call, observed: Observed, standard: Standard, rules: OtherRules, known: Sequence[KnownIssue]
) -> None:
    """Fill in `result`. A numerical failure is left without a cause, for `explain` to find."""
    assessment = assess(call, observed, standard, rules)
    result.rules = rules.verdicts()
    if not assessment.passed and _has_subnormals(call):
        flushing = replace(standard, on_input=lambda x: flush_subnormals(x, x.dtype))
        grads = call.grad_outputs and [g if g is None else flush_subnormals(g, g.dtype) for g in call.grad_outputs]
        # A backward pass that only selects among the upstream gradient does no arithmetic that could flush it.
        for as_read in [replace(call, grad_outputs=grads), *[call] * bool(grads)]:
            if (flushed := assess(as_read, observed, flushing)).passed:
                call, assessment, standard = as_read, flushed, flushing
                result.notes.append("The kernel reads subnormal inputs as zero.")
                break
    result.evidence = Evidence(call, observed, standard, assessment)
    result.figures, result.points = assessment.figures, assessment.points
    result.required = {
        name: standard.grade(call, backward=backward)
        for name, backward in PASSES.items()
        if not backward or observed.grads
    }
    result.time_axis = call.op.time_axis(call.options) if call.op.time_axis else None
    result.notes += observed.notes + _notes(assessment)
    if observed.faults:
        result.verdict, result.cause = Verdict.FAIL, f"The kernel {' and '.join(observed.faults)}."
    elif not assessment.passed:
        result.verdict = Verdict.FAIL
    elif assessment.judged_share < 0.5:
        result.verdict = Verdict.INCONCLUSIVE
        result.cause = (
            f"No element failed, but only {assessment.judged_share:.0%} could be judged: elsewhere the budget is as "
            "large as the values, or they are out of range. Try smaller inputs or weights, or a wider dtype."
        )
    if result.verdict is Verdict.FAIL and (issues := _explaining(result.evidence, known)):
        result.verdict, result.cause = Verdict.KNOWN, " ".join(map(str, issues))
        result.known = [issue.name for issue in issues]
    elif result.verdict is Verdict.PASS:
        result.known_absent = [issue.name for issue in known if not _could_be(issue, result.evidence)]


def _could_be(issue: KnownIssue, evidence: Evidence) -> bool:
    """On some inputs another formula gives the same numbers, and then a pass says nothing about the issue."""
    if not (issue.behaves and issue.behaves.options):
        return False
    return assess(evidence.call, evidence.observed, issue.behaves.applied_to(evidence.standard), stop_early=True).passed


def _has_subnormals(call: Call) -> bool:
    floats = (x for x in (*call.inputs, *(call.grad_outputs or ())) if x is not None and x.is_floating_point())
    return any(
        ((b != 0) & (b.abs() < torch.finfo(b.dtype).tiny)).any() for x in floats for b in x.reshape(-1).split(2**20)
    )


def _notes(assessment: Assessment) -> list[str]:
    notes = []
    for f in assessment.figures.values():
        if f.excused:
            notes.append(
                f"{f.name}: {f.excused} elements differ but are not judged, since the formula itself overflows, "
                "meets Inf - Inf or 0 × Inf, or amplifies rounding beyond any budget there."
            )
        if f.flushed:
            notes.append(f"{f.name}: {f.flushed} subnormal results were flushed to zero.")
    return notes


def _explaining(evidence: Evidence, known: Sequence[KnownIssue]) -> list[KnownIssue]:
    """The one known issue that explains the results, or all of them together."""
    known = [issue for issue in known if all(issue.reaches(figures.name) for figures in evidence.assessment.failing)]
    modelled = [issue for issue in known if issue.behaves and not evidence.observed.faults]
    for issues in [[issue] for issue in modelled] + ([modelled] if len(modelled) > 1 else []):
        standard = reduce(
            lambda s, issue: issue.behaves.applied_to(s) if issue.behaves else s, issues, evidence.standard
        )
        if assess(evidence.call, evidence.observed, standard, stop_early=True).passed:
            return issues
    return [issue for issue in known if issue.behaves is None][:1]


def grades_reached(evidence: Evidence) -> dict[str, str | None]:
    """The best grade of each pass."""
    passes = PASSES if evidence.observed.grads else {"forward": False}
    return {name: _best_grade(evidence, backward) for name, backward in passes.items()}


def _best_grade(evidence: Evidence, backward: bool) -> Grade | None:
    call, standard = evidence.call, evidence.standard
    observed = evidence.observed.of_pass(backward=backward)
    figures = [f for f in evidence.assessment.figures.values() if f.is_gradient == backward]
    required, passed = standard.grade(call, backward=backward), all(f.passed for f in figures)

    def meets(grade: Grade) -> bool:
        if required != "exact" and (grade == required or call.dtype is torch.float32):  # there the two are one
            return passed
        return assess(call, observed, replace(standard, require=grade), stop_early=True).passed

    if passed and (required == "exact" or all(f.max_abs == 0 for f in figures)):
        return "exact"
    if all(f.needs_no_budget for f in figures) or meets("fused"):
        return "fused"
    return "stepwise" if meets("stepwise") else None
