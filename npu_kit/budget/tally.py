"""Streaming statistics of one result tensor. Memory does not grow with its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.estimate import Z_LIMIT, rms_limit
from npu_kit.budget.reference import Box
from npu_kit.budget.score import ULP_FLOOR, Scores, Slack
from npu_kit.budget.screening import Cleared
from npu_kit.budget.sensitivity import BLIND, Sample, sensitivity
from npu_kit.dtypes import DTYPES

BLOCKS = 4096  # a larger tensor is kept as the worst and one typical element of about this many blocks
_DEEP_REACH = 3  # in σ: errors this large in a third of the elements fail the rms
FEW = 16  # so few elements may all cancel by chance
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass
class Points:
    """Elements kept for plots and messages. No outlier is lost: the worst of every block is here."""

    got: np.ndarray
    want: np.ndarray
    error: np.ndarray  # absolute
    ulp: np.ndarray
    sigma: np.ndarray  # NaN where the element could not be judged
    z: np.ndarray
    typical: np.ndarray  # True for an even sample, False for an element kept because it is a block's worst
    index: np.ndarray  # (points, rank)
    inputs: dict[str, np.ndarray] = field(default_factory=dict)  # at the same index, where inputs have this shape

    @property
    def allowed(self) -> np.ndarray:
        """The largest absolute error that passes."""
        return self.ulp / 2 + Z_LIMIT * self.sigma

    @property
    def telling(self) -> np.ndarray:
        """Which of them are an even sample of the judged, finite, non-zero elements."""
        return self.typical & np.isfinite(self.sigma + self.error) & np.isfinite(self.got) & (self.want != 0)

    def worst(self, count: int) -> np.ndarray:
        """Return the places of the points with the largest z, and among equals the most ulps."""
        ulps = np.where(np.isnan(self.sigma), 0, self.error / self.ulp)
        among = np.flatnonzero(self.z >= (np.partition(self.z, -count)[-count] if 0 < count < len(self.z) else 0))
        return among[np.lexsort((ulps[among], self.z[among]))[::-1][:count]]


@dataclass
class Figures:
    """How one output or gradient compares with the truth. A wrong NaN or Inf is an infinite error."""

    name: str
    is_gradient: bool
    dtype: str
    shape: tuple[int, ...]
    count: int = 0
    judged: int = 0  # elements whose budget is smaller than the values
    screened: int = 0  # passed without their σ. The figures below, but for `max_ulp`, come from the other elements
    failed: int = 0
    excused: int = 0  # differ, and have no budget: the formula overflows, is undefined, or makes a choice
    unvouched: int = 0  # have no useful budget, and none of the values that they could rightly have
    wrong_non_finite: int = 0  # of those, the ones that are NaN or Inf
    finite: int = 0  # elements whose true value is a number that the dtype can hold
    other_choices: int = 0  # indices that are not the formula's, but point at a value that is as good
    # The smallest ε for which scaling the tensor by 1 ± ε fails. None for integers, and for a tensor that cancels to
    # nothing; `resolution` is then the absolute error that fails.
    sensitivity: float | None = None
    resolution: float | None = None
    flushed: int = 0  # subnormal, and returned as zero
    max_z: float = 0.0
    rms_z: float = 0.0
    rms_limit: float = Z_LIMIT
    truncates: bool = False
    scale: float = 0.0  # the relative error that all elements have in common, where that is tested
    scale_limit: float = math.inf
    scaled_rows: int = 0  # rows with a wrong factor, which their elements' budgets hide
    max_abs: float = 0.0
    max_rel: float = 0.0
    max_ulp: float = 0.0
    mean_ulp: float = 0.0
    correct_bits: float = math.inf  # -log2(rms error / rms value)
    failed_from: tuple[int, ...] = ()  # the smallest box that holds every failed element
    failed_to: tuple[int, ...] = ()
    failed_run: tuple[int, ...] = ()  # the first and the last of them, as flat indices

    @property
    def passed(self) -> bool:
        return self.rms_z <= self.rms_limit and not (
            self.failed or self.truncates or self.is_scaled or self.scaled_rows
        )

    @property
    def fails_without_budget(self) -> bool:
        """Whether only elements without a budget fail, so that no other budget would help."""
        return 0 < self.failed <= self.unvouched

    @property
    def is_scaled(self) -> bool:
        return abs(self.scale) > self.scale_limit

    @property
    def is_clear(self) -> bool:
        """Whether these elements pass so clearly that correctly rounded others could not change the verdict."""
        if not (
            self.passed and self.max_abs > 0 and self.sensitivity and getattr(torch, self.dtype) in DTYPES.values()
        ):
            return False
        is_sharp = self.sensitivity <= max(2 * torch.finfo(getattr(torch, self.dtype)).eps, 4e-6)
        return is_sharp and self.rms_z <= 1 and self.judged >= 0.9 * self.count and not self.unvouched

    @property
    def needs_no_budget(self) -> bool:
        """Whether the tensor is so close to correctly rounded that it passes at any grade."""
        return self.passed and self.max_ulp <= 0.5 + ULP_FLOOR


class Tally:
    """Gathers one tensor's `Figures` and `Points` from the scores of its pieces."""

    def __init__(
        self, figures: Figures, dtype: torch.dtype, row_axes: Sequence[int], negligible: float, slack: Slack
    ) -> None:
        """Start a tally. `row_axes` count independent rows. A budget below `negligible` is small for any element."""
        self.figures, self.dtype, self._row_axes, self._negligible = figures, dtype, row_axes, negligible
        self._slack, self.most_rows = slack, math.inf
        self.is_deep = False  # many steps of 16-bit rounding lie behind it, so that its elements say little one by one
        self.cancels_below = math.inf  # a larger value owes a wide budget to something else
        self._live = 0  # elements that count in the rms. Unjudged ones and right zeros would only water it down
        self._largest = (0.0, 1.0, math.nan)  # the size, ulp and σ of the largest judged element
        self._tiny = torch.finfo(dtype).tiny if dtype.is_floating_point else 0.0
        self._beyond = torch.finfo(dtype).max * (1 + torch.finfo(dtype).eps / 4) if self._tiny else math.inf
        self._block = math.ceil(math.prod(figures.shape) / BLOCKS) if math.prod(figures.shape) > 2 * BLOCKS else 1
        self._z_squares = self._error_squares = self._value_squares = self._ulps = 0.0
        self._rows = np.empty(0, np.float32)  # their distinct sizes
        self._flushes = True  # until the kernel is seen to return a subnormal
        # One table: a small array for each piece would pin the heap between the large ones, and cost gigabytes.
        self._kept, self._used = np.empty((0, 7 + len(figures.shape))), 0

    def add(self, box: Box, shape: Sequence[int], scores: Scores) -> None:
        if not scores.z.numel():
            return
        figures, max_z = self.figures, scores.z.max().item()
        if max_z > Z_LIMIT:
            self._excuse_flushed(scores, shape)
            self._note_failures(box, shape, scores.z > Z_LIMIT)
            max_z = scores.z.max().item()
        figures.count += scores.z.numel()
        figures.excused += scores.excused
        figures.unvouched += scores.unvouched
        figures.wrong_non_finite += scores.wrong_non_finite
        figures.other_choices += scores.other_choices
        figures.scaled_rows += scores.scaled_rows
        figures.max_z = max(figures.max_z, max_z)
        self._z_squares += torch.dot(scores.z, scores.z).item()
        self._measure(scores)
        self._keep(box, shape, scores, max_z)
        if len(self._rows) < BLOCKS:
            coupled = [axis for axis in range(len(shape)) if axis not in self._row_axes]
            want = scores.want.view(*shape, 1).abs().nansum([*coupled, -1]) if coupled else scores.want
            some = want.reshape(-1)[:: max(1, want.numel() // BLOCKS) | 1]
            self._rows = np.union1d(self._rows, some.abs().nan_to_num(0.0).float().numpy())

    def add_cleared(self, cleared: Cleared) -> None:
        self.figures.screened += cleared.elements
        self.figures.max_ulp = max(self.figures.max_ulp, cleared.max_ulp)

    def _excuse_flushed(self, scores: Scores, shape: Sequence[int]) -> None:
        """Accept zeros for subnormals, if the kernel returned no subnormal at all. A stray zero still fails."""
        self._flushes &= not ((scores.got.abs() < self._tiny) & (scores.got != 0)).any()
        if self._flushes:
            flushed = (
                (scores.z > Z_LIMIT) & (scores.got == 0) & (scores.want.abs() < self._tiny + Z_LIMIT * scores.sigma)
            )
            flushed &= may_flush(scores.want.view(shape), self.dtype).reshape(-1) & scores.z.isfinite()
            self.figures.flushed += int(flushed.sum())
            scores.z.masked_fill_(flushed, 0)
            scores.sigma.masked_fill_(flushed, math.nan)

    def _note_failures(self, box: Box, shape: Sequence[int], failed: Tensor) -> None:
        figures, places = self.figures, failed.view(shape).nonzero()
        if not len(places):
            return
        places += places.new_tensor([side.start for side in box])
        ends = [int(np.ravel_multi_index(place, figures.shape)) for place in places[[0, -1]].tolist() if place]
        figures.failed_run = tuple(f([*ends, *figures.failed_run], default=0) for f in (min, max))
        if figures.failed:
            places = torch.cat([places, places.new_tensor([figures.failed_from, figures.failed_to])])
        figures.failed += int(failed.sum())
        figures.failed_from, figures.failed_to = tuple(places.amin(0).tolist()), tuple(places.amax(0).tolist())

    def _measure(self, scores: Scores) -> None:
        figures, error, ulps, size = self.figures, scores.error, scores.ulps, scores.want.abs()
        figures.finite += size.numel() if scores.ordinary else int((size < self._beyond).sum())
        if not scores.ordinary:
            skipped = ~(scores.got + scores.want + scores.sigma).isfinite()
            if scores.wrong_non_finite or ((scores.z > Z_LIMIT) & ~(scores.got + scores.want).isfinite()).any():
                figures.max_abs = figures.max_rel = figures.max_ulp = self._error_squares = self._ulps = math.inf
            error, ulps, size = (values.masked_fill(skipped, 0) for values in (error, ulps, size))
        if self._block > 1 and size[at := int(size.numpy().argmax())] > self._largest[0]:
            self._largest = size[at].item(), scores.ulp[at].item(), scores.sigma[at].item()
        value_squares = torch.dot(size, size).item()
        self._value_squares += value_squares
        self._error_squares += torch.dot(error, error).item()
        self._ulps += ulps.sum().item()
        figures.max_abs = max(figures.max_abs, error.max().item())
        figures.max_ulp = max(figures.max_ulp, ulps.max().item())
        self._live += size.numel() if size.min() > 0 else int(torch.count_nonzero(size + error))
        reach = _DEEP_REACH if self.is_deep else Z_LIMIT
        scale = max(math.sqrt(value_squares / size.numel()), self._negligible) / reach
        if scores.sigma.max().item() <= scale:
            figures.judged += size.numel()
        else:
            small = torch.maximum(size / reach, scores.ulp).clamp_min_(scale)
            figures.judged += int((scores.sigma <= small).sum())
        figures.max_rel = max(figures.max_rel, (error / size.clamp_min_(self._tiny or 1)).max().item())

    def _keep(self, box: Box, shape: Sequence[int], scores: Scores, max_z: float) -> None:
        count, block = scores.z.numel(), min(self._block, scores.z.numel())
        starts = np.arange(0, count, block)
        chosen, typical = starts, np.ones(len(starts), bool)
        if block > 1:
            badness = (scores.ulps.clamp_max(1).mul_(1e-3).add_(scores.z) if max_z else scores.ulps).numpy()
            worst = badness[: count - count % block].reshape(-1, block).argmax(1)
            worst = starts + (np.append(worst, badness[starts[-1] :].argmax()) if count % block else worst)
            # A fixed offset in each block could fall on one column of the tensor every time.
            turns = (np.arange(len(starts)) + self._used) * _GOLDEN_RATIO
            sampled = np.minimum(starts + (turns % 1 * block).astype(int), count - 1)
            chosen = np.concatenate([sampled, worst[worst != sampled]])
            typical = np.arange(len(chosen)) < len(sampled)
        columns = [getattr(scores, column.name).numpy().take(chosen) for column in fields(Points)[:6]]
        index = np.stack(np.unravel_index(chosen, (*shape, 1)), axis=1)[:, :-1] + [side.start for side in box]
        rows = np.column_stack([*columns, typical, index])
        if self._used + len(rows) > len(self._kept):
            self._kept = np.resize(self._kept, (2 * self._used + len(rows), rows.shape[1]))
        self._kept[self._used : self._used + len(rows)] = rows
        self._used += len(rows)

    def finish(self, among: float = 0) -> Points:
        """Complete the figures, and return the kept points.

        A tensor that is zero by construction counts as judged if its budget is below `among`.
        """
        figures, kept = self.figures, self._kept[: self._used]
        got, want, error, ulp, sigma, z, typical = kept[:, :7].T.copy()
        points = Points(got, want, error, ulp, sigma, z, typical.astype(bool), kept[:, 7:].astype(np.int64))
        usable = np.isfinite(sigma + want)
        is_zero = bool(usable.all() and (np.abs(want) <= sigma * 2**-20).all())  # but for what float64 leaves
        if is_zero and len(sigma) and Z_LIMIT * sigma.max() <= among:
            figures.judged, self._negligible = figures.count, among + ulp.max()
        if self.dtype.is_floating_point and figures.judged:
            figures.rms_z = math.sqrt(self._z_squares / max(self._live, 1))
            figures.rms_limit = rms_limit(self._rows_at_most)
            figures.truncates = self.dtype.itemsize == 2 and not self._slack and is_truncated(points)
            if self.is_deep and not self._slack:
                self._find_scale(points)
            self._find_sensitivity(points)
        figures.mean_ulp = self._ulps / max(figures.count, 1)
        if self._error_squares:
            figures.correct_bits = max(0.0, math.log2(self._value_squares / self._error_squares + 1e-300) / 2)
        if figures.screened:
            figures.judged += figures.screened * figures.judged // max(figures.count, 1)
            figures.count, figures.finite = figures.count + figures.screened, figures.finite + figures.screened
        return points

    def _find_scale(self, points: Points) -> None:
        """Fit the factor that all elements have in common, and set its limit. It shows long before any one error.

        A sound kernel has such a factor too: from a rounded constant, and from errors that rows share. In a gradient,
        masks that rounding flips also shrink what is left of the true value.
        """
        figures, usable = self.figures, points.telling
        want, ulp = points.want[usable], points.ulp[usable]
        error = points.got[usable] - want
        weights = want / (points.sigma[usable] ** 2 + ulp**2 / 12)
        if len(want) >= FEW and (information := float(weights @ want)) > 0:
            spread, rows = math.sqrt(len(want) / information), min(self._rows_at_most, len(np.unique(want)))
            figures.scale = float(weights @ error) / information
            figures.scale_limit = torch.finfo(self.dtype).eps / 2 + spread * (
                4 / math.sqrt(rows) + figures.is_gradient / 4
            )

    @property
    def _rows_at_most(self) -> float:
        return max(1, min(self.independent_rows, self.most_rows, self._live))

    def _find_sensitivity(self, points: Points) -> None:
        figures, of_points = self.figures, (np.abs(points.want), points.ulp, points.sigma)
        size, ulp, sigma = (np.append(*pair) for pair in zip(of_points, self._largest, strict=True))
        sigma[~(size < self._beyond)] = math.nan
        slack = ulp / 2 + (self._slack.at(torch.from_numpy(size)).numpy() if self._slack else 0)
        counted = points.typical & (points.want != 0) & np.isfinite(points.sigma)
        figures.sensitivity = min(
            figures.scale_limit, sensitivity(Sample(size, ulp, sigma, slack), counted, figures.rms_limit)
        )
        if figures.sensitivity > BLIND and (judged := np.isfinite(sigma)).any():
            is_zero = (size <= sigma * 2**-20)[judged].all()  # but for what float64 leaves of a cancellation
            budget = (slack + Z_LIMIT * sigma)[judged].max()
            by_chance = figures.count <= FEW and size[judged].max() <= self.cancels_below
            if (is_zero or by_chance) and budget <= max(self._negligible, FEW * self._tiny):
                figures.sensitivity, figures.resolution = None, float(budget)
                figures.unvouched *= bool(figures.excused)  # a wide budget is bounded now

    @property
    def rms(self) -> float:
        return math.sqrt(self._value_squares / max(self.figures.count, 1))

    @property
    def independent_rows(self) -> int:
        """The number of distinct rows. Errors within a row share its sums, and equal rows have equal errors."""
        return max(1, len(self._rows))


def may_flush(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return where a kernel may take the subnormals of `x` as zero.

    Devices flush float32's, and so bfloat16's. float16's are far larger: they must be a negligible part of their row.
    """
    if dtype is not torch.float16:
        return torch.tensor(True)
    size, info = x.float().abs().nan_to_num(0.0, 0.0), torch.finfo(dtype)
    lost, whole = (each.sum(-1, keepdim=True) for each in (size.where(size < info.tiny, 0), size))
    return (lost <= info.eps * whole).expand(x.shape)


def is_truncated(points: Points) -> bool:
    """Return whether results are cut toward zero, not rounded. One ulp of that bias hides in a stepwise budget."""
    with np.errstate(invalid="ignore"):
        inexact = points.typical & np.isfinite(points.sigma + points.error) & (np.abs(points.want) > points.ulp)
        inexact &= points.error < 2 * points.ulp  # a larger error has another cause
        fraction = np.abs(points.want[inexact]) / points.ulp[inexact] % 1
        shortfall = (np.abs(points.want[inexact]) - np.abs(points.got[inexact])) / points.ulp[inexact]
    # Where rounding goes up by a clear margin, only truncation goes down nearly every time.
    telling = (fraction > 0.75) & (fraction < 0.98)
    if len(np.unique(fraction[telling])) < 32:
        return False
    cut = np.abs(shortfall - fraction) < 1e-6
    return bool(cut[telling].mean() > 0.95 and cut[(fraction > 0.02) & (fraction < 0.98)].mean() > 0.95)
