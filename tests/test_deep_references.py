"""Deep references keep a sharp budget, and errors that add up raise no alarm. The benchmarks run many more."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npu_kit as nk
from npu_kit.judging import judge
from npu_kit.judging.causes.explaining import Explanation

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import deep  # noqa: E402
import programs  # noqa: E402

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def seeded_and_without_causes(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(judge, "explain", lambda _: Explanation("Not sought, to save time.", []))


@pytest.mark.usefixtures("without_causes")
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("name", ["sinkhorn", "newton_schulz", "inverse", "relu_blocks"])
def test_a_twin_in_another_order_passes_and_fails_once_scaled(name, dtype):
    assert [result.verdict for result in deep.trial(name, dtype)] == ["pass", "fail"]


@pytest.mark.slow
def test_after_sinkhorn_one_element_a_narrower_dtype_and_a_gradient_are_seen():
    def one_off(x):
        return deep.sinkhorn(x) * torch.ones(x.numel()).index_fill(0, torch.tensor(5), 1.0001).view(x.shape)

    x = torch.randn(32, 32)
    for kernel in (one_off, lambda x: deep.sinkhorn(x.bfloat16()).float()):
        assert nk.verify(kernel, deep.sinkhorn, (x,)).verdict == "fail"
    result = nk.verify(lambda x: deep.sinkhorn(x + (x - x.detach()) * 1e-3), deep.sinkhorn, (x.requires_grad_(),))
    assert result.figures["y"].passed and result.verdict == "fail"


@pytest.mark.slow
def test_so_it_is_for_an_op_of_ones_own():
    @nk.define_op(x="n d d")
    def balanced(x):
        return deep.sinkhorn(x)

    y = deep.sinkhorn(x := torch.randn(16, 4, 4), other=True)
    assert [nk.judge(balanced, [x], [y * f], grades=False).verdict for f in (1, 1.00005)] == ["pass", "fail"]


@pytest.mark.slow
def test_the_limit_of_a_blind_check_follows_the_narrowest_format():
    def verdict(dtype, shape, factor):
        x = torch.full(shape, 0.1, dtype=dtype)
        return nk.judge("mean", [x], [(x.double().mean(-1) * factor).to(dtype)], grades=False).verdict

    assert [verdict(F32, (17, 2**16), factor) for factor in (1, 1.003)] == ["pass", "inconclusive"]
    assert [verdict(F16, (1, 2**21), factor) for factor in (1, 1.03)] == ["pass", "inconclusive"]


@pytest.mark.slow
def test_a_long_sum_taken_one_by_one_is_replayed():
    x = torch.full((1, 2**21), 0.2) + torch.rand(1, 1) / 1e3
    y = torch.from_numpy(np.cumsum(x.numpy(), -1)[:, -1].copy())
    assert nk.judge("sum", [x], [y], grades=False).verdict == "pass"


@pytest.mark.slow
def test_a_float32_loss_of_eight_million_terms_passes():
    assert nk.assert_correct(F.mse_loss, F.mse_loss, tuple(torch.randn(2, 2048, 4096))).sensitivity <= 0.025


@pytest.mark.parametrize("program", [lambda x: x.log_softmax(-1).exp(), lambda x: ((x + 5.01) * 1.3 - 6).square()])
def test_nearly_equal_values_round_alike(program):
    args = ((0.01 * torch.randn(16, 129)).to(BF16),)
    assert nk.verify(program, program, args).verdict != "fail"
    assert not nk.verify(lambda x: program(x) * 1.3, program, args).passed


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_the_gradient_of_a_16_bit_clamp_goes_either_way_at_its_bounds(dtype, draw):
    def program(x, top=1):
        return (x * 1.7).clamp(-1, top)

    args = (draw(64, 129).to(dtype).requires_grad_(),)
    nk.assert_correct(program, program, args)
    assert (
        nk.verify(lambda x: program(x, 1.2) + (program(x) - program(x, 1.2)).detach(), program, args).verdict == "fail"
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_attention_over_equal_keys_has_a_gradient_of_nearly_zero(dtype):
    def attention(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    q, key, v = (torch.randn(rows, 16).to(dtype) for rows in (8, 1, 6000))
    args = q.requires_grad_(), key.repeat(6000, 1), (v + 1).requires_grad_()
    assert nk.verify(attention, attention, args).verdict != "fail"
    assert not nk.verify(lambda q, k, v: attention(q, k, v) + (q - q.detach()), attention, args).passed


def test_the_error_of_a_mean_is_shared_by_all_that_it_is_taken_from():
    def covariance(x, y, mean=lambda x: x.mean(0)):
        return (x - mean(x)).T @ y

    def one_by_one(x):
        return torch.from_numpy(np.cumsum(x.numpy(), 0)[-1] / np.float32(len(x)))

    args = torch.randn(4096, 8) + 30, torch.rand(4096, 8)
    assert "errors add up" in str(nk.assert_correct(lambda x, y: covariance(x, y, one_by_one), covariance, args))
    assert not nk.verify(lambda x, y: covariance(x, y, one_by_one) * 1.01, covariance, args).passed


@pytest.mark.slow
def test_random_programs():
    results = [pair for seed in range(12, 36) for pair in programs.trial(seed, mutants=1)]
    assert {str(result.verdict) for role, result in results if role == "mutant"} == {"fail"}
    assert not [result for role, result in results if role != "mutant" and result.verdict != "pass"]
