"""The input of an inference method: a problem, its solution at each tau, and its dependence."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from qrci._dependence.base import Dependence
from qrci._estimators.estimate import Unidentified
from qrci._solver import Problem, Solution
from qrci._solver.constraints import Constraints
from qrci._solver.design import Design
from qrci._solver.problem import compute_fitted_quantiles
from qrci._typing import Array
from qrci.errors import InferenceError, InputError

# Whitened rows of unit length are linearly dependent if a singular value is below this.
_RANK_TOLERANCE = 1e-9
# This many rows exclude most non-indicator columns, without a pass over the data.
_INDICATOR_SAMPLE_ROWS = 16
# A contrast with less of its squared norm in a subspace is orthogonal to it, up to rounding.
MIN_AFFECTED_SHARE = 1e-8


def whiten_directions(design: Design, directions: Array) -> Array:
    """Return an orthonormal basis, in columns, of independent changes in the coefficients."""
    return np.asarray(np.linalg.qr(design.to_steps(directions).T)[0])


@dataclass(frozen=True, eq=False)
class Restrictions:
    """The constraints of a fit, with the ``unconstrained`` solution at each tau.

    ``binding`` maps each tau to a mask of the ``constraints`` that hold with equality.
    """

    unconstrained: dict[float, Solution]
    constraints: Constraints
    labels: list[str]
    binding: dict[float, Array]
    noncrossing: bool

    @property
    def equalities(self) -> Array:
        """The rows of the constraints that are equalities."""
        return np.asarray(self.constraints.rows[self.constraints.is_equality])

    def get_binding_rows(self, tau: float) -> Array:
        """Return the rows of the constraints that bind at tau."""
        return np.asarray(self.constraints.rows[self.binding[tau]])


@dataclass(frozen=True, eq=False, kw_only=True)
class EstimatorSolution(Solution):
    """The estimate at one tau of an estimator that is not the linear program.

    It stores the estimator's ``refit`` and its ``tau_index`` in that function's output, so any
    `Fit` that is made from it is refitted by that estimator.
    """

    given_residuals: Array
    refit: Callable[[Array], Array]
    tau_index: int
    tau_count: int
    given_scores: Array | None = None
    unidentified: Sequence[Unidentified] = ()

    def compute_residuals(self) -> Array:
        """Return a copy of the estimator's residuals."""
        return self.given_residuals.copy()

    def compute_dual(self) -> Array:
        """Return the estimator's scores or, if it gave none, those of its residuals' signs."""
        return super().compute_dual() if self.given_scores is None else self.given_scores.copy()

    @cached_property
    def central_dual(self) -> Array:
        """The rank scores of the zero residuals, which no optimality condition constrains."""
        return self.zero_residual_dual


@dataclass(frozen=True, eq=False)
class Fit:
    """Fits of one problem at K values of tau, with n rows and p columns.

    Attributes
    ----------
    problem : Problem
        The data. Its ``design`` whitens rows and contrasts: it maps them to columns that are
        orthonormal under the weights.
    solutions : tuple of Solution
        The optimum at each tau.
    dependence : Dependence
        The independent units: rows, clusters, blocks of time or a survey's PSUs.
    restrictions : Restrictions or None
        Any constraints. The fit that a method receives never has them.
    """

    problem: Problem
    solutions: tuple[Solution, ...]
    dependence: Dependence = field(default_factory=Dependence)
    restrictions: Restrictions | None = None

    @classmethod
    def from_estimate(
        cls,
        problem: Problem,
        taus: Iterable[float],
        coef: Array,
        residuals: Array,
        dependence: Dependence,
        refit: Callable[[Array], Array],
        *,
        scores: Array | None = None,
        unidentified: Sequence[Unidentified] = (),
    ) -> Fit:
        """Make the fit of an estimator that is not the linear program.

        Only the bootstraps that reweight rows accept it: "boot", "wxy", "xy", and any `Bootstrap`
        that perturbs ``counts`` alone.

        Parameters
        ----------
        problem : Problem
            The data, without absorbed effects.
        taus : iterable of float
            The K quantile levels.
        coef : ndarray of shape (K, p)
            The coefficients of the columns of ``problem.X``.
        residuals : ndarray of shape (K, n)
            The unweighted residuals.
        dependence : Dependence
            The dependence between rows.
        refit : callable
            Maps an array of shape (B, n), each row of which replaces `counts`, to coefficients of
            shape (B, K, p), with NaN for a failed replicate. It must be picklable and thread-safe.
        scores : ndarray of shape (K, n), optional
            The rank scores; by default, ``tau - 1/2 + sign(residuals) / 2``.
        unidentified : sequence of Unidentified, optional
            What the data do not determine. The arrays may be NaN at a tau that is wholly so.

        Returns
        -------
        Fit
        """
        if problem.levels:
            raise InputError(
                "Fit.from_estimate requires a problem without absorbed effects; got "
                f"{len(problem.levels)} absorbed factor(s)."
            )
        taus = [float(tau) for tau in taus]
        coef, residuals = np.array(coef, dtype=float), np.array(residuals, dtype=float)
        K, (n, p) = len(taus), problem.X.shape
        absent = [x.k for x in unidentified if x.directions is None]
        for name, values, shape in (("coef", coef, (K, p)), ("residuals", residuals, (K, n))):
            if values.shape != shape or np.isnan(np.delete(values, absent, axis=0)).any():
                raise InputError(
                    f"{name} must have shape {shape} and no NaN; got shape {values.shape} with "
                    f"{np.isnan(values).sum()} NaN."
                )
        solutions = []
        for k, tau in enumerate(taus):
            # Scores of zero keep a tau without an estimate out of every sum over the taus.
            tau_scores = np.zeros(n) if k in absent else None if scores is None else scores[k]
            zero_rows = np.flatnonzero(residuals[k] == 0)
            solution = EstimatorSolution(
                problem,
                tau,
                coef[k],
                np.arange(0),
                zero_rows,
                np.full(len(zero_rows), tau - 0.5) if tau_scores is None else tau_scores[zero_rows],
                given_residuals=residuals[k],
                refit=refit,
                tau_index=k,
                tau_count=K,
                given_scores=tau_scores,
                unidentified=[x for x in unidentified if x.k == k],
            )
            solutions.append(solution)
        return cls(problem, tuple(solutions), dependence.estimate_from_scores(solutions))

    @property
    def is_linear_program(self) -> bool:
        """Whether the solutions are those of the linear program, and not of `from_estimate`."""
        return not any(isinstance(solution, EstimatorSolution) for solution in self.solutions)

    def select_taus(self, indices: Iterable[int]) -> Fit:
        """Return the fit at ``taus[indices]``, with the same dependence and restrictions."""
        return replace(self, solutions=tuple(self.solutions[k] for k in indices))

    def refit_estimator(self, counts: Array) -> Array:
        """Return the (B, K, p) coefficients of a fit from `from_estimate`, for (B, n) counts."""
        solutions = [s for s in self.solutions if isinstance(s, EstimatorSolution)]
        if not solutions:
            raise InferenceError("refit_estimator requires a fit from Fit.from_estimate.")
        coef = np.asarray(solutions[0].refit(counts), dtype=float)
        if coef.shape != (shape := (len(counts), solutions[0].tau_count, self.problem.X.shape[1])):
            raise InferenceError(f"refit must return an array of shape {shape}; got {coef.shape}.")
        return coef[:, [solution.tau_index for solution in solutions]]

    def compute_refit_changes(self, counts: Array) -> Array:
        """Return `refit_estimator` less `coef`, with 0 at a tau that has no estimate."""
        changes = self.refit_estimator(counts) - self.coef
        changes[:, np.isnan(self.coef).any(axis=1)] = 0
        return np.asarray(changes)

    @property
    def groups(self) -> Array | None:
        """Each row's cluster, numbered from 0; None for independent rows."""
        return self.dependence.groups

    @property
    def X(self) -> Array:
        """The design, of shape (n, p), unweighted, minus its projection on absorbed effects."""
        return self.problem.design.X

    @property
    def original_X(self) -> Array:
        """The design before any projection on absorbed effects."""
        return self.problem.X if self.problem.levels else self.X

    @cached_property
    def indicator_columns(self) -> Array:
        """The indices of the columns of `original_X` that contain only 0 and 1."""
        X = self.original_X
        candidates = np.flatnonzero(np.isin(X[:_INDICATOR_SAMPLE_ROWS], (0, 1)).all(axis=0))
        return np.array([j for j in candidates if np.isin(X[:, j], (0, 1)).all()], dtype=int)

    @property
    def y(self) -> Array:
        """The response, of shape (n,)."""
        return self.problem.y

    @property
    def weights(self) -> Array:
        """Each row's weight; ones if none were given."""
        weights = self.problem.weights
        return np.broadcast_to(1.0, len(self.y)) if weights is None else weights

    @property
    def counts(self) -> Array:
        """Each row's frequency weight; ones if none were given."""
        counts = self.problem.counts
        return np.broadcast_to(1.0, len(self.y)) if counts is None else counts

    @property
    def nobs(self) -> int:
        """The sum of the counts."""
        return self.problem.design.nobs

    @property
    def n_groups(self) -> int:
        """The number of clusters; 0 without groups."""
        return self.dependence.n_groups

    @property
    def df(self) -> int:
        """The degrees of freedom for tests: ``nobs - p``, or one less than the clusters."""
        return self.dependence.compute_df(self.problem, self.n_equalities)

    @cached_property
    def n_equalities(self) -> int:
        """The number of linearly independent equality constraints."""
        if self.restrictions is None or not len(rows := self.restrictions.equalities):
            return 0
        return int(self.split_by(rows)[0].shape[1])

    def split_by(self, rows: Array) -> tuple[Array, Array]:
        """Return orthonormal bases of the whitened contrasts ``rows`` and of their complement."""
        directions = self.problem.design.whiten(rows)
        directions /= np.hypot.reduce(directions, axis=1)[:, None]
        _, singular_values, vectors = np.linalg.svd(np.linalg.qr(directions, mode="r"))
        rank = np.count_nonzero(singular_values > _RANK_TOLERANCE)
        return vectors[:rank].T, vectors[rank:].T

    def compute_sensitivity(self, columns: Array) -> Array:
        """Return the least-squares change in all coefficients for a unit change in ``columns``.

        The result has the shape (p, len(columns)), and is the identity in the rows of ``columns``.
        """
        design = self.problem.design
        directions = (
            np.linalg.pinv(design.axes[columns]).T / design.coefficient_scales[columns, None]
        )
        return design.to_coefficients(directions).T

    @property
    def taus(self) -> Array:
        """The quantile levels, of shape (K,)."""
        return np.array([solution.tau for solution in self.solutions])

    @property
    def coef(self) -> Array:
        """The coefficients, of shape (K, p)."""
        return np.array([solution.coef for solution in self.solutions])

    @property
    def residuals(self) -> Array:
        """The residuals, of shape (K, n): unweighted, and exactly zero on the hyperplane."""
        return np.array([solution.compute_residuals() for solution in self.solutions])

    @property
    def duals(self) -> Array:
        """The rank scores, of shape (K, n), each between ``tau - 1`` and ``tau``."""
        return np.array([solution.compute_dual() for solution in self.solutions])

    @property
    def bases(self) -> Array:
        """The indices of the basic rows at each tau, of shape (K, p)."""
        return np.array([solution.basis for solution in self.solutions])

    @cached_property
    def leverage(self) -> Array:
        """Each row's leverage, summed over its repeats. The values sum to p."""
        return self.problem.design.leverage

    def predict(self, X: Array, levels: tuple[Array, ...] = ()) -> Array:
        """Return the fitted quantiles, of shape (K, m), for m rows and their absorbed levels."""
        return compute_fitted_quantiles(X, levels, self.coef, [s.effects for s in self.solutions])

    def cluster_sums(self, values: Array) -> Array:
        """Return the clusters' sums of ``counts * weights * values * x``, of shape (p, G)."""
        assert self.groups is not None
        weighted = self.problem.design.apply_weights(values)
        return np.array([np.bincount(self.groups, weighted * x) for x in self.X.T])

    @cached_property
    def cluster_scores(self) -> Array:
        """The `cluster_sums` of the rank scores at each tau, of shape (K, p, n_groups)."""
        return np.array([self.cluster_sums(solution.compute_dual()) for solution in self.solutions])
