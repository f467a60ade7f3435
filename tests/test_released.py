"""What users wrote for, and stored with, earlier releases. 7baaaab made the files in released/, but for 8a00d13/."""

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


@pytest.mark.slow
def test_its_grid_and_known_issues_give_the_same_cases_and_verdicts(cli):
    before = nk.load_results("run")
    assert cli("run", "grid.yml", "--out", "now", "--no-notebooks")[0] == 1
    now = nk.load_results("now")
    assert (list(now.id), list(now.verdict)) == (list(before.id), list(before.verdict))
    assert "4 cases compared" in cli("diff", "run", "now")[1]


def test_its_saved_call_is_judged_again():
    result = nk.reopen("call.safetensors")
    assert (result.op, result.verdict, result.emulated) == ("silu", "fail", True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gelu", "rules"])
def test_its_notebooks_run(name):
    cells = json.loads(Path(f"{name}.ipynb.json").read_text())["cells"]
    namespace = {}
    for cell in cells:
        exec("".join(cell["source"]), namespace)
        namespace |= {"kernels": "gelu:truncates"}  # one audit is enough
    assert namespace["result"].passed if name == "gelu" else namespace["trials"][0].verdict == "fail"


@pytest.mark.slow
def test_its_notebook_serves_as_a_grids_template(cli):
    Path("notebooks").mkdir()
    shutil.copy("gelu.ipynb.json", "notebooks/gelu.ipynb")
    assert cli("run", "grid.yml", "--out", "now", "--select", "gelu fp16")[0] == 0


def test_the_modules_that_its_docs_name():
    from npu_kit.report.plots import plot_results
    from npu_kit.zoo.gelu import always_tanh

    assert plot_results([nk.check("gelu", kernel=always_tanh, device="cpu")]).axes and "msprobe" in nk.rules.RULES


@pytest.mark.slow
def test_the_second_releases_run_folder_grid_and_known_issues_open_whole(cli, monkeypatch):
    monkeypatch.chdir("8a00d13")
    before = nk.load_results("run")
    assert list(before.verdict) == ["known", "known", "pass", "fail"] and before.sensitivity.notna().all()
    assert cli("report", "run")[0] != 2 and "lookup table" in Path("run/report.html").read_text()
    assert cli("run", "grid.yml", "--out", "now", "--no-notebooks")[0] == 1
    now = nk.load_results("now")
    assert (list(now.id), list(now.verdict)) == (list(before.id), list(before.verdict))


def test_the_second_releases_watch_folder_and_saved_calls_open_whole(cli):
    assert cli("report", "8a00d13/watched")[0] != 2 and "cumsum" in Path("8a00d13/watched/report.html").read_text()
    results = {result.op: result for result in map(nk.reopen, Path("8a00d13/watched/calls").iterdir())}
    assert {op: result.verdict for op, result in results.items()} == {"cumsum": "fail", "tanh": "fail"}
    assert "overwrote" in results["tanh"].cause


def test_the_second_releases_notebook_runs():
    namespace = {}
    for cell in json.loads(Path("8a00d13/silu.ipynb.json").read_text())["cells"]:
        exec("".join(cell["source"]), namespace)
    assert namespace["result"].passed


@pytest.mark.slow
def test_a_grid_reads_the_name_that_the_second_release_had_for_the_zoo(cli):
    Path("notebooks").mkdir()
    notebook = (SAMPLES.parents[1] / "notebooks/group_quant.ipynb").read_text()
    assert "npu_kit.zoo.quantised" in notebook
    Path("notebooks/group_quant.ipynb").write_text(notebook.replace("npu_kit.zoo.", "npu_kit_zoo."))
    Path("old.yml").write_text("grids:\n- {op: group_quant, kernel: 'npu_kit_zoo.quantised:plain_cast', device: cpu}")
    assert cli("run", "old.yml", "--out", "now")[0] == 1
    assert list(nk.load_results("now").verdict) == ["fail"]
