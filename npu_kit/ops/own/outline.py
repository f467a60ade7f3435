"""Run a reference plainly on the CPU, to learn its results, what it changes, and what else it reads."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from npu_kit.budget.reference import PIECE, Axis
from npu_kit.dtypes import same_bits
from npu_kit.errors import BadInput, NoBudgetRule, raise_if_out_of_memory
from npu_kit.graphs import gradient_targets
from npu_kit.memory import ensure_room
from npu_kit.ops.op import Inputs
from npu_kit.ops.own.argument_state import Held, altered
from npu_kit.ops.own.axes import find_axes
from npu_kit.ops.own.means import MeansAsSums
from npu_kit.ops.own.program import Arguments, Function, as_tensor, flat_results, narrowed_buffers, state_of
from npu_kit.ops.own.tracing import Trace, placeholder

_LEAST_BYTES = 64  # for each element of the largest intermediate, when a call is judged whole
_SPARE_PIECES = 16  # times as many slices as pieces, so that a sample can be a part of a piece


@dataclass(frozen=True)
class Outline:
    """What a plain run of the reference tells."""

    results: dict[str, Tensor]  # on the meta device
    written: tuple[int, ...]  # the inputs that it changed, or put others in the place of
    places: dict[str, str]  # of the results that it leaves in its arguments
    called: list[str]
    work: int
    steps: int
    dtypes: set[torch.dtype]  # of its steps' results. A table of whole numbers does not count
    narrowing: int  # how many of its steps, other than casts, read a float32 tensor and give a 16-bit one
    reached: list[int]  # the inputs that get a gradient, in the order of their first use
    others: list[Tensor]  # tensors that get a gradient, and are no inputs
    lost_buffers: list[str]  # that it updates, and that are no inputs
    axes: Sequence[Axis] = ()  # along which a large call can be cut
    counts: Sequence[int] = ()  # of its means, if one of those axes is summed over


def operands_in(arguments: Iterable[Any]) -> list[Any]:
    """Return a call's arguments with their lists spread out. This is several times as fast as `tree_leaves`."""
    return [x for item in arguments for x in (item if isinstance(item, list | tuple) else [item])]


class OnTheCpu(TorchDispatchMode):
    """Runs every ATen call on the CPU, and notes the sizes and the dtypes of their results."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes, self.dtypes, self.narrowing = [1], set[torch.dtype](), 0

    def __torch_dispatch__(self, primitive: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = {key: torch.device("cpu") if key == "device" else value for key, value in (keywords or {}).items()}
        is_there = all(x.is_cpu for x in operands_in(arguments) if isinstance(x, Tensor))
        arguments = arguments if is_there else tree_map_only(Tensor, Tensor.cpu, arguments)
        try:
            returned = primitive(*arguments, **keywords)
        except NotImplementedError:  # the CPU lacks the dtype. Only the result's shape matters here
            shapes = primitive(*tree_map_only(Tensor, lambda x: x.to("meta"), arguments), **keywords)
            returned = tree_map_only(Tensor, lambda y: torch.zeros_like(y, device="cpu"), shapes)
        results = [y for y in operands_in([returned]) if isinstance(y, Tensor)]
        self.sizes += [y.numel() for y in results if not primitive.is_view]
        self.dtypes |= {y.dtype for y in results if y.dtype not in self.dtypes and not _is_whole(y)}
        if results and results[0].itemsize == 2 and "copy" not in primitive.__name__:
            self.narrowing += any(getattr(x, "dtype", None) is torch.float32 for x in operands_in(arguments))
        return returned


def _is_whole(y: Tensor) -> bool:
    is_plain = y.layout is torch.strided and not (y.is_complex() or y.is_nested or y._is_zerotensor())
    parts = (y.flatten()[:64], y) if is_plain and y.is_floating_point() else ()
    return is_plain and not any((part.double().frac().abs() > 0).any() for part in parts)


class _Names(TorchFunctionMode):
    """Notes the names of the torch functions that are called, and each older tensor with a history that they read."""

    def __init__(self) -> None:
        self.called, self.older = list[str](), list[Tensor]()
        self.first_node = torch._C._autograd._get_sequence_nr()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.called.append(getattr(function, "__name__", ""))
        given = (
            x for x in operands_in([*arguments, *(keywords or {}).values()]) if isinstance(x, Tensor) and x.grad_fn
        )
        self.older += [x for x in given if x.grad_fn._sequence_nr() < self.first_node]  # type: ignore[union-attr]
        return function(*arguments, **(keywords or {}))


def outline_of(arguments: Arguments, inputs: Inputs) -> Outline:
    """Return the outline of a call on these inputs. Raise `BadInput` if the reference raises, or returns no tensors.

    A large call is traced on shapes alone. If it can be cut, the reference then runs only on one slice.
    """
    is_large, trace = sum(x.numel() for x in inputs) > PIECE, None
    if is_large and not (arguments.takes_arrays or arguments.given_as):
        with suppress(Exception):  # the reference needs values
            trace, means = _traced(arguments, inputs)
    if trace:
        work = max(*trace.sizes(), *(x.numel() for x in inputs))
        if work > 2 * PIECE and (outline := _of_a_slice(arguments, inputs, trace, means.counts, work)):
            return outline
        ensure_room(_LEAST_BYTES * work)
    outline = _of_a_plain_run(arguments, inputs)
    if not is_large and outline.work > 2 * PIECE:  # such as attention's scores
        with suppress(Exception):
            trace, means = _traced(arguments, inputs)
            return _of_a_slice(arguments, inputs, trace, means.counts, outline.work) or outline
    return outline


def _flat_reference(arguments: Arguments, means: Callable[[], MeansAsSums], *inputs: Tensor) -> list[Any]:
    """Return the reference's results, and then the inputs that it wrote to."""
    with means():
        returned = arguments.call(arguments.reference, inputs).returned
    return [*flat_results(returned).values(), *(x for x in inputs if x._version)]


def _traced(arguments: Arguments, inputs: Inputs) -> tuple[Trace, MeansAsSums]:
    """Trace the reference with real integers, since they may say how many terms a mean has."""
    means, needs = MeansAsSums(), (x.requires_grad for x in arguments.tensors)
    given = [
        placeholder(x.shape, x.dtype, need) if x.is_floating_point() else x.detach().to("cpu", copy=True)
        for x, need in zip(inputs, needs, strict=True)
    ]
    return Trace.of(partial(_flat_reference, arguments, lambda: means), given, keeps_tables=True), means


def _of_a_slice(arguments: Arguments, inputs: Inputs, trace: Trace, counts: list[int], work: int) -> Outline | None:
    """Return the outline from a run on the first slice along each independent axis. Return None if there is none."""
    fixed = [at for at, x in enumerate(arguments.tensors) if any(x is y for y in arguments.fixed)]
    formula = partial(_flat_reference, arguments, partial(MeansAsSums, counts))
    if not (axes := find_axes(formula, trace, fixed, _SPARE_PIECES * work / PIECE)):
        return None
    for axis in axes:
        pairs = list(zip(inputs, axis.inputs, strict=True))
        slices = math.gcd(*(x.shape[at] for x, at in pairs if at is not None))
        inputs = [x if at is None else x.narrow(at, 0, x.shape[at] // slices) for x, at in pairs]
    small = _of_a_plain_run(arguments, inputs)
    written = [f"{name} afterwards" for name, x in zip(arguments.names, trace.inputs, strict=True) if x._version]
    if [*small.places] != written or len(small.results) != len(trace.outputs):
        return None
    named = zip(small.results.items(), trace.outputs, strict=True)
    results = {name: placeholder(whole.shape, y.dtype, y.requires_grad) for (name, y), whole in named}
    counts = counts * any(None in axis.outputs for axis in axes)
    return replace(small, results=results, work=work, steps=_steps(trace.sizes(), work), axes=axes, counts=counts)


def _steps(sizes: list[int], work: int) -> int:
    return max(1, sum(sizes) // work // 8)


@torch.inference_mode(False)
@torch.enable_grad()
def _of_a_plain_run(arguments: Arguments, inputs: Inputs) -> Outline:
    names, needs = _Names(), [x.requires_grad for x in arguments.tensors]
    leaves = [x.detach().cpu().requires_grad_(need) for x, need in zip(inputs, needs, strict=True)]
    copies = [x.clone() for x in leaves]
    try:
        with (
            torch.random.fork_rng([]),
            torch.autocast("cpu", enabled=False),
            torch.compiler.set_stance("force_eager"),
            names,
            OnTheCpu() as run,
        ):
            returned, before, after, state = arguments.call(arguments.reference, copies)
            results = flat_results(returned)
    except BadInput:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise BadInput(f"The reference raised {type(error).__name__}: {error}") from error
    places = {f"{arguments.name_of(place)} afterwards": place for place in altered(before, after)}
    written = []
    for at, (x, old) in enumerate(zip(copies, inputs, strict=True)):
        own = [place for place in before if before[place] is x]
        if x._version or not is_same(x, old):  # batch_norm, and a write to `.data`, leave the version counter alone
            places[f"{arguments.names[at]} afterwards"] = own[0]
        written += [at] * any(place in places.values() for place in own)
    results |= dict(zip(places, left_at(places, after), strict=True))
    for name, y in results.items():
        if not isinstance(y, Tensor):
            raise BadInput(f"The reference must return tensors or numbers, but {name} is a {type(y).__name__}.")
        if y.is_complex():
            raise NoBudgetRule(f"{name}, a result that is complex", "Return torch.view_as_real of it.")
    shapes = {name: placeholder(y.shape, y.dtype, y.requires_grad) for name, y in results.items()}
    work, positions = max(*run.sizes, *(x.numel() for x in copies)), {id(x): at for at, x in enumerate(leaves)}
    targets = gradient_targets(list(results.values()), names.older)
    unshared = {name: x for name, (_, x) in state_of(arguments.reference).items() if name not in arguments.state}
    return Outline(
        shapes,
        tuple(written),
        places,
        names.called,
        work,
        steps=_steps(run.sizes, work),
        dtypes=run.dtypes,
        narrowing=run.narrowing,
        reached=[positions[id(x)] for x in targets if id(x) in positions],
        others=[x for x in targets if id(x) not in positions],
        lost_buffers=[name for name, x in unshared.items() if name in state and not is_same(x, state[name])],
    )


def first_outline(reference: Function, kernel: Function | None, args: Any, kwargs: Any) -> tuple[Arguments, Outline]:
    """Find out how the reference takes an example's arguments, and which other tensors it reads."""
    arguments, outline = _with_arrays_or_tensors(Arguments.of(reference, kernel, args, kwargs))
    for names in narrowed_buffers(reference, kernel):  # it stays wide if the reference reads it in wide steps
        with suppress(BadInput):
            wider = Arguments.of(reference, kernel, args, kwargs, [*arguments.wide_buffers, *names])
            other = outline_of(wider, wider.tensors)
            if _dtypes_of(other) == _dtypes_of(outline) and other.narrowing <= outline.narrowing:
                arguments, outline = wider, other
    if outline.others and any(x.requires_grad for x in arguments.tensors):
        # A module ran as a copy, so the parameters among `others` are not its own.
        own = (x for name, (_, x) in state_of(reference).items() if x.requires_grad and name not in arguments.state)
        arguments = arguments.with_closed_over(list({id(x): x for x in own}.values()))
        arguments = arguments.with_closed_over(outline_of(arguments, arguments.tensors).others)
        outline = outline_of(arguments, arguments.tensors)
    return arguments, outline


def _with_arrays_or_tensors(arguments: Arguments) -> tuple[Arguments, Outline]:
    """Run the reference on the arguments as they are. If it wants arrays for tensors, or the reverse, give it those."""
    for name, x in zip(arguments.names, arguments.tensors, strict=True):
        if x.layout is not torch.strided or x.is_meta or x.is_nested:
            raise NoBudgetRule(f"{name}, which is sparse, nested or without values")
    other = replace(arguments, takes_arrays=not arguments.has_arrays)
    try:
        outline = outline_of(arguments, arguments.tensors)
    except BadInput as error:
        if not isinstance(error.__cause__, AttributeError | TypeError) and "call numpy()" not in str(error):
            raise
        try:
            return other, outline_of(other, other.tensors)
        except BadInput as again:
            kind = "arrays in place of tensors" if other.takes_arrays else "tensors in place of arrays"
            raise BadInput(f"{str(error).rstrip('.')}. With {kind}: {again}") from error.__cause__
    if other.takes_arrays and "__array__" in outline.called:
        with suppress(BadInput):
            return other, outline_of(other, other.tensors)
    return arguments, outline


def _dtypes_of(outline: Outline) -> dict[str, torch.dtype]:
    return {name: y.dtype for name, y in outline.results.items()}


def is_same(a: Tensor, b: Tensor) -> bool:
    a, b = (torch.view_as_real(x) if x.is_complex() else x for x in (a.detach().cpu(), b.detach().cpu()))
    return a.shape == b.shape and same_bits([a], [b])


def left_at(places: dict[str, str], after: Held) -> list[Any]:
    """Return what a call left at these places. An empty tensor stands for a missing one, and fails by its shape."""
    return [as_tensor(after[place]) if place in after else torch.empty(0) for place in places.values()]
