"""Measure how errors spread through a formula, by running it with each step's result moved by that step's own error.

The rules pass variances on as if all errors were independent. In an iteration that corrects itself they cancel, and
over equal values they add up. Here the rules give only each step's own error, and the formula carries it forward. This
is Monte Carlo arithmetic, as in Verificarlo and CADNA.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any, Literal

import torch
from torch import Tensor

from npu_kit.budget.estimate import Z_LIMIT, Arithmetic, Estimate, Reader
from npu_kit.errors import NoBudgetRule

When = Literal["always", "if wider"]
RUNS, _TRIALS = 8, 2  # the trials show whether the budget may be wider
_MARGIN = 1.3**2  # so few runs may understate a variance
_FLUSHED = 1e-70  # a variance that only says that a device may flush subnormals. It would make zeros negative
_GOLDEN = 0x9E3779B97F4A7C15


@dataclass
class Tape:
    """Records the true operands of a run's decisions."""

    operands: list[Estimate] = field(default_factory=list)

    def __call__(self, x: Estimate, arithmetic: Arithmetic, decision: str | None) -> Estimate:
        if decision and x.value.is_floating_point():
            self.operands.append(Estimate(x.value, x.noise(arithmetic)))
        return x


@dataclass
class Shaker:
    """Moves each operand by its own error, and rounds it. As in real arithmetic, equal values get equal errors."""

    run: int
    true: Iterator[Estimate]  # the operands of the decisions

    def __call__(self, x: Estimate, arithmetic: Arithmetic, decision: str | None) -> Estimate:
        if not x.value.is_floating_point():
            return x
        moved = self.moved(x, arithmetic)
        return self._in_doubt(moved, arithmetic) if decision else moved

    def moved(self, x: Estimate, arithmetic: Arithmetic) -> Estimate:
        if (noise := x.noise(arithmetic)) is None:
            return x
        value = x.value
        if x.variance is not None:
            variance = x.variance if x.bias is None else x.variance - x.bias.square()  # that part is not random
            sigma = torch.threshold(variance.nan_to_num(0.0, 0.0), _FLUSHED, 0).sqrt_()
            value = torch.addcmul(value, sigma, self._draw(value + sigma))
        if x.rounding:  # each run has the dtype's numbers times a factor of its own, so that small terms are still lost
            factor, dtype = 2 ** (-(3 * self.run % RUNS + 0.37) / RUNS), x.rounds_to(arithmetic)
            rounded = (value * factor).to(dtype).double().div_(factor)
            rounded.masked_fill_(value.to(dtype) == 1, 1)  # an iteration that divides by a norm comes to rest there
            value = rounded.where(rounded.isfinite(), value)
        return Estimate(value, None if math.isfinite(noise.sum()) else noise * 0, factors=x.factors, adding=x.adding)

    def _draw(self, key: Tensor) -> Tensor:
        """Return a hash of each key, with mean 0 and variance 1. It is never near 0, so that no error hides by luck."""
        factor = (_GOLDEN * (2 * self.run + 1)) % 2**63
        bits = (key.float().view(torch.int32).long() + self.run + 1) * factor
        uniform = ((bits ^ (bits >> 29)) * factor).double().mul_(2.0**-63)
        return torch.add(uniform / 2, uniform.sign(), alpha=0.75)

    def _in_doubt(self, x: Estimate, arithmetic: Arithmetic) -> Estimate:
        """Return a decision's true operand, with the variance that this run shows.

        Few runs would miss a jump that is rare. So each run takes the true decision, and has the jump in its budget.
        """
        if (true := next(self.true, None)) is None or true.value.shape != x.value.shape:
            raise NoBudgetRule("a branch that rounding decides")
        if true.variance is None or not x.value.numel():
            return true
        square = (x.value - true.value).nan_to_num(0.0, 0.0, 0.0).square()
        variance = square.maximum(square.mean(-1, keepdim=True)) * (square > 0) * _MARGIN
        return Estimate(true.value, variance.fmin(true.variance)).widen(x.variance)


def _shrunk(x: Estimate, *_: Any) -> Estimate:
    """Return an operand less its bias. A matrix unit shrinks all its sums together."""
    return x if x.bias is None else Estimate(x.value - x.bias * x.tame.sign())


def shaken(estimates: list[Any], tape: Tape, run: Callable[[Reader], list[Any]], when: When, has_bias: bool) -> Any:
    """Return the estimates with the variances that shaken runs show. `run` evaluates the formula with a reader.

    Raise `NoBudgetRule` if the runs are of no use.
    """
    runs: list[list[Any]] = []
    for shaker in (Shaker(at, iter(tape.operands)) for at in range(RUNS)):
        runs.append([y and _before_rounding(y, shaker) for y in run(shaker)])
        pairs = (pair for each in runs for pair in zip(estimates, each, strict=True))
        is_needless = when == "if wider" and len(runs) == _TRIALS and not any(starmap(_strains, pairs))
        if is_needless or _is_chaotic(estimates[0], runs[-1][0]):
            raise NoBudgetRule("how errors spread: the runs tell no more than the rules")
    biased = [y and _shrunk(y) for y in run(_shrunk)] if has_bias else estimates
    return [true and _measured(true, low, others) for true, low, *others in zip(estimates, biased, *runs, strict=True)]


def _strains(true: Estimate | None, y: Estimate) -> bool:
    """Return whether a run's errors are larger than the rules say, or have too much in common."""
    if not true or true.variance is None or y.value.shape != true.value.shape or not true.value.is_floating_point():
        return False
    z = ((y.value - true.value) / (true.variance + true.square * 2**-50 + _FLUSHED).sqrt()).nan_to_num(0.0, 0.0, 0.0)
    common = (z * true.tame.sign()).mean().abs() * math.sqrt(min(z.numel(), true.sources, 400))
    return bool(z.square().mean() > 2 or (z.abs() > Z_LIMIT * 0.75).any() or common > 3)


def _is_chaotic(true: Estimate, y: Estimate) -> bool:
    """Return whether rounding is amplified to the size of the values, so that a few runs bound nothing."""
    is_lost = true.variance is not None and y.value.shape == true.value.shape and not true.variance.isfinite().all()
    return is_lost and true.value.is_floating_point() and bool(3 * (y.tame - true.tame).norm() > true.tame.norm())


def _before_rounding(y: Estimate, shaker: Shaker) -> Estimate:
    is_discrete = y.unrounded or y.choice or not y.value.is_floating_point()
    return y if is_discrete else shaker.moved(Estimate(y.value, y.variance, bias=y.bias), Arithmetic())


def _measured(true: Estimate, biased: Estimate, runs: list[Estimate]) -> Estimate:
    if (
        true.variance is None
        or not true.value.numel()
        or any(y.value.shape != true.value.shape for y in (biased, *runs))
    ):
        return true
    if true.unrounded or true.choice or not true.value.is_floating_point():
        return runs[-1] if runs[-1].value.equal(true.value) else true
    errors = torch.stack([(y.value - true.value).where(true.value.isfinite(), 0) for y in runs])
    variance = sum((y.variance for y in runs if y.variance is not None), errors.square().mean(0))
    pooled, largest = _pooled(variance, true.square), errors.square().amax(0)
    # Where rounding is amplified, errors have long tails. Each run must fit well in the budget of the others.
    of_others = ((RUNS * variance - largest) / (RUNS - 1)).maximum(pooled) + true.square * 2**-50 + _FLUSHED
    margin = max(_MARGIN, (largest / of_others).nan_to_num(0.0).max().item() / (Z_LIMIT / 2) ** 2)
    measured = variance.maximum(pooled) * margin + (biased.tame - true.tame).square() + _FLUSHED
    # The rules' variance stands unless the runs show it to be far off. It is not subject to luck.
    is_off = (variance > 4 * true.variance + _FLUSHED) | ~(true.variance < 4 * measured)
    variance = measured.where(is_off & measured.isfinite(), true.variance)
    return replace(true, variance=variance, bias=None, sources=_independent(errors, true.tame, variance), _noise={})


def _pooled(variance: Tensor, square: Tensor) -> Tensor:
    """Return the variance that is usual in each element's row, as it is or for the element's size.

    A few runs say little of one element. Rows that are too short are pooled with all the others.
    """
    shape = (-1, variance.shape[-1] if variance.dim() and variance.shape[-1] >= RUNS else variance.numel())
    rows, square = variance.where(variance > 0, math.nan).reshape(shape), square.reshape(shape)
    size = square + square.mean(-1, keepdim=True) / 16 + 1e-300
    absolute, relative = (each.nanmedian(-1, keepdim=True).values for each in (rows, rows / size))
    return (absolute.maximum(relative * size) * (rows > 0)).nan_to_num(0.0).view(variance.shape)


def _independent(errors: Tensor, value: Tensor, variance: Tensor) -> float:
    """Return how many independent errors a tensor has, from how alike the runs are and how their scales vary."""
    sigma = (variance + (value * 2**-30) ** 2).sqrt()
    z, size = (errors / sigma).reshape(RUNS, -1).nan_to_num(0.0, 0.0, 0.0), (value / sigma).flatten().nan_to_num(0.0)
    unit = torch.nn.functional.normalize(z, dim=1)
    alike = ((unit @ unit.T).square().sum() - unit.square().sum()) / (RUNS * (RUNS - 1))
    in_scale = (z @ size).square().mean() / (size @ size * max(int(size.count_nonzero()), 1) + 1e-300)
    return 1 / max(alike.item(), 4 * in_scale.item(), 1e-9)
