"""`nk.record`, comparisons of recordings and dumps, `bitwise=True`, and `npu-kit compare`."""

import json

import pytest
import torch
from test_compare import Lambda, Net, X, model, square
from torch import nn

import npu_kit as nk
from npu_kit.dtypes import keep_bits

IDS = torch.randint(256, (2, 6), generator=torch.Generator().manual_seed(0))


def recorded(port, folder, *calls):
    with nk.record(port, folder), torch.no_grad():
        for args in calls:
            port(*args)
    return folder


def decoded(port, folder):
    return recorded(port, folder, (IDS[:, :3], 0), *((IDS[:, n : n + 1], n) for n in range(3, 6)))


def test_a_recording_is_judged_as_its_model_is_and_brings_its_arguments(tmp_path):
    port = model("decoder", torch.bfloat16, ("sdpa",), "weights stale by 2%", 1)
    live = nk.compare(port, model(), IDS)
    for args in ((IDS,), ()):
        found = nk.compare(recorded(port, tmp_path, (IDS,)), model(), args)
        assert [point.ratio for point in found.points] == [point.ratio for point in live.points]
        assert found.cause == live.cause and found.first.weights == "differ"


def test_recording_changes_no_result_and_keeps_the_gradients(tmp_path):
    port, plain = Net(act=nn.ReLU(inplace=True)), Net()
    with nk.record(port, tmp_path):
        square(port(X)).backward()
    square(plain(X)).backward()
    assert port.first.weight.grad.equal(plain.first.weight.grad)
    found = nk.compare(tmp_path, Net(), metric=square)
    assert found.passed and any(point.is_gradient for point in found.points)
    assert "No gradient" in nk.compare(recorded(port, tmp_path, (X,)), Net(), metric=square).cause


def test_a_recording_is_written_as_it_goes_and_holds_no_pickle(tmp_path):
    seen = []
    port = Net(act=Lambda(lambda x: seen.append(len(list(tmp_path.glob("tensors/*")))) or x.relu()))
    recorded(port, tmp_path, (X,))
    assert seen == [2]
    assert json.loads((tmp_path / "recording.jsonl").read_text().splitlines()[0])["format_version"] == 1
    assert all(path.read_bytes()[8:10] == b'{"' for path in tmp_path.glob("tensors/*"))


def test_each_call_of_a_recording_is_compared(tmp_path):
    port = Net(act=Lambda(lambda x: x.clamp(0, 10)))
    assert nk.compare(recorded(port, tmp_path, (X,), (100 * X,)), Net()).first.tensor == "the output of act (step 2)"


@pytest.mark.parametrize("other", [(X + 1e-3, 2), (X[:3], 2), (X, 3)])
def test_other_inputs_are_no_fault_of_the_port(tmp_path, other):
    net = Net(lambda net, x, scale: net.first(x) * scale)
    found = nk.compare(recorded(net, tmp_path / "a", (X, 2)), net, other)
    assert found.verdict == "inconclusive" and "other inputs" in found.cause and not found.points
    found = nk.compare(tmp_path / "a", recorded(net, tmp_path / "b", other), bitwise=True)
    assert found.verdict == "inconclusive" and "other inputs" in found.cause


def test_a_recording_that_is_cut_anywhere_is_no_pass(tmp_path):
    index = recorded(Net(), tmp_path, (X,)) / "recording.jsonl"
    whole = index.read_bytes()
    for size in range(0, len(whole), 61):
        index.write_bytes(whole[:size])
        for args in ((X,), ()):
            try:
                found = nk.compare(tmp_path, Net(), args)
            except nk.BadInput as error:
                assert "cut short" in str(error)
            else:
                assert found.verdict == "inconclusive" and "cut short" in found.cause


def test_a_fault_before_a_crash_is_still_found(tmp_path):
    with pytest.raises(ZeroDivisionError):
        recorded(Net(act=nn.GELU(), last=Lambda(lambda x: 1 / 0)), tmp_path, (X,))
    found = nk.compare(tmp_path, Net(), X)
    assert found.first.module == "act" and "cut short" in str(found)


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_tensor_is_no_pass_and_no_fault(tmp_path, spoil):
    for path in recorded(Net(), tmp_path, (X,)).glob("tensors/*"):
        path.write_bytes(spoil(data := path.read_bytes()))
        found = nk.compare(tmp_path, Net(), X)
        assert found.verdict == "inconclusive" and "damaged" in found.cause
        path.write_bytes(data)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "format version 2"),
        (lambda text: text.replace('["float32", "', '["float32", "../'), "no recording"),
        (lambda text: '{"loss": 1}\n', "no recording"),
        (lambda text: "[]\n", "no recording"),
    ],
)
def test_a_foreign_recording_is_bad_input(tmp_path, edit, words):
    index = recorded(Net(), tmp_path, (X,)) / "recording.jsonl"
    index.write_text(edit(index.read_text()))
    with pytest.raises(nk.BadInput, match=words):
        nk.compare(tmp_path, Net(), X)


def test_what_is_no_recording_is_neither_read_nor_replaced(tmp_path):
    with pytest.raises(nk.BadInput, match="holds no recording"):
        nk.compare(tmp_path, Net(), X)
    (tmp_path / "recording.jsonl").write_text("mine")
    with pytest.raises(nk.BadInput, match="did not write"):
        recorded(Net(), tmp_path)
    assert nk.compare(recorded(Net(), tmp_path / "empty"), Net(), X).verdict == "inconclusive"
    with pytest.raises(nk.BadInput, match="cannot run again in float16"):
        nk.compare(recorded(Net(), tmp_path / "a", (X,)), Net(), X, dtype="float16")


def test_a_device_that_shortens_operands_is_held_to_that(tmp_path):
    port = Net()
    short = lambda x: keep_bits(x.double(), 10).float()  # noqa: E731
    port.first.forward = lambda x: nn.functional.linear(short(x), short(port.first.weight), port.first.bias)
    index = recorded(port, tmp_path, (X,)) / "recording.jsonl"
    assert nk.compare(tmp_path, Net()).first.module == "first"
    index.write_text(index.read_text().replace('"hf32": []', '"hf32": ["matmul"]'))
    assert nk.compare(tmp_path, Net()).passed


@pytest.mark.slow
def test_decode_steps_are_joined_and_compared_with_one_call_of_the_reference(tmp_path):
    assert nk.compare(decoded(model(), tmp_path), model(), IDS).passed
    port = model(fault="cached keys at position 0", at=1)
    assert nk.compare(decoded(port, tmp_path), model(), IDS).first.module == "layers.1.self_attn"


def rowwise(act):
    """A model whose every element depends on one token alone, so that no batching changes a bit."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(256, 8), nn.Sequential(Lambda(act), nn.ReLU()), Lambda(torch.neg))


def test_bitwise_names_the_first_module_with_equal_inputs_and_unequal_outputs(tmp_path):
    same = recorded(rowwise(torch.abs), tmp_path / "a", (IDS,))
    assert nk.compare(same, recorded(rowwise(torch.abs), tmp_path / "b", (IDS,)), bitwise=True).passed
    found = nk.compare(same, rowwise(lambda x: x.abs().nextafter(x.new_tensor(9))), bitwise=True)
    assert [point.module for point in found.failures] == ["1.0"] and found.points[-1].verdict == "inconclusive"


@pytest.mark.parametrize("calls", [[(IDS[1:],)], [(IDS[:, :4],), (IDS[:, 4:5],), (IDS[:, 5:],)]], ids=["row", "decode"])
@pytest.mark.parametrize("order", [1, -1])
def test_bitwise_aligns_a_row_with_its_batch_and_steps_with_a_prefill(tmp_path, calls, order):
    for act, culprit in ((torch.abs, None), (lambda x: x.abs() * (1 + 1e-6 * (x.numel() < 96)), "1.0")):
        sides = recorded(rowwise(act), tmp_path / "whole", (IDS,)), recorded(rowwise(act), tmp_path / "part", *calls)
        found = nk.compare(*sides[::order], bitwise=True)
        assert (found.passed, found.first and found.first.module) == (not culprit, culprit) and len(found.points) > 7


def dumped(net, folder, *, root):
    """Write a forward and a backward pass as msprobe does at its level L0."""
    data = {}
    (folder / "dump_tensor_data").mkdir(parents=True)

    def saved(x):
        torch.save(x.detach(), folder / "dump_tensor_data" / (name := f"{len(list(folder.rglob('*.pt')))}.pt"))
        return {"type": "torch.Tensor", "dtype": str(x.dtype), "shape": list(x.shape), "data_name": name}

    for name, module in list(net.named_modules())[not root :]:
        key = ".".join(filter(None, ["Module", name, type(module).__name__]))

        def forward(module, args, y, key=key):
            weights = {name: saved(x) for name, x in module.named_parameters(recurse=False)}
            entry = {"input_args": [saved(*args)], "input_kwargs": {}, "output": [saved(y)], "parameters": weights}
            data[f"{key}.forward.0"] = entry

        def backward(module, leaving, arriving, key=key):
            data[f"{key}.backward.0"] = {"input": [saved(*arriving)], "output": [saved(*leaving)]}

        module.register_forward_hook(forward)
        module.register_full_backward_hook(backward)
    square(net(X.clone().requires_grad_())).backward()
    (folder / "dump.json").write_text(json.dumps({"task": "tensor", "level": "L0", "data": data}))
    return folder.parents[1]


@pytest.mark.parametrize("root", [True, False])
def test_a_module_level_dump_of_msprobe_is_read(tmp_path, root):
    found = nk.compare(dumped(Net(), tmp_path / "a/step0/rank0", root=root), Net(), () if root else X, metric=square)
    assert found.passed and any(point.is_gradient for point in found.points) and bool(found.notes) != root
    port = Net()
    port.last.weight.data *= 1.001
    found = nk.compare(dumped(port, tmp_path / "b/step0/rank0", root=root), Net(), X)
    assert (found.first.module, found.first.weights) == ("last", "differ")
    assert "other inputs" in nk.compare(tmp_path / "b", Net(), X + 1).cause


@pytest.mark.slow
def test_the_command_writes_a_run_folder_with_the_plot_and_the_tree(project, cli):
    (project / "nets.py").write_text("from test_compare import Net, X\ndef both(): return Net(), (X,)\n")
    recorded(Net(act=nn.GELU()), "port", (X,))
    status, printed = cli("compare", "port", "--reference", "nets:Net", "--out", "gap")
    page = (project / "gap/report.html").read_text()
    assert status == 1 and "first differ in act" in printed and 'id="model"' in page and "data:image/png" in page
    assert nk.load_results("gap").query("verdict == 'fail'").module.tolist() == ["act"]
    assert 'failures="1"' in (project / "gap/junit.xml").read_text()
    assert cli("compare", "nets:Net", "--reference", "nets:both", "--metric", "test_compare:square")[0] == 0
    assert cli("compare", "port", "--reference", "port", "--bitwise", "--out", "gap")[0] == 0
    assert cli("compare", "nowhere", "--reference", "nets:Net")[0] == 2
