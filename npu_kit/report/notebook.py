from npu_kit.views.notebook import (  # noqa: F401
    case_from,
    cpu_path,
    device_path,
    is_on,
    reference_case_from,
    side_by_side,
    size_of,
    verdict_in_words,
    wrong_kernel,
)
