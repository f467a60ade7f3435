"""Find the port's partner of each of the reference's modules, tensors, inputs and weights."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.capture.files.dumps import Unreadable, dtype_named
from npu_kit.capture.porting.traces import Fingerprint, Key, Tensors, Trace
from npu_kit.errors import BadInput, unknown

Names = Mapping[str, str] | Callable[[str], str]
Partner = tuple[str, int]  # the port's slot, and the number of its arrangement
Weights = Mapping[str, Callable[[torch.dtype], Fingerprint]]  # each gives its fingerprint in a dtype
_ALIKE = 0.1  # the distance within which two tensors are taken for the same one


def renamed(trace: Trace, names: Names | None, others: Collection[str]) -> Trace:
    """Return the trace under the names of the `others`. A pair in `names` may stand either way round."""
    own = {key.module for key in trace.visits}
    rename = names if callable(names) else _replacing(names or {}, own, others)
    new = {name: rename(name) if name else "" for name in {*own, *(name.rpartition(".")[0] for name in trace.weights)}}
    if len({new[name] for name in own}) < len(own):
        raise BadInput("names= gives two of the port's modules the same name. Map each to a name of its own.")
    weights = ((*name.rpartition("."), each) for name, each in trace.weights.items())
    return replace(
        trace,
        visits={key._replace(module=new[key.module]): slots for key, slots in trace.visits.items()},
        weights={f"{new[module]}.{name}".lstrip("."): each for module, _, name, each in weights},
    )


def _replacing(names: Mapping[str, str], own: Collection[str], others: Collection[str]) -> Callable[[str], str]:
    def occurs(part: str, among: Collection[str]) -> bool:
        return any(f".{part}." in f".{name}." for name in among)

    if not isinstance(names, Mapping) or not all(isinstance(x, str) for x in (*names, *names.values())):
        raise BadInput("names= must be a function, or a dict from the port's names to the reference's.")
    pairs = dict((a, b) if occurs(a, own) else (b, a) for a, b in names.items())
    for a, b in names.items():
        if not (occurs(a, own) or occurs(b, own) and occurs(a, others)):
            raise unknown("module of the port", a, sorted(own)[:200])
    parts = "|".join(map(re.escape, sorted(filter(None, pairs), key=len, reverse=True))) or "(?!)"
    replaced = partial(re.compile(rf"(?<![^.])({parts})(?![^.])").sub, lambda match: pairs[match[0]])
    return lambda name: ".".join(filter(None, [pairs.get(""), *replaced(name).split(".")]))


def rebuilt(outline: Any, tensors: Tensors) -> Any:
    """Return the arguments that `outline` describes."""
    if not isinstance(outline, dict):
        return outline
    (kind, content), *_ = outline.items()
    if kind == "tensor" and content in tensors:
        return tensors[content]
    if kind not in ("dict", "list", "tuple"):
        why = "is damaged or was cut short" if kind == "tensor" else f"cannot hold a {content}"
        raise BadInput(f"The recording {why}, so it cannot give back the model's arguments. Give them too.")
    parts = {at: rebuilt(part, tensors) for at, part in content.items()}
    return parts if kind == "dict" else list(parts.values()) if kind == "list" else tuple(parts.values())


def distance(got: Tensor, want: Tensor) -> float:
    """Return the relative difference of two tensors, or infinity if that is no number."""
    got, want = (x.float().nan_to_num(0.0).clamp(-6e4, 6e4) for x in (got, want))
    return float((got - want).norm() / want.norm().clamp_min(1e-30))


class Port:
    """A trace whose tensors are fetched in the shapes that the other side has.

    With `joins`, the tensors of all steps are joined along the tokens. `row` is one row's index, and the batch's size.
    """

    def __init__(self, trace: Trace, joins: bool = False, row: tuple[int, int] | None = None) -> None:
        self.trace, self.joins, self._row = trace, joins, row

    def slots(self, key: Key) -> list[str]:
        return list(self.trace.visits.get(key, ()))

    def pieces(self, key: Key, slot: str) -> list[Tensor]:
        """Return the slot's tensor, or one for each step that is joined. An unreadable one becomes a doubt."""
        try:
            keys = [key._replace(step=n) for n in range(len(self.trace.calls))] if self.joins else [key]
            return [self.trace.visits[each][slot]() for each in keys]
        except Unreadable as error:
            self.trace.doubts.append(f"A tensor of the recording cannot be read: {error}.")
        except KeyError:
            pass
        return []

    def arrangements(self, key: Key, slot: str, like: Tensor) -> Iterator[Tensor]:
        """Yield each way in which the slot's tensor could be laid out as `like` is."""
        for whole in _joined(self.pieces(key, slot)):
            index, count = self._row if self._row and whole.numel() != like.numel() else (0, 1)
            axes = [axis for axis in range(whole.dim()) if whole.shape[axis] % count == 0]
            for x in [whole.chunk(count, axis)[index] for axis in axes] if count > 1 else [whole]:
                if x.numel() == like.numel() and x.is_floating_point() == like.is_floating_point():
                    yield from _layouts(x, like.shape)

    def fetch(self, key: Key, partner: Partner, like: Tensor) -> Tensor | None:
        return next(itertools.islice(self.arrangements(key, partner[0], like), partner[1], None), None)

    def nearest(self, key: Key, slots: Sequence[str], like: Tensor) -> tuple[Partner, Tensor] | None:
        found = [((slot, n), x) for slot in slots for n, x in enumerate(self.arrangements(key, slot, like))]
        return min(found, key=lambda pair: len(found) > 1 and distance(pair[1], like), default=None)

    def partners(self, key: Key, tensors: Tensors) -> Iterator[tuple[str, Partner, Tensor]]:
        """Yield the slots of the other side that have a partner, each with that partner and its tensor.

        Outputs pair by their slots where these agree. Where the signatures differ, the first tensor pairs with the
        nearest, and a further one only with one that is alike. Of the inputs, only the first float pairs.
        """
        free, is_first = self.slots(key), True
        floats = [slot for slot, x in tensors.items() if x.is_floating_point()]
        is_alike = key.is_gradient or set(free) == set(tensors) and key.side == "output"
        for slot in floats[:1] if key.side == "input" and not key.is_gradient else dict.fromkeys([*floats, *tensors]):
            is_known = slot in free and (is_alike or key.side == "output" and not slot[0].isdigit())
            found = self.nearest(key, [slot] if is_known else free, tensors[slot])
            if found and (is_known or is_first and slot in floats or distance(found[1], tensors[slot]) < _ALIKE):
                free.remove(found[0][0])
                is_first = False
                yield slot, *found

    def has_other_inputs(self, step: int, tensors: Tensors, outline: Any) -> bool:
        """Return whether the model was given something else at this step. One side may have further arguments."""
        key = Key("", "input", step)
        equal = {
            (ours, theirs)
            for ours, x in tensors.items()
            for theirs in self.slots(key)
            if any(_is_same_input(x, y) for y in self.arrangements(key, theirs, x))
        }
        ours, theirs = {pair[0] for pair in equal}, {pair[1] for pair in equal}
        stored = self.trace.calls[step]["dict"] if step < len(self.trace.calls) and not self.joins else {}
        settings = [(x, stored.get(at, x)) for at, x in outline["dict"].items()]
        is_reset = any(a != b for a, b in settings if isinstance(a, int | float | str) and type(a) is type(b))
        return is_reset or bool(tensors.keys() - ours and set(self.slots(key)) - theirs)

    def weights_against(self, weights: Weights, is_among: Callable[[str], bool]) -> str | None:
        """Compare the weights whose names are chosen. Return a word for `Point.weights`."""
        with suppress(Unreadable):
            theirs = {name: fetch() for name, fetch in self.trace.weights.items() if is_among(name)}
            for usual in list(theirs.values())[:1]:
                ours = [weights[name](dtype_named(theirs.get(name, usual)[0])) for name in filter(is_among, weights)]
                if sum(each[2] for each in ours) == sum(each[2] for each in theirs.values()):
                    if sorted(ours) == sorted(theirs.values()):
                        return "same"
                    is_moved = sum(each[3] for each in ours) == sum(each[3] for each in theirs.values())
                    is_alike = sorted(each[2] for each in ours) == sorted(each[2] for each in theirs.values())
                    return "differ" if not is_moved else "rearranged" if is_alike else "regrouped"
        return None


def _joined(pieces: list[Tensor]) -> Iterator[Tensor]:
    """Yield the pieces joined along each axis that allows it, and then along each new axis."""
    if len(pieces) < 2:
        yield from pieces
        return
    for join, axis in itertools.product((torch.cat, torch.stack), range(pieces[0].dim())):
        with suppress(RuntimeError):
            yield join(pieces, axis)


def _layouts(x: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    """Yield `x` in another shape: with its axes merged or split, and with them in any order that fits."""
    yield x.reshape(shape)
    wanted, x = [n for n in shape if n > 1], x.squeeze()
    for order in itertools.permutations(range(x.dim())) if list(x.shape) != wanted and x.dim() < 6 else ():
        if [x.shape[axis] for axis in order] == wanted:
            yield x.permute(order).reshape(shape)


def _is_same_input(x: Tensor, y: Tensor) -> bool:
    """Return whether two inputs are equal once one is rounded to the other's dtype."""
    if not x.is_floating_point():
        return torch.equal(x.long(), y.long())
    return any(torch.equal(*(t.to(dtype).double().nan_to_num(math.pi) for t in (x, y))) for dtype in (x.dtype, y.dtype))
