"""A script that shows a failure to someone who does not have npu_kit."""

from npu_kit.result import Result


def reproducer(result: Result) -> str:
    return result.as_python()
