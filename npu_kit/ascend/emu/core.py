"""An emulated AI core: a vector unit that works in float32 on one tile at a time, and a matrix unit (the cube)."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from npu_kit.ascend.chips import Chip

TILE = 2**17  # elements
Box = tuple[slice, ...]
Operands = Literal["float32", "hf32", "float16"]  # what the cube makes of float32 operands


def expect(condition: object, complaint: str) -> None:
    """Raise RuntimeError unless `condition` holds, as a kernel does for an argument that it refuses."""
    if not condition:
        raise RuntimeError(f"{complaint} (emulated).")


def tiles(shape: Sequence[int], whole: Sequence[int] = (), size: int = TILE) -> Iterator[Box]:
    """Cover `shape` with boxes of about `size` elements. The axes in `whole` are not cut."""
    room, cuts = size // max(math.prod(shape[axis] for axis in whole), 1), []
    for axis, length in reversed(list(enumerate(shape))):
        step = 1 if axis in whole else max(1, min(length, room))
        cuts.append([slice(None)] if axis in whole else [slice(at, at + step) for at in range(0, length, step)])
        room //= step
    return itertools.product(*reversed(cuts))


def part(x: Tensor, box: Box) -> Tensor:
    """Return the part of a tensor that broadcasts to this box."""
    cuts = box[len(box) - x.dim() :]
    return x[tuple(slice(None) if length == 1 else cut for length, cut in zip(x.shape, cuts, strict=True))]


def blank(x: Any, dtype: torch.dtype | None = None, *, reduced: Sequence[int] = ()) -> Any:
    """Return an empty output of x's shape, with length 1 on the `reduced` axes. None gives None."""
    if x is None:
        return None
    axes = [axis % max(x.dim(), 1) for axis in reduced]
    return x.new_empty([1 if axis in axes else length for axis, length in enumerate(x.shape)], dtype=dtype)


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, there: Callable[..., Tensor], back: Callable[..., Tensor]) -> Tensor:
        context.back = back
        return there(x).detach()

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return context.back(*grads), None, None


def _convert(x: Tensor, there: Callable[..., Tensor], back: Callable[..., Tensor] = torch.Tensor.float) -> Tensor:
    """Return `there(x)`. Its gradient goes through `back` in place of a derivative."""
    return _Convert.apply(x, there, back) if x.requires_grad and torch.is_grad_enabled() else there(x)


@dataclass(frozen=True)
class Core:
    """A chip with its precision switches. Gradients pass through `load`, `store`, `rounded` and `cube`."""

    chip: Chip
    matmul: Operands
    conv: Operands
    gelu_is_tanh: bool

    @classmethod
    def default(cls, chip: Chip) -> "Core":
        if chip.hf32_bits is None:
            return cls(chip, "float16", "float16", chip.gelu_is_tanh)
        return cls(chip, "float32", "hf32", chip.gelu_is_tanh)

    def narrow(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        """Round to nearest even, and saturate where the chip does."""
        stored = wide.to(dtype)
        return stored.nan_to_num() if self.chip.saturates_in(dtype) else stored

    def load(self, x: Tensor) -> Tensor:
        return _convert(x, torch.Tensor.float, lambda grad, dtype=x.dtype: self.narrow(grad, dtype))

    def store(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        return _convert(wide, lambda x: self.narrow(x, dtype))

    def rounded(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        """Round an intermediate value to `dtype`, as a kernel that stores it would, and return it in float32."""
        return _convert(wide, lambda x: self.narrow(x, dtype).float())

    def operand(self, wide: Tensor, mode: Operands) -> Tensor:
        """Load an operand of the matrix unit. HF32 rounds ties away from zero: a legal mode, not the default."""
        if mode != "hf32":
            return wide if mode == "float32" else self.narrow(wide, torch.float16).float()
        unit = 1 << (23 - (self.chip.hf32_bits or 23))
        cut = ((wide.view(torch.int32) + unit // 2) & -unit).view(torch.float32)
        return torch.where(wide.isnan(), wide, cut)

    def cube(self, a: Tensor, b: Tensor, mode: Operands, product: Callable[..., Tensor] = torch.matmul) -> Tensor:
        """Multiply loaded operands, and sum in float32. The backward pass's operands are reduced alike."""
        if mode == "float32":
            return product(a, b)

        def reduce(x: Tensor) -> Tensor:
            return self.operand(x, mode)

        return _convert(product(_convert(a, reduce), _convert(b, reduce)), torch.Tensor.float, reduce)

    def operands(self, dtype: torch.dtype, *, conv: bool = False) -> Operands:
        """Return the format in which the matrix unit reads this dtype. No switch affects 16-bit operands."""
        return "float32" if dtype is not torch.float32 else self.conv if conv else self.matmul

    def vector(
        self, f: Callable[..., Any], *inputs: Any, into: Sequence[Any] = (), whole: Sequence[int] = ()
    ) -> tuple[Any, ...]:
        """Run `f` on float32 tiles of the inputs, which broadcast to the first, and store its results `into` tensors.

        An output that lacks an axis which the tiles cut is summed over it, in float32. None stays None.
        """
        shape, into = inputs[0].shape, into or [blank(inputs[0])]
        whole = [axis % len(shape) for axis in whole if shape]

        def is_summed(y: Tensor) -> bool:
            lengths = (*[1] * (len(shape) - y.dim()), *y.shape)
            return any(lengths[axis] != shape[axis] for axis in range(len(shape)) if axis not in whole)

        totals = [y.new_zeros(y.shape, dtype=torch.float32) if y is not None and is_summed(y) else None for y in into]
        for box in tiles(shape, whole):
            results = f(*(x if x is None else part(x, box).float() for x in inputs))
            for y, total, result in zip(into, totals, results if len(into) > 1 else [results], strict=True):
                if total is not None:
                    part(total, box).add_(result.sum_to_size(part(total, box).shape))
                elif y is not None:
                    written = part(y, box)
                    written.copy_(result.sum_to_size(written.shape))
                    if self.chip.saturates_in(y.dtype):
                        written.nan_to_num_()
        for y, total in zip(into, totals, strict=True):
            if total is not None:
                y.copy_(self.narrow(total, y.dtype))
        return tuple(into)
