"""Cut the evidence of a failure down, along the axes on which the op's results are independent."""

from dataclasses import replace

from npu_kit.budget.reference import PIECE, cropped
from npu_kit.cases.call import Observed
from npu_kit.judging.assessment import assess
from npu_kit.judging.causes.fitting import wrong_points
from npu_kit.judging.result import Evidence


def piece_of(evidence: Evidence) -> Evidence:
    """Around the worst element, and small enough to test many rivals on."""
    for _ in evidence.assessment.failing[0].shape:
        call, points = evidence.call, wrong_points(evidence)[0]
        if (work := call.op.work(call.inputs, call.options)) <= PIECE:
            break
        shape, worst = evidence.assessment.failing[0].shape, points.index[points.z.argmax()].tolist()
        starts = [min(at, length - 1 - length * PIECE // work) for at, length in zip(worst, shape, strict=True)]
        sides = [slice(start, start + 1 + length * PIECE // work) for start, length in zip(starts, shape, strict=True)]
        evidence = _cropped(evidence, sides, only_longest=True)
    return evidence


def where_it_fails(evidence: Evidence) -> Evidence:
    figures = evidence.assessment.failing[0]
    sides = [slice(first, last + 1) for first, last in zip(figures.failed_from, figures.failed_to, strict=True)]
    return piece_of(_cropped(evidence, sides) if sides else evidence)


def _cropped(evidence: Evidence, sides: list[slice], *, only_longest: bool = False) -> Evidence:
    """`sides` are in the first tensor that fails. An axis along which the op couples elements stays whole."""
    call, observed, figures = evidence.call, evidence.observed, evidence.assessment.failing[0]
    inputs, options = call.op.separable(call.inputs, call.options)
    shapes = [*call.output_shapes, *(() if x is None else x.shape for x in inputs)]
    position = [*call.op.output_names, *(f"grad {name}" for name in call.names)].index(figures.name)
    cuts = []
    for axis in call.op.axes(inputs, options):
        places = (*axis.outputs, *axis.inputs)
        lengths = [1 if at is None or not shape else shape[at] for at, shape in zip(places, shapes, strict=True)]
        own = places[position]
        if own is not None and None not in axis.outputs and set(lengths) <= {1, lengths[position]}:
            cuts.append(
                (lengths[position], sides[own], [at if n > 1 else None for at, n in zip(places, lengths, strict=True)])
            )
    boxes = [[slice(None)] * len(shape) for shape in shapes]
    grads, outputs = list(observed.grads or [None] * len(inputs)), len(call.output_shapes)
    for _, side, cut_at in sorted(cuts, key=lambda cut: -cut[0])[: 1 if only_longest else None]:
        for tensor, at in enumerate(cut_at):
            if at is not None:
                boxes[tensor][at] = side
            elif tensor >= outputs and any(place is not None for place in cut_at):
                grads[tensor - outputs] = None  # it is a sum over all the slices
    of_outputs, of_inputs = [tuple(box) for box in boxes[:outputs]], [tuple(box) for box in boxes[outputs:]]
    upstream = call.grad_outputs and cropped(call.grad_outputs, of_outputs)
    call = replace(call, inputs=cropped(inputs, of_inputs), options=dict(options), grad_outputs=upstream)
    observed = Observed(
        cropped(observed.outputs, of_outputs), cropped(grads, of_inputs) if figures.is_gradient else None
    )
    assessment = assess(call, observed, evidence.standard) if cuts else evidence.assessment
    return Evidence(call, observed, evidence.standard, assessment) if cuts and not assessment.passed else evidence
