"""LocationScaleQuantReg, against dummy variables, scipy's L-moments and known quantiles."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.linalg import toeplitz

import qrci
from qrci import LocationScaleQuantReg
from qrci._estimators.location_scale.levels import Levels
from qrci._solver import Problem
from qrci.errors import InferenceError, InferenceWarning, InputError

TAUS = [0.05, 0.5, 0.95]
# Skewed errors with the mean 0, and their mean absolute value.
ERRORS = stats.gamma(2, -2, 1)
MEAN_DEVIATION = 8 / np.e**2
TRUE_SLOPES = 1 + ERRORS.ppf(TAUS)


def make_panel(sizes, seed=0):
    """Return a panel in which x adds 1 to the location, and 1 to the factor on the errors."""
    rng = np.random.default_rng(seed)
    unit = np.repeat(np.arange(len(sizes)), sizes)
    n, (location, scale) = len(unit), rng.random((2, len(sizes)))[:, unit]
    frame = pd.DataFrame({"unit": unit, "x": rng.uniform(0, 3, n), "z": rng.normal(size=n)})
    frame["year"], frame["w"] = frame.groupby("unit").cumcount(), rng.uniform(1, 3, n)
    frame["mean"], frame["factor"] = 3 * location + frame.x, 0.5 + scale + frame.x
    return frame.assign(y=frame["mean"] + frame.factor * ERRORS.rvs(n, random_state=rng))


def fit_formula(frame, formula="y ~ x + z | unit", tau=TAUS, **arguments):
    return LocationScaleQuantReg.from_formula(formula, frame, **arguments).fit(tau)


@pytest.fixture(scope="module")
def panel():
    return make_panel(np.resize([3, 5, 8, 12], 40))


@pytest.mark.filterwarnings("ignore::qrci.errors.CrossingWarning")
@pytest.mark.parametrize("factors", [[], ["unit"], ["unit", "year"]])
@pytest.mark.parametrize("weights", [None, "w"])
def test_uncorrected_fit_matches_dummy_variable_regressions(panel, factors, weights):
    terms, w = " + ".join(["x", "z", *(f"C({f})" for f in factors)]), panel.w ** bool(weights)
    location = smf.wls(f"y ~ {terms}", panel, weights=w).fit()
    is_positive = location.resid >= 0
    response = 2 * location.resid * (is_positive - np.average(is_positive, weights=w))
    scale = smf.wls(f"r ~ {terms}", panel.assign(r=response), weights=w).fit()
    q = np.quantile(location.resid / scale.fittedvalues, TAUS, weights=w, method="inverted_cdf")
    model = LocationScaleQuantReg.from_formula(
        "y ~ x + z", panel, absorb=factors or None, weights=weights
    )
    result = model.fit(TAUS, correct_bias=False)
    assert_allclose(result.location_params.x, location.params.x)
    assert_allclose(result.scale_params.x, scale.params.x)
    assert_allclose(result.params.loc["x"], location.params.x + q * scale.params.x)
    assert_allclose(model.fit(TAUS).uncorrected_params, result.params)
    expected = location.fittedvalues.to_numpy()[:, None] + np.outer(scale.fittedvalues, q)
    assert_allclose(result.predict(panel), expected)
    assert result.nonpositive_scale_count == (scale.fittedvalues <= 0).sum()


def test_sandwich_errors_match_statsmodels_clusters(panel):
    options = {"groups": panel.unit, "use_correction": False}
    location = smf.wls("y ~ x + z + C(unit)", panel, weights=panel.w).fit(
        cov_type="cluster", cov_kwds=options
    )
    expected = location.bse[["x", "z"]] * np.sqrt(40 / 39)
    assert_allclose(fit_formula(panel, weights="w").location_bse, expected)


@pytest.mark.parametrize("size", [3, 4, 7, 60])
def test_pseudo_values_match_jackknife_of_scipy_l_moments(size):
    values = np.random.default_rng(size).exponential(size=size)
    levels, orders = Levels(Problem(np.ones((size, 1)), values)), np.arange(2, min(size, 7))
    pseudo_values = levels.compute_pseudo_values(levels.rank_rows(values), values, 6)
    subsets = np.array([np.delete(values, i) for i in range(size)])
    expected = size * stats.lmoment(values, orders, standardize=False)
    expected = expected - (size - 1) * stats.lmoment(subsets, orders, axis=1, standardize=False).T
    assert_allclose(pseudo_values[:, : len(orders)], expected, atol=1e-9)


@pytest.mark.parametrize(
    "sizes", [[5] * 8000, [1, 2, 3, 4, 15] * 1600], ids=["5 rows", "unbalanced"]
)
def test_correction_removes_the_bias_of_short_levels(sizes):
    frame = make_panel(sizes)
    result = fit_formula(frame, "y ~ x | unit + year")
    # The sampling errors are about 0.02, 0.02 and 0.06.
    tolerances = [0.1, 0.1, 0.25]
    assert (abs(result.params.loc["x"] - TRUE_SLOPES) < tolerances).all()
    assert (abs(result.uncorrected_params.loc["x"] - TRUE_SLOPES) > tolerances).all()
    assert_allclose(result.scale_params.x, MEAN_DEVIATION, rtol=0.06)
    true_means = frame["mean"].mean() + frame.factor.mean() * ERRORS.ppf(TAUS)
    assert_allclose(result.fittedvalues.mean(), true_means, atol=0.25)


@pytest.mark.parametrize("absorb", [None, np.arange(1000) // 5], ids=["no effects", "5 rows"])
def test_standard_errors_match_the_sampling_error(absorb):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, 1000)
    responses = (1 + x) * ERRORS.rvs((100, 1000), random_state=rng)
    X = np.column_stack([x, np.ones(1000)])
    results = [LocationScaleQuantReg(y, X, absorb=absorb).fit(TAUS) for y in responses]
    errors = np.mean([result.infer(n_boot=99).bse for result in results[:12]], axis=0)
    # The standard deviation of 100 estimates has a relative error of 7%.
    assert_allclose(
        errors, np.std([result.estimate.coef.T for result in results], axis=0), rtol=0.25
    )


def test_intervals_allow_for_the_bias_that_three_rows_leave():
    frame = make_panel([3] * 6000)
    noise = np.random.default_rng(1).laplace(size=len(frame))
    result = fit_formula(frame.assign(y=frame.factor * noise), "y ~ x | unit", 0.75)
    lower, upper = result.conf_int(n_boot=199).loc["x"]
    assert lower < np.log(2) < upper


def test_fit_is_invariant_to_row_order_labels_and_units(panel):
    expected = fit_formula(panel)
    shuffled = panel.sample(frac=1, random_state=0)
    shuffled = shuffled.assign(y=(shuffled.y + 1e6) * 1e-9, x=shuffled.x * 1e9, unit=-shuffled.unit)
    result, units = fit_formula(shuffled), np.array([1e18, 1e9])
    assert_allclose(result.params.T * units, expected.params.T, atol=1e-7)
    assert_allclose(result.scale_bse * units, expected.scale_bse, rtol=1e-6)


def test_frequency_weights_equal_repeated_rows(panel):
    counts = 1 + panel.index % 3
    result, expected = (
        fit_formula(panel, freq_weights=counts),
        fit_formula(panel.loc[panel.index.repeat(counts)]),
    )
    assert_allclose(result.params, expected.params)
    assert_allclose(result.uncorrected_params, expected.uncorrected_params)
    assert_allclose(result.scale_bse, expected.scale_bse, rtol=0.02)


def test_singletons_do_not_change_the_slopes(panel):
    singletons = panel.head(30).assign(unit=100 + np.arange(30))
    result, expected = fit_formula(pd.concat([panel, singletons])), fit_formula(panel)
    assert_allclose(result.uncorrected_params, expected.uncorrected_params)
    assert_allclose(result.params, expected.params, rtol=1e-5)
    assert result.nonpositive_scale_count == expected.nonpositive_scale_count


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_dummies_are_corrected_like_absorbed_effects(convert):
    frame = make_panel([4, 7] * 55)
    X = convert(np.column_stack([frame.x, pd.get_dummies(frame.unit)]))
    result, expected = (
        LocationScaleQuantReg(frame.y, X).fit(0.95),
        fit_formula(frame, "y ~ x | unit", 0.95),
    )
    assert_allclose(result.uncorrected_params.iloc[0], expected.uncorrected_params.x)
    assert_allclose(result.params.iloc[0], expected.params.x, rtol=0.03)


def test_weights_undo_sampling_on_the_error():
    frame = make_panel([40] * 1500)
    frame["w"] = np.where(frame.y > frame["mean"], 3, 1)
    sample = frame[np.random.default_rng(1).random(len(frame)) < 1 / frame.w]
    result = fit_formula(sample, "y ~ x | unit", 0.5, weights="w")
    assert result.error_quantile == pytest.approx(ERRORS.median() / MEAN_DEVIATION, abs=0.03)


def test_lag_is_corrected_with_time_and_has_no_interval_without():
    frame = make_panel([12] * 500)
    y = frame.y.to_numpy().reshape(-1, 12).copy()
    for t in range(1, 12):
        y[:, t] += 0.5 * y[:, t - 1]
    frame = frame.assign(y=y.ravel(), lag=np.roll(y, 1).ravel())[frame.year > 1]
    result = fit_formula(frame, "y ~ lag + x | unit", 0.5, time="year")
    assert abs(result.params.lag - 0.5) < 0.04 < abs(result.uncorrected_params.lag - 0.5)
    with pytest.warns(InferenceWarning, match="Pass time="):
        summary = (result := fit_formula(frame, "y ~ lag + x | unit", 0.5)).summary()
    assert "Pass time=" in " ".join(summary.notes)
    assert result.location_bse.isna().all()


def test_serial_correlation_is_corrected_with_time_and_reported_without():
    frame, root = make_panel([6] * 3000), np.linalg.cholesky(toeplitz(0.5 ** np.arange(6)))
    noise = np.random.default_rng(1).normal(size=(3000, 6)) @ root.T
    frame["y"] = frame.factor * noise.ravel()
    # The sampling error is about 0.025, and the uncorrected bias 0.12.
    result = fit_formula(frame.sample(frac=1, random_state=0), "y ~ x | unit", time="year")
    assert result.scale_params.x == pytest.approx(np.sqrt(2 / np.pi), abs=0.06)
    notes = fit_formula(frame, "y ~ x | unit", 0.5).summary(n_boot=20).notes
    assert "correlated errors (0." in " ".join(notes)


def test_summary_reports_a_column_that_changes_the_skewness():
    frame = make_panel([12] * 600)
    assert fit_formula(frame).test_specification().pvalue > 0.01
    noise = np.random.default_rng(1).normal(size=len(frame))
    result = fit_formula(frame.assign(y=noise + frame.x * np.exp(noise) / 2))
    assert result.test_specification().strongest_term == "skewness on x"
    assert "contradict the location-scale model" in " ".join(result.summary(n_boot=20).notes)


def test_scale_that_is_not_identified_raises(panel):
    with pytest.raises(InputError, match="at least 3 observations"):
        fit_formula(make_panel([2] * 50))
    frame = make_panel([2, 5] * 30)
    with pytest.raises(InputError, match="at least 3 observations"):
        fit_formula(frame.assign(z=frame.z * (frame.unit % 2 == 0)))
    with pytest.raises(InputError, match="fits every row exactly"):
        fit_formula(panel.assign(y=panel.x + panel.unit))
    with pytest.raises(InferenceError, match="correct_bias=True"):
        _ = LocationScaleQuantReg.from_formula("y ~ x | unit", panel).fit(correct_bias=False).bias


def test_groups_of_by_match_separate_fits(panel):
    fits = fit_formula(panel, by=panel.unit // 20)
    expected = fit_formula(panel[panel.unit >= 20])
    assert_allclose(fits[1].params, expected.params)
    assert_allclose(fits[1].location_scale_frame(), expected.location_scale_frame())


def test_prediction_intervals_cover_new_rows_of_known_units():
    frame = make_panel([16] * 150)
    training, new = frame[frame.year < 8], frame[frame.year >= 8]
    bounds = fit_formula(training, tau=0.5).prediction_interval(new, alpha=0.2)
    assert new.y.between(bounds["lower"], bounds["upper"]).mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.filterwarnings("ignore::qrci.errors.CrossingWarning")
def test_saved_and_pickled_results_match(panel, tmp_path):
    result = fit_formula(panel, "y ~ x + z | unit + year")
    summary = str(result.summary())
    result.save(tmp_path / "fit.json")
    for copy in (qrci.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(result))):
        assert str(copy.summary()) == summary
        assert_allclose(copy[0.95].location_scale_frame(), result.location_scale_frame())
        assert_allclose(copy[0.95].uncorrected_params, result.uncorrected_params[0.95])
        assert_allclose(copy.predict(panel), result.predict(panel))
