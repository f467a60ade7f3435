"""The device `npu`: Ascend hardware through torch_npu. Importing this module imports torch_npu."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_kit.cases.call import Call
from npu_kit.devices import limits
from npu_kit.devices.base import Backend, Kernel
from npu_kit.devices.chips import chip_of
from npu_kit.devices.fallbacks import noticing_fallbacks
from npu_kit.devices.npu_kernels import NPU_KERNELS
from npu_kit.errors import NoRoom, Unsupported

FORMAT_VARIABLE = "NPU_KIT_INTERNAL_FORMAT"  # 1 sets allow_internal_format, which cannot be read back or restored
_LACKING = re.compile(r"not implemented for DT_|only support aclnn")
_ON_THE_CUBE = ("linear", "matmul", "attention", "lstm_cell", "gru", "lstm")


def _read(path: str) -> Any:
    """A setting under torch_npu, called if it is a function. None in a release that lacks it."""
    found: Any = torch_npu
    for name in path.split("."):
        found = getattr(found, name, None)
    return found() if callable(found) else found


@cache
def _cann_version() -> str:
    return _read("utils.get_cann_version") or "unknown"


class NpuBackend(Backend):
    """It reads the precision switches, and leaves them as the user set them."""

    has_formats = True

    def __init__(self, index: int) -> None:
        super().__init__(f"npu:{index}", torch.device("npu", index))
        self.emulated = bool(_read("EMULATED"))
        with self._current():
            has_bfloat16 = bool(torch_npu.npu.is_bf16_supported())
            soc_version = _read("npu.get_soc_version") or _read("_C._npu_get_soc_version") or 0
        self._chip = replace(chip_of(soc_version), bfloat16=has_bfloat16)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Kernels launch on the current card, whichever holds their tensors."""
        before = torch_npu.npu.current_device()
        torch_npu.npu.set_device(self.device.index)
        try:
            yield
        finally:
            torch_npu.npu.set_device(before)

    def environment(self) -> dict[str, Any]:
        return super().environment() | {"family": self._chip.family}

    def chip(self) -> str:
        return torch_npu.npu.get_device_name(self.device.index) + (" (emulated)" if self.emulated else "")

    def versions(self) -> dict[str, str]:
        return {"torch_npu": torch_npu.__version__, "cann": _cann_version()}

    def switches(self) -> dict[str, Any]:
        cube_math_type = _read("npu.matmul.cube_math_type")
        cube_math_type = getattr(cube_math_type, "value", cube_math_type)
        silenced = "1" in (os.environ.get(name) for name in ("TORCH_NPU_WARNING_DISABLE", "TORCH_NPU_DISABLED_WARNING"))
        return {
            "matmul.allow_hf32": _read("npu.matmul.allow_hf32"),
            "conv.allow_hf32": _read("npu.conv.allow_hf32"),
            "matmul.cube_math_type": cube_math_type,
            "float16_operands": self._chip.hf32_bits is None or cube_math_type == 2,
            "inf_nan_mode": _read("npu.utils.is_support_inf_nan"),
            "jit_compile": not torch_npu.npu.is_jit_compile_false(),
            "compatible_impl": _read("npu.are_compatible_impl_enabled"),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "fallback_notices": not silenced and os.environ.get("RANK", "0") == "0",
        }

    def hf32(self, op: str) -> bool:
        switches = self.switches()
        if switches["float16_operands"] or op not in ("conv2d", *_ON_THE_CUBE):
            return False
        if switches["matmul.cube_math_type"] is not None:  # it overrides the others
            return switches["matmul.cube_math_type"] in (1, 3)
        return bool(switches["conv.allow_hf32" if op == "conv2d" else "matmul.allow_hf32"])

    def variants(self, op: str) -> list[str]:
        return limits.variants_of(op)

    def kernel(self, call: Call, variant: str | None) -> Kernel:
        limits.require_dtype(call.dtype, self._chip)
        name = limits.choose_kernel(call, variant, self._chip, jit_compile=not torch_npu.npu.is_jit_compile_false())
        if name == call.op.name:
            return super().kernel(call, "torch")
        if not hasattr(torch_npu, own := name.partition("__")[0]):
            raise Unsupported(f"torch_npu {torch_npu.__version__} has no {own}.")
        return NPU_KERNELS[name]

    def to_device(self, tensor: Tensor) -> Tensor:
        limits.require_dtype(tensor.dtype, self._chip)
        return tensor.to(self.device)

    def cast_format(self, tensor: Tensor, storage_format: int) -> tuple[Tensor, int]:
        limits.require_format(storage_format, tensor.dim())
        if os.environ.get(FORMAT_VARIABLE) == "1":
            torch_npu.npu.config.allow_internal_format = True
        cast = torch_npu.npu_format_cast(tensor, storage_format)
        return cast, int(torch_npu.get_npu_format(cast))

    def free_memory(self) -> int:
        """What torch holds in its cache is free for the next case too."""
        with self._current():
            cached = (_read("npu.memory_reserved") or 0) - (_read("npu.memory_allocated") or 0)
            return torch_npu.npu.mem_get_info()[0] + cached

    @contextmanager
    def running(self) -> Iterator[list[str]]:
        try:
            with self._current(), noticing_fallbacks() as fallbacks:
                yield fallbacks
                torch_npu.npu.synchronize()  # a kernel's error surfaces only now
        except RuntimeError as error:
            if "NPU out of memory" in str(error):
                raise NoRoom(f"{self.name} cannot run this case: {error}") from error
            if _LACKING.search(str(error)):
                raise Unsupported(f"{self.name} cannot run this case: {error}") from error
            raise
