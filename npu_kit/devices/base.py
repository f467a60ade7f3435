"""What `check` needs from a device."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor

from npu_kit.cases.call import Call
from npu_kit.devices.torch_kernels import TORCH_KERNELS
from npu_kit.errors import Unsupported

Kernel = Callable[..., Any]


class Backend:
    """Any torch device, with torch's own kernels. `npu` and `emu` override what differs."""

    emulated = False
    has_formats = False

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device

    def environment(self) -> dict[str, Any]:
        """What a result depends on besides its case, as plain data."""
        return {
            "device": self.name,
            "emulated": self.emulated,
            "chip": self.chip(),
            "versions": {"torch": str(torch.__version__), **self.versions()},
            "switches": self.switches(),
        }

    def chip(self) -> str:
        module = getattr(torch, self.device.type)
        if self.device.type == "cpu":
            return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return module.get_device_name(self.device) if hasattr(module, "get_device_name") else self.device.type

    def versions(self) -> dict[str, str]:
        is_cuda = self.device.type == "cuda"
        return {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())} if is_cuda else {}

    def switches(self) -> dict[str, Any]:
        if self.device.type != "cuda":
            return {}
        matmul = torch.backends.cuda.matmul
        return {
            "matmul.allow_tf32": matmul.allow_tf32,
            "cudnn.allow_tf32": torch.backends.cudnn.allow_tf32,
            "matmul.allow_fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
            "matmul.allow_bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
        }

    def hf32(self, op: str) -> bool:
        """Whether the device's own kernel for `op` multiplies float32 operands with fewer bits."""
        return self.switches().get(
            "cudnn.allow_tf32" if op in ("conv2d", "gru", "lstm") else "matmul.allow_tf32", False
        )

    def variants(self, op: str) -> list[str]:
        """The names of the device's kernels for `op`. The first is the default."""
        return ["torch"]

    def kernel(self, call: Call, variant: str | None) -> Kernel:
        """The device's own kernel, in torch's conventions. Raises `Unsupported` for a call outside its limits."""
        if variant not in (None, "torch"):
            raise Unsupported(f"{self.name} has no variant {variant!r} of {call.op.name}.")
        return TORCH_KERNELS.get(call.op.name, call.op.formula)

    def to_device(self, tensor: Tensor) -> Tensor:
        """On the CPU this is the tensor itself. Raises `Unsupported` for a dtype that the device lacks."""
        return tensor.to(self.device)

    def cast_format(self, tensor: Tensor, storage_format: int) -> tuple[Tensor, int]:
        """The tensor in an Ascend storage format, and the format that it really has after the cast."""
        if storage_format not in (0, 2):  # these two are plain row-major memory
            raise Unsupported(f"{self.name} has no storage format {storage_format}.")
        return tensor, storage_format

    def free_memory(self) -> int:
        module = getattr(torch, self.device.type)
        has_own = self.device.type != "cpu" and hasattr(module, "mem_get_info")
        return module.mem_get_info(self.device)[0] if has_own else psutil.virtual_memory().available

    @contextmanager
    def running(self) -> Iterator[list[str]]:
        """Surrounds a kernel's launch. On exit the device is idle, and the list names what fell back to the CPU."""
        yield []
        if self.device.type != "cpu":
            getattr(torch, self.device.type).synchronize()
