"""The score test under clusters, weights and missing values that its permutations do not model."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from qrci import qmet
from qrci.qmet._fits import MarginalFitter
from qrci.qmet._inputs import prepare_inputs
from qrci.qmet._robust import RobustVariance

OPTIONS = {"n_boot": 59, "n_jobs": 1, "gain": False}


def estimate_variance(y, x, tau, **options):
    inputs = prepare_inputs(y, x, options.pop("given", None), None, "raise", **options)
    z = inputs.candidates.read_block(range(1)).columns[:, 0]
    variance, df = RobustVariance(MarginalFitter(y, inputs.candidates, tau)).estimate_variance(
        z, None
    )
    return z[0], variance[0], df[0]


def test_balanced_clusters_match_t_test_of_cluster_sums():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(12), 400)
    x = np.tile([-1.0, 1.0], 2400)
    y = x * (0.5 + rng.normal(size=12))[groups] + rng.normal(size=4800)
    sums = np.bincount(groups, x * (0.5 - (y < np.median(y))))
    _, variance, df = estimate_variance(y, x, 0.5, groups=groups)
    assert_allclose([variance, df], [12 * sums.var(ddof=1), 11], rtol=0.01)
    pvalue = qmet.marginal_test(y, x, groups=groups, n_boot=0).table.pvalue[0]
    assert_allclose(pvalue, stats.ttest_1samp(sums, 0).pvalue, rtol=0.1)


def test_singleton_clusters_give_null_variance_for_one_sided_indicator():
    y, x = np.arange(1000.0), np.arange(1000) < 20
    _, variance, df = estimate_variance(y, x, 0.9, groups=np.arange(1000))
    assert_allclose(variance, 1000 * 0.9 * 0.1, rtol=0.01)
    assert df > 1e9


def test_covariates_that_are_constant_in_clusters_do_not_shrink_the_variance():
    rng, groups, variance_ratios = np.random.default_rng(0), np.repeat(np.arange(12), 20), []
    given = rng.normal(size=(12, 4))[groups]
    for _ in range(200):
        y, x = rng.normal(size=240), rng.normal(size=12)[groups]
        # With independent rows, S has the variance n tau (1 - tau).
        variance_ratios.append(
            estimate_variance(y, x, 0.5, groups=groups, given=given)[1] / (240 / 4)
        )
    assert 0.9 < np.mean(variance_ratios) < 1.1


def draw_random_walks(rng):
    walks = rng.normal(size=(20, 15, 41)).cumsum(axis=1)
    walks = (walks - walks.mean(axis=1, keepdims=True)).reshape(300, 41)
    return walks[:, 0], walks[:, 1:], 0.5, {"groups": np.repeat(np.arange(20), 15)}


def draw_weights_related_to_both(rng):
    y, x = rng.normal(size=(2, 6000))
    weights = np.where((y > 0) & (np.abs(x) > 1), 4.0, 1.0)
    rows = rng.choice(6000, 400, p=1 / weights / (1 / weights).sum())
    X = x[rows, None] + rng.normal(size=(400, 3)) / 3
    return y[rows], X, 0.5, {"weights": weights[rows]}


def draw_missing_by_response(rng):
    y, X = rng.normal(size=300), rng.normal(size=(300, 20))
    X[rng.random(X.shape) < 0.85 * (y < 1)[:, None]] = np.nan
    return y, X, 0.9, {"missing": "by_column"}


@pytest.mark.parametrize(
    "draw_data", [draw_random_walks, draw_weights_related_to_both, draw_missing_by_response]
)
def test_family_wise_error_rate_is_controlled(draw_data):
    rejections = []
    for seed in range(200):
        *data, options = draw_data(rng := np.random.default_rng(seed))
        test = qmet.marginal_test(*data, rng=rng, **OPTIONS, **options)
        rejections.append(min(test.pvalue, test.table.p_fwer.min()) <= 0.05)
    # 5% plus two Monte Carlo standard errors.
    assert np.mean(rejections) <= 0.08


def test_an_effect_is_detected_among_random_walks():
    p_fwers = []
    for seed in range(20):
        y, X, _, options = draw_random_walks(np.random.default_rng(seed))
        p_fwers.append(qmet.marginal_test(y + X[:, 3], X, **OPTIONS, **options).table.p_fwer[3])
    assert np.mean(np.array(p_fwers) <= 0.05) >= 0.8


@pytest.mark.parametrize(
    "names",
    [
        ("groups", "weights"),
        ("groups", "given"),
        ("groups", "basis"),
        ("groups", "missing"),
        ("weights", "given"),
        ("weights", "basis"),
        ("weights", "missing"),
        ("given", "basis"),
        ("given", "missing"),
        ("basis", "missing"),
    ],
    ids="-".join,
)
def test_paired_arguments_each_take_effect_in_any_row_order(names):
    rng, n = np.random.default_rng(0), 201
    X, groups = rng.normal(size=(n, 8)), rng.integers(25, size=n)
    y = X[:, 0] + rng.normal(size=25)[groups] + rng.normal(size=n)
    if "missing" in names:
        X[rng.random(X.shape) < 0.02] = np.nan
    columns = {
        "groups": groups.astype(str),
        "weights": rng.uniform(1, 4, n),
        "given": rng.random(n),
    }

    def run_test(rows, enabled):
        options = {name: values[rows] for name, values in columns.items() if name in enabled}
        options["basis"] = 2 if "basis" in enabled else None
        options["missing"] = "by_column" if "missing" in enabled else "drop"
        return qmet.marginal_test(y[rows], X[rows], 0.4, n_boot=0, **options).table.sort_index()

    expected = run_test(np.arange(n), names)
    pd.testing.assert_frame_equal(run_test(rng.permutation(n), names), expected)
    for name in names:
        with pytest.warns(match="removed") if name != "missing" in names else nullcontext():
            assert not np.allclose(run_test(np.arange(n), [name]).pvalue, expected.pvalue)
