"""A call that really ran, as an op and its tensors on the CPU."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from npu_kit.backends import find_backend
from npu_kit.cases.calls import given_call
from npu_kit.cases.case import Case
from npu_kit.core.records import UNKNOWN_DEVICE, Call, Incident, Kind, Observed
from npu_kit.devices.launch import Launch
from npu_kit.errors import BadInput, Unsupported
from npu_kit.judging.checking import run_case
from npu_kit.judging.judge import Origin, incident_of, judge_call, unjudged
from npu_kit.judging.policy import Policy
from npu_kit.judging.result import Result
from npu_kit.ops import MODES, Op
from npu_kit.ops.own.example import Example

_IN_FULL = 2**14  # elements. A larger call that passes is spared the search for its best grade, and other rules
_SPLIT = "Unless x is contiguous, torch rounds the product before it adds the bias."


@dataclass
class Recorded:
    """A call as `watch` gathers it, step by step, and as a saved call holds it."""

    op: Any  # the name of a catalogue op or a mode; or an `Op`, for an ATen call or a registered reference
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
    incidents: list[Incident] = field(default_factory=list)
    unjudged: Tensor | None = None  # rows of the first output that have no defined result
    autocast: torch.dtype | None = None  # around a call with a registered reference
    keywords: dict[str, Any] = field(default_factory=dict)  # of `verify`, as they were registered with it

    @property
    def name(self) -> str:
        return self.op.name if isinstance(self.op, Op) else self.op

    @property
    def call(self) -> Call:
        if isinstance(self.op, Op):
            return Call(self.op, self.inputs, {}, self.grad_outputs)
        return given_call(self.op, self.inputs, self.options, self.grad_outputs)

    def made_on(self, device: torch.device) -> Recorded:
        """Note the environment of the device that ran the call."""
        try:
            backend = find_backend(str(device))
        except BadInput:
            self.environment = UNKNOWN_DEVICE | {"device": str(device)}
            return self
        backend.ensure_running()
        self.environment = backend.environment()
        self.hf32 = backend.hf32(self.name)
        return self

    @property
    def has_own_kernel(self) -> bool:
        """Whether the call went to a user's registered kernel, which we cannot run again."""
        return isinstance(self.op, Example)

    def judge(self, seed: int | None = None, **changes: Any) -> Result:
        """Judge the call as it was recorded. With a `seed`, a large call passes if a sample of its rows does."""
        call, notes = self.call, self.notes + [_SPLIT] * self.is_split
        observed = Observed(self.outputs, self.grad_inputs, self.environment, self.autocast, self.incidents, notes)
        has_variants = self.environment["device"].startswith(("npu", "emu")) or self.variant != "torch"
        case = self._case(call, variant=self.variant if has_variants else None, hf32=self.hf32 or None)
        in_full = call.op.has_grades and (seed is None or call.inputs[0].numel() <= _IN_FULL)
        seed = None if self.has_own_kernel else seed  # it is the kernel under test, so no row is left out
        policy = Policy.of(
            case, self.environment, sample_seed=seed, grades=in_full, rules=in_full, may_be_zero=True, **changes
        )
        origin = Origin(case.keywords(brief=True), case.has_own_inputs, launch=self._launch_for_reproducer(case, call))
        return judge_call(call, observed, policy, origin)

    def _case(self, call: Call, **keywords: Any) -> Case:
        require = self.require or ("stepwise" if self.is_split else None)
        return Case.of_call(self.op, call, **self.keywords | {"require": require} | keywords, **self.options)

    def _launch_for_reproducer(self, case: Case, call: Call) -> Launch | None:
        """Describe how to run this call again. Return None if a script could not."""
        with suppress(BadInput, Unsupported):
            return None if self.has_own_kernel else Launch(case, call, find_backend(self.environment["device"]))
        return None

    def replay(self, device: str, **changes: Any) -> tuple[Result, Recorded]:
        """Run the same inputs on `device`. Return the result, and the call with that device's outputs."""
        backend, call, is_aten = find_backend(device), self.call, isinstance(self.op, Op)
        if self.op in MODES and backend.name != "cpu":  # torch's steps there would say nothing of the fused kernel
            words = f"npu_kit cannot launch this mode of {self.variant}. Run the program under `watch` on that device."
            case = self._case(call, device=device)
            return unjudged(case.keywords(brief=True), backend.environment(), Incident(Kind.REFUSED, words)), self
        variants = ["torch"] if is_aten else backend.variants(self.op)
        variant = self.variant if self.variant in variants else variants[0]
        again = replace(self, variant=variant, hf32=backend.hf32(self.name), is_split=False, notes=[])
        notes = ["The emulator has no kernel of its own for this op, and ran torch's CPU kernel."] * backend.emulated
        case = again._case(call, device=device, variant=variant if len(variants) > 1 else None)
        result = run_case(case, call, notes * is_aten, may_be_zero=True, **changes)
        lost = Observed(incidents=[incident_of(result.verdict, result.cause or "")])
        observed = result.evidence.observed if result.evidence else lost
        again.outputs, again.grad_inputs = list(observed.outputs), list(observed.grads or ()) or None
        again.environment, again.incidents = result.environment, list(observed.incidents)
        return result, again
