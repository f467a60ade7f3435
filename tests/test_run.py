"""`npu-kit run`, with real worker processes and real Jupyter kernels."""

import json
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import nbformat
import psutil
import pytest
from runs import calls, is_running, numbers, records, started, verdicts, wait_for, write_grid

from npu_kit import BadInput
from npu_kit.grids.jobs import Job
from npu_kit.grids.pool import ThisMachine, run_jobs
from npu_kit.grids.sources import UserCode
from npu_kit.grids.workers import Done, JobSettings
from npu_kit.runs.folder import locked

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]
RUN = ("run", "grid.yml", "--out", "out")
PLAIN = (*RUN, "--no-notebooks")
both_ways = pytest.mark.parametrize("command", [PLAIN, RUN], ids=["plain", "notebooks"])


def notebook_of(record):
    return nbformat.read(Path("out", record["notebook"]), as_version=4)


@both_ways
def test_a_crash_or_a_hang_costs_one_case(cli, command):
    write_grid("raises", "aborts", "exits", "hangs", "wrong", "declines", "sound")
    before = set(psutil.Process().children(recursive=True))
    status, printed = cli(*command, "--workers", 1, "--timeout", 5)
    assert (status, verdicts()) == (1, [*["error"] * 4, "fail", "unsupported", "pass"])
    raised, aborted, exited, hung = (record["cause"] for record in records()[:4])
    assert "[red]<queue> &" in raised and "[red]<queue> &" in printed
    assert "SIGABRT" in aborted and "aicore exception 507015" in aborted
    assert "exit status 0" in exited
    assert "time limit" in hung and "in hangs, at kernels.py" in hung
    pids = dict(calls())
    assert pids["raises"] != pids["wrong"] == pids["sound"]
    assert set(psutil.Process().children(recursive=True)) <= before
    for pid in filter(psutil.pid_exists, map(int, Path("hanging").read_text().split())):
        assert not is_running(psutil.Process(pid))

    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["7", "1", "4", "1"]
    assert "<queue> &" in suite.find("testcase/error").get("message")
    assert Path("out/report.html").stat().st_size
    if command is RUN:
        notebooks = list(map(notebook_of, records()))
        for notebook in notebooks:
            nbformat.validate(notebook)
        assert "SIGABRT" in notebooks[1].cells[0].source
        for notebook, error in ((notebooks[4], ["AssertionError"]), (notebooks[6], [])):
            cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
            outputs = [output for cell in cells for output in cell.outputs]
            assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
            assert [output.ename for output in outputs if output.output_type == "error"] == error
            assert any("image/png" in output.get("data", ()) for output in outputs)


@both_ways
def test_no_state_passes_from_case_to_case(cli, command):
    write_grid("pollutes", "leaves_a_mode", "sound", shape=["4x8", "4x9", "4x10"], seed=7)
    assert cli(*command, "--workers", 1, "-k", "kernel=*pollutes", "-k", "4x10")[0] == 0
    states = Path("states").read_text().splitlines()
    assert len(states) == 3 and len(set(states)) == 1
    *warm, after_the_mode = (pid for _, pid in calls())
    assert len(set(warm)) == 1 and after_the_mode not in warm


def test_a_switch_that_a_module_sets_holds_for_its_cases_only(cli):
    Path("strict_kernels.py").write_text(
        "import os\nos.environ['MODE'] = 'on'\ndef relu(x):\n    assert os.environ['MODE']\n    return x.relu()\n"
    )
    Path("other_kernels.py").write_text(
        "import os\ndef relu(x):\n    assert 'MODE' not in os.environ\n    return x.relu()\n"
    )
    write_grid("strict_kernels:relu", "other_kernels:relu", seed=[0, 1])
    assert (cli(*PLAIN)[0], verdicts()) == (0, ["pass"] * 4)


def test_notebooks_workers_and_own_ops_change_no_number(cli):
    Path("own.py").write_text(
        "import npu_kit as nk\nscaled = nk.define_op(lambda x, gain=2.0: x.tanh() * gain, name='scaled_tanh')\n"
    )
    Path("grid.yml").write_text(
        "grids:\n- {op: gelu, shape: 5x9, values: uniform(-3, 3)}\n- {op: own:scaled, shape: 7, gain: 3}\n"
        "- {op: conv2d, shape: 1x2x5x6, kernel_size: 2x3, dtype: fp16, absent: bias}"
    )
    status, printed = cli(*RUN, "--device", "emu")
    assert (status, verdicts()) == (0, ["known", "pass", "pass"]) and "emulated" in printed
    assert cli("run", "grid.yml", "--out", "plain", "--no-notebooks", "--device", "emu", "--workers", 2)[0] == 0
    assert numbers("plain") == numbers("out")
    assert not Path("plain/notebooks").exists()

    status, printed = cli("run", "grid.yml", "--out", "plain", "--no-notebooks", "--device", "emu", "--strict")
    assert status == 1 and "3 reused" in printed
    assert ElementTree.parse("plain/junit.xml").find(".//failure").get("type") == "known"


def test_notebooks_for_failures_only_and_from_the_users_copy(cli):
    write_grid("sound", "wrong")
    assert cli("init", ".")[0] == 0
    edited = nbformat.read("notebooks/relu.ipynb", as_version=4)
    edited.cells.insert(0, nbformat.v4.new_code_cell("print('my own cell')"))
    nbformat.write(edited, "notebooks/relu.ipynb")
    status, printed = cli(*RUN, "--failed-notebooks")
    passed, failed = records()
    assert status == 1 and "notebooks/relu.ipynb" in printed and "notebook" not in passed
    assert [path.name for path in Path("out/notebooks").glob("*.ipynb")] == [f"{failed['id']}.ipynb"]
    assert any("my own cell\n" in str(o.get("text")) for c in notebook_of(failed).cells for o in c.get("outputs", ()))


@pytest.mark.parametrize(("command", "blow"), [(PLAIN, signal.SIGINT), (RUN, signal.SIGKILL)], ids=["ctrl-c", "kill"])
def test_a_stopped_run_leaves_no_process_and_resumes(cli, command, blow):
    write_grid("sound", "hangs_until_released", "slow")
    with started(*command, "--workers", "1") as process:
        wait_for(Path("hanging").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        assert {int(pid) for pid in Path("hanging").read_text().split()} < {member.pid for member in family}
        status, printed = cli(*command)
        assert status == 2 and "another run" in printed
        process.send_signal(blow)
        assert process.wait(60) == (130 if blow == signal.SIGINT else -signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, family)), 30)
    assert verdicts() == ["pass"]
    assert (
        "unfinished" in Path("out/junit.xml").read_text()
        if blow == signal.SIGINT
        else not Path("out/junit.xml").exists()
    )

    Path("released").touch()
    with Path("out/results.jsonl").open("a") as file:
        file.write('{"format_version": 1, "op": "re')
    status, printed = cli(*command)
    assert (status, verdicts()) == (0, ["pass"] * 3) and "1 reused" in printed
    assert len(calls()) == 3 == len({record["id"] for record in records()})


def test_a_result_is_reused_only_while_it_holds(cli, monkeypatch):
    def reruns(*options):
        """How many cases the command would run. It runs none, and works on a copy of the results."""
        with monkeypatch.context() as patch:
            patch.setattr("npu_kit.grids.running.run_jobs", lambda jobs, slots, keep: waiting.extend(jobs))
            waiting = []
            cli(*options)
        Path("out/results.jsonl").write_text(first)
        return len(waiting)

    Path("outer.py").write_text("def relu(x):\n    import inner\n    return x.relu() * inner.GAIN\n")
    Path("inner.py").write_text("GAIN = 1\n")
    write_grid("outer:relu", "raises")
    cli(*PLAIN)
    first = Path("out/results.jsonl").read_text()
    assert verdicts() == ["pass", "error"]
    Path("unrelated.py").write_text("")
    assert reruns(*PLAIN) == reruns(*PLAIN, "--shard", "1/2") == 0
    assert not Path("out/replaced.jsonl").exists()
    assert reruns(*PLAIN, "--retry") == reruns(*PLAIN, "--timeout", 999) == 1
    assert records()[1] == json.loads(Path("out/replaced.jsonl").read_text().splitlines()[0])
    assert reruns(*PLAIN, "--fresh") == reruns(*PLAIN, "--device", "emu") == reruns(*RUN) == 2
    with monkeypatch.context() as patch:
        patch.setattr("torch.__version__", "2.99.0")
        assert reruns(*PLAIN) == 2
    Path("inner.py").write_text("GAIN = 2\n")
    assert reruns(*PLAIN) == 1
    Path("known-issues.yml").write_text("[]")
    assert reruns(*PLAIN) == 2


def test_a_users_code_is_all_that_it_imports(project):
    Path("pack/sub").mkdir(parents=True)
    Path("pack/sub/fast.py").write_text(
        "from . import other\nimport json, torch, psutil, missing\nfrom kernels import x"
    )
    Path("pack/sub/fast.cpp").write_text("")
    Path("pack/notes.txt").write_text("")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project)
        assert set(UserCode(["pack.sub.fast:relu"]).files) == {"pack/sub/fast.py", "pack/sub/fast.cpp", "kernels.py"}


def test_a_run_in_which_nothing_was_judged_fails(cli):
    write_grid(shape="100000x100000x100000")
    status, printed = cli(*PLAIN)
    assert (status, verdicts()) == (1, ["unsupported"]) and "Nothing was judged" in printed and "memory" in printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("run", "fonding"), "Did you mean 'founding'"),
        (("run", "."), "is a folder"),
        ((*RUN, "--device", "npu:99"), "no device npu:99"),
        ((*RUN, "--device", "gpu"), "Unknown device"),
        ((*RUN, "--shard", "0/2"), "--shard"),
        ((*RUN, "--select", "gelu"), "leaves no case"),
        ((*RUN, "--timeout", "nan"), "--timeout"),
        ((*RUN, "--workers", "0"), "--workers"),
        ((*RUN, "--templates", "nowhere"), "no folder nowhere"),
        (("run", "grid.yml", "--out", "grid.yml"), "as a run's folder"),
        (("report", "nowhere"), "no run"),
    ],
)
def test_bad_input_runs_nothing(cli, arguments, words):
    write_grid("sound")
    status, printed = cli(*arguments)
    assert status == 2 and words in printed
    assert not Path("out").exists() and not Path("calls").exists()


@pytest.mark.parametrize(("version", "words"), [(1, "another command"), (2, "format version 2")])
def test_results_that_are_not_ours_are_left_alone(cli, version, words):
    write_grid("sound")
    with locked(Path("out")):
        theirs = json.dumps({"format_version": version, "op": "relu", "verdict": "pass"}) + "\n"
        Path("out/results.jsonl").write_text(theirs)
    status, printed = cli(*PLAIN)
    assert status == 2 and words in printed and Path("out/results.jsonl").read_text() == theirs


def test_jobs_run_side_by_side_only_while_they_fit():
    class Slot:
        machine = staticmethod(lambda: ("here", 100 * 2**30))
        cancel = close = staticmethod(lambda: None)

        def run(self, job):
            running.append(job.memory >> 30)
            loads.append(tuple(running))
            if job.id in "01":
                first_two.wait(30)
            time.sleep(0.01)
            running.remove(job.memory >> 30)
            return Done(job, {})

    running, loads, done, first_two = [], [], [], threading.Barrier(2)
    jobs = [Job(str(n), "cpu", gib << 30, "") for n, gib in enumerate([1, 1, 60, 60, 1, 500, 40, 40, 40, 1])]
    run_jobs(jobs, [Slot() for _ in range(3)], done.append)
    assert sorted(outcome.job.id for outcome in done) == sorted(job.id for job in jobs)
    assert all(sum(load) < 100 or len(load) == 1 for load in loads)


def test_a_worker_that_cannot_start_leaves_its_cases_to_the_others(capsys):
    def broken(job):
        tried.set()
        raise BadInput("npu:1 does not answer.")

    def slot(run):
        return SimpleNamespace(machine=lambda: ("here", 2**40), run=run, cancel=list, close=list)

    jobs, done, tried = [Job(str(n), "npu", 0, "") for n in range(5)], [], threading.Event()
    run_jobs(jobs, [slot(broken), slot(lambda job: tried.wait(30) and Done(job, {}))], done.append)
    assert sorted(outcome.job.id for outcome in done) == list("01234")
    with pytest.raises(BadInput, match="does not answer"):
        run_jobs(jobs, [slot(broken), slot(broken)], done.append)
    assert "The other workers go on" in capsys.readouterr().err


def test_a_compiled_kernel_is_compiled_for_every_case(cli):
    Path("compiled.py").write_text(
        "import torch\n"
        "def backend(graph, inputs):\n    print('compiled', 0, file=open('calls', 'a'), flush=True)\n    return graph\n"
        "relu = torch.compile(lambda x: x.relu(), backend=backend)\n"
    )
    write_grid("compiled:relu", seed=[0, 1, 2])
    assert cli(*PLAIN)[0] == 0 and len(calls()) == 3


@pytest.mark.parametrize(
    ("device", "workers", "cards"),
    [("npu", None, ["npu"]), ("auto", 3, ["npu:0", "npu:1", "npu:0"]), ("npu:1", 2, ["npu:1", "npu:1"])],
)
def test_workers_take_the_cards_in_turn(monkeypatch, device, workers, cards):
    card = SimpleNamespace(device=SimpleNamespace(type="npu"))
    monkeypatch.setattr("npu_kit.grids.pool.find_backend", lambda name: card)
    monkeypatch.setattr("npu_kit.grids.pool.available_devices", lambda: ["npu:0", "npu:1", "cuda:0", "cpu"])
    monkeypatch.setattr("npu_kit.grids.pool.LocalSlot", lambda name, rules: name)
    assert ThisMachine().slots(device, range(100), workers, JobSettings()) == cards
