"""Tell whether an accelerator's operator computes the right numbers."""

from importlib import import_module
from typing import Any

from npu_kit.audit.hunting import Audit, audit  # the function takes the package's name
from npu_kit.audit.sweeping import Sweep, sweep
from npu_kit.checking import check, judge
from npu_kit.errors import BadInput
from npu_kit.result import Result, Verdict

_ON_FIRST_USE = {  # these need libraries that are slow to import
    "define_op": "ops.own",
    "explore": "report.explorer",
    "load_results": "report.records",
    "reopen": "watching",
    "vary": "report.vary",
    "watch": "watching",
}
__all__ = ["Audit", "BadInput", "Result", "Sweep", "Verdict", "audit", "check", "judge", "sweep"]
__all__ += _ON_FIRST_USE


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'npu_kit' has no attribute {name!r}")
    return getattr(import_module(f"npu_kit.{_ON_FIRST_USE[name]}"), name)
