"""Which calls are repeats of each other, and which of them are judged."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_kit.capture.findings import Finding
from npu_kit.capture.places import Place
from npu_kit.judging.result import Verdict

FORMS_PER_PLACE = 32  # further shapes at one place count as repeats of each other
MAX_GROUPS = 20_000  # further places count as repeats of each other, for each function
SMALL = 2**14  # elements in a call's arguments
BACKWARD_TRIES = 3


def form_of(value: Any) -> Any:
    """All of an argument that may choose a kernel: everything but a tensor's values."""
    if isinstance(value, Tensor):
        device = value.device
        storage_format = sys.modules["torch_npu"].get_npu_format(value) if _has_formats(device) else None
        return value.shape, value.dtype, device, value.is_contiguous(), storage_format
    if isinstance(value, list | tuple):
        return tuple(map(form_of, value))
    return value if isinstance(value, int | float | str | torch.dtype | None) else type(value)


def _has_formats(device: torch.device) -> bool:
    return device.type == "npu" and "torch_npu" in sys.modules


@dataclass(eq=False)
class Group:
    """Calls of one function, at one place, with one form."""

    name: str
    finding: Finding
    is_small: bool
    not_covered: str | None = None  # why its last sample could not be judged
    backward_tries: int = BACKWARD_TRIES  # left; 0 once a backward pass was judged

    def is_due(self, every: int | None) -> bool:
        """Whether the call that was just counted is a sample."""
        count = self.finding.calls
        if every:
            return (count - 1) % every == 0
        if self.finding.judged and self.finding.result.verdict is Verdict.FAIL:  # a repeat could not make it worse
            return False
        return count == 3 or count & (count - 1) == 0 if self.is_small else str(count).rstrip("0") == "1"


class Groups:
    def __init__(self) -> None:
        self._places: dict[Hashable, dict[Hashable, Group]] = {}
        self.all: list[Group] = []

    def find(self, name: str, key: Hashable, form: Hashable, size: int, place: Callable[[], Place]) -> Group:
        is_full = len(self.all) >= MAX_GROUPS
        forms = self._places.setdefault(name if is_full and (name, key) not in self._places else (name, key), {})
        if form not in forms and (is_full or len(forms) >= FORMS_PER_PLACE):
            form = None
        if form not in forms:
            forms[form] = Group(name, Finding(place()), is_small=size <= SMALL and form is not None)
            self.all.append(forms[form])
        return forms[form]
