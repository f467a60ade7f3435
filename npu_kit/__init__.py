"""Tell whether an accelerator's operator computes the right numbers."""

from npu_kit.checking import check, judge
from npu_kit.errors import BadInput
from npu_kit.result import Result, Verdict

__all__ = ["BadInput", "Result", "Verdict", "check", "judge"]
