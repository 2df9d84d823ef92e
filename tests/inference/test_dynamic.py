"""Absorbed effects with a lagged response, or with another column that depends on past errors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import make_dummies, solve_full_lp

from qrci import QuantReg, errors, inference

BOOT = inference.Boot(n_boot=60, n_jobs=1)


def make_dynamic_panel(units, periods, rho=0.8, seed=0):
    """y = effect + rho lag + e, from its stationary distribution, in shuffled rows."""
    rng = np.random.default_rng(seed)
    effect = rng.normal(size=units)
    y = [effect / (1 - rho) + rng.normal(size=units) / np.sqrt(1 - rho**2)]
    for _ in range(periods):
        y.append(effect + rho * y[-1] + rng.normal(size=units))
    period, unit = np.divmod(np.arange(units * periods), units)
    columns = {"y": np.ravel(y[1:]), "lag": np.ravel(y[:-1]), "x": rng.normal(size=len(unit))}
    return pd.DataFrame(columns | {"unit": unit, "period": period}).sample(frac=1, random_state=0)


def fit_panel(data, formula="y ~ lag + x | unit", **options):
    return QuantReg.from_formula(formula, data, **options).fit(se=BOOT)


def test_intervals_cover_the_coefficient_of_a_lag_and_are_short():
    results = [
        fit_panel(make_dynamic_panel(140, 7, seed=seed), time="period") for seed in range(30)
    ]
    lower, upper = np.transpose([result.conf_int().loc["lag"] for result in results])
    # At a true 95%, fewer than 26 of 30 are covered once in 60 times.
    assert np.count_nonzero((lower < 0.8) & (upper > 0.8)) >= 26
    assert np.mean(upper - lower) < 0.6
    assert np.mean([result.params["lag"] for result in results]) < 0.55


@pytest.mark.parametrize(("periods", "rho"), [(7, 0.3), (8, 0.8), (20, 0.5)])
def test_corrected_params_remove_most_of_the_bias_of_a_lag(periods, rho):
    result = fit_panel(make_dynamic_panel(30_000 // periods, periods, rho), time="period")
    assert abs(result.corrected_params["lag"] - rho) < 0.25 * abs(result.params["lag"] - rho)


def test_correction_of_a_lag_is_the_half_panel_jackknife_up_to_the_random_splits():
    data = make_dynamic_panel(60, 8)
    halves = make_dummies(2 * data["unit"] + (data["period"] >= 4))
    split = solve_full_lp(data["y"].to_numpy(), np.column_stack([data["lag"], halves]), 0.5)[1][0]
    result = fit_panel(data, "y ~ lag | unit", time="period")
    # The random splits enter with a weight under 1, and their mean has a standard error near 0.02.
    assert_allclose(result.corrected_params["lag"], 2 * result.params["lag"] - split, atol=0.04)


def test_intervals_and_tests_agree_and_standard_errors_include_the_bias():
    result = fit_panel(make_dynamic_panel(140, 7), time="period")
    assert_allclose(result.conf_int().mean(axis=1), result.corrected_params)
    upper = result.conf_int().loc["lag", 1]
    assert_allclose(result.t_test(f"lag = {upper}").pvalue, 0.05)
    assert_allclose(result.wald_test(f"lag = {upper}").pvalue, 0.05)
    assert result.bse["lag"] > abs(result.bias["lag"])
    assert f"'lag' is {result.corrected_params['lag']:.4g}" in " ".join(result.summary().notes)


def test_bias_does_not_depend_on_row_order_or_on_a_prior_inference():
    data = make_dynamic_panel(50, 7)
    inferred = fit_panel(data.sort_values(["unit", "period"]), time="period")
    inferred.infer()
    assert_allclose(fit_panel(data, time="period").bias, inferred.bias)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ lag + x | unit",
        "y ~ lag + x | unit + period",
        "y ~ lag + C(unit)",
        "I(y - lag) ~ lag | unit",
        "y ~ lag.astype('float32') | unit",
    ],
)
def test_lag_without_time_has_no_interval(formula):
    result = fit_panel(make_dynamic_panel(40, 7), formula)
    with pytest.raises(errors.InferenceError, match=r"lag of the response.*Pass time="):
        result.conf_int()
    with pytest.warns(errors.InferenceWarning, match="Pass time="):
        assert result.corrected_params.isna().all()


@pytest.mark.parametrize("value_count", [2, 5, 50])
def test_column_with_the_values_of_a_discrete_response_is_not_a_lag(value_count):
    rng = np.random.default_rng(0)
    y, x = rng.binomial(value_count - 1, rng.uniform(0.2, 0.8, (200, 1)), (2, 200, 7))
    copy = np.where(rng.random(y.shape) < 0.8, y, x)
    X = np.column_stack([x.ravel(), copy.ravel()])
    result = QuantReg(y.ravel(), X, absorb=np.arange(1400) // 7).fit()
    assert result.corrected_params.notna().all()


def test_feedback_other_than_a_lag_is_detected_with_time():
    data = make_dynamic_panel(1500, 7, 0.5)
    result = fit_panel(data.assign(lag=10 * data["lag"] + 3), time="period")
    lower, upper = result.conf_int().loc["lag"]
    assert result.params["lag"] < 0.03
    assert lower < 0.05 < upper
    assert_allclose(result.corrected_params["lag"], 0.05, atol=0.01)


def test_lag_with_three_periods_raises():
    with pytest.raises(errors.InferenceError, match=r"at least 4 periods.* is 3.0"):
        fit_panel(make_dynamic_panel(100, 3), time="period").infer()


def test_column_absorbed_by_half_panels_has_an_interval():
    data = make_dynamic_panel(80, 8).eval("treated = (unit < 40) & (period >= 4)")
    bounds = fit_panel(data, "y ~ lag + treated | unit", time="period").conf_int()
    assert np.isfinite(bounds).all(axis=None)


def test_corrected_result_of_a_lag_has_the_default_intervals():
    result = fit_panel(make_dynamic_panel(40, 7), time="period")
    bounds, corrected = result.conf_int(), result.correct_bias()
    assert_allclose(corrected.params, result.corrected_params)
    assert_allclose(corrected.conf_int(), bounds)
    assert corrected.bse["lag"] < result.bse["lag"]
    with pytest.raises(errors.InferenceError, match="Pass time="):
        fit_panel(make_dynamic_panel(40, 7)).correct_bias()
