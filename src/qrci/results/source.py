"""`ResultSource`: where a result gets its values, and the source for a loaded file."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from qrci._data.design_spec import DesignSpec
from qrci._data.model_data import ModelData
from qrci._estimators.base import Estimation, Estimator
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.grouped import GroupedEstimator
from qrci._estimators.grouped_estimate import GroupedEstimate
from qrci._io.schema import GroupTable, SavedFit
from qrci._typing import Array
from qrci.errors import DataRequiredError
from qrci.inference import Method
from qrci.inference.interval_rules import AnyIntervalRule, IntervalRule
from qrci.inference.pooling import PooledInference
from qrci.inference.posterior import Posterior, require_posterior
from qrci.inference.prediction import calibrate_rule
from qrci.inference.saturation import SaturatedTaus
from qrci.inference.scoring import HeldOutData
from qrci.results.estimates import InferenceResults, label_posterior
from qrci.results.labels import contains_tau, find_tau

# The name of an inference method, an instance of one, or None for the result's default.
type MethodLike = str | Method | None

_ROWS_REQUIRED = (
    "{} requires the fitted rows, which a saved file does not contain. Fit the model again, or "
    "compute it before save()."
)
_POOLED_ROWS_REQUIRED = (
    "{} requires the fitted rows, which a pooled result does not contain. Use the result of each "
    "imputation, or pass se and its options to pool_imputations."
)


class FittedModel(Protocol):
    """What a result knows of its model, which is a `qrci.Model`."""

    model_data: ModelData
    endog: Array
    exog: Array
    endog_names: str
    exog_names: list[Any]
    dropped: list[Any]
    weights: Array | None
    freq_weights: Array | None
    formula: str | None

    def with_data(self, data: ModelData) -> Self:
        """Return a model of the same class on other data."""


class ResultSource(ABC):
    """The values behind a result: from a fit with its rows, or from a saved file.

    Results contain only labelling, so a loaded one has every method that its source can serve.
    ``is_single`` says whether tau was given as a number.
    """

    def __init__(self, estimator: Estimator, taus: Array, *, is_single: bool) -> None:
        self.estimator, self.taus, self.is_single = estimator, taus, is_single
        # The labels of the tau axis, or None if it is squeezed.
        self.tau_labels = None if is_single else taus

    @property
    @abstractmethod
    def estimation(self) -> Estimation:
        """The fit with its rows."""

    @property
    @abstractmethod
    def model(self) -> FittedModel:
        """The model that was fitted."""

    @property
    @abstractmethod
    def estimate(self) -> ParameterEstimate:
        """The coefficients and effects."""

    @property
    @abstractmethod
    def spec(self) -> DesignSpec:
        """The description of the columns."""

    @property
    @abstractmethod
    def labels(self) -> pd.Index:
        """The names of the coefficients."""

    @property
    @abstractmethod
    def saturated_taus(self) -> list[SaturatedTaus]:
        """The sets of taus that the data cannot distinguish."""

    nobs: int
    is_penalized: bool
    is_additive: bool
    title: str
    method_name: str | None
    constraint_labels: Sequence[str]
    # Whether the coefficients are those of a live fit less their bias.
    is_corrected = False

    @property
    def family(self) -> str:
        """The kind of fit, which selects the result's class."""
        if self.is_additive or self.is_penalized:
            return "additive" if self.is_additive else "lasso"
        return self.member_estimator.family

    @property
    def member_estimator(self) -> Estimator:
        """The estimator or, for groups, that of each group."""
        estimator = self.estimator
        return estimator.member if isinstance(estimator, GroupedEstimator) else estimator

    @cached_property
    def posterior(self) -> InferenceResults[Any]:
        """An additive model's inference, which needs no rows."""
        return label_posterior(self.estimate, self.nobs, self.labels, self.tau_labels)

    @abstractmethod
    def has_statistic(self, name: str) -> bool:
        """Return whether `get_statistic` can return it."""

    @abstractmethod
    def get_statistic(self, name: str) -> Sequence[Any] | Array:
        """Return a statistic's value at each tau."""

    @abstractmethod
    def describe_data(self, inference: InferenceResults[Any] | None) -> dict[str, str]:
        """Return the facts about the rows, and about the units that ``inference`` resamples."""

    @abstractmethod
    def list_notes(self) -> Sequence[str]:
        """Return a summary's notes that do not depend on the method."""

    @abstractmethod
    def get_inference(self, se: MethodLike, options: dict[str, Any]) -> InferenceResults[Any]:
        """Return the inference by a method, which is cached if it has no options."""

    def list_inferences(
        self, se: MethodLike, options: dict[str, Any]
    ) -> list[InferenceResults[Any]]:
        """Return inferences for consecutive taus, which cover all of them."""
        return [self.get_inference(se, options)]

    @abstractmethod
    def get_group_table(
        self, se: MethodLike, alpha: float | None, options: dict[str, Any]
    ) -> GroupTable:
        """Return the coefficient table of all groups."""

    @abstractmethod
    def get_interval_rule(self, alpha: float, calibration: HeldOutData | None) -> AnyIntervalRule:
        """Return the rule for prediction intervals of level ``1 - alpha``."""

    @abstractmethod
    def select_taus(self, indices: list[int], *, is_single: bool) -> ResultSource:
        """Return the source for the taus with the given indices."""

    @abstractmethod
    def select_group(self, index: int) -> ResultSource:
        """Return the source for one group."""

    @abstractmethod
    def export_fit(self) -> SavedFit:
        """Return what ``save`` writes."""


class SavedSource(ResultSource):
    """The content of a saved file. Whatever requires the rows raises `DataRequiredError`."""

    def __init__(self, saved: SavedFit, estimator: Estimator) -> None:
        super().__init__(estimator, saved.estimate.taus, is_single=saved.is_single)
        self.saved = saved
        self.nobs, self.title = saved.nobs, saved.title
        self.constraint_labels, self.is_penalized = saved.constraint_labels, saved.is_penalized
        table, inference = saved.group_table, saved.inference
        self.method_name = table.method_name if table else inference.name if inference else None
        self.is_additive = saved.is_additive
        is_pooled = isinstance(inference, PooledInference)
        self._rows_required = _POOLED_ROWS_REQUIRED if is_pooled else _ROWS_REQUIRED
        self._origin = "a pooled result" if is_pooled else "a saved file"
        if self.is_additive and saved.spec.keys is None:
            self.method_name = Posterior.name

    @property
    def estimation(self) -> Estimation:
        """Not available."""
        raise DataRequiredError(
            f"This operation requires the fitted rows, which {self._origin} does not contain. "
            "Fit the model again or, for a prediction, pass new data."
        )

    @property
    def model(self) -> FittedModel:
        """Not available."""
        raise DataRequiredError(f"model requires the fitted rows, which {self._origin} omits.")

    @property
    def estimate(self) -> ParameterEstimate:
        """The coefficients and effects."""
        return self.saved.estimate

    @property
    def spec(self) -> DesignSpec:
        """The description of the columns."""
        return self.saved.spec

    @cached_property
    def labels(self) -> pd.Index:
        """The names of the coefficients."""
        return pd.Index(self.spec.names)

    @property
    def saturated_taus(self) -> list[SaturatedTaus]:
        """The saved sets, of which at least two taus are among this source's."""
        sets = (
            ([find_tau(self.taus, tau) for tau in taus if contains_tau(self.taus, tau)], message)
            for taus, message in self.saved.saturated_taus
        )
        return [
            SaturatedTaus(np.array(indices), text) for indices, text in sets if len(indices) > 1
        ]

    def has_statistic(self, name: str) -> bool:
        """Return whether the file contains a statistic."""
        return name in self.estimate.statistics

    def get_statistic(self, name: str) -> Sequence[Any] | Array:
        """Return a saved statistic."""
        if not self.has_statistic(name):
            raise DataRequiredError(self._rows_required.format(name))
        return self.estimate.statistics[name]

    def describe_data(self, inference: InferenceResults[Any] | None) -> dict[str, str]:
        """Return the saved facts."""
        return self.saved.facts

    def list_notes(self) -> Sequence[str]:
        """Return the saved notes."""
        return self.saved.notes

    def _check_method(self, se: MethodLike, options: dict[str, Any]) -> None:
        if self.method_name is None:
            raise DataRequiredError(
                "The saved file contains no standard errors. Before save(), call summary_frame() "
                "with a method that has a covariance, which the rank methods do not."
            )
        if options or se not in (None, self.method_name):
            requested = ", ".join(f"{key}={x!r}" for key, x in ({"se": se} | options).items())
            message = self._rows_required.format(f"Inference with {requested}")
            raise DataRequiredError(f"{message} The result contains se={self.method_name!r}.")

    def get_inference(self, se: MethodLike, options: dict[str, Any]) -> InferenceResults[Any]:
        """Return the saved inference."""
        if self.is_additive:
            require_posterior(se, options)
            return self.posterior
        self._check_method(se, options)
        stored = self.saved.inference
        assert stored is not None
        is_reported = np.ones(len(stored.columns), dtype=bool)
        return InferenceResults(
            stored, None, self.labels, self.tau_labels, stored.columns, is_reported
        )

    def get_group_table(
        self, se: MethodLike, alpha: float | None, options: dict[str, Any]
    ) -> GroupTable:
        """Return the saved table, which has one level."""
        self._check_method(se, options)
        table = self.saved.group_table
        assert table is not None
        if alpha not in (None, table.alpha):
            message = self._rows_required.format(f"A table for alpha={alpha:g}")
            raise DataRequiredError(f"{message} The file contains alpha={table.alpha:g}.")
        return table

    def get_interval_rule(self, alpha: float, calibration: HeldOutData | None) -> AnyIntervalRule:
        """Return the saved rule, or calibrate saved quantiles on new rows."""
        rule, taus = self.saved.interval_rules.get(alpha), (alpha / 2, 1 - alpha / 2)
        if calibration is None and rule is not None:
            return rule
        if calibration is not None and self.spec.keys is None:
            tails = rule.tails if isinstance(rule, IntervalRule) and rule.median is None else None
            if tails is None and all(contains_tau(self.taus, tau) for tau in taus):
                tails = self.estimate.select_taus([find_tau(self.taus, tau) for tau in taus])
                tails = replace(tails, statistics={})
            if tails is not None:
                rule = calibrate_rule(self.estimator, tails, calibration)
                self.saved = replace(
                    self.saved, interval_rules={**self.saved.interval_rules, alpha: rule}
                )
                return rule
        suffix = "" if calibration is None else " and calibration"
        request = f"prediction_interval with alpha={alpha:g}{suffix}"
        raise DataRequiredError(self._rows_required.format(request))

    def select_taus(self, indices: list[int], *, is_single: bool) -> ResultSource:
        """Return the saved values at the taus with the given indices."""
        saved = replace(
            self.saved,
            estimate=self.estimate.select_taus(indices),
            inference=self.saved.inference and self.saved.inference.select_taus(indices),
            is_single=is_single,
        )
        return SavedSource(saved, self.estimator)

    def select_group(self, index: int) -> ResultSource:
        """Return one group's coefficients. Its standard errors are only in the groups' table."""
        estimator, estimate = self.estimator, self.estimate
        assert isinstance(estimate, GroupedEstimate)
        assert isinstance(estimator, GroupedEstimator)
        spec, member = estimate.select_group(self.spec, index)
        statistics = {name: np.asarray(x)[:, index] for name, x in estimate.statistics.items()}
        nobs = int(statistics.pop("nobs")[0]) if "nobs" in statistics else 0
        saved = replace(
            self.saved,
            spec=spec,
            estimate=replace(member, statistics={**member.statistics, **statistics}),
            nobs=nobs,
            facts={"Response": spec.encoder.response}
            | ({"Observations": f"{nobs:,}"} if nobs else {}),
            group_table=None,
            interval_rules={},
        )
        return SavedSource(saved, estimator.member)

    def export_fit(self) -> SavedFit:
        """Return the file's content."""
        return self.saved
