"""Ops that sum along one axis: softmax, log_softmax, sum, mean and cross_entropy."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.marks import (
    Differentiated,
    arbitrary,
    either,
    from_stored_output,
    less_maximum,
    stored,
    unspecified,
    with_backward,
)
from npu_kit.budget.reference import Axis
from npu_kit.ops.gated import DIM
from npu_kit.ops.op import Formula, Input, Inputs, Op, Option, Options, Shape, Term, one_of, terms


def shifted(x: Tensor, dim: int) -> Tensor:
    """Return `x` less its maximum along `dim`, so that its exponential cannot overflow."""
    return less_maximum(x, arbitrary(x.amax(dim, keepdim=True)))


@with_backward
def softmax(x: Tensor, dim: int = -1) -> Differentiated:
    powers = torch.exp(shifted(x, dim))
    y = powers / powers.sum(dim, keepdim=True)

    def backward(grad: Tensor) -> tuple[Tensor]:
        inner = from_stored_output((grad * y).sum(dim, keepdim=True), y, grad, dim)
        return (either(y * (grad - inner), grad * y - y * inner),)

    return y, backward


@with_backward
def log_softmax(x: Tensor, dim: int = -1) -> Differentiated:
    logits = shifted(x, dim)
    y = stored(logits - torch.exp(logits).sum(dim, keepdim=True).log())
    return y, lambda grad: (grad - torch.exp(y) * stored(grad.sum(dim, keepdim=True)),)


def cross_entropy(
    logits: Tensor, target: Tensor, reduction: str = "mean", ignore_index: int = -100, *, rows: int | None = None
) -> Tensor:
    """Return the cross entropy of each row's target class, reduced as `reduction` says.

    The log-probabilities, and the gradient that flows into them, are marked as stored, because torch stores them.
    `rows` is the count that the mean divides by, where these logits are only some of the call's.
    """
    counted = target != ignore_index
    picked = _stores_gradient(log_softmax(logits)).gather(1, target.where(counted, 0)[:, None]).squeeze(1)
    losses = torch.where(counted, -picked, 0.0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    count = counted.sum() if rows is None else torch.tensor(rows)
    return unspecified((losses / count).sum(), count == 0)  # the sum itself need not fit the dtype


@with_backward
def _stores_gradient(x: Tensor) -> Differentiated:
    return x, lambda grad: (stored(grad),)


def _mean_over_all(logits: Tensor, target: Tensor, reduction: str, ignore_index: int) -> Tensor:
    losses = cross_entropy(logits, target, "none" if reduction == "mean" else reduction, ignore_index)
    return losses.mean() if reduction == "mean" else losses


def _stores_its_sum(logits: Tensor, target: Tensor, reduction: str, ignore_index: int) -> Tensor:
    summed = stored(cross_entropy(logits, target, "sum" if reduction == "mean" else reduction, ignore_index))
    return summed / (target != ignore_index).sum() if reduction == "mean" else summed


def _smoothed(logits: Tensor, target: Tensor, reduction: str, ignore_index: int) -> Tensor:
    return torch.nn.functional.cross_entropy(
        logits, target, reduction=reduction, ignore_index=ignore_index, label_smoothing=0.1
    )


def _softmax_over(x: Tensor, dim: int, kept: int | None = None, extra: float = 0) -> Tensor:
    powers = torch.exp(shifted(x, dim))
    return powers / (powers.narrow(dim, 0, x.shape[dim] - 1 if kept is None else kept).sum(dim, keepdim=True) + extra)


def _unshifted_softmax(x: Tensor, dim: int) -> Tensor:
    return x.exp() / x.exp().sum(dim, keepdim=True)


def _shifted_if_positive(x: Tensor, dim: int) -> Tensor:
    return _unshifted_softmax(x - arbitrary(x.amax(dim, keepdim=True).clamp_min(0)), dim)


def _padded_softmax(x: Tensor, dim: int, tile: int) -> Tensor:
    padding = x.new_zeros([-length % tile if axis == dim % x.dim() else length for axis, length in enumerate(x.shape)])
    return softmax(torch.cat([x, padding], dim), dim=dim).narrow(dim, 0, x.shape[dim])


TILES = (8, 16, 32, 64, 128, 256, 512, 1024)
_WRONG_SOFTMAX: dict[str, Formula] = {
    "omits the last term from the row's sum": _softmax_over,
    **{
        f"adds an eps of {eps:g} to the row's sum": lambda x, dim, eps=eps: _softmax_over(x, dim, x.shape[dim], eps)
        for eps in (1e-3, 1e-4, 1e-5)
    },
    **{
        f"omits the last, partial tile of {tile} from the row's sum": (
            lambda x, dim, tile=tile: _softmax_over(x, dim, x.shape[dim] // tile * tile or x.shape[dim])
        )
        for tile in TILES
    },
    **{
        f"pads the last tile of {tile} with zeros, not with -Inf": partial(_padded_softmax, tile=tile) for tile in TILES
    },
}
_UNSHIFTED = "does not subtract the row's maximum, so exp overflows or underflows"
_WRONG_SUM = {
    "omits the last term": lambda x, dim: x.narrow(dim, 0, x.shape[dim] - 1).sum(dim),
    **{
        f"omits the last, partial tile of {tile}": (
            lambda x, dim, tile=tile: x.narrow(dim, 0, x.shape[dim] // tile * tile or x.shape[dim]).sum(dim)
        )
        for tile in TILES
    },
}


class AlongDim(Op):
    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        self.expect(inputs[0].shape[self.axis_of(inputs[0], options["dim"])], "the axis `dim` is empty")
        return [tuple(inputs[0].shape)]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((axis,), (axis,)) for axis in range(inputs[0].dim()) if axis != options["dim"] % inputs[0].dim()]


class Reduction(Op):
    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        shape, axis = tuple(inputs[0].shape), self.axis_of(inputs[0], options["dim"])
        return [shape[:axis] + shape[axis + 1 :]]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        dim = options["dim"] % inputs[0].dim()
        return [Axis((axis,), (axis - (axis > dim),)) for axis in range(inputs[0].dim()) if axis != dim]


class CrossEntropy(Op):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "rows, classes")

        def targets(random: np.random.Generator) -> Tensor:
            target = random.integers(shape[1], size=shape[0])
            target[1:][random.random(shape[0])[1:] < settings["ignored"]] = settings["ignore_index"]
            return torch.from_numpy(target)

        target = Input("target", shape[:1], "given", make=targets, dtype=torch.int64)
        return [Input("logits", shape, values=self.values), target]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        logits, target = inputs
        self.expect_rank(logits.shape, "rows, classes")
        self.expect(logits.shape[1], "there are no classes")
        self.expect_shape("target", target, logits.shape[:1])
        self.expect(target.dtype is torch.int64, f"target must hold int64 class indices, not {target.dtype}")
        if not target.is_meta:
            legal = (target == options["ignore_index"]) | ((target >= 0) & (target < logits.shape[1]))
            self.expect(legal.all(), f"target holds a class outside 0..{logits.shape[1] - 1}")
        return [tuple(target.shape) if options["reduction"] == "none" else ()]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((0, 0), (0 if options["reduction"] == "none" else None,))]

    def terms(self, tensor: str, rank: int, options: Options) -> list[Term]:
        return terms(*("row", "class")[:rank], rank=rank)

    def separable(self, inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
        if options["reduction"] != "mean":
            return inputs, options
        rows = None if inputs[1].is_meta else int((inputs[1] != options["ignore_index"]).sum())
        return inputs, {**options, "rows": rows}


_MASKED: tuple[Options, ...] = (  # the ramp starts beyond every dtype's range, so that a row's first tiles are all -Inf
    {"values": "choice(-inf, -inf, 0, 1, 2.5)"},
    {"shape": (1, 1500), "values": "ramp(-1e39, 0)"},
    # Finite masks, over some of a row or all of it. In float16 they are -Inf.
    *({"values": values} for values in ("constant(-1e9)", "constant(-3.38e38)", "choice(-1e9, -1e9, 0, 1)")),
    *({"shape": (40, 3), "values": f"choice({fill}, {fill}, 1)"} for fill in (-1e4, -65504, -1e30)),
)
OPS = (
    AlongDim(
        "softmax",
        softmax,
        options={"dim": DIM},
        may_sort=True,
        backward_grade="stepwise",
        rivals=_WRONG_SOFTMAX,
        weaknesses={
            "starts its row maximum at zero, so a very negative row underflows": _shifted_if_positive,
            _UNSHIFTED: _unshifted_softmax,
        },
        hard_cases=_MASKED,
    ),
    AlongDim(
        "log_softmax",
        log_softmax,
        options={"dim": DIM},
        may_sort=True,
        backward_grade="stepwise",
        rivals={claim: lambda x, dim, f=f: f(x, dim).log() for claim, f in _WRONG_SOFTMAX.items()},
        weaknesses={
            "takes the log of softmax, which underflows to zero": lambda x, dim: softmax(x, dim=dim).log(),
            _UNSHIFTED: lambda x, dim: x - x.exp().sum(dim, keepdim=True).log(),
        },
        hard_cases=_MASKED,
    ),
    Reduction("sum", lambda x, dim=-1: x.sum(dim), options={"dim": DIM}, may_sort=True, rivals=_WRONG_SUM),
    Reduction(
        "mean",
        lambda x, dim=-1: x.mean(dim),
        options={"dim": DIM},
        may_sort=True,
        rivals={
            "divides by n - 1, not by n": lambda x, dim: x.sum(dim) / (x.shape[dim] - 1),
            **{claim: lambda x, dim, f=f: f(x, dim) / x.shape[dim] for claim, f in _WRONG_SUM.items()},
            **{
                f"divides by the length padded to a tile of {tile}": (
                    lambda x, dim, tile=tile: x.sum(dim) / (x.shape[dim] + -x.shape[dim] % tile)
                )
                for tile in TILES
            },
        },
    ),
    CrossEntropy(
        "cross_entropy",
        cross_entropy,
        input_names=("logits", "target"),
        output_names=("loss",),
        losses=("loss",),
        options={"reduction": one_of("mean", "sum", "none"), "ignore_index": Option(-100, (0, -1))},
        sizes={"ignored": Option(0.2, (0.0, 1.0))},
        grade="stepwise",
        backward_grade="stepwise",
        marks_only=True,
        may_sort=True,
        rivals={
            "divides the mean by all rows, those with ignore_index included": _mean_over_all,
            "applies label smoothing of 0.1": _smoothed,
        },
        weaknesses={"accumulates the losses in the dtype before it divides, so their sum overflows": _stores_its_sum},
        hard_cases=({"shape": (20000, 100), "values": "constant(0)", "ignored": 0.0, "backward": False},),
    ),
)
