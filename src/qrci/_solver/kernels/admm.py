"""The pass over the rows in one iteration of `qrci._solver.refit.admm`, for a block of draws."""

import numpy as np

from qrci._solver.kernels.jit import compile_kernel
from qrci._solver.kernels.levels import Csr
from qrci._typing import Array

# Over-relaxation: from 1.5 to 1.8 is usual (Eckstein and Bertsekas, 1992).
_RELAXATION = np.float32(1.7)


@compile_kernel
def update_duals(
    starts: Array,
    S: Csr,
    row_terms: tuple[Array, Array, np.float32, np.float32],
    weights: Array,
    theta: Array,
    v: Array,
    fitted: Array,
    scores: Array,
) -> None:
    """Update v from the step theta, and overwrite ``fitted`` with the reflection ``2 d - v``.

    On entry, ``fitted`` is the dense part of ``W theta``. The reflection's sums by level and by
    sparse column are added to ``scores``. ``row_terms`` is kappa, kappa r, tau - 1 and tau.
    """
    (indptr, indices, data), (kappa, kappa_r, low, high) = S, row_terms
    L = len(starts) - 1
    n, B = v.shape
    zero_effect, unused_total = np.zeros(B, np.float32), np.zeros(B, np.float32)
    for g in range(L + 1):
        alpha, total = (theta[g], scores[g]) if g < L else (zero_effect, unused_total)
        for i in range(np.uint64(starts[g]), np.uint64(starts[g + 1] if g < L else n)):
            entries = range(np.uint64(indptr[i]), np.uint64(indptr[i + np.uint64(1)]))
            for k in entries:
                column = np.uint64(L + indices[k])
                x = np.float32(data[k])
                for b in range(B):
                    fitted[i, b] += x * theta[column, b]
            penalty, shift = kappa[i], kappa_r[i]
            for b in range(B):
                lower, upper = low * weights[i, b], high * weights[i, b]
                d = min(max(v[i, b] + shift, lower), upper)
                v_next = v[i, b] + _RELAXATION * (d - v[i, b] - penalty * (fitted[i, b] + alpha[b]))
                d = min(max(v_next + shift, lower), upper)
                v[i, b] = v_next
                fitted[i, b] = d + d - v_next
            for b in range(B):
                total[b] += fitted[i, b]
            for k in entries:
                column = np.uint64(L + indices[k])
                x = np.float32(data[k])
                for b in range(B):
                    scores[column, b] += x * fitted[i, b]
