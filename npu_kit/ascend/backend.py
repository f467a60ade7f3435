"""The device `npu`: Ascend hardware through torch_npu. Importing this module imports torch_npu."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_kit.ascend.base import AscendBackend
from npu_kit.ascend.chips import Chip, chip_of
from npu_kit.ascend.fallbacks import noticing_fallbacks
from npu_kit.cases.case import Case
from npu_kit.core.records import Call
from npu_kit.devices.base import Kernel, unit_of
from npu_kit.errors import DeviceLost, NoRoom, Unsupported

FORMAT_VARIABLE = "NPU_KIT_INTERNAL_FORMAT"  # 1 sets allow_internal_format, which cannot be read back or restored
_LACKING = re.compile(r"not implemented for DT_|only support aclnn")
_OUT_OF_MEMORY = "NPU out of memory"
_RECURRENT = re.compile(r"Dynamic(RNN|GRU)")
_RECURRENT_REMEDY = (
    " With jit_compile off, torch_npu's manual asks for torch.npu.set_option({'NPU_FUZZY_COMPILE_BLACKLIST': "
    "'DynamicGRUV2'}) before a recurrent cell. Or call torch.npu.set_compile_mode(jit_compile=True)."
)
_MOCK_MARK = "npu_kit_mock"  # a file in the mock of CANN that the contract test builds
_USE_FP16, _ALLOW_EITHER, _USE_HF32 = 2, 1, 3  # CANN's cubeMathType
_CANARIES = itertools.count(os.getpid())
_lost: dict[str, str] = {}  # by device: the error after which it ran no more kernels


def _read(path: str, *arguments: Any) -> Any:
    """Return a setting of torch_npu, or None in a release that lacks it. A function is called for its value."""
    found: Any = torch_npu
    for name in path.split("."):
        found = getattr(found, name, None)
    return found(*arguments) if callable(found) else found


def _chosen_math_type() -> int | None:
    chosen = _read("npu.matmul.cube_math_type")
    return getattr(chosen, "value", chosen)


def math_type(unit: str) -> int:
    """Return what torch_npu tells the matrix unit.

    `cube_math_type` overrides the other switches, except for convolutions.
    """
    if unit != "conv" and (chosen := _chosen_math_type()) is not None:
        return chosen
    allows_float16 = _read("_C._npu_getOption", "ACL_PRECISION_MODE") == b"allow_fp32_to_fp16"
    if _read("npu.conv.allow_hf32" if unit == "conv" else "npu.matmul.allow_hf32"):
        return _ALLOW_EITHER if allows_float16 else _USE_HF32
    return _USE_FP16 if allows_float16 else 0


@cache
def _cann_version() -> str:
    return _read("utils.get_cann_version") or "unknown"


class NpuBackend(AscendBackend):
    """It reads the precision switches, and leaves them as the user set them."""

    def __init__(self, index: int) -> None:
        super().__init__(f"npu:{index}", torch.device("npu", index))
        self.emulated = bool(_read("EMULATED")) or Path(os.environ.get("ASCEND_HOME_PATH", ""), _MOCK_MARK).exists()

    @cached_property
    def _chip(self) -> Chip:  # type: ignore[override]
        with self._current():
            soc_version = _read("npu.get_soc_version") or _read("_C._npu_get_soc_version") or 0
            return replace(chip_of(soc_version), bfloat16=bool(torch_npu.npu.is_bf16_supported()))

    def _current(self) -> AbstractContextManager[None]:
        """Make this card the current one. Kernels launch there, whichever card holds their tensors.

        `set_device` back to card 0 would open it without its streams, and the next backward pass would abort.
        """
        return torch_npu.npu.device(self.device.index)

    def environment(self) -> dict[str, Any]:
        with self._current():
            return super().environment()

    def chip(self) -> str:
        return torch_npu.npu.get_device_name(self.device.index) + (" (emulated)" if self.emulated else "")

    def versions(self) -> dict[str, str]:
        return {"torch_npu": torch_npu.__version__, "cann": _cann_version()}

    def switches(self) -> dict[str, Any]:
        silenced = "1" in (os.environ.get(name) for name in ("TORCH_NPU_WARNING_DISABLE", "TORCH_NPU_DISABLED_WARNING"))
        compatible, has_hf32 = _read("npu.are_compatible_impl_enabled"), self._chip.hf32_bits is not None
        return {
            "matmul.allow_hf32": _read("npu.matmul.allow_hf32"),
            "conv.allow_hf32": _read("npu.conv.allow_hf32"),
            "matmul.cube_math_type": _chosen_math_type(),
            "float16_operands": not has_hf32 or math_type("matmul") == _USE_FP16,
            "conv.float16_operands": not has_hf32 or math_type("conv") == _USE_FP16,
            "inf_nan_mode": _read("npu.utils.is_support_inf_nan"),
            "jit_compile": not torch_npu.npu.is_jit_compile_false(),
            "compatible_impl": compatible,
            "compatible_impl_from_start": bool(compatible) and os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1",
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "fallback_notices": not silenced and os.environ.get("RANK", "0") == "0",
        }

    def hf32(self, op: str) -> bool:
        unit = unit_of(op)
        return bool(unit and self._chip.hf32_bits and math_type(unit) in (_ALLOW_EITHER, _USE_HF32))

    def kernel(self, case: Case, call: Call) -> Kernel:
        fused = self._choose(case, call, jit_compile=not torch_npu.npu.is_jit_compile_false())
        if not (fused and fused.launch):
            return super().kernel(case, call)
        if not hasattr(torch_npu, own := fused.name.partition("__")[0]):
            raise Unsupported(f"torch_npu {torch_npu.__version__} has no {own}.")
        return fused.launch

    def cast_format(self, tensor: Tensor, storage_format: int) -> tuple[Tensor, int]:
        self._require_format(storage_format, tensor.dim())
        if os.environ.get(FORMAT_VARIABLE) == "1":
            torch_npu.npu.config.allow_internal_format = True
        cast = torch_npu.npu_format_cast(tensor, storage_format)
        return cast, int(torch_npu.get_npu_format(cast))

    def free_memory(self) -> int:
        """Return the free bytes on the card. What torch holds in its cache counts as free."""
        with self._current():
            cached = (_read("npu.memory_reserved") or 0) - (_read("npu.memory_allocated") or 0)
            return torch_npu.npu.mem_get_info()[0] + cached

    def ensure_running(self, error: BaseException | None = None) -> None:
        """Raise `DeviceLost` if an asynchronous error has ended the card's queue.

        torch_npu raises such an error once, and then drops later kernels in silence.

        Their outputs are then stale memory, which may well hold the right values. A copy of a new number shows that.
        """
        if since := _lost.get(self.name):
            raise DeviceLost(f"Nothing ran. {self.name} runs no more kernels in this process, since {since}")
        canary = torch.tensor([next(_CANARIES)], device="cpu")
        try:
            with self._current():
                if torch.equal(canary.to(self.device).clone().cpu(), canary):
                    return
        except RuntimeError as raised:
            if _OUT_OF_MEMORY in str(raised):
                raise NoRoom(f"{self.name} cannot run this case: {error or raised}") from raised
            error = error or raised
        _lost[self.name] = f"this error: {error}".strip() if error else "an error that was caught elsewhere."
        raise DeviceLost(f"{self.name} runs no more kernels in this process, after {_lost[self.name]}")

    @contextmanager
    def running(self) -> Iterator[list[str]]:
        self.ensure_running()
        try:
            with self._current(), noticing_fallbacks() as fallbacks:
                yield fallbacks
                torch_npu.npu.synchronize()  # a kernel's error surfaces only now
        except Exception as error:
            words = str(error)
            if _RECURRENT.search(words) and torch_npu.npu.is_jit_compile_false():
                error.args = (words.strip() + _RECURRENT_REMEDY,)
            self.ensure_running(error)
            if _OUT_OF_MEMORY in words:
                raise NoRoom(f"{self.name} cannot run this case: {error}") from error
            if _LACKING.search(words):
                raise Unsupported(f"{self.name} cannot run this case: {error}") from error
            raise
        self.ensure_running()
