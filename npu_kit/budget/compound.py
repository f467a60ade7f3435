"""Decompositions of the primitives for which torch has none, or one that is less careful than kernels are."""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.marks import either
from npu_kit.budget.training import DECOMPOSITIONS as OF_TRAINING
from npu_kit.budget.windows import DECOMPOSITIONS as OVER_WINDOWS

aten = torch.ops.aten


def _var_mean(
    x: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Any:
    """Return the variance and the mean, in two passes. A kernel that takes E[x²] - E[x]² cancels, and fails."""
    dim, correction = (None, dim) if isinstance(dim, bool) else (dim, unbiased if correction is None else correction)
    axes = list(dim or range(x.dim()))
    mean = x.mean(axes, keepdim=True)
    centred, count = x - mean, math.prod(x.shape[axis] for axis in axes if x.dim())
    variance = (centred * centred).mean(axes, keepdim=keepdim)
    freedom = count - (1 if correction is None else correction)
    return variance * (count / freedom if freedom > 0 else math.inf), mean.view(variance.shape)


def _std_mean(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*arguments, **keywords)
    return variance.sqrt(), mean


def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x, dim, keepdim = (x.flatten(), 0, False) if dim is None or not x.dim() else (x, dim, keepdim)
    if not x.shape[dim]:
        return torch.ones_like(x.sum(dim, keepdim))
    last = _scan(torch.mul, x, dim).narrow(dim, -1, 1)
    return last if keepdim else last.squeeze(dim)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    turn = torch.where(x.signbit(), torch.full_like(y, math.pi).copysign(y), 0.0)
    return torch.where((x == 0) & (y == 0), 0.0, (y / x.masked_fill((x == 0) & (y == 0), 1)).atan()) + turn


def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    """Return logit's gradient. Without an eps it is NaN wherever logit is."""
    slope = grad / (x * (1 - x))
    return slope + 0 * x.logit() if eps is None else slope.masked_fill((x < eps) | (x > 1 - eps), 0)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> Any:
    """Return batch norm's output, mean and rstd. Like kernels, it keeps the statistics in the weight's dtype."""
    axes, by_channel = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
    kept = next(each.dtype for each in (weight, mean, x) if each is not None)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    running, count = (mean, var), x.numel() // max(x.shape[1], 1)
    if training:
        var, mean = _var_mean(wide, axes, correction=0)
        for statistic, now in zip(running, (mean, var * (count / max(count - 1, 1))), strict=True):
            if statistic is not None:
                statistic.copy_((1 - momentum) * statistic + momentum * now.to(kept))
    mean, rstd = mean.to(kept), (var.to(wide.dtype) + eps).rsqrt().to(kept)
    factor = rstd.to(wide.dtype) if weight is None else rstd.to(wide.dtype) * weight
    y = (wide - mean.view(by_channel)) * factor.view(by_channel)
    if not training:  # kernels fold the constants into one factor and one shift
        y = either(y, wide * factor.view(by_channel) - (mean * factor).view(by_channel))
    y = y if bias is None else y + bias.view(by_channel)
    return y.to(x.dtype), *((mean, rstd) if training else (x.new_empty(0), x.new_empty(0)))


def _scan(combine: Callable[..., Tensor], x: Tensor, dim: int) -> Tensor:
    """Return the running `combine` along `dim`, by doubling. Each result meets as many roundings as one by one."""
    reach, length = 1, x.shape[dim] if x.dim() else 1
    while reach < length:
        later = combine(x.narrow(dim, 0, length - reach), x.narrow(dim, reach, length - reach))
        x, reach = torch.cat([x.narrow(dim, 0, reach), later], dim), 2 * reach
    return x.clone()


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False, *, skips_nan: bool) -> Any:
    if dim is None:
        return _median(x.flatten(), 0, skips_nan=skips_nan)[0] if x.numel() else x.new_full((), math.nan)
    nans, length = x.isnan().sum(dim, keepdim=True), x.shape[dim] if x.dim() else 1
    middle = (
        (length - nans - 1).clamp_min(0) // 2 if skips_nan else torch.where(nans > 0, length - 1, (length - 1) // 2)
    )
    return tuple(part.gather(dim, middle) if keepdim else part.gather(dim, middle).squeeze(dim) for part in x.sort(dim))


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    parts = [part.narrow(dim, k - 1, 1) if x.dim() else part for part in x.sort(dim)]
    return tuple(part.clone() if keepdim else part.squeeze(dim).clone() for part in parts)


def _distances(a: Tensor, b: Tensor, p: float, *_: Any) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: bool = False,
    mode: int = 0,
    __: bool = False,
    scales: Any = None,
    closed: bool = False,
    padding: int = -1,
) -> Any:
    rows, ends = weight[indices] if scales is None else weight[indices] * scales[:, None], offsets.tolist()
    bags = [
        rows[a:b][indices[a:b] != padding] for a, b in zip(ends, ends[1:] + [len(indices)] * (not closed), strict=False)
    ]
    pool = (torch.sum, torch.mean, torch.amax)[mode]
    pooled = [pool(bag, 0) if len(bag) else bag.sum(0) for bag in bags]
    return (
        torch.stack(pooled) if pooled else rows[:0].clone(),
        offsets,
        offsets,
        offsets,
    )  # the rest is for the backward pass


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True) -> Any:
    if how not in ("sum", "mean"):
        return NotImplemented
    count = torch.zeros_like(x, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index))
    summed = (x if include_self else x.masked_fill(count > 0, 0)).scatter_add(dim, index, source)
    return summed if how == "sum" else summed / (count + include_self).clamp_min(1)


def _grouped_mm(a: Tensor, b: Tensor, offsets: Any = None, bias: Any = None, dtype: Any = None) -> Any:
    """Multiply matrices by groups.

    Each group is a stretch of the axis that only the operand of rank 2 has, or of the summed axis if both have rank 2.
    """
    if offsets is None or bias is not None or a.dim() > 2:
        return a @ b if offsets is None and bias is None else NotImplemented
    spans = [slice(*ends) for ends in itertools.pairwise([0, *offsets.tolist()])]
    if b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    rest = a.new_zeros((len(a) - spans[-1].stop, b.shape[-1]))
    return torch.cat([*(a[span] @ own for span, own in zip(spans, b, strict=True)), rest])


def _trilinear(factors: list[Tensor], axes: Any) -> Tensor:
    widened = [reduce(torch.unsqueeze, sorted(own), x) for x, own in zip(factors, axes, strict=False)]
    return (widened[0] * widened[1] * widened[2]).sum(axes[3])


def _scaled_mm(
    a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, bias: Any = None, _: Any = None, dtype: Any = None, *__: Any
) -> Tensor:
    y = (a.float() @ b.float()) * of_a * of_b
    return (y if bias is None else y + bias).to(dtype or a.dtype)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **OVER_WINDOWS,
    **OF_TRAINING,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": lambda *given: _batch_norm(*given[:3], *[None] * (8 - len(given)), *given[3:]),
    "_batch_norm_with_update": lambda *given: (*_batch_norm(*given[:5] + (True,) + given[5:]), torch.empty(0).byte()),
    "scatter_reduce": _scatter_reduce,
    "index_reduce": lambda x, dim, index, source, *rest, **named: x.scatter_reduce(
        dim,
        index.view([-1 if at == dim % x.dim() else 1 for at in range(x.dim())]).expand(source.shape),
        source,
        *rest,
        **named,
    ),
    "_logcumsumexp": partial(_scan, torch.logaddexp),
    "logcumsumexp": partial(_scan, torch.logaddexp),
    "median": partial(_median, skips_nan=False),
    "nanmedian": partial(_median, skips_nan=True),
    "kthvalue": _kthvalue,
    "_cdist_forward": _distances,
    "_pdist_forward": lambda x, p=2: _distances(x, x, p)[tuple(torch.triu_indices(len(x), len(x), 1))],
    "_embedding_bag_forward_only": _bags,
    "_grouped_mm": _grouped_mm,
    "_scaled_mm": _scaled_mm,
    "_trilinear": lambda a, b, c, *axes: _trilinear([a, b, c], axes),
    "addbmm": lambda x, a, b, *, beta=1, alpha=1: alpha * (a @ b).sum(0) + (beta * x if beta else 0),
    "fmax": lambda a, b: torch.maximum(a.where(~a.isnan(), b), b.where(~b.isnan(), a)),
    "fmin": lambda a, b: torch.minimum(a.where(~a.isnan(), b), b.where(~b.isnan(), a)),
    "masked_select": lambda x, mask: torch.broadcast_tensors(x, mask)[0][torch.broadcast_tensors(x, mask)[1]],
    "angle": lambda x: (x < 0) * torch.full_like(x, math.pi) + x * 0,
    "nonzero": lambda x: aten.nonzero(x != 0) if x.is_floating_point() else NotImplemented,
    "_linalg_check_errors": lambda *_, **__: None,
    "_assert_tensor_metadata": lambda *_, **__: None,
    "_assert_async": lambda *_, **__: None,
    "var_mean": _var_mean,
    "std_mean": _std_mean,
    "var": lambda *arguments, **keywords: _var_mean(*arguments, **keywords)[0],
    "std": lambda *arguments, **keywords: _std_mean(*arguments, **keywords)[0],
    "prod": _prod,
    "cumprod": lambda x, dim, *, dtype=None: _scan(torch.mul, x, dim),
    "xlogy": lambda x, y: x * torch.where((x == 0) & (y == y), 1.0, y).log(),
    "logit_backward": _logit_backward,
    **dict.fromkeys(
        ("softshrink_backward", "hardshrink_backward"), lambda grad, x, limit: grad.masked_fill(x.abs() <= limit, 0)
    ),
    "atan2": _atan2,
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "remainder": lambda x, y: x - (x / y).floor() * y,
    "fmod": lambda x, y: x - (x / y).trunc() * y,
    "floor_divide": lambda x, y: (x / y).floor(),
}
