"""How many σ each element of a result is from the truth."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from npu_kit.budget.estimate import HEADROOM, Z_LIMIT, Estimate

ULP_FLOOR = 1 / 64  # σ is at least this many ulp: rounding twice moves a near-tie, and that is no fault
_EXPONENT = 0x7FF << 52


@dataclass(frozen=True)
class Slack:
    """An error that is allowed: an absolute part, plus a share of the true value, plus a share of the tensor's rms."""

    abs: float = 0.0
    rel: float = 0.0
    of_rms: float = 0.0

    def at(self, want: Tensor) -> Tensor:
        size = want.abs().nan_to_num_(0.0, 0.0)
        return size * self.rel + (self.abs + (self.of_rms and self.of_rms * size.square().mean().sqrt().item()))

    def __add__(self, other: "Slack") -> "Slack":
        return Slack(self.abs + other.abs, self.rel + other.rel, self.of_rms + other.of_rms)

    def __bool__(self) -> bool:
        return bool(self.abs or self.rel or self.of_rms)


NO_SLACK = Slack()


@dataclass
class Scores:
    """Flat float64 tensors over one piece. Error and z are Inf where one side is finite and the other is not."""

    got: Tensor
    want: Tensor
    error: Tensor  # absolute
    ulp: Tensor
    ulps: Tensor  # error / ulp
    sigma: Tensor  # NaN where the budget says nothing
    z: Tensor
    ordinary: bool  # every value and every σ is finite
    excused: int = 0  # elements without a budget that differ from the true value
    unvouched: int = 0  # elements without a useful budget, and with no value that they could rightly have
    wrong_non_finite: int = 0  # of those, the ones that came back as NaN or Inf
    other_choices: int = 0  # indices that are not the formula's, but as good
    scaled_rows: int = 0  # see `row_scales`


def ulp_of(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the spacing of `dtype` at float64 `values`, or 1 for an integer type."""
    if not dtype.is_floating_point:
        return torch.ones_like(values)
    info = torch.finfo(dtype)
    binade = (values.view(torch.int64) & _EXPONENT).view(torch.float64)
    return binade.clamp_(info.tiny, _top_binade(dtype)).mul_(info.eps)


def _top_binade(dtype: torch.dtype) -> float:
    return 2.0 ** (math.frexp(torch.finfo(dtype).max)[1] - 1)


def score(
    result: Tensor, truth: Estimate, *, exact: bool = False, slack: Slack = NO_SLACK, dtype: torch.dtype | None = None
) -> Scores:
    """Score each element as z = max(0, |error| - ulp / 2) / σ. The ulp is that of `dtype`, by default the result's.

    NaN must meet NaN. An Inf is right if the truth is that Inf, or rounds to it within the budget. ±0 are equal.
    """
    floating, dtype, other_choices = result.is_floating_point(), dtype or result.dtype, 0
    if truth.choice:
        as_good = truth.choice(result)
        other_choices = int(((as_good == 1) & (result != truth.value)).sum())
        is_repeated = (result == truth.value) & (as_good == 0)  # it is right in itself, but was given twice
        truth = Estimate(torch.where(as_good == 1, result, torch.where(is_repeated, -1, truth.value)), as_good * 0)
    if (before := truth.unrounded) and before.variance is not None and (not floating or dtype.itemsize == 1):
        # The rounding to an integer or to float8 is the last one. An exactly known value has only one right neighbour.
        truth = Estimate(before.value.where(before.variance != 0, truth.value), before.variance)
    got, want = result.double().reshape(-1), truth.value.double().reshape(-1)
    ulp = ulp_of(want, dtype)
    floor = ULP_FLOOR if floating else 2.0**-40
    if truth.variance is None:
        sigma = ulp * floor
    else:
        variance = truth.variance.reshape(-1)
        sigma = torch.addcmul(variance * 0 if exact else variance, ulp, ulp, value=floor**2).sqrt_()
    if not floating:  # no integer stands for NaN
        sigma.masked_fill_(want.isnan(), math.nan)
    error = (got - want).abs_()
    if not floating and result.itemsize == 8 and truth.value.dtype is result.dtype:  # float64 has lost their last bits
        error = error.maximum((result.view(torch.int64) - truth.value.view(torch.int64)).double().abs_().reshape(-1))
    ordinary = math.isfinite(error.sum().item() + sigma.sum().item())
    if not ordinary:
        error = _error_beyond_range(got, want, dtype)
    z = torch.add(error - slack.at(want) if slack else error, ulp, alpha=-0.5).clamp_min_(0).div_(sigma)
    if truth.bias is not None and ordinary:  # a result that is too large gets no benefit of it
        growth = (sigma.square() - truth.bias.reshape(-1).square()).clamp_min_((ulp * floor).square()).sqrt_()
        z = z.where(got.abs() <= want.abs(), z * sigma / growth)
        sigma = growth.where((z > Z_LIMIT) & (got.abs() > want.abs()), sigma)
    scores = Scores(got, want, error, ulp, error / ulp, sigma, z, ordinary, other_choices=other_choices)
    if not ordinary:
        _leave_to_vouching(scores)
    return scores


def _error_beyond_range(got: Tensor, want: Tensor, dtype: torch.dtype) -> Tensor:
    error = (got - want).abs_()
    if dtype.is_floating_point:  # Inf stands for every value past the largest
        error = torch.where(got.isinf(), (2 * _top_binade(dtype) - want * got.sign()).clamp_min_(0), error)
    return error.nan_to_num_(math.inf, math.inf).masked_fill_(got.isnan() & want.isnan(), 0)


def _leave_to_vouching(scores: Scores) -> None:
    got, want = scores.got, scores.want
    nearly_overflows = want.isfinite() & (want * got.sign() > torch.finfo(torch.float32).max / HEADROOM)
    lost = ~scores.sigma.isfinite() | (got.isinf() & nearly_overflows & (scores.z > Z_LIMIT))
    scores.excused = int((lost & ~(want.isinf() & got.isfinite()) & (scores.ulps > 1)).sum())
    scores.sigma.masked_fill_(lost, math.nan)
    scores.z.masked_fill_(lost, 0)
