from npu_kit.views.notebook import case_from, cpu_path, device_path, is_on, reference_case_from, side_by_side, size_of

__all__ = ["case_from", "cpu_path", "device_path", "is_on", "reference_case_from", "side_by_side", "size_of"]
