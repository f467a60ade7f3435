"""Faults for the tests of watch, planted where a device's kernel would have them: below autograd."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from npu_kit.ops import CATALOGUE


def of_catalogue(found):
    """The findings on the program's own calls of catalogue ops."""
    return [f for f in found.calls if f.op in CATALOGUE and not f.place.node]


class Skewed(TorchDispatchMode):
    """Scales the results of the named aten kernels, or of all that compute, for as long as `when()` holds."""

    def __init__(self, *kernels, factor=1.05, when=lambda: True):
        super().__init__()
        self.kernels, self.factor, self.when = kernels, factor, when

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if (name in self.kernels if self.kernels else not func.is_view) and self.when():
            for y in result if isinstance(result, tuple | list) else [result]:
                if isinstance(y, torch.Tensor) and y.is_floating_point():
                    y.mul_(self.factor)
        return result


def skew_layer(layer, *kernels):
    """The kernels are wrong while this layer runs forward, and only then."""
    forward = layer.forward

    def faulty(*args, **kwargs):
        with Skewed(*kernels):
            return forward(*args, **kwargs)

    layer.forward = faulty
