"""The device's random stream, which is apart from the CPU's as on a real card."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

GENERATOR = torch.Generator()
GENERATOR.seed()


@contextmanager
def drawing_on_device() -> Iterator[None]:
    """Give the default generator the device's state for this block, since CPU kernels draw from it."""
    before = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(before)
