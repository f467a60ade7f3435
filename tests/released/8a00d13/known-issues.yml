- name: our-tanh-form
  device: cpu
  op: gelu
  when: {kernel: "npu_kit.zoo.gelu:always_tanh", shape: "[4, 17]"}
  behaves: {options: {approximate: tanh}}
  summary: Our gelu uses the tanh form
  source: its manual
  remedy: none
