"""What users wrote for, and stored with, the release 7baaaab. That release made the files in released/."""

import json
import shutil
from pathlib import Path

import pytest

import npu_kit as nk

SAMPLES = Path(__file__).with_name("released")


@pytest.fixture(autouse=True)
def stored(project):
    shutil.copytree(SAMPLES, project, dirs_exist_ok=True)


def test_its_run_folder_opens_whole(cli):
    results = nk.load_results("run")
    assert list(results.verdict) == ["known", "known", "pass", "fail"] and results.sensitivity.isna().all()
    assert cli("report", "run")[0] != 2 and "narrow accumulator" in Path("run/report.html").read_text()


def test_its_grid_and_known_issues_give_the_same_cases_and_verdicts(cli):
    before = nk.load_results("run")
    assert cli("run", "grid.yml", "--out", "now", "--no-notebooks")[0] == 1
    now = nk.load_results("now")
    assert (list(now.id), list(now.verdict)) == (list(before.id), list(before.verdict))
    assert "4 cases compared" in cli("diff", "run", "now")[1]


def test_its_saved_call_is_judged_again():
    result = nk.reopen("call.safetensors")
    assert (result.op, result.verdict, result.emulated) == ("silu", "fail", True)


@pytest.mark.parametrize("name", ["gelu", "rules"])
def test_its_notebooks_run(name):
    cells = json.loads(Path(f"{name}.ipynb.json").read_text())["cells"]
    namespace = {}
    for cell in cells:
        exec("".join(cell["source"]), namespace)
        namespace |= {"kernels": "gelu:truncates"}  # one audit is enough
    assert namespace["result"].passed if name == "gelu" else namespace["trials"][0].verdict == "fail"


def test_its_notebook_serves_as_a_grids_template(cli):
    Path("notebooks").mkdir()
    shutil.copy("gelu.ipynb.json", "notebooks/gelu.ipynb")
    assert cli("run", "grid.yml", "--out", "now", "--select", "gelu fp16")[0] == 0


def test_the_modules_that_its_docs_name():
    from npu_kit.report.plots import plot_results
    from npu_kit.zoo.gelu import always_tanh

    assert plot_results([nk.check("gelu", kernel=always_tanh, device="cpu")]).axes and "msprobe" in nk.rules.RULES
