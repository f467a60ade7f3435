"""Prove from a formula's ATen calls that it computes each slice along an axis alone, so that a call can be cut there.

Running a slice would prove nothing: `x / x.abs().amax()` is right on any slice that holds the maximum.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_kit.budget.reference import Axis
from npu_kit.ops.op import Formula
from npu_kit.ops.own.tracing import Step, Trace, placeholder, tensors_in

_MARKER = 100003  # a prime. An axis is given so many slices, so that it can be found again in every intermediate
_SUMMED = 0  # in place of a slice's length: the tensor is a sum over the slices
_MOST_TRIES = 40

_RESHAPES = {"view", "_unsafe_view"}
_FILLS = {"expand", "zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}
_REORDERS = {"t", "transpose", "permute", "unsqueeze", "alias", "detach", "clone"}
_LAYOUT = _RESHAPES | _REORDERS | {"expand", "squeeze"}  # torch picks among these by strides, and by lengths of 1
# Unless their `dim` names the axis, these keep its slices apart, or else the result visibly lacks it.
_KEEP_APART = {
    *("_to_copy", "copy", "fill", "zero", "masked_fill", "zeros_like", "ones_like", "full_like", "empty_like"),
    *("mm", "bmm", "addmm", "baddbmm", "mv", "gelu", "mish", "softplus", "elu", "leaky_relu", "hardtanh", "where"),
    *("hardswish", "hardsigmoid", "glu", "native_layer_norm", "_softmax", "_safe_softmax", "_log_softmax", "cumsum"),
    *("sum", "mean", "var", "std", "var_mean", "std_mean", "amax", "amin", "max", "min", "any", "all", "logsumexp"),
    *("linalg_vector_norm", "slice", "select", "split", "split_with_sizes", "unbind", "cat", "squeeze", "flip"),
    *("roll", "sort", "topk", "gather", "mse_loss", "smooth_l1_loss", "huber_loss"),
    "binary_cross_entropy_with_logits",
}
_LOOKUPS = {"embedding", "index"}  # of which only the indices may have the axis
_BY_SAMPLE = {"convolution", "nll_loss_forward", "nll_loss2d_forward", "avg_pool2d", "max_pool2d_with_indices"}

Places = tuple[int | None, ...]


def prove(trace_with: Callable[[int], Trace], slices: int, actual: Trace) -> Places | None:
    """Return an axis's place in each output, or None if the proof fails. An output that sums over it has no place.

    `trace_with` traces the formula with so many slices along the axis. The `actual` call has `slices` of them.
    """
    with suppress(Exception):  # the formula is not written for other lengths
        outputs = None if actual.has_own_backward else _places_in_outputs(marked := trace_with(_MARKER))
        # A formula that reads the axis's length, to divide by it or to branch on it, differs in a piece.
        if outputs and _calls(marked, slices) == _calls(actual) and _calls(marked, 1) == _calls(trace_with(1)):
            return outputs
    return None


def find_axes(formula: Formula, actual: Trace, fixed: Collection[int], pieces: float) -> list[Axis]:
    """Return independent axes of a traced call's largest intermediate, until they give so many `pieces`.

    The inputs at the positions `fixed` stay whole.
    """
    inputs, found = actual.inputs, list[Axis]()
    for places, slices in itertools.islice(_candidates(inputs, fixed, found), _MOST_TRIES):

        @cache
        def trace_with(count: int, places: Places = places, slices: int = slices) -> Trace:
            others = [
                placeholder([n // slices * count if at == place else n for at, n in enumerate(x.shape)], x.dtype, need)
                for x, place, need in zip(inputs, places, (x.requires_grad for x in inputs), strict=True)
            ]
            return Trace.of(formula, others, keeps_tables=True, most_steps=2 * len(actual.steps))

        if (outputs := prove(trace_with, slices, actual)) and max(trace_with(1).sizes()) < max(actual.sizes()):
            found.append(Axis(places, outputs))
            if (pieces := pieces / slices) <= 1:
                break
    return found


def _candidates(inputs: Sequence[Tensor], fixed: Collection[int], found: list[Axis]) -> Iterator[tuple[Places, int]]:
    """Yield each set of the inputs' axes that may be one axis, with its number of slices. It is none of `found`."""

    def free(at: int) -> list[int]:
        taken = [axis.inputs[at] for axis in found]
        return [axis for axis, n in enumerate(inputs[at].shape) if n > 1 and axis not in taken and at not in fixed]

    def choices(at: int, first: int, axis: int) -> list[int | None]:
        """Return an input's axes that may go with an axis of the `first`, the likeliest first."""
        shape, length = inputs[at].shape, inputs[first].shape[axis]
        equal = sorted((own for own in free(at) if shape[own] == length), key=lambda own: own != axis)
        is_grouped = axis in free(at) and axis not in equal and math.lcm(shape[axis], length) in (shape[axis], length)
        return [None] if at < first else [axis] if at == first else [*equal, None, *[axis] * is_grouped]

    for first in range(len(inputs)):
        for axis in free(first):
            each = [choices(at, first, axis) for at in range(len(inputs))]
            alone = tuple(axis if at == first else None for at in range(len(inputs)))
            sets = list(itertools.islice(itertools.product(*each), _MOST_TRIES // 3))
            for places in dict.fromkeys([sets[0], alone, *sets]):
                lengths = [x.shape[place] for x, place in zip(inputs, places, strict=True) if place is not None]
                if axis in free(first) and math.gcd(*lengths) > 1:
                    yield places, math.gcd(*lengths)


def _calls(trace: Trace, slices: int = _MARKER) -> list[Any]:
    """Return each step with its constants and shapes, as if the marked axis had so many slices."""

    def shape_of(x: Tensor) -> list[int]:
        return [n // _MARKER * slices if _is_marked(n) else n for n in x.shape]

    def described(step: Step) -> Any:
        given = {key: value for key, value in step.arguments.items() if key not in ("size", "device")}
        return step.primitive, repr(tree_map_only(Tensor, shape_of, given)), list(map(shape_of, step.results))

    return [*(described(step) for step in trace.steps if step.name not in _LAYOUT), *map(shape_of, trace.outputs)]


def _is_marked(length: int) -> bool:
    return length > 0 and length % _MARKER == 0


def _marked(x: Tensor) -> list[int]:
    return [axis for axis, length in enumerate(x.shape) if _is_marked(length)]


def _places_in_outputs(trace: Trace) -> Places | None:
    """Return the place of the marked axis in each output.

    Return None unless every step keeps the slices along that axis apart and treats them alike, or adds them up. A
    reshape may merge the axis with its neighbours; `inner` holds how many elements of that axis lie in one slice.
    """
    given = [x for x in tensors_in(trace.inputs) if _marked(x)]
    if any(len(_marked(x)) > 1 for x in given):
        return None
    inner = {id(x): x.shape[_marked(x)[0]] // _MARKER for x in given}
    for step in trace.steps:
        carriers = [x for x in tensors_in(step.arguments) if id(x) in inner]
        results, lengths = step.results[: 1 if "nll_loss" in step.name else None], {inner[id(x)] for x in carriers}
        if not carriers and not any(map(_marked, results)):
            continue
        is_sum = step.name == "sum" and results[0].is_floating_point() and not _marked(results[0])
        if _SUMMED in lengths or is_sum:
            if not (_is_linear(step, carriers) if lengths == {_SUMMED} else is_sum) or any(map(_marked, results)):
                return None
            inner[id(results[0])] = _SUMMED
            continue
        if not _keeps_apart(step, carriers) or len(lengths) > 1:
            return None
        for y in results:
            found = _inner_of(y, step, carriers[0], inner[id(carriers[0])]) if carriers else 1
            if len(_marked(y)) != 1 or not found or not (carriers or _MARKER in y.shape):
                return None
            inner[id(y)] = found
    if not all(id(y) in inner and (not _marked(y) or _MARKER * inner[id(y)] in y.shape) for y in trace.outputs):
        return None
    return tuple(next(iter(_marked(y)), None) for y in trace.outputs)


def _is_linear(step: Step, sums: list[Tensor]) -> bool:
    """Return whether a step on sums over the slices gives the sum of the same step on each slice.

    A step that reads a 16-bit sum does not count, since the rounding of that sum is no sum of the slices' roundings.
    """
    if step.name in _LAYOUT:
        return True
    is_first = step.arguments.get("input", step.arguments.get("self")) is sums[0]
    counts = {"_to_copy": 1, "neg": 1, "mul": 1, "div": int(is_first), "add": 2, "sub": 2}
    is_plain = not (step.arguments.get("rounding_mode") or step.primitive._schema.is_mutable)
    is_wide = all(x.itemsize > 2 for x in sums) and step.results[0].is_floating_point()
    return counts.get(step.name) == len(sums) and is_plain and is_wide


def _keeps_apart(step: Step, carriers: list[Tensor]) -> bool:
    """Return whether a step computes each slice of the marked axis alone. `carriers` are its inputs with that axis."""
    name, arguments = step.name, step.arguments
    if not carriers:  # the axis appears from nowhere, so its slices have to be equal
        return name in _FILLS
    if name in _LOOKUPS:
        is_table = any(x is next(iter(arguments.values())) for x in carriers)
        return not (is_table or arguments.get("scale_grad_by_freq"))
    if name in _BY_SAMPLE:
        is_weight = any(x is arguments.get(key) for x in carriers for key in ("weight", "bias"))
        return not is_weight and all(_marked(x) == [0] for x in carriers) and carriers[0].dim() > 1
    if name in _RESHAPES | _REORDERS | _FILLS | {"stack"} or torch.Tag.pointwise in step.primitive.tags:
        return True
    if name == "slice" and not arguments["start"] and (arguments["end"] or 0) > 2**62 and arguments["step"] == 1:
        return True
    dims = tree_leaves(arguments.get("dim", arguments.get("dims")))
    if name not in _KEEP_APART or (name in ("roll", "squeeze") and dims in ([], [None])):
        return False
    return all(dim is None or dim % x.dim() not in _marked(x) for x in carriers for dim in dims)


def _inner_of(y: Tensor, step: Step, x: Tensor, inner: int) -> int | None:
    """Return how many elements of y's marked axis lie in one slice, or None if a reshape splits that axis."""
    if step.name not in _RESHAPES or not _marked(y):
        return inner
    stride = inner * math.prod(x.shape[_marked(x)[0] + 1 :])
    axis = _marked(y)[0]
    found, rest = divmod(stride, math.prod(y.shape[axis + 1 :]) or 1)
    return None if rest or not found or y.shape[axis] % (found * _MARKER) else found
