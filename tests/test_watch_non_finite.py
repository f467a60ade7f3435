"""`found.first_non_finite`, and what it must not take for one."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import npu_kit as nk


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def test_first_nan_has_its_module_line_step_and_inputs(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Softplus(), Root(), Root())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with nk.watch(tmp_path, quiet=True) as found:
        for step in range(1, 9):
            model[1] = nn.Softplus() if step != 7 else nn.LogSigmoid()
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
    first = found.first_non_finite
    assert (first.op, first.module, first.step, first.made) == ("sqrt", "2", 7, "NaN")
    assert first.source.endswith(f"test_watch_non_finite.py:{Root.forward.__code__.co_firstlineno + 1}")
    assert (first.inputs["self"] < 0).all() and nk.reopen(first.saved).op == "sqrt"
    assert not found.passed and not found.non_finite_inputs and "sqrt made NaN in step 7" in str(found)


def test_nan_in_a_backward_pass_is_placed_at_the_forward_call():
    x = torch.zeros(3, requires_grad=True)
    with nk.watch(quiet=True) as found:
        nn.Sequential(Root())(x).sum().backward()
    first = found.first_non_finite
    assert (first.module, first.place.node, first.made, first.step) == ("0", "SqrtBackward0", "Inf", 1)


def test_overflow_in_place_and_in_a_foreach_op():
    x, lists = torch.full((4,), 30.0).half(), [[torch.ones(2), torch.zeros(2)] for _ in range(2)]
    with nk.watch(quiet=True) as found:
        for _ in range(3):
            x.mul_(30)
    assert (found.first_non_finite.op, found.first_non_finite.made) == ("mul_", "Inf")
    with nk.watch(quiet=True) as found:
        torch._foreach_div_(*lists)
    assert found.first_non_finite.inputs["self"][0].tolist() == [0, 0]


def test_kernel_that_makes_a_wrong_nan_between_samples_fails():
    class Late(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.calls += func is torch.ops.aten.erf.default
            return result * math.nan if func is torch.ops.aten.erf.default and self.calls == 7 else result

    with Late(), nk.watch(quiet=True) as found:
        for _ in range(9):
            torch.ones(5).erf()
    assert found.first_non_finite.op == "erf" and [f.op for f in found.failures] == ["erf"]


VISIBLE = torch.ones(6, 6, dtype=torch.bool).tril()
OUTSIDE = torch.zeros(6, 6).masked_fill(~VISIBLE, -math.inf)
LOWEST = torch.finfo(torch.float32).min
MASKS = {
    "masked_fill": lambda s: s.masked_fill(~VISIBLE, -math.inf),
    "in place": lambda s: s.clone().masked_fill_(~VISIBLE, float("-inf")),
    "where": lambda s: torch.where(VISIBLE, s, -math.inf),
    "full and triu": lambda s: s + torch.full((6, 6), -math.inf).triu(1),
    "a tensor of it": lambda s: torch.where(VISIBLE, s, torch.tensor(-math.inf)),
    "made earlier": lambda s: s + OUTSIDE,
    "by index": lambda s: s.index_put((~VISIBLE,), torch.tensor(-math.inf)),
    "log of a mask": lambda s: s + VISIBLE.float().log(),
    "two lowest numbers": lambda s: s + (~VISIBLE * LOWEST + ~VISIBLE * LOWEST),
    "lowest, narrowed": lambda s: s + (~VISIBLE * LOWEST).half(),
    "-1e9, narrowed": lambda s: s + (~VISIBLE * -1e9).half(),
}


@pytest.mark.parametrize("name", MASKS)
def test_mask_is_deliberate(name):
    scores = torch.randn(6, 6, requires_grad=True)
    with nk.watch(quiet=True) as found:
        (MASKS[name](scores) / 2).softmax(-1).square().sum().backward()
    assert found.first_non_finite is None and not found.non_finite_inputs and found.passed, found


def test_nan_from_a_row_that_is_masked_whole_is_not():
    with nk.watch(quiet=True) as found:
        torch.randn(6, 6).masked_fill(~VISIBLE.tril(-1), -math.inf).softmax(-1)
    assert found.first_non_finite.op == "_softmax" and [each.op for each in found.deliberate_non_finite] == [
        "masked_fill"
    ]


def test_what_empty_left_is_nobodys_fault():
    with nk.watch(quiet=True) as found:
        cache = torch.empty(4, 8)
        cache.numpy()[:] = math.nan
        cache.index_copy_(0, torch.tensor([1]), torch.randn(1, 8))[1].erf()
    assert found.first_non_finite is None and not found.non_finite_inputs


def test_overflow_that_a_loss_scaler_catches_is_deliberate():
    model, scaler = nn.Linear(8, 8), torch.amp.GradScaler("cpu", init_scale=2.0**17)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with nk.watch(quiet=True) as found:
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(2, 8)).float().sum()
            scaler.scale(loss).backward(), scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer), scaler.update()
    assert found.first_non_finite is None and "scaler" in found.deliberate_non_finite[0].made
    assert found.passed, found


def test_parameter_that_is_nan_already_is_named_even_if_no_call_reads_it():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))
    model[0].weight.data[8] = math.nan
    with nk.watch(quiet=True) as found:
        model(torch.arange(3))
    assert not found.passed and "0.weight" in found.cause and found.first_non_finite is None


def test_input_that_is_nan_already_is_reported_and_no_call_is_blamed():
    batches = torch.randn(7, 50, 8)
    batches[5, 0, 0] = math.nan
    model = nn.Linear(8, 8)
    with nk.watch(quiet=True) as found:
        for batch in batches:
            F.elu(model(batch))
    assert not found.passed and found.first_non_finite is None and len(found.non_finite_inputs) == 1


def test_zero_tensor_of_autograd_is_not_read():
    x = torch.randn(300, requires_grad=True)
    with nk.watch(quiet=True) as found:
        (x.sgn() * x).sum().backward()
    assert found.passed


def buckets(distances):
    logarithms = (distances.float() / 8).log() * 3
    return torch.where(distances < 8, distances, logarithms.long()), logarithms


def test_the_log_of_a_distance_that_becomes_an_index_is_deliberate(tmp_path):
    with nk.watch(tmp_path, quiet=True) as found:
        for _ in range(3):
            buckets(torch.arange(30))
    assert found.passed and found.first_non_finite is None and len(found.deliberate_non_finite) == 1
    assert not [*tmp_path.glob("calls/*")]


def test_that_log_hides_no_nan_before_or_after_the_cast():
    with nk.watch(quiet=True) as after:
        buckets(torch.arange(30))[1] * 0
    with nk.watch(quiet=True) as before:
        logarithms = torch.arange(30.0).log()
        logarithms * 0, logarithms.long()
    assert (after.first_non_finite.op, before.first_non_finite.op) == ("mul", "log")
