"""Say in one sentence why a kernel fails, from the evidence alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npu_kit.assessment import assess, problem_of
from npu_kit.audit import patterns
from npu_kit.audit.suspects import Suspect, suspects, wrong_points
from npu_kit.budget.reference import PIECE, boxes, cropped, plan
from npu_kit.call import Observed
from npu_kit.result import Evidence


def explain(failures: Sequence[Evidence], conditions: Sequence[str] = (), *, may_be_noise: bool = True) -> str:
    """The first failure is explained, and the others choose between its explanations.

    `conditions` are what the caller saw to matter, such as "with out=". It may also know that rounding is no cause.
    """
    first = failures[0]
    backward = first.assessment.failing[0].is_gradient
    alike = [e for e in failures if e.assessment.failing[0].is_gradient == backward]
    place = patterns.common_place(alike)
    counts = [e.assessment.failing[0].count for e in alike]
    enough = sum(counts) > 3 or not np.isfinite(wrong_points(first)[0].got).all()  # a wide budget fits any one number
    found = _best_suspect([_piece_of(e) for e in alike], may_be_noise=may_be_noise and enough and not place)
    throughout = [e for e in alike if 2 * e.assessment.failing[0].failed > e.assessment.failing[0].count > 2]
    if place and throughout and not found:  # a small case may lie wholly in the part that is wrong
        found = _best_suspect(throughout, may_be_noise=False)
    where = [place or (None if found else next(filter(None, map(patterns.inputs, alike)), None))]
    conditions = [
        words for words in conditions if not (place and "beyond a size" in place and "beyond a size" in words)
    ]
    where += [f"only {' and '.join(conditions)}" if conditions else None]
    pattern = ", and ".join(filter(None, where))
    if not found:
        opening = "Only the backward pass is wrong: " if backward else "The output "
        return f"{opening}{patterns.symptom(first)}{', ' if pattern else ''}{pattern}; no tested explanation fits."
    subject = "Only the gradient is wrong: in the backward pass the kernel" if backward else "The kernel"
    return f"{subject} {found.claim}{'; it fails ' if pattern else ''}{pattern}."


def _best_suspect(failures: list[Evidence], *, may_be_noise: bool) -> Suspect | None:
    """Of those that fit the first failure, the one that is refuted least. A loose one is a last resort."""
    best, fewest = None, (len(failures) + 1) // 2
    for suspect in suspects(failures[0]):
        if (suspect.loose and best) or (suspect.noise and not may_be_noise):
            continue
        if (fit := suspect.fits(failures[0])) is False:
            continue
        fits = [fit, *map(suspect.fits, failures[1:])]
        if True not in fits:
            continue
        if False not in fits:
            return suspect
        if fits.count(False) < fewest and (not suspect.loose or 4 * fits.count(False) < len(fits)):
            best, fewest = suspect, fits.count(False)
    return best


def _piece_of(evidence: Evidence) -> Evidence:
    """Rivals are tested on the independent rows around the worst element, however large the call."""
    call, observed, figures = evidence.call, evidence.observed, evidence.assessment.failing[0]
    problem = problem_of(call, evidence.standard, backward=figures.is_gradient)
    if problem.work <= PIECE:
        return evidence
    cut, points = plan(problem), wrong_points(evidence)[0]
    worst = points.index[points.z.argmax()]
    position = [*call.op.output_names, *(f"grad {name}" for name in call.names)].index(figures.name)
    if cut.summed or position - len(call.output_shapes) in cut.shared:  # a sum over all the pieces
        return evidence
    of_inputs, of_outputs = next(
        (ins, outs)
        for ins, outs in boxes(problem, cut)
        if all(side.start <= at < side.stop for side, at in zip((outs + ins)[position], worst, strict=True))
    )

    call = replace(
        call,
        inputs=cropped(problem.inputs, of_inputs),
        options=dict(call.op.separable(call.inputs, call.options)[1]),
        grad_outputs=problem.grad_outputs and cropped(problem.grad_outputs, of_outputs),
    )
    grads = [None if at in cut.shared else grad for at, grad in enumerate(observed.grads or ())]
    observed = Observed(cropped(observed.outputs, of_outputs), cropped(grads, of_inputs) if call.grad_outputs else None)
    assessment = assess(call, observed, evidence.standard)
    return evidence if assessment.passed else Evidence(call, observed, evidence.standard, assessment)
