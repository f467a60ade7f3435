"""What the tests of the core share."""

import torch

from npu_kit.budget.reference import PIECE
from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case
from npu_kit.core.pieces import parts, plan
from npu_kit.judging.assessment import BudgetSettings, problem_of

DTYPES = ("float32", "float16", "bfloat16")


def drawn(op, **keywords):
    return drawn_call(Case.parse(op, **keywords))


def truth_of(call, *, piece=PIECE, require=None):
    """The true values and their variances: the outputs, then each input's gradient (None where it has none)."""
    problem = problem_of(call, BudgetSettings(require), backward=call.grad_outputs is not None)
    shapes = [*call.output_shapes, *(() if x is None else x.shape for x in call.inputs)]
    values, variances = [None] * len(shapes), [None] * len(shapes)
    for part in parts(problem, plan(problem, piece)):
        if values[part.position] is None:
            values[part.position] = torch.full(tuple(shapes[part.position]), 12345.0, dtype=torch.float64)
            variances[part.position] = torch.zeros_like(values[part.position])
        values[part.position][part.box] = part.estimate.value.double()
        if part.estimate.variance is not None:
            variances[part.position][part.box] = part.estimate.variance
    return values, variances


def is_cut(call, piece):
    return bool(plan(problem_of(call, BudgetSettings(), backward=False), piece).steps)


def as_list(returned):
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def run(kernel, call, dtype=None):
    """A kernel's outputs and gradients, optionally on inputs of another floating-point type."""
    floating = [x is not None and x.is_floating_point() for x in call.inputs]
    inputs = [
        x.to(dtype or x.dtype, copy=True).requires_grad_(bool(call.grad_outputs)) if is_float else x
        for x, is_float in zip(call.inputs, floating, strict=True)
    ]
    outputs = as_list(kernel(*inputs, **call.options))
    if call.grad_outputs:
        sum(
            (y * g.to(y.dtype)).sum() for g, y in zip(call.grad_outputs, outputs, strict=True) if y.requires_grad
        ).backward()
    return [y.detach() for y in outputs], [x.grad if f else None for x, f in zip(inputs, floating, strict=True)]
