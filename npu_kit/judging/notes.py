"""The notes of a result. They explain it, and never hold what should have changed the verdict."""

import torch
from torch import Tensor

from npu_kit.budget.tally import Figures
from npu_kit.cases.allowance import covering
from npu_kit.core.records import Call, Observed
from npu_kit.dtypes import dtype_name
from npu_kit.judging.assessment import Assessment, BudgetSettings, Evidence


def notes_on_dtypes(call: Call, observed: Observed, settings: BudgetSettings) -> list[str]:
    """Return the notes that say where the budget is that of a narrower dtype."""
    notes = []
    if settings.hf32 and call.dtype is torch.float32:
        notes.append("Reduced matmul operands (HF32, TF32) are switched on, and the budget allows for them.")
    if call.op.float64_steps() and not settings.float64:
        notes.append("float64 is held to the accuracy of float32, as the device or require= asks.")
    if settings.autocast:
        notes.append(
            f"Under autocast the kernel computes in {dtype_name(settings.autocast)}, and is held to the stepwise grade "
            "of that dtype. Call check outside autocast to hold it to the inputs' own."
        )
    elif settings.require is None and any(map(call.is_widened_loss, call.op.output_names, observed.outputs)):
        notes.append(f"The loss is float32, and is held to {dtype_name(call.dtype)}. require= holds it to float32.")
    return notes


def notes_on(figures: dict[str, Figures]) -> list[str]:
    """Return the notes that come from a result's figures."""
    notes = []
    for f in figures.values():
        counted = {
            "elements differ where the formula itself overflows, is undefined or makes a choice. They are held to the "
            "other values that it could give": f.excused,
            "subnormal results were flushed to zero": f.flushed,
            "values break a tie otherwise than torch does. For indices, require='exact' refuses that": f.other_choices,
        }
        notes += [f"{f.name}: {count} {words}." for words, count in counted.items() if count]
        if f.screened:
            notes.append(
                f"{f.name}: {f.screened / f.count:.0%} of the elements are rounded so well that they pass under any "
                "budget. The statistics, the plots and the other tools' rules come from the rest."
            )
        if f.resolution is not None and f.resolution > 1e-30:
            notes.append(f"{f.name} cancels to nearly nothing. An absolute error of {f.resolution:.1g} would be seen.")
    return notes


def notes_on_allowance(assessment: Assessment) -> list[str]:
    """Return a note with the allowance that would cover a failure, if the errors are small enough to be meant."""
    bounds = covering(assessment.failing, assessment.points)
    each = " or ".join(f'allow={{"{key}": {bound:g}, "why": ...}}' for key, bound in bounds.items())
    return [f"If these errors are deliberate, {each} would cover them."] * bool(bounds)


def notes_on_zeros(call: Call) -> list[str]:
    """Return a note if an argument is all zero."""
    zeros = [name for name, x in zip(call.names, call.inputs, strict=True) if _is_float(x) and _is_zero(x)]
    listed = ", ".join(zeros[:3]) + ", ..." * (len(zeros) > 3)
    return [f"Every value of {listed} is zero, so a fault in how the kernel uses it may not show."] * bool(zeros)


def is_zero_by_accident(evidence: Evidence) -> bool:
    """Return whether every floating-point output is zero, though an input is not."""
    outputs = list(filter(_is_float, evidence.observed.outputs))
    inputs = (x for x in evidence.call.inputs if x is not None)
    return bool(outputs) and all(map(_is_zero, outputs)) and not all(map(_is_zero, inputs))


def _is_float(x: Tensor | None) -> bool:
    return x is not None and x.is_floating_point() and x.numel() > 0


def _is_zero(x: Tensor) -> bool:
    return not (x.numel() and x[(0,) * x.dim()].item()) and not (x.float() if x.itemsize == 1 else x).count_nonzero()
