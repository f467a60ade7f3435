"""The number formats, and the catalogue's quantised, mixture-of-experts, paged and optimizer ops."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import npu_kit as nk
from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case
from npu_kit.devices.torch_kernels import TORCH_KERNELS
from npu_kit.ops import CATALOGUE
from npu_kit.ops.formats import E8M0_BIAS, FORMATS
from npu_kit.ops.quantisers import mx_quant
from npu_kit.zoo import specimens

THEIRS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}
EVERY_HALF = torch.arange(-(2**15), 2**15).short().view(torch.float16).float().nan_to_num(0.0)
OPS = [op for op in CATALOGUE if op not in TORCH_KERNELS]


@pytest.mark.parametrize("name", THEIRS)
def test_every_float16_rounds_and_is_stored_as_ml_dtypes_has_it(name):
    own, largest = FORMATS[name], float(ml_dtypes.finfo(THEIRS[name]).max)
    theirs = EVERY_HALF.clamp(-largest, largest).numpy().astype(THEIRS[name])
    codes = theirs.view(np.uint8)
    assert own.largest == largest and own.top_exponent == ml_dtypes.finfo(THEIRS[name]).maxexp - 1
    stored = own.encode(EVERY_HALF)
    assert np.array_equal(stored.view(torch.uint8), codes[::2] | codes[1::2] << 4 if own.nibbles else codes)
    assert np.array_equal(own.decode(stored), theirs.astype(np.float32))


def test_int4_and_e8m0_are_stored_as_ml_dtypes_has_them():
    values = torch.arange(-8.0, 8)
    codes = values.numpy().astype(ml_dtypes.int4).view(np.uint8) & 15
    assert np.array_equal(FORMATS["int4"].encode(values), codes[::2] | codes[1::2] << 4)
    powers = 2.0 ** torch.arange(-100.0, 100)[:, None]
    scales = mx_quant(256 * powers)[1]
    assert np.array_equal(scales.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float32), powers)
    assert scales[100] == E8M0_BIAS


@given(st.sampled_from(sorted(FORMATS)), st.floats(allow_nan=False, width=32))
def test_rounding_modes_bracket_a_value_and_saturate(name, number):
    own, x = FORMATS[name], torch.tensor([number], dtype=torch.float64)
    even, away, floor, trunc = (own.rounded(x, mode).item() for mode in ("even", "away", "floor", "trunc"))
    inside = x.clamp(-own.largest - (own.mantissa is None), own.largest).item()
    assert floor <= inside and abs(trunc) <= abs(inside) and abs(away) >= abs(even)
    assert abs(even - inside) == abs(away - inside) <= min(abs(floor - inside), abs(trunc - inside))


@pytest.mark.parametrize("op", OPS)
def test_formula_and_emulated_kernel_are_sound(op):
    options = {"scores": "sigmoid"} if op == "moe_gating" else {}
    dtype, chip = "float32" if op == "adamw" else "bfloat16", "950" if op == "mx_quant" else "a2"
    assert nk.check(op, dtype=dtype, device=f"emu:{chip}", variant="fused", **options).verdict == "pass"
    for dtype in ("float32", "float16", "bfloat16"):
        assert nk.check(op, dtype=dtype, device="cpu").verdict == "pass"


@pytest.mark.parametrize("specimen", [s for s in specimens("sound") if s.op in OPS], ids=lambda s: s.name)
def test_formula_agrees_with_a_kernel_that_shares_no_code_with_it(specimen):
    op = CATALOGUE[specimen.op]
    others = [{name: value} for name, option in {**op.options, **op.sizes}.items() for value in option.others]
    for keywords in (*others, *op.hard_cases):
        assert nk.check(op, kernel=specimen.kernel, device="cpu", **keywords).verdict == "pass", keywords


def test_ascends_adamw_loses_its_second_moment_in_bfloat16():
    assert torch.tensor(0.999).bfloat16() == 1
    assert nk.check("adamw", dtype="bfloat16", device="emu", variant="fused").verdict == "fail"


@pytest.mark.slow
def test_optimizer_that_only_returns_its_results_fails():
    def returns(*inputs, **options):
        return CATALOGUE["adamw"].formula(*(x.clone() for x in inputs), **options)

    assert nk.check("adamw", kernel=returns, device="cpu").verdict == "fail"


def test_integer_sums_must_be_exact():
    a, b = torch.full((4, 4096), 127, dtype=torch.int8), torch.randint(100, 128, (4096, 8), dtype=torch.int8)
    assert nk.verify(torch._int_mm, torch._int_mm, (a, b)).verdict == "pass"
    assert nk.verify(lambda a, b: (a.float() @ b.float()).int(), torch._int_mm, (a, b)).verdict == "fail"


def test_loss_of_the_scheme_stands_beside_the_verdict():
    losses = {name: nk.check("group_quant", element=name, device="cpu") for name in ("int8", "int4")}
    assert all(result.verdict == "pass" for result in losses.values())
    assert losses["int4"].loss.relative == pytest.approx(losses["int8"].loss.relative * 127 / 7, rel=0.1)
    assert "the scheme loses" in str(losses["int4"]) and "the scheme loses" in losses["int4"]._repr_html_()
    assert losses["int4"].plot_loss().png() and 0.005 < nk.check("quant_matmul", device="cpu").loss.relative < 0.02
    with pytest.raises(nk.BadInput, match="no loss"):
        nk.check("relu").plot_loss()


def test_quantiser_that_does_nothing_fails_and_the_loss_is_the_references():
    x = torch.randn(64, 64)
    result = nk.verify(torch.clone, lambda x: x.to(torch.float8_e4m3fn).float(), (x,), unquantised=x)
    assert result.verdict == "fail"
    assert result.loss.relative == pytest.approx(((x.to(torch.float8_e4m3fn).float() - x).norm() / x.norm()).item())
    with pytest.raises(nk.BadInput, match="unquantised must"):
        nk.verify(torch.clone, torch.clone, (x,), unquantised=x[0])


def changed(x, index, value):
    x = x.clone()
    x[index] = value
    return x


@pytest.mark.parametrize(
    ("op", "position", "change", "words"),
    [
        ("quant_matmul", 2, lambda s: s[:, 0], r"x_scale must be \(32 or 1, 1\)"),
        ("quant_matmul", 3, lambda s: s.T, r"weight_scale must be \(48 or 1, 1\).*not \(1, 48\)"),
        ("quant_matmul", 3, lambda s: s.int(), "weight_scale must be float32 or"),
        ("quant_matmul", 0, lambda x: x.float(), "x must be int8 or"),
        ("weight_quant_matmul", 2, lambda s: s.repeat(1, 2), "a column for each group of 256"),
        ("weight_quant_matmul", 1, lambda w: w.view(torch.uint8), "uint8 holds two"),
        ("dequant_swiglu_quant", 2, lambda s: None, "token_scale is missing"),
        ("grouped_matmul", 2, lambda n: n.cumsum(0), "pass groups_are='ends'"),
        ("grouped_matmul", 2, lambda n: changed(n, 1, 1), "covers 65 rows, but x has 64"),
        ("grouped_matmul", 2, lambda n: changed(n, 1, -1), "fewer than no rows"),
        ("grouped_matmul", 2, lambda n: n[1:], r"groups must have shape \(8,\)"),
        ("grouped_matmul", 2, lambda n: n.float(), "groups must be int32 or int64"),
        ("moe_permute", 1, lambda e: changed(e, 0, 8), "holds 8, but num_experts is 8"),
        ("moe_unpermute", 1, lambda p: changed(p, 0, -1), "places holds -1"),
        ("paged_attention", 3, lambda t: changed(t, (0, 2), 999), "row 0 of block_table names the block 999"),
        ("paged_attention", 3, lambda t: t[:, :2], r"lengths\[0\] is 70, but a row of block_table holds 32"),
        ("paged_attention", 3, lambda t: t[0], "block_table must be a tensor of rank 2"),
        ("varlen_attention", 3, lambda s: s[1:], "starts must rise from 0"),
    ],
)
def test_malformed_input_is_refused_with_its_cause(op, position, change, words):
    inputs = list(drawn_call(Case.parse(op)).inputs)
    inputs[position] = change(inputs[position])
    with pytest.raises(nk.BadInput, match=words):
        nk.check(op, inputs=inputs, device="cpu")


def test_unused_entries_of_a_block_table_and_an_empty_sequence_are_legal():
    q, k, v, table, lengths = drawn_call(Case.parse("paged_attention", unused_values="constant(nan)")).inputs
    assert k.isnan().any()
    inputs = [q, k, v, changed(table, (2, slice(1, None)), -1), changed(lengths, 1, 0)]
    assert nk.check("paged_attention", inputs=inputs, device="cpu").verdict == "pass"


def test_what_follows_a_tie_is_judged_given_the_kernels_choice():
    scores, prizes = torch.tensor([[1.0, 1.0, 0.0]] * 9), torch.arange(27.0).view(9, 3) + 1

    def pick(column, paid):
        return lambda scores, prizes: (torch.full((9, 1), column), prizes[:, paid, None])

    def reference(scores, prizes):
        chosen = scores.topk(1).indices
        return chosen, prizes.gather(1, chosen)

    verdicts = [
        nk.verify(pick(*pair), reference, (scores, prizes)).verdict for pair in ((0, 0), (1, 1), (1, 0), (2, 2))
    ]
    assert verdicts == ["pass", "pass", "fail", "fail"]


def test_block_with_nan_is_not_judged_and_its_neighbours_are():
    x = changed(torch.randn(8, 64), (0, 0), math.nan)
    y, scale = mx_quant(x)
    assert nk.judge("mx_quant", [x], [y, changed(scale, (0, 0), 255)]).verdict == "pass"
    assert nk.judge("mx_quant", [x], [y, changed(scale, (0, 1), 255)]).verdict == "fail"
