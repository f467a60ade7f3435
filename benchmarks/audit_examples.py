"""Time quick audits from small examples: `python benchmarks/audit_examples.py [--against CHECKOUT]`.

The times are CPU seconds. With `--against`, the same audits also run on the npu_kit in another checkout.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import typer

import npu_kit as nk

TARGET = 2  # times as long as in the other checkout


def doubled(x):
    return 2 * x


def scaled_add(a, b, c, beta):
    return a @ b if beta == 0 else a @ b + beta * c


def norm(x, weight, bias=None, eps=1e-6):
    y = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return y if bias is None else y + bias


def picked(probs, tokens):
    return torch.where(tokens >= 0, probs.gather(1, tokens.clamp(min=0)[:, None])[:, 0], 0.0)


def masked(x, state, has_history):
    return x + torch.where(has_history[:, None], state, 0.0)


def loss(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none")


def timed() -> dict[str, tuple[float, int]]:
    """Return the CPU seconds and the number of cases of each audit."""
    torch.manual_seed(0)
    x, w, tokens = torch.randn(6, 20), torch.randn(20, requires_grad=True), torch.randint(20, (6,))
    trained = x.clone().requires_grad_()
    examples = {
        doubled: (x,),
        scaled_add: (x, torch.randn(20, 9), torch.randn(6, 9), 0.5),
        norm: (trained, w, torch.randn(20), 1e-6),
        picked: (x, tokens),
        masked: (x, torch.randn(6, 20), tokens > 9),
        loss: (trained, tokens),
    }
    nk.verify(norm, norm, examples[norm])  # the first backward pass loads part of torch
    found = {}
    for function, args in examples.items():
        started = time.process_time()
        audit = nk.audit(function, kernel=function, args=args)
        found[function.__name__] = time.process_time() - started, len(audit.results)
    return found


def main(against: Path | None = None, as_json: bool = False) -> None:
    """Print each audit's time. Exit with 1 if one takes more than twice as long as in the other checkout."""
    ours, theirs = timed(), {}
    if as_json:
        return print(json.dumps(ours))
    if against:
        command, paths = [sys.executable, __file__, "--as-json"], {"PYTHONPATH": str(against.resolve())}
        theirs = json.loads(subprocess.check_output(command, env=os.environ | paths))
    for name, (seconds, cases) in ours.items():
        other = theirs.get(name)
        beside = f"; there {other[1]} cases in {other[0]:.1f} s; ratio {seconds / other[0]:.2f}" if other else ""
        print(f"{name:11} {cases} cases in {seconds:.1f} s{beside}")
    raise typer.Exit(any(ours[name][0] > TARGET * seconds for name, (seconds, _) in theirs.items()))


if __name__ == "__main__":
    typer.run(main)
