"""The names by which notebooks that users have copied out import `npu_kit.views`."""
