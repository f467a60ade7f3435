"""torch_npu's mixture-of-experts ops."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.chips import chip_of
from npu_kit.ascend.emu import cube
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.fused.dtype_codes import named
from npu_kit.ascend.fused.modes import products
from npu_kit.ascend.fused.modes.quantisers import ROUTED, ROUTED_AND_QUANTISED, count_within
from npu_kit.ascend.fused.record import Fused, Results, only_at_defaults, shapes_of, stand_in_by, undefined
from npu_kit.ascend.limits import A2, Limits, Rules
from npu_kit.dtypes import DTYPES
from npu_kit.ops import experts
from npu_kit.ops.formats import FORMATS, count_of
from npu_kit.reading.reading import Operand, Output, Reading, only_if

_ROUTED_ELEMENTS = {-1: "same", 1: "int8", 2: "e5m2", 3: "e4m3"}  # by quant_mode. The last two are MX


def _gating_rules(logits: Tensor, *_: Any, scores: str, renormalise: bool, **__: Any) -> Rules:
    return [
        (not 2 < logits.shape[1] <= 2048, "takes 3 to 2,048 experts"),
        (renormalise != (scores == "sigmoid"), "always renormalises a sigmoid, and never a softmax"),
    ]


def _launch_gating(
    logits: torch.Tensor, bias: torch.Tensor | None, k: int, scores: str, renormalise: bool
) -> tuple[torch.Tensor, ...]:
    import torch_npu

    return tuple(torch_npu.npu_moe_gating_top_k(logits, k, bias=bias, norm_type=int(scores == "sigmoid"))[:2])


def _read_gating(
    input: Tensor,
    k: int,
    *,
    bias: Any = None,
    group_select_mode: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    **others: Any,
) -> Reading:
    """Read a call with one group of experts. How groups are selected then has no effect."""
    only_at_defaults(others, k_group=1, group_count=1, routed_scaling_factor=1.0, eps=1e-20)
    options = {"k": k, "scores": ("softmax", "sigmoid")[norm_type], "renormalise": bool(norm_type)}
    return Reading("moe_gating", [input, Operand(bias, has_gradient=False)], options, [Output(0), Output(1)])


def npu_moe_gating_top_k(
    core: Core,
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
) -> Results:
    expect(renorm == 0 and norm_type in (0, 1), "renorm must be 0, and norm_type 0 or 1")
    expect(bias is None or bias.dtype == x.dtype, "bias must have x's dtype")
    y, chosen = experts.moe_gating(x, bias, k, ("softmax", "sigmoid")[norm_type], renormalise=bool(norm_type))
    scores = x.detach().float().sigmoid() if norm_type else x.detach().float().softmax(-1)
    return y, chosen, scores * out_flag


def _launch_permute(x: torch.Tensor, experts: torch.Tensor, num_experts: int) -> tuple[torch.Tensor, ...]:
    import torch_npu

    with torch.no_grad():  # it has no backward pass
        return tuple(
            torch_npu.npu_moe_init_routing_v2(
                x,
                experts.int(),
                expert_num=num_experts,
                expert_tokens_num_type=1,
                expert_tokens_num_flag=True,
                active_expert_range=[0, num_experts],
            )[:3]
        )


def _is_310p() -> bool:
    npu: Any = getattr(torch, "npu", None)
    return bool(npu and npu.is_initialized() and chip_of(getattr(npu, "get_soc_version", int)()).family == "310p")


def _as_bytes(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _read_permute(
    input: Tensor,
    expert_idx: Tensor,
    *,
    scale: Any = None,
    active_num: int = -1,
    expert_capacity: int = -1,  # it has no effect without drop_pad_mode
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Any = None,
    row_idx_type: int = 0,
    x_dtype: Any = None,
    **others: Any,
) -> Reading:
    """Read a call as the catalogue's moe_permute if it copies rows for all the experts, and else as a mode."""
    only_at_defaults(others)
    only_if(active_num in (-1, 0) or active_num >= expert_idx.numel(), "a limit on the rows")
    only_if(element := _ROUTED_ELEMENTS.get(quant_mode), f"quant_mode {quant_mode}")
    only_if(named(x_dtype, input.dtype) == named(input.dtype) or (input.itemsize == 1 and element == "same"), "x_dtype")
    first, last = active_expert_range or (0, expert_num)
    only_if(0 <= first < last <= expert_num and row_idx_type in (0, 1), "such experts, or such a row_idx_type")
    counts = {0: "ends", 1: "counts"}.get(expert_tokens_num_type) if expert_tokens_num_flag else "absent"
    only_if(counts := "ends" if _is_310p() else counts, "pairs of experts and counts")  # a 310P ignores both arguments
    is_copy = element == "same" and scale is None and input.dtype in DTYPES.values()
    if is_copy and last - first == expert_num and not row_idx_type and counts != "absent":
        each = Output(2, lambda x: x.long() if counts == "counts" else x.long().diff(prepend=x.new_zeros(1)))
        return Reading("moe_permute", [input, expert_idx], {"num_experts": expert_num}, [Output(0), Output(1), each])

    kept = expert_idx.numel() if expert_idx.is_meta else count_within(expert_idx.cpu(), first, last)
    blocks = count_of(input.shape[1], products.MX_BLOCK)

    def of_rows(scales: Tensor) -> Tensor:
        if element in ("same", "int8"):
            return _as_bytes(scales)[: 0 if element == "same" and scale is None else kept]
        return _as_bytes(scales).flatten(1)[:kept, :blocks]

    outputs = [
        Output(0, lambda rows: (_as_bytes(rows) if element == "same" else rows)[:kept]),
        Output(1, itemgetter(slice(kept if row_idx_type else None))),
        Output(2, lambda x: x[: 0 if counts == "absent" else None].long()),
        Output(3, of_rows),
    ]
    places = "order" if row_idx_type else "inverse"
    options = {"first": first, "last": last, "places": places, "counts": counts, "element": element}
    inputs = [Operand(input, _as_bytes), Operand(expert_idx), Operand(scale, _as_bytes)]
    mode = ROUTED if element == "same" else ROUTED_AND_QUANTISED
    return Reading(mode.name, inputs, options, outputs, notes=undefined(expert_idx.numel() - kept, "of other experts"))


@torch.no_grad()
def npu_moe_init_routing_v2(core: Core, x: Tensor, expert_idx: Tensor, **given: Any) -> Results:
    expect(expert_idx.dtype is torch.int32, "expert_idx must be int32")
    reading, count, scale = _read_permute(x, expert_idx, **given), expert_idx.numel(), given.get("scale")
    if reading.op == "moe_permute":
        shapes_of(reading)
        rows, places, counts = experts.moe_permute(x, expert_idx, **reading.options)
        return rows, places, counts if given.get("expert_tokens_num_type") else counts.cumsum(0), torch.zeros(count)
    element, scales = reading.options["element"], torch.zeros(count)
    if element in ("e5m2", "e4m3"):
        scales = torch.zeros(count, 2 * count_of(x.shape[1], 64), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    elif element == "same" and scale is not None:
        scales = _as_bytes(scale).new_zeros(count, *scale.shape[1:])
    rows = torch.zeros(count, x.shape[1], dtype=x.dtype if element == "same" else FORMATS[element].storage)
    counts = torch.zeros(reading.options["last"] - reading.options["first"], dtype=torch.int64)
    return stand_in_by(core, reading, [rows, torch.zeros(count, dtype=torch.int32), counts, scales])


def _grouped_matmul_rules(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> Rules:
    return [
        (len(weight) > 1024, "takes at most 1,024 groups"),
        (max(weight.shape[1:]) > 65535, "takes axes of at most 65,535"),
    ]


def _launch_grouped_matmul(
    x: torch.Tensor, weight: torch.Tensor, groups: torch.Tensor, groups_are: str
) -> torch.Tensor:
    import torch_npu

    kind = int(groups_are == "counts" and len(groups) > 1)  # a single count must be given as a running total
    with torch.no_grad():  # it has no backward pass
        return torch_npu.npu_grouped_matmul(
            [x.contiguous()], [weight], group_list=groups.long(), split_item=2, group_type=0, group_list_type=kind
        )[0]


def _read_grouped_matmul(
    input: list[Tensor],
    weight: list[Tensor],
    *,
    bias: Any = None,
    scale: Any = None,
    antiquant_scale: Any = None,
    antiquant_offset: Any = None,
    per_token_scale: Any = None,
    group_list: Any = None,
    split_item: int = 0,
    group_list_type: int | None = 0,
    tuning_config: Any = None,  # it only chooses the tiles
    output_dtype: Any = None,
    x_dtype: Any = None,
    weight_dtype: Any = None,
    scale_dtype: Any = None,
    per_token_scale_dtype: Any = None,
    **others: Any,
) -> Reading:
    """Read a call as the catalogue's grouped_matmul if it has no scales and no bias, and else as a mode."""
    only_at_defaults(others)
    lists = input, weight, bias, scale, antiquant_scale, antiquant_offset, per_token_scale
    only_if(all(len(each or ()) < 2 for each in lists) and split_item in (2, 3), "lists of several tensors")
    only_if(isinstance(group_list, Tensor) and group_list_type in (None, 0, 1), "a group_list of pairs, or no tensor")
    x, w, bias, scale, antiquant_scale, offset, of_x = (each[0] if each else None for each in lists)
    assert x is not None and w is not None
    total = len(x) if group_list.is_meta else int(group_list.cpu().sum() if group_list_type else group_list.cpu()[-1])
    used, result = itemgetter(slice(total)), named(output_dtype, x.dtype)
    only_if(x.dim() == 2 and w.dim() == 3 and 0 <= total <= len(x), "groups that do not fit")
    ending: dict[str, Any] = {"outputs": [Output(0, used)], "notes": undefined(len(x) - total, "after the last group")}
    kinds = products.element_of(x, x_dtype), products.element_of(w, weight_dtype)
    operands, width, columns = products.operands(x, kinds[0], w, kinds[1], total)
    only_if(scale is None or antiquant_scale is None, "both scale and antiquant_scale")
    of_weight = antiquant_scale if scale is None else scale
    is_mx, size, scales = products.is_mx(of_x, per_token_scale_dtype), 0, [Operand(None)] * 4
    only_if(offset is None or (kinds[0] == "float" and antiquant_scale is not None), "such an antiquant_offset")
    if of_weight is None:
        is_float = kinds[0] == "float" and x.dtype is w.dtype and result == named(x.dtype)
        only_if(of_x is None and (is_float or (kinds == ("int8", "int8") and result == "int32")), "no scale")
        only_if(bias is None or bias.is_floating_point() == is_float, "such a bias")
        if is_float and bias is None:
            options = {"groups_are": "counts" if group_list_type else "ends"}
            return Reading("grouped_matmul", [Operand(x, used), w, group_list], options, **ending)
    elif kinds[0] == "float":
        is_weight_only = kinds[1] in ("int8", "int4") and scale is None and of_x is None
        only_if(is_weight_only and of_weight.dtype is x.dtype and result == named(x.dtype), "such a quantised weight")
        size = width // (of_weight.shape[1] if of_weight.dim() == 3 else 1)
        scales[1::2] = (Operand(t, lambda t: t.reshape(len(t), -1, columns).mT) for t in (of_weight, offset))
    elif is_mx:
        only_if(
            kinds in products.PAIRS[True] and products.is_mx(of_weight, scale_dtype or torch.float8_e8m0fnu),
            "such MX operands",
        )
        size, powers = products.MX_BLOCK, partial(products.powers, width=width)
        scales[:2] = Operand(of_x, lambda t: powers(t)[:total]), Operand(of_weight, partial(powers, by_column=True))
    else:
        only_if(kinds in products.PAIRS[False] and scale is not None, f"{kinds[0]} times {kinds[1]}")
        only_if(not products.is_mx(scale, scale_dtype) and result in DTYPES, f"such a scale, or a result of {result}")
        is_packed = not scale.is_floating_point()
        only_if(
            bias is None or not (is_packed and bias.is_floating_point()), "a floating-point bias with a packed scale"
        )
        only_if(of_x is None or of_x.shape == x.shape[:1], "a per_token_scale of another shape")
        scales[:3] = (
            Operand(of_x, lambda t: t[:total, None]),
            *products.by_channel(scale, (len(w), columns), is_packed=is_packed),
        )
    counts = Operand(group_list, lambda t: t if group_list_type else t.diff(prepend=t.new_zeros(1)))
    inputs = [*operands, *scales, Operand(bias), counts, products.result_of(result)]
    return Reading(
        products.SCALED_MATMUL.name, inputs, {"nibbles": "e2m1" if is_mx else "int4", "group_size": size}, **ending
    )


@torch.no_grad()
def _emulate_grouped_matmul(core: Core, x: Tensor, weight: Tensor, groups: Tensor, groups_are: str) -> Tensor:
    ends = groups.cumsum(0) if groups_are == "counts" else groups
    return torch.cat(
        [cube.matmul(core, *pair) for pair in zip(x.tensor_split(ends[:-1].tolist()), weight, strict=True)]
    )


@torch.no_grad()
def npu_grouped_matmul(core: Core, x: Sequence[Tensor], weight: Sequence[Tensor], **given: Any) -> list[Tensor]:
    reading = _read_grouped_matmul([*x], [*weight], **given)
    expect(
        given.get("group_type") == 0 and given["group_list"].dtype is torch.int64,
        "it needs group_type 0, and int64 groups",
    )
    y = torch.zeros(
        len(x[0]), shapes_of(reading)[0][1], dtype=getattr(torch, named(given.get("output_dtype"), x[0].dtype))
    )
    return [*stand_in_by(core, reading, [y], grouped_matmul=_emulate_grouped_matmul)]


def _launch_unpermute(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_moe_token_unpermute(rows, places.int(), weights)


def _read_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Any = None,
) -> Reading:
    only_if(probs is not None and not padded_mode, "no probs")
    return Reading("moe_unpermute", [permuted_tokens, sorted_indices, probs])


def _emulate_unpermute(core: Core, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Add up each token's weighted rows. Each product is rounded first, as in the vendor's reference."""
    own = core.load(rows)[places.long()].unflatten(0, weights.shape)
    return core.store(core.rounded(own * core.load(weights)[..., None], rows.dtype).sum(1), rows.dtype)


def npu_moe_token_unpermute(
    core: Core, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None
) -> Tensor:
    weights = permuted_tokens.new_ones(len(sorted_indices), 1) if probs is None else probs
    return _emulate_unpermute(core, permuted_tokens, sorted_indices, weights)


RECORDS = [
    Fused(
        "npu_moe_gating_top_k",
        "moe_gating",
        limits=Limits(families=A2, one_dtype=True, rules=_gating_rules),
        launch=_launch_gating,
        read=_read_gating,
        stand_in=npu_moe_gating_top_k,
        survey={"scores": "sigmoid"},  # it does not renormalise a softmax
    ),
    Fused(
        "npu_moe_init_routing_v2",
        "moe_permute",
        limits=Limits(families=(*A2, "950")),
        launch=_launch_permute,
        read=_read_permute,
        modes=(ROUTED, ROUTED_AND_QUANTISED),
        stand_in=npu_moe_init_routing_v2,
    ),
    Fused(
        "npu_grouped_matmul",
        "grouped_matmul",
        limits=Limits(families=(*A2, "950"), one_dtype=True, rules=_grouped_matmul_rules),
        launch=_launch_grouped_matmul,
        read=_read_grouped_matmul,
        modes=(products.SCALED_MATMUL,),
        emulate=_emulate_grouped_matmul,
        stand_in=npu_grouped_matmul,
    ),
    Fused(
        "npu_moe_token_unpermute",
        "moe_unpermute",
        limits=Limits((torch.bfloat16,), families=A2, one_dtype=True),
        launch=_launch_unpermute,
        read=_read_unpermute,
        emulate=_emulate_unpermute,
        stand_in=npu_moe_token_unpermute,
    ),
]
