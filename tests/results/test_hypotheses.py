import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import make_linear_data
from scipy import stats

from qrci import QuantReg, datasets, errors, inference, load

FORMULA = "wage ~ school + age + region"


def test_t_and_wald_tests_follow_from_the_covariance(wages):
    result = QuantReg.from_formula(FORMULA, wages).fit()
    cov, contrast_row = result.cov_params(se="nid").to_numpy(), np.array([0, 0, 0, 1, -2])
    z = (contrast_row @ result.params - 0.05) / np.sqrt(contrast_row @ cov @ contrast_row)
    for hypothesis in ("school = 2 * age + 0.05", (contrast_row, 0.05)):
        t, wald = result.t_test(hypothesis, se="nid"), result.wald_test(hypothesis, se="nid")
        assert_allclose([t.statistic, wald.statistic], [z, z**2])
        assert_allclose([t.pvalue, wald.pvalue], 2 * stats.t.sf(abs(z), result.df_resid))
    by_name = result.wald_test("region", se="nid")
    by_equations = result.wald_test("region[T.south] = 0, region[T.west] = 0", se="nid")
    assert (by_name.statistic, by_name.df) == (by_equations.statistic, (2, 877))
    assert_allclose(result.t_test(["school", "age"]).pvalue, result.pvalues[["school", "age"]])


def test_likelihood_ratio_statistic_matches_koenker_and_machado(wages):
    full, restricted = (
        QuantReg.from_formula(f, wages.dropna()).fit(0.3) for f in (FORMULA, "wage ~ school + age")
    )
    X = full.model.exog
    sparsity = full.infer("iid").bse.iloc[0] / np.sqrt(0.21 * np.linalg.inv(X.T @ X)[0, 0])
    expected = 2 * (restricted.objective - full.objective) / (0.21 * sparsity)
    for restriction in ("region", restricted):
        test = full.lr_test(restriction, se="iid")
        assert_allclose(
            [test.statistic, test.df, test.pvalue], [expected, 2, stats.chi2.sf(expected, 2)]
        )
    assert_allclose(full.rank_test(restricted).statistic, full.rank_test("region").statistic)


def test_linear_model_is_nested_in_a_spline_model(wages):
    spline, line = (
        QuantReg.from_formula(f"wage ~ {t}", wages).fit() for t in ("bs(age, df=5)", "age")
    )
    assert spline.rank_test(line).df[0] == 4


def test_rank_scores_of_tied_rows_are_equal():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(400) < 0.25, 0, rng.normal(size=400))
    scores = QuantReg(y, np.ones(400)).fit().rank_scores
    assert np.ptp(scores[y == 0]) < 1e-9


def test_size_is_nominal_under_heteroscedasticity():
    pvalues = []
    for seed in range(400):
        y, X = make_linear_data(300, 3, seed, heteroscedastic=True)
        result = QuantReg(y - X[:, 1:].sum(axis=1), X).fit()
        tests = [result.rank_test, result.lr_test, result.wald_test]
        pvalues.append([test(["x1", "x2"]).pvalue for test in tests])
    # Three Monte Carlo standard errors around 5%.
    assert_allclose(np.mean(np.array(pvalues) < 0.05, axis=0), 0.05, atol=0.033)


def test_contrast_uses_the_covariance_between_taus(engel_model):
    path = engel_model.fit([0.25, 0.75])
    for se in ("nid", "xy"):
        cov = path.cov_params(se=se).to_numpy()
        contrast = path.contrast(0.75, 0.25, "income", se=se)
        assert_allclose(contrast.se**2, cov[1, 1] + cov[3, 3] - 2 * cov[1, 3])
        assert_allclose(contrast.statistic**2, path.test_equal_slopes(se=se).statistic)


def test_simultaneous_bands_cover_the_whole_path():
    taus, covered = np.arange(2, 9) / 10, []
    for seed in range(200):
        path = QuantReg(*make_linear_data(400, 2, seed)).fit(taus)
        joint = path.infer("wxy", n_boot=99, rng=seed)
        bands = [joint.conf_int(0.1, simultaneous=s).xs("x1", level="term") for s in (False, True)]
        covered.append([((band[0] < 1) & (band[1] > 1)).all() for band in bands])
    pointwise, simultaneous = np.mean(covered, axis=0)
    assert pointwise < 0.8
    assert abs(simultaneous - 0.9) < 0.064  # three Monte Carlo standard errors


def test_prediction_standard_errors_are_accurate_for_an_ill_conditioned_design():
    year = np.linspace(1990, 2020, 500)
    data = {"y": np.random.default_rng(0).normal(size=500), "t": year, "c": year - 2005}
    raw, centred = (
        QuantReg.from_formula(f"y ~ {t} + I({t}**2) + I({t}**3)", data).fit() for t in "tc"
    )
    for se in ("nid", inference.PWY(interval="percentile")):
        actual, expected = (r.get_prediction(se=se).summary_frame() for r in (raw, centred))
        assert_allclose(actual, expected, atol=1e-6)


def test_prediction_at_zero_has_the_interval_of_the_intercept(engel_model):
    result = engel_model.fit()
    table = result.get_prediction({"income": [0, np.nan]}).summary_frame(0.1)
    assert_allclose(table.loc[0, ["lower", "upper"]], result.conf_int(0.1).iloc[0])
    assert table.loc[1].isna().all()


def test_unsupported_test_raises_and_suggests_an_alternative(wages):
    model = QuantReg.from_formula(FORMULA, wages)
    result, path = model.fit(), model.fit([0.3, 0.7])
    non_nested = QuantReg.from_formula("wage ~ w", wages.dropna()).fit()
    clustered = QuantReg.from_formula(FORMULA, wages, groups="firm").fit()
    for call, message in [
        (lambda: path.test_equal_slopes(se="mcmb"), "between taus.*se='nid'"),
        (lambda: path.conf_int(se="rnid", simultaneous=True), "no covariance.*se='nid'"),
        (lambda: result.wald_test("school", se="riid"), "no covariance.*se='nid'"),
        (lambda: result.wald_test("age = 0, age = 0"), "singular"),
        (lambda: result.t_test([0] * 5), "at least one coefficient"),
        (lambda: result.lr_test(non_nested), "not nested.*aic"),
        (lambda: result.lr_test(path[0.3]), "not nested.*test_equal_slopes"),
        (lambda: result.rank_test("regoin"), "Unknown term 'regoin'. Did you mean 'region'"),
        (lambda: result.t_test("height = 0"), "The columns are"),
        (lambda: result.lr_test("age", se="xy"), "wald_test"),
        (lambda: clustered.rank_test("age"), "wald_test"),
    ]:
        with pytest.raises((errors.InputError, errors.InferenceError), match=message):
            call()


def test_failed_inference_at_one_tau_does_not_affect_other_taus(wages):
    wages["wage"] = wages.wage.clip(wages.wage.quantile(0.45))
    path = QuantReg.from_formula("wage ~ w", wages).fit([0.1, 0.8])
    with (
        pytest.warns(errors.InferenceWarning, match="looks censored"),
        pytest.warns(errors.InferenceWarning, match="At tau = 0.1, the quantile sits") as records,
    ):
        assert path.bse.isna().all().to_dict() == {0.1: True, 0.8: False}
    assert records[0].filename == __file__


@pytest.mark.parametrize("se", ["boot", "ker"])
def test_printed_pvalue_is_the_tail_probability_of_its_statistic(se):
    model = QuantReg.from_formula("y_net ~ lgdp2 + mse2 + fse2", datasets.load_barro())
    path, terms = model.fit([0.3, 0.5, 0.7], se=se), ["mse2", "fse2"]
    across_taus = [path.test_equal_slopes(terms), path.test_no_effect("mse2")]
    at_median = [path[0.5].wald_test(terms), path[0.5].lr_test(terms, se=se)]
    for test in (*across_taus, *at_median, path[0.5].rank_test(terms)):
        pattern = r"(F|chi2)\((.*)\) = (\S+), (?:unadjusted )?p = (\S+)"
        [(kind, df, statistic, pvalue)] = re.findall(pattern, repr(test))
        distribution = {"F": stats.f, "chi2": stats.chi2}[kind](*map(float, df.split(",")))
        assert_allclose(float(pvalue), distribution.sf(float(statistic)), rtol=0.02)
        assert f"Statistic: {test.statistic_name}" in repr(test)
    for table in (test.by_term for test in across_taus):
        assert_allclose(table.pvalue, stats.f.sf(table.statistic, table.df_num, table.df_denom))


def test_joint_bootstrap_test_prints_its_adjustment_and_strongest_term(wages):
    test = QuantReg.from_formula(FORMULA, wages).fit([0.2, 0.5, 0.8]).test_equal_slopes()
    adjusted = 1 - (1 - test.by_term.pvalue.min()) ** 3
    first, second = repr(test).splitlines()[:2]
    assert first.startswith(f"Equal slopes (boot): p = {adjusted:.4g}, by Sidak's adjustment")
    assert second.startswith(f"Strongest term, {test.by_term.pvalue.idxmin()}: F(")


def test_printed_pvalue_is_never_zero():
    y, X = make_linear_data(5000, 2)
    test = QuantReg(y + 99 * X[:, 1], X).fit([0.4, 0.6], se="nid").test_no_effect("x1")
    assert repr(test).count("< 1e-300") == 2


def test_wald_test_accepts_statsmodels_options(engel_model):
    result = engel_model.fit(se="nid")
    test = result.wald_test("income = 0.5", scalar=True, use_f=True)
    assert_allclose(test.statistic, ((result.params.income - 0.5) / result.bse.income) ** 2)
    with pytest.raises(errors.InputError, match="scalar must be True"):
        result.wald_test("income", scalar=False)


def test_lagged_response_is_corrected_in_joint_tests_bands_and_saved_files(tmp_path):
    rng = np.random.default_rng(0)
    effects, y = rng.normal(size=60), np.zeros((28, 60))
    for period in range(1, len(y)):
        y[period] = effects + 0.8 * y[period - 1] + rng.normal(size=60)
    period, unit = np.divmod(np.arange(7 * 60), 60)
    data = {"y": y[-7:].ravel(), "lag": y[-8:-1].ravel(), "unit": unit, "period": period}
    model = QuantReg.from_formula("y ~ lag | unit", data, time="period")
    result = model.fit(0.5, se=inference.Boot(n_boot=40))
    assert result.bias["lag"] < -0.1
    assert_allclose(result.wald_test("lag = 0.8").pvalue, result.t_test("lag = 0.8").pvalue)
    assert_allclose(result.conf_int(simultaneous=True), result.conf_int())
    result.save(tmp_path / "fit.json")
    assert_allclose(load(tmp_path / "fit.json").summary_frame(), result.infer().summary_frame())
