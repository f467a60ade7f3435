"""The arithmetic of a card's matrix unit, after Khattak and Mikaitis (doi:10.1145/3830409).

A unit takes a block of exact products and its accumulator. It cuts each of them toward zero, on the grid of the
largest, adds them, and cuts the sum. So a long sum of terms of one sign comes out too small.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

_MEAN_ULP = 0.75  # of a growing sum, at most, in units of its mean size times float32's eps
_SAMPLE = 256  # sums that are replayed to measure a narrow unit's error


@dataclass(frozen=True)
class MatrixUnit:
    block: Annotated[int, Field(ge=1, le=1024)]  # products that are added at once
    bits: Annotated[int, Field(ge=8, le=40)]  # fraction bits that each of them keeps
    run: Annotated[int, Field(ge=0)] = 0  # products after which a kernel moves the sum to float32. 0: never

    @property
    def is_narrow(self) -> bool:
        return self.bits < 23

    @property
    def loss(self) -> float:
        """What one term loses on average, as a share of the running sum."""
        grid = 2.0**-self.bits
        return _MEAN_ULP * (grid + max(2.0**-23 - grid, 0) / self.block) / 2

    def add_up(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the sums of `a * b` along the last axis, as the unit gives them. Both are finite, and in float64."""
        a, b = torch.broadcast_tensors(a, b)
        if 0 < self.run < a.shape[-1]:
            return MatrixUnit(self.block, self.bits).add_up(_in_groups(a, self.run), _in_groups(b, self.run)).sum(-1)
        left, right = (_in_groups(x, self.block).movedim((-2, -1), (0, 1)).numpy() for x in (a, b))
        total, dropped = np.zeros(a.shape[:-1]), 52 - min(self.bits, 23)
        # A product is not normalised first: its exponent is the sum of its factors'.
        for products, top in zip(left * right, (_binade(left) * _binade(right)).max(1), strict=True):
            grid = np.maximum(top, _binade(total)) * 2.0**-self.bits + 1e-300
            total = np.asarray((np.trunc(products / grid).sum(0) + np.trunc(total / grid)) * grid)
            total = (total.view(np.int64) >> dropped << dropped).view(np.float64)
        return torch.as_tensor(total)

    def measure(self, left: Tensor, right: Tensor) -> tuple[float, float]:
        """Replay some of the sums in `left @ right.mT`, and return the two parts of their error.

        The first is a share of the result, and the second a share of the root of the terms' summed squares.
        """
        a, b = (x.flatten(0, -2) for x in (left, right))
        a, b = (x[(torch.arange(_SAMPLE) * turn % 1 * len(x)).long()] for x, turn in ((a, 0.618034), (b, 0.754878)))
        size = (a * b).norm(dim=-1) + 1e-300
        true = (a * b).sum(-1) / size
        error = self.add_up(a, b) / size - true
        bias = (error @ true / (true @ true + 1e-300)).item()
        return abs(bias), math.sqrt((error - bias * true).square().mean())


@dataclass(frozen=True)
class MatrixUnits:
    """A chip's unit for each kind of operand. None: the chip rounds such sums to nearest, as a CPU does."""

    half: MatrixUnit | None = None
    hf32: MatrixUnit | None = None
    float8: MatrixUnit | None = None
    float32: MatrixUnit | None = None

    @classmethod
    def all_like(cls, unit: MatrixUnit) -> "MatrixUnits":
        return cls(unit, unit, unit, unit)

    def of(self, dtype: torch.dtype, *, hf32: bool) -> MatrixUnit | None:
        """Return the unit that multiplies operands of this dtype."""
        return {1: self.float8 or self.half, 2: self.half}.get(dtype.itemsize, self.hf32 if hf32 else self.float32)


def _in_groups(x: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))


def _binade(x: np.ndarray) -> np.ndarray:
    return (x.view(np.int64) & (0x7FF << 52)).view(np.float64)
