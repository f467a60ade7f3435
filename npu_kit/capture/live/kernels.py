"""One call at the dispatcher: what kind it is, and a copy of it that can be judged."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_kit.budget.interpreter import is_random
from npu_kit.capture.live.gradients import cpu_copy
from npu_kit.capture.live.registrations import reference_of
from npu_kit.capture.readers.names import READERS, plain_name, read, tensors_in
from npu_kit.capture.readers.recording import record
from npu_kit.capture.recorded import Recorded
from npu_kit.core.sampling import LARGE
from npu_kit.ops.own.primitive import Arguments, Primitive, Schema, schema_of
from npu_kit.reading.reading import NotCovered, Reading, ensure_readable, only_if

_LOOKS = re.compile(
    r"_unsafe_view|unsafe_split\w*|set_|resize\w*|_local_scalar_dense|equal|is_\w+|sym_\w+|record_stream|_assert\w+"
    r"|_fused_sdp_choice|_has_\w+|_nested_tensor_from_mask_left_aligned|_linalg_check_errors|_pin_memory"
)
_MAKES = re.compile(r"(new_)?(zeros|ones|full)(_like)?|scalar_tensor|eye|_efficientzerotensor|lift_fresh_copy")
_DRAWS_AND_COMPUTES = re.compile("dropout|attention|rrelu|rnn|lstm|gru")
_NO_NUMBERS = ("profiler", "prim", "c10d", "_c10d_functional", "inductor")  # collectives.py reads those of c10d


class Role(Enum):
    LOOKS = auto()  # a view, or a question about a tensor
    ALLOCATES = auto()
    MAKES = auto()  # constants or random numbers
    COMPUTES = auto()


@cache
def role_of(function: Any) -> Role:
    name = function.overloadpacket.__name__
    if function.is_view or torch.Tag.inplace_view in function.tags or function.namespace in _NO_NUMBERS:
        return Role.LOOKS
    if "empty" in name or name.endswith("_get_max_workspace"):
        return Role.ALLOCATES
    if function.namespace != "aten":
        return Role.LOOKS if name == "get_npu_format" else Role.COMPUTES
    draws = torch.Tag.nondeterministic_seeded in function.tags and not _DRAWS_AND_COMPUTES.search(name)
    return Role.LOOKS if _LOOKS.fullmatch(name) else Role.MAKES if draws or _MAKES.fullmatch(name) else Role.COMPUTES


def _on_cpu(x: Tensor) -> Tensor:
    """Return a CPU copy. A large tensor that is there already is not copied, since the program waits meanwhile."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and not x.is_neg() and not x._is_zerotensor()
    return x.detach() if is_plain and x.is_cpu and x.numel() > LARGE else cpu_copy(x)


@dataclass
class Copied:
    """A call's arguments from before it ran. Of a foreach op, those at one place in its lists."""

    schema: Schema
    arguments: Arguments  # the program's own
    copies: Arguments
    at: int | None = None

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: dict[str, Any], room: float) -> list["Copied"]:
        """Copy a call's arguments. Of lists, take both ends first, and then as many places as fit in `room` bytes."""
        schema = schema_of(function)
        is_known = function.namespace == "aten" or plain_name(schema.name) in READERS or reference_of(function)
        only_if(schema.name == "native_dropout" or not is_random(function, args, kwargs), "random")
        only_if(is_known, "no reference")
        parts, found = list(schema.separately(schema.bind(args, kwargs))), []
        for at, arguments in (*parts[-1:], *parts[:-1]):
            found.append(cls.part(schema, at, arguments))
            if (room := room - sum(x.nbytes for x in tensors_in(arguments))) < 0 and len(found) > 1:
                break
        return found

    @classmethod
    def part(cls, schema: Schema, at: int | None, arguments: Arguments) -> "Copied":
        copy = cpu_copy if schema.written or schema.outs else _on_cpu
        return cls(schema, arguments, tree_map_only(Tensor, copy, arguments), at)

    def pairs(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each tensor's name, with the program's own tensor and its copy."""
        for name, value in self.arguments.items():
            yield from zip(repeat(name), tensors_in([value]), tensors_in([self.copies[name]]))

    def results(self, returned: Any, kwargs: dict[str, Any]) -> list[Tensor | None]:
        """Return the program's own results, after the call."""
        outs = [kwargs[name] for name in self.schema.outs]
        returned = returned if returned is not None or not outs else outs[0] if len(outs) == 1 else outs
        if self.at is not None and isinstance(returned, list | tuple):
            returned = returned[self.at]
        return self.schema.results(self.arguments, returned)

    def recorded(self, returned: Any, kwargs: dict[str, Any]) -> Recorded:
        """Record the call. If it is an op of the catalogue, it keeps that op's grade and causes."""
        results = self.results(returned, kwargs)
        ensure_readable(tensors_in(results))
        results = [y if y is None else _on_cpu(y) for y in results]
        schema, copies = self.schema, self.copies
        if reference := reference_of(schema.overload):
            return record(reference.read(*schema.split(copies)), results, autocast=None, strided=False)
        try:
            recorded = record(self.as_catalogue_op(results), results, autocast=None, strided=False)
        except NotCovered:
            if schema.overload.namespace != "aten":
                raise
            return self.as_primitive(results)
        recorded.variant = "torch" if schema.overload.namespace == "aten" else schema.name
        return recorded

    def as_catalogue_op(self, results: list[Any]) -> Reading:
        only_if(not self.schema.name.startswith("_"), "no reference")
        reading = read(plain_name(self.schema.name), *self.schema.split(self.copies))
        only_if(not self.schema.outs or results[0].dtype == reading.first.dtype, "out has another dtype")
        return reading

    def as_primitive(self, results: list[Any]) -> Recorded:
        overload, arguments = self.schema.overload, self.copies
        if self.schema.name == "native_dropout":  # given its mask, it is what its backward kernel computes
            keep = 1 - arguments["p"] * (arguments["train"] is not False)
            overload = torch.ops.aten.native_dropout_backward.default
            arguments = {"grad_output": arguments["input"], "mask": results.pop(), "scale": keep and 1 / keep}
        only_if(any(y is not None for y in results), "no result")
        floats = [x.dtype for x in tensors_in(arguments) if x.is_floating_point() and x.dim()]
        if self.schema.outs and len(set(floats)) == 1 and not arguments.get("dtype"):  # a wider `out` gains no bits
            results = [
                y.to(floats[0]) if y.is_floating_point() and y.itemsize > floats[0].itemsize else y for y in results
            ]
        op, inputs = Primitive.of(overload, arguments, results, self.at or 0, name=self.schema.name)
        return Recorded(op, {}, inputs, [y for y in results if y is not None])
