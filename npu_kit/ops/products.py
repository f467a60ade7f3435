"""The ops linear, matmul and conv2d."""

import math
import re
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional

from npu_kit.budget.reference import Axis
from npu_kit.ops.op import Input, Inputs, Op, Option, Options, Shape, Term, initial_weights, leading_axes, one_of, terms
from npu_kit.ops.reductions import TILES


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = rows @ weight.t() if bias is None else torch.addmm(bias, rows, weight.t())
    return y.reshape(*x.shape[:-1], weight.shape[0])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b. A vector is made a matrix of one row or column, so that its gradient is a matrix product too."""
    y = (a if a.dim() > 1 else a[None]) @ (b if b.dim() > 1 else b[:, None])
    y = y if a.dim() > 1 else y.squeeze(-2)
    return y if b.dim() > 1 else y.squeeze(-1)


def _first_terms(x: Tensor, tile: int) -> Tensor:
    """Return `x` with zeros in the last, partial tile of its last axis. A tile of 0 zeroes one term."""
    length = x.shape[-1]
    return x * (torch.arange(length) < ((length // tile * tile or length) if tile else length - 1))


_LOST_TERMS = {0: "omits the last term of each sum", **{t: f"omits the last, partial tile of {t} terms" for t in TILES}}


class Linear(Op):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect(shape, "x needs an axis")
        width, outputs = shape[-1], settings["out_features"]
        weight = Input("weight", (outputs, width), "weight", initial_weights(width))
        return [Input("x", shape), weight, Input("bias", (outputs,), "bias", optional=True)]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        x, weight, bias = inputs
        self.expect(x.dim() and weight is not None and weight.dim() == 2, "x needs an axis, and weight two")
        self.expect_shape("weight", weight, (len(weight), x.shape[-1]))
        self.expect_shape("bias", bias, (len(weight),), optional=True)
        return [(*x.shape[:-1], len(weight))]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        last = inputs[0].dim() - 1
        return [Axis((None, 0, 0), (last,)), *(Axis((axis, None, None), (axis,)) for axis in range(last))]

    def summed_axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((inputs[0].dim() - 1, 1, None), (None,))]

    def work(self, inputs: Inputs, options: Options) -> int:
        x, weight, _ = inputs
        return max(x.numel(), weight.numel(), math.prod(x.shape[:-1]) * len(weight))


class Matmul(Op):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect(shape, "a needs an axis")
        matrix = (shape[-1], settings["columns"])
        b = {"batched": (*shape[:-2], *matrix), "matrix": matrix, "vector": matrix[:1]}[settings["b_is"]]
        return [Input("a", shape), Input("b", b)]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        a, b = inputs
        self.expect(b is not None and a.dim() and b.dim(), "a and b each need an axis")
        inner = b.shape[-2:][0]
        self.expect(a.shape[-1] == inner, f"a has {a.shape[-1]} columns but b has {inner} rows")
        batch = self.broadcast("the batch axes of a and b", a.shape[:-2], b.shape[:-2])
        return [(*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        a, b = inputs
        if min(a.dim(), b.dim()) < 2:
            return []
        last = max(a.dim(), b.dim()) - 1
        rows, columns = Axis((a.dim() - 2, None), (last - 1,)), Axis((None, b.dim() - 1), (last,))
        return [*leading_axes(inputs, coupled=2), *((rows, columns) if a.numel() >= b.numel() else (columns, rows))]

    def summed_axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((inputs[0].dim() - 1, max(inputs[1].dim() - 2, 0)), (None,))]

    def work(self, inputs: Inputs, options: Options) -> int:
        return max(inputs[0].numel(), inputs[1].numel(), math.prod(self.output_shapes(inputs, options)[0]))


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else value


def _one_or_two(kind: Any) -> Any:
    """Return a pydantic type for one integer, or for a height and a width written as (2, 1) or "2x1"."""

    def split(value: Any) -> Any:
        numbers = re.split(r"\s*[x,]\s*", value.strip("()[] ")) if isinstance(value, str) else value
        return numbers[0] if isinstance(numbers, list | tuple) and len(numbers) == 1 else numbers

    return Annotated[kind | tuple[kind, kind], BeforeValidator(split)]


class Conv2d(Op):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "batch, channels, height, width")
        outputs = settings["out_channels"]
        filters = (outputs, shape[1] // settings["groups"], *_pair(settings["kernel_size"]))
        weight = Input("weight", filters, "weight", initial_weights(math.prod(filters[1:])))
        return [Input("x", shape), weight, Input("bias", (outputs,), "bias", optional=True)]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        (x, weight, bias), groups = inputs, options["groups"]
        self.expect_rank(x.shape, "batch, channels, height, width")
        self.expect(weight is not None and weight.dim() == 4, "weight must be (out, in / groups, height, width)")
        self.expect(all(x.shape[1:]) and all(weight.shape), "only the batch may be empty")
        self.expect(
            x.shape[1] % groups == 0 == len(weight) % groups, f"groups={groups} must divide both channel counts"
        )
        self.expect_shape("weight", weight, (len(weight), x.shape[1] // groups, *weight.shape[2:]))
        self.expect_shape("bias", bias, (len(weight),), optional=True)
        geometry = (_pair(options[name]) for name in ("stride", "padding", "dilation"))
        image = [
            (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for length, taps, stride, padding, dilation in zip(x.shape[2:], weight.shape[2:], *geometry, strict=True)
        ]
        self.expect(min(image) > 0, "the filter is larger than the padded image")
        return [(len(x), len(weight), *image)]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((0, None, None), (0,)), *[Axis((None, 0, 0), (1,))] * (options["groups"] == 1)]

    def summed_axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((1, 1, None), (None,))] * (options["groups"] == 1)

    def terms(self, tensor: str, rank: int, options: Options) -> list[Term]:
        leading = "output channel" if tensor in ("weight", "bias") else "image"
        return terms(*(leading, "channel", "row", "column")[:rank], rank=rank)

    def work(self, inputs: Inputs, options: Options) -> int:
        return max(inputs[0].numel(), math.prod(self.output_shapes(inputs, options)[0]))


def _replicated(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, **options: Any) -> Tensor:
    for axis, width in zip((2, 3), _pair(padding), strict=True):
        x = x.index_select(axis, torch.arange(-width, x.shape[axis] + width).clamp(0, x.shape[axis] - 1))
    return functional.conv2d(x, weight, bias, **options)


OPS = (
    Linear(
        "linear",
        linear,
        shape=(32, 257),
        input_names=("x", "weight", "bias"),
        sizes={"out_features": Option(48, kind=NonNegativeInt)},
        rivals={
            "adds the bias twice": lambda x, weight, bias: linear(x, weight, 2 * bias),
            "does not transpose the weight": lambda x, weight, bias: linear(
                x, weight.reshape(weight.shape[::-1]).t(), bias
            ),
            **{claim: lambda x, w, b, t=tile: linear(_first_terms(x, t), w, b) for tile, claim in _LOST_TERMS.items()},
        },
    ),
    Matmul(
        "matmul",
        matmul,
        shape=(32, 257),
        input_names=("a", "b"),
        sizes={"columns": Option(48, kind=NonNegativeInt), "b_is": one_of("batched", "matrix", "vector")},
        rivals={claim: lambda a, b, t=tile: matmul(_first_terms(a, t), b) for tile, claim in _LOST_TERMS.items()},
        hard_cases=({"shape": (3, 5, 7), "b_is": "matrix"},),
    ),
    Conv2d(
        "conv2d",
        functional.conv2d,
        shape=(2, 12, 17, 19),
        input_names=("x", "weight", "bias"),
        options={
            "stride": Option(1, (2, 3), _one_or_two(PositiveInt)),
            "padding": Option(0, (1, 2), _one_or_two(NonNegativeInt)),
            "dilation": Option(1, (2,), _one_or_two(PositiveInt)),
            "groups": Option(1, (2, 6), PositiveInt),
        },
        sizes={
            "out_channels": Option(18, kind=PositiveInt),
            "kernel_size": Option(3, (1, (2, 3)), _one_or_two(PositiveInt)),
        },
        rivals={
            "flips the filter: a true convolution, not a cross-correlation": (
                lambda x, weight, bias, **options: functional.conv2d(x, weight.flip(2, 3), bias, **options)
            ),
            "has the filter's height and width swapped": (
                lambda x, weight, bias, **options: functional.conv2d(x, weight.transpose(2, 3), bias, **options)
            ),
            "pads by repeating the edge, not with zeros": _replicated,
        },
    ),
)
