"""The smallest relative error that a tensor's budget would not let through."""

from dataclasses import dataclass

import numpy as np

from npu_kit.budget.estimate import Z_LIMIT

BLIND = 0.1  # a check that would let so large a relative error through says too little to be a pass
_SAMPLE = 256  # enough for the rms: since z ends at 8, no few elements can carry it
_STEPS = 2.0 ** (-np.arange(1, 16) / 4)


@dataclass(frozen=True)
class Sample:
    """Some elements of a tensor. `slack` is the error that costs nothing: the last rounding, and any allowance."""

    size: np.ndarray  # of the true value
    ulp: np.ndarray
    sigma: np.ndarray
    slack: np.ndarray

    def take(self, which: np.ndarray) -> "Sample":
        return Sample(self.size[which], self.ulp[which], self.sigma[which], self.slack[which])


def sensitivity(kept: Sample, typical: np.ndarray, rms_limit: float) -> float:
    """Return the smallest ε for which the true values, scaled by 1 + ε or by 1 - ε and then rounded, both fail."""
    even = np.flatnonzero(typical)
    spread = even if len(even) <= _SAMPLE else even[(np.arange(_SAMPLE) * 0.6180339887 % 1 * len(even)).astype(int)]
    with np.errstate(all="ignore"):
        return max(_by_rms(kept.take(spread), sign, _by_one(kept, sign), rms_limit) for sign in (1, -1))


def _by_one(s: Sample, sign: int) -> float:
    """Return the smallest scale error at which one element rounds to a number beyond its budget."""
    signed = sign * s.size
    tie = (np.floor((signed + s.slack + Z_LIMIT * s.sigma) / s.ulp) + 0.5) * s.ulp
    return float(np.fmin.reduce((tie - signed) / s.size, initial=np.inf))


def _by_rms(s: Sample, sign: int, most: float, limit: float) -> float:
    """Return the smallest scale error, up to `most`, at which the rms of z passes its limit."""
    if limit >= Z_LIMIT or not len(s.size) or not np.isfinite(most):
        return most
    tried = most * _STEPS
    scaled = np.rint(np.outer(1 + sign * tried, s.size / s.ulp)) * s.ulp
    z = np.fmax((np.abs(scaled - s.size) - s.slack) / s.sigma, 0)
    return float(tried[(z * z).mean(1) > limit**2].min(initial=most))
