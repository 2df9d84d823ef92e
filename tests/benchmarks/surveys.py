"""Benchmarks of survey standard errors, compared with a loop over quantreg's fastest method."""

from functools import partial

import numpy as np
import pandas as pd
from harness import (
    find_fastest_r_method,
    make_data,
    measure_peak_bytes,
    print_timing,
    time_job,
    to_formula_data,
)
from scipy.linalg import hadamard

from qrci import QuantReg, SurveyDesign

COLUMN_COUNT, FAY_RHO = 10, 0.5
CASES = [(10_000, 80), (500_000, 160)]


def _make_survey(n, replicate_count):
    """Return y, X, the weights, and Fay's replicate weights for two PSUs in each stratum."""
    rng = np.random.default_rng([25, n])
    weights, units = rng.lognormal(5, 0.5, n), rng.integers(2 * (replicate_count - 1), size=n)
    signs = hadamard(256)[1:replicate_count, :replicate_count]
    multipliers = 1 + (1 - FAY_RHO) * np.stack([signs, -signs], axis=1).reshape(-1, replicate_count)
    replicates = multipliers[units]
    replicates *= weights[:, None]
    return *make_data(n, COLUMN_COUNT), weights, replicates


def _compute_intervals(create_model, **options):
    return create_model(**options).fit(0.5).conf_int()


def _iterate_jobs(y, X, weights, replicates):
    """Yield each form of input, the bytes of its replicate weights, and its job."""
    create_design = partial(SurveyDesign, method="fay", fay_rho=FAY_RHO)
    design = create_design(weights=weights, replicate_weights=replicates)
    yield (
        "arrays",
        replicates.nbytes,
        partial(_compute_intervals, partial(QuantReg, y, X, survey=design)),
    )
    frame, formula = to_formula_data(y, X)
    names = [f"w{r}" for r in range(replicates.shape[1])]
    design = create_design(weights="w", replicate_weights=names)
    for dtype in ("float64", "float32"):
        data = frame.assign(w=weights).join(pd.DataFrame(replicates, columns=names, dtype=dtype))
        create_model = partial(QuantReg.from_formula, formula, data, survey=design)
        size = replicates.size * np.dtype(dtype).itemsize
        yield f"formula, {dtype}", size, partial(_compute_intervals, create_model)


def benchmark_surveys(cases=CASES):
    """The fit with its intervals. R's time is that of one replicate's fit, times R + 1."""
    for n, replicate_count in cases:
        y, X, weights, replicates = _make_survey(n, replicate_count)
        code = 'rq.fit(X * w, y * w, 0.5, method = "METHOD")'
        methods = ["pfn", "pfnb"] + ["fn"] * (n <= 20_000)
        method, seconds = find_fastest_r_method(code, methods, y, X, weights=replicates[:, 1])
        for name, size, job in _iterate_jobs(y, X, weights, replicates):
            timing = time_job(job)
            peak = measure_peak_bytes(job) / size
            subset_peak = measure_peak_bytes(partial(job, subpopulation=X[:, 1] > 0)) / size
            label = (
                f"{n:,} rows, {replicate_count} replicates, {name}, peak {peak:.2f} times their "
                f"size, or {subset_peak:.2f} for half the rows"
            )
            print_timing(label, timing, **{method: seconds * (replicate_count + 1)})
