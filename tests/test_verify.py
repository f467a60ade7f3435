"""`verify` and `audit` on any function or module, with no description of it."""

import copy
import math
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_kit as nk

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import modules  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def rows(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_sound_kernel_passes_and_one_that_drops_an_option_fails(dtype):
    args = rows(16, 300, dtype=dtype, grad=True), rows(300, dtype=dtype)
    result = nk.assert_correct(lambda x, w, eps: F.rms_norm(x, w.shape, w, eps), rms_norm, args, {"eps": 0.1})
    assert list(result.figures) == ["y", "grad x"] and result.sensitivity < 3e-3
    with pytest.raises(AssertionError, match="outside the budget"):
        nk.assert_correct(lambda x, w, eps: rms_norm(x, w), rms_norm, args, {"eps": 0.1})
    assert args[0].grad is None


def test_the_reference_says_where_a_kernel_may_round():
    def twice(x, weight):
        return rms_norm(x, 1.0) * weight

    args = rows(16, 300, dtype=torch.bfloat16), rows(300, dtype=torch.bfloat16)
    assert nk.verify(rms_norm, twice, args).verdict == "pass"
    assert nk.verify(twice, rms_norm, args).verdict == "fail"
    assert nk.verify(rms_norm, lambda x, w: F.rms_norm(x.double(), w.shape, w.double(), 1e-6), args).verdict == "pass"


WIDENED_LAYERS = {
    "log_softmax": lambda x: x.log_softmax(-1).exp(),
    "cross_entropy": lambda x: F.cross_entropy(x, torch.arange(len(x))) * 1.1,
    "gelu": F.gelu,
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(1, 2, 64, 64)] * 3),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
}


@pytest.mark.parametrize("layer", WIDENED_LAYERS.values(), ids=WIDENED_LAYERS)
def test_a_layer_after_float_is_held_to_float32_whatever_the_arguments_are(layer):
    x = rows(16, 512, dtype=torch.bfloat16)
    narrow, wide = (nk.assert_correct(*[lambda x: layer(x.float())] * 2, (given,)) for given in (x, x.float()))
    assert narrow.sensitivity == pytest.approx(wide.sensitivity, rel=0.3)
    assert nk.verify(lambda x: layer(x.float()) * 1.0005, lambda x: layer(x.float()), (x,)).verdict == "fail"


def test_flash_attention_against_a_widened_reference_is_told_what_it_needs():
    def widened(*qkv):
        return F.scaled_dot_product_attention(*(x.float() for x in qkv)).bfloat16()

    args = [rows(1, 2, 128, 64, dtype=torch.bfloat16) for _ in "qkv"]
    result = nk.verify(F.scaled_dot_product_attention, widened, args)
    assert result.verdict == "fail" and 'require="operands"' in result.cause
    for require in ("operands", "stepwise"):
        assert nk.verify(F.scaled_dot_product_attention, widened, args, require=require).passed


@pytest.mark.parametrize("size", [0.7, 1e-3])
def test_a_scalar_with_a_wide_budget_is_not_taken_for_one_that_cancels(size):
    x = torch.tensor([3.0, size], dtype=torch.bfloat16)
    result = nk.verify(*[lambda x: x[0] + x[1] - x[0]] * 2, (x,))
    assert result.verdict == "inconclusive" and "blind" in result.cause


def test_asking_for_gradients_that_nothing_requires_is_answered():
    assert "No gradient was judged" in str(nk.verify(torch.exp, torch.exp, (rows(8),), backward=True))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_cast_to_float8_or_to_an_integer_must_happen(dtype):
    def quantised(x):
        return (x * 7.3).to(dtype).float() / 7.3

    x = rows(64, 64)
    assert nk.verify(lambda x: (x / (1 / 7.3)).to(dtype).float() * (1 / 7.3), quantised, (x,)).verdict == "pass"
    assert nk.verify(torch.clone, quantised, (x,)).verdict == "fail"
    assert nk.verify(lambda x: (x * 7.3).to(dtype), lambda x: (x * 7.3).to(dtype), (x,)).verdict == "pass"
    assert nk.verify(lambda x: (x * 7.4).to(dtype), lambda x: (x * 7.3).to(dtype), (x,)).verdict == "fail"
    assert nk.verify(lambda q: q.float() * 2, lambda q: 2 * q.float(), (x.to(dtype),)).verdict == "pass"


def test_nested_and_integer_arguments_and_python_control_flow():
    def pooled(batch, lengths, *, scale):
        out = torch.zeros(len(lengths), batch["x"].shape[1])
        for at, (start, length) in enumerate(
            zip((lengths.cumsum(0) - lengths).tolist(), lengths.tolist(), strict=True)
        ):
            if length:
                out[at] = batch["x"][start : start + length].mean(0) * batch["weights"][at].item()
        return {"pooled": out * scale / out.abs().max().item(), "count": int((lengths > 0).sum()), "unused": None}

    args = {"x": rows(9, 8, grad=True), "weights": [rows(), rows(), rows()]}, torch.tensor([4, 0, 5])
    result = nk.verify(pooled, pooled, args, {"scale": 3.0})
    assert result.verdict == "pass" and list(result.figures) == ["count", "pooled", "grad batch['x']"]
    assert (
        nk.verify(lambda b, n, scale: pooled(b, n.flip(0), scale=scale), pooled, args, {"scale": 3.0}).verdict == "fail"
    )


def test_arguments_that_are_changed_in_place_are_judged_and_the_callers_stay():
    def update(cache, slots, new):
        cache[slots, 1:] += new[:, 1:].tanh()

    def spills(cache, slots, new):
        update(cache, slots, new)
        cache[0, 0] = 0

    args = rows(6, 4), torch.tensor([4, 1]), rows(2, 4)
    before = copy.deepcopy(args)
    assert list(nk.assert_correct(update, update, args).figures) == ["cache afterwards"]
    assert nk.verify(spills, update, args).verdict == nk.verify(lambda *_: None, update, args).verdict == "fail"
    assert "overwrote its input new" in nk.verify(lambda c, s, n: (update(c, s, n), n.zero_())[0], update, args).cause
    assert all(map(torch.equal, args, before))


def test_gradients_flow_through_writes_into_views():
    def formula(x):
        y = x * 2
        y[:, ::2].mul_(x[:, 1::2].clone())
        y.t()[1] = 0
        return x.exp_() + y

    x = rows(5, 6, grad=True)
    assert "grad x" in nk.assert_correct(formula, formula, (x,)).figures


def test_a_kernel_without_the_required_gradients_does_not_pass():
    x = rows(8, 8, grad=True)
    assert nk.verify(lambda x: x.detach().exp(), torch.exp, (x,)).verdict == "inconclusive"
    assert nk.verify(lambda x: x.detach().exp(), torch.exp, (x,), backward=False).verdict == "pass"
    assert "gradient" in nk.verify(lambda x: x.exp() + (x - x.detach()) / 100, torch.exp, (x,)).cause


def test_the_strides_of_an_argument_reach_the_kernel():
    assert nk.verify(lambda x: x.as_strided((8, 8), (8, 1)).exp(), torch.exp, (rows(8, 8).t(),)).verdict == "fail"


def test_modules_share_the_references_parameters_and_are_left_alone():
    def block():
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU())

    kernel, reference, x = block(), block(), rows(32, 8)
    result = nk.assert_correct(kernel, reference, (x,))
    assert {"grad 0.weight", "1.running_mean afterwards"} <= result.figures.keys() and "reference's" in result.notes[0]
    assert kernel[0].weight.grad is None and not kernel[1].running_mean.any() and not reference[1].running_mean.any()
    kernel[2] = nn.GELU("tanh")
    assert "tanh approximation" in nk.verify(kernel, reference, (x,)).cause
    with pytest.raises(nk.BadInput, match="matched by name"):
        nk.verify(nn.Linear(8, 16), reference, (x,))


@torch.library.custom_op("npu_kit_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@pytest.mark.parametrize(
    ("reference", "named"),
    [
        (opaque, "npu_kit_tests.opaque"),
        (lambda x: x.nextafter(x + 1), "aten.nextafter"),
        (lambda x: F.dropout(x, 0.5), "random"),
        (lambda x: x + torch.randn(8), "random"),
    ],
)
def test_what_the_budget_cannot_follow_is_named(reference, named):
    result = nk.verify(reference, reference, (rows(8, 8),))
    assert result.verdict == "inconclusive" and named in result.cause


def test_a_mask_that_is_in_doubt_at_some_places_leaves_the_others_judged():
    def floored(x):
        y = x * 3
        y[y < 0.1] = 0.1
        return y

    x = rows(300, 300, dtype=torch.bfloat16)
    assert [nk.verify(lambda x, f=f: floored(x) * f, floored, (x,)).verdict for f in (1, 1.02)] == ["pass", "fail"]


def test_ties_go_either_way():
    x = torch.randint(3, (64, 8)).float()
    assert nk.verify(lambda x: 7 - x.flip(-1).argmax(-1), lambda x: x.argmax(-1), (x,)).verdict == "pass"
    assert nk.verify(lambda x: x.argmin(-1), lambda x: x.argmax(-1), (x,)).verdict == "fail"
    assert nk.verify(lambda x: x.argmax(-1) * 1.01, lambda x: x.argmax(-1).float(), (x,)).verdict == "fail"
    assert nk.verify(torch.argmin, torch.argmin, (x.masked_fill(x == 2, math.nan),)).verdict == "pass"


def last_first(ids):
    return len(ids) - 1 - ids.flip(0).argsort(stable=True)


@pytest.mark.parametrize("is_computed", [False, True])
def test_equal_integers_may_be_sorted_in_the_order_that_a_kernel_returns(is_computed):
    def permute(order_of, rows_of=None):
        def run(x, ids):
            ids = x[:, :4].argmax(-1) if is_computed else ids
            return x[(rows_of or order_of)(ids)] * 1.5, order_of(ids).int()

        return run

    args, stable = (torch.randn(300, 16), torch.randint(4, (300,))), lambda ids: ids.argsort(stable=True)
    assert nk.verify(permute(last_first), permute(torch.argsort), args).passed
    assert nk.verify(permute(last_first), permute(torch.argsort), args, require="exact").verdict == "fail"
    assert nk.verify(permute(last_first), permute(stable), args).verdict == "fail"
    assert nk.verify(permute(last_first, stable), permute(torch.argsort), args).verdict == "fail"
    for wrong in (
        lambda ids: stable(ids).roll(1),
        lambda ids: stable(ids).index_fill(0, torch.tensor(1), stable(ids)[0]),
    ):
        assert nk.verify(permute(wrong), permute(torch.argsort), args).verdict == "fail"


def test_top_of_equal_integers_is_any_of_them():
    x = torch.randint(3, (64, 8))
    assert nk.verify(lambda x: 7 - x.flip(-1).argmax(-1), lambda x: x.argmax(-1), (x,)).passed
    assert nk.verify(lambda x: (x.amax(1), 7 - x.flip(1).argmax(1)), lambda x: tuple(x.max(1)), (x,)).passed
    assert nk.verify(lambda x: x.sort(stable=True)[1][:, -3:].flip(1), lambda x: x.topk(3)[1], (x,)).passed
    wrong = nk.verify(lambda x: x.argmin(-1), lambda x: x.argmax(-1), (x,))
    assert wrong.verdict == "fail" and "allow" not in str(wrong)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: nk.verify(torch.exp, "exp", (x,)), "reference must be"),
        (lambda x: nk.verify(torch.exp, torch.exp, ()), "no tensor"),
        (lambda x: nk.verify(torch.exp, torch.exp, (x,), eps=1), "eps"),
        (lambda x: nk.verify(torch.exp, lambda x: x @ x[:3], (x,)), "reference raised"),
        (lambda x: nk.audit(torch.exp, kernel=torch.exp), "args="),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises(nk.BadInput, match=named):
        call(rows(8, 8))


KERNELS = """
import torch

def reference(x, scale, shift=0.0):
    return x.softmax(-1) * scale + shift

def wide_rows_wrong(x, scale, shift=0.0):
    return reference(x if x.shape[-1] <= 1024 else x.clamp(max=1), scale, shift)

def example():
    return torch.randn(8, 48, requires_grad=True), torch.rand(48)

class Net(torch.nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.layer, self.factor = torch.nn.Linear(4, 3), factor

    def forward(self, x):
        return {"out": self.layer(x) * self.factor}
"""


def run(project, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=project, capture_output=True, text=True)


@pytest.fixture
def mine(project):
    (project / "mine.py").write_text(KERNELS)
    sys.path.insert(0, str(project))
    return __import__("mine")


@pytest.mark.slow
def test_an_audit_starts_from_an_example(mine, project):
    assert nk.audit(mine.reference, kernel=mine.reference, args=mine.example()).verdict == "pass"
    found = nk.audit(mine.reference, kernel=mine.wide_rows_wrong, args=mine.example(), kwargs={"shift": 1.0})
    assert found.verdict == "fail" and "1025" in found.cause and found.smallest.plot().axes
    assert "npu_kit" not in found.reproducer and "AssertionError" in run(project, "-c", found.reproducer).stderr


@pytest.mark.slow
def test_the_reproducer_of_a_module_needs_only_torch(mine, project):
    script = nk.verify(mine.Net(1.01), mine.Net(), (rows(2, 4),)).reproducer
    assert "npu_kit" not in script and "AssertionError: out" in run(project, "-c", script).stderr


@pytest.mark.slow
def test_a_grid_runs_a_kernel_against_its_reference(mine, project, cli):
    grid = (
        "grids:\n- {reference: 'mine:reference', example: 'mine:example', kernel: 'mine:wide_rows_wrong', device: cpu,"
    )
    (project / "grid.yml").write_text(
        grid + " shape: [4x64, 2x2000]}\n- {reference: 'torch:tanh', kernel: 'torch:sin'}"
    )
    assert cli("run", "grid.yml", "--out", "out")[0] == 1
    results = nk.load_results("out")
    assert list(results.verdict) == ["pass", "fail", "fail"]
    assert "against my reference" in (project / "out" / results.notebook[0]).read_text()


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
@pytest.mark.slow
def test_the_plugin_writes_a_run_folder(mine, project, workers):
    test = "import mine, npu_kit as nk\n" + "".join(
        f"def test_{name}():\n    nk.assert_correct(mine.Net({factor}), mine.Net(), (mine.example()[0][:, :4],))\n"
        for name, factor in (("right", 1), ("wrong", 1.01))
    )
    (project / "test_mine.py").write_text(test)
    printed = run(project, "-m", "pytest", "--npu-kit-report", "out", *workers).stdout
    assert "1 failed, 1 passed" in printed and "constant factor of 1.01" in printed
    results = nk.load_results("out")
    assert dict(zip(results.module, results.verdict, strict=True)) == {
        "test_mine.py::test_right": "pass",
        "test_mine.py::test_wrong": "fail",
    }
    assert (project / "out/report.html").exists() and (project / "out/junit.xml").exists()


def test_the_plugin_does_not_import_torch(project):
    (project / "test_plain.py").write_text(
        "import sys\ndef test():\n    assert 'npu_kit.runs.pytest_plugin' in sys.modules and 'torch' not in sys.modules"
    )
    assert "1 passed" in run(project, "-m", "pytest").stdout


@pytest.mark.usefixtures("without_causes")
@pytest.mark.parametrize("seed", range(6))
def test_a_fused_module(seed):
    net, x = modules.drawn(seed)
    assert modules.trial("it", net, (x,))


@pytest.mark.usefixtures("without_causes")
@pytest.mark.slow
def test_blocks_of_models_in_bfloat16():
    assert modules.trial("Llama", *modules.llama_block())
    assert modules.trial("ResNet", modules.ResNetBlock().bfloat16(), (rows(2, 64, 14, 14, dtype=torch.bfloat16),))


@pytest.mark.usefixtures("without_causes")
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_seeded_part_of_torchs_own_samples():
    import opinfo

    outcomes = {op.name: opinfo.trial(op, torch.float32, False, 2) for op in random.Random(0).sample(opinfo.op_db, 60)}
    counted = {name: outcome for name, outcome in outcomes.items() if outcome != opinfo.LEFT_OUT}
    assert not [outcome for outcome in counted.values() if outcome.startswith(("fail", "scaled"))]
    assert list(counted.values()).count("ok") >= 0.85 * len(counted), counted


def test_overflow_in_a_cast_is_no_common_scale():
    x = torch.cat([torch.randn(500), torch.full((20,), 1e5)])
    assert nk.verify(torch.Tensor.half, torch.Tensor.half, (x,)).verdict == "pass"


@pytest.mark.parametrize("function", [torch.logit, torch.rsqrt, lambda x: torch.linalg.cross(x, x.flip(0))])
def test_kernel_may_round_inside_an_op_only_if_torch_does(function):
    x = torch.rand(5, 3, generator=torch.Generator().manual_seed(1)).bfloat16()
    result = nk.verify(function, function, (x,))
    assert result.verdict == "pass" and nk.verify(lambda x: function(x) * 1.05, function, (x,)).verdict == "fail"

    def by_steps(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    rows = (torch.randn(64, 99) + 4).bfloat16()
    assert nk.verify(by_steps, lambda x: x.var(-1, correction=0), (rows,)).verdict == "fail"


@pytest.mark.parametrize(
    "reference", [lambda i: (i ^ (i >> 30)) * 0x3F58476D1CE4E5B9, lambda i: i.cumsum(0), torch.clone]
)
def test_the_last_bit_of_a_long_integer_counts(reference):
    args = (torch.randint(2**60, 2**62, (40,)),)
    assert nk.verify(reference, reference, args).verdict == "pass"
    assert nk.verify(lambda i: reference(i) ^ 1, reference, args).verdict == "fail"


def top_p(logits, stable=False, p=0.9):
    ranked, places = logits.float().sort(descending=True, stable=stable)
    chances = ranked.softmax(-1)
    beyond = chances.cumsum(-1) - chances > p
    return logits.masked_fill(beyond.scatter(1, places, beyond), -math.inf)


@pytest.mark.slow
def test_equal_logits_at_the_edge_of_a_nucleus_go_either_way():
    args = ((torch.randn(16, 40) * 4).round().bfloat16() / 2,)
    for kernel in (top_p, lambda x: top_p(x, stable=True), lambda x: top_p(x.flip(-1), stable=True).flip(-1)):
        assert nk.verify(kernel, top_p, args).verdict == "pass"
    assert nk.verify(lambda x: top_p(x, p=0.8), top_p, args).verdict == "fail"


def test_a_doubtful_mask_may_leave_inf_or_a_number():
    def min_p(x, dtype=torch.bfloat16, p=0.1006):
        return x.masked_fill(x.to(dtype).exp() < p, -math.inf)

    args = (rows(64, 500, dtype=torch.bfloat16) - 2,)
    assert not min_p(*args).equal(min_p(*args, torch.float64))
    assert nk.verify(min_p, min_p, args).verdict == "pass"
    assert nk.verify(lambda x: min_p(x, p=0.12), min_p, args).verdict == "fail"


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: torch.tensor([[row.exp().sum(), 1.0] for row in x]),
        lambda x: copy.deepcopy({"x": x})["x"].exp(),
        lambda x: (f"{x.sum():.3f}", x.exp())[1],
    ],
)
def test_a_reference_may_list_copy_and_print_its_tensors(reference):
    args = (rows(4, 5),)
    assert nk.verify(reference, reference, args).verdict == "pass"
    assert nk.verify(lambda x: reference(x) * 1.0001, reference, args).verdict == "fail"


@pytest.mark.parametrize("weight", [torch.randn(1000, 2)[:, 0], torch.randn(1000, 4).T], ids=["a column", "transposed"])
def test_a_kernel_that_ignores_strides_is_named(weight):
    def reference(x, weight):
        return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True)) * weight).to(x.dtype)

    def kernel(x, weight):
        return reference(x, weight.as_strided(weight.shape, torch.empty(weight.shape).stride()))

    result = nk.verify(kernel, reference, (torch.randn(4, 1000).half(), weight))
    assert result.verdict == "fail" and "ignores the strides of its input weight" in result.cause, result.cause
