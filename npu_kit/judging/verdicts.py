"""From a call and what came back, to a verdict with its grades and notes."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial, reduce

import torch

from npu_kit.budget.adding import in_sorted_order
from npu_kit.budget.sensitivity import BLIND
from npu_kit.budget.tally import Figures
from npu_kit.cases.allowance import covering
from npu_kit.cases.call import Call, Observed
from npu_kit.dtypes import DTYPES, dtype_name, flush_subnormals
from npu_kit.judging.assessment import Assessment, BudgetSettings, assess
from npu_kit.judging.known import AllowedDeviation
from npu_kit.judging.result import Evidence, Result, Verdict
from npu_kit.ops.op import Grade
from npu_kit.rules import OtherRules

PASSES = {"forward": False, "backward": True}
_QUITE_BLIND = 0.25  # an excuse is there to be wide, but it must not cover just any result
_SORTED_BITS, _SORTED_Z = 4, 5000  # no order of adding explains a failure beyond these


def decide(
    result: Result,
    call: Call,
    observed: Observed,
    standard: BudgetSettings,
    rules: OtherRules,
    excuses: Sequence[AllowedDeviation],
) -> None:
    """Fill in `result`. A numerical failure is left without a cause, for `explain` to find."""
    evidence = Evidence(call, observed, standard, assess(call, observed, standard, rules if rules.always else None))
    if rules.always or not (evidence.assessment.passed or assess(call, observed, standard, rules).passed):
        result.rules = rules.verdicts()
    for note, as_read, habit in _habits(evidence) if not evidence.assessment.passed else ():
        if (again := _if_it_helps(evidence, as_read, habit)) is not None:
            evidence = Evidence(as_read, observed, habit, again)
            result.notes.append(note)
            break
    result.evidence, assessment = evidence, evidence.assessment
    result.figures, result.points = assessment.figures, assessment.points
    result.required = {
        name: standard.grade(call, backward=backward)
        for name, backward in PASSES.items()
        if not backward or observed.grads
    }
    result.time_axis = call.op.time_axis(call.options) if call.op.time_axis else None
    result.notes += observed.notes + _notes_on_dtypes(call, observed, standard)
    if observed.damage:
        result.verdict, result.cause = Verdict.FAIL, f"The kernel {' and '.join(map(str, observed.damage))}."
    elif assessment.passed:
        _unless_blind(result, Verdict.PASS, None, assessment.figures)
        result.known_absent = [e.name for e in excuses if e.name and result.passed and not _could_be(e, evidence)]
    else:
        _excuse(result, evidence, excuses)
    if result.verdict is Verdict.FAIL and assessment.in_doubt and not observed.damage:
        result.verdict = Verdict.INCONCLUSIVE
        result.cause = "The results differ, but the reference takes a decision that rounding could turn either way."
    result.notes += notes_on(result)


def _habits(evidence: Evidence) -> Iterator[tuple[str, Call, BudgetSettings]]:
    """What sound kernels do otherwise than the formula. Each is replayed, so none widens the budget."""
    call, standard = evidence.call, evidence.standard
    if _has_subnormals(call):
        flushing = replace(standard, on_input=lambda x: flush_subnormals(x, x.dtype))
        grads = call.grad_outputs and [g if g is None else flush_subnormals(g, g.dtype) for g in call.grad_outputs]
        # A backward pass that only selects among the upstream gradient does no arithmetic that could flush it.
        for as_read in [replace(call, grad_outputs=grads), *[call] * bool(grads)]:
            yield "The kernel reads subnormal inputs as zero.", as_read, flushing
    if standard.require is None and call.dtype.itemsize == 2:
        for words, options in call.op.sound_variants.items():
            yield f"The kernel {words}. require='fused' refuses that.", call, replace(standard, options=options)
    worst = evidence.assessment.failing[0]
    if call.op.as_written and not call.op.is_one_call and standard.require is None and _torch_rounds_more(evidence):
        note = "torch's own kernels for the reference round between their inner steps, so the kernel may too."
        yield note, call, replace(standard, arithmetic={"rounds_inside": True})
    if call.op.may_sort and not worst.is_gradient and worst.correct_bits > _SORTED_BITS and worst.max_z < _SORTED_Z:
        for key in (torch.clone, torch.neg, torch.abs, lambda x: -x.abs()):
            arithmetic = {"on_sum": partial(in_sorted_order, key=key)}
            yield "The kernel sorts the terms of its sums.", call, replace(standard, arithmetic=arithmetic)


def _torch_rounds_more(evidence: Evidence) -> bool:
    """Whether a 16-bit reference, as torch runs it on the CPU, is itself outside the budget of one rounding an op."""
    call = evidence.call
    if call.dtype.itemsize > 2:
        return False
    with suppress(RuntimeError):  # the CPU lacks the dtype
        own = call.run_plainly(call.op.formula, evidence.observed.grads)
        return not assess(call, own, evidence.standard).figures[evidence.assessment.failing[0].name].passed
    return False


def _if_it_helps(evidence: Evidence, call: Call, habit: BudgetSettings) -> Assessment | None:
    """A habit that explains the outputs holds for the gradients too, be they right or wrong."""
    observed = evidence.observed.of_pass(backward=evidence.assessment.failing[0].is_gradient)
    return assess(call, evidence.observed, habit) if assess(call, observed, habit, stop_early=True).passed else None


def _excuse(result: Result, evidence: Evidence, excuses: Sequence[AllowedDeviation]) -> None:
    """Each failing tensor by the one known issue or allowance that explains it, or by all of them together."""
    result.verdict, judged_by, used = Verdict.FAIL, dict(result.figures), dict[AllowedDeviation, None]()

    @cache
    def under(*chosen: AllowedDeviation) -> Assessment:
        standard = reduce(lambda standard, excuse: excuse.behaves.applied_to(standard), chosen, evidence.standard)
        return assess(evidence.call, evidence.observed, standard)

    for name in (figures.name for figures in evidence.assessment.failing):
        usable = tuple(excuse for excuse in excuses if excuse.reaches(name))
        tried = (chosen for chosen in [*zip(usable), usable] if chosen and under(*chosen).figures[name].passed)
        if (first := next(tried, None)) is None:
            return
        chosen = next((c for c in itertools.chain([first], tried) if not _doubt(under(*c).figures[name])), first)
        judged_by[name], used = under(*chosen).figures[name], used | dict.fromkeys(chosen)
    _unless_blind(result, Verdict.KNOWN, " ".join(excuse.words for excuse in used), judged_by)
    result.known = [excuse.name for excuse in used if excuse.name]
    for name, figures in result.figures.items():
        figures.sensitivity = judged_by[name].sensitivity


def _unless_blind(result: Result, verdict: Verdict, cause: str | None, figures: dict[str, Figures]) -> None:
    """Each tensor stands by itself: a large one that was judged says nothing of a small one that was not."""
    blind = BLIND if verdict is Verdict.PASS else _QUITE_BLIND
    doubts = {name: doubt for name, f in figures.items() if (doubt := _doubt(f, blind))}
    result.verdict, result.cause = result.without_them = verdict, cause
    result.unjudged = list(doubts)
    if doubts:
        opening = "No element failed" if cause is None else f"{cause} No element lies beyond that"
        result.verdict, result.cause = Verdict.INCONCLUSIVE, f"{opening}, but {doubts[result.unjudged[0]]}"


def _doubt(f: Figures, blind: float = _QUITE_BLIND) -> str | None:
    advice = "Try smaller inputs or weights, shorter sums or a wider dtype."
    if f.count and not f.finite:
        return f"every true value of {f.name} is NaN or beyond the dtype, so none of its numbers was judged."
    if 2 * f.judged < f.count:
        return (
            f"only {f.judged / f.count:.0%} of {f.name} could be judged: elsewhere the budget is as large as the "
            f"values, or they are out of range. {advice}"
        )
    if f.wrong_non_finite:
        return (
            f"{f.wrong_non_finite} elements of {f.name} are NaN or Inf for a finite true value, "
            "where the formula overflows too."
        )
    blind = _QUITE_BLIND if f.is_gradient and f.dtype == "bfloat16" else blind  # so far a few layers' rounding goes
    if f.sensitivity is not None and f.sensitivity > blind:
        size = f"{f.sensitivity:.0%}" if f.sensitivity < 10 else "any size"
        return f"the check is blind: {f.name} would have passed with a relative error of {size}. {advice}"
    return None


def _could_be(excuse: AllowedDeviation, evidence: Evidence) -> bool:
    """On some inputs another formula gives the same numbers, and then a pass says nothing about the issue."""
    standard = excuse.behaves.applied_to(evidence.standard)
    return bool(excuse.behaves.options) and assess(evidence.call, evidence.observed, standard, stop_early=True).passed


def _has_subnormals(call: Call) -> bool:
    floats = (x for x in (*call.inputs, *(call.grad_outputs or ())) if x is not None and x.dtype in DTYPES.values())
    return any(
        ((b != 0) & (b.abs() < torch.finfo(b.dtype).tiny)).any() for x in floats for b in x.reshape(-1).split(2**20)
    )


def _notes_on_dtypes(call: Call, observed: Observed, standard: BudgetSettings) -> list[str]:
    notes = []
    if standard.hf32 and call.dtype is torch.float32:
        notes.append("Reduced matmul operands (HF32, TF32) are switched on, and the budget allows for them.")
    if standard.autocast:
        notes.append(
            f"Under autocast the kernel computes in {dtype_name(standard.autocast)}, and is held to the stepwise grade "
            "of that dtype. Call check outside autocast to hold it to the inputs' own."
        )
    elif standard.require is None and any(map(call.is_widened_loss, call.op.output_names, observed.outputs)):
        notes.append(f"The loss is float32, and is held to {dtype_name(call.dtype)}. require= holds it to float32.")
    return notes


def notes_on(result: Result) -> list[str]:
    """Those of a result's notes that come from its figures."""
    notes = []
    for f in result.figures.values():
        counted = {
            "elements differ but are not judged, since the formula itself overflows, meets Inf - Inf or 0 × Inf, or "
            "amplifies rounding beyond any budget there": f.excused,
            "subnormal results were flushed to zero": f.flushed,
            "values break a tie otherwise than torch does. For indices, require='exact' refuses that": f.other_choices,
        }
        notes += [f"{f.name}: {count} {words}." for words, count in counted.items() if count]
        if f.resolution is not None and f.resolution > 1e-30:
            notes.append(f"{f.name} cancels to nearly nothing. An absolute error of {f.resolution:.1g} would be seen.")
    if result.verdict is Verdict.FAIL and (bounds := covering(Assessment(result.figures).failing)):
        each = " or ".join(f'allow={{"{key}": {bound:g}, "why": ...}}' for key, bound in bounds.items())
        notes.append(f"If these errors are deliberate, {each} would cover them.")
    return notes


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

    if standard.options or standard.autocast:  # it is known to round on the way
        return "stepwise" if passed else None
    if passed and (required == "exact" or all(f.max_abs == 0 for f in figures)):
        return "exact"
    if all(f.needs_no_budget for f in figures) or meets("fused"):
        return "fused"
    return "stepwise" if meets("stepwise") else None
