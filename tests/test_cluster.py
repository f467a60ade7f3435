"""`npu-kit run --ray`, on a real Ray that listens on loopback only."""

import os
import signal
import socket
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from runs import is_running, numbers, records, started, verdicts, wait_for, write_grid

from npu_kit.grids.cluster import local_ray

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("ray"), reason="needs the extra [ray]"),
    pytest.mark.usefixtures("project"),
]

# Its modules are of no use to a node unless they are sent there: it runs elsewhere, and must not see them here.
REMOTE = """
import os, time, pathlib, torch
import helper

def _leave(name, text):
    with pathlib.Path({project!r}, name).open("a") as file:
        print(text, file=file)

def sound(x):
    assert pathlib.Path(__file__).parent != pathlib.Path({project!r})
    _leave("cards", os.environ.get("ASCEND_RT_VISIBLE_DEVICES"))
    return helper.relu(x)

def wrong(x):
    return x.relu() * 1.005

def aborts(x):
    os.abort()

def waits_once(x):
    if not pathlib.Path({project!r}, "waiting").exists():
        _leave("waiting", os.getpid())
        time.sleep(600)
    return helper.relu(x)
"""


@pytest.fixture(autouse=True)
def remote_kernels(project):
    Path("remote.py").write_text(REMOTE.format(project=str(project)))
    Path("helper.py").write_text("from torch import relu\n")


@pytest.fixture
def address(monkeypatch):
    """A cluster that was started apart from the run, and that claims to have one NPU."""
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES", "1")  # as serving clusters have it
    with local_ray(num_cpus=1, resources={"NPU": 1}) as found:
        yield found


def _waiting_worker(run):
    wait_for(lambda: (Path("waiting").exists() and Path("waiting").read_text()) or run.poll() is not None, 300)
    assert run.poll() is None, Path("output").read_text()
    return psutil.Process(int(Path("waiting").read_text()))


def test_a_cluster_gets_the_code_and_survives_a_killed_actor(cli, address):
    write_grid("remote:sound", "remote:waits_once", "remote:aborts", "remote:wrong", device="auto")
    Path("known-issues.yml").write_text(
        "- {name: ours, device: emu, when: {kernel: 'remote:wrong'}, summary: Wrong, source: us, remedy: none}"
    )
    with started("run", "grid.yml", "--out", "out", "--ray", address) as run:
        worker = _waiting_worker(run)
        actor = worker.parent().parent()
        assert "ray::" in " ".join(actor.cmdline())
        actor.kill()
        assert run.wait(300) == 1, Path("output").read_text()
    assert verdicts() == ["pass", "pass", "error", "known"]
    assert not is_running(worker)
    assert Path("cards").read_text() == "0\n"  # `auto` took the NPU resource, and so Ray chose the card
    assert all(Path("out", record["notebook"]).is_file() for record in records())

    cli("run", "grid.yml", "--out", "here", "--no-notebooks", "--exclude", "kernel=remote:sound")
    assert numbers("here") == numbers("out")[1:]


def test_a_local_ray_ends_with_a_killed_run(cli):
    write_grid("remote:sound", "remote:waits_once")
    with started("run", "grid.yml", "--out", "out", "--ray", "local", "--workers", "1", "--no-notebooks") as run:
        _waiting_worker(run)
        family = psutil.Process(run.pid).children(recursive=True)
        os.kill(run.pid, signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, family)), 40)
    status, printed = cli("run", "grid.yml", "--out", "out", "--no-notebooks")
    assert (status, verdicts()) == (0, ["pass", "pass"]) and "1 reused" in printed


def test_a_cluster_that_is_not_there_is_bad_input(cli):
    write_grid("remote:sound")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        status, printed = cli("run", "grid.yml", "--out", "out", "--ray", f"127.0.0.1:{silent.getsockname()[1]}")
    assert status == 2 and "Cannot reach Ray" in printed and not Path("out").exists()
