"""Samples of a large call, cut along the axes on which its results are independent. Each includes the edges."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_kit.cases.call import Call, Observed
from npu_kit.cases.case import Case
from npu_kit.dtypes import bits_of
from npu_kit.judging.checking import judge_observed
from npu_kit.judging.result import Result, Verdict

LARGE = 2**18  # elements of a tensor. A call with none so large is judged whole
_LIMITS = ((2**16, 16), (2**20, 4))  # down to so many elements in a sample, while an axis keeps so many

Places = tuple[int | None, ...]  # of an axis: in each output, and then in each input


def judged_on_samples(
    case: Case, call: Call, observed: Observed, environment: dict[str, Any], seed: int
) -> Result | None:
    """None if there are none, or one fails. That is settled on the whole call, whose rows a cause can then name."""
    results = []
    for part in _samples(call, observed, seed):
        results.append(judge_observed(case, *part, environment, grades=False, rules=False, causes=False))
        if not results[-1].figures or results[-1].verdict is Verdict.FAIL:
            return None
    if not results:
        return None
    whole = min(results, key=lambda result: result.verdict.rank)
    whole.unjudged = [name for result in results for name in result.unjudged]
    whole.without_them = min((result.without_them for result in results), key=lambda pair: pair[0].rank)
    whole.known = list(dict.fromkeys(name for result in results for name in result.known))
    for other in results:
        whole.figures, whole.points = whole.figures | other.figures, whole.points | other.points
        whole.required |= other.required
    names = [*call.op.output_names, *(f"grad {name}" for name in call.names)]
    tensors = dict(zip(names, [*observed.outputs, *(observed.grads or ())], strict=False))
    whole.figures = {name: whole.figures[name] for name in names if name in whole.figures}
    whole.sampled = {name: f.count / tensors[name].numel() for name, f in whole.figures.items()}
    shares = ", ".join(
        f"{100 * share:.2g}% of {name}" if share < 0.995 else f"all {name}" for name, share in whole.sampled.items()
    )
    whole.notes.append(f"Judged on sampled rows, the first and last included: {shares}.")
    return whole


def _samples(call: Call, observed: Observed, seed: int) -> list[tuple[Call, Observed]]:
    """Between them they hold a part of every result. Empty if the call is small, or a result has no such axis."""
    op, count = call.op, len(observed.outputs)
    if max(x.numel() for x in (*observed.outputs, *call.inputs) if x is not None) <= LARGE:
        return []
    inputs, options = op.separable(call.inputs, call.options)
    call, tensors = replace(call, inputs=inputs, options=dict(options)), [*observed.outputs, *inputs]
    results = [*observed.outputs, *(observed.grads or ())]
    free = [axis for axis in op.axes(call.inputs, call.options) if None not in axis.outputs]
    axes = dict(
        _lengths([(*a.outputs, *a.inputs) for a in (*free, *op.summed_axes(call.inputs, call.options))], tensors)
    )
    alike: dict[tuple[Places, ...], list[int]] = {}  # the results that have the same axes share a sample
    for at in (at for at, y in enumerate(results) if y is not None):
        alike.setdefault(tuple(places for places in axes if places[at] is not None), []).append(at)
    if () in alike:
        return []
    found = []
    for own, judged in alike.items():
        counts = _counts({places: axes[places] for places in own}, tensors, op.work(inputs, options))
        chosen = {places: _rows(axes[places], counts[places], seed) for places in own if counts[places] < axes[places]}
        parts = [_cut(y, at, chosen) if at in judged else None for at, y in enumerate(results)]
        inputs = [_cut(x, at, chosen) for at, x in enumerate(call.inputs, count)]
        is_backward = max(judged) >= count
        upstream = [_cut(g, at, chosen) for at, g in enumerate(call.grad_outputs or ())] if is_backward else None
        part = replace(call, inputs=inputs, grad_outputs=upstream)
        found.append((part, replace(observed, outputs=parts[:count], grads=parts[count:] if is_backward else None)))
    return found


def _lengths(axes: Sequence[Places], tensors: Sequence[Any]) -> Iterator[tuple[Places, int]]:
    """An axis is left out of the tensors that broadcast over it, and altogether if its lengths differ otherwise."""
    for places in axes:
        lengths = [1 if at is None or x is None else x.shape[at] for at, x in zip(places, tensors, strict=True)]
        if len(set(lengths) - {1}) == 1 and max(lengths) > _LIMITS[-1][1]:
            yield tuple(at if n > 1 else None for at, n in zip(places, lengths, strict=True)), max(lengths)


def _counts(lengths: dict[Places, int], tensors: Sequence[Any], work: int) -> dict[Places, int]:
    counts = dict(lengths)

    def size() -> float:
        sizes = [(0 if x is None else x.numel(), at) for at, x in enumerate(tensors)]
        sizes += [(work, 0)] * (work > max(sizes)[0])  # an intermediate, such as attention's scores
        return sum(n * math.prod(counts[p] / lengths[p] for p in counts if p[at] is not None) for n, at in sizes)

    for most, fewest in _LIMITS:
        while size() > most and max(counts.values()) > fewest:
            longest = max(counts, key=counts.__getitem__)
            counts[longest] = max(fewest, counts[longest] // 2)
    return counts


def _rows(length: int, count: int, seed: int) -> Tensor:
    """A quarter from each end, where tiles are partial, and the rest at random."""
    edge = count // 4
    inner = edge + np.random.default_rng([seed, length]).choice(length - 2 * edge, count - 2 * edge, replace=False)
    return torch.from_numpy(np.concatenate([np.arange(edge), np.sort(inner), np.arange(length - edge, length)]))


def _cut(x: Any, position: int, chosen: dict[Places, Tensor]) -> Any:
    cuts = [(places[position], rows) for places, rows in chosen.items() if places[position] is not None]
    for axis, rows in sorted(cuts, key=lambda cut: len(cut[1]) / x.shape[cut[0]]) if x is not None else ():
        x = bits_of(x).index_select(axis, rows).view(x.dtype)  # type: ignore[arg-type]
    return x
