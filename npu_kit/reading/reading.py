"""How a call that a program wrote in torch's or torch_npu's spelling reads as a call of a catalogue op."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from npu_kit.dtypes import DTYPES, dtype_name
from npu_kit.ops import find_op
from npu_kit.ops.op import Plain

Arrange = Callable[[Tensor], Tensor]
_RECURRENT = ("lstm_cell", "gru", "lstm")
_LOWERED = ("linear", "matmul", "conv2d", "attention", *_RECURRENT)  # autocast casts all their inputs
UPDATING_GRAPHS: set[int] = set()  # threads whose calls only give a captured graph new arguments, and do not run


class NotCovered(Exception):
    """The call is outside the catalogue. The message says why, in a few words."""


def only_if(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotCovered(otherwise)


def ensure_readable(tensors: list[Tensor]) -> None:
    only_if(not torch.jit.is_tracing(), "traced")
    only_if(threading.get_ident() not in UPDATING_GRAPHS, "captured in a graph")
    only_if(all(x.layout is torch.strided and not x.is_nested for x in tensors), "sparse or nested")
    only_if(not any(x.is_complex() or x.is_quantized for x in tensors), "complex or quantised")
    if tensors and not tensors[0].is_cpu:
        device: Any = getattr(torch, tensors[0].device.type, None)
        only_if(not getattr(device, "is_current_stream_capturing", bool)(), "captured in a graph")


def unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Operand:
    """An argument, and how it becomes one of the op's inputs. Its gradient is arranged in the same way."""

    tensor: Tensor | None
    arrange: Arrange = unchanged
    has_gradient: bool = True


@dataclass(frozen=True)
class Output:
    """Which of the returned values is one of the op's outputs."""

    index: int
    arrange: Arrange = unchanged
    gradients: tuple[int, ...] | None = None  # the returned values whose gradients add up to its own; None: itself

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.index,) if self.gradients is None else self.gradients


@dataclass
class Reading:
    op: Any  # the name of a catalogue op or of a fused op's mode, or the `Op` of a registered reference
    inputs: Sequence[Operand | Tensor | None]
    options: dict[str, Any] = field(default_factory=dict)
    outputs: Sequence[Output] = (Output(0),)
    converts: bool = False  # the call named a dtype, to which the input is cast first
    splits_if_strided: bool = False  # torch runs it as two kernels, each of which rounds, unless x is contiguous
    mask_is_finite: bool = False  # the kernel hides a key by adding a large finite value, even for a boolean mask
    keywords: dict[str, Any] = field(default_factory=dict)  # of `verify`, for a registered reference
    reuses: Sequence[str] = ()  # inputs that the kernel may overwrite, in lower case
    originals: dict[int, Tensor] = field(default_factory=dict)  # the tensors within objects, by their copies' `id`
    notes: Sequence[str] = ()  # for the result: which parts of the returned values the op leaves undefined

    def __post_init__(self) -> None:
        self.operands = [x if isinstance(x, Operand) else Operand(x) for x in self.inputs]
        first = self.operands[0].tensor
        assert first is not None
        self.first, self.used = first, {output.index for output in self.outputs}  # `used`: of the returned values
        only_if(first.dtype in DTYPES.values() or self._checks_its_dtypes, dtype_name(first.dtype))
        only_if(first.numel(), "empty")

    @property
    def _checks_its_dtypes(self) -> bool:
        return not isinstance(self.op, str) or isinstance(find_op(self.op), Plain)

    def returned(self, result: Any, given: tuple[Any, Any], originals: dict[int, Tensor]) -> list[Any]:
        """Return the values that `outputs` point into. `originals` are the program's tensors, by their copies' `id`."""
        return list(result) if isinstance(result, tuple | list) else [result]

    def looks_autocast(self, result: torch.dtype) -> bool:
        """Guess from the dtypes whether autocast was on, for a call of which nobody recorded that."""
        cast = self.operands if self.op in _LOWERED else self.operands[:1]
        return any(x.tensor is not None and x.tensor.is_floating_point() and x.tensor.dtype != result for x in cast)

    def arranged(self, result: torch.dtype, autocast: bool) -> list[Tensor | None]:
        """Return the op's inputs as the kernel saw them, given the dtype of its first output."""
        inputs = [x.tensor if x.tensor is None else x.arrange(x.tensor) for x in self.operands]
        assert inputs[0] is not None
        differs = inputs[0].dtype != result and result.is_floating_point
        if self._checks_its_dtypes or not (
            (autocast and self.op in _LOWERED) or (differs and (autocast or self.converts))
        ):
            return inputs
        only_if(result in DTYPES.values(), dtype_name(result))
        only_if(self.op not in _RECURRENT or result is not torch.float32, "autocast mixes precisions within it")
        floats = [x is not None and x.is_floating_point() for x in inputs]
        return [x.to(result) if x is not None and cast else x for x, cast in zip(inputs, floats, strict=True)]

    def computed(
        self, results: Sequence[Tensor], convert: Arrange = unchanged, kernel: Callable[..., Any] | None = None
    ) -> dict[int, Tensor]:
        """Run the op's formula, or `kernel`, and return copies of the call's `results` that hold its outputs, by index.

        `convert` is applied to each tensor first. A tensor of indices, arranged as an output is, shows where each
        element belongs.
        """
        op, filled = find_op(self.op), {}
        inputs = [x.tensor if x.tensor is None else x.arrange(convert(x.tensor)) for x in self.operands]
        settings = op.settings(self.options)
        returned = (kernel or op.formula)(*inputs, **{name: settings[name] for name in op.options})
        for output, y in zip(self.outputs, returned if isinstance(returned, tuple) else [returned], strict=True):
            own = convert(results[output.index])
            holds_bits = y.dtype is torch.uint8 and (own.itemsize == 1 or not own.is_floating_point())
            into = own.contiguous().view(torch.uint8) if holds_bits else own
            places = output.arrange(torch.arange(into.numel()).view(into.shape)).flatten()
            into = into.flatten().index_put((places,), y.flatten().to(into.dtype)).view(into.shape)
            filled[output.index] = into.view(own.dtype) if holds_bits else into
        return filled
