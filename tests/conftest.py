import gc
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from npu_kit.cli import main

# These hold for this process, which has not imported torch yet, and for those that it starts.
STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile torch anew, for five seconds
sys.dont_write_bytecode = False

settings.register_profile(
    "steady", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("steady")


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage would walk torch and every test


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton would report leaks at exit


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    """Undo what a test adds to `sys.path`, as every reproducer does. Workers inherit that path."""
    monkeypatch.setattr(sys, "path", sys.path[:])


@pytest.fixture
def without_causes(monkeypatch):
    """Skip the search for a failure's cause, which takes most of the time of a test that reads only verdicts."""
    from npu_kit.judging import judge

    monkeypatch.setattr(judge, "explain", lambda failures: judge.Explanation("The cause was not looked for.", []))
    monkeypatch.setattr(judge, "advice", lambda *args, **kwargs: "")


@pytest.fixture
def cli(capsys):
    """`cli("doctor")` runs the command in this process, and returns its exit status and all that it printed."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return stopped.value.code, printed.out + printed.err

    return call


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's working directory, with batch_kernels.py as the module `kernels`."""
    shutil.copy(Path(__file__).with_name("batch_kernels.py"), tmp_path / "kernels.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "kernels", raising=False)  # transformers imports a package of that name
    yield tmp_path
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)
