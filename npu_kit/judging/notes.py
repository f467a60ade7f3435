"""The notes of a result. They explain it, and never hold what should have changed the verdict."""

import torch

from npu_kit.budget.tally import Figures
from npu_kit.cases.allowance import covering
from npu_kit.core.records import Call, Observed
from npu_kit.dtypes import dtype_name
from npu_kit.judging.assessment import Assessment, BudgetSettings
from npu_kit.judging.result import Verdict


def notes_on_dtypes(call: Call, observed: Observed, settings: BudgetSettings) -> list[str]:
    """Return the notes that say where the budget is that of a narrower dtype."""
    notes = []
    if settings.hf32 and call.dtype is torch.float32:
        notes.append("Reduced matmul operands (HF32, TF32) are switched on, and the budget allows for them.")
    if settings.autocast:
        notes.append(
            f"Under autocast the kernel computes in {dtype_name(settings.autocast)}, and is held to the stepwise grade "
            "of that dtype. Call check outside autocast to hold it to the inputs' own."
        )
    elif settings.require is None and any(map(call.is_widened_loss, call.op.output_names, observed.outputs)):
        notes.append(f"The loss is float32, and is held to {dtype_name(call.dtype)}. require= holds it to float32.")
    return notes


def notes_on(figures: dict[str, Figures], verdict: Verdict) -> list[str]:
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
        if f.resolution is not None and f.resolution > 1e-30:
            notes.append(f"{f.name} cancels to nearly nothing. An absolute error of {f.resolution:.1g} would be seen.")
    if verdict is Verdict.FAIL and (bounds := covering(Assessment(figures).failing)):
        each = " or ".join(f'allow={{"{key}": {bound:g}, "why": ...}}' for key, bound in bounds.items())
        notes.append(f"If these errors are deliberate, {each} would cover them.")
    return notes
