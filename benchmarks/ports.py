"""Three small models, each with switches that make a sound or a faulty port of it. The tests use them too."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Sizes:
    vocab: int = 256
    width: int = 128
    inner: int = 256
    heads: int = 4
    kv_heads: int = 2
    layers: int = 3
    experts: int = 0
    eps: float = 1e-5
    theta: float = 1e5


class Switched(nn.Module):
    def __init__(self, on):
        super().__init__()
        self.on = on


class RmsNorm(Switched):
    def __init__(self, s, on):
        super().__init__(on)
        self.weight, self.eps = nn.Parameter(torch.ones(s.width)), 1e-6 if "eps 1e-6" in on else s.eps

    def forward(self, x, residual=None):
        if residual is not None:
            return self.forward(total := x + residual), total
        y = x if "16-bit norm" in self.on else x.float()
        scale = torch.rsqrt((y * y).mean(-1, keepdim=True) + self.eps)
        y = y * (scale.detach() if "norm's scale is detached" in self.on else scale)
        weight = 1 + self.weight if "norm with 1 + w" in self.on else self.weight
        return (y * weight).to(x.dtype) if "fused norm" in self.on else weight * y.to(x.dtype)


class Sharded(nn.Linear):
    """A product that is split along its sum. Each shard's result is rounded, and so is each step of adding them."""

    def __init__(self, inputs, outputs, on, bias=False):
        super().__init__(inputs, outputs, bias)
        self.on, self.shards = on, 16 if "16 shards" in on else 2 if "bias added by each shard" in on else 1

    def forward(self, x):
        pairs = zip(x.chunk(self.shards, -1), self.weight.chunk(self.shards, 1), strict=True)
        is_repeated = "bias added by each shard" in self.on
        parts = [F.linear(a, w, self.bias if is_repeated or not n else None) for n, (a, w) in enumerate(pairs)]
        return sum(parts[1:], parts[0])


def attend(q, k, v, mask, on):
    scale = 1 if "no scale" in on else q.shape[-1] ** -0.5 * (1.05 if "scale 5% off" in on else 1)
    if "sdpa" in on:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = (q @ k.mT * scale).masked_fill(~mask, -torch.inf)
    return scores.float().softmax(-1).to(v.dtype) @ v


class Attention(Switched):
    def __init__(self, s, on):
        super().__init__(on)
        self.s, self.size, self.past = s, s.width // s.heads, None
        self.widths = {"q": s.width, "k": s.kv_heads * self.size, "v": s.kv_heads * self.size}
        for name, width in ({"qkv": sum(self.widths.values())} if "fused qkv" in on else self.widths).items():
            self.add_module(f"{name}_proj", nn.Linear(s.width, width, bias=False))
        self.o_proj = Sharded(s.width, s.width, on)

    def rope(self, x, start):
        theta = 1e4 if "rope theta 1e4" in self.on else self.s.theta
        rates = 1 / theta ** (torch.arange(0, self.size, 2).float() / self.size)
        angles = torch.outer(torch.arange(start, start + x.shape[2]).float(), rates)
        angles = angles.bfloat16().float() if "rope angles in bfloat16" in self.on else angles
        y = x.float() if "float32 rope" in self.on else x
        cos, sin = angles.cos().to(y.dtype), angles.sin().to(y.dtype)
        is_interleaved = "rope interleaved" in self.on or "permuted q and k" in self.on
        a, b = (y[..., ::2], y[..., 1::2]) if is_interleaved else y.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    def forward(self, x, start=0):
        on, group = self.on, self.s.heads // self.s.kv_heads
        if "fused qkv" in on:
            parts = self.qkv_proj(x).split(list(self.widths.values()), -1)
        else:
            parts = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        start_of_keys = 0 if "cached keys at position 0" in on else start + ("keys one position late" in on)
        q, k = self.rope(q, start), self.rope(k, start_of_keys)
        k, v = self.past = [torch.cat(pair, 2) for pair in zip(self.past, (k, v), strict=True)] if start else (k, v)
        k, v = (t.repeat(1, group, 1, 1) if "kv heads tiled" in on else t.repeat_interleave(group, 1) for t in (k, v))
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(start + ("mask off by one" in on))
        mask = mask.triu(8 - k.shape[2]) if "window too short" in on else mask
        return self.o_proj(attend(q, k, v, mask, on).transpose(1, 2).flatten(2))


class Mlp(Switched):
    def __init__(self, s, on):
        super().__init__(on)
        for name in ["gate_up"] if "fused gate and up" in on else ["gate", "up"]:
            self.add_module(f"{name}_proj", nn.Linear(s.width, s.inner * len(name.split("_")), bias=False))
        self.down_proj = Sharded(s.inner, s.width, on)

    def forward(self, x):
        is_fused = "fused gate and up" in self.on
        gate, up = self.gate_up_proj(x).chunk(2, -1) if is_fused else (self.gate_proj(x), self.up_proj(x))
        gate, up = (up, gate) if "gate and up swapped" in self.on else (gate, up)
        return self.down_proj((F.gelu if "gelu for silu" in self.on else F.silu)(gate) * up)


class Router(Switched):
    def __init__(self, s, on):
        super().__init__(on)
        self.weight = nn.Parameter(torch.ones(s.experts, s.width))

    def forward(self, x):
        on = self.on
        logits = F.linear(x.float(), self.weight.float()) if "float32 router" in on else F.linear(x, self.weight)
        scores = logits.float().sigmoid() if "sigmoid for softmax" in on else logits.float().softmax(-1)
        shares, picks = (each[:, -2:] for each in scores.topk(3 if "best expert skipped" in on else 2))
        return (shares if "shares not renormalised" in on else shares / shares.sum(-1, keepdim=True)).to(x.dtype), picks


class Experts(Switched):
    def __init__(self, s, on):
        super().__init__(on)
        self.gate, self.experts = Router(s, on), nn.ModuleList(Mlp(s, on) for _ in range(s.experts))

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares, picks = self.gate(rows)
        shares = shares.flip(-1) if "shares in the wrong order" in self.on else shares
        total = torch.zeros_like(rows, dtype=torch.float32 if "float32 sum of experts" in self.on else None)
        for number, expert in enumerate(self.experts):
            tokens, ranks = torch.where(picks == number)
            is_dense = "every expert sees every token" in self.on
            y = (expert(rows)[tokens] if is_dense else expert(rows[tokens])) * shares[tokens, ranks, None]
            kept = len(tokens) - ("a token is dropped" in self.on and number == 0)
            total = total.index_add(0, tokens[:kept], y[:kept].to(total.dtype))
        return total.to(x.dtype).view_as(x)


class Layer(Switched):
    def __init__(self, s, on):
        super().__init__(on)
        self.input_layernorm, self.self_attn = RmsNorm(s, on), Attention(s, on)
        self.post_attention_layernorm, self.mlp = RmsNorm(s, on), (Experts if s.experts else Mlp)(s, on)

    def forward(self, x, start, residual=None):
        if "fused add and norm" in self.on:  # as servers have it: the sum is left to the next norm
            x, residual = (self.input_layernorm(x), x) if residual is None else self.input_layernorm(x, residual)
            x, residual = self.post_attention_layernorm(self.self_attn(x, start), residual)
            return self.mlp(x), residual
        x = x + self.self_attn(self.input_layernorm(x), start)
        normed = self.post_attention_layernorm(x)
        return (normed if "residual after the norm" in self.on else x) + self.mlp(normed)


class Decoder(Switched):
    def __init__(self, s, on, fault):
        super().__init__(on)
        self.embed_tokens, self.norm = nn.Embedding(s.vocab, s.width), RmsNorm(s, on)
        self.layers = nn.ModuleList(Layer(s, (*on, fault.get(n))) for n in range(s.layers))

    def forward(self, ids, start=0):
        x, residual = self.embed_tokens(ids), None
        for layer in self.layers:
            x, residual = y if isinstance(y := layer(x, start, residual), tuple) else (y, None)
        return self.norm(x if residual is None else x + residual)


class Stem(Switched):
    def __init__(self, s, on):
        super().__init__(on)
        padding = "replicate" if "padding replicated" in on else "zeros"
        self.conv = nn.Conv2d(3, 24, 3, padding=1, padding_mode=padding)
        self.bn = nn.BatchNorm2d(24, eps=1e-3 if "batch norm's eps 1e-3" in on else 1e-5)
        self.act = nn.ReLU(inplace="in place" in on)
        self.pool = (nn.AvgPool2d if "average for max pooling" in on else nn.MaxPool2d)(2)
        self.patches = nn.Conv2d(24, s.width, 4, 4)

    def forward(self, x):
        x = x.contiguous(memory_format=torch.channels_last) if "channels last" in self.on else x
        self.bn.train("batch statistics" in self.on)
        x = self.patches(self.pool(self.act(self.bn(self.conv(x.flip(1) if "BGR for RGB" in self.on else x)))))
        return (x.mT if "patches by columns" in self.on else x).flatten(2).mT


class Block(Switched):
    def __init__(self, s, on):
        super().__init__(on)
        self.heads, self.norm1, self.norm2 = s.heads, nn.LayerNorm(s.width), nn.LayerNorm(s.width)
        self.qkv, self.proj = nn.Linear(s.width, 3 * s.width), Sharded(s.width, s.width, on, bias=True)
        self.fc1, self.fc2 = nn.Linear(s.width, s.inner), nn.Linear(s.inner, s.width)
        self.act = nn.SiLU() if "silu for gelu" in on else nn.GELU("tanh" if "tanh gelu" in on else "none")

    def forward(self, x):
        qkv = self.qkv(self.norm1(x))
        qkv = qkv.transpose(0, 1) if "tokens first" in self.on else qkv
        if "qkv split by heads" in self.on:
            q, k, v = qkv.unflatten(-1, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4)
        else:
            q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mask = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool)
        y = attend(q, k, v, mask.tril() if "causal mask" in self.on else mask, self.on).transpose(1, 2).flatten(2)
        x = x + self.proj(y.transpose(0, 1) if "tokens first" in self.on else y)
        return x + self.fc2(self.act(self.fc1(self.norm2(x))))


class Vision(Switched):
    """A convolutional stem, and then transformer blocks. It takes images of 32 by 32."""

    def __init__(self, s, on, fault):
        super().__init__((*on, fault.get(0)))
        self.stem, self.positions = Stem(s, self.on), nn.Parameter(torch.ones(16, s.width))
        self.layers = nn.ModuleList(Block(s, (*on, fault.get(n))) for n in range(s.layers))
        self.head = nn.Linear(s.width, 10)

    def forward(self, images):
        x = self.stem(images) + self.positions.roll(int("positions shifted" in self.on), 0)
        x = x.transpose(0, 1) if "tokens first" in self.on else x
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(0 if "tokens first" in self.on else 1))


SIZES = {"decoder": Sizes(), "experts": Sizes(experts=8, inner=128), "vision": Sizes()}
SERVING = ("sdpa", "fused qkv", "fused gate and up", "fused norm", "float32 rope")
OTHERS = ("16-bit norm", "16 shards", "permuted q and k", "fused add and norm")
SOUND = {
    "decoder": [*((switch,) for switch in (*SERVING, *OTHERS)), SERVING, (*SERVING, "16 shards")],
    "experts": [
        SERVING,
        ("float32 router",),
        ("float32 sum of experts", "16 shards"),
        ("every expert sees every token",),
    ],
    "vision": [("sdpa", "in place"), ("channels last",), ("tokens first",), ("16 shards",)],
}
FAULTS = {  # for each, the layer that has it, and the module that must be named. They go into the first sound port
    "decoder": {
        **dict.fromkeys(("rope interleaved", "rope theta 1e4", "rope angles in bfloat16"), (1, "layers.1.self_attn")),
        **dict.fromkeys(("keys one position late", "mask off by one", "window too short"), (1, "layers.1.self_attn")),
        **dict.fromkeys(("no scale", "scale 5% off", "kv heads tiled", "packed as qvk"), (1, "layers.1.self_attn")),
        **dict.fromkeys(("gate and up swapped", "gelu for silu"), (1, "layers.1.mlp")),
        **dict.fromkeys(("eps 1e-6", "norm with 1 + w"), (0, "layers.0.input_layernorm")),
        "shards swapped": (1, "layers.1.self_attn.o_proj"),
        "weights stale by 2%": (1, "layers.1.mlp.down_proj"),
        "weight not loaded": (2, "layers.2.post_attention_layernorm"),
        "residual after the norm": (1, "layers.1"),
    },
    "experts": {
        **dict.fromkeys(("sigmoid for softmax", "best expert skipped"), (1, "layers.1.mlp.gate")),
        "shares not renormalised": (1, "layers.1.mlp.gate"),
        **dict.fromkeys(("shares in the wrong order", "a token is dropped"), (1, "layers.1.mlp")),
        "two experts swapped": (1, "layers.1.mlp.experts.2"),
    },
    "vision": {
        **dict.fromkeys(("BGR for RGB", "patches by columns"), (0, "stem")),
        **dict.fromkeys(("batch norm's eps 1e-3", "batch statistics"), (0, "stem.bn")),
        **dict.fromkeys(("qkv split by heads", "causal mask"), (1, "layers.1")),
        **dict.fromkeys(("silu for gelu", "tanh gelu"), (1, "layers.1.act")),
        "padding replicated": (0, "stem.conv"),
        "average for max pooling": (0, "stem.pool"),
        "positions shifted": (0, ""),
        "bias added by each shard": (1, "layers.1.proj"),
    },
}


def base_of(kind):
    """Return the switches of the sound port into which the faults go."""
    return SERVING if kind == "decoder" else SOUND[kind][0]


def checkpoint(kind, s, seed):
    """Return random weights under the reference's names."""
    generator, state = torch.Generator().manual_seed(seed), {}
    with torch.device("meta"):
        shapes = (Vision if kind == "vision" else Decoder)(s, (), {}).state_dict()
    for name, like in shapes.items():
        x = torch.randn(like.shape, generator=generator)
        if "running_var" in name:
            x = x.exp() / 20
        elif like.dim() > 1:
            x = x * (0.02 if "embed" in name else (1.5 if "q_proj" in name else 1) / x[0].numel() ** 0.5)
        else:
            x = 0.2 * x + name.endswith("weight")
        state[name] = x.bfloat16() if like.is_floating_point() else x.long()
    return state


def build(kind, s, state, dtype, on=(), fault=None, at=None):
    """Return a model with the checkpoint converted as a port's loader would. The fault goes into the layer `at`."""
    state = {
        name: x.to(dtype, copy="running" in name) if x.is_floating_point() else x.clone() for name, x in state.items()
    }
    for name, x in list(state.items()):
        here = fault if name.startswith(f"layers.{at}.") else None
        if "permuted q and k" in on and name.endswith(("q_proj.weight", "k_proj.weight")):
            state[name] = x.unflatten(0, (-1, 2, s.width // s.heads // 2)).transpose(1, 2).flatten(0, 2)
        elif here == "shards swapped" and "o_proj" in name:
            state[name] = x.roll(s.width // 2, 1)
        elif here == "weights stale by 2%" and "down_proj" in name:
            state[name] = (x * (1 + 0.02 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)))).to(dtype)
        elif here == "weight not loaded" and "post_attention" in name:
            state[name] = torch.ones_like(x)
        elif here == "two experts swapped" and "experts.2." in name:
            state[name], state[other] = state[other := name.replace("experts.2.", "experts.3.")], x
    for name in list(state):
        if "fused qkv" in on and "q_proj" in name:
            order = "qvk" if fault == "packed as qvk" and name.startswith(f"layers.{at}.") else "qkv"
            state[name.replace("q_", "qkv_")] = torch.cat([state.pop(name.replace("q_", f"{c}_")) for c in order])
        if "fused gate and up" in on and "gate_proj" in name:
            parts = [state.pop(name.replace("gate_", part)) for part in ("gate_", "up_")]
            state[name.replace("gate_", "gate_up_")] = torch.cat(parts)
    with torch.device("meta"):
        model = (Vision if kind == "vision" else Decoder)(s, on, {at: fault})
    model.load_state_dict(state, assign=True)
    return model.eval()


def inputs(kind, s, dtype, seed, tokens=48):
    generator = torch.Generator().manual_seed(seed)
    if kind == "vision":
        return torch.randn(3, 3, 32, 32, generator=generator).to(dtype)
    return torch.randint(s.vocab, (2, tokens), generator=generator)
