"""A call that really ran, in the catalogue's terms and on the CPU."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from npu_kit.capture.screening import screened
from npu_kit.cases.call import Call, Observed
from npu_kit.devices import find_backend
from npu_kit.dtypes import dtype_name
from npu_kit.judging.checking import check, judge
from npu_kit.judging.result import Result, Verdict

UNKNOWN_DEVICE = {"device": "unknown", "emulated": False, "chip": "unknown", "versions": {}, "switches": {}}

_SPLIT = "Unless x is contiguous, torch rounds the product before it adds the bias."


@dataclass
class Recorded:
    op: str
    options: dict[str, Any]
    inputs: list[Any]  # tensors, with None for an absent one
    outputs: list[Any]  # empty if the kernel returned nothing that can be judged
    grad_outputs: list[Any] | None = None
    grad_inputs: list[Any] | None = None
    environment: dict[str, Any] = field(default_factory=UNKNOWN_DEVICE.copy)
    variant: str = "torch"  # or the name of torch_npu's fused op
    hf32: bool = False
    require: str | None = None
    is_split: bool = False  # torch ran it as two kernels, so it cannot be better than stepwise
    notes: list[str] = field(default_factory=list)
    imposed: tuple[Verdict, str] | None = None  # a verdict and cause that the numbers do not show, such as an error
    unjudged: Tensor | None = None  # rows of the first output that have no defined result

    def result(self, verdict: Verdict, cause: str) -> Result:
        """One without figures."""
        x = self.inputs[0]
        case = {"op": self.op, "dtype": dtype_name(x.dtype), "shape": list(x.shape), **self.options}
        return Result(case, self.environment, verdict, cause, list(self.notes))

    def judge(self) -> Result:
        if self.imposed and not self.outputs:
            return self.result(*self.imposed)
        call = Call.of(self.op, self.inputs, self.options)
        if mismatch := Observed(self.outputs, self.grad_inputs).mismatch(call):
            return self.result(Verdict.FAIL, f"The kernel's results do not fit: {mismatch}.")
        result = self.judge_whole() if (quick := screened(self)) is None else quick
        result.notes += self.notes + [_SPLIT] * self.is_split
        if self.imposed and (result.passed or self.imposed[0] is Verdict.FAIL):
            result.verdict, result.cause = self.imposed
        return result

    def judge_whole(self) -> Result:
        """By the numbers alone, and with no short cut."""
        has_variants = self.environment["device"].startswith(("npu", "emu")) or self.variant != "torch"
        return judge(
            self.op,
            self.inputs,
            self.outputs,
            self.grad_outputs,
            self.grad_inputs,
            environment=self.environment,
            variant=self.variant if has_variants else None,
            hf32=self.hf32 or None,
            require=self.require or ("stepwise" if self.is_split else None),
            **self.options,
        )

    def replay(self, device: str) -> tuple[Result, Recorded]:
        """Run the same inputs on `device`. Returns the verdict, and the call with that device's results."""
        backend = find_backend(device)
        variants = backend.variants(self.op)
        variant = self.variant if self.variant in variants else variants[0]
        result = check(
            self.op,
            inputs=self.inputs,
            grad_outputs=self.grad_outputs,
            device=device,
            variant=variant if len(variants) > 1 else None,
            require=self.require,
            **self.options,
        )
        observed = result.evidence.observed if result.evidence else Observed([])
        by_numbers = observed.outputs and not observed.damage and result.verdict is not Verdict.INCONCLUSIVE
        return result, replace(
            self,
            outputs=list(observed.outputs),
            grad_inputs=list(observed.grads) if observed.grads else None,
            environment=result.environment,
            variant=variant,
            hf32=backend.hf32(self.op),
            is_split=False,
            notes=[],
            imposed=None if by_numbers else (result.verdict, result.cause or ""),
        )
