"""An op that knows only its formula and the axes of its inputs. The rest is found by running the formula."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.budget.estimate import Arithmetic
from npu_kit.budget.reference import Axis
from npu_kit.dtypes import dtype_name
from npu_kit.errors import BadInput, raise_if_out_of_memory
from npu_kit.ops.op import Formula, Input, Inputs, Op, Options, Shape, initial_weights
from npu_kit.ops.own.axes import prove
from npu_kit.ops.own.layers import with_layers
from npu_kit.ops.own.patterns import ANY, Lengths, Pattern
from npu_kit.ops.own.tracing import Trace, placeholder

_PRIMITIVES_IN_A_STEP = 8  # about as many as gelu has


@dataclass(frozen=True)
class _Outline:
    """What one call's shapes lead to."""

    output_shapes: list[Shape]
    work: int
    steps: int
    parts: set[str]


@dataclass(frozen=True, eq=False, repr=False)
class OwnOp(Op):
    patterns: Mapping[str, Pattern] = field(default_factory=dict)
    optional: frozenset[str] = frozenset()
    is_as_written: bool = False  # no grade was named, so the formula's own dtypes say where a kernel may round

    @property
    def arithmetic(self) -> Arithmetic:  # type: ignore[override]
        return Arithmetic(sees_dtypes=True, as_written=self.is_as_written)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.formula(*inputs, **options)

    def __repr__(self) -> str:
        inputs = [f"{name}: ({pattern.text})" for name, pattern in self.patterns.items()]
        options = [f"{name}={option.default!r}" for name, option in self.options.items()]
        return f"{self.name}({', '.join(inputs + options)}) -> {', '.join(self.output_names)}"

    @cached_property
    def _first(self) -> Pattern:
        return self.patterns[self.input_names[0]]

    @contextmanager
    def complaining(self, doing: str = "") -> Iterator[None]:
        """Turn any exception from the user's formula into `BadInput`, with the op's name."""
        try:
            yield
        except BadInput as error:
            raise BadInput(f"{self.name}: {str(error).removesuffix('.')}.") from error
        except Exception as error:
            raise_if_out_of_memory(error)
            raise BadInput(f"{self.name}: {doing}the formula raised {type(error).__name__}: {error}") from error

    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        lengths: Lengths = {name: (settings[name],) for name in self.sizes}
        with self.complaining():
            self._first.match(self.input_names[0], shape, lengths)
        return [self._input(name, pattern, lengths) for name, pattern in self.patterns.items()]

    def _input(self, name: str, pattern: Pattern, lengths: Lengths) -> Input:
        shape, optional = pattern.shape(lengths), name in self.optional
        if pattern.indexes:
            (count,) = lengths[pattern.indexes]
            self.expect(count, f"{name} points into the axis {pattern.indexes}, which is empty")
            return Input(
                name, shape, "given", optional=optional, make=partial(_indices, count, shape), dtype=pattern.dtype
            )
        if pattern.dtype and not pattern.dtype.is_floating_point:
            return Input(name, shape, "given", pattern.values or "", optional, dtype=pattern.dtype)
        values = "normal(0, 1)"
        if pattern is self._first or set(self._first.names[:1]) & set(pattern.names):
            return Input(name, shape, "data", pattern.values or values, optional, dtype=pattern.dtype)
        shared = [lengths[axis][0] for axis in pattern.names if axis in self._first.names and axis != ANY]
        if shared and set(pattern.names) & set(self.sizes):  # a matrix that the first input is multiplied by
            values = initial_weights(shared[-1])
        role: Any = "bias" if "bias" in name.lower() else "weight"
        return Input(name, shape, role, pattern.values or values, optional, dtype=pattern.dtype)

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        return self._outline(*self._key(inputs, options)).output_shapes

    def work(self, inputs: Inputs, options: Options) -> int:
        return self._outline(*self._key(inputs, options)).work

    def steps(self, inputs: Inputs, options: Options) -> int:
        return self._outline(*self._key(inputs, options)).steps

    def parts(self, inputs: Inputs, options: Options) -> set[str]:
        return self._outline(*self._key(inputs, options)).parts

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return self._axes(*self._key(inputs, options))

    def for_budget(self, formula: Formula) -> Formula:
        return self.complaining()(with_layers(formula))

    def _key(self, inputs: Inputs, options: Options) -> tuple[Any, ...]:
        """Return all that the formula's steps may depend on. Among mixed dtypes, the first input's stands for all."""
        dtypes = []
        for (name, pattern), x in zip(self.patterns.items(), inputs, strict=True):
            self.expect(x is not None or name in self.optional, f"{name} is missing")
            floating = pattern.dtype is None or pattern.dtype.is_floating_point
            if x is not None and x.is_floating_point() != floating:
                wanted = dtype_name(pattern.dtype) if pattern.dtype else "floating-point"
                raise BadInput(f"{self.name}: {name} must be {wanted}, not {dtype_name(x.dtype)}.")
            dtypes.append(None if x is None else x.dtype if pattern.dtype else inputs[0].dtype)
        shapes = tuple(None if x is None else tuple(x.shape) for x in inputs)
        return shapes, tuple(dtypes), tuple((name, options[name]) for name in self.options)

    def _lengths(self, shapes: Any) -> Lengths:
        lengths: Lengths = {}
        with self.complaining():
            for (name, pattern), shape in zip(self.patterns.items(), shapes, strict=True):
                if shape is not None:
                    pattern.match(name, shape, lengths)
        return lengths

    def trace(self, shapes: Any, dtypes: Any, options: Any, *, backward: bool = False) -> Trace:
        listed = ", ".join(f"{name} {shape}" for name, shape in zip(self.input_names, shapes, strict=True))
        with self.complaining(f"given only the shapes {listed}, "):
            pairs = zip(shapes, dtypes, strict=True)
            inputs = [None if s is None else placeholder(s, d, backward and d.is_floating_point) for s, d in pairs]
            return Trace.of(partial(self.formula, **dict(options)), inputs)

    @lru_cache(maxsize=4096)  # noqa: B019  (an op lives as long as its process)
    def _outline(self, shapes: Any, dtypes: Any, options: Any) -> _Outline:
        self._lengths(shapes)
        trace = self.trace(shapes, dtypes, options)
        fits = len(trace.outputs) == len(self.output_names) and all(isinstance(y, Tensor) for y in trace.outputs)
        self.expect(fits, f"the formula must return the tensors ({', '.join(self.output_names)}) in every case")
        for name, x in zip(self.input_names, trace.inputs, strict=True):
            self.expect(x is None or not x._version, f"the formula writes into its input {name}. Build a new tensor")
        work = max(1, *trace.sizes(), *(x.numel() for x in trace.inputs if x is not None))
        steps = max(1, sum(trace.sizes()) // work // _PRIMITIVES_IN_A_STEP)
        return _Outline([tuple(y.shape) for y in trace.outputs], work, steps, {step.name for step in trace.steps})

    @lru_cache(maxsize=1024)  # noqa: B019
    def _axes(self, shapes: Any, dtypes: Any, options: Any) -> list[Axis]:
        lengths, found = self._lengths(shapes), []
        trace = partial(self.trace, dtypes=dtypes, options=options, backward=bool(self.backward_grade))
        actual = trace(shapes)
        for axis, offset in [(axis, i) for axis, ns in lengths.items() for i, n in enumerate(ns) if axis and n > 1]:

            def trace_at(n: int, axis: str = axis, offset: int = offset) -> Trace:
                other = lengths | {axis: (*lengths[axis][:offset], n, *lengths[axis][offset + 1 :])}
                pairs = zip(self.patterns.values(), shapes, strict=True)
                return trace([None if s is None else pattern.shape(other) for pattern, s in pairs])

            if (outputs := prove(trace_at, lengths[axis][offset], actual)) and None not in outputs:
                found.append(Axis(tuple(p.place(axis, offset, lengths) for p in self.patterns.values()), outputs))
        return found


def _indices(count: int, shape: Shape, random: np.random.Generator) -> Tensor:
    return torch.as_tensor(random.integers(count, size=shape))
