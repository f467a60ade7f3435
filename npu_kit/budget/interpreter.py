"""Follow ATen calls under the budget: by a rule, or else by decomposing the call into simpler ones."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from npu_kit.budget import (  # noqa: F401  (they fill RULES)
    branches,
    library,
    movement,
    ordering,
    pointwise,
    probing,
    products,
    sums,
)
from npu_kit.budget.compound import DECOMPOSITIONS
from npu_kit.budget.deciding import decides_on, exactness, without_false_doubt
from npu_kit.budget.estimate import RULES, Arithmetic, Estimate, Rounding, rounded_number
from npu_kit.budget.shaking import Shaker
from npu_kit.budget.tensor import BudgetTensor, Sources
from npu_kit.errors import NoBudgetRule

_ARITHMETIC = frozenset(("add", "sub", "rsub", "mul", "div", "clamp", "clamp_min", "clamp_max"))
_COMPARISONS = ("gt", "ge", "lt", "le")
_UNDECLARED_VIEWS = ("unsafe_split", "unsafe_split_with_sizes", "_unsafe_view", "lift")  # a user may write through them
FOR_TABLES = Arithmetic(as_written=True)


def is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


@cache
def defaults_of(primitive: Any) -> dict[str, Any]:
    """Return a primitive's parameters in order, each with its default or None."""
    return {argument.name: argument.default_value for argument in primitive._schema.arguments}


@cache
def is_composite(primitive: Any) -> bool:
    return primitive._can_decompose()


def is_random(primitive: Any, arguments: Any, keywords: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in primitive.tags:
        return False
    defaults = defaults_of(primitive)
    given = defaults | dict(zip(defaults, arguments, strict=False)) | keywords
    return all(given.get(name, True) not in (0, False) for name in ("dropout_p", "training", "train"))


def refuse_random(primitive: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    if is_random(primitive, arguments, keywords):
        raise NoBudgetRule(f"{primitive.overloadpacket}, whose result is random", "Make that tensor an input.")


def operands_of(arguments: Any, keywords: dict[str, Any]) -> list[BudgetTensor]:
    given = (
        x for item in (*arguments, *keywords.values()) for x in (item if isinstance(item, list | tuple) else [item])
    )
    return [x for x in given if isinstance(x, BudgetTensor)]


def interpret(primitive: Any, arguments: Any, keywords: dict[str, Any], mode: TorchDispatchMode | None = None) -> Any:
    """Run one ATen call on budget tensors. Raise `NoBudgetRule` if it has no rule and no decomposition.

    `mode` is switched off while it handles a call. A decomposition needs it on again, for the tensors that it makes.
    """
    name = primitive.overloadpacket.__name__
    if primitive.namespace not in ("aten", "prims"):
        raise NoBudgetRule(f"the primitive {primitive.overloadpacket}")
    refuse_random(primitive, arguments, keywords)
    is_alias = name in _UNDECLARED_VIEWS and isinstance(arguments[0], BudgetTensor) and mode
    if is_alias or (primitive.is_view and not is_composite(primitive) and primitive.namespace == "aten"):
        return _view(primitive, name, arguments, keywords)
    if primitive._schema.is_mutable and name not in DECOMPOSITIONS:
        return _write(primitive, name, arguments, keywords, mode)
    operands = operands_of(arguments, keywords)
    is_final = name not in movement.TAKES_INDICES and not is_composite(primitive)
    if is_final and not any(map(is_float, (*operands, *arguments))):
        return _on_integers(primitive, arguments, keywords, operands)
    if name in RULES and name not in DECOMPOSITIONS and primitive.namespace == "aten":
        return _by_rule(name, arguments, keywords, operands)
    with mode or nullcontext(), _within(operands):
        result = _decomposed(primitive, name, arguments, keywords)
        if is_composite(primitive) or primitive.is_view or primitive._schema.is_mutable:
            return result
        # The kernel returns new memory, where its decomposition may return an operand.
        return tree_map_only(
            BudgetTensor, lambda y: y.clone() if any(y.memory is x.memory for x in operands) else y, result
        )


@contextmanager
def _within(operands: list[BudgetTensor]) -> Iterator[None]:
    """Round a decomposition's float32 steps to its operands' 16-bit dtype, if the arithmetic has `rounds_inside`."""
    arithmetic = next((x.arithmetic for x in operands if x.arithmetic), None)
    narrow = next((x.dtype for x in operands if x.is_floating_point() and x.element_size() == 2), None)
    if not (arithmetic and arithmetic.rounds_inside and narrow) or arithmetic.inside:
        yield
        return
    arithmetic.inside = narrow
    try:
        yield
    finally:
        arithmetic.inside = None


def _by_rule(name: str, arguments: Any, keywords: dict[str, Any], operands: list[BudgetTensor]) -> Any:
    arithmetic, dtype = next((x.arithmetic for x in operands if x.arithmetic), None), _dtype_of(keywords, operands)
    rounds = (arithmetic or FOR_TABLES).for_dtype(dtype)
    rounds.escapes.steps += 1
    decisions = [name if decides_on(name, at, keywords) else None for at in range(len(arguments))]
    if name in ("argmin", "min") and operands[0].estimate.exactness:  # it rounds to the nearest entry of a table
        rounds = replace(rounds, first_wins=True)
    # A chain of steps with float32 inputs, such as score + gate[i] - gate[j], is rounded only at its end.
    wide = [x.memory.is_float32_input for x in operands if x.arithmetic and x.is_floating_point()]
    is_spared, narrow = any(wide) and dtype.itemsize > 2, rounds.step
    rounds = replace(rounds, step=torch.float32, store=torch.float32) if is_spared else rounds
    own = _each(arguments, _unrounded if is_spared else lambda x: x.estimate, BudgetTensor)
    read = _as_read(name, [_each(x, partial(_seen, rounds, d)) for x, d in zip(own, decisions, strict=True)], rounds)
    if reader := rounds.reader:
        choosing = replace(rounds, first_wins=rounds.first_wins or bool(keywords.get("stable")))
        read = [_each(x, lambda y, d=d: reader(y, choosing, d)) for x, d in zip(read, decisions, strict=True)]  # type: ignore[misc]
    result = RULES[name](
        rounds, *read, **{key: _each(x, lambda y: y.estimate, BudgetTensor) for key, x in keywords.items()}
    )
    if (rounds.sees_dtypes or not arithmetic) and (level := exactness(name, own, result, rounds.step)):
        result.exactness = level
    if not arithmetic and name in _ARITHMETIC and all(_is_exact(x.estimate) for x in operands):
        is_whole = result.value.equal(result.value.round().to(rounds.step).double())  # as in (1 - mask) * lowest
        result = Estimate(result.value) if is_whole else result
    sources = reduce(Sources.least, map(_sources, operands if rounds.sees_dtypes else ()), Sources())

    def wrapped(y: Any) -> Any:
        if isinstance(y, list | tuple):
            return type(y)(map(wrapped, y))
        if not isinstance(y, Estimate):
            return y
        y.variance = None if rounds.values_only else y.variance
        may_get_doubt = name == "ge" and rounds.masks_by_product  # clamp's backward pass writes its other bound into it
        is_whole = not (y.value.is_floating_point() or y.unrounded)
        if is_whole and (y.variance is None or not (may_get_doubt or y.variance.any())):
            return y.value
        y.dtype = y.dtype or ((rounds.step if all(wide) else narrow) if rounds.is_by_dtype else None)
        tensor = BudgetTensor(y, arithmetic, dtype if y.value.is_floating_point() else None)
        tensor.memory.sources, tensor.memory.reads_float32_input = sources, is_spared
        tensor.memory.is_float32_input = is_spared and all(wide)
        return tensor

    return wrapped(result)


def _unrounded(x: BudgetTensor) -> Estimate:
    return replace(x.estimate, dtype=torch.float32, _noise={}) if x.memory.reads_float32_input else x.estimate


def _dtype_of(keywords: dict[str, Any], operands: list[BudgetTensor]) -> torch.dtype:
    """Return the dtype that torch would give a floating-point result."""
    if (asked := keywords.get("dtype")) and asked.is_floating_point:
        return asked
    floats = {x.dtype for x in operands if x.is_floating_point()}
    if len(floats) > 1:
        floats = {x.dtype for x in operands if x.is_floating_point() and x.dim()} or floats
        floats = {dtype for dtype in floats if dtype.itemsize > 1} or {torch.float32}
    return reduce(torch.promote_types, floats) if floats else torch.get_default_dtype()


def _sources(x: BudgetTensor) -> Sources:
    """Return how many independent errors `x` has at most. Elements computed from fewer values share theirs."""
    count = math.inf if _is_exact(x.estimate) else x.numel() / x.memory.sources.share
    return x.memory.sources.least(Sources(count, count if x.element_size() == 2 else math.inf))


def _each(argument: Any, change: Callable[[Any], Any], kind: type = Estimate) -> Any:
    if isinstance(argument, list | tuple):
        return [_each(item, change, kind) for item in argument]
    return change(argument) if isinstance(argument, kind) else argument


def _seen(rounds: Arithmetic, decision: str | None, x: Estimate) -> Estimate:
    if decision:
        x = without_false_doubt((x.unclamped or x) if decision == "threshold_backward" else x)
        rounds.escapes.has_choices |= not _is_exact(x)
    return x.as_read_in(rounds.step, rounds)


def _as_read(name: str, operands: list[Any], arithmetic: Arithmetic) -> list[Any]:
    """Return the operands with their constants rounded. Beside a rounded value that adds little, and is skipped."""
    # torch keeps a constant in float32 whatever the dtype. In a long iteration, that rounding adds up.
    matters = arithmetic.escapes.variance or (isinstance(arithmetic.reader, Shaker) and arithmetic.step.itemsize > 2)
    if name not in _COMPARISONS and (name not in _ARITHMETIC or not (matters or all(map(_is_exact, operands)))):
        return operands
    return [*(rounded_number(arithmetic, x) for x in operands[:2]), *operands[2:]]


def _is_exact(x: Any) -> bool:
    return not isinstance(x, Estimate) or (x.variance is None and not x.rounding)


def _view(primitive: Any, name: str, arguments: Any, keywords: dict[str, Any]) -> Any:
    x, *rest = arguments
    if not isinstance(x, BudgetTensor) or "complex" in name:
        raise NoBudgetRule(f"{primitive}, which makes a number complex")
    if primitive is torch.ops.aten.view.dtype:
        return x.viewed_like(x) if rest[0] is x.dtype else _as_bits(x, rest[0])
    if name in ("detach", "alias", "lift"):
        view = x.viewed_like(x)
        view._seen = x._seen
        return view
    if name == "expand" and x.arithmetic and x.arithmetic.sees_dtypes:
        x.memory.sources = _sources(x)
    shaped = primitive(x.part_of(x.memory.dense().value), *rest, **keywords)
    return x.viewed_like(shaped) if isinstance(shaped, Tensor) else [x.viewed_like(each) for each in shaped]


def _as_bits(x: BudgetTensor, dtype: torch.dtype) -> Any:
    """Return `x.view(dtype)` as a copy. In a user's formula, a write to either tensor reaches the other."""

    def read(source: BudgetTensor, dtype: torch.dtype) -> BudgetTensor:
        return BudgetTensor(movement.reinterpreted(source.estimate, source.dtype, dtype), source.arithmetic, dtype)

    bits = read(x, dtype)
    if x.arithmetic and not x.arithmetic.sees_dtypes:
        return bits if dtype.is_floating_point or bits.estimate.variance is not None else bits.estimate.value
    bits.memory.echoes.append(lambda: x.take_over(read(bits, x.dtype)))
    x.memory.echoes.append(lambda: bits.take_over(read(x, dtype)))
    return bits


def _write(primitive: Any, name: str, arguments: Any, keywords: dict[str, Any], mode: TorchDispatchMode | None) -> Any:
    """Follow a call that writes in place or to `out=`: run the plain op, and copy its result to the target."""
    target = keywords["out"] if "out" in keywords else arguments[0]
    if torch.Tag.inplace_view in primitive.tags and "resize" not in name and name != "set_":
        target.reshape_in_place(primitive, *arguments[1:], **keywords)
        return target
    plain = getattr(torch.ops.aten, name if "out" in keywords else name.replace("__i", "__").removesuffix("_"), None)
    plain = torch.ops.aten.index_put if name == "_index_put_impl_" else plain
    if plain is None or plain is primitive.overloadpacket and "out" not in keywords or "resize" in name:
        with mode or nullcontext():
            return _decomposed(primitive, name, arguments, keywords)
    with mode or nullcontext():
        result = plain(*arguments[: 4 if plain is torch.ops.aten.index_put else None], **_without_out(keywords))
        pairs = zip(target, result, strict=True) if isinstance(target, list) else [(target, result)]
        pairs = [(each, source.to(each.dtype)) for each, source in pairs]
    for each, source in pairs:
        _assign(each, source)
    return None if isinstance(target, list) else target


def _without_out(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key != "out"}


def _assign(target: Tensor, source: Tensor) -> None:
    if not isinstance(target, BudgetTensor):  # a mask or an index, which has no place for its doubt
        target.copy_(settled(source))
    elif target.shape == source.shape:
        target.write(source)
    else:
        raise NoBudgetRule("out= with another shape than the result's")


def settled(x: Any) -> Any:
    """Return the plain value of an integer tensor. If it is in doubt, note that a sound kernel may go another way."""
    if isinstance(x, list | tuple):
        return [settled(item) for item in x]
    if isinstance(x, BudgetTensor) and x.arithmetic and x.estimate.variance is not None:
        x.arithmetic.escapes.in_doubt |= bool(x.estimate.variance.any())
    return x.estimate.value if isinstance(x, BudgetTensor) else x


def _on_integers(primitive: Any, arguments: Any, keywords: dict[str, Any], operands: list[BudgetTensor]) -> Any:
    if torch.Tag.pointwise not in primitive.tags:
        arithmetic = next((x.arithmetic for x in operands if x.arithmetic), FOR_TABLES)
        return ordering.given_ties_of_integers(arithmetic, primitive, settled(arguments), keywords)
    result = Estimate(
        primitive(*(x.estimate.value if isinstance(x, BudgetTensor) else x for x in arguments), **keywords)
    )
    for x in operands:
        if (doubt := x.estimate.variance) is not None:
            result.widen(doubt if result.value.dtype is torch.bool else doubt.masked_fill(doubt != 0, math.nan))
    if not result.value.is_floating_point():
        return BudgetTensor(result, operands[0].arithmetic)
    return BudgetTensor(
        Estimate(result.value.double(), result.variance, Rounding.STEP), operands[0].arithmetic, result.value.dtype
    )


def _decomposed(primitive: Any, name: str, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Follow a compound primitive, such as softmax, through our decomposition of it, or else torch's."""
    if name.endswith("loss_backward") and not arguments[1].numel():
        return arguments[1].clone()  # torch's decomposition would divide by the count
    if name.startswith("_foreach_") and not name.endswith("_"):
        each, count = getattr(torch.ops.aten, name.removeprefix("_foreach_")), len(arguments[0])
        columns = [x if isinstance(x, list | tuple) else [x] * count for x in arguments]
        value = ["value"] * (name in ("_foreach_addcmul", "_foreach_addcdiv") and len(columns) == 4)
        return [
            each(*row[: len(row) - len(value)], **dict(zip(value, row[3:], strict=False)), **keywords)
            for row in zip(*columns, strict=True)
        ]
    decompositions = (DECOMPOSITIONS.get(name), primitive.decompose, decomposition_table.get(primitive))
    try:
        for decomposition in filter(None, decompositions if primitive.namespace == "aten" else [primitive.prim_impl]):
            if (result := decomposition(*arguments, **keywords)) is not NotImplemented:
                return result
    except (NoBudgetRule, RecursionError) as error:  # the call that the formula made is the one to name
        if getattr(error, "remedy", None):
            raise
    if name in RULES and primitive.namespace == "aten":  # the decomposition is for other arguments only
        with no_dispatch():
            return _by_rule(name, arguments, keywords, operands_of(arguments, keywords))
    raise NoBudgetRule(f"the primitive {primitive.overloadpacket}")


BudgetTensor.interpret = staticmethod(interpret)
