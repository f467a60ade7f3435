"""Run a kernel on a device, and watch what it does to memory."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.cases.call import Call, Damage, Observed, on_cpu
from npu_kit.cases.case import Case
from npu_kit.cases.interface import has_no_backward, interface_of
from npu_kit.devices.base import Backend, Kernel
from npu_kit.devices.placing import PREFILL, Placed, Writable
from npu_kit.dtypes import same_bits
from npu_kit.errors import Unsupported
from npu_kit.ops.importing import as_one_process

# With these words torch itself says that a step leaves autograd.
_LEAVES_AUTOGRAD = re.compile(
    r"^Can't call numpy\(\) on Tensor that requires grad|^\w+\(\): functions with out=\.\.\. arguments don't support"
)

LISTENERS: list[Callable[[Case | None], object]] = []  # told of each case as its kernel starts, and None as it ends


@contextmanager
def launching(case: Case) -> Iterator[None]:
    for listener in LISTENERS:
        listener(case)
    try:
        with as_one_process():
            yield
    finally:
        for listener in LISTENERS:
            listener(None)


def other_values(x: Any) -> Any:
    """For another call with the same shapes. They are as legal as these, and as far from overflow."""
    if x is None or not x.is_floating_point():
        return x
    return (x.float().flip(list(range(x.dim()))) * 0.75).to(x.dtype)


class Launch:
    """`observe` runs the kernel on fresh copies of the call's tensors."""

    def __init__(self, case: Case, call: Call, backend: Backend, kernel: Kernel) -> None:
        self.case, self.call, self.backend, self.kernel = case, call, backend, kernel
        self.interface = interface_of(kernel)
        self.formats: dict[str, int] = {}  # as read back
        self.notes: list[str] = []
        self.fallbacks: list[str] = []
        self.differentiates = False  # whether the last run went on to a backward pass
        self.placed: dict[str, tuple[str, str | None, int | None]] = {}  # each tensor's role, layout and format
        self.roles = {spec.name: spec.role for spec in case.inputs} if case.needs_roles else {}
        declared = {call.names[at] for at in self.interface.writes if at < len(call.names)}
        self.reused = {*declared, *call.op.written} | {name for name in call.names if name.lower() in case.reuses}

    @torch.inference_mode(False)
    def observe(self) -> Observed:
        backward = self.call.grad_outputs is not None and self.case.has_backward
        with launching(self.case), self.backend.running() as fallbacks:
            if self.case.call_history == "other_inputs":
                self._run(self._other_call(), backward=backward)
            observed = self._run(self.call, backward=backward, history=self.case.call_history)
            observed.autocast = self._autocast()
        self.fallbacks += fallbacks
        self.differentiates = observed.grads is not None
        return observed

    def _other_call(self) -> Call:
        grads = self.call.grad_outputs and list(map(other_values, self.call.grad_outputs))
        return replace(self.call, inputs=list(map(other_values, self.call.inputs)), grad_outputs=grads)

    def _autocast(self) -> torch.dtype | None:
        """The dtype of the caller's autocast, if that changes what the kernel computes."""
        kind = self.backend.device.type
        if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
            return None
        with torch.autocast(kind, enabled=False):
            plain = self._run(self.call, backward=False).outputs
        return (
            None if same_bits(plain, self._run(self.call, backward=False).outputs) else torch.get_autocast_dtype(kind)
        )

    def _place(self, name: str, role: str, values: Tensor, *, written: bool = False) -> Placed:
        layout, wanted = (self.case.setting_for(key, name, role) for key in ("layout", "format"))
        placed = Placed(name, values, self.backend, layout, wanted, written=written)
        self.placed[name] = role, layout, wanted
        if placed.format is not None:
            self.formats[name] = placed.format
            if placed.format != wanted:
                self.notes.append(f"{name} was cast to format {wanted}, but has format {placed.format}.")
        return placed

    def _place_inputs(self, call: Call) -> list[Placed | None]:
        placed: list[Placed | None] = []
        for name, x in zip(call.names, call.inputs, strict=True):
            written = name == self.case.overwritten or name in self.reused
            own = None if x is None else self._place(name, self.roles.get(name, "data"), x, written=written)
            placed.append(placed[0] if placed and call.could_share(x) and self.placed[name][1] == "shared" else own)
        return placed

    def _run(self, call: Call, *, backward: bool, history: str | None = None) -> Observed:
        self.differentiates, placed = backward, self._place_inputs(call)
        leaves: list[Any] = [None if p is None else p.tensor.detach() if backward else p.tensor for p in placed]
        live = [x for name, x in zip(call.names, leaves, strict=True) if backward and name not in call.op.frozen]
        wanted = [x.requires_grad_() for x in live if x is not None and x.is_floating_point()]
        with torch.set_grad_enabled(backward):
            may_write = backward and (self.case.kernel is not None or self.case.overwritten or self.reused)
            arguments = [Writable.apply(x) if may_write and x is not None and x.requires_grad else x for x in leaves]
        target = arguments[call.names.index(self.case.overwritten)] if self.case.overwritten else None
        if self.case.form == "out":
            prefilled = torch.full(call.output_shapes[0], PREFILL, dtype=call.dtype)
            placed.append(out := self._place("out", "out", prefilled, written=True))
            target = out.tensor
        positional, keywords = self.arguments(arguments, target)
        try:
            with torch.set_grad_enabled(backward):
                if history == "same_memory":
                    self._call_on_other_values(placed, arguments, positional, keywords)
                returned = self.kernel(*positional, **keywords)
        except RuntimeError as error:
            if not (backward and _LEAVES_AUTOGRAD.match(str(error))):
                raise
            observed = self._run(call, backward=False, history=history)
            observed.notes.append("Judged forward only: the kernel leaves autograd, by way of numpy or out=.")
            return observed
        outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
        outputs = outputs if target is None else [target]
        if call.op.written and not call.op.as_written:  # whatever it returns
            outputs = [arguments[call.names.index(name)] for name in call.op.written]
        readable = (Tensor, np.ndarray, np.generic)
        observed = Observed([on_cpu("outputs", y)[0] if isinstance(y, readable) else y for y in outputs])
        if backward and not observed.mismatch(call, any_float=True):
            observed.outputs = [y.clone() for y in observed.outputs]  # a backward pass may reuse their memory
            if history == "interleaved":
                self._run(self._other_call(), backward=True)
            self._differentiate(call, observed, outputs, leaves, wanted)
        observed.damage = [Damage(p.name, p.written) for p in dict.fromkeys(placed) if p and p.was_damaged()]
        return observed

    @torch.no_grad()
    def _call_on_other_values(self, placed: list[Any], arguments: list[Any], positional: Any, keywords: Any) -> None:
        """The very same tensors hold other values first, as a weight does before an optimizer's step."""
        now = [x if x is None else x.clone() for x in self.call.inputs]
        for values in (list(map(other_values, now)), now):
            for memory, argument, x in zip(placed, arguments, values, strict=False):
                if memory:
                    memory.refill(x)
                    torch.autograd.graph.increment_version(argument)
            if values is not now:
                self.kernel(*positional, **keywords)

    def arguments(self, inputs: list[Any], target: Any) -> tuple[list[Any], dict[str, Any]]:
        """What the kernel is called with. `target` is the tensor that the case's form writes to."""
        call, form, parameters = self.call, self.case.form, self.interface.parameters
        keywords = self.interface.options(call.options, {name: o.default for name, o in call.op.options.items()})
        if form == "inplace":
            if "inplace" not in parameters and self.case.kernel is None:
                raise Unsupported(f"{self.backend.name} has no in-place form of {call.op.name}.")
            keywords |= {"inplace": True} if "inplace" in parameters else {}
        elif form != "plain":
            if "out" not in parameters:
                raise Unsupported("The kernel has no parameter 'out'.")
            keywords["out"] = target
        return self.interface.bind(inputs, keywords)

    def _differentiate(
        self, call: Call, observed: Observed, outputs: list[Any], leaves: list[Any], wanted: list[Tensor]
    ) -> None:
        seeded = [
            (y, self._place(f"grad {name}", "grad", grad.to(y.dtype)).tensor)
            for name, y, grad in zip(call.op.output_names, outputs, call.grad_outputs or (), strict=True)
            if grad is not None and getattr(y, "requires_grad", False)
        ]
        if not seeded or (self.case.kernel is not None and has_no_backward([y for y, _ in seeded])):
            lack = "the kernel has no backward pass" if seeded else "the kernel's outputs have no gradients"
            observed.notes.append(f"Judged forward only: {lack}.")
            return
        found = torch.autograd.grad([y for y, _ in seeded], wanted, [g for _, g in seeded], allow_unused=True)
        by_leaf = {id(x): dx for x, dx in zip(wanted, found, strict=True)}
        observed.grads = [
            self._gradient(name, x, by_leaf[id(x)], observed) if id(x) in by_leaf else None
            for name, x in zip(call.names, leaves, strict=True)
        ]

    def _gradient(self, name: str, x: Tensor, found: Tensor | None, observed: Observed) -> Tensor | None:
        """A missing one counts as zero, but for a table that models do not train."""
        if found is None and name in self.call.op.constants and self.case.backward != "all":
            observed.notes.append(f"The kernel has no gradient for {name}. backward='all' demands one.")
            return None
        return (torch.zeros_like(x) if found is None or found._is_zerotensor() else found.to_dense()).cpu()
