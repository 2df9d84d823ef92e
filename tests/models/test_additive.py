"""`AdditiveQuantReg`, through its public interface."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import Bounds, LinearConstraint, minimize
from stargazer.stargazer import Stargazer

import qrci
from qrci import AdditiveQuantReg
from qrci.errors import DataRequiredError, FormatError, InferenceError, InferenceWarning, InputError

DATA = Path(__file__).parents[1] / "data"
create_model = AdditiveQuantReg.from_formula
MIXED_FORMULA = "y ~ s(x, k=8) + z + g + (1 | subject)"


def make_frame(n=200, seed=0, effects=np.linspace(-1, 1, 10)):  # noqa: B008
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(0, 3, (n, 2)), columns=["x", "z"])
    data = data.assign(g=rng.choice(["f", "m"], n), subject=np.arange(n) % len(effects))
    location = np.sin(2 * data.x) + data.z / 2 + (data.g == "m") + effects[data.subject]
    return data.assign(y=location + rng.normal(0, 0.4, n), w=rng.integers(1, 4, n))


@pytest.fixture(scope="module")
def data():
    return make_frame()


@pytest.fixture(scope="module")
def fits(data):
    return create_model(MIXED_FORMULA, data).fit([0.75, 0.25])


def minimize_penalized_loss(X, y, weights, tau, S, center):
    """Return SLSQP's coefficients, with each residual split into positive and negative parts."""
    n, p = X.shape
    cost = np.concatenate([-S @ center, tau * weights, (1 - tau) * weights])
    H = np.pad(S, (0, 2 * n))
    solution = minimize(
        lambda v: (v @ (cost + H @ v / 2), cost + H @ v),
        np.zeros(len(cost)),
        jac=True,
        method="SLSQP",
        bounds=Bounds(np.where(np.arange(len(cost)) < p, -np.inf, 0)),
        constraints=LinearConstraint(np.hstack([X, np.eye(n), -np.eye(n)]), y, y),
        options={"ftol": 1e-11, "maxiter": 1000},
    )
    assert solution.success
    return solution.x[:p]


def compute_objective(coef, X, y, weights, tau, S, center):
    residuals, deviation = y - X @ coef, coef - center
    return weights @ (residuals * (tau - (residuals < 0))) + deviation @ S @ deviation / 2


def assert_optimal(coef, *program):
    expected = compute_objective(minimize_penalized_loss(*program), *program)
    assert compute_objective(coef, *program) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("tau", "smoothing"), [(0.2, 0.002), (0.5, 0.05)])
def test_given_smoothing_minimises_the_loss_plus_the_integrated_curvature(tau, smoothing):
    data = make_frame(40).assign(y=lambda d: d.y.round())
    model = create_model(f"y ~ s(x, k=7, smoothing={smoothing})", data, weights="w")
    grid, step = np.linspace(data.x.min(), data.x.max(), 4001, retstep=True)
    basis = model.model_data.encode_predictors(pd.DataFrame({"x": grid}))
    curvature = np.diff(basis, 2, axis=0) / step**2
    quadrature = np.concatenate([[1.5], np.ones(len(curvature) - 2), [1.5]]) * step
    # The penalty is for x rescaled to [0, 1].
    S = smoothing * np.ptp(grid) ** 3 * curvature.T * quadrature @ curvature
    weights = model.weights / model.weights.mean()
    coef = model.fit(tau).params.to_numpy()
    assert_optimal(coef, model.exog, model.endog, weights, tau, S, np.zeros(len(S)))


def test_selected_smoothing_minimises_the_reported_program():
    data = make_frame(40, effects=np.arange(4.0))
    result = create_model("y ~ s(x, k=6) + (1 | subject)", data, weights="w").fit(0.3)
    [fit] = result.raw
    X = np.hstack([result.model.exog, np.eye(4)[data.subject]])
    S = np.pad(fit.problem.penalty, (0, 4))
    S[-4:, -4:] = result.smoothing["(1 | subject)"] * np.eye(4)
    center = np.concatenate([fit.problem.center, *fit.problem.effect_centers])
    # Rescaling by the penalty conditions the program for SLSQP.
    T = np.linalg.inv(np.linalg.cholesky(S + X.T @ X)).T
    coef = np.linalg.solve(T, np.concatenate([result.params, result.random_effects["subject"]]))
    weights, center = fit.problem.weights, np.linalg.solve(T, center)
    assert_optimal(coef, X @ T, data.y.to_numpy(), weights, 0.3, T.T @ S @ T, center)


def test_total_variation_matches_rqss_on_mammals():
    formula = "log(speed) ~ s(log(weight), penalty='total_variation', smoothing=1)"
    result = create_model(formula, pd.read_csv(DATA / "mammals.csv")).fit(0.9)
    assert result.objective == pytest.approx(6.658191, abs=1e-6)
    fitted = result.predict({"weight": np.exp([0, 2, 4, 6])})
    assert_allclose(fitted, [3.939118, 4.357155, 4.592972, 4.294542], atol=1e-6)


def test_smoothness_follows_the_true_functions():
    data = make_frame(600, effects=np.zeros(1)).assign(noise=lambda d: np.sin(d.index**2.0))
    result = create_model("y ~ s(x) + s(z) + s(noise) + g", data).fit(0.8)
    assert result.edf["s(z)"] < 3 < 4 < result.edf["s(x)"]
    assert list(result.smooth_tests.pvalue < 0.001) == [True, True, False]
    truth = np.sin(2 * data.x) + data.z / 2 + (data.g == "m") + 0.4 * stats.norm.ppf(0.8)
    assert np.std(result.predict(data) - truth) < 0.1


@pytest.mark.parametrize("penalty", ["quadratic", "total_variation"])
@pytest.mark.parametrize(
    ("shape", "order", "sign"),
    [("increasing", 1, 1), ("decreasing", 1, -1), ("convex", 2, 1), ("concave", 2, -1)],
)
def test_shape_holds_inside_and_outside_the_data(data, penalty, shape, order, sign):
    model = create_model(f"y ~ s(x, k=10, shape='{shape}', penalty='{penalty}')", data)
    fitted = model.fit(0.7).predict({"x": np.linspace(-2, 5, 500)})
    assert (sign * np.diff(fitted, order)).min() > -1e-9


def test_cyclic_smooth_is_periodic(data):
    result, x = create_model("y ~ s(x, cyclic=(0, 3))", data).fit(), np.linspace(-1, 1, 9)
    assert_allclose(result.predict({"x": x}), result.predict({"x": x + 3}), atol=1e-10)
    assert np.ptp(result.predict({"x": x})) > 0.5


def test_smooth_continues_along_its_tangent(data):
    result, end = create_model("y ~ s(x)", data).fit(), data.x.max()
    x = end + np.array([-1e-6, 0, 1, 50])
    slopes = np.diff(result.predict({"x": x})) / np.diff(x)
    assert_allclose(slopes, slopes[0], rtol=1e-4)


def test_fit_is_equivariant_to_units_and_invariant_to_row_order(data, fits):
    changed = data.assign(x=1e5 * data.x + 7, y=1e-4 * data.y).sample(frac=1, random_state=0)
    result = create_model(MIXED_FORMULA, changed).fit(fits.taus)
    assert_allclose(1e4 * result.predict(changed).sort_index(), fits.fittedvalues, atol=1e-5)
    assert_allclose(result.edf, fits.edf, rtol=1e-5)
    assert_allclose(1e4 * result.bse.loc["z"], fits.bse.loc["z"], rtol=1e-5)


def test_frequency_weights_equal_repeated_rows(data):
    weighted = create_model(MIXED_FORMULA, data, freq_weights="w").fit(0.3)
    repeated = create_model(MIXED_FORMULA, data.loc[data.index.repeat(data.w)]).fit(0.3)
    assert weighted.nobs == repeated.nobs
    assert_allclose(weighted.predict(data), repeated.predict(data), atol=1e-5)


@pytest.mark.parametrize("argument", ["groups", "time"])
def test_declared_dependence_widens_the_band_of_duplicated_rows(argument):
    data = make_frame(60, effects=np.zeros(1)).assign(unit=np.arange(60))
    data = data.loc[data.index.repeat(8)]
    independent, dependent = (
        create_model("y ~ s(x, k=8)", data, **arguments).fit().get_prediction().se.mean()
        for arguments in ({}, {argument: "unit"})
    )
    assert dependent > 1.5 * independent


def test_by_equals_a_loop_over_groups_with_the_same_knots(data, tmp_path):
    other = data.assign(y=data.y[::-1].to_numpy() + data.x**2, subject=data.subject + 5)
    parts = {"a": data, "b": other}
    stacked = pd.concat(parts, names=["site"]).reset_index()
    grouped = create_model(MIXED_FORMULA, stacked, by="site").fit(0.6)
    grouped.save(tmp_path / "fit.json")
    for site, part in parts.items():
        expected = create_model(MIXED_FORMULA, part).fit(0.6)
        assert_allclose(grouped.bse.loc[site], expected.bse, rtol=1e-6)
        for result in (grouped, qrci.load(tmp_path / "fit.json")):
            # Five of these subjects are unseen in the second group.
            assert_allclose(result.predict(data.assign(site=site)), expected.predict(data), 0, 1e-7)
            assert_allclose(result.edf.loc[site], expected.edf, rtol=1e-6)
            assert_allclose(result[site].conf_int(), expected.conf_int(), atol=1e-6)
            effects = result.random_effects["subject"][site]
            assert_allclose(effects, expected.random_effects["subject"], atol=1e-7)


def test_group_with_too_few_rows_gets_a_reason(data):
    result = create_model("y ~ s(x)", data, by=data.index < 4).fit()
    assert "too few observations" in result.reasons[True]
    assert result.edf["s(x)"].isna().tolist() == [False, True]


def test_unseen_subject_gets_the_population_curve(data, fits):
    effects = fits.random_effects["subject"]
    assert fits.fixed_effects == {}
    assert np.corrcoef(effects[0.25], np.linspace(-1, 1, 10))[0, 1] > 0.95
    population = fits.predict(data.drop(columns="subject"))
    assert_allclose(fits.predict(data.assign(subject=99)), population)
    assert_allclose(fits.predict(data) - population, effects.loc[data.subject], atol=1e-12)


def test_bands_follow_the_covariance(data, fits):
    result, new = fits[0.25], data.drop(columns="subject")
    prediction, X = result.get_prediction(new), result.model.exog
    se = np.sqrt(np.einsum("ij,jk,ik->i", X, result.cov_params(), X))
    upper = result.predict(new) + stats.t.ppf(0.975, result.infer().df["z"]) * se
    assert_allclose(prediction.conf_int()[1], upper)
    assert (prediction.conf_int(simultaneous=True)[1] > upper + 0.5 * se).all()
    assert_allclose(fits.get_prediction(new).conf_int().loc[0.25], prediction.conf_int())
    with pytest.warns(InferenceWarning, match="uncertainty of the population curve"):
        known = result.get_prediction(data)
    assert_allclose(known.conf_int().mean(axis=1), result.predict(data))
    assert_allclose(known.effect, result.predict(data))
    assert result.wald_test("z").statistic == pytest.approx(result.tvalues["z"] ** 2)


def test_tau_beyond_the_data_warns_of_its_intervals(data):
    result = create_model("y ~ s(x)", data).fit([0.5, 0.999])
    with pytest.warns(InferenceWarning, match="At tau = 0.999, fewer than 2 of the 200"):
        assert "unreliable" in " ".join(result.summary().notes)
    assert not result[0.5].summary().notes


def test_noncrossing_orders_the_quantiles(data):
    model, taus = create_model("y ~ s(x, smoothing=0.001)", data.head(60)), [0.45, 0.5, 0.55]
    assert len(model.fit(taus).crossing())
    assert not len(model.fit(taus, noncrossing=True).crossing())
    grid = {"x": np.linspace(-1, 4, 100)}
    ordered = model.fit(taus, noncrossing=grid)
    assert not len(ordered.crossing(grid))
    assert ordered.centile({"x": [1.0]}, y=ordered.predict({"x": [1.0]})[0.5])[0] == 0.5


def test_prediction_interval_covers_known_and_unseen_subjects():
    # With four rows for each subject, folds that shared the pilot would cover 70%.
    effects, new_effects = (stats.norm.ppf((np.arange(G) + 0.5) / G) for G in (100, 4000))
    result = create_model(MIXED_FORMULA, make_frame(400, 1, effects)).fit()
    unseen = make_frame(4000, 3, new_effects).assign(subject=-1)
    new = pd.concat([make_frame(4000, 2, effects), unseen], ignore_index=True)
    bounds = result.prediction_interval(new, 0.2)
    coverage = new.y.between(bounds.lower, bounds.upper).groupby(new.subject < 0).mean()
    assert_allclose(coverage, 0.8, atol=0.06)


@pytest.mark.parametrize("is_conformal", [False, True])
def test_prediction_interval_covers_in_a_large_sample(is_conformal):
    train, calibration, new = (make_frame(3000, seed) for seed in range(3))
    result = create_model("y ~ s(x, k=8) + z", train).fit()
    bounds = result.prediction_interval(new, 0.2, calibration=calibration if is_conformal else None)
    assert new.y.between(bounds.lower, bounds.upper).mean() == pytest.approx(0.8, abs=0.03)


def test_array_constructor_matches_the_formula(data, fits, tmp_path):
    columns = data[["x", "z", "g", "subject"]]
    named = AdditiveQuantReg(data.y, columns, smooths="s(x, k=8)", random="subject")
    assert_allclose(named.fit(fits.taus).predict(columns), fits.fittedvalues, atol=1e-7)
    expected = create_model("y ~ s(x) + z + (1 | subject)", data).fit().fittedvalues
    X = data[["x", "z", "subject"]].to_numpy()
    for matrix in (X, np.insert(X, 1, 1, axis=1)):
        AdditiveQuantReg(data.y, matrix, smooths=0, random=-1).fit().save(tmp_path / "fit.json")
        assert_allclose(qrci.load(tmp_path / "fit.json").predict(matrix), expected, atol=1e-7)
    spaced = AdditiveQuantReg(data.y, data.x.rename("age (years)"), smooths="age (years)")
    assert spaced.formula == "y ~ s(Q('age (years)'))"


def test_summary_has_a_row_for_each_term_and_none_for_the_basis(fits):
    for result in (fits, fits[0.25]):
        summary = result.summary(labels={"x": "Age <$1>", "subject": "Child " * 20})
        assert [row[0] for row in summary.rows if row[0]][:3] == ["Intercept", "z", "g[T.m]"]
        [(header, rows)] = summary.extra_tables
        assert rows[0][0] == "s(Age <$1>)"
        assert float(rows[0][header.index("edf")]) == round(np.ravel(result.edf)[0], 2)
        assert max(map(len, summary.as_text().splitlines())) <= 100
        assert "s(Age &lt;$1&gt;)" in summary.as_html()
        assert r"s(Age \textless{}\$1\textgreater{})" in summary.as_latex()
        assert "[0]" not in f"{summary}{result!r}{result.summary(terms='s(x)')}"
    assert [row[0] for row in result.summary(drop="s(x)").extra_tables[0][1]] == ["(1 | subject)"]


def test_stargazer_shows_only_the_linear_terms(fits):
    qrci.interop.register_stargazer()
    text = Stargazer([fits[0.25]]).render_html()
    assert f"{fits.params[0.25]['z']:.3f}" in text
    assert "s(x)" not in text


def test_summary_notes_a_basis_that_is_too_small(data):
    data = data.assign(y=data.y + 30 * np.sin(2.5 * data.x))
    summaries = [create_model(f"y ~ s(x, k={k})", data).fit().summary() for k in (6, 40)]
    assert ["increase k" in " ".join(summary.notes) for summary in summaries] == [True, False]


def test_plot_terms_draws_the_partial_effect(data, fits):
    curve_axis, effects_axis = fits.plot_terms(labels={"x": "$a$"}).axes
    x, effect = curve_axis.lines[0].get_data()
    fitted = fits[0.75].predict({"x": x, "z": 0 * x, "g": ["f"] * len(x)})
    assert_allclose(effect + fits.params[0.75]["Intercept"], fitted, atol=1e-10)
    assert curve_axis.get_xlabel() == "$a$"
    assert not curve_axis.xaxis.label.get_parse_math()
    effects = effects_axis.collections[0].get_offsets()[:, 1]
    assert_allclose(effects, np.sort(fits.random_effects["subject"][0.75]))
    assert [axis.get_title() for axis in fits.plot().axes] == ["Intercept", "z", "g[T.m]"]
    assert fits.plot_fit("x", band="simultaneous").axes[0].get_xlabel() == "x"


def test_surface_has_a_contour_plot_for_each_tau(data):
    result = create_model("y ~ s(x, z, k=4) + s(subject, by=g, k=4)", data).fit([0.3, 0.6])
    assert list(result.smoothing.index[:2]) == ["s(x, z)[x]", "s(x, z)[z]"]
    titles = [axis.get_title() for axis in result.plot_terms().axes]
    assert titles[:3] == ["s(x, z), tau = 0.3", "s(x, z), tau = 0.6", "s(subject, by=g)[f]"]
    assert len(result.plot_terms("s(subject, by=g)", band=None).axes) == 2


def test_loaded_result_equals_the_original(data, fits, tmp_path):
    new = data.head(20).drop(columns="subject")
    fits.save(tmp_path / "fit.json")
    for loaded in (pickle.loads(pickle.dumps(fits)), qrci.load(tmp_path / "fit.json")):
        assert isinstance(loaded[0.25], qrci.results.AdditiveResults)
        assert str(loaded.summary()) == str(fits.summary())
        for compute in (
            lambda result: result.predict(data),
            lambda result: result.smooth_tests,
            lambda result: result.smoothing,
            lambda result: result[0.25].get_prediction(new).conf_int(simultaneous=True),
        ):
            pd.testing.assert_frame_equal(compute(loaded), compute(fits))
    assert len(loaded.plot_terms().axes) == 2
    with pytest.raises(DataRequiredError):
        loaded.plot_fit("x")


@pytest.mark.parametrize("value", [[[1.0] * 9] * 2, [-1, -1], None])
@pytest.mark.parametrize("key", ["edf", "smoothing", "smooth_tests", "covariance", "df"])
def test_load_rejects_damaged_statistics(key, value, tmp_path):
    record = json.loads((DATA / "format_2" / "additive.json").read_text())
    record["statistics"][key] = value
    (path := tmp_path / "fit.json").write_text(json.dumps(record))
    with pytest.raises(FormatError, match="is damaged"):
        qrci.load(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: create_model("y ~ x", d), "use QuantReg"),
        (lambda d: create_model("y ~ s(g)", d), "must be numeric"),
        (lambda d: create_model("y ~ s(x)", d.assign(x=1.0)), "is the constant"),
        (lambda d: create_model("y ~ s(w)", d), "3 distinct values"),
        (lambda d: create_model("y ~ s(x) + s(x, k=5)", d), "same smooth twice"),
        (lambda d: create_model("y ~ s(x, cyclic=(0, 3), shape='convex')", d), "contradicts"),
        (lambda d: create_model("y ~ s(x, z, k=50)", d), "exceeds the limit of 2,000"),
        (lambda d: create_model("y ~ s(x)", d, absorb="g"), "cannot use absorb="),
        (lambda d: create_model("y ~ s(x)", d.head(6)).fit(), "too few observations"),
        (lambda d: create_model("y ~ s(x)", d).fit(noncrossing=True), "at least two taus"),
        (lambda d: create_model("y ~ s(x)", d).fit(block_length=3), "has time="),
        (lambda d: qrci.QuantReg.from_formula("y ~ s(x)", d), "AdditiveQuantReg"),
        (lambda d: AdditiveQuantReg("y ~ s(x)", d), "from_formula"),
        (lambda d: AdditiveQuantReg(d.y, d[["x"]]), "smooths="),
        (lambda d: AdditiveQuantReg(d.y, d[["x"]], smooths=1), "exog has 1 columns"),
        (lambda d: AdditiveQuantReg(d.y, d[["x"]], smooths="X"), "Did you mean 'x'"),
        (lambda d: AdditiveQuantReg(d.y, d, smooths="x"), "so is a column of exog"),
        (lambda d: AdditiveQuantReg(d.y[1:], d[["x"]], smooths="x"), "same number of rows"),
    ],
)
def test_bad_input_raises_a_clear_error(data, call, message):
    with pytest.raises(InputError, match=message):
        call(data)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.model.fit(se="nid"), InferenceError, "se='posterior'"),
        (lambda r: r.summary(se=qrci.inference.Boot()), InferenceError, "se='boot' cannot"),
        (lambda r: r.conf_int(n_boot=50), TypeError, "no options"),
        (lambda r: r.conf_int(simultaneous=True), InferenceError, "between taus"),
        (lambda r: r.model.fit(constraints="z >= 0"), TypeError, "constraints"),
        (lambda r: r.plot(ols=True), InputError, "Omit ols"),
        (lambda r: r.plot_terms("z"), InputError, "not a smooth"),
        (lambda r: r[0.25].wald_test("subject"), InferenceError, "random_effects"),
    ],
)
def test_meaningless_option_is_refused(fits, call, error, message):
    with pytest.raises(error, match=message):
        call(fits)


def test_random_intercepts_need_neither_numba_nor_the_sparse_solver():
    code = """
import sys, numpy as np, qrci
i = np.arange(200.0)
data = {"y": np.sin(i * i) + i % 5, "x": i, "g": i % 5}
qrci.AdditiveQuantReg.from_formula("y ~ s(x) + (1 | g)", data).fit().summary()
assert not {"numba", "qrci._solver.sparse.designs"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
