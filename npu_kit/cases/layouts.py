"""The ways that a tensor can lie in memory. Each is a view into a larger buffer, whose gaps show stray access."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

GUARD = 256  # elements on each side of a tensor that a kernel writes to


@dataclass(frozen=True)
class View:
    """`buffer.as_strided(shape, strides, offset)`, on a flat buffer of `size` elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    size: int

    @property
    def arguments(self) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        return self.shape, self.strides, self.offset

    def of(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided(*self.arguments)


def view_for(shape: tuple[int, ...], layout: str, guard: int = 0) -> View:
    """Return the view that has this layout, with `guard` elements on each side.

    transposed: the last two axes swapped; chunked: the second half of rows twice as long; stepped: every other
    element; offset: starts one element in, so is not aligned; expanded: the first axis has stride 0.
    """
    order, widths = list(range(len(shape))), [max(length, 1) for length in shape]
    unit, offset = (2 if layout == "stepped" else 1), int(layout == "offset")
    if layout == "transposed":
        order[-2:] = order[-2:][::-1]
    if layout == "chunked" and shape:
        offset, widths[-1] = widths[-1], 2 * widths[-1]
    strides = [
        unit * math.prod(widths[later] for later in order[order.index(axis) + 1 :]) for axis in range(len(shape))
    ]
    if layout == "expanded" and shape:
        strides[0] = 0
    return _view(shape, tuple(strides), offset, guard)


def view_like(x: Tensor, guard: int = 0) -> View:
    return _view(tuple(x.shape), x.stride(), 0, guard)


def _view(shape: tuple[int, ...], strides: tuple[int, ...], offset: int, guard: int) -> View:
    span = 1 + sum((max(length, 1) - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return View(tuple(shape), strides, guard + offset, 2 * guard + offset + span)


def is_plain(shape: tuple[int, ...], layout: str | None) -> bool:
    """Return whether the layout changes nothing, as transposing a vector does not."""
    view = view_for(shape, layout or "contiguous")
    return not view.offset and view.of(torch.empty(view.size, device="meta")).is_contiguous()
