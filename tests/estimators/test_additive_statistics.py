"""The additive model's error, coverage and test size, against known quantile functions."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from qrci import AdditiveQuantReg
from qrci._data.smooth_terms import SmoothTerm
from qrci._estimators.additive.quantile_model import _project_on_shapes


def draw_data(seed, row_count=400):
    """Return a uniform x, a binary d, normal errors e, and subjects with 10 rows each."""
    rng = np.random.default_rng(seed)
    x, d, u = rng.uniform(size=(3, row_count))
    subject = np.arange(row_count) // 10
    data = pd.DataFrame({"x": x, "d": d.round(), "e": special.ndtri(u), "subject": subject})
    return data.assign(shock=rng.normal(size=row_count)[subject], curve=np.sin(2 * np.pi * x))


def fit_model(terms, data, y, tau, **arguments):
    return AdditiveQuantReg.from_formula(f"y ~ {terms}", data.assign(y=y), **arguments).fit(tau)


def compute_bounds(result, data):
    return result.get_prediction(data).conf_int().to_numpy().T


def compute_coverage(result, data, truth):
    lower, upper = compute_bounds(result, data)
    return np.mean((lower <= truth) & (truth <= upper))


def compute_squared_error(result, data, truth):
    return np.mean((result.predict(data) - truth) ** 2)


@pytest.mark.parametrize("tau", [0.05, 0.5])
def test_band_covers_a_heteroscedastic_quantile(tau):
    coverages = []
    for data in map(draw_data, range(25)):
        scale = 0.2 + data.x
        result = fit_model("s(x)", data, data.curve + scale * data.e, tau)
        coverages.append(compute_coverage(result, data, data.curve + scale * special.ndtri(tau)))
    assert 0.9 < np.mean(coverages) < 0.995


def test_tail_has_less_error_than_quantile_regression_on_the_true_basis():
    tau, errors = 0.02, []
    for data in map(draw_data, range(20)):
        result = fit_model("s(x)", data, data.curve + 0.5 * data.e, tau)
        errors.append(compute_squared_error(result, data, data.curve + 0.5 * special.ndtri(tau)))
    # The asymptotic error with four coefficients, as for a cubic polynomial without bias.
    density = stats.norm.pdf(special.ndtri(tau)) / 0.5
    assert np.mean(errors) < 4 * tau * (1 - tau) / density**2 / len(data)


def test_linear_standard_error_matches_the_asymptotic_formula():
    data = draw_data(0, 20_000)
    result = fit_model("s(x) + d", data, data.curve + data.d + data.e, 0.75)
    density = stats.norm.pdf(special.ndtri(0.75))
    expected = np.sqrt(0.75 * 0.25 / len(data)) / density / data.d.std()
    assert result.bse["d"] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("shape", ["increasing", "convex"])
def test_true_shape_does_not_increase_the_error(shape):
    errors = []
    for data in map(draw_data, range(10)):
        truth = 4 * (data.x - 0.5).clip(0)
        terms = f"s(x, shape='{shape}')", "s(x)"
        results = [fit_model(term, data, truth + 0.5 * data.e, 0.5) for term in terms]
        errors.append([compute_squared_error(result, data, truth) for result in results])
    constrained, unconstrained = np.mean(errors, axis=0)
    assert constrained < 1.1 * unconstrained


def test_projection_on_a_monotone_shape_matches_isotonic_regression():
    rng = np.random.default_rng(0)
    coef, weights = rng.normal(size=12) + np.arange(12) / 3, rng.lognormal(size=12)
    term = SmoothTerm("s(x)", ("x",), slice(0, 12), (), shape_rows=np.diff(np.eye(12), axis=0))
    expected = optimize.isotonic_regression(coef, weights=weights).x
    assert_allclose(_project_on_shapes(coef, np.diag(1 / weights), [term]), expected, atol=1e-10)


def test_total_variation_band_covers_a_kink():
    coverages = []
    for data in map(draw_data, range(12)):
        truth = 4 * abs(data.x - 0.4)
        result = fit_model("s(x, k=60, penalty='total_variation')", data, truth + data.e / 2, 0.5)
        coverages.append(compute_coverage(result, data, truth))
    assert np.mean(coverages) > 0.9


def test_null_smooth_has_approximately_nominal_size():
    results = (fit_model("s(x)", data, np.exp(data.e), 0.9) for data in map(draw_data, range(60)))
    rejection_count = sum(result.smooth_tests.pvalue.item() < 0.05 for result in results)
    assert rejection_count <= stats.binom.ppf(0.99, 60, 0.05)


def test_nonzero_smooth_is_detected():
    data = draw_data(0)
    assert fit_model("s(x)", data, data.curve + data.e, 0.9).smooth_tests.pvalue.item() < 1e-3


@pytest.mark.parametrize(
    ("terms", "arguments"), [("s(x)", {"groups": "subject"}), ("s(x) + (1 | subject)", {})]
)
def test_band_covers_when_x_varies_only_between_subjects(terms, arguments):
    coverages = []
    for data in map(draw_data, range(20)):
        rows = data.assign(x=data.x.to_numpy()[data.subject])
        truth = np.sin(2 * np.pi * rows.x)
        result = fit_model(terms, rows, truth + (rows.shock + rows.e) / 3, 0.5, **arguments)
        coverages.append(compute_coverage(result, rows.assign(subject=-1), truth))
    assert np.mean(coverages) > 0.9


def test_binary_noise_selects_few_degrees_of_freedom():
    samples = map(draw_data, range(5))
    assert np.mean([fit_model("s(x)", data, 1.0 * (data.e > 0), 0.3).edf for data in samples]) < 2.5


def test_exact_line_has_one_degree_of_freedom():
    data = draw_data(0)
    assert_allclose(fit_model("s(x)", data, 2 * data.x, 0.5).edf, 1, atol=0.05)


def test_band_covers_the_step_quantile_of_counts():
    coverages = []
    for data in map(draw_data, range(5)):
        counts = stats.poisson(np.exp(1 + data.curve))
        result = fit_model("s(x)", data, counts.ppf(special.ndtr(data.e)), 0.5)
        coverages.append(compute_coverage(result, data, counts.ppf(0.5)))
    assert np.mean(coverages) > 0.9


@pytest.mark.parametrize("decimals", [0, 12])
def test_frequencies_match_repeated_rows_in_other_units(decimals):
    data = draw_data(0, 200).assign(frequency=lambda data: 1 + data.subject % 3)
    data["y"] = (data.curve + data.e).round(decimals)
    repeated = data.loc[data.index.repeat(data.frequency)].sample(frac=1, random_state=0)
    result = fit_model("s(x)", data, data.y, 0.8, freq_weights="frequency")
    rescaled = fit_model("s(x)", repeated, 1000 * repeated.y.to_numpy() + 5, 0.8)
    assert_allclose(
        compute_bounds(rescaled, data), 1000 * compute_bounds(result, data) + 5, atol=1e-4
    )


def test_study_script_runs_without_r():
    script = Path(__file__).parents[2] / "examples" / "additive_study.py"
    command = [sys.executable, script, "data", "--runs", "1"]
    assert "binary" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
