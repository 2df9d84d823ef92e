"""The scores of a block of refits."""

import numpy as np

from qrci._solver.kernels.jit import compile_kernel
from qrci._typing import Array

# This many floats fit in the L1 cache.
_CHUNK_SIZE = 1024


@compile_kernel
def add_weighted_sums(Zt: Array, values: Array, weights: Array, out: Array) -> None:
    """Add ``(weights * values) @ Zt.T`` to ``out``, on one thread."""
    product = np.empty(_CHUNK_SIZE)
    for start in range(0, len(values), _CHUNK_SIZE):
        chunk = values[start : start + _CHUNK_SIZE]
        for b in range(len(weights)):
            row = weights[b, start : start + _CHUNK_SIZE]
            for i in range(len(chunk)):
                product[i] = row[i] * chunk[i]
            for j in range(len(Zt)):
                z = Zt[j, start : start + _CHUNK_SIZE]
                total = 0.0
                for i in range(len(chunk)):
                    total += product[i] * z[i]
                out[b, j] += total
