"""A result has the same meaning on both sides of each size threshold."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import make_dummies, solve_full_lp, solve_lasso_lp
from scipy import sparse
from scipy.stats import norm

import qrci
from qrci import QuantReg, errors

parametrize_level_count = pytest.mark.parametrize("level_count", [100, 101])


def make_data(level_count, rows_per_level=3, seed=0):
    """Return y = x + noise, with a factor ``zip`` that has no effect."""
    rng = np.random.default_rng(seed)
    row = np.arange(level_count * rows_per_level)
    x, noise = rng.normal(size=(2, len(row)))
    zip_codes = [f"z{level:04}" for level in row % level_count]
    return pd.DataFrame({"x": x, "y": x + noise, "zip": zip_codes, "wave": row // level_count})


def make_design(data):
    return np.column_stack([np.ones(len(data)), make_dummies(data.zip)[:, 1:], data.x])


@parametrize_level_count
def test_fit_and_predict_match_the_fit_on_dummies(level_count):
    data = make_data(level_count)
    result = QuantReg.from_formula("y ~ x + zip", data).fit(0.9)
    min_loss, coef = solve_full_lp(data.y.to_numpy(), X := make_design(data), 0.9)
    assert_allclose([result.objective, result.params["x"]], [min_loss, coef[-1]])
    assert_allclose(result.predict(data), X @ coef)
    assert (result.df_model, result.df_resid) == (level_count, 2 * level_count - 1)


@parametrize_level_count
def test_lasso_penalizes_a_factor_that_the_user_did_not_absorb(level_count, tmp_path):
    data = make_data(level_count)
    model = QuantReg.from_formula("y ~ x + zip", data)
    fit, X = model.fit_regularized(0.9, 0.02), make_design(data)
    penalties = len(data) * 0.02 * X.std(axis=0)
    assert_allclose(fit.objective, solve_lasso_lp(data.y.to_numpy(), X, 0.9, penalties) / len(data))
    assert fit.fixed_effects == {}
    fit.save(tmp_path / "fit.json")
    for fitted in (fit, qrci.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(fitted.predict(data), X @ fit.params)
    assert model.fit_regularized(0.9).score(make_data(level_count, 30, seed=1)).r1.item() > 0.2
    assert_allclose(model.fit(0.9).predict(data), X @ solve_full_lp(data.y.to_numpy(), X, 0.9)[1])


@parametrize_level_count
def test_lasso_leaves_only_explicit_effects_unpenalized(level_count):
    data = make_data(level_count)
    for formula, unpenalized in [("y ~ x | zip", "zip"), ("y ~ x + zip | wave", "wave")]:
        fit = QuantReg.from_formula(formula, data).fit_regularized(0.9, 10)
        assert list(fit.fixed_effects) == [unpenalized]
        assert_allclose(
            fit.objective * len(data),
            solve_full_lp(data.y, make_dummies(data[unpenalized]), 0.9)[0],
        )


@pytest.mark.parametrize("level_count", [1000, 1001])
def test_lasso_penalizes_a_factor_that_is_the_only_term(level_count):
    data = make_data(level_count)
    fit = QuantReg.from_formula("y ~ zip", data).fit_regularized(0.9, 10)
    assert_allclose(fit.predict(data), np.quantile(data.y, 0.9, method="inverted_cdf"))


def test_lasso_suggests_absorbing_when_dummies_exceed_the_size_limit():
    model = QuantReg.from_formula("y ~ x + zip", make_data(5001))
    with pytest.raises(errors.SizeLimitError, match=r"5,001 levels of 'zip'.*absorb it after a \|"):
        model.fit_regularized(0.9, 0.1)


@parametrize_level_count
def test_constraints_can_name_the_intercept_and_the_dummies(level_count):
    data = make_data(level_count)
    model = QuantReg.from_formula("y ~ x + zip", data)
    X, y = make_design(data), data.y.to_numpy()
    result = model.fit(0.9, constraints="Intercept = 0, zip[T.z0001] = 0")
    assert_allclose(result.objective, solve_full_lp(y, X[:, 2:], 0.9)[0])
    expected = solve_full_lp(y - 2 * data.x, X[:, :-1], 0.9)[0]
    for constraints in ("x = 2", (np.eye(level_count + 1)[-1], 2, "=")):
        assert_allclose(model.fit(0.9, constraints=constraints).objective, expected)
    with pytest.raises(errors.InputError, match="Unknown term"):
        model.fit(0.9, constraints="w >= 0")


@parametrize_level_count
def test_noncrossing_orders_the_quantiles_of_every_level(level_count):
    model = QuantReg.from_formula("y ~ x + zip", make_data(level_count))
    assert len(model.fit([0.4, 0.6]).crossing())
    assert not len(model.fit([0.4, 0.6], noncrossing=True).crossing())


@parametrize_level_count
def test_grouped_fit_keeps_the_dummies(level_count):
    data = make_data(level_count, 6).assign(key=lambda data: data.wave % 2)
    fits = QuantReg.from_formula("y ~ x + zip", data, by="key").fit(0.9)
    expected = [
        solve_full_lp(group.y, make_design(group), 0.9)[0] for _, group in data.groupby("key")
    ]
    assert_allclose(fits.objective, expected)


def test_model_predict_refuses_to_omit_an_implicitly_absorbed_factor():
    model = QuantReg.from_formula("y ~ x + zip", make_data(101))
    with pytest.raises(errors.InputError, match="neither its effects nor the intercept"):
        model.predict(model.fit().params)


@pytest.mark.parametrize("column_count", [100, 101])
@pytest.mark.parametrize("is_absorbed", [False, True])
def test_sparse_design_matches_dense_design(column_count, is_absorbed):
    rng = np.random.default_rng(0)
    X = sparse.random_array((900, column_count), density=0.08, rng=rng, format="csr")
    y, unit = X @ np.ones(column_count) + rng.normal(size=900), np.arange(900) % 6

    def compute_results(convert):
        train, test = (
            {"absorb": unit[rows] if is_absorbed else None} for rows in (np.s_[:800], np.s_[800:])
        )
        model, new = QuantReg(y[:800], convert(X[:800]), **train), convert(X[800:])
        path = model.fit([0.3, 0.7])
        return [
            path.params,
            path.predict(new, rearrange=True, **test),
            path.score(new, y[800:], **test),
            path.centile(new, y=y[800:], **test),
            path[0.3].prediction_interval(new, 0.2, **test),
            path[0.3].prediction_interval(new, 0.2, calibration=(new, y[800:]), **test),
            model.fit_regularized(0.3, 0.02).predict(new, **test),
        ]

    pairs = zip(compute_results(lambda X: X), compute_results(lambda X: X.toarray()), strict=True)
    for actual, expected in pairs:
        assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize("rows_per_level", [109, 111])
def test_prediction_interval_adapts_to_level_scale_near_the_tail_row_threshold(rows_per_level):
    """Ten effects and one slope require 1,100 rows for five rows each in a tail of 5%."""
    rng = np.random.default_rng(0)
    level = np.arange(10 * rows_per_level) % 10
    x, noise = rng.normal(size=(2, len(level)))
    scales = np.geomspace(0.5, 2, 10)
    result = QuantReg(x + scales[level] * noise, x, absorb=level).fit()
    interval = result.prediction_interval(np.zeros((10, 1)), 0.1, absorb=np.arange(10))
    coverage = norm.cdf(interval.upper / scales) - norm.cdf(interval.lower / scales)
    # A common width would overcover the three narrowest and undercover the three widest.
    assert_allclose([coverage[:3].mean(), coverage[-3:].mean()], 0.9, atol=0.05)


@parametrize_level_count
@pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")
def test_summary_can_drop_the_factor_and_the_intercept(level_count):
    result = QuantReg.from_formula("y ~ x + zip", make_data(level_count)).fit()
    assert [row[0] for row in result.summary(drop=["Intercept", "zip"], n_boot=20).rows] == ["x"]


def test_equal_slopes_names_a_factor_that_is_absorbed_for_its_size():
    y, x = np.random.default_rng(0).normal(size=(2, 1010))
    model = QuantReg.from_formula("y ~ x + C(g)", {"y": y, "x": x, "g": np.arange(1010) // 10})
    assert "without g" in repr(model.fit([0.3, 0.7]).test_equal_slopes(n_boot=40))
