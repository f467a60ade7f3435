"""The helpers that torch_npu's own tests import."""
