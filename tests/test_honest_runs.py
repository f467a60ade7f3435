"""Further ways in which a run could mislead, lose a file or hang. test_run_folders.py has one of each kind."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from runs import records, verdicts, write_grid

import npu_kit as nk

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]
RUN = ("run", "grid.yml", "--out", "out", "--no-notebooks")
AUDIT = ("audit", "relu", "--device", "cpu", "--dtype", "float32", "--set", "shape=4x8")


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "npu_kit.cli", *arguments], capture_output=True, text=True, timeout=240
    )


def red_in_junit(folder="out"):
    nodes = ElementTree.parse(Path(folder, "junit.xml")).iter()
    return [node.get("message") for node in nodes if node.tag in ("failure", "error")]


def watch_a_failure(out, size=8):
    x = torch.linspace(-3, 3, size)
    with nk.watch(out, require="exact", quiet=True):
        torch.nn.functional.gelu(x), x.tanh()


LATE = """
import importlib, pathlib, runpy, sys

def relu(x):
    sys.path.insert(0, "")
    sys.modules.pop("colorsys", None)
    sign = importlib.import_module("col" + "orsys").SIGN  # also the name of a module of the standard library
    sign *= runpy.run_path("elsewhere/by_path.py")["SIGN"] * int(pathlib.Path("table.txt").read_text())
    return x.relu() * sign
"""


def test_resuming_sees_whatever_the_kernel_loaded(cli):
    files = {"colorsys.py": "SIGN = 1", "elsewhere/by_path.py": "SIGN = 1", "table.txt": "1"}
    Path("elsewhere").mkdir()
    Path("late.py").write_text(LATE)
    for name, text in files.items():
        Path(name).write_text(text)
    write_grid("late:relu")
    assert cli(*RUN)[0] == 0
    Path("unrelated.py").touch()
    assert "1 reused" in cli(*RUN)[1]
    for turn, (name, text) in enumerate(files.items()):
        Path(name).write_text(text.replace("1", "-1"))
        assert cli(*RUN)[0] == (turn + 1) % 2, name


def test_a_pass_that_an_own_notebook_gave_goes_with_that_notebook(cli):
    write_grid("torch:abs")
    cli("init", ".")
    notebook = Path("notebooks/relu.ipynb")
    notebook.write_text(
        notebook.read_text().replace("device_path(case, saved)", "device_path(case | dict(kernel=None))")
    )
    assert cli(*RUN[:-1])[0] == 0
    assert cli(*RUN)[0] == 1 and not list(Path("out/notebooks").iterdir())


@pytest.mark.parametrize("name", ["report.html", "junit.xml", "run.json", "results.jsonl"])
def test_no_command_replaces_a_file_of_the_users(cli, name):
    write_grid()
    watch_a_failure("watched")
    Path("script.py").touch()
    Path("out").mkdir()
    (mine := Path("out", name)).write_text('{"mine": 1}')
    for arguments in (RUN, ("judge", "watched", "--out", "out"), ("watch", "--out", "out", "script.py")):
        status, printed = cli(*arguments)
        assert status == 2 and "did not write" in printed
    assert cli("diff", "watched", "watched", "--html", mine)[0] == 2
    assert [*Path("out").iterdir()] == [mine] and mine.read_text() == '{"mine": 1}'


def test_saved_calls_go_only_with_the_command_that_saved_them(cli):
    watch_a_failure("out")
    calls = sorted(Path("out/calls").iterdir())
    mine = Path("out/calls/0009-gelu.safetensors")
    mine.write_bytes(calls[0].read_bytes())
    watch_a_failure("out")
    assert sorted(Path("out/calls").iterdir()) == [*calls, mine]
    watch_a_failure("other", 16)
    for source in (calls[0], "other", "other"):
        assert cli("judge", source, "--out", "out")[0] == 1
    assert all(path.exists() for path in (*calls, mine)) and len(list(mine.parent.iterdir())) == 3


def test_an_audit_keeps_an_edited_script_and_the_run_beside_it(cli):
    write_grid()
    cli(*RUN)
    script = Path("out/reproduce_relu_float32.py")
    assert cli(*AUDIT, "--kernel", "torch:abs", "--out", "out")[0] == 1
    assert verdicts() == ["pass"] and verdicts("out/audit") == ["fail"] and red_in_junit("out/audit")
    script.write_text("# edited")
    assert "Wrote out/reproduce_relu_float32_2.py" in cli(*AUDIT, "--kernel", "torch:abs", "--out", "out")[1]
    assert cli(*AUDIT, "--out", "out")[0] == 0
    assert [path.read_text() for path in Path("out").glob("*.py")] == ["# edited"]


WAYWARD = """
import os, sys, time

def exits(x):
    return x.relu() if x.is_contiguous() and x.dim() != 1 else os._exit(0)

def hangs(x):
    time.sleep(600)

def forks(x):
    if (child := os.fork()):
        os.waitpid(child, 0)
    elif x.sum() > 0:
        sys.exit()
    return x.relu()
"""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((*AUDIT, "--kernel", "wayward:exits"), "layout="),
        (("sweep", "relu", "--device", "cpu", "--kernel", "wayward:exits"), "exit status 0"),
        ((*AUDIT, "--kernel", "wayward:hangs", "--timeout", "1"), "It was in hangs"),
    ],
    ids=["audit", "sweep", "hang"],
)
def test_a_hunt_that_its_kernel_ends_is_an_error(cli, arguments, words):
    Path("wayward.py").write_text(WAYWARD)
    status, printed = cli(*arguments, "--out", "out")
    assert status == 1 and words in printed and verdicts() == ["error"] and red_in_junit()


def test_a_forked_child_that_returns_is_no_second_worker(cli):
    Path("wayward.py").write_text(WAYWARD)
    write_grid("wayward:forks", seed="1..6", backward=True)
    assert cli(*RUN, "--workers", "1")[0] == 0 and verdicts() == ["pass"] * 6


def test_a_module_that_exits_or_leaves_a_thread_as_it_is_imported():
    Path("quits.py").write_text("import os\nos._exit(0)")
    assert command(*AUDIT, "--kernel", "quits:relu").returncode == 1
    Path("stays.py").write_text(
        "import subprocess, threading, time\nfrom torch import relu\n"
        "subprocess.Popen(['sleep', '600'])\nthreading.Thread(target=time.sleep, args=[600]).start()"
    )
    assert command(*AUDIT, "--kernel", "stays:relu").returncode == 0


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "raise ValueError"])
def test_a_watch_that_did_not_get_to_its_end_is_red(cli, end):
    Path("script.py").write_text(f"import os, torch\ntorch.randn(64).tanh()\n{end}")
    assert command("watch", "--out", "out", "script.py").returncode != 0
    cli("report", "out")
    assert verdicts() == ["pass"] and "unfinished" in red_in_junit()[0]
    assert "unfinished" in Path("out/report.html").read_text() and cli("diff", "out", "out")[0] == 1


def test_a_run_that_judged_too_little_is_red_in_junit(cli):
    write_grid(format=[None, 3, 4, 29])
    assert cli(*RUN)[0] == 1 and red_in_junit() == ["Only 1 of 4 cases were judged."]


def test_junit_has_distinct_names_and_only_what_the_schema_of_jenkins_allows(cli):
    x = torch.randn(64)
    with nk.watch("out", quiet=True):
        x.tanh()
        x.tanh()
    cases = list(ElementTree.parse("out/junit.xml").iter("testcase"))
    assert len({case.get("name") for case in cases}) == len(cases) == 2
    assert {child.tag for case in cases for child in case} <= {"skipped", "error", "failure", "system-out"}


@pytest.mark.parametrize("wrong", [math.nan, math.inf])
def test_one_wrong_nan_or_inf_is_an_infinite_error_and_a_right_one_is_none(wrong):
    x = torch.randn(20000, generator=torch.Generator().manual_seed(0))
    x[0] = wrong
    y = x.relu()
    assert nk.judge("relu", [x], [y]).figures["y"].max_abs == 0
    y[-1] = wrong
    figures = nk.judge("relu", [x], [y]).figures["y"]
    assert (figures.max_abs, figures.max_ulp, figures.correct_bits) == (math.inf, math.inf, 0)


@pytest.mark.parametrize("key", ["shape: 4²x8", "shape: [4², 8]", "seed: 2³", "values: normal(0, 10³)", "prec: ½"])
def test_a_raised_digit_is_never_read_as_a_plain_one(cli, key):
    Path("grid.yml").write_text(f"grids:\n- op: relu\n  {key}\n")
    assert cli(*RUN, "--list")[0] == 2


@pytest.mark.parametrize("path", ["~nouser/x", "grid.yml/x", "x" * 300], ids=["no home", "below a file", "too long"])
@pytest.mark.parametrize(
    "arguments",
    [
        *("run {}", "run grid.yml --out {}", "run grid.yml --templates {}", "init {}", "report {}", "diff {} watched"),
        *("diff watched watched --html {}", "judge {} --out out", "judge watched --out {}", "watch --out {} grid.yml"),
        *("watch --out out {}", "audit relu --out {}", "sweep relu --out {}", "survey --device emu --out {}"),
        "drift torch:get_num_threads --out {}",
    ],
)
def test_a_path_that_cannot_be_used_is_bad_input(cli, arguments, path):
    write_grid()
    watch_a_failure("watched")
    assert cli(*arguments.format(path).split())[0] == 2


def test_a_survey_refuses_its_file_before_it_runs_a_case(cli, monkeypatch):
    monkeypatch.setattr("npu_kit.cli.survey.run_jobs", lambda *_: pytest.fail("the survey ran"))
    status, printed = cli("survey", "--device", "emu", "--out", "x" * 300)
    assert status == 2 and "too long" in printed


@pytest.mark.parametrize(
    "damage",
    [{"case": {"shape": 7}}, {"figures": {"y": {}}}, {"worst": [1]}, {"seconds": "soon"}, {"notes": 3}, {"plot": 5}],
    ids=str,
)
def test_a_damaged_result_is_named(cli, damage):
    watch_a_failure("out")
    Path("out/results.jsonl").write_text(json.dumps(records()[0] | damage) + os.linesep)
    for arguments in (("report", "out"), ("diff", "out", "out")):
        status, printed = cli(*arguments)
        assert status == 2 and "Line 1" in printed
