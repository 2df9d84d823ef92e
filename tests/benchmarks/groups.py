"""Benchmarks of grouped fits, compared with loops in R."""

from functools import partial

import numpy as np
from harness import (
    make_data,
    measure_peak_bytes,
    print_timing,
    time_job,
    time_r_code,
    to_formula_data,
)

from qrci import QuantReg


def _fit_groups(formula, frame, se=None):
    fits = QuantReg.from_formula(formula, frame, by="g").fit()
    return fits.params if se is None else fits.summary_frame(se=se)


def _time_grouped_fit(group_count, group_size, p, kind):
    y, X = make_data(group_count * group_size, p, kind, seed=5)
    frame, formula = to_formula_data(y, X)
    keys = frame["g"] = np.random.default_rng(5).permutation(group_count * group_size) // group_size
    loop = "for (i in rows) "
    setup = "rows <- split(seq_len(n), w)"
    call = "rq.fit.br(X[i, ], y[i])"
    if kind == "skewed":
        call = f"try({call}, silent = TRUE)"
    br_seconds = time_r_code(loop + call, y, X, keys, setup)
    label = f"{group_count:,} groups of {group_size:,} x {p}, {kind}"
    print_timing(f"{label}, formula", time_job(partial(_fit_groups, formula, frame)), br=br_seconds)
    print_timing(
        f"{label}, arrays", time_job(lambda: QuantReg(y, X, by=keys).fit().params), br=br_seconds
    )
    code = loop + "try(summary(rq(y ~ ., data = d[i, ]), se = 'nid'), silent = TRUE)"
    seconds = time_job(partial(_fit_groups, formula, frame, "nid"))
    print_timing(f"{label}, nid", seconds, rq=time_r_code(code, y, X, keys, setup))


def benchmark_many_groups():
    """Grouped fits of shuffled rows. R's time excludes splitting the rows by group."""
    _time_grouped_fit(10_000, 50, 3, "normal")
    _time_grouped_fit(900, 300, 8, "skewed")
    _time_grouped_fit(3000, 40, 2, "integer")
    y, X = make_data(1000 * 50, 3, seed=5)
    frame, formula = to_formula_data(y, X)
    frame["g"] = np.arange(len(y)) // 50
    print_timing(
        "1,000 groups of 50 x 3, boot", time_job(partial(_fit_groups, formula, frame, "boot"))
    )


def benchmark_group_scaling():
    """Groups of 10 x 3: the time, and the peak memory relative to the data's size."""
    for group_count in (100_000, 1_000_000):
        frame, formula = to_formula_data(*make_data(10 * group_count, 3, seed=5))
        frame["g"] = np.random.default_rng(5).permutation(10 * group_count) // 10
        job = partial(_fit_groups, formula, frame)
        seconds = time_job(job)
        peak_ratio = measure_peak_bytes(job) / frame.memory_usage(index=False).sum()
        print_timing(f"{group_count:,} groups, peak {peak_ratio:.1f} times the data", seconds)
