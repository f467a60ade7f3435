"""Tell whether an accelerator's operator computes the right numbers."""

from importlib import import_module
from typing import Any

from npu_kit.errors import import_torch

_PUBLIC = {  # imported on first use, so that the pytest plugin costs an unrelated test run nothing
    "errors": ("BadInput",),
    "cases.defining": ("define_op",),
    "judging.result": ("Result", "Verdict"),
    "judging.checking": ("check", "judge"),
    "judging.verifying": ("assert_correct", "verify"),
    "hunt.hunting": ("Audit", "audit"),
    "hunt.sweeping": ("Sweep", "sweep"),
    "runs.records": ("load_results",),
    "capture.saved": ("reopen",),
    "capture.live.session": ("watch",),
    "capture.drift.attribution": ("Drift", "drift"),
    "capture.porting.comparing": ("compare",),
    "capture.porting.points": ("Comparison",),
    "capture.porting.recordings": ("record",),
    "capture.live.registrations": ("register",),
    "report.explorer": ("explore",),
    "report.plots": ("plot_results",),
    "report.vary": ("vary",),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("ops", "report", "rules", "zoo"):
        return import_module(f"npu_kit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'npu_kit' has no attribute {name!r}")
    import_torch()
    return getattr(import_module(f"npu_kit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
