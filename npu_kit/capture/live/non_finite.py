"""Find the call that first makes NaN or Inf. Each storage that holds some is marked with where they came from."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from npu_kit.capture.findings import Findings, NonFinite
from npu_kit.capture.live.collectives import Collective
from npu_kit.capture.live.kernels import Role, role_of
from npu_kit.capture.places import Site
from npu_kit.capture.readers.names import tensors_in
from npu_kit.ops.own.primitive import schema_of

_OVERWRITES = re.compile(r"(_foreach_)?(copy|fill|zero)_")
_LISTED = 100
_LOGARITHMS = ("log", "log2")
_SCALER = "_amp_foreach_non_finite_check_and_unscale_"


class Origin(IntEnum):
    """Where a tensor's NaN or Inf came from. A result gets the largest origin among its inputs."""

    DELIBERATE = 1  # a mask
    UNWRITTEN = 2  # what `empty` left
    ACCOUNTED_FOR = 3  # by an earlier call, or by an input that was reported


def _has_values(x: Tensor) -> bool:
    """Return whether `x` is a plain floating-point tensor with memory to read.

    Autograd's zero tensors have no memory, and nor has a parameter that FSDP has freed.
    """
    return x.is_floating_point() and x.layout is torch.strided and not x.is_nested and _has_memory(x)


def _has_memory(x: Tensor) -> bool:
    return x.numel() > 0 and not x._is_zerotensor() and not x.is_meta and x.untyped_storage().nbytes() > 0


def is_finite(x: Tensor) -> bool:
    """Return whether every element is finite. The sum is tried first, as it is quickest, but it may overflow."""
    x = x.float() if x.element_size() == 1 else x
    return math.isfinite(x.sum().item()) or bool(x.isfinite().all())


def _is_mask(x: Tensor) -> bool:
    """Return whether `x` holds no NaN and no +Inf, as an additive mask does."""
    return not (x.isnan() | x.isposinf()).any()


class NonFinites:
    """A tracker that follows NaN and Inf through a program, and reports the call that first makes them."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        self._blank: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # allocated, and written by no call yet
        # By storage: what a reduction of finite inputs is writing, and the finding if that is not finite.
        self._awaited: WeakKeyDictionary[Any, list[tuple[Any, NonFinite]]] = WeakKeyDictionary()
        self._masks: set[Site] = set()
        self._logarithm: Site | None = None  # of the first finding, while its -Inf is all that there is
        self._of_indices: set[Site] = set()  # logarithms that have turned out to become integers
        self._steps = {"optimizer": 0, "backward": 0}

    def note_optimizer_step(self, *_: Any) -> None:
        self._steps["optimizer"] += 1

    def note_backward_pass(self) -> None:
        self._steps["backward"] += 1

    def check_model(self, model: torch.nn.Module) -> None:
        """Report each parameter that holds NaN or Inf. A row of an embedding may go unread for thousands of steps."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for name, x in model.named_parameters():
                if type(x) is torch.nn.Parameter and _has_values(x) and not is_finite(x):
                    self._report(x, f"the parameter {name}")

    def _report(self, x: Tensor, words: str) -> Origin:
        if x.untyped_storage() not in self._origins and len(self._findings.non_finite_inputs) < _LISTED:
            self._findings.non_finite_inputs += [words] * (words not in self._findings.non_finite_inputs)
        self._logarithm = None
        self._origins[x.untyped_storage()] = Origin.ACCOUNTED_FOR
        return Origin.ACCOUNTED_FOR

    def reads_unwritten(self, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Return whether the call reads memory that no torch call has written.

        Such memory was written by a kernel that bypasses torch, as Triton's kernels do.
        """
        if not self._blank:
            return False
        schema = schema_of(function)
        read = tensors_in([value for name, value in schema.bind(args, kwargs).items() if name not in schema.written])
        return any([self._blank.pop(x.untyped_storage(), False) for x in read if _has_values(x)])  # noqa: C419

    def origin_of_inputs(self, call: Collective, site: Site) -> Origin | None:
        """Return the origin of the NaN or Inf that this rank gives to a collective, if it gives any."""
        self.check_received(call.inputs)
        words = f"an input of {call.name} in {site.place}"
        spoilt = [x for x in call.inputs if _has_values(x) and not is_finite(x)]
        return max((self._known_origin(x, words) for x in spoilt), default=None)

    def note_collective(self, call: Collective, results: list[Tensor], origin: Any, site: Site, node: Any) -> None:
        """Note that a collective is writing these tensors. They cannot be read until the program has waited for it."""
        found = NonFinite(replace(site.place, node=node and node.name()), call.name, self._step(site), "Inf")
        for y in filter(_has_values, results):
            self._blank.pop(storage := y.untyped_storage(), None)
            if origin and origin is not Origin.UNWRITTEN:
                self._origins[storage] = origin
                continue
            if self._origins.get(storage) is Origin.UNWRITTEN:
                del self._origins[storage]
            if "reduce" in call.name:
                part = y.dtype, y.storage_offset(), y.shape, y.stride()
                self._awaited[storage] = [*self._awaited.get(storage, [])[-_LISTED:], (part, found)]

    def check_received(self, tensors: list[Tensor] | None = None) -> None:
        """Search the results of reductions for NaN and Inf: these tensors, or at the end all that were never read."""
        if not self._awaited:
            return
        storages = [*self._awaited] if tensors is None else [x.untyped_storage() for x in tensors if _has_values(x)]
        for storage in filter(lambda storage: storage.nbytes(), storages):
            for (dtype, *geometry), found in self._awaited.pop(storage, ()):
                if not is_finite(y := torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)):
                    self._origins[storage], made = Origin.ACCOUNTED_FOR, "NaN" if y.isnan().any() else "Inf"
                    self._findings.first_non_finite = self._findings.first_non_finite or replace(found, made=made)

    def _known_origin(self, x: Tensor, words: str) -> Origin:
        """Return the origin of an input's NaN or Inf. Report the input if no call has made them."""
        if known := self._origins.get(x.untyped_storage()):
            return known
        return Origin.DELIBERATE if _is_mask(x) and not isinstance(x, torch.nn.Parameter) else self._report(x, words)

    def check_call(
        self, function: Any, args: Any, kwargs: dict[str, Any], returned: Any, site: Site, node: Any
    ) -> NonFinite | None:
        """Mark the call's results that hold NaN or Inf. Return a finding if this is the first call to make any."""
        schema, role = schema_of(function), role_of(function)
        arguments = schema.bind(args, kwargs) if schema.written else {}
        results = [y for y in tensors_in([returned, *(arguments.get(n) for n in schema.written)]) if _has_values(y)]
        if role is Role.ALLOCATES:
            for y in results:
                self._origins[y.untyped_storage()], self._blank[y.untyped_storage()] = Origin.UNWRITTEN, True
            return None
        non_finite = [y for y in results if not is_finite(y)]
        origin, made = self._origin(function, args, kwargs, non_finite, site, node) if non_finite else (None, None)
        for y in results if non_finite or (function._schema.is_mutable and self._origins) else ():
            storage = y.untyped_storage()
            self._blank.pop(storage, None)
            if origin and any(y is each for each in non_finite):
                self._origins[storage] = origin
            elif y.nbytes >= storage.nbytes():
                self._origins.pop(storage, None)
        if made and schema.name in _LOGARITHMS and not self._findings.non_finite_inputs:
            self._logarithm = site
        if self._logarithm and not all(map(_is_mask, non_finite)):
            self._logarithm = None
        first = self._findings.first_non_finite
        if schema.name == _SCALER and first and first.place.node:
            self._retract(first, "an overflow that the loss scaler caught")
        elif first and self._logarithm and schema.name == "_to_copy" and self._ends_as_index(args[0], returned):
            self._origins.update({s: Origin.DELIBERATE for s, o in self._origins.items() if o is Origin.ACCOUNTED_FOR})
            self._of_indices.add(self._logarithm)
            self._retract(first, "a -Inf that was cast to an integer")
        return made

    def _ends_as_index(self, x: Tensor, y: Tensor) -> bool:
        """Return whether a tensor with a reported -Inf is cast to integers.

        T5's position buckets do that with the logarithm of a distance, and then discard it.
        """
        is_marked = _has_values(x) and self._origins.get(x.untyped_storage()) is Origin.ACCOUNTED_FOR
        return is_marked and y.dtype in (torch.int32, torch.int64)

    def _retract(self, first: NonFinite, made: str) -> None:
        if first.saved:
            first.saved.unlink(missing_ok=True)
        deliberate = self._findings.deliberate_non_finite
        deliberate += [replace(first, made=made, inputs={}, saved=None)] * (len(deliberate) < _LISTED)
        self._findings.first_non_finite = self._logarithm = None

    def _step(self, site: Site) -> int:
        """Return the number of the current training step, counted from 1.

        Until an optimizer has finished a step, a module's call after a backward pass counts as the start of a new step.
        """
        is_update = not site.place.module and self._steps["backward"] > 0 and not torch.is_grad_enabled()
        return 1 + (self._steps["optimizer"] or self._steps["backward"] - is_update)

    def _origin(
        self, function: Any, args: Any, kwargs: dict[str, Any], non_finite: list[Tensor], site: Site, node: Any
    ) -> tuple[Origin, NonFinite | None]:
        """Return the origin of the NaN or Inf in a call's results, and a finding if the call made the first."""
        schema = schema_of(function)
        arguments, origins, finite = schema.bind(args, kwargs), [], []
        for name, value in arguments.items():
            is_written = name in schema.written
            if role_of(function) is Role.MAKES or (is_written and _OVERWRITES.fullmatch(schema.name)):
                continue
            for x in filter(_has_values, tensors_in([value])):
                known = self._origins.get(x.untyped_storage())
                if is_written or is_finite(x):  # what a written tensor held is gone, and its mark has to tell
                    origins += [known] if is_written and known else []
                    finite += [x] * (not is_written)
                else:
                    origins.append(self._known_origin(x, f"{name} of {schema.name} in {site.place}"))
        if (origin := max(origins, default=None)) and origin > Origin.DELIBERATE:
            return origin, None
        has_nan = any(y.isnan().any() for y in non_finite)
        found = NonFinite(
            replace(site.place, node=node and node.name()), schema.name, self._step(site), "NaN" if has_nan else "Inf"
        )
        if site in self._of_indices and schema.name in _LOGARITHMS and all(map(_is_mask, non_finite)):
            return Origin.DELIBERATE, None
        if not has_nan and (origin or _is_deliberate(schema.name, arguments, finite, non_finite)):
            if not origin and site not in self._masks:
                self._masks.add(site)
                self._findings.deliberate_non_finite.append(found)
            return Origin.DELIBERATE, None
        if self._findings.first_non_finite:
            self._logarithm = None
            return Origin.ACCOUNTED_FOR, None
        self._findings.first_non_finite = found
        return Origin.ACCOUNTED_FOR, found


def _is_deliberate(name: str, arguments: dict[str, Any], inputs: list[Tensor], results: list[Tensor]) -> bool:
    """Return whether the call makes its Inf on purpose.

    That is so if an argument is Inf itself, or if it makes -Inf from a mask of the lowest number or from the log of a
    mask.
    """
    if any(isinstance(value, float) and math.isinf(value) for value in arguments.values()):
        return True
    if not all(map(_is_mask, results)):
        return False
    if name in ("log", "log_"):
        return all(((y == 0) | y.isneginf()).all() for y in results)
    lowest = torch.finfo(results[0].dtype).min / 2
    is_given = any(isinstance(value, float) and value <= lowest for value in arguments.values())
    moves_or_adds = re.fullmatch("_to_copy|(copy|add|masked_fill|fill)_?|full", name)
    return bool(moves_or_adds) and (is_given or any(x.max() <= lowest or _is_two_valued(x, lowest) for x in inputs))


def _is_two_valued(x: Tensor, lowest: float) -> bool:
    return bool(x.min() <= lowest and ((x == 0) | (x <= lowest)).all())
