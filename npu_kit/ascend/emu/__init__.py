"""Plain functions on CPU tensors that follow what Ascend documents. They are no evidence about hardware."""
