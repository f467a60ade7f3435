"""One call of an op, as tensors on the CPU: what went in, and what came back."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.case import Case
from npu_kit.dtypes import DTYPES, dtype_name
from npu_kit.errors import BadInput
from npu_kit.ops import Op, find_op
from npu_kit.ops.op import Input, Shape
from npu_kit.values import parse_values


@dataclass(frozen=True, eq=False)
class Call:
    op: Op
    inputs: Sequence[Any]  # tensors, with None for an absent one
    options: dict[str, Any]
    grad_outputs: Sequence[Tensor | None] | None = None

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.op.names(self.options)

    @cached_property
    def output_shapes(self) -> list[Shape]:
        return self.op.output_shapes(self.inputs, self.options)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest type among the inputs: the one that a stepwise kernel rounds to."""
        floats = (x.dtype for x in self.inputs if x is not None and x.is_floating_point())
        return max(floats, key=lambda dtype: torch.finfo(dtype).eps)

    @classmethod
    def of(cls, op: str | Op, inputs: Any, options: dict[str, Any], grad_outputs: Any = None) -> Call:
        """From a user's tensors. Raises `BadInput` unless they fit the op and each other."""
        found = find_op(op)
        settings = found.settings(options)
        names, tensors = found.names(settings), on_cpu("inputs", inputs)
        found.expect(
            0 < len(tensors) <= len(names), f"its inputs are {', '.join(names)}, but {len(tensors)} were given"
        )
        tensors += [None] * (len(names) - len(tensors))
        found.expect(tensors[0] is not None and tensors[0].is_floating_point(), f"{names[0]} must be floating-point")
        for name, x in zip(names, tensors, strict=True):
            known = x is None or not x.is_floating_point() or x.dtype in DTYPES.values()
            found.expect(known, f"{name} is {x is None or dtype_name(x.dtype)}; the dtypes are {', '.join(DTYPES)}")
        grads = None if grad_outputs is None else on_cpu("grad_outputs", grad_outputs)
        call = cls(found, tensors, {name: settings[name] for name in found.options}, grads)
        shapes = call.output_shapes
        if grads is not None:
            found.expect(found.backward_grade, "it has no gradients")
            found.expect(
                len(grads) <= len(shapes), f"it has {len(shapes)} outputs, but {len(grads)} grad_outputs were given"
            )
            found.expect(any(grad is not None for grad in grads), "grad_outputs holds no tensor")
            grads += [None] * (len(shapes) - len(grads))
            for name, grad, shape in zip(found.output_names, grads, shapes, strict=True):
                found.expect_shape(f"the gradient of {name}", grad, shape, optional=True)
        return call

    @classmethod
    def draw(cls, case: Case) -> Call:
        """The same seed gives the same tensors on every device, and each input has a stream of its own."""
        op = case.operator
        inputs = [None if spec.name in case.absent else _draw(case, spec) for spec in case.inputs]
        grads = None
        if case.backward and op.backward_grade:
            shapes = zip(op.output_names, case.output_shapes, strict=True)
            grads = [_draw(case, Input(f"grad {name}", shape), role="grad") for name, shape in shapes]
        return cls(op, inputs, case.options, grads)


@dataclass
class Observed:
    """What a kernel returned. `grads` has an entry for each input, or is None if there was no backward pass."""

    outputs: Sequence[Any]
    grads: Sequence[Any] | None = None
    faults: list[str] = field(default_factory=list)  # other than in the numbers: "it <did this>"
    notes: list[str] = field(default_factory=list)

    def of_pass(self, *, backward: bool) -> Observed:
        """Only the gradients, or only the outputs."""
        return Observed([None] * len(self.outputs), self.grads) if backward else Observed(self.outputs)

    def mismatch(self, call: Call) -> str | None:
        """Why these tensors cannot be the results of that call, if they cannot."""
        op, shapes = call.op, call.output_shapes
        if len(self.outputs) != len(shapes):
            return f"{op.name} has the outputs ({', '.join(op.output_names)}), but there are {len(self.outputs)}"
        floats = [x.dtype for x in call.inputs if x is not None and x.is_floating_point()]
        types = [[dtype] if dtype else floats for dtype in op.output_dtypes or [None] * len(shapes)]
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
            if tensor.dtype not in dtypes:
                return f"{name} should have the dtype {dtype_name(dtypes[0])}, not {dtype_name(tensor.dtype)}"
        return None


def on_cpu(what: str, tensors: Any) -> list[Any]:
    """Tensors or arrays from any device, as a list. A lone tensor counts as a list of one."""
    found = []
    for x in tensors if isinstance(tensors, list | tuple) else [tensors]:
        if x is not None and not isinstance(x, Tensor | np.ndarray | np.generic):
            raise BadInput(f"{what} must hold tensors or None, not {type(x).__name__}.")
        found.append(x.detach().cpu() if isinstance(x, Tensor) else x if x is None else torch.from_numpy(np.array(x)))
    return found


def _draw(case: Case, spec: Input, role: str | None = None) -> Tensor | None:
    random = np.random.Generator(np.random.SFC64([case.seed, zlib.crc32(spec.name.encode())]))
    dtype, values = case.dtype_of(spec), case.setting_for("values", spec.name, role or spec.role)
    if spec.make and (values is None or spec.dtype):
        if (made := spec.make(random)) is None:
            return None
        drawn = made.to(dtype)
    else:
        drawn = parse_values(values or spec.values).draw(spec.shape, dtype, random)
    if case.setting_for("layout", spec.name, role or spec.role) == "expanded" and drawn.dim():
        return drawn[:1].expand(drawn.shape).contiguous()  # all its rows will be one row of memory
    return drawn
