"""One call of an op, as tensors on the CPU: what went in, and what came back."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.cases.case import Case
from npu_kit.cases.values import parse_values
from npu_kit.dtypes import DTYPES, dtype_name
from npu_kit.errors import BadInput
from npu_kit.ops import Op, find_op
from npu_kit.ops.op import Formula, Input, Plain, Shape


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
    def output_dtypes(self) -> Sequence[torch.dtype | None]:
        return self.op.dtypes_of_outputs(self.inputs, self.options)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest type among the inputs: the one that a stepwise kernel rounds to."""
        floats = (x.dtype for x in self.inputs if x is not None and x.dtype in DTYPES.values())
        return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    @cached_property
    def is_finite(self) -> bool:
        return all(x is None or x.float().isfinite().all() for x in (*self.inputs, *(self.grad_outputs or ())))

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
        is_plain = isinstance(found, Plain)  # it checks its own dtypes
        found.expect(
            tensors[0] is not None and (is_plain or tensors[0].is_floating_point()),
            f"{names[0]} must be floating-point",
        )
        for name, x in zip(names, tensors, strict=True):
            known = (
                x is None or not x.is_floating_point() or x.dtype in DTYPES.values() or (is_plain and x.itemsize == 1)
            )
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
        call = cls(op, inputs, case.options)
        call = call.with_gradients(case) if case.backward else call
        return (call._with_unused(case) if case.unused_values else call).laid_out(case)

    def with_gradients(self, case: Case) -> Call:
        """With drawn upstream gradients, if the op has any."""
        outputs = zip(self.op.output_names, self.output_shapes, self.output_dtypes, strict=True)
        specs = [Input(f"grad {n}", s, dtype=d if d in DTYPES.values() else None) for n, s, d in outputs]
        grads = [_draw(case, spec, role="grad") for spec in specs if self.op.backward_grade]
        grads = [g if not d or d.is_floating_point else None for g, d in zip(grads, self.output_dtypes, strict=False)]
        return replace(self, grad_outputs=grads or None)

    def laid_out(self, case: Case) -> Call:
        """With the values that the case's layouts can hold: one row for all, or the first input's."""
        if case.layout is None:
            return self

        def fitted(name: str, role: str, x: Tensor | None) -> Tensor | None:
            layout = case.setting_for("layout", name, role)
            if x is not None and layout == "expanded" and x.dim():
                return x[:1].expand(x.shape).contiguous()
            return first if layout == "shared" and role != "grad" and self.could_share(x) else x

        first = self.inputs[0]
        first = fitted(self.names[0], "data", first)
        upstream = zip(self.op.output_names, self.grad_outputs or (), strict=False)
        return replace(
            self,
            inputs=[fitted(spec.name, spec.role, x) for spec, x in zip(case.inputs, self.inputs, strict=True)],
            grad_outputs=[fitted(f"grad {name}", "grad", grad) for name, grad in upstream] or None,
        )

    def could_share(self, x: Tensor | None) -> bool:
        return x is not None and (x.shape, x.dtype) == (self.inputs[0].shape, self.inputs[0].dtype)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _with_unused(self, case: Case) -> Call:
        """Masked and padded places are those on which no output depends."""
        leaves = [
            x if x is None or x.dtype not in DTYPES.values() else x.float().clone().requires_grad_()
            for x in self.inputs
        ]
        wanted = [x for x in leaves if x is not None and x.requires_grad]
        returned = self.op.formula(*leaves, **self.options)
        outputs = [y for y in (returned if isinstance(returned, tuple | list) else [returned]) if y.requires_grad]
        weights = [torch.arange(y.numel()).add_(1).sin().view(y.shape).to(y.dtype) for y in outputs]
        slopes = iter(torch.autograd.grad(outputs, wanted, weights, materialize_grads=True) if outputs else ())
        inputs, values = list(self.inputs), parse_values(str(case.unused_values))
        for at in (at for at, x in enumerate(leaves) if outputs and x is not None and x.requires_grad):
            filling = values.draw(tuple(inputs[at].shape), inputs[at].dtype, np.random.default_rng(case.seed))
            inputs[at] = torch.where(next(slopes) == 0, filling, inputs[at])
        return replace(self, inputs=inputs)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def run_plainly(self, formula: Formula, wanted: Sequence[Any] | None, dtype: torch.dtype | None = None) -> Observed:
        """By torch on the CPU, in `dtype` or the inputs' own. An input gets a gradient unless its `wanted` is None."""
        inputs: list[Any] = [
            x if x is None else x.to(dtype if dtype and x.is_floating_point() else x.dtype, copy=True)
            for x in self.inputs
        ]
        leaves = {at: inputs[at].requires_grad_() for at, each in enumerate(wanted or ()) if each is not None}
        with torch.autocast("cpu", enabled=False):
            returned = formula(*inputs)
        outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
        observed = Observed([y.detach() for y in outputs])
        if leaves:
            upstream = zip(outputs, self.grad_outputs or (), strict=True)
            ys, seeds = zip(*((y, g.to(y)) for y, g in upstream if g is not None and y.requires_grad), strict=True)
            found = iter(torch.autograd.grad(ys, list(leaves.values()), seeds, materialize_grads=True))
            observed.grads = [next(found) if at in leaves else None for at in range(len(inputs))]
        return observed

    def is_widened_loss(self, name: str, y: Any) -> bool:
        """Kernels keep a loss in float32, whatever the dtype of the logits."""
        is_float32 = isinstance(y, Tensor) and y.dtype is torch.float32 and self.dtype is not torch.float32
        own_dtype = dict(zip(self.op.output_names, self.output_dtypes, strict=True)).get(name)
        return is_float32 and not own_dtype and (name == "loss" or y.dim() == 0 < self.inputs[0].dim() - 1)


@dataclass(frozen=True)
class Damage:
    """To memory that the kernel had no right to write."""

    tensor: str
    is_beside: bool  # the tensor itself was there to be written

    def __str__(self) -> str:
        return f"writes outside the bounds of {self.tensor}" if self.is_beside else f"overwrote its input {self.tensor}"


@dataclass
class Observed:
    """What a kernel returned. `grads` has an entry for each input, or is None if there was no backward pass."""

    outputs: Sequence[Any]
    grads: Sequence[Any] | None = None
    damage: list[Damage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    autocast: torch.dtype | None = None  # if the caller's autocast changed what the kernel computes

    def of_pass(self, *, backward: bool) -> Observed:
        """Only the gradients, or only the outputs."""
        return Observed([None] * len(self.outputs), self.grads) if backward else Observed(self.outputs)

    def mismatch(self, call: Call, *, any_float: bool = False) -> str | None:
        """Why these tensors cannot be the results of that call, if they cannot."""
        op, shapes, any_float = call.op, call.output_shapes, any_float or call.op.any_output_dtype
        if len(self.outputs) != len(shapes):
            return f"{op.name} has the outputs ({', '.join(op.output_names)}), but there are {len(self.outputs)}"
        floats = [x.dtype for x in call.inputs if x is not None and x.is_floating_point()]
        floats += list(DTYPES.values()) if any_float else [self.autocast, torch.float32] if self.autocast else []
        floats += [torch.float32, torch.float64] * op.as_written  # for a reference that returns float64
        is_loose = any_float or self.autocast
        types = [floats if not d or (is_loose and d in floats) else [d] for d in call.output_dtypes]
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
    """Tensors or arrays from any device, as a list. A lone tensor counts as a list of one."""
    found = []
    for x in tensors if isinstance(tensors, list | tuple) else [tensors]:
        if x is not None and not isinstance(x, Tensor | np.ndarray | np.generic):
            raise BadInput(f"{what} must hold tensors or None, not {type(x).__name__}.")
        found.append(x.detach().cpu() if isinstance(x, Tensor) else x if x is None else torch.from_numpy(np.array(x)))
    return found


def drawn_sources(case: Case) -> dict[str, Any]:
    return {spec.derived[0].name: _draw(case, spec.derived[0]) for spec in case.inputs if spec.derived}


def _draw(case: Case, spec: Input, role: str | None = None) -> Tensor | None:
    if spec.derived:
        source: Any = _draw(case, spec.derived[0])
        return spec.derived[1](source).to(case.dtype_of(spec))
    random = np.random.Generator(np.random.SFC64([case.seed, zlib.crc32(spec.name.encode())]))
    dtype, values = case.dtype_of(spec), case.setting_for("values", spec.name, role or spec.role)
    if spec.make and (values is None or spec.dtype):
        if (made := spec.make(random)) is None:
            return None
        return made.to(dtype)
    return parse_values(values or spec.values).draw(spec.shape, dtype, random)
