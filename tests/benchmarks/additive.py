"""Benchmarks of additive models, compared with R's qgam at the same basis size."""

from functools import partial

import numpy as np
from harness import measure_peak_bytes, print_timing, time_job, time_r_code, to_formula_data

from qrci import AdditiveQuantReg

BASIS_SIZE = 20


def _make_additive_data(n, term_count):
    """Return y and X, with an intercept column, smooth effects and skewed, unequal errors."""
    rng = np.random.default_rng([23, n])
    x = rng.random((n, term_count))
    effects = [np.sin(7 * x[:, 0]), *(np.abs(x[:, 1:] - 0.4) ** 1.5 * 3).T]
    errors = (0.3 + 0.4 * x[:, 0]) * rng.gamma(4, 0.5, n)
    return np.sum(effects, axis=0) + errors, np.column_stack([np.ones(n), x])


def _compute_bands(create_model, tau):
    return create_model().fit(tau).get_prediction().conf_int()


def _create_jobs(y, X, tau):
    """Return the fit with its pointwise bands at all rows, from a formula and from arrays."""
    frame, _ = to_formula_data(y, X)
    formula = "y ~ " + " + ".join(f"s(X{j})" for j in range(1, X.shape[1]))
    constructors = {
        "formula": partial(AdditiveQuantReg.from_formula, formula, frame),
        "arrays": partial(AdditiveQuantReg, y, X[:, 1:], smooths=list(range(X.shape[1] - 1))),
    }
    return {name: partial(_compute_bands, create, tau) for name, create in constructors.items()}


def benchmark_additive():
    """Additive fits with pointwise bands at all rows, on both sides."""
    cases = [(800, 1, 0.5), (800, 1, 0.9), (5000, 3, 0.5), (5000, 3, 0.9), (50_000, 3, 0.9)]
    for n, term_count, tau in cases:
        y, X = _make_additive_data(n, term_count)
        terms = " + ".join(f"s(X{j + 1}, k = {BASIS_SIZE}, bs = 'cr')" for j in range(term_count))
        code = f"predict(qgam(y ~ {terms}, data = d, qu = {tau}), se.fit = TRUE)"
        peer_seconds = time_r_code(code, y, X, setup="library(qgam)", timeout=240)
        for name, job in _create_jobs(y, X, tau).items():
            label = f"{n:,} rows, {term_count} terms, tau {tau}, {name}"
            print_timing(label, time_job(job, 1), qgam=peer_seconds)


def benchmark_additive_scaling():
    """Three terms with bands: the time, and the peak memory relative to the basis."""
    for n in (100_000, 1_000_000):
        job = _create_jobs(*_make_additive_data(n, 3), 0.9)["formula"]
        peak_ratio = measure_peak_bytes(job) / (8 * n * (1 + 3 * (BASIS_SIZE - 1)))
        print_timing(f"{n:,} rows, peak {peak_ratio:.2f} times the basis", time_job(job, 2))
