"""The name by which released notebooks and grids import `npu_kit_zoo`, as in `npu_kit.zoo.gelu:always_tanh`."""

import sys

import npu_kit_zoo.rates

for name in [name for name in sys.modules if name.partition(".")[0] == "npu_kit_zoo"]:
    sys.modules[name.replace("npu_kit_zoo", __name__)] = sys.modules[name]
del npu_kit_zoo
