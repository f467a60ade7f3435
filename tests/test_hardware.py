"""What npu_kit assumes of torch_npu and Ascend chips. With a card: `pytest -m hardware`.

Each test is one assumption, taken from source and manuals. Passing on the stand-in shows only that they run.
"""

import math
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import npu_kit as nk
from npu_kit.devices import available_devices, find_backend
from npu_kit.devices.chips import CHIPS
from npu_kit.devices.formats import pack
from npu_kit.devices.limits import LIMITS, variants_of
from npu_kit.devices.torch_kernels import TORCH_KERNELS
from npu_kit.ops import CATALOGUE

pytestmark = [pytest.mark.hardware, pytest.mark.skipif("npu:0" not in available_devices(), reason="needs an NPU")]
DTYPES = ("float32", "float16", "bfloat16")


@pytest.fixture
def torch_npu():
    torch.manual_seed(0)
    return sys.modules["torch_npu"]


@pytest.fixture
def chip():
    return CHIPS[find_backend("npu").environment()["family"]]


def needs(kernel, chip):
    if reason := LIMITS[kernel].missing(chip, torch.float16):
        pytest.skip(f"{kernel} {reason}")


def halves(*shapes):
    return [torch.randn(shape).half().npu() for shape in shapes]


def assert_near(got, want):
    """Loose, since these tests tell one convention from another."""
    torch.testing.assert_close(got.cpu().float(), want.cpu().float(), atol=0.02, rtol=0.02)


# Where torch has no kernel, its variant is the op's own formula.
KERNELS = [(op, variant) for op in CATALOGUE for variant in variants_of(op)[op not in TORCH_KERNELS :]]


@pytest.mark.parametrize(("op", "variant"), KERNELS)
def test_kernel_is_sound_or_deviates_as_documented(op, variant, chip):
    options = {"scores": "sigmoid"} if op == "moe_gating" else {}
    for dtype in DTYPES[:1] if op == "adamw" else DTYPES:  # npu_apply_adam_w rounds its scalars to the dtype
        result = nk.check(op, device="npu", dtype=dtype, variant=variant, **options)
        emulated = nk.check(op, device="emu", dtype=dtype, variant=variant, backward=False, **options)
        assert result.verdict in ("pass", "known", "unsupported"), str(result)
        if chip.family == "a2":
            assert result.verdict == emulated.verdict, f"The emulator says {emulated.verdict}, the device:\n{result}"


def test_the_chip_table_matches_the_runtime(torch_npu, chip):
    assert torch.npu.is_bf16_supported() == chip.bfloat16
    assert torch.npu.utils.is_support_inf_nan() != chip.saturates
    assert torch.npu.is_jit_compile_false() != chip.jit_compile


def test_hf32_is_on_for_conv_and_off_for_matmul(torch_npu):
    assert (torch.npu.conv.allow_hf32, torch.npu.matmul.allow_hf32) == (True, False)


def test_hf32_keeps_as_many_bits_as_the_table_says(torch_npu, chip, monkeypatch):
    monkeypatch.setattr(torch.npu.matmul, "allow_hf32", True)
    probes = torch.diag(1 + 2.0 ** -torch.arange(1.0, 17))
    survives = (probes.npu() @ torch.eye(16).npu()).cpu().diag() == probes.diag()
    assert survives.sum() == (chip.hf32_bits or 10)


def test_overflow_saturates_only_where_the_table_says(chip):
    assert torch.tensor([12.0]).half().npu().exp().item() == (65504 if chip.saturates else math.inf)


def test_torch_gelu_is_the_tanh_form_before_the_950(chip):
    result = nk.check("gelu", device="npu", approximate="none")
    assert result.known == (["ascend-gelu-is-tanh"] if chip.gelu_is_tanh else [])
    assert result.passed


def test_double_gives_float32(torch_npu):
    assert torch.ones(2).npu().double().dtype is torch.float32
    assert torch.ones(2).double().npu().dtype is torch.float64


@pytest.mark.parametrize("storage_format", [3, 4, 29])
def test_a_blocked_format_is_padded_as_the_emulator_pads_it(torch_npu, chip, storage_format):
    if not chip.has_aclop:
        pytest.skip("the chip has no kernels for blocked formats")
    x = torch.randn(3, 17, 5, 7).half()
    try:
        torch.npu.config.allow_internal_format = True
        cast = torch_npu.npu_format_cast(x.npu(), storage_format)
        assert torch_npu.get_npu_format(cast) == storage_format
        assert torch_npu.get_storage_size(cast) == pack(x, storage_format).numel()
        assert torch.equal(cast.cpu(), x)
        assert nk.check("relu", device="npu", shape=x.shape, format=storage_format).formats == {"x": storage_format}
    finally:
        torch.npu.config.allow_internal_format = chip.internal_formats


def test_a_fallback_to_the_cpu_is_announced_on_descriptor_2(torch_npu):
    script = "import torch, torch_npu; torch.special.airy_ai(torch.ones(2).npu()).cpu()"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert "CAUTION: The operator 'aten::special_airy_ai" in printed
    assert "will fall back to run on the CPU" in printed


def test_a_fallback_is_inconclusive_every_time(torch_npu):
    def kernel(x):
        return torch.relu(x) + 0 * torch.special.airy_ai(torch.zeros_like(x))

    for _ in range(2):
        result = nk.check("relu", device="npu", kernel=kernel, backward=False)
        assert result.verdict == "inconclusive"
        assert "special_airy_ai" in result.cause
    assert nk.check("relu", device="npu").verdict == "pass"


def test_swiglu_activates_the_first_half_and_geglu_the_second(torch_npu, chip):
    needs("npu_swiglu", chip)
    (x,) = halves((4, 64))
    a, b = x.cpu().float().chunk(2, -1)
    assert_near(torch_npu.npu_swiglu(x), functional.silu(a) * b)
    assert_near(torch_npu.npu_geglu(x)[0], a * functional.gelu(b))


def test_fusion_attention_hides_what_is_true_and_scales_by_one(torch_npu, chip):
    needs("npu_fusion_attention", chip)
    q, k, v = halves(*[(1, 2, 16, 16)] * 3)
    future = torch.ones(16, 16, dtype=torch.bool).triu(1)
    want = functional.scaled_dot_product_attention(*(x.cpu().float() for x in (q, k, v)), is_causal=True, scale=1)
    assert_near(torch_npu.npu_fusion_attention(q, k, v, 2, "BNSD", atten_mask=future.npu())[0], want)


def test_fusion_attention_ignores_sparse_mode_without_a_mask(torch_npu, chip):
    needs("npu_fusion_attention", chip)
    inputs = (*halves(*[(1, 2, 16, 16)] * 3), 2, "BNSD")
    assert_near(torch_npu.npu_fusion_attention(*inputs, sparse_mode=2)[0], torch_npu.npu_fusion_attention(*inputs)[0])


@pytest.mark.parametrize(
    "case", [{"mask": "empty_rows"}, {"mask": "padding", "is_causal": True}, {"kv_heads": 2, "kv_len": 71}], ids=str
)
def test_fusion_attention_takes_our_masks_and_grouped_heads(chip, case):
    needs("npu_fusion_attention", chip)
    result = nk.check("attention", device="npu", dtype="float16", variant="fused", **case)
    assert result.verdict == "pass", str(result)


def test_lstm_cell_ignores_the_hidden_bias_without_the_input_bias(torch_npu, chip):
    needs("npu_lstm_cell", chip)
    *inputs, b_hh = halves((3, 8), (8, 64), (16, 64), (3, 16), (3, 16), 64)
    assert torch.equal(torch_npu.npu_lstm_cell(*inputs, None, b_hh)[1], torch_npu.npu_lstm_cell(*inputs)[1])
    for absent in ("b_ih", "b_hh"):
        assert nk.check("lstm_cell", device="npu", dtype="float16", absent=absent).verdict == "pass"
