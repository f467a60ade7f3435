"""Run a kernel forward and backward.

Every check runs its kernel here, and a reproducer holds the source of the definitions that it uses. So they may use
only torch and each other.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from npu_kit.graphs import partners

Kernel = Callable[..., Any]
Upstream = Callable[[list[Any]], Sequence[Any] | None]  # the outputs -> the gradients that arrive at them
Results = tuple[list[Any], list[Any] | None]


def run(
    kernel: Kernel,
    inputs: Sequence[Any],
    upstream: Upstream | None = None,
    autocast: dict[str, Any] | None = None,
    writable: bool = False,
    optional: Collection[int] = (),
    closed_over: dict[int, Any] | None = None,
) -> Results:
    """Return the outputs and, after a backward pass, the gradient of each input that requires one.

    A missing gradient counts as zero, unless its input is `optional`. `closed_over` is as in `partners`.
    """
    precision = torch.autocast(**(autocast or {"device_type": "cpu", "enabled": False}))
    leaves = {at: x for at, x in enumerate(inputs) if upstream and x is not None and x.requires_grad}
    with precision, torch.set_grad_enabled(bool(upstream)):
        returned = kernel(*(Writable.apply(x) if writable and at in leaves else x for at, x in enumerate(inputs)))
        outputs = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if not upstream:
            return outputs, None
        kept = [y.detach().to("cpu", copy=True) if torch.is_tensor(y) else y for y in outputs]  # backward may reuse y
        pairs = [(y, g) for y, g in zip(outputs, upstream(outputs) or (), strict=False) if g is not None]
        if not (pairs := [(y, g.to(y.dtype)) for y, g in pairs if y.requires_grad]):
            return kept, None
        if closed_over:
            leaves = {at: x for at, x in leaves.items() if at not in closed_over}
            leaves |= partners(outputs, inputs, closed_over)[0]
        found = torch.autograd.grad([y for y, _ in pairs], [*leaves.values()], [g for _, g in pairs], allow_unused=True)
    grads: list[Any] = [None] * len(inputs)
    for (at, x), grad in zip(leaves.items(), found, strict=True):
        if grad is not None or at not in optional:
            grads[at] = torch.zeros_like(x) if grad is None or grad._is_zerotensor() else grad.to_dense()
    return kept, grads


class Writable(torch.autograd.Function):
    """Return the same memory as a tensor that is no leaf. Autograd would not let a kernel write to a leaf."""

    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        context.set_materialize_grads(False)
        return x.data

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        return grads[0]


def run_with_history(
    history: str | None,
    kernel: Kernel,
    inputs: Sequence[Any],
    upstream: Upstream | None = None,
    earlier: Kernel | None = None,
    fixed: Collection[int] = (),
    **options: Any,
) -> Results:
    """Call `run`, with another call of the kernel before it, after it or between its two passes.

    `earlier` is the kernel with other options. The inputs at the positions `fixed` have the same values in both calls.
    """

    def other_call() -> None:
        run(kernel, other_values(inputs, fixed), upstream and (lambda y: other_values(upstream(y) or ())), **options)

    def between(outputs: list[Any]) -> Any:
        if history == "interleaved":
            other_call()
        grads = upstream and upstream(outputs)
        pairs = zip(outputs, other_values(grads or ()), strict=False) if history == "second_backward" else ()
        if seeded := [(y, g.to(y.dtype)) for y, g in pairs if g is not None and y.requires_grad]:
            leaves = [x for x in inputs if x is not None and x.requires_grad]
            torch.autograd.grad([y for y, _ in seeded], leaves, [g for _, g in seeded], True, allow_unused=True)
        return grads

    def in_same_memory(*arguments: Any) -> Any:
        values = [x if x is None else x.detach().to("cpu", copy=True) for x in arguments]
        with torch.no_grad():
            if history == "same_memory":
                refill(arguments, other_values(values, fixed))
                kernel(*arguments)
            else:
                try:  # noqa: SIM105  (a script imports only torch)
                    earlier(*arguments) if earlier else kernel(*other_views(arguments, history, fixed))
                except Exception:  # that call may be illegal, and is not the one under test
                    pass
            changed = [
                x if x is not None and was_changed(x, old) else None for x, old in zip(arguments, values, strict=True)
            ]
            refill(arguments if history == "same_memory" else changed, values)
        return kernel(*arguments)

    if history == "other_inputs":
        other_call()
    is_shared = history in ("same_memory", "other_strides", "fewer_rows", "other_options")
    results = run(in_same_memory if is_shared else kernel, inputs, upstream and between, **options)
    if history == "later_call":
        other_call()
    return results


def other_values(tensors: Sequence[Any], fixed: Collection[int] = ()) -> list[Any]:
    """Return new tensors of the same shapes. Their values are as legal as these, and as far from overflow."""

    def other(at: int, x: Any) -> Any:
        values = x.detach().to("cpu", copy=True)
        if x.is_floating_point() and at not in fixed:
            values = (values.float().flip(list(range(x.dim()))) * 0.75).to(x.dtype)
        return values.to(x.device).requires_grad_(x.requires_grad)

    return [x if x is None else other(at, x) for at, x in enumerate(tensors)]


def other_views(tensors: Sequence[Any], history: str | None, fixed: Collection[int]) -> list[Any]:
    """Return views that start at the same addresses: of half the rows, or with the strides in reverse order."""

    def other(x: Any) -> Any:
        if history == "fewer_rows":
            return x[: len(x) // 2] if x.shape[:1] == tensors[0].shape[:1] else x
        strides = [x.shape[:axis].numel() * (x.dim() > 1) for axis in range(x.dim())]
        return x.as_strided(x.shape, strides) if x.is_floating_point() and x.is_contiguous() else x

    return [x if x is None or not x.dim() or at in fixed else other(x) for at, x in enumerate(tensors)]


def refill(tensors: Sequence[Any], values: Sequence[Any]) -> None:
    """Write new values into the tensors' own memory, as an optimizer's step does."""
    for x, new in zip(tensors, values, strict=True):
        if x is not None:
            once = tuple(slice(None) if stride else slice(1) for stride in x.stride())  # an expanded axis has one row
            (x.data[once] if 0 in x.stride() else x.data).copy_(new[once])
            torch.autograd.graph.increment_version(x)


def in_buffer(values: Any, size: int, view: tuple[Any, ...], gap: float) -> Any:
    """Return a flat buffer of which `as_strided(*view)` shows the values. All other elements are `gap`."""
    buffer = torch.full((size,), gap if values.is_floating_point() else 0, dtype=values.dtype)
    refill([buffer.as_strided(*view)], [values])
    return buffer


def was_changed(memory: Any, before: Any, outside: tuple[Any, ...] | None = None) -> bool:
    """Return whether any bit of the memory differs from the CPU copy `before`, apart from the view `outside`."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[before.element_size()]
    differs = memory.detach().cpu().contiguous().view(integers) != before.contiguous().view(integers)
    if outside:
        differs.as_strided(*outside).fill_(False)
    return bool(differs.any())
