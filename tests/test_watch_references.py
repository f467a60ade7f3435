"""`nk.register`: users' own ops, autograd functions and modules under watch."""

import pytest
import torch
from torch import nn

import npu_kit as nk

FAULT = {"forward": 1.0, "backward": 1.0}


@pytest.fixture(params=[None, "forward", "backward"])
def fault(request, monkeypatch):
    if request.param:
        monkeypatch.setitem(FAULT, request.param, 1.002)
    return request.param


def reference(x, weight):
    return x.sin() * weight


def gradients(x, weight, grad):
    return grad * x.cos() * weight * FAULT["backward"], (grad * x.sin()).sum(0)


class Wave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x.sin() * weight * FAULT["forward"]

    @staticmethod
    def backward(ctx, grad):
        return gradients(*ctx.saved_tensors, grad)


class Unregistered(Wave):
    pass


class WaveLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16))

    def forward(self, x):
        return Unregistered.apply(x, self.weight)


def custom_op(name):
    @torch.library.custom_op(f"watched::{name}", mutates_args=())
    def op(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x.sin() * weight * FAULT["forward"]

    op.register_autograd(
        lambda ctx, grad: gradients(*ctx.saved_tensors, grad),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


bound_early, wave, by_name, defined_wave = Wave.apply, *map(custom_op, ("wave", "by_name", "defined_wave"))
nk.register(Wave, reference)
nk.register(wave, reference)
nk.register("watched::by_name", reference)
nk.register(WaveLayer, lambda layer, x: reference(x, layer.weight))
CALLS = {
    "Wave": bound_early,
    "watched.wave": wave,
    "watched.by_name": torch.ops.watched.by_name,
    "defined_wave": defined_wave,
    "WaveLayer": lambda x, weight: WaveLayer()(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_registered_call_is_judged_forward_and_backward(name, fault, tmp_path):
    nk.define_op(reference, name="defined_wave", x="n d", weight="d")
    x, weight = torch.randn(8, 16, requires_grad=True), torch.randn(16, requires_grad=True)
    with nk.watch(tmp_path, quiet=True) as found:
        CALLS[name](x, weight).backward(torch.randn(8, 16))
    (finding,) = (f for f in found.calls if f.op == name)
    assert len(finding.result.figures) == 3 and found.coverage == 1
    assert found.failures == [finding] * bool(fault) and found.passed == (not fault)
    assert not fault or ("1.002" in found.cause and ("gradient" in found.cause) == (fault == "backward"))


def test_op_that_writes_to_its_argument(fault):
    @torch.library.custom_op(f"watched::double_{fault}", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x.mul_(2 * FAULT["forward"])

    nk.register(double, lambda x: (x.mul_(2), None)[1])
    with nk.watch(quiet=True) as found:
        double(torch.randn(20))
    assert found.verdict == ("fail" if fault == "forward" else "pass")


def test_reference_that_raises_leaves_the_call_out_and_says_why():
    nk.register(broken := custom_op("broken"), lambda x, weight: x @ weight @ x)
    with nk.watch(quiet=True) as found:
        broken(torch.randn(8, 16), torch.randn(16).flip(0)[:1])
    assert not found.passed and "The reference raised" in str(found)


@pytest.mark.parametrize("target", [torch.ops.aten.mul, "mul", torch.relu, WaveLayer(), "a::b::c"])
def test_what_cannot_be_registered_is_refused(target):
    with pytest.raises(nk.BadInput, match="Cannot register"):
        nk.register(target, reference)


@pytest.mark.parametrize("reuses", [(), "x"])
@pytest.mark.parametrize("is_in_torch", [False, True])
def test_kernel_may_overwrite_an_input_only_if_someone_says_so(reuses, is_in_torch):
    class Thrifty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.sin()
            x.zero_() if is_in_torch else x.numpy().fill(0)
            return y

    nk.register(Thrifty, lambda x: x.sin(), reuses=reuses)
    with nk.watch(quiet=True) as found:
        Thrifty.apply(torch.randn(8, 16))
    assert found.passed if reuses else "overwrote its input x" in found.cause
