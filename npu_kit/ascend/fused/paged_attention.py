"""torch_npu's attention for inference. npu_kit covers the decoding of one token from a paged cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu.attention import Attention
from npu_kit.ascend.emu.core import Core, expect
from npu_kit.ascend.fused.record import Fused, Two, only_at_defaults
from npu_kit.ascend.limits import A2, HALVES, Limits, Rules
from npu_kit.reading.reading import Operand, Output, Reading, only_if


def _paged_attention_rules(q: Tensor, k_cache: Tensor, *inputs: Any, **options: Any) -> Rules:
    (_, heads, width), (_, size, key_heads, _) = q.shape, k_cache.shape
    return [
        (size % 16 or size > 512, "takes blocks that are a multiple of 16, up to 512"),
        (heads > 256 or heads > 64 * key_heads, "takes at most 256 heads, and 64 for each key head"),
        (width > 512, "takes a head width of at most 512"),
    ]


def _launch_paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float | None,
) -> torch.Tensor:
    import torch_npu

    return torch_npu.npu_fused_infer_attention_score(
        q[:, :, None].contiguous(),
        k_cache.flatten(2).contiguous(),
        v_cache.flatten(2).contiguous(),
        actual_seq_lengths_kv=lengths.tolist(),
        block_table=block_table.int(),
        num_heads=q.shape[1],
        scale=q.shape[2] ** -0.5 if scale is None else scale,  # its own default is 1
        input_layout="BNSD",
        num_key_value_heads=k_cache.shape[2],
        block_size=k_cache.shape[1],
    )[0][:, :, 0]


def _read_paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths: Any = None,
    actual_seq_lengths_kv: Any = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    **others: Any,
) -> Reading:
    only_at_defaults(others, pre_tokens=2**31 - 1, next_tokens=2**31 - 1)
    is_decode = input_layout in ("BSH", "BSND", "BNSD") and query.shape[input_layout.index("S")] == 1
    only_if(is_decode and block_table is not None and key.is_floating_point(), "no decoding from a paged cache")

    def by_head(x: Tensor) -> Tensor:
        return x.reshape(len(x), num_heads, -1)

    def by_token(cache: Tensor) -> Tensor:
        return cache.transpose(1, 2) if cache.dim() == 4 else cache.unflatten(2, (num_key_value_heads or num_heads, -1))

    tables = [Operand(block_table), Operand(torch.tensor(actual_seq_lengths_kv, device="cpu"))]
    inputs = [Operand(query, by_head), Operand(key, by_token), Operand(value, by_token), *tables]
    return Reading("paged_attention", inputs, {"scale": scale}, [Output(0, by_head)])


def _emulate_paged_attention(
    core: Core, q: Tensor, k: Tensor, v: Tensor, table: Any, lengths: Tensor, scale: Any
) -> Tensor:
    y, kernel = torch.zeros_like(q), Attention(q.shape[2] ** -0.5 if scale is None else scale)
    for at, length in ((at, length) for at, length in enumerate(lengths.tolist()) if length):
        tokens = torch.arange(length)
        own = (
            cache[table[at].long()[tokens // k.shape[1]], tokens % k.shape[1]].transpose(0, 1)[None] for cache in (k, v)
        )
        y[at] = kernel.forward(core, q[at][None, :, None], *own)[0][0, :, 0]
    return y


def npu_fused_infer_attention_score(
    core: Core,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
) -> Two:
    expect(
        block_table is not None and actual_seq_lengths_kv, "the stand-in needs block_table and actual_seq_lengths_kv"
    )
    expect(
        input_layout in ("BSH", "BSND", "BNSD") and key.shape[1:-1] == (block_size,),
        "the cache must be (blocks, block_size, H)",
    )
    expect(query.shape[input_layout.index("S")] == 1, "the stand-in decodes one token")
    k, v = (cache.detach().unflatten(2, (num_key_value_heads or num_heads, -1)) for cache in (key, value))
    q, lengths = query.detach().reshape(len(query), num_heads, -1), torch.tensor(actual_seq_lengths_kv)
    return _emulate_paged_attention(core, q, k, v, block_table, lengths, scale).view(query.shape), torch.zeros(1)


RECORDS = [
    Fused(
        "npu_fused_infer_attention_score",
        "paged_attention",
        limits=Limits(HALVES, families=A2, one_dtype=True, rules=_paged_attention_rules),
        launch=_launch_paged_attention,
        read=_read_paged_attention,
        emulate=_emulate_paged_attention,
        stand_in=npu_fused_infer_attention_score,
    ),
]
