"""Every usual order of adding is sound, on every kind of terms, and the budget is still sharp at a model's sizes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_kit as nk


def one_by_one(x, axis=-1):
    return np.cumsum(x, axis, dtype=np.float32).take(-1, axis)


def tiles(x, width):
    return np.pad(x, [(0, 0), (0, -x.shape[1] % width)]).reshape(len(x), -1, width)


def pairwise(x):
    while x.shape[1] > 1:
        x = one_by_one(tiles(x, 2))
    return x[:, 0]


ORDERS = {
    "one by one": one_by_one,
    "reversed": lambda x: one_by_one(x[:, ::-1]),
    "sorted": lambda x: one_by_one(np.sort(x)),
    "sorted, largest first": lambda x: one_by_one(np.sort(x)[:, ::-1]),
    "sorted by size": lambda x: one_by_one(np.take_along_axis(x, np.argsort(abs(x)), 1)),
    "8 lanes": lambda x: one_by_one(one_by_one(tiles(x, 8), 1)),
    "64 lanes": lambda x: one_by_one(one_by_one(tiles(x, 64), 1)),
    "blocked": lambda x: one_by_one(one_by_one(tiles(x, 256))),
    "pairwise": pairwise,
    "split and merged": lambda x: one_by_one(np.stack([one_by_one(part) for part in np.array_split(x, 3, 1)], 1)),
}
TERMS = {
    "constant": lambda random, shape: np.broadcast_to(random.random((shape[0], 1)), shape),
    "sorted": lambda random, shape: np.sort(random.random(shape)),
    "few values": lambda random, shape: random.choice(random.random(3), shape),
    "float16 values": lambda random, shape: random.random(shape).astype(np.float16),
    "heavy tails": lambda random, shape: np.exp(3 * random.standard_normal(shape)),
    "heavy tails of both signs": lambda random, shape: random.standard_cauchy(shape),
    "normal": lambda random, shape: random.standard_normal(shape),
    "offset": lambda random, shape: random.uniform(10, 2000) + random.standard_normal(shape),
    "alternating": lambda random, shape: (100 + random.standard_normal(shape)) * (-1.0) ** np.arange(shape[1]),
    "one large": lambda random, shape: np.where(np.arange(shape[1]), random.random(shape) * 1e-4, 1e4),
}


def drawn(kind, seed, length):
    rows = max(2, min(64, 2**17 // length))
    return np.ascontiguousarray(TERMS[kind](np.random.default_rng(seed), (rows, length)), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", TERMS)
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32), length=st.sampled_from([12, 50, 300, 4096, 30000, 2**17]))
def test_every_order_is_sound(kind, seed, length):
    x = drawn(kind, seed, length)
    for name, order in ORDERS.items():
        for op, y in {"sum": order(x), "mean": order(x) / np.float32(length)}.items():
            result = nk.judge(op, [x], [y], grades=False)  # terms that cancel may leave too little to judge
            assert result.verdict in ("pass", "inconclusive") and result.figures["y"].passed, f"{name}\n{result}"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["constant", "few values", "float16 values", "heavy tails", "offset"])
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32), length=st.sampled_from([300, 4096, 30000]))
def test_so_it_is_for_terms_that_an_op_computes(kind, seed, length):
    x = drawn(kind, seed, length)
    logits, powers = np.log(x), np.exp(np.log(x) - np.log(x).max(1, keepdims=True))
    for name, order in ORDERS.items():
        results = [
            nk.judge("softmax", [logits], [powers / order(powers)[:, None]], grades=False),
            nk.judge("rms_norm", [x], [x / np.sqrt(order(x * x)[:, None] / np.float32(length) + np.float32(1e-6))]),
        ]
        if "sorted" not in name:
            results.append(nk.judge("matmul", [x, x[:1].T.copy()], [order(x * x[:1])[:, None]], grades=False))
        assert all(result.verdict == "pass" for result in results), f"{name}\n{results}"


def test_a_slow_wave_in_a_product_has_large_partial_sums():
    wave = np.sin(np.arange(2**15) * (4 * np.pi / 2**15) + np.arange(8)[:, None] / 9).astype(np.float32)
    result = nk.judge("matmul", [wave, np.ones((2**15, 1), np.float32)], [one_by_one(wave)[:, None]])
    assert result.verdict == "inconclusive" and result.figures["y"].passed


def test_one_accumulator_may_run_through_several_sums():
    values = {"all": "constant(0.7)", "grad": "constant(0.7)"}
    assert nk.check("lstm", shape=(3, 4903, 1), hidden_size=1, values=values, device="cpu").verdict == "pass"


N = torch.randn
AT_MODEL_SIZES = {  # op -> inputs, its true output, and the error that must be seen in float32
    "mean": (lambda: [torch.rand(2, 2**20)], lambda x: x.mean(-1), 3e-4),
    "sum": (lambda: [N(32, 8192).square()], lambda x: x.sum(-1), 1e-5),
    "softmax": (lambda: [3 * N(2, 151936)], lambda x: x.softmax(-1), 3e-3),
    "cross_entropy": (lambda: [3 * N(40, 32000), torch.arange(40)], F.cross_entropy, 3e-5),
    "rms_norm": (lambda: [N(16, 8192)], lambda x: F.rms_norm(x, [8192], eps=1e-6), 1e-5),
    "matmul": (lambda: [torch.rand(8, 8192), torch.rand(8192, 16)], torch.matmul, 1e-4),
    "gelu": (lambda: [N(8, 4096)], F.gelu, 2e-6),
}


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", AT_MODEL_SIZES)
@pytest.mark.slow
def test_the_stated_sensitivity_is_the_real_one(op, dtype):
    draw, true, sharp = AT_MODEL_SIZES[op]
    torch.manual_seed(0)
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in draw()]
    truth = true(*(x.double() if x.is_floating_point() else x for x in inputs))

    def judged(error):
        return nk.judge(op, inputs, [(truth * (1 + error)).to(dtype)], grades=False)

    stated = judged(0).sensitivity
    assert stated < (sharp if dtype is torch.float32 else 0.03)
    assert judged(1.5 * stated).verdict == judged(-1.5 * stated).verdict == "fail"
    assert judged(stated / 1.5).passed or judged(-stated / 1.5).passed


def test_the_sensitivity_is_shown_wherever_a_pass_is():
    result = nk.check("softmax", device="cpu")
    assert result.sensitivity == max(figures.sensitivity for figures in result.figures.values())
    assert "would have been seen" in str(result) and "would have been seen" in result._repr_html_()
    assert result.record()["sensitivity"] == result.sensitivity
    assert result.record()["figures"]["y"]["sensitivity"] == result.figures["y"].sensitivity


def test_a_blind_check_is_inconclusive():
    result = nk.check("gelu", values="uniform(-9, -7)", kernel=torch.zeros_like, device="cpu", backward=False)
    assert result.verdict == "inconclusive"
    x = torch.full((1, 2**23), 0.1)  # one by one, float32 really is this far off
    assert "blind" in nk.judge("sum", [x], [x.sum(-1)]).cause


def test_a_result_that_is_zero_by_construction_is_judged_absolutely():
    assert nk.check("softmax", shape=(8, 1), device="cpu").verdict == "pass"
    x = torch.randn(8, 1)
    assert nk.judge("softmax", [x], [torch.ones(8, 1)], [x], [torch.full((8, 1), 1e-4)]).verdict == "fail"


def test_a_bfloat16_loss_that_is_two_ulps_off_fails():
    inputs = [torch.zeros(512, 100, dtype=torch.bfloat16), torch.zeros(512, dtype=torch.int64)]
    verdicts = [nk.judge("cross_entropy", inputs, [torch.tensor(loss).bfloat16()]).verdict for loss in (4.605, 4.531)]
    assert verdicts == ["pass", "fail"]
