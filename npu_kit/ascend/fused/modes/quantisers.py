"""References for quantising rows to any format, for MX's other roundings, and for routing that quantises."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from npu_kit.ascend.fused.record import Mode, Results
from npu_kit.budget.reference import Axis
from npu_kit.dtypes import DTYPES
from npu_kit.ops import CATALOGUE
from npu_kit.ops.formats import FORMATS, count_of, in_blocks
from npu_kit.ops.op import Inputs, Option, Options, Shape, one_of
from npu_kit.ops.quantisers import BlockQuantiser, group_quant, mx_quant


def row_quant(x: Tensor, smooth: Tensor | None = None, element: str = "int8", **fault: Any) -> Results:
    """Quantise each row of x times `smooth`, and return the values and each row's scale."""
    return group_quant(x if smooth is None else x.float() * smooth.float(), element, 0, **fault)


class RowQuantiser(Mode):
    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        (x, smooth), per_byte = inputs, FORMATS[options["element"]].per_byte
        self.expect_rank(x.shape, "tokens, width")
        self.expect_dtype("x", x, *DTYPES.values())
        self.expect(smooth is None or smooth.shape in (x.shape, (1, x.shape[1])), "the smoothing scales do not fit x")
        self.expect(x.shape[1] % per_byte == 0, "two values share a byte, so the width must be even")
        return [(len(x), x.shape[1] // per_byte), (len(x), 1)]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> Sequence[torch.dtype | None]:
        return FORMATS[options["element"]].storage, torch.float32

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((0, 0), (0, 0))]


def rounded_mx_quant(x: Tensor, element: str, block_size: int, rounding: Any, scale_rounds_up: bool) -> Results:
    """Quantise by MX blocks with any rounding. `scale_rounds_up` gives each block the least scale that clips none."""
    kind, top = FORMATS[element], in_blocks(x.float(), block_size).abs().amax(-1)
    shift: Any = (top.frexp().mantissa > kind.largest / 2 ** (kind.top_exponent + 1)).int() if scale_rounds_up else 0
    return mx_quant(x, element, block_size, mode=rounding, shift=shift)


class RoundedMx(Mode, BlockQuantiser):
    """It has the shapes and the axes of the catalogue's mx_quant."""


def routed_rows(
    x: Tensor, experts: Tensor, scale: Tensor | None, first: int, last: int, places: str, counts: str, element: str
) -> Results:
    """Sort the tokens' choices of the experts from `first` to before `last`, stably. Return four results.

    They are the tokens' rows, quantised to `element`; each choice's row or -1, or with places="order" each row's
    choice; the experts' counts or their ends; and the rows' scales. Without an element, `scale` holds one for each
    token. With int8 it holds smoothing scales, for each expert or for all. A result that the call lacks is empty.
    """
    chosen = experts.flatten().long() - first
    kept = ((chosen >= 0) & (chosen < last - first)).nonzero()[:, 0]
    order = kept[chosen[kept].argsort(stable=True)]
    tokens, each = order // experts.shape[1], chosen[kept].bincount(minlength=last - first)
    rows = x[tokens]
    if element == "same":
        scales = torch.zeros(0) if scale is None else scale[tokens]
    elif element == "int8":
        rows, scales = row_quant(rows, scale if scale is None or len(scale) == 1 else scale[chosen[order]])
    else:
        rows, scales = mx_quant(rows, element)
    inverse = torch.full_like(chosen, -1).index_put((order,), torch.arange(len(order)))
    totals = {"counts": each, "ends": each.cumsum(0), "absent": each[:0]}[counts]
    return rows, (order if places == "order" else inverse).int(), totals, scales


def count_within(experts: Tensor, first: int, last: int) -> int:
    return int(((first <= experts) & (experts < last)).sum())


class Routing(Mode):
    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        (x, experts, scale), element, count = inputs, options["element"], options["last"] - options["first"]
        self.expect_rank(x.shape, "tokens, width")
        self.expect_table("experts", experts, (len(x), None))
        self.expect(
            count > 0 and (element == "same" or x.dtype in DTYPES.values()), "no experts, or nothing to quantise"
        )
        rows, width = count_within(experts, options["first"], options["last"]), x.shape[1]
        if element == "same":
            self.expect(scale is None or len(scale) == len(x), "scale must have a row for each token")
            scales = (0,) if scale is None else (rows, *scale.shape[1:])
        else:
            smooths = [(1, width), (count, width)] * (element == "int8")
            self.expect(scale is None or scale.shape in smooths, "the smoothing scales do not fit")
            scales = (rows, 1 if element == "int8" else count_of(width, 32))
        places = rows if options["places"] == "order" else experts.numel()
        return [(rows, width), (places,), (count * (options["counts"] != "absent"),), scales]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> Sequence[torch.dtype | None]:
        (x, _, scale), element = inputs, options["element"]
        if element == "same":
            return x.dtype, torch.int32, torch.int64, torch.float32 if scale is None else scale.dtype
        return FORMATS[element].storage, torch.int32, torch.int64, torch.float32 if element == "int8" else torch.uint8


ROW_QUANT = RowQuantiser(
    "row_quant",
    row_quant,
    input_names=("x", "smooth"),
    output_names=("y", "scale"),
    options={"element": one_of("int8", "int4", "e4m3", "e5m2")},
    backward_grade=None,
    rivals={
        "truncates toward zero instead of rounding": partial(row_quant, mode="trunc"),
        "takes the scale from the signed maximum, without abs": partial(row_quant, top_of=torch.clone),
    },
)
ROUNDED_MX = RoundedMx(
    "rounded_mx_quant",
    rounded_mx_quant,
    output_names=("y", "scale"),
    options={
        **CATALOGUE["mx_quant"].options,
        "rounding": one_of("even", "away", "floor"),
        "scale_rounds_up": Option(False),
    },
    backward_grade=None,
    rivals={"ignores round_mode and scale_alg": lambda x, element, block_size, **_: mx_quant(x, element, block_size)},
)
ROUTED = Routing(
    "routed_rows",
    routed_rows,
    input_names=("x", "experts", "scale"),
    output_names=("rows", "places", "counts", "scales"),
    options={
        "first": Option(0, kind=NonNegativeInt),
        "last": Option(1, kind=PositiveInt),
        "places": one_of("inverse", "order"),
        "counts": one_of("counts", "ends", "absent"),
        "element": one_of("same", "int8", "e4m3", "e5m2"),
    },
    grade="exact",
    backward_grade=None,
)
ROUTED_AND_QUANTISED = replace(ROUTED, name="routed_quantised_rows", grade="fused")
