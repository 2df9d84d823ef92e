"""Benchmarks of single fits, formulas and start-up."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec

import numpy as np
from harness import (
    find_fastest_r_method,
    get_exact_r_methods,
    make_data,
    print_timing,
    time_job,
    time_r_code,
    to_formula_data,
)
from jobs import create_formula_job, fit_arrays
from threadpoolctl import threadpool_limits
lazy import pyfixest
lazy import statsmodels.api as sm
lazy import statsmodels.formula.api as smf
lazy from sklearn import linear_model

from qrci import QuantReg


def benchmark_fits():
    """QuantReg(y, X).fit(), relative to quantreg's fastest method. A pass is one product X @ b."""
    for n, p in [(5000, 10), (20_000, 10), (100_000, 20), (1_000_000, 20)]:
        for kind, tau in [("normal", 0.5), ("skewed", 0.5), ("skewed", 0.05)]:
            y, X = make_data(n, p, kind, seed=7)
            seconds = time_job(partial(fit_arrays, y, X, tau))
            name, peer_seconds = find_fastest_r_method(
                f"rq.fit(X, y, {tau}, 'METHOD')", ["pfn", "pfnb"], y, X
            )
            with threadpool_limits(1):
                one_thread_seconds = time_job(partial(fit_arrays, y, X, tau))
                pass_seconds = time_job(partial(np.dot, X, X[0]))
            pass_count = one_thread_seconds / pass_seconds
            label = f"{n:,} x {p}, {kind}, tau {tau} | one thread: {pass_count:.0f} passes"
            print_timing(label, seconds, **{name: peer_seconds}, one_thread=one_thread_seconds)


def benchmark_other_peers():
    """QuantReg(y, X).fit(), relative to approximate solvers and other Python libraries."""
    for n, p in [(5000, 10), (100_000, 20)]:
        y, X = make_data(n, p, seed=6)
        data, formula = to_formula_data(y, X)
        peer_times = {"conquer": time_r_code("conquer::conquer(X[, -1], y)", y, X)}
        peer_times["statsmodels"] = time_job(lambda y=y, X=X: sm.QuantReg(y, X).fit())
        if find_spec("pyfixest"):
            peer_times["pyfixest"] = min(
                time_job(partial(pyfixest.quantreg, formula, data, method=m, vcov="iid"))
                for m in ("fn", "pfn")
            )
        if n == 5000:
            peer_times["scikit-learn"] = time_job(
                partial(linear_model.QuantileRegressor(alpha=0).fit, X[:, 1:], y)
            )
        print_timing(f"{n:,} x {p}", time_job(partial(fit_arrays, y, X)), **peer_times)


def benchmark_formulas():
    """Fits from formulas that need increasing validation, relative to statsmodels' constructor."""
    for n in (200, 1_000_000):
        rng, (y, X) = np.random.default_rng(2), make_data(n, 4, seed=2)
        data = to_formula_data(y, X)[0].assign(
            k=rng.integers(1, 6, n), g=rng.choice(list("abcd"), n)
        )
        data["firm"] = [f"firm {i}" for i in rng.integers(n // 10, size=n)]
        for terms, groups in [
            ("X1 + X2 + X3", None),
            ("X1 + k", "firm"),
            ("X1 + g + C(k)", None),
            ("I(k**2) + np.exp(X1) + center(X2):X3", None),
            ("bs(X1, 5) + X2", None),
        ]:
            job = partial(QuantReg.from_formula, f"y ~ {terms}", data, groups=groups)
            peer_seconds = time_job(partial(smf.quantreg, f"y ~ {terms}", data))
            print_timing(
                f"{n:,}, {terms}, groups {groups}",
                time_job(lambda j=job: j().fit()),
                model=peer_seconds,
            )


def benchmark_start_up():
    """New processes: the quickstart, and a bootstrap with a cold and a warm kernel cache."""

    def run_python(code, **env):
        command = [sys.executable, "-W", "ignore", "-c", code]
        return subprocess.run(command, check=True, capture_output=True, env=os.environ | env).stdout

    fit_code = (
        "from qrci import QuantReg, datasets; "
        "r = QuantReg.from_formula('foodexp ~ income', datasets.load_engel()).fit()"
    )
    statsmodels_code = (
        "import statsmodels.formula.api as smf; from statsmodels.datasets import engel; "
        "print(smf.quantreg('foodexp ~ income', engel.load_pandas().data).fit().summary())"
    )
    quickstart = partial(run_python, fit_code + "; print(r.summary(se='nid'))")
    print_timing(
        "quickstart",
        time_job(quickstart, 3),
        statsmodels=time_job(partial(run_python, statsmodels_code), 3),
    )
    timing_code = (
        fit_code + "; import time; t = time.perf_counter(); r.bse; print(time.perf_counter() - t)"
    )
    with tempfile.TemporaryDirectory() as cache_directory:
        for label in ("first bootstrap, cold cache", "first bootstrap, warm cache"):
            print_timing(label, float(run_python(timing_code, NUMBA_CACHE_DIR=cache_directory)))


def benchmark_corners():
    """Edge-case shapes and distributions: the fit from arrays and from a formula."""
    for n, p, kind, tau in [
        (50, 2, "normal", 0.5),
        (3000, 2, "skewed", 0.5),
        (3000, 300, "normal", 0.5),
        (30_000, 100, "skewed", 0.5),
        (60_000, 6, "integer", 0.5),
        (60_000, 6, "likert", 0.5),
        (60_000, 6, "top-coded", 0.6),
        (60_000, 6, "top-coded", 0.95),
        (60_000, 6, "zeros", 0.25),
        (60_000, 6, "cauchy", 0.5),
        (60_000, 6, "skewed", 0.01),
        (60_000, 6, "weighted", 0.5),
        (60_000, 6, "sorted", 0.5),
        (400_000, 2, "normal", 0.5),
        (10_000_000, 4, "normal", 0.5),
    ]:
        y, X = make_data(n, p, kind, seed=3)
        weights = np.random.default_rng(3).lognormal(size=n) if kind == "weighted" else None
        seconds = time_job(partial(fit_arrays, y, X, tau, weights=weights))
        code = f"rq.fit({'X, y' if weights is None else 'w * X, w * y'}, {tau}, 'METHOD')"
        methods = dict.fromkeys(
            get_exact_r_methods(n) + ["fn"] * (n < 10**5) + ["br"] * (n * p < 10**4)
        )
        name, peer_seconds = find_fastest_r_method(code, methods, y, X, weights=weights, timeout=40)
        job = create_formula_job(y, X, tau, weights=weights)
        label = f"{n:,} x {p}, {kind}, tau {tau}"
        print_timing(f"{label}, arrays", seconds, **{name: peer_seconds})
        code = f"rq(y ~ ., {tau}, d, method = '{name}'{'' if weights is None else ', weights = w'})"
        print_timing(
            f"{label}, formula",
            time_job(job),
            **{name: time_r_code(code, y, X, weights, timeout=40)},
        )
