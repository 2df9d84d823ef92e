"""Weights that span many orders of magnitude, against HiGHS on the full problem."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import make_dummies, solve_full_lp

from qrci import QuantReg


@pytest.mark.parametrize("tau", [0.25, 0.5, 0.9])
def test_dummy_in_lowest_weight_unit_matches_highs(tau):
    """Without iterative refinement of the duals, 4% of these panels fail the certificate."""
    rng = np.random.default_rng(0)
    unit, period = np.divmod(np.arange(500), 10)
    for _ in range(30):
        weights = np.exp(rng.uniform(np.log(50), np.log(4e7), 50))[unit]
        X = np.column_stack([rng.normal(size=500), (weights == weights.min()) & (period >= 5)])
        y = X[:, 0] + rng.normal(size=500)
        result = QuantReg(y, X, weights=weights, absorb=[unit, period]).fit(tau)
        expected = solve_full_lp(y, np.hstack([X, make_dummies(unit, period)]), tau, weights)[0]
        assert_allclose(result.objective, expected, rtol=1e-10)
