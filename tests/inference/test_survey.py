"""Standard errors and degrees of freedom under a survey design.

The figures from R are those of survey 4.5 with ``mse=TRUE``, and of ``withReplicates`` on ``rq``.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from survey_samples import (
    HALF_SAMPLES,
    REPLICATE_NAMES,
    STRATIFIED,
    create_school_multipliers,
    load_schools,
    make_survey_frame,
)

from qrci import QuantReg, SurveyDesign
from qrci.errors import InferenceError, InferenceWarning, NothingEstimableError
from qrci.inference import Boot

DESIGNS = pytest.mark.parametrize("design", [STRATIFIED, HALF_SAMPLES], ids=["strata", "brr"])


def fit_schools(method, subpopulation=None, **arguments):
    schools = load_schools()
    replicates = create_school_multipliers(method) * schools[["pw"]].to_numpy()
    design = SurveyDesign(weights="pw", replicate_weights=replicates, method=method, **arguments)
    model = QuantReg.from_formula(
        "api00 ~ ell + meals", schools, survey=design, subpopulation=subpopulation
    )
    return model.fit(0.41)


def fit_survey(design, frame=None, formula="y ~ x", **arguments):
    frame = make_survey_frame() if frame is None else frame
    return QuantReg.from_formula(formula, frame, survey=design, **arguments).fit()


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("brr", {}, [12.40087308, 0.6655030391, 0.4103863917]),
        ("fay", {"fay_rho": 0.3}, [10.5146275, 0.7354944905, 0.4366897997]),
        ("sdr", {}, [10.77600458, 0.7886755372, 0.4375684507]),
        ("bootstrap", {"scale": 1 / 49}, [12.72485067, 0.7337055987, 0.4397785098]),
        ("jackknife", {}, [9.307482193, 0.572251105, 0.4209805184]),
    ],
)
@pytest.mark.filterwarnings("ignore:With only 4 PSUs")
def test_replicate_standard_errors_match_r(method, arguments, expected):
    assert_allclose(fit_schools(method, **arguments).bse, expected, rtol=1e-8)


def test_subpopulation_standard_errors_match_r():
    result = fit_schools("fay", load_schools().enroll > 400, fay_rho=0.3)
    assert_allclose(result.bse, [16.53509275, 0.6958638414, 0.3271110724], rtol=1e-8)


def test_replicate_variance_of_a_total_matches_r():
    fit = fit_schools("fay", fay_rho=0.3).raw
    factor = fit.dependence.aggregate_scores([fit.weights * fit.y])
    assert np.linalg.norm(factor) == pytest.approx(61318.74799)


@pytest.mark.parametrize(("min_enrollment", "expected"), [(0, 21620.53729), (700, 45171.01768)])
def test_stratified_variance_of_a_total_matches_r(min_enrollment, expected):
    """One stratum is a certainty, and some PSUs have no large school."""
    schools = load_schools()
    fpc = np.where(schools.stype == "H", 10, 25)
    design = SurveyDesign(weights="pw", strata="stype", psu="psu", fpc=fpc)
    fit = fit_survey(
        design, schools, "api00 ~ 1", subpopulation=schools.enroll > min_enrollment
    ).raw
    scores = fit.weights * fit.y
    assert np.linalg.norm(fit.dependence.aggregate_scores([scores])) == pytest.approx(expected)
    # Rao and Wu's bootstrap is exact for a total. From 20,000 draws its error is 0.5%.
    draws = fit.dependence.draw_replicate_weights(fit.problem, np.random.default_rng(0), 20_000)
    assert np.sqrt(np.mean(((draws - 1) @ scores) ** 2)) == pytest.approx(expected, rel=0.02)


def test_fpc_is_a_count_or_a_fraction():
    counts, fractions = (fit_survey(replace(STRATIFIED, fpc=fpc)) for fpc in (8, 0.25))
    assert_array_equal(counts.bse, fractions.bse)
    assert re.search("Sampling fraction: +0.25", str(counts.summary()))


def test_certainty_stratum_may_have_one_psu_and_adds_no_df():
    frame = make_survey_frame().query("stratum > 0 or psu == 0")
    design = replace(STRATIFIED, fpc=np.where(frame.stratum == 0, 1, 40))
    assert fit_survey(design, frame).infer("wxy").df == 14
    design = replace(design, fpc=np.where(frame.stratum < 3, 1, 0.1))
    with pytest.raises(NothingEstimableError, match="sampled in full"):
        fit_survey(design, frame, subpopulation=frame.stratum < 3).conf_int()


@DESIGNS
def test_df_are_psus_less_strata(design):
    result = fit_survey(design)
    assert result.infer("wxy").df == 15
    assert re.search("Design df: +15 *\n", str(result.summary()))
    assert result.infer().df.between(14, 15).all()


def test_given_df_set_the_critical_value():
    result = fit_survey(replace(HALF_SAMPLES, df=9))
    assert_allclose(result.conf_int()[1], result.params + stats.t.ppf(0.975, 9) * result.bse)


@DESIGNS
@pytest.mark.parametrize(
    ("condition", "expected"), [("stratum < 4", 4), ("psu < (stratum < 6)", 5)]
)
def test_df_count_only_the_psus_of_a_subpopulation(design, condition, expected):
    frame = make_survey_frame()
    result = fit_survey(design, frame, subpopulation=frame.eval(condition))
    assert result.infer().df.max() <= result.raw.df == expected
    assert f"15 ({expected} in these rows)" in str(result.summary())


@DESIGNS
def test_excluded_rows_stay_in_the_design(design):
    """The subpopulation leaves 7 strata with one PSU, which filtering the rows would refuse."""
    frame = make_survey_frame()
    mask = (frame.stratum > 6) | (frame.psu == 0)
    expected = fit_survey(design, frame, subpopulation=mask).summary_frame()
    for changed in (frame.assign(x=frame.x.where(mask)), frame.assign(w=frame.w * mask)):
        assert_allclose(fit_survey(design, changed).summary_frame(), expected)
    grouped = fit_survey(design, frame, by=mask.rename("mask"))
    assert_allclose(grouped[True].summary_frame(), expected)
    assert_allclose(grouped.bse.loc[True], expected.iloc[:, 1])
    assert "Design df" in str(grouped.summary())


def test_rows_are_the_units_without_psus():
    """The variance of a median is that of the mean sign over the squared density, within strata."""
    rng, strata = np.random.default_rng(0), np.arange(6000) % 2
    y = rng.uniform(size=6000) + 0.25 * strata
    arguments = ({"weights": np.ones(6000)}, {"strata": strata}, {"strata": strata, "fpc": 0.5})
    models = (QuantReg(y, np.ones((6000, 1)), survey=SurveyDesign(**x)) for x in arguments)
    variances = [1 / 4, 3 / 8 * 5 / 8, 3 / 8 * 5 / 8 / 2]
    for model, variance in zip(models, variances, strict=True):
        result = model.fit(se=Boot(n_boot=199))
        assert result.raw.df >= 5998
        assert result.bse.iloc[0] == pytest.approx(np.sqrt(variance / 6000), rel=0.3)


def test_replicate_without_a_rare_level_counts_for_the_other_terms():
    frame = make_survey_frame()
    frame["rare"] = 1.0 * ((frame.psu == 0) & (frame.stratum < 3) & (frame.z > 0))
    result = fit_survey(HALF_SAMPLES, frame, "y ~ x + rare")
    models = (
        QuantReg.from_formula("y ~ x + rare", frame, weights=name, collinear="drop")
        for name in REPLICATE_NAMES
    )
    slopes = np.array([model.fit().params.x for model in models])
    assert result.bse.x == pytest.approx(np.sqrt(np.mean((slopes - result.params.x) ** 2)))
    assert result.infer().df.rare < 3
    assert "Replicates that omit a level" in str(result.summary())


@DESIGNS
def test_level_in_one_psu_has_no_standard_error(design):
    frame = make_survey_frame()
    frame["rare"] = 1.0 * ((frame.psu == 0) & (frame.stratum == 0))
    with pytest.warns(InferenceWarning, match="for 'rare'.* a single PSU"):
        bse = fit_survey(design, frame, "y ~ x + rare").bse
    assert bse.isna().tolist() == [False, False, True]


def test_calibrated_replicates_reveal_the_psus():
    frame = make_survey_frame()
    multipliers = (1 + frame[REPLICATE_NAMES].div(frame.w, axis=0)) / 2
    multipliers *= np.random.default_rng(0).uniform(0.85, 1.15, multipliers.shape)
    frame[REPLICATE_NAMES] = multipliers.mul(frame.w, axis=0)
    groups = fit_survey(replace(HALF_SAMPLES, method="fay", fay_rho=0.5), frame).raw.groups
    assert_array_equal(groups, 2 * frame.stratum + frame.psu)


def test_jackknife_is_refused_for_small_psus():
    frame = make_survey_frame(60)
    multipliers = 1 + np.eye(15)[frame.stratum] * (2 * frame[["psu"]].to_numpy() - 1)
    replicates = multipliers * frame[["w"]].to_numpy()
    design = SurveyDesign(weights="w", replicate_weights=replicates, method="jackknife", scale=1)
    model = QuantReg.from_formula("y ~ x", frame, survey=design)
    assert model.fit(0.5).infer("wxy").df == 14
    with pytest.raises(InferenceError, match=r"requires 112 effective rows per PSU.*se='ker'"):
        model.fit(0.9).conf_int()
    assert np.isfinite(model.fit(0.9).conf_int(se="ker")).all(axis=None)


@pytest.mark.parametrize("options", [{"n_boot": 999}, {"rng": 1}, {"interval": "percentile"}])
def test_options_that_replicates_fix_are_refused(options):
    with pytest.raises(InferenceError, match=next(iter(options))):
        fit_survey(HALF_SAMPLES).conf_int(**options)


@DESIGNS
def test_methods_that_ignore_the_design_are_refused(design):
    result = fit_survey(design)
    for name in ("iid", "riid", "rnid", "xy", "pwy", "mcmb", "wild", "cluster"):
        with pytest.raises(InferenceError, match=r"cannot honour the design.*Use se='boot'"):
            result.conf_int(se=name)
    for test in (result.rank_test, result.lr_test):
        with pytest.raises(InferenceError, match=r"has survey\. Use wald_test"):
            test("x")
    assert set(result.compare().index.get_level_values("method")) == {"boot", "wxy", "nid", "ker"}


def test_sandwich_is_the_same_from_strata_and_from_balanced_replicates():
    results = [fit_survey(design).infer("ker") for design in (STRATIFIED, HALF_SAMPLES)]
    assert_allclose(results[0].bse, results[1].bse)


@DESIGNS
def test_results_do_not_depend_on_n_jobs(design):
    result = fit_survey(design, make_survey_frame(300))
    options = {"n_boot": 40} if design is STRATIFIED else {}
    pd.testing.assert_frame_equal(*(result.conf_int(n_jobs=n, **options) for n in (1, 2)))
