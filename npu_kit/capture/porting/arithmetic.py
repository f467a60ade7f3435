"""Run a model in another precision than its own, and leave it as it was."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from npu_kit.budget.estimate import EPS32
from npu_kit.budget.matrix_unit import MatrixUnits
from npu_kit.dtypes import keep_bits

_PRODUCTS = dict.fromkeys(("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"), "matmul")
_PRODUCTS |= {f"conv{kind}{n}d": "conv2d" for kind in ("", "_transpose") for n in (1, 2, 3)}
_QUESTIONS = {"__get__", "__getitem__", "__len__", "__hash__", "__deepcopy__", "size", "dim", "numel", "stride"}
_QUESTIONS |= {"is_floating_point", "is_contiguous", "data_ptr", "untyped_storage", "element_size"}
_HF32_BITS = 10
_OF_TORCH = frozenset(vars(Module()))


@contextmanager
def borrowed(model: Module, convert: Callable[[Tensor, bool], Tensor]) -> Iterator[None]:
    """Give a model converted tensors during the block, and then put back all that it held.

    `convert` is told whether a tensor is a weight. Buffers and attributes are copies, since a run may write to them.
    A deep copy would not do: a patched `forward` would still call the original's modules.
    """
    new: dict[int, Tensor] = {}

    def stand_in(x: Any, is_weight: bool) -> Any:
        if not isinstance(x, Tensor):
            return copy.copy(x) if type(x) in (list, dict) else x
        if id(x) not in new and (y := convert(x, is_weight)) is x and isinstance(x, Parameter):
            return x
        if id(x) not in new:
            new[id(x)] = Parameter(y.detach(), x.requires_grad) if isinstance(x, Parameter) else y.clone()
        return new[id(x)]

    with ExitStack() as stack:
        for module in (each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)):
            held, weights = vars(module), module._parameters
            stack.callback(_put_back, held, dict(held))
            changed = {name: y for name, x in weights.items() if (y := stand_in(x, True)) is not x}
            stack.callback(weights.update, {name: weights[name] for name in changed})  # FSDP swaps the others itself
            weights.update(changed)
            fleeting = module._non_persistent_buffers_set
            held["_buffers"] = {name: stand_in(x, name not in fleeting) for name, x in module._buffers.items()}
            held.update({name: stand_in(x, False) for name, x in held.items() if name not in _OF_TORCH})
        yield


def _put_back(held: dict[str, Any], before: dict[str, Any]) -> None:
    held.clear()
    held.update(before)


def keeping_random_streams() -> Any:
    """Return a context after which the random streams of the CPU and of each device are as they were."""
    accelerator = torch.accelerator.current_accelerator()
    devices = range(torch.accelerator.device_count()) if accelerator else []
    return torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cuda")


def in_float64(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a torch function in float64, whatever dtype it asks for.

    A weight is widened only while it is used, so that the model is never held in float64 as a whole.
    """
    if name in _QUESTIONS:
        answer = func(*args, **kwargs)
        return _cast(answer, torch.float64) if isinstance(answer, torch.dtype) else answer
    if name == "embedding":
        return _cast(func(*args, **kwargs), torch.float64)
    func = Tensor.double if name in ("float", "half", "bfloat16") else func
    written = name == "__setitem__" or name.endswith("_") and not name.endswith("__")

    def call(dtype: torch.dtype) -> Any:
        named = {at: _cast(x, dtype) for at, x in kwargs.items()}
        return func(*args[:written], *[_cast(x, dtype) for x in args[written:]], **named)

    try:
        return call(torch.float64)
    except RuntimeError as error:
        if not re.search("double|float64", str(error), re.IGNORECASE):
            raise
        return _cast(call(torch.float32), torch.float64)  # it has no float64 kernel, as `grouped_mm` has not


def _cast(x: Any, to: torch.dtype) -> Any:
    """Return a floating-point tensor or dtype in another dtype. A cast to float8 is part of the meaning, and stays."""
    dtype = x.dtype if isinstance(x, Tensor) else x
    if isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1 and dtype is not to:
        return x.to(to) if isinstance(x, Tensor) else to
    return type(x)(_cast(each, to) for each in x) if type(x) in (list, tuple) else x


def as_a_port(hf32: Any, units: MatrixUnits, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a torch function with the roundings that a sound port may have. `hf32` lists the shortened products.

    A 16-bit product is computed in float32 and then rounded. That gives the same, and is faster on a CPU.
    """
    if name == "scaled_dot_product_attention":
        return _attention_in_steps(func, args, kwargs)
    operands = [x for x in args if isinstance(x, Tensor) and x.is_floating_point()] if name in _PRODUCTS else []
    if not operands:
        return func(*args, **kwargs)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else operands[0].dtype

    def operand(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        if dtype is torch.float32 and _PRODUCTS[name] in hf32:
            return x + (keep_bits(x.detach().double(), _HF32_BITS).to(x.dtype) - x.detach())
        return x.to(dtype).to(torch.promote_types(dtype, torch.float32))

    def product(of: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        given, named = tree_map_only(Tensor, lambda x: of(operand(x)), (args, kwargs))
        return func(*given, **named)

    with torch.autocast("cpu", enabled=False):
        y = product()
        if unit := units.of(dtype, hf32=_PRODUCTS[name] in hf32):  # as in `budget/products.py`
            with torch.no_grad():
                lost = product(torch.sign).abs() * unit.loss / 2 + product(torch.ones_like) * EPS32 / 96
            y = y * (1 - lost)
        return y.to(dtype)


def _attention_in_steps(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run attention with its scores and weights rounded, as eager code has them. Large scores make that far coarser."""
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()  # it holds for the CPU too
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return func(*args, **kwargs)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)
