"""The v3 attention ops, which differ only in taking sequence lengths, seed and offset as tensors, often the CPU's.

They run on the device's tensors, and call the first version.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

_AS_TENSORS = ("actual_seq_qlen", "actual_seq_kvlen", "seed", "offset")


def _v3(first: str, outputs: int, **given: Any) -> tuple[Tensor, ...]:
    given |= {name: given[name].tolist() for name in _AS_TENSORS if name in given}
    results = getattr(torch.ops.npu, first)(**given)[:outputs]
    return tuple(y if isinstance(y, Tensor) else torch.tensor(y, device="cpu") for y in results)


V3_OPS: dict[str, Callable[..., Any]] = {
    "npu_fusion_attention_v3": partial(_v3, "npu_fusion_attention", 6),
    "npu_fusion_attention_grad_v3": partial(_v3, "npu_fusion_attention_grad", 5),
}
