"""`npu-kit init`."""

from pathlib import Path
from typing import Annotated

import typer

from npu_kit.cli.summary import console
from npu_kit.errors import BadInput, path_of
from npu_kit.grids.bundled import OPEN_LAB, bundled_files


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Created if it is missing.")]) -> None:
    """Copy the notebooks, grids and manual out of the package. No file is ever overwritten."""
    out, copied = console(), 0
    for name, content in bundled_files():
        target = path_of(folder) / name
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists() and not target.is_symlink():
                target.write_bytes(content)
                copied += 1
            elif not target.is_file() or target.read_bytes() != content:
                out.print(f"Kept your {target}, which differs. For the bundled one, move it away and init again.")
        except OSError as error:
            raise BadInput(
                f"Cannot write {error.filename or target}: {error.strerror}. Choose another folder."
            ) from None
    out.print(f"Copied {copied} files to {folder}. In that folder, open the start page or run a first grid:")
    out.print(f"  {OPEN_LAB}\n  npu-kit run params/precision.yml")
