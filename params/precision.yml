# The founding ops again, where their founding tests cannot see. Every gradient gets a random upstream gradient.
defaults:
  dtype: [float32, float16, bfloat16]

grids:
  # relu never got a negative input, so the identity passed. Sizes are primes, or one past a tile.
  - op: relu
    shape: [33, 1025]
    values:
      - normal(0, 3)
      - magnitudes(1e-8, 6e4) with (nan, inf, -inf, 0, -0.0)
  - {op: relu, dtype: float16, shape: [17, 129], form: inplace}
  - {op: relu, dtype: float16, shape: [2, 17, 5, 7], format: [nc1hwc0, fractal_z, fractal_nz]}

  # gelu was drawn almost only where gelu(x) = x, and never ran in float16.
  - op: gelu
    approximate: [none, tanh]
    shape: [33, 1025]
    values:
      - uniform(-6, 6)  # the bend, and the tail where 1 + erf cancels
      - magnitudes(1e-6, 1e3) with (nan)  # past 10.5, a naive tanh overflows
  - {op: gelu, dtype: float16, shape: [17, 129], form: [out, aliased]}
  - {op: gelu, dtype: float16, shape: [17, 129], layout: [transposed, chunked, stepped, offset]}

  # glu's gate was saturated, or never negative.
  - {op: glu, shape: [34, 6, 258], dim: [0, -1], values: "normal(0, 3)"}
  - {op: glu, shape: [17, 1026], values: "uniform(-100, 100)"}  # exp overflows here in a naive sigmoid
  - {op: glu, dtype: float16, shape: [[1, 2], [3, 131074]]}

  # lstm_cell was compared with itself.
  - {op: lstm_cell, shape: [17, 33], hidden_size: [7, 65]}
  - {op: lstm_cell, dtype: float16, shape: [17, 33], absent: "b_ih, b_hh"}
  - {op: lstm_cell, dtype: float16, shape: [17, 33], values: {bias: "uniform(-12, 12)"}}  # saturated gates
  - {op: lstm_cell, dtype: float16, shape: [16, 1031], format: {data: 29, state: 29, weight: 2, bias: 2}}

  # gru had one time step, so nothing was carried from step to step, and it never ran in both directions.
  - {op: gru, shape: [64, 3, 17], hidden_size: 33}
  - op: gru
    dtype: [float32, float16]
    shape: [9, 5, 17]
    hidden_size: 13
    num_layers: 2
    bidirectional: true
    batch_first: [false, true]
    bias: [true, false]
