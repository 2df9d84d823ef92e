"""Bands for a known subject's quantile, against the simulated truth and the normal model's BLUP."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from qrci import AdditiveQuantReg


def fit_subjects(subject_count, row_count, intercept_sd, tau, seed):
    """Return the fit and the true quantiles, for standard normal errors."""
    rng, n = np.random.default_rng(seed), subject_count * row_count
    data = pd.DataFrame({"subject": np.arange(n) // row_count, "x": rng.random(n)})
    mean = np.sin(5 * data.x) + rng.normal(0, intercept_sd, subject_count)[data.subject]
    data["y"] = mean + rng.normal(size=n)
    result = AdditiveQuantReg.from_formula("y ~ s(x) + (1 | subject)", data).fit(tau)
    return result, mean + norm.ppf(tau)


@pytest.mark.parametrize(("subject_count", "row_count", "intercept_sd"), [(300, 2, 1), (6, 150, 3)])
def test_known_subject_band_covers_and_is_not_too_wide(subject_count, row_count, intercept_sd):
    coverages, variances, squared_errors = [], [], []
    for seed in range(12):
        result, truth = fit_subjects(subject_count, row_count, intercept_sd, 0.5, seed)
        prediction = result.get_prediction()
        bounds = prediction.conf_int()
        coverages.append(truth.between(bounds[0], bounds[1]).mean())
        variances.append(np.mean(prediction.se**2))
        squared_errors.append(np.mean((prediction.effect - truth) ** 2))
    assert np.mean(coverages) > 0.9
    assert np.sqrt(np.mean(variances) / np.mean(squared_errors)) < 1.25


def test_intercepts_of_short_levels_are_shrunk_like_the_blup():
    # With equal variances and 3 rows, the BLUP keeps 3 / 4 of each level's mean.
    edfs = [fit_subjects(300, 3, 1, 0.5, seed)[0].edf["(1 | subject)"] for seed in range(6)]
    assert_allclose(np.mean(edfs), 0.75 * 299, 0.05)
