"""The exact L1-penalised fit, with a choice of alpha at each tau."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from qrci import _parallel
from qrci._data.model_data import ModelData
from qrci._dependence.base import Dependence
from qrci._estimators.base import Estimation, Estimator, replace_weights
from qrci._estimators.constraints import NamedConstraints
from qrci._estimators.double_selection import run_double_selection
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.fit import Fit
from qrci._estimators.lasso_tuning import Criterion, Tuner
from qrci._estimators.linear import LinearEstimator
from qrci._estimators.penalties import PenaltyWeightsLike, compute_penalties, read_penalty_factors
from qrci._solver.lasso import ColumnScales, LassoSolution, compute_mean_loss
from qrci._solver.noncrossing_lasso import solve_noncrossing_lasso
from qrci._typing import Array, Seed, TermsLike
from qrci._validation import MAX_CELLS, check_choice, check_count, check_size
from qrci.errors import InferenceError, InputError

NO_STANDARD_ERRORS = (
    "A penalised coefficient has no standard error. For intervals that allow for the selection, "
    "name terms as unpenalized=."
)
# Each fold keeps its own solver in memory.
_MAX_FOLDS = 1000
# The conventional number of folds, which glmnet also uses.
_DEFAULT_FOLDS = 10
# The number of alphas on the default grid.
_DEFAULT_PATH_LENGTH = 50


@dataclass(frozen=True, eq=False)
class LassoEstimator(Estimator):
    """The options of `QuantReg.fit_regularized`."""

    alpha: str | float | Array
    standardize: bool
    unpenalized: TermsLike | None
    penalty_weights: PenaltyWeightsLike | None
    cv: int | None
    rng: Seed
    n_jobs: int | None
    constraints: NamedConstraints | None = None
    # True orders the taus at the fitted rows, and a matrix at its rows.
    noncrossing: bool | Array = False
    title: ClassVar[str] = "Lasso quantile regression"
    supports_absorb: ClassVar[bool] = True
    is_penalized: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _parallel.check_jobs(self.n_jobs)
        check_choice(self.standardize, "value of standardize", (True, False))
        if self.cv is not None:
            check_count(self.cv, "cv", minimum=2, maximum=_MAX_FOLDS)
        if isinstance(self.penalty_weights, str) and self.rule == "pivotal":
            raise InputError(
                "alpha='pivotal' is incompatible with penalty_weights='adaptive', which depends on "
                "the response. Use alpha='cv' or 'bic'."
            )

    @property
    def rule(self) -> str | None:
        """The rule that selects alpha, or None if alpha is one number."""
        if isinstance(self.alpha, np.ndarray):
            return "cv"
        return self.alpha if isinstance(self.alpha, str) else None

    @cached_property
    def seed(self) -> int:
        """One seed for all taus and groups."""
        return _parallel.derive_seed(self.rng)

    def fit_parameters(
        self,
        data: ModelData,
        taus: Array,
        *,
        weights: Array | None = None,
        start: ParameterEstimate | None = None,
    ) -> ParameterEstimate:
        """Select alpha and fit at each tau. The optimum does not depend on ``start``."""
        return LassoEstimation(self, replace_weights(data, weights), taus).estimate

    def fit_data(self, data: ModelData, taus: Array, block_length: int | None = None) -> Estimation:
        """Fit ``data``. For a sequence of alphas, the choice among them is deferred."""
        estimation = LassoEstimation(self, data, taus, block_length)
        is_deferred = isinstance(self.alpha, np.ndarray)
        _ = estimation.path if is_deferred else estimation.solutions
        return estimation

    def check_options(self, data: ModelData, scales: ColumnScales, penalties: Array) -> None:
        """Raise if an option is given that the rule for alpha would ignore."""
        weights = self.penalty_weights
        intercept = None if scales.intercept_index is None else data.names[scales.intercept_index]
        if isinstance(weights, Mapping) and weights.get(intercept):
            raise InputError(
                f"penalty_weights[{intercept!r}] has no effect, since the intercept is never "
                "penalised. Omit it."
            )
        if self.rule == "cv" or isinstance(weights, str):
            return
        # The interval of an unpenalised term uses the pivotal rule, which reads these options.
        has_targets = (penalties == 0).sum() > (intercept is not None)
        has_dependence = data.rows.clusters or data.rows.times is not None
        if self.rule == "bic" and has_dependence and not has_targets:
            raise InputError(
                "groups and time have no effect with alpha='bic', which assumes independent rows. "
                "Use alpha='cv' or 'pivotal', or make the model without them."
            )
        if self.rule == "bic" and data.rows.survey is not None and not has_targets:
            raise InputError(
                "alpha='bic' assumes independent rows, so it cannot honour the design in survey=. "
                "Use alpha='cv' or 'pivotal'."
            )
        setting = f"with alpha={self.alpha!r}"
        if self.cv is not None:
            raise InputError(f"cv has no effect {setting}, which uses no folds. Omit it.")
        if self.rng is not None and self.rule != "pivotal" and not has_targets:
            raise InputError(f"rng has no effect {setting}, which is not random. Omit it.")


class TunedLasso:
    """The lasso at one tau. Each of alpha, the solution and the path is computed on demand."""

    def __init__(self, estimator: LassoEstimator, tuner: Tuner) -> None:
        self.estimator, self.tuner = estimator, tuner
        self._grid = estimator.alpha if isinstance(estimator.alpha, np.ndarray) else None
        self._constraints = estimator.constraints or NamedConstraints.create_empty(())
        self.has_path = False

    @cached_property
    def criterion(self) -> Criterion | None:
        """The cross-validated loss or the BIC along the grid, if either selects alpha."""
        evaluators = {"cv": self.tuner.cross_validate, "bic": self.tuner.compute_bic}
        if (evaluate := evaluators.get(self.estimator.rule or "")) is None:
            return None
        with self._constraints.translate_infeasibility():
            return evaluate(self._grid)

    @cached_property
    def alpha(self) -> float:
        """The given or selected alpha."""
        if self.criterion is not None:
            return self.criterion.best_alpha
        if not self.estimator.rule:
            return float(self.estimator.alpha)
        with self._constraints.translate_infeasibility():
            return self.tuner.compute_pivotal_alpha()

    @cached_property
    def solution(self) -> LassoSolution:
        """The optimum at `alpha`."""
        with self._constraints.translate_infeasibility():
            return self.tuner.create_lasso().fit(self.alpha)

    @cached_property
    def path(self) -> tuple[Array, Array]:
        """The alphas of the grid, and a row of coefficients for each."""
        length = _DEFAULT_PATH_LENGTH if self._grid is None else len(self._grid)
        check_size(length * len(self.tuner.penalties), MAX_CELLS // 4, "coefficients on the path")
        with self._constraints.translate_infeasibility():
            coef = {alpha: solution.coef for alpha, solution in self.tuner.iterate_path(self._grid)}
        self.has_path = True
        return np.array(list(coef)), np.array(list(coef.values()))

    @cached_property
    def target_columns(self) -> Array:
        """The indices of the unpenalised columns other than the intercept."""
        free_columns = np.flatnonzero(self.tuner.penalties == 0)
        return np.asarray(free_columns[free_columns != self.tuner.scales.intercept_index])

    @cached_property
    def debiased_fit(self) -> tuple[Fit, Array]:
        """The refit by double selection, and the indices of its columns."""
        if not len(self.target_columns):
            raise InferenceError(NO_STANDARD_ERRORS)
        return run_double_selection(self.tuner.pilot_tuner or self.tuner, self.target_columns)


class LassoEstimation(Estimation):
    """A `TunedLasso` for each tau. Inference is on one tau at a time, by double selection."""

    estimator: LassoEstimator
    statistic_names = (
        *("objective", "alpha", "penalties", "target_columns"),
        *("criterion", "path", "path_alphas", "column_scales"),
    )

    @cached_property
    def lassos(self) -> list[TunedLasso]:
        """The lasso at each tau."""
        estimator, data = self.estimator, self.data
        scales = ColumnScales(data.problem)
        factors = read_penalty_factors(data, estimator.unpenalized, estimator.penalty_weights)
        penalties = compute_penalties(data, scales, factors, standardize=estimator.standardize)
        estimator.check_options(data, scales, penalties)
        named = estimator.constraints or NamedConstraints.create_empty(())
        tuners = [
            Tuner(
                scales,
                tau,
                penalties,
                self.dependence,
                estimator.cv or _DEFAULT_FOLDS,
                estimator.seed,
                n_jobs=estimator.n_jobs,
                constraints=named.constraints if named.labels else None,
            )
            for tau in self.taus.tolist()
        ]
        if isinstance(estimator.penalty_weights, str):
            with named.translate_infeasibility():
                tuners = [tuner.to_adaptive() for tuner in tuners]
        return [TunedLasso(estimator, tuner) for tuner in tuners]

    @cached_property
    def solutions(self) -> list[LassoSolution]:
        """The optimum at each tau or, with ``noncrossing``, the joint optimum."""
        starts = [lasso.solution for lasso in self.lassos]
        if (noncrossing := self.estimator.noncrossing) is False:
            return starts
        rows = noncrossing if isinstance(noncrossing, np.ndarray) else None
        penalties = np.array(self.penalties)
        np.multiply(penalties, np.c_[self.alpha], out=penalties, where=np.isfinite(penalties))
        named = self.estimator.constraints or NamedConstraints.create_empty(self.data.names)
        problem, constraints = self.data.problem, named.constraints
        return solve_noncrossing_lasso(problem, self.taus, penalties, starts, rows, constraints)

    @cached_property
    def estimate(self) -> ParameterEstimate:
        """The penalised coefficients and the effects."""
        coef, effects, _, _ = zip(*self.solutions, strict=True)
        return ParameterEstimate(self.data.names, self.taus, np.array(coef), list(effects))

    @cached_property
    def fit(self) -> Fit:
        """The refit by double selection."""
        [lasso] = self.lassos
        return lasso.debiased_fit[0]

    @property
    def fitted_dependence(self) -> Dependence:
        """The dependence that the choice of alpha assumes."""
        return self.lassos[0].tuner.tuned_dependence

    @property
    def inference_columns(self) -> tuple[Array, Array]:
        """The columns of that refit, and a mask of the unpenalised ones."""
        [lasso] = self.lassos
        columns = lasso.debiased_fit[1]
        return columns, np.isin(columns, lasso.target_columns)

    def copy_state(self, source: Self, indices: Sequence[int]) -> None:
        """Share the lassos of ``source`` at the taus with the given indices."""
        self.lassos = [source.lassos[k] for k in indices]
        if self.estimator.noncrossing is not False:
            self.solutions = [source.solutions[k] for k in indices]

    def refit_taus(self, taus: Array) -> Estimation:
        """Return the fit at other taus, under the constraints but not in order across taus."""
        estimation = LassoEstimation(self.estimator, self.data, taus, self.block_length)
        estimation.solutions = [lasso.solution for lasso in estimation.lassos]
        return estimation

    def compute_refit_residuals(self, counts: Array) -> Array:
        """Return the residuals after a refit with other counts, at the same alphas."""
        fits = (lasso.tuner.create_lasso(counts).fit(lasso.alpha) for lasso in self.lassos)
        return np.array([fit.residuals for fit in fits])

    def refit_selected_columns(self) -> Estimation:
        """Return the unpenalised fit on the selected and the unpenalised columns."""
        [solution], [penalties] = self.solutions, self.penalties
        columns = np.flatnonzero((solution.coef != 0) | (penalties == 0))
        if not len(columns) and not self.data.absorbed:
            raise InputError("No column was selected, so there is nothing to refit. Lower alpha.")
        estimator = LinearEstimator(self.estimator.constraints)
        return estimator.fit_data(self.data.select_columns(columns), self.taus)

    def collect_statistics(self) -> dict[str, Sequence[Any] | Array]:
        """Return the statistics to save. They include the path only if it has been computed."""
        has_path = all(lasso.has_path for lasso in self.lassos)
        skipped = () if has_path else ("path", "path_alphas", "column_scales")
        return {n: self.get_statistic(n) for n in self.statistic_names if n not in skipped}

    @property
    def residuals(self) -> Array:
        """The residuals, of shape (K, n)."""
        return np.array([solution.residuals for solution in self.solutions])

    @cached_property
    def objective(self) -> Array:
        """The weighted mean of the check loss, plus the penalty."""
        design, values = self.data.problem.design, []
        for lasso, (coef, _, residuals, _) in zip(self.lassos, self.solutions, strict=True):
            (active,) = coef.nonzero()
            loss = compute_mean_loss(design, residuals, lasso.tuner.tau)
            values.append(loss + lasso.alpha * lasso.tuner.penalties[active] @ np.abs(coef[active]))
        return np.array(values)

    @property
    def alpha(self) -> list[float]:
        """The given or selected alpha."""
        return [lasso.alpha for lasso in self.lassos]

    @property
    def penalties(self) -> list[Array]:
        """Each column's factor on ``alpha * abs(b)``."""
        return [lasso.tuner.penalties for lasso in self.lassos]

    @property
    def target_columns(self) -> list[Array]:
        """The indices of the columns that get intervals."""
        return [lasso.target_columns for lasso in self.lassos]

    @property
    def criterion(self) -> list[Array]:
        """Rows of alphas, criterion values and any standard errors; empty without a criterion."""
        criteria = (lasso.criterion or () for lasso in self.lassos)
        return [np.array([row for row in rows if row is not None]) for rows in criteria]

    @property
    def path_alphas(self) -> list[Array]:
        """The alphas of `path`."""
        return [lasso.path[0] for lasso in self.lassos]

    @property
    def path(self) -> list[Array]:
        """The coefficients, in a row for each alpha."""
        return [lasso.path[1] for lasso in self.lassos]

    @property
    def column_scales(self) -> list[Array]:
        """The standard deviation of each column."""
        return [lasso.tuner.scales.standard_deviations for lasso in self.lassos]
