"""Hold a change to the verdicts and figures from before it: `python benchmarks/frozen.py FILE`, before and after.

It checks every kernel of the zoo, and the smaller cases of the bundled grids. The first run writes the file.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import typer

import npu_kit as nk
from npu_kit.grids.grids import read_grid
from npu_kit.views.notebook import size_of
from npu_kit_zoo import specimens

GRIDS = sorted((Path(__file__).parents[1] / "params").glob("*.yml"))


def results() -> Iterator[nk.Result]:
    for specimen in specimens():
        yield from (nk.check(specimen.op, kernel=specimen.kernel, dtype=d, device="cpu") for d in specimen.dtypes)
    for case in (case for grid in GRIDS for case in read_grid(grid) if size_of(case) < 2**20):
        yield nk.check(**case.keywords() | {"device": "emu"})


def main(file: Path) -> None:
    """Exits with 1 if a verdict or a cause differs, or a figure by more than 1%."""
    now = [[r.title, r.verdict, r.cause, r.max_z, r.sensitivity or 0] for r in results()]
    if not file.exists():
        file.write_text(json.dumps(now))
        return
    changed = [
        (old, new)
        for old, new in zip(json.loads(file.read_text()), now, strict=True)
        if old[1:3] != new[1:3]
        or not all(math.isclose(*pair, rel_tol=0.01) for pair in zip(old[3:], new[3:], strict=True))
    ]
    print(*(f"{old}\n{new}\n" for old, new in changed), f"{len(changed)} of {len(now)} cases changed", sep="\n")
    raise typer.Exit(bool(changed))


if __name__ == "__main__":
    typer.run(main)
