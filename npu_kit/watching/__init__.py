"""Judge calls that were not made for us: those of a running program, saved ones, and those in an msprobe dump."""

from npu_kit.watching.saved import reopen
from npu_kit.watching.session import watch

__all__ = ["reopen", "watch"]
