"""Copy the gradients that enter and leave one call, with hooks that leave the autograd graph as it is."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from npu_kit.cases.interface import autograd_nodes
from npu_kit.dtypes import bits_of, same_bits
from npu_kit.reading.reading import Arrange, unchanged

Edge = tuple[Any, int]  # an autograd node, and which of its forward results


@contextmanager
def unobserved() -> Iterator[None]:
    """Run the block without autograd, and hidden from the program's own modes, such as a FLOP counter."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        _disable_current_modes(),
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
        torch.no_grad(),
    ):
        yield


def cpu_copy(x: Tensor) -> Tensor:
    """Return a plain CPU tensor with the same values. Call this within `unobserved()`."""
    if type(x) in (Tensor, torch.nn.Parameter):
        x = x.detach().resolve_neg()
        # As integers, since the kernel that copies floats may be the faulty one.
        return bits_of(x).clone().view(x.dtype) if x.is_cpu and not x._is_zerotensor() else x.to("cpu", copy=True)
    plain = torch.empty(x.shape, dtype=x.dtype, device="cpu")
    plain.copy_(x)
    return plain


def _within_base(view: Tensor) -> Arrange:
    """Return a function that takes a gradient of the view's base, and gives the view's part of it."""
    base = view._base
    assert base is not None
    whole, part = (
        (base.shape, base.stride()),
        (view.shape, view.stride(), view.storage_offset() - base.storage_offset()),
    )
    return lambda grad: grad.new_empty_strided(*whole).copy_(grad).as_strided(*part)


def _edge(x: Tensor) -> Edge:
    """Return the autograd edge of a tensor. A leaf has no node of its own yet, so its `id` is used."""
    return (x.grad_fn, x.output_nr) if x.grad_fn else (id(x), 0)


class Entrance:
    """The autograd edges of a call's arguments.

    They are noted before the call, which changes them if it is in place.
    """

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self._arguments = arguments
        self._edges = [_edge(x) if x.requires_grad else None for x in arguments]
        self._bases = [x._base if x._base is None else _edge(x._base) for x in arguments]
        self.first_node = torch._C._autograd._get_sequence_nr()
        edges = list(filter(None, self._edges))
        self.tells_all_apart = len(edges) == len(set(edges))

    def ports(self, returned: Sequence[Any]) -> dict[Edge, tuple[int, Arrange] | None]:
        """Map each edge to its argument's position, and to a function that picks out that argument's gradient.

        A tensor that was passed twice maps to None, since its two gradients cannot be told apart.
        """
        counts = Counter(self._edges)
        ports: dict[Edge, tuple[int, Arrange] | None] = {}
        for position, (x, edge, base) in enumerate(zip(self._arguments, self._edges, self._bases, strict=True)):
            if edge and base and x is returned[0]:  # a view was written in place, which torch records on its base
                ports[base] = position, _within_base(x)
            elif edge:
                ports[edge] = (position, unchanged) if counts[edge] == 1 else None
        return ports


class _Token:
    """An object that only the hooks hold, so that it is collected when the graph is."""


class Tap:
    """Hooks that copy the gradients of one call.

    `when_over` is called once: after the first backward pass through the call, or when there can be none.
    """

    def __init__(self, entrance: Entrance, returned: Sequence[Any], when_over: Callable[["Tap"], None]) -> None:
        self.complete, self.is_all = False, entrance.tells_all_apart
        self.overwrote = False  # the backward pass changed the gradient that arrived
        self._pass: int | None = None
        self._sums: dict[tuple[str, int], Tensor] = {}
        token = _Token()
        self.finish = weakref.finalize(token, when_over, self)
        self.finish.atexit = False
        exits = _exits(returned, entrance.first_node)
        for (node, slot), (index, arrange) in exits.items():
            node.register_prehook(partial(self._on_gradients, token, [(slot, "arriving", index, arrange)]))
            node.register_hook(partial(self._after_exit, slot, index, arrange))
        others: list[Edge] = []
        for node, routes in _routes(exits, entrance.ports(returned), entrance.first_node, others):
            node.register_hook(partial(self._on_gradients, token, routes))
        self.reaches_others = bool(others)  # a gradient leaves for a tensor that is no argument

    def _after_exit(self, slot: int, index: int, arrange: Arrange, _: Any, arrived: Sequence[Tensor | None]) -> None:
        if self.finish.alive and (before := self._sums.get(("arriving", index))) is not None:
            with suppress(Exception), unobserved():  # the program must go on
                self.overwrote |= not same_bits([before], [arrange(cpu_copy(arrived[slot]))])  # type: ignore[arg-type]

    def _on_gradients(self, token: _Token, routes: list[Any], grads: Sequence[Tensor | None], *_: Any) -> None:
        if not self.finish.alive:
            return
        if self._pass != (current := torch._C._current_graph_task_id()):  # an earlier pass may have raised halfway
            self._pass, self._sums = current, {}
            torch.autograd.Variable._execution_engine.queue_callback(self._on_end)
        try:
            with unobserved():
                for slot, kind, index, arrange in routes:
                    if (grad := grads[slot]) is not None:
                        share, earlier = arrange(cpu_copy(grad)), self._sums.get((kind, index))
                        self._sums[kind, index] = share if earlier is None else earlier + share
        except Exception:  # a batched or sparse gradient: the program must go on
            self.finish()

    def _on_end(self) -> None:
        self.complete = self.finish.alive
        self.finish()

    def take(self) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Return the gradients that arrived, by result index, and those that left, by argument position."""
        sums, self._sums = self._sums if self.complete else {}, {}
        arriving, inner, leaving = (
            {index: grad for (its_kind, index), grad in sums.items() if its_kind == kind}
            for kind in ("arriving", "inner", "leaving")
        )
        # Where one result is computed from another, as an LSTM's h is from its c, that share did not come from outside.
        return {index: grad - inner[index] if index in inner else grad for index, grad in arriving.items()}, leaving


def _exits(returned: Sequence[Any], first_node: int) -> dict[Edge, tuple[int, Arrange]]:
    def is_new(y: Any) -> bool:
        return isinstance(y, Tensor) and y.grad_fn is not None and y.grad_fn._sequence_nr() >= first_node

    if len(returned) == 1 and is_new(base := returned[0]._base):  # a later write to a view bypasses the view's node
        return {_edge(base): (0, _within_base(returned[0]))}
    return {_edge(y): (index, unchanged) for index, y in reversed(list(enumerate(returned))) if is_new(y)}


def nodes_within(returned: Sequence[Tensor], first_node: int) -> set[Any]:
    """Return the nodes that a call added to the graph, except its casts: gradients are read on their inner side."""
    found = autograd_nodes(returned, lambda node: first_node <= node._sequence_nr() < 2**63)
    return {node for node in found if node.name() != "ToCopyBackward0"}


def _routes(
    exits: dict[Edge, Any], ports: dict[Edge, Any], first_node: int, others: list[Edge]
) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each node of the call that passes a gradient to an argument or to a result of the call, with its routes.

    An edge that leaves the call for any other tensor is added to `others`.
    """
    waiting = list(seen := {node for node, _ in exits})
    while waiting:
        node, routes = waiting.pop(), []
        for slot, edge in enumerate(node.next_functions):
            if edge[0] is None:
                continue
            if (port := _port_at(edge, ports)) is not None:
                routes += [(slot, "leaving", *ports[port])] if ports[port] else []
                continue
            if edge in exits:
                routes.append((slot, "inner", *exits[edge]))
            if not first_node <= edge[0]._sequence_nr() < 2**63:  # a leaf's node has the highest number
                others.append(edge)
            elif edge[0] not in seen:
                seen.add(edge[0])
                waiting.append(edge[0])
        if routes:
            yield node, routes


def _port_at(edge: Edge, ports: dict[Edge, Any]) -> Edge | None:
    """Return the port that an edge leads to, or None.

    A cast counts as part of its argument, since autocast shares one cast among all the calls that use a weight.
    """
    node = edge[0]
    own = (id(node.variable), 0) if node.name() == "torch::autograd::AccumulateGrad" else edge
    if own in ports:
        return own
    return _port_at(node.next_functions[0], ports) if node.name() == "ToCopyBackward0" else None
