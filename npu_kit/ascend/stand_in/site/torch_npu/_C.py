"""torch_npu has no public way to read the precision mode."""

from npu_kit.ascend.stand_in.state import SWITCHES


def _npu_getOption(name: str) -> bytes | None:
    return b"allow_fp32_to_fp16" if name == "ACL_PRECISION_MODE" and SWITCHES.float16_allowed else None
