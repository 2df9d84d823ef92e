"""Small inputs on which other libraries fail."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import METHODS, make_base_frame, solve_full_lp

from qrci import QuantReg, errors

parametrize_methods = pytest.mark.parametrize("se", METHODS)


def fit_formula(data, tau=0.5, formula="y ~ x", **options):
    return QuantReg.from_formula(formula, data, **options).fit(tau)


def test_small_sample_objective_matches_highs():
    result = fit_formula(make_base_frame(15), 0.6)
    assert_allclose(result.objective, solve_full_lp(result.model.endog, result.model.exog, 0.6)[0])


def test_line_interpolates_two_points_and_satisfies_the_quantile_bound():
    residuals = fit_formula(make_base_frame(60), 0.8).resid
    assert (residuals > 0).sum() <= 12
    assert (residuals == 0).sum() == 2


def test_collinearity_error_names_the_columns():
    data = make_base_frame(60).assign(odd=lambda d: d.i % 2, even=lambda d: 1 - d.i % 2)
    with pytest.raises(errors.CollinearityError, match=r"'even' is collinear.*'Intercept', 'odd'"):
        fit_formula(data, formula="y ~ x + odd + even")


@parametrize_methods
def test_raw_cubic_interval_matches_the_centred_cubic(se):
    data, formula = make_base_frame(2000), "y ~ t + I(t**2) + I(t**3)"
    result = fit_formula(data.assign(t=10 * data.i), 0.1, formula)
    centred = fit_formula(data.assign(t=data.i / 1000 - 1), 0.1, formula)
    assert round(result.objective, 1) == 375.5
    assert_allclose(result.conf_int(se=se).iloc[3] * 1e12, centred.conf_int(se=se).iloc[3], 1e-5)


@parametrize_methods
@pytest.mark.parametrize(("y_scale", "x_scale"), [(1e-9, 1), (1e9, 1), (1, 1e-9), (1, 1e9)])
def test_inference_is_scale_equivariant(se, y_scale, x_scale):
    data = make_base_frame(60)
    expected = fit_formula(data, 0.3).infer(se).summary_frame()
    scaled = (
        fit_formula(data.assign(x=data.x * x_scale, y=data.y * y_scale), 0.3)
        .infer(se)
        .summary_frame()
    )
    for column in ("coef", "se", "lower", "upper"):
        scaled[column] *= [1 / y_scale, x_scale / y_scale]
    assert_allclose(scaled, expected, rtol=1e-7)


@parametrize_methods
def test_perfect_fit_has_coefficients_and_no_inference(se):
    result = fit_formula(make_base_frame(60).assign(y=lambda d: 3 + 2 * d.i), formula="y ~ i")
    assert list(result.params) == [3, 2]
    with pytest.raises(errors.InferenceError, match="no residual variation"):
        result.infer(se)
    with pytest.warns(errors.InferenceWarning, match="no residual variation"):
        assert "3.000" in result.summary(se).as_text()


@parametrize_methods
def test_empty_tail_raises_inference_error(se):
    with pytest.raises(errors.InferenceError, match="too few points lie in the tail"):
        fit_formula(make_base_frame(15), 0.95).infer(se)


@pytest.mark.parametrize(
    "tau", [0, 1, 50, np.nan, 1e-12, -0.1, "0.5", [], [0.5, 0.5], [0.5, 1], [[0.5]]]
)
def test_invalid_tau_raises_value_error(tau):
    with pytest.raises(ValueError, match="tau must"):
        fit_formula(make_base_frame(15), tau)


def test_unknown_keyword_raises_type_error(engel_model):
    with pytest.raises(TypeError, match="quantile"):
        engel_model.fit(quantile=0.9)
    with pytest.raises(TypeError, match="no option 'n_boot'"):
        engel_model.fit().summary(se="nid", n_boot=9)


@parametrize_methods
def test_weighted_intervals_match_scaled_rows_for_any_weight_scale(se):
    data = make_base_frame(60).assign(w=lambda d: 1 + d.i % 4)
    result = fit_formula(data, weights="w")
    assert round(result.params["x"], 3) == 2.881
    scaled_rows = QuantReg(data.y * data.w, np.column_stack([data.w, data.w * data.x])).fit()
    assert_allclose(result.conf_int(se=se), scaled_rows.conf_int(se=se), 1e-7)
    assert_allclose(
        fit_formula(data, weights=data.w * 1e-7).conf_int(se=se), result.conf_int(se=se)
    )


def test_frequency_weights_give_the_standard_errors_of_repeated_rows():
    result = fit_formula(data := make_base_frame(61), freq_weights=1 + data.i % 4)
    assert round(result.infer("nid").bse["x"], 3) == 0.208


def test_non_unique_solution_is_independent_of_row_order_and_reported_once():
    data = pd.DataFrame({"y": [1, 2, 5, 9, 3, 4, 10, 12], "x": [0] * 4 + [1] * 4})
    for seed in range(8):
        result = fit_formula(data.sample(frac=1, random_state=seed))
        assert (result.objective, list(result.params), result.is_unique) == (13, [2, 2], False)
    assert result.summary().as_text().count("not unique") == 1


@parametrize_methods
def test_intercept_only_model_has_a_complete_summary_frame(se):
    table = fit_formula(data := make_base_frame(61), formula="y ~ 1").infer(se).summary_frame()
    assert list(table) == list(fit_formula(data).infer(se).summary_frame())
    assert table.lower.item() < data.y.median() < table.upper.item()
    if se in ("riid", "rnid"):
        # 30.5 +/- t(60) sqrt(61) / 2 lies in the 23rd and the 39th order statistics.
        assert_allclose(table[["lower", "upper"]].iloc[0], np.sort(data.y)[[22, 38]])


@parametrize_methods
def test_point_mass_warns_and_omits_pvalues(se):
    i = np.arange(1, 61)
    result = fit_formula({"y": np.where(i % 5 < 3, 0, i % 7 + 1), "x": i % 2}, 0.25)
    with pytest.warns(errors.InferenceWarning, match="point mass"):
        assert "P>|t|" not in result.summary(se).as_text()


def test_two_row_dummy_reports_an_unbounded_interval_and_singular_resamples():
    result = fit_formula(make_base_frame(60).assign(d=lambda d: 1.0 * (d.i <= 2)), 0.9, "y ~ x + d")
    with pytest.warns(errors.InferenceWarning, match="for 'd', so few rows"):
        assert result.conf_int(se="riid").loc["d", 1] == np.inf
    table = result.compare(["xy", "riid"])
    with pytest.warns(errors.InferenceWarning):
        singular_count = 999 - len(result.infer("xy").draws)
    assert 90 < singular_count < 170  # (58/60)**60 of 999
    assert (
        f"{singular_count} of 999 resamples had a singular design" in table.loc[("d", "xy"), "note"]
    )
    assert np.isfinite([axis.get_xlim() for axis in table.plot().axes]).all()


@parametrize_methods
def test_single_row_level_has_nan_inference_for_its_coefficient_only(se):
    data = make_base_frame(61).assign(d=lambda d: 1.0 * (d.i == 61))
    with pytest.warns(
        errors.InferenceWarning, match="for 'd', the standard error cannot be estimated"
    ):
        table = fit_formula(data, formula="y ~ x + d").infer(se).summary_frame()
    assert table.loc["d"].drop("coef").isna().all()
    expected_lengths = np.diff(fit_formula(data[:60]).conf_int(se=se))[:, 0]
    assert_allclose((table.upper - table.lower)[:2], expected_lengths, rtol=0.3)


def test_bootstrap_terminates_on_a_zero_inflated_response():
    data = make_base_frame(200).assign(y=lambda d: d.y.abs() * (d.i % 10 == 0))
    with pytest.raises(errors.InferenceError, match="point mass"):
        fit_formula(data).infer("wxy")
    assert (fit_formula(data, 0.92).infer("wxy").bse > 0).all()


def test_crossing_is_reported_and_removed_by_rearrangement():
    path = fit_formula(make_base_frame(15), np.arange(1, 10) / 10)
    with pytest.warns(errors.CrossingWarning, match="4 of 15 rows"):
        predictions = path.predict()
    assert list(path.crossing().index) == list(
        predictions.index[(np.diff(predictions) < -1e-9).any(axis=1)]
    )
    assert_array_equal(path.predict(rearrange=True), np.sort(predictions, axis=1))
    with pytest.warns(errors.InferenceWarning):
        assert "cross in 4 of 15" in path.summary("ker").as_text()


def test_indexes_may_be_shuffled_but_must_match():
    data = make_base_frame(60).assign(one=1.0)
    shuffled = data.set_axis(np.random.default_rng(0).permutation(60))
    assert_array_equal(
        QuantReg(shuffled.y, shuffled[["one", "x"]]).fit().bse, fit_formula(data).bse
    )
    with pytest.raises(errors.InputError, match="different indexes"):
        QuantReg(shuffled.y, data[["one", "x"]])


@pytest.mark.parametrize("column", ["x", "y"])
def test_infinite_value_error_names_the_column(column):
    data = make_base_frame(60)
    data.loc[3, column] = np.inf
    with pytest.raises(errors.InputError, match=f"'{column}' is infinite in 1 of 60 rows"):
        fit_formula(data)
    with pytest.raises(errors.InputError, match=f"'{column}' is infinite"):
        QuantReg(data.y, data[["x"]])


def test_predict_returns_nan_for_missing_values_and_rejects_unseen_levels():
    result = fit_formula(make_base_frame(60).assign(g=list("abc") * 20), formula="y ~ x + g")
    predictions = result.predict(
        pd.DataFrame({"x": [1, np.nan, 0], "g": ["b", "a", None]}, [7, 5, 6])
    )
    assert list(predictions.index) == [7, 5, 6]
    assert_allclose(predictions, [result.params.drop("g[T.c]").sum(), np.nan, np.nan])
    with pytest.raises(errors.InputError, match="'g' has the level 'z'"):
        result.predict({"x": [1], "g": ["z"]})
