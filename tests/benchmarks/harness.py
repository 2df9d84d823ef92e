"""Time Python and R code on the same data. Set RSCRIPT if Rscript is not on the PATH."""

import os
import subprocess
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd

R_PRELUDE = """
suppressMessages(library(quantreg)); options(warn = -1); set.seed(1)
args <- commandArgs(TRUE); n <- as.integer(args[2]); p <- as.integer(args[3])
values <- readBin(args[1], "double", n * (p + 2))
y <- values[1:n]; w <- values[n + 1:n]; X <- matrix(values[-(1:(2 * n))], n, p); rm(values)
d <- setNames(data.frame(y, X[, -1]), c("y", paste0("X", seq_len(p - 1))))
time_job <- function(job) {
  times <- c()
  while (length(times) < 200 && sum(times) < ifelse(length(times) < 5, 8, 0.5)) {
    start <- Sys.time(); job(); times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  }
  cat("\\nseconds", median(times), "\\n")
}
"""


def time_job(job, budget=0.5):
    """Return the median seconds of the runs within ``budget`` seconds, after one warm-up run."""
    start = time.perf_counter()
    job()
    if (warm_up_seconds := time.perf_counter() - start) > 20:
        return warm_up_seconds
    times = []
    while len(times) < 200 and sum(times) < budget * (4 if len(times) < 3 else 1):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def time_r_code(code, y, X, weights=None, setup="", timeout=60):
    """Return the median seconds of R code that can use y, X, w and the data frame d.

    Return inf if the code fails or exceeds ``timeout`` seconds.
    """
    with tempfile.TemporaryDirectory() as directory:
        data_path, script_path = Path(directory, "data"), Path(directory, "job.R")
        w = np.ones(len(y)) if weights is None else weights
        np.vstack([y, w, X.T]).astype(float).tofile(data_path)
        script_path.write_text(f"{R_PRELUDE}\n{setup}\ntime_job(function() {{ {code} }})\n")
        command = [os.environ.get("RSCRIPT", "Rscript"), script_path, data_path, *map(str, X.shape)]
        try:
            process = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            return np.inf
    return np.inf if process.returncode else float(process.stdout.rpartition("seconds")[2])


def measure_peak_bytes(job):
    tracemalloc.start()
    job()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def make_data(n, p, kind="normal", seed=1):
    """Return y and X, with an intercept column. ``kind`` selects their distribution."""
    rng = np.random.default_rng([seed, n, p])
    X = rng.normal(size=(n, p))
    errors = rng.normal(size=n)
    if kind == "skewed":
        X[:, 1::2] = np.exp(X[:, 1::2])
        X[:, 2::2] = rng.random((n, (p - 1) // 2)) < np.geomspace(0.5, 0.01, (p - 1) // 2)
        errors = (0.2 + X[:, 1]) * rng.standard_t(3, n)
    if kind == "factor":
        level_weights = 1 / np.arange(10, p + 8)
        X[:, 1:-1] = rng.choice(p - 2, n, p=level_weights / level_weights.sum())[
            :, None
        ] == np.arange(p - 2)
        X[:, 1] = rng.normal(size=n)
    if kind == "likert":
        X = rng.integers(0, 2, (n, p)).astype(float)
    if kind == "cauchy":
        X, errors = rng.standard_cauchy((n, p)), rng.standard_cauchy(n)
    X[:, 0] = 1
    y = X @ rng.uniform(-1, 1, p) + errors
    if kind in ("integer", "likert"):
        y = np.round(y)
    if kind == "top-coded":
        y = np.minimum(y, np.quantile(y, 0.7))
    if kind == "zeros":
        y = np.exp(errors) * (rng.logistic(size=n) < X[:, 1])
    if kind == "sorted":
        order = np.argsort(y)
        y, X = y[order], X[order]
    return y, X


def to_formula_data(y, X):
    """Return a data frame and its formula. The data frame in R has the same column names."""
    frame = pd.DataFrame(X[:, 1:], columns=[f"X{j}" for j in range(1, X.shape[1])])
    return frame.assign(y=y), "y ~ " + " + ".join(frame.columns)


def find_fastest_r_method(template, methods, y, X, **options):
    """Substitute each method for METHOD in ``template``; return the fastest and its seconds."""
    times = {m: time_r_code(template.replace("METHOD", m), y, X, **options) for m in methods}
    return min(times.items(), key=lambda item: item[1])


def get_exact_r_methods(n):
    return ["br", "fn"] if n <= 1000 else ["fn", "pfn", "pfnb"] if n <= 20_000 else ["pfn", "pfnb"]


def print_timing(label, seconds, **peer_times):
    """Print qrci's time, and each peer's time as a multiple of it."""
    ratios = (
        f"{name} {'failed or timed out' if t == np.inf else f'{t / seconds:.1f}x'}"
        for name, t in peer_times.items()
    )
    print(label, f"{1000 * seconds:,.2f} ms", *ratios, sep=" | ", flush=True)
