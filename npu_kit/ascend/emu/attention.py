"""Flash-style attention on (B, N, S, D): some queries at a time, with float32 scores and rounded probabilities."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from npu_kit.ascend.emu.core import Box, Core, blank, part, tiles

_SCORES = 2**20  # in a tile


@dataclass(frozen=True)
class Attention:
    """The tensors broadcast to the scores. A row with no visible key gives 0, unless `fill` is finite."""

    scale: float
    hidden: Tensor | None = None  # True hides a key
    shift: Tensor | None = None  # added to the scaled scores
    dropout: Tensor | None = None  # multiplies the probabilities
    fill: float = -math.inf

    def _tiles(self, core: Core, q: Tensor, k: Tensor) -> Iterator[tuple[Box, Box, Tensor, Tensor]]:
        """Yield each box of queries with the box of its keys, exp(score - maximum) and the maximum."""
        batch, heads, queries, _ = q.shape
        group = heads // k.shape[1]
        for b, kv, member, rows, _ in tiles((batch, k.shape[1], group, queries, k.shape[2]), [4], _SCORES):
            for offset in range(group)[member]:
                own = slice(kv.start * group + offset, kv.stop * group, group)
                box, keys = (b, own, rows, slice(None)), (b, kv)
                scores = core.cube(q[box].float(), k[keys].float().mT, core.operands(q.dtype)) * self.scale
                if self.shift is not None:
                    scores += part(self.shift, box)
                if self.hidden is not None:
                    scores.masked_fill_(part(self.hidden, box), self.fill)
                top = scores.amax(-1, keepdim=True)
                yield box, keys, scores.sub_(top.masked_fill(top == -math.inf, 0)).exp_(), top

    def _dropped(self, x: Tensor, box: Box) -> Tensor:
        return x if self.dropout is None else x * part(self.dropout, box)

    def forward(self, core: Core, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, and each row's maximum and sum in float32."""
        y, mode = q.new_empty((*q.shape[:3], v.shape[3])), core.operands(q.dtype)
        tops, sums = (blank(q, torch.float32, reduced=[3]) for _ in range(2))
        for box, keys, powers, top in self._tiles(core, q, k):
            tops[box], sums[box] = top, powers.sum(-1, keepdim=True)
            mixed = core.cube(core.rounded(self._dropped(powers, box), q.dtype), v[keys].float(), mode)
            y[box] = core.narrow(mixed / sums[box].clamp_min(1), q.dtype)  # only an empty row's sum is below 1
        return y, tops, sums

    def backward(self, core: Core, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        mode = core.operands(q.dtype)
        dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        for box, keys, powers, _ in self._tiles(core, q, k):
            p, dy = powers / powers.sum(-1, keepdim=True).clamp_min(1), grad[box].float()
            dp = self._dropped(core.cube(dy, v[keys].float().mT, mode), box)
            ds = core.rounded(p * (dp - (dy * y[box]).sum(-1, keepdim=True)), q.dtype)
            dq[box] = core.cube(ds, k[keys].float(), mode)
            dk[keys] += core.cube(ds.mT, q[box].float(), mode)
            dv[keys] += core.cube(core.rounded(self._dropped(p, box), q.dtype).mT, dy, mode)
        return core.narrow(dq * self.scale, q.dtype), core.narrow(dk * self.scale, k.dtype), core.narrow(dv, v.dtype)
