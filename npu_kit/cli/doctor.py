"""`npu-kit doctor`."""

import platform
from importlib import metadata

import psutil

from npu_kit.backends import available_devices, find_backend
from npu_kit.cli.summary import console
from npu_kit.errors import BadInput
from npu_kit.judging.known import known_issue_files, known_issues

_PACKAGES = ("npu-kit", "torch", "torch_npu", "numpy", "papermill", "ipykernel", "jupyterlab", "ray")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _facts(device: str) -> list[str]:
    try:
        backend = find_backend(device)
        environment = backend.environment()
    except BadInput as error:
        return [f"{device}: absent. {error}"]
    except Exception as error:  # a broken driver is what this command is for
        return [f"{device}: does not work. {type(error).__name__}: {error}"]
    details = {"chip": environment["chip"], **environment["versions"], **environment["switches"]}
    state = (
        "emulated, no evidence about hardware" if backend.emulated else f"{backend.free_memory() / 2**30:.1f} GiB free"
    )
    return [f"{device}: {state}", *(f"    {name}: {value}" for name, value in details.items())]


def doctor() -> None:
    """Show the devices, versions and precision switches."""
    out, devices = console(), available_devices()
    out.print(
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, {psutil.cpu_count()} cores"
    )
    for package in _PACKAGES:
        out.print(f"    {package}: {_version(package)}")
    for device in devices if "npu:0" in devices else ["npu", *devices]:
        out.print("\n".join(_facts(device)))
    try:
        chosen = find_backend("auto")
        out.print(f"auto chooses {chosen.name}{' (emulated), since there is no accelerator' * chosen.emulated}.")
    except BadInput as error:
        out.print(str(error))
    out.print(f"{len(list(known_issues()))} known issues, from: {', '.join(map(str, known_issue_files()))}")
