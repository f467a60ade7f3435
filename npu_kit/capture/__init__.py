"""Judge calls that were not made for us: those of a running program, saved ones, and those in an msprobe dump."""

from npu_kit.capture.saved import reopen
from npu_kit.capture.session import watch

__all__ = ["reopen", "watch"]
