"""Measure how far a port's tensor lies from the true one, in multiples of the reference's own rounding error."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

LIMIT = 4.0  # for a whole tensor. One row may lie twice as far
BLIND = 0.25  # a point at which a larger error would pass is not judged
_ROW = 64  # elements: the error of fewer varies too much from one sound rounding to the next
_MASK = 1e8


@dataclass(frozen=True)
class Gap:
    """The errors at one point. Both are relative to each row's size, and are averaged over the rows."""

    error: float  # of the port
    floor: float  # of the reference, and at least one rounding
    ratio: float  # of the two, over the whole tensor or else half that of the worst row
    rows_beyond: int = 0

    @property
    def sensitivity(self) -> float:
        """The relative error that would have been seen."""
        return LIMIT * self.floor

    @property
    def is_beyond(self) -> bool:
        return self.ratio > LIMIT


def least_floor(dtype: torch.dtype) -> float:
    """Return the error of one rounding to 16 bits. In float32, sound sums and library functions differ by several."""
    return torch.finfo(dtype).eps / 4 if dtype.itemsize == 2 else 4 * torch.finfo(torch.float32).eps


def measure(got: Tensor, own: Tensor, true: Tensor, least: float) -> Gap:
    """Return the gap of the port's tensor. `own` is the reference's in the port's dtype, and `true` in float64.

    Each row counts by its own size, so that one huge token cannot hide the others. A NaN or Inf for a finite true
    value is infinitely far. If the true values hold NaN, the floor is infinite.
    """
    widths = [math.prod(true.shape[axis:]) for axis in range(true.dim())]
    width = min((each for each in widths if each >= _ROW), default=true.numel())
    wide, least = got.double(), least * (2 if width < _ROW else 1)
    if own is got and torch.equal(wide, true.double()):  # it has just been taken over, at another module's boundary
        return Gap(0, least, 0)
    error = wide - true
    rows = [x.reshape(-1, width) for x in (error, error if own is got else own.double() - true, true.double())]
    norms, is_lost = _norms(rows), False
    if not norms.max() < _MASK:
        is_skipped = (true == wide) & true.isinf() | (true < -_MASK) & (wide < -6e4) | true.isnan()
        rows = [x.masked_fill(is_skipped.reshape(x.shape), 0) for x in rows]
        # An overflow of the reference excuses nothing.
        norms = _norms([x.nan_to_num(*[big] * 3) for x, big in zip(rows, (math.inf, 0, 0), strict=True)])
        is_lost = bool(true.isnan().any())
    sizes = norms[2][norms[2] > 0]
    error, floor = norms[:2] / norms[2].clip(np.median(sizes) / 16 if len(sizes) else 1e-30)  # a row may cancel
    whole, usual = _rms(error), _rms(floor.clip(least))
    by_row = error / floor.clip(usual) / 2
    if by_row.max() > LIMIT / 2:  # where one element carries a row, the row's error is that of one noisy sample
        peaks = rows[2].nan_to_num(0, 0, 0).abs().amax(1).numpy() / norms[2].clip(1e-30)
        by_row = error / floor.clip(usual).clip(2 * least * peaks) / 2
    return Gap(
        whole, math.inf if is_lost else usual, max(whole / usual, by_row.max().item()), int((by_row > LIMIT).sum())
    )


def _norms(tensors: list[Tensor]) -> np.ndarray:
    return np.stack([torch.linalg.vector_norm(x, dim=1).numpy() for x in tensors])


def _rms(values: Any) -> float:
    return math.sqrt(values @ values / len(values))
