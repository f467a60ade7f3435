"""Kernels for relu. Since it has no arithmetic, its faults are those of memory and special values."""

import torch
from torch import Tensor

from npu_kit.zoo import labels as say
from npu_kit.zoo.labels import faulty, sound
from npu_kit.zoo.parts import flushed, in_tail, positions, rounded, with_backward, with_gradient_of


@sound("relu")
def select(x: Tensor) -> Tensor:
    """Compares and selects, so that NaN passes through."""
    return torch.where(x <= 0, 0, x)


@sound("relu")
def tiled(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Works in tiles of 4,096 with a short last one, and honours the strides of `out`."""
    y = torch.cat([select(tile) for tile in x.reshape(-1).split(4096)]).view(x.shape)
    return y if out is None else out.copy_(y)


@sound("relu")
def saved_mask(x: Tensor) -> Tensor:
    """Takes a maximum, and keeps a bit mask for its own backward pass."""
    off = x <= 0
    return with_backward(x.clamp_min(0), [x], lambda g: [g.masked_fill(off, 0)])


@sound("relu", "float32 bfloat16")
def flushing(x: Tensor) -> Tensor:
    """Reads subnormal inputs as zero, as some devices do."""
    return select(flushed(x, x.dtype))


@faulty("relu", "float16 float32 bfloat16", say.NAN)
def drops_nan(x: Tensor) -> Tensor:
    """Uses fmax, so relu(NaN) is 0."""
    return torch.where(x > 0, x, 0)


@faulty("relu", "float32 float16", say.NAN, say.TAIL)
def drops_nan_in_tail(x: Tensor) -> Tensor:
    """The vector body passes NaN on, but the scalar loop after it does not."""
    return select(x).masked_fill(in_tail(x, 16) & x.isnan(), 0)


@faulty("relu", "bfloat16 float32", say.TAIL)
def skips_tail(x: Tensor) -> Tensor:
    """Leaves zeros after the last whole tile of 32."""
    return select(x).masked_fill(in_tail(x, 32), 0)


@faulty("relu", "float16 float32", say.SATURATES, r"relu6", say.beyond("6"))
def capped(x: Tensor) -> Tensor:
    """Is relu6."""
    return select(x).clamp_max(6)


@faulty("relu", "float32", say.FEWER_BITS, r"\b1[01](\.\d)? (correct |mantissa )?bits")
def through_float16(x: Tensor) -> Tensor:
    """Computes float32 in float16."""
    return select(rounded(x, torch.float16))


@faulty("relu", "float32 bfloat16", say.GRADIENT)
def gradient_at_zero(x: Tensor) -> Tensor:
    """Passes the gradient at exactly 0, where torch gives none."""
    return torch.where(x < 0, 0, x)


@faulty("relu", "float16 float32", say.GRADIENT)
def ignores_upstream(x: Tensor) -> Tensor:
    """Returns the mask as the gradient, which is right for an upstream gradient of ones."""
    return with_backward(select(x), [x], lambda g: [(x > 0).float()])


@faulty("relu", "float32 float16", say.OVERWRITES)
def overwrites_input(x: Tensor) -> Tensor:
    """Works in place, unasked."""
    y = select(x)
    if 0 not in x.stride():
        x.data.copy_(y.detach())
    return y


@faulty("relu", "float16 float32", r"outside|bounds|past the end|beyond the end")
def writes_past_out(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Stores whole blocks of 32 bytes, the last one too."""
    if out is None:
        return select(x)
    end, block = int(out.storage_offset()) + out.numel(), 32 // out.element_size()
    room = out.untyped_storage().nbytes() // out.element_size() - end
    if out.is_contiguous():
        out.as_strided([min(-out.numel() % block, room)], [1], end).zero_()
    return out.copy_(select(x))


@faulty("relu", "bfloat16 float32", say.STRIDED, r"align")
def assumes_alignment(x: Tensor) -> Tensor:
    """Rounds the address of its input down to 32 bytes."""
    start = x.storage_offset() - x.storage_offset() % (32 // x.element_size())
    return select(with_gradient_of(x, x.detach().as_strided(x.shape, x.stride(), start)))


@faulty("relu", "float16 float32", r"65,?53[67]|2\^16|16-bit ind")
def index_wraps(x: Tensor) -> Tensor:
    """Indexes with 16 bits."""
    return select(x.reshape(-1)[positions(x) % 2**16])
