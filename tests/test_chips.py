"""The budget against the arithmetic of real chips. The kernels here are models of that arithmetic, and not cards."""

import math
import os
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import npu_kit as nk
from npu_kit.budget.matrix_unit import MatrixUnit
from npu_kit.devices.base import Backend
from npu_kit.judging.cards import units_on
from npu_kit.survey import probes

CHIPS = {
    "V100": "Tesla V100-SXM2-32GB",
    "A100": "NVIDIA A100-SXM4-80GB",
    "Ada": "NVIDIA L40S",
    "H100": "NVIDIA H100 80GB HBM3",
    "B200": "NVIDIA B200",
}
RECORDINGS = Path(os.environ.get("TENSOR_CORE_RECORDINGS", "none"))  # see CONTRIBUTING.md


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def on(chip):
    return {"device": "cuda:0", "chip": CHIPS.get(chip, chip)}


def product(unit, a, b):
    return unit.add_up(a.detach().double().unsqueeze(-2), b.detach().double().mT.unsqueeze(-3)).float()


def product_on(chip, a, b):
    return product(units_on(on(chip)).half, a, b)


def operands(draw, count, side=8):
    return draw(side, count).half(), draw(count, side).half()


def in_float32(a, b):
    return a.float() @ b.float()


def verdict_on(chip, inputs, y):
    return nk.judge(in_float32, inputs, [y], environment=on(chip)).verdict


def added_exactly(pairs, block, bits):
    """The paper's description of a unit, in rational numbers."""

    def exponent(x):
        return math.frexp(x)[1] - 1 if x else -999

    def cut(x, top, kept):
        return int(x / (grid := Fraction(2) ** (top - kept))) * grid

    total = Fraction(0)
    for first in range(0, len(pairs), block):
        some = pairs[first : first + block]
        top = max(exponent(total), *(exponent(a) + exponent(b) for a, b in some))
        total = sum(cut(term, top, bits) for term in (total, *(Fraction(a * b) for a, b in some)))
        total = cut(total, exponent(total), min(bits, 23))
    return float(total)


halves = st.floats(-64, 64, width=16)


@given(st.lists(st.tuples(halves, halves), min_size=1, max_size=40), st.integers(1, 16), st.sampled_from([13, 23, 25]))
def test_a_unit_adds_as_the_paper_says(pairs, block, bits):
    a, b = torch.tensor(pairs, dtype=torch.float64).T
    assert MatrixUnit(block, bits).add_up(a, b).item() == added_exactly(pairs, block, bits)


@pytest.mark.skipif(not RECORDINGS.is_file(), reason="needs the recordings of NVIDIA's matrix units")
@pytest.mark.parametrize("chip", CHIPS)
def test_results_that_a_card_gave_pass_on_that_card(chip):
    formats = {"float16": torch.float16, "bfloat16": torch.bfloat16}
    formats |= {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
    with np.load(RECORDINGS) as file:
        names = [name for name in formats if f"{chip}-{name}-float32.d" in file]
        for name in names:
            a, b = (torch.from_numpy(file[f"{chip}-{name}.{x}"]).view(formats[name]) for x in "ab")
            c, d = (torch.from_numpy(file[f"{chip}-{name}-float32.{x}"])[:, None, None] for x in "cd")
            inputs = a[:, None], b[..., None], c
            result = nk.judge(lambda a, b, c: c.baddbmm(a.float(), b.float()), inputs, [d], environment=on(chip))
            assert result.verdict == "pass", (name, result.cause)
    assert names


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
@pytest.mark.parametrize("count", [256, 4096, pytest.param(65536, marks=pytest.mark.slow)])
@pytest.mark.parametrize("chip", ["V100", "A100", "H100"])  # the others have the 16-bit unit of one of these
def test_on_each_chip_a_sound_product_passes_and_a_wrong_one_fails(chip, count, draw, without_causes):
    inputs = a, b = operands(draw, count)
    y = product_on(chip, a, b)
    assert verdict_on(chip, inputs, y) == "pass"
    assert nk.judge("matmul", inputs, [y.half()], environment=on(chip)).verdict == "pass"
    narrow = torch.zeros_like(y).bfloat16()
    for left, right in zip(a.split(64, 1), b.split(64), strict=True):
        narrow = (narrow + in_float32(left, right)).bfloat16()
    wrong = [narrow.float(), y * 0.99, y * 1.01]
    wrong += [y - in_float32(a[:, -3:], b[-3:])] * (draw is torch.randn or count <= 4096)
    assert [verdict_on(chip, inputs, each) for each in wrong] == ["fail"] * len(wrong)


@pytest.mark.parametrize("count", [256, 16384])
def test_a_card_blunts_a_product_of_both_signs_at_most_three_times(count):
    inputs = operands(torch.randn, count, 32)
    cpu, card = (nk.judge(in_float32, inputs, [in_float32(*inputs)], environment=e) for e in (None, on("V100")))
    assert cpu.sensitivity <= card.sensitivity <= 3 * cpu.sensitivity


def test_no_second_chance_multiplies_a_units_bias(without_causes):
    inputs = operands(torch.rand, 65536, 16)
    y = in_float32(*inputs) * (1 - 0.17 * 65536 * 2**-23)
    assert [verdict_on("V100", inputs, y * scale) for scale in (1, 0.997)] == ["pass", "fail"]


def test_a_matrix_unit_does_not_excuse_a_result_that_is_too_large(without_causes):
    inputs = operands(torch.rand, 4096)
    mirrored = 2 * in_float32(*inputs) - product_on("V100", *inputs)
    assert verdict_on("V100", inputs, mirrored) == "fail"


@pytest.mark.parametrize("card", [on("A card of next year"), {"device": "npu:0", "family": "a2"}])
def test_on_an_unknown_card_such_a_bias_is_known_and_a_larger_one_fails(card):
    inputs = operands(torch.rand, 4096)
    true, biased = in_float32(*inputs), product_on("V100", *inputs)
    results = [nk.judge(in_float32, inputs, [y], environment=card) for y in (true, biased, true * 0.999)]
    assert [result.verdict for result in results] == ["pass", "known", "fail"]
    assert "npu-kit survey" in results[1].cause


@pytest.mark.parametrize("device", ["cpu", "emu:a2"])
def test_without_a_card_the_bias_fails_and_is_named(device):
    inputs = operands(torch.rand, 4096, 16)
    result = nk.judge(in_float32, inputs, [product_on("A100", *inputs)], environment={"device": device})
    assert result.verdict == "fail" and "matrix unit" in result.cause and "A100" in result.cause


@pytest.mark.slow
def test_a_dropped_tail_as_large_as_the_bias_is_not_called_a_matrix_unit():
    a, b = operands(torch.rand, 4096 + 1, 16)
    result = nk.judge(in_float32, (a, b), [in_float32(a[:, :-1], b[:-1])])
    assert result.verdict == "fail" and "matrix unit" not in result.cause, result.cause


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
@pytest.mark.parametrize("chip", ["Ada", "H100"])
def test_a_float8_kernel_must_move_its_sums_to_float32(chip, draw):
    a, b = (x.to(torch.float8_e4m3fn) for x in operands(lambda *shape: 64 * draw(shape), 4096, 16))
    careful = units_on(on(chip)).float8
    y, careless = (product(unit, a, b) for unit in (careful, MatrixUnit(careful.block, careful.bits)))
    assert verdict_on(chip, (a, b), y) == "pass"
    for card, each in ((chip, careless), ("B200", y)):
        result = nk.judge(in_float32, (a, b), [each], environment=on(card))
        assert result.verdict == "fail" and "accumulator" in result.cause and "matrix unit" in result.cause, card


def test_the_biases_of_products_in_a_chain_add_up():
    x, weights = torch.rand(8, 2048).half(), [(torch.rand(n, m) / n).half() for n, m in ((2048, 64), (64, 8))]

    def chain(multiply, x, first, second):
        return multiply(multiply(x, first), second.float())

    y = chain(partial(product_on, "V100"), x, *weights)
    assert nk.judge(partial(chain, in_float32), (x, *weights), [y], environment=on("V100")).verdict == "pass"


class Layer(torch.nn.Module):
    def __init__(self, multiply, weight):
        super().__init__()
        self.multiply, self.weight = multiply, torch.nn.Parameter(weight)

    def forward(self, x):
        return self.multiply(x, self.weight)


@torch.library.custom_op("test_chips::product", mutates_args=())
def registered_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return product_on("V100", a, b)


def watched(a, b):
    nk.register(torch.ops.test_chips.product, in_float32)
    with nk.watch() as findings:
        registered_product(a, b)
    return findings


def shrunk(a, b):
    """A float16 product with the V100's usual bias. So long a sum would be slow to replay."""
    return (in_float32(a, b) * (1 - 0.17 * len(b) * 2**-23)).half()


def compared(a, b):
    port, reference = (torch.nn.Sequential(Layer(f, b)) for f in (shrunk, torch.mm))
    return nk.compare(port, reference, (a,))


KERNEL = partial(product_on, "V100")
DOORS = {
    "check": lambda a, b: nk.check("matmul", kernel=shrunk, device="cpu", inputs=[a, b]),
    "verify": lambda a, b: nk.verify(KERNEL, in_float32, (a, b)),
    "audit": lambda a, b: nk.audit(in_float32, kernel=KERNEL, args=(a[:, :1024], b[:1024]), families="ordinary values"),
    "watch": watched,
    "compare": compared,
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize(("chip", "verdict"), [(None, "fail"), ("V100", "pass"), ("A card of next year", "known")])
def test_every_entry_point_uses_the_budget_of_its_card(door, chip, verdict, monkeypatch, without_causes):
    own = Backend.environment
    monkeypatch.setattr(Backend, "environment", lambda self: own(self) | (on(chip) if chip else {}))
    a, b = operands(torch.rand, 2**18 if door in ("check", "compare") else 4096, 4)
    result = DOORS[door](a, b / 8)
    assert result.verdict == verdict, str(result)


def estimate(x):
    """An rsqrt with 8 fraction bits, as Ascend's instruction has."""
    fraction, exponent = torch.frexp(x.rsqrt())
    return torch.ldexp((fraction * 512).floor() / 512, exponent)


def llama_norm(rsqrt, x, weight):
    return weight * (x.float() * rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def fused_norm(rsqrt, x, weight):
    return (weight.float() * x.float() * rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def narrow_norm(rsqrt, x, weight):
    return weight * (x * rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6).to(x.dtype))


@pytest.mark.parametrize("width", [1024, 8192])
@pytest.mark.parametrize("reference", [llama_norm, fused_norm, narrow_norm])
def test_a_norm_on_an_rsqrt_estimate_fails_unless_the_reference_rounds_its_factor(reference, width):
    args = (torch.randn(32, width) * (0.5 + 3 * torch.rand(32, 1))).bfloat16(), (1 + torch.randn(width) / 5).bfloat16()
    verify = partial(nk.verify, reference=partial(reference, torch.rsqrt), args=args)
    assert [verify(partial(sound, torch.rsqrt)).verdict for sound in (reference, fused_norm)] == ["pass", "pass"]
    result = verify(partial(reference, estimate))
    if reference is narrow_norm:
        assert result.verdict == "pass"
    else:
        assert result.verdict == "fail" and "row" in result.cause and "factor" in result.cause, result.cause


def test_a_second_rounding_is_not_taken_for_a_wrong_factor():
    args = torch.randn(16, 256).bfloat16(), torch.randn(256).bfloat16()
    result = nk.verify(partial(llama_norm, torch.rsqrt), partial(fused_norm, torch.rsqrt), args)
    assert result.verdict == "fail" and "factor" not in result.cause
    assert 'passes with require="stepwise".' in result.cause


@pytest.mark.parametrize(
    ("family", "dtype", "verdict"),
    [("a2", torch.float32, "fail"), ("a3", torch.float32, "fail"), ("a2", torch.float16, "known"),
     ("910a", torch.float32, "known")],
)  # fmt: skip
def test_float32_saturates_only_where_the_chip_does(family, dtype, verdict):
    x = torch.randn(64).index_fill(0, torch.tensor([5]), math.inf).to(dtype)
    card = {"device": "npu", "family": family, "switches": {"inf_nan_mode": False}}
    assert nk.judge("silu", [x], [torch.nn.functional.silu(x).nan_to_num()], environment=card).verdict == verdict


@pytest.mark.parametrize(("block", "bits"), [(4, 23), (8, 24), (16, 25), (32, 13), (16, 30)])
def test_the_survey_finds_a_units_block_and_bits(block, bits):
    def card(_, a, b):
        sums = MatrixUnit(block, bits).add_up(a.double(), b.double().T)
        return sums.half().diag()

    assert probes.matrix_unit(card) == {"block": block, "bits": bits, "rounding": "toward zero", "is_replayed": True}
    if bits < 23:
        with pytest.raises(AssertionError, match="keeps 13 fraction bits"):
            probes.describe_unit(card)
    else:
        assert f"`matrix_unit: {{block: {block}, bits: {bits}}}`" in probes.describe_unit(card)


def test_the_survey_tells_plain_float32_sums_from_a_unit():
    def card(_, a, b):
        return torch.from_numpy(np.cumsum((a.float() * b.float().T).numpy(), 1)[:, -1]).half().diag()

    assert probes.matrix_unit(card) == {"block": 1, "bits": 23, "rounding": "to nearest", "is_replayed": False}


def test_the_survey_tells_an_estimate_from_a_full_rsqrt():
    assert "fills 23 fraction bits" in probes.describe_reciprocals(lambda f, x: f(x))
    with pytest.raises(AssertionError, match=r"rsqrt in float32 is off by up to 3.\de-03, and fills 8 "):
        probes.describe_reciprocals(lambda f, x: estimate(x.float()).to(x.dtype) if f is torch.rsqrt else f(x))


def test_a_recorded_unit_can_be_named_in_a_known_issue(tmp_path, monkeypatch):
    (tmp_path / "known.yml").write_text(
        "- {name: our-card, device: npu, behaves: {matrix_unit: {block: 16, bits: 18}}, "
        "summary: It is coarse., source: The survey., remedy: None.}"
    )
    monkeypatch.setenv("NPU_KIT_KNOWN", str(tmp_path / "known.yml"))
    a, b = operands(torch.rand, 4096)
    y = product(MatrixUnit(16, 18), a, b).half()
    result = nk.judge("matmul", [a, b], [y], environment={"device": "npu", "family": "a2"})
    assert (result.verdict, result.known) == ("known", ["our-card"])
