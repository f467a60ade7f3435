"""`audit`, as its users call it. tests/test_zoo.py measures it on many more kernels."""

import runpy
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import audit_kernels as kernels
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_kit as nk
from npu_kit.cases.case import Case
from npu_kit.cases.parsing import LAYOUTS
from npu_kit.hunt.cases import Hunt
from npu_kit.hunt.lengths import lengths_of
from npu_kit.hunt.planning import TIERS
from npu_kit.hunt.trials import Trials
from npu_kit.ops import CATALOGUE
from npu_kit.reproducers.script import reproducer
from npu_kit.zoo import specimens

pytestmark = pytest.mark.slow
FAULTS = {  # kernel -> op, dtype, words of the cause, most elements in the smallest case
    "tanh_gelu": ("gelu", "float32", "tanh approximation", 2),
    "zero_tail": ("relu", "float32", "last, partial tile", 80),
    "tanh_tail": ("gelu", "float32", "tanh approximation of gelu; it fails only in the last, partial tile", 2),
    "ignores_strides": ("relu", "float16", "non-contiguous x (transposed)", 6),
    "spoils_its_input": ("relu", "float32", "overwrote its input x", 2),
    "writes_past_out": ("relu", "float32", "outside the bounds of out", 1),
    "slope_one_at_zero": ("relu", "bfloat16", "Only the gradient is wrong", 1),
    "stops_at_65536": ("relu", "float32", "beyond a size", 66000),
    "refuses_odd_rows": ("relu", "float32", "no tile for 33", 33),
    "returns_float32": ("relu", "float16", "should have the dtype float16", 1),
    "cuts_to_bfloat16": ("glu", "bfloat16", "truncates y toward zero", 2000),
    "bent_at_one_input": ("gelu", "float16", "no tested explanation fits", 1),
    "wobbles": ("exp", "float32", "no tested explanation fits", 1),
}


@cache
def audited(name):
    return nk.audit(FAULTS[name][0], dtype=FAULTS[name][1], device="cpu", kernel=getattr(kernels, name))


@cache
def cases_of(op, **keywords):
    return list(Hunt(Trials(Case.parse(op, **keywords), keywords), TIERS["quick"], ["out"], has_formats=True).cases())


def run_script(script, tmp_path):
    (path := tmp_path / "script.py").write_text(script, encoding="utf-8")
    runpy.run_path(str(path))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_named_and_shrunk(name):
    found, (_, _, words, elements) = audited(name), FAULTS[name]
    assert found.verdict == ("error" if name == "refuses_odd_rows" else "fail")
    assert words in found.cause
    assert torch.Size(found.smallest.case["shape"]).numel() <= elements
    assert eval(found.smallest.as_python()).verdict == found.verdict
    with pytest.raises(AssertionError, match="smallest case"):
        found.raise_on_failure()


@pytest.mark.parametrize("name", FAULTS)
def test_the_script_fails_with_the_kernel_and_passes_once_it_is_mended(name, tmp_path, monkeypatch):
    script = audited(name).reproducer
    assert "npu_kit" not in script and len(script) < 8000
    with pytest.raises(ValueError if name == "refuses_odd_rows" else AssertionError):
        run_script(script, tmp_path)

    def mended(x, out=None, **options):
        y = getattr(F if hasattr(F, op) else torch, op)(x.double(), **options).to(x.dtype)
        return y if out is None else out.copy_(y)

    op = FAULTS[name][0]
    monkeypatch.setattr(kernels, name, mended)
    run_script(script, tmp_path)


def test_torchs_gelu_that_leaves_out_unwritten_is_found_and_shown_with_torch_alone(tmp_path):
    out = torch.full((2, 2), 96.0).t()
    F.gelu(torch.ones(2, 2), out=out)
    if not (out == 96).all():
        pytest.skip("this CPU takes a gelu kernel without the fault")
    found = nk.audit("gelu", device="cpu")
    assert found.verdict == "fail" and "never writes" in found.cause and "out=" in found.cause
    assert "npu_kit" not in found.reproducer
    (tmp_path / "script.py").write_text(found.reproducer, encoding="utf-8")
    ran = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 1 and "got 96.0" in ran.stderr


@settings(max_examples=25)
@given(st.sampled_from(sorted(CATALOGUE)), st.sampled_from(LAYOUTS), st.booleans())
def test_a_script_passes_the_same_tensors_as_the_case(tmp_path_factory, op, layout, backward):
    case = min((case for _, case in cases_of(op) if 0 not in case.shape), key=lambda c: abs(sum(c.shape) - 12))
    seen = []

    def records(*inputs, **options):
        seen.append([None if x is None else (x.stride(), x.detach().clone()) for x in inputs])
        raise ZeroDivisionError

    result = nk.check(**case.keywords() | {"kernel": records, "layout": layout, "backward": backward, "device": "cpu"})
    script = reproducer(result, 10**6).replace("kernel = ...", "")
    with pytest.raises(ZeroDivisionError):
        exec(script, {"kernel": records})
    torch.testing.assert_close(seen[-1], seen[0], rtol=0, atol=0)


@pytest.mark.parametrize("op", ["relu", "glu", "gru", "attention", "conv2d"])
def test_the_hunt_covers_options_sizes_and_layouts_and_repeats_exactly(op):
    cases = [case for _, case in cases_of(op)]
    assert list(map(str, cases)) == [str(case) for _, case in cases_of(op)]
    assert list(map(str, cases)) != [str(case) for _, case in cases_of(op, seed=1)]
    for name, option in CATALOGUE[op].options.items():
        assert {case.options[name] for case in cases} == {option.default, *option.others}
    for axis in range(len(CATALOGUE[op].shape)):
        lengths = {lengths_of(case).get(axis) or 0 for case in cases}
        assert max(lengths) > (250 if (op, axis) == ("gru", 0) else 65536)
    assert {case.setting_for("layout", case.inputs[0].name, "data") for case in cases} >= set(LAYOUTS[1:])
    assert {case.format for case in cases if isinstance(case.format, int)} == {0, 2, 3, 4, 29}


@pytest.mark.parametrize(
    ("kernel", "shape", "words"),
    [
        ("gelu:always_tanh", (3, 700, 900), "tanh approximation"),
        ("norms:unbiased_variance", (40000, 16), "n - 1"),
        ("attention:scale_off_by_1_percent", (1, 4, 600, 16), "those of q times 1.01"),
    ],
)
def test_a_large_case_is_explained_from_a_piece_of_it(kernel, shape, words):
    (specimen,) = specimens(kernel)
    assert words in nk.check(specimen.op, kernel=specimen.kernel, shape=shape, device="cpu", backward=False).cause


def test_every_pair_of_options_meets():
    rows = [case.options for _, case in cases_of("gru")]
    for layers in (2, 3):
        for other, value in (("bidirectional", True), ("batch_first", True), ("bias", False)):
            assert any(row["num_layers"] == layers and row[other] == value for row in rows)


def test_a_given_option_is_kept():
    assert {case.options["approximate"] for _, case in cases_of("gelu", approximate="tanh")} == {"tanh"}
    assert nk.audit("gelu", kernel=lambda x, approximate: kernels.tanh_gelu(x), device="cpu", approximate="tanh").passed


def test_what_could_not_be_judged_is_listed():
    def only_matrices(x):
        if x.dim() != 2:
            raise NotImplementedError("matrices only")
        return torch.relu(x)

    found = nk.audit("relu", kernel=only_matrices, device="cpu")
    assert found.verdict == "pass" and found.cause is None and found.reproducer is None
    declined = [result for result in found.unjudged if result.verdict == "unsupported"]
    assert declined and all(len(result.case["shape"]) != 2 for result in declined)
    assert "matrices only" in str(found) and "no such parameter" in str(found)


def test_a_known_issue_is_known_and_one_that_is_gone_is_reported(tmp_path, monkeypatch):
    found = nk.audit("gelu", device="emu:a2", dtype="float16")
    assert found.verdict == "known" and "Remedy" in found.cause and "emulated" in str(found)
    assert found.families["storage formats"] and "did not occur" not in str(found)
    monkeypatch.chdir(tmp_path)
    entry = "- {name: old-bug, device: cpu, op: relu, summary: Once wrong, source: our tracker, remedy: upgrade}"
    Path("known-issues.yml").write_text(entry)
    assert "old-bug did not occur" in str(nk.audit("relu", device="cpu"))


def test_the_command_writes_scripts_and_sets_the_exit_status(cli, project):
    shutil.copy(kernels.__file__, project / "mine.py")
    shared = ("--device", "cpu", "--dtype", "fp32")
    assert cli("audit", "relu", *shared)[0] == 0
    status, printed = cli("audit", "relu", *shared, "--kernel", "mine:zero_tail", "--out", "found")
    assert status == 1 and "last, partial tile" in printed
    assert "from mine import zero_tail" in Path("found/reproduce_relu_float32.py").read_text(encoding="utf-8")
    for bad in (["rellu"], ["relu", "--set", "dim"], ["--kernel", "mine:zero_tail"], ["relu", "--dtype", "int4"]):
        assert cli("audit", *bad)[0] == 2
