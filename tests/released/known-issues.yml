- name: our-gelu-is-tanh
  device: cpu
  op: gelu
  dtype: float16
  when: {kernel: any}
  behaves: {options: {approximate: tanh}}
  summary: Our gelu is the tanh form
  source: the kernel's manual
  remedy: ask for the erf form
- {name: unstated, device: cpu, op: gelu, dtype: float32, when: {kernel: any}, summary: it deviates, source: a ticket, remedy: no}
