"""Benchmarks of random censoring, compared with Peng and Huang's method in quantreg's crq."""

from functools import partial

import numpy as np
from harness import make_data, print_timing, time_job, time_r_code, to_formula_data

from qrci import CensoredQuantReg

PROCESS_TAUS = np.arange(1, 100) / 100
R_SETUP = "library(survival); fit <- function() crq(Surv(y, w) ~ ., data = d, method = 'PengHuang')"
# crq's summary takes about a second for each draw.
R_DRAW_COUNT = 10


def _make_censored_data(n, kind):
    """Return y, X with 6 columns, and the events. About a third of the rows are censored."""
    y, X = make_data(n, 6, kind, seed=24)
    censoring = np.random.default_rng(n).permutation(y) + np.subtract(*np.quantile(y, [0.7, 0.4]))
    return np.minimum(y, censoring), X, y <= censoring


def _list_constructors(y, X, events):
    frame, formula = to_formula_data(y, X)
    frame["event"] = events
    return {
        "formula": partial(CensoredQuantReg.from_formula, formula, frame, event="event"),
        "arrays": partial(CensoredQuantReg, y, X, event=events),
    }


def _fit_process(create_model):
    return create_model().fit(PROCESS_TAUS).params


def _summarize_fit(create_model, taus):
    return create_model().fit(taus).summary()


def benchmark_censoring():
    """The whole process, each draw of a default summary, and the growth with the rows."""
    r_codes = {"formula": "fit()", "arrays": "crq(Surv(y, w) ~ X - 1, method = 'PengHuang')"}
    for n, kind in [(400, "normal"), (400, "cauchy"), (2000, "normal"), (10_000, "normal")]:
        y, X, events = _make_censored_data(n, kind)
        for name, create in _list_constructors(y, X, events).items():
            peer_seconds = time_r_code(r_codes[name], y, X, events, R_SETUP, timeout=120)
            seconds = time_job(partial(_fit_process, create))
            print_timing(f"process, {n:,} rows, {kind}, {name}", seconds, crq=peer_seconds)
    y, X, events = _make_censored_data(2000, "normal")
    code = f"summary(f, taus = 1:4 / 5, R = {R_DRAW_COUNT})"
    peer_seconds = time_r_code(code, y, X, events, f"{R_SETUP}; f <- fit()", 120) / R_DRAW_COUNT
    for name, create in _list_constructors(y, X, events).items():
        seconds = time_job(partial(_summarize_fit, create, [0.2, 0.4, 0.6, 0.8])) / 999
        print_timing(f"each draw of a summary, 2,000 rows, {name}", seconds, crq=peer_seconds)
    for n in (10_000, 100_000, 1_000_000):
        create = _list_constructors(*_make_censored_data(n, "skewed"))["formula"]
        print_timing(f"process, {n:,} rows, skewed", time_job(partial(_fit_process, create)))
