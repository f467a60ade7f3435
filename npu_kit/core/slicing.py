"""Take a part of a call, along the axes on which its results are independent.

Pieces, samples and crops all come from here. A tensor's position counts the outputs first, and then the inputs. A
gradient has the position of its input or output.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.reference import Axis, Box
from npu_kit.core.records import Call, Observed
from npu_kit.dtypes import bits_of


@dataclass(frozen=True)
class Cut:
    """An axis of one call, divided into equal slices."""

    places: tuple[int | None, ...]  # by position; None where a tensor lacks the axis, or broadcasts over it
    slices: int  # a slice holds several rows of a longer tensor, so that a group of heads stays with its key


Rows = Mapping[Cut, slice | Tensor]  # the slices to take: a range, or their indices


def shapes_of(output_shapes: Sequence[Sequence[int]], inputs: Sequence[Any]) -> list[Sequence[int]]:
    """Return the shapes by position. An absent input counts as a scalar."""
    return [*output_shapes, *(() if x is None else x.shape for x in inputs)]


def cuts_of(axes: Sequence[Axis], shapes: Sequence[Sequence[int]]) -> list[Cut]:
    """Return those axes that have more than one slice at these shapes."""
    cuts = []
    for axis in axes:
        places = (*axis.outputs, *axis.inputs)
        lengths = [1 if at is None or not shape else shape[at] for at, shape in zip(places, shapes, strict=True)]
        if (slices := math.gcd(*set(lengths) - {1})) > 1:
            cuts.append(Cut(tuple(None if n == 1 else at for at, n in zip(places, lengths, strict=True)), slices))
    return cuts


def box_of(shape: Sequence[int], position: int, rows: Rows) -> Box:
    """Return where the ranges among `rows` lie in one tensor."""
    box = [slice(0, length) for length in shape]
    for cut, chosen in rows.items():
        if (at := cut.places[position]) is not None and isinstance(chosen, slice):
            unit = shape[at] // cut.slices
            box[at] = slice(chosen.start * unit, min(chosen.stop, cut.slices) * unit)
    return tuple(box)


def take_from(tensors: Sequence[Any], rows: Rows, first: int = 0) -> list[Any]:
    """Return the rows of each tensor. `first` is the position of the first one. Ranges give views."""
    return [x if x is None else _taken(x, position, rows) for position, x in enumerate(tensors, first)]


def _taken(x: Tensor, position: int, rows: Rows) -> Tensor:
    x = x[box_of(x.shape, position, rows)]
    picked = [(cut, chosen) for cut, chosen in rows.items() if isinstance(chosen, Tensor)]
    for cut, chosen in sorted(picked, key=lambda pair: len(pair[1]) / pair[0].slices):  # the smallest copy first
        if (at := cut.places[position]) is not None:
            unit = x.shape[at] // cut.slices
            x = bits_of(x).index_select(at, (chosen[:, None] * unit + torch.arange(unit)).flatten()).view(x.dtype)
    return x


def separable(call: Call) -> Call:
    """Return the call in a form that stays the same call when it is cut."""
    inputs, options = call.op.separable(call.inputs, call.options)
    return replace(call, inputs=inputs, options=dict(options))


def take(call: Call, observed: Observed, rows: Rows) -> tuple[Call, Observed]:
    """Return a part of a `separable` call, with its results. A result that sums over a cut axis becomes None."""
    count = len(call.output_shapes)
    results = [None if any(cut.places[at] is None for cut in rows) else y for at, y in enumerate(observed.results)]
    results = take_from(results, rows)
    grads = results[count:] if any(grad is not None for grad in results[count:]) else None
    upstream = take_from(call.grad_outputs, rows) if grads and call.grad_outputs else None
    part = replace(call, inputs=take_from(call.inputs, rows, count), grad_outputs=upstream)
    return part, replace(observed, outputs=results[:count], grads=grads)
