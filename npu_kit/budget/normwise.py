"""The budget of a kernel in another algebraic form, whose errors go with the size of a row and not of an element.

A chunked scan takes exp(T[i] - T[j]) of running sums T, where the recurrence multiplies its decays one by one. T grows
with the chunk, and so does its rounding, which becomes a relative error of every term. The gradient of T is a
difference of terms as large as the outputs times their upstream gradients, and adding it up again leaves their rounding
in every row.
"""

import math
from dataclasses import dataclass, replace

import torch

from npu_kit.budget.estimate import EPS32, Estimate

LONGEST_CHUNK = 256  # steps. A longer scan is cut into chunks, so its running sums grow no further
_LARGEST_SUM = 512  # the rounding of a larger running sum is no longer granted, so that a scale error of 1e-4 fails


@dataclass(frozen=True)
class Normwise:
    length: int  # of the scan, at most
    decay: float  # the mean size of a step's log decay, and at least 1
    operands: torch.dtype | None  # to which the kernel may round the operands of its products
    flow: float  # the sum of the squares of output × upstream gradient

    def widened(self, truth: Estimate, *, is_gradient: bool) -> Estimate:
        """Return the estimate with the variance that its row's size and its row's own variances give each element."""
        if not truth.value.is_floating_point() or not truth.value.numel() or truth.unrounded:
            return truth
        steps, width = min(self.length, LONGEST_CHUNK), next((n for n in truth.value.shape[::-1] if n > 1), 1)
        rounding = EPS32**2 + (torch.finfo(self.operands).eps ** 2 / 4 if self.operands else 0)
        own = (truth.tame * 0 if truth.variance is None else truth.variance.expand(truth.value.shape)).reshape(
            -1, width
        )
        size = (square := truth.square.reshape(-1, width)) + square.mean(-1, keepdim=True)
        variance = own.maximum(own.nanmean(-1, keepdim=True)) + size * (
            rounding / 2 + (min(steps * self.decay, _LARGEST_SUM) * EPS32 / 3) ** 2
        )
        if is_gradient:
            variance += (
                self.flow / truth.value.numel() * rounding * (math.sqrt(steps) if self.operands else 2 * steps) / 4
            )
        return replace(truth, variance=variance.view(truth.value.shape), bias=None, _noise={})
