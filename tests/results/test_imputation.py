"""Pooling the fits to multiply imputed data."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_balanced_panel
from scipy import stats
from statsmodels.imputation import mice

from qrci import QuantReg, errors, inference, load, pool_imputations
from qrci.inference.hypothesis_tests.wald import run_wald_test
from qrci.inference.pooling import pool_inferences
from qrci.results.estimates import store_inference

BOOT = inference.Boot(n_boot=30, n_jobs=1)


def make_imputations(count=3, n=120):
    """Return copies of one data set in which a third of x is redrawn."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "e"])
    data = data.assign(y=data.x + data.e, g=np.arange(n) % 24)
    is_missing = np.arange(n) < n / 3
    return [data.assign(x=data.x + is_missing * rng.normal(size=n)) for _ in range(count)]


def fit_imputations(formula="y ~ x + z", tau=0.5, se="ker", **options):
    return [
        QuantReg.from_formula(formula, x, **options).fit(tau, se=se) for x in make_imputations()
    ]


def pool_by_hand(estimates, standard_errors, complete_df):
    """Return the standard error, Barnard and Rubin's df, and Rubin's missing information."""
    m, within = len(estimates), np.mean(np.square(standard_errors), axis=0)
    between = (1 + 1 / m) * np.var(estimates, axis=0, ddof=1)
    gamma, r = between / (within + between), between / within
    observed_df = (complete_df + 1) / (complete_df + 3) * complete_df * (1 - gamma)
    df = 1 / (gamma**2 / (m - 1) + 1 / observed_df)
    return np.sqrt(within + between), df, (r + 2 / (df + 3)) / (r + 1)


def test_estimates_and_covariance_match_statsmodels_mice():
    data = make_imputations(1)[0][["y", "x", "z"]]
    data.loc[::4, "x"] = np.nan
    options = {"n_skip": 1, "fit_kwds": {"tau": 0.7, "se": "ker"}}
    imputer = mice.MICE("y ~ x + z", QuantReg, mice.MICEData(data, rng=0), **options)
    expected = imputer.fit(1, 3)
    pooled = pool_imputations(iter(imputer.results_list))
    assert_allclose(pooled.params, expected.params)
    assert_allclose(pooled.cov_params(), expected.cov_params())


@pytest.mark.parametrize(("se", "groups"), [("ker", None), ("ker", "g"), (BOOT, "g")])
def test_intervals_use_barnard_and_rubins_df_from_each_results_own(se, groups):
    fits = fit_imputations(se=se, groups=groups)
    pooled, complete_df = pool_imputations(fits), np.mean([fit.df for fit in fits], axis=0)
    bse, df, missing = pool_by_hand([x.params for x in fits], [x.bse for x in fits], complete_df)
    assert_allclose(pooled.df, df)
    assert_allclose(pooled.fraction_missing_information, missing)
    assert_allclose(pooled.conf_int().T, stats.t.interval(0.95, df, pooled.params, bse))
    assert_allclose(pooled.pvalues, 2 * stats.t.sf(abs(pooled.params) / bse, df))
    assert_allclose(pooled.wald_test("x").pvalue, pooled.pvalues.x)


def test_contrasts_between_taus_and_predictions_are_pooled_as_scalars():
    fits, new = fit_imputations(tau=[0.3, 0.7]), make_imputations(1)[0][:4]
    pooled = pool_imputations(fits)
    for compute in (lambda x: x.contrast(0.7, 0.3), lambda x: x.get_prediction(new)):
        parts = list(map(compute, fits))
        bse, df, _ = pool_by_hand([x.effect for x in parts], [x.se for x in parts], 117)
        assert_allclose(compute(pooled).se, bse)
        assert_allclose(compute(pooled).df, df)
    assert_allclose(pooled[0.7].bse, pooled.bse[0.7])
    assert_allclose(pooled.predict(new), np.mean([fit.predict(new) for fit in fits], axis=0))


def test_joint_test_holds_its_level_with_three_imputations():
    rng, p = np.random.default_rng(0), 8
    fit = QuantReg(rng.normal(size=5000), rng.normal(size=(5000, p))).fit(se="iid")
    stored, pvalues = store_inference(fit.infer()), []
    for _ in range(150):
        # Half of the information is missing.
        z = np.sqrt(2) * rng.normal(size=p) + rng.normal(size=(3, 1, p))
        pooled = pool_inferences([replace(stored, estimates=x) for x in z @ stored.roots[0].T])
        pvalues.append(run_wald_test(pooled, np.eye(p), np.ones((1, 1))).pvalue)
    # The standard error of the rate is 0.024. Inverting the pooled covariance rejects about half.
    assert 0.03 < np.mean(np.array(pvalues) < 0.1) < 0.15


def test_tests_across_taus_detect_only_a_true_effect():
    pooled = pool_imputations(fit_imputations(tau=[0.3, 0.5, 0.7], se=BOOT))
    assert pooled.test_no_effect("x").pvalue < 0.05 < pooled.test_no_effect("z").pvalue
    assert pooled.test_equal_slopes().pvalue > 0.05


def test_loaded_results_pool_and_a_pooled_result_is_saved(tmp_path):
    formula = "y ~ np.exp(x / 4) + center(z) + C(g % 2, Treatment)"
    fits, path = fit_imputations(formula, [0.3, 0.7], BOOT), tmp_path / "fit.json"
    pooled = pool_imputations(fits)
    fits[1].save(path)
    assert_allclose(pool_imputations([fits[0], load(path), fits[2]]).conf_int(), pooled.conf_int())
    pooled.save(path)
    for copy in (load(path), pickle.loads(pickle.dumps(pooled))):
        assert str(copy.summary()) == str(pooled.summary())
        assert_allclose(copy.fraction_missing_information, pooled.fraction_missing_information)
        assert_allclose(copy.test_equal_slopes().pvalue, pooled.test_equal_slopes().pvalue)
    record = json.loads(path.read_text())
    for value in ("text", [], record["imputations"][:1], [{}, {}]):
        path.write_text(json.dumps(record | {"imputations": value}))
        with pytest.raises(errors.FormatError, match="is damaged"):
            load(path)


def test_equal_imputations_keep_the_standard_errors_and_get_a_note():
    [fit, *_] = fit_imputations()
    pooled = pool_imputations([fit] * 3)
    assert_array_equal(pooled.params, fit.params)
    assert_allclose(pooled.bse, fit.bse)
    assert_allclose(pooled.df, 117 * 118 / 120)
    assert "Every imputation has the same estimates" in " ".join(pooled.summary().notes)


def test_coefficient_without_a_standard_error_in_one_imputation_has_none():
    copies = [
        x.assign(d=1.0 * (x.index < k)) for x, k in zip(make_imputations(2), (30, 1), strict=True)
    ]
    fits = [QuantReg.from_formula("y ~ x + d", x).fit(se=BOOT) for x in copies]
    with pytest.warns(errors.InferenceWarning, match="'d'"):
        pooled = pool_imputations(fits)
    assert pooled.bse.isna().tolist() == [False, False, True]
    assert "In results[1]: At tau = 0.5, for 'd'" in " ".join(pooled.summary().notes)
    with pytest.raises(errors.InferenceError, match="cannot be tested"):
        pooled.wald_test("x, d")


def test_pooled_panel_has_the_mean_predictions_and_consistent_tests():
    data = make_balanced_panel(30, 5, scale_slope=1)
    copies = (data.assign(z=data.z + shift * np.sin(data.index)) for shift in (0, 0.5))
    boot = inference.Boot(n_boot=12, n_jobs=1)
    fits = [QuantReg.from_formula("y ~ x + z | unit", x).fit(0.75, se=boot) for x in copies]
    pooled = pool_imputations(fits)
    assert_allclose(pooled.predict(data), np.mean([fit.predict(data) for fit in fits], axis=0))
    assert_allclose(pooled.t_test(f"x = {pooled.conf_int().loc['x', 1]}").pvalue, 0.05)


@pytest.mark.parametrize("se", ["ker", BOOT])
def test_joint_test_is_invariant_to_units(se):
    scaled = (x.assign(y=x.y * 1e-9, x=x.x * 1e9) for x in make_imputations())
    pooled = pool_imputations(QuantReg.from_formula("y ~ x + z", x).fit(se=se) for x in scaled)
    expected = pool_imputations(fit_imputations(se=se))
    assert_allclose(pooled.wald_test("x, z").pvalue, expected.wald_test("x, z").pvalue, rtol=1e-5)


@pytest.mark.parametrize("term", ["center(x)", "bs(x, df=4)", "poly(x, 2)"])
def test_transform_that_differs_between_imputations_raises(term):
    with pytest.raises(errors.InputError, match="differ in the coding of"):
        pool_imputations(fit_imputations(f"y ~ {term}"))


def test_spline_with_given_knots_is_pooled():
    pooled = pool_imputations(
        fit_imputations("y ~ bs(x, knots=[0], lower_bound=-6, upper_bound=6)")
    )
    assert pooled.bse.notna().all()


@pytest.mark.parametrize(
    ("fit_other", "message"),
    [
        (lambda data: QuantReg.from_formula("y ~ x", data).fit(), "their terms"),
        (lambda data: QuantReg.from_formula("e ~ x + z", data).fit(), "their response"),
        (lambda data: QuantReg.from_formula("y ~ x + z", data).fit(0.6), "their taus"),
        (lambda data: QuantReg.from_formula("y ~ x + z", data).fit(se="iid"), "different methods"),
        (lambda data: QuantReg.from_formula("y ~ x + z", data).fit(se="riid"), "has rank or"),
        (lambda data: QuantReg.from_formula("y ~ x", data, by=data.g % 2).fit(), "has by="),
        (lambda data: data, "got DataFrame"),
    ],
)
def test_incompatible_result_raises(fit_other, message):
    data = make_imputations(1)[0]
    first = QuantReg.from_formula("y ~ x + z", data).fit(se="ker")
    with pytest.raises(errors.QrciError, match=message):
        pool_imputations([first, fit_other(data)])


def test_too_few_or_already_pooled_results_raise():
    fits = fit_imputations(tau=[0.3, 0.7])
    for results, message in (
        ([], "at least 2 results; got 0"),
        (fits[:1], "at least 2 results; got 1"),
        (fits[0], "got a single QuantRegPath"),
        ([pool_imputations(fits)] * 2, "pooled already"),
    ):
        with pytest.raises(errors.InputError, match=message):
            pool_imputations(results)
    assert not hasattr(fits[0], "fraction_missing_information")
