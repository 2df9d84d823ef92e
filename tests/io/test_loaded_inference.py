"""Tests and bands of a loaded result, against those of the result that was saved."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import qrci
from qrci import QuantReg, errors, inference

TAUS = [0.5, 0.3, 0.7]
BOOT = inference.Boot(n_boot=100, n_jobs=1)
pytestmark = pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")


def make_data(cluster_count=40):
    rng = np.random.default_rng(0)
    firm = np.arange(800) % cluster_count
    x, z, noise = rng.normal(size=(3, 800)) + rng.normal(size=(3, cluster_count))[:, firm] / 2
    year = rng.uniform(2000, 2020, 800)
    return pd.DataFrame({"y": x / 9 + noise, "x": x, "z": np.exp(z), "year": year, "firm": firm})


@pytest.fixture
def reload(tmp_path):
    def save_and_load(result):
        result.conf_int()
        result.save(tmp_path / "fit.json")
        return qrci.load(tmp_path / "fit.json")

    return save_and_load


def compute_coefficient_outputs(path):
    return [
        path.test_equal_slopes().by_term,
        path.test_equal_slopes().pvalue,
        path.test_no_effect("x").pvalue,
        path.conf_int(simultaneous=True),
        path[0.3].wald_test("x = 0.1").pvalue,
    ]


@pytest.mark.parametrize(
    ("terms", "groups"), [("x + z", None), ("x + year", "firm"), ("x + year + I(year**2)", None)]
)
def test_sandwich_matches_the_live_result(reload, terms, groups):
    data = make_data()
    live = QuantReg.from_formula(f"y ~ {terms}", data, groups=groups).fit(TAUS, se="ker")

    def compute_outputs(path):
        prediction = path.get_prediction(data.head(20))
        return [
            *compute_coefficient_outputs(path),
            path[0.7].wald_test(terms.split(" + ")).pvalue,
            path.contrast(0.7, 0.3).summary_frame(),
            prediction.summary_frame(),
            prediction.conf_int(simultaneous=True),
        ]

    for actual, expected in zip(compute_outputs(reload(live)), compute_outputs(live), strict=True):
        assert_allclose(actual, expected, 1e-8)


@pytest.mark.parametrize(
    ("formula", "groups"),
    [("y ~ x + z", "firm"), ("y ~ x + year + I(year**2)", None), ("y ~ x + z | firm", None)],
)
def test_bootstrap_matches_the_live_result_for_single_coefficients(reload, formula, groups):
    live = QuantReg.from_formula(formula, make_data(8), groups=groups).fit(TAUS, se=BOOT)
    actual, expected = map(compute_coefficient_outputs, (reload(live), live))
    # A member of a live path runs its own bootstrap, so the last output is excluded.
    for pair in zip(actual[:-1], expected[:-1], strict=True):
        assert_allclose(*pair, 1e-7)


@pytest.mark.parametrize("groups", [None, "firm"])
def test_bootstrap_contrasts_are_not_anticonservative(reload, groups):
    data = make_data(8)
    live = QuantReg.from_formula("y ~ x + z", data, groups=groups).fit(0.3, se=BOOT)
    loaded, new = reload(live), pd.concat([data, data.assign(z=10 * data.z)], ignore_index=True)
    actual, expected = loaded.get_prediction(new), live.get_prediction(new)
    assert_allclose(actual.se, expected.se, 1e-10)
    # The loaded p-value of a t statistic whose live p-value is 0.05.
    pvalues = 2 * stats.t.sf(stats.t.isf(0.025, expected.df), actual.df)
    assert pvalues.min() > 0.045
    # With 8 clusters, docs/saving.md reports a median of 0.088 for high-leverage predictions.
    assert np.median(pvalues) < (0.1 if groups else 0.08)
    actual_test, expected_test = (result.wald_test(["x", "z"]) for result in (loaded, live))
    assert 0.9 * expected_test.pvalue < actual_test.pvalue < expected_test.pvalue + 0.06


def test_contrast_that_a_constraint_fixes_cannot_be_tested(reload):
    live = QuantReg.from_formula("y ~ x + z", make_data()).fit(constraints="x + z = 1", se="ker")
    loaded = reload(live)
    assert_allclose(loaded.wald_test("x = 1").pvalue, live.wald_test("x = 1").pvalue, 1e-9)
    for hypothesis in ("x + z = 0", ["x", "z"]):
        with pytest.raises(errors.InferenceError, match="constraints that bind"):
            loaded.wald_test(hypothesis)


def test_contrasts_with_a_rare_level_keep_their_cap_on_the_df(reload):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(500), rng.normal(size=(500, 10)), np.arange(500) < 5])
    live = QuantReg(rng.normal(size=500), X).fit(0.25, se=BOOT)
    contrasts = rng.normal(size=(300, 12))
    actual, expected = (result.t_test(contrasts).df for result in (reload(live), live))
    assert (2 * stats.t.sf(stats.t.isf(0.025, expected), actual)).min() > 0.045
