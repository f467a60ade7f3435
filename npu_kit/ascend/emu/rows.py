"""Kernels that need a whole row at a time: reductions, softmax, the norms, the loss and quantisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu.core import Core, blank


def total(core: Core, x: Tensor, axes: Sequence[int], *, mean: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Return the sum or the mean, with the axes kept."""
    reduce, y = torch.mean if mean else torch.sum, blank(x, dtype, reduced=axes)
    return core.vector(lambda x: reduce(x, list(axes), keepdim=True), x, into=[y], whole=axes)[0]


def softmax(core: Core, x: Tensor, dim: int, log: bool = False) -> Tensor:
    def normalise(x: Tensor) -> Tensor:
        x = x - x.amax(dim, keepdim=True)
        powers = x.exp()
        return x - powers.sum(dim, keepdim=True).log() if log else powers / powers.sum(dim, keepdim=True)

    return core.vector(normalise, x, whole=[dim])[0] if x.numel() else blank(x)


def softmax_backward(core: Core, grad: Tensor, y: Tensor, dim: int, log: bool = False) -> Tensor:
    def pull(grad: Tensor, y: Tensor) -> Tensor:
        return grad - y.exp() * grad.sum(dim, keepdim=True) if log else (grad - (grad * y).sum(dim, keepdim=True)) * y

    return core.vector(pull, grad, y, whole=[dim])[0]


def _times(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight


def _last(count: int) -> list[int]:
    return list(range(-count, 0))


def layer_norm(core: Core, x: Tensor, weight: Any, bias: Any, eps: float, rank: int = 1) -> tuple[Tensor, ...]:
    """Return y, mean and rstd, over the last `rank` axes. The statistics are float32."""
    axes = _last(rank)

    def normalise(x: Tensor, weight: Any, bias: Any) -> tuple[Tensor, ...]:
        mean = x.mean(axes, keepdim=True)
        rstd = 1 / ((x - mean).square().mean(axes, keepdim=True) + eps).sqrt()
        y = _times((x - mean) * rstd, weight)
        return y if bias is None else y + bias, mean, rstd

    statistics = (blank(x, torch.float32, reduced=axes) for _ in range(2))
    return core.vector(normalise, x, weight, bias, into=[blank(x), *statistics], whole=axes)


def norm_backward(
    core: Core, grad: Tensor, x: Tensor, weight: Any, bias: Any, mean: Any, rstd: Tensor, rank: int = 1
) -> tuple[Any, ...]:
    """Return the gradients of x, weight and bias. Without a mean, they are those of rms_norm."""
    axes = _last(rank)

    def pull(grad: Tensor, x: Tensor, weight: Any, mean: Any, rstd: Tensor) -> tuple[Tensor, ...]:
        unit, weighted = (x if mean is None else x - mean) * rstd, _times(grad, weight)
        dx = weighted - unit * (weighted * unit).mean(axes, keepdim=True)
        return rstd * (dx if mean is None else dx - weighted.mean(axes, keepdim=True)), grad * unit, grad

    return core.vector(pull, grad, x, weight, mean, rstd, into=[blank(x), blank(weight), blank(bias)], whole=axes)


def _rstd(x: Tensor, axes: list[int], eps: float) -> Tensor:
    return 1 / (x.square().mean(axes, keepdim=True) + eps).sqrt()


def rms_norm(core: Core, x: Tensor, weight: Any, eps: float, rank: int = 1) -> tuple[Tensor, ...]:
    """Return y and rstd. The kernel rounds once, after the weight."""
    axes = _last(rank)

    def normalise(x: Tensor, weight: Any) -> tuple[Tensor, ...]:
        rstd = _rstd(x, axes, eps)
        return _times(x * rstd, weight), rstd

    return core.vector(normalise, x, weight, into=[blank(x), blank(x, torch.float32, reduced=axes)], whole=axes)


def add_rms_norm(core: Core, x: Tensor, residual: Tensor, weight: Any, eps: float, rank: int = 1) -> tuple[Tensor, ...]:
    """Return y, rstd and the sum.

    Unlike rms_norm, the kernel rounds before the weight. In float16 it normalises the rounded sum.
    """
    axes, dtype = _last(rank), x.dtype

    def normalise(x: Tensor, residual: Tensor, weight: Any) -> tuple[Tensor, ...]:
        added = core.rounded(x + residual, dtype) if dtype is torch.float16 else x + residual
        rstd = _rstd(added, axes, eps)
        return _times(core.rounded(added * rstd, dtype), weight), rstd, added

    into = [blank(x), blank(x, torch.float32, reduced=axes), blank(x)]
    return core.vector(normalise, x, residual, weight, into=into, whole=axes)


def _counted(target: Tensor, weight: Any, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return which rows count, a column of their classes, and each row's weight."""
    kept = target != ignore_index
    classes = (target * kept).long()
    return kept, classes[..., None], _times(kept.float(), weight if weight is None else weight[classes].float())


def nll_loss(core: Core, log_p: Tensor, target: Tensor, reduction: str, ignore_index: int, weight: Any = None) -> Any:
    """Return the loss, and the rows' total weight."""
    kept, classes, shares = _counted(target, weight, ignore_index)
    losses = (-log_p.gather(-1, classes)[..., 0].float() * shares).masked_fill(~kept, 0)
    if reduction != "none":
        losses = losses.sum() / shares.sum() if reduction == "mean" else losses.sum()
    return core.narrow(losses, log_p.dtype), core.narrow(shares.sum(), log_p.dtype)


def nll_loss_backward(
    core: Core, grad: Tensor, log_p: Tensor, target: Tensor, reduction: str, ignore_index: int, weight: Any = None
) -> Tensor:
    kept, classes, shares = _counted(target, weight, ignore_index)
    pulls = (-grad.float() * shares / (shares.sum() if reduction == "mean" else 1)).masked_fill(~kept, 0)
    return log_p.new_zeros(log_p.shape).scatter_(-1, classes, core.narrow(pulls, log_p.dtype)[..., None])


def dynamic_quant(core: Core, x: Tensor, smooth: Any = None, levels: int = 127) -> tuple[Tensor, Tensor]:
    """Return the int8 codes and their scale. An all-zero row, which is not documented, gives zeros for both."""

    def quantise(x: Tensor, smooth: Any) -> tuple[Tensor, Tensor]:
        x = _times(x, smooth)
        k = levels / x.abs().amax(-1, keepdim=True)
        return (x * k).round().nan_to_num().clamp(-levels - 1, levels), 1 / k

    into = [blank(x, torch.int8), blank(x, torch.float32, reduced=[-1])]
    y, scale = core.vector(quantise, x, smooth, into=into, whole=[-1])
    return y, scale[..., 0]
