"""Run an op that was called on the device: on its emulated kernel if it has one, else on torch's CPU kernel."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from npu_kit.ascend.emu.random import drawing_on_device
from npu_kit.ascend.formats import BASE_OF
from npu_kit.ascend.fused import limits_of
from npu_kit.ascend.stand_in.aten_kernels import KERNELS
from npu_kit.ascend.stand_in.state import CHIP, PLAIN_CALLS, SWITCHES, is_set, warn_once
from npu_kit.ascend.stand_in.tensors import NPU, device_alias, follow, format_of, host_alias, is_npu
from npu_kit.dtypes import DTYPES

# These make, move or compare values, and round nothing.
_EXACT_NAMES = """
    empty empty_strided resize fill zero arange eye cat flip roll tril triu where masked_fill masked_select
    index index_select index_put _index_put_impl gather scatter nonzero repeat_interleave constant_pad_nd
    _local_scalar_dense equal eq ne lt le gt ge isnan isposinf isneginf isin any all logical_not logical_and logical_or
    bitwise_not bitwise_and bitwise_or bitwise_xor neg abs sign sgn max min amax amin argmax argmin maximum minimum
    clamp clamp_min clamp_max round floor ceil trunc nan_to_num _efficientzerotensor _assert_async"""
_EXACT = frozenset(_EXACT_NAMES.split())
# Every chip has these, and a CPU's result is the one to expect, so they are listed but are no fallback.
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "reciprocal", "sqrt", "rsqrt", "pow", "addcmul", "addcdiv", "lerp")
_TAKE_CPU_TENSORS = ("index", "_index_put", "_unsafe_index", "_ctc_loss", "_pack_padded", "_foreach")
_COARSE_IN_HALF = ("upsample", "_cdist", "avg_pool3d")  # on the CPU, or missing there


def require_dtype(name: str, dtype: torch.dtype) -> None:
    lacking = dtype is torch.bfloat16 and not CHIP.bfloat16 and f"has no bfloat16 on the {CHIP.family}"
    if reason := lacking or ((limits := limits_of(name)) and dtype in DTYPES.values() and limits.missing(CHIP, dtype)):
        raise RuntimeError(f"{name} {reason} (emulated).")


def _require_one_device(name: str, tensors: list[Tensor]) -> None:
    if not name.startswith(_TAKE_CPU_TENSORS) and any(x.dim() and not is_npu(x) for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found npu:0 and cpu.")


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def run(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run any op on the device. This is the kernel of every op, below autograd."""
    with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
        name, tensors = op._opname.removesuffix("_"), _tensors((args, kwargs))
        _require_one_device(name, tensors)
        pairs = {id(x): (x, host_alias(x)) for x in tensors}

        def to_host(x: Any) -> Any:
            is_device = isinstance(x, torch.device) and x.type == "npu"
            if is_device and x.index:
                raise RuntimeError(f"Invalid device {x}: the stand-in has one device.")
            return torch.device("cpu") if is_device else pairs[id(x)][1] if isinstance(x, Tensor) else x

        args, kwargs = tree_map(to_host, (args, kwargs))
        result = NotImplemented
        if name in KERNELS and tensors[0].dtype in DTYPES.values():
            require_dtype(name, tensors[0].dtype)
            core = SWITCHES.core(name, blocked=any(is_npu(x) and format_of(x) in BASE_OF for x in tensors))
            with suppress(RuntimeError, IndexError, TypeError):  # the CPU's kernel words the complaint as torch does
                result = _deliver(op, args, kwargs, lambda **options: KERNELS[name](core, *args, **options))
        if result is NotImplemented:
            result = _run_plain(op, name, args, kwargs)
        for tensor, host in pairs.values() if op._schema.is_mutable else ():
            if is_npu(tensor):
                follow(tensor, host)
        given = {id(host): tensor for tensor, host in pairs.values()}
        return tree_map_only(Tensor, lambda y: given[id(y)] if id(y) in given else device_alias(y), result)


def _deliver(op: OpOverload, args: Any, kwargs: dict[str, Any], kernel: Callable[..., Any]) -> Any:
    """Put a kernel's results where the op's plain, in-place or `out=` form expects them."""
    outs = [argument.name for argument in op._schema.arguments if argument.is_out]
    result = kernel(**{key: value for key, value in kwargs.items() if key not in outs})
    if result is NotImplemented or not op._schema.is_mutable:
        return result
    targets, results = [kwargs[key] for key in outs] or args[:1], result if isinstance(result, tuple) else [result]
    if any(not torch.can_cast(y.dtype, target.dtype) for y, target in zip(results, targets, strict=True)):
        return NotImplemented
    for y, target in zip(results, targets, strict=True):
        (target if target.shape == y.shape or not outs else target.resize_(y.shape)).copy_(y)
    return tuple(targets) if isinstance(result, tuple) else targets[0]


def _run_plain(op: OpOverload, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    # A number that torch had wrapped as a tensor arrives bare, and then needs another overload.
    has_bare_number = any(
        isinstance(value, int | float | complex) and isinstance(argument.type, torch.TensorType)
        for value, argument in zip(args, op._schema.arguments, strict=False)
    )
    kernel = op.overloadpacket if has_bare_number else op
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if name in _EXACT or is_random:
        with drawing_on_device() if is_random else nullcontext():
            return kernel(*args, **kwargs)
    is_half = any(x.dtype is torch.float16 for x in _tensors(args))
    if is_half and name.startswith(_COARSE_IN_HALF) and not op._schema.is_mutable:
        result = _recast(kernel(*_recast(args, torch.half, torch.float), **kwargs), torch.float, torch.half)
    else:
        result = kernel(*args, **kwargs)
    floats = [y for y in _tensors(result) if y.is_floating_point()]
    if name not in _ARITHMETIC and (floats or name not in KERNELS):
        _announce(op)
    PLAIN_CALLS[f"{op.namespace}::{name}"] += 1
    for y in (y for y in floats if CHIP.saturates_in(y.dtype)):
        y.nan_to_num_()
    return result


def _recast(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(new) if x.dtype is old else x, tree)


def _announce(op: OpOverload) -> None:
    if is_set("TORCH_NPU_FALLBACK_CPU_DISABLE"):
        raise RuntimeError(f"The operator '{op.name()}' has no emulated kernel, and CPU fallback is disabled.")
    warn_once(f"CAUTION: The operator '{op.name()}' has no emulated kernel and will fall back to run on the CPU.")


def register_whole(library: torch.library.Library, op: OpOverload, function: Callable[..., Any]) -> None:
    """Make `function` the device's kernel for an op that torch must not decompose.

    It gets a `Core` and CPU copies of the arguments, and autograd follows it there and back. Where it returns
    NotImplemented, torch's own decomposition runs.
    """

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            tensors = _tensors((args, kwargs))
            _require_one_device(op._opname, tensors)
            require_dtype(op._opname, tensors[0].dtype)
            result = NotImplemented
            if op.namespace == "npu" or tensors[0].dtype in DTYPES.values():
                on_host, options = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
                result = function(SWITCHES.core(), *on_host, **options)
            if result is NotImplemented:
                return op.decompose(*args, **kwargs)
            return tree_map_only(Tensor, lambda y: y.to(NPU), result)

    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl(op, kernel, key)
