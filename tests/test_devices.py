"""Choosing a device, and the emulator."""

import itertools
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import npu_kit as nk
from npu_kit.ascend import formats
from npu_kit.ascend.chips import CHIPS, chip_of
from npu_kit.ascend.emu import attention, core
from npu_kit.ascend.emu.kernels import KERNELS
from npu_kit.ascend.fused import variants_of
from npu_kit.backends import available_devices, find_backend
from npu_kit.devices.torch_kernels import TORCH_KERNELS

A2 = core.Core.default(CHIPS["a2"])
no_accelerator = pytest.mark.skipif(available_devices()[0] != "cpu", reason="this machine has an accelerator")


@no_accelerator
def test_auto_falls_back_to_the_emulator_and_says_so():
    result = nk.check("relu")
    assert (result.environment["device"], result.environment["emulated"]) == ("emu:a2", True)
    assert "auto chose emu:a2" in str(result)


@no_accelerator
@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("npu", "torch_npu is not installed"),
        ("cuda:1", "no device cuda:1"),
        ("emu:a9", "Unknown emulated chip 'a9'"),
        ("npux", "Did you mean 'npu'"),
        ("npu:-1", "Unknown device"),
    ],
)
def test_a_named_device_is_never_replaced(name, complaint):
    with pytest.raises(nk.BadInput, match=complaint):
        find_backend(name)


def test_every_listed_device_can_be_found_in_any_case():
    assert [find_backend(f" {name.upper()}").name for name in available_devices()] == available_devices()


def test_chips_are_told_by_their_code():
    families = [chip_of(code).family for code in (104, 205, 220, 225, 243, 256, 260, 999)]
    assert families == ["910a", "310p", "a2", "a2", "310b", "a3", "950", "unknown"]


@pytest.mark.slow
@pytest.mark.parametrize("op", TORCH_KERNELS)
def test_every_kernel_is_sound_on_every_chip(op):
    """Forward and backward. The a2's float32 and bfloat16 are also run through the stand-in."""
    cases = [("a2", "float16"), ("910a", "float32"), ("910a", "float16"), ("950", "float32"), ("950", "bfloat16")]
    for variant, (chip, dtype) in itertools.product(variants_of(op), cases):
        result = nk.check(op, device=f"emu:{chip}", dtype=dtype, variant=variant)
        assert result.passed or (result.verdict == "unsupported" and chip != "a2"), str(result)
        has_gradients = any(figures.is_gradient for figures in result.figures.values())
        assert has_gradients == (result.passed and op != "dynamic_quant" and variant != "npu_add_rms_norm")


@pytest.mark.parametrize(
    ("op", "case", "issue"),
    [
        ("gelu", {}, "ascend-gelu-is-tanh"),
        ("gelu", {"values": "uniform(0.1, 0.2)", "backward": False}, "ascend-gelu-is-tanh"),
        ("geglu", {"approximate": "none"}, "ascend-gelu-is-tanh"),
        ("gelu", {"approximate": "tanh"}, None),
        ("gelu", {"variant": "fused"}, None),
        ("gelu", {"device": "emu:950"}, None),
        ("exp", {"device": "emu:910a", "dtype": "float16", "values": "uniform(0, 12)"}, "ascend-saturates"),
        ("exp", {"dtype": "float16", "values": "uniform(0, 12)"}, None),
        ("matmul", {"device": "emu:910a"}, "ascend-float16-operands"),
        ("gru", {"device": "emu:910a"}, "ascend-float16-operands-chained"),
    ],
)
def test_documented_deviations_are_known(op, case, issue):
    result = nk.check(op, **{"device": "emu", "backward": False, **case})
    assert (result.verdict, result.known) == (("known", [issue]) if issue else ("pass", []))
    assert not issue or "Remedy" in result.cause


def test_a_users_kernel_gets_no_excuse_from_the_device():
    assert (
        nk.check("gelu", device="emu", kernel=lambda x: torch.nn.functional.gelu(x, approximate="tanh")).verdict
        == "fail"
    )


@pytest.mark.parametrize(
    ("op", "case", "reason"),
    [
        ("relu", {"device": "emu:910a", "dtype": "bfloat16"}, "no bfloat16"),
        ("relu", {"variant": "npu_relu"}, "no variant"),
        ("relu", {"format": 3, "shape": (2,) * 5}, "at most 4 axes"),
        ("relu", {"format": 29, "device": "emu:950"}, "aclop"),
        ("glu", {"variant": "torch", "shape": (2,) * 9}, "rank 1 to 8"),
        ("lstm_cell", {"dtype": "bfloat16"}, "not bfloat16"),
        ("lstm_cell", {"device": "emu:950"}, "aclop"),
        ("lstm_cell", {"variant": "torch", "absent": "b_ih"}, "ignores b_hh"),
        ("swiglu", {"shape": (0, 4)}, "empty"),
        ("linear", {"shape": (2, 3, 4)}, "rank 2, not 3"),
        ("rms_norm", {"shape": (8,)}, "rank 2 to 8"),
        ("add_rms_norm", {"weight_dtype": "float32"}, "one dtype"),
        ("dynamic_quant", {"dtype": "float32"}, "not float32"),
        ("rotary", {"shape": (1, 1, 2, 896)}, "below 896"),
        ("rotary", {"shape": (1000, 1, 2, 2)}, "fewer than 1000"),
        ("rotary", {"shape": (40, 25, 2, 2), "mode": "interleave"}, "batch × heads"),
        ("attention", {"shape": (1, 1, 2, 769)}, "at most 768"),
        ("attention", {"shape": (1, 257, 2, 2)}, "256 query heads"),
    ],
)
def test_a_case_outside_a_kernels_limits_is_unsupported(op, case, reason):
    variant = "fused" if len(variants_of(op)) > 1 else None
    result = nk.check(op, **{"device": "emu", "dtype": "float16", "variant": variant, **case})
    assert result.verdict == "unsupported"
    assert reason in result.cause


@pytest.mark.parametrize(
    ("table", "mode", "verdict"),
    [((1000, 2, 1), "half", "pass"), ((1000, 1, 1), "interleave", "pass"), ((1000, 2, 1), "interleave", "unsupported")],
)
def test_rotary_takes_a_long_sequence_on_any_axis(table, mode, verdict):
    inputs = [torch.ones(*shape, 2) for shape in ((1000, 2, 3), table, table)]
    assert nk.check("rotary", inputs=inputs, device="emu", variant="fused", mode=mode).verdict == verdict


@pytest.mark.parametrize("form", ["inplace", "out", "aliased"])
def test_every_form_is_written_in_place(form):
    assert nk.check("silu", device="emu", dtype="float16", form=form).verdict == "pass"


def test_conv_uses_hf32_by_default():
    assert nk.check("conv2d", device="emu", hf32=False).verdict == "fail"
    assert nk.check("matmul", device="emu", hf32=False).verdict == "pass"


@pytest.mark.parametrize(("family", "bits"), [("a2", 11), ("950", 10)])
def test_hf32_rounds_ties_away_from_zero(family, bits):
    unit = 2.0**-bits
    x = torch.tensor([1 + unit / 2, -1 - unit / 2, 1 + unit / 4, math.inf])
    assert core.Core.default(CHIPS[family]).operand(x, "hf32").tolist() == [1 + unit, -1 - unit, 1, math.inf]


def test_glu_rounds_its_sigmoid_in_float16_only():
    reached = [nk.check("glu", device="emu", dtype=dtype).reached["forward"] for dtype in ("float16", "bfloat16")]
    assert reached == ["stepwise", "fused"]


def test_the_950_reads_a_subnormal_as_zero_in_log():
    x = torch.tensor([1e-40])
    assert KERNELS["log"](core.Core.default(CHIPS["950"]), x).item() == -math.inf
    assert nk.check("log", device="emu:950", values="cycle(1e-40, -1e-40, -0, 2)").verdict == "pass"
    assert KERNELS["log"](A2, x).item() == pytest.approx(math.log(1e-40))


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("glu", {"shape": (6, 10, 30000), "dim": 1, "backward": False}),
        ("layer_norm", {"shape": (3, 200, 257)}),
        ("sum", {"shape": (300, 500), "dim": 0}),
        ("rotary", {"shape": (3, 5, 150, 64)}),
    ],
)
def test_a_case_of_several_tiles(op, case):
    assert math.prod(case["shape"]) > core.TILE
    assert nk.check(op, device="emu", dtype="float16", **case).verdict == "pass"


@pytest.mark.parametrize("scores", [100, 1000, 3000])
def test_attention_in_tiles_of_queries_members_and_groups(monkeypatch, scores):
    monkeypatch.setattr(attention, "_SCORES", scores)
    case = {"shape": (2, 6, 20, 8), "kv_heads": 3, "kv_len": 33, "mask": "empty_rows", "is_causal": True}
    assert nk.check("attention", device="emu", **case).verdict == "pass"


@given(st.lists(st.integers(0, 6), max_size=4), st.integers(1, 40), st.data())
def test_tiles_cover_each_element_once(shape, size, data):
    whole = [axis for axis in range(len(shape)) if data.draw(st.booleans())]
    visits = torch.zeros(shape)
    for box in core.tiles(shape, whole, size):
        visits[box] += 1
        assert visits[box].numel() <= max(size, math.prod(shape[axis] for axis in whole))
    assert (visits == 1).all()


@given(st.lists(st.integers(0, 20), min_size=1, max_size=4), st.sampled_from([0, 2, 3, 4, 29]))
def test_a_format_keeps_the_values_and_pads_with_zeros(shape, wanted):
    x, granted = torch.arange(1.0, math.prod(shape) + 1).view(shape), formats.granted(wanted, len(shape))
    storage = formats.pack(x, granted)
    assert torch.equal(formats.unpack(storage, granted, shape), x)
    assert storage.count_nonzero() == x.numel()


def test_elements_lie_where_the_manual_puts_them():
    x, (n, c, h, w) = torch.randn(18, 35, 17, 19), (17, 33, 16, 18)
    places = {
        3: ((18, 3, 17, 19, 16), (n, c // 16, h, w, c % 16)),
        4: ((3 * 17 * 19, 2, 16, 16), ((c // 16 * 17 + h) * 19 + w, n // 16, n % 16, c % 16)),
        29: ((18, 35, 2, 2, 16, 16), (n, c, w // 16, h // 16, h % 16, w % 16)),
    }
    for storage_format, (shape, index) in places.items():
        storage = formats.pack(x, storage_format)
        assert (storage.shape, storage[index]) == (shape, x[n, c, h, w])


def test_a_format_that_the_rank_cannot_have_is_read_back():
    assert nk.check("relu", device="emu", shape=(7,), format=29).formats == {"x": 2}
    assert nk.check("relu", device="emu", shape=(7, 3), format=29).formats == {"x": 29}


@pytest.mark.parametrize(
    ("op", "keywords", "words"),
    [
        ("rotary", {"values": {"cos": "uniform(0, 2)"}}, "within [-1, 1]"),
        ("rotary", {"shape": (33, 32, 64, 8)}, "batch × heads of 1024"),
        ("attention", {"shape": (0, 2, 4, 16)}, "no empty"),
        ("swiglu", {"layout": "transposed"}, "no strided"),
    ],
)
def test_a_fused_kernel_gets_nothing_that_its_manual_excludes(op, keywords, words):
    result = nk.check(op, device="emu", dtype="float16", variant="fused", **keywords)
    assert result.verdict == "unsupported" and words in result.cause


@pytest.mark.slow
def test_an_audit_counts_what_the_manual_excludes():
    found = nk.audit("swiglu", device="emu", dtype="float16", variant="fused")
    assert found.verdict == "pass" and any(
        "more: Ascend's npu_swiglu takes no strided" in line for line in found.left_out
    )


@pytest.mark.slow
def test_tf32_is_read_for_each_unit_whichever_way_it_was_set():
    script = """
import torch
from npu_kit.devices.base import Backend
gpu = Backend("cuda", torch.device("cuda"))
torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision = "ieee", "tf32"
print([op for op in "relu conv2d convolution gru _cudnn_rnn lstm_cell bmm grouped_matmul".split() if gpu.hf32(op)])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(["gru", "_cudnn_rnn", "lstm_cell", "bmm", "grouped_matmul"])


def test_a_late_bias_is_known_on_an_accelerator_only_for_a_strided_x():
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((2, 8, 64), (32, 64), 32))
    tensors = {"inputs": [x, weight, bias], "outputs": [x @ weight.T + bias], "environment": {"device": "npu:0"}}
    assert nk.judge("linear", **tensors, variant="torch").verdict == "fail"
    assert nk.judge("linear", **tensors, variant="torch", layout="transposed").known == ["torch-linear-adds-bias-late"]
