"""Run a kernel on a device, and watch what it does to memory."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from npu_kit.backends.base import Backend, Kernel
from npu_kit.call import Call, Observed
from npu_kit.case import Case
from npu_kit.dtypes import bits_of
from npu_kit.errors import Unsupported
from npu_kit.layouts import GUARD, view_for

PREFILL = 96  # in an `out` tensor before the call; every dtype holds it exactly
_LARGE = 2**26  # elements: a larger input is checksummed, since a spare copy could double the memory


def parameters_of(kernel: Kernel) -> dict[str, inspect.Parameter] | None:
    """None for a built-in that does not tell."""
    try:
        return dict(inspect.signature(kernel.forward if isinstance(kernel, torch.nn.Module) else kernel).parameters)
    except (TypeError, ValueError):
        return None


def options_for(kernel: Kernel, call: Call) -> dict[str, Any]:
    """A kernel need not have a parameter for an option that is at its default."""
    parameters = parameters_of(kernel)
    if parameters is None or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return dict(call.options)
    for name, value in call.options.items():
        if name not in parameters and value != call.op.options[name].default:
            raise Unsupported(f"The kernel has no parameter {name!r}.")
    return {name: value for name, value in call.options.items() if name in parameters}


def _checksum(tensor: Tensor) -> bytes:
    bits = bits_of(tensor.detach().cpu()).reshape(-1).numpy()
    whole = len(bits) // 4096 * 4096
    return bits[:whole].view("uint64").reshape(-1, 64).sum(0).tobytes() + bits[whole:].tobytes()


class _Placed:
    """A tensor on the device, in the layout and the storage format that the case asks for."""

    def __init__(self, launch: "Launch", name: str, role: str, values: Tensor, *, written: bool = False) -> None:
        case, backend = launch.case, launch.backend
        layout, wanted = case.setting_for("layout", name, role) or "contiguous", case.setting_for("format", name, role)
        self.name, self.view = name, None
        if layout == "expanded" and written:
            raise Unsupported(f"{name} is written to, so it cannot be expanded.")
        if layout != "contiguous" or (role == "out" and wanted is None):
            self.view = view_for(tuple(values.shape), layout, GUARD if role == "out" else 0)
            self._before = self.view.holding(values, PREFILL if role == "out" else math.nan)
        else:
            self._before = values.contiguous()
        is_large = self._before.numel() > _LARGE and not written
        self._checksum = _checksum(self._before) if is_large else None
        self._memory = backend.to_device(self._before if is_large else self._before.clone())
        if wanted is not None:
            if self.view:
                raise Unsupported(f"{name} cannot have both the layout {layout} and a storage format.")
            self._memory, launch.formats[name] = backend.cast_format(self._memory, wanted)
            if launch.formats[name] != wanted:
                launch.notes.append(f"{name} was cast to format {wanted}, but has format {launch.formats[name]}.")
        self.tensor = self.view.of(self._memory) if self.view else self._memory

    def changed(self, *, outside_only: bool) -> bool:
        if self._checksum is not None:
            return _checksum(self._memory) != self._checksum
        differs = bits_of(self._memory.detach().cpu().contiguous()) != bits_of(self._before)
        if outside_only:
            (self.view.of(differs) if self.view else differs).fill_(False)
        return bool(differs.any())


class Launch:
    """`observe` runs the kernel once, on fresh copies of the call's tensors."""

    def __init__(self, case: Case, call: Call, backend: Backend, kernel: Kernel) -> None:
        self.case, self.call, self.backend, self.kernel = case, call, backend, kernel
        self.formats: dict[str, int] = {}  # as read back
        self.notes: list[str] = []
        self.fallbacks: list[str] = []
        self.differentiates = False  # whether the last run went on to a backward pass

    @torch.inference_mode(False)
    def observe(self) -> Observed:
        form, plain_memory = self.case.form, not (self.case.layout or self.case.format)
        backward = self.call.grad_outputs is not None and (form == "plain" or (form == "inplace" and plain_memory))
        with self.backend.running() as fallbacks:
            observed = self._run(backward=backward)
        self.fallbacks += fallbacks
        self.differentiates = observed.grads is not None
        return observed

    def _run(self, *, backward: bool) -> Observed:
        case, call, self.differentiates = self.case, self.call, backward
        in_place = case.form in ("inplace", "aliased")
        roles = {spec.name: spec.role for spec in case.inputs} if case.layout or case.format is not None else {}
        placed = [
            None
            if x is None
            else _Placed(self, name, roles.get(name, "data"), x, written=in_place and name == call.names[0])
            for name, x in zip(call.names, call.inputs, strict=True)
        ]
        leaves: list[Any] = [None if p is None else p.tensor.detach() if backward else p.tensor for p in placed]
        wanted = [x.requires_grad_() for x in leaves if x is not None and x.is_floating_point()] if backward else []
        arguments = [leaves[0].clone(), *leaves[1:]] if in_place and backward else leaves
        keywords, target = options_for(self.kernel, call), arguments[0] if in_place else None
        written = placed[0] if in_place else None
        if case.form == "out":
            written = _Placed(
                self, "out", "out", torch.full(call.output_shapes[0], PREFILL, dtype=call.dtype), written=True
            )
            target = written.tensor
        keywords |= self._form_keywords(target)
        try:
            with torch.set_grad_enabled(backward):
                returned = self.kernel(*arguments, **keywords)
        except Exception as error:
            if not backward or isinstance(error, NotImplementedError):
                raise
            observed = self._run(backward=False)  # a kernel that goes through numpy refuses inputs that need gradients
            observed.notes.append(f"Judged forward only: with inputs that need gradients the kernel raised: {error}")
            return observed
        outputs = (
            [target] if target is not None else list(returned) if isinstance(returned, tuple | list) else [returned]
        )
        observed = Observed([y.detach().cpu() if isinstance(y, Tensor) else y for y in outputs])
        if backward and not observed.mismatch(call):
            observed.outputs = [y.clone() for y in observed.outputs]  # a backward pass may reuse their memory
            self._differentiate(observed, outputs, leaves, wanted)
        for memory in filter(None, dict.fromkeys([*placed, written])):
            if memory.changed(outside_only=memory is written):
                stray = f"writes outside the bounds of {memory.name}"
                observed.faults.append(stray if memory is written else f"overwrote its input {memory.name}")
        return observed

    def _form_keywords(self, target: Tensor | None) -> dict[str, Any]:
        parameters = parameters_of(self.kernel) or {}
        if self.case.form in ("out", "aliased"):
            if "out" not in parameters:
                raise Unsupported("The kernel has no parameter 'out'.")
            return {"out": target}
        if self.case.form == "inplace" and "inplace" not in parameters and self.case.kernel is None:
            raise Unsupported(f"{self.backend.name} has no in-place form of {self.call.op.name}.")
        return {"inplace": True} if self.case.form == "inplace" and "inplace" in parameters else {}

    def _differentiate(self, observed: Observed, outputs: list[Any], leaves: list[Any], wanted: list[Tensor]) -> None:
        names, grads = self.call.op.output_names, self.call.grad_outputs or ()
        seeded = [
            (y, _Placed(self, f"grad {name}", "grad", grad.to(y.dtype)).tensor)
            for name, y, grad in zip(names, outputs, grads, strict=True)
            if grad is not None and y.requires_grad
        ]
        if not seeded:
            observed.notes.append("Judged forward only: the kernel's outputs have no gradients.")
            return
        try:
            found = torch.autograd.grad([y for y, _ in seeded], wanted, [g for _, g in seeded], allow_unused=True)
        except RuntimeError as error:
            absent = ("not implemented", "no autograd formula")
            if not isinstance(error, NotImplementedError) and not any(words in str(error) for words in absent):
                raise
            observed.notes.append(f"Judged forward only: the kernel has no backward pass ({error}).")
            return
        by_leaf = {
            id(x): (torch.zeros_like(x) if dx is None else dx).cpu() for x, dx in zip(wanted, found, strict=True)
        }
        observed.grads = [by_leaf.get(id(x)) for x in leaves]
