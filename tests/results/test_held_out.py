import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import make_linear_data
from sklearn.metrics import d2_pinball_score, mean_pinball_loss

from qrci import QuantReg, errors


def test_scores_match_scikit_learn_on_complete_rows(wages):
    train, test = wages[:600], wages[600:]
    path = QuantReg.from_formula("log(wage + 3) ~ school + age", train, weights="w").fit([0.8, 0.3])
    scores, test = path.score(test).loc[0.3], test.dropna()
    y, fitted = np.log(test.wage + 3), path[0.3].predict(test)
    assert_allclose(scores["loss"], mean_pinball_loss(y, fitted, alpha=0.3, sample_weight=test.w))
    assert_allclose(scores["r1"], d2_pinball_score(y, fitted, alpha=0.3, sample_weight=test.w))
    assert_allclose(scores["below"], np.average(y < fitted, weights=test.w))
    assert scores["nobs"] == len(test)
    with pytest.raises(errors.InputError, match="no column 'wage'"):
        path.score(test.drop(columns="wage"))


def test_conformal_interval_has_the_exact_miss_rate_in_each_tail():
    """In leave-one-out calibration on 40 rows, exactly 40 * 0.05 rows miss each bound."""
    y, X = make_linear_data(100, 8, heteroscedastic=True)
    result, misses = QuantReg(np.exp(y[:60] / 3), X[:60]).fit(), np.zeros(2)
    y, X = np.exp(y[60:] / 3), X[60:]
    for i in range(40):
        calibration = np.delete(X, i, axis=0), np.delete(y, i)
        [[lower, upper]] = result.prediction_interval(X[i], 0.1, calibration=calibration).to_numpy()
        misses += [y[i] < lower, y[i] > upper]
    assert misses.tolist() == [2, 2]


def test_calibration_requires_enough_rows_outside_the_training_data(mixed_dtype_frame):
    data = mixed_dtype_frame
    result = QuantReg.from_formula("y ~ x", data).fit(constraints="x <= 1")
    with pytest.raises(errors.InputError, match="has 38 usable rows, and this alpha needs 39"):
        result.prediction_interval(calibration=data[:38])
    with pytest.warns(errors.InferenceWarning, match="rows that were fitted"):
        intervals = result.prediction_interval({"x": [1, 2]}, calibration=data)
    assert_allclose(intervals.diff().iloc[1], 1)


def test_held_out_frequency_weights_match_repeated_rows(mixed_dtype_frame):
    data = mixed_dtype_frame
    result = QuantReg.from_formula("y ~ x", data[:150], freq_weights="k").fit()
    held_out = data[150:165]
    repeated = held_out.loc[held_out.index.repeat(held_out.k)].assign(k=1)
    assert_allclose(result.score(held_out), result.score(repeated))
    assert_allclose(
        *(result.prediction_interval(held_out, 0.1, calibration=c) for c in (held_out, repeated))
    )
    with pytest.warns(errors.InferenceWarning, match="count equally"):
        QuantReg.from_formula("y ~ x", data, weights=data.k).fit().score(held_out)
