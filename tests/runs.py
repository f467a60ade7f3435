"""What the tests of `npu-kit run` share."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def write_grid(*kernels, **keys):
    grid = {"op": "relu", "shape": "4x8", "backward": False, "device": "cpu", **keys}
    grid |= {"kernel": [name if ":" in name else f"kernels:{name}" for name in kernels]} if kernels else {}
    Path("grid.yml").write_text(json.dumps({"grids": [grid]}))


def records(folder="out"):
    return [json.loads(line) for line in Path(folder, "results.jsonl").read_text().splitlines()]


def verdicts(folder="out"):
    return [record["verdict"] for record in records(folder)]


def numbers(folder):
    """All that must not depend on how a case was run."""
    return [{key: record[key] for key in ("id", "case", "verdict", "figures", "worst")} for record in records(folder)]


def calls():
    """The name and the pid of each call of a traced kernel."""
    return [tuple(line.split()) for line in Path("calls").read_text().splitlines()]


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(*arguments):
    """`npu-kit` as a process of its own."""
    with Path("output").open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", "npu_kit.cli", *arguments], stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
