"""The working model at one tau: the selection of its lambdas, its covariance and its tests.

The estimate is ``(I - A) b1 + A b0``, with ``A = V S``, the unpenalised fit b1 and the pilot's b0.
For the pilot's covariance V0, the covariance for bands is ``c (V + A V0 A') + d d'``. Here c allows
for the error of the density, and d is the bias of a quantile of residuals that fitting has shrunk.
It ignores shape constraints.
"""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc
lazy from scipy.optimize import nnls

from qrci._data.smooth_terms import SmoothTerm
from qrci._estimators.additive.pilot import Pilot
from qrci._estimators.additive.sampling import Sample
from qrci._estimators.additive.smoother import (
    PenaltyBlock,
    Smoother,
    build_null_space_blocks,
    invert_positive_definite,
)
from qrci._typing import Array

# The pilot is a consistent start, so a few scoring steps suffice.
_SCORING_STEPS = 3
# Under the null hypothesis, edf rarely exceeds this, so the rank of a test rarely depends on noise.
_MIN_TEST_RANK = 3
# A tested function is clipped at this multiple of its mean magnitude. For a uniform x, a cubic
# reaches 3.3. An outlier inflates that mean, so the limit is recomputed from the clipped values.
_MAX_RELATIVE_INFLUENCE, _CLIPPING_STEPS = 4, 3
# Relative to the term's Gram matrix, this ridge removes a term, and its reciprocal is negligible.
_REMOVAL_RIDGE = 1e7
# A total variation's gradient is at most lambda / 2, and a sinusoid's peak is sqrt(2) times its
# root mean square.
_VARIATION_FACTOR = 8


class SmoothTest(NamedTuple):
    """The score test that a smooth is zero; ``statistic`` has an F distribution."""

    statistic: float
    df: int
    pvalue: float


def _project_on_shapes(coef: Array, covariance: Array, terms: Sequence[SmoothTerm]) -> Array:
    """Return the nearest coefficients that have every term's shape, in Mahalanobis distance.

    Otherwise a large lambda would enforce the shape in the penalty's metric, ignoring the data.
    """
    shapes = [(term.columns, term.shape_rows) for term in terms if term.shape_rows is not None]
    R = stack_rows(shapes, len(coef))
    if R is None or (R @ coef >= 0).all():
        return coef
    scales = np.sqrt(covariance.diagonal())
    values, vectors = np.linalg.eigh(covariance / scales / scales[:, None])
    root = scales[:, None] * vectors * np.sqrt(values.clip(1e-14 * values[-1]))
    # The least distance problem is dual to nonnegative least squares.
    E = np.column_stack([R @ root, -R @ coef]).T
    E /= np.linalg.norm(E[:-1], axis=0)
    unit = E[-1].max()
    E[-1] /= unit
    target = np.eye(len(E))[-1]
    residuals = E @ nnls(E, target, maxiter=100 * len(R))[0] - target
    return np.asarray(coef - unit * root @ residuals[:-1] / residuals[-1])


def stack_rows(blocks: list[tuple[slice, Array]], column_count: int) -> Array | None:
    """Stack matrices that each apply to some columns of X."""
    padded = [np.pad(rows, ((0, 0), (c.start, column_count - c.stop))) for c, rows in blocks]
    return np.vstack(padded) if padded else None


class QuantileModel:
    """A `Smoother` of the quantile scores. Its objective is ``loss_scale`` times the stated one."""

    def __init__(
        self, y: Array, terms: Sequence[SmoothTerm], tau: float, pilot: Pilot, sample: Sample
    ) -> None:
        self._y, self._terms, self._tau, self._pilot, self._sample = y, terms, tau, pilot, sample
        start, self._pilot_covariance, self._bias, self.densities = pilot.estimate_quantile(tau)
        p = len(self._bias)
        start[:p] = _project_on_shapes(start[:p], self._pilot_covariance, terms)
        location, blocks = pilot.location, list(pilot.location.blocks)
        self._is_centered = np.ones(location.X.shape[1], dtype=bool)
        for term, block in zip(terms, location.blocks, strict=True):
            if term.smoothing is None and term.difference_rows is None:
                blocks += build_null_space_blocks(block)
            else:
                self._is_centered[term.columns] = False
        self.smoother = smoother = Smoother(location.X, blocks, location.levels)
        smoother.set_parameters(start)
        smoother.center = start.copy()
        smoother.center[:p] *= self._is_centered
        self._has_user_lambda = any(term.smoothing is not None for term in terms)
        self.loss_scale = 1.0
        # The ramp spreads a point mass until its density is below the assumed one.
        probabilities = (2 * pilot.tie_shares).clip(0.6 * tau * (1 - tau), 1)
        self._ramp_widths = np.maximum(probabilities / self.densities, pilot.spacing)
        self._select_lambdas()
        # The lambda of a null space depends on one or two coefficients, so inference omits it.
        self._inference = copy(smoother)
        self._inference.fix_lambdas(dict.fromkeys(range(len(terms), len(blocks)), 0.0))

    def _compute_residuals(self, smoother: Smoother) -> Array:
        """Return psi over the density. A ramp that keeps 90% of psi's variance aids convergence."""
        ramp = 0.5 - (self._y - smoother.fitted) / self._ramp_widths
        return np.asarray((self._tau - ramp.clip(0, 1)) / self.densities)

    def _select_lambdas(self) -> None:
        sample, smoother = self._sample, self.smoother
        multipliers = self.densities / (self._tau * (1 - self._tau))
        if self._has_user_lambda:
            multipliers[:] = 1 / sample.compute_mean(1 / multipliers)
        for _ in range(_SCORING_STEPS):
            if self._has_user_lambda:
                mean_weight = sample.size / sample.counts.sum()
                self.loss_scale = multipliers[0] * mean_weight / smoother.design_effect
            for j, term in enumerate(self._terms):
                if term.smoothing is not None:
                    value = self.loss_scale * term.smoothing
                    is_quadratic = term.difference_rows is None
                    smoother.fixed_lambdas[j] = (
                        value if is_quadratic else value**2 / self.compute_variation_ratio(j)
                    )
            precisions = multipliers * self.densities
            sample.fit_smoother(smoother, self._compute_residuals(smoother), precisions)

    def compute_variation_ratio(self, index: int) -> float:
        """Return the square of a total variation's lambda over the equivalent lambda of ``D'D``.

        The two penalties then have gradients of the same size. That of ``D'D`` is ``lambda D b``,
        whose mean square over the m knots is ``lambda edf / m`` at the selected lambda.
        """
        smoother = self.smoother if self.smoother.lambdas else self._pilot.location
        edf = max(float(smoother.edf[index][0]), 1)
        return _VARIATION_FACTOR * edf / len(smoother.blocks[index].basis.T)

    def compute_covariance(self, smoother: Smoother | None = None) -> Array:
        """Return the covariance of b for bands, or that of another ``smoother`` of the scores."""
        smoother = smoother or self._inference
        variances = None
        if self._has_user_lambda:
            variances = self._tau * (1 - self._tau) / self.densities**2
        # A test's unpenalised step would shrink the clusters' sums of residuals.
        residuals, location = self._compute_residuals(self._inference), self._pilot.location
        covariance = self._sample.compute_covariance(smoother, residuals, variances)
        A = smoother.coef_shrinkage * self._is_centered
        covariance = covariance + A @ self._pilot_covariance @ A.T
        if smoother.levels:
            covariance -= A @ location.coef_inverse @ A.T
            covariance += smoother.propagate_center_error(location, self._is_centered)
        if smoother is self._inference:
            covariance *= self._pilot.compute_density_inflation(self._tau)
            covariance += np.outer(self._bias, self._bias) + self._pilot.lattice_covariance
        return np.asarray((covariance + covariance.T) / 2)

    def compute_effect_covariances(self) -> list[Array]:
        """Return `Smoother.compute_effect_covariance` for each factor.

        An effect has the error of the pilot's, plus that of its deviation from it.
        """
        if not (smoother := self._inference).levels:
            return []
        table = self._pilot.location.compute_effect_covariance()
        table += smoother.compute_effect_covariance()
        table *= self._pilot.compute_density_inflation(self._tau)
        starts = [columns.start - len(smoother.gram) for columns in smoother.factor_columns]
        return np.split(table, starts[1:])

    def compute_edf(self) -> tuple[Array, list[float]]:
        """Return the edf of each column and each factor, both direct and through the pilot."""
        smoother, location = self._inference, self._pilot.location
        A = smoother.coef_shrinkage * self._is_centered
        column_edf = 1 - np.diag(smoother.coef_shrinkage - A + A @ location.coef_shrinkage)
        factor_edf = []
        for j, codes in enumerate(smoother.levels, -len(smoother.levels)):
            direct, indirect = smoother.edf[j][0], location.edf[j][0]
            factor_edf.append(float(direct + indirect * (1 - direct / (codes.max() + 1))))
        return column_edf, factor_edf

    def _bound_influence(self, columns: slice, coef: Array) -> Array:
        """Return the contrasts that test the functions ``X[:, columns] @ coef``, once clipped.

        Otherwise a few outliers in x dominate a score, which is then far from normal in a tail.
        """
        basis, precisions = self.smoother.X[:, columns], self._inference.precisions
        functions = basis @ coef
        # A smooth for one level of a factor is zero in the other rows.
        total = precisions @ (functions[:, -1] != 0)
        for _ in range(_CLIPPING_STEPS):
            limits = _MAX_RELATIVE_INFLUENCE * (precisions @ np.abs(functions)) / total
            functions.clip(-limits, limits, out=functions)
        functions *= precisions[:, None]
        return np.asarray(basis.T @ functions)

    def test_smooth(self, index: int, edf: float, df: float) -> SmoothTest:
        """Test the term's smoothest components, by one scoring step from the fit without it.

        Under the null hypothesis, the scores' variance does not depend on the estimated density.
        """
        columns, smoother = self._terms[index].columns, copy(self._inference)
        gram = smoother.gram[columns, columns]
        values, vectors = np.linalg.eigh(gram)
        root = vectors * np.sqrt(values.clip(0))
        components = np.linalg.eigh(root.T @ smoother.inverse[columns, columns] @ root)[1]
        max_rank = max(int((values > 1e-10 * values[-1]).sum()), 1)
        rank = min(max(int(np.ceil(edf)), _MIN_TEST_RANK), max_rank)
        inverse_root = vectors[:, -max_rank:] / np.sqrt(values[-max_rank:])
        contrasts = self._bound_influence(columns, inverse_root @ components[-max_rank:, -rank:])

        identity = np.eye(len(gram))
        smoother.blocks = list(smoother.blocks)
        smoother.blocks[index] = PenaltyBlock(columns, identity, identity[None])
        parameters, smoother.center = smoother.parameters.copy(), smoother.center.copy()
        parameters[columns] = smoother.center[columns] = 0
        smoother.set_parameters(parameters)
        smoother.fix_lambdas({index: values[-1] * _REMOVAL_RIDGE})
        for _ in range(_SCORING_STEPS):
            smoother.fit_residuals(self._compute_residuals(smoother), select=False)
        smoother.fix_lambdas({index: values[-1] / _REMOVAL_RIDGE})
        smoother.fit_residuals(self._compute_residuals(smoother), select=False)
        estimates = smoother.parameters[columns] @ contrasts
        covariance = contrasts.T @ self.compute_covariance(smoother)[columns, columns] @ contrasts
        statistic = float(estimates @ invert_positive_definite(covariance) @ estimates) / rank
        return SmoothTest(statistic, rank, float(fdtrc(rank, df, statistic)))
