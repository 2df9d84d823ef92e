"""Joint tests control their size with few draws, few clusters and many restrictions, or raise."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import make_linear_data
from scipy import special, stats

from qrci import QuantReg, errors, inference, simulation
from qrci.inference.hypothesis_tests.wald import _find_critical_values, _match_skewness

TAUS = np.arange(1, 20) / 20


def estimate_rejection_rate(simulate_pvalue, replicate_count):
    return np.mean(
        [simulate_pvalue(np.random.default_rng(seed)) <= 0.05 for seed in range(replicate_count)]
    )


def fit_year_dummies(rng, n=1000):
    X = np.column_stack([np.ones(n), rng.integers(20, size=n)[:, None] == np.arange(1, 20)])
    return QuantReg(rng.normal(size=n), X, groups=np.arange(n) % 50).fit()


def test_wald_size_with_many_restrictions_and_few_clusters_and_draws():
    def simulate_pvalue(rng):
        return fit_year_dummies(rng).wald_test(np.eye(20)[1:], n_boot=60, rng=rng).pvalue

    assert 0 < estimate_rejection_rate(simulate_pvalue, 300) < 0.075


def test_wald_size_with_cluster_level_regressors():
    def simulate_pvalue(rng):
        groups = np.arange(300) // 10
        X = np.column_stack([np.ones(300), rng.normal(size=(30, 8))[groups]])
        y = rng.normal(size=300) + 2 * rng.normal(size=30)[groups]
        return QuantReg(y, X, groups=groups).fit().wald_test(np.eye(9)[1:], n_boot=99).pvalue

    assert 0 < estimate_rejection_rate(simulate_pvalue, 400) < 0.075


@pytest.mark.parametrize(("effect", "min_rate", "max_rate"), [(0, 0.001, 0.075), (0.5, 0.9, 1)])
def test_equal_slopes_size_and_power_over_many_taus(effect, min_rate, max_rate):
    def simulate_pvalue(rng):
        X = np.column_stack([np.ones(300), rng.uniform(0, 3, (300, 4))])
        path = QuantReg((1 + effect * X[:, 1]) * rng.normal(size=300), X).fit(TAUS)
        return path.test_equal_slopes(n_boot=100, rng=rng).pvalue

    assert min_rate <= estimate_rejection_rate(simulate_pvalue, 150) <= max_rate


def test_no_effect_size_and_power_against_scale_effect():
    rejections = []
    for seed in range(200):
        y, X = make_linear_data(300, 3, seed, heteroscedastic=True)
        path = QuantReg(y - X.sum(axis=1), X).fit([0.2, 0.5, 0.8], se=inference.Boot(n_boot=99))
        rejections.append(path.test_no_effect(["x1", "x2"]).by_term["pvalue"] <= 0.05)
    size, power = np.mean(rejections, axis=0)
    assert 0 < size < 0.08
    assert power > 0.9


def test_sandwich_no_effect_statistic_matches_classical_wald(engel_model):
    path = engel_model.fit([0.25, 0.75])
    b, cov = path.params.loc["income"].to_numpy(), path.cov_params(se="nid").to_numpy()[1::2, 1::2]
    assert_allclose(
        path.test_no_effect("income", se="nid").statistic, b @ np.linalg.solve(cov, b) / 2
    )


def test_clustered_sandwich_matches_hotelling_test():
    y, X = make_linear_data(1000, 4)
    result = QuantReg(y - 0.95 * X.sum(axis=1), X, groups=np.arange(1000) % 25).fit()
    b, cov = result.params.to_numpy()[1:], result.cov_params(se="nid").to_numpy()[1:, 1:]
    F = b @ np.linalg.solve(cov, b) * (25 - 3) / (3 * (25 - 1))
    test = result.wald_test(["x1", "x2", "x3"], se="nid")
    assert_allclose([test.statistic, test.pvalue], [F, stats.f.sf(F, 3, 22)])


@pytest.mark.parametrize("se", ["boot", "pwy"])
def test_single_restriction_matches_t_test(engel_model, se):
    result, path = engel_model.fit(0.3, se=se), engel_model.fit([0.3, 0.6], se=se)
    hypothesis = "income = 0.45"
    assert_allclose(result.wald_test(hypothesis).pvalue, result.t_test(hypothesis).pvalue)
    assert_allclose(path.test_equal_slopes().pvalue, path.contrast(0.6, 0.3, "income").pvalue)


def test_bootstrap_statistic_converges_to_classical_wald():
    y, X = make_linear_data(20_000, 3, heteroscedastic=True)
    result = QuantReg(y - 0.98 * X.sum(axis=1), X).fit()
    b, cov = result.params.to_numpy()[1:], result.cov_params().to_numpy()[1:, 1:]
    assert_allclose(result.wald_test(["x1", "x2"]).statistic, b @ np.linalg.solve(cov, b) / 2, 0.02)


def test_joint_test_is_invariant_to_reference_level_and_units(wages):
    tests = []
    for term, unit in [("region", 1), ("C(region, Treatment('west'))", 1e9)]:
        data = wages.assign(wage=wages.wage * unit, age=wages.age / unit)
        path = QuantReg.from_formula(f"wage ~ {term} + age", data, groups="firm").fit([0.31, 0.62])
        tests.append([path[0.31].wald_test([term, "age"]).pvalue, path.test_equal_slopes().pvalue])
    assert_allclose(*tests, rtol=0.05)


def test_unreliable_sandwich_test_raises_and_suggested_bootstrap_succeeds():
    clustered = QuantReg(*make_linear_data(4000, 5), groups=np.arange(4000) % 20).fit(TAUS[1::3])
    path, result = (
        QuantReg(*make_linear_data(3000, 7)).fit(TAUS),
        fit_year_dummies(np.random.default_rng(0)),
    )
    y, X = make_linear_data(600, 3)
    groups = np.arange(600) // 20
    few_treated = QuantReg(
        y - X.sum(axis=1), (groups % 10)[:, None] >= [0, 1, 2], groups=groups
    ).fit()
    for test, message in [
        (clustered.test_equal_slopes, "20 restrictions on 20 clusters"),
        (partial(few_treated.wald_test, ["x1", "x2"]), "clusters is too small to test these 2"),
        (path.test_equal_slopes, "too few rows to test 108 restrictions"),
        (lambda se: result.wald_test(np.eye(20)[1:], se=se), "too few rows to test 19"),
    ]:
        with pytest.raises(errors.InferenceError, match=f"{message}.*Use se='boot'"):
            test(se="nid")
        assert test(se=inference.Boot(n_boot=99)).pvalue > 0.001


@pytest.mark.parametrize("se", ["boot", "wxy"])
def test_band_uses_effective_df_with_few_clusters(se):
    """Each interval lies between the pointwise one and Bonferroni's, with the default df."""
    y, X, _, _, groups, _ = simulation.DESIGNS["few_treated"](np.random.default_rng(0), 500, 0.5)
    path = QuantReg(y, X, groups=groups).fit([0.25, 0.75])
    inference_result, df = path.infer(se), path.infer().df.loc["x1"]
    widths = np.diff(inference_result.conf_int(simultaneous=True).xs("x1", level="term"))[:, 0]
    critical_values = widths / 2 / inference_result.bse.loc["x1"]
    assert df.max() < 10
    assert critical_values.between(
        stats.t.isf(0.025, df) - 1e-9, stats.t.isf(0.0125, df.min())
    ).all()


def test_band_with_equal_df_matches_scheffe():
    """If the standard errors share their noise, the band for a line is exactly sqrt(2 F(2, df))."""
    angles = np.linspace(0, np.pi, 200)
    factor, df = np.column_stack([np.cos(angles), np.sin(angles)]), np.full(200, 3.0)
    bootstrap = QuantReg(*make_linear_data(50, 2)).fit().infer(n_boot=20).raw
    critical = _find_critical_values(bootstrap, factor, df, 0.05, variance_noise=0)
    assert_allclose(critical, np.sqrt(2 * stats.f.isf(0.05, 2, 3)), rtol=0.02)


def test_band_for_one_row_matches_pointwise_interval(engel_model):
    for se in ("boot", "xy", "nid"):
        prediction = engel_model.fit(0.1).get_prediction({"income": [3000, np.nan]}, se=se)
        assert_allclose(prediction.conf_int(simultaneous=True), prediction.conf_int())


@pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")
def test_tail_spline_band_covers_within_twice_the_required_width():
    """The design of MASS's mcycle (Silverman, 1985), interpolated from every twelfth time."""
    times = [2.4, 9.6, 14.6, 16.0, 17.6, 20.4, 25.0, 27.6, 33.4, 38.0, 44.4, 57.6]
    x = np.interp(np.arange(133), np.arange(0, 133, 12), times)
    X = QuantReg.from_formula("y ~ ns(x, 10)", {"x": x, "y": np.cos(99 * x)}).exog
    scores, critical_values = [], []
    for seed in range(150):
        y = np.random.default_rng(seed).normal(size=133) - special.ndtri(0.1)
        prediction = QuantReg(y, X).fit(0.1).get_prediction(n_boot=99, rng=seed)
        upper = prediction.conf_int(simultaneous=True)[1]
        scores.append(prediction.effect.abs() / prediction.se)
        critical_values.append((upper - prediction.effect) / prediction.se)
    assert np.less(scores, critical_values).all(axis=1).mean() > 0.9
    assert np.median(np.max(critical_values, axis=1)) < 2 * np.quantile(
        np.max(scores, axis=1), 0.95
    )


def test_matched_statistic_is_positive_and_increasing():
    weights = np.diag([10.0, *[1] * 10])
    matched = [_match_skewness(value, weights)[0] for value in np.linspace(0.01, 2, 200)]
    assert min(matched) > 0
    assert 0 < np.diff(matched).min() <= np.diff(matched).max() < 0.02


def test_tail_probability_across_many_taus_matches_brownian_bridge():
    """With exact Gaussian draws, the p-value should be the statistic's true tail probability."""
    rng, taus = np.random.default_rng(0), np.arange(1, 50) / 50
    root = np.linalg.cholesky(np.minimum.outer(taus, taus) - np.outer(taus, taus))
    deviations = rng.normal(size=(200_000, 49)) @ (root - root.mean(axis=0)).T
    means = np.mean(deviations**2 / deviations.var(axis=0), axis=1)
    statistic, df = _match_skewness(np.quantile(means, 0.997), np.corrcoef(deviations.T))
    assert_allclose(stats.chi2.sf(statistic * df, df), 0.003, rtol=0.2)
