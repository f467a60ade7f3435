import os
import shutil
import sys
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # before torch is imported, and for the processes that tests start

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from npu_kit.cli import main  # noqa: E402

torch.set_num_threads(1)
settings.register_profile(
    "steady", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("steady")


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
