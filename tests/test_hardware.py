"""What `npu-kit survey` tests, as tests. They need an NPU; on the stand-in they show only that they run."""

import pytest
import torch

import npu_kit as nk
from npu_kit.backends import available_devices, find_backend
from npu_kit.errors import Unsupported
from npu_kit.ops import CATALOGUE
from npu_kit.survey.assumptions import ASSUMPTIONS, Card
from npu_kit.survey.surveying import kernels_of

pytestmark = [pytest.mark.hardware, pytest.mark.skipif("npu:0" not in available_devices(), reason="needs an NPU")]


@pytest.mark.parametrize("op", CATALOGUE)
def test_kernel_is_sound_or_deviates_as_documented(op):
    for keywords in kernels_of("npu", [op]):
        result = nk.check(**keywords, device="npu")
        emulated = nk.check(**keywords, device="emu", backward=False)
        assert result.verdict in ("pass", "known", "unsupported"), str(result)
        if result.environment["family"] == "a2":
            assert result.verdict == emulated.verdict, f"The emulator says {emulated.verdict}, the device:\n{result}"


@pytest.mark.parametrize("name", ASSUMPTIONS)
def test_assumption(name):
    torch.manual_seed(0)
    try:
        ASSUMPTIONS[name](Card(find_backend("npu").environment()))
    except Unsupported as error:
        pytest.skip(str(error))
