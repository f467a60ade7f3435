"""The v3 attention ops, which differ only in taking sequence lengths, seed and offset as tensors, often the CPU's.

They run on the device's tensors, and call the first version.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.fused import attention

_AS_TENSORS = ("actual_seq_qlen", "actual_seq_kvlen", "seed", "offset")


def _v3(first: Callable[..., Any], without: tuple[str, ...], outputs: int) -> Callable[..., Any]:
    parameters = [
        parameter.replace(annotation=Tensor | None, default=None) if name in _AS_TENSORS else parameter
        for name, parameter in inspect.signature(first).parameters.items()
        if name not in ("core", *without)
    ]
    signature = inspect.Signature(parameters, return_annotation=tuple[(Tensor,) * outputs])  # type: ignore[misc]

    def op(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        given = {name: value for name, value in signature.bind(*args, **kwargs).arguments.items() if value is not None}
        given |= {name: given[name].tolist() for name in _AS_TENSORS if name in given}
        results = getattr(torch.ops.npu, first.__name__)(**given)[:outputs]
        return tuple(y if isinstance(y, Tensor) else torch.tensor(y, device="cpu") for y in results)

    op.__signature__ = signature  # type: ignore[attr-defined]
    return op


V3_OPS = {
    "npu_fusion_attention_v3": _v3(attention.npu_fusion_attention, ("dropout_mask", "seed", "offset"), outputs=6),
    "npu_fusion_attention_grad_v3": _v3(attention.npu_fusion_attention_grad, ("numels",), outputs=5),
}
