"""Operator tests as a torch_npu user writes them, with no import of npu_kit. test_emulate.py runs this script."""

import copy

import numpy as np
import torch
import torch_npu
from torch.nn import functional
from torch_npu.testing.common_utils import create_common_tensor
from torch_npu.testing.testcase import TestCase, run_tests

FORMATS = (-1, 0, 2, 3, 4, 29)


class TestOperators(TestCase):
    def compare(self, on_npu, on_cpu, dtypes=(np.float32, np.float16)):
        """Compare results and gradients in each storage format. The CPU computes in float32."""
        for dtype in dtypes:
            for storage_format in FORMATS:
                x, device_x = create_common_tensor([dtype, storage_format, (2, 17, 3, 6)], -3, 3)
                x, device_x = x.float().requires_grad_(), device_x.requires_grad_()
                want, got = on_cpu(x), on_npu(device_x)
                want.sum().backward()
                got.backward(torch.ones_like(got))
                self.assertRtolEqual(want.detach().numpy().astype(dtype), got.detach().cpu().numpy())
                self.assertRtolEqual(x.grad.numpy().astype(dtype), device_x.grad.cpu().numpy(), prec16=2e-3)

    def compare_layers(self, layer, *inputs):
        """Compare a recurrent layer in float16 with its float32 copy on the CPU."""
        on_npu = copy.deepcopy(layer).half().npu()
        got, want = on_npu(*(x.half().npu() for x in inputs)), layer.half().float()(*(x.half().float() for x in inputs))
        for y, device_y in zip(want, got, strict=True):
            self.assertRtolEqual(y.detach().half().numpy(), device_y.detach().cpu().numpy())

    def test_relu(self):
        torch_npu.npu.config.allow_internal_format = True
        self.compare(torch.relu, torch.relu)
        self.compare(lambda x: x.clone().relu_(), torch.relu)

    def test_glu(self):
        self.compare(functional.glu, functional.glu)

    def test_gelu_is_the_tanh_form(self):
        self.compare(functional.gelu, lambda x: functional.gelu(x, approximate="tanh"))

    def test_gelu_is_not_the_erf_form(self):
        """This one must fail."""
        self.compare(functional.gelu, functional.gelu, [np.float32])

    def test_gru(self):
        self.compare_layers(torch.nn.GRU(6, 8, num_layers=2, bidirectional=True), torch.randn(5, 3, 6))

    def test_lstm_cell(self):
        self.compare_layers(torch.nn.LSTMCell(6, 8), torch.randn(3, 6))


if __name__ == "__main__":
    run_tests()
