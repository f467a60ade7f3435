"""Ops that quantise: by MX blocks, by groups, and after a SwiGLU."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from npu_kit.budget.marks import unspecified
from npu_kit.budget.reference import Axis
from npu_kit.dtypes import DTYPES
from npu_kit.ops.activations import silu
from npu_kit.ops.formats import E8M0_BIAS, FORMATS, Mode, count_of, in_blocks, spread
from npu_kit.ops.op import Formula, Input, Inputs, Option, Options, Plain, Shape, one_of


def mx_quant(
    x: Tensor, element: str = "e4m3", block_size: int = 32, *, mode: Mode = "even", shift: int = 0
) -> tuple[Tensor, Tensor]:
    """Quantise `x` by MX blocks, and return the values and each block's exponent as a byte.

    By the OCP rule, a block's largest magnitude lands in the format's top binade, and may saturate there.
    """
    kind, wide = FORMATS[element], x.float()
    top = in_blocks(wide, block_size).abs().amax(-1)
    exponent = (top.frexp().exponent - 1 - kind.top_exponent + shift).masked_fill(top == 0, -E8M0_BIAS)
    exponent, is_undefined = exponent.clamp(-E8M0_BIAS, E8M0_BIAS), ~(top <= torch.finfo(torch.float32).max)
    scaled = torch.ldexp(wide, -spread(exponent, block_size, x.shape[-1]))
    anywhere = spread(is_undefined, block_size, x.shape[-1])
    y = unspecified(kind.stored(unspecified(scaled, anywhere), mode), anywhere[..., :: kind.per_byte])
    biased = unspecified(top.isnan() * top.new_zeros(()) + (exponent + E8M0_BIAS), is_undefined)
    return y, unspecified(biased.to(torch.uint8), is_undefined)


def group_quant(
    x: Tensor, element: str = "int8", group_size: int = 128, *, mode: Mode = "even", top_of: Formula = torch.abs
) -> tuple[Tensor, Tensor]:
    """Quantise `x` by groups, and return the values and each group's scale. `mode` and `top_of` serve the rivals."""
    kind, wide = FORMATS[element], x.float()
    top = top_of(in_blocks(wide, group_size)).amax(-1)
    scale = unspecified(top / kind.largest, top == 0)
    return kind.stored(wide / spread(scale, group_size, x.shape[-1]), mode), scale


def _swiglu(x: Tensor, weight_scale: Tensor, token_scale: Tensor, activate_left: bool) -> Tensor:
    activated, other = (x.float() * weight_scale.float() * token_scale[:, None]).chunk(2, -1)[
        :: 1 if activate_left else -1
    ]
    return silu(activated) * other


def dequant_swiglu_quant(
    x: Tensor, weight_scale: Tensor, token_scale: Tensor, activate_left: bool = True, mode: Mode = "even"
) -> tuple[Tensor, Tensor]:
    y, scale = group_quant(_swiglu(x, weight_scale, token_scale, activate_left), "int8", 0, mode=mode)
    return y, scale[:, 0]


def _swapped_nibbles(formula: Formula, x: Tensor, element: str, **options: Any) -> Any:
    if not FORMATS[element].nibbles:
        raise ValueError
    return formula(x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), element, **options)


class BlockQuantiser(Plain):
    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        (x,), per_byte = inputs, FORMATS[options["element"]].per_byte
        self.expect_dtype("x", x, *DTYPES.values())
        self.expect(x.dim() and x.shape[-1], f"x needs a last axis that is not empty, but has shape {tuple(x.shape)}")
        self.expect(x.shape[-1] % per_byte == 0, f"two values share a byte, so x's last axis cannot be {x.shape[-1]}")
        return [(*x.shape[:-1], n) for n in (x.shape[-1] // per_byte, count_of(x.shape[-1], _size(options)))]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> Sequence[torch.dtype | None]:
        return FORMATS[options["element"]].storage, torch.uint8 if "block_size" in options else torch.float32

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((axis,), (axis, axis)) for axis in range(inputs[0].dim() - 1)]

    def unquantised(self, inputs: Inputs, options: Options, outputs: Inputs, drawn: Mapping[str, Tensor]) -> Any:
        (x,), (y, scale) = inputs, outputs
        scale = scale if scale.is_floating_point() else torch.exp2(scale.double() - E8M0_BIAS)
        return FORMATS[options["element"]].decode(y) * spread(scale, _size(options), x.shape[-1]), x


def _size(options: Options) -> int:
    return options.get("block_size") or options["group_size"]


class AfterSwiglu(Plain):
    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        self.expect_rank(shape, "tokens, 2 * width")
        sums = Input("x", shape, values="normal(0, 20000)", dtype=torch.float32)
        return [
            Input("x", shape, dtype=torch.int32, derived=(sums, lambda x: x.nan_to_num(0.0).clamp(-2e9, 2e9).round())),
            Input("weight_scale", shape[1:], "weight", "uniform(0.002, 0.01)"),
            Input("token_scale", shape[:1], "weight", "loguniform(0.003, 0.05)", dtype=torch.float32),
        ]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        x, weight_scale, token_scale = inputs
        self.expect_rank(x.shape, "tokens, 2 * width")
        self.expect(x.shape[1] and x.shape[1] % 2 == 0, f"x needs an even last axis above 0, not {x.shape[1]}")
        self.expect_dtype("x", x, torch.int32)
        self.expect_shape("weight_scale", weight_scale, x.shape[1:])
        self.expect_shape("token_scale", token_scale, x.shape[:1])
        self.expect_dtype("weight_scale", weight_scale, *DTYPES.values())
        self.expect_dtype("token_scale", token_scale, torch.float32)
        return [(len(x), x.shape[1] // 2), (len(x),)]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return [Axis((0, None, 0), (0, 0))]

    def unquantised(self, inputs: Inputs, options: Options, outputs: Inputs, drawn: Mapping[str, Tensor]) -> Any:
        return outputs[0] * outputs[1][:, None], _swiglu(*inputs, **options)


_MODES: dict[str, Mode] = {"truncates toward zero instead of rounding": "trunc", "rounds down, not to nearest": "floor"}
_NIBBLES = "has the two nibbles of a byte swapped"
OPS = (
    BlockQuantiser(
        "mx_quant",
        mx_quant,
        shape=(64, 256),
        output_names=("y", "scale"),
        options={"element": one_of("e4m3", "e5m2", "e2m1"), "block_size": Option(32, (64,), PositiveInt)},
        backward_grade=None,
        rivals={
            **{claim: partial(mx_quant, mode=mode) for claim, mode in _MODES.items()},
            **{
                f"has the shared exponent off by one: it is too {word}": (partial(mx_quant, shift=by))
                for word, by in (("large", 1), ("small", -1))
            },
            _NIBBLES: partial(_swapped_nibbles, mx_quant),
        },
        hard_cases=({"values": "choice(1, -4, 0.5, 0.25, 3)"}, {"values": "uniform(1.8, 2)"}),
    ),
    BlockQuantiser(
        "group_quant",
        group_quant,
        shape=(32, 384),
        output_names=("y", "scale"),
        options={"element": one_of("int8", "int4", "e4m3"), "group_size": Option(128, (32,), PositiveInt)},
        backward_grade=None,
        rivals={
            **{claim: partial(group_quant, mode=mode) for claim, mode in _MODES.items()},
            "takes the scale from the signed maximum, without abs": (partial(group_quant, top_of=torch.clone)),
            _NIBBLES: partial(_swapped_nibbles, group_quant),
        },
        hard_cases=({"values": "normal(0, 1) with (3000)"}, {"values": "uniform(-2, -1)"}),
    ),
    AfterSwiglu(
        "dequant_swiglu_quant",
        dequant_swiglu_quant,
        shape=(32, 512),
        input_names=("x", "weight_scale", "token_scale"),
        output_names=("y", "scale"),
        output_dtypes=(torch.int8, torch.float32),
        options={"activate_left": Option(True, (False,))},
        backward_grade=None,
        rivals={
            **{claim: partial(dequant_swiglu_quant, mode=mode) for claim, mode in _MODES.items()},
            "has the halves swapped: it activates the wrong half": (
                lambda *inputs, activate_left: dequant_swiglu_quant(*inputs, activate_left=not activate_left)  # type: ignore[misc]
            ),
        },
        hard_cases=({"values": "normal(0, 30000000)", "shape": (8, 256)},),
    ),
)
