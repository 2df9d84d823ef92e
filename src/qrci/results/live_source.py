"""`LiveSource`: the values behind a result that has its rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from qrci._data.design_spec import DesignSpec
from qrci._estimators.additive.estimator import AdditiveEstimation
from qrci._estimators.base import Estimation
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.grouped import GroupedEstimation
from qrci._io.schema import GroupTable, SavedFit
from qrci._typing import Array
from qrci._validation import check_alpha, check_taus, format_items, reject_foreign_keywords
from qrci.errors import NothingEstimableError, emit_warning
from qrci.inference import Inference, Method, restricted
from qrci.inference.bias import estimate_bias, has_unit_effects
from qrci.inference.interval_rules import AnyIntervalRule
from qrci.inference.posterior import require_posterior
from qrci.inference.prediction import fit_interval_rule
from qrci.inference.registry import resolve_method
from qrci.inference.runner import get_method_name, run_inference
from qrci.inference.saturation import SaturatedTaus, find_saturated_taus
from qrci.inference.scoring import HeldOutData
from qrci.inference.stored import StoredInference
from qrci.results import description
from qrci.results.estimates import InferenceResults, store_inference
from qrci.results.group_table import compute_group_table
from qrci.results.quantile_order import find_crossings
from qrci.results.source import FittedModel, MethodLike, ResultSource

SELECTION_CAUTION = (
    "These columns were chosen by a lasso on the same data, which the standard errors and p-values "
    "do not allow for: they overstate the evidence. For intervals that do, name terms as "
    "unpenalized=."
)


class LiveSource(ResultSource):
    """An `Estimation` and its default ``method``, with caches of what has been computed."""

    def __init__(
        self, model: FittedModel, estimation: Estimation, method: Method, *, is_single: bool
    ) -> None:
        super().__init__(estimation.estimator, estimation.taus, is_single=is_single)
        self._model, self._estimation, self.method = model, estimation, method
        estimator = estimation.member_estimator
        self.title, self.method_name = estimator.title, get_method_name(method)
        self.nobs = estimation.data.problem.nobs
        self.is_penalized, self.is_additive = estimator.is_penalized, estimator.is_additive
        self.constraint_labels = estimation.constraint_labels
        self._inferences: dict[str | None, InferenceResults[Any]] = {}
        # The latest inference that has a covariance, which is the one that is saved.
        self.latest_inference: InferenceResults[Any] | None = None
        self._bias: Array | None = None
        self._group_table: tuple[Method, GroupTable] | None = None
        # The sources for subsets of the taus share these two.
        self.members: dict[float, LiveSource] = {}
        self.interval_rules: dict[float, AnyIntervalRule] = {}

    @property
    def estimation(self) -> Estimation:
        """The fit with its rows."""
        return self._estimation

    @property
    def model(self) -> FittedModel:
        """The model that was fitted."""
        return self._model

    @property
    def estimate(self) -> ParameterEstimate:
        """The coefficients and effects."""
        return self.estimation.estimate

    @property
    def spec(self) -> DesignSpec:
        """The description of the columns."""
        return self.estimation.data.design_spec

    @property
    def labels(self) -> pd.Index:
        """The names of the coefficients."""
        return self.estimation.data.labels

    @property
    def _has_joint_fit(self) -> bool:
        """Whether one `Fit` holds all the coefficients, unlike for penalties or for groups."""
        return not (self.is_additive or self.is_penalized or self.estimation.data.rows.keys)

    @cached_property
    def saturated_taus(self) -> list[SaturatedTaus]:
        """The sets of taus that the data cannot distinguish."""
        return find_saturated_taus(self.estimation.fit) if self._has_joint_fit else []

    def has_statistic(self, name: str) -> bool:
        """Return whether the estimator defines a statistic."""
        return name in self.estimation.statistic_names

    def get_statistic(self, name: str) -> Sequence[Any] | Array:
        """Compute a statistic, or return it from the cache."""
        if name != "bias":
            return self.estimation.get_statistic(name)
        try:
            return self.get_bias()
        except NothingEstimableError as error:
            emit_warning(str(error))
            return np.full_like(self.estimate.coef, np.nan)

    def get_bias(self) -> Array:
        """Return the bias from unit effects, which is cached, or raise `NothingEstimableError`."""
        if self._bias is None:
            self._bias = self._estimate_bias()
        return self._bias

    def _estimate_bias(self) -> Array:
        """Return the bias from an inference that has estimated it, or else estimate it."""
        for inference in self._inferences.values():
            if isinstance(inference.raw, Inference) and inference.raw.bias is not None:
                return inference.raw.bias
        if not len(self.labels):
            return np.zeros_like(self.estimate.coef)
        relaxed, N, _ = restricted.relax_inequalities(self.estimation.fit)
        return np.asarray(estimate_bias(relaxed) @ N.T)

    def describe_data(self, inference: InferenceResults[Any] | None) -> dict[str, str]:
        """Return the facts about the rows, and about the units that ``inference`` resamples."""
        if isinstance(self.estimation, AdditiveEstimation):
            return description.describe_additive_data(self.estimation)
        data, raw = self.estimation.data, inference and inference.raw
        dependence = (
            raw.fit.dependence if isinstance(raw, Inference) else self.estimation.fitted_dependence
        )
        facts = description.describe_data(data, dependence)
        return facts | self.member_estimator.describe_data(data)

    def list_notes(self) -> Sequence[str]:
        """Return the notes on the design, the constraints, uniqueness and crossing."""
        estimation, data = self.estimation, self.estimation.data
        if not self._has_joint_fit and not isinstance(estimation, AdditiveEstimation):
            labels = self.constraint_labels
            return [f"Constraints: {format_items(labels)}."] if labels else []
        notes = estimation.describe_unidentified() + self.estimator.list_notes(self.estimate)
        notes += description.describe_design(data, estimation.fit)
        if isinstance(estimation, AdditiveEstimation):
            notes += description.describe_smooths(estimation)
        notes += [saturated.message for saturated in self.saturated_taus]
        notes += description.describe_restrictions(estimation.fit)
        if self.has_statistic("is_unique"):
            is_unique = np.array(self.get_statistic("is_unique"))
            notes += description.describe_uniqueness(data, self.taus, is_unique)
        if len(self.taus) > 1:
            tolerance = self.estimate.compute_rounding_error(data.training_rows)
            crossings = find_crossings(estimation.fitted_values.T, self.taus, tolerance)
            if count := np.count_nonzero(crossings.any(axis=1)):
                notes.append(f"The fitted quantiles cross in {count:,} of {len(data.y):,} rows.")
        return notes

    def resolve_method(self, se: MethodLike, options: dict[str, Any]) -> Method:
        """Return the method that ``se`` names, or else the default, with ``options`` set."""
        reject_foreign_keywords(options)
        if self.is_additive:
            return require_posterior(se, options)
        return resolve_method(self.method if se is None else se, **options)

    def compute_inference(self, method: Method) -> InferenceResults[Any]:
        """Run a method, without caching its result or emitting its warnings."""
        if self.is_additive:
            return self.posterior
        estimation = self.estimation
        inference = run_inference(method, estimation.fit)
        if estimation.data.selected_columns is not None:
            inference = replace(inference, cautions=(*inference.cautions, SELECTION_CAUTION))
        columns = estimation.inference_columns
        return InferenceResults(inference, method, self.labels, self.tau_labels, *columns)

    def find_cached_inference(self, method: Method) -> InferenceResults[Any] | None:
        """Return any inference that was computed by this instance of a method."""
        return next((x for x in self._inferences.values() if x.method is method), None)

    def get_inference(self, se: MethodLike, options: dict[str, Any]) -> InferenceResults[Any]:
        """Return an inference, and emit its warnings if it had to be computed."""
        key = se if isinstance(se, str) else None
        is_cacheable = not options and isinstance(se, str | None)
        if not is_cacheable or (inference := self._inferences.get(key)) is None:
            inference = self.compute_inference(self.resolve_method(se, options))
            for message in inference.warnings:
                emit_warning(message)
            if is_cacheable:
                self._inferences[key] = inference
        if isinstance(inference.raw, Inference) and inference.raw.root is not None:
            self.latest_inference = inference
        return inference

    def _split_taus(self) -> list[LiveSource]:
        """Return the sources on which inference runs: for a lasso, one for each tau."""
        if self.is_single or not self.estimator.is_penalized:
            return [self]
        return [self.select_taus([k], is_single=True) for k in range(len(self.taus))]

    def list_inferences(
        self, se: MethodLike, options: dict[str, Any]
    ) -> list[InferenceResults[Any]]:
        """Return inferences for consecutive taus, which cover all of them."""
        return [source.get_inference(se, options) for source in self._split_taus()]

    def get_group_table(
        self, se: MethodLike, alpha: float | None, options: dict[str, Any]
    ) -> GroupTable:
        """Compute the coefficient table of all groups, or return the last one again."""
        alpha = check_alpha(0.05 if alpha is None else alpha)
        method = self.resolve_method(se, options)
        cached = self._group_table
        if cached is None or (cached[0], cached[1].alpha) != (method, alpha):
            assert isinstance(self.estimation, GroupedEstimation)
            self._group_table = cached = method, compute_group_table(self.estimation, method, alpha)
        return cached[1]

    def get_interval_rule(self, alpha: float, calibration: HeldOutData | None) -> AnyIntervalRule:
        """Fit the rule for prediction intervals, and keep it for ``save``."""
        taus = np.array(check_taus([alpha / 2, 1 - alpha / 2]))
        if calibration is None:
            nobs = self.nobs
            if self.spec.keys is not None:
                has_fit = ~np.isnan(self.estimate.coef).any(axis=(1, 2))
                nobs = int(self.get_statistic("nobs")[0][has_fit].min(initial=nobs))
            if (nobs + 1) * taus[0] < 1:
                emit_warning(
                    f"Of {nobs} rows, less than one is expected beyond the {taus[0]:g} quantile, "
                    "so the bounds assume a normal shape for the tails. Use a larger alpha."
                )
            if self.estimation.data.selected_columns is not None:
                emit_warning(
                    "The columns were chosen on these same rows, so the intervals may be too short."
                )
        self.interval_rules[alpha] = fit_interval_rule(self.estimation, taus, calibration)
        return self.interval_rules[alpha]

    def select_taus(self, indices: list[int], *, is_single: bool) -> LiveSource:
        """Return the source for the taus with the given indices. That of one tau is cached."""
        tau = float(self.taus[indices[0]])
        if is_single and tau in self.members:
            return self.members[tau]
        estimation = self.estimation.select_taus(indices)
        source = LiveSource(self.model, estimation, self.method, is_single=is_single)
        source.interval_rules = self.interval_rules
        if is_single:
            self.members[tau] = source
        else:
            source.members = self.members
        return source

    def select_group(self, index: int) -> LiveSource:
        """Return the source for one group."""
        assert isinstance(self.estimation, GroupedEstimation)
        member = self.estimation.get_member(index)
        model = self.model.with_data(member.data)
        return LiveSource(model, member, self.method, is_single=self.is_single)

    def export_fit(self) -> SavedFit:
        """Return the estimate and its statistics, with the last inference and interval rules."""
        statistics = {**self.estimate.statistics, **self.estimation.collect_statistics()}
        # Estimating the bias takes refits, so it is saved only if it is zero or known.
        if self._has_joint_fit:
            raws = (inference.raw for inference in self._inferences.values())
            is_known = any(isinstance(raw, Inference) and raw.bias is not None for raw in raws)
            if is_known or self._bias is not None or not has_unit_effects(self.estimation.fit):
                statistics["bias"] = self.get_statistic("bias")
        sources = self._split_taus()
        latest = [x.latest_inference for x in sources if x.latest_inference is not None]
        has_inference = len(latest) == len(sources) and len({x.name for x in latest}) == 1
        stored = list(map(store_inference, latest)) if has_inference else None
        estimator = self.member_estimator
        is_plain = estimator.is_linear and estimator.family == "plain"
        return SavedFit(
            spec=self.spec,
            estimate=replace(self.estimate, statistics=statistics),
            is_single=self.is_single,
            is_penalized=self.is_penalized,
            is_additive=self.is_additive,
            nobs=self.nobs,
            title=self.title,
            estimator_name=None if is_plain else type(estimator).__name__,
            facts=self.describe_data(latest[0] if has_inference else None),
            notes=self.list_notes(),
            constraint_labels=self.constraint_labels,
            saturated_taus=[
                (self.taus[x.indices].tolist(), x.message) for x in self.saturated_taus
            ],
            inference=StoredInference.concatenate_taus(stored) if stored else None,
            group_table=self._group_table and self._group_table[1],
            interval_rules=self.interval_rules,
        )
