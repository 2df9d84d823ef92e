import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from maketables import ETable
from numpy.testing import assert_allclose
from oracles import compute_check_loss, make_balanced_panel, make_linear_data
from scipy.stats import norm
from sklearn import linear_model
from sklearn.model_selection import GroupKFold, cross_val_predict

from qrci import QuantReg, errors
from qrci.sklearn import QuantileRegressor, QuantileRegressorCV


def make_three_effect_data(n, p, seed=0):
    """Return y and X, where only x1, x2 and x3 have nonzero coefficients."""
    X = make_linear_data(n, p, seed)[1]
    return X[:, 1:4] @ [2, -1.5, 1] + np.random.default_rng([1, seed]).normal(size=n), X


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("intercept", [True, False])
def test_alpha_has_the_scale_of_scikit_learn(container, intercept):
    (y, X), weights = make_three_effect_data(120, 200), np.linspace(0.1, 3, 120)
    X = X[:, 1:] * (np.abs(X[:, 1:]) > 1.7)
    options = {"alpha": 0.02, "fit_intercept": intercept}
    estimator = QuantileRegressor(quantile=[0.8, 0.3], **options).fit(container(X), y, weights)
    reference = linear_model.QuantileRegressor(quantile=0.3, **options).fit(X, y, weights)
    assert_allclose(estimator.coef_[1], reference.coef_, atol=1e-9)
    assert_allclose(estimator.predict(X)[:, 1], reference.predict(X), atol=1e-9)
    model = QuantReg(y, np.column_stack([np.ones((120, int(intercept))), X]), weights=weights)
    fit = model.fit_regularized(0.3, 0.02, standardize=False)
    assert_allclose(fit.params[int(intercept) :], reference.coef_, atol=1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"alpha": "bic"}, {"alpha": "pivotal"}, {"penalty_weights": "adaptive"}]
)
def test_alpha_rule_selects_true_columns_for_any_scale_and_row_order(options):
    y, X = make_three_effect_data(150, 30)
    fit = QuantReg(y, X).fit_regularized(**options)
    scales, order = np.geomspace(1, 1e7, 30), np.random.default_rng(0).permutation(150)
    transformed_fit = QuantReg(y[order] / 1e4, (X * scales)[order]).fit_regularized(**options)
    assert {"x1", "x2", "x3"} <= set(fit.selected)
    assert len(fit.selected) <= (4 if "alpha" in options else 18)
    assert_allclose(transformed_fit.params * scales * 1e4, fit.params, atol=1e-7)


def test_cross_validation_holds_out_whole_groups():
    (y, X), groups, alphas = make_three_effect_data(125, 8), np.arange(125) % 5, [0.1, 0.01]
    fit = QuantReg(y, X, groups=groups).fit_regularized(0.3, alphas, standardize=False)
    estimator = QuantileRegressorCV(quantile=0.3, alphas=alphas).fit(X[:, 1:], y, groups=groups)
    expected = []
    for alpha in alphas:
        reference = linear_model.QuantileRegressor(quantile=0.3, alpha=alpha)
        residuals = y - cross_val_predict(reference, X[:, 1:], y, groups=groups, cv=GroupKFold(5))
        expected.append(np.mean(residuals * (0.3 - (residuals < 0))))
    assert_allclose(fit.criterion["loss"], expected, 1e-8)
    assert_allclose(estimator.loss_path_, expected, 1e-8)
    assert fit.alpha == estimator.alpha_ == alphas[np.argmin(expected)]


def test_pivotal_alpha_is_a_quantile_of_the_maximum_score():
    """For independent columns, it is the maximum of p normals with variance tau (1 - tau) / n."""
    y, X = make_three_effect_data(2000, 51)
    expected = 1.1 * norm.ppf((1 + 0.9 ** (1 / 50)) / 2) * np.sqrt(0.2 * 0.8 / 2000)
    assert_allclose(QuantReg(y, X).fit_regularized(0.2, "pivotal").alpha, expected, 0.04)
    # A cluster of five copies of a row has the same information as the row.
    rows = np.repeat(np.arange(2000), 5)
    clustered_fit = QuantReg(y[rows], X[rows], groups=rows).fit_regularized(0.2, "pivotal")
    assert_allclose(clustered_fit.alpha, expected, 0.08)


def test_frequency_weights_match_repeated_rows():
    (y, X), counts = make_three_effect_data(60, 90), np.arange(60) % 3 + 1
    rows = np.repeat(np.arange(60), counts)
    fit = QuantReg(y, X, freq_weights=counts).fit_regularized(0.31, 0.05)
    repeated = QuantReg(y[rows], X[rows], collinear="keep").fit_regularized(0.31, 0.05)
    assert_allclose(fit.params, repeated.params, atol=1e-9)
    penalty = 0.05 * X[rows].std(axis=0) @ fit.params.abs()
    loss = compute_check_loss(y[rows], X[rows], fit.params, 0.31)
    assert_allclose(fit.objective, loss / len(rows) + penalty)


def test_penalty_weight_zero_unpenalizes_and_infinity_excludes_a_column(mixed_dtype_frame):
    data = mixed_dtype_frame
    model = QuantReg.from_formula("y ~ x + z + g + k", data)
    fit = model.fit_regularized(0.37, 10, penalty_weights={"g": 0, "x": np.inf})
    assert_allclose(fit.predict(data), QuantReg.from_formula("y ~ g", data).fit(0.37).predict(data))
    assert model.fit_regularized(alpha=0.01, penalty_weights={"x": np.inf}).params.x == 0


def test_refit_matches_the_selected_model_and_warns_on_inference(mixed_dtype_frame):
    data = mixed_dtype_frame
    fit = QuantReg.from_formula("y ~ k + x + g + z", data).fit_regularized(0.37, "pivotal")
    assert fit.selected == ["x", "z"]
    refit = pickle.loads(pickle.dumps(fit)).refit()
    assert_allclose(
        refit.predict(data), QuantReg.from_formula("y ~ x + z", data).fit(0.37).predict(data)
    )
    with pytest.warns(errors.InferenceWarning, match="chosen by a lasso"):
        refit.conf_int(se="nid")
    with pytest.raises(errors.InferenceError, match="unpenalized="):
        fit.conf_int()


def test_double_selection_covers_where_the_lasso_estimate_is_biased():
    covered, naive_covered = [], []
    for seed in range(40):
        rng, X = np.random.default_rng([2, seed]), make_linear_data(200, 301, seed)[1]
        X[:, 6] += 0.5 * (confounders := X[:, 1:6].sum(axis=1))
        y = X[:, 6] + 0.4 * confounders + rng.normal(size=200)
        fit = QuantReg(y, X).fit_regularized(alpha=0.14, unpenalized="x6")
        intervals = fit.conf_int(n_boot=99)
        assert intervals.drop("x6").isna().all(axis=None)
        covered.append(intervals.loc["x6", 0] < 1 < intervals.loc["x6", 1])
        naive_covered.append(
            abs(fit.params.x6 - 1) < (intervals.loc["x6", 1] - intervals.loc["x6", 0]) / 2
        )
    assert sum(covered) >= 35
    assert sum(naive_covered) <= 10


def test_cross_validation_includes_absorbed_effects():
    data = make_balanced_panel(40, 6).assign(
        noise=np.sin(np.arange(240.0) ** 2), level=lambda d: d.unit % 3
    )
    model = QuantReg.from_formula("y ~ x + z + noise + level | unit", data, collinear="keep")
    fit = model.fit_regularized(alpha=[1, 0.03], cv=3, unpenalized="x")
    assert fit.alpha == 0.03
    assert fit.params.level == 0
    assert_allclose(fit.predict(data), data.y - fit.resid, atol=1e-9)
    assert "double selection" in " ".join(fit.summary(n_boot=49).notes)


def test_multiple_taus_match_single_tau_fits():
    model = QuantReg(*make_three_effect_data(100, 12))
    fits = model.fit_regularized([0.8, 0.2])
    pd.testing.assert_series_equal(
        fits.params[0.2], model.fit_regularized(0.2).params, check_names=False
    )
    assert fits.selected[0.8] == fits[0.8].selected
    assert (np.diff(fits.predict(rearrange=True)) <= 0).all()
    assert fits.path.shape == (100, 12)
    assert len(fits.plot().axes) == 4
    assert "Alpha" in fits.summary().as_text()


def test_unpenalized_fit_of_a_wide_model_raises_and_suggests_the_lasso():
    model = QuantReg(*make_three_effect_data(20, 6000))
    with pytest.raises(errors.InputError, match=r"too few rows: 20, for 6,000 .* fit_regularized"):
        model.fit()
    assert len(model.fit_regularized(alpha=0.2).selected) < 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": -1}, "alpha must be"),
        ({"alpha": [0.1, np.nan]}, "alpha must be"),
        ({"alpha": [0, 0, 1, 1]}, "use penalty_weights"),
        ({"alpha": None}, "alpha must be"),
        ({"alpha": "aic"}, "Did you mean 'bic'"),
        ({"unpenalized": "xx"}, "Unknown term 'xx'"),
        ({"unpenalized": ["x", "I(2 * x)"]}, "must be independent"),
        ({"penalty_weights": [1, 1]}, "each of the 4 columns"),
        ({"penalty_weights": {"x": -1}}, "0 or more"),
        ({"penalty_weights": "adaptive", "alpha": "pivotal"}, "depends on the response"),
        ({"cv": 1}, "at least 2"),
    ],
)
def test_invalid_options_raise_input_error(mixed_dtype_frame, options, message):
    model = QuantReg.from_formula("y ~ x + z + I(2 * x)", mixed_dtype_frame, collinear="keep")
    with pytest.raises(errors.InputError, match=message):
        model.fit_regularized(**options)


def test_regression_table_reports_the_debiased_estimate(mixed_dtype_frame):
    model = QuantReg.from_formula("y ~ x + I(x + z)", mixed_dtype_frame)
    fit = model.fit_regularized(0.5, 0.3, unpenalized="x")
    cell = ETable([fit]).df.loc[("coef", "x")].item()
    assert abs(fit.params.x - fit.debiased_params.x) > 0.1
    assert cell.startswith(f"{fit.debiased_params.x:.3f}")
