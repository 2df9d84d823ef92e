"""Benchmarks of summaries, confidence intervals and coverage studies."""

from functools import partial
from itertools import product

import numpy as np
from harness import (
    find_fastest_r_method,
    get_exact_r_methods,
    make_data,
    measure_peak_bytes,
    print_timing,
    time_job,
    time_r_code,
    to_formula_data,
)
from jobs import (
    BOOTSTRAPS,
    R_FIT,
    create_formula_job,
    create_interval_job,
    fit_arrays,
    get_r_summary_code,
)
lazy import statsmodels.formula.api as smf

from qrci import inference, simulation


def benchmark_summaries():
    """From a formula to summary(se="nid")."""
    for n, p in [(200, 3), (5000, 10), (100_000, 20)]:
        y, X = make_data(n, p, seed=2)
        job, (data, formula) = create_formula_job(y, X), to_formula_data(y, X)
        code = "summary(rq(y ~ ., data = d, method = 'METHOD'), se = 'nid')"
        print_timing(
            f"{n:,} x {p}",
            time_job(lambda job=job: str(job().summary(se="nid"))),
            statsmodels=time_job(lambda f=formula, d=data: str(smf.quantreg(f, d).fit().summary())),
            quantreg=find_fastest_r_method(code, get_exact_r_methods(n), y, X)[1],
        )


def benchmark_defaults():
    """The default summary and predictions, relative to those of the pwy and wxy bootstraps."""
    for n, p, kind, cluster_size in [
        (200, 3, "normal", 0),
        (1000, 5, "normal", 0),
        (5000, 10, "normal", 0),
        (2000, 60, "skewed", 0),
        (8000, 42, "factor", 0),
        (20_000, 4, "integer", 0),
        (100_000, 20, "normal", 0),
        (300_000, 6, "sorted", 0),
        (2000, 6, "normal", 20),
        (30_000, 8, "skewed", 30),
    ]:
        y, X = make_data(n, p, kind, seed=2)
        groups, baseline = (np.arange(n) // cluster_size, "wxy") if cluster_size else (None, "pwy")
        for interface, job in [
            ("arrays", partial(fit_arrays, y, X, groups=groups)),
            ("formula", create_formula_job(y, X, groups=groups)),
        ]:
            seconds, peer_seconds = (
                time_job(lambda j=job, s=se: str(j().summary(s))) for se in (None, baseline)
            )
            label = f"{n:,} x {p}, {kind}, clusters of {cluster_size}, {interface}"
            print_timing(label, seconds, **{baseline: peer_seconds})
        if n <= 30_000:
            seconds, peer_seconds = (
                time_job(lambda j=job, s=se: j().get_prediction(se=s).summary_frame())
                for se in (None, baseline)
            )
            print_timing("  get_prediction on every row", seconds, **{baseline: peer_seconds})


def benchmark_intervals():
    """Each method through infer, with 200 draws."""
    for n, p in [(200, 3), (1000, 5), (5000, 10)]:
        y, X = make_data(n, p, seed=2)
        result = fit_arrays(y, X)
        pxy = time_r_code(get_r_summary_code("pxy"), y, X, setup=R_FIT) if n == 5000 else None
        for se in ["iid", "nid", "ker", "riid", "rnid", *BOOTSTRAPS]:
            options = {"n_boot": 200} if se in BOOTSTRAPS else {}
            seconds = time_job(create_interval_job(result, se, **options))
            peer_times = {"quantreg": time_r_code(get_r_summary_code(se), y, X, setup=R_FIT)}
            if options:
                peer_times["(qrci on one thread)"] = time_job(
                    create_interval_job(result, se, n_jobs=1, **options)
                )
            if options and pxy:
                peer_times["pxy"] = pxy
            print_timing(f"{n:,} x {p}, {se}", seconds, **peer_times)
    y, X = make_data(2000, 6, seed=2)
    seconds = time_job(
        create_interval_job(fit_arrays(y, X, groups=np.arange(2000) // 20), "cluster", n_boot=200)
    )
    code = "summary(f, se = 'boot', cluster = (1:n - 1) %/% 20, R = 200)"
    print_timing("2,000 x 6, cluster", seconds, quantreg=time_r_code(code, y, X, setup=R_FIT))


def benchmark_study():
    """A coverage study of the eight methods, with 200 draws."""
    names = ["iid", "nid", "riid", "rnid", "xy", "pwy", "mcmb", "wxy"]
    methods = [*names[:4], *(inference.registry.resolve_method(se, n_boot=200) for se in names[4:])]
    calls = "; ".join(f"try({get_r_summary_code(se)}, silent = TRUE)" for se in names)
    code = f"for (i in 1:500) {{ x <- rnorm(200); z <- x + rnorm(200); f <- rq(z ~ x); {calls} }}"
    job = partial(simulation.coverage, "normal", methods, 200, reps=500)
    one_process_seconds = time_job(partial(job, n_jobs=1))
    print_timing(
        "500 runs, n = 200",
        time_job(job),
        quantreg=time_r_code(code, *make_data(9, 2)),
        one_process=one_process_seconds,
    )


def benchmark_awkward_intervals():
    """Sandwich and bootstrap intervals on edge cases, relative to quantreg's fastest method."""
    for n, p, kind, tau in [
        (2000, 60, "skewed", 0.5),
        (8000, 42, "factor", 0.5),
        (20_000, 4, "integer", 0.5),
        (20_000, 4, "top-coded", 0.6),
        (20_000, 4, "skewed", 0.01),
        (300_000, 6, "sorted", 0.5),
    ]:
        y, X = make_data(n, p, kind, seed=3)
        result, setup = fit_arrays(y, X, tau), f"f <- rq(y ~ ., {tau}, d, method = 'METHOD')"
        for se in ("nid", "ker", "wxy"):
            seconds = time_job(
                create_interval_job(result, se, **({"n_boot": 200} if se == "wxy" else {}))
            )
            code = get_r_summary_code("pwxy" if se == "wxy" else se)
            peer_seconds = min(
                time_r_code(code, y, X, setup=setup.replace("METHOD", method), timeout=30)
                for method in (("fn", "pfn") if se == "nid" else ("pfn",))
            )
            print_timing(f"{n:,} x {p}, {kind}, tau {tau}, {se}", seconds, quantreg=peer_seconds)


def benchmark_scaling():
    """Time and memory growth from 100,000 to 1,000,000 rows, and the largest bootstrap."""
    problems = [make_data(n, 10, seed=3) for n in (100_000, 1_000_000)]
    for se in ["fit", "iid", "nid", "ker", "riid", "rnid", *BOOTSTRAPS]:
        options = {"n_boot": 96} if se in BOOTSTRAPS else {}
        jobs = [
            partial(fit_arrays, y, X)
            if se == "fit"
            else create_interval_job(fit_arrays(y, X), se, **options)
            for y, X in problems
        ]
        (t0, m0), (t1, m1) = ((time_job(job), measure_peak_bytes(job)) for job in jobs)
        print(f"{se} | time {t1 / t0:.1f}x | memory {m1 / m0:.1f}x | {t1:.3f} s", flush=True)
    for p, kind in product([20, 10, 5, 3, 2], ["normal", "skewed"]):
        y, X = make_data(1_000_000, p, kind, seed=3)
        peak_ratio = measure_peak_bytes(partial(fit_arrays, y, X)) / X.nbytes
        print(f"fit at 1,000,000 x {p}, {kind} | peak {peak_ratio:.2f} times X")
    result = fit_arrays(*make_data(1_000_000, 20, seed=3))
    for draw_count in (99, 999):
        job = create_interval_job(result, "boot", n_boot=draw_count)
        label = f"{draw_count} draws, 1,000,000 x 20, peak {measure_peak_bytes(job) / 1e6:.0f} MB"
        print_timing(label, time_job(job))
