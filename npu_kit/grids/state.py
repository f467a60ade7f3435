"""Save and restore the global state that a case can change in its process."""

import builtins
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import psutil
import torch

# Attributes of torch. Those that a version or a device lacks are left out. The general come before the particular.
_ATTRIBUTES = """
    backends.cuda.matmul.allow_tf32 backends.cudnn.allow_tf32
    backends.fp32_precision backends.cudnn.fp32_precision backends.mkldnn.fp32_precision
    backends.cuda.matmul.fp32_precision backends.cudnn.conv.fp32_precision backends.cudnn.rnn.fp32_precision
    backends.mkldnn.matmul.fp32_precision backends.mkldnn.conv.fp32_precision backends.mkldnn.rnn.fp32_precision
    backends.cuda.matmul.allow_fp16_reduced_precision_reduction backends.cuda.matmul.allow_fp16_accumulation
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    backends.cudnn.enabled backends.cudnn.benchmark backends.cudnn.deterministic
    backends.mkldnn.enabled backends.mkldnn.deterministic npu.matmul.allow_hf32 npu.conv.allow_hf32
"""
_ATTENTION_KERNELS = ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
_SUBNORMAL = sys.float_info.min / 2

State = dict[str, Any]
Switch = tuple[Callable[[], Any], Callable[[Any], object] | None]  # read, and write if it can be written


def _attribute(path: str) -> Switch:
    owner, _, name = path.rpartition(".")
    return partial(attrgetter(path), torch), lambda value: setattr(attrgetter(owner)(torch), name, value)


def _mapping(mapping: MutableMapping[Any, Any], read: Callable[[], dict[Any, Any]]) -> Switch:
    def write(wanted: dict[Any, Any]) -> None:
        for key in read().keys() - wanted.keys():
            del mapping[key]
        mapping.update(wanted)

    return read, write


def _switches() -> dict[str, Switch]:
    cuda, names = torch.backends.cuda, vars(builtins)
    switches: dict[str, Switch] = {
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "default device": (torch.get_default_device, None),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
        "inference mode": (torch.is_inference_mode_enabled, None),
        "anomaly mode": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "torch modes": (lambda: (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()), None),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "flush subnormals": (lambda: sys.float_info.min != _SUBNORMAL * 2, torch.set_flush_denormal),
        "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        **{path: _attribute(path) for path in _ATTRIBUTES.split()},
        **{k: (getattr(cuda, f"{k}_enabled"), getattr(cuda, f"enable_{k}")) for k in _ATTENTION_KERNELS},
        "narrow attention": (cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp),
        **{
            f"autocast {kind}": (partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind))
            for kind in ("cpu", "cuda", "xpu", "mps", "privateuseone")
        },
        "numpy errors": (np.geterr, lambda wanted: np.seterr(**wanted)),
        "warnings": (lambda: list(warnings.filters), partial(setattr, warnings, "filters")),
        "directory": (os.getcwd, os.chdir),
        "environment": _mapping(os.environb, os.environb._data.copy),  # type: ignore[attr-defined]
        "builtins": _mapping(names, lambda: {name: value for name, value in names.items() if name[0] != "_"}),
    }
    if matplotlib := sys.modules.get("matplotlib"):
        style = matplotlib.rcParams  # read as a plain dict, since its own lookup would choose a backend
        switches["plot style"] = (lambda: dict(dict.items(style)), partial(dict.update, style))
    return switches


class Switches:
    """The global settings of torch, NumPy and Python that can be read in this process."""

    def __init__(self) -> None:
        self._switches = {name: s for name, s in _switches().items() if _read(s) is not _UNREADABLE}

    def read(self) -> State:
        return {name: _read(switch) for name, switch in self._switches.items()}

    def restore(self, wanted: State) -> bool:
        """Set the switches to `wanted`. Return False if the process cannot be brought to that state."""
        if self.read() == wanted:
            return True
        for name, switch in self._switches.items():
            if switch[1] and _read(switch) != wanted[name]:
                with suppress(Exception):  # what it leaves undone shows below
                    switch[1](wanted[name].copy() if isinstance(wanted[name], list) else wanted[name])
        return self.read() == wanted


_UNREADABLE = object()


def _read(switch: Switch) -> Any:
    try:
        return switch[0]()
    except Exception:  # torch refuses to read a switch in the old style after it was set in the new
        return _UNREADABLE


@contextmanager
def restoring_switches() -> Iterator[None]:
    """Restore the global settings after the block, in which a user's module may set them as it is imported."""
    switches = Switches()
    before = switches.read()
    try:
        yield
    finally:
        switches.restore(before)


@contextmanager
def leaving_no_process() -> Iterator[None]:
    """Kill the processes that the block started and left running.

    A user's module may start one as it is imported, and Python would wait for it before it exits.
    """
    before = set(psutil.Process().children(recursive=True))
    try:
        yield
    finally:
        for process in set(psutil.Process().children(recursive=True)) - before:
            with suppress(psutil.Error):
                process.kill()


def seed_everything(seed: int, device: torch.device) -> None:
    """Seed the global generators, for kernels that draw random numbers. A case's inputs do not come from these."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed % 2**63)  # far quicker
