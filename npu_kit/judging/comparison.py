"""Compare a call's results with their budget. This gathers the facts about the numbers, and gives no verdict."""

from dataclasses import dataclass, field, replace

from npu_kit.budget.estimate import Z_LIMIT
from npu_kit.budget.matrix_unit import MatrixUnits
from npu_kit.core.records import Call, Observed
from npu_kit.core.sampling import samples_of
from npu_kit.judging.assessment import Assessment, BudgetSettings, Evidence, assess, screened
from npu_kit.judging.blindness import doubts_about, sensitivity_of, sharpened
from npu_kit.judging.cards import units_on
from npu_kit.judging.grades import grades_required
from npu_kit.judging.known import UNKNOWN_CARD, AllowedDeviation
from npu_kit.judging.memory import ensure_judging_fits, fits_whole
from npu_kit.judging.notes import notes_on_dtypes
from npu_kit.judging.policy import Policy
from npu_kit.judging.tolerated import absent_issues, under_deviations, under_sound_variant
from npu_kit.rules import OtherRules


@dataclass(frozen=True)
class Comparison:
    evidence: Evidence
    is_within: bool  # every tensor is within its budget, or within that of the `deviations`
    deviations: list[AllowedDeviation]  # those that were needed
    doubts: dict[str, str]  # by tensor: why too little of it was judged
    required: dict[str, str]  # the grade of each pass that was compared
    rules: dict[str, str]
    notes: list[str]
    known_absent: list[str]
    variation: str | None = None  # says how the runs of one call differ, if they do
    sampled: dict[str, float] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        """The worst comparison has the lowest."""
        return self.is_within, not self.doubts, not self.deviations


def compare(call: Call, observed: Observed, policy: Policy) -> Comparison:
    """Compare the results with their budget. Of several runs, the worst counts."""
    observed = observed.without([at for at, name in enumerate(call.op.output_names) if name.lower() in policy.scratch])
    comparison = _on_samples(call, observed, policy) or _of_one_run(call, observed, policy)
    for other in observed.other_results:
        if comparison.is_within:
            comparison = min(comparison, _of_one_run(call, other, policy), key=lambda each: each.rank)
    if others := len(observed.other_results):
        variation = f"{observed.runs} runs of the same call gave {others + 1} different results"
        comparison = replace(comparison, variation=variation)
    return _without_blind_gradients(comparison) if policy.may_skip_blind_gradients else comparison


def _of_one_run(call: Call, observed: Observed, policy: Policy) -> Comparison:
    ensure_judging_fits(call)
    has_float64 = not (policy.require or observed.environment["device"].startswith(("npu", "emu", "mps")))
    settings = BudgetSettings(
        policy.require,
        policy.hf32,
        observed.autocast,
        policy.rounds_operands,
        policy.normwise,
        call.op.float64_steps() if has_float64 else None,
        (units := units_on(observed.environment)) or MatrixUnits(),
    )
    evidence, rules = _assessed(call, observed, settings, policy)
    if _is_close_in_a_sum(evidence) and fits_whole(call):
        evidence, rules = _assessed(call, observed, settings := replace(settings, whole=True), policy)
    notes = notes_on_dtypes(call, observed, settings)
    if not evidence.assessment.passed and (variant := under_sound_variant(evidence)):
        notes, evidence = [variant[0], *notes], variant[1]
    evidence = sharpened(evidence) if evidence.assessment.passed else evidence
    if (has_failed := not evidence.assessment.passed) and not policy.rules:
        assess(call, observed, settings, rules)
    may_have_bias = units is None and evidence.assessment.longest_product > 0
    figures, deviations = under_deviations(evidence, [*policy.deviations, *[UNKNOWN_CARD] * may_have_bias])
    is_within, formats = all(each.passed for each in figures.values()), evidence.assessment.formats
    doubts = doubts_about(Assessment(figures, formats=formats), is_widened=bool(deviations)) if is_within else {}
    for name, own in evidence.assessment.figures.items():
        own.sensitivity = figures[name].sensitivity if has_failed else sensitivity_of(own, formats)
    return Comparison(
        evidence,
        is_within,
        deviations,
        doubts=doubts,
        required=grades_required(call, observed, settings),
        rules=rules.verdicts() if policy.rules or has_failed else {},
        notes=notes,
        known_absent=absent_issues(evidence, policy.deviations) if evidence.assessment.passed else [],
    )


def _assessed(call: Call, observed: Observed, settings: BudgetSettings, policy: Policy) -> tuple[Evidence, OtherRules]:
    """Assess a call, by the screen if that can pass it. Other tools' rules look on if the policy asks for them."""
    rules = OtherRules(*policy.precs, op=call.op.name)
    if not (assessment := screened(call, observed, settings, rules if policy.rules else None)):
        rules = OtherRules(*policy.precs, op=call.op.name)
        assessment = assess(call, observed, settings, rules if policy.rules else None)
    return Evidence(call, observed, settings, assessment), rules


def _is_close_in_a_sum(evidence: Evidence) -> bool:
    """Return whether a user's reference fails only where its pieces were added up, and not by far.

    The budget of such a sum does not see how the errors of one long accumulator grow. That of the whole call does.
    """
    found = evidence.assessment
    open_ones = [f for f in found.figures.values() if not f.passed or f.unvouched]
    is_close = all(f.max_z < Z_LIMIT * found.summed.get(f.name, 0) for f in open_ones)
    return bool(open_ones) and is_close and evidence.call.op.arithmetic.as_written


def _on_samples(call: Call, observed: Observed, policy: Policy) -> Comparison | None:
    """Compare samples of a large call. Return None if there are none, or if one fails.

    A failure is settled on the whole call, so that its cause can name the rows.
    """
    parts: list[Comparison] = []
    for sample in () if policy.sample_seed is None else samples_of(call, observed, policy.sample_seed):
        parts.append(_of_one_run(*sample, replace(policy, rules=False)))
        if not parts[-1].is_within:
            return None
    if not parts:
        return None
    worst, tensors = (
        min(parts, key=lambda part: part.rank),
        dict(zip(call.result_names, observed.results, strict=False)),
    )
    homes = {name: p.evidence.assessment for name in tensors for p in parts if name in p.evidence.assessment.figures}
    joined = Assessment(
        {n: home.figures[n] for n, home in homes.items()}, {n: home.points[n] for n, home in homes.items()}
    )
    sampled = {name: figures.count / tensors[name].numel() for name, figures in joined.figures.items()}
    shares = ", ".join(f"{100 * s:.2g}% of {name}" if s < 0.995 else f"all {name}" for name, s in sampled.items())
    return replace(
        worst,
        evidence=replace(worst.evidence, assessment=joined),
        deviations=list(dict.fromkeys(deviation for part in parts for deviation in part.deviations)),
        doubts={name: doubt for part in parts for name, doubt in part.doubts.items()},
        required=grades_required(call, observed, worst.evidence.settings),
        notes=[*worst.notes, f"Judged on sampled rows, the first and last included: {shares}."],
        sampled=sampled,
    )


def _without_blind_gradients(comparison: Comparison) -> Comparison:
    """Leave out the tensors that are in doubt, if all of them are gradients."""
    whole, names = comparison.evidence.assessment, list(comparison.doubts)
    if not names or not all(whole.figures[name].is_gradient for name in names):
        return comparison
    kept = [name for name in whole.figures if name not in names]
    rest = Assessment({name: whole.figures[name] for name in kept}, {name: whole.points[name] for name in kept})
    return replace(
        comparison,
        evidence=replace(comparison.evidence, assessment=rest),
        doubts={},
        notes=[*comparison.notes, f"Left out, since too little of it could be judged: {' and '.join(names)}."],
        left_out=names,
    )
