"""Make a case with the shapes, dtypes and ranges of a dumped call whose tensors were not saved."""

import math
from collections.abc import Callable
from typing import Any

import torch
import yaml

from npu_kit.ascend.fused import VARIANTS
from npu_kit.capture.files.dumps import Dump
from npu_kit.cases.case import Case
from npu_kit.dtypes import dtype_name
from npu_kit.errors import BadInput
from npu_kit.ops import CATALOGUE
from npu_kit.reading.reading import NotCovered, Reading, only_if

# An op's sizes, from its inputs.
_SIZES: dict[str, Callable[..., dict[str, Any]]] = {
    "linear": lambda x, weight, bias: {"out_features": len(weight)},
    "matmul": lambda a, b: {
        "columns": b.shape[-1] if b.dim() > 1 else None,
        "b_is": ("vector", "matrix", "batched")[min(b.dim(), 3) - 1],
    },
    "conv2d": lambda x, weight, bias: {"out_channels": len(weight), "kernel_size": tuple(weight.shape[2:])},
    "attention": lambda q, k, v, mask: {
        "kv_heads": k.shape[1],
        "kv_len": k.shape[2],
        "mask": None if mask is None else "random",
    },
    "lstm_cell": lambda x, w_ih, w_hh, *_: {"hidden_size": len(w_hh)},
    **dict.fromkeys(("gru", "lstm"), lambda x, h0, *_: {"hidden_size": h0.shape[2]}),
}


def _range(statistics: dict[str, Any]) -> str | None:
    ends: list[Any] = [statistics.get(f"{end}_except_inf_nan", statistics.get(end)) for end in ("Min", "Max")]
    try:
        low, high = map(float, ends)
    except (TypeError, ValueError):
        return None
    return f"uniform({low!r}, {high!r})" if math.isfinite(high - low) and low <= high else None


def case_like(reading: Reading, result: torch.dtype, dump: Dump, backward: Any, variant: str | None) -> Case:
    """Return a case like the call in `reading`, whose tensors are placeholders from `dump`.

    Raise `NotCovered` if no case has these shapes.
    """
    only_if(reading.op in CATALOGUE, "this mode needs the saved tensors")
    op, inputs = CATALOGUE[reading.op], reading.arranged(result, reading.looks_autocast(result))
    first = inputs[0]
    assert first is not None
    given = dict(zip(op.names(op.settings(reading.options)), zip(reading.operands, inputs, strict=True), strict=False))
    try:
        sizes = _SIZES.get(op.name, lambda *_: {})(*inputs)
        keywords = {"dtype": dtype_name(first.dtype), "shape": first.shape, **reading.options, **sizes}
        drawn = [spec for spec in Case.parse(op, **keywords).inputs if spec.role != "given"]
        values, absent, weight_dtype = {}, [], None
        for spec in drawn:
            operand, x = given.get(spec.name, (None, None))
            if operand is None or x is None:
                absent.append(spec.name)
                continue
            only_if(tuple(x.shape) == spec.shape, f"no case has a {spec.name} of that shape")
            values[spec.name] = _range(dump.statistics[id(operand.tensor)])
            weight_dtype = weight_dtype or (dtype_name(x.dtype) if x.dtype != first.dtype else None)
        arriving = next(filter(None, backward.get("input") or ()), None) if backward else None
        values["grad"] = _range(arriving) if isinstance(arriving, dict) else None
        return Case.parse(
            op,
            **keywords,
            values={name: text for name, text in values.items() if text} or None,
            absent=absent,
            weight_dtype=weight_dtype,
            backward=backward is not None,
            variant=variant if variant in VARIANTS else None,
        )
    except BadInput as error:
        raise NotCovered(str(error).removeprefix(f"{op.name}: ").rstrip(".")) from None


def grid_of(cases: list[Case]) -> str:
    """Return the text of a grid file that holds these cases."""
    grid = {"grids": [case.keywords(brief=True) for case in cases]}
    return yaml.safe_dump(grid, default_flow_style=None, sort_keys=False)
