"""Applying the advice in each message about inference, plots or qmet gives a correct result."""

import re

import numpy as np
import pytest
from advice import capture_error_message, extract_advice
from numpy.testing import assert_allclose
from oracles import make_base_frame, make_linear_data

from qrci import QuantReg, qmet, simulation


def fit_formula(formula, data, tau=0.5, **options):
    return QuantReg.from_formula(formula, data, **options).fit(tau)


@pytest.mark.parametrize("alpha", [95, 5, 0.95])
def test_confidence_level_as_alpha_suggests_the_significance_level(engel_model, alpha):
    result = engel_model.fit(se="nid")
    for function in (
        result.conf_int,
        lambda value: result.summary(alpha=value),
        result.t_test("income").conf_int,
    ):
        assert float(extract_advice(r"write ([\d.]+)\.$", function, alpha)) == pytest.approx(0.05)


def test_percentage_as_tau_suggests_the_fraction(engel_model):
    tau = float(extract_advice(r"write ([\d.]+)\.$", engel_model.fit, 90))
    assert engel_model.fit(tau).tau == 0.9


def extract_method_names(message):
    return re.findall(r"'(boot|[a-z]?[nri]*id|ker|w?xy|cluster)'", message.split(". ", 1)[-1])


def test_every_method_that_an_error_suggests_succeeds(mixed_dtype_frame):
    data = mixed_dtype_frame
    result, path = fit_formula("y ~ x + z", data), fit_formula("y ~ x + z", data, [0.4, 0.6])
    clustered = fit_formula("y ~ x + z", data, groups=np.arange(200) % 40)
    for function, invalid in [
        (lambda se: result.infer(se).pvalues["x"], "cluster"),
        (lambda se: clustered.infer(se).pvalues["x"], "pwy"),
        (lambda se: result.wald_test("x", se=se).pvalue, "rnid"),
        (lambda se: path.test_no_effect("x", se=se).pvalue, "mcmb"),
    ]:
        names = extract_method_names(capture_error_message(function, invalid))
        assert names
        assert all(function(se) < 1e-6 for se in names)
    for function, invalid in [(result.rank_test, "xy"), (result.lr_test, "xy")]:
        message = capture_error_message(function, "x", se=invalid)
        assert all(function("x", se=se).pvalue < 1e-6 for se in re.findall(r"'(\w+)'", message))
        assert getattr(result, re.search(r"use (\w+)", message)[1])("x", se=invalid).pvalue < 1e-6
    method_name = extract_advice(r"Use (\w+)", clustered.rank_test, "x")
    assert getattr(clustered, method_name)("x").pvalue < 1e-6
    for se in re.findall(r"se='(\w+)'", capture_error_message(result.infer, "rank")):
        assert result.conf_int(se=se).loc["x"].between(1.7, 2.3).all()


@pytest.mark.parametrize(
    ("se", "case"),
    [
        ("xy", "rare"),
        ("cluster", "treated"),
        ("mcmb", "rare"),
        ("ker", "weights"),
        ("nid", "few rows"),
    ],
)
def test_method_that_a_warning_suggests_does_not_warn(se, case):
    y, X = make_linear_data(
        {"weights": 400, "rare": 30}.get(case, 60), 8 if case == "few rows" else 2
    )
    if case == "rare":
        X = np.column_stack([X, np.arange(30) < 3])
    elif case == "treated":
        X[:, 1] = np.arange(60) < 12
    weights = np.geomspace(1, 1e4, 400) if case == "weights" else None
    groups = np.arange(60) // 3 if case == "treated" else None
    result = QuantReg(y, X, weights=weights, groups=groups).fit(0.2 if case == "treated" else 0.5)
    assert not result.infer(extract_advice(r"se='(\w+)'", result.infer, se)).warnings


def test_point_mass_tail_and_rare_level_advice_allows_inference(mixed_dtype_frame):
    data = mixed_dtype_frame
    rng = np.random.default_rng(0)
    data["count"] = rng.poisson(0.3, 200)
    extract_advice("another tau, or jitter", fit_formula("count ~ 1", data).infer)
    jittered = fit_formula("count ~ 1", data.assign(count=data["count"] + rng.random(200)))
    assert abs(jittered.t_test(([1], 0.5 / np.exp(-0.3))).statistic) < 3
    extract_advice("more rows or a tau nearer 0.5", fit_formula("y ~ x", data, 0.002).infer)
    assert fit_formula("y ~ x", data, 0.05).bse.notna().all()
    for row_count, tau in [(1, 0.5), (4, 0.1)]:
        rare, merged = (data.assign(g=data.g.mask(data.index < row_count, level)) for level in "qa")
        extract_advice("Merge rare levels", fit_formula("y ~ g", rare, tau).infer)
        assert fit_formula("y ~ g", merged, tau).bse.notna().all()
    extract_advice("a larger alpha", fit_formula("y ~ x", data).prediction_interval, alpha=0.001)
    assert fit_formula("y ~ x", data).prediction_interval(alpha=0.01).notna().all(axis=None)


def test_non_nested_model_advice_allows_a_comparison(mixed_dtype_frame):
    data = mixed_dtype_frame
    incomplete = data.assign(z=data.z.mask(data.k == 1))
    full_fit = fit_formula("y ~ x + z", incomplete)
    path = fit_formula("y ~ x + z", data, [0.4, 0.6])
    extract_advice("Name the terms to drop", full_fit.rank_test, fit_formula("y ~ x", incomplete))
    assert_allclose(
        full_fit.rank_test("z").pvalue,
        full_fit.rank_test(fit_formula("y ~ x", data[data.k > 1])).pvalue,
    )
    extract_advice("by their aic", fit_formula("y ~ x", data).rank_test, fit_formula("y ~ z", data))
    assert fit_formula("y ~ x", data).aic < fit_formula("y ~ z", data).aic
    method_name = extract_advice(r"Use (\w+)", path[0.4].rank_test, path[0.6])
    assert getattr(path, method_name)().pvalue > 0.01
    levels = fit_formula("y ~ 0 + g", data, [0.4, 0.6])
    extract_advice("name the terms", levels.test_equal_slopes)
    assert levels.test_equal_slopes("g").pvalue < 0.001


def test_crossing_advice_gives_monotone_predictions():
    path = fit_formula("y ~ x", make_base_frame(15), np.arange(1, 10) / 10)
    extract_advice(r"crossing\(\), or pass rearrange=True", path.predict)
    assert len(path.crossing()) == 4
    assert (np.diff(path.predict(rearrange=True)) >= 0).all()


def test_plot_advice_produces_a_figure(mixed_dtype_frame):
    path = QuantReg(*make_linear_data(2000, 61)).fit([0.4, 0.6], se="ker")
    extract_advice("Choose some with terms=", path.plot)
    assert len(path.plot(terms=["x1", "x2"]).axes) == 2
    result = fit_formula("y ~ x + z", mixed_dtype_frame)
    assert result.plot_fit(extract_advice(r"Choose from '(\w+)'", result.plot_fit)).axes


def test_qmet_advice_selects_the_true_predictor(mixed_dtype_frame):
    data = mixed_dtype_frame
    rng = np.random.default_rng(1)
    X, uniform_draws = np.column_stack([data.z, data.x]), rng.random(200)
    y = 1.0 * (uniform_draws < (data.x - 3) / 6) - (uniform_draws < (3 - data.x) / 6)
    for invalid, args in [
        ("adaptive", (y, X)),
        ("bonferroni", (y, X)),
        ("aov", (data.x + y, np.tile(X, 100))),
    ]:
        method = extract_advice(r"Use method='(\w+)'", qmet.marginal_test, *args, method=invalid)
        test = qmet.marginal_test(*args, method=method, n_boot=99)
        assert (test.selected, test.pvalue) == (1, 0.01)
    extract_advice("or jitter the response", qmet.forward_select, y, X)
    selection = qmet.forward_select(y + rng.random(200), X)
    assert selection.selected == [1]
    assert selection.table["slope"][1] > 0
    extract_advice("a list with one for each row", qmet.marginal_test, data.y, X, given=[0.5, 1.5])
    assert qmet.marginal_test(data.y, X, given=data.z.tolist(), n_boot=9).set_aside == [0]


def test_coverage_study_advice_allows_the_simulation(mixed_dtype_frame):
    result = fit_formula("y ~ x", mixed_dtype_frame, groups=np.arange(200) % 40)
    extract_advice("Pass resample=True", simulation.coverage, result)
    study = simulation.coverage(result, ["nid"], resample=True, reps=100)
    assert (study.table["coverage"] > 0.85).all()
    extract_advice("exceeds the limit of 10,000,000", simulation.coverage, "normal", n=10**9)
