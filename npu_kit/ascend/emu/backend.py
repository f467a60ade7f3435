"""The device `emu`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend import formats, limits
from npu_kit.ascend.chips import Chip
from npu_kit.ascend.emu.core import Core
from npu_kit.ascend.emu.kernels import KERNELS
from npu_kit.cases.case import Case
from npu_kit.core.records import Call
from npu_kit.devices.base import Backend, Kernel, unit_of
from npu_kit.errors import Unsupported


class EmuBackend(Backend):
    """A chip with its default precision switches, with jit_compile off and blocked formats allowed."""

    emulated = True
    has_formats = True

    def __init__(self, chip: Chip) -> None:
        super().__init__(f"emu:{chip.family}", torch.device("cpu"))
        self.core = Core.default(chip)

    def environment(self) -> dict[str, Any]:
        return super().environment() | {"family": self.core.chip.family}

    def chip(self) -> str:
        return f"{self.core.chip.name} (emulated)"

    def switches(self) -> dict[str, Any]:
        return {
            "matmul.allow_hf32": self.core.matmul == "hf32",
            "conv.allow_hf32": self.core.conv == "hf32",
            "float16_operands": self.core.matmul == "float16",
            "conv.float16_operands": self.core.conv == "float16",
            "inf_nan_mode": not self.core.chip.saturates,
        }

    def hf32(self, op: str) -> bool:
        unit = unit_of(op) if op in KERNELS else None
        return bool(unit) and self.core.operands(torch.float32, conv=unit == "conv") == "hf32"

    def variants(self, op: str) -> list[str]:
        return limits.variants_of(op)

    def kernel(self, case: Case, call: Call) -> Kernel:
        """A user's op has no emulated kernel, so its formula runs on the CPU's."""
        limits.require_dtype(call.dtype, self.core.chip)
        name = limits.choose_kernel(case, call, self.core.chip, jit_compile=False)
        return partial(KERNELS[name], self.core) if name in KERNELS else call.op.formula

    def to_device(self, tensor: Tensor) -> Tensor:
        limits.require_dtype(tensor.dtype, self.core.chip)
        return tensor

    def cast_format(self, tensor: Tensor, storage_format: int) -> tuple[Tensor, int]:
        """A kernel gets what is read back out of the blocked storage."""
        limits.require_format(storage_format, tensor.dim())
        granted = formats.granted(storage_format, tensor.dim())
        if granted in formats.BASE_OF and not self.core.chip.has_aclop:
            raise Unsupported(f"Storage format {granted} needs an aclop kernel, and the 950 has none.")
        return formats.unpack(formats.pack(tensor, granted), granted, tensor.shape), granted
