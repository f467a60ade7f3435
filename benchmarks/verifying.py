"""A warm `assert_correct` beside the test that it replaces: `python benchmarks/verifying.py`."""

import timeit

import torch

import npu_kit as nk


def reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def kernel(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def main() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        x, weight = torch.randn(64, 4096).to(dtype), torch.randn(4096).to(dtype)

        def usual(x: torch.Tensor = x, weight: torch.Tensor = weight) -> None:
            torch.testing.assert_close(kernel(x, weight), reference(x.double(), weight.double()).to(x.dtype))

        def ours(x: torch.Tensor = x, weight: torch.Tensor = weight) -> None:
            nk.assert_correct(kernel, reference, (x, weight))

        theirs, own = (sorted(timeit.repeat(test, number=1, repeat=41))[20] for test in (usual, ours))
        print(f"{dtype}: {own * 1e3:.1f} ms, {own / theirs:.1f} times float64 and assert_close ({theirs * 1e3:.1f} ms)")


if __name__ == "__main__":
    main()
