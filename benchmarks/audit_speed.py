"""Audits of torch's CPU kernels, and sweeps: `python benchmarks/audit_speed.py [OP...] [--no-audits] [--full]`."""

from typing import Annotated

import typer
from measure import in_a_process

import npu_kit as nk
from npu_kit.dtypes import DTYPES
from npu_kit.ops import CATALOGUE


def sweep(op: str, dtype: str, limit: int | None) -> tuple[str, float]:
    found = nk.sweep(op, dtype=dtype, device="cpu", limit=limit, progress=False)
    return f"{found.verdict}, {found.count:,} inputs", found.count / found.seconds


def main(ops: Annotated[list[str] | None, typer.Argument()] = None, audits: bool = True, full: bool = False) -> None:
    """Time the audits and the sweeps. With --full, also sweep all 2^32 float32 inputs of gelu."""
    nk.check("gelu", device="cpu")  # the first backward pass loads part of torch
    for op in ops or CATALOGUE if audits else ():
        found = [nk.audit(op, dtype=dtype, device="cpu") for dtype in DTYPES]
        print(f"{op:14}", *(f"{a.verdict:5} {len(a.results)} cases {a.seconds:4.1f} s |" for a in found), flush=True)
    for dtype in ("float16", "bfloat16"):
        print(f"sweep of gelu in {dtype}, both passes: {nk.sweep('gelu', dtype=dtype, device='cpu').seconds:.3f} s")
    sweeps = [("gelu", "float32", 2**26), ("gelu", "float32", None if full else 2**28), ("glu", "float16", 2**28)]
    for op, dtype, limit in sweeps + [(op, "float32", 2**27) for op in ("relu", "exp", "log", "tanh", "silu", "mish")]:
        (outcome, rate), _, memory = in_a_process(sweep, op, dtype, limit)
        print(f"sweep of {op} in {dtype}: {outcome}, {rate / 1e6:.0f} million a second, {memory:.2f} GiB", flush=True)


if __name__ == "__main__":
    typer.run(main)
