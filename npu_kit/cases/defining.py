"""`define_op` makes an op from a user's formula. docs/own-ops.md is the guide."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from npu_kit.budget.estimate import Arithmetic
from npu_kit.budget.reference import PIECE, Problem, evaluate
from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import parse_shape
from npu_kit.cases.values import parse_values
from npu_kit.errors import BadInput, unknown
from npu_kit.ops import CATALOGUE, MODES, OWN_OPS
from npu_kit.ops.op import Formula, Grade, Option
from npu_kit.ops.own.layers import faults_of_layers
from npu_kit.ops.own.op import OwnOp
from npu_kit.ops.own.patterns import ANY, Pattern, default_shape

_DEFAULT_SIZE = 48
_PLAIN = Annotated[int | float | str | None, Field(union_mode="left_to_right")]
_RESERVED = {*Case.model_fields, "inputs", "outputs", "grad_outputs", "grad_inputs", "tier", "out", "inplace"}


def define_op(
    formula: Formula | None = None,
    /,
    *,
    name: str | None = None,
    outputs: str | Sequence[str] = (),
    shape: Any = None,
    sizes: Mapping[str, int] | None = None,
    grade: Grade | None = None,
    backward_grade: Grade | None = "stepwise",
    rivals: Mapping[str, Formula] | None = None,
    **described: Any,
) -> Any:
    """Make an op from a formula in plain torch, and register it under its name. It also works as a decorator.

    Args:
        formula: The function. Its parameters without a default are the op's inputs, and the others are its options.
        name: The op's name. The default is the function's name.
        outputs: The names of the outputs, as in "y, rstd".
        shape: The default shape of the first input.
        sizes: The default lengths of axes, as in `{"d": 4096}`.
        grade: The grade that a kernel's forward pass must reach. By default, a kernel may round where the formula's
            own dtypes do, as in `verify`.
        backward_grade: The grade that a kernel's gradients must reach. With None, they are not judged.
        rivals: Wrong formulas that a cause may name, as in `{"forgets the cap": uncapped}`.
        **described: For an input, its axes and optionally its dtype or values, as in `x="... d: uniform(0, 1)"`. An
            input without this has the first input's axes. For an option, a list of the values that an audit tries.

    Returns:
        The op. You can pass it in place of its name, and still call it like the function.

    Raises:
        BadInput: A description does not fit, or the budget cannot follow one of the formula's steps.

    Example:
        >>> @nk.define_op(x="... d", weight="d")
        ... def capped(x, weight, cap=30.0):
        ...     return cap * torch.tanh(x * weight / cap)
        >>> nk.check("capped", shape=(8, 64), cap=5.0, device="cpu").verdict
        'pass'
    """
    if formula is None:
        given = {key: value for key, value in locals().items() if key not in ("formula", "described")}
        return partial(define_op, **given, **described)
    if not callable(formula):
        raise BadInput(f"define_op needs a function, not {formula!r}. To name the op, pass name=.")
    formula = formula.formula if isinstance(formula, OwnOp) else formula
    for word in filter(None, (grade, backward_grade)):
        if word not in get_args(Grade):
            raise unknown("grade", word, get_args(Grade))
    op = _declared(_checked_name(name or getattr(formula, "__name__", "")), formula, shape, sizes or {}, described)
    op = replace(op, grade=grade or "stepwise", backward_grade=backward_grade, is_as_written=not grade)
    op = replace(op, rivals=dict(rivals or {}))
    op = _traced(op, re.findall(r"\w+", outputs if isinstance(outputs, str) else " ".join(outputs)))
    _try_budget(op)
    OWN_OPS[op.name.lower()] = op
    return op


def _declared(name: str, formula: Formula, shape: Any, sizes: Mapping[str, int], described: dict[str, Any]) -> OwnOp:
    """Return the op as far as its signature and its description tell."""
    inputs, options = _parameters(name, formula, described)
    first = described.get(inputs[0].name, ANY)
    patterns = {p.name: Pattern.parse(p.name, described.get(p.name, str(first).partition(":")[0])) for p in inputs}
    for pattern in patterns.values():
        parse_values(pattern.values or "constant(0)")
    sizes = {axis.lower(): Option(0, kind=NonNegativeInt).parse(axis, n) for axis, n in sizes.items()}
    others = _other_axes(name, patterns, sizes)
    for key in [*options, *others, *(p.name for p in inputs if p.default is None and not p.name.islower())]:
        if key in _RESERVED or key != key.lower() or (key in options and key in others):
            raise BadInput(
                f"{name}: rename {key!r}. It becomes a keyword of nk.check, so it must be in lower case and must not "
                "be one of check's own keywords."
            )
    return OwnOp(
        name,
        formula,
        shape=default_shape(patterns[inputs[0].name], sizes) if shape is None else parse_shape(shape),
        input_names=tuple(patterns),
        options=options,
        sizes={axis: Option(sizes.get(axis, _DEFAULT_SIZE), kind=NonNegativeInt) for axis in others},
        # Where inputs are added, an intermediate is small only if all of them are. Only then does an eps matter.
        hard_cases=[{"values": {"all": f"normal(0, {scale})"}} for scale in (1e-2, 1e-3, 1e-4) if len(inputs) > 1],
        may_sort=True,
        patterns=patterns,
        optional=frozenset(p.name for p in inputs[1:] if p.default is None),
    )


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name.isidentifier():
        raise BadInput(f'An op needs a name made of letters, digits and _, not {name!r}. Give one as name="my_op".')
    if name.lower() in CATALOGUE | MODES:
        raise BadInput(f"The catalogue has an op {name!r}. Choose another name, or check your kernel against that op.")
    return name


def _parameters(
    name: str, formula: Formula, described: Mapping[str, Any]
) -> tuple[list[inspect.Parameter], dict[str, Option]]:
    try:
        parameters = inspect.signature(formula.forward if isinstance(formula, torch.nn.Module) else formula).parameters
    except ValueError:
        raise BadInput(f"{name}: a built-in does not tell its parameters. Wrap it in a function of your own.") from None
    for key in described:
        if key not in parameters:
            keywords = [*inspect.signature(define_op).parameters][1:-1]
            raise unknown(f"parameter of {name}", key, [*parameters, *keywords])
    inputs, options, closed_by = [], {}, None
    for p in parameters.values():
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise BadInput(f"{name}: give every input and option a name of its own, in place of {p}.")
        if p.default is p.empty or (p.default is None and isinstance(described.get(p.name), str)):
            if p.kind is p.KEYWORD_ONLY or closed_by:
                raise BadInput(
                    f"{name}: inputs come first and by position, and options need a default. The parameter {p.name} "
                    "breaks that rule."
                )
            inputs.append(p)
            continue
        closed_by = p.name
        if isinstance(p.default, int | float | str | None) and p.name not in ("out", "inplace"):
            options[p.name] = _option(p, described.get(p.name))
    if not inputs:
        raise BadInput(f"{name}: the formula has no input. Give it a tensor parameter without a default.")
    return inputs, options


def _option(parameter: inspect.Parameter, others: Any) -> Option:
    default, kind = parameter.default, parameter.annotation
    if others is not None and not isinstance(others, list | tuple):
        raise BadInput(f"{parameter.name} has a default, so it is an option. List other values for it, as in [1, 2].")
    if get_origin(kind) is Literal:
        return Option(default, tuple(others or (word for word in get_args(kind) if word != default)), kind)
    is_complete = others is not None
    if others is None:  # so that an audit sees whether a kernel reads the option at all
        others = [not default] if isinstance(default, bool) else [default / 2] if isinstance(default, float) else []
    option = Option(
        default, kind=type(default) if isinstance(default, bool | float | str) else _PLAIN, is_complete=is_complete
    )
    return replace(option, others=tuple(option.parse(parameter.name, other) for other in others if other != default))


def _other_axes(name: str, patterns: Mapping[str, Pattern], sizes: Mapping[str, int]) -> list[str]:
    """Return the axes that the first input lacks. Their lengths are keywords of `check`."""
    first_name, first = next(iter(patterns.items()))
    axes = list(dict.fromkeys(axis for pattern in patterns.values() for axis in pattern.names))
    if first.dtype:
        raise BadInput(f"{name}: the first input, {first_name}, has the case's dtype. Put a floating-point one first.")
    if ANY in axes and ANY not in first.names:
        raise BadInput(f"{name}: an input can have ... only if the first one, {first_name}, has it too.")
    named = [axis for axis in axes if axis != ANY]
    for axis in [*sizes, *(pattern.indexes for pattern in patterns.values() if pattern.indexes)]:
        if axis not in named:
            raise (
                unknown(f"axis of {name}", axis, named)
                if named
                else BadInput(f"{name} has no axis {axis!r}. Use a name from the descriptions of its inputs.")
            )
    return [axis for axis in axes if axis not in first.names]


def _traced(op: OwnOp, output_names: list[str]) -> OwnOp:
    """Complete the op with what a run of its formula tells: its outputs, and the layers that it uses."""
    settings = op.settings({})
    specs, options = op.describe(op.shape, settings), {name: settings[name] for name in op.options}
    shapes, dtypes = [spec.shape for spec in specs], [spec.dtype or torch.bfloat16 for spec in specs]
    trace = op.trace(shapes, dtypes, options)
    outputs = trace.outputs
    op.expect(outputs and all(isinstance(y, Tensor) for y in outputs), "the formula must return a tensor or a tuple")
    op.expect(all(y.itemsize <= 4 or y.dtype is torch.int64 for y in outputs), "no output may be float64 or complex")
    names = output_names or (["y"] if len(outputs) == 1 else [f"y{i}" for i in range(len(outputs))])
    op.expect(len(set(names)) == len(names) == len(outputs), f"its {len(outputs)} outputs need as many distinct names")
    return replace(
        op,
        rivals={**op.rivals, **_without_options(op), **faults_of_layers(op.formula, trace.called, "rivals")},
        weaknesses=faults_of_layers(op.formula, trace.called, "weaknesses"),
        output_names=tuple(names),
        output_dtypes=tuple(None if y.dtype is torch.bfloat16 else y.dtype for y in outputs),
        backward_grade=op.backward_grade if any(y.is_floating_point() for y in outputs) else None,
    )


def _without_options(op: OwnOp) -> dict[str, Formula]:
    def without(name: str, /, *inputs: Any, **options: Any) -> Any:
        return op.formula(*inputs, **options | {name: 0.0})

    numbers = [name for name, option in op.options.items() if isinstance(option.default, float) and option.default]
    return {f"leaves out {name}, as if it were 0": partial(without, name) for name in numbers}


def _try_budget(op: OwnOp) -> None:
    """Run the budget once, so that a step which it cannot follow is an error now. A large default is not run."""
    case = Case.parse(op)
    if op.work(case.placeholders, case.options) <= 8 * PIECE:
        call = drawn_call(case)
        formula, steps = partial(op.for_budget(op.formula), **call.options), Arithmetic(sees_dtypes=True)
        evaluate(Problem(formula, call.inputs, call.grad_outputs, (), steps, steps), call.inputs, call.grad_outputs)
