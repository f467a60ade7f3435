"""torch_npu's attention for inference: its layouts, lengths, caches and sparse modes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_kit.ascend.emu.attention import Attention
from npu_kit.ascend.emu.core import Core
from npu_kit.ascend.fused.modes.attention import PACKED_ATTENTION, WITH_LSE
from npu_kit.ascend.fused.record import Fused, Results, only_at_defaults, stand_in_by, undefined
from npu_kit.ascend.limits import A2, HALVES, Limits, Rules
from npu_kit.reading.reading import Arrange, Operand, Output, Reading, only_if

_ALL = 2**31 - 1  # tokens
# After an underscore comes the output's layout.
_LAYOUTS = "BSH BSND BNSD TND NTD BNSD_BSND BSH_BNSD BSND_BNSD BSH_NBSD BSND_NBSD BNSD_NBSD TND_NTD NTD_TND"
_CACHES = {3: "BSH", 4: "BNSD", 5: "BNDSd"}  # by rank. B counts the blocks, and the last is cut along its width
Places = tuple[Tensor, Tensor]  # for each token: its sample or block, and its place in that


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


def _lengths(given: Any, batch: int, longest: int) -> Tensor:
    """Return a length for each sample. One entry serves them all, and entries beyond the batch mean nothing."""
    listed = [longest] if given is None or not len(given) else [int(length) for length in given]
    lengths = torch.tensor(listed * batch if len(listed) == 1 else listed[:batch], device="cpu")
    only_if(len(lengths) == batch and 0 <= lengths.min() <= lengths.max() <= longest, "lengths that do not fit")
    return lengths


def _from_totals(given: Any, tokens: int) -> Tensor:
    totals = torch.tensor([0, *map(int, given)], device="cpu")
    only_if(totals.diff().ge(0).all() and 0 < totals[-1] <= tokens, "running totals that do not fit")
    return totals.diff()


def _places(lengths: Tensor) -> Places:
    """Return each token's sequence, and its place in that."""
    sequences = torch.repeat_interleave(lengths)
    return sequences, torch.arange(len(sequences), device="cpu") - (lengths.cumsum(0) - lengths)[sequences]


def _tokens(layout: str, heads: int, places: Places, x: Tensor) -> Tensor:
    """Return the tokens at `places`, as (tokens, heads, width). With a T in the layout they are the first ones."""
    only_if(x.dim() == len(layout) and ("N" not in layout or x.shape[layout.index("N")] == heads), "another shape")
    if "T" in layout:
        return x.movedim(layout.index("T"), 0)[: len(places[0])]
    return x.movedim((layout.index("B"), layout.index("S")), (0, 1))[places].flatten(1).unflatten(1, (heads, -1))


def _block_size(cache: Tensor) -> int:
    return cache.shape[_CACHES.get(cache.dim(), "").index("S")]


def _by_block(heads: int, cache: Tensor) -> Tensor:
    return cache.transpose(1, 2) if cache.dim() == 4 else cache.unflatten(2, (heads, -1))


def _from_cache(table: Tensor, heads: int, places: Places, cache: Tensor) -> Tensor:
    size = _block_size(cache)
    blocks = table.cpu()[places[0], places[1] // size].long()
    only_if(((blocks >= 0) & (blocks < len(cache))).all(), "a block outside the cache")
    return _tokens(_CACHES[cache.dim()], heads, (blocks, places[1] % size), cache)


def _keys(key: Tensor, layout: str, heads: int, table: Tensor | None, given: Any, count: int) -> tuple[Tensor, Arrange]:
    """Return the number of keys in each of `count` sequences, and the function that gathers them from a tensor."""
    if table is not None:
        only_if(given is not None, "a cache without lengths")
        keys = _lengths(given, count, table.shape[1] * _block_size(key))
        return keys, partial(_from_cache, table, heads, _places(keys))
    room = key.shape[layout.replace("T", "S").index("S")]
    keys = _from_totals(given, room) if "T" in layout else _lengths(given, count, room)
    only_if(len(keys) == count, "lengths that do not fit")
    return keys, partial(_tokens, layout, heads, _places(keys))


def _spans(queries: Tensor, keys: Tensor, sparse_mode: int, before: int, after: int) -> Tensor:
    """Return the `spans` of packed_attention, from the sequences' lengths. Modes 3 and 4 align their last tokens."""
    own, place = _places(queries)
    place = place + (keys - queries)[own] * (sparse_mode in (3, 4))
    before, after = {1: (_ALL, _ALL), 2: (_ALL, 0), 3: (_ALL, 0)}.get(
        sparse_mode, (min(before, _ALL), min(after, _ALL))
    )
    low, high = (end.clamp_min(0).minimum(keys[own]) for end in (place - before, place + after + 1))
    return torch.stack([(keys.cumsum(0) - keys)[own], keys[own], low, high.maximum(low)], 1)


def _is_triangle(mask: Tensor) -> bool:
    """Return whether a mask is the one that the sparse modes 2 to 4 need. Kernels read it, so no other will do."""
    return mask.is_meta or bool(
        (mask.cpu().bool() == torch.ones(mask.shape[-2:], dtype=torch.bool, device="cpu").triu(1)).all()
    )


def _rows_of_mask(batch: int, is_decode: bool, places: Places, mask: Tensor) -> Tensor:
    only_if(mask.dim() < 4 or mask.shape[1] == 1, "a mask for each head")
    samples = mask[:, None] if is_decode and mask.dim() == 2 else mask.reshape(-1, *mask.shape[-2:])
    return samples.expand(batch, -1, -1)[places].bool()


def _cache_scale(heads: int, width: int, part: int | None, scale: Tensor) -> Tensor:
    """Return the scale of an int8 cache as (1, heads, width). `part` picks the keys' or the values' from both."""
    scale = scale if part is None else scale[part]
    only_if(scale.numel() in (1, heads * width), "a scale for each token or head")
    return scale.flatten().expand(heads * width).reshape(1, heads, width)


def _read_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Any = None,
    actual_seq_lengths_kv: Any = None,
    antiquant_scale: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _ALL,
    next_tokens: int = _ALL,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
    workspace: Any = None,
    **others: Any,
) -> Reading:
    """Read a call as the catalogue's paged_attention if it is a plain decode, and else as packed_attention."""
    only_at_defaults(others)
    only_if(input_layout in _LAYOUTS.split(), f"the layout {input_layout}")
    only_if(inner_precise % 2 == 0 or query.dtype is torch.bfloat16, "float16's less exact inner_precise")
    only_if(block_table is None or block_size in (0, _block_size(key)), "a cache that does not fit block_size")
    layout, of_output = input_layout.partition("_")[0], input_layout.rpartition("_")[2]
    sizes, is_packed = dict(zip(layout, query.shape, strict=True)), "T" in layout
    is_decode, is_masked = sizes.get("S") == 1, atten_mask is not None
    is_plain_decode = is_decode and query_rope is None  # it ignores sparse_mode, and the queries' lengths
    if is_packed:
        queries = _from_totals(actual_seq_lengths, sizes["T"])
    else:
        queries = _lengths(None if is_plain_decode else actual_seq_lengths, sizes["B"], sizes["S"])
    places, heads = _places(queries), num_key_value_heads or num_heads
    keys, of_keys = _keys(key, layout, heads, block_table, actual_seq_lengths_kv, len(queries))
    q = Operand(query, partial(_tokens, layout, num_heads, places))
    outputs = [Output(0, partial(_tokens, of_output, num_heads, places))]
    is_usual = key.dim() < 5 and key.is_floating_point() and key.shape == value.shape and not softmax_lse_flag
    is_scaled = any(x is not None for x in (antiquant_scale, key_antiquant_scale, value_antiquant_scale))
    if is_plain_decode and is_usual and block_table is not None and not (is_masked or is_scaled):
        caches = [Operand(cache, partial(_by_block, heads)) for cache in (key, value)]
        table = Operand(block_table, lambda x: x[: len(keys)])
        return Reading("paged_attention", [q, *caches, table, keys], {"scale": scale}, outputs)

    if sparse_mode in (2, 3, 4) and (is_masked or not is_plain_decode):
        only_if(
            atten_mask is not None and not is_plain_decode and _is_triangle(atten_mask),
            "a sparse_mode without its mask",
        )
        atten_mask = None
    else:
        only_if(is_plain_decode or sparse_mode == 0 or (sparse_mode == 1 and is_masked), f"sparse_mode {sparse_mode}")
        only_if(not (is_masked and is_packed), "a mask of its own for packed sequences")
        sparse_mode = 0 if is_masked and not is_decode and sparse_mode == 0 else 1  # only mode 0 has a window
    width = sizes.get("D") or sizes["H"] // num_heads
    scales = [
        Operand(
            antiquant_scale if own is None else own, partial(_cache_scale, heads, width, part if own is None else None)
        )
        for part, own in enumerate((key_antiquant_scale, value_antiquant_scale))
    ]
    inputs = [
        q,
        Operand(key, of_keys),
        Operand(value, of_keys),
        Operand(query_rope, q.arrange),
        Operand(key_rope, of_keys),
        *scales,
        Operand(_spans(queries, keys, sparse_mode, pre_tokens, next_tokens)),
        Operand(atten_mask, partial(_rows_of_mask, len(queries), is_decode, places)),
    ]
    outputs += [Output(1, partial(_tokens, "TND" if is_packed else "BNSD", num_heads, places))] * softmax_lse_flag
    notes = undefined(query.numel() // (num_heads * width) - len(places[0]), "beyond the queries' lengths")
    return Reading(
        (WITH_LSE if softmax_lse_flag else PACKED_ATTENTION).name, inputs, {"scale": scale}, outputs, notes=notes
    )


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


@torch.no_grad()
def npu_fused_infer_attention_score(core: Core, query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Results:
    """Compute the calls that `watch` reads. Rows for which the op defines no result are zero."""
    reading, layouts = _read_attention(query, key, value, **given), given.get("input_layout", "BSH").split("_")
    heads, width = given.get("num_heads", 1), reading.operands[2].arrange(value).shape[-1]
    sizes = dict(zip(layouts[0], query.shape, strict=True)) | {"N": heads, "D": width, "H": heads * width, "1": 1}
    of_lse = [sizes[axis] for axis in ("TN1" if "T" in sizes else "BNS1")] if 1 in reading.used else [0]
    blanks = [query.new_zeros([sizes[axis] for axis in layouts[-1]]), torch.zeros(of_lse, dtype=torch.float32)]
    return stand_in_by(core, reading, blanks, paged_attention=_emulate_paged_attention)


def _npu_fused_infer_attention_score_get_max_workspace(core: Core, **given: Any) -> Tensor:
    return torch.zeros(1, dtype=torch.uint8)


RECORDS = [
    Fused(
        "npu_fused_infer_attention_score",
        "paged_attention",
        limits=Limits(HALVES, families=(*A2, "950"), one_dtype=True, rules=_paged_attention_rules),
        launch=_launch_paged_attention,
        read=_read_attention,
        modes=(PACKED_ATTENTION, WITH_LSE),
        emulate=_emulate_paged_attention,
        stand_in=npu_fused_infer_attention_score,
        other_ops=(_npu_fused_infer_attention_score_get_max_workspace,),
    ),
]
