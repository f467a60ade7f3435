"""Execute notebooks through papermill, on a Jupyter kernel that is kept running between them."""

import logging
import math
import pickle
import re
import secrets
import time
from pathlib import Path
from queue import Empty
from types import SimpleNamespace
from typing import Any

import nbformat
import papermill
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.connect import write_connection_file
from jupyter_core.utils import run_sync
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import Engine, papermill_engines

from npu_kit.cases.case import Case
from npu_kit.grids.child import START_SECONDS, Child, WorkerLost
from npu_kit.grids.jobs import Job
from npu_kit.grids.workers import Done, Worker
from npu_kit.ops.importing import migrated

_LOG = logging.getLogger(__name__)
_LOG.addHandler(logging.NullHandler())  # what nbclient would log becomes a result's cause
logging.getLogger("papermill").addHandler(logging.NullHandler())  # it calls the folded parameters unknown
_PARAMETER_TAGS = {"parameters", "more-parameters"}
_PAGE_LINK = re.compile(r"\[([^][]+)\]\([\w./-]+\.(?:md|ipynb)(?:#[\w-]*)?\)")
_CHECKS = re.compile(r"^result\s*=", re.MULTILINE)  # the cell that runs the kernel
_PLOT_SECONDS = 120  # at least, for any other cell: a short time limit is meant for the kernel
_KERNEL_OPTIONS = (
    "--HistoryManager.enabled=False",
    "--InteractiveShell.xmode=Minimal",
    "--InteractiveShellApp.ignore_cwd=True",
    "--IPKernelApp.capture_fd_output=False",  # or the message of an abort would die with the process
    "--IPKernelApp.quiet=False",
)


class _Client(AsyncKernelClient):
    child: Child

    async def _async_is_alive(self) -> bool:
        return self.child.is_alive()

    is_alive = _async_is_alive


class _WarmEngine(Engine):
    """A papermill engine that uses a client that is already connected, since connecting takes half a second."""

    @classmethod
    def execute_managed_notebook(cls, nb_man: Any, kernel_name: str, **keywords: Any) -> None:
        seconds, client = keywords["seconds"], keywords["client"]
        keywords["executed"].append(nb_man.nb)
        runner = PapermillNotebookClient(nb_man, km=SimpleNamespace(has_kernel=True), iopub_timeout=60, log=_LOG)
        runner.kc, runner.on_cell_start = client, lambda **_: client.child.forget_output()
        limits = []

        def time_limit(cell: Any) -> int:
            limits.append(seconds if _CHECKS.search(cell.source) else max(seconds, _PLOT_SECONDS))
            return math.ceil(limits[-1])

        runner.timeout_func, runner.timeout = time_limit, _PLOT_SECONDS
        try:
            runner.execute()
        except DeadKernelError:
            raise client.child.died() from None
        except CellTimeoutError:
            raise client.child.hung(limits[-1]) from None


papermill_engines.register("npu_kit", _WarmEngine)


def parameters_of(case: Case, template: Any, strict: bool) -> dict[str, Any]:
    """Return a case as the parameters of a notebook.

    Every keyword that the notebook declares is included, so that no default of an edited notebook changes the case.
    """
    cells = [cell for cell in template.cells if _PARAMETER_TAGS.intersection(cell.metadata.get("tags", ()))]
    declared = {line.partition("=")[0].strip() for cell in cells for line in cell.source.splitlines()}
    asked = {*declared, *case.keywords(brief=True), *case.settings, "op"}
    parameters = {name: value for name, value in case.keywords().items() if name in asked}
    if "options" in declared:
        parameters["options"] = {name: parameters.pop(name) for name in case.settings}
    if "reference" in declared:
        reference, _, example = parameters["op"].partition("(")
        parameters |= {"reference": reference, "example": example.removesuffix(")") or None}
    if "op" not in declared:
        del parameters["op"]
    return parameters | ({"strict": strict} if "strict" in declared else {})


def _for_a_run_folder(notebook: Any) -> Any:
    """Fold a notebook's long list of injected parameters, and turn its links to other pages into plain text.

    A run's folder holds neither the manual nor the guides.
    """
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _PAGE_LINK.sub(r"\1", cell.source)
        elif "injected-parameters" in cell.metadata.get("tags", ()):
            cell.metadata["jupyter"] = {"source_hidden": True}
    return notebook


class NotebookWorker(Worker):
    """A worker that runs each job as a notebook, in a Jupyter kernel."""

    preload = (*Worker.preload, "ipykernel.kernelapp", "npu_kit.report.plots")
    _client: _Client | None = None

    def _start(self, child: Child) -> dict[str, Any]:
        # Sockets in a private folder: kernels that start together would race for TCP ports.
        file, _ = write_connection_file(
            str(child.folder / "kernel.json"),
            transport="ipc",
            ip=str(child.folder / secrets.token_hex(4)),
            key=secrets.token_hex().encode(),
        )
        arguments = ["-f", file, *_KERNEL_OPTIONS]
        child.start(f"from ipykernel.kernelapp import IPKernelApp; IPKernelApp.launch_instance({arguments!r})")
        self._client = client = _Client(connection_file=file)
        client.child = child
        client.load_connection_file()
        client.start_channels(stdin=False, hb=False, control=False)
        try:
            run_sync(client._async_wait_for_ready)(START_SECONDS)
        except RuntimeError:
            raise child.died() from None
        side = f"__import__('npu_kit.grids.serving').grids.serving.KernelSide(get_ipython(), {str(_mailbox(child))!r})"
        self._execute(child, f"get_ipython().npu_kit = {side}", START_SECONDS)
        return self._step(child, "start", self.device, START_SECONDS)

    def _step(self, child: Child, name: str, argument: Any, seconds: float) -> Any:
        """Call a method of `KernelSide` in the Jupyter kernel, and return its result."""
        _mailbox(child).write_bytes(pickle.dumps(argument))
        self._execute(child, f"get_ipython().npu_kit.step({name!r})", seconds)
        return pickle.loads(_mailbox(child).read_bytes())

    def _execute(self, child: Child, code: str, seconds: float) -> None:
        assert self._client
        deadline, sent = time.monotonic() + seconds, self._client.execute(code, silent=True, store_history=False)
        while child.is_alive():
            try:
                reply = run_sync(self._client._async_get_shell_msg)(timeout=0.2)
            except Empty:
                if time.monotonic() > deadline:
                    raise child.hung(seconds) from None
                continue
            if reply["parent_header"].get("msg_id") == sent:
                if reply["content"]["status"] != "ok":
                    raise WorkerLost(f"{reply['content'].get('ename')}: {reply['content'].get('evalue')}")
                return
        raise child.died()

    def _attempt(self, child: Child, job: Job) -> tuple[Done, bool]:
        case, seconds = job.case(self.device), job.time_limit(self.settings.timeout)
        template = nbformat.reads(migrated(self.settings.templates[job.keywords["op"]]), as_version=4)
        executed, raised = [template], None
        try:
            self._step(child, "prepare", job, START_SECONDS)
            try:
                papermill.execute_notebook(
                    template,
                    None,
                    parameters_of(case, template, self.settings.strict),
                    engine_name="npu_kit",
                    kernel_name="python3",
                    language="python",
                    progress_bar=False,
                    client=self._client,
                    seconds=seconds,
                    executed=executed,
                )
            except papermill.PapermillExecutionError as error:
                raised = error
            record, is_clean = self._step(child, "finish", None, max(seconds, _PLOT_SECONDS))
        except WorkerLost as lost:
            executed[-1].cells.insert(0, nbformat.v4.new_raw_cell(f"ERROR: {lost}"))
            record, is_clean = self._error(job, lost), False
        else:
            record = self._with_notebook_errors(job, record, raised)
        for name in ("input_path", "output_path"):
            executed[-1].metadata.get("papermill", {}).pop(name, None)
        return Done(job, record, nbformat.writes(_for_a_run_folder(executed[-1]))), is_clean

    def _with_notebook_errors(self, job: Job, record: dict[str, Any] | None, raised: Any) -> dict[str, Any]:
        """Return the record, or an error record if the notebook left no result or raised without reason.

        Only the closing assertion of a case that did not pass is expected. If such a case raises something else, it
        keeps its verdict and gets a note.
        """
        trouble = raised and f"The notebook raised {raised.ename}: {raised.evalue}"
        if record is None:
            return self._error(job, trouble or "The notebook left no Result in the variable `result`.")
        expected = not record["passed"] or (self.settings.strict and record["verdict"] == "known")
        if not raised or (expected and raised.ename == "AssertionError"):
            return record
        return record | {"notes": [*record["notes"], trouble]} if expected else self._error(job, trouble)

    def _disconnect(self) -> None:
        if self._client:
            self._client.context.destroy(linger=0)
            self._client = None


def _mailbox(child: Child) -> Path:
    return child.folder / "mailbox"
