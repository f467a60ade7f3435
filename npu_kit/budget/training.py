"""Decompositions of the fused kernels of training: optimizers, the loss scaler's, and the CPU's attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


def _unscaled(grad: Tensor, maximize: bool, grad_scale: Tensor | None) -> Tensor:
    if grad_scale is not None:
        grad.div_(grad_scale)
    return -grad if maximize else grad


def _adam(
    parameters: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    is_decoupled: bool,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for at, (x, mean, square) in enumerate(zip(parameters, means, squares, strict=True) if not found_inf else ()):
        grad, step = _unscaled(grads[at], maximize, grad_scale), steps[at].item()
        if weight_decay and is_decoupled:
            x.mul_(1 - lr * weight_decay)
        elif weight_decay:
            grad = grad + weight_decay * x
        mean.copy_(mean + (1 - beta1) * (grad - mean))
        square.copy_(beta2 * square + (1 - beta2) * (grad * grad))
        if amsgrad:
            square = peaks[at].copy_(torch.maximum(peaks[at], square))
        x.sub_(lr / (1 - beta1**step) * mean / (square.sqrt() / math.sqrt(1 - beta2**step) + eps))


def _sgd(
    parameters: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for at, x in enumerate(parameters if not found_inf else ()):
        grad = _unscaled(grads[at], maximize, grad_scale)
        grad = grad + weight_decay * x if weight_decay else grad
        if momentum:
            velocity = velocities[at]
            velocity.copy_(grad if is_first_step else momentum * velocity + (1 - dampening) * grad)
            grad = grad + momentum * velocity if nesterov else velocity
        x.sub_(lr * grad)


def _adagrad(
    parameters: Tensors,
    grads: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for x, grad, summed, step in zip(parameters, grads, sums, steps, strict=True) if not found_inf else ():
        grad = _unscaled(grad, maximize, grad_scale)
        grad = grad + weight_decay * x if weight_decay else grad
        x.sub_(lr / (1 + (step.item() - 1) * lr_decay) * grad / (summed.add_(grad * grad).sqrt() + eps))


def _unscale(grads: Tensors, found_inf: Tensor, inverse: Tensor) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(inverse.reshape(()))


def _update_scale(scale: Tensor, calm: Tensor, found_inf: Tensor, growth: float, backoff: float, every: int) -> Tensor:
    steps = 0 if found_inf else int(calm) + 1
    calm.fill_(steps % every)
    return scale.mul_(backoff if found_inf else growth if steps == every else 1.0)


def _scores(q: Tensor, k: Tensor, is_causal: bool, mask: Tensor | None, scale: float) -> Tensor:
    scores = q @ k.mT * scale
    scores = scores if mask is None else scores + mask
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(hidden, -math.inf) if is_causal else scores


def _for_each_head(q: Tensor, x: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, _: float = 0, is_causal: bool = False, *, attn_mask: Any = None, scale: Any = None
) -> tuple[Tensor, Tensor]:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = _scores(q, _for_each_head(q, k), is_causal, attn_mask, scale)
    unseen = scores.isinf().all(-1, keepdim=True)
    scores = scores.masked_fill(unseen, 0)
    return scores.softmax(-1).masked_fill(unseen, 0) @ _for_each_head(q, v), scores.logsumexp(-1).float()


def _attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    logsumexp: Tensor,
    _: float,
    is_causal: bool,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> tuple[Tensor, ...]:
    scale, keys = q.shape[-1] ** -0.5 if scale is None else scale, _for_each_head(q, k)
    weights = (_scores(q, keys, is_causal, attn_mask, scale) - logsumexp[..., None]).exp().to(q.dtype)
    of_scores = weights * (grad @ _for_each_head(q, v).mT - (grad * y).sum(-1, keepdim=True)) * scale
    by_head = of_scores.mT @ q, weights.mT @ grad
    return of_scores @ keys, *(each.unflatten(1, (k.shape[1], -1)).sum(2) for each in by_head)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_fused_adam_": partial(_adam, is_decoupled=False),
    "_fused_adamw_": partial(_adam, is_decoupled=True),
    "_fused_sgd_": _sgd,
    "_fused_adagrad_": _adagrad,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_amp_update_scale_": _update_scale,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}
