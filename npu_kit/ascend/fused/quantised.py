"""torch_npu's quantisers and quantised products. The stand-in has only their commonest forms."""

from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube, rows
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.fused.record import Fused, Two, only_at_defaults
from npu_kit.ascend.limits import A2, HALVES, Limits, Rules
from npu_kit.dtypes import keep_bits
from npu_kit.ops import quantised_products, quantisers
from npu_kit.ops.formats import spread
from npu_kit.reading.reading import Operand, Output, Reading, only_if

_MX_ELEMENTS = {291: "e5m2", 292: "e4m3", 296: "e2m1"}  # by dst_type


def _launch_dynamic_quant(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    import torch_npu

    return tuple(torch_npu.npu_dynamic_quant(x))


def _read_dynamic_quant(input: Tensor, *, dst_type: Any = None, quant_mode: str = "pertoken", **others: Any) -> Reading:
    only_if(dst_type in (None, torch.int8, 1) and quant_mode == "pertoken", "not int8 for each token")
    only_at_defaults(others)
    return Reading("dynamic_quant", [input], outputs=[Output(0), Output(1)])


@torch.no_grad()
def npu_dynamic_quant(
    core: Core,
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> Two:
    """Quantise each row. `group_index` holds the row at which each row of `smooth_scales` stops applying."""
    expect(input.dim() >= 2, "npu_dynamic_quant takes rank 2 or more")
    expect(quant_mode == "pertoken" and not dst_type_max, "the stand-in quantises only per token, to the full range")
    expect(dst_type in (None, torch.int8, torch.quint4x2), "dst_type must be int8 or quint4x2")
    if smooth_scales is not None and group_index is not None:
        row = torch.arange(input.shape[:-1].numel())
        smooth_scales = smooth_scales[torch.bucketize(row, group_index, right=True)].view(input.shape)
    y, scale = rows.dynamic_quant(core, input, smooth_scales, 7 if dst_type == torch.quint4x2 else 127)
    if dst_type == torch.quint4x2:
        expect(input.shape[-1] % 8 == 0, "quint4x2 needs a last axis that is a multiple of 8")
        y = (y[..., ::2] & 15 | y[..., 1::2] << 4).view(torch.int32)
    return y, scale


def _group_quant_rules(x: Tensor, *, element: str, group_size: int, **_: Any) -> Rules:
    return [(element != "int8" or x.shape[-1] % group_size, "is called here for whole groups of int8 only")]


def _launch_group_quant(x: torch.Tensor, element: str, group_size: int) -> tuple[torch.Tensor, ...]:
    import torch_npu

    y, scale = torch_npu.npu_dynamic_quant(x.reshape(-1, group_size))
    return y.view(x.shape), scale.view(*x.shape[:-1], x.shape[-1] // group_size)


def _mx_quant_rules(x: Tensor, *, block_size: int, **_: Any) -> Rules:
    return [
        (block_size % 32 or block_size > 1024, "takes blocks that are a multiple of 32, up to 1,024"),
        (
            x.dtype is torch.float32 and (block_size > 32 or x.shape[-1] < 32),
            "takes float32 only in whole blocks of 32",
        ),
    ]


def _launch_mx_quant(x: torch.Tensor, element: str, block_size: int) -> tuple[torch.Tensor, ...]:
    import torch_npu

    kind = {"e5m2": 291, "e4m3": 292, "e2m1": 296}[element]
    y, scale = torch_npu.npu_dynamic_mx_quant(x, axis=-1, round_mode="rint", dst_type=kind, block_size=block_size)
    return y, scale.flatten(-2)[..., : -(-x.shape[-1] // block_size)]  # the scales come in pairs


def _read_mx_quant(
    input: Tensor, *, dim: int = -1, dst_type: int = 296, block_size: int = 32, **others: Any
) -> Reading:
    only_at_defaults(others, round_mode="rint")
    only_if(dim in (-1, input.dim() - 1) and dst_type in _MX_ELEMENTS, "an inner axis, or another format")
    options = {"element": _MX_ELEMENTS[dst_type], "block_size": block_size}
    scales = Output(1, lambda pairs: pairs.flatten(-2)[..., : -(-input.shape[-1] // block_size)])
    return Reading("mx_quant", [input], options, [Output(0), scales])


def npu_dynamic_mx_quant(
    core: Core, input: Tensor, *, axis: int = -1, round_mode: str = "rint", dst_type: int = 296, block_size: int = 32
) -> Two:
    expect(core.chip.family == "950", "npu_dynamic_mx_quant needs a 950")
    expect(axis in (-1, input.dim() - 1) and round_mode == "rint", "the stand-in rounds by rint, along the last axis")
    expect(dst_type in _MX_ELEMENTS, "the stand-in's dst_type is 291, 292 or 296")
    y, scale = quantisers.mx_quant(input.detach(), _MX_ELEMENTS[dst_type], block_size)
    return y, torch.nn.functional.pad(scale, (0, scale.shape[-1] % 2)).unflatten(-1, (-1, 2))


def _launch_dequant_swiglu_quant(
    x: torch.Tensor, weight_scale: torch.Tensor, token_scale: torch.Tensor, activate_left: bool
) -> tuple[torch.Tensor, ...]:
    import torch_npu

    return torch_npu.npu_dequant_swiglu_quant(
        x,
        weight_scale=weight_scale.float()[None],
        activation_scale=token_scale[:, None],
        activate_left=activate_left,
        quant_mode=1,
    )


def _read_dequant_swiglu_quant(
    input: Tensor,
    *,
    weight_scale: Any = None,
    activation_scale: Any = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    **others: Any,
) -> Reading:
    only_at_defaults(others, clamp_limit=7.0, glu_alpha=1.702, glu_bias=1.0)
    only_if(input.dtype is torch.int32 and quant_mode == 1, "a floating-point x, or static quantisation")
    scales = [Operand(x, torch.flatten) for x in (weight_scale, activation_scale)]
    return Reading("dequant_swiglu_quant", [input, *scales], {"activate_left": activate_left}, [Output(0), Output(1)])


def npu_dequant_swiglu_quant(
    core: Core,
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
) -> Two:
    expect(quant_mode == 1, "the stand-in quantises dynamically, with quant_mode=1")
    columns = torch.ones(x.shape[1]) if weight_scale is None else weight_scale.flatten()
    tokens = torch.ones(len(x)) if activation_scale is None else activation_scale.flatten()
    return quantisers.dequant_swiglu_quant(x.detach(), columns, tokens, activate_left)


def _quant_matmul_rules(x: Tensor, weight: Tensor, x_scale: Tensor, *_: Any, **__: Any) -> Rules:
    return [
        (x.dtype is not torch.int8 or x_scale.shape[1] > 1, "is called here for int8 only, and without groups"),
        (max(weight.shape) > 65535, "takes axes of at most 65,535"),
    ]


def _launch_quant_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    group_size: int,
) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_quant_matmul(
        x,
        weight.t(),
        weight_scale[:, 0].float().expand(len(weight)).contiguous(),
        pertoken_scale=x_scale[:, 0].float().expand(len(x)).contiguous(),  # without it, the scale is cut to 19 bits
        bias=None if bias is None else bias.float(),
        output_dtype=weight_scale.dtype,  # its own default is int8
    )


def _read_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Any = None,
    bias: Any = None,
    output_dtype: Any = None,
    **others: Any,
) -> Reading:
    only_at_defaults(others)
    # The schema takes a dtype by its number, so float16 and bfloat16 may arrive as 5 and 15.
    only_if(pertoken_scale is not None and output_dtype in (*HALVES, 5, 15), "a packed scale or output")
    only_if(
        x2.dim() == 2 and x1.dtype is torch.int8 and (bias is None or bias.is_floating_point()),
        "int4, batches or an int32 bias",
    )
    scales = [Operand(x, lambda x: x.reshape(-1, 1)) for x in (pertoken_scale, scale)]
    return Reading("quant_matmul", [Operand(x1, lambda x: x.flatten(0, -2)), Operand(x2, torch.t), *scales, bias])


def npu_quant_matmul(
    core: Core,
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    expect(offset is None, "the stand-in takes no offset")
    expect(x1.dtype == x2.dtype == torch.int8 and x1.dim() == x2.dim() == 2, "the stand-in multiplies int8 matrices")
    expect(output_dtype in (torch.float16, torch.bfloat16), "the stand-in's output_dtype is float16 or bfloat16")
    expect(scale.is_floating_point() and scale.shape in ((1,), x2.shape[1:]), "scale must be (1) or (n), and no int64")
    expect(pertoken_scale is None or pertoken_scale.shape == x1.shape[:1], "pertoken_scale must be (m)")
    if pertoken_scale is None and output_dtype is torch.float16:  # the wrapper packs it into 19 bits
        scale = keep_bits(scale.double(), 10, truncate=True)
    tokens = torch.ones(1, 1) if pertoken_scale is None else pertoken_scale[:, None]
    if bias is not None and not bias.is_floating_point():
        bias = bias * scale.float() * tokens
    return quantised_products.quant_matmul(x1, x2.T, tokens, scale.float()[:, None], bias).to(output_dtype)


def _weight_quant_matmul_rules(x: Tensor, weight: Tensor, scale: Tensor, *_: Any, group_size: int, **__: Any) -> Rules:
    return [
        (weight.dtype is not torch.int8, "is called here for int8 only: its int4 has a packing of its own"),
        (scale.shape[1] > 1 and group_size % 32, "takes groups that are a multiple of 32"),
        (max(*x.shape, len(weight)) > 65535, "takes axes of at most 65,535"),
    ]


def _launch_weight_quant_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    offset: torch.Tensor | None,
    bias: torch.Tensor | None,
    group_size: int,
) -> torch.Tensor:
    import torch_npu

    scales = [t if t is None else t.expand(len(weight), -1).t().contiguous() for t in (scale, offset)]
    if bias is not None:
        bias = bias.to(torch.float32 if x.dtype is torch.bfloat16 else x.dtype)
    size = group_size if scale.shape[-1] > 1 else 0
    return torch_npu.npu_weight_quant_batchmatmul(x, weight.t(), *scales, bias=bias, antiquant_group_size=size)


def _read_weight_quant_matmul(
    input: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: Any = None,
) -> Reading:
    only_if(weight.dtype is torch.int8 and quant_scale is None and not weight_dtype, "int4, or a quantised output")
    scales = [Operand(x, lambda x: torch.atleast_2d(x).T) for x in (antiquant_scale, antiquant_offset)]
    inputs = [Operand(input), Operand(weight, torch.t), *scales, Operand(bias, torch.flatten)]
    return Reading("weight_quant_matmul", inputs, {"group_size": antiquant_group_size})


def _emulate_weight_quant_matmul(
    core: Core, x: Tensor, weight: Tensor, scale: Any, offset: Any, bias: Any, group_size: int
) -> Tensor:
    """Multiply by the weight, which is first dequantised in x's dtype, as in the vendor's reference."""
    levels = weight.to(x.dtype) if offset is None else weight.to(x.dtype) + spread(offset, group_size, x.shape[1])
    return cube.linear(core, x, levels * spread(scale, group_size, x.shape[1]), bias)


@torch.no_grad()
def npu_weight_quant_batchmatmul(
    core: Core,
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
) -> Tensor:
    expect(quant_scale is None and quant_offset is None, "the stand-in takes no quant_scale or quant_offset")
    expect(weight.dtype is torch.int8 and antiquant_scale.dtype == x.dtype, "weight must be int8, and the scale as x")
    wanted = torch.float32 if x.dtype is torch.bfloat16 else torch.float16
    expect(bias is None or bias.dtype is wanted, f"bias must be {wanted}")
    expect(antiquant_group_size % 32 == 0 and antiquant_group_size < len(weight), "a group is a multiple of 32 below K")
    scale, offset = (t if t is None else torch.atleast_2d(t).T for t in (antiquant_scale, antiquant_offset))
    return _emulate_weight_quant_matmul(core, x, weight.T, scale, offset, bias, antiquant_group_size)


RECORDS = [
    Fused(
        "npu_dynamic_quant",
        "dynamic_quant",
        limits=Limits(HALVES, ranks=range(2, 17), families=A2),
        launch=_launch_dynamic_quant,
        read=_read_dynamic_quant,
        stand_in=npu_dynamic_quant,
    ),
    Fused(
        "npu_dynamic_quant__groups",
        "group_quant",
        limits=Limits(HALVES, families=A2, rules=_group_quant_rules),
        launch=_launch_group_quant,
    ),
    Fused(
        "npu_dynamic_mx_quant",
        "mx_quant",
        limits=Limits(ranks=range(1, 8), families=("950",), rules=_mx_quant_rules),
        launch=_launch_mx_quant,
        read=_read_mx_quant,
        stand_in=npu_dynamic_mx_quant,
    ),
    Fused(
        "npu_dequant_swiglu_quant",
        "dequant_swiglu_quant",
        limits=Limits(families=A2),
        launch=_launch_dequant_swiglu_quant,
        read=_read_dequant_swiglu_quant,
        stand_in=npu_dequant_swiglu_quant,
    ),
    Fused(
        "npu_quant_matmul",
        "quant_matmul",
        limits=Limits(HALVES, families=A2, rules=_quant_matmul_rules),
        launch=_launch_quant_matmul,
        read=_read_quant_matmul,
        stand_in=npu_quant_matmul,
    ),
    Fused(
        "npu_weight_quant_batchmatmul",
        "weight_quant_matmul",
        limits=Limits(HALVES, families=A2, takes_empty=False, rules=_weight_quant_matmul_rules),
        launch=_launch_weight_quant_matmul,
        read=_read_weight_quant_matmul,
        emulate=_emulate_weight_quant_matmul,
        stand_in=npu_weight_quant_batchmatmul,
    ),
]
