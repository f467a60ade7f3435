"""What each of two processes does in test_ranks_and_backends.py. Usage: on_each_rank.py FOLDER RANK."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import npu_kit as nk

FOLDER, RANK = Path(sys.argv[1]), int(sys.argv[2])
os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(RANK), WORLD_SIZE="2")
dist.init_process_group("gloo", init_method=f"file://{FOLDER / 'store'}", rank=RANK, world_size=2)
MESH = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
X, W = torch.randn(16, 64).bfloat16(), (torch.randn(64, 64) / 8).bfloat16()


def mlp(dtype=torch.bfloat16):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(64, 32), nn.SiLU(), nn.Linear(32, 64, bias=False)).to(dtype)


def tensor_parallel():
    return parallelize_module(mlp(), MESH, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def loss(y):
    return y.float().square().mean()


def watched(program):
    with nk.watch(quiet=True) as found:
        returned = program()
    first = found.first_non_finite
    said = {"verdict": found.verdict, "cause": found.cause, "first": first and first.op, "returned": returned}
    return said | {"left out": list(found.not_covered), "ops": sorted({each.op for each in found.calls})}


def training(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss(model(X)).backward()
    optimizer.step()
    return loss(model(X)).item()


def gathering():
    dist.all_gather(parts := [torch.empty_like(X), torch.empty_like(X)], X)
    torch.cat(parts)


def overflowing(how):
    large = torch.full((8,), 40000.0, dtype=torch.float16)
    if how == "functional":
        functional.all_reduce(large, "sum", MESH) * 2
    elif work := dist.all_reduce(large, async_op=how == "async"):
        work.wait()
        large.add_(1)


def row_parallel(how):
    y = F.linear(X.chunk(2, -1)[RANK], W.chunk(2, -1)[RANK])
    if how == "all_reduce":
        dist.all_reduce(y)
    else:
        dist.reduce_scatter_single(mine := y.new_empty(8, 64), y)
        dist.all_gather(parts := [torch.empty_like(mine), torch.empty_like(mine)], mine)
        y = torch.cat(parts)
    return y


def drifted(model, args, truth):
    found = nk.drift(model, args, metric=loss)
    said = {"true": found.true_value, "truth": truth.square().mean().item(), "notes": found.notes}
    return said | {"shares": [(each.op, each.kind) for each in found.shares]}


def compared(is_faulty):
    port = tensor_parallel()
    if is_faulty:  # the sum over the ranks is taken twice
        port[2].register_forward_hook(lambda _, args, y: functional.all_reduce(y + 0, "sum", MESH))
    with nk.record(port, FOLDER / "port"), torch.no_grad():
        port(X)
    found = nk.compare(FOLDER / "port" / f"rank{RANK}", mlp())
    return found.verdict, found.first and found.first.module


MODELS = {"tensor parallel": tensor_parallel, "fsdp2": lambda: fully_shard(mlp(), mesh=MESH)}
WIDE, PRODUCT = mlp().double()(X.double()), F.linear(X.double(), W.double())
report = {
    "watch": {
        name: watched(partial(training, make())) | {"unwatched": training(make())} for name, make in MODELS.items()
    },
    "gather": watched(gathering),
    "overflow": {how: watched(partial(overflowing, how)) for how in ("sync", "async", "functional")},
    "drift": {how: drifted(row_parallel, (how,), PRODUCT) for how in ("all_reduce", "reduce_scatter")}
    | {name: drifted(make(), (X,), WIDE) for name, make in MODELS.items()},
    "compare": [compared(False), compared(True), nk.compare(MODELS["fsdp2"](), mlp(), X).verdict],
    "gradients": nk.compare(MODELS["fsdp2"](), mlp(), X, metric=loss).cause,
}
(FOLDER / f"{RANK}.json").write_text(json.dumps(report))
dist.destroy_process_group()
