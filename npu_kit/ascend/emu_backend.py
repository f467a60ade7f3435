"""The device `emu`: emulated Ascend kernels on CPU tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend import formats
from npu_kit.ascend.base import AscendBackend
from npu_kit.ascend.chips import Chip
from npu_kit.ascend.emu.core import Core
from npu_kit.ascend.emu.kernels import KERNELS
from npu_kit.cases.case import Case
from npu_kit.core.records import Call
from npu_kit.devices.base import Kernel, unit_of
from npu_kit.errors import Unsupported


class EmuBackend(AscendBackend):
    """Emulates a chip with its default precision switches, with jit_compile off and blocked formats allowed."""

    emulated = True

    def __init__(self, chip: Chip) -> None:
        super().__init__(f"emu:{chip.family}", torch.device("cpu"))
        self._chip, self.core = chip, Core.default(chip)

    def chip(self) -> str:
        return f"{self._chip.name} (emulated)"

    def switches(self) -> dict[str, Any]:
        return {
            "matmul.allow_hf32": self.core.matmul == "hf32",
            "conv.allow_hf32": self.core.conv == "hf32",
            "float16_operands": self.core.matmul == "float16",
            "conv.float16_operands": self.core.conv == "float16",
            "inf_nan_mode": not self._chip.saturates,
        }

    def hf32(self, op: str) -> bool:
        unit = unit_of(op) if op in KERNELS else None
        return bool(unit) and self.core.operands(torch.float32, conv=unit == "conv") == "hf32"

    def kernel(self, case: Case, call: Call) -> Kernel:
        """Return the emulated kernel. An op that has none, such as a user's, runs its formula on the CPU."""
        fused = self._choose(case, call, jit_compile=False)
        kernel = (fused and fused.emulate) or KERNELS.get(call.op.name)
        return partial(kernel, self.core) if kernel else call.op.formula

    def cast_format(self, tensor: Tensor, storage_format: int) -> tuple[Tensor, int]:
        """Pack the tensor into the storage format, and return what is read back from it, with that format."""
        self._require_format(storage_format, tensor.dim())
        granted = formats.granted(storage_format, tensor.dim())
        if granted in formats.BASE_OF and not self._chip.has_aclop:
            raise Unsupported(f"Storage format {granted} needs an aclop kernel, and the 950 has none.")
        return formats.unpack(formats.pack(tensor, granted), granted, tensor.shape), granted
