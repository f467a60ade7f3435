# Deviations that a vendor documents for a device. docs/audit.md describes the format, and how to add your own.
- name: ascend-gelu-is-tanh
  device: [npu, emu]
  op: [gelu, geglu]
  when: {family: [910a, 310p, 310b, a2, a3], variant: torch, approximate: none}
  behaves: {options: {approximate: tanh}}
  summary: Before the 950, Ascend's F.gelu computes the tanh approximation whatever `approximate` says
  source: op-plugin's manual for torch_npu.npu_gelu, and CANN's aclnnGelu.md
  remedy: >-
    call torch_npu.npu_gelu(x, approximate="none"), or set TORCH_NPU_USE_COMPATIBLE_IMPL=1 before importing torch
    (torch_npu 26.0.0 and later)
