"""Every pair of features, against HiGHS on the whole problem and against a loop over groups."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.linalg import block_diag
from scipy.optimize import linprog

import qrci
from qrci import QuantReg, errors

pytestmark = [
    pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning"),
    pytest.mark.filterwarnings("ignore::qrci.errors.CrossingWarning"),
]

ALPHA = 0.02
MODEL_OPTIONS = {
    "weights": {"weights": "w"},
    "freq_weights": {"freq_weights": "count"},
    "groups": {"groups": "cluster"},
    "time": {"time": "period"},
    "absorb": {"absorb": "unit"},
    "by": {"by": "region"},
}
FIT_OPTIONS = {
    "taus": {"tau": [0.43, 0.47, 0.52]},
    "noncrossing": {"tau": [0.43, 0.47, 0.52], "noncrossing": True},
    "constraints": {"constraints": "x + z <= 1, v >= 0.3"},
    "lasso": {"alpha": ALPHA, "standardize": False, "unpenalized": "x"},
}
PAIRS = list(combinations([*MODEL_OPTIONS, *FIT_OPTIONS], 2))
pairs = pytest.mark.parametrize("features", PAIRS, ids="+".join)


def make_data(seed):
    rng, n = np.random.default_rng(seed), 180
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "v"])
    index = np.arange(n)
    data = data.assign(w=rng.uniform(0.5, 2, n), count=rng.integers(1, 4, n), period=index // 6)
    data = data.assign(region=np.array(["north", "south"])[index % 2], unit=index % 3)
    noise = rng.normal(size=n) * (1 + np.abs(data.x))
    return data.assign(cluster=rng.integers(30, size=n), y=data.x + data.z + data.unit + noise)


DATA, NEW_DATA = make_data(0), make_data(1)


def fit_features(features, data):
    model_options, options = {}, {"tau": 0.43}
    for feature in features:
        model_options |= MODEL_OPTIONS.get(feature, {})
        options |= FIT_OPTIONS.get(feature, {})
    model = QuantReg.from_formula("y ~ x + z + v", data, **model_options)
    return (model.fit_regularized if "lasso" in features else model.fit)(**options)


def solve_with_highs(features, data, taus):
    """The minimum of the summed loss and penalty over all taus, as one dense linear program."""
    intercepts = pd.get_dummies(data.unit if "absorb" in features else 0 * data.unit, dtype=float)
    X = np.column_stack([data[["x", "z", "v"]], intercepts])
    (n, p), K = X.shape, len(taus)
    weights = np.ones(n) * (data.w if "weights" in features else 1)
    weights *= data["count"] if "freq_weights" in features else 1
    penalty = ALPHA * weights.sum() * np.isin(np.arange(p), [1, 2]) * ("lasso" in features)
    # Each tau's variables are the positive and negative parts of its coefficients and residuals.
    cost = np.concatenate([[*penalty, *penalty, *t * weights, *(1 - t) * weights] for t in taus])
    coef = np.hstack([np.eye(p), -np.eye(p), np.zeros((p, 2 * n))])
    rows, limits = np.empty((0, len(cost))), np.empty(0)
    if "constraints" in features:
        R = np.pad([[1, 1, 0], [0, 0, -1]], ((0, 0), (0, p - 3)))
        rows, limits = np.kron(np.eye(K), R @ coef), np.tile([1, -0.3], K)
    if "noncrossing" in features:
        order = np.kron(-np.diff(np.eye(K), axis=0), X @ coef)
        rows, limits = np.vstack([rows, order]), np.append(limits, np.zeros(len(order)))
    equalities = block_diag(*[np.hstack([X, -X, np.eye(n), -np.eye(n)])] * K)
    optimum = linprog(cost, rows, limits, equalities, np.tile(data.y, K))
    return optimum.fun / (weights.sum() if "lasso" in features else 1)


@pairs
def test_objective_matches_highs(features):
    result = fit_features(features, DATA)
    subsets = [rows for _, rows in DATA.groupby("region")] if "by" in features else [DATA]
    expected = sum(solve_with_highs(features, rows, result.taus) for rows in subsets)
    assert_allclose(np.sum(result.objective), expected, 1e-8)
    assert_allclose(result.predict(DATA), result.fittedvalues, atol=1e-9)


@pytest.mark.parametrize("features", [pair for pair in PAIRS if "by" in pair], ids="+".join)
def test_grouped_result_matches_loop_over_groups(features):
    result = fit_features(features, DATA)
    table = result.summary_frame(n_boot=19).drop(columns="note")
    for key, rows in DATA.groupby("region"):
        expected = fit_features(set(features) - {"by"}, rows)
        new = NEW_DATA[NEW_DATA.region == key]
        assert_allclose(result[key].params, expected.params, atol=1e-10)
        assert_allclose(table.loc[key], expected.summary_frame(n_boot=19), 1e-7, 1e-10)
        assert_allclose(result.predict(new), expected.predict(new))
        for options in ({}, {"calibration": NEW_DATA[NEW_DATA.region == key]}):
            actual = result.prediction_interval(new, 0.2, **options)
            assert_allclose(actual, expected.prediction_interval(new, 0.2, **options))
        if len(result.taus) > 1:
            assert_allclose(result.centile(new), expected.centile(new))
        if "absorb" in features:
            assert_allclose(result.fixed_effects["unit"][key], expected.fixed_effects["unit"])


@pairs
def test_loaded_result_matches_live_result(features, tmp_path):
    result = fit_features(features, DATA)
    intervals = result.prediction_interval(NEW_DATA, 0.2)
    assert result.plot(**{} if {"lasso", "by"} & set(features) else {"n_boot": 19}).axes
    table = result.summary_frame(n_boot=19)
    result.save(tmp_path / "fit.json")
    loaded = qrci.load(tmp_path / "fit.json")
    assert isinstance(loaded, type(result))
    assert_frame_equal(loaded.summary_frame(), table)
    assert_frame_equal(loaded.prediction_interval(NEW_DATA, 0.2), intervals)
    assert_frame_equal(loaded.score(NEW_DATA), result.score(NEW_DATA))
    assert_frame_equal(loaded.crossing(NEW_DATA), result.crossing(NEW_DATA))
    assert_allclose(loaded.objective, result.objective)
    expected = result.summary(**{} if "by" in features else {"n_boot": 19})
    assert loaded.summary().rows == expected.rows
    assert max(map(len, loaded.summary().as_text().splitlines())) <= 100
    assert loaded.plot().axes
    if len(result.taus) > 1:
        assert_allclose(loaded.centile(NEW_DATA), result.centile(NEW_DATA))
    else:
        with pytest.raises(errors.InputError, match="at least two taus"):
            result.centile(NEW_DATA)
    with pytest.raises(errors.DataRequiredError, match="requires the fitted rows"):
        _ = loaded.resid
