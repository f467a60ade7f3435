"""torch_npu's quantisers and quantised products."""

from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube, rows
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.fused.dtype_codes import FLOAT8, named
from npu_kit.ascend.fused.modes import products
from npu_kit.ascend.fused.modes.quantisers import ROUNDED_MX, ROW_QUANT, row_quant
from npu_kit.ascend.fused.record import Fused, Results, only_at_defaults, shapes_of, stand_in_by
from npu_kit.ascend.limits import A2, HALVES, Limits, Rules
from npu_kit.ops import quantisers
from npu_kit.ops.formats import FORMATS, count_of, spread
from npu_kit.reading.reading import Operand, Output, Reading, only_if

_ROW_ELEMENTS = {"int8": "int8", "quint4x2": "int4", **FLOAT8}  # by dst_type
_MX_ELEMENTS = {"float4_e2m1fn_x2": "e2m1", **FLOAT8}
_ROUNDINGS = {"rint": "even", "round": "away", "floor": "floor"}  # by round_mode


def _launch_dynamic_quant(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    import torch_npu

    return tuple(torch_npu.npu_dynamic_quant(x))


def _read_dynamic_quant(
    input: Tensor, *, smooth_scales: Any = None, group_index: Any = None, dst_type: Any = None, **others: Any
) -> Reading:
    """Read a call. `group_index` holds the row at which each row of `smooth_scales` stops applying."""
    only_at_defaults(others, quant_mode="pertoken")
    only_if(element := _ROW_ELEMENTS.get(named(dst_type, torch.int8)), f"a result of {named(dst_type)}")
    if element == "int8" and smooth_scales is None and group_index is None:
        return Reading("dynamic_quant", [input], outputs=[Output(0), Output(1)])

    def by_row(smooth: Tensor) -> Tensor:
        if group_index is None:
            return smooth.reshape(1, -1)
        return smooth[torch.bucketize(torch.arange(input.shape[:-1].numel()), group_index.cpu(), right=True)]

    inputs = [Operand(input, lambda x: x.flatten(0, -2)), Operand(smooth_scales, by_row)]
    values = Output(0, lambda y: y.contiguous().view(torch.uint8) if y.dtype is torch.int32 else y)
    return Reading(ROW_QUANT.name, inputs, {"element": element}, [values, Output(1)])


@torch.no_grad()
def npu_dynamic_quant(core: Core, input: Tensor, **given: Any) -> Results:
    expect(input.dim() >= 2, "npu_dynamic_quant takes rank 2 or more")
    reading = _read_dynamic_quant(input, **given)
    element, inputs = reading.options.get("element", "int8"), reading.arranged(input.dtype, autocast=False)
    x, smooth = input.flatten(0, -2), (*inputs, None)[1]
    if element in FLOAT8.values():
        expect(core.chip.family == "950", "float8 needs a 950")
        y, scale = row_quant(x, smooth, element)
    else:
        y, scale = rows.dynamic_quant(core, x, smooth, int(FORMATS[element].largest))
    if element == "int4":
        expect(input.shape[-1] % 8 == 0, "quint4x2 needs a last axis that is a multiple of 8")
        y = FORMATS[element].encode(y.float()).view(torch.int32)
    return y.view(*input.shape[:-1], -1), scale.view(input.shape[:-1])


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
    input: Tensor,
    *,
    dim: int = -1,
    round_mode: str = "rint",
    dst_type: Any = 296,
    block_size: int = 32,
    scale_alg: int | None = 0,
    **others: Any,
) -> Reading:
    only_at_defaults(others)
    only_if(dim in (-1, input.dim() - 1), "an inner axis")
    only_if(element := _MX_ELEMENTS.get(named(dst_type)), f"a result of {named(dst_type)}")
    only_if(dst_type is not torch.float4_e2m1fn_x2, "torch's own float4")  # torch_npu then does not halve the last axis
    only_if(round_mode in (_ROUNDINGS if element == "e2m1" else ["rint"]), f"round_mode {round_mode}")
    only_if(not scale_alg or (scale_alg == 1 and element != "e2m1"), f"scale_alg {scale_alg}")
    options = {"element": element, "block_size": block_size}
    outputs = [Output(0), Output(1, lambda pairs: pairs.flatten(-2)[..., : count_of(input.shape[-1], block_size)])]
    if round_mode == "rint" and not scale_alg:
        return Reading("mx_quant", [input], options, outputs)
    options |= {"rounding": _ROUNDINGS[round_mode], "scale_rounds_up": bool(scale_alg)}
    return Reading(ROUNDED_MX.name, [input], options, outputs)


@torch.no_grad()
def npu_dynamic_mx_quant(core: Core, input: Tensor, *, axis: int = -1, **given: Any) -> Results:
    reading, (*outer, width) = _read_mx_quant(input, dim=axis, **given), input.shape
    kind, pairs = FORMATS[reading.options["element"]], count_of(width, 2 * reading.options["block_size"])
    y = torch.zeros(*outer, width // kind.per_byte, dtype=kind.storage)
    return stand_in_by(core, reading, [y, torch.zeros(*outer, pairs, 2, dtype=torch.uint8)])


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
) -> Results:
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
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    pertoken_scale_dtype: Any = None,
    scale_dtype: Any = None,
    group_sizes: Any = None,
    **others: Any,
) -> Reading:
    """Read a call as the catalogue's quant_matmul if it is int8 with a scale for each token, and else as a mode."""
    only_at_defaults(others)
    only_if(x2.dim() == 2 and (bias is None or bias.shape[:-1].numel() == 1), "a weight or a bias for each sample")
    kinds, count = (products.element_of(x1, x1_dtype), products.element_of(x2, x2_dtype)), x1.shape[:-1].numel()
    operands, width, columns = products.operands(x1, kinds[0], x2, kinds[1], count)
    result, is_mx = named(output_dtype, torch.int8), products.is_mx(scale, scale_dtype)
    only_if(is_mx == products.is_mx(pertoken_scale, pertoken_scale_dtype), "MX scales on one side only")
    only_if(kinds in products.PAIRS[is_mx], f"{kinds[0]} times {kinds[1]}")
    sizes = zip(group_sizes or (0, 0, 0), (1, 1, products.MX_BLOCK) if is_mx else (0, 0, 0), strict=True)
    only_if(all(given in (0, known) for given, known in sizes), "group_sizes")
    has_float_bias = bias is not None and bias.is_floating_point()

    def by_token(scales: Tensor) -> Tensor:
        """Return a scale for each row. They may be given for one sample only."""
        only_if(scales.numel() in (1, x1.shape[-2], count), "a pertoken_scale of another shape")
        return scales.reshape(-1, 1).repeat(count // scales.numel(), 1)

    is_dynamic = pertoken_scale is not None and scale.is_floating_point() and result in ("float16", "bfloat16")
    if is_dynamic and kinds[0] == "int8" and (bias is None or has_float_bias):
        scales = [Operand(pertoken_scale, by_token), Operand(scale, lambda x: x.reshape(-1, 1))]
        return Reading("quant_matmul", [operands[0], Operand(x2, torch.t), *scales, Operand(bias, torch.flatten)])
    if result == "int32":  # the scale takes no part
        only_if(kinds[0] == "int8" and pertoken_scale is None and not has_float_bias, "scales with an int32 result")
        scales = [Operand(None)] * 3
    elif is_mx:
        of_x = Operand(pertoken_scale, lambda x: products.powers(x, width).flatten(0, -2))
        scales = [of_x, Operand(scale, lambda x: products.powers(x, width, by_column=True)[None]), Operand(None)]
    else:  # torch_npu itself packs a float32 scale here
        is_packed = not scale.is_floating_point() or (pertoken_scale is None and result != "bfloat16")
        only_if(not (is_packed and has_float_bias), "a floating-point bias with a packed scale")
        scales = [Operand(pertoken_scale, by_token), *products.by_channel(scale, (1, columns), is_packed=is_packed)]
    rest = [Operand(None), Operand(bias, lambda x: x.reshape(1, -1)), Operand(None), products.result_of(result)]
    options = {"nibbles": "e2m1" if is_mx else "int4", "group_size": products.MX_BLOCK * is_mx}
    return Reading(products.SCALED_MATMUL.name, [*operands, *scales, *rest], options)


@torch.no_grad()
def npu_quant_matmul(core: Core, x1: Tensor, x2: Tensor, scale: Tensor, **given: Any) -> Tensor:
    reading = _read_quant_matmul(x1, x2, scale, **given)
    y = torch.zeros(*x1.shape[:-1], shapes_of(reading)[0][1], dtype=getattr(torch, named(given["output_dtype"])))
    return stand_in_by(core, reading, [y])[0]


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
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
) -> Tensor:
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
        limits=Limits(HALVES, ranks=range(2, 17), families=(*A2, "950")),
        launch=_launch_dynamic_quant,
        read=_read_dynamic_quant,
        modes=(ROW_QUANT,),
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
        modes=(ROUNDED_MX,),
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
        limits=Limits(HALVES, families=(*A2, "950"), rules=_quant_matmul_rules),
        launch=_launch_quant_matmul,
        read=_read_quant_matmul,
        modes=(products.SCALED_MATMUL,),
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
