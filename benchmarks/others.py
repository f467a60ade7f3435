"""Kernels that other projects wrote, through `verify`: `python benchmarks/others.py [NAME...]`.

It needs `pip install triton liger-kernel fla-core einops torchao onnx onnxruntime`, and skips what is missing. Triton's
kernels run under its interpreter, whose bfloat16 is not faithful.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated, Any

os.environ["TRITON_INTERPRET"] = "1"

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
import typer  # noqa: E402

import npu_kit as nk  # noqa: E402

Trials = Iterator[
    tuple[str, Callable[..., Any], Callable[..., Any], tuple[Any, ...]]
]  # name, kernel, reference, arguments
E4M3, BF16, BOTH = torch.float8_e4m3fn, torch.bfloat16, (torch.float32, torch.float16)


def drawn(dtype: torch.dtype, *shapes: tuple[int, ...], grad: bool = True) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(shape).to(dtype).requires_grad_(grad) for shape in shapes)


def int8(*shape: int) -> torch.Tensor:
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def on_copies(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel that keeps its gradients in the memory of its inputs, or of the gradient that it is given."""
    return lambda *inputs: kernel(*(x.clone() for x in inputs)).clone()


def liger() -> Trials:
    import triton.language as tl
    from liger_kernel.ops import cross_entropy, kl_div, layer_norm, softmax
    from liger_kernel.ops import rms_norm as norms

    norms.rsqrt = layer_norm.rsqrt = lambda x: tl.rsqrt(x)  # the interpreter has no libdevice
    target = torch.randint(4096, (8,))
    for dtype in BOTH:
        x, other, weight, bias = drawn(dtype, (8, 4096), (8, 4096), (4096,), (4096,))
        trials: dict[str, Any] = {
            "rms_norm": (lambda x, w: norms.LigerRMSNormFunction.apply(x, w, 1e-6), rms_norm, (x, weight)),
            "layer_norm": (
                lambda x, w, b: layer_norm.LigerLayerNormFunction.apply(x, w, b, 1e-5),
                lambda x, w, b: F.layer_norm(x, w.shape, w, b),
                (x, weight, bias),
            ),
            "kl_div": (
                lambda x, p: kl_div.LigerKLDivLossFunction.apply(x, p, "batchmean").to(x.dtype),
                lambda x, p: F.kl_div(x, p, reduction="batchmean"),
                (x.detach().log_softmax(-1).requires_grad_(), other.detach().softmax(-1)),
            ),
            "softmax": (softmax.LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), (x,)),
            "cross_entropy": (
                lambda x: cross_entropy.LigerCrossEntropyFunction.apply(x, target, None)[0],
                lambda x: F.cross_entropy(x, target),
                (x,),
            ),
        }
        for name, (kernel, reference, arguments) in trials.items():
            yield f"{name} {dtype}", on_copies(kernel), reference, arguments


def fla() -> Trials:
    from triton.runtime.autotuner import Autotuner

    Autotuner._bench = lambda *_, **__: [0.0] * 3  # timing needs a GPU, so the first configuration is taken
    from fla.modules.activations import ops as activations
    from fla.modules.norm import l2norm, layernorm
    from fla.ops.gla import fused_recurrent_gla
    from fla.ops.hgrn import fused_recurrent_hgrn

    def hgrn(x: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
        states = [x[:, 0].float()]
        for step in range(1, x.shape[1]):
            states.append(decay[:, step].float().exp() * states[-1] + x[:, step])
        return torch.stack(states, 1).to(x.dtype)

    def gla(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
        state, rows = 0, []
        for query, key, value, own in zip(*(x.float().unbind(1) for x in (q, k, v, decay)), strict=True):
            state = state * own.exp()[..., None] + key[..., None] * value[..., None, :]
            rows.append((query[..., None] * state).sum(-2) * q.shape[-1] ** -0.5)
        return torch.stack(rows, 1).to(q.dtype)

    for dtype in BOTH:
        x, other, weight = drawn(dtype, (8, 2048), (8, 2048), (2048,))
        yield f"rms_norm {dtype}", lambda x, w: layernorm.rms_norm(x, w, None, eps=1e-6), rms_norm, (x, weight)
        yield f"swiglu {dtype}", activations.swiglu, lambda a, b: F.silu(a) * b, (x, other)
        yield (
            f"l2norm {dtype}",
            l2norm.l2norm,
            lambda x: x * (x.float().square().sum(-1, True) + 1e-6).rsqrt().to(x.dtype),
            (x,),
        )
        x, decay = drawn(dtype, (2, 24, 64), (2, 24, 64))
        decay = F.logsigmoid(decay.detach()).requires_grad_()
        yield f"hgrn {dtype}", lambda x, g: fused_recurrent_hgrn(x, g)[0], hgrn, (x, decay)
        *qkv, decay = drawn(dtype, *[(1, 24, 2, 32)] * 4)
        decay = F.logsigmoid(decay.detach()).requires_grad_()
        yield f"gla {dtype}", lambda *inputs: fused_recurrent_gla(*inputs)[0], gla, (*qkv, decay)


def gating(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    weights, experts = logits.softmax(-1).topk(8, -1)
    return weights / weights.sum(-1, keepdim=True), experts


def to_float8(x: torch.Tensor, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (x.to(dtype).abs().amax(-1, keepdim=True) / 448).float()
    return (x.float() / scale).clamp(-448, 448).to(E4M3), scale


def adamw(param: torch.Tensor, grad: torch.Tensor, mean: torch.Tensor, square: torch.Tensor) -> None:
    mean.mul_(0.9).add_(grad, alpha=0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    param.mul_(1 - 1e-5).sub_(1e-3 * (mean / (1 - 0.9**7)) / ((square / (1 - 0.999**7)).sqrt() + 1e-8))


def optimizer_state() -> tuple[torch.Tensor, ...]:
    return *(torch.randn(64, 1000) / 50 for _ in range(3)), torch.rand(64, 1000) / 1000


def compiled() -> Trials:
    yield "rms_norm", torch.compile(rms_norm), rms_norm, drawn(BF16, (32, 4096), (4096,))
    yield "top-k gating", torch.compile(gating), gating, drawn(BF16, (256, 128), grad=False)
    yield "float8 quantiser", torch.compile(to_float8), to_float8, drawn(BF16, (32, 4096), grad=False)
    yield "AdamW", torch.compile(adamw), adamw, optimizer_state()


def torch_own() -> Trials:
    def fused_adamw(*state: torch.Tensor) -> None:
        numbers = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
        torch._fused_adamw_(*([x] for x in state), [], [torch.tensor(7.0)], amsgrad=False, maximize=False, **numbers)

    def scaled(a: torch.Tensor, b: torch.Tensor, of_a: torch.Tensor, of_b: torch.Tensor) -> torch.Tensor:
        return (a.float() @ b.float() * of_a * of_b).to(BF16)

    yield "_int_mm", torch._int_mm, lambda a, b: a.int() @ b.int(), (int8(32, 4096), int8(4096, 64))
    a, b = torch.randn(32, 4096).to(E4M3), torch.randn(64, 4096).to(E4M3).T
    yield "_scaled_mm", lambda *given: torch._scaled_mm(*given, out_dtype=BF16), scaled, (a, b, *torch.rand(2))
    (x,), scale = drawn(BF16, (4, 4096), grad=False), torch.rand(64).to(BF16)
    yield (
        "_weight_int8pack_mm",
        torch._weight_int8pack_mm,
        lambda x, w, s: x @ w.to(x.dtype).T * s,
        (x, int8(64, 4096), scale),
    )
    ends = torch.tensor([9, 9, 30, 64], dtype=torch.int32)
    yield (
        "_grouped_mm",
        lambda x, w: torch._grouped_mm(x, w, ends),
        lambda x, w: torch.cat([rows @ own for rows, own in zip(x.tensor_split([9, 9, 30]), w, strict=True)]),
        drawn(BF16, (64, 512), (4, 512, 64), grad=False),
    )
    yield "_fused_adamw_", fused_adamw, adamw, optimizer_state()


def torchao() -> Trials:
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.quantization import Float8Tensor, PerRow
    from torchao.quantization import quant_primitives as primitives

    from npu_kit.ops.quantisers import mx_quant

    def as_bytes(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        scale, y = to_mx(x, dtype, 32)
        return y, scale.view(torch.uint8)

    def float8_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        made = Float8Tensor.from_hp(x, granularity=PerRow())
        return made.qdata, made.scale

    def to_int4(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return (x / scale.repeat_interleave(128, 1)).round().clamp(-8, 7).to(torch.int8)

    for dtype in (torch.float32, BF16):
        (x,), scale = drawn(dtype, (32, 4096), grad=False), (torch.rand(32, 32) / 4 + 0.3).to(dtype)
        for element, own in (("e4m3", E4M3), ("e5m2", torch.float8_e5m2), ("e2m1", torch.float4_e2m1fn_x2)):
            yield (
                f"to_mx {element} {dtype}",
                lambda x, own=own: as_bytes(x, own),
                lambda x, e=element: mx_quant(x, e),
                (x,),
            )
        yield f"Float8Tensor {dtype}", float8_rows, to_float8, (x,)
        yield f"Float8Tensor {dtype}, given a scale in that dtype", float8_rows, lambda x: to_float8(x, x.dtype), (x,)
        yield (
            f"quantize_affine {dtype}",
            lambda x, scale: primitives.quantize_affine(x, (1, 128), scale, torch.zeros(32, 32), torch.int8, -8, 7),
            to_int4,
            (x, scale),
        )


def onnxruntime() -> Trials:
    import onnxruntime as runtime
    from onnx import helper

    def node(name: str, *results: int, domain: str = "", **attributes: int) -> Callable[..., Any]:
        def run(*inputs: torch.Tensor) -> list[Any]:
            given = {f"x{at}": x.numpy() for at, x in enumerate(inputs)}
            typed = [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for k, x in given.items()
            ]
            outputs = [helper.make_tensor_value_info(f"y{at}", kind, None) for at, kind in enumerate(results)]
            own = helper.make_node(name, list(given), [y.name for y in outputs], domain=domain, **attributes)
            versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
            model = helper.make_model(
                helper.make_graph([own], name, typed, outputs), opset_imports=versions, ir_version=10
            )
            return runtime.InferenceSession(model.SerializeToString()).run(None, given)

        return run

    def dynamic(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        scale = (x.max().clamp_min(0) - x.min().clamp_max(0)) / 255
        zero = (-x.min().clamp_max(0) / scale).round()
        return ((x / scale).round() + zero).clamp(0, 255).to(torch.uint8), scale, zero.to(torch.uint8)

    def four_bits(x: torch.Tensor, packed: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        levels = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).float() - 8
        return x @ (levels * scale[..., None]).flatten(1).T

    def linear(a: Any, of_a: Any, zero_a: Any, b: Any, of_b: Any, zero_b: Any, of_y: Any, zero_y: Any) -> torch.Tensor:
        y = ((a.int() - zero_a) @ (b.int() - zero_b)) * (of_a * of_b / of_y)
        return (y.round() + zero_y).clamp(0, 255).to(torch.uint8)

    x, scale, tensor = torch.randn(32, 4096), torch.rand(32) / 50 + 0.02, torch.tensor
    unsigned, middle = torch.randint(256, (32, 4096), dtype=torch.uint8), tensor(128, dtype=torch.uint8)
    yield (
        "QuantizeLinear",
        node("QuantizeLinear", 3, axis=0),
        lambda x, scale, zero: (x / scale[:, None]).round().clamp(-128, 127).to(torch.int8),
        (x, scale, torch.zeros(32, dtype=torch.int8)),
    )
    yield "DynamicQuantizeLinear", node("DynamicQuantizeLinear", 2, 1, 2), dynamic, (x,)
    yield "MatMulInteger", node("MatMulInteger", 6), lambda a, b: a.int() @ b.int(), (unsigned, int8(4096, 64))
    given = (
        unsigned,
        tensor(0.02),
        middle,
        int8(4096, 64),
        tensor(0.01),
        tensor(0, dtype=torch.int8),
        tensor(2.0),
        middle,
    )
    yield "QLinearMatMul", node("QLinearMatMul", 2), linear, given
    weights = torch.randint(256, (64, 32, 64), dtype=torch.uint8), torch.rand(64, 32) / 100
    for level, words in ((0, ""), (4, ", accuracy_level=4")):
        sizes = {"K": 4096, "N": 64, "bits": 4, "block_size": 128, "accuracy_level": level}
        yield f"MatMulNBits{words}", node("MatMulNBits", 1, domain="com.microsoft", **sizes), four_bits, (x, *weights)


def main(names: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    warnings.simplefilter("ignore")
    for source in (liger, fla, compiled, torch_own, torchao, onnxruntime):
        if names and source.__name__ not in names:
            continue
        torch.manual_seed(0)
        try:
            for name, kernel, reference, arguments in source():
                result = nk.verify(kernel, reference, arguments)
                seen = f"sensitivity {result.sensitivity:.1e}" if result.passed and result.sensitivity else ""
                print(f"{source.__name__} {name}: {result.verdict}. {result.cause or seen}"[:400], flush=True)
                for worst in result.worst(1) if result.verdict == "fail" else ():
                    print(f"    {worst['tensor']}{worst['index']}: got {worst['got']:.9g}, right {worst['want']:.9g}")
        except ImportError as error:
            print(f"{source.__name__}: skipped. {error}")


if __name__ == "__main__":
    typer.run(main)
