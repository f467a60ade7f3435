"""`sweep` tries every bit pattern."""

import audit_kernels as kernels
import pytest
import torch
import torch.nn.functional as F

import npu_kit as nk
from npu_kit.cases.case import Case
from npu_kit.hunt import sweeping


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_input_is_tried_in_both_passes(dtype):
    seen = []

    def records(x):
        seen.append(x.detach().view(torch.int16).unique().numel())
        return F.gelu(x)

    found = nk.sweep("gelu", kernel=records, dtype=dtype, device="cpu")
    assert (found.verdict, found.count, found.total, seen) == ("pass", 65536, 65536, [65536])
    assert set(found.results[0].figures) == {"y", "grad x"}


def test_one_wrong_input_fails_and_is_shown():
    found = nk.sweep("gelu", kernel=kernels.bent_at_one_input, device="cpu", backward=False)
    assert (found.verdict, found.failed) == ("fail", 1)
    assert found.results[-1].worst(1)[0]["inputs"]["x"] == 1.2998046875
    assert found.plot().axes


def test_the_chunks_of_a_long_sweep_share_no_pattern():
    """The patterns are multiples of an odd number modulo 2^32, so 2^32 of them are all there are."""
    case, cpu = Case.parse("relu"), torch.device("cpu")
    chunks = [sweeping._inputs(case, start, 2**16, cpu).view(torch.int32) for start in (0, 2**16, 2**32 - 2**16)]
    assert torch.cat(chunks, 1).unique().numel() == 3 * 2**16
    assert (chunks[0][0, 1] - chunks[0][0, 0]) % 2 == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_a_rare_float32_fault_is_found_while_streaming(threads):
    with sweeping.torch_threads(threads):
        early, found = (
            nk.sweep("relu", kernel=kernels.wrong_in_one_binade, dtype="float32", device="cpu", limit=limit)
            for limit in (1, 2**24)
        )
    assert (early.verdict, early.count, found.verdict) == ("pass", 65536, "fail")
    assert 3.0001 < found.results[-1].worst(1)[0]["inputs"]["x"] < 3.002


@pytest.mark.parametrize(
    ("op", "dtype", "device", "backward", "verdict"),
    [
        ("gelu", "float32", "cpu", False, "pass"),
        ("tanh", "float32", "cpu", True, "pass"),
        ("glu", "float16", "cpu", False, "pass"),
        ("glu", "float16", "emu", True, "pass"),
        ("gelu", "float32", "emu:a2", False, "known"),
    ],
)
def test_a_long_sweep_streams(op, dtype, device, backward, verdict):
    found = nk.sweep(op, dtype=dtype, device=device, backward=backward, limit=2**19)
    assert (found.verdict, found.total) == (verdict, 2**32) and 2**19 <= found.count < 2**20
    assert ("emulated" in str(found)) == device.startswith("emu")


@pytest.mark.parametrize(
    ("op", "keywords", "words"),
    [
        ("softmax", {}, "element by element"),
        ("gru", {}, "element by element"),
        ("glu", {"dtype": "float32"}, "2\\^64"),
        ("relu", {"shape": 4}, "takes no shape"),
        ("relu", {"limit": 0}, "at least 1"),
    ],
)
def test_what_cannot_be_swept_is_refused(op, keywords, words):
    with pytest.raises(nk.BadInput, match=words):
        nk.sweep(op, device="cpu", **keywords)


@pytest.mark.slow
def test_the_command(cli):
    assert cli("sweep", "gelu", "--device", "emu")[0] == 0
    assert cli("sweep", "gelu", "--device", "emu", "--strict")[0] == 1
    assert cli("sweep", "gelu", "--device", "emu", "--strict", "--set", "approximate=tanh")[0] == 0


def test_a_range_of_values_is_not_taken_for_a_size():
    found = nk.sweep("silu", kernel=lambda x: x * x.exp() / (1 + x.exp()), dtype="float16", device="cpu")
    assert found.verdict == "fail" and "size" not in found.cause
