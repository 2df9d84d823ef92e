"""Each method's formula, against a direct implementation in numpy."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import (
    compute_hall_sheather_bandwidth,
    compute_nid_densities,
    compute_rank_scores,
    make_linear_data,
    solve_full_lp,
)
from scipy import linalg, stats

from qrci import QuantReg, inference

DRAW_COUNT = 40_000


def test_clustered_sandwich_matches_closed_form():
    (y, X), taus, G = make_linear_data(250, 3, heteroscedastic=True), [0.3, 0.6], 25
    groups, w = np.arange(250) % G, np.linspace(0.5, 2, 250)
    influences = []
    for tau in taus:
        H = (X.T * w * compute_nid_densities(y, X, tau, w)) @ X
        scores = X * (w * compute_rank_scores(y, X, tau, w))[:, None]
        influences.append(np.linalg.solve(H, scores.T @ np.eye(G)[groups]))
    expected = G / (G - 1) * np.vstack(influences) @ np.vstack(influences).T
    path = QuantReg(y, X, weights=w, groups=groups).fit(taus)
    assert_allclose(path.cov_params(se="nid"), expected, rtol=1e-6)
    widths = np.diff(path.conf_int(se="nid"))[:, 0]
    assert_allclose(widths, 2 * stats.t.ppf(0.975, G - 1) * np.sqrt(np.diag(expected)), rtol=1e-6)


def draw_perturbations(method, taus=(0.3,), **options):
    fit = QuantReg(*make_linear_data(12, 2), **options).fit(taus).raw
    return list(method.perturb(fit, np.random.default_rng(0), DRAW_COUNT))


def assert_moments(draws, mean, cov):
    """Allow 5 Monte Carlo standard errors: sqrt(8 / DRAW_COUNT) for an exponential's variance."""
    scale = np.sqrt(np.diag(cov))
    assert_allclose((draws.mean(axis=0) - mean) / scale, 0, atol=5 / np.sqrt(DRAW_COUNT))
    assert_allclose(
        (np.cov(draws.T) - cov) / np.outer(scale, scale), 0, atol=5 * (8 / DRAW_COUNT) ** 0.5
    )


parametrize_counts = pytest.mark.parametrize("counts", [None, np.arange(12) % 3 * 2 + 1])


@parametrize_counts
def test_xy_and_wxy_counts_have_multinomial_and_exponential_moments(counts):
    m = np.ones(12) if counts is None else counts
    [xy], [wxy] = (
        draw_perturbations(method_class(), freq_weights=counts)
        for method_class in (inference.XY, inference.WXY)
    )
    assert_moments(xy.counts, m, np.diag(m) - np.outer(m, m) / m.sum())
    assert_moments(wxy.counts, m, np.diag(m))


def test_rows_of_one_cluster_share_one_multiplier():
    groups = np.arange(12) // 2
    is_same_cluster = groups[:, None] == groups
    [xy], [wxy] = (
        draw_perturbations(method_class(), groups=groups)
        for method_class in (inference.XY, inference.WXY)
    )
    assert_moments(xy.counts, 1, is_same_cluster - 1 / 6)
    assert_moments(wxy.counts, 1, 1.0 * is_same_cluster)


@parametrize_counts
def test_pwy_and_wild_have_brownian_bridge_covariance_across_taus(counts):
    m, taus = np.ones(12) if counts is None else counts, np.array([0.8, 0.3, 0.5])
    bridge = np.kron(np.minimum.outer(taus, taus) - np.outer(taus, taus), np.diag(m))
    pwy, wild = (
        draw_perturbations(method_class(), taus, freq_weights=counts)
        for method_class in (inference.PWY, inference.Wild)
    )
    assert_moments(np.hstack([perturbation.scores for perturbation in pwy]), 0, bridge)
    assert_moments(
        np.hstack([perturbation.counts[:, :12] for perturbation in wild]), np.kron(taus, m), bridge
    )


def test_mammen_multipliers_preserve_three_moments_of_cluster_scores():
    (y, X), groups = make_linear_data(12, 2), np.arange(12) // 3
    scores = np.eye(4)[groups].T @ (X * compute_rank_scores(y, X, 0.3)[:, None])
    [actual] = draw_perturbations(inference.Cluster(), groups=groups)
    assert_moments(actual.linear, 0, scores.T @ scores)
    skewness = (scores**3).sum(axis=0) / (scores**2).sum(axis=0) ** 1.5
    assert_allclose(stats.skew(actual.linear), skewness, atol=5 * np.sqrt(6 / DRAW_COUNT))


def test_perturbation_scores_and_linear_term_are_additive():
    (y, X), rng = make_linear_data(100, 2), np.random.default_rng(0)
    scores, terms = rng.uniform(-0.5, 0.5, (3, 100)), 3 * rng.normal(size=(3, 2))

    class ScoresAndLinear(inference.Bootstrap):
        def perturb(self, fit, rng, size):
            yield inference.Perturbation(scores=scores, linear=terms)

    expected = [solve_full_lp(y, X, 0.5, linear_term=term)[1] for term in scores @ X + terms]
    assert_allclose(
        QuantReg(y, X).fit().infer(ScoresAndLinear(n_boot=3)).draws, expected, rtol=1e-7
    )


def test_mcmb_standard_errors_match_reference_chain():
    """With 20 columns in 60 rows, the factor sqrt(n / (n - p)) is 1.22."""
    (n, p), rng = (60, 20), np.random.default_rng(0)
    y, X = make_linear_data(n, p)
    A = np.linalg.inv(linalg.sqrtm(X.T @ X))
    Z, theta = X @ A, np.linalg.solve(A, solve_full_lp(y, X, 0.5)[1])
    scores, chain = Z * compute_rank_scores(y, X, 0.5)[:, None], []
    for _ in range(2000):
        for j, z in enumerate(Z.T):
            S = np.sqrt(n / (n - p)) * scores[rng.integers(n, size=n), j].sum()
            ratios = (y - Z @ theta) / z
            order = np.argsort(ratios)
            median_index = np.searchsorted(np.cumsum(np.abs(z[order])), np.abs(z).sum() / 2 - S)
            theta[j] += ratios[order[median_index]]
        chain.append(A @ theta)
    actual = QuantReg(y, X).fit().infer("mcmb", transform="symmetric", n_boot=8000).bse
    assert_allclose(np.mean(actual / np.std(chain, axis=0)), 1, atol=0.06)


def test_lr_test_matches_two_moments_of_weighted_chi_squares():
    (y, X), tau = make_linear_data(400, 4, heteroscedastic=True), 0.4
    y = y - 0.9 * X[:, 2:].sum(axis=1)
    bread = np.linalg.inv((X.T * compute_nid_densities(y, X, tau)) @ X)
    cov = tau * (1 - tau) * bread @ X.T @ X @ bread
    weights = linalg.eigvalsh(cov[2:, 2:], bread[2:, 2:])
    df = weights.sum() ** 2 / (weights**2).sum()
    statistic = (
        2 * (solve_full_lp(y, X[:, :2], tau)[0] - solve_full_lp(y, X, tau)[0]) * df / weights.sum()
    )
    test = QuantReg(y, X).fit(tau).lr_test(["x2", "x3"], se="nid")
    assert df < 1.999
    expected = [statistic, df, stats.chi2.sf(statistic, df)]
    assert_allclose([test.statistic, test.df, test.pvalue], expected, rtol=1e-6)


@pytest.mark.parametrize("scale", [0.7, 0.8, 1.3, 1.5])
def test_check_inference_rejects_scaled_standard_errors(scale):
    @dataclass(frozen=True)
    class ScaledNID(inference.NID):
        def compute(self, fit):
            result = super().compute(fit)
            return replace(result, root=scale * result.root)

    with pytest.raises(AssertionError, match="true length"):
        inference.check_inference(ScaledNID())


def test_iid_with_fitted_sparsity_matches_stata_formula():
    (y, X), tau = make_linear_data(150, 3, heteroscedastic=True), 0.3
    h = compute_hall_sheather_bandwidth(150, tau)
    s = (
        X.mean(axis=0)
        @ (solve_full_lp(y, X, tau + h)[1] - solve_full_lp(y, X, tau - h)[1])
        / (2 * h)
    )
    actual = QuantReg(y, X).fit(tau).cov_params(se="iid", sparsity="fitted")
    assert_allclose(actual, s**2 * tau * (1 - tau) * np.linalg.inv(X.T @ X), rtol=1e-7)
    inference.check_inference(inference.IID(sparsity="fitted"))
