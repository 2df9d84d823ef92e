"""The Hessian of the check loss smoothed by a uniform kernel, for Newton steps to a starting point.

Only the rows in a *band* around the hyperplane contribute. The estimates affect only the speed.
"""

from qrci._typing import Array

# This fraction of the mean eigenvalue is added to the diagonal, for levels absent from the band.
_RIDGE = 0.02


def compute_smoothed_hessian(Zt: Array, densities: Array, min_ridge: float = 0.0) -> Array:
    """Return ``Z' diag(densities) Z`` plus a ridge. Each column of Zt is one row of the band."""
    p = len(Zt)
    hessian: Array = (Zt * densities) @ Zt.T
    hessian.flat[:: p + 1] += _RIDGE * hessian.trace() / p + min_ridge
    return hessian


def estimate_sparsity(half_width: float, band_size: int, row_count: int) -> float:
    """Return 1 / density, if ``band_size`` of ``row_count`` residuals are within ``half_width``.

    If all rows have this density, the Hessian is the Gram matrix divided by the sparsity.
    """
    return float(2 * half_width * row_count / band_size)
