"""Ops over the last axis that scale a row by one of its statistics: the three norms, and dynamic_quant."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from npu_kit.budget.estimate import TINY32
from npu_kit.budget.marks import (
    Differentiated,
    arbitrary,
    either,
    over_rows,
    rounded,
    slack,
    unspecified,
    with_backward,
)
from npu_kit.budget.reference import Axis
from npu_kit.ops.op import Formula, Input, Inputs, Op, Option, Options, Shape, leading_axes


def _row_mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)


def _over_rows(x: Tensor) -> Tensor:
    return over_rows(x).reshape(-1, x.shape[-1]).sum(0)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_cubed_rstd(dx: Tensor, x: Tensor, grad: Tensor) -> Tensor:
    """Add to the budget of `dx` the underflow of rstd³, the usual derivative of rsqrt, for inputs beyond 4e12."""
    x, grad = arbitrary(x), arbitrary(grad)
    return slack(dx, TINY32, times=x * arbitrary(grad * x).sum(-1, keepdim=True))


@with_backward
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Differentiated:
    mean = _row_mean(x)
    centred = x - mean
    rstd = torch.rsqrt(_row_mean(centred * centred) + eps)

    def backward(grad: Tensor) -> tuple[Tensor | None, ...]:
        normal, scaled = (x - mean) * rstd, _affine(grad, weight)
        level = _row_mean(scaled)
        # The stored mean's error is common to a row, and the second form shows that it does not average out.
        slope = either(_row_mean(scaled * normal), (_row_mean(scaled * x) - level * mean) * rstd)
        return (
            _by_cubed_rstd((scaled - level - normal * slope) * rstd, centred, scaled),
            None if weight is None else _over_rows(grad * normal),
            None if bias is None else _over_rows(grad),
        )

    return _affine(centred * rstd, weight, bias), backward


@with_backward
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, casts: bool = False) -> Differentiated:
    rstd = torch.rsqrt(_row_mean(x * x) + eps)
    normal = x * rstd

    def backward(grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled = _affine(grad, weight)
        dx = _by_cubed_rstd((scaled - normal * _row_mean(scaled * normal)) * rstd, x, scaled)
        return dx, None if weight is None else _over_rows(grad * normal)

    return _affine(rounded(normal) if casts else normal, weight), backward


def _after_adding(norm: Formula) -> Formula:
    def formula(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
        summed = x + residual
        return norm(summed, weight, eps=eps), summed

    return formula


def _norm_with(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    eps: float,
    centre: bool,
    spread: Callable[..., Tensor],
) -> Tensor:
    x = x - _row_mean(x) if centre else x
    return _affine(x / spread(_row_mean(x * x), x.shape[-1], eps), weight, bias)


def _wrong_norms(centre: bool) -> dict[str, Formula]:
    spreads: dict[str, Callable[..., Tensor]] = {
        "divides the variance by n - 1, not by n": lambda v, n, eps: (v * n / (n - 1) + eps).sqrt(),
        "misplaces eps: it is added outside the square root": lambda v, n, eps: v.sqrt() + eps,
        "leaves out eps": lambda v, n, eps: v.sqrt(),
        "misplaces eps: it is a lower limit, not added": lambda v, n, eps: v.clamp_min(eps).sqrt(),
        "misplaces eps: it is added to the sum of squares, not to their mean": lambda v, n, eps: (v + eps / n).sqrt(),
        **{f"always uses eps={e:g}": lambda v, n, eps, e=e: (v + e).sqrt() for e in (1e-5, 1e-6, 1e-8, 1e-12)},
    }
    wrong: dict[str, Formula] = {c: partial(_norm_with, centre=centre, spread=spread) for c, spread in spreads.items()}
    right = partial(_norm_with, spread=lambda v, n, eps: (v + eps).sqrt())
    wrong["does not subtract the mean" if centre else "subtracts the mean"] = partial(right, centre=not centre)
    wrong["multiplies by 1 + weight"] = lambda x, w, *bias, eps: right(x, 1 + w, *bias, eps=eps, centre=centre)
    return wrong


def _one_pass(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    mean = _row_mean(x)
    return _affine((x - mean) * torch.rsqrt(_row_mean(x * x) - mean * mean + eps), weight, bias)


def dynamic_quant(
    x: Tensor, levels: int = 127, to_integer: Formula = torch.round, top_of: Formula = lambda x: x.abs().amax(-1)
) -> tuple[Tensor, Tensor]:
    """Quantise each row to int8, and return the levels and the row's scale. The keywords serve the rivals."""
    top = top_of(x)
    scale = unspecified(top / levels, top == 0)
    return to_integer(x / scale[..., None]).clamp(-128, 127), scale


class RowWise(Op):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        known = {
            "x": Input("x", shape, values=self.values),
            "residual": Input("residual", shape),
            "weight": Input("weight", shape[-1:], "weight", "normal(1, 0.5)", optional=True),
            "bias": Input("bias", shape[-1:], "bias", optional=True),
        }
        return [known[name] for name in self.input_names]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        shape = tuple(inputs[0].shape)
        self.expect(shape and shape[-1], f"x needs a last axis that is not empty, but has shape {shape}")
        for wanted, given in zip(self.describe(shape, options), inputs, strict=True):
            self.expect_shape(wanted.name, given, wanted.shape, optional=wanted.optional)
        return [shape[:-1] if name == "scale" else shape for name in self.output_names]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return leading_axes(inputs, coupled=1, outputs=len(self.output_names))

    def unquantised(self, inputs: Inputs, options: Options, outputs: Inputs, drawn: Mapping[str, Tensor]) -> Any:
        return (outputs[0] * outputs[1][..., None], inputs[0]) if "scale" in self.output_names else None


def _eps(default: float) -> dict[str, Option]:
    return {"eps": Option(default, (1e-2, 1e-8), Annotated[float, Field(ge=0, allow_inf_nan=False)])}


_WIDE_WEIGHTS = ({"weight_dtype": "float32"},)
OPS = (
    RowWise(
        "layer_norm",
        layer_norm,
        input_names=("x", "weight", "bias"),
        options=_eps(1e-5),
        backward_grade="stepwise",
        hard_cases=_WIDE_WEIGHTS,
        may_sort=True,
        rivals=_wrong_norms(centre=True),
        weaknesses={"takes a one-pass variance, E[x²] - E[x]², which cancels": _one_pass},
    ),
    RowWise(
        "rms_norm",
        rms_norm,
        input_names=("x", "weight"),
        options=_eps(1e-6),
        backward_grade="stepwise",
        hard_cases=_WIDE_WEIGHTS,
        may_sort=True,
        sound_variants={
            "rounds to the dtype before it multiplies by the weight, as Llama-style models do": {"casts": True}
        },
        rivals=_wrong_norms(centre=False),
    ),
    RowWise(
        "add_rms_norm",
        _after_adding(rms_norm),
        input_names=("x", "residual", "weight"),
        output_names=("y", "sum"),
        options=_eps(1e-6),
        grade="stepwise",
        backward_grade="stepwise",
        rivals={
            "normalises x before it adds the residual": lambda x, r, w, eps: (rms_norm(x, w, eps=eps), x + r),
            "returns x, not x + residual, as its second output": lambda x, r, w, eps: (rms_norm(x + r, w, eps=eps), x),
            **{claim: _after_adding(wrong) for claim, wrong in _wrong_norms(centre=False).items()},
        },
    ),
    RowWise(
        "dynamic_quant",
        dynamic_quant,
        output_names=("y", "scale"),
        output_dtypes=(torch.int8, torch.float32),
        backward_grade=None,
        rivals={
            "truncates toward zero instead of rounding": partial(dynamic_quant, to_integer=torch.trunc),
            "rounds down (floor) instead of to nearest": partial(dynamic_quant, to_integer=torch.floor),
            "takes the scale from the signed maximum, without abs": partial(dynamic_quant, top_of=lambda x: x.amax(-1)),
            "takes one scale per tensor, not one per row": partial(
                dynamic_quant, top_of=lambda x: x.abs().amax().expand(x.shape[:-1])
            ),
            "scales by 128, not by 127": partial(dynamic_quant, levels=128),
        },
        hard_cases=({"values": "integers(-254, 254) with (254)", "shape": (1, 512)},),
    ),
)
