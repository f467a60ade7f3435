"""`with nk.watch()`: places, sampling, saved calls, and that the program cannot tell."""

import json
import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from watch_helpers import Skewed, of_catalogue, skew_layer

import npu_kit as nk
from npu_kit import reopen, watch
from npu_kit.capture import findings
from npu_kit.capture.live import sampling, watcher


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.1)) for _ in range(3)))


def records(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def has_backward(finding):
    return "backward" in finding.result.required


def test_fault_is_pinned_to_its_layer_saved_and_reported(tmp_path):
    model = layers()
    skew_layer(model[1][1], "gelu")
    with watch(tmp_path) as found:
        model(torch.randn(4, 8)).sum().backward()
    assert [(f.module, f.result.op) for f in found.failures] == [("1.1", "gelu")]
    assert found.verdict == "fail" and "1.1" in found.cause
    with pytest.raises(AssertionError, match="1.1"):
        found.raise_on_failure()
    first, *rest = records(tmp_path)
    assert (first["module"], first["verdict"], first["calls"]) == ("1.1", "fail", 1)
    assert {record["verdict"] for record in rest} == {"pass"} and not any(record["saved"] for record in rest)
    assert reopen(tmp_path / first["saved"]).figures == found.results[0].figures
    page = (tmp_path / "report.html").read_text()
    assert first["source"] in page and "Coverage: 100% of the calls" in page
    assert 'failures="1"' in (tmp_path / "junit.xml").read_text()


def test_source_is_the_line_that_made_the_call():
    with watch(quiet=True) as found:
        F.relu(torch.randn(3)), (line := sys._getframe().f_lineno)
    assert found.calls[0].source.endswith(f"test_watch.py:{line}") and found.calls[0].module is None


def test_two_models_at_one_line_are_told_apart():
    models = [layers(), layers()]
    skew_layer(models[1][2][0], "addmm")
    x = torch.randn(4096, 8)
    with watch(quiet=True) as found, torch.no_grad():
        for model in models:
            model(x)
    assert [f.module for f in found.failures] == ["2.0"]


def train(context):
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu")
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(2, 5, 16)
    with context:
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            fused = model.eval()(x)
    return [*model.parameters(), fused, torch.get_rng_state(), torch.tensor([np.random.rand(), random.random()])]


@pytest.mark.slow
@pytest.mark.parametrize("device", [None, "emu:950"])
def test_training_gives_the_same_bits_and_random_state(device):
    assert all(map(torch.equal, train(watch(device=device, quiet=True)), train(torch.enable_grad())))


def test_attention_module_is_opened_and_its_fast_path_kept():
    model, x = nn.MultiheadAttention(16, 2, batch_first=True), torch.randn(2, 5, 16)
    with torch.device("cpu"), watch(quiet=True) as found:
        model(x, x, x)
    assert len(of_catalogue(found)) == 6 and found.passed
    with watch(quiet=True) as found:
        model(x, x, x, need_weights=False)[0].backward(x)
        with torch.no_grad():
            model.eval()(x, x, x)
    assert sorted(f.result.op for f in found.calls if has_backward(f)) == ["attention", "linear", "linear"]
    assert not found.failures and found.not_covered == {"_native_multi_head_attention (no rule)": 1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_judged_on_the_operands_that_the_kernel_saw(dtype):
    shared, x = nn.Linear(32, 32), torch.randn(8, 32, requires_grad=True)
    with watch(quiet=True) as found:
        with torch.autocast("cpu", dtype):
            once = shared(x)
            twice = shared(once[:6])
            loss = F.cross_entropy(twice, torch.arange(6))
        loss.backward()
    assert found.passed, found
    linears = [r for r in found.results if r.op == "linear"]
    assert [list(r.figures) for r in linears] == [["y", "grad x", "grad weight", "grad bias"]] * 2
    assert {r.case["dtype"] for r in linears} == {str(dtype).removeprefix("torch.")}


def test_linear_is_held_to_the_fused_grade_unless_torch_splits_it():
    layer, x = nn.Linear(32, 32).bfloat16(), torch.randn(4, 6, 32).bfloat16()
    with watch(quiet=True) as found:
        for given_x in (x, x.transpose(0, 1)):
            layer(given_x)
    assert found.passed
    assert {r.case["shape"][0]: r.required["forward"] for r in found.results} == {4: "fused", 6: "stepwise"}


def test_recurrent_op_that_autocast_only_partly_narrows_is_not_covered():
    with watch(quiet=True) as found, torch.autocast("cpu"):
        nn.GRU(8, 8)(torch.randn(3, 2, 8))
    assert list(found.not_covered) == ["gru (autocast mixes precisions within it)"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_are_judged_backward(reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = layers()

        def forward(self, x):
            return checkpoint(self.body, x, use_reentrant=reentrant)

    def step():
        model = Checkpointed()
        model(torch.randn(4, 8, requires_grad=True)).backward(torch.randn(4, 8))
        return [p.grad for p in model.parameters()]

    with watch(quiet=True) as found:
        watched = step()
    assert found.passed and all(map(torch.equal, watched, step()))
    assert {f.module for f in found.calls if has_backward(f)} == {f"body.{i}.{j}" for i in range(3) for j in range(2)}


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, lambda: torch.device("cpu"), torch.autograd.detect_anomaly]
)
@pytest.mark.filterwarnings("ignore:Anomaly")
def test_settings_of_the_program_do_not_reach_the_reference(context):
    model = layers()
    with context(), watch(quiet=True) as found:
        model(torch.randn(4, 8))
    assert found.passed and len(of_catalogue(found)) == 6


def test_default_dtype_is_neither_used_nor_changed():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with watch(quiet=True) as found:
            layers()(torch.randn(4, 8))
        assert found.passed and torch.get_default_dtype() is torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_program_counts_the_same_flops():
    def flops():
        with FlopCounterMode(display=False) as counter:
            layers()(torch.randn(4, 8)).sum().backward()
        return counter.get_total_flops()

    with watch(quiet=True) as found:
        watched = flops()
    assert found.passed and watched == flops()


def test_partial_repeated_and_second_order_backward_passes():
    x, w = (torch.randn(6, 6, requires_grad=True) for _ in range(2))
    with watch(quiet=True) as found:
        y = torch.tanh(x @ w)
        (dx,) = torch.autograd.grad(y, x, torch.randn(6, 6), create_graph=True)
        dx.backward(torch.randn(6, 6))
    assert found.passed
    assert {f.op: list(f.result.figures) for f in of_catalogue(found)} == {
        "tanh": ["y", "grad x"],
        "matmul": ["y", "grad a"],
    }


def test_calls_inside_a_custom_function_are_judged():
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.tanh()

        @staticmethod
        def backward(ctx, grad):
            return grad.sigmoid()

    with watch(quiet=True) as found:
        Custom.apply(torch.randn(4, requires_grad=True)).backward(torch.randn(4))
    assert found.passed and {r.op for r in found.results} == {"tanh", "sigmoid"}


def test_input_that_is_overwritten_later_is_judged_as_it_was():
    x = torch.randn(4, 8, requires_grad=True).clone()
    with watch(quiet=True) as found:
        y = x.sigmoid()
        x.zero_()
        y.backward(torch.randn(4, 8))
    assert found.passed and has_backward(found.calls[0])


def test_fault_in_a_tensor_subclass_is_caught():
    class Drifting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result + 0.01 if func is F.gelu else result

    with watch(quiet=True) as found:
        F.gelu(torch.randn(4, 8).as_subclass(Drifting)).tanh()
    assert [(r.op, r.verdict) for r in found.results] == [("gelu", "fail"), ("tanh", "pass")]


def test_errors_pass_through_and_the_report_is_still_written(tmp_path):
    start, asks = threading.Thread.start, torch.overrides.has_torch_function
    with pytest.raises(RuntimeError, match="cannot be multiplied"), watch(tmp_path):
        torch.randn(2, 3).relu() @ torch.randn(2, 3)
    assert [record["op"] for record in records(tmp_path)] == ["relu"]
    assert (start, asks) == (threading.Thread.start, torch.overrides.has_torch_function)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.slow
def test_a_call_that_is_judged_on_several_threads_finishes():
    script = """if True:
        import torch, npu_kit as nk
        torch.set_num_threads(2)
        with nk.watch(quiet=True) as found:
            torch.randn(2200, 1000, requires_grad=True).tanh().backward(torch.ones(2200, 1000))
        assert [(r.op, r.verdict, len(r.figures)) for r in found.results] == [("tanh", "pass", 2)], found
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_threads_are_watched_and_forked_workers_are_not():
    class Items(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.ones(3).exp()

    with watch(quiet=True) as found:
        thread = threading.Thread(target=torch.tanh, args=[torch.randn(3)])
        thread.start(), thread.join()
        if hasattr(os, "fork"):
            assert len(list(torch.utils.data.DataLoader(Items(), num_workers=1, multiprocessing_context="fork"))) == 2
    assert [r.op for r in found.results] == ["tanh"]


def test_compiled_code_runs_and_our_own_checks_are_not_watched():
    x = torch.randn(4, 8)
    with watch(quiet=True) as found:
        y = torch.compile(lambda x: x.tanh() * 2, backend="eager", fullgraph=True)(x)
        assert nk.check("softmax", device="emu").passed
    assert torch.equal(y, x.tanh() * 2) and "softmax" not in [r.op for r in found.results]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiler", [torch.jit.script, lambda model: torch.compile(model, backend="eager")])
def test_transformer_layer_still_compiles(compiler):
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    with watch(quiet=True):
        y = compiler(model)(x)
    torch.testing.assert_close(y, model(x))


def test_one_watch_inside_another():
    model, x = nn.MultiheadAttention(16, 2), torch.randn(5, 2, 16)
    with watch(quiet=True) as outer, watch(quiet=True) as inner:
        model(x, x, x, need_weights=False)[0].backward(x)
    assert outer.passed and [has_backward(f) for f in (*of_catalogue(inner), *of_catalogue(outer))] == [True] * 6


def test_each_rank_has_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        with watch(tmp_path, quiet=True):
            torch.ones(3).relu()
    assert len(records(tmp_path / "rank0")) == len(records(tmp_path / "rank1")) == 1


@pytest.mark.parametrize(("size", "every", "judged"), [(8, None, 8), (2**15, None, 3), (8, 25, 4)])
def test_repeats_are_sampled(size, every, judged):
    x = torch.randn(size)
    with watch(every=every, quiet=True) as found:
        for _ in range(100):
            x.relu()
    assert [(f.calls, f.judged) for f in found.calls] == [(100, judged)]


@given(st.integers(1, 3000), st.booleans())
def test_samples_grow_as_the_logarithm_of_the_calls(count, is_small):
    group, samples = sampling.Group("relu", findings.Finding(None), is_small), []
    for group.finding.calls in range(1, count + 1):  # noqa: B020
        samples += [group.finding.calls] * group.is_due(None)
    assert samples[0] == 1 and len(samples) <= 1 + count.bit_length() and samples[-1] * 10 > count


def test_late_fault_replaces_the_earlier_passes(tmp_path):
    with watch(tmp_path, quiet=True):
        for step in range(40):
            with Skewed("tanh", when=lambda step=step: step > 20):
                torch.randn(8).tanh()
    assert [(r["verdict"], r["calls"]) for r in records(tmp_path)] == [("fail", 40)]


def test_ever_new_shapes_and_places_are_bounded(monkeypatch):
    with watch(quiet=True) as found:
        for length in range(1, 300):
            torch.ones(length).relu()
    assert len(found.calls) == sampling.FORMS_PER_PLACE + 1 and sum(f.calls for f in found.calls) == 299
    monkeypatch.setattr(sampling, "MAX_GROUPS", 5)
    with watch(quiet=True) as found:
        for _ in range(30):
            nn.Linear(2, 2)(torch.ones(2))
    assert len(found.calls) == 6


def test_backward_is_judged_after_a_warm_up_without_one():
    model, x = nn.Linear(256, 256), torch.randn(4, 256)
    with watch(quiet=True) as found:
        for step in range(8):
            y = model(x)
            if step:
                y.backward(x)
    assert [(f.judged, has_backward(f)) for f in of_catalogue(found)] == [(2, True)]


def test_layers_that_do_not_fit_in_one_step_get_their_turn_in_the_next(monkeypatch):
    monkeypatch.setattr(watcher, "MAX_HELD", 700_000)
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))), torch.randn(4, 256)
    for steps in (1, 3):
        with watch(quiet=True) as found:
            for _ in range(steps):
                model(x).backward(x)
        assert len(of_catalogue(found)) == 3 and sum(map(has_backward, found.calls)) == steps


def test_replay_judges_the_other_device(tmp_path):
    x = torch.randn(16, 64, requires_grad=True)
    with watch(tmp_path, device="emu:910a", quiet=True) as found, Skewed("tanh"):
        torch.tanh(F.gelu(x)).backward(torch.randn(16, 64))
        x.bfloat16().relu()
    verdicts = [(f.op, f.result.verdict) for f in of_catalogue(found)]
    assert verdicts == [("gelu", "known"), ("tanh", "pass"), ("relu", "unsupported")]
    assert all(record["emulated"] for record in records(tmp_path)) and "emulated" in str(found)
    assert has_backward(of_catalogue(found)[1])


def test_saved_calls_are_limited_and_replaced_by_the_next_run(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "MAX_SAVED_CALLS", 2)
    with watch(tmp_path, quiet=True), Skewed("gelu"):
        layers()(torch.randn(4, 8))
    assert len(list(tmp_path.glob("calls/*"))) == 2
    assert sum("Not saved" in " ".join(record["notes"]) for record in records(tmp_path)) == 1
    with watch(tmp_path, quiet=True):
        torch.ones(3).relu()
    assert not list(tmp_path.glob("calls/*")) and len(records(tmp_path)) == 1


@pytest.mark.parametrize("keywords", [{"device": "tpu"}, {"every": 0}, {"require": "best"}])
def test_bad_arguments_are_refused_before_the_program_runs(keywords):
    with pytest.raises(nk.BadInput), watch(**keywords):
        pytest.fail("the block ran")


def test_results_of_a_grid_are_not_overwritten(tmp_path):
    (tmp_path / "results.jsonl").write_text("{}\n")
    with pytest.raises(nk.BadInput, match="would be lost"), watch(tmp_path):
        pass
    assert (tmp_path / "results.jsonl").read_text() == "{}\n"
