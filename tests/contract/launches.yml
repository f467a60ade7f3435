# What each kernel must reach in CANN, in every dtype that it takes. `aclnn` is left off the entry points' names.
# An entry point lists the arguments that carry meaning, by position: integers and tensors count together, and reals
# apart, as r0, r1. A tensor is its shape, or for a small mask its bits. Unless the kernel `widens`, the first entry
# point's first tensor has the case's dtype. Those of `backward` must not be reached without a backward pass.
- {op: relu, forward: {Relu: }, backward: {ThresholdBackward: {2: 0}}}
- {op: relu, form: inplace, forward: {InplaceRelu: }, backward: {ThresholdBackward: }}
- {op: gelu, forward: {Gelu: }, backward: {GeluBackward: }}
- {op: gelu, variant: fused, forward: {GeluV2: {1: 0}}, backward: {GeluBackwardV2: {2: none}}}
- {op: gelu, variant: fused, approximate: tanh, forward: {GeluV2: {1: 1}}, backward: {GeluBackwardV2: {2: tanh}}}
- {op: silu, forward: {Silu: }, backward: {SiluBackward: }}
- {op: silu, variant: fused, lacks: bfloat16, forward: {Swish: }, backward: {SwishGrad: }}
- {op: fast_gelu, widens: true, forward: {Muls: {1: 1.702}, Sigmoid: }, backward: {SigmoidBackward: }}
- {op: fast_gelu, variant: fused, forward: {FastGelu: }, backward: {FastGeluBackward: }}
- {op: mish, forward: {Mish: }, backward: {MishBackward: }}
- {op: mish, variant: fused, lacks: bfloat16, forward: {Mish: }, backward: {MishGrad: }}
- {op: softplus, forward: {Softplus: {1: 1, 2: 20}}, backward: {SoftplusBackward: {2: 1, 3: 20}}}
- {op: sigmoid, forward: {Sigmoid: }, backward: {SigmoidBackward: }}
- {op: tanh, forward: {Tanh: }, backward: {TanhBackward: }}
- {op: exp, forward: {Exp: }, backward: {Mul: }}
- {op: log, forward: {Log: }, backward: {Div: }}
- {op: glu, dim: 0, forward: {Glu: {1: 0}}, backward: {GluBackward: {2: 0}}}
- {op: swiglu, forward: {Silu: , Mul: }, backward: {SiluBackward: }}
- {op: swiglu, variant: fused, dim: 0, forward: {SwiGlu: {1: 0}}, backward: {SwiGluGrad: {2: 0}}}
- {op: geglu, forward: {Gelu: , Mul: }, backward: {GeluBackward: }}
- {op: geglu, variant: fused, forward: {GeGluV3: {1: -1, 2: 1, 3: 0}}, backward: {GeGluV3Backward: {3: -1, 4: 1, 5: 0}}}
- {op: geglu, variant: fused, dim: 0, approximate: none, forward: {GeGluV3: {1: 0, 2: 0}}, backward: {GeGluV3Backward: {3: 0, 4: 0}}}
- {op: lstm_cell, variant: fused, lacks: bfloat16, forward: {DynamicRNNV2: }, backward: {DynamicRNNV2Grad: }}
- {op: lstm_cell, variant: torch, lacks: bfloat16, forward: {DynamicRNNV2: }, backward: {DynamicRNNV2Grad: }}
- {op: gru, only: [float16, float32], forward: {GRU: }, backward: {GRUBackward: }}
- {op: gru, only: [bfloat16], forward: {DynamicGRUV2: }, backward: {DynamicGRUV2Grad: }}
- {op: lstm, lacks: bfloat16, forward: {LSTM: }, backward: {LstmBackward: }}
- {op: softmax, dim: 0, forward: {Softmax: {1: 0}}, backward: {SoftmaxBackward: {2: 0}}}
- {op: log_softmax, dim: 0, forward: {LogSoftmax: {1: 0}}, backward: {LogSoftmaxBackward: {2: 0}}}
- {op: sum, dim: 0, forward: {ReduceSum: {1: [0], 2: 0}}, backward: {}}
- {op: mean, dim: 0, forward: {Mean: {1: [0], 2: 0}}, backward: {Divs: {1: 64}}}
- op: cross_entropy
  reduction: sum
  forward: {LogSoftmax: {1: 1}, NLLLoss: {3: 2, 4: -100}}
  backward: {NLLLossBackward: {4: 2, 5: -100}, LogSoftmaxBackward: {2: 1}}
- {op: layer_norm, eps: 0.25, forward: {LayerNorm: {1: [257], r0: 0.25}}, backward: {LayerNormBackward: {2: [257]}}}
- {op: rms_norm, eps: 0.25, widens: true, forward: {Rsqrt: , Mean: {1: [1]}, InplaceAdds: {1: 0.25}}, backward: {ReduceSum: }}
- {op: rms_norm, variant: fused, eps: 0.25, forward: {RmsNorm: {1: [257], r0: 0.25}}, backward: {RmsNormGrad: }}
- {op: add_rms_norm, forward: {Add: , Rsqrt: }, backward: {ReduceSum: }}
- {op: add_rms_norm, variant: fused, eps: 0.25, forward: {AddRmsNorm: {2: [257], r0: 0.25}}}
- {op: dynamic_quant, widens: true, forward: {Amax: {1: [-1]}, Round: }}
- {op: dynamic_quant, variant: fused, lacks: float32, forward: {DynamicQuantV2: {3: 2, 5: [64]}}}
- {op: linear, forward: {Addmm: {2: [257, 48], 6: 0}}, backward: {Mm: {3: 0}}}
- {op: linear, variant: fused, lacks: bfloat16, forward: {Addmm: {2: [257, 48], 6: 0}}, backward: {Mm: {3: 0}}}
- {op: matmul, forward: {Matmul: {3: 0}}, backward: {}}
- op: conv2d
  stride: 2
  padding: 1
  dilation: 3
  groups: 6
  forward: {Convolution: {3: [2, 2], 4: [1, 1], 5: [3, 3], 8: 6, 10: 3}}
  backward: {ConvolutionBackward: {4: [2, 2], 5: [1, 1], 6: [3, 3], 9: 6, 11: 3}}
- op: attention
  forward: {FlashAttentionScore: {6: 0, 10: 4, 11: BNSD, r0: 0.176776695, r1: 1}}
  backward: {FlashAttentionScoreGrad: {15: 4, 16: BNSD, r0: 0.176776695, r1: 1}}
- op: attention
  variant: fused
  shape: [1, 2, 3, 16]
  is_causal: true
  forward: {FlashAttentionScore: {6: "011001000", 10: 2, 11: BNSD, 12: 0, 13: 0, r0: 0.25, r1: 1}}
  backward: {FlashAttentionScoreGrad: {7: "011001000", 15: 2, 16: BNSD, r0: 0.25}}
- op: attention
  variant: fused
  mask: empty_rows
  scale: 0.5
  forward: {FlashAttentionScore: {12: 2, r0: 0.5}}
  backward: {FlashAttentionScoreGrad: {17: 2, r0: 0.5}}
- {op: rotary, forward: {Mul: , Neg: }, backward: {ReduceSum: }}
- {op: rotary, variant: fused, forward: {RotaryPositionEmbeddingV2: {1: [1, 1, 37, 32], 3: 0}}, backward: {RotaryPositionEmbeddingGrad: {4: 0}}}
- {op: rotary, variant: fused, mode: interleave, forward: {RotaryPositionEmbeddingV2: {3: 1}}, backward: {RotaryPositionEmbeddingGrad: {4: 1}}}
- {op: quant_matmul, widens: true, falls_back: "aten::_int_mm", forward: {Mul: }}
- {op: quant_matmul, variant: fused, lacks: float32, widens: true, forward: {QuantMatmulV5: {1: [256, 48], 2: [32], 3: [48], 8: [48], 9: 0, 10: 0}}}
- {op: weight_quant_matmul, widens: true, forward: {Matmul: }}
- {op: weight_quant_matmul, variant: fused, lacks: float32, group_size: 64, forward: {WeightQuantBatchMatmulV2: {1: [256, 48], 2: [4, 48], 7: 64}}}
- {op: mx_quant, widens: true, falls_back: "aten::frexp.Tensor_out", forward: {Amax: }}
- {op: mx_quant, variant: fused, chip: "950", forward: {DynamicMxQuantV3: {1: -1, 2: rint, 3: 36, 4: 32}}}
- {op: group_quant, widens: true, forward: {Amax: , Round: }}
- {op: group_quant, variant: fused, lacks: float32, forward: {DynamicQuantV2: {0: [96, 128], 3: 2}}}
- {op: dequant_swiglu_quant, widens: true, forward: {Sigmoid: , Round: }}
- {op: dequant_swiglu_quant, variant: fused, widens: true, forward: {DequantSwigluQuantV2: {1: [1, 512], 2: [32, 1], 7: 1, 8: dynamic}}}
- {op: dequant_swiglu_quant, variant: fused, widens: true, activate_left: false, forward: {DequantSwigluQuantV2: {7: 0}}}
- {op: moe_gating, k: 3, widens: true, forward: {TopkV2: {1: 3}}, backward: {ScatterAdd: }}
- {op: moe_gating, variant: fused, k: 3, scores: sigmoid, forward: {MoeGatingTopK: {2: 3, 7: 1}}, backward: {MoeGatingTopKBackward: {4: 1}}}
- {op: moe_gating, variant: fused, renormalise: false, backward_too: false, forward: {MoeGatingTopK: {7: 0}}}
- {op: moe_permute, widens: true, forward: {Index: , Sort: }, backward: {IndexPutImpl: }}
- {op: moe_permute, variant: fused, forward: {MoeInitRoutingV3: {6: 8, 7: 0, 8: 1, 9: 1, 11: [0, 8], 12: 0}}}
- {op: moe_unpermute, widens: true, forward: {Index: , ReduceSum: }, backward: {IndexPutImpl: }}
- {op: moe_unpermute, variant: fused, lacks: [float16, float32], forward: {MoeTokenUnpermute: {3: 0}}, backward: {MoeTokenUnpermuteGrad: }}
- {op: grouped_matmul, widens: true, forward: {Matmul: {3: 0}}, backward: {Stack: }}
- {op: grouped_matmul, variant: fused, forward: {GroupedMatmulV5: {8: [8], 12: 2, 13: 0, 14: 1}}}
- {op: grouped_matmul, variant: fused, groups_are: ends, forward: {GroupedMatmulV5: {14: 0}}}
- {op: paged_attention, widens: true, forward: {Matmul: , Index: , Exp: }}
- op: paged_attention
  variant: fused
  lacks: float32
  forward: {FusedInferAttentionScoreV3: {6: [70, 16, 1, 38], 14: [4, 5], 27: 4, 30: BNSD, 31: 4, 34: 16, r0: 0.176776695}}
- {op: varlen_attention, widens: true, forward: {Matmul: , Exp: }, backward: {InplaceZero: }}
- op: varlen_attention
  variant: fused
  forward: {FlashAttentionVarLenScore: {6: [2048, 2048], 8: [25, 58, 70], 9: [25, 58, 70], 13: TND, 15: 3, r0: 0.176776695}}
  backward: {FlashAttentionUnpaddingScoreGrad: {13: [25, 58, 70], 18: TND, 20: 3}}
- op: varlen_attention
  variant: fused
  window: 8
  forward: {FlashAttentionVarLenScore: {10: 7, 11: 0, 15: 4}}
  backward: {FlashAttentionUnpaddingScoreGrad: {15: 7, 16: 0, 20: 4}}
- {op: adamw, widens: true, forward: {Sqrt: }}
- {op: adamw, variant: fused, forward: {ApplyAdamW: }}
