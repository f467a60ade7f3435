"""One reference for the products of npu_quant_matmul and npu_grouped_matmul, and the reading of their operands."""

import itertools
import sys
from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from npu_kit.ascend.formats import BASE_OF
from npu_kit.ascend.fused.dtype_codes import FLOAT8, named
from npu_kit.ascend.fused.record import Mode
from npu_kit.budget.reference import Axis
from npu_kit.dtypes import DTYPES, keep_bits
from npu_kit.ops.formats import FORMATS, count_of, spread
from npu_kit.ops.op import Inputs, Option, Options, Shape, one_of
from npu_kit.ops.quantised_products import weight_quant_matmul
from npu_kit.reading.reading import Operand, only_if

MX_BLOCK = 32
FOUR_BITS = {"int32": "int4", "float4_e2m1fn_x2": "e2m1"}  # by the dtype that a call names: their keys in `FORMATS`
_ELEMENTS = {"int8": "int8", **FLOAT8, **FOUR_BITS, **dict.fromkeys(DTYPES, "float")}
_FLOAT8_PAIRS = [*itertools.product(FLOAT8.values(), repeat=2)]
# The elements that x and the weight may have when both are quantised: without MX scales, and with them.
PAIRS = [("int8", "int8"), ("int4", "int4"), *_FLOAT8_PAIRS], [("e2m1", "e2m1"), ("e4m3", "e2m1"), *_FLOAT8_PAIRS]


def scaled_matmul(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    uncut_scale: Tensor | None,
    offset: Tensor | None,
    bias: Tensor | None,
    counts: Tensor | None,
    result: Tensor,
    nibbles: str = "int4",
    group_size: int = 0,
    is_uncut: bool = False,
) -> Tensor:
    """Multiply each expert's `counts` rows of x (M, K) by its weight (E, N, K), in the dtype of `result`.

    The scales are (M, groups) and (E, N, groups), with a column for each `group_size` along K. With a group size and no
    x_scale, only the weight is quantised. An integer bias (E, N) is added before the scales, and any other after them.
    uint8 holds two `nibbles` in a byte: along K, or along N in a weight whose last axis has all of K.
    """
    x = FORMATS[nibbles].decode(x) if x.dtype is torch.uint8 else x
    weight_scale = uncut_scale if is_uncut and uncut_scale is not None else weight_scale
    parts, ends = [], [len(x)] if counts is None else counts.cumsum(0).tolist()
    for at, (start, end) in ((at, pair) for at, pair in enumerate(itertools.pairwise([0, *ends])) if pair[0] < pair[1]):
        own, *rest = (each if each is None else each[at] for each in (weight, weight_scale, offset, bias))
        assert own is not None
        if own.dtype is torch.uint8:
            own = FORMATS[nibbles].decode(own.T).T if own.shape[1] == x.shape[1] else FORMATS[nibbles].decode(own)
        y = _product(x[start:end], x_scale if x_scale is None else x_scale[start:end], own, group_size, *rest)
        parts.append(y.to(result.dtype))
    return torch.cat(parts)


def _product(x: Tensor, x_scale: Any, weight: Tensor, size: int, scale: Any, offset: Any, bias: Any) -> Tensor:
    if size and x_scale is None:
        return weight_quant_matmul(x, weight, scale, offset, bias, size)
    if size:
        x, weight = (each.float() * spread(own, size, x.shape[1]) for each, own in ((x, x_scale), (weight, scale)))
    is_int8 = x.dtype is weight.dtype is torch.int8
    y = torch._int_mm(x.contiguous(), weight.contiguous().T) if is_int8 else x.float() @ weight.float().T
    y = y if bias is None or bias.is_floating_point() else y + bias
    y = y if size or scale is None else y.float() * scale.T
    y = y if size or x_scale is None else y * x_scale
    return y + bias.float() if bias is not None and bias.is_floating_point() else y


class ScaledMatmul(Mode):
    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        x, weight, x_scale, weight_scale, uncut_scale, offset, bias, counts, result = inputs
        self.expect(x.dim() == 2 and weight is not None and weight.dim() == 3, "x must be (M, K), and weight (E, N, K)")
        self.expect(weight.numel() and result is not None, "weight is empty, or result is missing")
        width, is_packed = x.shape[1] * (1 + (x.dtype is torch.uint8)), weight.dtype is torch.uint8
        columns = weight.shape[1] * (1 + (is_packed and weight.shape[2] == width))
        self.expect(weight[0].numel() * (1 + is_packed) == columns * width, "the widths of x and weight differ")
        groups = count_of(width, options["group_size"])
        self.expect_shape("x_scale", x_scale, (len(x), groups), optional=True)
        for name, scale in {"weight_scale": weight_scale, "uncut_scale": uncut_scale, "offset": offset}.items():
            self.expect_shape(name, scale, (len(weight), columns, groups), optional=True)
        self.expect_shape("bias", bias, (len(weight), columns), optional=True)
        given = [len(x)] if counts is None else self.expect_table("counts", counts, (len(weight),)) or ()
        self.expect(sum(given) == len(x) and min(given) >= 0, "the groups do not divide the rows of x")
        return [(len(x), columns)]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> list[torch.dtype | None]:
        return [inputs[-1].dtype]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        """Return the columns, and the rows unless they are grouped: a sample must hold every expert."""
        columns, rows = Axis((None, 1, None, 1, 1, 1, 1, None, None), (1,)), Axis((0, None, 0, *[None] * 6), (0,))
        return [columns] * (inputs[1].shape[1] > 1) + [rows] * (inputs[7] is None)


def element_of(x: Tensor, declared: Any) -> str:
    """Return an operand's key in `FORMATS`, or "float". `declared` is the dtype that the call gives for it, if any."""
    name, torch_npu = named(declared, x.dtype), sys.modules.get("torch_npu")
    is_carried = name == "float4_e2m1fn_x2" and x.itemsize == 1
    only_if(name in _ELEMENTS and (is_carried or name == named(x.dtype)), f"{name} in a tensor of {named(x.dtype)}")
    if name in FOUR_BITS and torch_npu and x.device.type == "npu":  # what a copy to the host holds is not documented
        only_if(torch_npu.get_npu_format(x) not in BASE_OF, "4-bit values in a blocked format")
    return _ELEMENTS[name]


def operands(x: Tensor, of_x: str, weight: Tensor, of_weight: str, rows: int) -> tuple[list[Operand], int, int]:
    """Read the first `rows` of x (..., K), and a weight (K, N) or (E, K, N). Return them with K and N.

    A weight's shape tells along which axis it is packed.
    """
    in_x, in_weight = (2 * t.itemsize if of in FOUR_BITS.values() else 1 for t, of in ((x, of_x), (weight, of_weight)))
    width = x.shape[-1] * in_x
    is_along_n = weight.shape[-2] == width

    def rows_of_x(x: Tensor) -> Tensor:
        return (x.contiguous().view(torch.uint8) if in_x > 1 else x).flatten(0, -2)[:rows]

    def stacked(w: Tensor) -> Tensor:
        w = w.reshape(-1, *w.shape[-2:])
        if in_weight == 1:
            return w.mT
        return w.contiguous().view(torch.uint8).mT if is_along_n else w.mT.contiguous().view(torch.uint8)

    return [Operand(x, rows_of_x), Operand(weight, stacked)], width, weight.shape[-1] * (in_weight if is_along_n else 1)


def is_mx(scale: Tensor | None, declared: Any) -> bool:
    """Return whether a scale holds MX exponents. Raise `NotCovered` for any other dtype that is not its own."""
    name = named(declared, scale is not None and scale.dtype)
    holds_exponents = scale is not None and scale.itemsize == 1 and name == "float8_e8m0fnu"
    only_if(
        scale is None or holds_exponents or (name == named(scale.dtype) and scale.itemsize > 1), f"a scale of {name}"
    )
    return holds_exponents


def powers(scale: Tensor, width: int, *, by_column: bool = False) -> Tensor:
    """Return MX scales (..., pairs, 2), or (..., pairs, N, 2) `by_column`, as float32 with a column for each block."""
    only_if(scale.shape[-2 - by_column] == count_of(width, 2 * MX_BLOCK) and scale.shape[-1] == 2, "MX scales' shape")
    values = (scale.transpose(-2, -3) if by_column else scale).view(torch.float8_e8m0fnu).float()
    return values.flatten(-2)[..., : count_of(width, MX_BLOCK)]


def by_channel(scale: Tensor | None, shape: Shape, *, is_packed: bool) -> list[Operand]:
    """Read a weight's scales (E, N) or (E, 1), as the inputs weight_scale and uncut_scale of the shape (E, N, 1).

    A packed scale keeps 10 bits of its mantissa. An integer holds the bits of a float32 in its lower half.
    """

    def uncut(scale: Tensor) -> Tensor:
        values = scale.float() if scale.is_floating_point() else scale.view(torch.int64).int().view(torch.float32)
        only_if(values.numel() in (shape[0], shape[0] * shape[1]), "a scale for each group")
        return values.reshape(shape[0], -1, 1).expand(*shape, 1)

    cut = Operand(scale, lambda scale: keep_bits(uncut(scale).double(), 10, truncate=True).float())
    return [cut, Operand(scale, uncut)] if is_packed else [Operand(scale, uncut), Operand(None)]


def result_of(name: str) -> Operand:
    """Return the input that gives the result its dtype."""
    only_if(name in (*DTYPES, "int32"), f"a result of {name}")
    return Operand(torch.ones(1, dtype=getattr(torch, name), device="cpu"))


def _changed(position: int, change: Any, *inputs: Any, **options: Any) -> Tensor:
    return scaled_matmul(*(change(x) if at == position else x for at, x in enumerate(inputs)), **options)


SCALED_MATMUL = ScaledMatmul(
    "scaled_matmul",
    scaled_matmul,
    input_names=("x", "weight", "x_scale", "weight_scale", "uncut_scale", "offset", "bias", "counts", "result"),
    options={"nibbles": one_of("int4", "e2m1"), "group_size": Option(0, kind=NonNegativeInt)},
    grade="stepwise",
    marks_only=True,
    backward_grade=None,
    sound_variants={"uses all the bits of a packed scale, and not only its top 19": {"is_uncut": True}},
    rivals={
        "has the two nibbles of a byte of the weight swapped": partial(_changed, 1, lambda w: w >> 4 | w << 4),
        "uses the first expert's weight for every group": partial(_changed, 1, lambda w: w[:1].expand(w.shape)),
        "uses the first row's x_scale for every row": partial(_changed, 2, lambda s: s[:1].expand(s.shape)),
        "takes each group's weight_scale from the block before it": partial(_changed, 3, lambda s: s.roll(1, 2)),
        "subtracts the offset instead of adding it": partial(_changed, 5, torch.neg),
        "leaves out the bias": partial(_changed, 6, lambda bias: None),
    },
)
