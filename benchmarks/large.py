"""Calls of a real model's size, beside the test that they replace: `python benchmarks/large.py [NAME ...]`.

Each line is measured in a process of its own. Times are processor time on one thread, and the best of a few runs.
"""

import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from measure import in_a_process
from torch.nn import functional

import npu_kit as nk


def norm_once(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def llama_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def attention(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v


def linear_and_loss(x, weight, target):
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def draw(*shapes, dtype=torch.bfloat16, grad=True):
    return [torch.randn(shape).to(dtype).requires_grad_(grad) for shape in shapes]


def vocabulary(rows, words, width):
    x, weight = draw((rows, width), (words, width))
    return [x, (weight.detach() / width**0.5).requires_grad_(), torch.randint(words, (rows,))]


CALLS = {
    "norm that rounds once, forward": (norm_once, lambda: draw((2048, 4096), 4096, grad=False)),
    "Llama's norm": (llama_norm, lambda: draw((2048, 4096), 4096)),
    "matmul": (torch.matmul, lambda: draw((2048, 2048), (2048, 2048))),
    "bfloat16 attention": (attention, lambda: draw(*[(1, 8, 1024, 64)] * 3)),
}
FOR_MEMORY = {
    "float32 attention": (attention, lambda: draw(*[(1, 16, 2048, 64)] * 3, dtype=torch.float32)),
    "linear and cross-entropy": (linear_and_loss, lambda: vocabulary(4096, 128_000, 64)),
}


def seconds(work: Callable[[], object], runs: int = 3) -> float:
    times = []
    for _ in range(runs):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def results(function, args):
    y, leaves = function(*args), [x for x in args if x.requires_grad]
    return [y, *(torch.autograd.grad(y, leaves, torch.randn(y.shape).to(y.dtype)) if leaves else ())]


def usual_test(function, args):
    """Run the kernel, and the reference in float64, and compare them. Only the time counts here, not the verdict."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in args]
    for got, want in zip(*(results(function, each) for each in (args, wide)), strict=True):
        with suppress(AssertionError):
            torch.testing.assert_close(got, want.to(got.dtype), atol=1e3, rtol=0.016)


def failing(function, args):
    result = nk.verify(lambda *args: function(*args) * 1.03, function, args)
    assert result.verdict == "fail" and "1.03" in result.cause, result.cause


def start(make):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    nk.verify(torch.exp, torch.exp, torch.ones(4, requires_grad=True))
    return make()


def speed(name: str) -> str:
    function, make = CALLS[name]
    args = start(make)
    ours, peer = (seconds(partial(f, function, args)) for f in (partial(nk.assert_correct, function), usual_test))
    passing, failure = (seconds(partial(f, function, args), 1) for f in (partial(nk.verify, function), failing))
    return (
        f"{name}: assert_correct takes {ours / peer:.1f} times the {peer:.2f} s of float64 and assert_close. "
        f"A failure of verify takes {failure / passing:.1f} times the {passing:.2f} s of a pass."
    )


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def memory(name: str, is_judged: bool) -> tuple[str, float]:
    function, make = FOR_MEMORY[name]
    args, before = start(make), peak()
    said = str(nk.verify(function, function, args).verdict) if is_judged else results(function, args) and ""
    return said, peak() - before


def growth(rows: int) -> tuple[float, float]:
    """Return the seconds of a norm with gradients, and the GiB that it takes beyond the kernel's own."""
    args = start(lambda: draw((rows, 4096), 4096))
    results(llama_norm, args)
    before = peak()
    return seconds(partial(nk.assert_correct, llama_norm, llama_norm, args), 1), peak() - before


def main(names: list[str]) -> None:
    def chosen(among):
        return [name for name in among if not names or any(word in name for word in names)]

    for name in chosen(CALLS):
        print(in_a_process(speed, name)[0], flush=True)
    for name in chosen(FOR_MEMORY):
        ((_, own), _, _), ((verdict, ours), took, _) = (in_a_process(memory, name, each) for each in (False, True))
        print(
            f"{name}: {verdict} in {took:.0f} s and {ours:.1f} GiB. The kernel alone takes {own:.1f} GiB.", flush=True
        )
    for rows in (1024, 10240) if chosen(["growth"]) else ():
        print("growth: {} rows take {:.1f} s, and {:.2f} GiB more".format(rows, *in_a_process(growth, rows)[0]))


if __name__ == "__main__":
    main(sys.argv[1:])
