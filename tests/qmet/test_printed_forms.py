"""The printed forms and legends of screens and studies, and the results that a study rejects."""

import numpy as np
import pandas as pd
import pytest

import qrci
from qrci import QuantReg, errors, qmet, simulation


@pytest.fixture
def long_name_data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(size=(120, 3)), columns=[letter * 300 for letter in "XYZ"])
    return 3 * X.iloc[:, 0] + rng.normal(size=120), X


@pytest.mark.parametrize(
    "run",
    [
        lambda y, X: qmet.forward_select(y, X, method="score", n_boot=99),
        lambda y, X: qmet.marginal_test(y, X.assign(**{"W" * 300: 1.0}), method="score", n_boot=99),
        lambda y, X: simulation.coverage(QuantReg(y, X).fit(), ["ker"], reps=2),
    ],
    ids=["forward_select", "marginal_test", "coverage"],
)
def test_repr_wraps_long_names_to_100_columns(long_name_data, run):
    text = repr(run(*long_name_data))
    assert max(map(len, text.splitlines())) <= 100
    assert text.count("X") >= 300


@pytest.mark.parametrize(("taus", "noun"), [([0.5], "interval"), ([0.4, 0.6], "band")])
def test_legend_says_interval_only_at_single_tau(engel_model, taus, noun):
    [legend] = engel_model.fit(taus, se="nid").plot().legends
    labels = {text.get_text() for text in legend.get_texts()}
    assert {f"95% pointwise {noun} (nid)", f"Least squares' {noun}"} <= labels


def test_coverage_rejects_lasso_grouped_and_loaded_results(long_name_data, tmp_path):
    y, X = long_name_data
    lasso = QuantReg(y, X).fit_regularized(alpha=0.01)
    grouped = QuantReg(y, X, by=np.arange(120) % 2).fit()
    for result in (lasso, grouped):
        with pytest.raises(errors.InputError, match="no penalty and no by="):
            simulation.coverage(result)
    for result in (QuantReg(y, X).fit(), lasso, grouped):
        result.save(path := tmp_path / type(result).__name__)
        with pytest.raises(errors.DataRequiredError, match=r"qrci\.load"):
            simulation.coverage(qrci.load(path))
