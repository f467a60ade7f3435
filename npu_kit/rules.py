"""Apply other tools' pass rules to the same tensors. Their verdicts are shown beside ours, and never decide it."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.score import Scores

RULES = {  # name -> the edition that is implemented
    "assertRtolEqual": "torch_npu, August 2026",
    "assert_close": "torch.testing 2.13",
    "msprobe": "acc_check (stage 1), commit 8ff00da3, 2026",
    "CANN MERE/MARE": "experimental standard, before July 2026",
    "CANN mixed tolerance": "Chinese edition, July 2026",
}
_F16, _BF16, _F32 = torch.float16, torch.bfloat16, torch.float32
_CLOSE_RTOL, _CLOSE_ATOL = {_F16: 1e-3, _BF16: 1.6e-2, _F32: 1.3e-6}, 1e-5
_MSPROBE_EPS = {_F16: 2.0**-23, _BF16: 2.0**-8, _F32: 2.0**-52}
_MSPROBE_LIMITS = {_F16: (1e-2, 1e-3), _BF16: (1e-2, 1e-3), _F32: (1e-3, 1e-4)}  # of an error, and of a warning
_MSPROBE_QUANTISERS = ("dynamic_quant", "group_quant")  # both are npu_dynamic_quant, whose integers may be 1 off
_MSPROBE_ZERO = 2.0**-52  # a tensor with nothing larger counts as all zero
_CANN_THRESHOLD = {_F16: 2.0**-10, _BF16: 2.0**-7, _F32: 2.0**-13}
_CANN_MIXED = {_F16: (2.0**-9, 2.0**-9, 0.1), _BF16: (2.0**-6, 2.0**-6, 1.0), _F32: (2.0**-10, 2.0**-16, 0.01)}


class _Counts:
    """The counts and sums that the rules need for one tensor, gathered piece by piece."""

    def __init__(self, dtype: torch.dtype, prec: float, prec16: float) -> None:
        self.dtype, self.p = dtype, prec16 if dtype in (_F16, _BF16) else prec
        self.sums: dict[str, float] = defaultdict(float)
        self.max_error = self.ulp_at_max = self.max_relative = 0.0
        self.all_zero = {"got": True, "want": True}

    def add(self, got: Tensor, scores: Scores) -> None:
        self.sums["elements"] += got.numel()
        got = got.reshape(-1)
        if not got.is_floating_point():
            rounded = scores.want.nan_to_num().round().to(self.dtype)
            self.sums["unequal"] += int((got != rounded).sum())
            self.sums["beyond one"] += int(((got.long() - rounded.long()).abs() > 1).sum())
            self._add_rtol_equal(got, rounded)
            return
        rounded = scores.want.to(self.dtype)
        self._add_in_dtype(got, rounded)
        value, want, error = scores.got.numpy(), scores.want.numpy(), scores.error.numpy()
        size = np.abs(want)
        with np.errstate(all="ignore"):
            error = error if scores.ordinary else np.abs(value - want)
            self._add_msprobe(scores, error, size)
            if not scores.ordinary:  # CANN prescribes NaN and Inf cases, so the right one must count as equal
                right = (~got.isfinite() & ((got == rounded) | (got.isnan() & rounded.isnan()))).numpy()
                error = np.where(right, 0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))
                size = np.where(right, 0, size)
            self._add_cann(error, size, scores.ulp.numpy())

    def _add_in_dtype(self, got: Tensor, want: Tensor) -> None:
        """Count the elements that break `assert_close` and `assertRtolEqual`, which compare in the tensor's dtype.

        Most elements are far inside the limits of both rules, so they are screened out first.
        """
        rtol = _CLOSE_RTOL[self.dtype]
        harmless = want.abs().mul_(min(self.p, rtol) / 4).clamp_max_(self.p / 2)
        suspects = torch.from_numpy(np.flatnonzero(~((got - want).abs_() <= harmless).numpy()))
        if len(suspects):
            got, want = got[suspects], want[suspects]
            self.sums["not close"] += int((~torch.isclose(got, want, rtol, _CLOSE_ATOL)).sum())
            self._add_rtol_equal(got, want)

    def _add_rtol_equal(self, got: Tensor, want: Tensor) -> None:
        sums, p = self.sums, self.p
        if self.dtype in (_BF16, torch.bool):
            equal = torch.isclose(want, got, p, p) if self.dtype is _BF16 else got == want
            sums["never allowed"] += int((~equal).sum())
            return
        sums["never allowed"] += int((got.isnan() != want.isnan()).sum())
        difference = (got - want).abs().masked_fill(got.isnan(), 0)
        floor, limit = torch.tensor([6e-8 if self.dtype is _F16 else 1e-9, p], dtype=torch.result_type(got, 1.0))
        sums["absolute"] += int((~(difference <= limit)).sum())
        sums["relative"] += int((~(difference / (torch.maximum(got.abs(), want.abs()) + floor) <= limit)).sum())

    def _add_msprobe(self, scores: Scores, error: np.ndarray, size: np.ndarray) -> None:
        sums, got, want = self.sums, scores.got, scores.want
        for name, (a, b) in {"dot": (got, want), "got²": (got, got), "want²": (want, want)}.items():
            sums[name] += torch.dot(a, b).item()
        for side, values in {"got": got, "want": want}.items():
            self.all_zero[side] = self.all_zero[side] and values.abs().max().item() <= _MSPROBE_ZERO
        sums["not tiny"] = sums["not tiny"] or not error.max() < 1e-3
        relative = error / (size + _MSPROBE_EPS[self.dtype])
        for limit in _MSPROBE_LIMITS[self.dtype]:
            sums[f"within {limit}"] += np.count_nonzero(relative < limit)

    def _add_cann(self, error: np.ndarray, size: np.ndarray, ulp: np.ndarray) -> None:
        sums, worst = self.sums, error.argmax()
        if error[worst] > self.max_error:
            self.max_error, self.ulp_at_max = error[worst], ulp[worst]
        if self.max_relative < 10 * _CANN_THRESHOLD[self.dtype]:  # else MARE has failed already
            relative = error / (size + 1e-7)
            sums["relative error"] += relative.sum()
            self.max_relative = np.maximum(self.max_relative, relative.max())
        rtol, atol, _ = _CANN_MIXED[self.dtype]
        sums["within mixed"] += len(error) if error[worst] <= atol else np.count_nonzero(error <= atol + rtol * size)

    def verdicts(self, within_one: bool) -> dict[str, str]:
        """Return each rule's verdict on this tensor. With `within_one`, msprobe lets an integer be off by 1."""
        sums, n = self.sums, self.sums["elements"]
        rtol_equal = not sums["never allowed"] and min(sums["absolute"], sums["relative"]) <= n * self.p
        if not self.dtype.is_floating_point:
            equal, msprobe = not sums["unequal"], not sums["beyond one" if within_one else "unequal"]
            return dict(zip(RULES, map(_word, [rtol_equal, equal, msprobe, equal, equal]), strict=True))
        threshold, cap = _CANN_THRESHOLD[self.dtype], max(_CANN_MIXED[self.dtype][2], 32 * self.ulp_at_max)
        mere_mare = sums["relative error"] / n < threshold and self.max_relative < 10 * threshold
        mixed = 100 * sums["within mixed"] >= 99 * n and self.max_error <= cap and math.isfinite(self.max_error)
        words = [_word(rtol_equal), _word(not sums["not close"]), self._msprobe(), _word(mere_mare), _word(mixed)]
        return dict(zip(RULES, words, strict=True))

    def _msprobe(self) -> str:
        sums, n, zeros = self.sums, self.sums["elements"], sum(self.all_zero.values())
        cosine = 1 if zeros else sums["dot"] / math.sqrt(sums["got²"] * sums["want²"])
        if n > 1 and (zeros == 1 or (cosine <= 0.99 and math.isfinite(sums["got²"] + sums["want²"]))):
            return "fail"
        if not sums["not tiny"]:
            return "pass"
        error, warning = (sums[f"within {limit}"] / n <= 1 - limit for limit in _MSPROBE_LIMITS[self.dtype])
        return "fail" if error else "warning" if warning else "pass"


def _word(passed: object) -> str:
    return "pass" if passed else "fail"


class OtherRules:
    """An observer for `assess` that applies each rule in `RULES` to the tensors that it is shown.

    The golden value is our float64 result, rounded to the dtype where a rule wants that.
    """

    def __init__(self, prec: float, prec16: float, *, op: str = "") -> None:
        self._precs = prec, prec16
        self._within_one = op in _MSPROBE_QUANTISERS
        self._counts: dict[str, _Counts] = {}
        self._apply = True

    def __call__(self, name: str, got: Tensor, scores: Scores) -> None:
        self._apply &= got.dtype in _CLOSE_RTOL or not got.is_floating_point()
        if self._apply and got.numel():
            self._counts.setdefault(name, _Counts(got.dtype, *self._precs)).add(got, scores)

    def verdicts(self) -> dict[str, str]:
        """Return each rule's worst verdict on any tensor: pass, warning or fail. For float8 and float64, return {}."""
        if not self._apply:
            return {}
        each = [counts.verdicts(self._within_one) for counts in self._counts.values()]
        return {
            rule: max((v[rule] for v in each), key=("pass", "warning", "fail").index, default="pass") for rule in RULES
        }
