"""The `Estimator` interface, and `Estimation`: an estimator applied to data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from qrci._data.design_spec import DesignRows
from qrci._data.model_data import ModelData
from qrci._dependence.base import Dependence
from qrci._dependence.serial import build_dependence
from qrci._dependence.survey import build_survey_dependence
from qrci._estimators.constraints import NamedConstraints
from qrci._estimators.estimate import ParameterEstimate, Unidentified
from qrci._estimators.fit import MIN_AFFECTED_SHARE, Fit, whiten_directions
from qrci._solver import Problem, SingularDesignError, check_loss
from qrci._typing import Array
from qrci._validation import check_count, format_items, format_taus
from qrci.errors import InferenceError, InputError, QrciError, SolverError


class Estimator(ABC):
    """Base class of estimators. A subclass implements `fit_parameters`.

    It then has the default bootstrap, ``by``, summaries, plots and saving. An estimator must be
    picklable, and must not store anything that it learns from data.

    Attributes
    ----------
    title : str
        The title of a summary.
    supports_absorb : bool, default False
        Whether it fits absorbed effects. If not, a formula's factors always get dummies.
    """

    title: ClassVar[str] = "Quantile regression"
    supports_absorb: ClassVar[bool] = False
    # The lasso accepts collinear columns, and has result classes of its own.
    is_penalized: ClassVar[bool] = False
    # The additive model has its own terms in a formula, inference method and result classes.
    is_additive: ClassVar[bool] = False
    # It selects the result's class, in `qrci.results.grouped.RESULT_CLASSES`.
    family: ClassVar[str] = "plain"
    # If so, the fitted quantiles are of a latent response, and cannot be scored against y.
    is_censored: ClassVar[bool] = False
    constraints: NamedConstraints | None = None

    @abstractmethod
    def fit_parameters(
        self,
        data: ModelData,
        taus: Array,
        *,
        weights: Array | None = None,
        start: ParameterEstimate | None = None,
    ) -> ParameterEstimate:
        """Estimate a coefficient for each column of ``data.X`` at each of ``taus``.

        Parameters
        ----------
        data : ModelData
        taus : ndarray of shape (K,)
        weights : ndarray of shape (n,), optional
            Weights, zero or more, that replace ``data.loss_weights``. The bootstrap passes them.
        start : ParameterEstimate, optional
            The estimate under the original weights, for a warm start.

        Returns
        -------
        ParameterEstimate

        Raises
        ------
        qrci.errors.QrciError
            If there is no estimate. A bootstrap replicate or a group is then reported as failed.
        """

    def predict_quantiles(self, estimate: ParameterEstimate, rows: DesignRows) -> Array:
        """Return the fitted quantiles, of shape (m, K); by default, the linear predictor."""
        return estimate.compute_linear_predictor(rows)

    @property
    def is_linear(self) -> bool:
        """Whether the fitted quantile is the linear predictor."""
        return type(self).predict_quantiles is Estimator.predict_quantiles

    def create_refitter(
        self, data: ModelData, estimate: ParameterEstimate
    ) -> Callable[[Array], Array]:
        """Return the function that computes a block of bootstrap replicates.

        It maps weights of shape (B, n) to coefficients of shape (B, K, p), with NaN for a failed
        replicate, and infinity at a tau that a replicate does not identify. The default calls
        `fit_parameters` B times; override it for a compiled path.
        """
        return partial(_refit_replicates, self, data, estimate)

    def compute_scores(self, data: ModelData, estimate: ParameterEstimate) -> Array | None:
        """Return the (K, n) scores psi for which ``sum(w * psi * x)`` is the estimating equation.

        They determine the degrees of freedom, and a block length in time. None, the default, means
        ``tau - 1{y < fitted}``.
        """
        return None

    def find_unidentified(
        self, data: ModelData, estimate: ParameterEstimate
    ) -> Sequence[Unidentified]:
        """Return the taus or coefficients that the data do not determine; by default, none."""
        return ()

    def describe_data(self, data: ModelData) -> dict[str, str]:
        """Return further facts about the rows, for the header of a summary."""
        return {}

    def list_notes(self, estimate: ParameterEstimate) -> list[str]:
        """Return further notes on the estimate, for the foot of a summary."""
        return []

    def fit_data(self, data: ModelData, taus: Array, block_length: int | None = None) -> Estimation:
        """Fit ``data``, and return the estimate with what inference needs. Models call this."""
        return Estimation(self, data.require_full_rank(), taus, block_length).evaluate_fit()


def _refit_replicates(
    estimator: Estimator, data: ModelData, estimate: ParameterEstimate, weights: Array
) -> Array:
    coef = np.full((len(weights), *estimate.coef.shape), np.nan)
    for b, row_weights in enumerate(weights):
        with suppress(QrciError, SingularDesignError, np.linalg.LinAlgError):
            refit = estimator.fit_parameters(
                data, estimate.taus, weights=row_weights, start=estimate
            )
            coef[b] = refit.coef
    return coef


def _refit_counts(refit: Callable[[Array], Array], weights: Array, counts: Array) -> Array:
    return refit(counts * weights)


def replace_weights(data: ModelData, weights: Array | None) -> ModelData:
    """Return the rows of positive weight, with ``weights`` as their only weights."""
    if weights is None:
        return data
    weights = np.array(weights, dtype=float)
    data = replace(data, problem=replace(data.problem, weights=weights, counts=None))
    return data if weights.all() else data.select_rows(weights > 0)


def compute_r1(mean_loss: float, y: Array, tau: float, weights: Array | None) -> float:
    """Return one minus ``mean_loss`` over the mean check loss about the tau-quantile of y."""
    quantile = np.quantile(y, tau, weights=weights, method="inverted_cdf")
    null_loss = np.average(check_loss(y - quantile, tau), weights=weights)
    return float(1 - mean_loss / null_loss) if null_loss else np.nan


class Estimation:
    """An estimator applied to data: the estimate, and whatever else requires the rows.

    This class serves any `Estimator`. Subclasses reuse their solver's state. Each name in
    ``statistic_names`` is an attribute with a value for each tau, which is computed on demand and
    stored in a saved file.
    """

    statistic_names: ClassVar[tuple[str, ...]] = (
        "objective",
        "prsquared",
        "rank",
        "constant_coef",
        "implicit_factor_count",
    )

    def __init__(
        self, estimator: Estimator, data: ModelData, taus: Array, block_length: int | None = None
    ) -> None:
        self.estimator, self.data, self.taus = estimator, data, taus
        self.block_length = block_length
        if block_length is not None:
            check_count(block_length, "block_length", maximum=2**31)
            if data.rows.times is None:
                raise InputError("block_length is for a model that has time=.")

    def evaluate_fit(self) -> Self:
        """Compute the estimate now, so that ``fit`` raises any error, and return the object."""
        _ = self.dependence, self.estimate
        return self

    @cached_property
    def dependence(self) -> Dependence:
        """The dependence that the model's arguments declare."""
        rows, problem = self.data.rows, self.data.nonsingular_problem
        if rows.survey is not None:
            return build_survey_dependence(rows.survey)
        return build_dependence(problem, rows.clusters, rows.times, self.block_length)

    @cached_property
    def estimate(self) -> ParameterEstimate:
        """The estimate at ``taus``."""
        estimate = self.estimator.fit_parameters(self.data, self.taus)
        name, shape = type(self.estimator).__name__, (len(self.taus), len(self.data.names))
        if not isinstance(estimate, ParameterEstimate) or np.shape(estimate.coef) != shape:
            raise TypeError(
                f"{name}.fit_parameters must return a ParameterEstimate whose coef has the shape "
                f"(taus, columns) = {shape}."
            )
        estimate = replace(estimate, taus=self.taus, coef=np.asarray(estimate.coef, dtype=float))
        if len(nonfinite := np.flatnonzero(~np.isfinite(estimate.coef).all(axis=1))):
            unidentified = self.estimator.find_unidentified(self.data, estimate)
            if not {x.k for x in unidentified if x.directions is None}.issuperset(nonfinite):
                raise SolverError(
                    f"{name}.fit_parameters returned a coefficient that is not finite."
                )
        return estimate

    @cached_property
    def unidentified(self) -> Sequence[Unidentified]:
        """The taus or coefficients that the data do not determine."""
        return self.estimator.find_unidentified(self.data, self.estimate)

    def describe_unidentified(self) -> list[str]:
        """Return a sentence for each reason in `unidentified`, with its taus and columns."""
        taus_by_message = dict[tuple[str, str], list[str]]()
        for k, reason, directions in self.unidentified:
            terms = ""
            if directions is not None and not (mask := self._find_columns(directions)).all():
                terms = f", for {format_items(self.data.labels[mask])}"
            taus_by_message.setdefault((terms, reason), []).append(f"{self.taus[k]:g}")
        return [
            f"At tau = {format_taus(taus)}{terms}, {reason}."
            for (terms, reason), taus in taus_by_message.items()
        ]

    def _find_columns(self, directions: Array) -> Array:
        """Return a mask of the coefficients that a change along ``directions`` affects."""
        design = self.data.problem.design
        shares = np.square(design.axes @ whiten_directions(design, directions)).sum(axis=1)
        return np.asarray(shares > MIN_AFFECTED_SHARE)

    @cached_property
    def fit(self) -> Fit:
        """The input of an inference method."""
        problem = self.data.problem
        refit = self.estimator.create_refitter(self.data, self.estimate)
        if problem.weights is not None:
            refit = partial(_refit_counts, refit, problem.weights)
        return Fit.from_estimate(
            problem,
            self.taus,
            self.estimate.coef,
            self.residuals,
            self.dependence,
            refit,
            scores=self.estimator.compute_scores(self.data, self.estimate),
            unidentified=self.unidentified,
        )

    @property
    def member_estimator(self) -> Estimator:
        """The estimator or, for groups, that of each group."""
        return self.estimator

    @property
    def fitted_dependence(self) -> Dependence:
        """The dependence with its estimated block length, as a summary reports it."""
        return self.fit.dependence

    @property
    def constraint_labels(self) -> list[str]:
        """Each constraint as text."""
        named = self.member_estimator.constraints
        return [] if named is None else named.select_labels(self.data.names)

    @property
    def inference_columns(self) -> tuple[Array, Array]:
        """The indices of the columns of ``fit`` among the model's, and a mask of those reported."""
        p = len(self.data.names)
        return np.arange(p), np.ones(p, dtype=bool)

    def select_taus(self, indices: Sequence[int]) -> Self:
        """Return the estimation at the taus with the given indices, without refitting."""
        subset = type(self)(self.estimator, self.data, self.taus[indices], self.block_length)
        subset.copy_state(self, indices)
        return subset

    def copy_state(self, source: Self, indices: Sequence[int]) -> None:
        """Take the fit of ``source`` at the taus with the given indices."""
        self.estimate = source.estimate.select_taus(indices)
        self.fit = source.fit.select_taus(indices)

    def refit_taus(self, taus: Array) -> Estimation:
        """Return the same estimator's fit at other taus."""
        return self.estimator.fit_data(self.data, taus, self.block_length)

    def compute_refit_residuals(self, counts: Array) -> Array:
        """Return the residuals of all rows, of shape (K, n), after a refit with other counts."""
        data = self.data
        weights = counts if data.problem.weights is None else counts * data.problem.weights
        refit = self.estimator.fit_parameters(data, self.taus, weights=weights, start=self.estimate)
        return np.asarray(data.y - self.estimator.predict_quantiles(refit, data.training_rows).T)

    def get_statistic(self, name: str) -> Sequence[Any] | Array:
        """Return a statistic's value at each tau."""
        if name not in self.statistic_names:
            raise InferenceError(f"{name} is not defined for {type(self.estimator).__name__}.")
        values: Sequence[Any] = getattr(self, name)
        return values

    def collect_statistics(self) -> dict[str, Sequence[Any] | Array]:
        """Return the statistics to save."""
        return {name: self.get_statistic(name) for name in self.statistic_names}

    @property
    def fitted_values(self) -> Array:
        """The fitted quantiles, of shape (K, n)."""
        return self.estimator.predict_quantiles(self.estimate, self.data.training_rows).T

    @property
    def residuals(self) -> Array:
        """The unweighted residuals, of shape (K, n)."""
        return np.asarray(self.data.y - self.fitted_values)

    @cached_property
    def objective(self) -> Array:
        """The weighted sum of the check loss."""
        weigh = self.data.row_problem.design.apply_weights
        losses = map(check_loss, self.residuals, self.taus, strict=True)
        return np.array([weigh(loss).sum() for loss in losses])

    @cached_property
    def prsquared(self) -> list[float]:
        """Koenker and Machado's R1."""
        problem: Problem = self.data.row_problem
        weights = problem.design.loss_weights if problem.design.is_weighted else None
        pairs = zip(self.objective / problem.design.total_weight, self.taus, strict=True)
        return [compute_r1(mean_loss, problem.y, tau, weights) for mean_loss, tau in pairs]

    @property
    def rank(self) -> list[int]:
        """The number of free coefficients and effects."""
        return [self.data.problem.design.rank] * len(self.taus)

    @property
    def implicit_factor_count(self) -> list[int]:
        """The number of the formula's terms that were absorbed for their size."""
        return [self.data.implicit_factor_count] * len(self.taus)

    @property
    def constant_coef(self) -> list[Array]:
        """`ModelData.constant_coef`, which is the same at each tau."""
        return [self.data.constant_coef] * len(self.taus)
