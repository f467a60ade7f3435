"""The ways in which a call of torch_npu names a dtype."""

from typing import Any

import torch

from npu_kit.dtypes import dtype_name

# torch_npu's own constants, by their names there.
CODES = {"float32": 256, "float16": 257, "int8": 258, "int32": 259, "uint8": 260, "bfloat16": 283, "int4": 285}
CODES |= {"hifloat8": 290, "float8_e5m2": 291, "float8_e4m3fn": 292, "float8_e8m0fnu": 293}
CODES |= {"float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297}
# A schema takes a dtype as an int, so one of torch's arrives as its number.
_NAMES = {0: "uint8", 1: "int8", 3: "int32", 5: "float16", 6: "float32", 15: "bfloat16", 16: "quint4x2"}
_NAMES |= {23: "float8_e5m2", 24: "float8_e4m3fn", 44: "float8_e8m0fnu"} | {code: name for name, code in CODES.items()}
FLOAT8 = {"float8_e5m2": "e5m2", "float8_e4m3fn": "e4m3"}  # with their keys in `FORMATS`


def named(given: Any, default: Any = None) -> str:
    """Return the name of a dtype that is given as torch's, as its number or as torch_npu's code. None is `default`."""
    given = default if given is None else given
    return dtype_name(given) if isinstance(given, torch.dtype) else _NAMES.get(given, f"the dtype {given}")
