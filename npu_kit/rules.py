"""The name by which released notebooks import `npu_kit.judging.rules`."""

from npu_kit.judging.rules import RULES

__all__ = ["RULES"]
