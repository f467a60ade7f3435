"""The calls that an Ascend kernel is documented to take. A fused op's limits are in its record."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.chips import Chip
from npu_kit.cases.case import Case
from npu_kit.core.records import Call
from npu_kit.dtypes import DTYPES, dtype_name

NO_BFLOAT16 = (torch.float16, torch.float32)
HALVES = (torch.float16, torch.bfloat16)
A2 = ("a2", "a3")  # an A3 is taken to run the A2's kernels
Rules = list[tuple[object, str]]  # for each rule: whether the call breaks it, and the words that say so


@dataclass(frozen=True)
class Limits:
    """What a kernel takes. `dtypes`, `ranks`, `takes_empty` and `takes_strided` are about its first input.

    `rules` covers the rest. It gets the op's inputs and options, and the keywords `chip`, `jit_compile` and `backward`.
    """

    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32)
    ranks: range = range(17)
    families: tuple[str, ...] = ()  # empty: any
    aclop: bool = False
    takes_empty: bool = True
    takes_strided: bool = True
    one_dtype: bool = False
    rules: Callable[..., Rules] = lambda *inputs, **options: []

    def missing(self, chip: Chip, dtype: torch.dtype) -> str | None:
        """Return why this chip has no such kernel for `dtype`, or None if it has one."""
        if self.aclop and not chip.has_aclop:
            return f"is an aclop kernel, and the {chip.family} has none"
        if self.families and chip.family not in (*self.families, "unknown"):
            return f"is listed for {', '.join(self.families)}, not for the {chip.family}"
        if dtype not in self.dtypes:
            return f"takes {' or '.join(map(dtype_name, self.dtypes))}, not {dtype_name(dtype)}"
        return None

    def broken(self, case: Case, call: Call, chip: Chip, jit_compile: bool) -> str | None:
        """Return the first limit that the call breaks, in words, or None if it breaks none."""
        x = call.inputs[0]
        if reason := self.missing(chip, x.dtype if x.dtype in DTYPES.values() else call.dtype):
            return reason
        if x.dim() not in self.ranks:
            ranks = " to ".join(map(str, sorted({self.ranks[0], self.ranks[-1]})))
            return f"takes rank {ranks}, not {x.dim()}"
        backward = bool(call.grad_outputs)
        is_mixed = any(t.dtype != x.dtype for t in call.inputs if t is not None and t.is_floating_point())
        rules = [
            (not self.takes_empty and not x.numel(), "takes no empty tensor"),
            (not self.takes_strided and (case.is_strided or not x.is_contiguous()), "takes no strided input"),
            (self.one_dtype and is_mixed, "needs all its inputs in one dtype"),
            *self.rules(*call.inputs, **call.options, chip=chip, jit_compile=jit_compile, backward=backward),
        ]
        return next((reason for is_broken, reason in rules if is_broken), None)


def any_element(is_excluded: Callable[[Tensor], Tensor], *tensors: Tensor | None) -> bool:
    """Return whether any element of the tensors is excluded. Absent tensors and meta tensors have no elements."""
    return any(is_excluded(x).any() for x in tensors if x is not None and not x.is_meta)


def _lstm_cell_rules(*inputs: Any, **_: Any) -> Rules:
    b_ih, b_hh = inputs[5:]
    return [
        (b_ih is None and b_hh is not None, "silently ignores b_hh when there is no b_ih"),
        (b_ih is not None and b_hh is None, "cannot take b_ih without b_hh"),
    ]


TORCH_LIMITS = {  # of the kernels behind torch's own functions, by the catalogue's op
    "glu": Limits(ranks=range(1, 9)),
    "lstm_cell": Limits(NO_BFLOAT16, aclop=True, rules=_lstm_cell_rules),
    "gru": Limits(aclop=True),
    "lstm": Limits(NO_BFLOAT16, aclop=True),
}
