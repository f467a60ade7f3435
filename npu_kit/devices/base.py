"""What `check` needs from a device."""

import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from npu_kit.cases.case import Case
from npu_kit.cases.parsing import PLAIN_FORMATS
from npu_kit.core.records import Call
from npu_kit.devices.torch_kernels import TORCH_KERNELS
from npu_kit.errors import Unsupported
from npu_kit.memory import free_memory

Kernel = Callable[..., Any]
_UNITS = {  # by the names of catalogue ops and of ATen's
    "conv": re.compile(r"conv(?!ert)"),
    "rnn": re.compile(r"^(gru|lstm)$|_rnn"),
    "matmul": re.compile(r"(mm|mv|dot)(\b|_)|matmul|einsum|^(npu_)?linear|attention|lstm_cell"),
}


def unit_of(op: str) -> str | None:
    """Return which precision switch governs the op's products, or None if it has no products."""
    return next((unit for unit, names in _UNITS.items() if names.search(op)), None)


def _allows_tf32(owner: Any, part: str | None = None) -> bool:
    """Return whether TF32 is on. Once `fp32_precision` has been set, reading the older `allow_tf32` may raise."""
    newer = getattr(getattr(owner, part, None) if part else owner, "fp32_precision", None)
    return owner.allow_tf32 if newer is None else newer == "tf32"


class Backend:
    """Any torch device, with torch's own kernels. `npu` and `emu` override what differs."""

    emulated = False
    has_formats = False

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device

    def environment(self) -> dict[str, Any]:
        """Return all that a result depends on besides its case, as plain data."""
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
            "matmul.allow_tf32": _allows_tf32(matmul),
            "cudnn.allow_tf32": _allows_tf32(torch.backends.cudnn, "conv"),
            "cudnn.rnn.allow_tf32": _allows_tf32(torch.backends.cudnn, "rnn"),
            "matmul.allow_fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
            "matmul.allow_bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
        }

    def hf32(self, op: str) -> bool:
        """Return whether the device's own kernel for `op` multiplies float32 operands with fewer bits."""
        switch = {"conv": "cudnn", "rnn": "cudnn.rnn", "matmul": "matmul", None: None}[unit_of(op)]
        return self.switches().get(f"{switch}.allow_tf32", False)

    def variants(self, op: str) -> list[str]:
        """Return the names of the device's kernels for `op`. The first is the default."""
        return ["torch"]

    def with_variant(self, case: Case) -> Case:
        """Return the case with the name of the kernel that it runs. `fused` stands for the one that is not torch's."""
        variants = self.variants(case.operator.name)
        fused = next((variant for variant in variants if variant != "torch"), "fused")
        return case.model_copy(update={"variant": fused if case.variant == "fused" else case.variant or variants[0]})

    def kernel(self, case: Case, call: Call) -> Kernel:
        """Return the device's own kernel, in torch's conventions. Raise `Unsupported` outside its limits."""
        if case.variant not in (None, *self.variants(call.op.name)):
            raise Unsupported(f"{self.name} has no variant {case.variant!r} of {call.op.name}.")
        return TORCH_KERNELS.get(call.op.name, call.op.formula)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Move a tensor to the device. Raise `Unsupported` for a dtype that the device lacks."""
        return tensor.to(self.device)

    def cast_format(self, tensor: Tensor, storage_format: int) -> tuple[Tensor, int]:
        """Cast a tensor to an Ascend storage format. Return it with the format that it really got."""
        if storage_format not in PLAIN_FORMATS:
            raise Unsupported(f"{self.name} has no storage format {storage_format}.")
        return tensor, storage_format

    def free_memory(self) -> int:
        module = getattr(torch, self.device.type)
        has_own = self.device.type != "cpu" and hasattr(module, "mem_get_info")
        return module.mem_get_info(self.device)[0] if has_own else free_memory()[0]

    def ensure_running(self, error: BaseException | None = None) -> None:
        """Raise `DeviceLost` if kernels no longer run. Most devices say so themselves, at every launch."""

    @contextmanager
    def running(self) -> Iterator[list[str]]:
        """Surround a kernel's launch. On exit the device is idle, and the list names what fell back to the CPU."""
        yield []
        if self.device.type != "cpu":
            getattr(torch, self.device.type).synchronize()
