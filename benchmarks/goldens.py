"""References in the styles of five projects' test suites, each with a sound kernel that takes other steps.

They are written for this benchmark, after the habits of those suites. None is copied. The labels are model-labelled.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from ml_dtypes import bfloat16

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class Golden:
    style: str
    reference: Callable
    kernel: Callable
    draw: Callable[[], tuple]


GOLDENS: dict[str, Golden] = {}


def golden(style, kernel, draw, name=None):
    def add(reference):
        GOLDENS[name or reference.__name__] = Golden(style, reference, kernel, draw)
        return reference

    return add


def normal(*shape, dtype=BF16, grad=False, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype).requires_grad_(grad)


def normed(x, eps=1e-6):
    return F.rms_norm(x.float(), x.shape[-1:], None, eps)


def swiglu(x):
    gate, up = x.float().chunk(2, -1)
    return (gate * up / (1 + torch.exp2(-math.log2(math.e) * gate))).to(x.dtype)


def quantised(wide):
    scale = wide.abs().amax(-1) * (1 / 127)
    return (wide * (1 / scale[..., None])).round().to(torch.int8), scale


def rotated_pairs(x, cos, sin):
    even, odd = x.float()[..., 0::2], x.float()[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)


def angles(length, width):
    return torch.outer(torch.arange(length).float(), 1e4 ** (-torch.arange(0, width, 2) / width))


def narrow(x, like):
    """Round an operand of a matrix product, and in the backward pass its gradient."""
    return x.to(like.dtype).float()


def product(a, b, like):
    y = narrow(a, like) @ narrow(b, like)
    if y.requires_grad:
        y.register_hook(lambda grad: narrow(grad, like))
    return y


class Flash(torch.autograd.Function):
    """Causal attention in tiles of 32 keys. The backward pass starts from the stored output."""

    @staticmethod
    def scores(q, k):
        s = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        return s.masked_fill(torch.ones(s.shape[-2:]).triu(1).bool(), -math.inf)

    @staticmethod
    def forward(context, q, k, v):
        scores = Flash.scores(q, k)
        top, total, y = scores[..., :1], 0, 0
        for s, values in zip(scores.split(32, -1), v.split(32, -2), strict=True):
            new = top.maximum(s.amax(-1, keepdim=True))
            p, shrink, top = (s - new).exp(), (top - new).exp(), new
            total, y = total * shrink + p.sum(-1, keepdim=True), y * shrink + product(p, values, q)
        context.save_for_backward(q, k, v, y := (y / total).to(q.dtype), top + total.log())
        return y

    @staticmethod
    def backward(context, dy):
        q, k, v, y, log_total = context.saved_tensors
        p = (Flash.scores(q, k) - log_total).exp()
        ds = p * (product(dy, v.mT, q) - (dy.float() * y).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return tuple(product(*pair, q).to(q.dtype) for pair in ((ds, k), (ds.mT, q), (p.mT, dy)))


# vllm-ascend: float32 goldens of inference ops, with loops over requests.


@golden("vllm-ascend", swiglu, lambda: (normal(33, 1024),))
def silu_and_mul(x):
    half = x.shape[-1] // 2
    return F.silu(x[..., :half].float()) * x[..., half:].float()


def fused_add_norm(x, residual, weight):
    total = x.float() + residual
    return (normed(total) * weight).to(x.dtype), total.to(x.dtype)


@golden("vllm-ascend", fused_add_norm, lambda: (normal(17, 1024), normal(17, 1024), normal(1024)))
def add_rms_norm(x, residual, weight):
    dtype, x = x.dtype, x.to(FP32) + residual.to(FP32)
    return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).to(dtype) * weight, x.to(dtype)


def rope_from_cache(positions, x, cache):
    return rotated_pairs(x, *cache[positions, None].float().chunk(2, -1))


def rope_arguments():
    return (
        torch.randint(512, (21,)),
        normal(21, 4, 64),
        torch.cat([angles(512, 64).cos(), angles(512, 64).sin()], -1).to(BF16),
    )


@golden("vllm-ascend", rope_from_cache, rope_arguments)
def rope(positions, x, cache):
    cos, sin = (part.unsqueeze(-2) for part in cache.index_select(0, positions).chunk(2, -1))
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)


def rope_by_parts(x, turns):
    return rotated_pairs(x, turns.real[:, None], turns.imag[:, None])


@golden(
    "vllm-ascend",
    rope_by_parts,
    lambda: (normal(2, 40, 4, 64, grad=True), torch.polar(torch.ones(40, 32), angles(40, 64))),
)
def complex_rope(x, turns):
    numbers = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * turns.view(1, x.shape[1], 1, -1)).flatten(3).type_as(x)


def paged_kernel(q, keys, values, table, lengths):
    k, v = (x[table].flatten(1, 2).transpose(1, 2) for x in (keys, values))
    s = (q.float()[:, :, None] @ k.float().mT / 8).masked_fill(
        torch.arange(k.shape[2]) >= lengths[:, None, None, None], -math.inf
    )
    p = (s - s.amax(-1, keepdim=True)).exp()
    return (product(p, v, q) / p.sum(-1, keepdim=True))[:, :, 0].to(q.dtype)


def paged_arguments():
    caches = (normal(24, 16, 4, 64, dtype=FP16) for _ in "kv")
    return normal(3, 4, 64, dtype=FP16), *caches, torch.randperm(24).view(3, 8), torch.tensor([5, 77, 128])


@golden("vllm-ascend", paged_kernel, paged_arguments)
def paged_attention(q, keys, values, table, lengths):
    rows = []
    for at, length in enumerate(lengths.tolist()):
        query = q[at]
        query *= 0.125
        k, v = (x[table[at]].flatten(0, 1)[:length].float() for x in (keys, values))
        rows.append(torch.einsum("hk,khd->hd", torch.einsum("hd,khd->hk", query.float(), k).softmax(-1), v))
    return torch.stack(rows)


def gating_kernel(logits):
    top, experts = logits.float().topk(4, -1)
    return top.softmax(-1), experts.int()


@golden("vllm-ascend", gating_kernel, lambda: (normal(40, 64, dtype=FP32),))
def top_k_gating(logits):
    weights, experts = torch.softmax(logits, -1).topk(4, dim=-1)
    return weights / weights.sum(-1, keepdim=True), experts


def lora_kernel(x, weights, indices):
    return product(weights[indices], x[..., None], x)[..., 0].to(x.dtype)


@golden(
    "vllm-ascend",
    lora_kernel,
    lambda: (normal(9, 512, dtype=FP16), normal(4, 16, 512, dtype=FP16), torch.randint(4, (9,))),
)
def lora_shrink(x, weights, indices):
    y = torch.zeros(len(x), weights.shape[1])
    for at in range(len(x)):
        y[at] += weights[indices[at]].float() @ x[at].float()
    return y


# sgl-kernel-npu: quantisers and fused serving steps.


@golden("sgl-kernel-npu", lambda x: quantised(swiglu(x.float())), lambda: (normal(19, 512),))
def swiglu_quant(x):
    gate, up = x.to(FP32).chunk(2, -1)
    y = gate * torch.sigmoid(gate) * up
    scale = y.abs().max(-1).values / 127
    return torch.round(y / scale[:, None]).clamp(-128, 127).to(torch.int8), scale


@golden(
    "sgl-kernel-npu", lambda x, w: (normed(x) * (1 + w.float())).to(x.dtype), lambda: (normal(13, 768), normal(768))
)
def gemma_norm(x, weight):
    x = x.float()
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * (weight.float() + 1)


def conv_kernel(x, weight, bias):
    padded = F.pad(x.float(), (3, 0))
    total = sum(padded[..., at : at + x.shape[-1]] * weight[:, at, None] for at in range(4))
    return F.silu(total + bias[:, None]).to(x.dtype)


@golden("sgl-kernel-npu", conv_kernel, lambda: (normal(2, 48, 50), normal(48, 4), normal(48)))
def causal_conv(x, weight, bias):
    return F.silu(F.conv1d(x, weight.unsqueeze(1), bias, padding=3, groups=len(weight))[..., : x.shape[-1]])


def gate_kernel(a, log_rate, bias):
    z = a.float() + bias
    return -log_rate.exp() * (z.clamp_min(0) + (-z.abs()).exp().log1p())


@golden("sgl-kernel-npu", gate_kernel, lambda: (normal(37, 32), normal(32, dtype=FP32), normal(32, dtype=FP32)))
def delta_net_gate(a, log_rate, bias):
    return -torch.exp(log_rate.float()) * F.softplus(a.float() + bias)


@golden("sgl-kernel-npu", Flash.apply, lambda: tuple(normal(1, 2, 96, 64) for _ in "qkv"))
def prefill_attention(q, k, v):
    q *= q.shape[-1] ** -0.5
    scores = torch.einsum("bhqd,bhkd->bhqk", q.float(), k.float())
    scores += torch.full(scores.shape[-2:], -10000.0).triu(1)
    return (scores.softmax(-1) @ v.float()).to(v.dtype)


def int8_kernel(x, w, x_scale, w_scale):
    return ((x.long() @ w.long()).float() * (x_scale[:, None] * w_scale)).to(BF16)


def int8_arguments():
    x, w = (torch.randint(-127, 128, shape, dtype=torch.int8) for shape in ((12, 256), (256, 72)))
    return x, w, torch.rand(12) / 50, torch.rand(72) / 50


@golden("sgl-kernel-npu", int8_kernel, int8_arguments)
def int8_matmul(x, w, x_scale, w_scale):
    return torch.matmul(x.to(torch.int32), w.to(torch.int32)).to(FP32) * w_scale * x_scale.view(-1, 1)


# flash-linear-attention: a recurrence in float32, against a kernel that works in chunks.


def chunked(q, k, v, g=None, beta=None, *, size=64):
    """Run gated linear attention in chunks, or with `beta` the delta rule. `g` has log decays, by head or by key."""
    g = torch.zeros(q.shape[:-1]) if g is None else g
    g, state, rows = (
        g if g.dim() == q.dim() else g[..., None],
        q.new_zeros(*q.shape[:-2], k.shape[-1], v.shape[-1]).float(),
        [],
    )
    for start in range(0, q.shape[-2], size):
        qs, ks, vs, total = (x[..., start : start + size, :].float() for x in (q, k, v, g))
        total, later = total.cumsum(-2), torch.ones(qs.shape[-2], qs.shape[-2], 1).cumsum(0)
        decay = (
            (total[..., None, :] - total[..., None, :, :]).masked_fill(later < later.transpose(0, 1), -math.inf).exp()
        )
        if beta is not None:
            share = beta[..., start : start + size, None].float()
            coupling = (share * product(ks, ks.mT, q) * decay[..., 0]).tril(-1) + torch.eye(len(later))
            inverse = torch.linalg.solve_triangular(coupling, torch.eye(len(later)), upper=False)
            vs = product(inverse, share * (vs - product(ks * total.exp(), state, q)), q)
        scores = (
            product(qs, ks.mT, q) * decay[..., 0]
            if g.shape[-1] == 1
            else (qs[..., None, :] * ks[..., None, :, :] * decay).sum(-1)
        )
        rows.append(product(qs * total.exp(), state, q) + product(scores, vs, q))
        state = state * total[..., -1:, :].mT.exp() + product((ks * (total[..., -1:, :] - total).exp()).mT, vs, q)
    return torch.cat(rows, -2).to(q.dtype)


def recurrence(q, k, v, g=None, beta=None):
    dtype, (q, k, v) = q.dtype, (x.float() for x in (q, k, v))
    state, y = torch.zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
    for t in range(q.shape[2]):
        if g is not None:
            state = state * g[:, :, t].float().exp().view(*q.shape[:2], -1, 1)
        value = v[:, :, t]
        if beta is not None:
            value = (value - (state * k[:, :, t, :, None]).sum(-2)) * beta[:, :, t, None]
        state = state + k[:, :, t, :, None] * value[..., None, :]
        y.append(torch.einsum("bhk,bhkv->bhv", q[:, :, t], state))
    return torch.stack(y, 2).to(dtype)


def scan_arguments(dtype, gate=None, delta=False, length=96):
    q, k, v = torch.randn(3, 1, 2, length, 16)
    q, k, v = (x.to(dtype).requires_grad_() for x in (q / 4, F.normalize(k, dim=-1), v))
    g = None if gate is None else F.logsigmoid(torch.randn(1, 2, length, *gate)).requires_grad_()
    return q, k, v, g, *([torch.rand(1, 2, length).to(dtype).requires_grad_()] if delta else [])


for name, draw in {
    "linear_attention": partial(scan_arguments, BF16),
    "simple_gla": partial(scan_arguments, FP32, ()),
    "gla": partial(scan_arguments, FP32, (16,)),
    "gla_bfloat16": partial(scan_arguments, BF16, (16,)),
    "gated_delta_rule": partial(scan_arguments, FP32, (), True),
    "gated_delta_rule_float16": partial(scan_arguments, FP16, (), True),
}.items():
    golden("flash-linear-attention", chunked, draw, name)(recurrence)


@golden("flash-linear-attention", Flash.apply, lambda: tuple(normal(1, 2, 96, 32, grad=True, scale=2) for _ in "qkv"))
def parallel_attention(q, k, v):
    scores = (q.float() * q.shape[-1] ** -0.5) @ k.float().transpose(-1, -2)
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    return F.softmax(scores.masked_fill(~visible, float("-inf")), dim=-1) @ v.float()


# Liger: training kernels with their own backward passes, some of which work in place.


class InPlaceNorm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight, rstd := (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt())
        return (x * rstd).to(x.dtype) * weight

    @staticmethod
    def backward(context, dy):
        x, weight, rstd = context.saved_tensors
        unit, scaled = x * rstd, (dy * weight).float()
        of_weight = (dy.float() * unit.to(x.dtype)).sum(0).to(x.dtype)
        return dy.copy_(rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))), of_weight


@golden("Liger", InPlaceNorm.apply, lambda: (normal(24, 512, grad=True), normal(512, grad=True)))
def llama_norm(x, weight):
    wide = x.to(FP32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def loss_kernel(logits, target, cap=None):
    z = logits.float() if cap is None else cap * (2 * torch.sigmoid(2 * logits.float() / cap) - 1)
    return (z.logsumexp(-1) - z.gather(-1, target.clamp_min(0)[:, None])[:, 0]) * (target != -100)


def loss_arguments():
    return normal(20, 2000, grad=True, scale=3), torch.randint(2000, (20,)).index_fill(0, torch.tensor([3]), -100)


@golden("Liger", lambda *args: loss_kernel(*args).to(BF16), loss_arguments)
def cross_entropy(logits, target):
    return F.cross_entropy(logits.float(), target, reduction="none")


@golden("Liger", partial(loss_kernel, cap=10.0), loss_arguments)
def softcapped_cross_entropy(logits, target):
    return F.cross_entropy(10.0 * torch.tanh(logits.to(FP32) / 10.0), target, reduction="none")


def geglu_kernel(a, b):
    x = a.float()
    return (x * torch.sigmoid(1.5957691216057308 * (x + 0.044715 * x**3))).to(a.dtype) * b


@golden("Liger", geglu_kernel, lambda: (normal(16, 600, grad=True), normal(16, 600, grad=True)))
def geglu(a, b):
    return F.gelu(a, approximate="tanh") * b


def divergence_kernel(log_q, p):
    return p * p.log() - p * log_q


@golden(
    "Liger",
    divergence_kernel,
    lambda: (torch.randn(8, 900).log_softmax(-1).requires_grad_(), torch.randn(8, 900).softmax(-1)),
)
def kl_divergence(log_q, p):
    return F.kl_div(log_q, p, reduction="none")


def dyt_kernel(x, alpha, weight, bias):
    return torch.addcmul(bias.float(), (x.float() * alpha).tanh(), weight.float()).to(x.dtype)


@golden(
    "Liger",
    dyt_kernel,
    lambda: (
        normal(32, 300, grad=True),
        torch.full((1,), 0.5).requires_grad_(),
        normal(300, grad=True),
        normal(300, grad=True),
    ),
)
def dynamic_tanh(x, alpha, weight, bias):
    return (weight * torch.tanh(alpha * x) + bias).to(x.dtype)


# op-plugin: numpy goldens, for kernels that take tensors.


@golden(
    "op-plugin",
    lambda x, gamma: (normed(x) * gamma).to(x.dtype),
    lambda: (normal(24, 640, dtype=FP16), normal(640, dtype=FP16)),
)
def numpy_rms_norm(x, gamma):
    wide = x.astype(np.float32)
    variance = np.mean(np.power(wide, 2), axis=-1, keepdims=True)
    return (wide * (1 / np.sqrt(variance + 1e-6)) * gamma).astype(x.dtype)


def masked_softmax_kernel(x, mask):
    return (x.float() * 0.5).masked_fill(mask, -10000).softmax(-1).to(x.dtype)


@golden("op-plugin", masked_softmax_kernel, lambda: (normal(2, 4, 20, 90, dtype=FP16), torch.rand(2, 1, 20, 90) < 0.3))
def numpy_masked_softmax(x, mask):
    a = np.where(mask.cpu().numpy(), -10000.0, x.cpu().numpy().astype("float32") * 0.5)
    a -= np.max(a, axis=-1, keepdims=True)
    return torch.from_numpy(np.exp(a) / np.sum(np.exp(a), axis=-1, keepdims=True))


@golden(
    "op-plugin",
    lambda x, smooth: quantised(x.float() * smooth),
    lambda: (normal(15, 320, dtype=FP16), normal(320, dtype=FP16)),
)
def numpy_dynamic_quant(x, smooth):
    wide = x.astype(np.float32) * smooth.astype(np.float32)
    scale = np.abs(wide).max(axis=-1, keepdims=True) / 127.0
    return np.round(wide / scale).astype(np.int8), scale.squeeze(-1)


def combine_kernel(rows, places, shares):
    return (rows[places].float() * shares[..., None]).sum(1).to(rows.dtype)


@golden("op-plugin", combine_kernel, lambda: (normal(24, 200), torch.randperm(24).view(12, 2).int(), normal(12, 2)))
def numpy_finalize_routing(rows, places, shares):
    y = np.zeros((len(places), rows.shape[1]), dtype=np.float32)
    for token in range(places.shape[0]):
        for choice in range(places.shape[1]):
            y[token, :] += shares[token, choice].astype(np.float32) * rows[places[token, choice]].astype(np.float32)
    return y.astype(bfloat16)


def grouped_kernel(x, weights, ends):
    return torch.cat([product(a, b, x) for a, b in zip(x.tensor_split(ends[:-1]), weights, strict=True)]).to(x.dtype)


@golden(
    "op-plugin",
    grouped_kernel,
    lambda: (normal(30, 256, dtype=FP16), normal(3, 256, 40, dtype=FP16), torch.tensor([7, 19, 30])),
)
def numpy_grouped_matmul(x, weights, ends):
    parts = np.split(x.numpy().astype(np.float32), ends.tolist()[:-1], axis=0)
    return np.concatenate([np.matmul(a, b.astype(np.float32)) for a, b in zip(parts, weights.numpy(), strict=True)])


def half_rope_kernel(x, cos, sin):
    return (x.float() * cos + x.float().roll(32, -1) * sin * torch.arange(64).sub(31.5).sign()).to(x.dtype)


@golden("op-plugin", half_rope_kernel, lambda: tuple(normal(2, 9, n, 64, dtype=FP16) for n in (4, 1, 1)))
def numpy_rotary(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return cos * x + sin * np.concatenate((-second, first), axis=-1)
