"""Plant a fault in one ATen CPU kernel at a time, and see which op `watch` blames: `python benchmarks/planted.py`.

Each kernel that the models of `models.py` reach is scaled by 1.002 in float32, for one training step.
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import torch
import typer
from models import MODELS, trainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import npu_kit as nk
from npu_kit.capture.live.kernels import Role, role_of

OPTIMIZERS: list[dict[str, bool]] = [{}, {"foreach": True}, {"fused": True}]


@contextmanager
def planted(op: Any, factor: float = 1.002, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """During the block, make an ATen CPU kernel scale its results, or else the tensors that it writes to."""
    original, library = torch.library.get_kernel(op, "CPU"), torch.library.Library("aten", "IMPL")

    def faulty(keys: Any, *args: Any, **kwargs: Any) -> Any:
        for at, argument in enumerate(op._schema.arguments[: len(args)]):
            if isinstance(argument.type, torch.TensorType) and isinstance(args[at], int | float):
                kind = torch.result_type(*args[:2]) if at else torch.float64
                args = (*args[:at], torch.tensor(args[at], dtype=kind), *args[at + 1 :])
        returned = original.call_boxed(keys, *args, **kwargs)
        for y in tree_leaves(args[0] if returned is None else returned):
            if isinstance(y, torch.Tensor) and y.dtype is dtype and y.numel():
                bits = y.detach().view(torch.int32 if dtype.itemsize == 4 else torch.int16).numpy()
                scaled = (y.detach().double() * factor).numpy()
                bits[...] = scaled.astype("float32").view("int32") if dtype.itemsize == 4 else (
                    torch.from_numpy(scaled).to(dtype).view(torch.int16).numpy()
                )  # fmt: skip
        return returned

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(op, faulty, "CPU", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()


class _Reached(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: dict[Any, None] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = op(*args, **(kwargs or {}))
        results = tree_leaves(args[0] if returned is None and args else returned)
        if role_of(op) is Role.COMPUTES and any(getattr(y, "dtype", None) is torch.float32 for y in results):
            self.ops[op] = None
        return returned


def main(ops: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    where: dict[Any, tuple[str, dict[str, bool]]] = {}
    for name, options in [*((name, {}) for name in reversed(MODELS)), *(("resnet", each) for each in OPTIMIZERS[1:])]:
        step = trainer(name, torch.float32, **options)
        with _Reached() as reached:
            step()
        where = dict.fromkeys(reached.ops, (name, options)) | where
    counts = Counter[str]()
    for op, (name, options) in where.items():
        own = op.overloadpacket.__name__
        if ops and own not in ops:
            continue
        step = trainer(name, torch.float32, **options)
        with planted(op), nk.watch(quiet=True) as found:
            step()
        failed = [f for f in found.calls if f.result.verdict == "fail"]
        blamed = Counter(f.op for f in failed)
        outcome = "named" if own in blamed or any(own in f.kernels for f in failed) else "found" if failed else "missed"
        counts[outcome] += 1
        print(f"{op}, in {name}: {outcome}; {dict(blamed)}", *found.mishaps[:1], flush=True)
    print(dict(counts))


if __name__ == "__main__":
    typer.run(main)
