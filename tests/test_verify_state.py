"""What a call leaves in its arguments or its module is a result, however it gets there."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import npu_kit as nk
from npu_kit.errors import BadInput


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def replaces(x, state, k):
    state["mean"] = state["mean"] * k + x


def writes(x, state, k):
    state["mean"].mul_(k).add_(x)


def writes_data(x, state, k):
    state["mean"].data.mul_(k).add_(x)


def assigns_data(x, state, k):
    state["mean"].data = state["mean"].data * k + x


def writes_chunks(x, state, k):
    for part, new in zip(state["mean"].unsafe_chunk(2), x.chunk(2), strict=True):
        part.mul_(k).add_(new)


def appends(x, state, k):
    state["seen"].append(x * k)


def grows_a_cache(x, state, k):
    state["cache"].keys = torch.cat([state["cache"].keys, x * k])


def fills_a_cache(x, state, k):
    state["cache"].keys[1] = x[0] * k


def counts_in_numpy(x, state, k):
    state["counts"] += round(10 * k)


def counts(x, state, k):
    state["steps"] += round(10 * k)


def counts_within_an_object(x, state, k):
    state["cache"].length.add_(round(10 * k))


def example(rows=4):
    cache = SimpleNamespace(keys=torch.randn(2, 300), length=torch.tensor(2))
    return torch.randn(rows, 300), {
        "mean": torch.randn(rows, 300),
        "seen": [],
        "cache": cache,
        "steps": 0,
        "counts": np.ones(2),
    }


def step(update, k=0.9):
    return lambda x, state: (update(x, state, k), x + 1)[1]


MEANS = [replaces, writes, writes_data, assigns_data, writes_chunks]


@pytest.mark.usefixtures("without_causes")
@pytest.mark.slow
@pytest.mark.parametrize("rows", [4, 300])
@pytest.mark.parametrize(
    "update", [*MEANS, appends, grows_a_cache, fills_a_cache, counts, counts_in_numpy, counts_within_an_object]
)
def test_a_wrong_or_missing_update_fails_and_the_callers_state_stays(update, rows):
    args = _, state = example(rows)
    mean = state["mean"].clone()
    assert len(nk.assert_correct(step(update), step(update), args).figures) == 2
    assert nk.verify(step(update, 0.8), step(update), args).verdict == "fail"
    assert nk.verify(lambda x, state: x + 1, step(update), args).verdict == "fail"
    assert state["mean"].equal(mean) and not state["seen"] and len(state["cache"].keys) == state["cache"].length


@pytest.mark.parametrize("kernel", MEANS)
@pytest.mark.parametrize("reference", MEANS)
def test_the_way_of_updating_is_free(kernel, reference):
    assert "state['mean'] afterwards" in nk.assert_correct(step(kernel), step(reference), example()).figures


@pytest.mark.parametrize("update", [*MEANS, grows_a_cache, fills_a_cache, counts_in_numpy, counts_within_an_object])
def test_a_kernel_may_not_change_what_the_reference_leaves(update):
    assert nk.verify(step(update), lambda x, state: x + 1, example()).verdict in ("fail", "error")


AVERAGE = """
import torch

class Average(torch.nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k
        self.register_buffer("mean", torch.ones(8))

    def forward(self, x, seen):
        self.mean = self.mean * self.k + x.mean(0)
        seen.append(x * 2)
        return x + 1
"""


@pytest.mark.slow
def test_a_replaced_buffer_is_judged_and_its_script_shows_the_fault(project, monkeypatch):
    (project / "averages.py").write_text(AVERAGE)
    monkeypatch.syspath_prepend(project)
    average, args = __import__("averages").Average, (torch.randn(3, 8), [])
    assert set(nk.assert_correct(average(0.9), average(0.9), args).figures) == {
        "y",
        "mean afterwards",
        "seen[0] afterwards",
    }
    script = nk.verify(average(0.8), average(0.9), args).reproducer
    ran = subprocess.run([sys.executable, "-c", script], cwd=project, capture_output=True, text=True)
    assert "AssertionError: mean afterwards" in ran.stderr


@pytest.mark.parametrize("wrong", [None, "cache", "buffer"])
def test_watch_judges_the_state_of_a_registered_module(wrong):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(8))

        def forward(self, x, cache):
            return plain(self, x, cache, wrong)

    def plain(self, x, cache, wrong=None):
        cache.keys = torch.cat([cache.keys, x * (2.1 if wrong == "cache" else 2)])
        self.total = self.total + x.sum(0) * (2.1 if wrong == "buffer" else 2)
        return x + len(cache.keys)

    nk.register(Cached, plain)
    with nk.watch(quiet=True) as found:
        Cached()(torch.randn(3, 8), SimpleNamespace(keys=torch.randn(2, 8)))
    assert [call.result.verdict for call in found.calls if call.op == "Cached"] == ["fail" if wrong else "pass"]


def test_an_object_that_cannot_be_copied_is_named():
    with pytest.raises(BadInput, match="SimpleNamespace among the arguments"):
        nk.verify(torch.add, torch.add, (torch.ones(2), SimpleNamespace(seen=[], lock=threading.Lock())))


@pytest.mark.slow
def test_a_module_among_the_arguments_has_its_gradients_judged_and_a_script(project, monkeypatch):
    (project / "frozen.py").write_text(
        "def first_frozen(x, net):\n    return net[1](x @ net[0].weight.detach().T + net[0].bias)\n"
    )
    monkeypatch.syspath_prepend(project)
    args = torch.randn(3, 8), nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2))
    assert len(nk.assert_correct(lambda x, net: net[1](net[0](x)), lambda x, net: net(x), args).figures) == 5
    script = nk.verify(__import__("frozen").first_frozen, lambda x, net: net(x), args).reproducer
    ran = subprocess.run([sys.executable, "-c", script], cwd=project, capture_output=True, text=True)
    assert "AssertionError: grad net" in ran.stderr and args[1][0].weight.grad is None


def test_what_cannot_be_judged_is_noted():
    layer, base, x = nn.Linear(8, 4), torch.randn(4, 8), torch.randn(3, 8)
    assert not nk.verify(layer, layer, (x,)).notes
    assert "shares memory" in str(nk.verify(torch.Tensor.add_, torch.Tensor.add_, (base[:2], base[2:])))


def test_a_result_in_another_position_does_not_pass():
    args = (torch.randn(5),)
    assert not nk.verify(lambda x: (None, x * 2), lambda x: (x * 2, None), args).passed
    assert not nk.verify(lambda x: {"y_max": x * 2}, lambda x: {"y_min": x * 2}, args).passed
    assert nk.verify(lambda x: x * 2, lambda x: (x * 2, None), args).passed


@pytest.mark.parametrize("stored, seen", [(torch.float8_e4m3fn, torch.uint8), (torch.uint8, torch.float8_e4m3fn)])
def test_a_write_through_a_view_of_another_dtype_is_judged(stored, seen):
    def store(new, cache, slots):
        cache.view(seen)[slots] = new.to(torch.float8_e4m3fn).view(seen)

    args = torch.randn(3, 16), torch.randn(8, 16).to(torch.float8_e4m3fn).view(stored), torch.tensor([5, 0, 2])
    assert nk.verify(store, store, args).verdict == "pass"
    assert nk.verify(lambda new, cache, slots: store(new[:2], cache, slots[:2]), store, args).verdict == "fail"
    assert nk.verify(lambda *_: None, store, args).verdict == "fail"


@pytest.mark.parametrize(
    "reference", [lambda x: x.clone().apply_(abs), lambda x: torch.from_dlpack(torch.to_dlpack(x)) * 2]
)
def test_a_reference_that_reads_raw_memory_is_inconclusive(reference):
    result = nk.verify(reference, reference, (torch.randn(4),))
    assert result.verdict == "inconclusive" and "data pointer" in result.cause
