"""Time and peak memory of one function, in a process of its own."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def _run(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, float, float]:
    started = time.perf_counter()
    value = function(*arguments)
    return value, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_a_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """Call a function in a new process, and return its value, its seconds and the peak memory in GiB (on Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, function, arguments).result()
