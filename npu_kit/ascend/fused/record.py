"""The record that holds all that npu_kit knows about one of torch_npu's fused ops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from npu_kit.ascend.limits import Limits
from npu_kit.reading.reading import Reading, only_if

# Return annotations for stand-in functions. An op's schema needs the number of results.
Two: Any = tuple[Tensor, Tensor]
Three: Any = tuple[Tensor, Tensor, Tensor]
Four: Any = tuple[Tensor, Tensor, Tensor, Tensor]
Six: Any = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]
Eight: Any = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Fused:
    """One fused op. `name` is its name in torch_npu, and `op` is the catalogue op that it computes.

    A second use of one torch_npu op has a record of its own, with a suffix: `npu_fusion_attention__tnd`.

    limits      The calls that its manual allows.
    launch      Takes the catalogue op's inputs and options, and calls torch_npu. Reproducers copy its source, so it
                imports torch_npu itself and uses no global but `torch`. Without it, `check` cannot run the op.
    read        Takes torch_npu's arguments, and returns the `Reading` of that call. A first parameter that torch_npu
                calls `self` or `x` is `input` here. Without it, `watch` cannot judge the op.
    emulate     The kernel of the device `emu`. Takes a `Core`, then the catalogue op's inputs and options. Without it,
                `emu` runs the same kernel as for the variant "torch".
    stand_in    The stand-in's `torch.ops.npu.<name>`. Takes a `Core`, then torch_npu's arguments as CPU tensors. Its
                signature becomes the op's schema.
    other_ops   More such functions, each registered under its own name. Most are backward ops.
    wrappers    Plain functions that the stand-in adds to `torch_npu`. They get the device's tensors.
    is_default  `check` runs it, and not torch's kernel, if the case names no variant.
    survey      Keywords of `check` for a survey, if the catalogue op's defaults do not suit it.
    """

    name: str
    op: str
    limits: Limits | None = None
    launch: Callable[..., Any] | None = None
    read: Callable[..., Reading] | None = None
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
