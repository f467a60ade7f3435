"""Find the tensors to which an autograd graph passes gradients. Reproducers copy this source, so it uses only torch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch


def gradient_targets(outputs: Sequence[Any], known: Collection[Any] = ()) -> list[Any]:
    """Return the leaves, and the `known` tensors, to which the outputs pass gradients, in the order of first use."""
    stops = {(x.grad_fn, x.output_nr): x for x in known if x is not None and x.grad_fn}
    waiting: Any = [(2**64, (y.grad_fn, y.output_nr)) for y in outputs if torch.is_tensor(y)]
    uses, seen = [], {None}
    while waiting:
        when, (node, slot) = waiting.pop()
        if (node, slot) in stops or (node and node.name() == "torch::autograd::AccumulateGrad"):
            uses.append((when, stops[node, slot] if (node, slot) in stops else node.variable))  # noqa: SIM401
        elif node not in seen:
            seen.add(node)
            waiting += [(node._sequence_nr(), edge) for edge in reversed(node.next_functions)]
    return list({id(x): x for _, x in sorted(uses, key=lambda use: use[0])}.values())


def partners(outputs: Sequence[Any], inputs: Sequence[Any], closed_over: dict[int, Any]) -> tuple[dict[int, Any], Any]:
    """Find the kernel's own tensor for each input that is no argument. Return those, and the ones that are left over.

    `closed_over` maps such an input's position to the reference's tensor. The kernel has that one, or an equal one.
    """
    targets, found = gradient_targets(outputs, closed_over.values()), {}
    others = {id(x): x for x in targets if not any(x is y for y in (*inputs, *closed_over.values()))}
    for at, shared in closed_over.items():
        equal = (x for x in others.values() if x.dtype is inputs[at].dtype and x.cpu().equal(inputs[at].cpu()))
        if (own := next((x for x in targets if x is shared or x is inputs[at]), next(equal, None))) is not None:
            found[at] = others.pop(id(own), own)
    return found, list(others.values())
