"""The lengths of a case: the axes of its shape, and the sizes that shape its other inputs."""

import math
from typing import Any

from npu_kit.cases.case import Case
from npu_kit.errors import BadInput

Length = int | str  # an axis of the shape, or the name of a size


def lengths_of(case: Case) -> dict[Length, int | None]:
    """Return the value of each length of a case.

    It is None for a size that follows the shape, as attention's kv_len does by default.
    """
    sizes = case.operator.sizes
    counts = [name for name, size in sizes.items() if any(type(v) is int for v in (size.default, *size.others))]
    named = [(name, value) for name in counts if not isinstance(value := case.settings[name], tuple)]
    return dict([*enumerate(case.shape), *named])


def name_of_length(case: Case, length: Length) -> str:
    if isinstance(length, str):
        return length
    first = case.inputs[0].name
    return f"axis {length} of {first} ({case.operator.terms(first, len(case.shape), case.options)[length].name})"


def if_legal(case: Case | None, **changes: Any) -> Case | None:
    """Return the case with these changes, or None if that is illegal or there is no case."""
    try:
        return case and case.changed(**changes)
    except BadInput:
        return None


def resized(case: Case, length: Length, to: int) -> Case | None:
    """Return the case with one length set to `to`, or None if that is illegal."""
    if isinstance(length, str):
        return if_legal(case, **{length: to})
    return if_legal(case, shape=(*case.shape[:length], to, *case.shape[length + 1 :]))


def thinned(case: Case, to: int, *, followers: bool = False) -> Case:
    """Return the case with every length cut as near to `to` as is legal.

    Sizes are cut first, since they set limits on the shape. With `followers`, the sizes that follow the shape are set
    too.
    """
    for length, now in reversed(lengths_of(case).items()):
        if now is not None or followers:
            case = next(filter(None, (resized(case, length, n) for n in range(to, now or to + 1))), case)
    return case


def steps_of(case: Case) -> int:
    return case.operator.steps(case.placeholders, case.options)


def elements_of(case: Case) -> int:
    """Return a count of elements that measures the time that judging the case takes."""
    first, *others = (x.numel() for x in case.placeholders if x is not None)
    each_step = max([case.operator.work(case.placeholders, case.options), *others])
    return max(first, each_step * steps_of(case), *map(math.prod, case.output_shapes))
