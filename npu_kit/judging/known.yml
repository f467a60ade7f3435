# Deviations that a vendor documents for a device. docs/known.md describes the format, and how to add your own.
- &gelu
  name: ascend-gelu-is-tanh
  device: [npu, emu]
  op: [gelu, geglu]
  when: &tanh {family: [910a, 310p, 310b, a2, a3], variant: torch, approximate: none, compatible_impl: [false, none]}
  behaves: {options: {approximate: tanh}}
  summary: Before the 950, Ascend's F.gelu computes the tanh approximation whatever `approximate` says
  source: op-plugin's manual for torch_npu.npu_gelu, and CANN's aclnnGelu.md
  remedy: >-
    call torch_npu.npu_gelu(x, approximate="none"), or set TORCH_NPU_USE_COMPATIBLE_IMPL=1 before importing torch
    (torch_npu 26.0.0 and later)
- <<: *gelu
  when: {<<: *tanh, compatible_impl: true, compatible_impl_from_start: [false, none]}
  remedy: >-
    set TORCH_NPU_USE_COMPATIBLE_IMPL=1 before importing torch: the switch is on now, but counts only as it stood at
    the first call of gelu
- <<: *gelu
  when: &compatible {<<: *tanh, compatible_impl: true, compatible_impl_from_start: true, jit_compile: true}
  remedy: &aclop >-
    turn jit_compile off and keep the input in a plain format, since the older kernels ignore
    TORCH_NPU_USE_COMPATIBLE_IMPL; or call torch_npu.npu_gelu(x, approximate="none")
- {<<: *gelu, when: {<<: *compatible, jit_compile: false, blocked: true}, remedy: *aclop}

- &saturates
  name: ascend-saturates
  device: [npu, emu]
  dtype: [float16, bfloat16]
  when: {inf_nan_mode: false}
  behaves: {saturates: true}
  summary: In saturation mode an overflow gives the largest finite value, and NaN gives 0
  source: torch_npu's manual for INF_NAN_MODE_ENABLE
  remedy: >-
    keep values in range, and test for overflow with torch_npu's overflow flag rather than for Inf; on an A2 or A3,
    unset INF_NAN_MODE_FORCE_DISABLE
# On the A2 and A3, float32 gives Inf and NaN even in that mode.
- {<<: *saturates, dtype: float32, when: {inf_nan_mode: false, family: [910a, 310p, 310b]}}

- &operands
  name: ascend-float16-operands
  device: [npu, emu]
  op: [linear, matmul, grouped_matmul]
  dtype: float32
  when: {float16_operands: true}
  behaves: {operands: float16}
  summary: &float16 The matrix unit multiplies float32 tensors as float16, as a 910A or 310P always does
  source: &float16_source CANN's aclnnMm.md (cubeMathType), and the Ascend C manual for Mmad
  remedy: &float16_remedy >-
    scale operands into float16's range and expect its precision, or use an A2 or later with
    torch.npu.matmul.cube_math_type and ACL_PRECISION_MODE left unset
- {<<: *operands, op: conv2d, when: {conv.float16_operands: true}}
# Calls that were saved before convolutions had a switch of their own.
- {<<: *operands, op: conv2d, when: {conv.float16_operands: none, float16_operands: true, family: [910a, 310p]}}

# Here operands are themselves computed, so one near a tie may round either way: the budget for reduced operands applies.
- name: ascend-float16-operands-chained
  device: [npu, emu]
  op: [attention, varlen_attention, paged_attention, lstm_cell, gru, lstm]
  dtype: float32
  when: {float16_operands: true}
  behaves: {operands: float16, hf32: true}
  summary: *float16
  source: *float16_source
  remedy: *float16_remedy
