"""What judging costs beside the plain float64 op: `python benchmarks/judging.py [--quick]`."""

import timeit

import torch
import typer
from measure import in_a_process
from torch.nn.functional import scaled_dot_product_attention

import npu_kit as nk


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def ratio(op: str, shapes: list[tuple[int, ...]]) -> None:
    inputs = [torch.randn(shape, generator=torch.Generator().manual_seed(at)) for at, shape in enumerate(shapes)]
    plain = {"matmul": [torch.matmul], "attention": [attention, scaled_dot_product_attention]}[op]
    output, wide = plain[-1](*inputs), [x.double() for x in inputs]
    judging = min(timeit.repeat(lambda: nk.judge(op, inputs, [output]).raise_on_failure(), number=1, repeat=3))
    for function in plain:
        seconds = min(timeit.repeat(lambda function=function: function(*wide), number=1, repeat=3))
        print(f"{op} {shapes[0]}: judging {judging:.2f} s is {judging / seconds:.1f} times float64 {function.__name__}")


def long_attention(tokens: int) -> str:
    q, k, v = torch.randn(3, 1, 32, tokens, 128).bfloat16()
    y = scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True).bfloat16()
    return str(nk.judge("attention", [q, k, v], [y], is_causal=True).verdict)


def main(quick: bool = False) -> None:
    for n in (512,) if quick else (1024, 2048, 4096):
        ratio("matmul", [(n, n)] * 2)
    for tokens in (256,) if quick else (1024, 2048):
        ratio("attention", [(1, 8, tokens, 128)] * 3)
    tokens = 256 if quick else 4096
    verdict, seconds, memory = in_a_process(long_attention, tokens)
    print(f"causal bfloat16 attention, 32 heads of {tokens} tokens: {verdict}, {seconds:.0f} s, {memory:.2f} GiB")


if __name__ == "__main__":
    typer.run(main)
