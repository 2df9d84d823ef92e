"""The `Dependence` interface: its summary entries, and a sampling design as one subclass."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_linear_data

from qrci._dependence.base import Clustered, Dependence, TwoWay
from qrci._dependence.serial import Serial
from qrci._estimators.fit import Fit
from qrci._solver import Problem, solve_path
from qrci.errors import InferenceError
from qrci.inference import PWY, XY, Boot
from qrci.inference.runner import run_inference

ROWS = np.arange(240)
FIRMS, YEARS = np.divmod(ROWS, 6)
TIMES = ROWS.astype(float)


@pytest.mark.parametrize(
    ("dependence", "expected"),
    [
        (Dependence(), {}),
        (Clustered(FIRMS), {"Clusters": "40 (firm)"}),
        (Clustered(FIRMS, has_user_groups=True), {"Clusters": "40"}),
        (TwoWay(FIRMS, YEARS), {"Clusters": "6 (blocks in time) and 40 (firm)"}),
        (TwoWay(FIRMS, YEARS, has_user_groups=True), {"Clusters": "40 and 6"}),
        (Serial(TIMES, block_length=8), {"Blocks in time": "30 of 8 periods"}),
        (Serial(TIMES % 6, FIRMS), {"Blocks in time": "40 whole series"}),
    ],
)
def test_units_are_described_by_count_and_source(dependence, expected):
    assert dependence.describe_units([("firm", FIRMS)]) == expected


class PairedDesign(Clustered):
    """Strata of two clusters each, of which a replicate keeps one at twice its weight."""

    argument_name = "survey"
    variance_scale = 1.0

    def __init__(self, groups):
        super().__init__(groups, has_user_groups=True)

    def compute_df(self, problem, equality_count=0):
        return self.n_groups // 2

    def draw_replicate_weights(self, problem, rng, size):
        return self.resample_units(problem, rng, size, self.n_groups)

    def resample_units(self, problem, rng, size, sample_size):
        selected = rng.integers(2, size=(size, self.n_groups // 2))
        return 2.0 * (selected[:, self.groups // 2] == self.groups % 2)


def test_subclass_supplies_replicate_weights_df_and_argument_name():
    y, X = make_linear_data(240, 2)
    problem, design, replicates = Problem(X, y), PairedDesign(FIRMS), []

    def refit(counts):
        replicates.append(counts)
        return np.array([np.linalg.solve(X.T * row @ X, X.T * row @ y) for row in counts])[:, None]

    coef = np.linalg.lstsq(X, y)[0][None]
    fit = Fit.from_estimate(problem, [0.5], coef, y - coef @ X.T, design, refit)
    scores = (X * fit.residuals.T).reshape(20, 2, 6, 2).sum(axis=2)
    expected = np.linalg.norm(np.diff(scores, axis=1)[:, 0] @ np.linalg.inv(X.T @ X), axis=0)
    for method in (Boot, XY):
        result = run_inference(method(n_boot=2000), fit)
        assert_allclose(result.bse()[0], expected, rtol=0.1)
        assert result.dfs().max() <= 20
    assert_array_equal(np.vstack(replicates).reshape(-1, 20, 12).sum(axis=2), 12)
    with pytest.raises(InferenceError, match="this model has survey"):
        run_inference(PWY(), Fit(problem, solve_path(problem, [0.5]), design))
