"""Group the calls that repeat each other, and choose which of them are judged."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from npu_kit.capture.findings import Finding
from npu_kit.capture.places import Site
from npu_kit.judging.result import Verdict

FORMS_PER_PLACE = 32  # further shapes at one place count as repeats of each other
MAX_GROUPS = 50_000  # further places count as repeats of each other, for each function
SMALL = 2**14  # elements in a call's arguments
BACKWARD_TRIES = 3
BLIND_TRIES = 8


def form_of(value: Any, *, with_floats: bool = True) -> Any:
    """Return a key made of all that may choose a kernel in an argument, such as its shape and dtype.

    Without `with_floats`, a float's value is left out, since an optimizer passes another in every step.
    """
    if isinstance(value, Tensor):
        device = value.device
        storage_format = sys.modules["torch_npu"].get_npu_format(value) if _has_formats(device) else None
        return value.shape, value.dtype, device, value.is_contiguous(), storage_format
    if isinstance(value, list | tuple):
        return tuple([form_of(item, with_floats=with_floats) for item in value])
    is_told_apart = isinstance(value, (int, str, torch.dtype)) or (with_floats and isinstance(value, float))
    return value if is_told_apart else type(value)


def _has_formats(device: torch.device) -> bool:
    return "torch_npu" in sys.modules and device.type == "npu"


@dataclass(eq=False)
class Group:
    """Calls of one function, at one place, with one form."""

    name: str
    finding: Finding
    is_small: bool
    is_custom: bool = False  # a user's kernel, a vendor's fused op, or one outside torch
    not_covered: str | None = None  # why its last sample could not be judged
    backward_tries: int = BACKWARD_TRIES  # left; 0 once a backward pass was judged
    was_blind: bool = False  # to that sample's values. Others may do better
    has_backward: bool = False  # one was judged
    blind_to: str | None = None  # gradients that were left out of it
    forward_calls: int = 0  # the ATen calls that it stands for
    backward_calls: int = 0

    def is_due(self, every: int | None) -> bool:
        """Return whether the call that was just counted is to be judged."""
        count = self.finding.calls
        if every:
            return (count - 1) % every == 0
        if self.finding.judged and self.finding.result.verdict is Verdict.FAIL:  # a repeat could not make it worse
            return False
        if not self.finding.judged and self.was_blind and count <= BLIND_TRIES:  # zeros, or a loss scaler's overflow
            return True
        return count == 3 or count & (count - 1) == 0 if self.is_small else str(count).rstrip("0") == "1"


class Groups:
    def __init__(self) -> None:
        self._places: dict[Hashable, dict[Hashable, Group]] = {}
        self.all: list[Group] = []

    def count(self, name: str, site: Site, node: str | None, form: Hashable, *, is_small: bool = False) -> Group:
        """Count a call, and return its group."""
        key, is_full = (name, site, node), len(self.all) >= MAX_GROUPS
        forms = self._places.setdefault(name if is_full and key not in self._places else key, {})
        if (group := forms.get(form)) is None:
            form = None if is_full or len(forms) >= FORMS_PER_PLACE else form
            if (group := forms.get(form)) is None:
                finding = Finding(replace(site.place, node=node))
                group = forms[form] = Group(name, finding, is_small=is_small and form is not None)
                self.all.append(group)
        group.finding.calls += 1
        return group
