"""watch at the dispatcher: every call of a training step, faults in real ATen kernels, and an honest summary."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from watch_helpers import Skewed

import npu_kit as nk
from npu_kit.core import sampling

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from models import MODELS, trainer  # noqa: E402
from planted import planted  # noqa: E402

aten = torch.ops.aten


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_training_step_is_covered_raises_no_alarm_and_keeps_its_bits(name, dtype):
    step = trainer(name, dtype)
    with nk.watch(quiet=True) as found:
        watched = [*step(), torch.get_rng_state()]
    assert found.passed and found.coverage >= 0.95 and not found.first_non_finite, found
    assert all(map(torch.equal, watched, [*trainer(name, dtype)(), torch.get_rng_state()]))


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.act = nn.Embedding(20, 16), nn.BatchNorm1d(16), nn.ELU()

    def forward(self, ids):
        x = self.act(self.norm(self.embed(ids)))
        x = torch.cat([x.cos(), -x[:, :8]], 1).gather(1, ids[:, None].expand(-1, 20)).cumsum(0)
        return F.mse_loss(x * x.pow(2).add(1).rsqrt(), torch.ones_like(x))


def small_step(optimizer=torch.optim.AdamW, **options):
    torch.manual_seed(0)
    model, ids = Small(), torch.randint(20, (12,))
    optimizer = optimizer(model.parameters(), lr=0.01, **options)

    def step():
        model(ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()

    return step


FORWARD = "embedding native_batch_norm elu cos neg cat gather cumsum pow.Tensor_Scalar add.Tensor rsqrt mse_loss"
BACKWARD = "mse_loss_backward elu_backward native_batch_norm_backward embedding_dense_backward sin flip slice_backward"
UPDATE = "linalg_vector_norm reciprocal lerp_.Scalar addcmul_ sqrt addcdiv_ mul_.Tensor"


def overload(name):
    packet, _, own = name.partition(".")
    return getattr(getattr(aten, packet), own or "default")


@pytest.mark.slow
@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in f"{FORWARD} {BACKWARD} {UPDATE}".split()),
        ("_foreach_lerp_.Scalar", {"foreach": True}),
        ("_fused_adamw_", {"fused": True}),
    ],
)
def test_fault_in_one_kernel_is_blamed_on_it(name, options):
    step, own = small_step(**options), name.partition(".")[0]
    with planted(overload(name)), nk.watch(quiet=True) as found:
        step()
    blamed = {f.op for f in found.failures}
    assert own in blamed and blamed <= {own, "stack", "_foreach_norm", "_foreach_mul_"}, (
        found
    )  # on the CPU these call others


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.AdamW, {"fused": True, "amsgrad": True}),
        (torch.optim.Adam, {"fused": True, "weight_decay": 0.1, "maximize": True}),
        (torch.optim.Adagrad, {"fused": True, "lr_decay": 0.1}),
        *((kind, {"foreach": True}) for kind in (torch.optim.Adam, torch.optim.RMSprop, torch.optim.NAdam)),
    ],
)
def test_optimizers_are_covered(optimizer, options, dtype):
    torch.manual_seed(0)
    weights = [torch.randn(n, 33, dtype=dtype, requires_grad=True) for n in (1, 5, 40)]
    optimizer = optimizer(weights, lr=0.01, **options)
    with nk.watch(every=1, quiet=True) as found:
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
    assert found.verdict == "pass" and found.coverage == 1, found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_sgd_fails_exactly_where_torch_forgets_to_update(dtype):
    weight = torch.ones(64, dtype=dtype, requires_grad=True)
    weight.grad = torch.full_like(weight, 0.5)
    optimizer = torch.optim.SGD([weight], 0.25, momentum=0.5, nesterov=True, weight_decay=0.5, fused=True)
    with nk.watch(quiet=True) as found:
        optimizer.step()
    is_right = weight.eq(1 - 0.25 * (1 + 0.5 * 1)).all()  # torch 2.13 leaves a bfloat16 weight at 1
    assert found.verdict == ("pass" if is_right else "fail") and (is_right or dtype is torch.bfloat16)


def test_backward_kernel_is_placed_at_its_forward_call():
    step = small_step()
    with planted(aten.elu_backward.default), nk.watch(quiet=True) as found:
        step()
    (failure,) = found.failures
    assert (failure.module, failure.place.node) == ("act", "EluBackward0") and "1.002" in failure.result.cause


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_moved_values_must_be_exact(dtype):
    x = torch.randn(9, 40).to(dtype)
    with planted(aten.index_select.default, 1 + torch.finfo(dtype).eps, dtype), nk.watch(quiet=True) as found:
        x.index_select(0, torch.tensor([3, 1]))
    assert found.verdict == "fail"


@pytest.mark.parametrize("reentrant", [True, False])
def test_autocast_and_checkpointing_are_covered(reentrant):
    model = nn.Sequential(nn.Linear(16, 16), nn.ELU(), nn.Linear(16, 16))

    def step():
        with torch.autocast("cpu"):
            y = checkpoint(model, torch.randn(8, 16, requires_grad=True), use_reentrant=reentrant)
        y.float().square().sum().backward()

    with nk.watch(quiet=True) as found:
        step()
    assert found.verdict == "pass" and set(found.not_covered) <= {"linear (checkpointing cut it short)"}, found
    with planted(aten.elu_backward.default, 1.05, torch.bfloat16), nk.watch(quiet=True) as found:
        step()
    assert [(f.op, f.module) for f in found.failures] == [("elu_backward", "1")]


def test_call_at_which_checkpointing_stops_is_no_error():
    with nk.watch(quiet=True) as found:
        checkpoint(nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True), use_reentrant=False).sum().backward()
    assert not found.failures


def test_saved_kernel_call_reopens_and_its_reproducer_needs_only_torch(tmp_path):
    x, mask = torch.randn(3, 5), torch.rand(3, 5) < 0.3
    with planted(aten.masked_fill_.Scalar), nk.watch(tmp_path, quiet=True) as found:
        x.clone().masked_fill_(mask, -math.inf)
    (failure,) = found.failures
    again = nk.reopen(failure.saved)
    assert (again.op, again.verdict, again.cause) == ("masked_fill_", "fail", failure.result.cause)
    assert nk.reopen(failure.saved, device="cpu").verdict == "pass"
    assert "npu_kit" not in again.reproducer
    exec(again.reproducer, {})
    with planted(aten.masked_fill_.Scalar), pytest.raises(AssertionError, match="got .* want"):
        exec(again.reproducer, {})
    assert "torch.ops.aten.masked_fill_.Scalar" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("op", ["aten::from_file", "aten::save", "aten::__class__", "os:system"])
def test_saved_call_can_name_only_a_kernel_that_computes(tmp_path, op):
    with Skewed("erf"), nk.watch(tmp_path, quiet=True) as found:
        torch.randn(9).erf()
    path = found.failures[0].saved
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["npu_kit_call"]) | {"op": op}
    save_file(load_file(path), other := tmp_path / "other.safetensors", {"npu_kit_call": json.dumps(header)})
    with pytest.raises(nk.BadInput, match="does not describe"):
        nk.reopen(other)


@torch.library.custom_op("watched::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_much_left_out_is_no_pass_anywhere(tmp_path):
    with nk.watch(tmp_path, quiet=True) as found:
        opaque(opaque(opaque(torch.ones(3)))).relu()
    assert (found.verdict, found.coverage, found.exit_status) == ("inconclusive", 0.25, 1)
    assert "25%" in (first := str(found).partition("\n")[0]) and "watched.opaque (no reference) ×3" in first
    assert 'failures="2"' in (tmp_path / "junit.xml").read_text()
    assert "Only 25% of the calls" in (tmp_path / "report.html").read_text()


def test_kernel_that_goes_round_torch_is_counted():
    with nk.watch(quiet=True) as found:
        y = torch.empty(4)
        y.numpy()[:] = 1  # as a Triton kernel writes through a pointer
        y + 1
    assert found.coverage == 0.5 and not found.passed and "a kernel outside torch" in str(found)


@pytest.mark.slow
def test_compiled_code_keeps_its_bits_and_is_no_pass():
    script = """if True:
        import torch, npu_kit as nk
        compiled, x = torch.compile(lambda x: (x.sin() * 3 + 1).cos()), torch.randn(99).bfloat16()
        with nk.watch(quiet=True) as found:
            y = compiled(x)
            [x.relu() for _ in range(99)]
        assert torch.equal(y, compiled(x)) and not torch.equal(y, (x.sin() * 3 + 1).cos())
        assert found.verdict == "inconclusive" and "torch.compile" in found.cause, found
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


class Nicked(Skewed):
    """Spoils one element of a kernel's result."""

    def __init__(self, kernel, index):
        super().__init__()
        self.kernel, self.index = kernel, index

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ == self.kernel and all(n > 100 for n in result.shape):
            result[self.index] += 1
        return result


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize("corner", [(0, 0), (0, -1), (-1, 0), (-1, -1)])
@pytest.mark.parametrize("kernel", ["erf", "addmm", "mm"])
@pytest.mark.slow
def test_sample_of_a_large_call_includes_its_corners(kernel, corner):
    layer, x = nn.Linear(600, 700), torch.randn(500, 600)
    with Nicked(kernel, corner), nk.watch(quiet=True) as found:
        layer(x).erf().sum().backward()
    (failure,) = found.failures
    assert not failure.result.sampled and failure.op == ("erf" if kernel == "erf" else "linear")


@pytest.mark.slow
def test_sampled_pass_says_so_and_whole_finds_what_it_missed():
    x = torch.randn(4000, 4000)
    with Nicked("erf", (1234, 2345)), nk.watch(quiet=True) as found:
        x.erf()
    (result,) = found.results
    assert result.passed and result.judged_share < 0.01 and "sampled rows" in " ".join(result.notes)
    assert "sampled rows" in str(found)
    with Nicked("erf", (1234, 2345)), nk.watch(whole=True, quiet=True) as found:
        x.erf()
    assert found.results[0].figures["y"].failed_from == (1234, 2345)


@settings(max_examples=25, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=3, max_size=3), st.integers(0, 11), st.booleans())
def test_samples_pass_a_sound_kernel_and_fail_a_scaled_one(shape, which, is_scaled):
    torch.manual_seed(0)
    x, (a, b, c) = torch.randn(shape), shape
    kernel, call = [
        ("add", lambda: x + torch.randn(b, 1)),
        ("amax", lambda: x.amax(1)),
        ("cumsum", lambda: x.cumsum(0)),
        ("cat", lambda: torch.cat([x, x[:, :1]], 1)),
        ("baddbmm", lambda: torch.baddbmm(torch.randn(b), x, x.mT, alpha=2)),
        ("embedding", lambda: F.embedding(torch.randint(b, (a, 7)), x[0])),
        ("bmm", lambda: x.requires_grad_().bmm(torch.randn(a, c, 20)).backward(torch.randn(a, b, 20))),
        ("convolution", lambda: nn.Conv2d(b, 20, 1)(x[..., None]).backward(torch.randn(a, 20, c, 1))),
        ("convolution", lambda: nn.Conv1d(b, 20, 1)(x)),
        ("linalg_vector_norm", lambda: x.norm(dim=(0, 2), keepdim=True)),
        ("max_pool2d_with_indices", lambda: F.max_pool2d(x, 1)),
        (
            "_scaled_dot_product_flash_attention_for_cpu",
            lambda: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
        ),
    ][which]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "LARGE", 1), patch.setattr(sampling, "_LIMITS", ((1, 4),))
        with Skewed(kernel, when=lambda: is_scaled), nk.watch(quiet=True) as found:
            call()
    assert found.verdict == ("fail" if is_scaled else "pass"), found


class Clobbering(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (aten.cumsum.default, aten._softmax.default, aten._foreach_neg.default):
            tree_leaves(args)[0].numpy()[-1] = 0
        return result


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("cumsum", lambda x: x.cumsum(0)),
        ("softmax", lambda x: x.softmax(0)),
        ("_foreach_neg", lambda x: torch._foreach_neg([x])),
    ],
)
def test_right_result_with_a_spoilt_input_fails(op, call, tmp_path):
    with Clobbering(), nk.watch(tmp_path, quiet=True) as found:
        call(torch.randn(8, 16))
    (failure,) = found.failures
    assert failure.op == op and "overwrote its input" in nk.reopen(failure.saved).cause


def test_writes_that_a_call_declares_are_no_damage():
    x, norm = torch.randn(8, 16), nn.BatchNorm1d(16)
    with nk.watch(quiet=True) as found:
        x.add_(x), torch.exp(x, out=x), x[:4].copy_(x[4:]), torch.relu_(x), nn.functional.silu(x, True), norm(x)
    assert found.passed and found.coverage == 1
