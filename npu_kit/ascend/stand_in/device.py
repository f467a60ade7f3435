"""Give torch the device `npu`. Most of this file mends what torch assumes of a device that has a C++ runtime."""

import atexit
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.library import Library, fallthrough_kernel
from torch.utils._pytree import tree_map_only

from npu_kit.ascend.emu.core import Core
from npu_kit.ascend.fused import RECORDS
from npu_kit.ascend.stand_in import state
from npu_kit.ascend.stand_in.aten_kernels import KERNELS, WHOLE
from npu_kit.ascend.stand_in.attention_v3 import V3_OPS
from npu_kit.ascend.stand_in.dispatch import register_whole, run
from npu_kit.ascend.stand_in.other_ops import OTHER_OPS
from npu_kit.ascend.stand_in.schemas import call, define, into_out
from npu_kit.ascend.stand_in.tensors import CPU_KERNEL, NPU, device_storage, host_alias, host_storage, is_npu

_aten, _any, _npu = Library("aten", "IMPL"), Library("_", "IMPL"), Library("npu", "DEF")  # dropping one unregisters it
_torch: Any = torch  # its stubs lack the private parts
_KEY = "PrivateUse1"
_GEOMETRY_ONLY = """view.default as_strided.default _reshape_alias.default unfold.default view_as_real.default
    view_as_complex.default set_.source_Storage_storage_offset set_.source_Storage set_.source_Tensor
    is_set_to.default"""
_AUTOCAST_DOWN = """matmul.default linear.default mm.default bmm.default addmm.default baddbmm.default conv1d.default
    conv2d.default conv3d.default scaled_dot_product_attention.default"""
_AUTOCAST_UP = """softmax.int log_softmax.int layer_norm.default exp.default log.default softplus.default
    nll_loss.default mse_loss.default cross_entropy_loss.default"""


def _overload(name: str) -> OpOverload:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def create(module: ModuleType) -> dict[str, Any]:
    """Create the device, with `module` as `torch.npu`. Return the ops under `torch.ops.npu`, by name."""
    _torch.utils.backend_registration._setup_privateuseone_for_python_backend(
        "npu", backend_module=module, device_guard=_guard_that_keeps_errors()
    )
    _register_aten()
    _register_autocast()
    _do_without_allocator()
    _torch.accelerator.synchronize = module.synchronize
    ops = _register_fused()
    torch.autograd.set_multithreading_enabled(False)
    atexit.register(time.sleep, 0.05)  # another thread's backward pass aborts the process if Python ends under it
    atexit.register(state.sum_up)
    state.greet()
    return {name: getattr(torch.ops.npu, name) for name in ops}


def _register_fused() -> list[str]:
    """Register the ops under `torch.ops.npu`, and return their names."""
    on_host = {name: record.stand_in for name, record in RECORDS.items() if record.stand_in} | OTHER_OPS
    on_host |= {function.__name__: function for record in RECORDS.values() for function in record.other_ops}
    on_device = V3_OPS | {function.__name__: function for record in RECORDS.values() for function in record.wrappers}
    for name, function in (on_host | on_device).items():
        for op in define(_npu, name, partial(function, None)):  # a schema leaves out the Core
            if op._overloadname == "out" and "out" not in inspect.signature(function).parameters:
                _npu.impl(op, partial(into_out, op), "CompositeImplicitAutograd")
            elif name in on_device:
                _npu.impl(op, partial(call, op, function), "CompositeImplicitAutograd")
            else:
                register_whole(_npu, op, partial(_with_core, op, function))
    return [*on_host, *on_device]


def _with_core(op: OpOverload, function: Callable[..., Any], core: Core, /, *args: Any, **kwargs: Any) -> Any:
    return call(op, partial(function, core), *args, **kwargs)


def _computing_ops() -> Iterator[OpOverload]:
    """List the ops that have a CPU or emulated kernel. Each is claimed by name, or a composite kernel would win."""
    with_cpu_kernel = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    for name in torch._C._dispatch_get_all_op_names():
        is_emulated = name.removeprefix("aten::").partition(".")[0].removesuffix("_") in KERNELS
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"):
            is_claimed = is_emulated and name in with_cpu_kernel
        else:
            is_claimed = is_emulated or name in with_cpu_kernel
        if is_claimed and name.startswith("aten::") and not _overload(name).is_view:
            yield _overload(name)


def _register_aten() -> None:
    kernels: dict[OpOverload, Callable[..., Any]] = {op: partial(run, op) for op in _computing_ops()}
    kernels |= {op: partial(op.redispatch, CPU_KERNEL) for op in map(_overload, _GEOMETRY_ONLY.split())}
    kernels |= {_overload("_copy_from"): _copy_from, _overload("_to_copy"): _to_copy}
    for op, kernel in kernels.items():
        _aten.impl(op, kernel, _KEY)
    _any.fallback(run, _KEY)
    for name, function in WHOLE.items():
        register_whole(_aten, _overload(name), function)
    for key in ("Conjugate", "Negative"):  # their own fallbacks would copy for ever
        _aten.impl("_copy_from", fallthrough_kernel, key)
    for key in (f"Autograd{_KEY}", _KEY):
        _aten.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    with torch._C.DisableTorchFunction():
        written = host_alias(target).copy_(host_alias(source))
        if state.CHIP.saturates_in(target.dtype) and is_npu(source) and source.dtype != target.dtype:
            written.nan_to_num_()
    return target


def _to_copy(x: Tensor, **options: Any) -> Tensor:
    if is_npu(x) and options.get("dtype") is torch.float64 and options.get("device") is None:
        state.warn_once("Device do not support double dtype now, dtype cast replace with float.")
        options["dtype"] = torch.float32
    options["non_blocking"] = False  # else torch asks for pinned memory
    return _overload("_to_copy")._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, x, **options)


def _can_swap_data(*tensors: Tensor) -> bool:
    """Allow `parameter.data = x.npu()`, so that a module keeps its parameters across `.npu()`."""
    return all(x.layout is torch.strided and x.device.type in ("cpu", "npu") and not x.is_quantized for x in tensors)


def _register_autocast() -> None:
    def cast(op: OpOverload, down: bool, *args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype("npu") if down else torch.float32
        with torch.autocast("npu", enabled=False):
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
            return op(*args, **kwargs)

    _any.fallback(fallthrough_kernel, f"Autocast{_KEY}")
    for names, down in ((_AUTOCAST_DOWN, True), (_AUTOCAST_UP, False)):
        for op in map(_overload, names.split()):
            _aten.impl(op, partial(cast, op, down), f"Autocast{_KEY}")


def _do_without_allocator() -> None:
    """Keep deepcopy and torch.load from allocating device storage in C++, which would crash."""
    storage_type, clone = _torch.UntypedStorage, torch.UntypedStorage.clone

    def allocate(cls: type, *args: Any, **options: Any) -> Any:
        if options.get("device") is not None and torch.device(options["device"]).type == "npu":
            return device_storage(storage_type(*args))
        return _torch._C.StorageBase.__new__(cls, *args, **options)

    _torch.Tensor.pin_memory = lambda x, device=None: x.clone()
    storage_type.__new__ = staticmethod(allocate)
    storage_type.clone = lambda s: device_storage(clone(host_storage(s))) if s.device.type == "npu" else clone(s)
    torch.serialization.register_package(
        15,
        lambda storage: NPU if storage.device.type == "npu" else None,
        lambda storage, place: device_storage(storage) if place.startswith("npu") else None,
    )


def _guard_that_keeps_errors() -> Any:
    """Make a device guard that survives a pending exception.

    When a hook raises in a backward pass, C++ calls `type_` with that error pending, and a second one aborts.

    So `type_` takes the error aside, and it is raised again once the engine has returned.
    """
    pending: list[BaseException] = []
    run_backward, device_type = _torch.autograd._engine_run_backward, _torch._C._autograd.DeviceType.PrivateUse1

    class Guard(_torch._C._acc.DeviceGuard):
        def type_(self) -> Any:
            try:
                sys.getrecursionlimit.__call__()  # type: ignore[operator]  # any checked C call finds the error
            except BaseException as error:
                pending.append(error.__cause__ or error)
            return device_type

    def backward(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_backward(*args, **kwargs)
        except SystemError as error:
            raise (pending[-1] if pending else error) from None
        finally:
            pending.clear()

    _torch.autograd._engine_run_backward = backward
    return Guard()
