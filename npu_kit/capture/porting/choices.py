"""Let the reference pick as the port did, where a call such as `topk` meets scores that are tied within rounding."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

CHOOSERS = ("topk", "argmax", "argmin", "max", "min", "sort", "argsort")
_TIE = 16  # roundings, of the row's largest score
_MASKED = 3e4


def picks_of(name: str, args: Any, kwargs: dict[str, Any], returned: Any) -> Tensor | None:
    """Return the indices that a call picked along the last axis of its scores, if it did so."""
    if name not in CHOOSERS or not args or not args[0].is_floating_point() or not args[0].dim():
        return None
    axis = kwargs.get("dim", (*args[1 + (name == "topk") :], -1 if "sort" in name or name == "topk" else None)[0])
    is_last = isinstance(axis, int) and axis in (-1, args[0].dim() - 1) and args[0].numel()
    return (returned[1] if isinstance(returned, tuple) else returned) if is_last else None


def repicked(scores: Tensor, returned: Any, picks: Tensor) -> Any:
    """Return the results of such a call as they would be had it picked these indices."""
    if not isinstance(returned, tuple):
        return picks.clone()
    values = scores.gather(-1, picks.reshape(*scores.shape[:-1], -1)).reshape(picks.shape)
    return type(returned)((values, picks.clone()))


def as_the_port_picked(
    scores: Tensor, picks: Tensor, candidates: Iterable[Tensor], least: float, *, is_sorted: bool
) -> tuple[Tensor, int]:
    """Return the best candidate's picks in each row where they score as ours do, within rounding, and else our own.

    Such picks are right wherever they come from. If no candidate fits at all, the second result counts the tied rows.
    """
    rows = scores.detach().reshape(-1, scores.shape[-1]).double().nan_to_num(0.0)
    best = own = picks.reshape(len(rows), -1)
    wanted, taken = rows.gather(1, own), 0
    room = _TIE * least * wanted.where(wanted > -_MASKED, 0).abs().amax(1, keepdim=True)
    ranks = wanted.argsort(dim=1, stable=True).argsort(1)
    for theirs in (each.reshape(own.shape).long().clamp(0, rows.shape[1] - 1) for each in candidates):
        in_order = theirs.gather(1, rows.gather(1, theirs).argsort(1).gather(1, ranks))
        fits, fits_in_order = (((rows.gather(1, x) - wanted).abs() <= room).all(1) for x in (theirs, in_order))
        is_valid = fits_in_order & (theirs.sort(1).values.diff(dim=1) > 0).all(1)
        if is_valid.sum() > taken:
            chosen = theirs.where((fits | (not is_sorted))[:, None], in_order)
            best, taken = chosen.where(is_valid[:, None], own), int(is_valid.sum())
    margins = (rows.scatter(1, own, torch.inf)[:, None] - wanted[:, [0, -1], None]).abs().amin((1, 2))
    return best.reshape(picks.shape), 0 if taken else int((margins <= room[:, 0]).sum())
