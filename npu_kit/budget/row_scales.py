"""Test the factor that the elements of one row have in common, such as a norm's.

After two roundings to 16 bits, a factor that is 0.3% off hides in each element's budget. It shows in the whole row.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from npu_kit.budget.estimate import Estimate
from npu_kit.budget.score import Scores
from npu_kit.budget.vouching import OWN_RUN, SHAKEN

NARROWEST_ROW = 32
_RUNS = 4


class RowScales:
    """Fits a relative error to each row of a piece, by least squares."""

    def __init__(self, scores: Scores, width: int) -> None:
        self.want, variance = scores.want.view(-1, width), (scores.sigma.square() + scores.ulp.square() / 12)
        weights = self.want / variance.view(-1, width)
        information = (weights * self.want).sum(-1, keepdim=True) + 1e-300
        self._weights, self.sigma = weights / information, information.rsqrt()[:, 0]

    def of(self, values: Tensor) -> Tensor:
        return (self._weights * (values.reshape(self.want.shape) - self.want)).sum(-1)


def wrong_scales(scores: Scores, width: int, dtype: torch.dtype, other: Callable[[int], Estimate | None]) -> Tensor:
    """Return by how much each row whose scale no rounding explains is off. `dtype` is the reference's 16-bit one.

    Rounding itself can scale a row: x times a factor near 1 rounds back to x. So a row may have any scale from none to
    that of the reference's own run. Shaken runs show whether the reference rounds the factor too.
    """
    fit = RowScales(scores, width)
    scale, room = fit.of(scores.got), 6 * fit.sigma + torch.finfo(dtype).eps / 16
    if not (scale.abs() > room).any() or not (own := other(OWN_RUN)):
        return scale[:0]
    sound = torch.stack([scale * 0, fit.of(own.value), fit.of(scores.want.to(dtype))])
    beyond = scale - scale.clamp(*sound.aminmax(dim=0))
    if (beyond.abs() > room).any():
        runs = [other(SHAKEN - run) for run in range(_RUNS)]
        spread = torch.stack([fit.of(y.value) if y else scale for y in runs]).square().mean(0)
        room = room + 4 * (spread.maximum(spread.nanmean()) - fit.sigma.square()).clamp_min(0).sqrt()
    return beyond[beyond.abs() > room]
