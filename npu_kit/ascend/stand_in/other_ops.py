"""The stand-in's ops under `torch.ops.npu` that have no `Fused` record, since npu_kit neither runs nor reads them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu import cube, rows
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.emu.kernels import KERNELS
from npu_kit.ascend.fused.record import Results


@torch.no_grad()
def npu_layer_norm_eval(
    core: Core,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return rows.layer_norm(core, input, weight, bias, eps, len(normalized_shape))[0]


def npu_scaled_masked_softmax(
    core: Core, x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False
) -> Tensor:
    expect(not fixed_triu_mask, "fixed_triu_mask must be False")
    return core.store(KERNELS["softmax"](core, (core.load(x) * scale).masked_fill(mask.bool(), -10000), -1), x.dtype)


def npu_softmax_cross_entropy_with_logits(core: Core, input: Tensor, labels: Tensor) -> Tensor:
    return core.store(-(KERNELS["log_softmax"](core, core.load(input), -1) * labels).sum(-1), input.dtype)


def npu_cross_entropy_loss(
    core: Core,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> Results:
    """Return the loss, log_prob and two empty tensors. A reduced loss has shape (1,). Only the loss has a gradient."""
    expect(input.dim() == 2 and target.shape == input.shape[:1], "npu_cross_entropy_loss takes (N, C) and (N,)")
    expect(target.dtype is torch.int64, "target must be int64")
    expect(reduction in ("mean", "sum", "none"), "reduction must be mean, sum or none")
    expect(not (lse_square_scale_for_zloss or return_zloss), "zloss is not supported")
    logits = core.load(input)
    loss = torch.nn.functional.cross_entropy(
        logits, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    log_prob = rows.softmax(core, input.detach(), -1, log=True)
    return core.store(loss, input.dtype).reshape(-1), log_prob, input.new_empty(0), input.new_empty(0)


def npu_bmmV2(core: Core, input: Tensor, mat2: Tensor, output_sizes: Sequence[int]) -> Tensor:
    y = cube.matmul(core, input, mat2)
    return y.reshape(tuple(output_sizes)) if output_sizes else y


def npu_conv2d(
    core: Core,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    return cube.conv2d(core, input, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


OTHER_OPS: dict[str, Callable[..., Any]] = {name: op for name, op in globals().items() if name.startswith("npu_")}
