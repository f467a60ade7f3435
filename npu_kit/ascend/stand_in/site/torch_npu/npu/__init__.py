"""torch.npu: one emulated device, which is always idle."""

# ruff: noqa: F401
import time
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import psutil
import torch

from npu_kit.ascend.emu.random import GENERATOR
from npu_kit.ascend.stand_in.state import CHIP

from . import amp, utils
from .npu_config import (
    CubeMathType,
    are_compatible_impl_enabled,
    config,
    conv,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_option,
    use_compatible_impl,
)


def _always(value: Any) -> Any:
    return lambda *args, **options: value


is_available = is_initialized = _always(True)
_is_in_bad_fork = is_current_stream_capturing = _always(False)
device_count = _always(1)
current_device = memory_allocated = memory_reserved = max_memory_allocated = max_memory_reserved = _always(0)
init = _lazy_init = synchronize = empty_cache = reset_peak_memory_stats = get_device_capability = _always(None)
is_bf16_supported = _always(CHIP.bfloat16)
get_soc_version = _always(CHIP.soc_version)
get_amp_supported_dtype = _always([torch.float16, torch.bfloat16])


class _TensorType(type):
    """torch.npu.FloatTensor and its like. `Tensor.type` goes by the class's name, which is why that has dots."""

    def __call__(cls, *args: Any) -> torch.Tensor:
        return getattr(torch, cls.__name__.removeprefix("torch.npu."))(*args).npu()

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, torch.Tensor) and x.type() == cls.__name__


_KINDS = ("Float", "Half", "BFloat16", "Double", "Long", "Int", "Short", "Char", "Byte", "Bool")
globals().update({f"{kind}Tensor": _TensorType(f"torch.npu.{kind}Tensor", (), {}) for kind in _KINDS})


def _require_first(device: Any) -> None:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index not in (None, 0):
        raise AssertionError(f"Invalid device id {index}: the stand-in has one device.")


def set_device(device: Any) -> None:
    _require_first(device)


def device(device: Any) -> AbstractContextManager[None]:
    _require_first(device)
    return nullcontext()


def get_device_name(device_name: Any = None) -> str:
    _require_first(device_name)
    return CHIP.name


def get_device_properties(device_name: Any = None) -> SimpleNamespace:
    return SimpleNamespace(name=get_device_name(device_name), total_memory=mem_get_info()[1])


def mem_get_info(device: Any = None) -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.available, memory.total


def manual_seed(seed: int) -> None:
    GENERATOR.manual_seed(int(seed))


manual_seed_all = manual_seed
initial_seed = GENERATOR.initial_seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return GENERATOR.get_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    GENERATOR.set_state(new_state)


class Event:
    """Its times are the host's, and say nothing of a card's speed."""

    synchronize = wait = _always(None)
    query = _always(True)

    def __init__(self, enable_timing: bool = False, **options: Any) -> None:
        self._seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event._seconds - self._seconds)


class Stream:
    __init__ = synchronize = wait_stream = wait_event = _always(None)
    query = _always(True)


current_stream = default_stream = _always(Stream())
stream = _always(nullcontext())
