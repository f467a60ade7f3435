"""The streamed rules against whole-tensor statements of each, and against cases worked out by hand."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_kit as nk
from npu_kit.budget.estimate import Estimate
from npu_kit.budget.score import score
from npu_kit.rules import RULES, OtherRules

F16, BF16, F32 = DTYPES = torch.float16, torch.bfloat16, torch.float32


def by_dtype(got, *three):
    return three[DTYPES.index(got.dtype)]


def word(passed):
    return "pass" if passed else "fail"


def rtol_equal(got, golden, prec, prec16):
    want = golden.to(got.dtype)
    if got.dtype is BF16:
        return word(torch.allclose(want, got, rtol=prec16, atol=prec16))
    a, g = got.numpy(), want.numpy()
    p, floor = (a.dtype.type(x) for x in by_dtype(got, (prec16, 6e-8), None, (prec, 1e-9)))
    d = np.where(np.isnan(a), a.dtype.type(0), abs(a - g))
    outliers = min(np.sum(~(d <= p)), np.sum(~(d / (np.maximum(abs(a), abs(g)) + floor) <= p)))
    return word((np.isnan(a) == np.isnan(g)).all() and outliers <= a.size * by_dtype(got, prec16, None, prec))


def close(got, golden):
    try:
        torch.testing.assert_close(got, golden.to(got.dtype))
    except AssertionError:
        return "fail"
    return "pass"


def msprobe(got, golden):
    a, g = got.double().numpy(), golden.numpy()
    a_is_zero, g_is_zero = (abs(x).max() <= np.finfo(float).eps for x in (a, g))
    cosine = (a / np.linalg.norm(a)) @ (g / np.linalg.norm(g))
    if a.size > 1 and not (a_is_zero and g_is_zero) and (a_is_zero or g_is_zero or cosine <= 0.99):
        return "fail"
    if abs(a - g).max() < 1e-3:
        return "pass"
    r = abs(a - g) / (abs(g) + by_dtype(got, np.finfo("f4").eps, 2**-8, np.finfo("f8").eps))
    if got.dtype is F32:
        return "fail" if np.mean(r < 1e-3) <= 0.999 else "warning" if np.mean(r < 1e-4) <= 0.9999 else "pass"
    return "fail" if np.mean(r < 1e-2) <= 0.99 else "warning" if np.mean(r < 1e-3) <= 0.999 else "pass"


def cann(got, golden):
    """MERE/MARE, then the mixed tolerance."""
    right = ~got.isfinite() & torch.isclose(got, golden.to(got.dtype), equal_nan=True)
    a, g = (x.masked_fill(right, 0).numpy() for x in (got.double(), golden))
    if not (np.isfinite(a).all() and np.isfinite(g).all()):
        return "fail", "fail"
    d, threshold = abs(a - g), 2.0 ** by_dtype(got, -10, -7, -13)
    r = d / (abs(g) + 1e-7)
    rtol, atol, cap = by_dtype(got, (2**-9, 2**-9, 0.1), (2**-6, 2**-6, 1), (2**-10, 2**-16, 0.01))
    info = torch.finfo(got.dtype)
    ulp = 2.0 ** math.floor(math.log2(min(max(abs(g[d.argmax()]), info.tiny), info.max))) * info.eps
    mixed = np.mean(d <= atol + rtol * abs(g)) >= 0.99 and d.max() <= max(cap, 32 * ulp)
    return word(r.mean() < threshold and r.max() < 10 * threshold), word(mixed)


def streamed(got, golden, piece=10**9, prec=1e-4, prec16=1e-3):
    rules = OtherRules(prec, prec16)
    for part, truth in zip(got.split(piece), golden.split(piece), strict=True):
        rules("y", part, score(part, Estimate(truth)))
    return rules.verdicts()


@st.composite
def results(draw):
    """A golden tensor, and a result with noise, outliers and special values near the rules' limits."""
    random, n = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from([1, 2, 100, 1000, 12000]))
    golden = random.normal(draw(st.sampled_from([0, 5])), 1, n) * 10.0 ** draw(st.sampled_from([-20, -5, -2, 0, 2, 4]))
    got = golden * (1 + random.uniform(-1, 1, n) * draw(st.sampled_from([0, 1e-6, 2e-6, 1.1e-4, 1e-3, 0.011, 0.3])))
    got[: draw(st.sampled_from([0, 0, 1, 2, 10, 13, n]))] *= draw(st.sampled_from([0, 1.0002, 1.002, 1.02, 2]))
    special = st.sampled_from([math.nan, math.inf, -math.inf, 0.0, 65504.0, 7e4])
    for place, (a, g) in enumerate(draw(st.lists(st.tuples(special, special | st.none()), max_size=2))):
        got[~place % n], golden[~place % n] = a, a if g is None else g
    return torch.from_numpy(got).to(draw(st.sampled_from(DTYPES))), torch.from_numpy(golden)


@pytest.mark.slow
@settings(max_examples=600)
@given(results(), st.sampled_from([700, 10**9]), st.sampled_from([(1e-4, 1e-3), (0, 0), (1e-6, 4e-3), (0.1, 0.1)]))
def test_streamed_rules_agree_with_their_plain_statements(pair, piece, precs):
    with np.errstate(all="ignore"):
        plain = [rtol_equal(*pair, *precs), close(*pair), msprobe(*pair), *cann(*pair)]
    assert streamed(*pair, piece, *precs) == dict(zip(RULES, plain, strict=True))


@pytest.mark.parametrize(
    ("rule", "dtype", "n", "wrong", "value", "verdict"),
    [  # n values of 8, of which some are replaced
        ("assertRtolEqual", F32, 10000, 1, 1e9, "pass"),
        ("assertRtolEqual", F32, 10000, 2, 1e9, "fail"),
        ("assertRtolEqual", F32, 10000, 1, math.nan, "fail"),
        ("assertRtolEqual", F32, 10, 10, 8.0007, "pass"),
        ("assertRtolEqual", F32, 10, 10, 8.0009, "fail"),
        ("assertRtolEqual", F16, 1000, 1, 6e4, "pass"),
        ("assertRtolEqual", BF16, 10000, 1, 8.0625, "fail"),
        ("assert_close", F32, 10, 1, 8.00002, "pass"),
        ("assert_close", F32, 10, 1, 8.00003, "fail"),
        ("msprobe", F32, 10, 10, 8.0009, "pass"),
        ("msprobe", F32, 10, 10, 8.002, "warning"),
        ("msprobe", F32, 1000, 1, 9, "fail"),
        ("msprobe", F32, 1001, 1, 9, "warning"),
        ("msprobe", F32, 10001, 1, math.nan, "pass"),
        ("msprobe", F32, 10001, 1, 1e3, "fail"),
        ("msprobe", F16, 100, 1, 9, "fail"),
        ("msprobe", F16, 101, 1, 9, "warning"),
        ("CANN MERE/MARE", F32, 100, 1, 8.009, "pass"),
        ("CANN MERE/MARE", F32, 100, 1, 8.01, "fail"),
        ("CANN MERE/MARE", F32, 100, 100, 8.001, "fail"),
        ("CANN mixed tolerance", F32, 100, 1, 8.009, "pass"),
        ("CANN mixed tolerance", F32, 100, 2, 8.009, "fail"),
        ("CANN mixed tolerance", F32, 100, 1, 8.011, "fail"),
        ("CANN mixed tolerance", F16, 100, 1, 8.25, "pass"),  # 32 ulp, which is more than the cap
        ("CANN mixed tolerance", F16, 100, 1, 8.26, "fail"),
    ],
)
def test_each_limit_from_both_sides(rule, dtype, n, wrong, value, verdict):
    golden, got = torch.full((n,), 8.0, dtype=torch.float64), torch.full((n,), 8.0, dtype=dtype)
    got[:wrong] = value
    assert streamed(got, golden, piece=64)[rule] == verdict


def test_a_right_nan_fails_the_rules_that_know_none():
    x = torch.tensor([math.nan, 1.0, 2.0])
    rules = nk.judge("relu", [x], [x]).rules
    assert [rule for rule in RULES if rules[rule] == "fail"] == ["assert_close", "msprobe"]


def test_zeros_for_a_wide_softmax_pass_assert_rtol_equal_but_not_us():
    x = torch.randn(4, 32000, generator=torch.Generator().manual_seed(0)).half()
    result = nk.judge("softmax", [x], [torch.zeros_like(x)])
    assert (result.verdict, result.rules["assertRtolEqual"], result.rules["msprobe"]) == ("fail", "pass", "fail")


def test_prec_is_also_the_share_of_unbounded_outliers():
    x, y = torch.ones(1000), torch.ones(1000)
    y[:100] = 1e9
    assert nk.judge("relu", [x], [y], prec=0.1).rules["assertRtolEqual"] == "pass"
    assert nk.judge("relu", [x], [y], prec=0.099).rules["assertRtolEqual"] == "fail"
    assert nk.judge("relu", [x.half()], [y.half()], prec=0.1).rules["assertRtolEqual"] == "fail"
    assert nk.judge("relu", [x.half()], [y.half()], prec16=0.1).rules["assertRtolEqual"] == "pass"


def test_the_worst_tensor_decides_and_gradients_count():
    x = torch.ones(8)
    assert set(nk.judge("relu", [x], [x], [x], [x]).rules.values()) == {"pass"}
    assert set(nk.judge("relu", [x], [x], [x], [2 * x]).rules.values()) == {"fail"}


def test_integers_must_be_equal_but_for_the_outliers_of_assert_rtol_equal():
    x = torch.arange(20000.0).remainder(128)[None]
    y, scale = x.to(torch.int8), torch.ones(1)
    assert set(nk.judge("dynamic_quant", [x], [y, scale]).rules.values()) == {"pass"}
    y[0, 5] += 1
    rules = nk.judge("dynamic_quant", [x], [y, scale]).rules
    assert [rule for rule in RULES if rules[rule] == "pass"] == ["assertRtolEqual", "msprobe"]  # it lists this op
    y[0, 5] += 1
    assert nk.judge("dynamic_quant", [x], [y, scale]).rules["msprobe"] == "fail"


def test_an_empty_result_passes_every_rule():
    assert nk.check("relu", shape=(0, 3), device="cpu").rules == dict.fromkeys(RULES, "pass")


def test_bool_is_exact_and_float8_gets_no_verdicts():
    ones = torch.ones(20000, dtype=torch.float64)
    assert set(streamed(ones > 0, ones).values()) == {"pass"}
    assert set(streamed(torch.arange(20000) > 0, ones).values()) == {"fail"}
    assert streamed(ones.to(torch.float8_e4m3fn), ones) == {}
