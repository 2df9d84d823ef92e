"""The default method: its formulas, its summary, and its coverage under misspecification."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_rank_scores, make_linear_data
from scipy import stats

from qrci import QuantReg, inference, simulation


def compute_effective_count(variances):
    return variances.sum(axis=0) ** 2 / (variances**2).sum(axis=0)


def compute_reference_df(y, X, w, tau, contrasts, groups=None):
    c = (X * w[:, None]) @ np.linalg.solve((X.T * w**2) @ X, contrasts.T)
    psi = compute_rank_scores(y, X, tau, w)[:, None]
    if groups is None:
        from_design, observed = c**2, c**2 * (tau * (1 - tau) + (2 * tau - 1) * psi)
    else:
        membership = np.eye(groups.max() + 1)[groups].T
        from_design = membership @ c**2 + (membership @ c) ** 2
        observed = (membership @ (c * psi)) ** 2
    product = compute_effective_count(from_design) * compute_effective_count(observed)
    k = np.sqrt(product * np.sqrt(4 * tau * (1 - tau)))
    df = 4 / 3 * k if groups is None else np.maximum(4 / 3 * k - 2, np.minimum(k - 0.5, 2))
    return 1 / (1 / df + 1 / 999)


@pytest.mark.parametrize("groups", [None, np.arange(120) % 24])
def test_intervals_use_students_t_and_the_root_mean_square_of_wxy_draws(groups):
    (y, X), w = make_linear_data(120, 3, heteroscedastic=True), np.geomspace(1, 3, 120)
    result = QuantReg(y, X, weights=w, groups=groups).fit(0.3)
    changes = (result.infer("wxy").draws - result.params).to_numpy()
    for contrasts, actual in [
        (np.eye(3), result.conf_int()),
        (X[:2], result.get_prediction(X[:2]).conf_int()),
        (X, result.get_prediction().conf_int()),
    ]:
        se = np.sqrt(((changes @ contrasts.T) ** 2).mean(axis=0))
        t = stats.t.ppf(0.975, compute_reference_df(y, X, w, 0.3, contrasts, groups))
        assert_allclose(np.diff(actual)[:, 0], 2 * t * se, rtol=1e-4)
    assert_allclose(result.pvalues, 2 * stats.t.sf(abs(result.tvalues), result.infer().df))


@pytest.mark.parametrize("groups", [None, np.arange(3000) // 3])
def test_pooling_low_leverage_units_changes_intervals_negligibly(groups):
    y, X = make_linear_data(3000, 2)
    X[:, 1] = np.exp(X[:, 1])
    actual = QuantReg(y, X, groups=groups).fit(0.8).infer().df
    expected = compute_reference_df(y, X, np.ones(3000), 0.8, np.eye(2), groups)
    assert_allclose(stats.t.ppf(0.975, actual), stats.t.ppf(0.975, expected), rtol=0.006)


def test_frequency_weights_match_the_df_of_repeated_rows():
    (y, X), counts = make_linear_data(50, 2), np.arange(50) % 3 + 1
    repeated = QuantReg(y.repeat(counts), X.repeat(counts, 0)).fit(0.3)
    assert_allclose(QuantReg(y, X, freq_weights=counts).fit(0.3).infer().df, repeated.infer().df)


def test_summary_reports_the_seed_and_terms_with_few_effective_clusters():
    y, X, _, _, groups, _ = simulation.DESIGNS["few_treated"](np.random.default_rng(0), 500, 0.5)
    result = QuantReg(y, X, groups=groups).fit()
    summary = result.summary(rng=42)
    assert (summary.facts["Method"], summary.facts["Seed"]) == ("boot", "42")
    assert summary.notes[0].startswith("Few clusters determine 'x1'.")
    assert result.summary().facts["Seed"] == "0"
    assert_array_equal(result.bse, result.infer(rng=0).bse)
    assert not QuantReg(y, X).fit().infer().notes


def test_percentile_intervals_are_widened_and_agree_with_pvalues():
    y, X, _, _, groups, _ = simulation.DESIGNS["few_treated"](np.random.default_rng(0), 500, 0.5)
    result = QuantReg(y, X, groups=groups).fit(se=inference.Boot(interval="percentile"))
    plain = result.conf_int(0.2, se="wxy", interval="percentile").loc["x1"]
    widened = result.conf_int(0.2).loc["x1"]
    for bound, plain_bound, sign in zip(widened, plain, [-1, 1], strict=True):
        assert (bound - plain_bound) * sign > 0
        assert_allclose(result.t_test(([0, 1], bound)).pvalue, 0.2)


@pytest.mark.parametrize(
    ("design", "tau", "baseline"),
    [
        ("convex", 0.9, inference.PWY),
        ("logarithm", 0.1, inference.PWY),
        ("survey", 0.9, inference.PWY),
        ("few_treated", 0.1, inference.WXY),
        ("uneven_clusters", 0.5, inference.WXY),
    ],
)
def test_default_covers_where_plain_bootstraps_undercover(design, tau, baseline):
    methods = [inference.Boot(n_boot=99), baseline(n_boot=99)]
    table = simulation.coverage(design, methods, 500, tau, reps=400, n_jobs=1).table
    default_coverage, baseline_coverage = table["coverage"].xs("x1", level="term")
    # Three Monte Carlo standard errors are 0.04.
    assert baseline_coverage < 0.89 < default_coverage < 0.995
