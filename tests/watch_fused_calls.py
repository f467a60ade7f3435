"""A torch_npu program for test_watch_fused.py. For each sound call, it prints the result that it should get."""

import os

import torch
import torch_npu


class Sound(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mark = torch.nn.Parameter(torch.ones(()))  # makes each one a place of its own

    def forward(self, function, *arguments, **keywords):
        return function(*arguments, **keywords)


class Drifting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.exp:  # as torch_npu does for an op without a kernel
            os.write(
                2, b"CAUTION: The operator 'aten::exp.out' is not supported and will fall back to run on the CPU\n"
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return (result[0].roll(1), result[1]) if func is torch_npu.npu_rms_norm else result


class Faulty(torch.nn.Module):
    def forward(self, x, gamma):
        return torch_npu.npu_rms_norm(x, gamma.as_subclass(Drifting))


def t(*shape, scale=1.0):
    return torch.normal(0, scale, shape).half().npu().requires_grad_()


def call(name, *arguments, seeded=(0,), **keywords):
    is_fused = isinstance(name, str)
    returned = Sound()(getattr(torch_npu, name) if is_fused else name, *arguments, **keywords)
    outputs = [(returned if isinstance(returned, tuple | list) else [returned])[index] for index in seeded]
    if outputs:
        torch.autograd.backward(outputs, [t(*y.shape).detach() for y in outputs])
    print(name.removesuffix("_") if is_fused else "torch", "pass", bool(outputs))


torch.manual_seed(0)
call("npu_gelu", t(4, 32), approximate="none")
call("npu_fast_gelu", t(4, 32))
call("npu_silu", t(4, 32))
call("npu_mish", t(4, 32))
call("npu_swiglu", t(4, 32), dim=0)
call("npu_geglu", t(4, 32))
call("npu_geglu", t(4, 32), 0, 0, True)
call("npu_rms_norm", t(4, 2, 16), t(2, 16), epsilon=0.1)
call("npu_add_rms_norm", *(x.detach() for x in (t(4, 32), t(4, 32), t(32))), seeded=())
call("npu_dynamic_quant", t(4, 32).detach(), seeded=())
call("npu_linear", t(4, 32), t(8, 32), t(8))
call("npu_rotary_mul", t(2, 2, 5, 16), t(1, 1, 5, 16), t(1, 1, 5, 16))
call("npu_rotary_mul", t(2, 2, 5, 16), t(1, 1, 5, 16), t(1, 1, 5, 16), rotary_mode="interleave")
cell = t(4, 6), t(6, 32, scale=0.3), t(8, 32, scale=0.3), t(4, 8), t(4, 8)
call("npu_lstm_cell", *cell, t(32), t(32), seeded=(0, 1, 2))
call("npu_lstm_cell", *cell, None, t(32), seeded=(1,))
gru = t(3, 4, 6), t(4, 8), t(6, 24, scale=0.3), t(8, 24, scale=0.3), t(24), t(24), torch.zeros(1).npu()
call("npu_gru", *gru, True, 1, 0.0, False, False, False)
lstm = t(3, 4, 6), t(14, 32, scale=0.3), t(32), torch.zeros(0).npu(), t(1, 4, 8), t(1, 4, 8)
call("npu_lstm", *lstm, True, 1, 0.0, False, False, False, False, False)

hidden = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
for layout, q, kv in [
    ("BNSD", (2, 4, 5, 16), (2, 2, 7, 16)),
    ("BSND", (2, 5, 4, 16), (2, 7, 2, 16)),
    ("BSH", (2, 5, 64), (2, 7, 32)),
    ("SBH", (5, 2, 64), (7, 2, 32)),
]:
    call("npu_fusion_attention", t(*q), t(*kv), t(*kv), 4, layout, scale=0.25)
qkv = t(2, 4, 5, 16), t(2, 4, 7, 16), t(2, 4, 7, 16), 4, "BNSD"
call("npu_fusion_attention", *qkv, atten_mask=hidden[:5, :7].contiguous(), scale=0.25)
for mode in (2, 3, 4):
    call("npu_fusion_attention", *qkv, atten_mask=hidden, scale=0.25, sparse_mode=mode, pre_tockens=2, next_tockens=1)
torch_npu.npu_fusion_attention(*qkv, pse=t(2, 4, 5, 7).detach())

call(torch.nn.functional.linear, t(2, 4, 32), t(8, 32), t(8))
call(torch.softmax, t(4, 32), -1)
call(torch.lstm_cell, cell[0], cell[3:], t(32, 6, scale=0.3), t(32, 8, scale=0.3), seeded=(0, 1))
torch.nn.functional.gelu(t(64, 64).float())
Faulty()(t(4, 32).detach(), t(32).detach())
torch.exp(t(4, 32).detach().as_subclass(Drifting))
