"""Keep the committed notebooks in step, executed and clean: `python tools/notebooks.py [NAME...]`.

An op's notebook has three parts of its own: its first cell, its section "Where it loses precision", and a cell tagged
`lesson` that names a wrong kernel. All its other cells come from any_op.ipynb. This tool copies those in, formats the
code, runs each notebook in a fresh kernel, and keeps only what nbval and readers need.
"""

import copy
import itertools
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
SHOWN_OPTIONS = 3  # of an op's options and sizes. Any others are folded with the less common parameters
PRECISION, WRONG_KERNEL, SECOND_OPINION = "## Where it loses precision", "## A wrong kernel", "## A second opinion"
LESSON = (
    f"{WRONG_KERNEL}\n\nWould the check have seen a fault? This cell runs a kernel with a planted fault on the CPU. It "
    "uses your case if that shows the fault. Two fixed tolerances get the same tensors. Your verdict does not change."
)
MACHINE_PATH = re.compile(
    rf"(?<![\w.])(/(home|Users|root|tmp|var|opt|usr|mnt)/|[A-Z]:\\\w)|site-packages|{re.escape(f'{FOLDER.parent}/')}"
)


def read(path: Path) -> NotebookNode:
    return nbformat.read(path, as_version=4)


def tagged(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def all_notebooks() -> list[Path]:
    """Return the path of every committed notebook."""
    return sorted([*FOLDER.glob("*.ipynb"), *FOLDER.glob("guides/*.ipynb")])


def _place_of(heading: str, notebook: NotebookNode) -> int:
    """Return the index of the cell that starts with this heading, or the number of cells if none does."""
    return next((n for n, cell in enumerate(notebook.cells) if cell.source.startswith(heading)), len(notebook.cells))


def in_step(notebook: NotebookNode, op: Op) -> list[NotebookNode]:
    """Return the cells that this op's notebook should have."""
    template = read(TEMPLATE)
    _set_parameters(template, op)
    precision = notebook.cells[_place_of(PRECISION, notebook) : _place_of(WRONG_KERNEL, notebook)]
    own = next((cell for cell in notebook.cells if tagged(cell, "lesson")), None)
    source = own.source if own else f'notebook.wrong_kernel(case, "{specimens(op.name)[-1].name}")'
    lesson = [new_markdown_cell(LESSON), new_code_cell(source, metadata={"tags": ["lesson", "nbval-ignore-output"]})]
    at = _place_of(SECOND_OPINION, template)
    return copy.deepcopy([notebook.cells[0], *template.cells[1:at], *precision, *lesson, *template.cells[at:]])


def _set_parameters(template: NotebookNode, op: Op) -> None:
    """Put an op's name, shape and options into the template's two cells of parameters."""

    def line(name: str, value: object, remark: str) -> str:
        return f"{name} = {value!r}  # {remark}".replace("'", '"')

    options = [
        line(name, option.default, f"or {', '.join(map(repr, option.others))}" if option.others else "a size")
        for name, option in {**op.options, **op.sizes}.items()
    ]
    own = {
        "op": [],
        "shape": [line("shape", list(op.shape), f"of {op.input_names[0]}")],
        "options": options[:SHOWN_OPTIONS],
        "seed": [*options[SHOWN_OPTIONS:], line("op", op.name, "the op of this notebook"), "seed = 0"],
    }
    for cell in template.cells:
        if tagged(cell, "parameters") or tagged(cell, "more-parameters"):
            lines = (own.get(old.partition(" = ")[0], [old]) for old in cell.source.splitlines())
            cell.source = "\n".join(itertools.chain.from_iterable(lines))


def flaws(notebook: NotebookNode) -> list[str]:
    """Return the reasons why this notebook must not be committed. nbval would pass most of them without a word."""
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in code for output in cell.outputs]
    texts = [str(text) for o in outputs for kind, text in o.get("data", o).items() if kind.startswith("text")]
    paths = [match[0] for text in texts if (match := MACHINE_PATH.search(text))]
    found = {
        "it was not executed from top to bottom": [c.execution_count for c in code] != list(range(1, len(code) + 1)),
        "it has no outputs": code and not outputs,
        "it asserts nothing": code and not any(re.search(r"\bassert\b|raise_on_failure\(", c.source) for c in code),
        "a cell raised": any(o.output_type == "error" for o in outputs),
        "a cell wrote to stderr": any(o.get("name") == "stderr" for o in outputs),
        f"an output holds a path of this machine: {paths}": paths,
        f"it is larger than {LARGEST:,} bytes": len(nbformat.writes(notebook)) > LARGEST,
    }
    return [flaw for flaw, present in found.items() if present]


def _execute(notebook: NotebookNode, folder: Path) -> None:
    """Run a notebook in a fresh kernel, and remove the metadata that would differ from run to run."""
    with tempfile.TemporaryDirectory() as sockets:
        client = NotebookClient(notebook, kernel_name="python3", timeout=300, coalesce_streams=True)
        client.km = client.create_kernel_manager()
        client.km.transport, client.km.ip = "ipc", f"{sockets}/kernel"
        if any(cell.cell_type == "code" for cell in notebook.cells):
            client.execute(cwd=folder, cleanup_kc=True)
    notebook.metadata = nbformat.from_dict(METADATA)
    notebook.nbformat_minor = 5
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        tags = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        folded = {"jupyter": {"source_hidden": True}} if tagged(cell, "more-parameters") else {}
        cell.metadata = nbformat.from_dict(folded | tags)
        for output in cell.get("outputs", ()):  # a widget dies with its kernel, and would be shown as an error
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)


def refresh(path: Path) -> list[str]:
    """Execute a notebook, and write it back unless it has flaws. Return those flaws."""
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", path], check=True)
    notebook = read(path)
    if path.stem in CATALOGUE:
        notebook.cells = in_step(notebook, CATALOGUE[path.stem])
    _execute(notebook, path.parent)
    if not (found := flaws(notebook)):
        nbformat.write(notebook, path)
    return found


def main(names: list[str] = typer.Argument(None, help="Such as gelu, audit or a path. Default: all.")) -> None:  # noqa: B008
    """Bring the named notebooks into step with any_op.ipynb, and execute them."""
    paths = {name: path for path in all_notebooks() for name in (path.stem, path.stem.lstrip("0123456789_"))}
    chosen = [paths.get(Path(name).stem, Path(name)) for name in names] if names else all_notebooks()
    failed = False
    for path in chosen:
        found = refresh(path) if path in paths.values() else ["there is no such notebook"]
        print(f"{path.name}: {'not written, since ' + '; '.join(found) if found else 'refreshed'}", flush=True)
        failed |= bool(found)
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
