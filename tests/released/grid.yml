defaults: {seed: 3, device: cpu}
grids:
  - {op: gelu, dtype: [fp16, float32], shape: 8x66, kernel: "npu_kit.zoo.gelu:always_tanh"}
  - {op: relu, shape: [4, 8], layout: transposed, backward: true}
  - {op: sum, dtype: bf16, shape: 4x300, kernel: "npu_kit.zoo.sums:narrow_accumulator", backward: false}
