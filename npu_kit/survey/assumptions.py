"""What npu_kit assumes of torch_npu and Ascend chips, from their source and manuals. Each function tests one thing."""

import math
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_kit.ascend.chips import CHIPS, NEW_CHIP
from npu_kit.ascend.formats import pack
from npu_kit.ascend.fused import limits_of
from npu_kit.errors import Unsupported
from npu_kit.judging.checking import check
from npu_kit.judging.result import Result
from npu_kit.survey.probes import PROBES

# Each raises AssertionError if it does not hold, and may return what it measured.
ASSUMPTIONS: dict[str, Callable[["Card"], str | None]] = {**PROBES}


class Card:
    def __init__(self, environment: dict[str, Any]) -> None:
        self.name: str = environment["device"]
        self.chip = CHIPS.get(environment.get("family", ""), NEW_CHIP)
        self.torch_npu: Any = sys.modules.get("torch_npu")
        self.npu: Any = getattr(self.torch_npu, "npu", None)
        self.check = partial(check, device=self.name)

    def __call__(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Run a function on the card, and return its result on the CPU."""
        return function(*(x.to(self.name) for x in tensors)).cpu()

    def halves(self, *shapes: Any) -> list[Tensor]:
        return [torch.randn(shape).half().to(self.name) for shape in shapes]

    def needs(self, kernel: str) -> None:
        if (limits := limits_of(kernel)) and (reason := limits.missing(self.chip, torch.float16)):
            raise Unsupported(f"{kernel} {reason}.")


def _assumed(test: Callable[[Card], None]) -> None:
    ASSUMPTIONS[test.__name__.replace("_", " ")] = test


def _same(what: str, found: object, assumed: object) -> None:
    if found != assumed:
        raise AssertionError(f"{what} is {found!r}. We assumed {assumed!r}.")


def _near(got: Tensor, want: Tensor) -> None:
    """Assert that two results are roughly equal. That is enough to tell one convention from another."""
    torch.testing.assert_close(got.cpu().float(), want.cpu().float(), atol=0.02, rtol=0.02)


def _passes(result: Result) -> None:
    result.raise_on_failure(strict=True)


@_assumed
def the_chip_table_matches_the_runtime(card: Card) -> None:
    _same("is_bf16_supported()", card.npu.is_bf16_supported(), card.chip.bfloat16)
    _same("is_support_inf_nan()", card.npu.utils.is_support_inf_nan(), not card.chip.saturates)
    _same("is_jit_compile_false()", card.npu.is_jit_compile_false(), not card.chip.jit_compile)


@_assumed
def hf32_is_on_for_conv_and_off_for_matmul(card: Card) -> None:
    _same("allow_hf32 of conv and matmul", (card.npu.conv.allow_hf32, card.npu.matmul.allow_hf32), (True, False))


@_assumed
def hf32_keeps_as_many_bits_as_the_table_says(card: Card) -> None:
    probes, before = torch.diag(1 + 2.0 ** -torch.arange(1.0, 17)), card.npu.matmul.allow_hf32
    try:
        card.npu.matmul.allow_hf32 = True
        survives = (probes.to(card.name) @ torch.eye(16).to(card.name)).cpu().diag() == probes.diag()
    finally:
        card.npu.matmul.allow_hf32 = before
    _same("The number of mantissa bits", int(survives.sum()), card.chip.hf32_bits or 10)


@_assumed
def overflow_saturates_only_where_the_table_says(card: Card) -> None:
    found = torch.tensor([12.0]).half().to(card.name).exp().item()
    _same("exp(12) in float16", found, 65504 if card.chip.saturates else math.inf)


@_assumed
def gelu_is_the_tanh_form_before_the_950(card: Card) -> None:
    result = card.check("gelu", approximate="none")
    result.raise_on_failure()
    _same("The deviation of F.gelu", result.known, ["ascend-gelu-is-tanh"] * card.chip.gelu_is_tanh)


@_assumed
def double_gives_float32(card: Card) -> None:
    _same("The dtype after .double()", torch.ones(2).to(card.name).double().dtype, torch.float32)
    _same("The dtype of a float64 copy", torch.ones(2).double().to(card.name).dtype, torch.float64)


@_assumed
def blocked_formats_are_padded_as_the_emulator_pads_them(card: Card) -> None:
    if not card.chip.has_aclop:
        raise Unsupported("The chip has no kernels for blocked formats.")
    x = torch.randn(3, 17, 5, 7).half()
    try:
        card.npu.config.allow_internal_format = True
        for number in (3, 4, 29):
            cast = card.torch_npu.npu_format_cast(x.to(card.name), number)
            _same("The format after a cast", card.torch_npu.get_npu_format(cast), number)
            _same(f"The size in format {number}", card.torch_npu.get_storage_size(cast), pack(x, number).numel())
            _same(f"Whether format {number} keeps the values", torch.equal(cast.cpu(), x), True)
            _same("The format in a check", card.check("relu", shape=x.shape, format=number).formats, {"x": number})
    finally:
        card.npu.config.allow_internal_format = card.chip.internal_formats


@_assumed
def a_fallback_to_the_cpu_is_announced_on_descriptor_2(card: Card) -> None:
    script = f"import torch, torch_npu; torch.special.airy_ai(torch.ones(2).to({card.name!r})).cpu()"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    for words in ("CAUTION: The operator 'aten::special_airy_ai", "will fall back to run on the CPU"):
        _same(f"Whether stderr holds {words!r}", words in printed, True)


@_assumed
def a_fallback_is_inconclusive_every_time(card: Card) -> None:
    def kernel(x: Tensor) -> Tensor:
        torch.special.airy_ai(x)
        return torch.relu(x)

    for _ in range(2):
        result = card.check("relu", kernel=kernel, backward=False)
        _same(
            "The verdict, and whether it names the op", (result.verdict, "airy" in str(result)), ("inconclusive", True)
        )
    _passes(card.check("relu"))


@_assumed
def swiglu_activates_the_first_half_and_geglu_the_second(card: Card) -> None:
    card.needs("npu_swiglu")
    (x,) = card.halves((4, 64))
    a, b = x.cpu().float().chunk(2, -1)
    _near(card.torch_npu.npu_swiglu(x), functional.silu(a) * b)
    _near(card.torch_npu.npu_geglu(x)[0], a * functional.gelu(b))


@_assumed
def fusion_attention_hides_what_is_true_and_scales_by_one(card: Card) -> None:
    card.needs("npu_fusion_attention")
    inputs, future = card.halves(*[(1, 2, 16, 16)] * 3), torch.ones(16, 16, dtype=torch.bool).triu(1)
    q, k, v = (x.cpu().float() for x in inputs)
    got = card.torch_npu.npu_fusion_attention(*inputs, 2, "BNSD", atten_mask=future.to(card.name))[0]
    _near(got, functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1))


@_assumed
def fusion_attention_ignores_sparse_mode_without_a_mask(card: Card) -> None:
    card.needs("npu_fusion_attention")
    attend = partial(card.torch_npu.npu_fusion_attention, *card.halves(*[(1, 2, 16, 16)] * 3), 2, "BNSD")
    _near(attend(sparse_mode=2)[0], attend()[0])


@_assumed
def fusion_attention_takes_our_masks_and_grouped_heads(card: Card) -> None:
    card.needs("npu_fusion_attention")
    cases: list[dict[str, Any]] = [{"mask": "empty_rows"}, {"mask": "padding", "is_causal": True}]
    for case in (*cases, {"kv_heads": 2, "kv_len": 71}):
        _passes(card.check("attention", dtype="float16", variant="fused", **case))


@_assumed
def lstm_cell_ignores_the_hidden_bias_without_the_input_bias(card: Card) -> None:
    card.needs("npu_lstm_cell")
    *inputs, b_hh = card.halves((3, 8), (8, 64), (16, 64), (3, 16), (3, 16), 64)
    cell = partial(card.torch_npu.npu_lstm_cell, *inputs)
    _same("Whether b_hh is ignored", torch.equal(cell(None, b_hh)[1].cpu(), cell()[1].cpu()), True)
    for absent in ("b_ih", "b_hh"):
        _passes(card.check("lstm_cell", dtype="float16", absent=absent))
