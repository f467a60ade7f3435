"""What the devices `npu` and `emu` share: the choice of a kernel, and the limits of a chip."""

from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.chips import Chip
from npu_kit.ascend.formats import BASE_OF, FRACTAL_NZ
from npu_kit.ascend.fused import VARIANTS, limits_of, variants_of
from npu_kit.ascend.fused.record import Fused
from npu_kit.cases.case import Case
from npu_kit.core.records import Call
from npu_kit.devices.base import Backend
from npu_kit.errors import Unsupported


class AscendBackend(Backend):
    has_formats = True
    _chip: Chip

    def environment(self) -> dict[str, Any]:
        return super().environment() | {"family": self._chip.family}

    def variants(self, op: str) -> list[str]:
        return variants_of(op)

    def to_device(self, tensor: Tensor) -> Tensor:
        self._require_dtype(tensor.dtype)
        return tensor.to(self.device)

    def _choose(self, case: Case, call: Call, *, jit_compile: bool) -> Fused | None:
        """Return the fused op that the case asks for, or None for torch's kernel.

        Raise `Unsupported` if there is no such kernel, or if the call is outside its limits.
        """
        self._require_dtype(call.dtype)
        op, variants = call.op.name, variants_of(call.op.name)
        if (variant := case.variant or variants[0]) not in variants:
            raise Unsupported(f"Ascend has no variant {variant!r} of {op}; it has {' and '.join(variants)}.")
        name = op if variant == "torch" else variant
        if (limits := limits_of(name)) and (reason := limits.broken(case, call, self._chip, jit_compile)):
            raise Unsupported(f"Ascend's {name} {reason}.")
        return VARIANTS.get(variant)

    def _require_dtype(self, dtype: torch.dtype) -> None:
        if dtype is torch.bfloat16 and not self._chip.bfloat16:
            raise Unsupported(f"The {self._chip.family} has no bfloat16.")

    def _require_format(self, storage_format: int, rank: int) -> None:
        if storage_format in BASE_OF and storage_format != FRACTAL_NZ and rank > 4:
            raise Unsupported(f"Storage format {storage_format} holds at most 4 axes, not {rank}.")
