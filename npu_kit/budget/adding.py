"""The rounding error of adding many terms, in whichever of the usual orders a kernel takes them.

It has a random part, which grows like √n, and a drift, which grows like n where the terms round alike. The drift is
measured, by adding the terms one by one in float32: a bound that holds for any terms is blind at a model's sizes.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.estimate import HEADROOM, Arithmetic, Estimate, Variance, rms_limit, total, underflow_variance

LANES = (8, 64)
NOT_ZERO = 1e-300
_ENOUGH = 2**16  # sums, to tell whether the drift matters in a larger tensor
_WORST_DRIFT = 1 / 6  # of n·eps: equal terms, each rounded by half an ulp of the running sum
# Forward and backward, and a factor: a kernel's terms may be ours times one, as with another shift before exp.
_ORDERS = ((1, 1.0), (-1, 1.0), (-1, 2**-0.17), (1, 2**-0.43), (1, 2**-0.79))


@dataclass
class Terms:
    """What the rounding error of a sum depends on."""

    count: int
    peak_square: Tensor  # of the largest partial sum
    squares: Tensor  # Σ x²
    sizes: Tensor  # Σ |x|
    measure: Callable[[], Tensor] | None = None  # the drift, as a share of Σ |x|
    matrix_unit: bool = False

    def widen(self, result: Estimate, arithmetic: Arithmetic, of_terms: Variance = None) -> Estimate:
        """Add to `result` the error of adding, and `of_terms`, the variance that the terms bring with them."""
        info, n, is_float32 = torch.finfo(arithmetic.accumulator), self.count, arithmetic.accumulator.itemsize == 4
        reach = self.peak_square + self.squares
        variance = reach.mul(n / 24 * info.eps**2).add_(n * underflow_variance(arithmetic.accumulator))
        if self.matrix_unit and is_float32:  # it may cut its sum toward zero after every 16 products
            variance.add_(torch.add(self.peak_square, self.squares, alpha=0.25), alpha=(n / 96 * info.eps) ** 2)
        # Terms of opposite signs drift in opposite directions.
        one_sided = (self.peak_square / self.sizes.clamp_min(NOT_ZERO)).square_().clamp_max_(self.peak_square)
        drift = one_sided * (n * _WORST_DRIFT * info.eps) ** 2
        if self.measure and is_float32 and n > 8 and self._matters(drift, total(variance, of_terms), arithmetic):
            measured = self.measure().square() * (one_sided if self.matrix_unit else self.sizes.square())
            # A drift is common to all the rows, so it must fit the limit of their rms, and need not fit it many times.
            rows = 1 if arithmetic.as_written and measured.numel() == 1 else arithmetic.rows
            measured *= min(1.0, max(0.4, 2.6 / rms_limit(rows))) ** 2
            variance = torch.maximum(variance, measured)  # what was measured holds one draw of the random part
        else:
            variance += drift
        if (largest := reach.max().item() if reach.numel() else 0) > (limit := (info.max / HEADROOM) ** 2):
            variance.masked_fill_(reach > limit, math.nan)
        elif largest > 1e-60 and is_float32:
            result.adding = variance.max().item() / largest
        result.sizes = self.sizes.expand(result.value.shape)
        return result.widen(variance if of_terms is None else variance.add_(of_terms))

    def _matters(self, drift: Tensor, variance: Any, arithmetic: Arithmetic) -> bool:
        """Return whether the worst drift would widen the budget enough for the real one to be worth measuring."""
        step = drift.numel() // _ENOUGH | 1
        alike = torch.broadcast_tensors(drift, variance, self.peak_square)
        drift, variance, peak_square = (x.reshape(-1)[::step] for x in alike)
        if arithmetic.store.itemsize == 2:
            variance = torch.add(variance, peak_square, alpha=(torch.finfo(arithmetic.store).eps / 32) ** 2)
        return bool((drift / variance).nanmean() > 3)


def peak_of(rows: Tensor) -> Tensor:
    """Return each row's largest partial sum. A lane's counts too, since alternating signs do not cancel in it."""
    low, high = torch.aminmax(rows.cumsum(-1), dim=-1)
    peak = torch.maximum(high, -low)
    for lanes in (lanes for lanes in (*LANES[::-1], 2) if rows.shape[-1] >= 4 * lanes):
        rows = _in_lanes(rows, lanes).sum(-2)
        peak = torch.maximum(peak, rows.abs().amax(-1))
    return peak


def _in_lanes(rows: Tensor, lanes: int) -> Tensor:
    return rows[..., : rows.shape[-1] // lanes * lanes].unflatten(-1, (-1, lanes))


def in_sorted_order(rows: Tensor, key: Callable[[Tensor], Tensor] | None) -> Tensor:
    """Return each row's float32 sum, with the terms sorted by `key`, or as they come.

    This order is replayed on demand. To allow for it in every budget would blind the budget to signed terms.
    """
    rows = rows.gather(-1, key(rows).argsort(-1)) if key else rows
    with np.errstate(all="ignore"):  # torch's cumsum would add in float64
        return torch.as_tensor(np.cumsum(rows.float().numpy(), -1)[..., -1]).double()


def drift_of(rows: Tensor, *, rescaled: bool) -> Tensor:
    """Return the largest error that float32 makes in each row's sum, over several orders, as a share of Σ |x|.

    The terms go along the first axis, since there numpy adds them one by one, and many sums side by side.
    """
    n, shape = rows.shape[-1], rows.shape[:-1]
    terms = np.empty((n, shape.numel()), np.float32)
    torch.from_numpy(terms).copy_(rows.reshape(-1, n).t())
    with np.errstate(all="ignore"):
        errors = [*_one_by_one(terms, _ORDERS[: None if rescaled else 2]), *_by_lanes(terms)]
        worst = np.nan_to_num(np.abs(errors), nan=0, posinf=0).max(0)
        return torch.from_numpy(worst / np.abs(terms).sum(0).astype(np.float64).clip(NOT_ZERO)).view(shape)


def _one_by_one(terms: np.ndarray, orders: Sequence[tuple[int, float]]) -> Iterator[np.ndarray]:
    n = len(terms)
    stack = np.zeros((n + 1, len(orders), terms.shape[1]), np.float32)  # its first row is for the running sums
    for at, (way, scale) in enumerate(orders):
        np.multiply(terms[::way], np.float32(scale), out=stack[1:, at])
    ends = (0, n // 4, n // 2, n - n // 2, n - n // 4, n)
    true = np.cumsum([terms[a:b].sum(0, np.float64) for a, b in itertools.pairwise(ends)], 0)
    prefixes: dict[int, Any] = {1: true[[0, 1, 4]], -1: [true[4] - true[3], true[4] - true[2], true[4]]}
    # A sum that is split in two or four makes the error of its first part that many times, with some luck of signs.
    for part, (start, end, times) in enumerate(((0, n // 4, 2.0), (n // 4, n // 2, 1.4), (n // 2, n, 0.85))):
        stack[end] = stack[start : end + 1].sum(0)
        for at, (way, scale) in enumerate(orders):
            yield times * (stack[end, at] / np.float64(np.float32(scale)) - prefixes[way][part])


def _by_lanes(terms: np.ndarray) -> Iterator[np.ndarray]:
    for lanes in (lanes for lanes in LANES if len(terms) >= 32 * lanes):
        each = terms[: len(terms) // lanes * lanes].reshape(-1, lanes, terms.shape[1])
        error = each.sum(0) - each.sum(0, np.float64)
        yield from (error.sum(0), np.linalg.norm(error, axis=0))


def drift_of_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `drift_of` for the sums in `left @ right.mT`. Each row of either is tried with one row of the other."""
    left, right = left.abs(), right.abs()

    def with_partners(own: Tensor, other: Tensor) -> Tensor:
        return drift_of(own * other[..., torch.arange(own.shape[-2]) % other.shape[-2], :], rescaled=True)

    paired = torch.maximum(with_partners(left, right)[..., None], with_partners(right, left)[..., None, :])
    # Two rows whose values are alike give products that are alike, whatever their partners gave.
    alone = torch.minimum(drift_of(left, rescaled=True)[..., None], drift_of(right, rescaled=True)[..., None, :])
    return torch.maximum(paired, alone)
