"""Crop the evidence of a failure, so that many explanations and second chances can be tested on it quickly."""

from dataclasses import replace

from npu_kit.budget.reference import PIECE
from npu_kit.core.slicing import Cut, cuts_of, separable, shapes_of, take
from npu_kit.judging.assessment import Evidence, assess


def piece_of(evidence: Evidence) -> Evidence:
    """Return the evidence around the worst element, of about one piece in size."""
    for _ in evidence.assessment.failing[0].shape:
        call, points = evidence.call, evidence.assessment.points[evidence.assessment.failing[0].name]
        if (work := call.op.work(call.inputs, call.options)) <= PIECE:
            break
        shape, worst = evidence.assessment.failing[0].shape, points.index[points.z.argmax()].tolist()
        starts = [min(at, length - 1 - length * PIECE // work) for at, length in zip(worst, shape, strict=True)]
        sides = [slice(start, start + 1 + length * PIECE // work) for start, length in zip(starts, shape, strict=True)]
        evidence = _cropped(evidence, sides, only_longest=True)
    return evidence


def where_it_fails(evidence: Evidence) -> Evidence:
    """Return the evidence within the box that holds the failed elements."""
    figures = evidence.assessment.failing[0]
    sides = [slice(first, last + 1) for first, last in zip(figures.failed_from, figures.failed_to, strict=True)]
    return piece_of(_cropped(evidence, sides) if sides else evidence)


def _cropped(evidence: Evidence, sides: list[slice], *, only_longest: bool = False) -> Evidence:
    """Crop to `sides` of the first tensor that fails. An axis along which the op couples elements stays whole."""
    call, figures = separable(evidence.call), evidence.assessment.failing[0]
    axes = [axis for axis in call.op.axes(call.inputs, call.options) if None not in axis.outputs]
    rows, position = dict[Cut, slice](), call.result_names.index(figures.name)
    for cut in sorted(cuts_of(axes, shapes_of(call.output_shapes, call.inputs)), key=lambda cut: -cut.slices):
        if (at := cut.places[position]) is not None and not (rows and only_longest):
            unit = figures.shape[at] // cut.slices
            rows[cut] = slice(sides[at].start // unit, -(-sides[at].stop // unit))
    if not rows:
        return evidence
    observed = evidence.observed if figures.is_gradient else replace(evidence.observed, grads=None)
    call, observed = take(call, replace(observed, other_results=()), rows)
    assessment = assess(call, observed, evidence.settings)
    return evidence if assessment.passed else Evidence(call, observed, evidence.settings, assessment)
