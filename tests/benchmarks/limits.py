"""Benchmarks of known limits, compared with Powell's method in quantreg's crq."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import make_data, print_timing, time_job, time_r_code, to_formula_data

from qrci import CensoredQuantReg

TAU = 0.5
# crq does not finish on some problems of a few thousand rows.
R_TIMEOUT = 20
R_CODES = {
    "formula": f"crq(Curv(y, w, 'right') ~ ., data = d, taus = {TAU}, method = 'Powell')$coef",
    "arrays": f"crq.fit.pow(X, y, w, tau = {TAU}, left = FALSE)$coef",
}


def _make_clipped_data(n, kind="normal"):
    """Return y, X with 6 columns, and the upper limit, which 30% of the rows reach."""
    y, X = make_data(n, 6, kind, seed=24)
    upper = float(np.quantile(y, 0.7))
    return np.minimum(y, upper), X, upper


def _list_constructors(y, X, upper):
    frame, formula = to_formula_data(y, X)
    return {
        "formula": partial(CensoredQuantReg.from_formula, formula, frame, upper=upper),
        "arrays": partial(CensoredQuantReg, y, X, upper=upper),
    }


def _fit_model(create_model):
    return create_model().fit(TAU)


def _run_crq(code, y, X, upper):
    """Return crq's seconds and its loss, which are infinite if it does not finish."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "coef")
        code = f"writeBin(as.numeric({code}), '{path.as_posix()}')"
        seconds = time_r_code(code, y, X, np.full(len(y), upper), timeout=R_TIMEOUT)
        if seconds == np.inf:
            return np.inf, np.inf
        residuals = y - np.minimum(X @ np.fromfile(path), upper)
    return seconds, residuals @ (TAU - (residuals < 0))


def benchmark_limits(sizes=(400, 2000, 10_000)):
    """Powell's fit and its loss, on both sides."""
    for n in sizes:
        y, X, upper = _make_clipped_data(n)
        for name, create in _list_constructors(y, X, upper).items():
            peer_seconds, peer_loss = _run_crq(R_CODES[name], y, X, upper)
            losses = f"loss {_fit_model(create).objective:.6f}, crq's {peer_loss:.6f}"
            seconds = time_job(partial(_fit_model, create))
            print_timing(f"{n:,} rows, {name}, {losses}", seconds, crq=peer_seconds)


def benchmark_limits_scaling(sizes=(10_000, 100_000)):
    """The growth of Powell's fit with the rows, and each draw of its default bootstrap."""
    for n in sizes:
        create = _list_constructors(*_make_clipped_data(n, "skewed"))["formula"]
        print_timing(f"fit, {n:,} rows, skewed", time_job(partial(_fit_model, create)))
        # A result caches its inference by the options, so each run has a new seed.
        bootstrap = partial(_fit_model(create).conf_int, n_boot=100, rng=np.random.default_rng(0))
        print_timing(f"each draw, {n:,} rows, skewed", time_job(bootstrap) / 100)
