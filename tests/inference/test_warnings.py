"""Each warning is emitted just beyond its threshold, and not just within it."""

import numpy as np
import pytest
from oracles import make_linear_data

from qrci import QuantReg, errors, inference, simulation


def expect_warning(message):
    return pytest.warns(errors.InferenceWarning, match=message)


def test_warns_below_twenty_clusters():
    y, X = make_linear_data(400, 2)
    assert not QuantReg(y, X, groups=np.arange(400) % 20).fit().infer("nid").notes
    with expect_warning("only 19 clusters"):
        QuantReg(y, X, groups=np.arange(400) % 19).fit().infer("nid")


@pytest.mark.parametrize("se", ["iid", "ker", "wild"])
def test_warns_when_weight_ratio_exceeds_1000(se):
    y, X = make_linear_data(400, 2)
    assert not QuantReg(y, X, weights=np.geomspace(1, 900, 400)).fit().infer(se).notes
    with expect_warning("differ by a factor of over 1000"):
        QuantReg(y, X, weights=np.geomspace(1, 1100, 400)).fit().infer(se)


def test_warns_of_many_ties_at_quantile():
    y, X = make_linear_data(400, 2)
    y = np.sort(y)
    few_ties, many_ties = (np.where(np.abs(np.arange(400) - 209) < k, y[209], y) for k in (10, 24))
    assert not QuantReg(few_ties, X[:, :1]).fit().infer("wxy").notes
    with expect_warning("many responses are tied"):
        QuantReg(many_ties, X[:, :1]).fit().infer("wxy")


def test_warns_of_zero_densities_in_over_a_third_of_rows():
    class PartlyZeroDensities(inference.Sandwich):
        def densities(self, fit, k):
            return 0.4 * (np.arange(len(fit.y)) >= 100)

    assert not QuantReg(*make_linear_data(300, 2)).fit().infer(PartlyZeroDensities()).notes
    with expect_warning("zero in over a third of the rows"):
        QuantReg(*make_linear_data(299, 2)).fit().infer(PartlyZeroDensities())


def test_warns_when_tail_has_too_few_rows_per_coefficient():
    model = QuantReg(*make_linear_data(100, 4))
    assert not model.fit(0.05).infer("wxy").notes
    with expect_warning("too few points lie in the tail for 4 coefficients"):
        model.fit(0.04).infer("wxy")


@pytest.mark.parametrize("se", ["iid", "nid", "ker", "riid", "rnid", "pwy", "wild"])
@pytest.mark.parametrize("design", ["convex", "survey"])
def test_warns_when_score_variance_contradicts_model(design, se):
    y, X, _, weights, *_ = simulation.DESIGNS[design](np.random.default_rng(0), 1000, 0.9)
    result = QuantReg(y, X, weights=weights).fit(0.9)
    with expect_warning(f"the scores vary more than {se} assumes.*se='boot'"):
        assert "se='boot'" in result.summary(se).notes[-1]
    assert not result.infer("boot").warnings


@pytest.mark.parametrize("design", ["normal", "lognormal_scale", "lognormal_weights"])
@pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")
def test_score_variance_warning_has_low_false_positive_rate(design):
    false_positive_count = 0
    for seed in range(600):
        y, X, _, weights, *_ = simulation.DESIGNS[design](np.random.default_rng(seed), 200, 0.1)
        notes = QuantReg(y, X, weights=weights).fit(0.1).infer("ker").notes
        false_positive_count += any("scores vary" in note for note in notes)
    assert false_positive_count <= 9  # 3 are expected


def test_nid_warns_on_short_panel_with_unit_dummies():
    y, X = make_linear_data(240, 2)
    X = np.column_stack([X[:, 1], np.eye(60)[np.arange(240) % 60]])
    with expect_warning("nid is unreliable.*se='boot'"):
        QuantReg(y, X).fit().infer("nid")
