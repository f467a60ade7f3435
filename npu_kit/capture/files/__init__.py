"""`npu-kit judge`: judge the saved calls and msprobe dumps in a folder."""
