"""Run jobs on a Ray cluster: an actor for each device, with no file system in common."""

import logging
import math
import os
import re
import secrets
import site
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from npu_kit.backends import ACCELERATORS, find_backend
from npu_kit.errors import BadInput
from npu_kit.grids.bundled import PACKAGE
from npu_kit.grids.child import Child, WorkerLost
from npu_kit.grids.jobs import Job
from npu_kit.grids.pool import LocalSlot, Slot
from npu_kit.grids.sources import UserCode, own_code
from npu_kit.grids.state import restoring_switches
from npu_kit.grids.workers import Done, JobSettings, error_record
from npu_kit.judging.known import USER_VARIABLE, known_issue_files
from npu_kit.memory import free_memory

_RESOURCES = {"npu": "NPU", "cuda": "GPU", "xpu": "GPU"}
_VISIBLE = {"NPU": "ASCEND_RT_VISIBLE_DEVICES", "GPU": "CUDA_VISIBLE_DEVICES"}
_SCHEDULE_SECONDS = 600  # to wait for a free device
_REAL_HOME = "NPU_KIT_REAL_HOME"  # a local Ray has a home folder of its own, but kernels get the user's
_LOCAL_RAY = """
import os, pathlib, signal
os.environ.update({variables!r})
import ray
pathlib.Path({file!r}).write_text(ray.init("local", **{options!r}).address_info["gcs_address"])
while True:
    signal.pause()
"""


class DeviceActor:
    """The Ray actor that runs jobs on one device.

    Cases run in its child process, as they do without Ray, so the actor survives a kernel that crashes or hangs.
    """

    def __init__(self, device: str, settings: JobSettings, files: dict[str, bytes]) -> None:
        import ray

        cards = ray.get_runtime_context().get_accelerator_ids()
        for resource, variable in _VISIBLE.items():  # a cluster may tell Ray not to, and all would share card 0
            os.environ.update({variable: ",".join(cards[resource])} if cards.get(resource) else {})
        self._home = Child(())  # its folder goes when this process does, however that ends
        for name, content in files.items():
            (self._home.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._home.folder / name).write_bytes(content)
        os.chdir(self._home.folder)
        sys.path.insert(0, str(self._home.folder))
        os.environ[USER_VARIABLE] = os.pathsep.join(str(path) for path in sorted(Path.cwd().glob("known-*.yml")))
        os.environ.update({"HOME": os.environ[_REAL_HOME]} if _REAL_HOME in os.environ else {})
        self._device, self._slot = device, LocalSlot(device, settings)

    def machine(self) -> tuple[tuple[str, int], str]:
        """Return the node's address and free memory, and the digest of the npu_kit that is installed there."""
        import ray

        return (ray.util.get_node_ip_address(), free_memory()[0]), own_code()

    def environment(self) -> dict[str, Any]:
        return find_backend(self._device).environment()

    def run(self, job: Job) -> Done:
        return self._slot.run(job)

    def close(self) -> None:
        self._slot.close()
        self._home.close()


class _RemoteSlot:
    """A `Slot` that runs its jobs in a Ray actor, and replaces the actor if it dies."""

    def __init__(self, cluster: "Cluster", device: str, settings: JobSettings, files: dict[str, bytes]) -> None:
        self._cluster, self._device, self._arguments = cluster, device, (device, settings, files)
        self._actor: Any = None
        self._machine = ("", 0)
        self._cancelled = threading.Event()

    def _wait(self, answer: Any, seconds: float = math.inf) -> Any:
        ray = self._cluster.ray
        while not ray.wait([answer], timeout=0.5)[0]:
            if self._cancelled.is_set() or (seconds := seconds - 0.5) < 0:
                raise BadInput(
                    f"The Ray cluster has had no free device for {self._device} in {_SCHEDULE_SECONDS} s. `ray status` "
                    "shows what is in use."
                )
        try:
            return ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            raise BadInput(f"On the Ray cluster: {error.cause}") from None

    def start(self, method: str) -> Any:
        """Make an actor, and return the result of one of its methods. Raise `BadInput` if two actors in turn die."""
        ray = self._cluster.ray
        for _ in range(2):
            self._actor = ray.remote(DeviceActor).options(**self._cluster.needs(self._device)).remote(*self._arguments)
            try:
                return self._wait(getattr(self._actor, method).remote(), _SCHEDULE_SECONDS)
            except ray.exceptions.RayError as error:
                self.close()
                reason = _last_line(error)
        raise BadInput(f"Cannot start a worker on the Ray cluster, whose nodes all need npu_kit: {reason}")

    def machine(self) -> tuple[str, int]:
        if not self._actor:
            self._machine, code = self.start("machine")
            if code != own_code():
                raise BadInput(
                    f"The node {self._machine[0]} has another version of npu_kit than this machine. Install the same "
                    "one on every node."
                )
        return self._machine

    def run(self, job: Job) -> Done:
        try:
            return self._wait(self._actor.run.remote(job))
        except self._cluster.ray.exceptions.RayError as error:
            self.close()
            cause = f"The case lost its Ray worker twice: {_last_line(error)}"
        if job.id not in self._cluster.lost:  # the kernel runs in a child, so a lost actor is seldom its fault
            self._cluster.lost.add(job.id)
            raise WorkerLost
        return Done(job, error_record(job.case(self._device), self._cluster.environment(self._device), cause))

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self) -> None:
        if actor := self._actor:
            self._actor = None
            self._cluster.ray.wait([actor.close.remote()], timeout=2)
            self._cluster.ray.kill(actor)


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]


class Cluster:
    """A Ray cluster, as the `Place` where the jobs of a run are executed."""

    def __init__(self, ray: Any) -> None:
        self.ray = ray
        self.lost: set[str] = set()  # the jobs that were running when an actor died
        self._resources = ray.cluster_resources()
        self._environments: dict[str, dict[str, Any]] = {}

    def _resource(self, device: str) -> str:
        if device == "auto":
            return next((name for name in ("NPU", "GPU") if self._resources.get(name)), "CPU")
        return _RESOURCES.get(device, "CPU")

    def needs(self, device: str) -> dict[str, Any]:
        """Return the Ray options that reserve one device of this kind for an actor."""
        resource = self._resource(device)
        npu = {"NPU": 1} if resource == "NPU" else {}
        return {"num_cpus": int(resource == "CPU"), "num_gpus": int(resource == "GPU"), "resources": npu}

    def check_device(self, device: str) -> None:
        kind, _, number = device.partition(":")
        if kind in ACCELERATORS and number:
            raise BadInput(f"Ray chooses the cards, so write {kind} and not {device}.")
        if kind not in (*ACCELERATORS, "auto"):
            find_backend(device)
        if self._resources.get(self._resource(device), 0) < 1:
            raise BadInput(
                f"The Ray cluster has no {self._resource(device)} resource, which {device} needs. `ray status` lists "
                "its resources."
            )

    def environment(self, device: str) -> dict[str, Any]:
        if device not in self._environments:
            self.check_device(device)
            slot = _RemoteSlot(self, device, JobSettings(), {})
            try:
                self._environments[device] = slot.start("environment")
            finally:
                slot.close()
        return self._environments[device]

    def slots(self, device: str, jobs: Sequence[Job], workers: int | None, settings: JobSettings) -> Sequence[Slot]:
        """Return a slot for each device that the jobs can use. Each carries the user's code and known issues."""
        sent = UserCode({name for job in jobs for name in job.user_names}).files
        known = [path for path in known_issue_files() if not path.is_relative_to(PACKAGE)]
        sent |= {f"known-{number:04}.yml": path for number, path in enumerate(known)}
        files = {name: path.read_bytes() for name, path in sent.items()}
        count = min(int(self._resources[self._resource(device)]), workers or len(jobs), len(jobs))
        return [_RemoteSlot(self, device, settings, files) for _ in range(count)]


@contextmanager
def local_ray(**options: Any) -> Iterator[str]:
    """Start a Ray that stays on this machine, and yield its address.

    It runs under a supervisor, so it cannot outlive the run.
    """
    with closing(Child(())) as child, restoring_switches():
        os.environ.update(
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system: listen on loopback only
        )
        # Even with usage statistics off, Ray asks the clouds' metadata addresses where it is, unless it finds this.
        (child.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        variables |= {"HOME": str(child.folder), _REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
        options |= {"include_dashboard": False, "object_store_memory": 2**28, "_temp_dir": str(child.folder)}
        written = child.folder / "address"
        child.start(_LOCAL_RAY.format(variables=variables, options=options, file=str(written)))
        while not (written.exists() and written.read_text()):
            if not child.is_alive(0.1):
                raise BadInput(f"Cannot start Ray. {child.died()}")
        yield written.read_text()


@contextmanager
def connect(address: str, workers: int | None) -> Iterator[Cluster]:
    """Yield the Ray cluster at this address. The address `local` starts a Ray here, and stops it afterwards."""
    if not find_spec("ray"):
        raise BadInput('--ray needs Ray. Install this package with its extra: pip install ".[ray]".')
    with local_ray(num_cpus=workers) if address.lower() == "local" else nullcontext(address) as found:
        import ray  # only now: it reads its variables on import

        try:
            try:
                if where := re.fullmatch(r"([\w.-]+):(\d{1,5})", found):  # Ray itself would try for minutes
                    socket.create_connection((where[1], int(where[2])), timeout=20).close()
                ray.init(found, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, OverflowError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise BadInput(f"Cannot reach Ray at {address!r}: {error}") from None
            yield Cluster(ray)
        finally:
            ray.shutdown()
