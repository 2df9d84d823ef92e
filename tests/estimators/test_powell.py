"""Powell's estimator: `CensoredQuantReg` with ``lower`` and ``upper``."""

import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import qrci
from qrci import CensoredQuantReg, QuantReg
from qrci._estimators.powell import PowellEstimator
from qrci.errors import InferenceWarning, InputError, NothingEstimableError

ignore_unidentified = pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")


def compute_losses(coef, y, X, tau, lower=-np.inf, upper=np.inf, weights=1):
    residuals = y - np.clip(coef @ X.T, lower, upper)
    return (weights * residuals * (tau - (residuals < 0))).sum(axis=-1)


def list_vertices(y, X):
    subsets = np.array(list(combinations(range(len(y)), X.shape[1])))
    subsets = subsets[np.abs(np.linalg.det(X[subsets])) > 1e-9]
    return np.linalg.solve(X[subsets], y[subsets, None])[..., 0]


def draw_problem(rng, n, p):
    """Return y, X and the options, with any of ties, weights, two limits and limits by row."""
    has_ties, has_weights, has_row_limits = rng.random(3) < 0.3
    X = rng.normal(size=(n, p)).round(0 if has_ties else 8)
    X[:p], X[:, 0] = np.eye(p), 1
    y = X @ rng.uniform(-1, 1, p) + rng.standard_t(4, n)
    share = rng.uniform(0.1, 0.7)
    shares = np.array([[0, 1 - share], [share, 1], [share / 2, 1 - share / 2]][rng.integers(3)])
    limits = np.where(shares % 1, np.quantile(y, shares), [-np.inf, np.inf])
    lower, upper = limits[:, None] + has_row_limits * rng.normal(0, 0.5, n)
    if has_ties:
        y, lower, upper = y.round(), np.floor(lower) - 1, np.floor(upper) + 1
    lower[0], upper[0] = -np.inf, np.inf
    weights = rng.exponential(size=n) + 0.05 if has_weights else np.ones(n)
    return y.clip(lower, upper), X, {"lower": lower, "upper": upper, "weights": weights}


def make_frame(n=300, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.uniform(-2, 2, n), "g": rng.choice(list("abc"), n)})
    data["latent"] = 1 + data.x + rng.normal(0, 0.5, n)
    return data.assign(y=data.latent.clip(upper=2), count=rng.integers(1, 4, n))


def fit_frame(data, tau=0.5, formula="y ~ x", **options):
    return CensoredQuantReg.from_formula(formula, data, **({"upper": 2} | options)).fit(tau)


@ignore_unidentified
def test_loss_equals_the_least_over_all_vertices():
    rng = np.random.default_rng(0)
    for _ in range(200):
        y, X, options = draw_problem(rng, rng.integers(10, 61), rng.integers(1, 4))
        tau = rng.choice([0.1, 0.25, 0.5, 0.75, 0.9])
        result = CensoredQuantReg(y, X, **options).fit(tau)
        expected = compute_losses(list_vertices(y, X), y, X, tau, **options).min()
        loss = compute_losses(np.asarray(result.params), y, X, tau, **options)
        assert loss == pytest.approx(expected, rel=1e-9)
        assert result.objective == pytest.approx(expected, rel=1e-9)


@ignore_unidentified
def test_search_from_several_starts_finds_the_least_vertex(monkeypatch):
    monkeypatch.setattr("qrci._solver.refit.clipped._MAX_EXHAUSTIVE_ROWS", 0)
    rng = np.random.default_rng(1)
    for _ in range(30):
        y, X, options = draw_problem(rng, 40, 3)
        expected = compute_losses(list_vertices(y, X), y, X, 0.5, **options).min()
        assert CensoredQuantReg(y, X, **options).fit().objective == pytest.approx(expected)


def make_crq_problem(n, p):
    """Return y and X from sines, so that the stored losses do not depend on a generator."""
    values = np.sin(np.arange(1.0, n + 1)[:, None] ** 2 * np.sqrt(np.arange(2, p + 2) + 0.1))
    X = np.column_stack([np.ones(n), values[:, 1:]])
    return np.minimum(X[:, 1:].sum(axis=1) + np.arctanh(0.999 * values[:, 0]) / 2, 0.3), X


# From quantreg's crq.fit.pow, with left = FALSE.
@pytest.mark.parametrize(
    ("n", "p", "tau", "crq_loss"),
    [
        (100, 4, 0.5, 17.2809913),
        (400, 6, 0.25, 51.9228675),
        (400, 3, 0.7, 51.6053337),
        (2000, 4, 0.5, 331.9906083),
        (3000, 3, 0.5, 513.9248751),
        (6000, 3, 0.4, 1040.8865533),
    ],
)
def test_loss_is_not_above_that_of_crq(n, p, tau, crq_loss):
    y, X = make_crq_problem(n, p)
    assert CensoredQuantReg(y, X, upper=0.3).fit(tau).objective <= crq_loss + 1e-6


@pytest.mark.parametrize("limits", [{"upper": np.inf}, {"lower": -100, "upper": 100}])
def test_distant_limits_give_the_plain_fit_and_errors(limits):
    data = make_frame(1000)
    result = fit_frame(data, [0.2, 0.5], "latent ~ x + g", **limits)
    expected = QuantReg.from_formula("latent ~ x + g", data).fit([0.2, 0.5])
    np.testing.assert_allclose(result.params, expected.params, atol=1e-12)
    np.testing.assert_allclose(result.conf_int(n_boot=30), expected.conf_int(n_boot=30), atol=2e-3)
    assert (result.share_inside == 1).all()


def test_large_fit_recovers_the_latent_quantile_and_its_standard_error():
    data = make_frame(10_000)
    result = fit_frame(data)
    # The rows below x = 1 are inside, and their errors have the density 0.798 at the median.
    X = np.column_stack([np.ones(len(data)), data.x])[data.x < 1]
    expected = 0.5 / 0.798 * np.sqrt(np.diag(np.linalg.inv(X.T @ X)))
    assert (np.abs(result.params - 1) < 3 * expected).all()
    np.testing.assert_allclose(result.summary_frame(n_boot=150).iloc[:, 1], expected, rtol=0.25)
    assert result.share_inside == pytest.approx(0.75, abs=0.02)
    assert result.predict({"x": [5.0]}).item() == pytest.approx(6, abs=0.1)


def test_estimate_does_not_depend_on_the_other_taus():
    data = make_frame()
    path = fit_frame(data, [0.7, 0.3, 0.55], "y ~ x + g")
    np.testing.assert_array_equal(path[0.55].params, fit_frame(data, 0.55, "y ~ x + g").params)


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1, 1e8), (-1, 2)])
def test_fit_and_errors_follow_a_change_of_units(scale, shift):
    data = make_frame()
    expected = fit_frame(data, formula="y ~ x + g").summary_frame(n_boot=20).iloc[1:, :2]
    limit = {"upper": None} | {"upper" if scale > 0 else "lower": 2 * scale + shift}
    changed = data.assign(y=data.y * scale + shift, x=data.x * 1e9)
    table = fit_frame(changed, formula="y ~ x + g", **limit).summary_frame(n_boot=20).iloc[1:, :2]
    table.loc["x"] *= 1e9
    np.testing.assert_allclose(table / [scale, abs(scale)], expected, atol=1e-6)


def test_frequency_weights_match_repeated_rows():
    data = make_frame()
    result = fit_frame(data, freq_weights="count")
    repeated = data.loc[data.index.repeat(data["count"])]
    expected = fit_frame(repeated)
    np.testing.assert_allclose(result.params, expected.params)
    assert result.objective == pytest.approx(expected.objective)
    assert result.share_inside == pytest.approx((expected.fittedvalues < 2 - 1e-9).mean())
    assert f"{(repeated.y == 2).sum()} (" in str(result.summary(n_boot=20))


def test_replicates_with_zero_weights_are_plain_fits_of_their_rows_inside():
    data, estimator = make_frame(3000), PowellEstimator()
    result = fit_frame(data)
    y, X = data.y.to_numpy(), np.column_stack([np.ones(3000), data.x])
    weights = np.random.default_rng(0).poisson(1, (20, 3000)).astype(float)
    refit = estimator.create_refitter(result.model.model_data, result.estimate)
    for [coef], row in zip(refit(weights), weights, strict=True):
        inside_weights = row * (X @ coef < 2 + 1e-9)
        expected = QuantReg(y, X, weights=inside_weights).fit().objective
        assert compute_losses(coef, y, X, 0.5, weights=inside_weights) == pytest.approx(expected)


@pytest.mark.parametrize(("formula", "weight"), [("y ~ 1", 0.1), ("y ~ x", 0)])
def test_replicate_beyond_the_limit_is_infinite_and_a_singular_one_is_nan(formula, weight):
    data = make_frame().eval("y = y - 2")
    result = fit_frame(data, formula=formula, upper=0)
    refit = PowellEstimator().create_refitter(result.model.model_data, result.estimate)
    weights = np.array([np.where(data.y == 0, 1, weight), np.zeros(300), np.ones(300)])
    beyond, singular, unchanged = refit(weights)
    assert np.isposinf(beyond).all()
    assert np.isnan(singular).all()
    np.testing.assert_allclose(unchanged, result.estimate.coef)


@pytest.mark.parametrize(
    ("level", "expected"), [("c", ["g[T.c]"]), ("a", ["Intercept", "g[T.b]", "g[T.c]"])]
)
@pytest.mark.parametrize("uncensored_count", [0, 3])
def test_level_beyond_the_limit_is_named_and_the_others_keep_their_errors(
    level, expected, uncensored_count
):
    data = make_frame()
    rows = data[data.g == level].sort_values("x").index
    data.loc[rows, "y"] = np.where(np.arange(len(rows)) < uncensored_count, 1.9, 2)
    with pytest.warns(InferenceWarning, match="beyond the limits") as record:
        result = fit_frame(data, formula="y ~ x + g")
    assert all(repr(name) in str(record[0].message) for name in expected)
    assert "'x'" not in str(record[0].message)
    assert np.isfinite(result.params).all()
    with pytest.warns(InferenceWarning):
        errors = result.summary_frame(n_boot=200).iloc[:, 1]
    assert errors.index[errors.isna()].tolist() == expected
    others = fit_frame(data.drop(rows), formula="y ~ x + g").summary_frame(n_boot=200)
    assert errors.x == pytest.approx(others.loc["x"].iloc[1], rel=0.25)


@pytest.mark.parametrize(("tau", "upper"), [(0.9, -0.4), (0.95, 1.0)])
def test_tau_with_few_rows_inside_has_no_errors_and_the_others_keep_theirs(tau, upper):
    data = make_frame(200)
    data["y"] = data.latent.clip(upper=upper)
    with pytest.warns(InferenceWarning, match=f"tau = {tau}, too few observations are fitted"):
        result = fit_frame(data, [0.3, tau], upper=upper)
    assert np.isfinite(result[0.3].conf_int(n_boot=20)).all(axis=None)
    with pytest.raises(NothingEstimableError, match="too few observations are fitted"):
        result[tau].conf_int(n_boot=20)


def test_fit_that_ties_hold_in_place_has_no_standard_error():
    rng = np.random.default_rng(0)
    y = rng.choice([0, 1, 2], 400, p=[0.1, 0.8, 0.1])
    result = CensoredQuantReg(y, np.column_stack([np.ones(400), rng.random(400)]), upper=2).fit()
    with pytest.raises(NothingEstimableError, match="equal in all replicates"):
        result.conf_int(n_boot=20)


@ignore_unidentified
def test_groups_may_have_no_censored_row_or_only_such_rows():
    data = make_frame()
    data["y"] = np.select([data.g == "a", data.g == "b"], [data.y - 5, 2], data.y)
    result = fit_frame(data, by="g")
    assert [result[g].share_inside for g in "ab"] == [1, 0]
    np.testing.assert_allclose(result["c"].params, fit_frame(data[data.g == "c"]).params)


def test_result_survives_pickling_and_saving(tmp_path):
    result = fit_frame(make_frame(), [0.3, 0.5])
    expected = result.conf_int(n_boot=20, n_jobs=2)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).conf_int(n_boot=20), expected)
    result.save(tmp_path / "fit.json")
    loaded = qrci.load(tmp_path / "fit.json")
    np.testing.assert_array_equal(loaded.objective, result.objective)
    np.testing.assert_array_equal(loaded.share_inside, result.share_inside)


@pytest.mark.parametrize(
    ("recorded", "upper"),
    [(np.float32(7.8), 7.8), (7.8, np.float32(7.8)), (np.log(2500), 7.824046)],
)
def test_response_within_rounding_of_its_limit_is_censored(recorded, upper):
    data, exact = make_frame(), float(upper)
    latent = data.latent + 6
    data["y"] = latent.where(latent < 7.79, float(recorded))
    original = data.copy()
    result = fit_frame(data, upper=upper)
    expected = fit_frame(data.assign(y=latent.where(latent < 7.79, exact)), upper=exact)
    np.testing.assert_array_equal(result.params, expected.params)
    assert f"{(latent >= 7.79).sum()} (" in str(result.summary(n_boot=20))
    pd.testing.assert_frame_equal(data, original)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"upper": 1.5}, r"y is above upper in \d+ of 300 rows, such as 2 with upper=1.5"),
        ("y ~ x", {"lower": 0}, "y is below lower"),
        ("y ~ x", {"lower": 2}, "lower must be below upper; got lower=2 and upper=2"),
        ("y ~ x", {"upper": np.full((300, 2), 2.0)}, "upper takes one column; got 2"),
        ("y ~ x", {"upper": "y"}, "All 300 responses are at upper"),
        ("y ~ x", {"upper": 2.01}, r"No response reaches upper=2.01, but \d+ equal 2,"),
        ("I(-y) ~ x", {"upper": None, "lower": -2.01}, r"reaches lower=-2.01, but \d+ equal -2,"),
        ("y ~ x", {"upper": "mistyped"}, "No response reaches upper=2.01"),
        ("log(wage) ~ x", {"upper": np.exp(2)}, "'wage' does in .* on the scale of log"),
        ("log(capped) ~ x", {"upper": "cap"}, "'capped' does in .* on the scale of log"),
        ("log(wage) ~ x", {"lower": 0.1}, "below lower .* on the scale of log"),
    ],
)
def test_invalid_limits_raise(formula, options, message):
    data = make_frame()
    data = data.assign(wage=np.exp(data.y), cap=np.linspace(5, 9, len(data)))
    data = data.assign(capped=data.wage.clip(upper=data.cap), mistyped=2 + 0.01 * (data.g == "a"))
    with pytest.raises(InputError, match=message):
        fit_frame(data, formula=formula, **options)


def test_outlier_does_not_widen_the_tolerance_at_a_limit():
    data = make_frame()
    # An outlier on the convex hull of x would determine the global minimum.
    row = data.x.abs().idxmin()
    near, far = (data.assign(y=data.y.mask(data.index == row, value)) for value in (-10, -1e12))
    np.testing.assert_allclose(fit_frame(far).params, fit_frame(near).params)


def test_scores_are_zero_beyond_the_limit_and_balance_inside():
    data = make_frame()
    result = fit_frame(data, 0.7)
    [scores] = PowellEstimator().compute_scores(result.model.model_data, result.estimate)
    assert not scores[result.fittedvalues > 2].any()
    # Only the two interpolated rows keep the estimating equation from holding exactly.
    assert abs(scores.sum()) <= 2
    assert abs(scores @ data.x) <= 4
