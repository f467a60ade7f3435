# Where torch's own kernels keep fewer bits than the op requires, by design. docs/ops.md has a case for each.
- &loss
  name: torch-cpu-loss-sums
  device: cpu
  op: cross_entropy
  dtype: float16
  tensors: loss
  when: {reduction: [mean, sum]}
  behaves: {every_step: true, rel: 0.004}  # four ulps, for a cascade of partial sums
  summary: torch's CPU cross_entropy adds up the losses in the 16-bit dtype, and rounds log_softmax's sum to it
  source: torch's aten/src/ATen/native/LossNLL.cpp, and the case in npu_kit's docs/ops.md
  remedy: convert the logits to float32
- {<<: *loss, dtype: bfloat16, behaves: {every_step: true, rel: 0.032}}

- name: torch-cpu-softmax-rounds
  device: cpu
  op: [softmax, log_softmax, cross_entropy]
  dtype: [float16, bfloat16]
  behaves: {every_step: true}
  summary: >-
    torch's CPU kernels round log_softmax's sum and its logarithm to the 16-bit dtype, and softmax's exponentials
    in the tail of an inner axis
  source: torch's aten/src/ATen/native/cpu/LogSoftmaxKernelImpl.h, and the cases in npu_kit's docs/ops.md
  remedy: convert the input to float32, or pass dtype=torch.float32

- &layer_norm
  name: torch-cpu-layer-norm-sums
  device: cpu
  op: layer_norm
  dtype: float16
  tensors: [grad weight, grad bias]
  behaves: {row_accumulator: float16}
  summary: torch's CPU layer_norm sums the gradients of weight and bias over the rows in the 16-bit dtype
  source: torch's aten/src/ATen/native/cpu/layer_norm_kernel.cpp
  remedy: keep weight and bias in float32
- {<<: *layer_norm, dtype: bfloat16, behaves: {row_accumulator: bfloat16}}

- &linear
  name: torch-linear-adds-bias-late
  device: cpu
  op: linear
  dtype: [float16, bfloat16]
  tensors: y
  behaves: {require: stepwise}
  summary: Unless x is a matrix or is contiguous, torch's linear rounds the product and then adds the bias
  source: torch's aten/src/ATen/native/Linear.cpp
  remedy: pass x.contiguous()
- {<<: *linear, device: [npu, cuda, xpu, mps], when: {variant: torch, strided: true}}

- &conv2d
  name: torch-cpu-conv2d-sums
  device: cpu
  op: conv2d
  dtype: float16
  tensors: [grad x, grad weight, grad bias]
  behaves: {accumulator: float16}
  summary: >-
    Where oneDNN lacks the dtype, torch's CPU conv2d sums its gradients over the filter's taps and over the batch in
    the 16-bit dtype
  source: torch's aten/src/ATen/native/NaiveDilatedConvolution.cpp, and the case in npu_kit's docs/ops.md
  remedy: train in float32 on the CPU
- {<<: *conv2d, dtype: bfloat16, behaves: {accumulator: bfloat16}}

- &attention
  name: torch-cpu-attention-sums
  device: cpu
  op: attention
  dtype: float16
  tensors: [grad q, grad k, grad v]
  behaves: {accumulator: float16}
  summary: torch's CPU flash attention sums its gradients over blocks of tokens in the 16-bit dtype
  source: torch's aten/src/ATen/native/cpu/FlashAttentionKernel.cpp
  remedy: use float32 for long sequences, or choose SDPBackend.MATH with torch.nn.attention.sdpa_kernel
- {<<: *attention, dtype: bfloat16, behaves: {accumulator: bfloat16}}
