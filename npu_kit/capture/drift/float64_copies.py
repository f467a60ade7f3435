"""Keep a wider copy of the tensors of a running program, which the program itself never sees.

The copies are kept by storage, so views and writes in place need no bookkeeping of their own.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from npu_kit.ascend.fused import FUSED_READERS
from npu_kit.budget.compound import DECOMPOSITIONS
from npu_kit.budget.interpreter import is_random
from npu_kit.capture.live.registrations import reference_of
from npu_kit.capture.readers.names import read, tensors_in
from npu_kit.errors import NoBudgetRule
from npu_kit.ops.own.primitive import Arguments, Schema


class WideCopies:
    """The copies of a program's tensors in `dtype`, on the CPU or else on each tensor's device.

    Autograd follows a value through the copies.
    """

    def __init__(self, dtype: torch.dtype, *, on_cpu: bool) -> None:
        self._dtype, self._on_cpu = dtype, on_cpu
        self._flat: WeakKeyDictionary[Any, tuple[Tensor, torch.dtype]] = WeakKeyDictionary()

    def has(self, x: Any) -> bool:
        return isinstance(x, Tensor) and self._flat.get(x.untyped_storage(), (None, None))[1] is x.dtype

    def widened(self, x: Any) -> Any:
        """Return the program's own value in the wide dtype. A dtype or a device is replaced by that of the copies.

        A tensor is moved before it is cast, since its device need not have the dtype.
        """
        if isinstance(x, torch.dtype | torch.device):
            is_float = isinstance(x, torch.dtype) and x.is_floating_point and x.itemsize > 1
            return (
                self._dtype if is_float else torch.device("cpu") if self._on_cpu and isinstance(x, torch.device) else x
            )
        if not isinstance(x, Tensor):
            return x
        x = x.detach().cpu() if self._on_cpu else x.detach()
        return x.to(self._dtype if x.is_floating_point() else x.dtype, copy=True)

    def read(self, x: Any) -> Any:
        """Return the wide copy of `x`, or its own value widened if it has no copy."""
        if not self.has(x):
            return self.widened(x)
        return self._flat[x.untyped_storage()][0].as_strided(x.shape, x.stride(), x.storage_offset())

    def write(self, x: Tensor, wide: Tensor) -> None:
        """Store a tensor as the wide copy of `x`, which may be a view of a larger storage."""
        count, geometry = x.untyped_storage().nbytes() // x.element_size(), (x.shape, x.stride(), x.storage_offset())
        if x.is_contiguous() and x.numel() == count:
            flat = wide.reshape(-1).contiguous()
            flat = flat.clone() if flat.storage_offset() else flat
        else:
            flat = self.read(x.detach().as_strided((count,), (1,), 0)).as_strided_scatter(wide, *geometry)
        self._flat[x.untyped_storage()] = flat, x.dtype


def recompute(schema: Schema, arguments: Arguments, convert: Callable[[Any], Any], real: list[Any]) -> list[Any]:
    """Run a call again with `convert` applied to its arguments, and return its results.

    `real` are the program's own results. A None in the returned list means that the program's own result stands.
    """
    given = tree_map(convert, arguments)
    given |= {name: tree_map(_own, given[name]) for name in schema.written if name in given}
    if "dtype" in schema.names and not given.get("dtype") and not tensors_in(given):
        given["dtype"] = convert(real[0].dtype)
    given |= {"half_to_float": False} if "half_to_float" in given else {}
    given |= {"non_blocking": False, "pin_memory": None} if schema.name == "_to_copy" else {}
    if schema.name == "native_dropout":
        keep = 1 - given["p"] * (given["train"] is not False)
        return [given["input"] * convert(real[1]) * (keep and 1 / keep), None]
    if is_random(schema.overload, *schema.split(arguments)):
        raise NoBudgetRule(f"{schema.name}, whose result is random")
    args, kwargs = schema.split(given)
    if reference := reference_of(schema.overload):
        return schema.results(given, reference.function(*args, **kwargs))
    if schema.name in FUSED_READERS and tensors_in(given)[0].is_cpu:
        return _by_its_reference(schema, arguments, convert, real)
    try:
        return schema.results(given, schema.run(given))
    except RuntimeError:  # the kernel lacks the dtype
        return schema.results(given, DECOMPOSITIONS[schema.name](*args, **kwargs))


def _own(x: Any) -> Any:
    return x.clone() if isinstance(x, Tensor) else x


def _by_its_reference(
    schema: Schema, arguments: Arguments, convert: Callable[[Any], Any], real: list[Any]
) -> list[Any]:
    """Compute a fused op of torch_npu by its reference, since the CPU has no kernel for it. MX scales stay bytes."""
    reading = read(schema.name, *schema.split(arguments))
    found = reading.computed(real, lambda x: x.cpu() if x.dtype is torch.float8_e8m0fnu else convert(x))
    return [found.get(index) for index in range(len(real))]
