"""What other pass rules say of the same tensors. They are shown beside our verdict, and never decide it."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.score import Scores
from npu_kit.dtypes import bits_of

RULES = {  # name -> the edition that is implemented
    "assertRtolEqual": "torch_npu, August 2026",
    "assert_close": "torch.testing 2.13",
    "msprobe": "acc_check (stage 1), commit 8ff00da3, 2026",
    "CANN MERE/MARE": "experimental standard, before July 2026",
    "CANN mixed tolerance": "Chinese edition, July 2026",
}
_F16, _BF16, _F32 = torch.float16, torch.bfloat16, torch.float32
_CLOSE_RTOL = {_F16: 1e-3, _BF16: 1.6e-2, _F32: 1.3e-6}
_MSPROBE_EPS = {_F16: 2.0**-23, _BF16: 2.0**-8, _F32: 2.0**-52}
_CANN_THRESHOLD = {_F16: 2.0**-10, _BF16: 2.0**-7, _F32: 2.0**-13}
_CANN_MIXED = {_F16: (2.0**-9, 2.0**-9, 0.1), _BF16: (2.0**-6, 2.0**-6, 1.0), _F32: (2.0**-10, 2.0**-16, 0.01)}


class _Counts:
    """What the rules need to know of one tensor, gathered piece by piece."""

    def __init__(self, dtype: torch.dtype, prec: float, prec16: float) -> None:
        self.dtype, self.p = dtype, prec16 if dtype in (_F16, _BF16) else prec
        self.sums: dict[str, float] = defaultdict(float)
        self.max_error = self.ulp_at_max = self.max_relative = 0.0

    def add(self, got: Tensor, scores: Scores) -> None:
        self.sums["elements"] += got.numel()
        got = got.reshape(-1)
        want = (scores.want if got.is_floating_point() else scores.want.nan_to_num().round()).to(self.dtype)
        differs = torch.from_numpy(np.flatnonzero(bits_of(got).numpy() != bits_of(want).numpy()))
        self.sums["unequal"] += len(differs)
        if not scores.ordinary:
            self._add_in_dtype(got, want)
        elif len(differs):  # equal finite elements count for nothing in these rules
            self._add_in_dtype(got[differs], want[differs])
        if got.is_floating_point():
            with np.errstate(all="ignore"):
                self._add_against_golden(scores)

    def _add_in_dtype(self, got: Tensor, want: Tensor) -> None:
        sums, p = self.sums, self.p
        if got.is_floating_point():
            sums["not close"] += int((~torch.isclose(got, want, _CLOSE_RTOL[self.dtype], 1e-5)).sum())
        if self.dtype is _BF16:
            sums["rtol"] += int((~torch.isclose(want, got, p, p)).sum())
            return
        sums["rtol"] += int((got.isnan() != want.isnan()).sum())
        difference = (got - want).abs().masked_fill(got.isnan(), 0)
        floor, limit = torch.tensor([6e-8 if self.dtype is _F16 else 1e-9, p], dtype=torch.result_type(got, 1.0))
        sums["absolute"] += int((~(difference <= limit)).sum())
        sums["relative"] += int((~(difference / (torch.maximum(got.abs(), want.abs()) + floor) <= limit)).sum())

    def _add_against_golden(self, scores: Scores) -> None:
        got, want, error, ulp = (x.numpy() for x in (scores.got, scores.want, scores.error, scores.ulp))
        if not scores.ordinary:  # NaN against NaN, and a right Inf, count as equal
            matched = ~np.isfinite(got) & (error == 0)
            got, want = np.where(matched, 0, got), np.where(matched, 0, want)
        sums, size, worst = self.sums, np.abs(want), error.argmax()
        for name, (a, b) in {"dot": (got, want), "got²": (got, got), "want²": (want, want)}.items():
            sums[name] += torch.dot(torch.from_numpy(a), torch.from_numpy(b)).item()
        if error[worst] > self.max_error:
            self.max_error, self.ulp_at_max = error[worst], ulp[worst]
        relative = error / (size + 1e-7)
        sums["relative error"] += relative.sum()
        self.max_relative = np.maximum(self.max_relative, relative.max())
        relative = error / (size + _MSPROBE_EPS[self.dtype])
        for limit in (1e-3, 1e-4) if self.dtype is _F32 else (1e-2, 1e-3):
            sums[f"within {limit}"] += np.count_nonzero(relative < limit)
        rtol, atol, _ = _CANN_MIXED[self.dtype]
        sums["within mixed"] += len(error) if error[worst] <= atol else np.count_nonzero(error <= atol + rtol * size)

    def verdicts(self) -> dict[str, str]:
        sums, n = self.sums, self.sums["elements"]
        rtol_equal = not sums["rtol"] and min(sums["absolute"], sums["relative"]) <= n * self.p
        if not self.dtype.is_floating_point:
            return dict(zip(RULES, map(_word, [rtol_equal, *[not sums["unequal"]] * 4]), strict=True))
        threshold, cap = _CANN_THRESHOLD[self.dtype], max(_CANN_MIXED[self.dtype][2], 32 * self.ulp_at_max)
        mere_mare = sums["relative error"] / n < threshold and self.max_relative < 10 * threshold
        mixed = sums["within mixed"] >= 0.99 * n and self.max_error <= cap
        words = [_word(rtol_equal), _word(not sums["not close"]), self._msprobe(), _word(mere_mare), _word(mixed)]
        return dict(zip(RULES, words, strict=True))

    def _msprobe(self) -> str:
        sums, n = self.sums, self.sums["elements"]
        lengths = math.sqrt(sums["got²"]) * math.sqrt(sums["want²"])
        if n > 1 and ((sums["got²"] == 0) != (sums["want²"] == 0) or (lengths and sums["dot"] / lengths <= 0.99)):
            return "fail"
        if self.max_error < 1e-3:
            return "pass"
        error, warning = (1e-3, 1e-4) if self.dtype is _F32 else (1e-2, 1e-3)
        if sums[f"within {error}"] / n <= 1 - error:
            return "fail"
        return "warning" if sums[f"within {warning}"] / n <= 1 - warning else "pass"


def _word(passed: object) -> str:
    return "pass" if passed else "fail"


class OtherRules:
    """An observer for `assess`. The golden value is our float64 truth, rounded to the dtype where a rule wants that."""

    def __init__(self, prec: float, prec16: float) -> None:
        self._precs = prec, prec16
        self._counts: dict[str, _Counts] = {}

    def __call__(self, name: str, got: Tensor, scores: Scores) -> None:
        if got.numel():
            self._counts.setdefault(name, _Counts(got.dtype, *self._precs)).add(got, scores)

    def verdicts(self) -> dict[str, str]:
        """For each rule, its worst verdict on any tensor: pass, warning or fail."""
        each = [counts.verdicts() for counts in self._counts.values()]
        return {
            rule: max((v[rule] for v in each), key=("pass", "warning", "fail").index, default="pass") for rule in RULES
        }
