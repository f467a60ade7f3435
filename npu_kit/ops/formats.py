"""Number formats of 8 bits or fewer, as data, and the scales that go with them.

Every format saturates: a value beyond its range, Inf included, becomes its largest. NaN stays NaN in float8, and is 0
in the others. A packed format holds two values in a byte, the first in the low nibble.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from npu_kit.budget.marks import encoded

Mode = Literal["even", "away", "floor", "trunc"]  # the first two are to nearest, and say where ties go
_TO_WHOLE: dict[str, Callable[[Tensor], Tensor]] = {
    "even": torch.round,
    "away": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "floor": torch.floor,
    "trunc": torch.trunc,
}
E8M0_BIAS = 127  # an MX scale is the byte e + 127 for 2^e


@dataclass(frozen=True)
class Format:
    storage: torch.dtype
    largest: float
    mantissa: int | None = None  # bits; None for integers
    least_exponent: int = 0  # of a normal number
    nibbles: tuple[float, ...] = ()  # of a packed format: the value of each code

    @property
    def top_exponent(self) -> int:
        return int(self.largest).bit_length() - 1

    @property
    def per_byte(self) -> int:
        return 2 if self.nibbles else 1

    def rounded(self, x: Tensor, mode: Mode = "even") -> Tensor:
        """Round `x` to the values of this format, and return them in x's dtype."""
        if self.mantissa is None:
            return _TO_WHOLE[mode](x).clamp(-self.largest - 1, self.largest).nan_to_num(0.0)
        x = x.clamp(-self.largest, self.largest)
        step = torch.exp2((x.frexp().exponent - 1).clamp_min(self.least_exponent).to(x.dtype) - self.mantissa)
        return _TO_WHOLE[mode]((x.nan_to_num(0.0) if self.nibbles else x) / step) * step

    def encode(self, x: Tensor, mode: Mode = "even") -> Tensor:
        """Round `x` to this format, and return it in the storage dtype, packed if the format is."""
        values = self.rounded(x, mode)
        if not self.nibbles:
            return values.to(self.storage)
        if self.mantissa is None:
            codes = values.long() & 15
        else:
            codes = torch.bucketize(values.abs(), values.new_tensor(self.nibbles[:8])) + 8 * values.signbit()
        return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)

    def decode(self, stored: Tensor) -> Tensor:
        """Return stored values as float32."""
        if not self.nibbles:
            return stored.float()
        codes = torch.stack([stored & 15, stored >> 4], -1).flatten(-2)
        return torch.tensor(self.nibbles, dtype=torch.float32, device=stored.device)[codes.long()]

    def stored(self, x: Tensor, mode: Mode = "even") -> Tensor:
        """Encode a formula's result. The budget then accepts either neighbour only where it straddles the tie."""
        if self.storage.is_floating_point and mode == "even":
            return x.clamp(-self.largest, self.largest).to(self.storage)
        return encoded(x, partial(self.encode, mode=mode), self.decode)


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FORMATS = {
    "e4m3": Format(torch.float8_e4m3fn, 448, 3, -6),
    "e5m2": Format(torch.float8_e5m2, 57344, 2, -14),
    "e2m1": Format(torch.uint8, 6, 1, 0, (*_E2M1, *(-value for value in _E2M1))),
    "int8": Format(torch.int8, 127),
    "int4": Format(torch.uint8, 7, nibbles=(*range(8), *range(-8, 0))),
}


def in_blocks(x: Tensor, size: int) -> Tensor:
    """Split the last axis into (blocks, size). A short last block is padded with zeros; size 0 is the whole axis."""
    size = size or max(x.shape[-1], 1)
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (count_of(x.shape[-1], size), size))


def count_of(length: int, size: int) -> int:
    """Return the number of blocks of `size` that cover a length. A size of 0 means one block."""
    return -(-length // size) if size else 1


def spread(scales: Tensor, size: int, length: int) -> Tensor:
    """Repeat each block's scale for every element of the last axis. A single scale is left to broadcast."""
    return scales if scales.shape[-1] == 1 else scales.repeat_interleave(size, -1)[..., :length]


def scales_of(x: Tensor, element: Format, size: int, *, per_tensor: bool = False) -> Tensor:
    """Return the scales that map each block's largest magnitude to the format's. A case's inputs are drawn so."""
    top = in_blocks(x.float().nan_to_num(0.0, 0.0, 0.0), size).abs().amax(-1)
    top = top.amax((0, 1), keepdim=True) if per_tensor else top
    return (top / element.largest).masked_fill(top == 0, 1)


def quantised(x: Tensor, element: Format, size: int, *, per_tensor: bool = False) -> Tensor:
    """Divide `x` by its `scales_of`, and encode it."""
    return element.encode(x.float() / spread(scales_of(x, element, size, per_tensor=per_tensor), size, x.shape[-1]))
