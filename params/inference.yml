# Serving and training a quantised mixture of experts, at the sizes of Qwen3-30B-A3B: width 2048, 128 experts of width
# 768 with 8 for each token, and 32 query heads and 4 key heads of 128. Token counts are small, so that a CPU can judge it.
#
# `variant: fused` is Ascend's fused kernel. A device without one calls the case unsupported, as an A2 does for mx_quant.
defaults:
  dtype: [bfloat16, float16]

grids:
  # Projections: a scale for each token and channel, and float8 with a scale for each 128 columns
  - {op: quant_matmul, shape: [16, 2048], out_features: 4096, absent: bias, variant: [torch, fused]}
  - {op: quant_matmul, shape: [16, 2048], out_features: 512, element: e4m3, group_size: 128, absent: bias}
  - {op: weight_quant_matmul, shape: [16, 2048], out_features: 4096, group_size: 128, variant: [torch, fused]}
  - {op: weight_quant_matmul, shape: [1, 4096], out_features: 2048, group_size: 128, element: int4, offsets: drawn}

  # Quantisers, on activations with a few outliers
  - op: mx_quant
    shape: [128, 2048]
    values: normal(0, 1) with (300, -300)
    element: [e4m3, e2m1]
    variant: [torch, fused]
  - {op: group_quant, shape: [128, 2048], values: "normal(0, 1) with (300, -300)", element: [int8, int4, e4m3]}
  - {op: dequant_swiglu_quant, shape: [256, 1536], variant: [torch, fused]}

  # Routing, and the experts that one card of eight holds
  - {op: moe_gating, shape: [512, 128], k: 8, absent: bias}
  - {op: moe_gating, shape: [512, 256], k: 8, scores: sigmoid, variant: [torch, fused]}
  - {op: moe_permute, shape: [64, 2048], num_experts: 128, k: 8, variant: [torch, fused]}
  - {op: grouped_matmul, shape: [64, 2048], num_experts: 16, out_features: 1536, backward: false, variant: [torch, fused]}
  - {op: moe_unpermute, shape: [512, 2048], k: 8, variant: [torch, fused]}

  # Decoding from a cache whose unused slots hold NaN; packed prompts, with and without a sliding window
  - op: paged_attention
    shape: [4, 32, 128]
    kv_heads: 4
    block_size: 128
    max_len: 2000
    unused_values: constant(nan)
    variant: [torch, fused]
  - {op: varlen_attention, shape: [384, 32, 128], kv_heads: 4, sequences: 6, window: [null, 128], variant: [torch, fused]}

  # One expert's weight, at the first step and much later. The state is float32, as it is in training
  - {op: adamw, dtype: float32, shape: [1536, 2048], step: [1, 10000], variant: [torch, fused]}
