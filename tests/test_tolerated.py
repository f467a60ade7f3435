"""Each special case of the judge, with a sound kernel that needs it. A case that has no such kernel is deleted."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_kit as nk


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sorted_sum(x, descending):
    return torch.from_numpy(np.cumsum(x.sort(descending=descending).values.numpy(), -1)[:, -1].copy())


@pytest.mark.parametrize("descending", [False, True])
def test_a_sum_of_sorted_terms_needs_its_order_replayed(descending):
    x = torch.randn(32, 4096)
    result = nk.judge("sum", [x], [y := sorted_sum(x, descending)], grades=False)
    assert result.verdict == "pass" and "sorts the terms" in result.notes[0]
    assert nk.judge("sum", [x], [y * 1.001], grades=False).verdict == "fail"


def test_no_order_excuses_a_sum_that_has_lost_all_its_bits():
    x = torch.cat([torch.full((8, 512), 1e4), torch.full((8, 512), -1e4), torch.rand(8, 1024) / 5], -1)
    x = x[:, torch.arange(2048).view(4, 512).T.flatten()]
    assert sorted_sum(x, True).abs().max() < 1 < x.sum(-1).min()
    assert nk.judge("sum", [x], [sorted_sum(x, True)], grades=False).verdict == "fail"


def test_torchs_bfloat16_logit_needs_to_round_between_its_inner_steps():
    result = nk.verify(torch.logit, torch.logit, (torch.rand(200).bfloat16(),))
    assert result.verdict == "pass" and "round between their inner steps" in result.notes[0]


def test_a_bias_before_a_batch_norm_needs_the_other_gradients_as_its_scale():
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16))
    result = nk.assert_correct(net, net, (torch.randn(512, 8),))
    assert result.figures["grad 0.bias"].sensitivity is None and result.figures["grad 0.bias"].resolution < 0.1


def test_a_lone_gelu_in_the_tail_needs_the_inputs_size_as_its_scale():
    x = torch.tensor([-6.0])
    result = nk.judge("gelu", [x], [F.gelu(x)], may_be_zero=True)
    assert result.verdict == "pass" and result.figures["y"].resolution < 1e-5
    assert nk.judge("gelu", [x], [torch.tensor([-1e-4])]).verdict == "fail"


def test_the_gradient_of_a_norm_of_two_values_needs_to_cancel_by_chance():
    def norm(x):
        return F.layer_norm(x, (2,))

    result = nk.assert_correct(norm, norm, (torch.tensor([[3.0, -5.0]], requires_grad=True),))
    assert result.figures["grad x"].resolution < 1e-5


def test_the_bfloat16_gradient_of_acos_near_one_needs_a_wider_limit():
    result = nk.assert_correct(torch.acos, torch.acos, (torch.tensor(0.95).bfloat16().requires_grad_(),))
    assert 0.1 < result.sensitivity < 0.25
