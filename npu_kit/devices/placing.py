"""Place a tensor on the device, in memory that shows what a kernel did to it."""

import math

from torch import Tensor

from npu_kit.cases.layouts import GUARD, View, view_for, view_like
from npu_kit.core.runner import in_buffer, was_changed
from npu_kit.devices.base import Backend
from npu_kit.dtypes import bits_of
from npu_kit.errors import Unsupported

PREFILL = 96  # in an `out` tensor before the call; every dtype holds it exactly
_LARGE = 2**26  # elements: a larger input is checksummed, since a spare copy could double the memory


def memory_for(values: Tensor, layout: str | None, *, written: bool, formatted: bool) -> tuple[View | None, float]:
    """Return the view that shows the values, unless they lie in plain memory, and the number that surrounds them.

    NaN shows a stray read. Around a written tensor it is a number that no activation would leave as it is.
    """
    guard, gap = (GUARD, -PREFILL) if written else (0, math.nan)
    if layout not in (None, "contiguous", "shared"):
        return view_for(tuple(values.shape), str(layout), guard), gap
    if formatted:
        return None, gap
    if layout is None and not values.is_contiguous() and not (written and 0 in values.stride()):
        return view_like(values, guard), gap
    return view_for(tuple(values.shape), "contiguous", guard) if written else None, gap


def _checksum(tensor: Tensor) -> bytes:
    bits = bits_of(tensor.detach().cpu()).reshape(-1).numpy()
    whole = len(bits) // 4096 * 4096
    return bits[:whole].view("uint64").reshape(-1, 64).sum(0).tobytes() + bits[whole:].tobytes()


class Placed:
    """A copy of `values` on the device. Without a `layout`, it keeps the strides of `values`."""

    def __init__(
        self,
        name: str,
        values: Tensor,
        backend: Backend,
        layout: str | None = None,
        storage_format: int | None = None,
        *,
        written: bool = False,
    ) -> None:
        if layout == "expanded" and written:
            raise Unsupported(f"{name} is written to, so it cannot be expanded.")
        self.name, self.written, self.format = name, written, None
        self.view, gap = memory_for(values, layout, written=written, formatted=storage_format is not None)
        self._before = in_buffer(values, self.view.size, self.view.arguments, gap) if self.view else values.contiguous()
        is_large = self._before.numel() > _LARGE and not written
        self._checksum = _checksum(self._before) if is_large else None
        self._memory = backend.to_device(self._before if is_large else self._before.clone())
        if storage_format is not None:
            if self.view:
                raise Unsupported(f"{name} cannot have both the layout {layout} and a storage format.")
            self._memory, self.format = backend.cast_format(self._memory, storage_format)
        self.tensor = self.view.of(self._memory) if self.view else self._memory

    def was_damaged(self) -> bool:
        """Return whether the memory has changed. For a tensor that is to be written, only that around it counts."""
        if self._checksum is not None:
            return _checksum(self._memory) != self._checksum
        if self.written and not self.view:
            return False
        return was_changed(self._memory, self._before, self.view.arguments if self.view and self.written else None)
