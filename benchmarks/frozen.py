"""Hold a change to the verdicts and figures from before it: `python benchmarks/frozen.py FILE`, before and after.

The first run writes the file. It covers `check` on the zoo and on the smaller cases of the bundled grids, `verify` on
the zoo and on drawn modules, `watch` on a small model with planted faults, and the reproducer of every failure.
"""

import copy
import io
import json
import math
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
import typer
from modules import drawn
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import npu_kit as nk
from npu_kit.grids.grids import read_grid
from npu_kit.ops import CATALOGUE
from npu_kit.report.notebook import size_of
from npu_kit.zoo import specimens

GRIDS = sorted((Path(__file__).parents[1] / "params").glob("*.yml"))
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def checked() -> Iterator[nk.Result]:
    """Yield the results of `check`, and of `verify` on the same tensors with the op's formula as the reference."""
    for specimen in specimens():
        for dtype in specimen.dtypes:
            yield (result := nk.check(specimen.op, kernel=specimen.kernel, dtype=dtype, device="cpu"))
        if result.evidence and specimen.op not in ("gru", "lstm"):
            call = result.evidence.call
            args = [x if x is None else x.clone().requires_grad_(x.dtype in DTYPES) for x in call.inputs]
            try:
                yield nk.verify(specimen.kernel, partial(CATALOGUE[specimen.op].formula, **call.options), args)
            except nk.BadInput:  # a formula that takes only float64
                continue
    for case in (case for grid in GRIDS for case in read_grid(grid) if size_of(case) < 2**20):
        yield nk.check(**case.keywords() | {"device": "emu"})


def verified() -> Iterator[nk.Result]:
    """Yield the results of modules against a copy of themselves, and against one that is 3% off."""
    for seed in range(24):
        module, x = drawn(seed)
        module, x = module.to(DTYPES[seed % 3]), x.to(DTYPES[seed % 3]).requires_grad_(seed % 2 == 0)
        yield nk.verify(copy.deepcopy(module), module, (x,))
        skewed = copy.deepcopy(module)
        skewed.register_forward_hook(lambda module, inputs, y: y * 1.03)
        yield nk.verify(skewed, module, (x,))


class Skewed(TorchDispatchMode):
    """Make one ATen kernel 5% too large."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ == self.name:
            (result[0] if isinstance(result, tuple) else result).mul_(1.05)
        return result


def watched() -> Iterator[nk.Result]:
    """Yield the result of each call in a transformer layer's training step."""
    for dtype, fault in zip(DTYPES * 2, ("none", "gelu", "native_layer_norm", "addmm", "none", "mm"), strict=True):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(64, 4, 2048, dropout=0.0, activation="gelu", batch_first=True).to(dtype)
        x = torch.randn(4, 48, 64, dtype=dtype)
        with Skewed(fault), nk.watch(quiet=True) as found:
            layer(x).float().cumsum(-1).square().mean().backward()
        yield from sorted(found.results, key=lambda result: (result.title, result.max_z))


def ending_of(script: str | None) -> str | None:
    """Run a reproducer, and return the name of the exception that it ends in."""
    try:
        with redirect_stdout(io.StringIO()):
            exec(script or "", {"__name__": "__main__"})
    except BaseException as error:
        return type(error).__name__
    return script and "the fault does not show"


def main(file: Path) -> None:
    """Exit with 1 if a verdict, a cause or a reproducer's ending differs, or a figure by more than 1%."""
    torch.manual_seed(0)
    results = (result for source in (checked, verified, watched) for result in source())
    now = [[r.title, r.verdict, r.cause, ending_of(r.reproducer), r.max_z, r.sensitivity or 0] for r in results]
    if not file.exists():
        file.write_text(json.dumps(now))
        return
    changed = [
        (old, new)
        for old, new in zip(json.loads(file.read_text()), now, strict=True)
        if old[1:4] != new[1:4]
        or not all(math.isclose(*pair, rel_tol=0.01) for pair in zip(old[4:], new[4:], strict=True))
    ]
    print(*(f"{old}\n{new}\n" for old, new in changed), f"{len(changed)} of {len(now)} cases changed", sep="\n")
    raise typer.Exit(bool(changed))


if __name__ == "__main__":
    typer.run(main)
