"""The code that a notebook offers after a verdict runs as it is."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

import npu_kit as nk
from npu_kit.report import notebook, style
from npu_kit.report.next_steps import steps_after
from npu_kit.report.result_charts import chart_of

pytestmark = pytest.mark.usefixtures("without_causes")
X = torch.linspace(-3, 3, 24).view(4, 6)


def paste(result, monkeypatch):
    """Run each step, with audits cut down to their first family of cases. Return the audits."""
    audits, audit = [], partial(nk.audit, families="ordinary values")
    monkeypatch.setattr(nk, "audit", lambda *args, **keywords: audits.append(audit(*args, **keywords)))
    namespace = {"_": result}
    for step in steps_after(result):
        exec(step.code, namespace)
    return audits


@pytest.mark.parametrize(
    "failing",
    [
        lambda: nk.check("relu", device="cpu", shape=8, kernel="torch:abs"),
        lambda: nk.check("relu", device="cpu", shape=8, kernel=lambda x: x.abs()),
        lambda: nk.check("relu", device="cpu", shape=8, kernel=partial(torch.clamp, min=1)),
        lambda: nk.check("relu", device="cpu", shape=8, kernel=lambda x: 1 / 0),
        lambda: nk.verify(torch.sin, lambda x: x.tanh(), (X,)),
    ],
    ids=["named", "lambda", "partial", "raises", "verify"],
)
def test_the_steps_after_a_failure_audit_the_same_kernel_and_save_its_script(failing, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (audit,) = paste(result := failing(), monkeypatch)
    assert audit.verdict == result.verdict and not audit.passed
    (script,) = tmp_path.iterdir()
    assert script.read_text(encoding="utf-8") == result.reproducer


def test_the_audit_keeps_the_device_and_the_policy_but_is_free_to_vary_the_rest(monkeypatch):
    result = nk.check("softmax", device="emu:950", dtype="float16", shape=(2, 3, 4), dim=2, require="stepwise")
    (audit,) = paste(result, monkeypatch)
    case = audit.results[0].case
    assert (case["device"], case["dtype"], case["require"]) == ("emu:950", "float16", "stepwise")
    assert case["shape"] != [2, 3, 4] and "dim" not in case


@pytest.mark.parametrize(
    "result",
    [
        lambda: nk.judge("relu", [X], [X.abs()]),
        lambda: nk.check("relu", device="cpu", shape=8, format=29),
        lambda: nk.check("relu", device="cpu", shape=8, kernel=lambda x: -x).without_tensors(),
    ],
    ids=["given tensors", "unsupported", "lambda that was not kept"],
)
def test_no_audit_is_offered_where_it_would_run_another_kernel_or_none(result, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert steps_after(found := result()) and paste(found, monkeypatch) == []


def test_the_audit_of_a_watched_call_stays_on_its_device(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with nk.watch(require="exact", quiet=True) as found:  # so that it fails
        torch.nn.functional.gelu(X)
    monkeypatch.setenv("NPU_KIT_DEVICE", "emu:950")
    (audit,) = paste(found.failures[0].result, monkeypatch)
    assert audit.results[0].environment["device"] == "cpu"


def test_the_steps_use_the_notebooks_own_name_for_the_result(monkeypatch):
    result = nk.check("relu", device="cpu", shape=8, kernel=lambda x: x.abs())
    assert "result = _" in result._repr_html_() and "result = " not in str(notebook.next_steps(result))
    shell = SimpleNamespace(user_ns={"_7": result, "mine": result})
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    assert "mine.reproducer" in result._repr_html_() and "result = " not in result._repr_html_()


def test_the_plot_rings_the_element_that_the_step_prints():
    wrong = X.tanh()
    wrong[2, 5] += 0.1
    result = nk.judge("tanh", [X], [wrong])
    by_input, by_place = (
        [m for m in panel.marks if m.style == style.WORST][0] for panel in chart_of(result).panels[1:3]
    )
    assert [*by_place.y, *by_place.x] == result.worst(1)[0]["index"] == [2, 5] and by_input.x == [X[2, 5]]
    assert style.WORST not in chart_of(nk.judge("tanh", [X], [X.tanh()])).legend


def test_the_verdict_cell_says_that_no_kernel_was_given_and_escapes_a_kernels_words():
    case = notebook.reference_case_from({"reference": lambda x: x.tanh(), "kernel": None, "device": "emu"})
    html = notebook.verdict(notebook.device_path(case))._repr_html_()
    assert "No kernel was given" in html and style.EMULATED in html

    def rude(x):
        raise ValueError("<img src=x> 1e-5")

    result = nk.check("relu", device="cpu", shape=8, kernel=rude)
    for cell in (notebook.verdict, notebook.figures, notebook.next_steps):
        assert "<img" not in cell(result)._repr_html_() and "<locals>" not in cell(result)._repr_html_()
    assert "&lt;img src=x&gt;" in notebook.verdict(result)._repr_html_()
