"""The adaptive bootstrap, against Wang, McKeague and Qian's steps written as a reference loop."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import compute_nid_densities, solve_full_lp

from qrci import qmet
from qrci._dependence.codes import draw_multinomial_counts
from qrci._parallel import create_rng, derive_seed
from qrci.qmet import _adaptive

TAU, N = 0.75, 203


def draw_data(effect):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (N, 3))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    return effect * X[:, 1] + rng.normal(size=N), X


class MarginalFits:
    """Every marginal fit on the rows repeated w times, and the one of minimum loss."""

    def __init__(self, y, X, w):
        self.y, self.X, self.w = y, X, w
        losses, coefs = zip(
            *(solve_full_lp(y, self.build_design(k), TAU, w) for k in range(3)), strict=True
        )
        self.k, self.theta = np.argmin(losses), np.array(coefs)[:, 1]
        self.psi = TAU - (y - self.build_design(self.k) @ coefs[self.k] < -1e-9)
        self.moments = {}

    def build_design(self, k):
        return np.column_stack([np.ones(N), self.X[:, k]])

    def compute_sandwich(self, k):
        """pi, mu, V and sigma of the k-th fit."""
        if k not in self.moments:
            x, f = (
                self.X[:, k],
                self.w * compute_nid_densities(self.y, self.build_design(k), TAU, self.w),
            )
            pi, mu = f.mean(), (f * x).mean()
            V = pi * (f * x**2).mean() - mu**2
            sigma = np.sqrt(TAU * (1 - TAU) * (self.w * (pi * x - mu) ** 2).mean()) / V
            self.moments[k] = pi, mu, V, sigma
        return self.moments[k]

    def compute_t(self, parent=None):
        """The statistic, centred on the estimate in ``parent`` if one is given."""
        center = np.copysign(parent.theta[parent.k], parent.theta[self.k]) if parent else 0
        return np.sqrt(N) * (self.theta[self.k] - center) / self.compute_sandwich(self.k)[3]

    def compute_v_star(self, w):
        pi, mu, V, sigma = np.transpose([self.compute_sandwich(k) for k in range(3)])
        M1, M2 = ((w - self.w) * self.psi @ x / np.sqrt(N) for x in (np.ones(N), self.X))
        N_k = M2 * pi - M1 * mu
        K = np.argmax(M1**2 / pi + N_k**2 / (pi * V))
        df = 4 * TAU * (1 - TAU) * (N - 2)
        return np.sqrt(df * np.expm1((N_k[K] / (V[K] * sigma[K])) ** 2 / df))

    def compute_r_star(self, resamples, c_values):
        """The absolute value of R* in each resample, for each c, and the pretest's rejections."""
        thresholds = np.multiply(c_values, np.sqrt(TAU * (1 - TAU) * np.log(N)))[:, None]
        resample_fits = [MarginalFits(self.y, self.X, w) for w in resamples]
        is_rejected = (abs(self.compute_t()) > thresholds) | (
            np.abs([fits.compute_t() for fits in resample_fits]) > thresholds
        )
        limits = [self.compute_v_star(w) for w in resamples]
        return np.where(
            is_rejected, np.abs([fits.compute_t(self) for fits in resample_fits]), limits
        ), is_rejected


def test_null_draws_match_reference_loop():
    y, X = draw_data(0.1)
    sample = MarginalFits(y, X, np.ones(N))
    resamples = draw_multinomial_counts(create_rng(derive_seed(3), 0, 0), 40, N, N, None)
    [expected], [is_rejected] = sample.compute_r_star(resamples, [2.5])
    assert 0 < is_rejected.sum() < 40
    test = qmet.marginal_test(y, X, TAU, method="adaptive", c=2.5, n_boot=40, rng=3)
    assert (test.selected, test.statistic) == (sample.k, pytest.approx(sample.compute_t()))
    assert_allclose(test.null_distribution, expected, rtol=1e-6)
    assert test.pvalue == (1 + np.sum(expected >= abs(sample.compute_t()))) / 41


def test_double_bootstrap_chooses_smallest_c_that_holds_level(monkeypatch):
    monkeypatch.setattr(_adaptive, "_OUTER_RESAMPLE_COUNT", 10)
    monkeypatch.setattr(_adaptive, "_INNER_RESAMPLE_COUNT", 9)
    (y, X), grid, pvalues = draw_data(0), np.arange(1, 16), []
    monkeypatch.setattr(_adaptive, "C_GRID", grid)  # small values, so that the choice matters
    sample = MarginalFits(y, X, np.ones(N))
    for outer_index in range(10):
        rng = create_rng(derive_seed(3), 1, outer_index)
        outer = MarginalFits(y, X, draw_multinomial_counts(rng, 1, N, N, None)[0])
        null_draws = outer.compute_r_star(draw_multinomial_counts(rng, 9, N, N, outer.w), grid)[0]
        pvalues.append((1 + np.sum(null_draws >= abs(outer.compute_t(sample)), axis=1)) / 10)
    expected, actual = [], []
    for alpha in (0.15, 0.25, 0.35, 0.45, 0.55):
        holds_level = np.mean(np.array(pvalues) <= alpha, axis=0) <= alpha
        expected.append(grid[holds_level][0] if holds_level.any() else 15)
        options = {"method": "adaptive", "c": "double", "n_boot": 9, "rng": 3}
        actual.append(qmet.marginal_test(y, X, TAU, alpha=alpha, **options).c)
    assert actual == expected
    assert min(expected) < 15
