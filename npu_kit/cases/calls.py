"""Make the tensors of a call: draw them for a case, or take a user's own."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.cases.case import Case
from npu_kit.cases.edits import edited, fitted
from npu_kit.cases.values import EDITS, parse_values
from npu_kit.core.records import Call, gradient_name, on_cpu
from npu_kit.core.runner import run
from npu_kit.dtypes import DTYPES, dtype_name
from npu_kit.errors import BadInput
from npu_kit.ops import Op, find_op
from npu_kit.ops.op import Input, Plain


def given_call(op: str | Op, inputs: Any, options: dict[str, Any], grad_outputs: Any = None) -> Call:
    """Return the call with a user's tensors. Raise `BadInput` unless they fit the op and each other."""
    found = find_op(op)
    settings = found.settings(options)
    names, tensors = found.names(settings), on_cpu("inputs", inputs)
    found.expect(0 < len(tensors) <= len(names), f"its inputs are {', '.join(names)}, but {len(tensors)} were given")
    tensors += [None] * (len(names) - len(tensors))
    is_plain = isinstance(found, Plain)  # it checks its own dtypes
    found.expect(
        tensors[0] is not None and (is_plain or tensors[0].is_floating_point()),
        f"{names[0]} must be floating-point",
    )
    for name, x in zip(names, tensors, strict=True):
        known = x is None or not x.is_floating_point() or x.dtype in DTYPES.values() or (is_plain and x.itemsize == 1)
        found.expect(known, f"{name} is {x is None or dtype_name(x.dtype)}; the dtypes are {', '.join(DTYPES)}")
    grads = None if grad_outputs is None else on_cpu("grad_outputs", grad_outputs)
    call = Call(found, tensors, {name: settings[name] for name in found.options}, grads)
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


def drawn_call(case: Case) -> Call:
    """Draw a case's tensors. The same seed gives the same ones on every device, and each input has its own stream."""
    return laid_out(with_gradients(drawn_arguments(case), case), case)


def drawn_arguments(case: Case) -> Call:
    """Draw a case's inputs and settle its options, without upstream gradients and layouts."""
    inputs = [None if spec.name in case.absent else _draw(case, spec) for spec in case.inputs]
    call = edited(fitted(Call(case.operator, inputs, case.options), case), case)
    return _with_unused(call, case) if case.unused_values else call


def with_gradients(call: Call, case: Case) -> Call:
    """Draw upstream gradients, if the case has a backward pass and the call has none yet."""
    if call.grad_outputs or not (case.backward and call.op.backward_grade):
        return call
    grads = [
        _draw(case, Input(gradient_name(name), shape, dtype=dtype if dtype in DTYPES.values() else None), role="grad")
        if not dtype or dtype.is_floating_point
        else None
        for name, shape, dtype in zip(call.op.output_names, call.output_shapes, call.output_dtypes, strict=True)
    ]
    for at, (name, g) in enumerate(zip(call.op.output_names, grads, strict=True)):
        if name.lower() in case.scratch:
            grads[at] = None
        elif g is not None and case.dtypes == "kernel":  # whichever dtype the kernel wants it in holds these values
            grads[at] = g.bfloat16().half().to(g.dtype)
    return replace(call, grad_outputs=grads)


def laid_out(call: Call, case: Case) -> Call:
    """Return the call with values that the case's layouts can hold: one row for all, or the first input's."""
    if case.layout is None:
        return call

    def held(name: str, role: str, x: Tensor | None) -> Tensor | None:
        layout = case.setting_for("layout", name, role)
        if x is not None and layout == "expanded" and x.dim():
            return x[:1].expand(x.shape).contiguous()
        return first if layout == "shared" and role != "grad" and call.could_share(x) else x

    first = call.inputs[0]
    first = held(call.names[0], "data", first)
    upstream = zip(call.op.output_names, call.grad_outputs or (), strict=False)
    return replace(
        call,
        inputs=[held(spec.name, spec.role, x) for spec, x in zip(case.inputs, call.inputs, strict=True)],
        grad_outputs=[held(gradient_name(name), "grad", grad) for name, grad in upstream] or None,
    )


@torch.inference_mode(False)
def _with_unused(call: Call, case: Case) -> Call:
    """Put `unused_values` into the masked and padded places, which are those on which no output depends."""
    leaves = [
        x if x is None or x.dtype not in DTYPES.values() else x.float().clone().requires_grad_() for x in call.inputs
    ]
    try:
        _, slopes = run(
            lambda *inputs: call.op.formula(*inputs, **call.options),
            leaves,
            lambda outputs: [torch.arange(y.numel()).add_(1).sin().view(y.shape) for y in outputs],
        )
    except (RuntimeError, IndexError, ValueError) as error:
        raise BadInput(
            f"unused_values needs the gradient of every input, but the reference raised an error: {error}"
        ) from error
    inputs, values = list(call.inputs), parse_values(str(case.unused_values))
    for at, slope in enumerate(slopes or ()):
        if slope is not None:
            filling = values.draw(tuple(slope.shape), inputs[at].dtype, np.random.default_rng(case.seed))
            inputs[at] = torch.where(slope == 0, filling, inputs[at])
    return replace(call, inputs=inputs)


def drawn_sources(case: Case) -> dict[str, Any]:
    """Draw again the tensors from which a quantised case's inputs were derived."""
    return {spec.derived[0].name: _draw(case, spec.derived[0]) for spec in case.inputs if spec.derived}


def _draw(case: Case, spec: Input, role: str | None = None) -> Tensor | None:
    if spec.derived:
        source: Any = _draw(case, spec.derived[0])
        return spec.derived[1](source).to(case.dtype_of(spec))
    random = np.random.Generator(np.random.SFC64([case.seed, zlib.crc32(spec.name.encode())]))
    dtype, values = case.dtype_of(spec), case.setting_for("values", spec.name, role or spec.role)
    values = None if values and parse_values(values).kind in EDITS else values
    is_named = isinstance(case.values, dict) and spec.name.lower() in case.values
    if spec.make and (values is None or (spec.dtype and not is_named)):
        if (made := spec.make(random)) is None:
            return None
        return made.to(dtype)
    return parse_values(values or spec.values).draw(spec.shape, dtype, random)
