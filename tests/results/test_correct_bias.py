"""The bias-corrected result of a panel, and the default's allowance for the bias."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import make_balanced_panel
from scipy import stats

from qrci import QuantReg, errors, inference, load
from qrci.inference.bias_ratio import estimate_error_shape

BOOT = inference.Boot(n_boot=12, n_jobs=1)


def fit_panel(data, tau, formula="y ~ x + z | unit", **options):
    return QuantReg.from_formula(formula, data).fit(tau, se=BOOT, **options)


@pytest.fixture(scope="module")
def panel():
    data = make_balanced_panel(40, 6, scale_slope=1)
    fits = fit_panel(data, [0.25, 0.75])
    return data, fits, fits.correct_bias()


def test_error_shape_matches_scipys_l_moments():
    rng = np.random.default_rng(0)
    values = rng.gamma(4, size=(30, 6)) + rng.normal(scale=100, size=(30, 1))
    moments = stats.lmoment(values, [2, 3, 4], axis=1, standardize=False).mean(axis=1)
    shape = estimate_error_shape(values.T.ravel(), np.tile(np.arange(30), 6))
    assert_allclose(shape[:2], moments[1:] / moments[0])


@pytest.mark.parametrize(
    ("distribution", "tau"), [(stats.t(3), 0.8), (stats.chi2(3), 0.8), (stats.chi2(3), 0.2)]
)
def test_correction_adapts_to_heavy_and_short_tails(distribution, tau):
    rng, unit = np.random.default_rng(0), np.arange(60_000) // 5
    x = rng.uniform(0, 3, len(unit))
    y = (1 + x) * distribution.rvs(len(unit), random_state=rng) / distribution.std()
    slope = QuantReg(y, x, absorb=unit).fit(tau).correct_bias().params.iloc[0]
    # A bias ratio for normal errors leaves an error of 0.05 to 0.1.
    assert abs(slope - distribution.ppf(tau) / distribution.std()) < 0.04


def test_intervals_cover_and_are_shorter_than_a_symmetric_allowance():
    result = fit_panel(make_balanced_panel(4000, 5, scale_slope=1), 0.8)
    default, corrected = result.conf_int().loc["x"], result.correct_bias().conf_int().loc["x"]
    assert default[0] < result.params.x < corrected[0] < 1 + stats.norm.ppf(0.8) < corrected[1]
    assert corrected[1] < default[1]
    assert np.ptp(corrected) < 0.7 * np.ptp(default) < 0.7 * 0.6 * 3.92 * result.bse.x


def test_default_interval_is_centred_between_the_estimate_and_its_correction():
    fits = fit_panel(make_balanced_panel(40, 5, scale_slope=1), [0.8, 0.9])
    centers = fits.conf_int().mean(axis=1).unstack(0).loc["x"]
    assert centers.between(fits.params.loc["x"], fits.corrected_params.loc["x"], "neither").all()


def test_corrected_standard_error_matches_the_spread_at_a_saturated_tau():
    rng, unit, tables = np.random.default_rng(0), np.arange(250) // 5, []
    for _ in range(25):
        model = QuantReg(rng.normal(size=250), rng.normal(size=(250, 4)), absorb=unit)
        tables.append(model.fit(0.95, se=BOOT).correct_bias().summary_frame()[["coef", "se"]])
    spread, standard_error = np.sqrt(np.mean(np.square(tables), axis=(0, 1)))
    assert 0.85 < standard_error / spread < 1.4


def test_result_is_centred_on_the_corrected_params(panel):
    _, fits, corrected = panel
    assert_allclose(corrected.params, fits.corrected_params)
    table = corrected.summary_frame()
    assert_allclose(table[["lower", "upper"]].mean(axis=1), table.coef)
    assert_allclose(table.t, table.coef / table.se)
    assert_allclose(corrected[0.75].params, corrected.params[0.75])
    assert_allclose(corrected.corrected_params, corrected.params)
    assert (corrected.bse > (fits.infer().draws - fits.params.T.stack()).std().unstack(0)).all(
        axis=None
    )


def test_effects_are_each_units_quantile_under_the_corrected_slopes(panel):
    data, fits, corrected = panel
    for result in corrected:
        offsets = (data.y - data[["x", "z"]] @ result.params).to_numpy().reshape(40, 6)
        expected = np.quantile(offsets, result.tau, axis=1, method="inverted_cdf")
        assert_allclose(result.fixed_effects["unit"], expected)
        assert_allclose(result.resid, data.y - result.predict(data), atol=1e-12)
        assert result.objective > fits[result.tau].objective


def test_dummies_give_the_slopes_and_predictions_of_absorbed_effects(panel):
    data, _, absorbed = panel
    dummies = fit_panel(data, 0.75, "y ~ x + z + C(unit)").correct_bias()
    assert_allclose(dummies.predict(data), absorbed[0.75].predict(data))
    assert_allclose(dummies.conf_int().loc[["x", "z"]], absorbed[0.75].conf_int())


def test_corrected_result_is_saved_and_pickled(panel, tmp_path):
    data, _, corrected = panel
    summary = str(corrected.summary())
    assert summary.startswith("Bias-corrected")
    corrected.save(tmp_path / "fit.json")
    loaded = load(tmp_path / "fit.json")
    for copy in (loaded, pickle.loads(pickle.dumps(corrected))):
        assert str(copy.summary()) == summary
        assert_allclose(copy.predict(data, rearrange=True), corrected.predict(rearrange=True))
    with pytest.raises(errors.DataRequiredError, match="before save"):
        loaded.correct_bias()


def test_invalid_operations_on_a_corrected_result_raise(panel):
    corrected = panel[2]
    for compute, message in (
        (corrected.correct_bias, "corrected already"),
        (corrected[0.25].correct_bias, "corrected already"),
        (lambda: corrected.rank_scores, "do not minimise the loss"),
        (lambda: corrected.conf_int(se="wxy"), "ignores the error of correct_bias"),
    ):
        with pytest.raises(errors.InferenceError, match=message):
            compute()


@pytest.mark.parametrize(
    ("shape", "tau", "formula", "options", "message"),
    [
        ((40, 6), 0.5, "y ~ x", {}, "no bias to correct"),
        ((3, 80), 0.5, "y ~ x | unit", {}, "bias is negligible"),
        ((40, 6), 0.5, "y ~ x | unit", {"constraints": "x >= 0"}, "cannot honour constraints"),
        ((40, 5), [0.2, 0.98], "y ~ x | unit", {}, r"tau = 0.98: .*LocationScale.*\[\[0.2\]\]"),
        ((40, 3), 0.5, "y ~ x | unit", {}, "less than a third"),
    ],
)
def test_fit_without_a_correctable_bias_raises(shape, tau, formula, options, message):
    with pytest.raises(errors.InferenceError, match=message):
        fit_panel(make_balanced_panel(*shape), tau, formula, **options).correct_bias()
