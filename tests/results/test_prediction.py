"""Prediction intervals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import make_base_frame, make_linear_data
from scipy import stats

from qrci import QuantReg, errors


def compute_coverage(result, X_new):
    """Return the exact coverage under the standard normal errors of `make_linear_data`."""
    bounds = result.prediction_interval(X_new, 0.1).to_numpy() - X_new.sum(axis=1, keepdims=True)
    return np.diff(stats.norm.cdf(bounds)).mean()


@pytest.mark.parametrize(("n", "p", "run_count"), [(30, 3, 200), (150, 31, 60), (5000, 5, 10)])
def test_90_percent_interval_has_nominal_coverage(n, p, run_count):
    X_new = make_linear_data(500, p, 999)[1]
    coverages = [
        compute_coverage(QuantReg(*make_linear_data(n, p, seed)).fit(), X_new)
        for seed in range(run_count)
    ]
    assert 0.87 < np.mean(coverages) < 0.94


def test_interval_covers_a_new_cluster():
    """Each row is repeated 5 times, so folds that split clusters would leak held-out rows."""
    X_new, coverages = make_linear_data(500, 10, 999)[1], []
    for seed in range(60):
        y, X = make_linear_data(60, 10, seed)
        model = QuantReg(y.repeat(5), X.repeat(5, 0), groups=np.arange(300) // 5)
        coverages.append(compute_coverage(model.fit(), X_new))
    assert 0.87 < np.mean(coverages) < 0.94


@pytest.mark.parametrize("level_size", [1, 3, 10])
def test_interval_covers_a_rare_level(level_size):
    X, coverages = np.column_stack([np.ones(200), np.arange(200) < level_size]), []
    for seed in range(200):
        y = X.sum(axis=1) + np.random.default_rng(seed).normal(size=200)
        coverages.append(compute_coverage(QuantReg(y, X).fit(), X[:1]))
    assert 0.86 < np.mean(coverages) < 0.95


def test_interval_covers_new_rows_with_cluster_dummies():
    groups, coverages = np.arange(200) // 5, []
    for seed in range(20):
        y, X = make_linear_data(200, 2, seed)
        X = np.column_stack([X[:, 1], np.eye(40)[groups]])
        coverages.append(compute_coverage(QuantReg(y, X, groups=groups).fit(), X))
    assert 0.87 < np.mean(coverages) < 0.95


def test_weighted_interval_covers_the_population():
    y, X = make_linear_data(20_000, 2)
    sampling_probability = np.where(y - X.sum(axis=1) > 1, 0.15, 0.9)
    is_sampled = np.random.default_rng(1).random(20_000) < sampling_probability
    result = QuantReg(
        y[is_sampled], X[is_sampled], weights=1 / sampling_probability[is_sampled]
    ).fit()
    assert_allclose(compute_coverage(result, X), 0.9, atol=0.01)


def test_interval_contains_the_quantile_fits_for_any_scale_and_row_order():
    def compute_bounds(data, **options):
        model = QuantReg.from_formula("y ~ x", data, **options)
        return model.fit().prediction_interval(make_base_frame(9), 0.2).to_numpy()

    data = make_base_frame(201)
    path = QuantReg.from_formula("y ~ x", data).fit([0.1, 0.9])
    fitted = path.predict(make_base_frame(9)).to_numpy()
    assert ((compute_bounds(data) - fitted) * [-1, 1] > -1e-12).all()
    assert_allclose(compute_bounds(data.assign(y=1000 * data.y)[::-1]), 1000 * compute_bounds(data))
    assert_allclose(compute_bounds(data, freq_weights=np.full(201, 50)), fitted, atol=0.05)


def test_extreme_alpha_is_extrapolated_with_a_warning():
    result = QuantReg(*make_linear_data(30, 2)).fit()
    with pytest.warns(errors.InferenceWarning, match="normal shape"):
        wide, wider = (np.diff(result.prediction_interval(alpha=a)) for a in (0.01, 0.001))
    assert (wider > wide).all()
