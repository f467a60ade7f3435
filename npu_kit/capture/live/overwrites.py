"""Notice a kernel that gives the right result, but overwrites an argument that later calls read."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from npu_kit.capture.readers.names import tensors_in
from npu_kit.capture.recorded import Recorded
from npu_kit.core.records import Incident
from npu_kit.dtypes import same_bits
from npu_kit.ops.own.primitive import schema_of

_UNDECLARED = re.compile("running_(mean|var)|found_inf|noise|reserve|workspace")  # in some of torch's own schemas


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x._is_zerotensor()


def declared_writes(function: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.UntypedStorage]:
    """Return the storages that an ATen call may write to, by its schema."""
    schema = schema_of(function)
    given = dict(zip(schema.names, args, strict=False)) | kwargs
    written = [x for name, x in given.items() if name in (*schema.written, *schema.outs) or _UNDECLARED.fullmatch(name)]
    return [x.untyped_storage() for x in tensors_in(written) if _is_plain(x)]


def fail_if_overwritten(
    recorded: Recorded, arguments: Iterable[tuple[str, Tensor, Tensor]], declared: Collection[torch.UntypedStorage]
) -> None:
    """Add an incident for each changed argument. An argument is its name, the program's tensor and the earlier copy."""
    for name, x, before in arguments:
        if _is_plain(x) and x.untyped_storage() not in (before.untyped_storage(), *declared):
            now = x.detach().resolve_neg().cpu()
            if not same_bits([now], [before]):
                recorded.incidents.append(Incident.of_damage([name]))
