"""See every torch function that a program calls, without changing which kernels it runs."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from npu_kit.capture.fused import FUSED_READERS
from npu_kit.capture.names import READERS, computes, name_of
from npu_kit.capture.places import is_own_work
from npu_kit.capture.watcher import Watcher

# torch switches a mode off inside the function that it handles, but these call others that we want to see:
# attention's projections, and in a backward pass the layers that checkpointing runs again.
_ATTENTION = torch.nn.functional.multi_head_attention_forward
_OPENED = {_ATTENTION, Tensor.backward, torch.autograd.backward, torch.autograd.grad}


def _may_open(function: Any, types: Any) -> bool:
    """Only if nobody else would have handled it. A default device means nothing to attention."""
    harmless = (_Mode, DeviceContext) if function is _ATTENTION else _Mode
    return set(types) <= {Tensor} and all(isinstance(mode, harmless) for mode in _get_current_function_mode_stack())


@cache
def _opened(function: FunctionType) -> Callable[..., Any]:
    """A copy that runs its body, where the original would hand itself to the mode again."""
    scope = function.__globals__ | dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Mode(TorchFunctionMode):
    def __init__(self, watcher: Watcher, not_covered: Counter[str]) -> None:
        self._watcher, self._not_covered = watcher, not_covered

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._watcher.process != os.getpid() or _is_step_of_a_kernel():
            return func(*args, **kwargs)
        name, caller = name_of(func), sys._getframe(1)
        if name in READERS and (name in FUSED_READERS or not is_own_work(caller)):
            return self._watcher.call(name, func, args, kwargs, caller)
        if func in _OPENED and _may_open(func, types):
            with self:
                result = _opened(func)(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
            if computes(name) and _is_floating(result) and not is_own_work(caller):
                self._not_covered[name] += 1
        if func in _OPENED:
            self._watcher.judge_finished()
        return result


def _is_step_of_a_kernel() -> bool:
    """A kernel that is written in Python finds the mode switched on when a backward pass calls it."""
    return torch._C._current_graph_task_id() != -1 and torch._C._dispatch_tls_is_dispatch_key_excluded(
        torch._C.DispatchKey.AutogradFunctionality
    )


def _is_floating(result: Any) -> bool:
    first = result[0] if isinstance(result, tuple | list) and result else result
    with torch._C.DisableTorchFunction():
        return isinstance(first, Tensor) and first.is_floating_point()


_asks_torch = torch.overrides.has_torch_function


def _has_torch_function(tensors: Any) -> bool:
    """torch's transformer layers ask this, and would give up their fused kernels for any mode."""
    if torch.compiler.is_compiling() or not sys._getframe(1).f_globals.get("__name__", "").startswith(
        "torch.nn.modules."
    ):
        return _asks_torch(tensors)
    with ExitStack() as stack:
        while (modes := _get_current_function_mode_stack()) and isinstance(modes[-1], _Mode):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        return _asks_torch(tensors)


# TorchScript must still know that function, and torch.compile must not compile the watching itself.
torch.jit._builtins._register_builtin(_has_torch_function, "aten::has_torch_function")
for _function in (_Mode.__torch_function__, _has_torch_function):
    _skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_function.__code__, eval_frame._FrameExecStrategy(_skip, _skip))


@contextmanager
def watching(watcher: Watcher, not_covered: Counter[str]) -> Iterator[None]:
    """In this thread, and in those that the program starts meanwhile."""
    mode, start = _Mode(watcher, not_covered), threading.Thread.start

    def start_watched(thread: threading.Thread) -> None:
        if not thread.name.startswith("npu_kit"):
            thread.run = _within(mode, thread.run)  # type: ignore[method-assign]
        start(thread)

    with (
        patch.object(torch.overrides, "has_torch_function", _has_torch_function),
        patch.object(threading.Thread, "start", start_watched),
        mode,
    ):
        yield


def _within(mode: _Mode, run: Callable[[], None]) -> Callable[[], None]:
    def run_watched() -> None:
        with mode:
            run()

    return run_watched
