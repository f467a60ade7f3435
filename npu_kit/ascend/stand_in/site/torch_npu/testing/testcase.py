"""TestCase and run_tests. The comparisons keep torch_npu's blind spots, so a test means the same here."""

import math
import os
import random
import sys
import unittest
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .common_utils import set_npu_device

_DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "float16", "float32", "float64"]
_PIECE = 2**18  # elements


def run_tests() -> None:
    unittest.main(argv=sys.argv)


def _outliers(x: np.ndarray, y: np.ndarray, prec: float) -> int:
    """Count the elements past `prec` in absolute and in relative error, in x's dtype. Return the smaller count."""
    floor, absolute, relative = 6e-8 if x.dtype == np.float16 else 1e-9, 0, 0
    x, y = x.reshape(-1), y.reshape(-1)
    for at in range(0, x.size, _PIECE):
        a, b = x[at : at + _PIECE], y[at : at + _PIECE]
        open_ = (a != b) | ~np.isfinite(a) if x.dtype.kind == "f" else slice(None)  # equal numbers count for nothing
        a, b = a[open_], b[open_]
        with np.errstate(all="ignore"):
            error = np.abs(b - a)
            error[np.isnan(a)] = 0
            absolute += int(np.sum(~(error <= prec)))
            relative += int(np.sum(~(error / (np.maximum(np.abs(a), np.abs(b)) + floor) <= prec)))
    return min(absolute, relative)


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        torch.manual_seed(seed)
        random.seed(seed)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: Any = None,
    ) -> None:
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for pair in zip(x, y, strict=False):
                self.assertRtolEqual(pair[0], pair[1], prec, prec16, auto_trans_dtype, message)
            return
        if isinstance(x, Tensor) and isinstance(y, Sequence):
            y = torch.as_tensor(y, dtype=x.dtype)
        if isinstance(x, Sequence) and isinstance(y, Tensor):
            x = torch.as_tensor(x, dtype=y.dtype)
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            x, y = x.detach().cpu().to(y.dtype if auto_trans_dtype else x.dtype), y.detach().cpu()
            if x.dtype is y.dtype is torch.bfloat16:
                self._fail_if(x.shape != y.shape, "shape error!")
                self._fail_if(not torch.allclose(x, y, rtol=prec16, atol=prec16), "result error!")
                return
            x, y = x.numpy(), y.numpy()
        if isinstance(x, Number) and isinstance(y, Number):
            x, y = np.array(x), np.array(y)
        self._fail_if(tuple(x.shape) != tuple(y.shape), "shape error")
        self._fail_if(isinstance(x, Tensor) or isinstance(y, Tensor) or x.dtype != y.dtype, "dtype error")
        self._fail_if(x.dtype.name not in _DTYPES, f"required dtype in {_DTYPES}")
        if x.dtype == np.bool_:
            self._fail_if(not np.array_equal(x, y), "result error")
            return
        self._fail_if(not np.array_equal(np.isnan(x), np.isnan(y)), message)
        share = prec16 if x.dtype == np.float16 else prec
        self._fail_if(_outliers(x, y, share) > x.size * share, "result error")

    def _fail_if(self, condition: object, message: Any) -> None:
        if condition:
            self.fail(message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: Any = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        if isinstance(prec, str) and not message:
            prec, message = None, prec
        prec = self.precision if prec is None else prec
        rest = prec, message, allow_inf, exact_dtype
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            if self.exact_dtype if exact_dtype is None else exact_dtype:
                super().assertEqual(x.dtype, y.dtype, message)
            self._assert_tensors_equal(x.detach().cpu(), y.detach().cpu(), prec, message, allow_inf)
        elif isinstance(x, Number | np.bool_) or isinstance(y, Number | np.bool_):
            a, b = (value.item() if isinstance(value, Tensor | np.generic) else value for value in (x, y))
            if math.inf in (abs(a), abs(b)):
                self._fail_if(not allow_inf, f"Expected finite numeric values - x={a}, y={b}")
                super().assertEqual(a, b, message)
            else:
                self.assertLessEqual(abs(a - b), prec, message)
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message)
            self.assertEqual(list(x.values()), [y[key] for key in x], *rest)
        elif all(isinstance(value, Iterable) and not isinstance(value, str | bytes | set) for value in (x, y)):
            super().assertEqual(len(x), len(y), message)
            for pair in zip(x, y, strict=True):
                self.assertEqual(pair[0], pair[1], *rest)
        else:
            super().assertEqual(x, y, message)

    def _assert_tensors_equal(self, x: Tensor, y: Tensor, prec: float, message: str, allow_inf: bool) -> None:
        super().assertEqual(x.shape, y.shape, message)
        if not x.numel():
            return
        wider = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.int32}
        dtype = wider.get(x.dtype, x.dtype)
        x, y = x.to(dtype), y.to(torch.bool if x.dtype is torch.bool else dtype).to(dtype)
        error = x - y
        for is_special in (torch.isnan, torch.isinf) if allow_inf else (torch.isnan,):
            self.assertTrue(torch.equal(is_special(x), is_special(y)), message)
            error.masked_fill_(is_special(x), 0)
        self.assertLessEqual((error if dtype is torch.int8 else error.abs()).max().item(), prec, message)

    def assertNotEqual(self, x: Any, y: Any, prec: Any = None, message: str = "") -> None:
        try:
            self.assertEqual(x, y, prec, message)
        except self.failureException:
            return
        self.fail(message or "The two are equal.")

    def assertTensorsSlowEqual(self, x: Tensor, y: Tensor, prec: Any = None, message: str = "") -> None:
        super().assertEqual((x.shape, x.dtype), (y.shape, y.dtype), message)
        self.assertEqual(x.cpu().double(), y.cpu().double(), prec, message)
