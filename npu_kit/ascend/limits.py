"""Which kernels Ascend has for each op, and the calls that they are documented to take."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from npu_kit.ascend.chips import Chip
from npu_kit.ascend.formats import BASE_OF, FRACTAL_NZ
from npu_kit.cases.case import Case
from npu_kit.core.records import Call
from npu_kit.dtypes import DTYPES, dtype_name
from npu_kit.errors import Unsupported

FUSED = {
    **{op: f"npu_{op}" for op in ("gelu", "fast_gelu", "silu", "mish", "swiglu", "geglu", "lstm_cell", "linear")},
    **{op: f"npu_{op}" for op in ("rms_norm", "add_rms_norm", "dynamic_quant")},
    "rotary": "npu_rotary_mul",
    "attention": "npu_fusion_attention",
    **{op: f"npu_{op}" for op in ("quant_matmul", "grouped_matmul", "dequant_swiglu_quant")},
    "weight_quant_matmul": "npu_weight_quant_batchmatmul",
    "mx_quant": "npu_dynamic_mx_quant",
    "group_quant": "npu_dynamic_quant__groups",
    "moe_gating": "npu_moe_gating_top_k",
    "moe_permute": "npu_moe_init_routing_v2",
    "moe_unpermute": "npu_moe_token_unpermute",
    "paged_attention": "npu_fused_infer_attention_score",
    "varlen_attention": "npu_fusion_attention__tnd",
    "adamw": "npu_apply_adam_w",
}
_NO_BFLOAT16 = (torch.float16, torch.float32)
_HALVES = (torch.float16, torch.bfloat16)
_A2 = ("a2", "a3")  # an A3 is taken to run the A2's kernels


@dataclass(frozen=True)
class Limits:
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32)
    ranks: range = range(17)
    families: tuple[str, ...] = ()  # empty: any
    aclop: bool = False
    takes_empty: bool = True
    takes_strided: bool = True
    one_dtype: bool = False
    rule: Callable[[Call, Chip, bool], str | None] = lambda call, chip, jit_compile: None

    def missing(self, chip: Chip, dtype: torch.dtype) -> str | None:
        """Why there is no such kernel for this chip and dtype, whatever the shapes."""
        if self.aclop and not chip.has_aclop:
            return f"is an aclop kernel, and the {chip.family} has none"
        if self.families and chip.family not in (*self.families, "unknown"):
            return f"is listed for {', '.join(self.families)}, not for the {chip.family}"
        if dtype not in self.dtypes:
            return f"takes {' or '.join(map(dtype_name, self.dtypes))}, not {dtype_name(dtype)}"
        return None

    def broken(self, case: Case, call: Call, chip: Chip, jit_compile: bool) -> str | None:
        x = call.inputs[0]
        if reason := self.missing(chip, x.dtype if x.dtype in DTYPES.values() else call.dtype):
            return reason
        if x.dim() not in self.ranks:
            ranks = " to ".join(map(str, sorted({self.ranks[0], self.ranks[-1]})))
            return f"takes rank {ranks}, not {x.dim()}"
        if not self.takes_empty and not x.numel():
            return "takes no empty tensor"
        if not self.takes_strided and (case.is_strided or not x.is_contiguous()):
            return "takes no strided input"
        if self.one_dtype and any(t.dtype != x.dtype for t in call.inputs if t is not None and t.is_floating_point()):
            return "needs all its inputs in one dtype"
        return self.rule(call, chip, jit_compile)


def _first(*rules: tuple[object, str]) -> str | None:
    return next((reason for is_broken, reason in rules if is_broken), None)


def _holds(is_excluded: Callable[[torch.Tensor], torch.Tensor], *tensors: torch.Tensor | None) -> bool:
    return any(is_excluded(x).any() for x in tensors if x is not None and not x.is_meta)


def _lstm_cell(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    b_ih, b_hh = call.inputs[5:]
    return _first(
        (b_ih is None and b_hh is not None, "silently ignores b_hh when there is no b_ih"),
        (b_ih is not None and b_hh is None, "cannot take b_ih without b_hh"),
    )


def _rms_norm(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    x, gamma = call.inputs
    dtypes = (x.dtype, torch.float32) if chip.family in _A2 else (x.dtype,)
    return _first(
        (gamma is not None and gamma.dtype not in dtypes, "needs the weight in x's dtype, or in float32 on a2 and a3"),
        (chip.family == "310p" and x.shape[-1] * x.element_size() < 32, "needs rows of at least 32 bytes on the 310p"),
        (chip.family == "310p" and _holds(lambda t: ~t.isfinite(), x, gamma), "takes no Inf or NaN on the 310p"),
    )


def _rotary(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    """The manual allows the layouts BNSD, BSND and SBND. S is taken as the tables' longest axis."""
    x, cos, sin = call.inputs
    *outer, width = x.shape
    table = (*[1] * (x.dim() - cos.dim()), *cos.shape)
    shared = [length for length, own in zip(outer, table, strict=False) if own == 1]
    over_both = len(shared) >= len(outer) - 1
    half = call.options["mode"] == "half"
    varying = [length for length, own in zip(outer, table, strict=False) if own != 1]
    batch_and_heads = [*shared, *sorted(varying)[:-1]] if varying else sorted(shared)[:-1]
    return _first(
        (width >= 896, f"takes a width below 896, not {width}"),
        (cos.shape != sin.shape or table[-1] != width, "needs cos and sin of one shape, at full width"),
        (
            jit_compile and (not half or x.dim() != 4 or width != 128),
            "takes only mode=half, rank 4 and width 128 while jit_compile is on",
        ),
        (not over_both and table[0] == 1 < outer[0], "cannot broadcast cos and sin over the batch alone"),
        (half and max(batch_and_heads) >= 1000, "takes fewer than 1000 batches and 1000 heads"),
        (not half and not over_both, "needs cos and sin to broadcast over batch and heads when mode=interleave"),
        (
            not half and torch.Size(batch_and_heads).numel() >= 1000,
            "takes batch × heads below 1000 when mode=interleave",
        ),
        (
            call.grad_outputs and torch.Size(batch_and_heads).numel() > 1024,
            "has gradients for cos and sin only up to batch × heads of 1024. backward=False does without them",
        ),
        (_holds(lambda table: ~(table.abs() <= 1), cos, sin), "takes cos and sin within [-1, 1]"),
    )


def _attention(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    q, k, v, _ = call.inputs
    return _first(
        (not (q.numel() and k.numel()), "takes no empty batch or sequence"),
        (v.shape[3] > k.shape[3], "takes no v that is wider than k"),
        (max(q.shape[3], v.shape[3]) > 768, "takes a head width of at most 768"),
        (q.shape[1] > 256, f"takes at most 256 query heads, not {q.shape[1]}"),
    )


def _quant_matmul(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    x, weight, x_scale, *_ = call.inputs
    return _first(
        (x.dtype is not torch.int8 or x_scale.shape[1] > 1, "is called here for int8 only, and without groups"),
        (max(weight.shape) > 65535, "takes axes of at most 65,535"),
    )


def _weight_quant(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    x, weight, scale, *_ = call.inputs
    return _first(
        (weight.dtype is not torch.int8, "is called here for int8 only: its int4 has a packing of its own"),
        (scale.shape[1] > 1 and call.options["group_size"] % 32, "takes groups that are a multiple of 32"),
        (max(*x.shape, len(weight)) > 65535, "takes axes of at most 65,535"),
    )


def _grouped(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    weight = call.inputs[1]
    return _first(
        (len(weight) > 1024, "takes at most 1,024 groups"),
        (max(weight.shape[1:]) > 65535, "takes axes of at most 65,535"),
    )


def _mx_quant(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    x, size = call.inputs[0], call.options["block_size"]
    return _first(
        (size % 32 or size > 1024, "takes blocks that are a multiple of 32, up to 1,024"),
        (x.dtype is torch.float32 and (size > 32 or x.shape[-1] < 32), "takes float32 only in whole blocks of 32"),
    )


def _group_quant(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    is_whole = call.inputs[0].shape[-1] % call.options["group_size"] == 0
    return _first((call.options["element"] != "int8" or not is_whole, "is called here for whole groups of int8 only"))


def _gating(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    return _first(
        (not 2 < call.inputs[0].shape[1] <= 2048, "takes 3 to 2,048 experts"),
        (
            call.options["renormalise"] != (call.options["scores"] == "sigmoid"),
            "always renormalises a sigmoid, and never a softmax",
        ),
    )


def _paged(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    (_, heads, width), (_, size, key_heads, _) = call.inputs[0].shape, call.inputs[1].shape
    return _first(
        (size % 16 or size > 512, "takes blocks that are a multiple of 16, up to 512"),
        (heads > 256 or heads > 64 * key_heads, "takes at most 256 heads, and 64 for each key head"),
        (width > 512, "takes a head width of at most 512"),
    )


def _packed(call: Call, chip: Chip, jit_compile: bool) -> str | None:
    q, k, v, starts = call.inputs
    return _first(
        (not q.numel(), "takes no empty batch"),
        (v.shape[2] > k.shape[2], "takes no v that is wider than k"),
        (q.shape[1] > 256 or q.shape[2] > 768, "takes at most 256 heads, of a width up to 768"),
        (len(starts) > 1025, "takes at most 1,024 sequences"),
    )


LIMITS = {  # by the name of a fused kernel, or of the op for torch's
    "glu": Limits(ranks=range(1, 9)),
    "lstm_cell": Limits(_NO_BFLOAT16, aclop=True, rule=_lstm_cell),
    "gru": Limits(aclop=True),
    "lstm": Limits(_NO_BFLOAT16, aclop=True),
    "npu_gelu": Limits(ranks=range(9)),
    "npu_silu": Limits(_NO_BFLOAT16, aclop=True),
    "npu_mish": Limits(_NO_BFLOAT16, aclop=True),
    "npu_swiglu": Limits(ranks=range(1, 9), families=_A2, takes_empty=False, takes_strided=False),
    "npu_lstm_cell": Limits(_NO_BFLOAT16, aclop=True),
    "npu_linear": Limits(_NO_BFLOAT16, ranks=range(2, 3), one_dtype=True),
    "npu_rms_norm": Limits(ranks=range(2, 9), rule=_rms_norm),
    "npu_add_rms_norm": Limits(ranks=range(1, 9), takes_empty=False, one_dtype=True),
    "npu_dynamic_quant": Limits(_HALVES, ranks=range(2, 17), families=_A2),
    "npu_rotary_mul": Limits(ranks=range(3, 5), rule=_rotary),
    "npu_fusion_attention": Limits(families=(*_A2, "950"), one_dtype=True, rule=_attention),
    "npu_quant_matmul": Limits(_HALVES, families=_A2, rule=_quant_matmul),
    "npu_weight_quant_batchmatmul": Limits(_HALVES, families=_A2, takes_empty=False, rule=_weight_quant),
    "npu_grouped_matmul": Limits(families=_A2, one_dtype=True, rule=_grouped),
    "npu_dynamic_mx_quant": Limits(ranks=range(1, 8), families=("950",), rule=_mx_quant),
    "npu_dynamic_quant__groups": Limits(_HALVES, families=_A2, rule=_group_quant),
    "npu_dequant_swiglu_quant": Limits(families=_A2),
    "npu_moe_gating_top_k": Limits(families=_A2, one_dtype=True, rule=_gating),
    "npu_moe_init_routing_v2": Limits(families=_A2),
    "npu_moe_token_unpermute": Limits((torch.bfloat16,), families=_A2, one_dtype=True),
    "npu_fused_infer_attention_score": Limits(_HALVES, families=_A2, one_dtype=True, rule=_paged),
    "npu_fusion_attention__tnd": Limits(families=(*_A2, "950"), one_dtype=True, rule=_packed),
    "npu_apply_adam_w": Limits(one_dtype=True),
}


def variants_of(op: str) -> list[str]:
    """torch's comes first, but for lstm_cell, where it only wraps the fused kernel."""
    if op not in FUSED:
        return ["torch"]
    return [FUSED[op], "torch"] if op == "lstm_cell" else ["torch", FUSED[op]]


def choose_kernel(case: Case, call: Call, chip: Chip, *, jit_compile: bool) -> str:
    """The fused kernel's name, or the op's for torch's kernel. Raises `Unsupported` outside that kernel's limits."""
    op, variants = call.op.name, variants_of(call.op.name)
    if (variant := case.variant or variants[0]) not in variants:
        raise Unsupported(f"Ascend has no variant {variant!r} of {op}; it has {' and '.join(variants)}.")
    name = op if variant == "torch" else variant
    if name in LIMITS and (reason := LIMITS[name].broken(case, call, chip, jit_compile)):
        raise Unsupported(f"Ascend's {name} {reason}.")
    return name


def require_dtype(dtype: torch.dtype, chip: Chip) -> None:
    if dtype is torch.bfloat16 and not chip.bfloat16:
        raise Unsupported(f"The {chip.family} has no bfloat16.")


def require_format(storage_format: int, rank: int) -> None:
    if storage_format in BASE_OF and storage_format != FRACTAL_NZ and rank > 4:
        raise Unsupported(f"Storage format {storage_format} holds at most 4 axes, not {rank}.")
