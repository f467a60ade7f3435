"""A short cut for the gradient of a large 16-bit weight, which is most of what there is to judge in a model.

Nearly all of its rows are the truth, correctly rounded. No budget can fail those, and finding them takes one product.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.reference import PIECE
from npu_kit.budget.score import ULP_FLOOR
from npu_kit.judging.result import Result, Verdict

LARGE = 2**19  # elements of the weight
_ALWAYS = 16  # rows at each end are judged anyway, so that there are figures to show


def screened(call: Any) -> Result | None:
    """For a `Recorded`. None if the short cut does not apply, or if it cannot clear the weight's gradient."""
    if call.op != "linear" or not call.grad_inputs or not call.grad_outputs:
        return None
    (x, weight, bias), (grad_y,), (grad_x, grad_weight, grad_bias) = call.inputs, call.grad_outputs, call.grad_inputs
    if grad_weight is None or weight.element_size() != 2 or weight.numel() < LARGE:
        return None
    rows = _doubtful_rows(x, grad_y, grad_weight)
    if 2 * len(rows) > len(weight):
        return None
    part = replace(
        call,
        inputs=[x, weight[rows], None if bias is None else bias[rows]],
        outputs=[call.outputs[0][..., rows]],
        grad_outputs=[grad_y[..., rows]],
        grad_inputs=[None, grad_weight[rows], None],
    ).judge_whole()
    if part.verdict is not Verdict.PASS:
        return None
    others = None if grad_x is None and grad_bias is None else [grad_x, None, grad_bias]
    result = replace(call, grad_inputs=others).judge_whole()
    result.figures["grad weight"] = part.figures["grad weight"]
    result.required, result.reached = part.required | result.required, part.reached | result.reached
    result.notes.append(f"grad weight: the figures are of {len(rows)} rows. All the others are correctly rounded.")
    return result


def _doubtful_rows(x: Tensor, grad_y: Tensor, grad_weight: Tensor) -> Tensor:
    """The rows of a linear's `grad_weight` that hold anything but a correct rounding of the truth."""
    x, grad_y = x.reshape(-1, x.shape[-1]).double(), grad_y.reshape(-1, len(grad_weight))
    near = torch.finfo(grad_weight.dtype).eps * ULP_FLOOR / 2  # this close to a tie, z is below 1 either way
    step, doubtful = max(1, PIECE // x.shape[1]), []
    for got, upstream in zip(grad_weight.split(step), grad_y.split(step, 1), strict=True):
        want = upstream.T.double() @ x
        smaller, larger = ((want * (1 + side)).to(got.dtype) for side in (-near, near))
        doubtful.append(((got != smaller) & (got != larger)).any(1))
    rows = torch.cat(doubtful)
    rows[:_ALWAYS] = rows[-_ALWAYS:] = True
    return rows.nonzero().flatten()
