"""Prediction intervals of penalised and constrained fits, against the normal distribution."""

import numpy as np
import pytest
from scipy import stats

from qrci import QuantReg


@pytest.mark.parametrize(
    "fit",
    [
        lambda model: model.fit_regularized(alpha=0.005),
        lambda model: model.fit(constraints=(np.eye(21)[-10:], 0)),
    ],
    ids=["lasso", "constraints"],
)
def test_90_percent_interval_covers_where_the_fitted_quantiles_do_not(fit):
    coverages = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.ones(400), rng.normal(size=(400, 20))])
        mean = X[:, 1:4].sum(axis=1)
        result = fit(QuantReg(mean[:120] + rng.normal(size=120), X[:120]))
        bounds = result.prediction_interval(X[120:], 0.1).to_numpy() - mean[120:, None]
        coverages.append(np.diff(stats.norm.cdf(bounds)).mean())
    assert 0.87 < np.mean(coverages) < 0.94
