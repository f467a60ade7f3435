"""What a caller asks of the judge."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from npu_kit.cases.case import Case
from npu_kit.judging.known import AllowedDeviation, known_issues
from npu_kit.ops.op import Grade


@dataclass(frozen=True)
class Policy:
    """What a kernel is held to, and how much the judge finds out besides the verdict."""

    require: Grade | None = None
    rounds_operands: bool = False  # of matrix products, to the inputs' 16-bit dtype
    normwise: bool = False  # an error counts against its row's size
    any_dtype: bool = False  # each output is judged in the dtype that the kernel gave it
    scratch: tuple[str, ...] = ()  # outputs, in lower case, that are not judged
    may_be_zero: bool = False  # else outputs that are all zero are no pass
    hf32: bool = False
    deviations: tuple[AllowedDeviation, ...] = ()  # the known issues that cover the case, and the user's allowance
    needs_gradients: bool = False  # without a judged gradient there is no pass
    refusals: tuple[type, ...] = ()  # the case is optional, so these exceptions from the kernel mean `unsupported`
    may_skip_blind_gradients: bool = False  # a real gradient may cancel to nothing. The caller counts it as left out
    sample_seed: int | None = None  # with one, a large call passes if a sample of its rows does

    explains: bool = True  # find the cause of a failure, and the best grade that it reaches
    grades: bool = True  # find the best grade of a pass too
    rules: bool = True  # ask other tools' rules about a pass too
    precs: tuple[float, float] = (1e-4, 1e-3)  # the tolerances of torch_npu's rule

    @classmethod
    def of(cls, case: Case, environment: dict[str, Any], **changes: Any) -> Policy:
        """Return the policy that a case's keywords ask for on a device."""
        op = case.operator
        facts = case.keywords() | environment | {"op": op.name, "strided": case.is_strided, "blocked": case.is_blocked}
        deviations = [issue.deviation(op) for issue in known_issues() if issue.covers(facts)]
        asked: dict[str, Any] = {
            "require": None if case.require == "operands" else case.require,
            "rounds_operands": case.require == "operands",
            "normwise": case.normwise,
            "any_dtype": case.dtypes == "kernel",
            "scratch": case.scratch,
            "may_be_zero": case.may_be_zero,
            "hf32": bool(case.hf32),
            "deviations": (*deviations, *([AllowedDeviation.of(case.allow)] if case.allow else [])),
            # A caller's own tensors ask for gradients by requiring them.
            "needs_gradients": case.backward in ("required", "all")
            or bool(case.backward and op.is_from_call and op.backward_grade),
            "precs": (case.prec, case.prec16),
        }
        return cls(**asked | changes)
