"""`npu-kit judge` on msprobe dumps, written here as mindstudio-probe 26.2 writes them."""

import json
import math
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from npu_kit.grids.grids import read_grid


class Dump:
    def __init__(self, root, *, tensors=True, rank="rank0"):
        self.root, self.folder, self.data, self.tensors = root, root / "step0" / rank, {}, tensors
        self.files = self.folder / "dump_tensor_data"
        self.files.mkdir(parents=True)

    def describe(self, value, name):
        if isinstance(value, list | tuple):
            return [self.describe(item, f"{name}.{index}") for index, item in enumerate(value)]
        if isinstance(value, dict):
            return {key: self.describe(item, f"{name}.{key}") for key, item in value.items()}
        if isinstance(value, torch.dtype):
            return {"type": "torch.dtype", "value": str(value)}
        if not isinstance(value, torch.Tensor):
            return value if value is None else {"type": type(value).__name__, "value": value}
        ends = {"Max": value.max().item(), "Min": value.min().item()}
        described = {"type": "torch.Tensor", "dtype": str(value.dtype), "shape": list(value.shape), **ends}
        if self.tensors:
            torch.save(value.detach().clone(), self.files / f"{name}.pt")
        return described | ({"data_name": f"{name}.pt"} if self.tensors else {})

    def put(self, key, **parts):
        self.data[key] = self.describe(parts, key)

    def call(self, api, function, *arguments, **keywords):
        """As msprobe does, it takes the gradients of the call's last autograd node."""
        self.put(f"{api}.forward", input_args=arguments, input_kwargs=keywords)
        y = function(*arguments, **keywords)
        self.data[f"{api}.forward"]["output"] = self.describe([y], f"{api}.forward.output")
        if y.requires_grad:
            y.grad_fn.register_hook(lambda left, came: self.put(f"{api}.backward", input=came, output=left))
            y.backward(torch.randn_like(y))

    def write(self):
        top = {"task": "tensor", "level": "L1", "dump_data_dir": "/elsewhere", "data": self.data}
        (self.folder / "dump.json").write_text(json.dumps(top))


def t(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


@pytest.fixture
def dump(tmp_path):
    torch.manual_seed(0)
    return Dump(tmp_path / "dump")


@pytest.fixture
def judge(cli, tmp_path):
    def run(dump, *options):
        dump.write()
        status, _ = cli("judge", dump.root, "--out", tmp_path / "out", *options)
        records = map(json.loads, (tmp_path / "out" / "results.jsonl").read_text().splitlines())
        return status, {record["entry"].rpartition("/")[2].removesuffix(".forward"): record for record in records}

    return run


def fill(dump):
    """Returns the entries whose gradients the dump really holds."""
    dump.call("Functional.gelu.0", F.gelu, t(4, 6, dtype=torch.float16), approximate="tanh")
    dump.call("Functional.linear.0", F.linear, t(4, 6), t(6, 6), t(6))
    dump.call("Functional.linear.1", F.linear, t(4, 6), t(6, 6))
    dump.call("Torch.addmm.0", torch.addmm, t(5), t(4, 6), t(6, 5))
    dump.call("Functional.layer_norm.0", F.layer_norm, t(4, 6), [6], t(6), t(6), 1e-3)
    dump.call("Functional.conv2d.0", F.conv2d, t(2, 3, 6, 6), t(4, 3, 3, 2), None, [2, 1], [1, 1], [1, 1], 1)
    dump.call("Tensor.softmax.0", torch.softmax, t(4, 6, dtype=torch.bfloat16), 0, dtype=torch.float32)
    qkv = {"value": t(1, 2, 5, 8), "key": t(1, 2, 5, 8), "is_causal": True}
    dump.call("Functional.scaled_dot_product_attention.0", F.scaled_dot_product_attention, t(1, 2, 5, 8), **qkv)
    with torch.autocast("cpu"):
        dump.call("Torch.mm.0", torch.mm, t(4, 6), t(6, 5))
    whole = {key.removesuffix(".forward") for key in dump.data if key.endswith(".forward")}
    dump.call("Functional.linear.2", F.linear, t(2, 4, 6), t(6, 6), t(6))
    dump.call("Tensor.__matmul__.0", torch.matmul, t(2, 4, 4), t(2, 4, 4))
    dump.call("Functional.cross_entropy.0", F.cross_entropy, t(3, 6), torch.tensor([1, 2, 0]))
    dump.call("Torch.rms_norm.0", torch.rms_norm, t(4, 6), [6], t(6), 1e-6)
    dump.call("Tensor.sigmoid_.0", torch.sigmoid_, t(4, 6).clone().view(4, 6))
    dump.call("Tensor.__add__.0", torch.add, t(3), t(3))
    return whole


def test_sound_dump_passes_and_no_inner_gradient_is_taken_for_the_calls(dump, judge, tmp_path):
    whole = fill(dump)
    status, records = judge(dump)
    assert (status, len(records)) == (0, 14), [record["cause"] for record in records.values()]
    backward = {key for key, record in records.items() if "backward" in record["required"]}
    assert backward - {"Torch.rms_norm.0"} == whole
    assert json.loads((tmp_path / "out" / "run.json").read_text())["not_covered"] == {"add": 1}


@pytest.mark.parametrize(
    "file",
    ["Functional.gelu.0.forward.output.0", "Functional.linear.1.backward.output.1", "Torch.addmm.0.backward.output.0"],
)
def test_fault_is_pinned_to_its_entry_and_place(dump, judge, tmp_path, file):
    fill(dump)
    torch.save(torch.load(dump.files / f"{file}.pt") * 1.01, dump.files / f"{file}.pt")
    api = ".".join(file.split(".")[:3])
    frames = ["File /lib/torch/nn/module.py, line 1, in f, \n x", "File /src/model.py, line 12, in forward, \n y"]
    (dump.folder / "stack.json").write_text(json.dumps({"0": [[f"{api}.forward"], frames]}))
    (dump.folder / "construct.json").write_text(json.dumps({f"{api}.forward": "Module.h.3.mlp.MLP.forward.0"}))
    status, records = judge(dump)
    assert (status, [key for key, record in records.items() if not record["passed"]]) == (1, [api])
    assert (records[api]["module"], records[api]["source"]) == ("h.3.mlp", "/src/model.py:12")
    assert (tmp_path / "out" / records[api]["saved"]).exists()


def test_gradients_in_the_order_of_the_arguments(dump, judge):
    inputs, grad, target = [t(2, 4, 6), t(5, 6), t(5)], torch.randn(2, 4, 5), torch.tensor([1, 0])
    y = F.linear(*inputs)
    dump.put("Functional.linear.0.forward", input_args=inputs, input_kwargs={}, output=[y])
    dump.put("Functional.linear.0.backward", input=[grad], output=torch.autograd.grad(y, inputs, grad))
    loss = F.cross_entropy(logits := t(2, 5), target)
    dump.put("Functional.cross_entropy.0.forward", input_args=[logits, target], input_kwargs={}, output=[loss])
    dump.put(
        "Functional.cross_entropy.0.backward", input=[loss], output=[*torch.autograd.grad(loss, logits, loss), None]
    )
    status, records = judge(dump)
    assert status == 0 and [len(record["figures"]) for record in records.values()] in ([4, 2], [2, 4])


def test_fused_op_and_the_known_issues_of_its_chip(dump, judge):
    x, gamma = torch.randn(4, 32), torch.randn(32)
    y = F.rms_norm(x, [32], gamma, 0.5)
    dump.put("NPU.npu_rms_norm.0.forward", input_args=[x, gamma], input_kwargs={"epsilon": 0.5}, output=[y, x[:, :1]])
    dump.call("Functional.gelu.0", lambda x: F.gelu(x, approximate="tanh"), t(4, 32))
    for options, verdict in [((), "fail"), (("--made-on", "A2"), "known"), (("--made-on", "950"), "fail")]:
        verdicts = {key: record["verdict"] for key, record in judge(dump, *options)[1].items()}
        assert verdicts == {"NPU.npu_rms_norm.0": "pass", "Functional.gelu.0": verdict}


def test_entries_that_were_saved_in_part(dump, judge, tmp_path):
    for index in range(3):
        dump.call(f"Torch.tanh.{index}", torch.tanh, t(4, 6))
    del dump.data["Torch.tanh.0.backward"]["output"], dump.data["Torch.tanh.1.forward"]["output"]
    del dump.data["Torch.tanh.2.forward"]["input_args"]
    status, records = judge(dump)
    assert status == 0 and {key: list(r["required"]) for key, r in records.items()} == {"Torch.tanh.0": ["forward"]}
    assert [case.op for case in read_grid(tmp_path / "out" / "grid.yml")] == ["tanh"]
    assert "its inputs were not recorded" in (tmp_path / "out" / "report.html").read_text()


def test_dump_of_modules(dump, judge):
    layer, x, grad = torch.nn.Linear(6, 6), t(4, 6), torch.randn(4, 6)
    parameters = dict(layer.named_parameters())
    dump.put(
        "Module.h.0.fc.Linear.forward.0", input_args=[x], input_kwargs={}, output=[layer(x)], parameters=parameters
    )
    dump.put("Module.h.0.fc.Linear.backward.0", input=[grad], output=[grad @ layer.weight])
    dump.put("Module.h.0.act.GELU.forward.0", input_args=[x], input_kwargs={}, output=[F.gelu(x, approximate="tanh")])
    status, records = judge(dump)
    assert status == 0 and [(r["module"], list(r["figures"])) for r in records.values()] == [
        ("h.0.fc", ["y", "grad x"])
    ]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def _point_at(name):
    return lambda file, described, outside: described.update(data_name=name(outside))


def _object_array(file, described, outside):
    np.save(file.with_suffix(".npy"), np.array([Touches(outside.with_name("touched"))]), allow_pickle=True)
    described["data_name"] = file.with_suffix(".npy").name


DAMAGE = {
    "truncated": lambda file, *_: file.write_bytes(file.read_bytes()[:200]),
    "empty": lambda file, *_: file.write_bytes(b""),
    "missing": lambda file, *_: file.unlink(),
    "pickle": lambda file, _, outside: file.write_bytes(pickle.dumps(Touches(outside.with_name("touched")))),
    "pickle in an archive": lambda file, _, outside: torch.save(Touches(outside.with_name("touched")), file),
    "pickle in an array": _object_array,
    "no tensor": lambda file, *_: torch.save([1], file),
    "another shape": lambda file, *_: torch.save(torch.ones(2), file),
    "relative path": _point_at(lambda outside: f"../../../../{outside.name}"),
    "absolute path": _point_at(str),
    "link": lambda file, _, outside: (file.unlink(), file.symlink_to(outside)),
    "pipe": lambda file, *_: (file.unlink(), os.mkfifo(file)),
    "unknown dtype": lambda _, described, __: described.update(dtype="torch.load"),
    "bad shape": lambda _, described, __: described.update(shape="wide"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_bad_file_costs_one_entry(dump, judge, tmp_path, damage):
    for index in range(3):
        dump.call(f"Torch.tanh.{index}", torch.tanh, t(4, 6))
    described = dump.data["Torch.tanh.1.forward"]["input_args"][0]
    file, outside = dump.files / described["data_name"], tmp_path / "outside.pt"
    outside.write_bytes(file.read_bytes())  # reading it would give a pass
    DAMAGE[damage](file, described, outside)
    status, records = judge(dump)
    assert status == 1 and not (tmp_path / "touched").exists()
    assert [records[f"Torch.tanh.{index}"]["verdict"] for index in range(3)] == ["pass", "error", "pass"]


def test_truncated_json_costs_its_own_rank(dump, judge, cli, tmp_path):
    dump.call("Torch.tanh.0", torch.tanh, t(4, 6))
    other = Dump(dump.root, rank="rank1")
    (other.folder / "dump.json").write_text('{"task": "tensor", "data": {"Torch')
    assert sorted(record["verdict"] for record in judge(dump)[1].values()) == ["error", "pass"]
    assert cli("judge", other.folder, "--out", tmp_path / "alone")[0] == 2
    assert cli("judge", dump.folder / "dump.json", "--out", tmp_path / "alone")[0] == 0


def test_statistics_become_a_grid(judge, tmp_path):
    dump = Dump(tmp_path / "dump", tensors=False)
    fill(dump)
    dump.data["Functional.gelu.0.forward"]["input_args"][0] |= {"Min": -2, "Max": math.inf, "Max_except_inf_nan": 3.5}
    dump.data["Functional.layer_norm.0.forward"]["input_args"][0] |= {"Min": None, "Max": math.nan}
    dump.data["Functional.gelu.1.forward"] = dump.data["Functional.gelu.0.forward"]
    dump.data["Functional.gelu.1.backward"] = dump.data["Functional.gelu.0.backward"]
    assert judge(dump) == (1, {})
    cases = list(read_grid(tmp_path / "out" / "grid.yml"))
    by_op = {case.op: case for case in cases}
    assert len(cases) == 14 and "x" not in by_op["layer_norm"].values
    gelu, conv = by_op["gelu"], by_op["conv2d"]
    assert (gelu.dtype, gelu.shape, gelu.values["x"]) == ("float16", (4, 6), "uniform(-2, 3.5)")
    assert gelu.options == {"approximate": "tanh"} and conv.options["stride"] == (2, 1)
    assert [x if x is None else x.shape for x in conv.placeholders] == [(2, 3, 6, 6), (4, 3, 3, 2), None]
    assert judge(dump, "--device", "emu:950")[0] == 0
