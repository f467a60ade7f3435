# One layer of a 7B language model, at the sizes of Mistral 7B v0.3: width 4096, feed-forward 14336, 32 query heads and
# 8 key heads of 128, vocabulary 32768. Token counts are small, so that a CPU can judge it all; raise them as you like.
#
# `variant: fused` is Ascend's fused kernel, such as npu_rms_norm. A device without one calls the case unsupported.
#   npu-kit run llm --select variant=fused
#   npu-kit run llm --exclude variant=fused
defaults:
  dtype: [bfloat16, float16]

grids:
  # Norms, also on a residual stream with a few huge activations
  - op: [rms_norm, add_rms_norm]
    shape: [1, 128, 4096]
    eps: 1.0e-5
    values: ["normal(0, 1)", "normal(0, 1) with (2000, -2000)"]
    variant: [torch, fused]
  - {op: layer_norm, shape: [1, 128, 4096]}

  # Attention: a prompt, a padded batch, and one new token against a long cache
  - {op: rotary, shape: [1, 32, 128, 128], mode: [half, interleave], variant: [torch, fused]}
  - {op: attention, shape: [1, 32, 256, 128], kv_heads: 8, is_causal: true, variant: [torch, fused]}
  - {op: attention, shape: [2, 32, 64, 128], kv_heads: 8, mask: left_padding, variant: [torch, fused]}
  - {op: attention, shape: [1, 32, 1, 128], kv_heads: 8, kv_len: 4096, backward: false, variant: [torch, fused]}
  - {op: matmul, shape: [1, 32, 128, 128], columns: 128}
  - {op: softmax, shape: [1, 32, 16, 4096]}

  # Projections: keys and values, then the feed-forward's way up and its way down
  - {op: linear, shape: [16, 4096], out_features: 1024, absent: bias, variant: [torch, fused]}
  - {op: linear, shape: [16, 4096], out_features: 14336, absent: bias, backward: false}
  - {op: linear, shape: [16, 14336], out_features: 4096, absent: bias, backward: false}

  # The feed-forward's activation, and those that other models use in its place
  - {op: [swiglu, geglu], shape: [1, 32, 28672], variant: [torch, fused]}
  - {op: [gelu, fast_gelu], shape: [1, 32, 14336], variant: [torch, fused]}
  - {op: [silu, sigmoid, tanh, softplus, mish], shape: [1, 32, 14336]}

  # Quantised inference: a scale for each token
  - {op: dynamic_quant, shape: [1, 128, 4096], variant: [torch, fused]}

  # The head and the loss
  - {op: [log_softmax, exp, log], shape: [16, 32768]}
  - {op: cross_entropy, shape: [64, 32768]}
  - {op: [sum, mean], shape: [128, 4096], dim: [0, -1]}

  # Not in the layer itself: the patches of a vision tower in front of it, and a recurrent head behind it
  - {op: conv2d, shape: [1, 3, 112, 112], out_channels: 1024, kernel_size: 14, stride: 14}
  - {op: lstm, shape: [8, 2, 4096], hidden_size: 64}
