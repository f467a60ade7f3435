"""The `npu` backend with the real torch_npu, on a mock of CANN. It shows calls and failures, and no numerics."""

import json
import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
from runs import records

BUILT = Path(os.environ.get("NPU_KIT_CONTRACT", Path(__file__).parents[1] / ".contract"))
WHY_NOT = (BUILT / "missing").read_text() if (BUILT / "missing").exists() else "run `make contract` first"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (BUILT / "cann/lib64").exists(), reason=WHY_NOT)]
KIT = ("-m", "npu_kit.cli")


@pytest.fixture
def python(tmp_path):
    def run(*arguments, sourced=True, **variables):
        cann = BUILT / "cann"
        toolkit = {"ASCEND_HOME_PATH": cann, "ASCEND_OPP_PATH": cann / "opp", "LD_LIBRARY_PATH": cann / "lib64"}
        variables |= {
            "PYTHONPATH": f"{BUILT / 'site'}:{Path(__file__).parent}",
            "MOCK_CANN_LOG": tmp_path / "log",
            **(toolkit if sourced else {}),
        }
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        command = ["-c", textwrap.dedent(arguments[0])] if "\n" in arguments[0] else arguments
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([sys.executable, *command], cwd=tmp_path, env=environment, timeout=600, **pipes)
        return done.returncode, done.stdout

    return run


def launches(folder):
    return [json.loads(line) for line in (folder / "log").read_text().splitlines()]


@pytest.mark.parametrize(
    ("variables", "select"),
    [({}, ""), ({"MOCK_CANN_VERSION": "8.2.RC1"}, ""), ({"MOCK_CANN_CHIP": "Ascend950PR_9599"}, "reaches")],
    ids=["CANN 9.1", "CANN 8.2", "the 950"],
)
def test_the_contract(python, variables, select):
    inside = str(Path(__file__).with_name("contract") / "inside.py")
    options = ["-q", "-c", os.devnull, "--noconftest", "-p", "no:cacheprovider", "-k", select]
    status, printed = python("-m", "pytest", inside, *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **variables)
    assert status == 0, printed[-6000:]


def test_the_second_card_may_be_the_first_to_be_used(python, tmp_path):
    status, printed = python("""
        import npu_kit as nk
        for op in ("relu", "tanh"):
            assert nk.check(op, device="npu:1").figures["grad x"].passed
    """)
    assert status == 0, printed
    assert {launch["card"] for launch in launches(tmp_path)} == {1}


def test_workers_spread_over_the_cards(python, tmp_path):
    (tmp_path / "grid.yml").write_text("grids: [{op: [relu, tanh], shape: 8x8, seed: 1..150, device: npu}]")
    status, printed = python(*KIT, "run", "grid.yml", "--out", "out", "--no-notebooks", "--workers", "2")
    assert status == 0, printed
    assert {record["environment"]["device"] for record in records(tmp_path / "out")} == {"npu:0", "npu:1"}
    assert {launch["card"] for launch in launches(tmp_path)} == {0, 1}


@pytest.mark.parametrize("culprit", ["nk.check('tanh', device='npu')", "swallowed()"])
def test_no_verdict_follows_an_asynchronous_error(python, culprit):
    status, printed = python(f"""
        import contextlib, os, torch, npu_kit as nk

        def swallowed():
            with contextlib.suppress(RuntimeError):
                torch.ones(2).npu().tanh().cpu()

        assert nk.check("relu", device="npu").verdict == "pass"  # and its results stay in the card's memory
        os.environ["MOCK_CANN_FAIL"] = "aclnnTanh"
        assert not {culprit}
        later = [nk.check("relu", device="npu"), nk.check("relu", device="npu", seed=1), nk.audit("relu", device="npu")]
        assert all(each.verdict == "error" and "no more kernels" in each.cause for each in later), later
        x = torch.randn(8, 8).npu()
        with nk.watch(quiet=True) as found:
            x.relu()
        assert found.verdict == "inconclusive" and "no more kernels" in found.cause, found
    """)
    assert status == 0, printed


@pytest.mark.parametrize(
    ("how", "words"),
    [("FAIL", "aclnnTanh"), ("CRASH", "The mock of CANN aborts in aclnnTanh")],
)
def test_an_error_in_one_entry_point_costs_only_its_audit(python, tmp_path, how, words):
    command = ["audit", "tanh", "relu", "sigmoid", "--device", "npu", "--dtype", "float32", "--out", "out"]
    status, printed = python(*KIT, *command, MOCK_CANN_SKEW="aclnnSigmoid", **{f"MOCK_CANN_{how}": "aclnnTanh"})
    found = records(tmp_path / "out")
    assert status == 1, printed
    assert {r["op"]: r["verdict"] for r in found} == {"tanh": "error", "relu": "pass", "sigmoid": "fail"}, printed
    assert words in found[0]["cause"]


def test_a_crash_keeps_the_last_words_of_the_runtime(python):
    status, printed = python("import npu_kit\nnpu_kit.check('relu', device='npu')", MOCK_CANN_CRASH="aclnnRelu")
    assert status < 0 and "The mock of CANN aborts in aclnnRelu" in printed


def test_a_recurrent_cell_that_raises_names_the_remedies(python):
    script = "import npu_kit\nprint(npu_kit.check('lstm_cell', device='npu').cause)"
    _, printed = python(script, MOCK_CANN_FAIL="DynamicRNNV2")
    assert "NPU_FUZZY_COMPILE_BLACKLIST" in printed and "jit_compile=True" in printed


def test_with_the_compatible_gelu_from_the_start_the_tanh_form_fails(python, tmp_path):
    script = "import npu_kit\nprint(npu_kit.check('gelu', device='npu', backward=False))"
    _, printed = python(script, TORCH_NPU_USE_COMPATIBLE_IMPL=1)
    if "aclnnGeluV2" not in {launch["name"] for launch in launches(tmp_path)}:
        pytest.skip("this torch_npu has no such switch")
    assert "FAIL: gelu" in printed and "tanh" in printed


def test_an_unsourced_toolkit_is_explained(python):
    for command, wanted in {"doctor": 0, "audit": 2}.items():
        status, printed = python(*KIT, command, sourced=False)
        assert (status, "set_env.sh" in printed, "Traceback" in printed) == (wanted, True, False), printed


def test_a_survey_is_replayed_without_the_card(python, tmp_path, cli):
    status, printed = python(*KIT, "survey", "relu", "tanh", "--seeds", "1", MOCK_CANN_SKEW="aclnnTanh")
    assert status == 1 and "rejects 3 of 6" in printed and "no evidence about hardware" in printed, printed
    zipfile.ZipFile(tmp_path / "survey.zip").extract("results.jsonl", tmp_path)
    said = {record.get("title"): record["verdict"] for record in records(tmp_path)}
    assert said["The assumption that the chip table matches the runtime"] == "pass"
    assert (
        said["The assumption that swiglu activates the first half and geglu the second"] == "fail"
    )  # it computes none
    assert "The float16 matmul adds" in printed and "rsqrt in float16 is off" in printed
    assert cli("judge", tmp_path / "survey.zip", "--out", tmp_path / "again")[0] == 1
    again = sorted((record["op"], record["verdict"], record["emulated"]) for record in records(tmp_path / "again"))
    assert again == [("relu", "pass", True)] * 3 + [("tanh", "fail", True)] * 3
