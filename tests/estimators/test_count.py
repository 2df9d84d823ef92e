"""CountQuantReg, against HiGHS on the same jitters and against closed forms."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import qrci
from qrci import CountQuantReg, QuantReg, _parallel
from qrci._estimators.count import CountEstimator, _fit_integrated
from qrci._solver.refit import jitters as jitter_module
from qrci._solver.refit.counts import CountProblem
from qrci._solver.status import FAILED
from qrci.errors import (
    FormatError,
    InferenceError,
    InferenceWarning,
    InputError,
    NothingEstimableError,
    SizeLimitError,
)
from qrci.inference import Boot

BOOTSTRAP = Boot(n_boot=60, n_jobs=1)


@pytest.fixture(scope="module")
def visits():
    rng, n = np.random.default_rng(0), 240
    data = pd.DataFrame({"x": rng.normal(size=n), "years": rng.uniform(0.5, 2, n)})
    data = data.assign(g=rng.choice(list("ab"), n), w=rng.uniform(0.5, 2, n), f=data.index % 3 + 1)
    return data.assign(y=rng.poisson(data.years * np.exp(0.9 + 0.4 * data.x)))


def create_model(data, formula="y ~ x", **options):
    return CountQuantReg.from_formula(formula, data, **{"exposure": "years"} | options)


def generate_uniforms(model, jitter_count):
    data = model.model_data
    counts = CountProblem(data.problem, np.log(data.auxiliary["exposure"]))
    jitters = jitter_module.Jitters(counts, jitter_count, _parallel.derive_seed(None))
    return jitters.compute_uniforms(np.arange(jitter_count), np.arange(len(data.y)))


def solve_dual_program(X, y, tau, weights):
    bounds = np.outer(weights, [tau - 1, tau])
    return -optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=bounds).eqlin.marginals


def compute_integrated_score(coef, X, data, tau, weights):
    """The estimating equation, with the jitter's distribution function from scipy."""
    quantiles = tau + data.years.to_numpy() * np.exp(X @ coef)
    return (weights * (tau - stats.uniform.cdf(quantiles, data.y))) @ X


@pytest.mark.filterwarnings("ignore:.*jittered fits is biased")
@pytest.mark.parametrize(
    ("tau", "multiplier", "does_kernel_fail"),
    [(0.05, 1, False), (0.5, 1, False), (0.9, 1, False), (0.5, 10**6, False), (0.3, 1, True)],
)
def test_estimate_is_the_mean_of_highs_fits(visits, monkeypatch, tau, multiplier, does_kernel_fail):
    if does_kernel_fail:
        failure = (None, None, None, [FAILED])
        monkeypatch.setattr(jitter_module.simplex, "refit_block", lambda *_: failure)
    model = create_model(visits.assign(y=visits.y * multiplier), weights="w")
    responses = np.log(np.maximum(model.endog + generate_uniforms(model, 6) - tau, 1e-5))
    offsets = np.log(visits.years.to_numpy())
    fits = [solve_dual_program(model.exog, y - offsets, tau, visits.w) for y in responses]
    assert_allclose(model.fit(tau, n_jitter=6).params, np.mean(fits, axis=0), atol=1e-9)


def test_jitters_are_stratified_by_row_and_uniform_across_rows(visits):
    uniforms = generate_uniforms(create_model(visits), 20)
    assert (np.arange(20) == np.sort((20 * uniforms).astype(int), axis=0).T).all()
    assert stats.kstest(uniforms[0], "uniform").pvalue > 0.01


def test_rng_selects_the_jitters_and_the_default_is_reproducible(visits):
    model = create_model(visits)
    default, other = model.fit(se=BOOTSTRAP), model.fit(rng=1)
    assert_array_equal(default.params, model.fit(n_jitter=50).params)
    assert 0 < (abs(other.params - default.params) / default.bse).max() < 0.25


def test_estimate_ignores_row_order_repeats_units_and_dtypes(visits):
    expected = create_model(visits, freq_weights="f").fit(0.7).params
    repeated = visits.loc[visits.index.repeat(visits.f)].sample(frac=1, random_state=0)
    assert_allclose(create_model(repeated.astype({"y": "Int16"})).fit(0.7).params, expected)
    scaled = create_model(repeated.assign(x=repeated.x * 1e9, years=repeated.years * 1e-9)).fit(0.7)
    assert_allclose(scaled.params * [1, 1e9] + [np.log(1e-9), 0], expected)


def test_default_is_the_closed_form_where_the_average_reaches_the_floor():
    y, tau = np.repeat([0, 1, 2], [170, 20, 10]), 0.1
    model = CountQuantReg(y, np.ones((200, 1)))
    result = model.fit(tau, se=Boot(n_boot=400, n_jobs=1))
    # The quantile of y + U is tau / P(y = 0), so the intercept is log(tau) plus a log odds.
    assert result.estimate.statistics["is_integrated"] == [True]
    assert_allclose(result.params, np.log(tau * 30 / 170), atol=1e-4)
    assert_allclose(result.bse, np.sqrt(1 / 30 + 1 / 170), rtol=0.1)
    with pytest.warns(InferenceWarning, match="biased.*Omit n_jitter"):
        averaged = model.fit(tau, n_jitter=50, se=BOOTSTRAP)
    assert averaged.params.item() < result.params.item() - 1
    with pytest.raises(NothingEstimableError, match="biased"):
        averaged.conf_int()


@pytest.mark.parametrize(("jitter_count", "variance"), [(1, 1 / 4), (50, 1 / 6)])
def test_standard_error_is_that_of_the_average(jitter_count, variance):
    # The median of y + U is 1.5, with density 1/3. The score has variance 1/4 for one jitter; its
    # integral is 1/2, 0 or -1/2, with variance 1/6. The excess over tau is 1.
    model = CountQuantReg(np.arange(3).repeat(300), np.ones((900, 1)))
    result = model.fit(n_jitter=jitter_count, se=Boot(n_boot=999, n_jobs=1))
    assert_allclose(result.bse, 3 * np.sqrt(variance / 900), rtol=0.07)


@pytest.mark.parametrize("multiplier", [1, 1000, 10**6])
def test_refits_solve_the_integrated_equation_with_zero_weights(visits, multiplier):
    data = visits.assign(y=visits.y * multiplier + visits.index % multiplier)
    model_data = create_model(data).model_data
    estimator, X = CountEstimator(), model_data.X
    estimate = estimator.fit_parameters(model_data, np.array([0.6]))
    estimate.statistics["is_integrated"][0] = True
    weights = np.random.default_rng(0).poisson(1, (4, len(X))).astype(float)
    weights[0] = 1
    draws = estimator.create_refitter(model_data, estimate)(weights)[:, 0]
    assert_allclose(draws[0], estimate.coef[0], atol=1e-6)
    center = _fit_integrated(model_data, estimate)[0]
    draws += model_data.problem.design.to_coefficients(center.step) - estimate.coef[0]
    for coef, row_weights in zip(draws, weights, strict=True):
        assert_allclose(compute_integrated_score(coef, X, data, 0.6, row_weights), 0, atol=1e-3)


def test_refit_without_a_levels_positive_counts_fails(visits):
    model_data = create_model(visits, "y ~ x + g").model_data
    estimate = CountEstimator().fit_parameters(model_data, np.array([0.5]))
    weights = np.array([visits.g == "a", (visits.g == "a") | (visits.y == 0), visits.x < 1], float)
    draws = CountEstimator().create_refitter(model_data, estimate)(weights)
    assert np.isnan(draws).all(axis=(1, 2)).tolist() == [True, True, False]


def test_level_of_zeros_has_no_standard_error_and_predicts_zero(visits):
    data = visits.assign(y=visits.y * (visits.g == "a"))
    with pytest.warns(InferenceWarning, match=r"for 'g\[T.b\]', only counts of zero"):
        result = create_model(data, "y ~ x + g").fit(0.7, se=BOOTSTRAP)
    with pytest.warns(InferenceWarning, match="only counts of zero"):
        assert result.bse.isna().tolist() == [False, True, False]
    assert not result.predict()[data.g == "b"].any()
    remainder = create_model(data[data.g == "a"]).fit(0.7)
    assert_allclose(result.params[["Intercept", "x"]], remainder.params, atol=0.02)
    assert "is 0 in all" in create_model(data, by="g").fit().reasons["b"]


def test_predictions_and_their_intervals_follow_the_link(visits):
    taus, new = np.array([0.25, 0.9]), visits.head(30).assign(years=np.geomspace(0.1, 50, 30))
    result = create_model(visits).fit(taus, se=BOOTSTRAP)
    X = np.column_stack([np.ones(30), new.x])
    linear = X @ result.params.to_numpy() + np.log(new[["years"]].to_numpy())
    assert_allclose(result.predict(new, scale="linear"), linear)
    expected = np.ceil(taus + np.exp(linear) - 1)
    assert_array_equal(result.predict(new), expected)
    assert_array_equal(result.predict(new[["x"]], exposure=new.years, scale="response"), expected)
    prediction = result.get_prediction(new, scale="linear")
    stderr = np.sqrt(((X @ result.cov_params().loc[0.9, 0.9].to_numpy()) * X).sum(axis=1))
    assert_allclose(prediction.se[0.9], stderr)
    assert_allclose(prediction.conf_int().mean(axis=1), linear.T.ravel())
    counts = result.get_prediction(new)
    assert_array_equal(counts.effect, expected.T.ravel())
    for simultaneous in (False, True):
        bounds = np.exp(prediction.conf_int(simultaneous=simultaneous)) + taus.repeat(30)[:, None]
        assert_array_equal(counts.conf_int(simultaneous=simultaneous), np.ceil(bounds - 1))


def test_new_rows_need_a_valid_exposure(visits):
    result, new = create_model(visits).fit(), visits.head(3)
    assert result.predict(new.assign(years=[1, np.nan, 2])).isna().tolist() == [False, True, False]
    for method in (result.predict, result.score, result.centile, result.prediction_interval):
        with pytest.raises(InputError, match="no column 'years' for the exposure"):
            method(new.drop(columns="years"))
    with pytest.raises(InputError, match="exposure must be positive"):
        result.predict(new, exposure=0)
    with pytest.raises(InputError, match="given as values"):
        create_model(visits, exposure=visits.years).fit().predict(new)
    for model in (create_model(visits, exposure=None), QuantReg.from_formula("y ~ x", visits)):
        with pytest.raises(InputError, match=r"exposure (has no effect|is for)"):
            model.fit().predict(new, exposure=2)
    constant = create_model(visits, exposure=4).fit()
    assert_array_equal(constant.predict(new), constant.predict(new, exposure=4))


def test_prediction_intervals_are_whole_numbers_that_cover(visits):
    rng = np.random.default_rng(1)
    new = pd.DataFrame({"x": rng.normal(size=2000), "years": rng.uniform(0.5, 2, 2000)})
    new["y"] = rng.poisson(new.years * np.exp(0.9 + 0.4 * new.x))
    result = create_model(visits).fit()
    for calibration in (None, new.head(500)):
        bounds = result.prediction_interval(new, 0.2, calibration=calibration)
        assert_array_equal(bounds, bounds.round().clip(0))
        assert 0.8 < new.y.between(bounds.lower, bounds.upper).mean() < 0.95
    arrays = CountQuantReg(visits.y, result.model.exog, exposure=visits.years).fit()
    X = np.column_stack([np.ones(2000), new.x])
    calibration = (X[:500], new.y[:500], None, None, None, new.years[:500])
    actual = arrays.prediction_interval(X, 0.2, exposure=new.years, calibration=calibration)
    assert_array_equal(actual, bounds)


def test_groups_and_saved_files_keep_the_exposure(visits, tmp_path):
    new, path = visits.assign(years=10 * visits.years), tmp_path / "counts.json"
    grouped = create_model(visits, by="g").fit([0.3, 0.8])
    separate = create_model(visits[visits.g == "b"]).fit([0.3, 0.8], se=BOOTSTRAP)
    is_member = new.g == "b"
    for scale in ("fitted", "linear"):
        expected = separate.predict(new[is_member], scale=scale)
        assert_allclose(grouped.predict(new, scale=scale)[is_member], expected)
    grouped.save(path)
    assert_array_equal(qrci.load(path).predict(new), grouped.predict(new))
    assert_array_equal(qrci.load(path)["b"].predict(new), separate.predict(new))
    columns = ["estimate", "se"]
    expected = separate.get_prediction(new).summary_frame()[columns]
    separate.save(path)
    for copy in (qrci.load(path), pickle.loads(pickle.dumps(separate))):
        assert_allclose(copy.get_prediction(new).summary_frame()[columns], expected)
        assert copy.summary().as_text() == separate.summary().as_text()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"exposure": -1}))
    with pytest.raises(FormatError, match="exposure is -1"):
        qrci.load(path)


def test_plot_fit_draws_counts_at_the_median_exposure(visits):
    result = create_model(visits.assign(years=10 * visits.years)).fit(0.8, se=BOOTSTRAP)
    [axes] = result.plot_fit(band="pointwise").axes
    x, y = axes.lines[-1].get_data()
    median = 10 * np.quantile(visits.years, 0.5, method="nearest")
    assert_array_equal(y, result.predict({"x": x}, exposure=median))
    assert not (axes.collections[-1].get_paths()[0].vertices[:, 1] % 1).any()


def test_measures_of_the_linear_program_raise(visits):
    result = create_model(visits).fit()
    for name in ("aic", "objective", "prsquared", "is_unique"):
        with pytest.raises(InferenceError, match="not defined"):
            getattr(result, name)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"y": -9}, "negative or fractional, such as -9.0"),
        ({"y": 0.5}, "such as 0.5.*exposure="),
        ({"y": 0}, "is 0 in all 240 rows"),
        ({"y": 10**10}, "exceeds the limit"),
        ({"years": 0}, "exposure must be positive and finite"),
        ({"years": -1}, "not its logarithm"),
        ({"years": np.inf}, "exposure must be positive and finite"),
    ],
)
def test_invalid_data_raise(visits, columns, message):
    with pytest.raises((InputError, SizeLimitError), match=message):
        create_model(visits.assign(**columns))


@pytest.mark.parametrize("jitter_count", [0, 2.5, True, 10**6])
def test_invalid_n_jitter_raises(visits, jitter_count):
    with pytest.raises((InputError, SizeLimitError), match="n_jitter"):
        create_model(visits).fit(n_jitter=jitter_count)
