# The 37 cases of five unit tests of Huawei's torch_npu (BSD-3-Clause), with their shapes, ranges and formats.
# `prec` and `prec16` are what those tests give assertRtolEqual: they set that rule's column, and not our verdict.
# precision.yml covers what these cases cannot see.
defaults:
  backward: false

grids:
  # test_relu.py: 9 cases
  - op: relu
    dtype: [float32, float16]
    shape: &relu_shapes [[1000, 1280], [32, 3, 3], [1024, 464, 7, 7]]
    values: {x: "uniform(0, 100)", grad: "constant(1)"}
    backward: true
  - op: relu
    dtype: float16
    shape: *relu_shapes
    values: uniform(0, 100)
    form: inplace

  # test_gelu.py: 6 cases, all as gelu(x, out=x). The test widens its float16 inputs first; here they stay float16.
  - {op: gelu, form: aliased, dtype: float32, shape: [4, 3], values: ["uniform(0, 100)", "uniform(0, 1000)"]}
  - {op: gelu, form: aliased, dtype: float16, shape: [5, 3], values: ["uniform(0, 100)", "uniform(0, 1000)"]}
  - {op: gelu, form: aliased, dtype: float16, shape: [3, 3], values: "uniform(0, 1000)"}
  - {op: gelu, form: aliased, dtype: float32, shape: [3], values: "cycle(-1, 0, 1)", prec: 1.0e-3}

  # test_glu.py: 16 cases
  - &glu {op: glu, prec: 2.0e-4, prec16: 2.0e-3, dtype: float32, shape: [4, 8], dim: -1, values: "uniform(100, 200)"}
  - {<<: *glu, dtype: float32, shape: [4, 6, 8], dim: -2, values: "uniform(100, 200)"}
  - {<<: *glu, dtype: float32, shape: [44, 6, 8, 4], dim: 3, values: "uniform(0, 1)"}
  - {<<: *glu, dtype: float32, shape: [4, 5, 6], dim: 2, values: "uniform(0, 1)"}
  - {<<: *glu, dtype: float32, shape: [4, 4, 2, 2, 6, 4], dim: 2, values: "uniform(0, 1)"}
  - {<<: *glu, dtype: float32, shape: [4, 2, 1, 5, 8, 10], dim: 0, values: "uniform(0, 1)"}
  - {<<: *glu, dtype: float32, shape: [4, 2, 1, 5, 8, 1, 2, 3], dim: 0, values: "uniform(0, 1)"}
  - {<<: *glu, dtype: float32, shape: [8, 10, 1, 5, 2, 10], dim: 0, values: "uniform(0, 1)"}
  - {<<: *glu, dtype: float16, shape: [12000, 10], dim: 0, values: "uniform(0, 1)"}
  - {<<: *glu, dtype: float16, shape: [6000, 20, 10], dim: 0, values: "uniform(0, 1)"}
  - {<<: *glu, dtype: float16, shape: [4, 6], dim: -1, values: "uniform(100, 200)"}
  - {<<: *glu, dtype: float16, shape: [2, 2, 3], dim: 1, values: "uniform(100, 200)"}
  - {<<: *glu, dtype: float16, shape: [4, 6, 8, 10], dim: 3, values: "uniform(0, 1)"}
  - {<<: *glu, dtype: float16, shape: [4, 5, 6], dim: 2, values: "uniform(0, 1)"}
  - {<<: *glu, dtype: float16, shape: [22, 3, 35, 34, 10, 2], dim: 0, values: "uniform(1, 10)"}
  - {<<: *glu, dtype: float16, shape: [42, 33, 32, 32, 36, 22], dim: -3, values: "uniform(1, 10)"}  # 1.12 billion

  # test_lstm_cell.py: 1 case. The input and the states are FRACTAL_NZ (29), the weights and biases ND (2).
  - op: lstm_cell
    dtype: float16
    shape: [3, 8]
    hidden_size: 7
    values: {all: "uniform(-1, 1)"}
    format: {data: 29, state: 29, weight: 2, bias: 2}

  # test_gru.py: 5 cases, with the weights as torch.nn.GRU starts them
  - &gru {op: gru, dtype: float16, values: "uniform(0, 1)", shape: [1, 3, 2], hidden_size: 2}
  - {<<: *gru, shape: [2, 1, 1], hidden_size: 2, bias: false, batch_first: true}
  - {<<: *gru, shape: [1, 3, 1], hidden_size: 2, num_layers: 2}
  - {<<: *gru, shape: [1, 1, 2], hidden_size: 3, bias: false}
  - {<<: *gru, shape: [1, 1, 1], hidden_size: 1, num_layers: 3, batch_first: true}
