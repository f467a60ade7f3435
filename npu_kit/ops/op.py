"""The description of an op. A `Reference` is its mathematics, and an `Op` adds how to draw inputs for it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from npu_kit.budget.estimate import Arithmetic
from npu_kit.budget.reference import Axis
from npu_kit.dtypes import dtype_name
from npu_kit.errors import BadInput, unknown

Shape = tuple[int, ...]
Inputs = Sequence[Any]  # tensors, with None for an absent one
Options = Mapping[str, Any]
Grade = Literal["exact", "fused", "stepwise"]
Require = Literal[Grade, "operands"]
Float64Steps = Literal["all", "some"]
Formula = Callable[..., Any]


@dataclass(frozen=True)
class Input:
    """One input of a case. A plain `values` string replaces the default of the roles `data` and `state`.

    A `table` holds lengths or indices that must fit each other, so it takes no layout that would change its values.
    """

    name: str
    shape: Shape
    role: Literal["data", "state", "weight", "bias", "given", "table"] = "data"
    values: str = "normal(0, 1)"
    optional: bool = False
    # For an input that is no plain draw, such as a mask. It is called with a generator, and may return None.
    make: Callable[[np.random.Generator], Tensor | None] | None = None
    dtype: torch.dtype | None = None  # where it is not the case's
    # For quantised values and their scales: the input that is drawn in their place, and how they are made from it.
    derived: "tuple[Input, Callable[[Tensor], Tensor]] | None" = None


@dataclass(frozen=True)
class Option:
    default: Any
    others: tuple[Any, ...] = ()  # what an audit tries besides
    kind: Any = None  # a pydantic annotation; by default the type of `default`
    is_complete: bool = False  # an audit makes up no other values

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.kind or type(self.default))

    def parse(self, name: str, value: Any) -> Any:
        if isinstance(value, str):
            value = value.strip().lower()
            value = None if value in ("none", "null") and self.default is None else value
        elif value is None and self.default == "none":
            value = "none"
        if isinstance(value, bool) and not isinstance(self.default, bool):
            raise BadInput(f"Bad {name} {value!r}: it is no switch.")
        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            raise BadInput(f"Bad {name} {value!r}: {error.errors()[0]['msg']}.") from None


@dataclass(frozen=True)
class Term:
    """What an axis is called, and the equal parts that it falls into."""

    name: str
    sections: tuple[str, ...] = ()


def terms(*names: str | Term, rank: int) -> list[Term]:
    """Return a term for each axis. The names are those of the last axes."""
    named = [name if isinstance(name, Term) else Term(name) for name in names]
    return [*(Term(f"axis-{axis} index") for axis in range(rank - len(named))), *named[max(0, len(named) - rank) :]]


def one_of(*words: str) -> Option:
    return Option(words[0], words[1:], Literal[words])


@dataclass(frozen=True, eq=False)
class Reference:
    """All that the judge knows of an op. The defaults describe a map from one tensor to another, element by element."""

    name: str
    formula: Formula
    _: KW_ONLY
    input_names: tuple[str, ...] = ("x",)
    output_names: tuple[str, ...] = ("y",)
    output_dtypes: tuple[torch.dtype | None, ...] = ()  # None, or none at all, means the inputs'
    any_output_dtype: bool = False  # float32, float16 or bfloat16, whatever the inputs' are
    losses: tuple[str, ...] = ()  # outputs that a kernel may return in float32, with the accuracy of the inputs' dtype
    options: Mapping[str, Option] = field(default_factory=dict)  # passed to the formula and the kernel
    constants: tuple[str, ...] = ()  # floating-point inputs for which a kernel need have no gradient
    frozen: tuple[str, ...] = ()  # and those whose gradient is not asked for at all
    written: tuple[str, ...] = ()  # inputs that it changes in place. What they hold afterwards is among its outputs
    outputs_in: tuple[str, ...] = ()  # the inputs from which the outputs are read, whatever a kernel returns
    time_axis: Callable[[Options], int] | None = None  # of the first input and output, for a recurrent op

    # Where a sound kernel rounds.
    grade: Grade = "fused"
    backward_grade: Grade | None = "fused"  # None for an op without gradients
    marks_only: bool = False  # `stepwise` rounds only the values that the formula marks as stored
    sound_variants: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # "it <does this>" -> formula keywords
    may_sort: bool = False  # a kernel could sort the terms of its sums
    is_pointwise: bool = False  # no sum couples its results, though an axis may

    # Candidates for the cause of a failure.
    rivals: Mapping[str, Formula] = field(default_factory=dict)  # "it <does this>" -> that wrong formula
    weaknesses: Mapping[str, Formula] = field(default_factory=dict)  # the same, for one that is right but unstable
    handwritten: Mapping[str, Sequence[Formula]] = field(default_factory=dict)  # "it computes <this>", step by step

    arithmetic: ClassVar[Arithmetic] = Arithmetic()  # how the budget reads the formula. The grade fills in the rest
    has_grades: ClassVar[bool] = True  # a result says which is the best grade that the kernel reaches
    has_known_rows: ClassVar[bool] = True  # `axes` says which errors are independent. Else the budget counts them
    may_cancel: ClassVar[bool] = True  # a few tiny outputs have cancelled by chance. Else they may be a small loss

    def names(self, options: Options) -> tuple[str, ...]:
        return self.input_names

    def output_shapes(self, inputs: Inputs, options: Options) -> list[Shape]:
        """Return the outputs' shapes, from only the inputs' shapes and dtypes. Raise `BadInput` unless those fit."""
        return [tuple(inputs[0].shape)]

    def dtypes_of_outputs(self, inputs: Inputs, options: Options) -> Sequence[torch.dtype | None]:
        return self.output_dtypes or [None] * len(self.output_names)

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        """Return the axes along which the results are independent, so that the call can be cut."""
        return leading_axes(inputs, coupled=0)

    def summed_axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        """Return the axes that the outputs sum over, while the gradients along them are independent."""
        return []

    def work(self, inputs: Inputs, options: Options) -> int:
        """Return the number of elements in the formula's largest intermediate."""
        return inputs[0].numel()

    def steps(self, inputs: Inputs, options: Options) -> int:
        """Return how many intermediates of that size the formula goes through, counted in simple ops."""
        return 1

    def parts(self, inputs: Inputs, options: Options) -> set[str]:
        """Return the names of the ops that a device runs for it."""
        return {self.name}

    def separable(self, inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
        """Return the same call, in a form that stays the same when it is cut along `axes`."""
        return inputs, options

    def unquantised(self, inputs: Inputs, options: Options, outputs: Inputs, drawn: Mapping[str, Tensor]) -> Any:
        """Return the numbers that a quantised op's outputs stand for, and the same at full precision.

        `drawn` holds the tensors from which inputs were derived, unless the inputs were given.
        """
        return None

    @property
    def closed_over(self) -> dict[int, Tensor]:
        """The inputs that are no arguments, by position, in the order of use. A kernel has its own tensor for each."""
        return {}

    def gaps(self, *, backward: bool) -> Iterator[str]:
        """Yield a sentence for each thing that the formula does, and that no result of a kernel can be held to."""
        yield from ()

    def float64_steps(self) -> Float64Steps | None:
        """Return which of the formula's steps are in float64, if it has a float64 input."""
        return None

    def for_budget(self, formula: Formula) -> Formula:
        """Return the op's formula, or a rival, as the budget runs it."""
        return formula

    def operands(self, inputs: Inputs, options: Options) -> dict[str, Tensor]:
        """Return named tensors to show beside a result of the same shape."""
        return {name: x for name, x in zip(self.names(options), inputs, strict=True) if x is not None}

    def terms(self, tensor: str, rank: int, options: Options) -> list[Term]:
        """Return the names of an input's or an output's axes, for saying where it is wrong."""
        return terms("element", rank=1) if rank == 1 else terms("row", "column", rank=rank)

    def expect(self, condition: object, complaint: str) -> None:
        if not condition:
            raise BadInput(f"{self.name}: {complaint}.")

    def expect_rank(self, shape: Sequence[int], axes: str) -> None:
        self.expect(len(shape) == len(axes.split(",")), f"the first input must be ({axes}), not {tuple(shape)}")

    def expect_shape(self, name: str, x: Tensor | None, shape: Sequence[int], *, optional: bool = False) -> None:
        if x is None:
            self.expect(optional, f"{name} is missing")
        else:
            self.expect(tuple(x.shape) == tuple(shape), f"{name} must have shape {tuple(shape)}, not {tuple(x.shape)}")

    def expect_dtype(self, name: str, x: Tensor | None, *dtypes: torch.dtype) -> None:
        wanted = " or ".join(map(dtype_name, dtypes))
        self.expect(x is None or x.dtype in dtypes, f"{name} must be {wanted}, not {x is None or dtype_name(x.dtype)}")

    def broadcast(self, what: str, *shapes: Sequence[int]) -> Shape:
        try:
            return np.broadcast_shapes(*map(tuple, shapes))
        except ValueError:
            raise BadInput(f"{self.name}: {what} do not broadcast: {[tuple(shape) for shape in shapes]}.") from None

    def axis_of(self, x: Tensor, dim: int) -> int:
        self.expect(-x.dim() <= dim < x.dim(), f"dim={dim} is out of range for shape {tuple(x.shape)}")
        return dim % x.dim()


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(Reference):
    """A reference for which cases can be drawn."""

    shape: Shape = (64, 257)  # of the first input, by default
    dtype: str = "float32"  # by default
    values: str = "normal(0, 3)"  # of the first input, by default
    sizes: Mapping[str, Option] = field(default_factory=dict)  # shape the other inputs, and are not passed on
    hard_cases: Sequence[Mapping[str, Any]] = ()  # keywords of `check` that an audit adds to its own

    is_from_call: ClassVar[bool] = False  # made from a caller's own tensors: no device has a kernel under its name

    def describe(self, shape: Shape, settings: Options) -> list[Input]:
        """Return the inputs of a case whose first input has this shape. `settings` holds the options and the sizes."""
        return [Input("x", shape, values=self.values)]

    def settings(self, given: Options) -> dict[str, Any]:
        """Return every option and size, parsed, with defaults for those not given."""
        known = {**self.options, **self.sizes}
        for name in given:
            if name not in known:
                raise (
                    unknown(f"option of {self.name}", name, known)
                    if known
                    else BadInput(f"{self.name} has no options, but got {name!r}.")
                )
        return {name: o.parse(name, given[name]) if name in given else o.default for name, o in known.items()}

    def adapted(self, kernel: Formula) -> Formula:
        """Return a user's kernel as a function of the inputs."""
        return kernel


class Plain(Op):
    """An op whose formula is plain torch in the case's dtypes, as a user's is. It serves as torch's kernel too."""

    arithmetic = Arithmetic(sees_dtypes=True)

    def axes(self, inputs: Inputs, options: Options) -> list[Axis]:
        return []

    def work(self, inputs: Inputs, options: Options) -> int:
        return max(*(x.numel() for x in inputs if x is not None), *map(math.prod, self.output_shapes(inputs, options)))

    def expect_table(self, name: str, x: Tensor | None, shape: Sequence[int | None]) -> list[Any] | None:
        """Check a table of integers. Return its values, or None for a placeholder. None in `shape` is any length."""
        self.expect(x is not None and x.dim() == len(shape), f"{name} must be a tensor of rank {len(shape)}")
        assert x is not None
        self.expect_dtype(name, x, torch.int32, torch.int64)
        self.expect_shape(name, x, [own if n is None else n for n, own in zip(shape, x.shape, strict=True)])
        return None if x.is_meta else x.tolist()


def leading_axes(inputs: Inputs, *, coupled: int, outputs: int = 1) -> list[Axis]:
    """Return all but the last `coupled` axes, where inputs broadcast against each other and outputs keep those axes."""
    rank = max(x.dim() for x in inputs if x is not None)
    lacks = [rank if x is None else rank - x.dim() for x in inputs]
    return [
        Axis(tuple(axis - lack if axis >= lack else None for lack in lacks), (axis,) * outputs)
        for axis in range(rank - coupled)
    ]


def initial_weights(fan: int) -> str:
    """Return the distribution from which torch's layers draw their initial weights."""
    bound = 1 / math.sqrt(max(fan, 1))
    return f"uniform({-bound}, {bound})"
