"""A stand-in for torch_npu: a real torch device `npu`, backed by the emulated kernels.

It uses private torch APIs and cannot be undone, so only `npu-kit emulate` and `npu-kit watch --emulate` install it.
"""

import importlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from npu_kit.ascend.chips import EMULATED
from npu_kit.errors import BadInput, unknown

SITE = Path(__file__).with_name("site")  # holds the package `torch_npu`, whose import makes the device
CHIP_VARIABLE = "NPU_KIT_STAND_IN_CHIP"


def install(chip: str = EMULATED[0]) -> None:
    """Make `import torch_npu` give the stand-in, in this process and in those that it starts."""
    family = chip.strip().lower().removeprefix("emu:")
    if family not in EMULATED:
        raise unknown("emulated chip", chip, EMULATED)
    found = find_spec("torch_npu")
    if found and found.origin and SITE not in Path(found.origin).parents:
        raise BadInput(
            f"A real torch_npu is installed ({found.origin}), and the stand-in never shadows it. "
            "Run the script with python, or emulate in an environment without torch_npu."
        )
    if "torch_npu" in sys.modules:
        return
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        raise BadInput(
            f"The stand-in torch_npu needs torch 2.12 or later, and this is {torch.__version__}. "
            "The device `emu` runs the same kernels on any torch."
        )
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise BadInput(f"torch has room for one extra device, and {taken!r} has taken it.")
    sys.path.append(str(SITE))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(SITE)]))
    os.environ[CHIP_VARIABLE] = family
    importlib.import_module("torch_npu")
    # torch_npu's tests draw their data from numpy, and its TestCase seeds all but that.
    np.random.seed(int(os.environ.get("SEED", "666")))
