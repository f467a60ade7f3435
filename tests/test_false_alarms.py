"""Sound kernels pass where rounding is at its least random. benchmarks/false_alarms.py runs many more seeds."""

import pytest
import torch

import npu_kit as nk
from npu_kit.budget.threads import torch_threads
from npu_kit.dtypes import DTYPES

SMALLEST = {
    "relu": {"shape": 1},
    "gelu": {"shape": 1},
    "glu": {"shape": 2},
    "lstm_cell": {"shape": (1, 1), "hidden_size": 1},
    "gru": {"shape": (1, 1, 1), "hidden_size": 1},
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", SMALLEST)
def test_torch_passes_on_one_element_and_on_many(op, dtype):
    for keywords in [{"seed": seed, "may_be_zero": True, **SMALLEST[op]} for seed in range(12)] + [{}]:
        assert (result := nk.check(op, dtype=dtype, device="cpu", grades=False, **keywords)).verdict == "pass", result


@pytest.mark.parametrize("values", ["uniform(-3.01, -3)", "uniform(-0.76, -0.75)", "uniform(2, 2.001)", "constant(-4)"])
def test_errors_that_are_alike_in_a_narrow_range_are_no_fault(values):
    assert (result := nk.check("gelu", values=values, device="cpu")).verdict == "pass", result


@pytest.mark.slow
@pytest.mark.parametrize("op", ["gru", "lstm"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_state_that_is_kept_for_long_rounds_alike_at_every_step(op, dtype):
    values = {"x": "constant(0.5)", "bias": "uniform(-1, 4)"}
    result = nk.check(op, dtype=dtype, shape=(150, 1, 2), hidden_size=8, values=values, device="cpu", backward=False)
    assert result.verdict == "pass", result


def test_a_matrix_unit_that_truncates_every_16_products_is_sound():
    def truncating(a, b):
        total = torch.zeros(len(a), b.shape[1])
        for partial in torch.einsum(
            "mtk,tkn->tmn", a.double().unflatten(1, (-1, 16)), b.double().unflatten(0, (-1, 16))
        ):
            exact = total + partial
            total = exact.float()
            total = torch.where(total.abs() > exact.abs(), total.nextafter(torch.zeros(())), total)
        return total

    for values in ("normal(0, 1)", "uniform(0, 1)"):
        keywords = {"shape": (4, 65536), "columns": 4, "values": values, "backward": False}
        assert (result := nk.check("matmul", kernel=truncating, device="cpu", **keywords)).verdict == "pass", result


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("keys", [3, 127, 1000, 1531])
def test_equal_probabilities_round_alike(dtype, keys):
    def rounds_probabilities(q, k, v, mask):
        return ((q.float() @ k.float().mT).softmax(-1).to(q.dtype).float() @ v.float()).to(q.dtype)

    keywords = {"kv_len": keys, "values": {"q": "constant(0)", "v": "uniform(1, 2)"}, "backward": False}
    result = nk.check("attention", kernel=rounds_probabilities, dtype=dtype, shape=(1, 1, 4, 16), **keywords)
    assert result.verdict == "pass", result


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_usual_gelu_rounded_at_every_step_is_stepwise_though_it_cancels(dtype):
    def usual(x):
        return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))

    result = nk.check("gelu", kernel=usual, dtype=dtype, device="cpu")
    assert (result.verdict, result.reached) == ("fail", {"forward": "stepwise", "backward": "stepwise"})
    assert "stepwise" in result.cause


def test_scores_under_an_additive_mask_are_judged():
    x = torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
    x[:, 6:] = torch.finfo(x.dtype).min
    assert nk.judge("softmax", [x], [x.softmax(-1)]).judged_share == 1
    assert nk.judge("softmax", [x], [x.softmax(-1) * 1.0001]).verdict == "fail"


@pytest.mark.parametrize("op", ["glu", "rms_norm", "cross_entropy"])
def test_threads_change_no_figure(op):
    def figures(threads):
        with torch_threads(threads):
            return nk.judge(op, call.inputs, outputs, grades=False).figures

    launch = nk.check(op, shape=(2200, 1000), device="cpu", backward=False, grades=False).evidence
    call, outputs = launch.call, launch.observed.outputs
    assert figures(1) == figures(2)
