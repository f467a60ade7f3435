"""results.jsonl and report.html as files. tests/test_browser.py looks at the page."""

import json
import re
import subprocess
import sys

import pytest
import torch
from markupsafe import Markup

import npu_kit as nk
from npu_kit.cases.case import Case
from npu_kit.grids.tasks import audited
from npu_kit.report.page import write_report
from npu_kit.runs.records import read_records, record_of


@pytest.fixture(scope="module")
def records():
    results = [
        nk.check("relu", device="cpu", shape=(4, 8)),
        nk.check("gelu", device="emu:a2", shape=(4, 80)),
        nk.check("relu", device="cpu", shape=(4, 8), format=29),
        nk.check("gelu", device="cpu", shape=(4, 80), kernel="npu_kit.zoo.gelu:always_tanh"),
    ]
    return [record_of(result) for result in results]


def write_run(folder, records, **about):
    (folder / "results.jsonl").write_text("".join(json.dumps(record, allow_nan=False) + "\n" for record in records))
    if about:
        (folder / "run.json").write_text(json.dumps(about))
    return folder


def failures_of(folder):
    page = write_report(folder).read_text(encoding="utf-8")
    return page[page.index('id="failures"') : page.index('id="cases"')]


def test_a_pass_stays_small_and_a_failure_carries_its_plot_and_reproducer(records):
    assert not {"plot", "reproducer"} & set(records[0])
    assert len(records[3]["plot"]["panels"]) == 4 and "always_tanh" in records[3]["reproducer"]
    assert len(json.dumps(records[3]["plot"])) < 20_000


def test_records_read_back_even_from_an_interrupted_run(records, tmp_path):
    with (write_run(tmp_path, records) / "results.jsonl").open("a") as file:
        file.write('\n{"format_version": 1, "op": "re')
    assert list(read_records(tmp_path)) == list(read_records(tmp_path / "results.jsonl")) == records


def test_a_file_that_an_editor_saved_reads_the_same(records, tmp_path):
    (tmp_path / "results.jsonl").write_bytes("\r\n".join(map(json.dumps, records)).encode("utf-8-sig"))
    assert list(read_records(tmp_path)) == records


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "holds no results.jsonl"),
        ("not json\n", "Line 1 of .* is not JSON"),
        ("[1]\n", "needs an op and a verdict"),
        ('{"op": "relu", "verdict": "fine", "format_version": 1}\n', "needs an op and a verdict"),
        ('{"op": "relu", "verdict": "pass", "format_version": 99}\n', "format version 99"),
    ],
)
def test_a_bad_run_is_refused_and_its_old_report_kept(tmp_path, text, said):
    (tmp_path / "report.html").write_text("old")
    if text:
        (tmp_path / "results.jsonl").write_text(text)
    with pytest.raises(nk.BadInput, match=said):
        write_report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "old"


def test_results_load_as_a_data_frame(records, tmp_path):
    frame = nk.load_results(write_run(tmp_path, records))
    assert frame.verdict.tolist() == ["pass", "known", "unsupported", "fail"]
    assert frame.emulated.tolist() == [False, True, False, False]
    assert frame.query("max_z > 8").op.tolist() == ["gelu", "gelu"]
    assert frame["shape"][0] == (4, 8) and frame.assert_close[0] == "pass" and frame.correct_bits[0] == float("inf")


def test_a_run_of_nothing_has_a_report_and_a_frame(tmp_path):
    assert "nothing was judged" in write_report(write_run(tmp_path, [])).read_text(encoding="utf-8")
    assert nk.load_results(tmp_path).verdict.tolist() == []


def test_the_least_record_is_enough(tmp_path):
    assert "relu" in failures_of(write_run(tmp_path, [{"format_version": 1, "op": "relu", "verdict": "error"}]))


def test_the_banner_is_there_only_if_something_was_emulated(records, tmp_path):
    assert "EMULATED" in write_report(write_run(tmp_path, records)).read_text(encoding="utf-8")
    assert "mulated" not in write_report(write_run(tmp_path, records[2:])).read_text(encoding="utf-8")


def test_known_is_a_failure_only_in_a_strict_run(records, tmp_path):
    assert "KNOWN" not in failures_of(write_run(tmp_path, records))
    assert "KNOWN" in failures_of(write_run(tmp_path, records, strict=True))


def test_the_report_says_what_was_not_run(records, tmp_path):
    page = write_report(write_run(tmp_path, records, cases=9, not_covered={"cumsum": 7})).read_text(encoding="utf-8")
    assert "unfinished: 9 were planned" in page and "cumsum" in page


def test_an_audit_is_headed_with_the_number_of_its_cases(records, tmp_path):
    def heading(*shown):
        page = write_report(write_run(tmp_path, shown)).read_text(encoding="utf-8")
        return Markup(re.search(r'class="totals">(.*?)</p>', page, re.DOTALL)[1]).striptags()

    keywords = {"device": "cpu", "families": "layouts"}
    audit = audited(keywords, Case.parse("relu", device="cpu")) | {"hunt": "partial audit"}
    count = len(nk.audit("relu", **keywords).results)
    assert count > 1 and heading(audit) == f"1 audit: 1 pass It tried {count} cases."
    assert heading(audit, audit) == f"2 audits: 2 pass They tried {2 * count} cases."
    assert heading(audit, records[0] | {"hunt": "partial audit"}) == "2 audits: 2 pass"  # one has no count
    assert heading(records[0]) == "1 case: 1 pass"


def test_a_different_fault_comes_before_repeats_of_one(records, tmp_path):
    other = records[3] | {"op": "silu"}
    titles = re.findall(r"FAIL</span> <b>(\w+)", failures_of(write_run(tmp_path, [*[records[3]] * 60, other])))
    assert titles[:3] == ["gelu", "silu", "gelu"]


def test_a_saved_call_is_reproduced_from_its_file(records, tmp_path):
    shown = failures_of(write_run(tmp_path, [records[3] | {"saved": "calls/1.safetensors", "module": "mlp.act"}]))
    assert "nk.reopen(&#39;calls/1.safetensors&#39;)" in shown and "mlp.act" in shown and "nk.check" not in shown


@pytest.mark.slow
def test_a_report_needs_neither_matplotlib_nor_pandas(tmp_path):
    script = f"""
import json, pathlib, sys
import npu_kit as nk
from npu_kit.runs import records
from npu_kit.report import page
record = records.record_of(nk.check("relu", device="cpu", kernel=lambda x: x.abs()))
pathlib.Path({str(tmp_path)!r}, "results.jsonl").write_text(json.dumps(record))
assert "<svg" in page.write_report({str(tmp_path)!r}).read_text(encoding="utf-8")
assert not {{"matplotlib", "pandas", "ipywidgets"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_long_scripts_do_not_make_the_page_heavy(tmp_path):
    record = record_of(nk.check("relu", device="cpu", kernel=torch.abs))
    assert len(record["reproducer"]) > 150_000
    assert write_report(write_run(tmp_path, [record] * 100)).stat().st_size < 10_000_000
