"""torch's CPU kernels over many seeds, from one element to a million: `python benchmarks/false_alarms.py [OP...]`."""

import math
from collections import Counter
from typing import Annotated, Any

import typer

import npu_kit as nk
from npu_kit.dtypes import DTYPES
from npu_kit.ops import CATALOGUE

FOUNDING = ["relu", "gelu", "glu", "lstm_cell", "gru"]
WIDTHS = (2, 8, 34, 130, 514, 2050, 8194)


def case_of(op: str, seed: int, seeds: int) -> dict[str, Any]:
    """Return the keywords of the case for one seed.

    For a founding op, the size of the first output grows geometrically with the seed. The others vary their width.
    """
    if op not in FOUNDING:
        leading, width = CATALOGUE[op].shape[:-1], WIDTHS[seed % len(WIDTHS)]
        rows = (1 + seed % 13) * (2 if op == "moe_unpermute" else 1)  # it takes two rows to a token
        return {"shape": (rows, width)} if len(leading) == 1 else {"shape": (*leading, 4 + 2 * (seed % 16))}
    elements = 10 ** (6 * seed / (seeds - 1))
    side = round(math.sqrt(elements))
    if op == "lstm_cell":
        hidden = min(side, 96)
        return {"shape": (round(elements / hidden), 1 + seed % 40), "hidden_size": hidden}
    if op == "gru":
        steps, hidden = (min(round(elements ** (1 / 3)), most) for most in (1 + seed % 24, 48))
        options = {"num_layers": 1 + seed % 2 * (elements < 1e5), "bidirectional": seed % 3 == 1, "bias": seed % 5 > 0}
        return {"shape": (steps, round(elements / steps / hidden), 1 + seed % 40), "hidden_size": hidden, **options}
    return {
        "shape": (side, side * (2 if op == "glu" else 1)),
        **({"approximate": "tanh"} if op == "gelu" and seed % 2 else {}),
    }


def main(ops: Annotated[list[str] | None, typer.Argument()] = None, seeds: int = 200) -> None:
    """Check torch's CPU kernels, and count the verdicts. Exit with 1 if a case fails."""
    passed = True
    for op in ops or CATALOGUE:
        for dtype in DTYPES:
            verdicts, max_z = Counter[str](), 0.0
            for seed in range(seeds):
                result = nk.check(op, dtype=dtype, device="cpu", seed=seed, grades=False, **case_of(op, seed, seeds))
                verdicts[str(result.verdict)] += 1
                max_z = max(max_z, result.max_z if result.verdict == "pass" else 0)
                passed &= result.verdict not in ("fail", "error")
                if result.verdict in ("fail", "error"):
                    print(result)
            print(f"{op} {dtype}: {dict(verdicts)}, largest z {max_z:.1f}", flush=True)
    raise typer.Exit(not passed)


if __name__ == "__main__":
    typer.run(main)
