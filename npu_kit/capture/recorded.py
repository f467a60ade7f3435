"""A call that really ran, as an op and its tensors on the CPU."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from npu_kit.backends import find_backend
from npu_kit.cases.call import Call, Observed
from npu_kit.cases.case import Case
from npu_kit.devices.launch import Launch
from npu_kit.dtypes import DTYPES, dtype_name
from npu_kit.errors import BadInput, Unsupported
from npu_kit.judging.checking import judge_observed, kernel_for, run_case
from npu_kit.judging.result import Result, Verdict
from npu_kit.judging.rows import judged_on_samples
from npu_kit.ops import Op

UNKNOWN_DEVICE = {"device": "unknown", "emulated": False, "chip": "unknown", "versions": {}, "switches": {}}

_IN_FULL = 2**14  # elements. A larger call that passes is spared the search for its best grade, and other rules
_SPLIT = "Unless x is contiguous, torch rounds the product before it adds the bias."


@dataclass
class Recorded:
    op: Any  # the name of a catalogue op; or an `Op`, for an ATen call or a registered reference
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
    autocast: torch.dtype | None = None  # around a call with a registered reference

    @property
    def name(self) -> str:
        return self.op.name if isinstance(self.op, Op) else self.op

    @property
    def call(self) -> Call:
        if isinstance(self.op, Op):
            return Call(self.op, self.inputs, {}, self.grad_outputs)
        return Call.of(self.op, self.inputs, self.options, self.grad_outputs)

    def made_on(self, device: torch.device) -> Recorded:
        try:
            backend = find_backend(str(device))
        except BadInput:
            self.environment = UNKNOWN_DEVICE | {"device": str(device)}
            return self
        backend.ensure_running()
        self.environment = backend.environment()
        self.hf32 = backend.hf32(self.name)
        return self

    def result(self, verdict: Verdict, cause: str) -> Result:
        """One without figures."""
        x = self.inputs[0]
        case = {"op": self.name, "dtype": dtype_name(x.dtype), "shape": list(x.shape), **self.options}
        return Result(case, self.environment, verdict, cause, list(self.notes))

    def _case(self, call: Call, **keywords: Any) -> Case:
        first = call.inputs[0]
        dtype = dtype_name(first.dtype if first.dtype in DTYPES.values() else call.dtype)
        backward = call.grad_outputs is not None
        return Case.parse_for_tensors(
            self.op, shape=first.shape, dtype=dtype, backward=backward, **keywords, **self.options
        )

    def judge(self, seed: int | None = None) -> Result:
        """With a `seed`, a large call passes if a sample of its rows does."""
        if self.imposed and not self.outputs:
            return self.result(*self.imposed)
        call, observed = self.call, Observed(self.outputs, self.grad_inputs, autocast=self.autocast)
        if mismatch := observed.mismatch(call):
            return self.result(Verdict.FAIL, f"The kernel's results do not fit: {mismatch}.")
        has_variants = self.environment["device"].startswith(("npu", "emu")) or self.variant != "torch"
        case = self._case(
            call,
            variant=self.variant if has_variants else None,
            hf32=self.hf32 or None,
            require=self.require or ("stepwise" if self.is_split else None),
        )
        result = None if seed is None else judged_on_samples(case, call, observed, self.environment, seed)
        if result is None:
            in_full = not call.op.as_written and (seed is None or call.inputs[0].numel() <= _IN_FULL)
            result = judge_observed(case, call, observed, self.environment, grades=in_full, rules=in_full)
        result.notes += self.notes + [_SPLIT] * self.is_split
        if self.imposed and (result.passed or self.imposed[0] is Verdict.FAIL):
            result.verdict, result.cause = self.imposed
        elif result.verdict is Verdict.FAIL and result.evidence:
            result.launch = self._launch(case, call)
        return result

    def _launch(self, case: Case, call: Call) -> Launch | None:
        """It is not run. A reproducer is written from it."""
        with suppress(BadInput, Unsupported):
            backend = find_backend(self.environment["device"])
            launch = Launch(case, call, backend, kernel_for(case, call, backend))
            launch.differentiates = self.grad_inputs is not None
            return None if isinstance(self.op, Op) and not self.op.is_one_call else launch
        return None

    def replay(self, device: str) -> tuple[Result, Recorded]:
        """Run the same inputs on `device`. Returns the verdict, and the call with that device's results."""
        backend, call = find_backend(device), self.call
        variants = ["torch"] if isinstance(self.op, Op) else backend.variants(self.op)
        variant = self.variant if self.variant in variants else variants[0]
        case = self._case(call, device=device, variant=variant if len(variants) > 1 else None, require=self.require)
        result = run_case(case, call)
        if backend.emulated and isinstance(self.op, Op):
            result.notes.append("The emulator has no kernel of its own for this op, and ran torch's CPU kernel.")
        observed = result.evidence.observed if result.evidence else Observed([])
        by_numbers = observed.outputs and not observed.damage and result.verdict is not Verdict.INCONCLUSIVE
        return result, replace(
            self,
            outputs=list(observed.outputs),
            grad_inputs=list(observed.grads) if observed.grads else None,
            environment=result.environment,
            variant=variant,
            hf32=backend.hf32(self.name),
            is_split=False,
            notes=[],
            imposed=None if by_numbers else (result.verdict, result.cause or ""),
        )
