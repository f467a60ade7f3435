"""Run a program again with wider arithmetic beside its own. It sees its usual dtypes, and so takes its usual paths."""

import sys
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from npu_kit.ascend.fused import FUSED_READERS
from npu_kit.capture.drift.float64_copies import WideCopies, recompute
from npu_kit.capture.drift.ranks import across_ranks
from npu_kit.capture.live.collectives import Collective, collective_name
from npu_kit.capture.live.gradients import unobserved
from npu_kit.capture.live.kernels import Role, role_of
from npu_kit.capture.live.mode import AtenCalls
from npu_kit.capture.live.watcher import apart
from npu_kit.capture.places import Place, Places
from npu_kit.capture.porting.arithmetic import keeping_random_streams
from npu_kit.capture.readers.names import name_of, tensors_in
from npu_kit.cases.interface import is_placeholder
from npu_kit.errors import BadInput
from npu_kit.ops.own.primitive import Arguments, Schema, schema_of

_FUSED = {*FUSED_READERS, "linear", "matmul", "rms_norm", "scaled_dot_product_attention"}
_CHOOSES = ("topk", "sort", "argmax", "argmin", "max", "min")


@dataclass(frozen=True)
class Step:
    """One call of the program, with its arguments as they were before it."""

    schema: Schema
    arguments: Arguments
    results: list[Any]
    place: Place
    collective: Collective | None = None

    def recomputed(self, convert: Callable[[Any], Any]) -> list[Any]:
        """Return the call's results with `convert` applied to its arguments."""
        if self.collective:
            return across_ranks(self.collective, self.results, convert)
        return recompute(self.schema, self.arguments, convert, self.results)

    @property
    def name(self) -> str:
        return self.collective.name if self.collective else self.schema.name


class _FusedCalls(TorchFunctionMode):
    """A mode that hands each fused call on an NPU to `handle` as one step.

    Without it, the stand-in's fused calls would bypass the dispatcher.
    """

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any], FrameType], Any]) -> None:
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(func)) in _FUSED and tensors_in((args, kwargs or {}))[0].device.type == "npu":
            library = torch.ops.npu if name in FUSED_READERS else torch.ops.aten
            is_fused_overload = library is torch.ops.npu and isinstance(func, torch._ops.OpOverload)  # such as `.out`
            return self._handle(
                func if is_fused_overload else getattr(library, name).default, args, kwargs or {}, sys._getframe()
            )
        return func(*args, **(kwargs or {}))


class Rerun:
    """One run of a program, in which `follow` sees each floating-point call.

    Afterwards the random streams are restored, and so is each tensor from outside that the program wrote to.
    """

    def __init__(self, copies: WideCopies) -> None:
        self.copies, self.unfollowed = copies, Counter[str]()
        self.has_collectives, self._places = False, Places()
        self._is_within = False  # a call that is one step
        self._made: set[int] = set()  # the storages that the run itself allocated
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def follow(self, step: Step) -> None:
        """Update the wide copies after a call. This base class does nothing, so the program just runs.

        It is called in another thread, where autograd is on and no mode is active.
        """

    def run(self, program: Callable[[], Any]) -> tuple[float, Tensor]:
        """Run the program, and return its metric and the wide copy of that metric."""
        with keeping_random_streams():
            try:
                with _FusedCalls(self._call), AtenCalls(self._call):
                    metric = program()
                    if isinstance(metric, Tensor) and type(metric) is not Tensor:  # a DTensor, or a collective's result
                        metric = getattr(metric, "full_tensor", metric.clone)().clone()
                if not isinstance(metric, Tensor) or metric.numel() != 1 or not metric.is_floating_point():
                    got = (
                        f"a {metric.dtype} tensor of shape {tuple(metric.shape)}"
                        if isinstance(metric, Tensor)
                        else type(metric).__name__
                    )
                    raise BadInput(
                        f"The metric must be a floating-point scalar tensor, not {got}. Give one as metric=."
                    )
                return metric.item(), apart(lambda: self.copies.read(metric).reshape(()))
            finally:
                for x, before in reversed(self._overwritten):
                    if x.untyped_storage().nbytes():  # FSDP frees a gathered parameter
                        _overwrite(x, before)

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Any:
        if self._is_within:
            return function(*args, **kwargs)
        if not isinstance(function, torch._ops.OpOverload):
            self.unfollowed[function.__name__] += 1
            return function(*args, **kwargs)
        schema, role = schema_of(function), role_of(function)
        if schema.name == "_local_scalar_dense":
            return self.number(function(*args), args[0])
        if collective_name(function):
            return self._collective(function, args, kwargs, frame)
        if role is Role.LOOKS:
            return function(*args, **kwargs)
        if (site := self._places.site(frame)[0]) is None:
            with unobserved():
                self.unfollowed.update(["an emulated kernel"] * any(map(self.copies.has, tensors_in(args))))
            return function(*args, **kwargs)
        with unobserved():
            arguments = schema.bind(args, kwargs)
            before = arguments | {name: self._kept(arguments.get(name)) for name in schema.written if name in arguments}
        self._is_within = True
        try:
            returned = function(*args, **kwargs)
        finally:
            self._is_within = False
        with unobserved():
            results = schema.results(arguments, [kwargs[n] for n in schema.outs] if returned is None else returned)
            self._made.update(
                y.untyped_storage()._cdata for y in tensors_in(results) if not function._schema.is_mutable
            )
        if role is not Role.ALLOCATES and any(x.is_floating_point() for x in tensors_in([arguments, results])):
            apart(partial(self._follow, Step(schema, before, results, site.place), role))
        return returned

    def _collective(self, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Any:
        """Run a collective, wait for it, and follow it. All ranks do so, since they all run the same program."""
        call, site = Collective.of(function, args, kwargs), self._places.site(frame)[0]
        with unobserved():
            before = replace(call, inputs=self._kept(call.inputs, is_written=call.name in ("all_reduce", "broadcast")))
        returned = function(*args, **kwargs)
        if site and any(y.is_floating_point() for y in call.outputs(returned)):
            self.has_collectives = True
            if "recv" not in call.name:  # its sender may be waiting for this rank
                with unobserved():
                    call.wait(returned)
                    returned = call.as_finished(returned)
            step = Step(schema_of(function), {}, call.outputs(returned), site.place, before)
            apart(partial(self._follow, step, Role.COMPUTES))
        return returned

    def number(self, own: Any, x: Tensor) -> Any:
        """Return the number that `x.item()` gives the program, where `own` is its real result."""
        return own

    def _kept(self, written: Any, *, is_written: bool = True) -> Any:
        """Return clones of the tensors that a call is about to overwrite, each with the same wide copy."""

        def keep(x: Tensor) -> Tensor:
            copy = x.detach().clone(memory_format=torch.contiguous_format)
            if is_written and x.untyped_storage()._cdata not in self._made:
                self._overwritten.append((x, copy))
            if self.copies.has(x):
                apart(lambda: self.copies.write(copy, self.copies.read(x)))
            return copy

        return tree_map_only(Tensor, keep, written)

    def _follow(self, step: Step, role: Role) -> None:
        if torch.Tag.nondeterministic_seeded not in step.schema.overload.tags or role is Role.COMPUTES:
            try:
                return self.follow(step)
            except Exception:  # no float64 kernel, say: its results count as given
                self.unfollowed[step.name] += 1
        for y in filter(self.copies.has, step.results):
            self.copies.write(y, self.copies.widened(y))
        return None


class Widened(Rerun):
    """A run in which the chosen modules, or all, compute from the wide copies, and the program uses those results."""

    def __init__(self, copies: WideCopies, modules: Container[str | None] | None = None) -> None:
        super().__init__(copies)
        self._modules = modules
        self.choices: list[Tensor] = []

    def number(self, own: Any, x: Tensor) -> Any:
        return apart(lambda: self.copies.read(x).item()) if self._modules is None and self.copies.has(x) else own

    @torch.no_grad()
    def follow(self, step: Step) -> None:
        is_chosen = self._modules is None or step.place.module in self._modules
        widens = step.schema.name == "_to_copy" and step.results[0].element_size() > 2  # as `logits.float()` does
        copies = step.recomputed(self.copies.read) if is_chosen or widens else None
        for y, wide in zip(step.results, copies or step.results, strict=True):
            if y is None or wide is None or y.shape != wide.shape or (not copies and not self.copies.has(y)):
                continue
            if y.is_floating_point():
                self.copies.write(y, self.copies.widened(wide))
            if copies:
                _overwrite(y, wide)
        self.choices += _choices(step)


@dataclass
class ErrorSource:
    """A call whose own error enters the wide copies, multiplied by `weight`."""

    op: str
    place: Place
    weight: Tensor = field(default_factory=lambda: torch.tensor(0.5, dtype=torch.float64, requires_grad=True))


class Halfway(Rerun):
    """A run in which each wide copy is its call's true result, plus half of the error that the call really made.

    With all of every error the copies would be the program's values, and with none the true ones. So the metric's
    slopes at the halfway point add up to its drift, except for terms of the third order.
    """

    def __init__(self) -> None:
        super().__init__(WideCopies(torch.float64, on_cpu=True))
        self.sources: list[ErrorSource] = []
        self.choices: list[tuple[Tensor, ErrorSource]] = []

    def follow(self, step: Step) -> None:
        schema, copies, source = step.schema, self.copies, ErrorSource(step.name, step.place)
        with torch.no_grad():
            true = step.recomputed(copies.widened)
        is_touched = bool(step.collective) or any(map(copies.has, tensors_in(step.arguments)))
        halfway = step.recomputed(copies.read) if is_touched else true
        is_exact = True
        for y, exact, wide in zip(step.results, true, halfway, strict=True):
            if y is None or exact is None or not y.is_floating_point() or not y.shape == exact.shape == wide.shape:
                continue
            real = copies.widened(y)
            if wide.grad_fn and is_placeholder(wide.grad_fn):
                wide, self.unfollowed[schema.name] = wide.detach(), 1
            if y.element_size() == 1:  # a cast to float8 is part of the meaning, and has no error of its own
                wide, exact = real, real
            if (error := (real - exact).nan_to_num_(0.0, 0.0, 0.0)).any():
                wide, is_exact = wide + source.weight * error, False
            if is_touched or not is_exact or copies.has(y):
                copies.write(y, wide.double())
        self.sources += [source] * (not is_exact)
        self.choices += [(indices, source) for indices in _choices(step)]

    def slopes(self, metric: Tensor) -> list[float]:
        """Return the metric's derivative by the weight of each call in `sources`."""
        weights = [each.weight for each in self.sources]
        if not metric.requires_grad:
            return [0.0] * len(weights)
        found = apart(partial(torch.autograd.grad, metric, weights, materialize_grads=True))
        return [slope.nan_to_num(0.0, 0.0, 0.0).item() for slope in found]


def _overwrite(x: Tensor, values: Tensor) -> None:
    """Copy the values into `x` without telling autograd."""
    with torch.inference_mode(x.is_inference()):
        x.data.copy_(values.detach().to(x.dtype))


def _choices(step: Step) -> list[Tensor]:
    """Return the indices that a call such as `topk` or `argmax` chose."""
    indices = [y for y in step.results if y is not None and not y.is_floating_point()]
    return [y.cpu().clone() for y in indices if step.schema.name in _CHOOSES]
