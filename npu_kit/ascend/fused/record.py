"""The record that holds all that npu_kit knows about one of torch_npu's fused ops."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.limits import Limits
from npu_kit.errors import BadInput
from npu_kit.ops import find_op
from npu_kit.ops.op import Input, Options, Plain, Shape
from npu_kit.reading.reading import NotCovered, Reading, only_if

Results = tuple[Tensor, ...]


class Mode(Plain):
    """A reference for calls of a fused op that no catalogue op describes. It judges calls that a program made."""

    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        raise BadInput(
            f"No case can be drawn for {self.name}. Use nk.watch on a program, or nk.reopen on a saved call."
        )


@dataclass(frozen=True)
class Fused:
    """One fused op. `name` is its name in torch_npu, and `op` is the catalogue op that it computes.

    A second use of one torch_npu op has a record of its own, with a suffix: `npu_fusion_attention__tnd`.

    limits      The calls that its manual allows.
    launch      Takes the catalogue op's inputs and options, and calls torch_npu. Reproducers copy its source, so it
                imports torch_npu itself and uses no global but `torch`. Without it, `check` cannot run the op.
    read        Takes torch_npu's arguments, and returns the `Reading` of that call. A first parameter that torch_npu
                calls `x` is `input` here. Without it, `watch` cannot judge the op.
    modes       The references that `read` may name, besides the catalogue's ops.
    emulate     The kernel of the device `emu`. Takes a `Core`, then the catalogue op's inputs and options. Without it,
                `emu` runs the same kernel as for the variant "torch".
    stand_in    The stand-in's `torch.ops.npu.<name>`. Takes a `Core`, then CPU tensors and other arguments by their
                names in `stand_in/schemas.txt`. An argument that it lacks is refused, unless it has its default.
    other_ops   More such functions, each registered under its own name. Most are backward ops.
    wrappers    The same, but they take no `Core`, and get the device's tensors.
    is_default  `check` runs it, and not torch's kernel, if the case names no variant.
    survey      Keywords of `check` for a survey, if the catalogue op's defaults do not suit it.
    """

    name: str
    op: str
    limits: Limits | None = None
    launch: Callable[..., Any] | None = None
    read: Callable[..., Reading] | None = None
    modes: tuple[Mode, ...] = ()
    emulate: Callable[..., Any] | None = None
    stand_in: Callable[..., Any] | None = None
    other_ops: tuple[Callable[..., Any], ...] = ()
    wrappers: tuple[Callable[..., Any], ...] = ()
    is_default: bool = False
    survey: Mapping[str, Any] = field(default_factory=dict)


def only_at_defaults(given: dict[str, Any], **defaults: Any) -> None:
    """Raise `NotCovered` unless each argument has its value in `defaults`. One that has none must be None or zero."""
    for name, value in given.items():
        only_if(not isinstance(value, Tensor) and (value == defaults[name] if name in defaults else not value), name)


def undefined(count: int, where: str) -> list[str]:
    """Return the note for rows of a result that the op does not define, if there are any."""
    return [f"Not judged: {count} rows {where}, for which the op defines no result."] * (count > 0)


def shapes_of(reading: Reading) -> list[Shape]:
    """Return the shapes of a reading's outputs. Raise `NotCovered` if its tensors do not fit each other."""
    op = find_op(reading.op)
    try:
        return op.output_shapes(reading.arranged(reading.first.dtype, autocast=False), op.settings(reading.options))
    except BadInput as error:
        raise NotCovered(f"these tensors: {str(error).rstrip('.')}") from None


def stand_in_by(core: Core, reading: Reading, blanks: Sequence[Tensor], **kernels: Callable[..., Any]) -> Results:
    """Compute a call for the stand-in as it is read: by the kernel under its op's name, or else by that op's formula.

    `blanks` are zeros with the shapes and dtypes of its results. What the op does not define stays so.
    """
    tensors = [*blanks, *(x.tensor for x in reading.operands if x.tensor is not None)]
    is_newer = any(x.itemsize == 1 and x.is_floating_point() for x in tensors) or "e2m1" in reading.options.values()
    expect(core.chip.family == "950" or not is_newer, "float8, float4 and MX need a 950")
    kernel = partial(kernels[reading.op], core) if reading.op in kernels else None
    filled = reading.computed(blanks, kernel=kernel) if any(map(math.prod, shapes_of(reading))) else {}
    return tuple(filled.get(index, blank) for index, blank in enumerate(blanks))
