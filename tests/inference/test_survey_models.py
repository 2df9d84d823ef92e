"""Survey designs in the other models and in the methods of a result."""

import pickle
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from survey_samples import HALF_SAMPLES, REPLICATE_NAMES, STRATIFIED, make_survey_frame

import qrci
from qrci import AdditiveQuantReg, QuantReg, SurveyDesign
from qrci.errors import InputError
from qrci.inference import Boot

DESIGNS = pytest.mark.parametrize("design", [STRATIFIED, HALF_SAMPLES], ids=["strata", "brr"])


@cache
def load_manual_model():
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    return namespace["TopCodedQuantReg"]


def compute_loop_errors(fit_weights, center):
    """Return the half-sample standard errors of ``fit_weights``, a function of a column's name."""
    deviations = np.array([fit_weights(name) - center for name in REPLICATE_NAMES])
    return np.sqrt(np.mean(deviations**2, axis=0))


def test_another_estimator_uses_the_replicates():
    model_class, frame = load_manual_model(), make_survey_frame()
    frame["y"] = frame.y.clip(upper=1.5)
    arguments = {"formula": "y ~ x", "data": frame, "limit": 1.5, "subpopulation": frame.z < 1}
    result = model_class.from_formula(**arguments, survey=HALF_SAMPLES).fit()
    expected = compute_loop_errors(
        lambda name: model_class.from_formula(**arguments, weights=name).fit().params, result.params
    )
    assert_allclose(result.bse, expected)
    stratified = model_class.from_formula(**arguments, survey=STRATIFIED).fit(se=Boot(n_boot=30))
    assert_allclose(stratified.bse, expected, rtol=0.5)


def test_constraints_use_the_replicates():
    def fit_constrained(**arguments):
        model = QuantReg.from_formula("y ~ x + z", make_survey_frame(), **arguments)
        return model.fit(constraints="x + z = 1")

    result = fit_constrained(survey=HALF_SAMPLES)
    expected = compute_loop_errors(lambda name: fit_constrained(weights=name).params, result.params)
    assert_allclose(result.bse, expected)


@pytest.mark.parametrize("factor", ["stratum", "stratum:psu"])
def test_absorbed_effects_accept_replicates_with_zero_weights(factor):
    def fit_absorbed(**arguments):
        return QuantReg.from_formula(f"y ~ x | {factor}", make_survey_frame(), **arguments).fit()

    result = fit_absorbed(survey=HALF_SAMPLES)
    expected = [fit_absorbed(weights=name).params.x for name in REPLICATE_NAMES]
    assert_allclose(result.infer().draws.x, expected)
    assert fit_absorbed(survey=STRATIFIED).infer(n_boot=40).bse.x == pytest.approx(
        result.bse.x, rel=0.5
    )


def test_joint_covariance_between_taus_is_that_of_the_replicates():
    frame, taus = make_survey_frame(), [0.25, 0.75]
    path = QuantReg.from_formula("y ~ x", frame, survey=HALF_SAMPLES).fit(taus)

    def compute_difference(name):
        return np.diff(QuantReg.from_formula("y ~ x", frame, weights=name).fit(taus).raw.coef[:, 1])

    [error] = compute_loop_errors(compute_difference, compute_difference("w"))
    test = path.test_equal_slopes()
    assert test.statistic == pytest.approx((compute_difference("w")[0] / error) ** 2)


@DESIGNS
def test_saved_and_pickled_results_keep_the_design(design, tmp_path):
    frame = make_survey_frame()
    result = QuantReg.from_formula("y ~ x + z", frame, survey=design).fit([0.3, 0.6])
    copy = pickle.loads(pickle.dumps(result))
    summary = str(result.summary())
    result.save(tmp_path / "survey.json")
    loaded = qrci.load(tmp_path / "survey.json")
    for other in (copy, loaded):
        assert str(other.summary()) == summary
        assert_allclose(other.conf_int(simultaneous=True), result.conf_int(simultaneous=True))
        assert other[0.3].t_test("x = 1").pvalue == pytest.approx(
            result[0.3].t_test("x = 1").pvalue
        )


@DESIGNS
def test_lasso_holds_out_whole_psus_and_debiases_by_the_design(design):
    frame = make_survey_frame()
    model = QuantReg.from_formula("y ~ x + z + g", frame, survey=design)
    result = model.fit_regularized(unpenalized="x", cv=3)
    fit = model.fit().raw
    held_out = fit.dependence.assign_folds(fit.problem, 3, np.arange(600), np.random.default_rng(0))
    assert not np.ptp(held_out.reshape(3, 30, 20), axis=2).any()
    estimate, error, *_, upper = result.summary_frame().loc["x"]
    assert upper >= estimate + stats.t.ppf(0.975, 15) * error * (1 - 1e-9)
    assert "Design df" in str(result.summary())
    with pytest.raises(InputError, match="cannot honour the design"):
        model.fit_regularized(alpha="bic")


def test_additive_model_uses_the_design():
    frame = make_survey_frame()
    stratified, replicated = (
        AdditiveQuantReg.from_formula("y ~ s(z) + x", frame, survey=design).fit()
        for design in (STRATIFIED, HALF_SAMPLES)
    )
    # Balanced half-samples give a total exactly its stratified variance.
    assert_allclose(stratified.bse, replicated.bse, rtol=1e-5)
    independent = AdditiveQuantReg.from_formula("y ~ s(z) + x", frame, weights="w").fit()
    assert stratified.bse.Intercept > 1.3 * independent.bse.Intercept
    assert re.search("Design df: +15", str(stratified.summary()))
    design = SurveyDesign(weights=frame.w, strata=frame.stratum, psu=frame.psu)
    from_arrays = AdditiveQuantReg(frame.y, frame[["x", "z"]], smooths="z", survey=design).fit()
    assert from_arrays.bse.x == pytest.approx(stratified.bse.x)


def test_additive_model_uses_the_finite_population_correction():
    frame = make_survey_frame()
    designs = (SurveyDesign(weights="w", fpc=fraction) for fraction in (0, 0.75))
    models = (AdditiveQuantReg.from_formula("y ~ s(z) + x", frame, survey=x) for x in designs)
    uncorrected, corrected = (model.fit().bse.x for model in models)
    assert corrected == pytest.approx(uncorrected / 2, rel=0.1)


def test_score_uses_the_survey_weights():
    frame = make_survey_frame()
    scores = [
        QuantReg.from_formula("y ~ x", frame, **arguments).fit().score(frame[:100])
        for arguments in ({"survey": replace(STRATIFIED, df=3)}, {"weights": "w"})
    ]
    assert_array_equal(*scores)
