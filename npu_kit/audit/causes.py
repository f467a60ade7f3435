"""Say why a kernel fails."""

from npu_kit.result import Evidence


def explain(failures: list[Evidence]) -> str:
    worst = failures[0].assessment.failing[0]
    return f"{worst.failed} of {worst.count} elements of {worst.name} are outside the budget."
