"""Benchmarks of tests, constraints, prediction, plots and saved files."""

import io
import tempfile
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from harness import (
    find_fastest_r_method,
    make_data,
    print_timing,
    time_job,
    time_r_code,
    to_formula_data,
)
from jobs import (
    R_FIT,
    create_formula_job,
    create_interval_job,
    fit_arrays,
    get_r_summary_code,
)
lazy from sklearn import linear_model

from qrci import QuantReg, inference, load
from qrci.sklearn import QuantileRegressor


def get_model_constructors(y, X, **options):
    """Return the array and formula constructors of a model, by name."""
    data, formula = to_formula_data(y, X)
    return {
        "arrays": partial(QuantReg, y, X, **options),
        "formula": partial(QuantReg.from_formula, formula, data, **options),
    }


def time_both_interfaces(label, job, y, X, peer_times, **options):
    """Time model construction followed by ``job``, through each interface."""
    for name, model in get_model_constructors(y, X, **options).items():
        print_timing(f"{label}, {name}", time_job(lambda model=model: job(model())), **peer_times)


def benchmark_new_calls():
    """Wide summaries, rank p-values, constraints, time= and files. R's bootstrap is 999 fits."""
    for p in (30, 100, 300):
        y, X = make_data(4000, p, seed=7)
        fit_seconds = find_fastest_r_method("rq.fit(X, y, 0.5, 'METHOD')", ["fn", "pfn"], y, X)[1]
        label, peer_times = f"default summary, 4,000 x {p}", {"R": 999 * fit_seconds}
        time_both_interfaces(label, lambda model: model.fit().summary(), y, X, peer_times)
    y, X = make_data(3000, 60, seed=7)
    peer_times = {"fn": time_r_code("for (k in 1:p) rq.fit.fnb(X[, -k], y)", y, X)}
    time_both_interfaces(
        "rank p-values, 3,000 x 60",
        lambda model: model.fit().infer("riid").pvalues,
        y,
        X,
        peer_times,
    )
    for n, p, kind in [(6000, 9, "skewed"), (40_000, 12, "normal"), (250_000, 7, "skewed")]:
        y, X = make_data(n, p, kind, seed=7)
        peer_times = {"fnc": time_r_code("rq.fit.fnc(X, y, diag(p)[-1, ], rep(0, p - 1))", y, X)}
        job = partial(QuantReg.fit, constraints=(np.eye(p)[1:], 0))
        time_both_interfaces(f"nonnegative slopes, {n:,} x {p}, {kind}", job, y, X, peer_times)
    y, X = make_data(400, 150, seed=7)
    job = partial(QuantReg.fit_regularized, alpha="pivotal", penalty_weights=np.arange(150) > 1)
    time_both_interfaces(
        "double selection, 400 x 150", lambda model: job(model).conf_int(), y, X, {}
    )
    y, X = make_data(40_000, 12, seed=7)
    for se in ("boot", "nid"):
        job = partial(lambda se, model: model.fit().summary(se), se)
        time_both_interfaces(f"summary by {se} with time", job, y, X, {}, time=np.arange(len(y)))
    data, result = to_formula_data(y, X)[0], create_formula_job(y, X, [0.1, 0.5, 0.9])()
    print_timing(
        "conformal", time_job(partial(result.prediction_interval, data, calibration=data[:5000]))
    )
    print_timing("centile", time_job(partial(result.centile, data)))
    print_timing("score", time_job(partial(result.score, data)))
    with tempfile.TemporaryDirectory() as directory:
        print_timing(
            "save and load",
            time_job(lambda: (result.save(f"{directory}/f"), load(f"{directory}/f"))),
        )


def render_figure(figure):
    figure.savefig(io.BytesIO())
    plt.close(figure)


def benchmark_analysis():
    """Multiple taus, tests, prediction, plots and the scikit-learn estimator."""
    y, X = make_data(20_000, 10, seed=2)
    seconds = time_job(partial(fit_arrays, y, X, np.arange(1, 50) / 50))
    print_timing(
        "49 taus, 20,000 x 10", seconds, pfnb=time_r_code("rq.fit.pfnb(X, y, 1:49 / 50)", y, X)
    )
    y, X = make_data(1000, 5, seed=2)
    seconds = time_job(
        create_interval_job(fit_arrays(y, X, np.arange(1, 20) / 20), "xy", n_boot=200)
    )
    peer_seconds = time_r_code(get_r_summary_code("xy"), y, X, setup="f <- rq(y ~ ., 1:19 / 20, d)")
    print_timing("xy across 19 taus, 1,000 x 5", seconds, quantreg=peer_seconds)
    y, X = make_data(5000, 10, seed=2)
    seconds, peer_seconds = (
        time_job(partial(estimator.fit, X[:, 1:], y))
        for estimator in (QuantileRegressor(), linear_model.QuantileRegressor(alpha=0))
    )
    print_timing("estimator, 5,000 x 10", seconds, scikit_learn=peer_seconds)

    y, X = make_data(30_000, 8, "skewed", seed=2)
    data, nid, terms = to_formula_data(y, X)[0], inference.NID(), ["X1", "X2"]
    result, path = create_formula_job(y, X)(), create_formula_job(y, X, [0.25, 0.5, 0.75])()
    setup = (
        f"{R_FIT}; g <- rq(y ~ . - X1 - X2, data = d, method = 'fn'); "
        "h <- rq(y ~ ., 1:3 / 4, d, method = 'fn')"
    )
    for label, job, code in [
        ("wald_test", partial(result.wald_test, terms, se=nid), "anova(f, g)"),
        (
            "rank_test",
            partial(result.rank_test, terms),
            "anova(f, g, test = 'rank', score = 'tau')",
        ),
        ("lr_test", partial(result.lr_test, terms, se="nid"), None),
        ("t_test", partial(result.t_test, "X1 = X2", se=nid), None),
        ("test_equal_slopes", partial(path.test_equal_slopes, se=nid), "anova(h)"),
        ("contrast", partial(path.contrast, 0.75, 0.25, se=nid), None),
        ("bands", partial(path.conf_int, se=nid, simultaneous=True), None),
        ("predict", partial(result.predict, data), "predict(f, d)"),
        (
            "get_prediction",
            lambda: result.get_prediction(data, se=nid).summary_frame(),
            "predict(f, d, interval = 'confidence', se = 'nid')",
        ),
        ("prediction_interval", partial(path.prediction_interval, data), None),
        ("crossing", path.crossing, None),
        ("summary of 3 taus", partial(path.summary, nid), "summary(h, se = 'nid')"),
        ("compare", result.compare, None),
        (
            "plot",
            lambda: render_figure(path.plot(se=nid)),
            "png(tempfile()); plot(summary(h, se = 'nid')); dev.off()",
        ),
        ("plot_fit", lambda: render_figure(path.plot_fit("X1")), None),
    ]:
        peer_times = {"quantreg": time_r_code(code, y, X, setup=setup)} if code else {}
        print_timing(f"{label}, 30,000 x 8", time_job(job), **peer_times)
