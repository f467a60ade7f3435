"""Use several cores on cache-sized pieces. Each thread takes whole pieces, since torch's own threads would split
every small operation, and run many times slower as soon as they have to share cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

A = TypeVar("A")
B = TypeVar("B")
_MAX_THREADS = 3  # beyond this they wait for Python's lock


@contextmanager
def torch_threads(count: int) -> Iterator[int]:
    """Set the number of torch's threads for a block, and yield the number there were before."""
    before = torch.get_num_threads()
    if before == count:  # setting it is slow enough to show in a small case
        yield before
        return
    torch.set_num_threads(count)
    try:
        yield before
    finally:
        torch.set_num_threads(before)


def map_ahead(function: Callable[[A], B], items: Iterable[A], threads: int, *, busy: bool = False) -> Iterator[B]:
    """Yield `map(function, items)`, with a few calls running ahead in other threads. This one makes the items.

    `busy` says that the caller has much to do with each result, and so needs one of the cores.
    """
    if threads <= 1:
        yield from map(function, items)
        return
    running: deque[Future[B]] = deque()
    # `watch` knows our threads by this name. If it watched them, they would wait for the call that they are judging.
    with ThreadPoolExecutor(min(threads - busy, _MAX_THREADS), "npu_kit", torch.set_num_threads, (1,)) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > _MAX_THREADS:
                yield running.popleft().result()
        yield from (future.result() for future in running)
