"""`nk.drift`: the total against a real float64 copy, the shares, the advice and the report."""

import copy
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import npu_kit as nk

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from models import made  # noqa: E402
from planted import planted  # noqa: E402


def loss(out):
    return out.loss


def layers(dtype, *more):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ELU(inplace=True), *more, nn.Linear(64, 8))
    return model.to(dtype), torch.randn(16, 32).to(dtype)


def energy(y):
    return y.double().square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "bert", "resnet"])
def test_total_is_that_of_a_float64_copy_and_the_shares_add_up_to_it(name, dtype):
    model, batch = made(name, dtype)
    found = nk.drift(model.eval(), (), batch, metric=loss, advice=False)
    wide = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
    assert found.value == model(**batch).loss.item()
    assert found.total == pytest.approx(found.value - model.double()(**wide).loss.item(), rel=0.01, abs=1e-6)
    assert found.explained == pytest.approx(found.total, rel=0.05)
    sizes = [abs(each.share) for each in found.shares]
    assert sizes == sorted(sizes, reverse=True) and not any(each.is_fault for each in found.shares) and not found.notes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kernel", ["elu_", "addmm"])
def test_planted_fault_ranks_first_and_is_marked(kernel, dtype):
    model, x = layers(dtype)
    with planted(getattr(torch.ops.aten, kernel).default, 1.03, dtype):
        found = nk.drift(model, (x,), metric=energy)
    assert (found.shares[0].op, found.shares[0].is_fault, found.advice) == (kernel, True, None)
    assert {each.op for each in found.shares if each.is_fault} == {kernel}
    assert found.explained == pytest.approx(found.total, rel=0.05)


def test_advice_is_what_a_user_gets_who_follows_it():
    class Offset(nn.Module):
        def forward(self, x):
            return (x + 300) - 300

    model, x = layers(torch.bfloat16, Offset())
    found = nk.drift(model, (x,), metric=energy)
    assert found.advice.modules == ["2"] and abs(found.advice.remaining) < abs(found.total) / 5
    model[2].register_forward_pre_hook(lambda _, given: given[0].float())
    model[2].register_forward_hook(lambda _, given, y: y.bfloat16())
    assert energy(model(x)).item() - found.true_value == pytest.approx(found.advice.remaining, rel=1e-3)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_model_in_training_and_the_random_stream_are_left_as_they_were(context):
    model, x = layers(torch.bfloat16, nn.BatchNorm1d(64), nn.Dropout(0.5))
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with context():
        found = nk.drift(model, (x,), metric=energy)
    assert torch.equal(stream, torch.get_rng_state()) and all(
        map(torch.equal, state.values(), model.state_dict().values())
    )
    assert 0 < abs(found.total) < 0.01 and found.explained == pytest.approx(found.total, rel=0.05)


def test_autocast_charges_the_casts_of_the_weights():
    model, x = layers(torch.float32)
    found = nk.drift(torch.autocast("cpu")(model.forward), (x,), metric=energy)
    assert found.true_value == pytest.approx(energy(model.double()(x.double())).item(), rel=1e-12)
    assert "_to_copy" in found.ops and found.explained == pytest.approx(found.total, rel=0.05)


def test_choice_that_falls_otherwise_in_float64_is_named():
    x, prizes = torch.tensor([0.0, 0.001]).bfloat16(), torch.tensor([1.0, 5.0])
    found = nk.drift(lambda x: prizes[(x + 1).argmax(0, keepdim=True)].sum(), x)
    assert (found.total, found.shares[0].op, found.shares[0].kind) == (-4, "argmax", "choice")


def test_what_cannot_be_followed_is_said():
    @torch.library.custom_op("drifting::narrow_only", mutates_args=())
    def narrow_only(x: torch.Tensor) -> torch.Tensor:
        assert x.dtype is torch.bfloat16
        return x * 1.05

    x = torch.randn(64).bfloat16()
    found = nk.drift(lambda x: energy(narrow_only(x.sin())), x)
    assert "narrow_only could not be followed" in str(found) and not found.findings.passed
    nk.register(narrow_only, lambda x: x * 1)
    found = nk.drift(lambda x: energy(narrow_only(x.sin())), x)
    assert (found.shares[0].op, found.shares[0].kind, found.notes) == ("narrow_only", "fault", [])


def test_nan_metric_points_to_its_origin():
    found = nk.drift(lambda x: x.log().sum(), -torch.ones(3).half())
    assert math.isnan(found.total) and found.findings.first_non_finite.op == "log" and "NaN" in found.notes[0]


@pytest.mark.parametrize(
    ("metric", "words"), [(None, r"shape \(16, 8\)"), (lambda y: 1.0, "not float"), (3, "function")]
)
def test_bad_metric_is_refused(metric, words):
    model, x = layers(torch.float16)
    with pytest.raises(nk.BadInput, match=words):
        nk.drift(model, (x,), metric=metric)


NPU_MODEL = """
import torch, torch_npu

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gamma = torch.nn.Linear(32, 64), torch.nn.Parameter(torch.randn(32))

    def forward(self, x):
        heads = torch_npu.npu_swiglu(self.up(torch_npu.npu_rms_norm(x, self.gamma)[0]))
        return torch_npu.npu_fusion_attention(heads, heads, heads, 2, "BSH", scale=0.25)[0]

torch.manual_seed(0)
model, x = torch.nn.Sequential(Block()).half().npu(), torch.randn(2, 9, 32).half().npu()

def loss():
    return model(x).float().square().mean()
"""


@pytest.mark.slow
def test_command_runs_on_a_device_without_float64_and_writes_the_tree(tmp_path):
    (tmp_path / "ported.py").write_text(NPU_MODEL)
    command = [sys.executable, "-m", "npu_kit.cli", "drift", "ported:loss", "--emulate", "--out", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "do not support double" not in done.stderr, done.stdout + done.stderr
    assert "npu_rms_norm in 0: rounding" in done.stdout and "emulated" in done.stdout and "note:" not in done.stdout
    modules = json.loads((tmp_path / "out" / "run.json").read_text())["modules"]
    assert f"drift {modules['0.up']['drift']:+.2e}" in (tmp_path / "out" / "report.html").read_text()
    assert "data:image/png;base64,iVBOR" in (tmp_path / "out" / "report.html").read_text()
