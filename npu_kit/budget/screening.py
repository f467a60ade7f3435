"""Clear results without their σ. No σ is below `ULP_FLOOR`, so an element that is rounded correctly always passes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.estimate import HEADROOM, Z_LIMIT, Estimate
from npu_kit.budget.score import score
from npu_kit.dtypes import DTYPES, bits_of


class Cleared(NamedTuple):
    """Elements of one result that pass at any σ."""

    position: int
    elements: int
    max_ulp: float


def clear(position: int, got: Tensor, truth: Estimate) -> Cleared | None:
    """Compare a result with its true values alone. Return None if some element needs its σ."""
    is_plain = got.dtype in DTYPES.values() and not (truth.choice or truth.unrounded or truth.has_writes)
    if not (is_plain and got.shape == truth.value.shape and truth.peak < torch.finfo(got.dtype).max / HEADROOM):
        return None
    got, want = got.reshape(-1), truth.value.reshape(-1)
    others = torch.from_numpy(np.flatnonzero(bits_of(got).numpy() != bits_of(want.float().to(got.dtype)).numpy()))
    if not len(others):
        return Cleared(position, len(got), 0.5)
    scores = score(got[others], Estimate(want[others]))  # at the least σ
    # The rms leaves out zeros. Below 1 it cannot carry the whole tensor's over its limit.
    is_small = scores.z.max() <= 1 or scores.z.square().sum() <= np.count_nonzero(want.numpy())
    is_clear = scores.ordinary and scores.z.max() <= Z_LIMIT and is_small
    return Cleared(position, len(got), scores.ulps.max().item()) if is_clear else None
