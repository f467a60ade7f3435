"""Turn a formula's final mean into a sum over a fixed count, so that the pieces of a call add up to the whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

COUNTS = "counts of its means"  # an option of the formula. No parameter can have this name


class MeansAsSums(TorchFunctionMode):
    """Divides the terms of each scalar mean or loss by the next of `counts`. Without any, it notes the true ones."""

    def __init__(self, counts: Sequence[int] = ()) -> None:
        self.counts, self._next = list(counts), 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_usual = all(kwargs.get(key) is None for key in ("weight", "size_average", "reduce", "out", "dtype"))
        reduction = kwargs.get("reduction") if name.endswith(("_loss", "cross_entropy")) and "ctc" not in name else None
        if is_usual and reduction in ("mean", "sum"):
            terms = function(*args, **kwargs | {"reduction": "none"})
        elif is_usual and name == "mean" and len(args) == 1 and args[0].is_floating_point() and _is_whole(args, kwargs):
            terms = args[0]
        else:
            return function(*args, **kwargs)
        if self._next == len(self.counts):
            self.counts.append(1 if reduction == "sum" else _count(terms, args, kwargs))
        self._next += 1
        wide = terms.to(torch.promote_types(terms.dtype, torch.float32))
        return (wide / self.counts[self._next - 1]).sum().to(terms.dtype)


def _is_whole(args: Any, kwargs: dict[str, Any]) -> bool:
    return not kwargs or (args[0].dim() == 1 and kwargs.keys() == {"dim"})


def _count(terms: Tensor, args: Any, kwargs: dict[str, Any]) -> int:
    """Return the number that a mean divides by. A loss leaves out the targets that it ignores."""
    if "ignore_index" not in kwargs or args[1].is_floating_point():
        return terms.numel()
    with torch._C.DisableTorchFunction(), _disable_current_modes():  # this is no step of the formula
        return int((args[1] != kwargs["ignore_index"]).sum())
