"""One ATen call as an op. The budget follows it as it follows any step of a reference."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npu_kit.budget.estimate import Arithmetic
from npu_kit.budget.reference import Axis
from npu_kit.errors import BadInput
from npu_kit.ops.op import Inputs, Op, Options, Shape
from npu_kit.ops.own.primitive_axes import axes_of

Arguments = dict[str, Any]  # by their names in the schema

# The other results of these are for the device's own backward pass, in a form of its choice.
_ONE_RESULT = re.compile(r"max_pool|_attention(?!.*backward)|_embedding_bag(?!.*backward)|log_sigmoid_forward")
_WRITTEN_IN_SILENCE = {"native_batch_norm": ("running_mean", "running_var")}
_SHARED_BY_A_LIST = ("found_inf",)  # every tensor of the list writes to it, so that one alone does not explain it
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
MADE_IN_STEPS = ("arange", "linspace", "logspace")


@dataclass(frozen=True)
class Schema:
    overload: OpOverload
    name: str
    names: tuple[str, ...]
    positional: tuple[str, ...]
    defaults: Mapping[str, Any]
    outs: tuple[str, ...]
    written: tuple[str, ...]  # in place

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Return the arguments by name. `out=` is left out, since its old values mean nothing."""
        given = dict(zip(self.names, args, strict=False)) | dict(kwargs)
        return {name: value for name, value in given.items() if name not in self.outs}

    def split(self, arguments: Arguments) -> tuple[list[Any], Arguments]:
        leading = list(itertools.takewhile(arguments.__contains__, self.positional))
        return [arguments[name] for name in leading], {k: value for k, value in arguments.items() if k not in leading}

    def run(self, arguments: Arguments) -> Any:
        positional, keywords = self.split(arguments)
        return (self.overload.overloadpacket if self.outs else self.overload)(*positional, **keywords)

    def results(self, arguments: Arguments, returned: Any) -> list[Tensor | None]:
        """Return what the call returned, and then what it changed in place."""
        changed = [x for name in self.written for x in _listed(arguments.get(name)) if x is not None]
        new = [y for item in _listed(returned) for y in _listed(item) if y is None or isinstance(y, Tensor)]
        new = [] if returned is None else [y for y in new if not any(y is x for x in changed)]
        return [*new[: 1 if _ONE_RESULT.search(self.name) else None], *changed]

    def separately(self, arguments: Arguments) -> Iterator[tuple[int | None, Arguments]]:
        """Split a foreach op or a fused optimizer into one call for each tensor of its lists."""
        lists = [name for name, value in arguments.items() if isinstance(value, list | tuple) and value]
        if not re.match("_foreach_|_amp_foreach|_fused_(adam|sgd|adagrad)", self.name):
            yield None, arguments
            return
        for at in range(len(arguments[lists[0]])):
            yield at, arguments | {name: arguments[name][at : at + 1] for name in lists}


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


@cache
def schema_of(overload: OpOverload) -> Schema:
    arguments, name = overload._schema.arguments, overload.overloadpacket.__name__
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write and not a.is_out]
    return Schema(
        overload,
        name,
        names=tuple(a.name for a in arguments),
        positional=tuple(a.name for a in arguments if not a.kwarg_only),
        defaults={a.name: a.default_value for a in arguments},
        outs=tuple(a.name for a in arguments if a.is_out),
        written=_WRITTEN_IN_SILENCE.get(name) or tuple(each for each in written if each not in _SHARED_BY_A_LIST),
    )


def _encoded(name: str, value: Any, tensors: dict[str, Tensor], first: int = 0) -> Any:
    """Return an argument as strict JSON data. Its tensors go into `tensors`."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, list | tuple):
        return [_encoded(f"{name}[{at}]", item, tensors) for at, item in enumerate(value, first)]
    if isinstance(value, _CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, torch.device | torch.Generator):  # it runs where its tensors lie
        return None
    if not isinstance(value, int | float | str | None):
        raise BadInput(f"its argument {name} is a {type(value).__name__}")
    return value


def _decoded(value: Any, tensors: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, word),) = value.items()
    if kind == "torch" and not isinstance(vars(torch)[word], _CONSTANTS):
        raise KeyError(word)
    return tensors[word] if kind == "tensor" else float(word) if kind == "float" else vars(torch)[word]


@dataclass(frozen=True)
class AtenCall:
    """The call as a function from its tensors to its results. It changes none of them."""

    schema: Schema
    template: Arguments
    names: tuple[str, ...]
    kept: tuple[bool, ...]  # of the results: a backward kernel leaves out those that are not wanted

    def __call__(self, *inputs: Tensor) -> list[Any]:
        arguments = self._arguments(inputs, lambda x: x.clone(), inputs[0].device)
        results = self.schema.results(arguments, self.schema.run(arguments))
        return [y for y, is_kept in zip(results, self.kept, strict=True) if is_kept]

    def _arguments(self, inputs: Sequence[Any], copy: Callable[[Any], Any], device: Any) -> Arguments:
        def is_written(name: str) -> bool:
            return name.partition("[")[0] in (*self.schema.written, *_SHARED_BY_A_LIST)

        tensors = {name: copy(x) if is_written(name) else x for name, x in zip(self.names, inputs, strict=True)}
        arguments = {name: _decoded(value, tensors) for name, value in self.template.items()}
        return arguments | ({"device": device} if "device" in arguments else {})

    def source(self, variables: Sequence[str]) -> str:
        """Return the call as the source of a function that needs only torch."""
        schema, code = self.schema, type("Code", (str,), {"__repr__": str.__str__})
        arguments = self._arguments(list(map(code, variables)), lambda x: x, code("device"))
        spelled = ", ".join(repr(v) if name in schema.positional else f"{name}={v!r}" for name, v in arguments.items())
        changed = [x for name in schema.written for x in _listed(arguments.get(name)) if x is not None]
        new = [at for at, is_kept in enumerate(self.kept[: len(self.kept) - len(changed)]) if is_kept]
        lines = [
            f"def kernel({', '.join(variables)}):",
            *(f"    {x} = {x}.clone()" for x in changed),
            f"    outputs = torch.ops.{schema.overload.overloadpacket if schema.outs else schema.overload}({spelled})",
            "    outputs = outputs if isinstance(outputs, (tuple, list)) else [outputs]",
            f"    return [{', '.join([*(f'outputs[{at}]' for at in new), *changed])}]",
        ]
        return "\n".join(lines) + "\n"


@dataclass(frozen=True, eq=False, repr=False)
class Primitive(Op):
    """Nothing says how a kernel for it rounds inside, so each of its steps may round to the dtype."""

    formula: AtenCall
    shapes: Sequence[Shape] = ()  # of the results
    independent: Sequence[Axis] = field(default=())
    arithmetic = Arithmetic(sees_dtypes=True, rounds_inside=True)
    is_from_call, has_grades, has_known_rows = True, False, False

    @classmethod
    def of(
        cls, overload: OpOverload, arguments: Arguments, results: Sequence[Tensor | None], first: int, *, name: str
    ) -> tuple[Primitive, list[Tensor]]:
        """Return the op of an ATen call, and its inputs. `first` is their place in the program's lists."""
        tensors: dict[str, Tensor] = {}
        template = {key: _encoded(key, value, tensors, first) for key, value in arguments.items()}
        tensors = dict(sorted(tensors.items(), key=lambda pair: not pair[1].is_floating_point()))
        tensors = tensors or {"nothing": torch.zeros((), dtype=torch.float32, device="cpu")}  # a case needs an input
        return replace(cls._made(schema_of(overload), template, tensors, results), name=name), list(tensors.values())

    @classmethod
    def _made(
        cls, schema: Schema, template: Arguments, tensors: dict[str, Tensor], results: Sequence[Tensor | None]
    ) -> Primitive:
        outputs = [y for y in results if y is not None]
        changed = [f"{name} afterwards" for own in schema.written for name in tensors if name.partition("[")[0] == own]
        new = [f"y{at}" for at, y in enumerate(results[: len(results) - len(changed)]) if y is not None]
        op = cls(
            schema.name,
            AtenCall(schema, template, tuple(tensors), tuple(y is not None for y in results)),
            input_names=tuple(tensors),
            output_names=(*(["y"] if new == ["y0"] else new), *changed),
            output_dtypes=tuple(y.dtype for y in outputs),
            grade="stepwise",
            backward_grade=None,
            is_pointwise=True,
            shapes=[tuple(y.shape) for y in outputs],
        )
        return replace(op, independent=axes_of(schema.overload, {**schema.defaults, **template}, tensors, outputs))

    def description(self) -> dict[str, Any]:
        """Return the call as JSON data, for a saved call."""
        spelled = self.formula
        names = {"inputs": self.input_names, "outputs": self.output_names}
        return {"arguments": spelled.template, "results": spelled.kept, **names}

    @classmethod
    def described(cls, name: str, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Primitive:
        """Rebuild the op from a saved call. A file may name only an ATen kernel that computes from tensors."""
        try:
            packet, _, overload = name.removeprefix("aten::").partition(".")
            schema = schema_of(getattr(getattr(torch.ops.aten, packet), overload or "default"))
            inputs = {own: tensors[f"input.{own}"] for own in description["inputs"]}
            outputs = (tensors[f"output.{own}"] for own in description["outputs"])
            results = [next(outputs) if is_kept else None for is_kept in description["results"]]
            template = dict(description["arguments"])
            _decoded(list(template.values()), inputs)
            reads_tensors = any("Tensor" in str(a.type) for a in schema.overload._schema.arguments if not a.is_out)
            if torch._C._dispatch_has_kernel(schema.overload.name()) and (reads_tensors or packet in MADE_IN_STEPS):
                return cls._made(schema, template, inputs, results)
        except (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError, StopIteration):
            pass
        raise BadInput(f"It does not describe a call of {name} that this torch has.")

    def __repr__(self) -> str:
        return self.formula.schema.overload.name()

    def describe(self, shape: Shape, settings: Options) -> list[Any]:
        return []

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return list(self.independent)

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        """Return the result shapes of the call, or of a part that was cut from it along its axes."""
        shapes = [list(shape) for shape in self.shapes]
        for axis in self.independent:
            length = max(x.shape[at] for x, at in zip(inputs, axis.inputs, strict=True) if at is not None)
            for shape, at in zip(shapes, axis.outputs, strict=True):
                shape[at] = length  # type: ignore[index]
        return list(map(tuple, shapes))

    def work(self, inputs: Inputs, options: Options) -> int:
        return max(*(x.numel() for x in inputs), *map(math.prod, self.output_shapes(inputs, options)))
