"""The rank and likelihood ratio tests where their classical forms fail."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import compute_nid_densities, compute_rank_scores, make_linear_data, solve_full_lp
from scipy import stats

from qrci import QuantReg, errors, inference

pytestmark = pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")


def test_rank_test_matches_koenker_machado_with_full_fit_densities():
    (y, X), tau = make_linear_data(300, 4, heteroscedastic=True), 0.4
    y = y - 0.9 * X[:, 2:].sum(axis=1)
    Z, tested, f = X[:, :2], X[:, 2:], compute_nid_densities(y, X, tau)
    E = tested - Z @ np.linalg.solve((Z.T * f) @ Z, (Z.T * f) @ tested)
    s = E.T @ compute_rank_scores(y, Z, tau)
    result = QuantReg(y, X).fit(tau)
    expected = s @ np.linalg.solve(E.T @ E, s) / (2 * tau * (1 - tau))
    assert_allclose(result.rank_test(["x2", "x3"]).statistic, expected, rtol=1e-6)
    assert_allclose(result.rank_test("x3").pvalue, result.infer("rnid").pvalues["x3"])


def test_default_controls_size_when_tested_column_scales_errors():
    rejections = []
    for seed in range(600):
        x, z, e = np.random.default_rng(seed).normal(size=(3, 300))
        result = QuantReg(z + np.exp(x) * e, np.column_stack([np.ones(300), x, z])).fit()
        tests = [result.rank_test("x1"), result.rank_test("x1", densities="restricted")]
        rejections.append([test.pvalue <= 0.05 for test in tests])
    full_fit_size, restricted_fit_size = np.mean(rejections, axis=0)
    assert 0.02 < full_fit_size < 0.085 < restricted_fit_size


def test_defaults_control_size_when_quantile_is_nonlinear():
    rejections, boot = [], inference.Boot(n_boot=99)
    for seed in range(300):
        x, e = np.random.default_rng(seed).normal(size=(2, 300))
        result = QuantReg(x**2 + e / 2, np.column_stack([np.ones(300), x])).fit(0.9)
        tests = [result.rank_test("x1"), result.lr_test("x1", se=boot)]
        rejections.append(
            [test.pvalue <= 0.05 for test in (*tests, result.rank_test("x1", se="rnid"))]
        )
    rank_size, lr_size, rnid_size = np.mean(rejections, axis=0)
    # Three Monte Carlo standard errors around 5%.
    assert_allclose([rank_size, lr_size], 0.05, atol=0.038)
    assert rnid_size > 0.15


@pytest.mark.parametrize("se", ["riid", "rnid"])
def test_intervals_on_integer_responses_cover_and_agree_with_pvalues(se):
    X, covered = np.column_stack([np.ones(200), np.arange(200) % 2]), []
    for seed in range(300):
        y = np.round(np.random.default_rng(seed).normal(50, 10, 200))
        row = QuantReg(y, X).fit().infer(se).summary_frame().iloc[1]
        covered.append(row.lower <= 0 <= row.upper)
        assert covered[-1] == (row.pvalue > 0.05)
    assert np.mean(covered) > 0.93


@pytest.mark.parametrize("seed", range(20))
def test_statistic_with_ties_matches_profile_slope_toward_estimate(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(150), rng.integers(0, 3, (150, 2))])
    y, w = np.round(X[:, 2] + 4 * rng.normal(size=150)), rng.integers(1, 3, 150)
    result = QuantReg(y, X, weights=w).fit(0.4)
    step = 1e-4 * np.sign(result.params.iloc[2])
    loss_at_zero, loss_at_step = (
        solve_full_lp(y - t * X[:, 2], X[:, :2], 0.4, w)[0] for t in (0, step)
    )
    score_scale = np.sqrt(0.24 / np.linalg.inv((X.T * w**2) @ X)[2, 2])
    expected = 2 * stats.t.sf((loss_at_zero - loss_at_step) / 1e-4 / score_scale, 147)
    assert_allclose(result.infer("riid").pvalues.iloc[2], expected, rtol=1e-5)


def test_densities_option_raises_unless_method_is_rnid(engel_model):
    with pytest.raises(TypeError, match="rnid"):
        engel_model.fit().rank_test("income", se="riid", densities="restricted")


@pytest.mark.parametrize("firm_count", [22, 31])
def test_rank_test_raises_and_lr_matches_wald_with_few_clusters(firm_count):
    """The clusters' scores have a singular covariance, which requires a ridge to invert."""
    firm, year = np.divmod(np.arange(firm_count * 30), 30)
    x0, x1, e = np.random.default_rng(0).normal(size=(3, len(firm)))
    data = {"y": x1 + e, "x0": x0, "x1": x1, "firm": firm, "year": year}
    model = QuantReg.from_formula("y ~ x0 + x1 + C(year) | firm", data)
    result, boot = model.fit(), inference.Boot(n_boot=60)
    with pytest.raises(errors.InferenceError, match=f"31 columns.*{firm_count}. Use wald_test"):
        result.rank_test("x0")
    # The two are asymptotically equal.
    wald = result.wald_test("x1", se=boot).statistic
    assert_allclose(result.lr_test("x1", se=boot).statistic, wald, rtol=0.5)


def test_nested_tests_raise_when_n_boot_is_below_column_count():
    result = QuantReg(*make_linear_data(300, 25)).fit()
    for test in (result.rank_test, result.lr_test):
        with pytest.raises(errors.InferenceError, match=r"25 columns; n_boot is 20.*wald_test"):
            test("x1", se=inference.Boot(n_boot=20))
