"""Draw docs/picture.png, the picture of the README: `python tools/picture.py`."""

from pathlib import Path

import torch
from torch.nn.functional import gelu

import npu_kit as nk
from npu_kit.report.plots import draw
from npu_kit.report.result_charts import chart_of


def my_gelu(x: torch.Tensor) -> torch.Tensor:
    """Right in every whole tile of 16 columns. The code for the remainder uses the tanh form."""
    body, tail = x.tensor_split([x.shape[-1] // 16 * 16], -1)
    return torch.cat([gelu(body), gelu(tail, approximate="tanh")], -1)


if __name__ == "__main__":
    result = nk.check("gelu", shape=(128, 61), device="cpu", kernel=my_gelu)
    (Path(__file__).resolve().parents[1] / "docs" / "picture.png").write_bytes(draw(chart_of(result)).png())
