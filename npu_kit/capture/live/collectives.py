"""Read a call of `torch.distributed`, whose schemas do not say which tensors they write."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_kit.capture.readers.names import tensors_in
from npu_kit.ops.own.primitive import Arguments, schema_of

COLLECTIVE = "collective"  # the reason for which `watch` leaves such a call out
_MOVES_NOTHING = re.compile("wait_tensor|_wrap_tensor_autograd|.*barrier_?|check_for_nan")
_SPELLINGS = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}


@cache
def collective_name(function: Any) -> str | None:
    """Return the usual name of a collective, such as all_reduce, for any of its forms. Return None for another op."""
    name = function.overloadpacket.__name__
    if "c10d" not in function.namespace and "alltoall" not in name or _MOVES_NOTHING.fullmatch(name):
        return None
    name = re.sub("_(base|into|tensor|single|out|coalesced|any_source)", "", name).strip("_")
    return _SPELLINGS.get(name, name)


@dataclass(frozen=True)
class Collective:
    """One call of a collective."""

    name: str
    arguments: Arguments
    inputs: list[Tensor]
    is_functional: bool  # it returns its results, and `wait_tensor` awaits them

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> "Collective":
        name, arguments = str(collective_name(function)), schema_of(function).bind(args, kwargs)
        read = [value for key, value in arguments.items() if key.startswith("input")] or args[: "recv" not in name]
        return cls(name, arguments, tensors_in(read), function.namespace != "c10d")

    def outputs(self, returned: Any) -> list[Tensor]:
        written = returned if self.is_functional else next(iter(self.arguments.values()))
        return [] if "send" in self.name else tensors_in([written])

    def wait(self, returned: Any) -> None:
        """Wait until the results can be read."""
        boxed = returned[-1] if isinstance(returned, tuple) else returned
        if self.is_functional:
            for y in self.outputs(returned):
                torch.ops._c10d_functional.wait_tensor(y)
        elif boxed is not None and (work := dist.Work.unbox(boxed)):  # NCCL gives none unless the call is async
            work.wait()

    def as_finished(self, returned: Any) -> Any:
        """Return the call's results with nothing left to do. Gloo's reduce_scatter writes them anew at each wait."""
        if self.name != "reduce_scatter" or not isinstance(returned, tuple):
            return returned
        (future := torch.futures.Future[Any]()).set_result(self.outputs(returned))
        work = torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
        return returned[0], work.boxed()
