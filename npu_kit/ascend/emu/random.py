"""The device's random stream, which is apart from the CPU's as on a real card."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

GENERATOR = torch.Generator()
GENERATOR.seed()


@contextmanager
def drawing_on_device() -> Iterator[None]:
    """CPU kernels draw from the default generator, so it takes on the device's state meanwhile."""
    before = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(before)
