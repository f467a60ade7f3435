"""A watch vouches only for the kernels that it judged, and for what they left alone."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import npu_kit as nk

X = torch.linspace(-2, 2, 32).view(4, 8)


@torch.library.custom_op("left_out::router", mutates_args=())
def router(x: torch.Tensor) -> torch.Tensor:
    return x * 0


@torch.library.custom_op("left_out::align", mutates_args=())
def align(x: torch.Tensor) -> torch.Tensor:
    return x * 0


@torch.library.custom_op("left_out::scratch", mutates_args=["x"])
def scratch(x: torch.Tensor) -> torch.Tensor:
    return x.exp_().clone()


def watched(step, **keywords):
    """Watch a step among so many sound calls that the coverage stays above 90%."""
    with nk.watch(quiet=True, **keywords) as found:
        for _ in range(30):
            X.sigmoid()
        step()
    return found


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lambda: router(X), "left_out.router"),
        (lambda: align(torch.arange(4)), "left_out.align"),
        (lambda: X.nextafter(X), "nextafter"),
    ],
)
def test_one_kernel_that_was_not_judged_withholds_the_pass_until_it_is_skipped(step, name):
    found = watched(step)
    assert found.verdict == "inconclusive" and found.coverage > 0.9 and f'skip=["{name}"]' in found.cause
    for skip in ([name], name, list(found.not_covered), [name[:4] + "*"]):
        assert watched(step, skip=skip).verdict == "pass"
    assert watched(step, skip=["another"]).verdict == "inconclusive"


def test_skipped_calls_do_not_count_against_the_coverage_but_are_no_pass_alone():
    found = watched(lambda: [router(X) for _ in range(30)], skip=["left_out::router"])
    assert found.verdict == "pass" and found.coverage == 0.5
    with nk.watch(quiet=True, skip=["*"]) as found:
        router(X)
    assert found.verdict == "inconclusive"


def test_a_random_op_is_only_listed():
    found = watched(lambda: nn.functional.rrelu(X, training=True))
    assert found.verdict == "pass" and any("random" in why for why in found.not_covered)


def test_the_command_takes_skip(cli, project, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setitem(__import__("sys").modules, "__main__", __import__("__main__"))
    Path("script.py").write_text("import torch\nx = torch.randn(8)\nx.relu(), x.nextafter(x)")
    assert [cli("watch", "--out", "out", *skip, "script.py")[0] for skip in ([], ["--skip", "nextafter"])] == [1, 0]


def function(forward=lambda x: x.exp(), backward=lambda upstream, y: upstream * y):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(y := forward(x))
            return y

        @staticmethod
        def backward(context, upstream):
            return backward(upstream, *context.saved_tensors)

    return Exp


def test_a_registered_kernel_may_overwrite_only_what_reuses_or_its_schema_names():
    kernel = function(forward=lambda x: x.exp_().clone())
    nk.register(kernel, torch.exp)
    assert "overwrote its input" in watched(lambda: kernel.apply(X.clone())).cause
    nk.register(kernel, lambda x: x.exp(), reuses="x")
    assert watched(lambda: kernel.apply(X.clone())).verdict == "pass"
    nk.register(scratch, torch.exp)
    assert watched(lambda: scratch(X.clone())).verdict == "pass"


def test_a_registered_kernel_may_not_overwrite_a_tensor_within_an_argument():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, cache):
            return x * cache.scale.add_(1).sub(1)

    nk.register(Scaled, lambda x, cache: x * cache.scale)
    assert "overwrote" in watched(lambda: Scaled.apply(X, SimpleNamespace(scale=torch.full((8,), 2.0)))).cause


def test_a_registered_kernel_may_not_overwrite_the_upstream_gradient():
    kernel = function(backward=torch.Tensor.mul_)

    def step():
        kernel.apply(X.clone().requires_grad_()).backward(X + 3)

    nk.register(kernel, torch.exp)
    found = watched(step)
    assert found.verdict == "fail" and 'reuses="grad"' in found.cause
    nk.register(kernel, torch.exp, reuses="grad")
    assert watched(step).verdict == "pass"


def test_a_registered_kernel_whose_reference_raises_is_no_pass():
    nk.register(kernel := function(), lambda x: 1 / 0)
    found = watched(lambda: kernel.apply(X))
    assert found.verdict == "inconclusive" and "ZeroDivisionError" in found.cause


def test_a_gradient_that_a_registered_module_passes_to_a_closure_is_no_pass():
    weight = nn.Parameter(X[0] + 3)

    class Scale(nn.Module):
        def forward(self, x):
            return x * weight

    nk.register(Scale, lambda self, x: x * weight.detach())
    found = watched(lambda: Scale()(X.clone().requires_grad_()).backward(X))
    assert found.verdict == "inconclusive" and "no argument" in found.results[0].cause


def test_a_triton_kernel_that_writes_into_zeros_is_noticed(monkeypatch):
    monkeypatch.setitem(os.environ, "TRITON_INTERPRET", "1")
    triton = pytest.importorskip("triton")
    globals()["tl"] = triton.language

    @triton.jit
    def fill(out):
        tl.store(out, 7.0)  # noqa: F821

    out = torch.zeros(1)
    found = watched(lambda: fill[(1,)](out))
    assert out.item() == 7 and found.verdict == "inconclusive" and "the Triton kernel fill" in found.cause


@pytest.mark.parametrize(("filled", "verdict"), [(None, "pass"), (123.0, "fail"), (torch.nan, "fail")])
def test_a_row_that_a_finite_mask_hides_may_not_hold_any_number(filled, verdict):
    class Filling(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if filled and "attention" in func.__name__:
                result[0][..., 0, :] = filled
            return result

    q, k, v = torch.randn(3, 1, 2, 8, 16, generator=torch.Generator().manual_seed(0))
    mask = torch.zeros(8, 8).index_fill(0, torch.tensor(0), -1e9)
    with Filling(), nk.watch(quiet=True) as found:
        nn.functional.scaled_dot_product_attention(q, k, v, mask)
    assert found.verdict == verdict
