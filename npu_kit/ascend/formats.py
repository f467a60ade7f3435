"""Ascend's storage formats: what a cast gives, and where each element then lies."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import pad

NCHW, NHWC, ND, NC1HWC0, FRACTAL_Z, FRACTAL_NZ, NCDHW = 0, 1, 2, 3, 4, 29, 30
BASE_OF = {NC1HWC0: NCHW, FRACTAL_Z: NCHW, FRACTAL_NZ: ND}  # the blocked ("internal") formats
BLOCK = 16


def granted(wanted: int, rank: int) -> int:
    """Return the format that a cast really gives. A tensor with too few axes for a blocked format stays ND."""
    return ND if wanted in BASE_OF and rank < (2 if wanted == FRACTAL_NZ else 1) else wanted


def _as_nchw(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape) if len(shape) == 4 else (1, *shape, 1, 1)[:4]


def _blocks(x: Tensor, axis: int, size: int) -> Tensor:
    """Split one axis into (blocks, size), with zeros after its end."""
    count = math.ceil(x.shape[axis] / size)
    after = (0, 0) * (x.dim() - 1 - axis % x.dim())
    return pad(x, (*after, 0, count * size - x.shape[axis])).unflatten(axis, (count, size))


def pack(x: Tensor, storage_format: int) -> Tensor:
    """Return the storage of `x` in a format, padding included."""
    if storage_format not in BASE_OF:
        return x
    if storage_format == FRACTAL_NZ:
        columns = _blocks(x, -1, 32 if x.element_size() == 1 else BLOCK).movedim(-2, -3)
        return _blocks(columns, -2, BLOCK).contiguous()
    channels = _blocks(x.reshape(_as_nchw(x.shape)), 1, BLOCK).movedim(2, -1)
    if storage_format == NC1HWC0:
        return channels.contiguous()
    return _blocks(channels.flatten(1, 3).transpose(0, 1), 1, BLOCK).contiguous()


def unpack(storage: Tensor, storage_format: int, shape: Sequence[int]) -> Tensor:
    if storage_format not in BASE_OF:
        return storage
    if storage_format == FRACTAL_NZ:
        return storage.flatten(-3, -2).movedim(-3, -2).flatten(-2)[..., : shape[-2], : shape[-1]].contiguous()
    batch, channels, height, width = _as_nchw(shape)
    if storage_format == FRACTAL_Z:
        by_batch = storage.flatten(1, 2)[:, :batch].transpose(0, 1)
        storage = by_batch.unflatten(1, (math.ceil(channels / BLOCK), height, width))
    return storage.movedim(-1, 2).flatten(1, 2)[:, :channels].reshape(tuple(shape)).contiguous()
