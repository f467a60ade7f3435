"""Kernels for softmax, log_softmax and cross_entropy."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import LOG2_E, fused, running_sum, with_backward, with_gradient_of
from npu_kit.zoo.sums import in_order

MAXIMUM = r"\bmax|very negative|underflow"


def _shifted(x: Tensor, dim: int) -> Tensor:
    return x - x.detach().amax(dim, keepdim=True) if x.numel() else x


def _stored(y: Tensor, x: Tensor, dim: int) -> Tensor:
    """Round a softmax to the dtype, and start its backward pass from the rounded values."""
    y = y.detach().to(x.dtype)
    return with_backward(y, [x], lambda g: [y * (g - (g * y).sum(dim, keepdim=True))])


def _online(x: Tensor, dim: int, *, rescale: bool = True) -> tuple[Tensor, Tensor]:
    """Return the maximum and the sum of exponentials, found in one pass over tiles of 128."""
    top, total = torch.tensor(torch.finfo(torch.float32).min), torch.zeros(())
    for tile in x.detach().float().split(128, dim) if x.numel() else ():
        before, top = top, torch.maximum(top, tile.amax(dim, keepdim=True))
        total = total * ((before - top).exp() if rescale else 1) + (tile - top).exp().sum(dim, keepdim=True)
    return top, total


@sound("softmax")
def online(x: Tensor, dim: int = -1) -> Tensor:
    """Finds the maximum and the sum in one pass. Its backward pass starts from the rounded output."""
    top, total = _online(x, dim)
    return _stored((x.float() - top).exp() / total, x, dim)


@sound("softmax")
def by_exp2(x: Tensor, dim: int = -1) -> Tensor:
    """Uses exp2, a sequential float32 sum and one reciprocal a row."""
    e = torch.exp2(_shifted(x.float(), dim) * LOG2_E)
    return _stored(e * (1 / in_order(e.movedim(dim, -1)).unsqueeze(dim)) if x.numel() else e, x, dim)


@sound("softmax")
@fused
def three_passes(x: Tensor, dim: int = -1) -> Tensor:
    """Maximum, sum and division in float32, differentiated by autograd."""
    e = _shifted(x, dim).exp()
    return e / e.sum(dim, keepdim=True)


@faulty("softmax", "float32 float16", MAXIMUM, r"overflow")
def no_maximum(x: Tensor, dim: int = -1) -> Tensor:
    """Does not subtract the maximum."""
    e = x.float().exp()
    return _stored(e / e.sum(dim, keepdim=True), x, dim)


@faulty("softmax", "float16 float32", MAXIMUM, say.beyond(r"[-−]\d"))
def maximum_starts_at_zero(x: Tensor, dim: int = -1) -> Tensor:
    """Starts the running maximum at 0, so a very negative row is 0 / 0."""
    e = (x.float() - _online(x, dim)[0].clamp_min(0)).exp()
    return _stored(e / e.sum(dim, keepdim=True), x, dim)


@faulty("softmax", "float32 bfloat16", say.TAIL, r"padd|\b51[23]\b")
def counts_padding(x: Tensor, dim: int = -1) -> Tensor:
    """Pads rows longer than 512 with zeros, not -Inf, so a row of 517 sums to less than 1."""
    rows, length = x.float().movedim(dim, -1), x.shape[dim]
    padded = functional.pad(rows, (0, -length % 256 if length > 512 else 0))
    return _stored(padded.softmax(-1)[..., :length].movedim(-1, dim), x, dim)


@faulty("softmax", "bfloat16 float32", r"rescal|running max|\b12[89]\b")
def online_without_rescaling(x: Tensor, dim: int = -1) -> Tensor:
    """Does not rescale the sum when a later tile raises the maximum."""
    top, total = _online(x, dim, rescale=False)
    return _stored((x.float() - top).exp() / total, x, dim)


@faulty("softmax", "float16 bfloat16", say.ACCUMULATOR)
def narrow_sum(x: Tensor, dim: int = -1) -> Tensor:
    """Adds tiles of 16 into a 16-bit sum."""
    e = _shifted(x.detach().float(), dim).exp()
    return _stored(e / running_sum([tile.sum(dim, keepdim=True) for tile in e.split(16, dim)], x.dtype), x, dim)


@faulty("softmax", "float16 float32", say.GRADIENT)
def backward_of_sigmoid(x: Tensor, dim: int = -1) -> Tensor:
    """Keeps only the diagonal of the Jacobian."""
    y = three_passes(x, dim=dim)
    return with_backward(y, [x], lambda g: [g * y * (1 - y)])


@sound("log_softmax")
def log_online(x: Tensor, dim: int = -1) -> Tensor:
    """One pass for the maximum and the sum. Its backward pass starts from the rounded output."""
    top, total = _online(x, dim)
    y = (x.detach().float() - top - total.log()).to(x.dtype)
    return with_backward(y, [x], lambda g: [g - y.float().exp() * g.sum(dim, keepdim=True)])


@faulty("log_softmax", "float32 bfloat16", r"log of|log\(softmax|underflow|[-−]inf")
@fused
def log_of_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Takes the log of probabilities that may have underflowed."""
    return with_gradient_of(x.log_softmax(dim), x.softmax(dim).log())


def _losses(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return each row's loss in float32, and the number of targets that are not ignored."""
    classes, counted = min(1, logits.dim() - 1), target != ignore_index
    shifted = _shifted(logits.float(), classes)
    picked = shifted.gather(classes, (target * counted).unsqueeze(classes)).squeeze(classes)
    return torch.where(counted, shifted.exp().sum(classes).log() - picked, 0), counted.sum()


def _reduced(losses: Tensor, count: Tensor | int, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum() / (count if reduction == "mean" else 1)


@sound("cross_entropy")
@fused
def entropy_fused(logits: Tensor, target: Tensor, reduction: str = "mean", ignore_index: int = -100) -> Tensor:
    """Never forms the log-probabilities, and sums the losses in float32."""
    return _reduced(*_losses(logits, target, ignore_index), reduction)


@faulty("cross_entropy", "float32 bfloat16", r"ignor")
@fused
def entropy_counts_ignored(logits: Tensor, target: Tensor, reduction: str = "mean", ignore_index: int = -100) -> Tensor:
    """Divides the mean by all targets, the ignored ones too."""
    return _reduced(_losses(logits, target, ignore_index)[0], target.numel(), reduction)


@faulty("cross_entropy", "float16", say.OVERFLOW, say.ACCUMULATOR)
def entropy_sum_overflows(logits: Tensor, target: Tensor, reduction: str = "mean", ignore_index: int = -100) -> Tensor:
    """The sum of the losses overflows float16 before the mean divides it."""
    losses, count = _losses(logits, target, ignore_index)
    y = _reduced(losses, count, reduction).to(logits.dtype)
    return y * math.inf if reduction == "mean" and losses.sum().to(logits.dtype).isinf() else y


@faulty("cross_entropy", "bfloat16 float32", say.OVERWRITES)
def entropy_overwrites_logits(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Saves memory by keeping the probabilities where the logits were."""
    y = entropy_fused(logits.clone(), target, **options)
    if logits.requires_grad and logits.is_contiguous():
        logits.data.copy_(logits.detach().softmax(-1))
    return y
