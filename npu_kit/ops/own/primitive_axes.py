"""Find the axes along which an ATen call's results are independent, so that a large call can be cut or sampled."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.reference import Axis

Places = dict[str, int]  # of one axis, in the inputs that have it, by their names in the schema

_BY_ELEMENT = re.compile(
    r"(_to_copy|copy_?|fill_?|zero_?|masked_fill_?|native_dropout_backward|(?!glu|mse|l1)\w*(lu|mish|plus|hard\w+)_backward"
    r"|_foreach_(?!norm|max|powsum)\w+|_amp_foreach\w+|_fused_(adamw?|sgd|adagrad)_)"
)
_ALONG_DIM = re.compile(
    r"sum|mean|a?max|a?min|arg(max|min)|(var|std)(_mean)?|linalg_vector_norm|logsumexp|cumsum|topk|sort|cat"
    r"|_(safe_|log_)?softmax(_backward_data)?"
)
_BY_IMAGE = re.compile(r"(_?adaptive_)?(max|avg)_pool\w+|convolution")


def axes_of(
    overload: Any, arguments: Mapping[str, Any], tensors: Mapping[str, Tensor], outputs: Sequence[Tensor]
) -> list[Axis]:
    """Return the independent axes of a call. An axis counts only if every result has it, at the inputs' length."""
    found = []
    for places, place in _candidates(overload, arguments, tensors, outputs[0].dim()):
        inputs = tuple(places.get(name, places.get(name.partition("[")[0])) for name in tensors)
        lengths = {x.shape[at] for x, at in zip(tensors.values(), inputs, strict=True) if at is not None} - {1}
        if len(lengths) == 1 and all(y.dim() > place and y.shape[place] in lengths for y in outputs):
            found.append(Axis(inputs, (place,) * len(outputs)))
    return found if all(y.numel() for y in outputs) else []


def _candidates(
    overload: Any, arguments: Mapping[str, Any], tensors: Mapping[str, Tensor], rank: int
) -> Iterator[tuple[Places, int]]:
    """Yield each axis that may be independent, as its positions in the inputs and its position in the results."""
    name, first = overload.overloadpacket.__name__, next(iter(tensors.values()))

    def broadcast(axis: int, *left_out: str) -> Places:
        return {own: at for own, x in tensors.items() if (at := axis - rank + x.dim()) >= 0 and own not in left_out}

    if torch.Tag.pointwise in overload.tags or _BY_ELEMENT.fullmatch(name):
        yield from ((broadcast(axis), axis) for axis in range(rank))
    elif name in ("mm", "addmm", "bmm", "baddbmm", "_int_mm"):
        left, right = list(tensors)[-2:]
        yield from ((broadcast(axis), axis) for axis in range(rank - 2))
        yield from ((broadcast(rank - 2, right), rank - 2), (broadcast(rank - 1, left), rank - 1))
    elif _ALONG_DIM.fullmatch(name) and (dims := arguments.get("dim")) not in (None, []) and first.dim():
        coupled = {dim % first.dim() for dim in (dims if isinstance(dims, list) else [dims])}
        kept = [axis for axis in range(first.dim()) if axis not in coupled]
        if all(x.dim() == first.dim() for x in tensors.values()):
            for place, axis in enumerate(kept):
                yield dict.fromkeys(tensors, axis), axis if rank == first.dim() else place
    elif name == "embedding":
        yield from (({"indices": axis}, axis) for axis in range(rank - 1))
        yield {"weight": 1}, rank - 1
    elif name == "embedding_dense_backward":
        yield {"grad_output": first.dim() - 1}, 1
    elif name == "native_layer_norm":
        yield from (({"input": axis}, axis) for axis in range(rank - len(arguments["normalized_shape"])))
    elif _BY_IMAGE.fullmatch(name) and rank > 2:
        yield {own: 0 for own in tensors if own not in ("weight", "bias")}, 0
