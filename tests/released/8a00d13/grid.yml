grids:
  - {op: gelu, kernel: "npu_kit.zoo.gelu:always_tanh", device: cpu, shape: [4, 16], backward: false, allow: {abs: 1e-3, why: a lookup table}}
  - {op: gelu, kernel: "npu_kit.zoo.gelu:always_tanh", device: cpu, shape: [4, 17], backward: false}
  - {op: dynamic_quant, dtype: float16, device: emu, shape: [4, 32]}
  - {op: gelu, kernel: "npu_kit.zoo.gelu:always_erf", approximate: tanh, device: cpu, shape: [4, 16], backward: false}
