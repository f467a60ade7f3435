"""Compute a collective on the wide copies of all ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_kit.capture.live.collectives import Collective
from npu_kit.errors import NoBudgetRule

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


def across_ranks(call: Collective, real: list[Tensor], convert: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Return a collective's results for the converted inputs of all ranks. Autograd follows this rank's part.

    Every rank must call this at the same point. The values travel as integers, since a device need not have float64.
    """
    given, sizes = call.arguments, [y.numel() for y in real]
    is_reduction, is_uneven = "reduce" in call.name, given.get("input_split_sizes")
    is_coalesced = call.name != "all_reduce" and len(given.get("inputs", ())) > 1
    if call.name not in ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all") or is_coalesced:
        raise NoBudgetRule(call.name)
    group: Any = given["group_name"] if call.is_functional else dist.ProcessGroup.unbox(given["process_group"])
    group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
    count, rank = group.size(), group.rank()
    if call.name == "all_to_all" and (is_uneven or len(call.inputs) > 1):  # the ranks' sizes may differ
        raise NoBudgetRule(call.name)
    own = torch.cat([convert(x).flatten() for x in call.inputs])
    sent = own.detach().view(torch.int32).to(call.inputs[0].device)
    dist.all_gather(received := [torch.empty_like(sent) for _ in range(count)], sent, group)
    whole = torch.stack([own if n == rank else x.cpu().view(own.dtype) for n, x in enumerate(received)])
    if is_reduction:
        op = given["reduce_op"]
        whole = _REDUCTIONS[op.lower() if isinstance(op, str) else dist.ReduceOp.RedOpType(op.op()).name.lower()](
            whole, 0
        )
    if call.name == "broadcast":
        whole = whole[given["src" if call.is_functional else "root_rank"]]
    if call.name in ("reduce_scatter", "all_to_all"):
        whole = whole.chunk(count, -1)[rank]
    return [part.view(y.shape) for part, y in zip(whole.flatten().split(sizes), real, strict=True)]
