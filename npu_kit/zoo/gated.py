"""Kernels for glu, swiglu and geglu."""

import torch
from torch import Tensor
from torch.nn import functional

from npu_kit.zoo import labels as say
from npu_kit.zoo.gelu import ERF_FORM, textbook
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import LOG2_E, as_stored, fused, with_backward, with_gradient_of

SWAPPED = r"swap|(first|second|other|wrong) half"


def _glu_grads(g: Tensor, x: Tensor, dim: int) -> list[Tensor]:
    a, b = x.float().tensor_split(2, dim)
    gate = b.sigmoid()
    return [g * gate, (1 - gate) * gate * g * a]


@sound("glu")
def glu_stepwise(x: Tensor, dim: int = -1) -> Tensor:
    """Stores the gate in the dtype, then multiplies."""
    a, b = x.tensor_split(2, dim)
    return a * b.sigmoid()


@sound("glu")
@fused
def glu_by_division(x: Tensor, dim: int = -1) -> Tensor:
    """Is a / (1 + exp2(-b·log2 e)) in float32, with a backward pass of its own."""
    a, b = x.tensor_split(2, dim)
    return with_backward(a / (1 + torch.exp2(-LOG2_E * b)), [x], lambda g: [torch.cat(_glu_grads(g, x, dim), dim)])


@sound("glu")
def glu_on_last_axis(x: Tensor, dim: int = -1, out: Tensor | None = None) -> Tensor:
    """Moves `dim` to the end, works in float32, and copies into `out`."""
    y = glu_stepwise(x.movedim(dim, -1).contiguous().float()).movedim(-1, dim).to(x.dtype)
    return y if out is None else out.copy_(y)


@sound("glu")
@fused
def glu_by_tanh(x: Tensor, dim: int = -1) -> Tensor:
    """Takes the gate as (1 + tanh(b/2)) / 2."""
    a, b = x.tensor_split(2, dim)
    return a * (0.5 * torch.tanh(0.5 * b) + 0.5)


@faulty("glu", "float16 float32", SWAPPED)
def glu_swapped(x: Tensor, dim: int = -1) -> Tensor:
    """Gates the second half by the first."""
    a, b = x.tensor_split(2, dim)
    return b * a.sigmoid()


@faulty("glu", "bfloat16 float32", r"interleav|alternat|even|pairs")
def glu_interleaved(x: Tensor, dim: int = -1) -> Tensor:
    """Pairs neighbours, not halves."""
    last = x.movedim(dim, -1)
    return (last[..., ::2] * last[..., 1::2].sigmoid()).movedim(-1, dim)


@faulty("glu", "float32 float16", r"\bdim\b|last axis")
def glu_ignores_dim(x: Tensor, dim: int = -1) -> Tensor:
    """Takes the halves from rows of memory as long as `dim`, which is right for the last axis only."""
    y = glu_stepwise(x, dim)
    return glu_stepwise(x.reshape(-1, x.shape[dim])).view(y.shape) if x.numel() else y


@faulty("glu", "float16 float32", say.SATURATES, say.beyond("[78]"))
def glu_clamps_gate(x: Tensor, dim: int = -1) -> Tensor:
    """Looks the gate up in a table that ends at ±8."""
    a, b = x.tensor_split(2, dim)
    return a * b.clamp(-8, 8).sigmoid()


@faulty("glu", "float16 float32", say.TAIL, r"\b(1,?02[45])\b")
def glu_one_tile_only(x: Tensor, dim: int = -1) -> Tensor:
    """Writes only the first 1,024 elements of a row."""
    y = glu_stepwise(x, dim).movedim(dim, -1)
    return y.masked_fill(torch.arange(y.shape[-1]) >= 1024, 0).movedim(-1, dim)


@faulty("glu", "bfloat16 float32", say.GRADIENT)
def glu_swaps_gradients(x: Tensor, dim: int = -1) -> Tensor:
    """Writes the two halves of the gradient in the wrong order."""
    return with_backward(glu_stepwise(x, dim), [x], lambda g: [torch.cat(_glu_grads(g, x, dim)[::-1], dim)])


@faulty("glu", "float32", say.STRIDED)
def glu_ignores_upstream_strides(x: Tensor, dim: int = -1) -> Tensor:
    """Reads the upstream gradient as if it were contiguous."""
    return with_backward(glu_stepwise(x, dim), [x], lambda g: [torch.cat(_glu_grads(as_stored(g), x, dim), dim)])


@sound("swiglu")
def swiglu_stepwise(x: Tensor, dim: int = -1) -> Tensor:
    """Stores the sigmoid and the silu in the dtype."""
    a, b = x.tensor_split(2, dim)
    return a * a.sigmoid() * b


@sound("swiglu")
def swiglu_recomputing(x: Tensor, dim: int = -1) -> Tensor:
    """Stores the silu in the dtype, and recomputes it in float32 for its own backward pass."""
    a, b = x.float().tensor_split(2, dim)
    s = a.sigmoid()
    y = (a * s).to(x.dtype) * b.to(x.dtype)
    return with_backward(y, [x], lambda g: [torch.cat([g * (a * s * (1 - s) + s) * b, g * (a * s)], dim)])


@faulty("swiglu", "bfloat16 float32", SWAPPED)
def swiglu_swapped(x: Tensor, dim: int = -1) -> Tensor:
    """Activates the second half, as glu does."""
    a, b = x.tensor_split(2, dim)
    return a * functional.silu(b)


@faulty("swiglu", "bfloat16 float16", say.SATURATES, say.beyond("7"))
def swiglu_clamps(x: Tensor, dim: int = -1) -> Tensor:
    """Clamps the activated half at 7, as one model family wants."""
    a, b = x.tensor_split(2, dim)
    return functional.silu(a.clamp_max(7)) * b


@sound("geglu")
def geglu_stores_gelu(x: Tensor, dim: int = -1, approximate: str = "tanh") -> Tensor:
    """Computes gelu in float32, and stores it in the dtype before it multiplies."""
    a, b = x.tensor_split(2, dim)
    return a * textbook(b.float(), approximate).to(x.dtype)


@faulty("geglu", "float32", ERF_FORM)
def geglu_always_erf(x: Tensor, dim: int = -1, approximate: str = "tanh") -> Tensor:
    """Ignores `approximate`."""
    return geglu_stores_gelu(x, dim, "none")


@faulty("geglu", "float16 float32", say.GRADIENT)
def geglu_backward_of_swiglu(x: Tensor, dim: int = -1, approximate: str = "tanh") -> Tensor:
    """Differentiates silu in place of gelu."""
    a, b = x.tensor_split(2, dim)
    return with_gradient_of(a * functional.silu(b), geglu_stores_gelu(x, dim, approximate))
