"""Launch a case's kernel on a device: place its tensors, hand them to the runner, and observe what happens."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.cases.case import Case
from npu_kit.cases.interface import has_no_backward, interface_of
from npu_kit.cases.parsing import PLAIN_FORMATS
from npu_kit.core.records import UPSTREAM, Call, Incident, Kind, Observed, gradient_name, on_cpu
from npu_kit.core.runner import run_with_history
from npu_kit.devices.base import Backend, Kernel
from npu_kit.devices.placing import PREFILL, Placed
from npu_kit.devices.same_code import noting_calls_of
from npu_kit.dtypes import bits_of, same_bits
from npu_kit.errors import BadInput, Unsupported, own_code
from npu_kit.graphs import partners
from npu_kit.ops.importing import as_one_process, import_named

# With these words torch itself says that a step leaves autograd.
_LEAVES_AUTOGRAD = re.compile(
    r"^Can't call numpy\(\) on Tensor that requires grad|^\w+\(\): functions with out=\.\.\. arguments don't support"
)

LISTENERS: list[Callable[[Case | None], object]] = []  # told of each case as its kernel starts, and None as it ends


@contextmanager
def launching(case: Case) -> Iterator[None]:
    """Tell the listeners that a case's kernel starts, and that it ends."""
    for listener in LISTENERS:
        listener(case)
    try:
        with as_one_process():
            yield
    finally:
        for listener in LISTENERS:
            listener(None)


def _kernel_for(case: Case, call: Call, backend: Backend) -> Kernel:
    """Return the user's kernel, or else the device's own."""
    if case.kernel is None:
        return call.op.formula if case.operator.is_from_call else backend.kernel(case, call)
    return case.operator.adapted(import_named(case.kernel) if isinstance(case.kernel, str) else case.kernel)


class Launch:
    """A kernel, and how it is called for one case. `observe` runs it, and a reproducer is written from it.

    Its operands are the call's inputs, and then `out` if the case has the form `out`.
    """

    def __init__(self, case: Case, call: Call, backend: Backend) -> None:
        self.case, self.call, self.backend = (case := backend.with_variant(case)), call, backend
        self.kernel = _kernel_for(case, call, backend)
        pairs = ((call.inputs[at], x.detach().cpu()) for at, x in call.op.closed_over.items())
        if not all(given.is_meta or same_bits([given], [own]) for given, own in pairs):
            raise Unsupported("The kernel holds a tensor that is no argument, so that cannot be given other values.")
        self.interface, kind = interface_of(self.kernel), backend.device.type
        self.roles: dict[str, str] = {spec.name: spec.role for spec in case.inputs} if case.needs_roles else {}
        self.written = {*call.op.written, *(call.names[at] for at in self.interface.writes if at < len(call.names))}
        self.written |= {name for name in call.names if name.lower() in case.reuses or name == case.overwritten}
        is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        self.autocast = {"device_type": kind, "dtype": torch.get_autocast_dtype(kind)} if is_on else None
        # The last two change as it runs.
        self.differentiates = call.grad_outputs is not None and case.has_backward
        self.placed: dict[str, tuple[str, str | None, int | None]] = {}  # each tensor's role, layout and format

    @property
    def operands(self) -> list[tuple[str, str, Any, bool]]:
        """The name, the role and the values of each operand, and whether the kernel may write to it."""
        call = self.call
        inputs = zip(call.names, call.inputs, strict=True)
        operands = [(name, self.roles.get(name, "data"), x, name in self.written) for name, x in inputs]
        if self.case.form == "out":
            operands.append(("out", "out", torch.full(call.output_shapes[0], PREFILL, dtype=call.dtype), True))
        return operands

    def is_shared(self, name: str, role: str, x: Tensor | None) -> bool:
        """Return whether an operand lies in the first input's memory."""
        is_asked = (
            role != "out" and name != self.call.names[0] and self.case.setting_for("layout", name, role) == "shared"
        )
        return is_asked and self.call.could_share(x)

    @property
    def trained(self) -> list[int]:
        """The positions of the inputs that require a gradient."""
        floats = (at for at, x in enumerate(self.call.inputs) if x is not None and x.is_floating_point())
        return [
            at
            for at in floats
            if (name := self.call.names[at]) not in self.call.op.frozen and name.lower() not in self.case.frozen
        ]

    @property
    def target(self) -> int | None:
        """The position of the operand that the case's form writes the result to."""
        if self.case.form == "out":
            return len(self.call.names)
        return self.call.names.index(self.case.overwritten) if self.case.overwritten else None

    @property
    def outputs_at(self) -> list[int]:
        """The positions of the operands that hold the outputs afterwards. It is empty if the kernel returns them."""
        return [*map(self.call.names.index, self.call.op.outputs_in)] or [self.target] * (self.target is not None)  # type: ignore[list-item]

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of the runner."""
        constants = () if self.case.backward == "all" else self.call.op.constants
        fixed = [at for at, name in enumerate(self.call.names) if self.case.holds(name)]
        return {
            "autocast": self.autocast,
            "writable": self.case.kernel is not None or bool(self.written),
            "optional": [at for at, name in enumerate(self.call.names) if name in constants],
            "closed_over": {at: None for at in self.call.op.closed_over if at in self.trained},
        } | ({"fixed": fixed} if fixed and self.case.call_history else {})

    @property
    def earlier(self) -> "Launch | None":
        """The launch that comes first under `other_options`: the same call, with the options at their defaults."""
        if self.case.call_history != "other_options":
            return None
        usual = {name: o.default for name, o in self.call.op.options.items() if self.case.options[name] != o.default}
        return Launch(self.case, replace(self.call, options=self.call.options | usual), self.backend)

    def arguments(self, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return what the kernel is called with."""
        call, form, parameters = self.call, self.case.form, self.interface.parameters
        keywords = self.interface.options(call.options, {name: o.default for name, o in call.op.options.items()})
        if form == "inplace":
            if "inplace" not in parameters and self.case.kernel is None:
                raise Unsupported(f"{self.backend.name} has no in-place form of {call.op.name}.")
            keywords |= {"inplace": True} if "inplace" in parameters else {}
        elif form != "plain":
            if "out" not in parameters:
                raise Unsupported("The kernel has no parameter 'out'.")
            keywords["out"] = operands[self.target or 0]
        return self.interface.bind(operands[: len(call.names)], keywords)

    def __call__(self, *operands: Any) -> Any:
        """Call the kernel on its operands, and return its outputs."""
        positional, keywords = self.arguments(operands)
        returned = self.kernel(*positional, **keywords)
        return [operands[at] for at in self.outputs_at] or returned

    @torch.inference_mode(False)
    def observe(self) -> Observed:
        """Run the kernel on fresh copies of the tensors, as often as the case repeats it. Nothing it does is raised."""
        distinct: dict[bytes, Observed] = {}
        try:
            for _ in range(self.case.repeats):
                with launching(self.case), self.backend.running() as fallbacks:
                    observed = replace(self._run(self.case.call_history), autocast=self._effective_autocast())
                incidents = [*observed.incidents, *[Incident.of_fallbacks(fallbacks)] * bool(fallbacks)]
                observed = replace(observed, incidents=incidents)
                if self.case.repeats == 1 or observed.mismatch(self.call, any_dtype=True):
                    return observed
                # A kernel may hand out the same buffer again.
                observed = replace(observed, outputs=[y.clone() for y in observed.outputs])
                bits = (bits_of(y.contiguous()).numpy().tobytes() for y in observed.results if y is not None)
                distinct.setdefault(b"".join(bits) + repr(incidents).encode(), observed)
        except BadInput:
            raise
        except (Exception, SystemExit) as error:
            return Observed(incidents=[Incident.of_error(error)])
        first, *others = distinct.values()
        incidents = [incident for run in distinct.values() for incident in run.incidents]
        return replace(first, incidents=incidents, runs=self.case.repeats, other_results=others)

    def _effective_autocast(self) -> torch.dtype | None:
        """Return the dtype of the caller's autocast, if that changes what the kernel computes."""
        if not self.autocast:
            return None
        plain, cast = (self._run(forward_only=True, autocast=self.autocast | {"enabled": on}) for on in (False, True))
        return None if same_bits(plain.outputs, cast.outputs) else self.autocast["dtype"]  # type: ignore[return-value]

    def _run(self, history: str | None = None, *, forward_only: bool = False, **changes: Any) -> Observed:
        call, backward = self.call, self.differentiates and not forward_only
        memory: dict[str, Placed] = {}
        notes: list[str] = []
        has_returned, options = False, self.options | changes
        closed_over = options["closed_over"] = {at: call.op.closed_over[at] for at in options["closed_over"]}
        gaps = list(call.op.gaps(backward=backward))

        @own_code()
        def place(name: str, role: str, values: Any, written: bool = False) -> Any:
            if values is None:
                return None
            layout, wanted = (self.case.setting_for(key, name, role) for key in ("layout", "format"))
            self.placed[name] = role, layout, wanted
            layout = None if written and role == "grad" and layout == "expanded" else layout
            if role != "grad" and self.is_shared(name, role, values):
                return memory[call.names[0]].tensor
            memory[name] = Placed(name, values, self.backend, layout, wanted, written=written)
            return memory[name].tensor

        def upstream(outputs: list[Any]) -> list[Any] | None:
            nonlocal has_returned
            has_returned = True
            if Observed([y if torch.is_tensor(y) else _as_tensor(y) for y in outputs]).mismatch(call, any_dtype=True):
                return None
            given = zip(call.op.output_names, outputs, call.grad_outputs or (), strict=True)
            seeded = {name: (y, g) for name, y, g in given if g is not None and getattr(y, "requires_grad", False)}
            if not seeded or (self.case.kernel is not None and has_no_backward([y for y, _ in seeded.values()])):
                lack = "the kernel has no backward pass" if seeded else "the kernel's outputs have no gradients"
                notes.append(f"Judged forward only: {lack}.")
                return None
            gaps.extend(() if history else self._unpaired(outputs, operands, closed_over))
            reused = UPSTREAM in self.case.reuses
            grads = {name: place(gradient_name(name), "grad", g.to(y.dtype), reused) for name, (y, g) in seeded.items()}
            return list(map(grads.get, call.op.output_names))

        operands, trained = [place(*operand) for operand in self.operands], self.trained if backward else []
        operands = [x.detach().requires_grad_() if at in trained else x for at, x in enumerate(operands)]
        reference = self.case.kernel and getattr(call.op, "reference", call.op.formula)
        try:
            with noting_calls_of(reference, notes):
                outputs, grads = run_with_history(
                    history, self, operands, upstream if backward else None, self.earlier, **options
                )
        except RuntimeError as error:
            if has_returned or not (backward and _LEAVES_AUTOGRAD.match(str(error))):
                raise
            self.differentiates = False
            note = "Judged forward only: the kernel leaves autograd, by way of numpy or out=."
            return replace(observed := self._run(history), notes=[*observed.notes, note])
        for name in (call.names[at] for at in trained if grads and grads[at] is None and at not in closed_over):
            notes.append(f"The kernel has no gradient for {name}. backward='all' demands one.")
        grads = grads and on_cpu("gradients", grads[: len(call.names)])
        incidents = [Incident(Kind.NOT_TESTED, words) for words in gaps]
        observed = Observed(list(map(_as_tensor, outputs)), grads, incidents=incidents, notes=notes)
        with own_code():
            return self._with_memory_facts(observed, memory)

    def _unpaired(self, outputs: list[Any], operands: list[Any], closed_over: dict[int, Any]) -> Iterator[str]:
        """Yield a sentence if a gradient goes to a tensor that is no argument, and only one side has that tensor."""
        found, others = partners(outputs, operands, closed_over) if self.case.kernel is not None else (closed_over, [])
        remedy = "so its gradient was not judged. Make it an argument of both, or pass backward=False."
        for at in (at for at in closed_over if at not in found):
            yield f"The reference trains {self.call.names[at]}, and the kernel trains no equal tensor, {remedy}"
        if others:
            yield f"The kernel trains a tensor of shape {tuple(others[0].shape)} that the reference does not, {remedy}"

    def _with_memory_facts(self, observed: Observed, memory: dict[str, Placed]) -> Observed:
        """Add what the kernel did to memory, and which storage formats its tensors really had."""
        damaged = [placed for placed in memory.values() if placed.was_damaged()]
        upstream = [p.name for p in damaged if self.placed[p.name][0] == "grad" and not p.written]
        overwritten, overrun = ([p.name for p in damaged if p.written == w and p.name not in upstream] for w in (0, 1))
        incidents = [*observed.incidents, *[Incident.of_damage(overwritten, overrun)] * bool(overwritten or overrun)]
        incidents += [Incident.of_overwritten_upstream()] * bool(upstream)
        formats = {name: placed.format for name, placed in memory.items() if placed.format is not None}
        notes = [
            f"{name} was cast to format {self.placed[name][2]}, but has format {got}."
            for name, got in formats.items()
            if got != self.placed[name][2]
        ]
        if lacking := {self.placed[name][2] or 0 for name in formats} - {*PLAIN_FORMATS, *formats.values()}:
            words = f"No tensor got the storage format {min(lacking)}, so it was not tested. The numbers are right."
            incidents.append(Incident(Kind.REFUSED, words))
        return replace(observed, incidents=incidents, formats=formats, notes=[*notes, *observed.notes])


def _as_tensor(y: Any) -> Any:
    """Return a tensor or an array as a CPU tensor. Anything else stays as it is, for the judge to refuse."""
    return on_cpu("outputs", y)[0] if isinstance(y, Tensor | np.ndarray | np.generic) else y
