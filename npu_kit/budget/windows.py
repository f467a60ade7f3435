"""Decompositions of pooling, as a reduction over the places that each window holds."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Windows = tuple[Tensor, Tensor]  # along one axis, as (windows, taps): the places, and which of them count


def _each(setting: Any, rank: int) -> list[int]:
    settings = [setting] if isinstance(setting, int) else list(setting)
    return settings * (rank // len(settings))


def _sliding(
    x: Tensor, rank: int, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Windows]:
    windows = []
    for length, taps, step, pad, gap in zip(
        x.shape[-rank:], *(_each(s, rank) for s in (size, stride or size, padding, dilation)), strict=True
    ):
        count = (length + 2 * pad - gap * (taps - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        count -= ceil_mode and (count - 1) * step >= length + pad
        places = torch.arange(count)[:, None] * step - pad + torch.arange(taps) * gap
        windows.append((places, (places >= 0) & (places < length)))
    return windows


def _adaptive(x: Tensor, rank: int, size: Any) -> list[Windows]:
    windows = []
    for length, count in zip(x.shape[-rank:], _each(size, rank), strict=True):
        steps = torch.arange(count)[:, None]
        places = steps * length // count + torch.arange(length // count + 2)
        windows.append((places, places < ((steps + 1) * length + count - 1) // count))
    return windows


def _joined(x: Tensor, windows: Sequence[Windows]) -> Windows:
    """Join the windows of all the pooled axes into flat places, as (*windows, taps)."""
    rank, places, counted = len(windows), torch.tensor(0), torch.tensor(True)
    for axis, ((own, inside), length) in enumerate(zip(windows, x.shape[-len(windows) :], strict=True)):
        shape = [own.shape[side] if at == axis else 1 for side, at in itertools.product((0, 1), range(rank))]
        places, counted = places * length + own.clamp(0, length - 1).view(shape), counted & inside.view(shape)
    return places.flatten(rank), counted.flatten(rank)


def _values(x: Tensor, places: Tensor, counted: Tensor, outside: float) -> Tensor:
    return x.flatten(1 - places.dim())[..., places].masked_fill(~counted, outside)


def _max_pool(windows: Callable[..., Any], rank: int, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """Return each window's maximum and its place. The backward pass finds the places again, with their doubt."""
    places, counted = _joined(x, windows(x, rank, *settings))
    best, tap = _values(x, places, counted, -math.inf).max(-1, keepdim=True)
    return best.squeeze(-1), places.expand(*best.shape[:-1], -1).gather(-1, tap).squeeze(-1)


def _max_pool_backward(windows: Callable[..., Any], rank: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    places, counted = _joined(x, windows(x, rank, *(rest[:-1] or [grad.shape[-rank:]])))
    values = _values(x, places, counted, -math.inf)
    return _spread(torch.zeros_like(values).scatter(-1, values.argmax(-1, keepdim=True), grad[..., None]), x, places)


def _spread(shares: Tensor, x: Tensor, places: Tensor) -> Tensor:
    flat = torch.zeros_like(x).flatten(1 - places.dim())
    return flat.index_add(-1, places.flatten(), shares.flatten(-places.dim())).view(x.shape)


def _averaged(
    x: Tensor,
    rank: int,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    pads_count: bool = True,
    divisor: int | None = None,
) -> tuple[Tensor, Tensor, Any]:
    windows = _sliding(x, rank, size, stride, padding, 1, ceil_mode)
    sides = zip(windows, x.shape[-rank:], _each(padding, rank), strict=True)
    padded = [(places, places < length + pad) for (places, _), length, pad in sides]
    return *_joined(x, windows), divisor or _joined(x, padded if pads_count else windows)[1].sum(-1)


def _adaptively_averaged(x: Tensor, rank: int, size: Any) -> tuple[Tensor, Tensor, Any]:
    places, counted = _joined(x, _adaptive(x, rank, size))
    return places, counted, counted.sum(-1)


def _avg_pool(windows: Callable[..., Any], rank: int, x: Tensor, *settings: Any) -> Tensor:
    places, counted, divisor = windows(x, rank, *settings)
    return _values(x, places, counted, 0).sum(-1) / divisor


def _avg_pool_backward(windows: Callable[..., Any], rank: int, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    places, counted, divisor = windows(x, rank, *(settings or [grad.shape[-rank:]]))
    return _spread(torch.where(counted, (grad / divisor)[..., None], 0), x, places)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    name.format(rank) + suffix: partial(function, windows, rank)
    for rank in (2, 3)
    for name, windows, forward, backward in (
        ("max_pool{}d_with_indices", _sliding, _max_pool, _max_pool_backward),
        ("adaptive_max_pool{}d", _adaptive, _max_pool, _max_pool_backward),
        ("avg_pool{}d", _averaged, _avg_pool, _avg_pool_backward),
        ("_adaptive_avg_pool{}d", _adaptively_averaged, _avg_pool, _avg_pool_backward),
    )
    for suffix, function in (("", forward), ("_backward", backward))
}
