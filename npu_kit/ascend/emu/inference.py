"""The quantised, mixture-of-experts, paged and optimizer kernels that round otherwise than their op's formula.

They round where the vendor's own reference for each does. The others are emulated by the formula, in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube
from npu_kit.ascend.emu.attention import Attention
from npu_kit.ascend.emu.core import Core
from npu_kit.ops.formats import spread


def weight_quant_matmul(
    core: Core, x: Tensor, weight: Tensor, scale: Tensor, offset: Any, bias: Any, group_size: int
) -> Tensor:
    levels = weight.to(x.dtype) if offset is None else weight.to(x.dtype) + spread(offset, group_size, x.shape[1])
    return cube.linear(core, x, levels * spread(scale, group_size, x.shape[1]), bias)


@torch.no_grad()
def grouped_matmul(core: Core, x: Tensor, weight: Tensor, groups: Tensor, groups_are: str) -> Tensor:
    ends = groups.cumsum(0) if groups_are == "counts" else groups
    return torch.cat(
        [cube.matmul(core, *pair) for pair in zip(x.tensor_split(ends[:-1].tolist()), weight, strict=True)]
    )


def unpermute(core: Core, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    own = core.load(rows)[places.long()].unflatten(0, weights.shape)
    return core.store(core.rounded(own * core.load(weights)[..., None], rows.dtype).sum(1), rows.dtype)


def paged_attention(core: Core, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, scale: Any) -> Tensor:
    y, kernel = torch.zeros_like(q), Attention(q.shape[2] ** -0.5 if scale is None else scale)
    for at, length in ((at, length) for at, length in enumerate(lengths.tolist()) if length):
        tokens = torch.arange(length)
        own = (
            cache[table[at].long()[tokens // k.shape[1]], tokens % k.shape[1]].transpose(0, 1)[None] for cache in (k, v)
        )
        y[at] = kernel.forward(core, q[at][None, :, None], *own)[0][0, :, 0]
    return y


def apply_adam_w(state: tuple[Tensor, ...], grad: Tensor, *scalars: float) -> tuple[Tensor, ...]:
    """All seven scalars are first cast to the tensors' dtype. In bfloat16 that makes a beta2 of 0.999 exactly 1."""
    power1, power2, lr, decay, beta1, beta2, eps = torch.tensor(scalars, dtype=torch.float64).to(grad.dtype).float()
    param, mean, square, g = (x.float() for x in (*state, grad))
    mean, square = beta1 * mean + (1 - beta1) * g, beta2 * square + (1 - beta2) * g * g
    update = mean / (1 - power1 * beta1) / ((square / (1 - power2 * beta2)).sqrt() + eps)
    return tuple(x.to(grad.dtype) for x in (param * (1 - lr * decay) - lr * update, mean, square))


def _adamw(
    core: Core, param: Tensor, grad: Tensor, mean: Tensor, square: Tensor, *, step: int, **options: float
) -> None:
    scalars = [options[name] for name in ("lr", "weight_decay", "beta1", "beta2", "eps")]
    updated = apply_adam_w((param, mean, square), grad, *(beta ** (step - 1) for beta in scalars[2:4]), *scalars)
    for old, new in zip((param, mean, square), updated, strict=True):
        old.copy_(new)


KERNELS: dict[str, Callable[..., Any]] = {
    "npu_weight_quant_batchmatmul": weight_quant_matmul,
    "npu_grouped_matmul": grouped_matmul,
    "npu_moe_token_unpermute": unpermute,
    "npu_fused_infer_attention_score": paged_attention,
    "npu_apply_adam_w": _adamw,
}
