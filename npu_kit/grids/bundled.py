"""The notebooks, grids and manual that come with the package."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from npu_kit.errors import BadInput, path_of, unknown
from npu_kit.ops import find_op

_MANUAL = "npu-kit-docs"
_TO_THE_MANUAL = re.compile(rb"(\]\((?:\.\./)+)docs/")
# JupyterLab must serve the folder above the notebooks, or their links to the manual are dead.
OPEN_LAB = "jupyter lab --notebook-dir=. --LabApp.default_url=/lab/tree/notebooks/00_start.ipynb"
PACKAGE = Path(__file__).parents[1]
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent  # a wheel, or a checkout


def find_grid(name: str) -> Path:
    """Return the path of a grid file, or of the bundled grid of that name. Raise `BadInput` if there is neither."""
    path = path_of(name)
    if path.exists() and not path.is_dir():
        return path
    grids = {grid.stem: grid for grid in sorted((BUNDLED / "params").glob("*.yml"))}
    if name.lower() in grids:
        return grids[name.lower()]
    if path.is_dir():
        raise BadInput(f"{name} is a folder. Name a grid file, or one of {', '.join(grids)}.")
    raise BadInput(f"There is no file {name}. {unknown('bundled grid', name, grids)}")


def bundled_files() -> Iterator[tuple[Path, bytes]]:
    """Yield the path and content of each file that `npu-kit init` copies into a user's project.

    The manual gets a folder whose name the project's own docs will not have.
    """
    for folder, name in {"notebooks": "notebooks", "params": "params", "docs": _MANUAL}.items():
        for path in sorted([*(BUNDLED / folder).glob("*"), *(BUNDLED / folder).glob("guides/*")]):
            if path.suffix in (".ipynb", ".yml", ".md", ".rst", ".png"):
                content = _TO_THE_MANUAL.sub(rf"\1{_MANUAL}/".encode(), path.read_bytes())
                yield name / path.relative_to(BUNDLED / folder), content


def bundled_template(op: str) -> Path:
    """Return the path of the bundled notebook for an op."""
    name = "verify" if find_op(op).is_from_call else "any_op" if ":" in op else find_op(op).name
    return BUNDLED / "notebooks" / f"{name}.ipynb"


def find_templates(ops: Iterable[str], folder: Path | None) -> dict[str, Path]:
    """Return each op's notebook: the one in `folder` (by default ./notebooks), or else the bundled one."""
    if folder and not folder.is_dir():
        raise BadInput(f"There is no folder {folder}. Give --templates a folder that holds your notebooks.")
    found = {}
    for op in ops:
        own = (folder or Path("notebooks")) / bundled_template(op).name
        if folder and own.exists() and not _takes_parameters(own):
            raise BadInput(
                f"{own} is no notebook with a cell tagged `parameters`. Start from a copy by `npu-kit init`."
            )
        found[op] = own if _takes_parameters(own) else bundled_template(op)
    return found


def _takes_parameters(notebook: Path) -> bool:
    try:
        return any(
            "parameters" in cell["metadata"].get("tags", ()) for cell in json.loads(notebook.read_bytes())["cells"]
        )
    except (OSError, ValueError, LookupError, TypeError):
        return False
