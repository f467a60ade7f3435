"""Ascend's chip families, as their manuals and torch_npu's source describe them."""

from dataclasses import dataclass

import torch

from npu_kit.budget.matrix_unit import MatrixUnits


@dataclass(frozen=True)
class Chip:
    family: str
    name: str  # of one member, as `get_device_name` gives it
    soc_version: int  # that member's code. The codes of a family share all but their last digit
    bfloat16: bool = True
    saturates: bool = False  # an overflow gives the largest finite value, and NaN gives 0
    hf32_bits: int | None = 11  # of mantissa. None: the matrix unit takes only float16 operands
    gelu_is_tanh: bool = True  # F.gelu ignores `approximate`
    flushes_subnormals: bool = False  # in exp and log
    has_aclop: bool = True  # the older family of kernels, which blocked formats and the recurrent ops need
    jit_compile: bool = False  # by default
    internal_formats: bool = False  # the default of `allow_internal_format`
    matrix_units: MatrixUnits | None = None  # nobody has recorded them yet. `npu-kit survey` does

    def saturates_in(self, dtype: torch.dtype) -> bool:
        """Return whether results of this dtype saturate. On the A2 and A3, float32 never does."""
        return self.saturates and dtype.is_floating_point and (dtype.itemsize < 4 or self.family not in ("a2", "a3"))


_CHIPS = (
    Chip(
        "910a",
        "Ascend910A",
        101,
        bfloat16=False,
        saturates=True,
        hf32_bits=None,
        jit_compile=True,
        internal_formats=True,
    ),
    Chip(
        "310p",
        "Ascend310P3",
        202,
        bfloat16=False,
        saturates=True,
        hf32_bits=None,
        jit_compile=True,
        internal_formats=True,
    ),
    Chip("a2", "Ascend910B3", 223),
    Chip("310b", "Ascend310B1", 240, saturates=True, internal_formats=True),
    Chip("a3", "Ascend910_9391", 250),
    Chip(
        "950",
        "Ascend950PR",
        260,
        hf32_bits=10,
        gelu_is_tanh=False,
        flushes_subnormals=True,
        has_aclop=False,
    ),
)
CHIPS = {chip.family: chip for chip in _CHIPS}
NEW_CHIP = Chip("unknown", "unknown", 0, gelu_is_tanh=False)
EMULATED = ("a2", "910a", "950")  # the first is the default


def chip_of(soc_version: int) -> Chip:
    """Return the chip with this code. An unknown chip is granted no known deviation.

    The code is used because names mislead: a bare `Ascend910B` is a 910A.
    """
    return next((chip for chip in _CHIPS if soc_version // 10 == chip.soc_version // 10), NEW_CHIP)
