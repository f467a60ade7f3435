"""npu_kit's stand-in for torch_npu. Everything that it computes is emulated, and is no evidence about hardware."""

# ruff: noqa: F401
from typing import Any

import torch

from npu_kit.ascend.fused.dtype_codes import CODES as _CODES
from npu_kit.ascend.stand_in import device

from . import _C, npu, utils
from ._format import Format, empty_with_format, get_npu_format, get_storage_size, npu_format_cast, npu_format_cast_

__version__ = f"{torch.__version__.partition('+')[0]}+emulated"
EMULATED = True
_OPS = device.create(npu)
globals().update(_OPS | _CODES)


def npu_dtype_cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype)


def __getattr__(name: str) -> Any:
    raise AttributeError(f"npu_kit's stand-in for torch_npu has no {name!r}. Its ops are: {', '.join(sorted(_OPS))}.")
