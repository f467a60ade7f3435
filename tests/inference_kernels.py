"""References as serving code writes them, each with a sound kernel that is written otherwise, and with faults.

A kernel takes `fault`, which is None or one of its family's.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FAMILIES = {}


@dataclass
class Family:
    kernel: Any
    references: tuple
    example: Any
    faults: list


def family(example, faults, *references):
    def register(kernel):
        FAMILIES[kernel.__name__] = Family(kernel, references, example, faults.split())
        return kernel

    return register


def int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def scales(*shape):
    return torch.rand(shape) * 0.01 + 0.005


def activations(*shape):
    return (torch.randn(shape) * torch.rand(*shape[:-1], 1).mul(4).exp()).to(BF16)


def toward_zero(x, dtype):
    y = x.to(dtype)
    return (y.view(torch.uint8) - (y.float().abs() > x.abs()).byte()).view(dtype)


@family(
    lambda: (int8(64, 4096), int8(4096, 64), scales(64), scales(64)),
    "axis half_sums drops_tail",
    lambda a, b, rows, columns: ((a.int() @ b.int()).float() * rows[:, None] * columns).to(BF16),
    lambda a, b, rows, columns: (a.float() @ b.float() * rows[:, None] * columns).to(BF16),
    lambda a, b, rows, columns: (torch._int_mm(a, b) * (rows[:, None] * columns)).to(BF16),
)
def w8a8(a, b, rows, columns, fault=None):
    parts = [x.long() @ y.long() for x, y in zip(a.split(64, 1), b.split(64), strict=True)]
    total = sum(parts[: -1 if fault == "drops_tail" else None])
    if fault == "half_sums":
        total = sum(part.to(BF16) for part in parts)
    return (total.float() * (columns[:, None] if fault == "axis" else columns) * rows[:, None]).to(BF16)


def blockwise(a, b, of_a, of_b):
    wide = of_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return ((a.float() * of_a.repeat_interleave(128, 1)) @ (b.float() * wide)).to(BF16)


@family(
    lambda: (torch.randn(16, 512).to(E4M3), torch.randn(512, 512).to(E4M3), scales(16, 4), scales(4, 4)),
    "block transposed",
    blockwise,
)
def fp8_blocks(a, b, of_a, of_b, fault=None):
    of_b, total = of_b.T if fault == "transposed" else of_b, 0
    for at in range(4):
        own = of_a[:, min(at, 2) if fault == "block" else at, None] * of_b[at].repeat_interleave(128)
        total = total + a.float().split(128, 1)[at] @ b.float().split(128)[at] * own
    return total.to(BF16)


def w4a16(x, packed, scale):
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return x @ ((nibbles.to(x.dtype) - 8) * scale.repeat_interleave(128, 1)).T


@family(
    lambda: (torch.randn(8, 1024).half(), torch.randint(256, (96, 512), dtype=torch.uint8), scales(96, 8).half()),
    "nibbles group zero_point",
    w4a16,
)
def weight_only(x, packed, scale, fault=None):
    low, high = (packed % 16, packed // 16)[:: -1 if fault == "nibbles" else 1]
    scale = (scale.roll(1, 1) if fault == "group" else scale).float().repeat_interleave(64, 1)
    zero = 7 if fault == "zero_point" else 8
    halves = (x[:, at::2].float() @ ((half.float() - zero) * scale).T for at, half in enumerate((low, high)))
    return sum(halves).to(x.dtype)


def per_token(x, dtype=E4M3):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / torch.finfo(dtype).max
    return (x.float() / scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype), scale


@family(lambda: (activations(32, 1024),), "truncates per_tensor unquantised twice", per_token)
def fp8_quantiser(x, fault=None):
    top = x.abs().amax(-1, keepdim=True).float()
    top = top.max().expand_as(top) if fault == "per_tensor" else top
    scaled = (x.float() * (448 / top)).clamp(-448, 448)
    scaled = scaled.to(E5M2).float() if fault == "twice" else scaled
    y = scaled if fault == "unquantised" else toward_zero(scaled, E4M3) if fault == "truncates" else scaled.to(E4M3)
    return y, top * (1 / 448)


@family(
    lambda: (activations(32, 1024),),
    "truncates unquantised twice",
    lambda x: (per_token(x)[0].float() * per_token(x)[1]).to(x.dtype),
)
def fake_fp8(x, fault=None):
    y, scale = fp8_quantiser(x, fault)
    return (y.float() * scale).to(x.dtype)


def mx_by_log(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    exponent = (torch.floor(torch.log2(blocks.abs().amax(-1).clamp(min=2.0**-127))) - 8).clamp(-127, 127)
    y = (blocks / torch.exp2(exponent)[..., None]).clamp(-448, 448).to(E4M3)
    return y.flatten(-2), (exponent + 127).to(torch.uint8)


def mx_by_frexp(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    exponent = torch.frexp(blocks.abs().amax(-1)).exponent - 9
    y = torch.ldexp(blocks, -exponent[..., None]).clamp(-448, 448).to(E4M3)
    return y.flatten(-2), (exponent + 127).to(torch.uint8)


def mx_by_bits(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    biased = ((blocks.abs().amax(-1).view(torch.int32) >> 23) - 8).to(torch.uint8)
    y = (blocks / biased.view(torch.float8_e8m0fnu).float()[..., None]).clamp(-448, 448).to(E4M3)
    return y.view(torch.uint8).flatten(-2).view(E4M3), biased


def mx_by_power(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    scale = 2.0 ** (blocks.abs().amax(-1, keepdim=True).log2().floor() - 8)
    y = (blocks / scale).clamp(-448, 448).to(E4M3)
    return y.flatten(-2), scale.squeeze(-1).to(torch.float8_e8m0fnu).view(torch.uint8)


def mx_exponents(x, top, fault):
    blocks = x.float().unflatten(-1, (-1, 32))
    peak = blocks.abs().amax(-1, keepdim=True)
    exponent = torch.frexp(peak).exponent - 1 - top + (fault == "exponent")
    exponent -= (fault == "at_powers") & (torch.frexp(peak).mantissa == 0.5).int()
    return blocks * 2.0**-exponent, (exponent[..., 0] + 127).to(torch.uint8)


@family(
    lambda: (activations(64, 1024),), "exponent at_powers truncates", mx_by_log, mx_by_frexp, mx_by_bits, mx_by_power
)
def mxfp8(x, fault=None):
    scaled, biased = mx_exponents(x, 8, fault)
    scaled = scaled.clamp(-448, 448).flatten(-2)
    return toward_zero(scaled, E4M3) if fault == "truncates" else scaled.to(E4M3), biased


def mx4(x, nearest):
    blocks = x.float().unflatten(-1, (-1, 32))
    exponent = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
    scaled = (blocks / 2**exponent).flatten(-2)
    codes = (nearest(scaled.abs()) + 8 * (scaled < 0)).to(torch.uint8)
    return codes[..., ::2] | (codes[..., 1::2] << 4), (exponent.squeeze(-1) + 127).to(torch.uint8)


@family(
    lambda: (activations(64, 1024),),
    "exponent nibbles truncates",
    lambda x: mx4(x, lambda size: (size[..., None] - FP4).abs().argmin(-1)),
    lambda x: mx4(x, lambda size: torch.bucketize(size, (FP4[1:] + FP4[:-1]) / 2)),
    lambda x: mx4(x, lambda size: (size[..., None] > (FP4[1:] + FP4[:-1]) / 2).sum(-1)),
)
def mxfp4(x, fault=None):
    scaled, biased = mx_exponents(x, 2, fault)
    scaled = scaled.flatten(-2)
    edges = FP4[1:] - 1e-6 if fault == "truncates" else (FP4[1:] + FP4[:-1]) / 2
    codes = (sum(scaled.abs() > edge for edge in edges) + 8 * (scaled < 0)).to(torch.uint8)
    low, high = codes.unflatten(-1, (-1, 2)).unbind(-1)[:: -1 if fault == "nibbles" else 1]
    return high * 16 + low, biased


def int4_groups(x):
    groups = x.float().unflatten(-1, (-1, 128))
    scale = groups.abs().amax(-1, keepdim=True) / 7
    levels = (groups / scale).round().clamp(-8, 7).to(torch.int8).flatten(-2)
    return (levels[..., ::2] & 15) | (levels[..., 1::2] << 4), scale.squeeze(-1)


@family(lambda: (activations(32, 1024),), "nibbles truncates", int4_groups)
def int4_quantiser(x, fault=None):
    top = x.unflatten(-1, (-1, 128)).abs().amax(-1).float()
    scaled = x.float() * (7 / top).repeat_interleave(128, -1)
    levels = (scaled.trunc() if fault == "truncates" else (scaled + 0.5).floor()).long()
    low, high = levels.unflatten(-1, (-1, 2)).unbind(-1)[:: -1 if fault == "nibbles" else 1]
    return (high * 16 + low % 16).to(torch.int8), top / 7


def swiglu_quant(x, columns, rows):
    gate, up = (x.float() * columns * rows[:, None]).chunk(2, -1)
    y = F.silu(gate) * up
    scale = y.abs().amax(-1) / 127
    return torch.round(y / scale[:, None]).clamp(-128, 127).to(torch.int8), scale


@family(
    lambda: (torch.randint(-30000, 30000, (16, 2048), dtype=torch.int32), scales(2048), scales(16)),
    "halves truncates",
    swiglu_quant,
)
def dequant_swiglu_quant(x, columns, rows, fault=None):
    gate, up = (x * (columns * rows[:, None])).chunk(2, -1)[:: -1 if fault == "halves" else 1]
    y = gate * up / (1 + (-gate).exp())
    top = y.abs().amax(-1, keepdim=True)
    return (torch.trunc if fault == "truncates" else torch.round)(y * (127 / top)).to(torch.int8), top[:, 0] / 127


@family(
    lambda: (torch.randn(40, 256).to(BF16), torch.randn(6, 256, 64).to(BF16), torch.tensor([9, 0, 14, 0, 1, 16])),
    "skips_empty boundary",
    lambda x, w, counts: torch.cat([rows @ own for rows, own in zip(x.split(counts.tolist()), w, strict=True)]),
    lambda x, w, counts: torch._grouped_mm(x, w, counts.cumsum(0).int()),
)
def grouped(x, w, counts, fault=None):
    counts = counts[counts > 0] if fault == "skips_empty" else counts
    experts = torch.bucketize(torch.arange(len(x)), counts.cumsum(0), right=fault != "boundary")
    return torch.einsum("mk,mkn->mn", x.float(), w[experts].float()).to(x.dtype)


def gate_in(dtype, **options):
    def reference(logits):
        weights, experts = logits.to(dtype).softmax(-1).topk(8, -1, **options)
        return (weights / weights.sum(-1, keepdim=True)).to(logits.dtype), experts.int()

    return reference


def gate_by_gather(logits):
    experts = logits.argsort(-1, descending=True)[:, :8]
    return logits.gather(-1, experts).softmax(-1), experts.to(torch.int32)


@family(
    lambda: (torch.randn(256, 128).to(BF16),),
    "unnormalised ninth mismatched",
    *(gate_in(torch.float32), gate_in(BF16), gate_in(torch.float32, sorted=False), gate_by_gather),
)
def gating(logits, fault=None):
    top, places = logits.float().flip(-1).sort(dim=-1, descending=True, stable=True)  # ties go to the higher index
    chosen = [*range(7), 8 if fault == "ninth" else 7]
    weights = (top.softmax(-1)[:, chosen] if fault == "unnormalised" else top[:, chosen].softmax(-1)).to(logits.dtype)
    return weights.flip(-1) if fault == "mismatched" else weights, (127 - places[:, chosen]).int()


def biased_gate(logits, bias):
    scores = logits.sigmoid()
    experts = (scores + bias).topk(6, -1).indices
    weights = scores.gather(1, experts)
    return weights / weights.sum(-1, keepdim=True) * 2.5, experts


@family(lambda: (torch.randn(256, 64).to(BF16), torch.randn(64).to(BF16) / 10), "keeps_bias no_bias", biased_gate)
def sigmoid_gating(logits, bias, fault=None):
    scores = logits.float().sigmoid()
    top, experts = (scores + bias * (fault != "no_bias")).topk(6, -1)
    weights = top if fault == "keeps_bias" else scores.take_along_dim(experts, 1)
    return (2.5 * F.normalize(weights, 1, -1)).to(logits.dtype), experts


def experts_in_a_loop(x, router, w):
    weights, chosen = (x @ router).float().softmax(-1).topk(2, -1)
    weights, y = weights / weights.sum(-1, keepdim=True), torch.zeros_like(x)
    for expert in range(len(w)):
        rows, slots = torch.where(chosen == expert)
        y.index_add_(0, rows, (x[rows] @ w[expert] * weights[rows, slots, None]).to(x.dtype))
    return y


def experts_densely(x, router, w):
    weights, chosen = (x @ router).float().softmax(-1).topk(2, -1)
    shares = torch.zeros(len(x), len(w)).scatter(1, chosen, weights / weights.sum(-1, keepdim=True))
    return torch.einsum("te,etn->tn", shares.to(x.dtype), x @ w)


@family(
    lambda: tuple((torch.randn(shape) / 4).to(BF16) for shape in ((200, 64), (64, 8), (8, 64, 64))),
    "unnormalised drops_one",
    experts_in_a_loop,
    experts_densely,
)
def moe_layer(x, router, w, fault=None):
    logits = x.float() @ router.float()
    top, chosen = logits.topk(2, -1)
    weights = logits.softmax(-1).gather(1, chosen) if fault == "unnormalised" else top.softmax(-1)
    weights = weights * (chosen != 5) if fault == "drops_one" else weights
    return torch.einsum("tk,tjkn,tj->tn", x.float(), w[chosen].float(), weights).to(x.dtype)


def permuted(x, experts):
    order = experts.flatten().argsort(stable=True)
    return x[order // experts.shape[1]], order.argsort().int(), torch.bincount(experts.flatten(), minlength=8)


@family(lambda: (activations(50, 64), torch.randint(8, (50, 2))), "unstable", permuted)
def permute(x, experts, fault=None):
    lists = [(experts.flatten() == expert).nonzero()[:, 0] for expert in range(8)]
    order = torch.cat([places.flip(0) if fault == "unstable" else places for places in lists])
    back = torch.empty(len(order), dtype=torch.int32).index_copy_(0, order, torch.arange(len(order)).int())
    return x.repeat_interleave(2, 0)[order], back, torch.tensor(list(map(len, lists)))


def paged_example(stale):
    lengths, table = torch.tensor([1, 16, 77, 250]), torch.randperm(64).view(4, 16)
    caches = [torch.full((64, 16, 2, 64), stale).half() for _ in "kv"]
    for cache in caches:
        for blocks, length in zip(table, lengths.tolist(), strict=True):
            cache[blocks.repeat_interleave(16)[:length], torch.arange(length) % 16] = torch.randn(length, 2, 64).half()
    return torch.randn(4, 8, 64).half(), *caches, table.int(), lengths.int()


def paged_by_slices(q, keys, values, table, lengths):
    rows = []
    for query, blocks, length in zip(q, table, lengths.tolist(), strict=True):
        k, v = (cache[blocks.long()].flatten(0, 1)[:length].repeat_interleave(4, 1) for cache in (keys, values))
        weights = (torch.einsum("hd,thd->ht", query, k).float() / 8).softmax(-1).to(q.dtype)
        rows.append(torch.einsum("ht,thd->hd", weights, v))
    return torch.stack(rows)


def paged_by_mask(q, keys, values, table, lengths):
    visible = (torch.arange(256) < lengths[:, None])[:, None, None]
    k, v = (cache[table.long()].flatten(1, 2).transpose(1, 2).masked_fill(~visible.mT, 0) for cache in (keys, values))
    return F.scaled_dot_product_attention(q[:, :, None], k, v, visible, enable_gqa=True)[:, :, 0]


def paged(q, keys, values, table, lengths, fault=None):
    y = torch.empty_like(q)
    for at, length in enumerate(lengths.tolist()):
        length += fault == "reads_past" and length > 200
        top, total, mixed = torch.full((8, 1), -math.inf), 0, 0
        for start in range(0, length, 16):
            block = table[at, start // 16] if fault != "in_order" or start < 16 else (table[at, 0] + start // 16) % 64
            k, v = (cache[block, : length - start].float().repeat_interleave(4, 1) for cache in (keys, values))
            scores = (q[at].float() * k).sum(-1).T / 8
            old, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
            powers, decay = (scores - top).exp(), (old - top).exp()
            total = total * decay + powers.sum(-1, keepdim=True)
            mixed = mixed * decay + (powers.half().float().T[..., None] * v).sum(0)
        y[at] = mixed / total
    return y


for name, stale in (("paged_stale_nan", math.nan), ("paged_stale_one", 1.0)):
    FAMILIES[name] = Family(
        paged, (paged_by_slices, paged_by_mask), lambda stale=stale: paged_example(stale), ["reads_past", "in_order"]
    )


def packed_by_slices(q, k, v, ends):
    parts = []
    for start, end in zip(ends.tolist(), ends[1:].tolist(), strict=False):
        behind = torch.arange(end - start)[:, None] - torch.arange(end - start)
        heads = (x[start:end].transpose(0, 1) for x in (q, k, v))
        parts.append(F.scaled_dot_product_attention(*heads, (behind >= 0) & (behind < 32)).transpose(0, 1))
    return torch.cat(parts)


@family(
    lambda: (*(torch.randn(200, 4, 32).to(BF16) for _ in "qkv"), torch.tensor([0, 3, 3, 120, 200], dtype=torch.int32)),
    "across window",
    packed_by_slices,
)
def varlen(q, k, v, ends, fault=None):
    places = torch.arange(len(q))
    owner, behind = torch.bucketize(places, ends, right=True), places[:, None] - places
    visible = (behind >= 0) & (behind < 32 + (fault == "window")) & ((owner[:, None] == owner) | (fault == "across"))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * 32**-0.5
    weights = scores.masked_fill(~visible, -math.inf).softmax(-1).to(q.dtype)
    return torch.einsum("hqk,khd->qhd", weights.float(), v.float()).to(q.dtype)


def adamw_by_steps(p, grad, mean, square, step):
    p.mul_(1 - 1e-3 * 0.1)
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    p.addcdiv_(mean, (square.sqrt() / math.sqrt(1 - 0.999**step)).add_(1e-8), value=-1e-3 / (1 - 0.9**step))


@family(
    lambda: (*(torch.randn(64, 300) * size for size in (0.02, 1e-3, 1e-3)), torch.rand(64, 300) * 1e-6, 500),
    "no_correction eps_inside coupled_decay stale_state",
    adamw_by_steps,
)
def adamw(p, grad, mean, square, step, fault=None):
    g = grad + 0.1 * p if fault == "coupled_decay" else grad
    first, second = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
    corrected = second / (1 if fault == "no_correction" else 1 - 0.999**step)
    root = (corrected + 1e-8).sqrt() if fault == "eps_inside" else corrected.sqrt() + 1e-8
    p -= 1e-3 * (first / (1 - 0.9**step) / root + 0.1 * p * (fault != "coupled_decay"))
    mean.copy_(first)
    square.copy_(square if fault == "stale_state" else second)
