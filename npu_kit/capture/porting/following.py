"""Run the reference twice, in the port's dtype and in float64, and let it take over the port's tensor at each point.

Each stretch between two points is then judged on the inputs that the port really had there.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from npu_kit.budget.matrix_unit import MatrixUnits
from npu_kit.capture.porting.arithmetic import as_a_port, borrowed, in_float64, keeping_random_streams
from npu_kit.capture.porting.choices import as_the_port_picked, picks_of, repicked
from npu_kit.capture.porting.pairing import Partner, Port
from npu_kit.capture.porting.traces import Key, Tensors, Visitor, flatten, lineage
from npu_kit.errors import BadInput
from npu_kit.judging.gaps import Gap, least_floor, measure
from npu_kit.ops.own.argument_state import copy_if_mutable

Arguments = tuple[Sequence[Any], dict[str, Any]]
Metric = Callable[[Any], Tensor]
Spot = tuple[Key, str]  # a place in the run, and the reference's slot there
_ROUNDS = 3
_RANDOM = "The reference draws random numbers, as dropout does, so the two sides may differ by chance. Call .eval()."
_TIED = "A few rows differ, but scores are tied there within rounding, and the port's picks could not be seen."


@dataclass
class Meeting:
    """A tensor that both sides have."""

    partner: Partner
    own: Tensor | None  # the reference's, in the port's dtype, until it is measured. None if it equals the port's
    shape: torch.Size
    callers: tuple[str, ...]  # the modules that were running, the innermost last
    held_at: float = 0  # if the reference kept its own tensor: the distance of the port's
    sources: frozenset[Spot] = frozenset()  # the held tensors that this one was computed from
    doubt: str | None = None
    ties: int = 0
    known: str | None = None  # the deviation without which it would lie beyond the limit
    gap: Gap | None = None
    dtype: torch.dtype = torch.float32  # of the port's

    @property
    def is_beyond(self) -> bool:
        return bool(self.gap and self.gap.is_beyond)


@dataclass
class Followed:
    meetings: dict[Spot, Meeting] = field(default_factory=dict)  # in the order of the run
    visits: dict[Key, list[str]] = field(default_factory=dict)  # all that the reference has, with their slots
    choices: list[Tensor] = field(default_factory=list)


def run(model: Module, calls: Sequence[Arguments], metric: Metric | None, convert: Callable[[Tensor], Tensor]) -> None:
    """Call a model on converted copies of its arguments, and run the metric's backward pass. No `.grad` is changed."""

    def fresh(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return copy_if_mutable(x)
        if id(x) not in copies:
            copies[id(x)] = convert(x.detach()).clone()
            leaves.extend([copies[id(x)].requires_grad_()] if metric and x.is_floating_point() else [])
            copies[id(x)] = copies[id(x)].clone()  # a model may write to its input, but not to a leaf
        return copies[id(x)]

    with torch.set_grad_enabled(bool(metric)):
        for arguments in calls:
            copies, leaves = dict[int, Tensor](), list[Tensor](x for x in model.parameters() if x.requires_grad)
            args, kwargs = tree_map(fresh, arguments)
            returned = model(*args, **kwargs)
            if metric:
                value = metric(returned)
                if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                    raise BadInput(
                        "The metric must return a scalar tensor that has a gradient, as `lambda y: "
                        "y.float().square().mean()` does."
                    )
                torch.autograd.grad(value, leaves, allow_unused=True)


@contextmanager
def eagerly() -> Iterator[None]:
    """Run compiled code as it was written. Nothing is compiled unless dynamo is loaded, and loading it is slow."""
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else ExitStack():
        yield


@dataclass
class Follower:
    """A reference with its arguments, and the port that it follows."""

    reference: Module
    calls: Sequence[Arguments]
    metric: Metric | None
    port: Port
    dtype: torch.dtype  # the coarser of the two sides'
    is_native: bool  # the reference has that dtype. Otherwise its weights are cast to it
    units: MatrixUnits  # of the port's card
    casts: bool = True  # if it cannot run so, its weights are rounded but stay in float32, under autocast

    def follow(self) -> Followed:
        """Follow the port, and leave out the tensors that mean something else on its side.

        Such a tensor, as of a projection with permuted weights, shows itself by two failures: its own, and that of
        what is computed from it. If the second goes away when the reference keeps its own tensor, neither is a fault.
        """
        first = self._round({})
        failed = {spot for spot, each in first.meetings.items() if each.is_beyond and not spot[0].is_gradient}
        limits = {spot: each.gap.sensitivity for spot, each in first.meetings.items() if each.gap}
        faults, conventions = set[Any](), set[Any]()
        for _ in range(_ROUNDS):
            if len(set(map(_kind, failed)) - faults) < 2:
                break
            trial = self._round({spot: limit for spot, limit in limits.items() if _kind(spot) not in faults})
            for spot, each in trial.meetings.items():
                if spot in failed and each.gap and not each.is_beyond:
                    conventions.update(map(_kind, _excused(each.sources, trial.meetings)))
            held = [_kind(spot) for spot, each in trial.meetings.items() if each.held_at]
            if not (unexplained := [kind for kind in held if kind not in conventions]):
                return trial
            faults.add(unexplained[0])
        kept = {spot: limit for spot, limit in limits.items() if _kind(spot) in conventions}
        return self._round(kept) if kept else first

    def _round(self, limits: dict[Spot, float]) -> Followed:
        """Run both passes. At a spot in `limits`, the reference keeps its own tensor if the port's lies further off."""
        try:
            _OwnRun(self, found := Followed(), limits).run()
        except RuntimeError:
            if self.is_native or not self.casts:
                raise
            self.casts = False
            return self._round(limits)
        _TrueRun(self, found).run()
        return found


def _excused(held: frozenset[Spot], meetings: dict[Spot, Meeting]) -> set[Spot]:
    """Return the held tensors that lie furthest off, and those computed from them. A small fault beside them stays."""
    largest = min(1, max((meetings[spot].held_at for spot in held), default=0))
    large = {spot for spot in held if meetings[spot].held_at >= largest / 4}
    return large | {spot for spot in held if meetings[spot].sources & large}


def _kind(spot: Spot) -> tuple[str, str, str]:
    """Return what a spot shares with its like in the other layers."""
    return re.sub(r"\d+\.", "*.", spot[0].module), spot[0].side, spot[1]


class _Run(Visitor, TorchFunctionMode):
    """One run of the reference on the CPU. The port's values are written into the reference's own tensors."""

    def __init__(self, follower: Follower, found: Followed) -> None:
        super().__init__(follower.reference)
        self.follower, self.found, self.port, self.least = follower, found, follower.port, least_floor(follower.dtype)

    def convert(self, x: Tensor, is_weight: bool = False) -> Tensor:
        raise NotImplementedError

    def run(self) -> None:
        with keeping_random_streams(), eagerly(), borrowed(self.model, self.convert), self.attached():
            self._weights = {x.untyped_storage()._cdata for x in self.model.parameters()}
            convert = partial(self.convert, is_weight=self._are_inputs_narrow())
            with self:
                run(self.model, self.follower.calls, self.follower.metric, convert)

    def _are_inputs_narrow(self) -> bool:
        """Return whether the port got all its floating-point arguments in the dtype of its weights."""
        given = [x for slot in self.port.slots(Key("", "input")) for x in self.port.pieces(Key("", "input"), slot)]
        return all(x.dtype is self.follower.dtype for x in given if x.is_floating_point())

    def overwrite(self, x: Tensor, values: Tensor) -> None:
        """Write to `x` without telling autograd. A parameter and an expanded tensor stay as they are."""
        if x.untyped_storage()._cdata not in self._weights:
            with suppress(RuntimeError), torch.inference_mode(x.is_inference()):
                x.data.copy_(values)

    def meeting(self, key: Key, slot: str, x: Tensor) -> Iterator[tuple[Meeting, Tensor]]:
        """Yield the meeting at this spot with the port's tensor, unless the reference keeps its own."""
        each = self.found.meetings.get((key, slot))
        if (
            each
            and not each.held_at
            and each.shape == x.shape
            and (got := self.port.fetch(key, each.partner, x)) is not None
        ):
            yield each, got


class _OwnRun(_Run):
    """The run in the port's dtype. It finds the partners, and its errors are the floor."""

    def __init__(self, follower: Follower, found: Followed, limits: dict[Spot, float]) -> None:
        super().__init__(follower, found)
        self._limits, self._ties, self._stream = limits, 0, torch.get_rng_state()
        self._sources: WeakKeyDictionary[Any, frozenset[Spot]] = WeakKeyDictionary()  # by storage
        self._undo = ExitStack()  # a tensor that is overwritten may live on, in a cache
        self._has_gradients = any(key.side == "weight" for key in self.port.trace.visits)  # FSDP shows none
        self._compute = partial(as_a_port, self.port.trace.environment.get("hf32", ()), follower.units)

    def convert(self, x: Tensor, is_weight: bool = False) -> Tensor:
        if self.follower.is_native or not x.is_floating_point() or x.itemsize == 1:
            return x.cpu()
        rounded = x.cpu().to(self.follower.dtype if is_weight else torch.float32)
        return rounded if self.follower.casts else rounded.float()

    def run(self) -> None:
        narrows = not self.follower.casts and self.follower.dtype.itemsize == 2
        with self._undo, torch.autocast("cpu", self.follower.dtype if narrows else None, narrows):
            super().run()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        returned = self._compute(func, name, args, kwargs)
        if (picks := picks_of(name, args, kwargs, returned)) is not None:
            theirs, is_sorted = self._picks_of_the_port(picks), kwargs.get("sorted", True)
            picks, self._ties = as_the_port_picked(args[0], picks, theirs, self.least, is_sorted=is_sorted)
            self.found.choices.append(picks)
            returned = repicked(args[0], returned, picks)
        if self._sources and (sources := self._sources_of([args, kwargs])):
            written = args[0] if name == "__setitem__" else returned
            self._sources.update({y.untyped_storage(): sources for y in flatten(written).values()})
        return returned

    def _sources_of(self, values: Any) -> frozenset[Spot]:
        return frozenset().union(*(self._sources.get(x.untyped_storage(), ()) for x in flatten(values).values()))

    def _picks_of_the_port(self, like: Tensor) -> Iterator[Tensor]:
        """Yield the indices that the port picked anywhere in this step, or returned from the running module."""
        for key, slots in self.port.trace.visits.items():
            is_returned = key.side == "output" and [key.module] == self.open[-1:] and not key.is_gradient
            for slot in slots if key.step == self.step and (key.side == "choice" or is_returned) else ():
                yield from self.port.arrangements(key, slot, like)

    def _doubt(self) -> str | None:
        return None if torch.equal(self._stream, torch.get_rng_state()) else _RANDOM

    def visit(self, key: Key, tensors: Tensors) -> None:
        self.found.visits[key], tensors = list(tensors), {slot: x.detach() for slot, x in tensors.items()}
        for slot, partner, got in self.port.partners(key, tensors):
            x, spot = tensors[slot], (key, slot)
            is_equal = x.dtype is got.dtype and torch.equal(x, got)
            each = Meeting(partner, None if is_equal else x.clone(), x.shape, tuple(self.open), doubt=self._doubt())
            self.found.meetings[spot], each.sources, each.ties = each, self._sources_of(x), self._ties
            may_hold = key.module and spot in self._limits and not is_equal
            if may_hold and (far := measure(got, x, x, self.least).error) > self._limits[spot]:
                each.held_at, self._sources[x.untyped_storage()] = far, each.sources | {spot}
                continue
            self._sources.pop(x.untyped_storage(), None)
            if each.own is not None:
                self._undo.callback(self.overwrite, x, each.own)
                self.overwrite(x, got)

    def visit_gradient(self, key: Key, slot: str, gradient: Tensor) -> Tensor:
        self.found.visits.setdefault(key, []).append(slot)
        forward, trace = self.found.meetings.get((key._replace(is_gradient=False), slot)), self.port.trace
        if key.side == "weight":
            weight = trace.weights.get(f"{key.module}.{slot}".lstrip("."))
            if self._has_gradients and slot not in self.port.slots(key) and weight and weight()[2] == gradient.numel():
                trace.visits.setdefault(key, {}).setdefault(slot, partial(torch.zeros, gradient.shape))  # it got none
            if found := self.port.nearest(key, [slot], gradient):
                forward = Meeting(found[0], None, gradient.shape, (*lineage(key.module), ""))
        if forward and not forward.held_at:
            callers = (*forward.callers, key.module) if key.side == "input" else forward.callers[:-1]
            each = Meeting(forward.partner, gradient.clone(), gradient.shape, callers, doubt=self._doubt())
            self.found.meetings[key, slot] = each
        return next((got.to(gradient.dtype, copy=True) for _, got in self.meeting(key, slot, gradient)), gradient)


class _TrueRun(_Run):
    """The run in float64. It takes over what the other run did, and measures each gap."""

    def convert(self, x: Tensor, is_weight: bool = False) -> Tensor:
        is_later = isinstance(x, Parameter) and not self.follower.metric  # it is widened while it is used
        return x.cpu().double() if x.is_floating_point() and x.itemsize > 1 and not is_later else x.cpu()

    def run(self) -> None:
        self._choices, before = iter(self.found.choices), torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with torch.autocast("cpu", enabled=False):
                super().run()
        finally:
            torch.set_default_dtype(before)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        returned = in_float64(func, name, args, kwargs)
        picks = picks_of(name, args, kwargs, returned)
        if picks is not None and (chosen := next(self._choices, picks)).shape == picks.shape:
            return repicked(args[0], returned, chosen)
        return returned

    def visit(self, key: Key, tensors: Tensors) -> None:
        for slot, x in tensors.items():
            for got in self._measured(key, slot, x.detach()):
                if x.dtype is torch.float64 or not x.is_floating_point():  # any other is not of this run's making
                    self.overwrite(x, got)

    def visit_gradient(self, key: Key, slot: str, gradient: Tensor) -> Tensor:
        return next((got.to(gradient.dtype, copy=True) for got in self._measured(key, slot, gradient)), gradient)

    def _measured(self, key: Key, slot: str, true: Tensor) -> Iterator[Tensor]:
        for each, got in self.meeting(key, slot, true):
            least = self.least if true.is_floating_point() else 1e-30
            each.gap = measure(got, got if each.own is None else each.own, true, least)
            each.own, each.dtype = None, got.dtype
            each.doubt = _TIED if 0 < each.gap.rows_beyond <= each.ties else each.doubt
            yield got
