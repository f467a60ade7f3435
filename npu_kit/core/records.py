"""The records of one call: the tensors that went in, and all that was observed when the kernel ran."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.core.runner import run
from npu_kit.dtypes import DTYPES, dtype_name, to_tensor
from npu_kit.errors import BadInput, DeviceLost, InternalError, NoBudgetRule, NoRoom, is_out_of_memory
from npu_kit.ops.op import Formula, Reference, Shape

UPSTREAM = "grad"  # in `reuses`, it stands for the gradients that arrive at the outputs
UNKNOWN_DEVICE = {"device": "unknown", "emulated": False, "chip": "unknown", "versions": {}, "switches": {}}
# torch refuses with a RuntimeError: older releases a dtype, and compiled code a second backward pass.
_REFUSAL = re.compile('"\\w+" not implemented for \'|This backward function was compiled with non-empty donated')


@dataclass(frozen=True, eq=False)
class Call:
    """A reference with its arguments, as tensors on the CPU."""

    op: Reference
    inputs: Sequence[Any]  # tensors, with None for an absent one
    options: dict[str, Any]
    grad_outputs: Sequence[Tensor | None] | None = None

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.op.names(self.options)

    @cached_property
    def result_names(self) -> list[str]:
        """The names of the outputs, and then of the inputs' gradients. A result's position counts in this list."""
        return [*self.op.output_names, *map(gradient_name, self.names)]

    @cached_property
    def output_shapes(self) -> list[Shape]:
        return self.op.output_shapes(self.inputs, self.options)

    @cached_property
    def output_dtypes(self) -> Sequence[torch.dtype | None]:
        return self.op.dtypes_of_outputs(self.inputs, self.options)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest type among the inputs: the one that a stepwise kernel rounds to."""
        floats = (x.dtype for x in self.inputs if x is not None and x.dtype in DTYPES.values())
        return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    @cached_property
    def float8_operands(self) -> torch.dtype | None:
        """The float8 dtype of the inputs, if two of them have one and so may be multiplied as they are."""
        found = [x.dtype for x in self.inputs if x is not None and x.is_floating_point() and x.itemsize == 1]
        return found[0] if len(found) > 1 else None

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs that are present, and the upstream gradients."""
        return [x for x in (*self.inputs, *(self.grad_outputs or ())) if x is not None]

    @cached_property
    def is_finite(self) -> bool:
        return all(x.float().isfinite().all() for x in self.tensors)

    def could_share(self, x: Tensor | None) -> bool:
        """Return whether the first input could stand in for `x`."""
        return x is not None and (x.shape, x.dtype) == (self.inputs[0].shape, self.inputs[0].dtype)

    @torch.inference_mode(False)
    def run_plainly(self, formula: Formula, wanted: Sequence[Any] | None, dtype: torch.dtype | None = None) -> Observed:
        """Run a formula with torch on the CPU, in `dtype` or the inputs' own.

        An input gets a gradient unless its entry in `wanted` is None.
        """
        inputs: list[Any] = [
            x if x is None else x.to(dtype if dtype and x.is_floating_point() else x.dtype, copy=True)
            for x in self.inputs
        ]
        leaves = [x.requires_grad_() for x, each in zip(inputs, wanted or (), strict=False) if each is not None]
        return Observed(*run(formula, inputs, (lambda _: self.grad_outputs) if leaves else None))

    def is_widened_loss(self, name: str, y: Any) -> bool:
        """Return whether an output is a loss in float32, as kernels keep it whatever the dtype of the logits."""
        is_float32 = isinstance(y, Tensor) and y.dtype is torch.float32 and self.dtype is not torch.float32
        own_dtype = dict(zip(self.op.output_names, self.output_dtypes, strict=True)).get(name)
        is_loss = is_float32 and (name in self.op.losses or y.dim() == 0 < self.inputs[0].dim() - 1)
        return is_loss and own_dtype in (None, torch.float64)


def gradient_name(name: str) -> str:
    return f"grad {name}"


class Kind(Enum):
    """The kinds of `Incident`. The judge has a verdict for each."""

    DAMAGE = auto()  # the kernel wrote where it may not
    RAISED = auto()  # or its process died, or its file cannot be read
    DEVICE_LOST = auto()
    INTERNAL = auto()  # npu_kit's own code failed
    NOT_TESTED = auto()  # the numbers say nothing of the device, or the budget cannot judge them
    REFUSED = auto()  # the device or the kernel cannot run the call as it was asked
    NO_ROOM = auto()


@dataclass(frozen=True)
class Incident:
    """Something that happened to a call, and that its numbers do not show."""

    kind: Kind
    words: str
    error: type = BaseException  # the class of what the kernel raised

    @classmethod
    def of_error(cls, error: BaseException) -> Incident:
        """Classify an exception. Any that is not one of npu_kit's own classes must come from the kernel."""
        if isinstance(error, NoBudgetRule):
            return cls(Kind.NOT_TESTED, f"Nothing was judged. {error}")
        ours: dict[type, Kind] = {InternalError: Kind.INTERNAL, DeviceLost: Kind.DEVICE_LOST, NoRoom: Kind.NO_ROOM}
        if type(error) in ours or isinstance(error, NotImplementedError):
            return cls(ours.get(type(error), Kind.REFUSED), str(error) or "The kernel raised NotImplementedError.")
        kind = Kind.REFUSED if _REFUSAL.match(str(error)) else Kind.RAISED
        kind = Kind.NO_ROOM if is_out_of_memory(error) else kind
        return cls(kind, f"The kernel raised {type(error).__name__}: {error}", type(error))

    @classmethod
    def of_fallbacks(cls, ops: Iterable[str]) -> Incident:
        return cls(
            Kind.NOT_TESTED, f"{', '.join(dict.fromkeys(ops))} fell back to the CPU, so the device was not tested."
        )

    @classmethod
    def of_damage(cls, overwritten: Iterable[str], overrun: Iterable[str] = ()) -> Incident:
        """Describe writes to tensors that are only to be read, and beside those that are to be written."""
        deeds = [f"overwrote its input {name}" for name in overwritten]
        deeds += [f"writes outside the bounds of {name}" for name in overrun]
        return cls(Kind.DAMAGE, f"The kernel {' and '.join(deeds)}.")

    @classmethod
    def of_overwritten_upstream(cls) -> Incident:
        return cls(
            Kind.DAMAGE,
            "The kernel's backward pass overwrote the upstream gradient, which a residual connection also reads. "
            f'If it does that on purpose, pass reuses="{UPSTREAM}".',
        )


@dataclass(frozen=True, eq=False)
class Observed:
    """What a kernel returned, and the facts of its run."""

    outputs: Sequence[Any] = ()  # empty if it returned nothing
    grads: Sequence[Any] | None = None  # an entry for each input; None if there was no backward pass
    environment: dict[str, Any] = field(default_factory=UNKNOWN_DEVICE.copy)
    autocast: torch.dtype | None = None  # if the caller's autocast changed what the kernel computes
    incidents: Sequence[Incident] = ()
    notes: Sequence[str] = ()
    formats: dict[str, int] = field(default_factory=dict)  # storage formats, as read back
    runs: int = 1  # of the same call
    other_results: Sequence[Observed] = ()  # of the runs whose bits differ from these

    @property
    def results(self) -> list[Any]:
        """The outputs, and then the gradients, as in `Call.result_names`."""
        return [*self.outputs, *(self.grads or ())]

    def of_pass(self, *, backward: bool) -> Observed:
        """Return only the gradients, or only the outputs."""
        return Observed([None] * len(self.outputs), self.grads) if backward else Observed(self.outputs)

    def without(self, positions: Collection[int]) -> Observed:
        """Return the same, with None for the outputs at these positions, so that they are not judged."""
        outputs = [None if at in positions else y for at, y in enumerate(self.outputs)]
        return replace(self, outputs=outputs, other_results=[run.without(positions) for run in self.other_results])

    def mismatch(self, call: Call, *, any_dtype: bool = False) -> str | None:
        """Say why these tensors cannot be the results of that call. Return None if they can.

        With `any_dtype`, an output need only be of the right kind: floating-point, or not.
        """
        op, shapes, any_float = call.op, call.output_shapes, call.op.any_output_dtype
        if len(self.outputs) != len(shapes):
            return f"{op.name} has the outputs ({', '.join(op.output_names)}), but there are {len(self.outputs)}"
        floats = [x.dtype for x in call.inputs if x is not None and x.is_floating_point()]
        floats += list(DTYPES.values()) if any_float else [self.autocast, torch.float32] if self.autocast else []
        is_loose = any_float or self.autocast
        types = [floats if not d or (is_loose and d in floats) else [d] for d in call.output_dtypes]
        types = [[*each, *floats, torch.float32] if each == [torch.float64] else each for each in types]  # for an NPU
        for each, y in zip(types, self.outputs, strict=True) if any_dtype else ():
            each += [y.dtype] if torch.is_tensor(y) and y.is_floating_point() == each[0].is_floating_point else []
        expected = list(zip(op.output_names, self.outputs, shapes, types, strict=True))
        for name, x, grad in zip(call.names, call.inputs, self.grads or (), strict=False):
            if grad is not None and x is None:
                return f"there is a gradient for the absent input {name}"
            if grad is not None:
                expected.append((f"the gradient of {name}", grad, x.shape, [x.dtype]))
        for name, tensor, shape, dtypes in expected:
            if not isinstance(tensor, Tensor):
                return f"{name} should be a tensor, not {type(tensor).__name__}"
            if tuple(tensor.shape) != tuple(shape):
                return f"{name} should have the shape {tuple(shape)}, not {tuple(tensor.shape)}"
            if tensor.dtype not in dtypes and not call.is_widened_loss(name, tensor):
                return f"{name} should have the dtype {dtype_name(dtypes[0])}, not {dtype_name(tensor.dtype)}"
        return None


def on_cpu(what: str, tensors: Any) -> list[Any]:
    """Return tensors or arrays from any device as a list of CPU tensors. A lone tensor counts as a list of one."""
    found = []
    for x in tensors if isinstance(tensors, list | tuple) else [tensors]:
        if x is not None and not isinstance(x, Tensor | np.ndarray | np.generic):
            raise BadInput(f"{what} must hold tensors or None, not {type(x).__name__}.")
        found.append(x.detach().cpu() if isinstance(x, Tensor) else x if x is None else to_tensor(x))
    return found
