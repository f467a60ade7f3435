"""Rules for ops whose algorithms vary too much to decompose: factorisations, resampling, orthogonal polynomials.

A sound kernel for one gives the exact result of slightly other inputs. So its budget is found by moving the inputs by a
few roundings, and seeing how far the float64 result moves.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from npu_kit.budget.estimate import EPS32, RULES, Arithmetic, Estimate, Rounding, total

_DRAWS = 8
_FACTORISING = (
    *("linalg_cholesky_ex", "cholesky", "cholesky_inverse", "cholesky_solve", "linalg_inv_ex", "_linalg_solve_ex"),
    *("linalg_solve_triangular", "triangular_solve", "_linalg_det", "_linalg_slogdet", "linalg_lu_factor_ex"),
    *("linalg_lu", "linalg_lu_solve", "linalg_qr", "geqrf", "linalg_householder_product", "ormqr", "linalg_pinv"),
    *("linalg_matrix_exp", "linalg_ldl_factor_ex", "linalg_ldl_solve", "_linalg_svd", "_linalg_eigh", "linalg_lstsq"),
)
_UP_TO_SIGN = {"_linalg_svd": (0, 2), "_linalg_eigh": (1,)}  # outputs of which any column may be negated
_RESAMPLING = (
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "grid_sampler_2d", "grid_sampler_3d"),
)
_POLYNOMIALS = (
    *(f"{shifted}chebyshev_polynomial_{kind}" for shifted in ("", "shifted_") for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"),
)


def _probed(name: str, together: bool, arithmetic: Arithmetic, *arguments: Any, **keywords: Any) -> Any:
    """Run the op on moved inputs, and take the spread of its results as their σ.

    With `together`, an element's error scales with its whole tensor, and grows with the tensor's side.
    """
    given, structure = tree_flatten((arguments, keywords))
    random = torch.Generator().manual_seed(0)
    eps = max(EPS32, torch.finfo(arithmetic.step).eps / 8 * arithmetic.rounds_inside)

    def run(change: Callable[[Estimate], Tensor]) -> Any:
        changed = [change(x) if isinstance(x, Estimate) else x for x in given]
        positional, named = tree_unflatten(changed, structure)
        return getattr(torch.ops.aten, name)(*positional, **named)

    def moved(x: Estimate) -> Tensor:
        if not x.value.is_floating_point() or (name.startswith("special_") and x is not given[0]):
            return x.value
        sizes = (
            (x.square + x.square.mean() * (x.value != 0)) * max(x.value.shape[-2:], default=1) if together else x.square
        )
        variance: Any = total(sizes * (1 if together else 4) * eps**2, x.noise(arithmetic))
        return x.value + variance.nan_to_num(0.0).sqrt() * torch.randn(
            x.value.shape, generator=random, dtype=torch.float64
        )

    true, shape = tree_flatten(run(lambda x: x.value))
    try:
        draws = [tree_leaves(run(moved)) for _ in range(_DRAWS)]
    except torch.linalg.LinAlgError:  # within rounding of a singular matrix
        draws = [[y * math.nan if isinstance(y, Tensor) else y for y in true]]
    is_lost = any(x.variance.isnan().any() for x in given if isinstance(x, Estimate) and x.variance is not None)

    def estimate(at: int, y: Any) -> Any:
        if not isinstance(y, Tensor) or not y.is_floating_point():
            return y
        result = Estimate(y, None, Rounding.STEP)
        spread = torch.stack([(draw[at] - y).where(y.isfinite(), 0) for draw in draws]).square_().mean(0)
        variance = 2 * spread + result.square * (2 * eps) ** 2
        variance = variance + variance.nanmean() * (y != 0) if together else variance
        return result.widen(variance * math.nan if is_lost or at in _UP_TO_SIGN.get(name, ()) else variance)

    return tree_unflatten([estimate(at, y) for at, y in enumerate(true)], shape)


_TOGETHER = (*_FACTORISING, *_RESAMPLING, *(f"{name}_backward" for name in _RESAMPLING), "_ctc_loss")
RULES.update({name: partial(_probed, name, True) for name in _TOGETHER})
_APART = (
    "scatter_reduce",
    "segment_reduce",
    "embedding_renorm",
    "igamma",
    "igammac",
    "special_zeta",
    *(f"special_{name}" for name in _POLYNOMIALS),
)
RULES.update({name: partial(_probed, name, False) for name in _APART})
