"""The `npu-kit` command."""
