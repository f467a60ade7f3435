"""torch's own samples of its ops, through `verify`: `python benchmarks/opinfo.py [OP...] [--dtype bfloat16]`.

An op counts if each of its samples passes against itself, and fails once its results are scaled by 1.01 (by 1.05 in
bfloat16, whose own rounding is 0.4%). A sample whose results are all zero, empty or not finite cannot be scaled.
"""

import itertools
import random
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import npu_kit as nk
from npu_kit.dtypes import same_bits

LEFT_OUT = "left out"
NOT_HERE = ("empty", "new_empty", "resize_", "jiterator")  # they return uninitialised memory, or need a GPU


def name_of(op: Any) -> str:
    return ".".join(filter(None, (op.name, op.variant_test_name)))


def floats_in(results: Any) -> list[torch.Tensor]:
    return [y for y in tree_leaves(results) if isinstance(y, torch.Tensor) and y.is_floating_point()]


def calls_of(op: Any, dtype: torch.dtype, backward: bool, most: int) -> Iterator[tuple[tuple, dict]]:
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=backward), 200))
    for sample in random.Random(0).sample(samples, min(most, len(samples))):
        yield (sample.input, *sample.args), sample.kwargs


def trial(op: Any, dtype: torch.dtype, backward: bool, most: int = 4) -> str:
    """Verify an op's samples against themselves and scaled. Return "ok", `LEFT_OUT`, or what went wrong."""
    supported = op.supported_backward_dtypes("cpu") if backward else op.supported_dtypes("cpu")
    if dtype not in supported or (backward and not op.supports_autograd) or op.name.startswith(NOT_HERE):
        return LEFT_OUT
    factor, outcome = 1.05 if dtype is torch.bfloat16 else 1.01, LEFT_OUT

    def scaled(*args: Any, **kwargs: Any) -> Any:
        def change(y: Any) -> Any:
            if not floats_in(y):
                return y
            return y + (factor - 1) * (y - y.detach()).nan_to_num(0, 0, 0) if backward else y * factor

        return tree_map(change, op(*args, **kwargs))

    for args, kwargs in calls_of(op, dtype, backward, most):
        if not any(isinstance(x, torch.Tensor) for x in tree_leaves((args, kwargs))):
            continue
        plain = floats_in(op(*tree_map(lambda x: x.clone() if floats_in(x) else x, args), **kwargs))
        if not plain:
            continue
        result = nk.verify(op, op, args, kwargs)
        if "is random" in (result.cause or "") or "dropout" in (result.cause or ""):
            return LEFT_OUT
        wanted = [f for f in result.figures.values() if f.is_gradient == backward]
        if result.verdict == "inconclusive" and wanted and not any(f.finite for f in wanted if f.count):
            continue
        if result.verdict != "pass":
            return f"{result.verdict}: {result.cause}"
        if any(f.sensitivity for f in wanted) and (backward or any(y.nan_to_num(0, 0, 0).any() for y in plain)):
            if (wrong := nk.verify(scaled, op, args, kwargs)).verdict != "fail":
                return f"scaled, it is {wrong.verdict}, with a sensitivity of {wrong.sensitivity}"
            outcome = "ok"
    return outcome


def watched(op: Any, dtype: torch.dtype, backward: bool, most: int = 4) -> str:
    """Run an op's samples under `watch`, which must raise no alarm and change no bit. Return as `trial` does."""
    supported = op.supported_backward_dtypes("cpu") if backward else op.supported_dtypes("cpu")
    if dtype not in supported or (backward and not op.supports_autograd) or op.name.startswith(NOT_HERE):
        return LEFT_OUT

    def run(args: tuple, kwargs: dict) -> list[torch.Tensor]:
        torch.manual_seed(0)
        leaves = [x for x in floats_in((args, kwargs)) if x.requires_grad]
        args, kwargs = tree_map(lambda x: x.clone() if floats_in(x) else x, (args, kwargs))
        results = floats_in(op(*args, **kwargs))
        if (live := [y for y in results if y.requires_grad]) and leaves:
            results += floats_in(
                torch.autograd.grad(live, leaves, list(map(torch.randn_like, live)), allow_unused=True)
            )
        return [y.detach().to_dense() for y in results]

    for args, kwargs in calls_of(op, dtype, backward, most):
        with nk.watch(quiet=True) as found:
            results = run(args, kwargs)
        if alarms := [*map(str, (f for f in found.calls if f.result.verdict in ("fail", "error"))), *found.mishaps]:
            return alarms[0].replace("benchmarks/opinfo.py", "")
        if not same_bits(results, run(args, kwargs)):
            return "other bits than without watch"
    return "ok"


def main(
    ops: Annotated[list[str] | None, typer.Argument()] = None,
    dtype: str = "float32",
    backward: bool = False,
    samples: int = 4,
    watch: bool = False,
) -> None:
    warnings.simplefilter("ignore")
    counts = Counter[str]()
    for op in (op for op in op_db if not ops or name_of(op) in ops):
        try:
            outcome = (watched if watch else trial)(op, getattr(torch, dtype), backward, samples)
        except Exception as error:
            outcome = f"raised {type(error).__name__}: {error}"
        counts[outcome if outcome in ("ok", LEFT_OUT) else "not"] += 1
        if outcome not in ("ok", LEFT_OUT):
            print(f"{name_of(op)}: {' '.join(outcome.split())[:300]}", flush=True)
    total = counts["ok"] + counts["not"]
    print(
        f"{dtype}, {'backward' if backward else 'forward'}: {counts['ok']} of {total} ops, {counts['ok'] / total:.1%}"
    )


if __name__ == "__main__":
    typer.run(main)
