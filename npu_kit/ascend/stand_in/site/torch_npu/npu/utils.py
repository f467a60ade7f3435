"""torch.npu.utils"""

from npu_kit.ascend.stand_in.state import CHIP


def is_support_inf_nan() -> bool:
    return not CHIP.saturates
