"""A separate fit of any estimator for each group of ``by``."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from qrci import _parallel
from qrci._data.collinearity import compute_column_scales
from qrci._data.design_spec import DesignRows
from qrci._data.model_data import ModelData
from qrci._dependence.base import Dependence
from qrci._estimators.base import Estimation, Estimator, replace_weights
from qrci._estimators.constraints import ConflictingConstraintsError
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.grouped_estimate import GroupedEstimate, GroupMember
from qrci._estimators.linear import LinearEstimator
from qrci._solver.refit.grouped import GroupedProblem, GroupFits
from qrci._typing import Array
from qrci._validation import MAX_CELLS, MAX_COLUMNS, check_size, format_items
from qrci.errors import InferenceError, InputError, QrciError

# A column is involved in a collinearity if its term exceeds this share of the largest.
_MIN_INVOLVED_SHARE = 1e-6
_NO_ROWS = "it has no complete row of positive weight"
_UNCERTIFIED = "its fit could not be certified: look for fill values and nearly collinear columns"


@dataclass(frozen=True, eq=False)
class GroupedEstimator(Estimator):
    """Applies ``member`` to each group. A group that cannot be fitted never stops the others."""

    member: Estimator

    def fit_parameters(
        self,
        data: ModelData,
        taus: Array,
        *,
        weights: Array | None = None,
        start: ParameterEstimate | None = None,
    ) -> ParameterEstimate:
        """Return a `GroupedEstimate`. No group is warm-started."""
        return self.fit_data(replace_weights(data, weights), taus).estimate

    def predict_quantiles(self, estimate: ParameterEstimate, rows: DesignRows) -> Array:
        """Return each row's fitted quantiles from its own group's estimate."""
        assert isinstance(estimate, GroupedEstimate)
        return estimate.predict_rows(self.member, rows)

    def fit_data(self, data: ModelData, taus: Array, block_length: int | None = None) -> Estimation:
        """Fit all groups: in compiled batches for the plain linear program, else in a loop."""
        member = self.member
        is_plain = type(member) is LinearEstimator and member.constraints is None
        estimation_class = BatchEstimation if is_plain and not data.absorbed else GroupedEstimation
        return estimation_class(self, data, taus, block_length).evaluate_fit()


def map_groups[Value](function: Callable[[int], Value], sizes: Array) -> list[Value | QrciError]:
    """Return ``function`` of each group's index, or its error.

    If every group fails, the cause is an argument, and the largest group's error is raised.
    """
    job = partial(_capture_error, function)
    outcomes: list[Value | QrciError] = _parallel.run_tasks(
        job, range(len(sizes)), 1, None, "groups"
    )
    error = outcomes[sizes.argmax()]
    if isinstance(error, QrciError) and all(isinstance(x, QrciError) for x in outcomes):
        raise error
    return outcomes


def _capture_error[Value](function: Callable[[int], Value], index: int) -> Value | QrciError:
    try:
        return function(index)
    except ConflictingConstraintsError:
        raise
    except QrciError as error:
        return error.with_traceback(None)


class GroupedEstimation(Estimation):
    """An `Estimation` for each group. Statistics have the shape (K, G), and NaN without a fit."""

    estimator: GroupedEstimator
    statistic_names = ("nobs", "objective")

    @property
    def member_estimator(self) -> Estimator:
        """The estimator of each group."""
        return self.estimator.member

    @property
    def fitted_dependence(self) -> Dependence:
        """Any survey design. Otherwise there is none to report, since each group has its own."""
        return Dependence() if self.data.rows.survey is None else self.dependence

    @cached_property
    def grouping(self) -> GroupedProblem:
        """The rows of each group."""
        assert self.data.rows.keys is not None
        keys, codes = self.data.rows.keys
        p, group_count = len(self.data.names), len(keys.levels)
        if not self.estimator.member.is_penalized:
            check_size(p, MAX_COLUMNS, "columns")
        description = "coefficients (groups times taus times columns)"
        check_size(group_count * len(self.taus) * p, MAX_CELLS // 4, description)
        return GroupedProblem(self.data.problem, codes, group_count)

    def fit_group(self, index: int) -> Estimation:
        """Fit one group, without the columns that are collinear in its rows."""
        if not len(rows := self.grouping.get_rows(index)):
            raise InputError(_NO_ROWS)
        member, data = self.estimator.member, self.data.select_rows(rows).remove_keys()
        data = data if member.is_penalized else data.resolve_collinearity("drop")
        return member.fit_data(data, self.taus, self.block_length)

    @cached_property
    def _outcomes(self) -> list[Estimation | QrciError]:
        return map_groups(self.fit_group, self.grouping.sizes)

    def get_member(self, index: int) -> Estimation:
        """Return one group's estimation."""
        if isinstance(outcome := self._outcomes[index], QrciError):
            raise outcome
        return outcome

    def create_member[Value](self, member: Estimation, value: Value) -> GroupMember[Value]:
        """Return ``value`` with what maps the whole model's rows to those of ``member``."""
        pairs = zip(self.data.absorbed, member.data.absorbed, strict=True)
        level_codes = tuple(whole.levels.get_indexer(part.levels) for whole, part in pairs)
        return GroupMember(member.data.design_spec, level_codes, value)

    @cached_property
    def estimate(self) -> GroupedEstimate:
        """The estimates of all groups."""
        outcomes, names = self._outcomes, self.data.names
        coef = np.full((len(outcomes), len(self.taus), len(names)), np.nan)
        is_reported = np.zeros((len(outcomes), len(names)), dtype=bool)
        members: list[GroupMember[ParameterEstimate] | None] = [None] * len(outcomes)
        failures = {}
        for g, outcome in enumerate(outcomes):
            if isinstance(outcome, QrciError):
                failures[g] = str(outcome).rstrip(".")
                continue
            columns = outcome.data.design_spec.fitted_columns
            is_reported[g, columns[self._find_identified_columns(outcome.data)]] = True
            if not self._is_interpolated(is_reported[g], self.grouping.sizes[g]):
                coef[g] = 0
                coef[g][:, columns] = outcome.estimate.coef
                members[g] = self.create_member(outcome, outcome.estimate)
                if sentences := " ".join(outcome.describe_unidentified()):
                    failures[g] = sentences[0].lower() + sentences[1:-1]
        reasons = self._describe_missing(is_reported)
        reasons[list(failures)] = list(failures.values())
        return GroupedEstimate(
            names, self.taus, coef, is_reported=is_reported, reasons=reasons, members=members
        )

    def _find_identified_columns(self, data: ModelData) -> Array:
        """Return which of a group's columns are not involved in a collinearity."""
        is_identified = np.ones(len(data.names), dtype=bool)
        if data.aliases is not None and self.data.collinear != "drop":
            for coef, effects in data.aliases.combinations:
                terms = np.abs(coef) * compute_column_scales(data.X)
                largest = max(np.abs(part).max(initial=0) for part in (terms, *effects))
                is_identified &= terms <= _MIN_INVOLVED_SHARE * largest
        return is_identified

    def _is_interpolated(self, is_reported: Array, sizes: Array) -> Array:
        """Return which groups' estimates would only reveal their few rows, in a saved file too."""
        return np.asarray((sizes < is_reported.shape[-1]) & ~is_reported.any(axis=-1))

    def _describe_missing(self, is_reported: Array) -> Array:
        """Return why each group has coefficients that are not reported, or an empty string."""
        labels, sizes = self.data.labels, self.grouping.sizes
        reasons = np.full(len(sizes), "", dtype=object)
        is_incomplete = ~is_reported.all(axis=1)
        patterns, inverse = np.unique(is_reported[is_incomplete], axis=0, return_inverse=True)
        texts = [
            f"its rows leave {format_items(labels[~mask])} collinear or zero" for mask in patterns
        ]
        reasons[is_incomplete] = np.array(texts, dtype=object)[inverse.ravel()]
        is_small = is_incomplete & (sizes < len(labels))
        reasons[is_small] = f"it has too few rows for {len(labels):,} coefficients"
        reasons[sizes == 0] = _NO_ROWS
        return reasons

    def get_statistic(self, name: str) -> Sequence[Any] | Array:
        """Return a scalar statistic of each group."""
        if name == "nobs":
            assert self.data.rows.keys is not None
            codes, counts = self.data.rows.keys.codes, self.data.problem.counts
            return [np.bincount(codes, counts, len(self.grouping.sizes))] * len(self.taus)
        return self._gather_statistic(name)

    def _gather_statistic(self, name: str) -> Array:
        missing = np.full(len(self.taus), np.nan)
        return np.column_stack(
            [missing if isinstance(x, QrciError) else x.get_statistic(name) for x in self._outcomes]
        )

    def collect_statistics(self) -> dict[str, Sequence[Any] | Array]:
        """Return the statistics to save."""
        names = [*self.statistic_names, *["alpha"] * self.estimator.member.is_penalized]
        statistics = {}
        for name in names:
            # An estimator that solves equations has no objective.
            with suppress(InferenceError):
                statistics[name] = self.get_statistic(name)
        return statistics

    @property
    def fitted_values(self) -> Array:
        """The fitted quantiles, of shape (K, n)."""
        fitted = np.full((len(self.taus), len(self.data.y)), np.nan)
        for g, outcome in enumerate(self._outcomes):
            if not isinstance(outcome, QrciError):
                fitted[:, self.grouping.get_rows(g)] = outcome.fitted_values
        return fitted


class BatchEstimation(GroupedEstimation):
    """The plain linear program for all groups at once. One group is refitted on demand."""

    @cached_property
    def group_fits(self) -> GroupFits:
        """The kernel's output."""
        return self.grouping.fit_groups(self.taus)

    def get_member(self, index: int) -> Estimation:
        """Return one group's estimation."""
        return self.fit_group(index)

    @cached_property
    def estimate(self) -> GroupedEstimate:
        """The estimates of all groups."""
        fits = self.group_fits
        is_reported = fits.is_kept.copy()
        if self.data.collinear != "drop":
            null_rows, columns = fits.null_vectors.nonzero()
            is_reported[fits.null_groups[null_rows], columns] = False
        reasons = self._describe_missing(is_reported)
        is_large = self.grouping.sizes >= len(self.data.names)
        reasons[np.isnan(fits.loss).any(axis=1) & is_reported.any(axis=1) & is_large] = _UNCERTIFIED
        estimate = GroupedEstimate(
            self.data.names,
            self.taus,
            fits.coef,
            is_reported=is_reported,
            reasons=reasons,
            null_vectors=fits.null_vectors,
            null_groups=fits.null_groups,
        )
        if not (is_hidden := self._is_interpolated(is_reported, self.grouping.sizes)).any():
            return estimate
        is_kept = ~is_hidden[fits.null_groups]
        coef = np.where(is_hidden[:, None, None], np.nan, fits.coef)
        return replace(
            estimate,
            coef=coef,
            null_vectors=fits.null_vectors[is_kept],
            null_groups=fits.null_groups[is_kept],
        )

    def _gather_statistic(self, name: str) -> Array:
        assert name == "objective"
        return np.asarray(self.group_fits.loss.T)

    @property
    def fitted_values(self) -> Array:
        """The fitted quantiles, of shape (K, n), in the smallest groups too."""
        estimate = replace(self.estimate, coef=self.group_fits.coef)
        return estimate.compute_linear_predictor(self.data.training_rows).T
