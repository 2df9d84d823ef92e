"""Benchmarks of absorbed fixed effects and wide models, compared with quantreg's sparse solver."""

from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse
from harness import make_data, measure_peak_bytes, print_timing, time_job, time_r_code

from qrci import QuantReg

# Row count, column count, and the level count of each factor.
PANELS = [
    (30_000, 3, [200]),
    (50_000, 8, [5000]),
    (200_000, 10, [20_000, 20]),
    (50_000, 5, [2000, 500]),
]
# The design is built before timing starts. sfn's default workspace is too small for 500 levels.
R_SPARSE_SETUP = """
library(SparseM); k <- FACTORS; q <- p - k; levels <- X[, q + 1:k, drop = FALSE]
i <- rep(1:n, q); j <- rep(1:q, each = n); x <- c(X[, 1:q]); last <- q
for (f in 1:k) {
  used <- which(levels[, f] >= (f > 1)); i <- c(i, used); x <- c(x, rep(1, length(used)))
  j <- c(j, last + levels[used, f] + (f == 1)); last <- max(j)
}
o <- order(i, j); ends <- as.integer(c(1, cumsum(tabulate(i, n)) + 1))
A <- new("matrix.csr", ra = x[o], ja = as.integer(j[o]), ia = ends, dimension = as.integer(c(n, last)))
control <- if (k > 1 && max(levels[, 2]) > 100) sfn.control(tmpmax = 3e5, nnzlmax = 1e6) else sfn.control()
"""  # noqa: E501


def make_panel(n, p, sizes, kind="balanced", seed=4):
    """Return a frame and its formula. Unbalanced panels are shuffled, with lognormal unit sizes."""
    rng = np.random.default_rng([seed, n, p])
    unit = np.arange(n) * sizes[0] // n
    if kind == "unbalanced":
        unit_weights = rng.lognormal(size=sizes[0])
        extra_rows = rng.choice(sizes[0], n - sizes[0], p=unit_weights / unit_weights.sum())
        unit = rng.permutation(np.append(np.arange(sizes[0]), extra_rows))
    levels = [unit, *(rng.integers(size, size=n) for size in sizes[1:])]
    effects = sum(rng.normal(size=size)[level] for size, level in zip(sizes, levels, strict=True))
    X = rng.normal(size=(n, p)) + effects[:, None] / 2
    y = X @ rng.uniform(-1, 1, p) + effects + rng.normal(size=n)
    columns = {f"x{j}": x for j, x in enumerate(X.T)}
    factors = {f"f{k}": level for k, level in enumerate(levels)}
    data = pd.DataFrame({**columns, **factors, "y": y.round() if kind == "tied" else y})
    return data, f"y ~ {' + '.join(columns)} | {' + '.join(factors)}"


def fit_formula(formula, data, tau=0.5):
    return QuantReg.from_formula(formula, data).fit(tau)


def to_sparse_design(data):
    dummies = [pd.get_dummies(data[f], sparse=True, dtype=float) for f in data.filter(like="f")]
    parts = [d.sparse.to_coo().tocsc()[:, (k > 0) :] for k, d in enumerate(dummies)]
    return scipy.sparse.hstack([scipy.sparse.csr_array(data.filter(like="x")), *parts], "csr")


def benchmark_panels():
    """Fits from a formula, absorb= and a sparse X, and the default summary, relative to sfn."""
    for n, p, sizes in PANELS:
        for kind, tau in [("balanced", 0.5), ("unbalanced", 0.8), ("tied", 0.5)]:
            data, formula = make_panel(n, p, sizes, kind)
            y, X, factors, A = (
                data.y,
                data.filter(like="x"),
                data.filter(like="f"),
                to_sparse_design(data),
            )
            setup = R_SPARSE_SETUP.replace("FACTORS", str(len(sizes)))
            code = f"rq.fit.sfn(A, y, {tau}, control = control)"
            sfn = time_r_code(
                code, y, data.drop(columns="y").to_numpy(float), setup=setup, timeout=200
            )
            label = f"{n:,} x {p}, levels {sizes}, {kind}, tau {tau}"
            print_timing(label, time_job(partial(fit_formula, formula, data, tau), 1), sfn=sfn)
            print_timing("  absorb=", time_job(partial(_fit_arrays, y, X, factors, tau)), sfn=sfn)
            print_timing("  sparse X", time_job(partial(_fit_arrays, y, A, None, tau)), sfn=sfn)
            if kind != "tied":
                seconds = time_job(partial(_format_summary, fit_formula(formula, data, tau)), 0.1)
                print(f"  summary | {seconds:.1f} s | {seconds / sfn:.1f} fits of sfn", flush=True)


def _fit_arrays(y, X, absorb, tau):
    return QuantReg(y, X, absorb=absorb).fit(tau)


def _format_summary(result, **options):
    return str(result.summary(rng=0, **options))


def benchmark_panel_scaling():
    """Time and memory growth from 500,000 rows and 50,000 levels to ten times both."""
    for p, other_sizes, kind in [(3, [], "balanced"), (8, [], "unbalanced"), (5, [10], "balanced")]:
        times = []
        for n in (500_000, 5_000_000):
            data, formula = make_panel(n, p, [n // 10, *other_sizes], kind)
            times.append(time_job(partial(fit_formula, formula, data)))
        peak_bytes = measure_peak_bytes(partial(fit_formula, formula, data))
        peak_ratio = peak_bytes / data.memory_usage(index=False).sum()
        growth = f"{times[1]:.1f} s | time {times[1] / times[0]:.1f}x"
        print(
            f"{p} columns, {other_sizes}, {kind} | {growth} | peak {peak_ratio:.1f} times the data"
        )


def benchmark_wide():
    """The default summary of a wide model, relative to exact refits extrapolated from 50 draws."""
    for n, p, kind in [(5000, 300, "normal"), (2000, 60, "skewed"), (20_000, 80, "skewed")]:
        result = QuantReg(*make_data(n, p, kind, seed=2)).fit()
        exact_seconds = (
            time_job(partial(_format_summary, result, exact=True, n_boot=50), 0.1) * 999 / 50
        )
        print_timing(
            f"{n:,} x {p}, {kind}",
            time_job(partial(_format_summary, result), 0.1),
            exact=exact_seconds,
        )
