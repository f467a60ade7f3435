"""Ops that split their input in two along `dim`, and multiply one half by an activation of the other."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from npu_kit.budget.reference import Axis
from npu_kit.ops.activations import SMOOTH_RELUS, gate, gelu, silu
from npu_kit.ops.op import Formula, Inputs, Op, Option, Options, Shape, Term, one_of

DIM = Option(-1, (0, 1))


class Gated(Op):
    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        shape, axis = list(inputs[0].shape), self.axis_of(inputs[0], options["dim"])
        self.expect(shape[axis] % 2 == 0, f"dim={options['dim']} has the odd size {shape[axis]}; it must be even")
        shape[axis] //= 2
        return [tuple(shape)]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((axis,), (axis,)) for axis in range(inputs[0].dim()) if axis != options["dim"] % inputs[0].dim()]

    def terms(self, tensor: str, rank: int, options: Options) -> list[Term]:
        named, axis = super().terms(tensor, rank, options), options["dim"] % rank
        named[axis] = Term(named[axis].name, ("first half", "second half") if tensor == "x" else ())
        return named

    def operands(self, inputs: Inputs, options: Options) -> dict[str, Tensor]:
        first, second = _halves(inputs[0], options["dim"])
        return {"x": inputs[0], "first half": first, "second half": second}


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return tuple(x.split_with_sizes([x.shape[dim] // 2] * 2, dim))


def _pairs(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unflatten(dim, (-1, 2)).unbind(dim % x.dim() + 1)


def _gated(activation: Formula, activated: int, split: Callable[..., tuple[Tensor, ...]] = _halves) -> Formula:
    def formula(x: Tensor, dim: int = -1, **options: Any) -> Tensor:
        parts = split(x, dim)
        return parts[1 - activated] * activation(parts[activated], **options)

    return formula


def _op(name: str, activation: Formula, activated: int, **options: Option) -> Gated:
    rivals = {
        "has the halves swapped: it activates the wrong half": _gated(activation, 1 - activated),
        "pairs interleaved neighbours, not the two halves": _gated(activation, activated, _pairs),
        "gates with a plain sigmoid": _gated(lambda x, **_: gate(x), activated),
        "gates with tanh": _gated(lambda x, **_: x.tanh(), activated),
        "gates with a piecewise linear (hard) sigmoid": _gated(lambda x, **_: (x / 6 + 0.5).clamp(0, 1), activated),
        **{f"{claim} as its activation": _gated(other, activated) for claim, other in SMOOTH_RELUS.items()},
    }
    return Gated(
        name,
        _gated(activation, activated),
        shape=(64, 258),
        options={"dim": DIM, **options},
        grade="stepwise",
        backward_grade="stepwise",
        is_pointwise=True,
        rivals=rivals,
    )


OPS = (_op("glu", gate, 1), _op("swiglu", silu, 0), _op("geglu", gelu, 1, approximate=one_of("tanh", "none")))
