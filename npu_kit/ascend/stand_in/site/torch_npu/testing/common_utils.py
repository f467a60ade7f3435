"""Test data, and the decorators that skip a test on the wrong chip or CANN."""

import os
import unittest
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor

import torch_npu


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0')}"


def set_npu_device() -> str:
    torch_npu.npu.set_device(get_npu_device())
    return get_npu_device()


def _pair(cpu: Tensor, npu_format: int, device: Any) -> tuple[Tensor, Tensor]:
    npu = cpu.to(device or get_npu_device())
    return cpu, npu if npu_format == -1 else torch_npu.npu_format_cast(npu, npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> tuple[Tensor, Tensor]:
    """Return a random tensor on the CPU, and its copy on the NPU.

    `item` is a numpy dtype, a storage format (-1 for no cast) and a shape.
    """
    dtype, npu_format, shape = item[:3]
    return _pair(torch.from_numpy(np.random.uniform(minValue, maxValue, shape).astype(dtype)), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Any = None,
) -> tuple[Tensor, Tensor]:
    """Return a random tensor on both devices. As in torch_npu, any dtype but bool, half and float gives int32."""
    if dtype is torch.bool:
        values = np.random.randint(0, 2, shape).astype(bool)
    elif dtype in (torch.half, torch.float):
        values = np.random.uniform(min_value, max_value, shape).astype("f2" if dtype is torch.half else "f4")
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _pair(torch.from_numpy(values), npu_format, device)


def test_2args_broadcast(fn: Callable[[Tensor, Tensor], Tensor]) -> list[list[np.ndarray]]:
    results = []
    for other in ((1, 1, 1), (4, 5)):
        x, y = (create_common_tensor([np.float32, -1, shape], -5, 5) for shape in ((2, 3, 4, 5), other))
        results.append([fn(a, b).cpu().numpy() for a, b in zip(x, y, strict=True)])
    return results


test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it by its name


def skip_unless(holds: Callable[[], bool], reason: str) -> Callable[[Any], Any]:
    """Make a decorator that skips a test. It decides when the test is called, as torch_npu's decorators do."""

    def decorate(test: Any) -> Any:
        if isinstance(test, type):
            return unittest.skipUnless(holds(), reason)(test)

        @wraps(test)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if not holds():
                raise unittest.SkipTest(reason)
            return test(*args, **kwargs)

        return guarded

    return decorate


def _short_device_name() -> str:
    name = torch_npu.npu.get_device_name(0)
    return name[: 12 if name.startswith("Ascend910_") else 9 if name.startswith("Ascend950") else 10]


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Any], Any]:
    return skip_unless(lambda: _short_device_name() in supported_devices, f"Only for {supported_devices}.")


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[[Any], Any]:
    is_recent = Version(torch_npu.utils.get_cann_version(module)) >= Version(base_version)
    return skip_unless(lambda: is_recent, f"Needs {module} {base_version} or later.")


def check_operators_in_prof(expected_operators: Any, prof: Any, unexpected_operators: Any = None) -> bool:
    raise unittest.SkipTest("The stand-in launches no CANN operators, so a profile cannot show which were used.")
