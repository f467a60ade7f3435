"""What a quantisation scheme loses against full precision. It stands beside the verdict, and never decides it."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from npu_kit.errors import BadInput

_KEPT = 4096


@dataclass(frozen=True)
class Loss:
    relative: float  # the rms of the difference, as a share of the rms at full precision
    full: np.ndarray = field(repr=False)  # an even sample, for the plot
    quantised: np.ndarray = field(repr=False)

    @classmethod
    def of(cls, quantised: Tensor, full: Tensor) -> "Loss | None":
        """Measure the loss over the elements that are finite on both sides. Return None if those are all zero."""
        if not isinstance(full, Tensor) or full.shape != quantised.shape:
            raise BadInput(f"unquantised must be a tensor with the first result's shape, {tuple(quantised.shape)}.")
        quantised, full = (x.detach().cpu().double().flatten() for x in (quantised, full))
        is_finite = (quantised - full).isfinite()
        quantised, full = quantised[is_finite], full[is_finite]
        every = len(full) // _KEPT | 1
        if not full.any():
            return None
        return cls(
            ((quantised - full).norm() / full.norm()).item(),
            full[::every].numpy().copy(),
            quantised[::every].numpy().copy(),
        )

    def __str__(self) -> str:
        return f"Apart from the verdict, the scheme loses {100 * self.relative:.2g}% against full precision (rms)."
