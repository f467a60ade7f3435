"""Keep the committed notebooks in step, executed and clean: `python tools/notebooks.py [NAME...]`.

An op's notebook is its own introduction, followed by the cells of any_op.ipynb from the parameters' heading on, and
one tagged `lesson` that names a wrong kernel. This copies those cells in, formats the code, runs each notebook in a
fresh kernel, and keeps only what nbval and readers need.
"""

import copy
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import typer
from nbclient import NotebookClient
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from npu_kit.ops import CATALOGUE
from npu_kit.ops.op import Op
from npu_kit.zoo import specimens

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
TEMPLATE = FOLDER / "any_op.ipynb"
LARGEST = 200_000  # bytes
METADATA = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
}
LESSON = (
    "## A wrong kernel\n\nWould a fault have been seen? This runs a plausible wrong kernel from the zoo on the CPU, on "
    "your case where that shows its fault. Two fixed tolerances get the same tensors. It has no bearing on the verdict."
)
MACHINE_PATH = re.compile(
    rf"(?<![\w.])(/(home|Users|root|tmp|var|opt|usr|mnt)/|[A-Z]:\\\w)|site-packages|{re.escape(f'{FOLDER.parent}/')}"
)


def read(path: Path) -> NotebookNode:
    return nbformat.read(path, as_version=4)


def tagged(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def _shared_from(notebook: NotebookNode) -> int:
    """Where the heading above the parameters is, or would be."""
    places = (n - 1 for n, cell in enumerate(notebook.cells) if tagged(cell, "parameters"))
    return next(places, len(notebook.cells))


def in_step(notebook: NotebookNode, op: Op) -> list[NotebookNode]:
    """The cells that this op's notebook should have."""
    template = read(TEMPLATE)
    shared = template.cells[_shared_from(template) :]
    shared[1].source = _parameters(shared[1].source, op)
    own = next((cell for cell in notebook.cells if tagged(cell, "lesson")), None)
    lesson = own.source if own else f'notebook.wrong_kernel(case, "{specimens(op.name)[-1].name}")'
    shared[-2:-2] = [
        new_markdown_cell(LESSON),
        new_code_cell(lesson, metadata={"tags": ["lesson", "nbval-ignore-output"]}),
    ]
    return copy.deepcopy(notebook.cells[: _shared_from(notebook)]) + shared


def _parameters(source: str, op: Op) -> str:
    def line(name: str, value: object, remark: str) -> str:
        return f"{name} = {value!r}  # {remark}".replace("'", '"')

    own = {
        "op": [line("op", op.name, "the op of this notebook")],
        "shape": [line("shape", list(op.shape), f"of {op.input_names[0]}")],
        "options": [
            line(name, option.default, f"or {', '.join(map(repr, option.others))}" if option.others else "a size")
            for name, option in {**op.options, **op.sizes}.items()
        ],
    }
    return "\n".join(new for old in source.splitlines() for new in own.get(old.partition(" = ")[0], [old]))


def flaws(notebook: NotebookNode) -> list[str]:
    """Why this notebook must not be committed. nbval would pass most of these without a word."""
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in code for output in cell.outputs]
    texts = [str(text) for o in outputs for kind, text in o.get("data", o).items() if kind.startswith("text")]
    paths = [match[0] for text in texts if (match := MACHINE_PATH.search(text))]
    found = {
        "it was not executed from top to bottom": [c.execution_count for c in code] != list(range(1, len(code) + 1)),
        "it has no outputs": not outputs,
        "it asserts nothing": not any(re.search(r"\bassert\b|raise_on_failure\(", cell.source) for cell in code),
        "a cell raised": any(o.output_type == "error" for o in outputs),
        "a cell wrote to stderr": any(o.get("name") == "stderr" for o in outputs),
        f"an output holds a path of this machine: {paths}": paths,
        f"it is larger than {LARGEST:,} bytes": len(nbformat.writes(notebook)) > LARGEST,
    }
    return [flaw for flaw, present in found.items() if present]


def _execute(notebook: NotebookNode) -> None:
    with tempfile.TemporaryDirectory() as sockets:
        client = NotebookClient(notebook, kernel_name="python3", timeout=300, coalesce_streams=True)
        client.km = client.create_kernel_manager()
        client.km.transport, client.km.ip = "ipc", f"{sockets}/kernel"
        client.execute(cwd=FOLDER, cleanup_kc=True)
    notebook.metadata = nbformat.from_dict(METADATA)
    notebook.nbformat_minor = 5
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        cell.metadata = nbformat.from_dict({"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {})
        for output in cell.get("outputs", ()):  # a widget dies with its kernel, and would be shown as an error
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)


def refresh(path: Path) -> list[str]:
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", path], check=True)
    notebook = read(path)
    if path.stem in CATALOGUE:
        notebook.cells = in_step(notebook, CATALOGUE[path.stem])
    _execute(notebook)
    if not (found := flaws(notebook)):
        nbformat.write(notebook, path)
    return found


def main(names: list[str] = typer.Argument(None, help="Such as gelu, or notebooks/gelu.ipynb. Default: all.")) -> None:  # noqa: B008
    paths = [FOLDER / f"{Path(name).stem}.ipynb" for name in names] if names else sorted(FOLDER.glob("*.ipynb"))
    failed = False
    for path in paths:
        found = refresh(path) if path.exists() else ["there is no such notebook"]
        print(f"{path.name}: {'not written, since ' + '; '.join(found) if found else 'refreshed'}", flush=True)
        failed |= bool(found)
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
