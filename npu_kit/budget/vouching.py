"""Judge the elements whose budget is lost, or is so wide that it says nothing.

Each must be near a value that it could rightly have: the true one, that of the reference's own run, or one that follows
from other choices. If it is not, it fails where those values can be listed. Elsewhere nothing vouches for it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.estimate import HEADROOM, Z_LIMIT, Estimate
from npu_kit.budget.score import Scores, Slack
from npu_kit.errors import NoBudgetRule

# The ways to get other values: as torch runs the reference, with the largest numbers in place of infinite inputs, and
# with no step overflowing. From `SHAKEN` down, a way is a run with shaken roundings. From 0 up, it is a set of choices.
OWN_RUN, AT_THE_LIMIT, NO_OVERFLOW, SHAKEN = -1, -2, -3, -4
_WAYS = 32
_MASKED = 1e4  # a larger value says nothing of the size of its neighbours
_SAMPLE = 512


def vouch(
    scores: Scores,
    truth: Estimate,
    dtype: torch.dtype,
    slack: Slack,
    other: Callable[[int], Estimate | None],
    rescore: Callable[[Estimate], Scores],
    sharpens: bool,
) -> None:
    """Count in `scores` the elements that nothing vouches for, and give an infinite z to those that fail."""
    width = truth.value.shape[-1:] or (1,)
    if truth.has_choices and (sharpens or 4 * scores.sigma.isnan().sum() > len(scores.z)) and (settled := other(0)):
        for centre in filter(None, (settled, other(OWN_RUN)) if len(scores.z) else ()):
            _adopt(scores, rescore(replace(settled, value=centre.value)), width)
    sample = scores.want.numpy()[:: len(scores.want) // _SAMPLE | 1]
    rms = math.sqrt(np.square(sample[np.abs(sample) < _MASKED]).sum() / max(len(sample), 1))
    # What shares memory may depend on strides, as after `contiguous`, and the budget's tensors have other ones.
    if truth.has_writes and (scores.z <= Z_LIMIT).all() and (own := other(OWN_RUN)):
        gap = (own.value.flatten() - scores.want).nan_to_num(0.0, 0.0, 0.0).abs()
        if (gap > 64 * scores.sigma + scores.ulp + rms / 4).any():
            raise NoBudgetRule("a write in place, which has another effect when torch runs it", "Write to a clone.")
    if not len(sample) or (scores.ordinary and (not dtype.is_floating_point or scores.error.max() <= rms / 4)):
        return
    if scores.ordinary and _is_narrow(scores):
        return
    narrow, room = _rooms(scores, width, dtype)
    room, got = room + (slack.at(scores.want) if slack else 0), scores.got
    largest = torch.finfo(dtype).max / HEADROOM if dtype.is_floating_point else math.inf
    undefined = scores.want.isnan() | _flat(truth.undefined, truth)
    may_break = undefined | (scores.want.abs() >= largest)
    astray = ~(scores.sigma <= narrow) & (scores.error > room)
    astray &= ~(_flat(truth.unspecified, truth) & (got.isfinite() | (dtype.itemsize == 1)))
    astray &= ~(may_break & ~got.isfinite()) & ~(undefined & (got == 0))
    dropped_inf = astray & scores.want.isinf() & got.isfinite() & scores.sigma.isnan()
    for way, among in ((OWN_RUN, ~dropped_inf), (AT_THE_LIMIT, undefined)):
        if (may_match := astray & among & got.isfinite()).any() and (own := other(way)):
            astray &= ~(may_match & (rescore(own).error <= room))
    if (astray & got.isfinite() & scores.sigma.isnan()).any() and (unbounded := other(NO_OVERFLOW)):
        each = rescore(unbounded)
        astray &= ~(each.sigma.isfinite() & (each.z <= Z_LIMIT) & (each.error <= Z_LIMIT * narrow))
    wrong = dropped_inf
    if astray.any() and truth.has_choices and scores.z.max() <= Z_LIMIT and (settled := other(0)):
        astray, listed, chosen = _among_choices(astray, settled, other, rescore, narrow, room)
        wrong = (dropped_inf & ~chosen) | (astray & listed)
    scores.z.masked_fill_(wrong, math.inf)
    scores.unvouched, scores.wrong_non_finite = int(astray.sum()), int((astray & ~got.isfinite()).sum())


def _is_narrow(scores: Scores) -> bool:
    """Return whether every σ is of use. This is a quick form of the usual case in `_rooms`."""
    size = scores.want.abs()
    rms = size.square().mean().sqrt() if size.max() < _MASKED else 0
    return bool((size.clamp_min_(rms) >= Z_LIMIT * scores.sigma).all())


def _adopt(scores: Scores, chosen: Scores, width: tuple[int, ...]) -> None:
    """Judge each row that fits one set of choices by their far narrower budget.

    Among many experts most tokens have a near tie, and so most rows would else have no budget.
    """
    z = chosen.z.view(-1, *width)
    fits = (z.amax(-1, keepdim=True) <= Z_LIMIT) & (z.square().mean(-1, keepdim=True) <= 1)
    fits = fits.expand(z.shape).reshape(-1) & chosen.sigma.isfinite() & ~(scores.sigma < 2 * chosen.sigma)
    for name in ("want", "error", "ulp", "ulps", "sigma", "z"):
        setattr(scores, name, getattr(chosen, name).where(fits & chosen.want.isfinite(), getattr(scores, name)))


def _flat(mask: Tensor | None, truth: Estimate) -> Tensor:
    return torch.tensor(False) if mask is None else mask.expand(truth.value.shape).reshape(-1)


def _rms(x: Tensor) -> Any:
    """Return the rms along the last axis, without NaN, Inf and what a mask has filled in."""
    usual = x.square().where(x.abs() < _MASKED, math.nan).nanmean(-1, keepdim=True)
    finite = x.square().where(x.isfinite(), math.nan).nanmean(-1, keepdim=True)
    return usual.where(usual > 0, finite).nan_to_num(0).sqrt()


def _rooms(scores: Scores, width: tuple[int, ...], dtype: torch.dtype) -> tuple[Any, Any]:
    """Return the largest σ that is of use, and how far an element with a larger one may be from a right value.

    An element without a budget gets a typical one. One with a wide budget is bounded by the tensor's own sizes: loosely
    if it is alone, as after a kink, and closely if most of its row is like it.
    """
    if not dtype.is_floating_point:
        return torch.finfo(torch.float64).max, 0.5
    size, rms, sigma = scores.want.abs().nan_to_num(0.0, 0.0), _rms(scores.want), scores.sigma
    own = size + _rms(scores.want.view(-1, *width)).minimum(rms).expand(-1, *width).reshape(-1)
    typical = (sigma / own)[size > 0].nanmedian().nan_to_num(0.0)
    narrow = (size.maximum(rms) / Z_LIMIT).maximum(4 * typical * own).maximum(scores.ulp)
    is_wide = (sigma > narrow).view(-1, *width)
    is_row = ((2 * is_wide.sum(-1, keepdim=True) > width[0]) & (width[0] >= 8)).expand(-1, *width).reshape(-1)
    if_wide = torch.where(is_row, size.maximum(rms) / 4, size / 4 + Z_LIMIT * rms)
    return narrow, if_wide.where(sigma.isfinite(), (Z_LIMIT * typical).clamp_max(0.25) * own) + 4 * scores.ulp


def _among_choices(
    astray: Tensor, settled: Estimate, other: Any, rescore: Any, narrow: Any, room: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the elements that no choices explain, those whose values were all listed, and those that choices affect.

    The ways are drawn at random. The list counts as whole where they all gave one of two values, or for a result that
    is NaN or far beyond all of them.
    """
    first = rescore(settled)
    chosen, second, peak = first.sigma.isfinite(), first.want, first.want.abs().nan_to_num(0.0, 0.0).max()
    has_budget, is_binary = chosen.clone(), chosen & (not settled.has_choices)
    for way in range(_WAYS):
        if not (astray & chosen).any() or not (estimate := other(way) if way else settled):
            return astray, torch.tensor(False), chosen
        each = rescore(estimate)
        is_narrow = each.sigma <= (each.want.abs() / Z_LIMIT).clamp_min(narrow)
        astray = astray & (each.error > room) & ~(is_narrow & (each.z <= Z_LIMIT))
        is_first, is_second = (
            (each.want - x).abs().nan_to_num(0.0) <= each.ulp + Z_LIMIT * each.sigma for x in (first.want, second)
        )
        is_binary &= (is_first | is_second | (second == first.want)) & is_narrow
        second = each.want.where(~is_first, second)
        has_budget &= each.sigma.isfinite()
        peak = each.want.abs().where(astray, 0).nan_to_num(0.0, math.inf).max().maximum(peak)
    return astray, is_binary | (has_budget & ~(first.got.abs() <= 4 * peak)), chosen
