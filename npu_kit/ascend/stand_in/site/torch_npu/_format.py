"""Storage formats, with torch_npu's rules for which one a cast really gives."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend import formats
from npu_kit.ascend.emu.core import expect
from npu_kit.ascend.stand_in.state import CHIP, SWITCHES, warn_once
from npu_kit.ascend.stand_in.tensors import NPU, format_of, is_npu, labelled


class Format(IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54


_BASES = (formats.NCHW, formats.NHWC, formats.ND, formats.NCDHW)
_BASE_OF = formats.BASE_OF | dict.fromkeys((27, 32, 33), formats.NCDHW) | dict.fromkeys(range(50, 55), formats.ND)


def get_npu_format(tensor: Tensor) -> Format:
    expect(is_npu(tensor), "a storage format needs an NPU tensor, and this one is on the CPU")
    return Format(format_of(tensor))


def get_storage_size(tensor: Tensor) -> int:
    """Return the size of the storage in elements, padding included."""
    return formats.pack(torch.empty_like(tensor, device="meta"), get_npu_format(tensor)).numel()


def _granted(tensor: Tensor, wanted: int | Tensor) -> int:
    old, wanted = get_npu_format(tensor), get_npu_format(wanted) if isinstance(wanted, Tensor) else int(wanted)
    expect(wanted in (*_BASES, *_BASE_OF), f"unknown format type: {wanted}")
    if wanted in _BASES or wanted == old:
        return wanted
    if not SWITCHES.internal_formats and CHIP.has_aclop:  # the 950's cast does not consult the flag
        warn_once("allow_internal_format is False, so the tensor gets the base format instead.")
        return _BASE_OF[wanted]
    expect(_BASE_OF[wanted] != formats.NCDHW or tensor.dim() not in range(1, 5), f"format {wanted} needs rank 5")
    expect(
        _BASE_OF.get(old, _BASE_OF[wanted]) == _BASE_OF[wanted],
        f"unsupported cast from {old.name} to {Format(wanted).name}",
    )
    if wanted == formats.FRACTAL_NZ and tensor.dim() < 2:
        warn_once("FRACTAL_NZ needs a tensor of rank 2 or more; this one stays ND.")
    return formats.granted(wanted, tensor.dim())


def npu_format_cast(
    tensor: Tensor, acl_format: int | Tensor, customize_dtype: Any = None, input_dtype: Any = None
) -> Tensor:
    """Cast a tensor to a storage format. Between base formats, the tensor itself gets the new label."""
    old, new = get_npu_format(tensor), _granted(tensor, acl_format)
    return labelled(tensor if old == new or (old in _BASES and new in _BASES) else tensor.clone(), new)


def npu_format_cast_(
    tensor: Tensor, acl_format: int | Tensor, customize_dtype: Any = None, input_dtype: Any = None
) -> Tensor:
    return labelled(tensor, _granted(tensor, acl_format))


def empty_with_format(
    size: Sequence[int], *, acl_format: int = formats.ND, device: Any = NPU, **options: Any
) -> Tensor:
    return npu_format_cast_(torch.empty(size, device=device, **options), acl_format)
