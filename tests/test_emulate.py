"""`npu-kit emulate`, in real processes."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent
pytestmark = needs_the_stand_in = pytest.mark.skipif(
    find_spec("torch_npu") is not None or torch.__version__ < "2.12",
    reason="the stand-in needs torch 2.12, and no torch_npu",
)


def emulate(*arguments, cwd, **variables):
    command = [sys.executable, "-m", "npu_kit.cli", "emulate", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=900)


def assert_all_pass(*files, cwd):
    done = emulate("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, cwd=cwd, PYTHONDONTWRITEBYTECODE="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in", done.stdout, re.MULTILINE), done.stdout  # and none skipped


@pytest.mark.slow
def test_the_npu_backend_and_the_hardware_tests_pass_on_the_stand_in(tmp_path):
    assert_all_pass(TESTS / "inside_stand_in.py", TESTS / "test_hardware.py", cwd=tmp_path)


@pytest.mark.slow
def test_a_test_file_in_torch_npus_style_runs_unchanged_and_can_fail(tmp_path):
    done = emulate(TESTS / "torch_npu_style.py", "-v", cwd=tmp_path)
    outcomes = dict(re.findall(r"^(test_\w+) .*?(ok|FAIL|ERROR)$", done.stderr, re.MULTILINE | re.DOTALL))
    assert outcomes.pop("test_gelu_is_not_the_erf_form") == "FAIL" and done.returncode == 1, done.stderr
    assert list(outcomes.values()) == ["ok"] * 5, done.stderr


@pytest.mark.slow
def test_a_script_gets_its_arguments_its_chip_and_its_exit_status(tmp_path):
    (tmp_path / "my script.py").write_text(
        "import sys, torch, torch_npu\n"
        "x = torch.tensor([12.0, -1.0]).half().npu()\n"
        "print(sys.argv[1:], torch.npu.get_device_name(), x.exp()[0].item(), x.sqrt()[1].item(), x.double().dtype)\n"
        "x.cumsum(0), x.cumsum(0)\n"
        "sys.exit(7)\n"
    )
    done = emulate("--chip", "910A", "my script.py", "--chip", "-h", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "['--chip', '-h'] Ascend910A 65504.0 0.0 torch.float32\n")
    assert "an emulated Ascend910A" in done.stderr
    assert "Device do not support double dtype now" in done.stderr
    assert done.stderr.count("CAUTION: The operator 'aten::cumsum'") == 1
    assert "plain CPU kernels (calls): aten::cumsum (2), aten::sqrt (1)." in done.stderr


@pytest.mark.slow
def test_watch_sees_fused_ops_on_the_stand_in(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch, torch_npu\n"
        "x = torch.randn(8, 64).half().npu().requires_grad_()\n"
        "torch_npu.npu_swiglu(torch.nn.functional.gelu(x)).backward(torch.ones(8, 32).half().npu())\n"
    )
    done = emulate("-m", "npu_kit.cli", "watch", "--out", "run", "model.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    records = map(json.loads, (tmp_path / "run" / "results.jsonl").read_text().splitlines())
    assert {record["op"]: record["verdict"] for record in records} == {
        "gelu": "known",
        "swiglu": "pass",
        "_to_copy": "pass",
    }


def test_a_real_torch_npu_is_never_shadowed(cli, tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    status, printed = cli("emulate", "-m", "json.tool")
    assert status == 2
    assert "never shadows" in printed


def test_an_old_torch_is_named(cli, monkeypatch):
    monkeypatch.setattr(torch, "UntypedStorage", object)
    status, printed = cli("emulate", "-m", "json.tool")
    assert status == 2
    assert "needs torch 2.12 or later" in printed


@pytest.mark.parametrize(
    ("arguments", "complaint"), [(["absent.py"], "no script absent.py"), (["--chip", "a9", "-m", "json.tool"], "'a9'")]
)
def test_bad_arguments_install_nothing(cli, arguments, complaint):
    status, printed = cli("emulate", *arguments)
    assert status == 2
    assert complaint in printed
    assert "torch_npu" not in sys.modules
