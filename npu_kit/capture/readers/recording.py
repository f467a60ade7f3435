"""Build the `Recorded` of a call from its `Reading`, its results and its gradients."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.fused.modes.attention import PackedAttention
from npu_kit.capture.recorded import Recorded
from npu_kit.errors import BadInput
from npu_kit.reading.reading import NotCovered, Operand, Reading, only_if

_HIDES = -9000  # models add -10000, which bfloat16 rounds to -9984, or the dtype's minimum, or -Inf
_VANISHES = 200  # exp(-200) is zero in float32


def record(reading: Reading, returned: Sequence[Any], *, autocast: Any, strided: bool) -> Recorded:
    """Return the forward pass of a call, given CPU copies of what it returned.

    `autocast` is autocast's dtype, or True if that is not known. `strided` says that the first input may not have been
    contiguous.
    """
    if not isinstance(reading.op, str):
        recorded = Recorded(reading.op, {}, list(reading.inputs), list(returned), autocast=autocast)
        return replace(recorded, require=reading.keywords.get("require"), keywords=reading.keywords)
    outputs = [output.arrange(returned[output.index]) for output in reading.outputs]
    recorded = Recorded(reading.op, reading.options, reading.arranged(outputs[0].dtype, bool(autocast)), outputs)
    recorded.notes += reading.notes
    if reading.splits_if_strided and strided and outputs[0].element_size() < 4:
        recorded.is_split = True
    if reading.op == "attention":
        _convert_mask(reading, recorded)
    try:
        shapes = recorded.call.output_shapes
    except BadInput as error:
        raise NotCovered(str(error).removeprefix(f"{reading.op}: ").rstrip(".")) from None
    only_if(any(map(math.prod, shapes)), "empty")
    recorded.outputs = [
        y.reshape(shape) if y.numel() == torch.Size(shape).numel() else y
        for y, shape in zip(recorded.outputs, shapes, strict=True)
    ]
    if isinstance(op := recorded.call.op, PackedAttention) and recorded.outputs[0].shape == shapes[0]:
        _settle_hidden_rows(recorded, *op.hidden_rows(recorded.inputs))
    return recorded


def add_backward(
    reading: Reading, recorded: Recorded, arriving: Mapping[int, Tensor], leaving: Mapping[int, Tensor]
) -> None:
    """Add a call's gradients to `recorded`, unless they cannot be judged.

    `arriving` holds gradients by the index of a returned value, and `leaving` by the `id` of an argument.
    """
    defined = {index for output in reading.outputs for index in output.sources}
    if any(index not in defined and grad.any() for index, grad in arriving.items()):
        recorded.notes.append("Judged forward only: a gradient arrived at a result that the op does not define.")
        return
    grad_outputs: list[Any] = []
    for output, y in zip(reading.outputs, recorded.outputs, strict=True):
        shares = [output.arrange(arriving[i]).reshape(y.shape) for i in output.sources if i in arriving]
        grad_outputs.append(sum(shares[1:], shares[0]) if shares else None)
    grad_inputs = [_gradient(*pair, leaving) for pair in zip(reading.operands, recorded.inputs, strict=True)]
    if all(grad is None for grad in grad_outputs) or all(grad is None for grad in grad_inputs):
        return
    if recorded.unjudged is not None and (grad_outputs[0] * recorded.unjudged).any():
        recorded.notes.append("Judged forward only: a gradient arrived at a fully masked row.")
        return
    recorded.grad_outputs, recorded.grad_inputs = grad_outputs, grad_inputs


def only_read(
    reading: Reading, recorded: Recorded, originals: dict[int, Tensor]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the name, the program's tensor and the copy of each input that the call must not change."""
    call = recorded.call
    for name, x in zip(call.names, (operand.tensor for operand in reading.operands), strict=False):
        if x is not None and id(x) in originals and name not in call.op.written and name.lower() not in reading.reuses:
            yield name, originals[id(x)], x


def _gradient(operand: Operand, x: Tensor | None, leaving: Mapping[int, Tensor]) -> Tensor | None:
    grad = leaving.get(id(operand.tensor))
    if grad is None or x is None or not operand.has_gradient or not x.is_floating_point():
        return None
    # The gradient of a widened input may have been narrowed again, and is then too coarse for the wide budget.
    return None if grad.element_size() < x.element_size() else operand.arrange(grad).to(x.dtype)


def ensure_mask_is_covered(reading: Reading) -> None:
    """Raise `NotCovered` before the call runs if `record` would refuse its attention mask afterwards."""
    if reading.op == "attention":
        _boolean_mask(reading.arranged(reading.first.dtype, autocast=False), reading.options["scale"])


def _boolean_mask(inputs: Sequence[Any], scale: float | None) -> tuple[Tensor | None, Tensor]:
    """Return attention's mask as bool, with True for visible, and the rows in which a finite value hides a key.

    Raise `NotCovered` for an additive mask that does more than hide keys.
    """
    q, k, _, mask = inputs
    if mask is None or not mask.is_floating_point():
        return mask, torch.tensor(False)
    visible = mask == 0
    only_if((visible | (mask <= _HIDES)).all(), "the mask is a bias")
    finite = ~visible & mask.isfinite()
    if finite.any():
        norms = math.prod(x.double().norm(dim=-1).nan_to_num().max().item() for x in (q, k))
        largest = abs(scale or q.shape[-1] ** -0.5) * norms
        only_if(2 * largest + _VANISHES < -mask[finite].max().item(), "the mask is a bias")
    return visible, finite.any(-1, keepdim=True)


def _convert_mask(reading: Reading, recorded: Recorded) -> None:
    """Give an attention call the catalogue's boolean mask."""
    visible, filled = _boolean_mask(recorded.inputs, reading.options["scale"])
    recorded.inputs[3] = visible
    if visible is not None and (rows := (filled | reading.mask_is_finite) & ~visible.any(-1, keepdim=True)).any():
        _settle_hidden_rows(recorded, rows, recorded.inputs[2].float().abs().amax((-3, -2), keepdim=True))


def _settle_hidden_rows(recorded: Recorded, rows: Tensor, largest: Tensor) -> None:
    """Give rows that a finite value hides whole the op's result, which is zero, if they are no larger than the values.

    Such a row may be zero or any mean of the values.
    """
    if rows.any():
        recorded.unjudged, y = rows, recorded.outputs[0]
        recorded.outputs[0] = y.masked_fill(rows & (y.float().abs() <= 1.02 * largest), 0)
        recorded.notes.append("Rows that the mask hides whole, with a finite value, need only be no larger than v.")
