"""Benchmarks of qmet."""

from functools import partial

import numpy as np
import scipy.sparse
from harness import measure_peak_bytes, print_timing, time_job, time_r_code

from qrci import qmet


def benchmark_screening():
    """qmet, relative to a loop over rq.fit.br."""
    rng = np.random.default_rng(2)
    y, X = rng.normal(size=200), (rng.normal(size=(200, 1000)) + rng.normal(size=(200, 1))) / 2**0.5
    X = X.clip(-2, 2)
    loop_seconds = time_r_code("for (k in 1:p) rq.fit.br(cbind(1, X[, k]), y)", y, X)
    code = "for (k in 1:p) summary(rq(y ~ X[, k]), se = 'nid')"
    job = partial(qmet.marginal_fit, y, X)
    print_timing("marginal_fit", time_job(job), loop=loop_seconds, with_se=time_r_code(code, y, X))
    print_timing("marginal_fit, se=False", time_job(partial(job, se=False)), loop=loop_seconds)
    print_timing(
        "adaptive test", time_job(partial(qmet.marginal_test, y, X)), loop=1000 * loop_seconds
    )
    print_timing("double bootstrap", time_job(partial(qmet.marginal_test, y, X, c="double")))
    print_timing("score test", time_job(partial(qmet.marginal_test, y, X, method="score")))
    print_timing("five forward steps", time_job(partial(qmet.forward_select, y, X, n_steps=5)))
    for p in (10_000, 100_000):
        X = scipy.sparse.random(2000, p, 0.01, "csc", random_state=rng)
        job = partial(qmet.marginal_test, rng.normal(size=2000), X)
        print_timing(
            f"sparse 2,000 x {p:,}, peak {measure_peak_bytes(job) / 1e6:.0f} MB", time_job(job)
        )


def benchmark_large_screen():
    """10,000 x 100,000 genotypes with 5 covariates, relative to the required matrix products."""
    rng, n, p = np.random.default_rng(2), 10_000, 100_000
    X, frequencies = np.empty((n, p), np.int8), np.geomspace(0.005, 0.5, p, dtype=np.float32)
    for genotypes in X:
        genotypes[:] = (rng.random((2, p), np.float32) < frequencies).sum(axis=0)
    given = rng.normal(size=(n, 5))
    y = given.sum(axis=1) + X[:, -10:].sum(axis=1) / 8 + rng.standard_t(3, n)

    def time_products(width):
        columns = rng.random((n, width), np.float32)
        blocks = [X[:, j : j + 1000] for j in range(0, p, 1000)]
        return time_job(lambda: [block.astype(np.float32).T @ columns for block in blocks], 0.1)

    code = "for (k in 7:p) rq.test.rank(X[, 1:6], X[, k], y, score = 'tau', tau = 0.5)"
    X_subset = np.column_stack([np.ones(n), given, X[:, ::5000]])
    loop_seconds = time_r_code(code, y, X_subset) * 5000
    for n_boot in (0, 999):
        job = partial(qmet.marginal_test, y, X, given=given, n_boot=n_boot)
        label = f"{n_boot} permutations, peak {measure_peak_bytes(job) / 1e6:.0f} MB"
        print_timing(
            label, time_job(job, 0.1), products=time_products(max(n_boot, 1)), quantreg=loop_seconds
        )
