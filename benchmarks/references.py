"""How many references, written as other projects' suites write theirs, take a sound kernel and refuse wrong ones?

The sound kernel gets no keyword but those that its first failure quotes. The wrong ones get the same keywords.
"""

import re
from typing import Annotated

import torch
import typer
from goldens import GOLDENS

import npu_kit as nk


def scaled(y):
    return y * 1.01


def without_tail(y):
    return y * (torch.arange(y.shape[-1]) < y.shape[-1] - 1 - y.shape[-1] // 50)


def misindexed(y):
    """Give the last row the values of its neighbour."""
    rows = y.flatten(0, -2) if y.dim() > 1 else y
    return torch.cat([rows[:-1], rows[-2:-1]]).view(y.shape)


def spoilt(kernel, fault):
    """Return the kernel with a fault in its first floating-point result."""

    def wrong(*args):
        results = list(returned) if isinstance(returned := kernel(*args), tuple) else [returned]
        at = next(at for at, y in enumerate(results) if y.is_floating_point())
        results[at] = fault(results[at].float()).to(results[at].dtype)
        return results

    return wrong


def quoted_keywords(cause):
    found = re.findall(r'(dtypes|require|reuses|normwise)=("[^"]*"|True)', cause or "")
    return {key: value == "True" or value.strip('"') for key, value in found}


def trial(name, seed=0, faults=(scaled, without_tail, misindexed)):
    """Return the keywords that were needed, the sound kernel's result, and the faults that did not fail."""
    torch.manual_seed(seed)
    golden = GOLDENS[name]
    result = nk.verify(golden.kernel, golden.reference, args := golden.draw())
    if keywords := quoted_keywords(result.cause):
        result = nk.verify(golden.kernel, golden.reference, args, **keywords)
    wrong = ((fault, nk.verify(spoilt(golden.kernel, fault), golden.reference, args, **keywords)) for fault in faults)
    return keywords, result, [fault.__name__ for fault, each in wrong if each.verdict != "fail"]


def main(names: Annotated[list[str] | None, typer.Argument()] = None, seed: int = 0) -> None:
    passed = caught = 0
    for name in (names := names or list(GOLDENS)):
        keywords, result, missed = trial(name, seed)
        passed, caught = passed + result.passed, caught + 3 - len(missed)
        said = [
            result.verdict,
            *(f"{key}={value}" for key, value in keywords.items()),
            *(f"MISSED {m}" for m in missed),
        ]
        print(f"{GOLDENS[name].style:23} {name:25} {' '.join(said)} {result.cause or ''}", flush=True)
    print(f"{passed} of {len(names)} sound kernels pass, and {caught} of {3 * len(names)} wrong ones fail.")


if __name__ == "__main__":
    typer.run(main)
