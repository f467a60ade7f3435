"""An op that is known only by a reference and one call of it. Other cases are variations of that call."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from npu_kit.budget.estimate import Arithmetic
from npu_kit.budget.reference import Axis
from npu_kit.dtypes import DTYPES
from npu_kit.errors import BadInput
from npu_kit.ops.op import Float64Steps, Formula, Input, Inputs, Op, Option, Options, Shape
from npu_kit.ops.own.argument_state import altered
from npu_kit.ops.own.arrays import following_numpy
from npu_kit.ops.own.complex_numbers import FollowingComplex
from npu_kit.ops.own.layers import faults_of_layers, with_layers
from npu_kit.ops.own.means import COUNTS, MeansAsSums
from npu_kit.ops.own.outline import Outline, first_outline, is_same, left_at, outline_of
from npu_kit.ops.own.parameters import parameters_of, signature_of, with_options
from npu_kit.ops.own.program import Arguments, Function, as_tensor, flat_results, is_followed, shared_state

_DEFAULT_SHAPE = (64, 257)


def _naming(names: Collection[str]) -> str:
    """Return how results are named. Two that are named in the same way must have the same names."""
    if all(re.fullmatch(r"y\d+", name) for name in names):
        return "by position"
    return "other" if all(re.match(r"y\d*(\.|$)", name) for name in names) else "by key"


@dataclass(frozen=True)
class Flat:
    """A kernel or a reference, as a function from the flat inputs to the flat results."""

    function: Function
    op: Example
    is_kernel: bool = False

    def __call__(self, /, *inputs: Tensor, **options: Any) -> list[Any]:
        op, places = self.op, [x.device for x in self.op.arguments.tensors]
        written = [op.input_names.index(name) for name in op.written]
        if not self.is_kernel:
            inputs = tuple(x.clone() if at in written else x for at, x in enumerate(inputs))
        elif len(set(places)) > 1:  # such as lengths that stay on the CPU
            inputs = tuple(x.cpu() if place.type == "cpu" else x for x, place in zip(inputs, places, strict=True))
        with ExitStack() as stack:
            if counts := options.pop(COUNTS, None):
                stack.enter_context(MeansAsSums(counts))
            arguments = with_options(op.arguments, op.options, options, self.function)
            for mode in op.modes if not self.is_kernel and is_followed() else ():
                stack.enter_context(mode())
            returned, before, after, _ = arguments.call(self.function, inputs)
        results, wanted = flat_results(returned), op.output_names[: len(op.output_names) - len(op.places)]
        for place in altered(before, after) if self.is_kernel else ():
            old, new = before.get(place), as_tensor(after[place])
            if (
                place not in op.places.values()
                and isinstance(old, Tensor | np.ndarray)
                and not is_same(as_tensor(old), new)
            ):
                raise RuntimeError(f"it changes {op.arguments.name_of(place)}, which the reference leaves alone")
        if (
            results.keys() != {*wanted}
            and len(results) == len(wanted)
            and _naming(results) == _naming(wanted) != "other"
        ):
            raise RuntimeError(f"its results are {', '.join(results)}, and the reference's {', '.join(wanted)}")
        return [*results.values(), *left_at(op.places, after)]


@dataclass(frozen=True, eq=False, repr=False)
class Example(Op):
    reference: Function = field(kw_only=True)
    arguments: Arguments = field(kw_only=True)
    places: dict[str, str] = field(kw_only=True)  # see `Outline`
    _outlines: dict[Any, Outline] = field(default_factory=dict)  # the example's, under None too, and the latest other
    arithmetic = Arithmetic(sees_dtypes=True, as_written=True)
    is_from_call, has_grades, has_known_rows, may_cancel = True, False, False, False

    @classmethod
    def of(
        cls, reference: Function, kernel: Function | None, args: Any, kwargs: Any = None, *, name: str | None = None
    ) -> Example:
        for role, function in (("reference", reference), ("kernel", reference if kernel is None else kernel)):
            if not callable(function):
                raise BadInput(f"The {role} must be a function or a module, not {type(function).__name__}.")
        arguments, outline = first_outline(reference, kernel, args, kwargs)
        first, has_gradients = arguments.tensors[0], any(y.requires_grad for y in outline.results.values())
        own = len(arguments.tensors) - len(arguments.closed_over)
        frozen = [
            name
            for at, (name, x) in enumerate(zip(arguments.names, arguments.tensors, strict=True))
            if not x.requires_grad or (at >= own and at not in outline.reached)
        ]
        op = cls(
            name or getattr(reference, "__name__", type(reference).__name__).strip("<>"),
            torch.clone,
            shape=tuple(first.shape),
            dtype=next((name for name, dtype in DTYPES.items() if dtype is first.dtype), "float32"),
            input_names=tuple(arguments.names),
            output_names=tuple(outline.results),
            options=parameters_of(reference, arguments, outline.places.values()),
            sizes=_other_lengths(arguments),
            grade="stepwise",
            backward_grade="stepwise" if has_gradients and len(frozen) < len(arguments.names) else None,
            frozen=tuple(frozen),
            written=tuple(arguments.names[at] for at in outline.written),
            may_sort=True,
            is_pointwise=True,
            reference=reference,
            arguments=arguments,
            places=outline.places,
            _outlines={None: outline, _key(arguments.tensors): outline},
        )
        op.expect(op.output_names, "the reference returns no tensor, and changes none of its arguments")
        formula = Flat(reference, op)
        rivals, weaknesses = (faults_of_layers(formula, outline.called, kind) for kind in ("rivals", "weaknesses"))
        return replace(op, formula=formula, rivals=rivals, weaknesses=weaknesses)

    @classmethod
    def made(cls, reference: Function, example: Any = None) -> Example:
        """Make the op of a reference.

        `example` is its arguments, as a tuple or a dict, or a function that makes them.
        """
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            given = _alike_inputs(reference) if example is None else example() if callable(example) else example
        return cls.of(reference, None, *(((), given) if isinstance(given, Mapping) else (given,)))

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(self.input_names)}) -> {', '.join(self.output_names)}"

    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        """Describe the inputs at another shape. Equal lengths stay equal, and a module's state keeps its shape."""
        self.expect(
            len(shape) == len(self.shape), f"the first input must have {len(self.shape)} axes, as in the example"
        )
        lengths = {size.default: settings[name] for name, size in self.sizes.items()}
        lengths |= {n: n for x in self.arguments.fixed for n in x.shape}
        for old, new in zip(self.shape, shape, strict=True):
            self.expect(
                lengths.setdefault(old, new) == new or old == 1,
                f"a length that is {old} in the example is tied to another",
            )
        inputs = []
        for at, (name, x) in enumerate(zip(self.input_names, self.arguments.tensors, strict=True)):
            own = tuple(n if n == 1 else lengths.get(n, n) for n in x.shape) if at else tuple(shape)
            is_fixed = any(x is y for y in self.arguments.fixed)
            is_data = not at or (x.shape[:1] == self.shape[:1] and x.dim() > 1 and not is_fixed)
            follows = x.dtype is DTYPES[self.dtype] and not any(x is y for y in self.arguments.closed_over)
            role: Any = "given" if not follows else "data" if is_data else "weight"
            inputs.append(Input(name, own, role, make=partial(_resampled, x, own), dtype=None if follows else x.dtype))
        return inputs

    @property
    def modes(self) -> list[Callable[[], AbstractContextManager[Any]]]:
        """The modes that the budget needs for this reference's complex numbers and numpy arrays."""
        outline, arguments = self._outlines[None], self.arguments
        has_numpy = (
            arguments.takes_arrays or arguments.has_arrays or not {"numpy", "__array__"}.isdisjoint(outline.called)
        )
        if has_numpy:
            return [FollowingComplex, following_numpy]
        return [FollowingComplex] * any(dtype.is_complex for dtype in outline.dtypes)

    @property
    def closed_over(self) -> dict[int, Tensor]:
        own = len(self.input_names) - len(self.arguments.closed_over)
        return {at: self.arguments.tensors[at] for at in self._outlines[None].reached if at >= own}

    def gaps(self, *, backward: bool) -> Iterator[str]:
        outline = self._outlines[None]
        if outline.lost_buffers:
            yield (
                f"The reference updates its buffer {outline.lost_buffers[0]}, and the kernel has none of that name to "
                "compare. Give the kernel that buffer. If it is only a cache, register it with persistent=False."
            )
        if backward and outline.others:
            yield (
                "The reference hands a parameter that is no argument to an autograd.Function, so its gradient was not "
                "judged. Make it an argument, or pass backward=False."
            )

    def float64_steps(self) -> Float64Steps | None:
        if not any(x.dtype is torch.float64 for x in self.arguments.tensors):
            return None
        dtypes = {*self._outlines[None].dtypes, *(x.dtype for x in self.arguments.tensors if x.is_floating_point())}
        return "all" if dtypes <= {torch.float64, torch.complex128} else "some"

    def parts(self, inputs: Inputs, options: Options) -> set[str]:
        return set(self._outlines[None].called)

    def _outline(self, inputs: Inputs, options: Options) -> Outline:
        """Return the outline of a call on these inputs. Placeholders have no values, so they get the example's."""
        if inputs[0].is_meta:
            return self._outlines[None]
        options = {name: value for name, value in options.items() if name != COUNTS}
        if (key := (*_key(inputs), *options.items())) not in self._outlines:
            arguments = with_options(self.arguments, self.options, options, self.reference)
            outline, first = outline_of(arguments, inputs), self._outlines[None]
            self.expect(len(outline.results) <= len(first.results), "it has more results here than in the example")
            after = {f"{name} afterwards": inputs[self.input_names.index(name)] for name in self.written}
            after = {name: after.get(name, first.results[name]) for name in self.places}
            self.expect((outline.results | after).keys() == first.results.keys(), "it has other results here")
            for old in list(self._outlines)[2:]:
                del self._outlines[old]
            results = {name: (after | outline.results)[name] for name in first.results}
            self._outlines.update({key: replace(outline, results=results), "kept": inputs})  # type: ignore[dict-item]
        return self._outlines[key]

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        return [tuple(y.shape) for y in self._outline(inputs, options).results.values()]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> Sequence[torch.dtype | None]:
        return [y.dtype for y in self._outline(inputs, options).results.values()]

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return list(self._outline(inputs, options).axes)

    def separable(self, inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
        counts = self._outline(inputs, options).counts
        return inputs, {COUNTS: counts, **options} if counts else options

    def work(self, inputs: Inputs, options: Options) -> int:
        scale = inputs[0].numel() / max(math.prod(self.shape), 1) if inputs[0].is_meta else 1
        return max(round(self._outline(inputs, options).work * scale), *(x.numel() for x in inputs))

    def steps(self, inputs: Inputs, options: Options) -> int:
        return self._outline(inputs, options).steps

    def for_budget(self, formula: Formula) -> Formula:
        return with_layers(formula)

    def adapted(self, kernel: Formula) -> Formula:
        shared_state(self.reference, kernel)  # a grid names its kernel only after the op is made
        return Flat(kernel, self, is_kernel=True)


def _key(inputs: Inputs) -> tuple[Any, ...]:
    return tuple((x.data_ptr(), x.shape, x.dtype) for x in inputs)


def _other_lengths(arguments: Arguments) -> dict[str, Option]:
    """Return the lengths that neither the first input nor a module's state settles, each named for its first place."""
    taken = {0, 1, *arguments.tensors[0].shape, *(n for x in arguments.fixed for n in x.shape)}
    sizes = {}
    for name, x in zip(arguments.names, arguments.tensors, strict=True):
        for axis, length in enumerate(x.shape):
            if length not in taken and name.isidentifier():
                sizes[f"{name.lower()}_axis_{axis}"] = Option(length, kind=NonNegativeInt)
                taken.add(length)
    return sizes


def _resampled(x: Tensor, shape: Shape, random: np.random.Generator) -> Tensor:
    """Return the example's own tensor. For another shape, return values that are drawn from it at random."""
    x = x.detach().cpu()
    if x.shape == shape or not x.numel():
        return x if x.shape == shape else x.new_zeros(shape)
    return x.reshape(-1)[torch.as_tensor(random.integers(x.numel(), size=shape))]


def _alike_inputs(function: Function) -> list[Tensor]:
    """Return arguments for a function without an example: a random tensor for each parameter without a default."""
    count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in signature_of(function).values())
    return [torch.randn(_DEFAULT_SHAPE).requires_grad_() for _ in range(count or 1)]
