"""Many small problems that share a response and some columns, solved by one compiled kernel."""

import numpy as np

from qrci._solver.refit.refitters import generate_jitter, solve_with_highs
from qrci._solver.smoothing import estimate_sparsity
from qrci._solver.solution import check_loss
from qrci._typing import Array
lazy from qrci._solver.kernels.marginal import fit_pairs

# Tuned by timing. The band for the Newton step's Hessian is this multiple of the number of
# residuals whose sign a fit changes. The kernel's first working set is the second multiple of the
# number of signs that the Newton step gets wrong.
_BAND_FACTOR, _WORKING_SET_FACTOR = 6, 5


class MarginalSolver:
    """Fits r, the residuals on the ``shared`` columns, on those plus each of many predictors.

    The arrays are transposed, with one design column per row. The shared columns are orthogonal,
    with mean square 1.
    """

    def __init__(self, shared: Array, r: Array, tau: float) -> None:
        self.shared, self.r, self.tau = shared, r, tau
        p, n = len(shared) + 1, shared.shape[1]
        band_size = min(int(_BAND_FACTOR * np.sqrt(n * p * tau * (1 - tau))), n // 2)
        width = np.partition(np.abs(r), band_size)[band_size]
        self.sparsity = estimate_sparsity(width, band_size, n) if band_size else 0.0
        self.jittered = r + generate_jitter(n, width or 1.0, band_size * p)
        self.working_size = int(_WORKING_SET_FACTOR * p * (n / p) ** 0.25)

    def solve_pairs(
        self, predictors: Array, widths: Array, counts: Array, pairs: Array
    ) -> tuple[Array, Array]:
        """Return each pair's coefficients and its reduction in loss, which is -inf if singular.

        The pair (b, k) has the counts ``counts[b]`` and the columns ``predictors[k, : widths[k]]``.
        """
        coefs = np.zeros((len(pairs), len(self.shared) + predictors.shape[1]))
        gains = np.full(len(pairs), -np.inf)
        data = (self.shared, predictors, widths, counts, pairs, self.r, self.jittered)
        fit_pairs(*data, self.tau, self.sparsity, self.working_size, coefs, gains)
        for t in np.flatnonzero(np.isnan(gains)):
            b, k = pairs[t]
            Zt = np.vstack([self.shared, predictors[k, : widths[k]]])
            gains[t] = -np.inf
            if (solution := solve_with_highs(Zt, self.r, counts[b], self.tau)[1]) is not None:
                coefs[t, : len(Zt)] = solution.coef
                gains[t] = counts[b] @ check_loss(self.r, self.tau) - solution.objective
        return coefs, gains
