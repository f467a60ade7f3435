"""The stand-in's chip, the switches that a script can set, and what it has to say."""

import os
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache

from npu_kit.ascend.chips import CHIPS, EMULATED, Chip
from npu_kit.ascend.emu.core import Core, Operands
from npu_kit.ascend.stand_in import CHIP_VARIABLE


def is_set(variable: str) -> bool:
    return os.environ.get(variable) == "1"


def _chosen_chip() -> Chip:
    chip = CHIPS[os.environ.get(CHIP_VARIABLE, EMULATED[0])]
    return replace(chip, saturates=True) if chip.family == "a2" and is_set("INF_NAN_MODE_FORCE_DISABLE") else chip


CHIP = _chosen_chip()


@dataclass
class Switches:
    matmul_hf32: bool = False
    conv_hf32: bool = True
    cube_math_type: int | None = None
    float16_allowed: bool = False  # ACL_PRECISION_MODE is allow_fp32_to_fp16
    jit_compile: bool = CHIP.jit_compile
    internal_formats: bool = CHIP.internal_formats
    compatible_impl: bool = is_set("TORCH_NPU_USE_COMPATIBLE_IMPL")
    latched: dict[str, bool] = field(default_factory=dict)  # compatible_impl at the first call of each gelu kernel

    def _operands(self, hf32: bool, chosen: int | None = None) -> Operands:
        mode = (3 if hf32 else 2 if self.float16_allowed else 0) if chosen is None else chosen
        return "float16" if CHIP.hf32_bits is None or mode == 2 else "hf32" if mode in (1, 3) else "float32"

    def core(self, op: str = "", *, blocked: bool = False) -> Core:
        """Return the emulated core for one call.

        jit_compile or a blocked input selects the aclop kernel, whose gelu is always the tanh form.
        """
        is_compatible = op.startswith("gelu") and self.latched.setdefault(op, self.compatible_impl)
        is_tanh = CHIP.gelu_is_tanh and (blocked or self.jit_compile or not is_compatible)
        return Core(
            CHIP, self._operands(self.matmul_hf32, self.cube_math_type), self._operands(self.conv_hf32), is_tanh
        )


SWITCHES = Switches()
PLAIN_CALLS: Counter[str] = Counter()  # of ops that computed on torch's CPU kernels


@cache
def warn_once(text: str) -> None:
    """Print a warning once on file descriptor 2, as torch_npu's C++ does. `sys.stderr` does not see it."""
    if not (is_set("TORCH_NPU_WARNING_DISABLE") or is_set("TORCH_NPU_DISABLED_WARNING")):
        os.write(2, f"[W npu_kit stand-in] Warning: {text}\n".encode())


def greet() -> None:
    print(
        f"npu-kit: torch_npu is a stand-in, an emulated {CHIP.name}. Results are no evidence about hardware.",
        file=sys.stderr,
    )


def sum_up() -> None:
    calls = ", ".join(f"{op} ({count})" for op, count in PLAIN_CALLS.most_common())
    print(
        f"npu-kit: this run was emulated. Ops that ran on plain CPU kernels (calls): {calls or 'none'}.",
        file=sys.stderr,
    )
