"""Fused modules, as kernel benchmarks pose them, through `verify`: `python benchmarks/modules.py [--count 100]`.

Each is a convolution or a product, then a few norms, pools, activations and reductions, drawn by a seed. It counts if
it passes against a copy of itself, forward and backward, and fails when its output is 1% off.
"""

import copy
import random
from collections.abc import Callable

import torch
import typer
from torch import Tensor, nn
from torch.nn import functional as F

import npu_kit as nk


class Step(nn.Module):
    def __init__(self, name: str, function: Callable[..., Tensor], *shape: int) -> None:
        super().__init__()
        self.name, self.function = name, function
        self.weights = nn.ParameterList([torch.randn(shape)] if shape else [])

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.weights)

    def __repr__(self) -> str:
        return self.name


def drawn(seed: int) -> tuple[nn.Module, Tensor]:
    pick, width = random.Random(seed).choice, 16
    torch.manual_seed(seed)
    rank = pick([0, 0, 2, 2, 3])
    by_channel = (width, *[1] * rank)

    def layer(name: str, *arguments: object) -> nn.Module:
        return getattr(nn, f"{name}{rank}d")(*arguments)

    first = layer(pick(["Conv", "ConvTranspose"]), 3, width, 3) if rank else nn.Linear(512, width)
    x = torch.rand(4, 3, *[{2: 24, 3: 10}[rank]] * rank) if rank else torch.randn(128, 512)
    activations = [nn.ReLU(inplace=True), nn.GELU(), nn.SiLU(), nn.Mish(), nn.Tanh(), nn.Sigmoid(), nn.Hardswish()]
    activations += [nn.LeakyReLU(), nn.Hardtanh(), nn.ELU(), nn.Softplus(), nn.Softmax(1), nn.LogSoftmax(1)]
    norms = [nn.GroupNorm(4, width), *([layer("BatchNorm", width), layer("InstanceNorm", width)] if rank else [])]
    norms += [] if rank else [nn.BatchNorm1d(width), nn.LayerNorm(width), nn.RMSNorm(width)]
    others = [
        Step("+ bias", torch.add, *by_channel),
        Step("* scale", torch.mul, *by_channel),
        Step("/ 2", lambda x: x / 2),
    ]
    others += [Step("clamp", lambda x: x.clamp(-1, 1)), Step("x * sigmoid(x)", lambda x: x * x.sigmoid())]
    pools = [layer("MaxPool", 2), layer("AvgPool", 2), layer("AdaptiveAvgPool", 3)] if rank else others
    ends = {
        "logsumexp": lambda x: x.logsumexp(1, keepdim=True),
        "max": lambda x: x.max(1).values,
        "min": lambda x: x.amin(1),
        "mean": lambda x: x.mean(0),
        "none": torch.clone,
    }
    middle = [pick(kind) for kind in random.Random(seed).sample([activations, norms, others, pools], 3)]
    end = pick(list(ends))
    return nn.Sequential(first, *map(copy.deepcopy, middle), Step(end, ends[end])), x


class ResNetBlock(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        y = self.norms[1](self.second(F.relu(self.norms[0](self.first(x)), inplace=True)))
        y += x
        return y.relu_()


def llama_block() -> tuple[nn.Module, tuple, dict]:
    from transformers.models.llama import modeling_llama as llama

    config = llama.LlamaConfig(hidden_size=256, intermediate_size=688, num_attention_heads=4, num_key_value_heads=2)
    config._attn_implementation = "sdpa"
    x = torch.randn(2, 64, 256).bfloat16()
    tables = llama.LlamaRotaryEmbedding(config)(x, torch.arange(64)[None])
    return llama.LlamaDecoderLayer(config, 0).bfloat16(), (x,), {"position_embeddings": tables}


def trial(name: str, module: nn.Module, args: tuple, kwargs: dict | None = None, **keywords: object) -> bool:
    """Return whether a module passes against a copy of itself, and fails when its output is 1% off."""
    wrong = copy.deepcopy(module)
    wrong.register_forward_hook(lambda _, __, y: y * 1.01)
    sound = nk.verify(copy.deepcopy(module), module, args, kwargs, **keywords)
    scaled = nk.verify(wrong, module, args, kwargs, backward=False)
    if not (right := (sound.verdict, scaled.verdict) == ("pass", "fail")):
        print(f"{name}: {sound.verdict}, and {scaled.verdict} when 1% off. {sound.cause or ''}", flush=True)
    return right


def main(count: int = 100, first: int = 0) -> None:
    for backward in (False, True):
        passes = "both passes" if backward else "forward"
        modules = map(drawn, range(first, first + count))
        right = sum(
            trial(" ".join(str(m).partition("(")[0] for m in net), net, (x,), backward=backward) for net, x in modules
        )
        print(f"float32 modules, {passes}: {right} of {count}")
        torch.manual_seed(0)
        x = torch.randn(4, 64, 28, 28).bfloat16()
        blocks = {"Llama": llama_block(), "ResNet": (ResNetBlock().bfloat16(), (x,))}
        blocks["ResNet in eval mode"] = ResNetBlock().bfloat16().eval(), (x,)
        for name, block in blocks.items():
            print(f"bfloat16 {name} block, {passes}: {trial(name, *block, backward=backward)}")


if __name__ == "__main__":
    typer.run(main)
