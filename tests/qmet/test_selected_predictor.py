"""The selected predictor is the one that makes the test significant."""

import warnings

import numpy as np
import pytest

from qrci import QuantReg, errors, qmet
from qrci._estimators.density import compute_bandwidth


def draw_five_point_response(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, 50))
    X[:, 3] = 0.7 * X[:, 40] + 0.7 * X[:, 3]
    return np.round(3 + X[:, 40] / 2.5 + 0.7 * rng.normal(size=300)).clip(1, 5), X


@pytest.mark.parametrize("method", ["auto", "score"])
def test_largest_score_is_selected_on_point_mass(method):
    test = qmet.marginal_test(*draw_five_point_response(0), method=method, n_boot=99)
    assert (test.selected, test.selected_by_tau[0.5], test.table.index[0]) == (40, 40, 40)
    assert test.table["chi2"].is_monotonic_decreasing
    assert "point mass" in str(test)


def test_correlated_null_column_does_not_enter_on_point_mass():
    entered = []
    for seed in range(30):
        y, X = draw_five_point_response(seed)
        with pytest.warns(errors.InferenceWarning, match="point mass"):
            selection = qmet.forward_select(y, X, n_boot=99, rng=seed)
        entered.append(selection.selected)
        assert "point mass" in repr(selection)
        assert np.isfinite(selection.predict(X)).all()
    assert all(columns[0] == 40 for columns in entered)
    assert sum(len(columns) > 1 for columns in entered) <= 5  # 1.5 are expected


def test_insignificant_rare_indicator_with_large_gain_is_not_selected():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.arange(300) < 3, rng.random(300) < 0.5])
    y = 1.2 * X[:, 1] + rng.normal(size=300) + 100 * X[:, 0]
    assert qmet.marginal_fit(y, X, se=False)["loss"].idxmin() == 0
    for method in ("auto", "aov"):
        assert qmet.marginal_test(y, X, method=method).selected == 1
        assert qmet.forward_select(y, X, method=method, max_steps=1).selected == [1]
    assert qmet.marginal_test(y, X, [0.3, 0.6]).selected == 1


def test_bonferroni_selects_smallest_pvalue():
    mismatch_count = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        y, X = rng.normal(size=200), rng.uniform(size=(200, 30))
        fits = [QuantReg(y, np.column_stack([np.ones(200), x])).fit() for x in X.T]
        pvalues = [fit.infer("nid").pvalues.iloc[1] for fit in fits]
        test = qmet.marginal_test(y, X, method="bonferroni")
        assert test.pvalue == pytest.approx(min(1, 30 * min(pvalues)))
        assert test.selected == np.argmin(pvalues)
        mismatch_count += test.selected != np.argmin([fit.objective for fit in fits])
    assert mismatch_count


def draw_capped_resistance(row_count):
    """As in the HIV data: a common mutation, a rarer one that saturates the cap, and noise."""
    rng = np.random.default_rng(0)
    X = rng.random((row_count, 30)) < np.r_[0.25, 0.05, np.full(28, 0.03)]
    return (1.3 * X[:, 0] + 3 * X[:, 1] + 0.5 * rng.normal(size=row_count)).clip(None, 2), X


@pytest.mark.parametrize("n_boot", [0, 199])
def test_significant_predictor_with_minimum_loss_is_selected(n_boot):
    y, X = draw_capped_resistance(600)
    losses = [QuantReg(y, np.column_stack([np.ones(600), x])).fit(0.9).objective for x in X.T]
    test = qmet.marginal_test(y, X, 0.9, n_boot=n_boot)
    assert test.selected == np.argmin(losses) != test.table["chi2"].idxmax()
    with warnings.catch_warnings(action="ignore", category=errors.InferenceWarning):
        assert qmet.forward_select(y, X, 0.9, n_boot=n_boot, max_steps=2).selected == [0, 1]


def test_adaptive_pools_density_and_warns_if_indicator_rows_are_tied():
    y, X = draw_capped_resistance(400)
    X = X[:, 1:]
    assert np.ptp(y[X[:, 0]]) == 0
    with pytest.warns(errors.InferenceWarning, match="does not hold its level"):
        test = qmet.marginal_test(y, X, method="adaptive", n_boot=99)
    assert test.selected == 0
    assert test.pvalue <= 0.05
    assert "does not hold its level" in str(test)
    # With one density f for all rows, the slope's variance is tau (1 - tau) / (f^2 n var(x)).
    model, h = QuantReg(y, np.column_stack([np.ones(400), X[:, 0]])), compute_bandwidth(400, 0.5)
    lower, fit, upper = (model.fit(tau) for tau in (0.5 - h, 0.5, 0.5 + h))
    sparsity = (upper.fittedvalues - lower.fittedvalues).mean() / (2 * h)
    expected = fit.params.iloc[1] / (sparsity * 0.5 / np.sqrt(400 * X[:, 0].var()))
    assert test.statistic == pytest.approx(expected, rel=0.01)
