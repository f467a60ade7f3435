"""A step of AdamW, in place."""

from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from npu_kit.budget.reference import Axis
from npu_kit.dtypes import DTYPES
from npu_kit.ops.op import Formula, Input, Inputs, Option, Options, Plain, Shape, leading_axes


def adamw(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    step: int = 10,
    *,
    fault: str = "",
) -> tuple[Tensor, Tensor, Tensor]:
    """Take a step of AdamW in place, with the `fault` of that name if one is given.

    The betas are rounded to float32, as kernels get them, so 1 - beta and the bias corrections lose bits here too.
    """
    b1, b2 = (torch.tensor(beta, dtype=torch.float32, device=param.device) for beta in (beta1, beta2))
    x, g = param.float(), grad.float() + weight_decay * param.float() if fault == "coupled" else grad.float()
    first, second = b1 * mean.float() + (1 - b1) * g, b2 * square.float() + (1 - b2) * (g * g)
    of_first, of_second = (
        1 if fault in (name, "both") else 1 - b ** (step + (fault == "late"))
        for name, b in (("first", b1), ("second", b2))
    )
    root = (second / of_second + eps).sqrt() if fault == "inside" else (second / of_second).sqrt() + eps
    updated = x * (1 - lr * weight_decay * (fault != "coupled")) - lr * (first / of_first) / root
    return param.copy_(updated), mean.copy_(first), square.copy_(second)


class AdamW(Plain):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        return [
            Input("param", shape, values="normal(0, 0.02)"),
            Input("grad", shape, values="normal(0, 0.3)"),
            Input("mean", shape, "state", "normal(0, 0.1)"),
            Input("square", shape, "given", "loguniform(0.0001, 0.1)"),
        ]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        for name, x in zip(self.input_names, inputs, strict=True):
            self.expect_shape(name, x, inputs[0].shape)
            self.expect_dtype(name, x, *DTYPES.values())
        return [tuple(inputs[0].shape)] * 3

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> list[torch.dtype | None]:
        return [inputs[at].dtype for at in (0, 2, 3)]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return leading_axes(inputs, coupled=0, outputs=3)

    def for_budget(self, formula: Formula) -> Formula:
        return lambda *inputs, **options: formula(*(x.clone() for x in inputs), **options)


def _number(default: float, *others: float, below: float = float("inf")) -> Option:
    kind: Any = Annotated[float, Field(ge=0, lt=below)]
    return Option(default, others, kind)


_FAULTS = {
    "both": "leaves out the bias correction",
    "first": "leaves out the bias correction of the mean",
    "second": "leaves out the bias correction of the square",
    "late": "counts the step off by one in the bias correction",
    "inside": "misplaces eps: it is added under the square root",
    "coupled": "adds the weight decay to the gradient, as Adam does",
}
OPS = (
    AdamW(
        "adamw",
        adamw,
        input_names=("param", "grad", "mean", "square"),
        output_names=("param afterwards", "mean afterwards", "square afterwards"),
        options={
            "lr": _number(1e-3, 0.1),
            "beta1": _number(0.9, 0.5, below=1),
            "beta2": _number(0.999, 0.95, below=1),
            "eps": _number(1e-8, 1e-3),
            "weight_decay": _number(0.01, 0.0, 0.3),
            "step": Option(10, (1, 5000), PositiveInt),
        },
        grade="stepwise",
        backward_grade=None,
        written=("param", "mean", "square"),
        outputs_in=("param", "mean", "square"),
        is_pointwise=True,
        rivals={claim: partial(adamw, fault=fault) for fault, claim in _FAULTS.items()},
        hard_cases=({"step": 1, "values": {"mean": "constant(0)", "square": "constant(0)"}},),
    ),
)
