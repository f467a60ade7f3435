"""Sound and faulty CPU kernels, model-labelled, on which the audit and the other pass rules are measured.

They share no code with the ops' formulas. A grid names one as `npu_kit.zoo.gelu:always_tanh`.
"""

from npu_kit.zoo import (  # noqa: F401  importing a module registers its kernels
    activations,
    adamw,
    attention,
    conv,
    experts,
    gated,
    gelu,
    lstm_cell,
    matmul,
    norms,
    quantised,
    recurrent,
    relu,
    rotary,
    serving,
    softmax,
    sums,
)
from npu_kit.zoo.labels import Specimen, specimens

__all__ = ["Specimen", "specimens"]
