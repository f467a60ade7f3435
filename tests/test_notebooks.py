"""What nbval does not check of the committed notebooks, and that it does turn red."""

import ast
import os
import re
import subprocess
import sys

import nbformat
import papermill
import pytest
import torch

import npu_kit as nk
from npu_kit.cases.case import Case
from npu_kit.ops import CATALOGUE
from npu_kit.report import notebook
from tools.notebooks import FOLDER, TEMPLATE, all_notebooks, flaws, in_step, read, tagged

NOTEBOOKS = all_notebooks()
TERMS = {"z": "z", "σ": "sigma", "sensitivity": "sensitivity", "grade": "grade", "known": "known", "budget": "budget"}
OWN_OP = """
from npu_kit.ops.op import Op, Option

leaky = Op("leaky", lambda x, slope: x.clamp_min(0) + slope * x.clamp_max(0), options={"slope": Option(0.5)})
"""


def run_cells(path, **parameters):
    """The notebook's code in this process, with parameters injected as papermill does."""
    namespace = {}
    for cell in read(path).cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
            namespace |= parameters if tagged(cell, "parameters") else {}
    return namespace


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_committed_notebook_is_executed_and_clean(path):
    assert flaws(read(path)) == [], f"run: python tools/notebooks.py {path.stem}"


@pytest.mark.parametrize("op", CATALOGUE)
def test_an_op_has_a_lesson_and_then_the_shared_cells(op):
    found = read(FOLDER / f"{op}.ipynb")
    assert [(c.source, c.metadata) for c in found.cells] == [
        (c.source, c.metadata) for c in in_step(found, CATALOGUE[op])
    ], f"run: python tools/notebooks.py {op}"
    assert any(cell.source.startswith("## Where it loses precision") for cell in found.cells)
    assert any("image/png" in output.get("data", ()) for cell in found.cells for output in cell.get("outputs", ()))


@pytest.mark.parametrize("op", CATALOGUE)
def test_the_parameters_are_the_keywords_of_check_and_only_a_few_are_unfolded(op):
    _, _, folded, shown, *rest = read(FOLDER / f"{op}.ipynb").cells
    assert folded.metadata.jupyter.source_hidden and tagged(shown, "parameters")
    common, rare = {}, {}
    exec(shown.source, {}, common)
    exec(folded.source, {}, rare)
    assert {"dtype", "shape", "device", "kernel"} <= common.keys() and len(common) <= 8
    assert sorted([*common, *rare]) == sorted([*Case.keys(CATALOGUE[op]), "strict", "saved"])
    assert notebook.case_from(common | rare) == Case.parse(op).keywords(brief=True)

    # A later cell that assigned one of these would change the next run's case, or the verdict of this one.
    nodes = ast.walk(ast.parse("\n".join(cell.source for cell in rest if cell.cell_type == "code")))
    assigned = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    assert [name for name in assigned if name in {*common, *rare, "case", "result"}] == ["case", "result"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_term_links_to_the_glossary_where_it_first_appears(path):
    prose = "\n".join(cell.source for cell in read(path).cells if cell.cell_type == "markdown")
    prose = re.sub(r"\$\$.*?\$\$|\$.*?\$|`(?!known`).*?`|known elsewhere", "", prose, flags=re.DOTALL)
    for term, heading in TERMS.items():
        first = re.search(rf"\b{term}\b(”?\]\([./]+docs/glossary.md#{heading}\))?", prose)
        assert not first or first[1], f"link the first {term!r}"


def test_the_start_page_leads_to_every_guide():
    start = read(FOLDER / "00_start.ipynb").cells[0].source
    guides = [path.name for path in NOTEBOOKS if path.parent.name == "guides"]
    assert guides and re.findall(r"\(guides/(.*?)\)", start) == guides  # in their reading order


def test_a_notebook_shows_its_cause_once():
    outputs = [o.get("data", o) for cell in read(FOLDER / "gelu.ipynb").cells for o in cell.get("outputs", ())]
    shown = "".join(o.get("text/html") or o.get("text/plain") or o["text"] for o in outputs)
    assert shown.count("TORCH_NPU_USE_COMPATIBLE_IMPL") == 1


def test_the_guard_refuses_a_notebook_that_was_never_executed():
    blank = read(FOLDER / "gelu.ipynb")
    for cell in blank.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    assert "it was not executed from top to bottom" in flaws(blank)


@pytest.mark.parametrize("path", ["/home/someone/run.py", r"C:\Users\someone", f"{FOLDER}/gelu.ipynb"])
def test_the_guard_refuses_a_machine_path(path):
    leaky = read(FOLDER / "gelu.ipynb")
    next(cell for cell in leaky.cells if tagged(cell, "lesson")).outputs[0].text = f"saved to {path}"
    assert "a path of this machine" in flaws(leaky)[0]


@pytest.mark.slow
def test_a_wrong_kernel_turns_a_notebook_red_under_nbval(tmp_path):
    """The notebook is the committed one, untouched. The kernels behind it compute abs(x)."""
    startup = tmp_path / "ipython" / "profile_default" / "startup"
    startup.mkdir(parents=True)
    (startup / "fault.py").write_text(
        "import npu_kit.devices.launch\nnpu_kit.devices.launch._kernel_for = lambda *_: lambda x: x.abs()\n"
    )
    nbformat.write(read(FOLDER / "relu.ipynb"), tmp_path / "relu.ipynb")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "--color=no", "relu.ipynb"],
        cwd=tmp_path,
        env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 1
    assert "relu in float32: fail" in done.stdout  # an output that differs from the committed one
    assert "AssertionError" in done.stdout and "FAIL: relu" in done.stdout  # and the closing assertion
    assert "2 failed" in done.stdout


@pytest.mark.slow
def test_plain_papermill_refuses_a_misspelt_parameter(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="Unknown parameter 'dtpye'. Did you mean 'dtype'"):
        papermill.execute_notebook(
            FOLDER / "gelu.ipynb", tmp_path / "out.ipynb", {"dtpye": "float16"}, progress_bar=False
        )


def test_papermill_sets_every_parameter_folded_or_not(tmp_path):
    given = {"dtype": "float16", "shape": "2x4x5x5", "values": "normal(0, 2)", "device": "emu:950", "seed": 3}
    given |= {"kernel": "torch:conv2d", "variant": "fused", "backward": "false", "form": "out", "format": 2}
    given |= {"layout": "offset", "absent": "bias", "weight_dtype": "float32", "repeats": 2, "reuses": "x"}
    given |= {"call_history": "same_memory", "unused_values": "constant(1)", "allow": {"abs": 1e-3, "why": "a table"}}
    given |= {"require": "stepwise", "dtypes": "kernel", "normwise": "true", "may_be_zero": "true", "hf32": "true"}
    given |= {"prec": 0.1, "prec16": 0.2, "stride": 2, "padding": 2, "dilation": 2, "groups": 2}
    given |= {"out_channels": 6, "kernel_size": 2, "op": "conv2d"}
    assert given.keys() == set(Case.keys(CATALOGUE["conv2d"]))
    path = tmp_path / "out.ipynb"
    papermill.execute_notebook(FOLDER / "conv2d.ipynb", path, given, prepare_only=True)
    namespace = {}
    for cell in read(path).cells[2:6]:  # the folded cell, the common parameters, papermill's own, and the case
        exec(cell.source, namespace)
    assert Case.parse(**namespace["case"]) == Case.parse(**given) and namespace["case"].keys() == given.keys()


def test_parameters_may_be_the_strings_that_papermill_sends():
    strings = {"shape": "[4, 6]", "backward": "false", "dim": "0", "prec": "1e-3", "strict": "false", "format": "29"}
    ran = run_cells(FOLDER / "glu.ipynb", device="emu", **strings)
    assert ran["result"].formats == {"x": 29} and ran["result"].figures["y"].shape == (2, 6)
    assert ran["cpu"].passed and "format" not in ran["cpu"].case


def test_strict_fails_a_known_deviation():
    assert run_cells(FOLDER / "gelu.ipynb", device="emu:a2")["result"].verdict == "known"
    with pytest.raises(AssertionError, match="KNOWN"):
        run_cells(FOLDER / "gelu.ipynb", device="emu:a2", strict="true")


@pytest.mark.parametrize(
    ("parameters", "verdict"), [({"kernel": lambda x: 1 / 0}, "ERROR"), ({"format": 29}, "UNSUPPORTED")]
)
def test_without_figures_only_the_last_cell_raises(parameters, verdict):
    with pytest.raises(AssertionError, match=verdict):
        run_cells(FOLDER / "relu.ipynb", device="cpu", **parameters)


@pytest.mark.parametrize("parameters", [{"options": {"slope": 0.25}}, {"slope": "0.25"}])
def test_any_op_runs_an_own_op(tmp_path, monkeypatch, parameters):
    (tmp_path / "notebook_ops.py").write_text(OWN_OP)
    monkeypatch.syspath_prepend(tmp_path)
    result = run_cells(TEMPLATE, op="notebook_ops:leaky", device="cpu", **parameters)["result"]
    assert result.passed and result.case["slope"] == 0.25


def test_the_parameters_that_the_notebook_verify_suggests_show_its_fault():
    cells = read(FOLDER / "verify.ipynb").cells
    namespace = {}
    with pytest.raises(AssertionError, match="FAIL: rms_norm float16"):
        for cell in (cell for cell in cells if cell.cell_type == "code"):
            exec(cell.source, namespace)
            if tagged(cell, "parameters"):
                exec("\n".join(re.findall(r"`(\w+ = .*?)`", cells[2].source)), namespace)


def test_a_notebook_reopens_a_saved_call(tmp_path):
    x = torch.linspace(-3, 3, 35).view(5, 7)
    with nk.watch(tmp_path, require="exact", quiet=True):  # so that it fails, and is saved
        torch.nn.functional.gelu(x)
    with pytest.raises(AssertionError, match="FAIL: gelu float32 5x7"):
        run_cells(FOLDER / "gelu.ipynb", saved=str(next(tmp_path.rglob("*.safetensors"))))


def test_the_cpu_path_leaves_out_a_huge_case(capsys):
    assert notebook.cpu_path({"op": "glu", "shape": [8, 4000, 35000]}) is None
    assert "large" in capsys.readouterr().out


def test_the_cpu_path_never_calls_the_users_kernel():
    assert notebook.cpu_path({"op": "gelu", "kernel": lambda x: 1 / 0, "variant": "fused", "device": "emu"}).passed


@pytest.mark.parametrize("op", CATALOGUE)
def test_a_lesson_catches_its_wrong_kernel_beside_a_fixed_tolerance(op):
    lesson = next(cell for cell in read(FOLDER / f"{op}.ipynb").cells if tagged(cell, "lesson"))
    assert re.search(rf"nk.check\('{op}'.*assert_close .*npu_kit +fail", lesson.outputs[0].text, re.DOTALL)


def test_a_lesson_follows_the_parameters_and_the_end_says_what_the_verdict_was(capsys):
    run_cells(FOLDER / "gelu.ipynb", shape=[5, 70], device="emu:a2")
    printed = capsys.readouterr().out
    assert "shape=[5, 70], device='cpu', kernel='npu_kit.zoo.gelu:short_series'" in printed
    assert printed.splitlines()[-1].startswith("gelu float32 5x70 on emu:a2 (emulated): known")
    run_cells(FOLDER / "gelu.ipynb", values="uniform(8, 9)", device="cpu")
    assert "Your case does not show this fault" in capsys.readouterr().out
