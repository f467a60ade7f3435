"""Find the backend of a device from its name."""

import importlib
import os
import re
import sys
from functools import cache
from importlib.util import find_spec

import torch

from npu_kit.ascend.chips import CHIPS, EMULATED
from npu_kit.ascend.emu_backend import EmuBackend
from npu_kit.devices.base import Backend
from npu_kit.errors import BadInput, unknown, why_torch_npu_fails

ACCELERATORS = ("npu", "cuda", "xpu", "mps")  # in the order that `auto` tries them
DEVICE_KINDS = (*ACCELERATORS, "cpu", "emu", "given tensors", "unknown")
DEVICE_VARIABLE = "NPU_KIT_DEVICE"  # the device that `auto` stands for
FACTS = (  # all that a device's environment may hold
    *("device", "emulated", "chip", "family", "matmul.allow_hf32", "conv.allow_hf32", "matmul.cube_math_type"),
    *("float16_operands", "inf_nan_mode", "jit_compile", "compatible_impl", "deterministic", "fallback_notices"),
    *("matmul.allow_tf32", "cudnn.allow_tf32", "matmul.allow_fp16_reduced_precision_reduction"),
    *("matmul.allow_bf16_reduced_precision_reduction", "cudnn.rnn.allow_tf32", "conv.float16_operands"),
    "compatible_impl_from_start",
)
_EMULATORS = [f"emu:{family}" for family in EMULATED]


@cache
def _why_no_torch_npu() -> str | None:
    if find_spec("torch_npu") is None:
        return "torch_npu is not installed"
    try:
        importlib.import_module("torch_npu")
    except Exception as error:  # it raises a plain one for a toolkit that it cannot find
        return why_torch_npu_fails(error)
    return None


def _device_count(kind: str) -> int:
    if kind == "npu" and "torch_npu" not in sys.modules and _why_no_torch_npu():
        return 0
    module = getattr(torch, kind, None)
    return module.device_count() if module and module.is_available() else 0


def available_devices() -> list[str]:
    """Return the names of every accelerator, then `cpu`, then the emulated chips."""
    return [*(f"{kind}:{index}" for kind in ACCELERATORS for index in range(_device_count(kind))), "cpu", *_EMULATORS]


def find_backend(name: str) -> Backend:
    """Return the backend of a device. `auto` is the first accelerator; or `emu`, if torch_npu is not installed.

    A device that is asked for by name is never replaced by another: `BadInput` says why it is missing.
    """
    word = re.sub(r"\s", "", str(name).lower())
    if word == "auto":
        word = name = os.environ.get(DEVICE_VARIABLE, "").strip().lower() or word
    if word == "auto":
        word = next((kind for kind in ACCELERATORS if _device_count(kind)), "emu")
        if word == "emu" and ("torch_npu" in sys.modules or find_spec("torch_npu")):
            raise BadInput(
                f"device=auto found torch_npu, but no NPU that works: {_why_no_npu()}. To use the emulator "
                f"anyway, name the device `emu`, or set {DEVICE_VARIABLE}=emu."
            )
    if word in ("emu", *_EMULATORS):
        return EmuBackend(CHIPS[word.partition(":")[2] or EMULATED[0]])
    if word in ("cpu", "cpu:0"):
        return Backend("cpu", torch.device("cpu"))
    kind, _, number = word.partition(":")
    if kind == "emu":
        raise unknown("emulated chip", number, EMULATED)
    if kind not in ACCELERATORS or not re.fullmatch(r"[a-z]+(:[0-9]{1,6})?", word):
        raise unknown("device", name, ("auto", *ACCELERATORS, "cpu", "emu", *_EMULATORS))
    index, count = int(number or 0), _device_count(kind)
    if index >= count:
        raise BadInput(f"This machine has no device {word}: {_why_absent(kind, count)}.")
    if kind == "npu":
        return importlib.import_module("npu_kit.ascend.backend").NpuBackend(index)
    return Backend(word, torch.device(kind, index))


def _why_absent(kind: str, count: int) -> str:
    if count:
        return f"the last is {kind}:{count - 1}"
    if kind != "npu":
        return f"torch {torch.__version__} finds none. `npu-kit doctor` lists the devices that it does find"
    return f"{_why_no_npu()}. The device `emu` emulates an NPU, and `npu-kit emulate` runs torch_npu code without one"


def _why_no_npu() -> str:
    return ("torch_npu" not in sys.modules and _why_no_torch_npu()) or "torch_npu finds no Ascend NPU"
