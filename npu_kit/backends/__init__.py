"""The devices that kernels run on."""

import re

import torch

from npu_kit.backends.base import Backend
from npu_kit.errors import BadInput, unknown

TORCH_DEVICES = ("cuda", "xpu", "mps", "cpu")


def find_backend(name: str) -> Backend:
    """A device asked for by name is never replaced by another."""
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", name.strip().lower())
    if not match or match[1] not in (*TORCH_DEVICES, "auto"):
        raise unknown("device", name, TORCH_DEVICES)
    if match[1] in ("auto", "cpu"):
        return Backend("cpu", torch.device("cpu"))
    if int(match[2] or 0) >= getattr(torch, match[1]).device_count():
        raise BadInput(f"This machine has no device {match[0]}.")
    return Backend(match[0], torch.device(match[0]))
