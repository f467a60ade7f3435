"""Compare two traces bit for bit: two runs, a batch and one of its rows, or decode steps and a prefill."""

import math

from torch import Tensor

from npu_kit.capture.porting.following import Followed, Meeting
from npu_kit.capture.porting.pairing import Port, distance
from npu_kit.capture.porting.traces import Key, Tensors, Trace, lineage
from npu_kit.dtypes import same_bits
from npu_kit.judging.gaps import Gap

_AFTER = "It differs, but so did what it was computed from."


def tensors_at(trace: Trace, key: Key) -> Tensors:
    return {slot: x for slot in trace.visits.get(key, ()) for x in Port(trace).pieces(key, slot)}


def aligned(first: Trace, second: Trace) -> tuple[Port, Trace] | None:
    """Return one trace as a `Port` whose inputs are those of the other, or None if neither holds the other's inputs."""
    for whole, part in ((first, second), (second, first)):
        steps, joins = max(len(part.calls), 1), len(whole.calls) > 1 == len(part.calls)
        given = [tensors_at(part, Key("", "input", step)) for step in range(steps)]
        batch = next((len(x) for x in tensors_at(whole, Key("", "input")).values() if x.dim()), 1)
        for row in (
            (None, *((index, batch) for index in range(batch))) if joins or max(len(whole.calls), 1) == steps else ()
        ):
            port, outlines = Port(whole, joins, row), part.calls or [{"dict": {}}]
            if not any(port.has_other_inputs(step, given[step], outlines[step]) for step in range(steps)):
                return port, part
    return None


def compare_bits(port: Port, other: Trace) -> Followed:
    """Meet at each tensor. After the first that differs, one counts only if its module's call was equal up to there."""
    found, differed, clean = Followed(), False, set[str]()
    for key in (key for key in other.visits if key.side != "choice"):
        tensors = tensors_at(other, key)
        is_entry = key.side == ("output" if key.is_gradient else "input")
        callers = tuple(lineage(key.module)[: -1 if is_entry else None])
        doubt = _AFTER if differed and (is_entry or key.module not in clean) else None
        found.visits[key], equal = list(tensors), list[bool]()
        for slot, partner, got in port.partners(key, tensors):
            equal.append(_is_equal(got, tensors[slot]))
            gap = Gap(0, 0, 0) if equal[-1] else Gap(distance(got, tensors[slot]), 0, math.inf)
            found.meetings[key, slot] = Meeting(
                partner, None, got.shape, callers, doubt=doubt, gap=gap, dtype=got.dtype
            )
        if not all(equal):
            differed, clean = True, set()
        elif is_entry:
            clean = clean | {key.module} if len(equal) == len(tensors) else clean - {key.module}
    return found


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return same_bits([a], [b]) if a.dtype == b.dtype else same_bits([a.double()], [b.double()])
