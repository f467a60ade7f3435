"""The precision and compilation switches."""

from enum import IntEnum
from typing import Any

from npu_kit.ascend.stand_in.state import CHIP, SWITCHES, warn_once


class CubeMathType(IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    USE_FP32_ADD = 4


def _switch(field: str, kind: type, *, readable: bool = True) -> property:
    def write(_: object, value: Any) -> None:
        if not isinstance(value, kind):
            raise TypeError(f"This switch takes a {kind.__name__}, not {type(value).__name__}.")
        setattr(SWITCHES, field, value)

    return property((lambda _: getattr(SWITCHES, field)) if readable else None, write)


class _Matmul:
    allow_hf32 = _switch("matmul_hf32", bool)
    cube_math_type = _switch("cube_math_type", CubeMathType)


class _Conv:
    allow_hf32 = _switch("conv_hf32", bool)


class _Config:
    allow_internal_format = _switch("internal_formats", bool, readable=False)


matmul, conv, config = _Matmul(), _Conv(), _Config()


def set_compile_mode(jit_compile: bool = False) -> None:
    if jit_compile and not CHIP.has_aclop:
        warn_once("This chip does not support jit_compile=True, so it stays False.")
    SWITCHES.jit_compile = bool(jit_compile) and CHIP.has_aclop


def is_jit_compile_false() -> bool:
    return not SWITCHES.jit_compile


def use_compatible_impl(is_enable: bool) -> None:
    SWITCHES.compatible_impl = is_enable


def are_compatible_impl_enabled() -> bool:
    return SWITCHES.compatible_impl


def set_option(option: dict[str, Any]) -> None:
    """Set the precision mode. The other options steer the compiler, and are ignored here."""
    modes = ("must_keep_origin_dtype", "allow_fp32_to_fp16")
    if (mode := option.get("ACL_PRECISION_MODE")) is not None:
        if mode not in modes:
            raise ValueError(f"ACL_PRECISION_MODE must be one of {modes}, not {mode!r}.")
        SWITCHES.float16_allowed = mode == modes[1]
