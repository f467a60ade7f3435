"""See every call that a program makes, without changing which kernels it runs."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from types import FrameType, FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._inductor.output_code import CompiledFxGraph
from torch.autograd.function import _SingleLevelFunction
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from npu_kit.capture.live.dispatched import Dispatched
from npu_kit.capture.live.registrations import INTERCEPTORS, Registration, reference_of
from npu_kit.capture.live.watcher import Watcher
from npu_kit.capture.live.whole import Whole, WholeCalls
from npu_kit.capture.readers.names import READERS, computes, name_of, tensors_in
from npu_kit.reading.reading import UPDATING_GRAPHS

# torch switches a mode off inside the function that it handles, but these call others that we want to see:
# attention's projections, and in a backward pass the layers that checkpointing runs again.
_ATTENTION = torch.nn.functional.multi_head_attention_forward
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


def _may_open(function: Any, types: Any) -> bool:
    """Return whether we may run the function's body ourselves, because no other mode or subclass would handle it.

    The mode that sets a default device does not count for attention, which ignores it.
    """
    harmless = (_Functions, DeviceContext) if function is _ATTENTION else _Functions
    return set(types) <= {Tensor} and all(isinstance(mode, harmless) for mode in _get_current_function_mode_stack())


@cache
def _opened(function: FunctionType) -> Callable[..., Any]:
    """Return a copy of a torch function that runs its body, where the original would hand itself to the mode again."""
    scope = function.__globals__ | dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Functions(TorchFunctionMode):
    """A mode that catches the torch functions that are judged as a whole, and notes the end of a backward pass."""

    def __init__(self, calls: WholeCalls) -> None:
        self._calls, self._watcher = calls, calls.watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._is_step_of_a_kernel() or not self._watcher.is_on:
            return func(*args, **kwargs)
        name, reference = name_of(func), reference_of(func)
        if reference or name in READERS or (name.startswith("npu_") and computes(name)):
            whole = Whole(reference.name if reference else name, func, args, kwargs, reference)
            return self._calls.call(whole, sys._getframe(1))
        if (func is _ATTENTION or func in _BACKWARD) and _may_open(func, types):
            with self:
                result = _opened(func)(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if func in _BACKWARD:
            self._watcher.non_finites.note_backward_pass()
            self._calls.judge_finished()
        return result

    def _is_step_of_a_kernel(self) -> bool:
        """Return whether the current call is a step inside a kernel or a mode that is written in Python.

        Such code finds this mode switched on when a backward pass calls it.
        """
        return self._watcher.thread.is_in_kernel or (
            torch._C._current_graph_task_id() != -1
            and torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
        )

    def intercept(self, reference: Registration, function: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        """Run and judge a call of a registered `autograd.Function`, which torch hands to no mode."""
        if torch.compiler.is_compiling() or self not in _get_current_function_mode_stack():
            return function(*args, **kwargs)
        return self._calls.call(Whole(reference.name, function, args, kwargs, reference), frame)


class AtenCalls(TorchDispatchMode):
    """A mode that hands every ATen call on plain tensors to `handle`. Compiled code stays compiled."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any], FrameType], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out shapes
            return func(*args, **kwargs or {})
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a wrapper such as DTensor goes first, and its own calls then come here
        if _is_only_composite(func):  # under inference_mode, no autograd has taken it apart on the way here
            with self, torch._C.DisableTorchFunction():
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})
        if func.namespace == "fsdp":  # each of its ops is a few ATen calls, written in Python
            with self, torch._C.DisableTorchFunction():
                key = torch._C._dispatch_key_for_device(tensors_in(args)[0].device.type)
                return func._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs or {})
        return self._handle(func, args, kwargs or {}, sys._getframe())


@cache
def _is_only_composite(function: Any) -> bool:
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, function.name())
    is_known = isinstance(function, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(function.name())
    others = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1", "CompositeImplicitAutogradNestedTensor", "NestedTensorCPU")
    return is_known and has("CompositeImplicitAutograd") and not any(map(has, others))


def _dispatch(calls: Dispatched, function: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Any:
    watcher = calls.watcher
    if not watcher.is_on:
        return function(*args, **kwargs)
    watcher.thread.is_in_kernel = True
    try:
        if isinstance(function, torch._ops.OpOverload):
            return calls.call(function, args, kwargs, frame)
        watcher.findings.note_hidden(function.__name__)
        return function(*args, **kwargs)
    finally:
        watcher.thread.is_in_kernel = False


_asks_torch = torch.overrides.has_torch_function


def _has_torch_function(tensors: Any) -> bool:
    """Answer `has_torch_function` for torch's own modules as if our mode were not active.

    Otherwise torch's transformer layers would give up their fused kernels, as they do for any mode.
    """
    if torch.compiler.is_compiling() or not sys._getframe(1).f_globals.get("__name__", "").startswith(
        "torch.nn.modules."
    ):
        return _asks_torch(tensors)
    with ExitStack() as stack:
        while (modes := _get_current_function_mode_stack()) and isinstance(modes[-1], _Functions):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        return _asks_torch(tensors)


def _apply(kind: type, *args: Any, **kwargs: Any) -> Any:
    """Run an `autograd.Function`, and intercept it if it is registered.

    This replaces the method below `Function.apply`, since a program may have bound `Function.apply` itself long before.
    """
    apply = super(_SingleLevelFunction, kind).apply  # type: ignore[misc]
    if (reference := reference_of(kind)) and INTERCEPTORS:
        return INTERCEPTORS[-1](reference, apply, args, kwargs, sys._getframe())
    return apply(*args, **kwargs)


# TorchScript must still know that function, and torch.compile must not compile the watching itself.
torch.jit._builtins._register_builtin(_has_torch_function, "aten::has_torch_function")
for _function in (_Functions.__torch_function__, _has_torch_function):
    _skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_function.__code__, eval_frame._FrameExecStrategy(_skip, _skip))


def _noticing_triton(calls: Dispatched) -> AbstractContextManager[Any]:
    """Tell `calls` of each launch of a Triton kernel, as in `kernel[grid](x)`. No mode of torch sees those."""
    try:
        kernels = import_module("triton.runtime.jit").KernelInterface
    except ImportError:
        return nullcontext()
    with_grid = kernels.__getitem__

    def noticed(kernel: Any, grid: Any) -> Any:
        if not torch.compiler.is_compiling():
            calls.note_outside(f"the Triton kernel {getattr(kernel, 'base_fn', kernel.fn).__name__}", sys._getframe())
        return with_grid(kernel, grid)

    return patch.object(kernels, "__getitem__", noticed)


def _noticing_backends(watcher: Watcher) -> AbstractContextManager[Any]:
    """Note each call of a function that a vendor's backend compiles, as torchair does. Its kernels need not be ATen's.

    Inductor's graphs are noted where they run, and the eager backends hide nothing.
    """
    python: Any = torch._dynamo.eval_frame
    choose, seen = python._callback_from_stance, [*map(torch._dynamo.lookup_backend, ("eager", "aot_eager"))]

    def noticed(callback: Any) -> Any:
        if callback := choose(callback):
            backend = getattr(python, "innermost_backend", python.innermost_fn)(callback)  # older torch has the second
            is_inductor = getattr(backend, "compiler_name", None) == "inductor"
            if watcher.is_on and not is_inductor and getattr(backend, "compiler_fn", backend) not in seen:
                watcher.findings.note_hidden("torch.compile")
        return callback

    return patch.object(python, "_callback_from_stance", noticed)


def _noticing_graph_updates() -> Iterator[AbstractContextManager[Any]]:
    """Note the threads that are between torch_npu's `graph_task_update_begin` and its end."""

    def noticed(note: Callable[[int], None], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note(threading.get_ident())
        return function(*args, **kwargs)

    npu = getattr(torch, "npu", None)
    for end, note in {"begin": UPDATING_GRAPHS.add, "end": UPDATING_GRAPHS.discard}.items():
        if function := getattr(npu, name := f"graph_task_update_{end}", None):
            yield patch.object(npu, name, partial(noticed, note, function))


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Show the watcher every call that this thread makes in the block, and those of the threads that it starts."""
    wholes, handle = WholeCalls(watcher), partial(_dispatch, dispatched := Dispatched(watcher))
    functions, start, run_graph = _Functions(wholes), threading.Thread.start, CompiledFxGraph.__call__

    def start_watched(thread: threading.Thread) -> None:
        def run(run: Callable[[], None] = thread.run) -> None:
            with functions, AtenCalls(handle):
                run()

        if not thread.name.startswith("npu_kit"):
            thread.run = run  # type: ignore[method-assign]
        start(thread)

    def run_compiled(*args: Any) -> Any:
        watcher.findings.note_hidden("torch.compile")
        return run_graph(*args)

    with ExitStack() as stack:
        stack.callback(watcher.close)
        stack.callback(UPDATING_GRAPHS.clear)
        stack.callback(wholes.close)
        stack.callback(setattr, watcher, "process", None)
        INTERCEPTORS.append(functions.intercept)
        stack.callback(INTERCEPTORS.remove, functions.intercept)
        each: Any
        for each in (
            register_optimizer_step_post_hook(watcher.non_finites.note_optimizer_step),
            patch.object(torch.overrides, "has_torch_function", _has_torch_function),
            patch.object(threading.Thread, "start", start_watched),
            patch.object(_SingleLevelFunction, "apply", classmethod(_apply)),
            patch.object(CompiledFxGraph, "__call__", run_compiled),
            _noticing_triton(dispatched),
            _noticing_backends(watcher),
            *_noticing_graph_updates(),
            functions,
            AtenCalls(handle),
        ):
            stack.enter_context(each)
        yield
