"""Measure a card's arithmetic: how its matrix unit adds, and how exact its reciprocals are."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_kit.budget.matrix_unit import MatrixUnit
from npu_kit.devices.nvidia import COARSEST
from npu_kit.dtypes import dtype_name

OnCard = Callable[..., Tensor]  # `on_card(f, *tensors)` runs f on the card, and returns its result on the CPU
_LARGE, _LENGTH = 2.0**24, 256  # a term whose float32 ulp is 2, and the terms in each probing sum
_BITS = range(9, 39)  # below the large term. float16 can hold each of these


def _sums(on_card: OnCard, a: Tensor, b: Tensor) -> Tensor:
    return on_card(torch.matmul, a.half(), b.half().T.contiguous()).diagonal().double()


def _added(on_card: OnCard, *sums: dict[int, float]) -> list[float]:
    """Return what the card makes of each sum, which is given as its terms by their places.

    The large terms cancel, so a float16 result shows what was left of the small one.
    """
    terms = torch.tensor([[each.get(at, 0.0) for at in range(_LENGTH)] for each in sums], dtype=torch.float64)
    factor = torch.where(terms.abs() == _LARGE, math.sqrt(_LARGE), 1.0)
    return _sums(on_card, terms / factor, factor).tolist()


def _block_and_bits(on_card: OnCard) -> tuple[int, int]:
    small = [_LARGE / 2**bits for bits in _BITS]
    left = _added(on_card, *({0: _LARGE, 1: term, 2: -_LARGE} for term in small))
    bits = _BITS[0] - 1 + sum(got == term for got, term in zip(left, small, strict=True))
    places = range(2, _LENGTH)
    if bits > 23:  # half an ulp of float32 survives only if the large terms cancel within one block
        has_ended = [got != 1 for got in _added(on_card, *({0: _LARGE, 1: 1, at: -_LARGE} for at in places))]
    else:  # a tiny term survives only in a later block than the large ones
        has_ended = [got != 0 for got in _added(on_card, *({0: _LARGE, 1: -_LARGE, at: small[-1]} for at in places))]
    block = places[has_ended.index(True)] if True in has_ended else _LENGTH
    return block if block > 2 else 1, bits


def matrix_unit(on_card: OnCard) -> dict[str, Any]:
    """Return the block size, the bits and the rounding of the card's float16 matmul, and test them by a replay."""
    block, bits = _block_and_bits(on_card)
    ulp = _LARGE / 2 ** min(bits, 23)
    left = _added(on_card, *({0: s * _LARGE, 1: s * 1.5 * ulp, _LENGTH - 1: -s * _LARGE} for s in (1, -1)))
    ways = {(1, -1): "toward zero", (2, -2): "to nearest", (1, -2): "down", (2, -1): "up"}
    a, b = torch.rand(2, 64, _LENGTH // 2, generator=torch.Generator().manual_seed(0)).mul(16).half().double()
    a, b = torch.cat([a, -a], 1), torch.cat([b, b], 1)  # each true sum is zero, so the result is all error
    is_replayed = torch.equal(_sums(on_card, a, b), MatrixUnit(block, bits).add_up(a, b).half().double())
    rounding = ways.get((left[0] / ulp, left[1] / ulp), "in an unknown way")
    return {"block": block, "bits": bits, "rounding": rounding, "is_replayed": is_replayed}


def describe_unit(on_card: OnCard) -> str:
    """Return what the matrix unit does. Raise `AssertionError` if it is coarser than any that the budget knows."""
    found = matrix_unit(on_card)
    words = "The float16 matmul adds in blocks of {block}, keeps {bits} fraction bits, and rounds {rounding}."
    words = words.format(**found)
    if found["is_replayed"]:
        words += " A replay gives the card's results bit for bit. In a known-issues file, this unit is "
        words += "`matrix_unit: {{block: {block}, bits: {bits}}}`.".format(**found)
    elif found["rounding"] != "to nearest":
        words += " A replay with these figures gives other results than the card, so they do not tell all."
    if found["bits"] < COARSEST.bits:
        raise AssertionError(f"{words} We assumed at least {COARSEST.bits} bits.")
    return words


def describe_reciprocals(on_card: OnCard) -> str:
    """Return how exact torch's rsqrt and reciprocal are. Raise `AssertionError` if one is only an estimate."""
    sentences, is_estimate = [], False
    for f in (torch.rsqrt, torch.reciprocal):
        for dtype in (torch.float16, torch.float32):
            x = (1 + torch.arange(3 * 2**14) / 2**14).to(dtype)  # two binades hold every case
            got = on_card(f, x).double()
            name = f"{f.__name__} in {dtype_name(dtype)}"
            error = (got / f(x.double()) - 1).abs().max().item()
            bits = next((n for n in range(24) if not (torch.frexp(got)[0] * 2 ** (n + 1) % 1).any()), 23)
            sentences.append(f"{name} is off by up to {error:.1e}, and fills {bits} fraction bits.")
            is_estimate |= not error <= dtype.itemsize * torch.finfo(dtype).eps
    if is_estimate:
        raise AssertionError(" ".join([*sentences, "We assumed that torch's ops refine the chip's estimates."]))
    return " ".join(sentences)


PROBES = {
    "the matrix unit keeps float32's bits": describe_unit,
    "rsqrt and reciprocal are more than estimates": describe_reciprocals,
}
