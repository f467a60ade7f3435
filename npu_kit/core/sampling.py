"""Choose samples of a large call's rows, for `watch`. Each sample includes the first and the last rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from npu_kit.core.records import Call, Observed
from npu_kit.core.slicing import Cut, cuts_of, separable, shapes_of, take

LARGE = 2**18  # elements of a tensor. A call with none so large is judged whole
_LIMITS = ((2**16, 16), (2**20, 4))  # down to so many elements in a sample, while an axis keeps so many


def samples_of(call: Call, observed: Observed, seed: int) -> list[tuple[Call, Observed]]:
    """Return samples that between them hold a part of every result.

    There are none if the call is small, or if a result has no axis to cut.
    """
    if max(x.numel() for x in (*observed.outputs, *call.inputs) if x is not None) <= LARGE:
        return []
    call, op, count = separable(call), call.op, len(observed.outputs)
    shapes = shapes_of(call.output_shapes, call.inputs)
    axes = [axis for axis in op.axes(call.inputs, call.options) if None not in axis.outputs]
    axes += op.summed_axes(call.inputs, call.options)
    cuts = [cut for cut in cuts_of(axes, shapes) if cut.slices > _LIMITS[-1][1]]
    alike: dict[tuple[Cut, ...], list[int]] = {}  # the results that have the same axes share a sample
    for at in (at for at, y in enumerate(observed.results) if y is not None):
        alike.setdefault(tuple(cut for cut in cuts if cut.places[at] is not None), []).append(at)
    samples = []
    for own, judged in alike.items() if () not in alike else ():
        counts = _counts(own, list(map(math.prod, shapes)), op.work(call.inputs, call.options))
        rows = {cut: _rows(cut.slices, counts[cut], seed) for cut in own if counts[cut] < cut.slices}
        if not rows and len(alike) == 1:  # the sample would be the whole call
            return []
        results = [y if at in judged else None for at, y in enumerate(observed.results)]
        samples.append(take(call, replace(observed, outputs=results[:count], grads=results[count:]), rows))
    return samples


def _counts(cuts: Sequence[Cut], elements: Sequence[int], work: int) -> dict[Cut, int]:
    """Return how many slices of each axis a sample keeps. The longest axis is halved until the sample is small."""
    counts = {cut: cut.slices for cut in cuts}
    sizes = [*enumerate(elements), *[(0, work)] * (work > max(elements))]  # an intermediate, such as attention's scores

    def size(counts: dict[Cut, int]) -> float:
        return sum(n * math.prod(counts[c] / c.slices for c in cuts if c.places[at] is not None) for at, n in sizes)

    for most, fewest in _LIMITS:
        while size(counts) > most and max(counts.values()) > fewest:
            longest = max(counts, key=counts.__getitem__)
            halved = counts | {longest: max(fewest, counts[longest] // 2)}
            if len(cuts) == 1 and size(halved) > 0.9 * size(counts):  # what is left is shared, such as a cache
                break
            counts = halved
    return counts


def _rows(length: int, count: int, seed: int) -> Tensor:
    """Return a quarter of the indices from each end, where tiles are partial, and the rest at random."""
    edge = count // 4
    inner = edge + np.random.default_rng([seed, length]).choice(length - 2 * edge, count - 2 * edge, replace=False)
    return torch.from_numpy(np.concatenate([np.arange(edge), np.sort(inner), np.arange(length - edge, length)]))
