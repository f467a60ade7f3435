"""torch_npu.utils"""


def get_cann_version(module: str = "CANN") -> str:
    """Return the release whose documented behaviour the stand-in follows."""
    return "9.0.0"
