"""Parse the patterns that describe an input of a user's op, such as `... 2*d` or `rows: index(classes)`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from npu_kit.errors import BadInput
from npu_kit.ops.op import Shape

ANY = "..."
Lengths = dict[str, Shape]  # by axis name; only `...` may stand for other than one length

_AXIS = re.compile(r"(?:([1-9]\d*)\*)?([a-z_]\w*)|(\d+)|\.\.\.")
_CONTENT = re.compile(r"(bool|u?int\d+|b?float\d+)?\s*(?:index\(\s*(\w+)\s*\)|(.+))?")
DRAWN_AS = {
    "bool": "choice(0, 1, 1)",
    "int8": "integers(-127, 127)",
    "uint8": "integers(0, 255)",
    **dict.fromkeys(("int16", "int32", "int64"), "integers(0, 100)"),
    **dict.fromkeys(("float32", "float16", "bfloat16"), None),
}


@dataclass(frozen=True)
class Pattern:
    """The axes, dtype and values of one input. An axis is a factor and a name; a fixed length has the name ""."""

    text: str
    axes: tuple[tuple[int, str], ...]
    values: str | None = None
    dtype: torch.dtype | None = None  # where it is not the case's
    indexes: str | None = None  # the axis that its values point into

    @classmethod
    def parse(cls, name: str, description: object) -> "Pattern":
        if not isinstance(description, str):
            raise BadInput(f'Describe the input {name} by its axes, as in {name}="... d", not as {description!r}.')
        text, _, content = (part.strip() for part in description.lower().replace("…", ANY).partition(":"))
        axes = []
        for word in re.sub(r"\s*\*\s*", "*", text.strip("()[]")).replace(",", " ").split():
            if not (axis := _AXIS.fullmatch(word)):
                raise BadInput(f"Cannot read the axis {word!r} of {name}. An axis is written d, 2*d, 3 or ...")
            axes.append((int(axis[1] or axis[3] or 1), axis[2] or ("" if axis[3] else ANY)))
        if axes.count((1, ANY)) > 1:
            raise BadInput(f"The axes of {name} hold ... twice.")
        dtype, indexes, values = found.groups() if (found := _CONTENT.fullmatch(content)) else (None, None, content)
        dtype = dtype or ("int64" if indexes else None)
        if dtype not in (None, *DRAWN_AS) or (indexes and "int" not in str(dtype)):
            raise BadInput(f"{name} cannot be {dtype}. The dtypes are {', '.join(DRAWN_AS)}; an index is an integer.")
        values = values or DRAWN_AS.get(dtype or "")
        return cls(text, tuple(axes), values, getattr(torch, dtype) if dtype else None, indexes)

    @property
    def names(self) -> list[str]:
        return [name for _, name in self.axes if name]

    def shape(self, lengths: Lengths) -> Shape:
        return tuple(factor * n for factor, name in self.axes for n in (lengths[name] if name else (1,)))

    def match(self, name: str, shape: Sequence[int], lengths: Lengths) -> None:
        """Add to `lengths` those that `shape` gives the axes.

        Raise `BadInput` if it contradicts those already there.
        """
        extra = len(shape) - len(self.axes)
        known = ", ".join(
            f"{axis} = {_shown_length(axis, lengths)}" for axis in dict.fromkeys(self.names) if axis in lengths
        )
        rest = tuple(shape)
        if extra == 0 or (extra >= -1 and ANY in self.names):
            for factor, axis in self.axes:
                count = extra + 1 if axis == ANY else 1
                own, rest = tuple(n // factor if factor else 0 for n in rest[:count]), rest[count:]
                lengths.setdefault(axis, own)
            if self.shape(lengths) == tuple(shape):
                return
        raise BadInput(f"{name} must be ({self.text}){known and f' with {known}'}, but has the shape {tuple(shape)}")

    def place(self, axis: str, offset: int, lengths: Lengths) -> int | None:
        """Return the position of an axis in this input, or None if it has none. `offset` counts within `...`."""
        for position, (_, name) in enumerate(self.axes):
            if name == axis:
                return len(Pattern("", self.axes[:position]).shape(lengths)) + offset
        return None


def _shown_length(axis: str, lengths: Lengths) -> object:
    return lengths[axis] if axis == ANY else lengths[axis][0]


def default_shape(first: Pattern, sizes: Mapping[str, int]) -> Shape:
    """Return a shape of some thousands of elements for the first input, with lengths that end in a partial tile."""
    rank = len(first.axes) + (first.axes == ((1, ANY),))
    usual = {1: (1031,), 2: (64, 257), 3: (4, 37, 65)}.get(rank, (2,) * (rank - 3) + (3, 19, 32))
    lengths: Lengths = {name: (n,) for (_, name), n in zip(first.axes, usual, strict=False)}
    lengths |= {ANY: usual} if first.axes == ((1, ANY),) else {}
    return first.shape(lengths | {name: (n,) for name, n in sizes.items()})
