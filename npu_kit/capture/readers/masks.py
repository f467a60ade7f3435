"""Attention masks as programs write them, turned into the catalogue's: bool, with True for visible."""

import math

import torch
from torch import Tensor

from npu_kit.capture.readers.reading import only_if
from npu_kit.capture.recorded import Recorded

_HIDES = -9000  # models add -10000, which bfloat16 rounds to -9984, or the dtype's minimum, or -Inf
_VANISHES = 200  # exp(-200) is zero in float32


def settle_additive_mask(recorded: Recorded) -> None:
    q, k, _, mask = recorded.inputs
    if mask is None or not mask.is_floating_point():
        return
    visible = mask == 0
    only_if((visible | (mask <= _HIDES)).all(), "the mask is a bias")
    finite = ~visible & mask.isfinite()
    if finite.any():
        scale = recorded.options["scale"] or q.shape[-1] ** -0.5
        largest = abs(scale) * math.prod(x.double().norm(dim=-1).nan_to_num().max().item() for x in (q, k))
        only_if(2 * largest + _VANISHES < -mask[finite].max().item(), "the mask is a bias")
    recorded.inputs[3] = visible
    _leave_unjudged(recorded, finite.any(-1, keepdim=True))


def settle_fused_mask(recorded: Recorded) -> None:
    if recorded.inputs[3] is not None:
        _leave_unjudged(recorded, torch.tensor(True))


def _leave_unjudged(recorded: Recorded, filled: Tensor) -> None:
    """A row that is hidden whole by a finite value has no defined result. It is given the op's, which is zero."""
    rows = filled & ~recorded.inputs[3].any(-1, keepdim=True)
    if recorded.outputs and rows.any():
        recorded.unjudged = rows
        recorded.outputs[0] = recorded.outputs[0].masked_fill(rows, 0)
        recorded.notes.append("Rows that the mask hides whole, with a finite value, are not judged.")


def band(queries: int, keys: int, *, before: int, after: int, shift: int) -> Tensor:
    """Query i sees the keys from i + shift - before to i + shift + after."""
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - shift
    return (distance >= -before) & (distance <= after)
