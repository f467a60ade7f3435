"""`npu-kit watch` and `npu-kit judge` on saved calls."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from watch_helpers import Skewed

import npu_kit as nk
from npu_kit.capture import saved
from npu_kit.capture.places import Place
from npu_kit.capture.recorded import Recorded
from npu_kit.cases.calls import drawn_call
from npu_kit.cases.case import Case
from npu_kit.devices.torch_kernels import TORCH_KERNELS
from npu_kit.ops import CATALOGUE

FAULT = f"""
import sys; sys.path.append({str(Path(__file__).parent)!r})
import torch, watch_helpers
with watch_helpers.Skewed("tanh"):
    torch.randn(8).tanh()
"""


@pytest.fixture
def watch(cli, tmp_path, monkeypatch):
    """Runs a script's text under the command, in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(text, *options):
        Path("script.py").write_text(textwrap.dedent(text))
        return cli("watch", "--out", "out", *options, "script.py")

    return run


def records(folder):
    return [json.loads(line) for line in Path(folder, "results.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_script_runs_as_under_python(tmp_path):
    (tmp_path / "my dir").mkdir()
    (tmp_path / "my dir" / "beside.py").write_text("WORD = 'found'")
    (tmp_path / "my dir" / "train.py").write_text(
        "import os, sys, torch, beside\n"
        "torch.manual_seed(0); torch.set_num_threads(2); os.chdir('..')\n"
        "x = torch.randn(64, 700, requires_grad=True)\n"
        "for _ in range(2): (x @ torch.randn(700, 64)).sigmoid().sum().backward()\n"
        "print(__name__, sys.argv, beside.WORD, x.grad.double().sum().item().hex(), torch.get_num_threads())\n"
    )
    arguments = ["my dir/train.py", "--out", "-h", "--", "a b"]
    plain, watched = (
        subprocess.run([sys.executable, *prefix, *arguments], cwd=tmp_path, capture_output=True, text=True)
        for prefix in ([], ["-m", "npu_kit.cli", "watch", "--out", "out"])
    )
    assert (watched.returncode, watched.stdout) == (0, plain.stdout), watched.stderr
    assert {record["source"] for record in records(tmp_path / "out")} == {"my dir/train.py:4", "my dir/train.py:5"}


@pytest.mark.parametrize(
    ("text", "status", "printed"),
    [
        ("import torch; torch.ones(3).relu()", 0, "PASS"),
        ("import torch; torch.ones(3).relu(); raise SystemExit(0)", 0, "PASS"),
        ("import torch; torch.ones(3).relu(); raise SystemExit(7)", 7, "PASS"),
        ("import torch; torch.ones(3).relu(); 1 / 0", 1, "ZeroDivisionError"),
        ("print('idle')", 1, "No call"),
        ("def broken(:", 1, "SyntaxError"),
        (FAULT, 1, "script.py:5"),
        (FAULT + "sys.exit(3)", 3, "FAIL"),
    ],
)
def test_exit_status(watch, text, status, printed):
    got, output = watch(text)
    assert got == status and printed in output
    assert all(Path("out", name).exists() for name in ("results.jsonl", "report.html", "junit.xml"))


def test_strict_fails_a_known_issue(watch):
    text = "import torch; torch.nn.functional.gelu(torch.linspace(-4, 4, 99))"
    assert watch(text, "--device", "emu:a2")[0] == 0
    assert watch(text, "--device", "emu:a2", "--strict")[0] == 1


def test_module(watch, cli):
    Path("some_tests.py").write_text(
        "import unittest, torch\nclass T(unittest.TestCase):\n    def test(self): torch.ones(3).exp()\n"
    )
    assert cli("watch", "--out", "out", "-m", "unittest", "-q", "some_tests")[0] == 0
    assert [record["source"] for record in records("out")] == ["some_tests.py:3"]


@pytest.mark.parametrize("arguments", [["absent.py"], ["-m", "absent"], ["-m"], ["--devise", "cpu", "script.py"]])
def test_bad_command_leaves_no_folder(watch, cli, arguments):
    assert cli("watch", "--out", "out", *arguments)[0] == 2
    assert not Path("out").exists()


@pytest.mark.slow
def test_failure_outlives_a_crash(tmp_path):
    (tmp_path / "crash.py").write_text(FAULT + "import os; os._exit(9)")
    command = [sys.executable, "-m", "npu_kit.cli", "watch", "--out", "out", "crash.py"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 9
    assert not nk.reopen(tmp_path / "out" / records(tmp_path / "out")[0]["saved"]).passed


@pytest.mark.parametrize("where", ["file", "calls", "run", "the same folder"])
def test_judge_repeats_the_verdict(watch, cli, where):
    watch(FAULT)
    (before,) = records("out")
    path = {"file": f"out/{before['saved']}", "calls": "out/calls"}.get(where, "out")
    out = "out" if where == "the same folder" else "out/again"
    for _ in range(2):
        assert cli("judge", path, "--out", out)[0] == 1
        (after,) = records(out)
        assert all(after[key] == before[key] for key in ("verdict", "cause", "figures", "source", "environment"))
        assert Path(out, after["saved"]).exists() and Path("out", before["saved"]).exists()
    assert cli("judge", path, "--out", "replayed", "--device", "cpu")[0] == 0


@pytest.fixture
def call(tmp_path):
    with nk.watch(tmp_path / "run", quiet=True) as found, Skewed("tanh"):
        torch.randn(8).tanh()
    return found.calls[0].saved


def rewrite(path, tensors=lambda tensors: tensors, **changes):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["npu_kit_call"]) | changes
    kept = {name: x.clone() for name, x in load_file(path).items()}
    save_file(tensors(kept), path, {"npu_kit_call": json.dumps(header)})


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "Cannot read"),
        (lambda path: path.write_bytes(b""), "Cannot read"),
        (lambda path: save_file({"weight": torch.ones(3)}, path), "no call that npu_kit saved"),
        (lambda path: rewrite(path, format_version=3), "format version 3"),
        (lambda path: rewrite(path, format_version=2), "does not describe a call"),
        (lambda path: rewrite(path, op="this:that"), "no op"),
        (lambda path: rewrite(path, options={"kernel": "this:that"}), "no options"),
        (lambda path: rewrite(path, environment={}), "environment.device"),
        (lambda path: rewrite(path, lambda t: {"input.x": t["input.x"]}), "lacks the outputs"),
        (lambda path: rewrite(path, lambda t: t | {"input.z": torch.ones(1)}), "input.z"),
    ],
)
def test_bad_saved_call_is_refused_alone_and_costs_one_entry_among_others(call, cli, tmp_path, damage, complaint):
    (tmp_path / "run" / "calls" / "whole.safetensors").write_bytes(call.read_bytes())
    damage(call)
    status, printed = cli("judge", call, "--out", tmp_path / "alone")
    assert status == 2 and complaint in printed and "this" not in sys.modules
    assert cli("judge", call.parent, "--out", tmp_path / "both")[0] == 1
    assert [record["verdict"] for record in records(tmp_path / "both")] == ["fail", "error"]


def test_nothing_to_judge_is_bad_input(cli, tmp_path):
    assert cli("judge", tmp_path / "absent", "--out", tmp_path / "out")[0] == 2
    assert cli("judge", tmp_path, "--out", tmp_path / "out")[0] == 2


def test_kernel_error_in_a_replay_is_saved_with_its_inputs(tmp_path, monkeypatch):
    def broken(x):
        raise RuntimeError("the device is gone")

    monkeypatch.setitem(TORCH_KERNELS, "relu", broken)
    with nk.watch(tmp_path, device="cpu", quiet=True) as found:
        torch.randn(8).relu()
    monkeypatch.undo()
    result = nk.reopen(found.calls[0].saved)
    assert result.verdict == "error" and "the device is gone" in result.cause
    assert nk.reopen(found.calls[0].saved, device="cpu").passed


@settings(max_examples=40)
@given(st.sampled_from(sorted(CATALOGUE)), st.sampled_from(["float32", "float16", "bfloat16"]), st.booleans())
def test_any_call_is_read_back_as_it_was_saved(tmp_path_factory, op, dtype, backward):
    drawn = drawn_call(Case.parse(op, dtype=dtype, backward=backward))
    inputs, outputs = list(drawn.inputs), [torch.randn(shape) for shape in drawn.output_shapes]
    grads = drawn.grad_outputs
    before = Recorded(op, drawn.options, inputs, outputs, grads, grads and [inputs[0]] + [None] * (len(inputs) - 1))
    place, path = Place("层.0", "a b.py:1", ("a b.py:1",)), tmp_path_factory.getbasetemp() / "call.safetensors"
    saved.save(path, before, place)
    after, place_after = saved.load(path)
    assert (after.op, after.options, place_after) == (op, drawn.options, place)
    for group in ("inputs", "outputs", "grad_outputs", "grad_inputs"):
        torch.testing.assert_close(getattr(after, group), getattr(before, group), rtol=0, atol=0)
