"""The stand-in has one device, so tests that need more are skipped."""

from collections.abc import Callable
from typing import Any

import torch_npu

from .common_utils import skip_unless


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Any], Any]:
    return skip_unless(lambda: torch_npu.npu.device_count() >= npu_number_needed, f"Needs {npu_number_needed} NPUs.")
