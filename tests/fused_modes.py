"""Calls of torch_npu's inference ops in the modes that servers use, each with what a kernel returns for it.

A builder draws plain numbers, computes the results from those, and only then packs them as the op wants them. So it
shares nothing with npu_kit's readers and references. With `fault`, it computes as a kernel with that fault would.
"""

import itertools
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

BF16, F16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2
E8M0, E2M1 = 293, 296  # torch_npu's codes
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass
class Call:
    op: str
    args: tuple
    kwargs: dict
    results: object


def given(**keywords):
    return {name: value for name, value in keywords.items() if value is not None}


def nibbles(codes):
    """Pack along the last axis, the first code lowest."""
    codes = codes.to(torch.uint8) & 15
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).contiguous()


def drawn(kind, *shape):
    """Return an operand's values, and its tensor. That is packed along its last axis, if at all."""
    if kind == "e2m1":
        codes = torch.randint(16, shape, dtype=torch.uint8)
        return torch.cat([FLOAT4, -FLOAT4])[codes.int()], nibbles(codes)
    if kind in ("int4", "int8"):
        values = torch.randint(*{"int4": (-8, 8), "int8": (-128, 128)}[kind], shape, dtype=torch.int8)
        return values, nibbles(values).view(torch.int32) if kind == "int4" else values
    values = torch.randn(shape).to(kind)
    return values, values


def mx_scales(*shape, width):
    """Return a factor for each element of a row, and the bytes that stand for them, in pairs."""
    exponents = torch.randint(-3, 3, (*shape, -(-width // 64), 2))
    return 2.0 ** exponents.flatten(-2).repeat_interleave(32, -1)[..., :width], (exponents + 127).to(torch.uint8)


def product(
    of_x="int8",
    of_weight=None,
    *,
    scales="token",
    result=BF16,
    bias=None,
    counts=None,
    ends=False,
    along="k",
    batch=(),
    size=(6, 128, 16),
    group=None,
    cuts=True,
    fault=None,
):
    """Build a call of npu_quant_matmul, or with `counts` of npu_grouped_matmul."""
    (m, k, n), experts, of_weight = size, len(counts or [0]), of_weight or of_x
    x, x1 = drawn(of_x, *batch, m, k)
    w, x2 = drawn(of_weight, experts, n, k) if along == "k" else drawn(of_weight, experts, k, n)
    w, x2 = (w, x2.mT) if along == "k" else (w.mT, x2)
    x, of_rows, of_columns, more = x.float(), torch.ones(m), torch.ones(experts, n), {}
    scale = token_scale = None
    if scales == "mx":
        (x_factors, token_scale), (w_factors, scale) = mx_scales(m, width=k), mx_scales(experts, n, width=k)
        x, w, scale = x * x_factors, w.float() * w_factors.roll(32 * (fault == "block"), -1), scale.transpose(1, 2)
    elif scales == "weight":
        factors, offsets = (torch.rand(experts, n, k // (group or k)) + 0.5) / 50, torch.randint(-3, 4, (experts, n, 1))
        factors, offsets = factors.to(result), offsets.expand(factors.shape).to(result)
        w = w.to(result) + offsets[..., :1] * (-1 if fault == "offset" else 1)
        w = w * factors.repeat_interleave(group or k, -1)
        more = {"antiquant_scale": factors, "antiquant_offset": offsets}
        more = {name: [t.mT.contiguous() if group else t[..., 0]] for name, t in more.items()}
    elif scales:
        scale = of_columns = (torch.rand(experts, n) + 0.5) / (300 if of_x == "int8" else 3)
        if scales == "token":
            token_scale = of_rows = (torch.rand(m) + 0.5) / 9
        elif cuts and (scales == "int64" or (result is F16 and not counts)):
            of_columns = (scale.view(torch.int32) >> 13 << 13).view(torch.float32)
        scale = scale.view(torch.int32).long() + 2**46 if scales == "int64" else scale
        of_columns = torch.ones(experts, n) if result is torch.int32 else of_columns
    shift = (
        torch.zeros(experts, n)
        if bias is None
        else (torch.randn(experts, n) * (3 if bias.is_floating_point else 9000)).to(bias)
    )
    y, start = torch.full((*batch, m, n), float("nan")), 0
    for expert, count in enumerate(counts or [m]):
        rows, own = slice(start, start + count), 0 if fault == "expert" else expert
        sums = x[..., rows, : k - (fault == "tail")] @ w[own].float()[:, : k - (fault == "tail")].T
        is_early = (bias is torch.int32) != (fault == "bias")
        sums = (sums + shift[expert] * is_early) * of_rows[rows, None] * of_columns[expert]
        y[..., rows, :], start = sums + shift[expert] * (not is_early), start + count
    y = (y * (1.01 if fault == "scale" else 1)).to(result)

    is_mx, float4 = scales == "mx" or None, [E2M1 if kind == "e2m1" else None for kind in (of_x, of_weight)]
    if not counts:
        more = given(pertoken_scale=token_scale, bias=None if bias is None else shift[0], output_dtype=result)
        more |= given(x1_dtype=float4[0], x2_dtype=float4[1], group_sizes=is_mx and [1, 1, 32])
        more |= given(scale_dtype=is_mx and E8M0, pertoken_scale_dtype=is_mx and E8M0)
        return Call("npu_quant_matmul", (x1, x2[0], scale[0]), more, y)
    lists = given(scale=scale, per_token_scale=token_scale, bias=None if bias is None else shift)
    more |= {name: [t] for name, t in lists.items()} | given(x_dtype=float4[0], weight_dtype=float4[1])
    more |= given(scale_dtype=is_mx and E8M0, per_token_scale_dtype=is_mx and torch.float8_e8m0fnu)
    groups = torch.tensor(counts).cumsum(0) if ends else torch.tensor(counts)
    more |= {"group_list": groups, "group_list_type": int(not ends), "split_item": 2, "group_type": 0}
    return Call("npu_grouped_matmul", (), {"x": [x1], "weight": [x2], "output_dtype": result, **more}, [y])


def laid_out(sequences, layout, padding=0):
    """Lay out sequences of (tokens, heads, width). What belongs to none of them is NaN, or 99 in int8."""
    fill = float("nan") if sequences[0].is_floating_point() else 99
    if "T" in layout:
        x = F.pad(torch.cat(sequences), (0, 0, 0, 0, 0, padding), value=fill)
        return x if layout == "TND" else x.transpose(0, 1).contiguous()
    x = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=fill)
    return x.flatten(2) if layout == "BSH" else x.permute([*map("BSND".index, layout)]).contiguous()


def cached(sequences, table, size, form):
    """Write sequences into the blocks that the table gives them."""
    _, heads, width = sequences[0].shape
    cache = torch.full((table.numel(), size, heads, width), 99 if sequences[0].dtype is torch.int8 else float("nan"))
    cache = cache.to(sequences[0].dtype)
    for blocks, x in zip(table, sequences, strict=True):
        for block, part in zip(blocks, x.split(size), strict=False):
            cache[block, : len(part)] = part
    if form == "NZ":
        return cache.unflatten(3, (-1, 32 // cache.itemsize)).permute(0, 2, 3, 1, 4).contiguous()
    return cache.flatten(2) if form == "BSH" else cache.transpose(1, 2).contiguous()


def attention(
    layout="TND",
    queries=(3, 1, 6),
    keys=(3, 20, 37),
    *,
    heads=(4, 2),
    widths=(32, 32),
    sparse=0,
    window=None,
    cache=None,
    block=16,
    rope=0,
    int8=None,
    masked=False,
    lse=False,
    out=False,
    padding=0,
    lengths=None,
    dtype=BF16,
    fault=None,
):
    """Build a call of npu_fused_infer_attention_score."""
    own, of_output, width = layout.split("_")[0], layout.split("_")[-1], widths[0]
    q = [torch.randn(n, heads[0], width + rope).to(dtype) for n in queries]
    k, v = ([torch.randn(n, heads[1], d).to(dtype) for n in keys] for d in (width + rope, widths[1]))
    stored_k, stored_v, scale, more = [x[..., :width] for x in k], v, (width + rope) ** -0.5, {}
    if int8:
        factors = ((torch.rand(2, heads[1], 1, width) + 0.5) / 64).to(dtype)
        stored_k, stored_v = ([drawn("int8", *x.shape)[1] for x in each] for each in (k, v))
        used = factors.flip(0) if fault == "swapped" else factors
        k, v = ([x * used[at, :, 0] for x in each] for at, each in enumerate((stored_k, stored_v)))
        apart = {"key_antiquant_scale": factors[0], "value_antiquant_scale": factors[1], "inner_precise": 1}
        more = apart if int8 == "apart" else {"antiquant_scale": factors}
    room = -(-max(keys) // block) * block
    mask = torch.rand(len(keys), 1, max(queries), room) < 0.4 * masked
    mask[..., 0] = False
    ys, lses = [], []
    for at, (a, b, c) in enumerate(zip(q, k, v, strict=True)):
        b, c = (x.float().repeat_interleave(heads[0] // heads[1], 1) for x in (b, c))
        used = width if fault == "rope" else None
        scores = torch.einsum("qnd,knd->nqk", a.float()[..., :used], b[..., :used]) * scale
        diagonal = len(b) - len(a) if sparse > 2 and fault != "top left" else 0
        seen = ~mask[at, 0, : len(a), : len(b)] | (fault == "mask")
        seen = seen.tril(diagonal) if sparse > 1 else seen
        seen = seen.triu(diagonal - window - (fault == "window")) if window else seen
        seen[:, -1:] &= fault != "tail" or len(b) == 1
        scores = scores.masked_fill(~seen, -float("inf"))
        top = scores.amax(-1, keepdim=True) if len(b) else scores.new_zeros(heads[0], len(a), 1)
        powers = (scores - top).exp()
        total = powers.sum(-1, keepdim=True)
        ys.append((powers.to(dtype).float() @ c.transpose(0, 1) / total.clamp_min(1)).transpose(0, 1).to(dtype))
        lses.append((top + total.log() + 0.1 * (fault == "lse")).transpose(0, 1))
    y = laid_out(ys, of_output, padding)
    sums = laid_out(lses, "TND" if "T" in own else "BNSD", padding) if lse else torch.zeros(0)

    as_given = (lambda x: [*itertools.accumulate(x)]) if "T" in own else list
    placed, more["actual_seq_lengths_kv"] = partial(laid_out, layout=own), as_given(keys)
    if cache:
        table = torch.randperm(len(keys) * room // block, dtype=torch.int32).view(len(keys), -1)
        placed = partial(cached, table=table, size=block, form=cache)
        more |= {"block_table": table, "block_size": block, "actual_seq_lengths_kv": lengths or list(keys)}
    if rope:
        more["query_rope"] = laid_out([x[..., width:] for x in q], own, padding)
        more["key_rope"] = placed([x[..., width:] for x in k])
    more |= given(atten_mask=mask if masked else torch.ones(2048, 2048, dtype=torch.int8).triu(1) if sparse else None)
    more |= {"pre_tokens": window, "next_tokens": 0} if window else {}
    more |= {"actual_seq_lengths": as_given(queries), "num_heads": heads[0], "num_key_value_heads": heads[1]}
    more |= {"input_layout": layout, "scale": scale, "sparse_mode": sparse, "softmax_lse_flag": lse}
    more |= {"antiquant_mode": 0, "antiquant_scale": more.get("antiquant_scale")}
    if out:
        blanks = [torch.zeros_like(y), torch.zeros_like(sums) if lse else torch.zeros(1, dtype=dtype)]
        more |= {"workspace": torch.zeros(64, dtype=torch.uint8), "out": blanks}
    args = laid_out([x[..., :width] for x in q], own, padding), placed(stored_k), placed(stored_v)
    return Call(
        "npu_fused_infer_attention_score" + ".out" * out, args, more, (y, more["out"][1] if out and not lse else sums)
    )


def training_attention(*, fault=None):
    """Build a call of npu_fusion_attention whose lengths end in zeros, and leave some tokens out."""
    call = attention("TND", (4, 5), (4, 5), heads=(2, 2), sparse=3, padding=3, fault=fault)
    q, k, v = (F.pad(x.nan_to_num(), (0, 0, 0, 0, 0, 12 - len(x))) for x in call.args)
    more = {"atten_mask": call.kwargs["atten_mask"].bool(), "sparse_mode": 3, "scale": call.kwargs["scale"]}
    more |= {"actual_seq_qlen": [4, 9, 0, 0], "actual_seq_kvlen": [4, 9, 0, 0]}
    statistics = torch.zeros(12, 2, 8)
    return Call(
        "npu_fusion_attention",
        (q, k, v, 2, "TND"),
        more,
        (call.results[0], statistics, statistics, q[:0, 0, 0], 0, 0, 0),
    )


def by_rows(x, kind, fault):
    """Quantise each row as the documented kernel does: by the reciprocal of its scale."""
    largest = {torch.int8: 127, torch.quint4x2: 7, E4M3: 448, E5M2: 57344}[kind]
    top = x.float().amax(-1) if fault == "signed" else x.float().abs().amax(-1)
    y = (x.float() * (largest / top)[..., None]).nan_to_num(0).clamp(-largest, largest)
    if kind in (E4M3, E5M2):
        return y.to(kind), top / largest
    y = (y.trunc() if fault == "trunc" else y.round()).to(torch.int8)
    return y if kind is torch.int8 else nibbles(y).view(torch.int32), top / largest


def row_quant(kind, *, smooth=False, size=(2, 3, 64), fault=None):
    x, more = torch.randn(size).to(BF16), {}
    x[0, 0] = 0  # as a padding token is
    wide = x.float()
    if smooth:
        more = {"smooth_scales": (torch.rand(2, size[-1]) + 0.5).to(BF16), "group_index": torch.tensor([3, 6]).int()}
        wide = wide * more["smooth_scales"][: 1 if fault == "expert" else 2, None].float()
    return Call("npu_dynamic_quant", (x,), {"dst_type": kind, **more}, by_rows(wide, kind, fault))


def by_blocks(x, kind, rounding="rint", scale_alg=0, fault=None):
    blocks, largest = x.double().unflatten(-1, (-1, 32)), {E2M1: 6, E4M3: 448, E5M2: 57344}[kind]
    top = blocks.abs().amax(-1, keepdim=True)
    exponents = (top / largest).log2().ceil() if scale_alg else top.log2().floor() - (largest.bit_length() - 1)
    exponents += fault == "exponent"
    y = (blocks / 2**exponents).flatten(-2).clamp(-largest, largest)
    if kind == E2M1:
        below, above = (
            torch.bucketize(y.abs(), FLOAT4.double(), right=True) - 1,
            torch.bucketize(y.abs(), FLOAT4.double()),
        )
        lean = 2 * y.abs() - FLOAT4[below] - FLOAT4[above]
        is_up = {"rint": (lean > 0) | ((lean == 0) & (below % 2 == 1)), "round": lean >= 0, "floor": y < 0}[rounding]
        y = nibbles(torch.where(is_up, above, below) + 8 * (y < 0))
    scales = F.pad((exponents[..., 0] + 127).to(torch.uint8), (0, blocks.shape[-2] % 2))
    return y if kind == E2M1 else y.to(kind), scales.unflatten(-1, (-1, 2))


def mx_quant(kind, *, size=(16, 96), fault=None, **mode):
    x = torch.randn(size).to(BF16)
    used = {} if fault == "mode" else mode
    results = by_blocks(x, kind, used.get("round_mode", "rint"), used.get("scale_alg"), fault)
    return Call("npu_dynamic_mx_quant", (x,), {"dst_type": kind, **mode}, results)


def routing(
    *, dtype=BF16, active=(0, 8), scale=None, quant_mode=-1, order=False, counts=1, size=(15, 2, 96), fault=None, **more
):
    """Build a call of npu_moe_init_routing_v2 with 8 experts. What the op leaves undefined is filled with 77."""
    (tokens, k, width), (first, last) = size, active
    x, experts = torch.randn(tokens, width).to(dtype), torch.rand(tokens, 8).argsort(-1)[:, :k].int()
    choices = list(enumerate(experts.flatten().tolist()))
    kept = [
        (at, e)
        for expert in range(first, last)
        for at, e in choices[:: -1 if fault == "unstable" else 1]
        if e == expert
    ]
    source, places = [at // k for at, _ in kept], torch.full((tokens * k,), 77 if order else -1, dtype=torch.int32)
    for row, (at, _) in enumerate(kept):
        places[row if order else at] = at if order else row
    each = torch.tensor([sum(e == expert for _, e in kept) for expert in range(first, last)])
    each = each.cumsum(0) if (counts == 0) != (fault == "counts") else each
    rows, scales = x[source], torch.zeros(len(kept))
    if scale in ("token", "mx"):
        more["scale"] = torch.rand(tokens) if scale == "token" else mx_scales(tokens, width=width)[1]
        scales = more["scale"][source].roll(int(fault == "scales"), 0)
        more["scale"] = more["scale"].view(torch.float8_e8m0fnu) if scale == "mx" else more["scale"]
    elif scale == "smooth":
        more["scale"] = torch.rand(last - first, width) + 0.5
        rows = rows.float() * more["scale"][[(e - first) * (fault != "expert") for _, e in kept]]
    if quant_mode == 1:
        rows, scales = by_rows(rows, torch.int8, fault)
    elif quant_mode == 3:
        rows, scales = by_blocks(rows, E4M3, fault=fault)
        scales = scales.flatten(1).view(torch.float8_e8m0fnu)
    if fault == "bit":
        rows.view(torch.uint8)[-1, 0] ^= 1
    rows, scales = (
        F.pad(
            t.view(torch.uint8),
            (0, 0) * (t.dim() - 1) + (0, (tokens * k - len(t)) * (t.itemsize if t.dim() == 1 else 1)),
            value=77,
        ).view(t.dtype)
        for t in (rows, scales)
    )
    more |= {"active_expert_range": list(active), "expert_num": 8, "quant_mode": quant_mode, "row_idx_type": int(order)}
    more |= {} if counts is None else {"expert_tokens_num_type": counts, "expert_tokens_num_flag": True}
    return Call(
        "npu_moe_init_routing_v2", (x, experts), {"active_num": tokens * k} | more, (rows, places, each, scales)
    )


def gating(*, fault=None):
    x = torch.randn(6, 16)
    scores = x.softmax(-1)
    weights, experts = scores.topk(2)
    results = weights / (weights.sum(-1, keepdim=True) if fault else 1), experts.int(), scores
    return Call("npu_moe_gating_top_k", (x, 2), {"k_group": 1, "group_count": 1, "group_select_mode": 1}, results)


def mode(judged_as, build, faults, *args, **keywords):
    return judged_as, partial(build, *args, **keywords), faults.split(", ")


GROUPS, DECODE = [2, 0, 3, 1], (1, 1, 1)
# By name: the op that judges it, its builder, and the faults that are tried.
MODES = {
    "a scale for each token of a sample": mode("quant_matmul", product, "scale", batch=(2,), bias=BF16),
    "int32 bias": mode("scaled_matmul", product, "bias", bias=torch.int32),
    "static bfloat16": mode("scaled_matmul", product, "bias, tail", scales="static", bias=torch.int32),
    "static float16": mode("scaled_matmul", product, "scale", scales="static", result=F16),
    "static, uncut": mode("scaled_matmul", product, "scale", scales="static", result=F16, cuts=False),
    "static int64": mode("scaled_matmul", product, "bias, scale", scales="int64", result=F16, bias=torch.int32),
    "int32 result": mode("scaled_matmul", product, "tail", scales="static", result=torch.int32),
    "int4 along K": mode("scaled_matmul", product, "tail", "int4", result=F16),
    "int4 along N": mode("scaled_matmul", product, "scale", "int4", result=F16, along="n"),
    "float8": mode("scaled_matmul", product, "bias", E4M3, E5M2, bias=torch.float32),
    "MX float8": mode("scaled_matmul", product, "block", E4M3, scales="mx", bias=torch.float32, size=(6, 96, 16)),
    "MX float4": mode("scaled_matmul", product, "block, tail", "e2m1", scales="mx"),
    "MX float8 by float4": mode("scaled_matmul", product, "block", E4M3, "e2m1", scales="mx"),
    "grouped, with output_dtype and spare rows": mode(
        "grouped_matmul", product, "expert", BF16, scales=None, counts=[2, 0, 3]
    ),
    "grouped, with a bias": mode(
        "scaled_matmul", product, "expert", BF16, scales=None, counts=GROUPS, bias=torch.float32
    ),
    "grouped int8": mode("scaled_matmul", product, "expert, bias", counts=[1, 0, 3], bias=torch.int32, ends=True),
    "grouped static": mode("scaled_matmul", product, "scale", scales="static", counts=GROUPS, result=F16),
    "grouped int32 result": mode("scaled_matmul", product, "tail", scales=None, counts=GROUPS, result=torch.int32),
    "grouped int8 weight": mode("scaled_matmul", product, "offset", BF16, "int8", scales="weight", counts=GROUPS),
    "grouped int4 weight": mode(
        "scaled_matmul", product, "offset", F16, "int4", scales="weight", result=F16, counts=GROUPS, along="n", group=32
    ),
    "grouped MX float8": mode("scaled_matmul", product, "block", E4M3, scales="mx", counts=[2, 0, 3]),
    "grouped MX float4": mode("scaled_matmul", product, "expert", "e2m1", scales="mx", counts=GROUPS),
    "decode, with one length": mode(
        "paged_attention", attention, "tail", "BNSD", DECODE, (9, 9, 9), cache="BSH", lengths=[9]
    ),
    "decode, with spare lengths": mode(
        "paged_attention", attention, "tail", "BSH", (1, 1), (5, 20), cache="BSH", lengths=[5, 20, 7]
    ),
    "TND": mode("packed_attention", attention, "tail", out=True),
    "TND, causal": mode("packed_attention", attention, "top left", sparse=3, dtype=F16),
    "TND, with lse": mode("packed_attention_with_lse", attention, "lse, top left", sparse=3, lse=True, widths=(48, 32)),
    "TND, paged": mode("packed_attention", attention, "top left, tail", sparse=3, cache="BSH", out=True, padding=2),
    "TND, with a window": mode("packed_attention", attention, "window", sparse=4, window=4, cache="BNSD"),
    "TND, with rope": mode("packed_attention_with_lse", attention, "rope", sparse=3, rope=16, lse=True),
    "TND, a sequence without keys": mode(
        "packed_attention_with_lse", attention, "lse", keys=(5, 0, 20), cache="BSH", lse=True, out=True
    ),
    "NTD_TND": mode("packed_attention", attention, "top left", "NTD_TND", sparse=3),
    "BNSD_BSND, from the top left": mode("packed_attention", attention, "tail", "BNSD_BSND", keys=(3, 1, 6), sparse=2),
    "BSH, with a mask": mode("packed_attention", attention, "mask", "BSH", masked=True, sparse=1),
    "BSND, paged, with rope and a mask": mode(
        "packed_attention_with_lse",
        attention,
        "mask, rope",
        "BSND",
        (2, 2, 2),
        heads=(4, 1),
        rope=16,
        cache="BNSD",
        masked=True,
        lse=True,
        out=True,
    ),
    "BNSD_NBSD, with rope": mode(
        "packed_attention", attention, "rope", "BNSD_NBSD", DECODE, heads=(4, 1), rope=16, cache="NZ"
    ),
    "int8 cache": mode(
        "packed_attention",
        attention,
        "swapped, tail",
        "BNSD",
        DECODE,
        cache="NZ",
        int8="apart",
        block=32,
        widths=(64, 64),
    ),
    "int8 cache, with one scale tensor": mode(
        "packed_attention", attention, "swapped", "BSND", DECODE, int8="joined", dtype=F16
    ),
    "training attention, with padded lengths": mode("varlen_attention", training_attention, "tail"),
    "rows to e4m3": mode("row_quant", row_quant, "signed", E4M3),
    "rows to e5m2": mode("row_quant", row_quant, "signed", E5M2),
    "rows to int4": mode("row_quant", row_quant, "trunc", torch.quint4x2),
    "smoothed rows": mode("row_quant", row_quant, "expert", torch.int8, smooth=True),
    "MX by torch's dtype": mode("mx_quant", mx_quant, "exponent", E4M3),
    "MX, ties away": mode("rounded_mx_quant", mx_quant, "mode", E2M1, round_mode="round"),
    "MX, down": mode("rounded_mx_quant", mx_quant, "mode", E2M1, round_mode="floor"),
    "MX, scale rounded up": mode("rounded_mx_quant", mx_quant, "mode", E4M3, scale_alg=1, size=(64, 96)),
    "routing of all rows": mode("moe_permute", routing, "unstable"),
    "routing, with active_num=0": mode("moe_permute", routing, "counts", counts=0, active_num=0),
    "routing to some experts": mode("routed_rows", routing, "unstable, counts, bit", active=(2, 6)),
    "routing without counts": mode("routed_rows", routing, "unstable", counts=None, dtype=F16),
    "routing with scales": mode("routed_rows", routing, "scales", active=(2, 6), scale="token", order=True, counts=0),
    "routing with MX scales": mode("routed_rows", routing, "scales, bit", dtype=E4M3, scale="mx", x_dtype=E4M3),
    "routing to int8": mode(
        "routed_quantised_rows", routing, "trunc, expert", active=(2, 6), scale="smooth", quant_mode=1
    ),
    "routing to MX": mode("routed_quantised_rows", routing, "exponent", active=(0, 6), quant_mode=3),
    "gating with one group": mode("moe_gating", gating, "renormalised"),
}


def built(name, **changes):
    torch.manual_seed(changes.pop("seed", 0))
    return MODES[name][1](**changes)


def run(call, device="cpu"):
    """Make the call through `torch.ops.npu`, with its tensors on `device`."""
    packet, _, overload = call.op.partition(".")
    op = getattr(torch.ops.npu, packet)
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), (call.args, call.kwargs))
    return partial(getattr(op, overload) if overload else op, *args, **kwargs)
