"""Device tensors are plain torch tensors whose storage points at host memory, so views and aliasing just work."""

from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.formats import NCDHW, NCHW, ND

NPU = "npu:0"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_C: Any = torch._C  # its stubs lack the private parts


def is_npu(x: object) -> bool:
    return isinstance(x, Tensor) and x.device.type == "npu"


def device_storage(owner: Any) -> Any:
    storage = _C._construct_storage_from_data_pointer(owner.data_ptr(), torch.device(NPU), owner.nbytes())
    storage.owner = owner  # of the bytes. torch keeps this Python object for as long as any view lives
    return storage


def host_storage(storage: Any) -> torch.UntypedStorage:
    if hasattr(storage, "owner"):
        return storage.owner
    return _C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())


def _lay_over(tensor: Tensor, storage: Any, model: Tensor) -> Tensor:
    geometry = model.storage_offset(), model.shape, model.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *geometry)


def device_alias(host: Tensor) -> Tensor:
    host = host.resolve_conj().resolve_neg()
    return _lay_over(_C._acc.create_empty_tensor((0,), host.dtype), device_storage(host.untyped_storage()), host)


def host_alias(tensor: Tensor) -> Tensor:
    """Return a CPU tensor on the same bytes. A CPU tensor is returned as it is."""
    if not is_npu(tensor):
        return tensor
    host = _lay_over(torch.empty(0, dtype=tensor.dtype, device="cpu"), host_storage(tensor.untyped_storage()), tensor)
    _C._set_conj(host, tensor.is_conj())
    _C._set_neg(host, tensor.is_neg())
    return host


def follow(tensor: Tensor, host: Tensor) -> None:
    """Point a device tensor at `host` again, after an op may have resized it or moved its bytes."""
    storage: Any = tensor.untyped_storage()
    owner = host.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (owner.data_ptr(), owner.nbytes()):
        storage._swap_data_ptr_(device_storage(torch.UntypedStorage(0)))  # a swap needs equal sizes, or an empty side
        storage._swap_data_ptr_(device_storage(owner))
        storage.owner = owner
    if (tensor.storage_offset(), tensor.shape, tensor.stride()) != (host.storage_offset(), host.shape, host.stride()):
        _lay_over(tensor, storage, host)


def format_of(tensor: Tensor) -> int:
    """Return a tensor's storage format. It is only a label: the bytes stay in row-major order."""
    return getattr(tensor.untyped_storage(), "npu_format", {4: NCHW, 5: NCDHW}.get(tensor.dim(), ND))


def labelled(tensor: Tensor, storage_format: int) -> Tensor:
    tensor.untyped_storage().npu_format = storage_format  # type: ignore[attr-defined]
    return tensor
