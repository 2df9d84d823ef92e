"""`CorrectedSource`: the values behind the result of ``correct_bias``."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrci._estimators.base import Estimation
from qrci._estimators.estimate import ParameterEstimate
from qrci._typing import Array
from qrci.errors import DataRequiredError, InferenceError
from qrci.inference import Method
from qrci.inference.correction import find_correctable_slopes, refit_effects
from qrci.inference.interval_rules import AnyIntervalRule
from qrci.inference.panel_inference import PanelInference
from qrci.inference.runner import get_method_name
from qrci.inference.scoring import HeldOutData
from qrci.results.estimates import InferenceResults
from qrci.results.live_source import LiveSource
from qrci.results.source import ResultSource

_CORRECTION_NOTE = (
    "The slopes are corrected for the bias that unit effects cause, and the effects are refitted "
    "to them. The standard errors allow for the error of the correction."
)


def correct_source(source: ResultSource) -> CorrectedSource:
    """Return a live fit's source less its bias. See `Results.correct_bias`."""
    if not isinstance(source, LiveSource):
        raise DataRequiredError(
            "correct_bias requires the fitted rows, which a loaded or pooled result does not "
            "contain. Call it before save() or pool_imputations()."
        )
    if source.is_corrected:
        raise InferenceError("This result is corrected already: it came from correct_bias().")
    if not (fit := source.estimation.fit).is_linear_program:
        raise InferenceError(
            f"correct_bias requires the result of a QuantReg; got {source.title.lower()}."
        )
    slopes = find_correctable_slopes(fit)
    _require_default_method(source.method)
    coef = fit.coef - source.get_bias()
    return CorrectedSource(source, refit_effects(fit, source.estimate.names, slopes, coef))


def _require_default_method(method: Method) -> None:
    if not getattr(method, "allows_for_bias", False):
        raise InferenceError(
            f"se={get_method_name(method)!r} ignores the error of correct_bias(). Use the default, "
            "se='boot'."
        )
    if getattr(method, "interval", None) == "percentile":
        raise InferenceError(
            "interval='percentile' ignores the error of correct_bias(). Use interval='normal'."
        )


class CorrectedSource(LiveSource):
    """A corrected ``estimate``, with the rows and the linear program of the ``uncorrected`` fit."""

    is_corrected = True

    def __init__(self, uncorrected: LiveSource, estimate: ParameterEstimate) -> None:
        original = uncorrected.estimation
        estimation = Estimation(
            original.estimator, original.data, original.taus, original.block_length
        )
        estimation.estimate, estimation.fit = estimate, original.fit
        super().__init__(
            uncorrected.model, estimation, uncorrected.method, is_single=uncorrected.is_single
        )
        self.title = f"Bias-corrected {self.title.lower()}"
        self.interval_rules = uncorrected.interval_rules
        self._uncorrected = uncorrected
        self._bias: Array | None = np.zeros_like(estimate.coef)

    def list_notes(self) -> Sequence[str]:
        """Return the note on the correction, and those of any fit."""
        return [_CORRECTION_NOTE, *super().list_notes()]

    def compute_inference(self, method: Method) -> InferenceResults[Any]:
        """Run a method on the uncorrected fit, and return its inference for this estimate."""
        _require_default_method(method)
        source = self._uncorrected
        result = source.find_cached_inference(method) or source.compute_inference(method)
        if not isinstance(raw := result.raw, PanelInference):
            raise InferenceError(
                "The error of correct_bias() cannot be estimated for these dummies. Absorb their "
                "factor after a | in the formula."
            )
        debiased = replace(
            raw.debiased,
            center=self.estimate.coef,
            gaps=raw.gaps,
            doubts=raw.doubts,
            cautions=raw.cautions,
        )
        if raw.draws is not None:
            # The draws are those of the uncorrected fit, so they are moved to the new centre.
            debiased = replace(debiased, draws=raw.draws + (debiased.coef - raw.coef))
        return InferenceResults(
            debiased, method, self.labels, self.tau_labels, result.columns, result.is_reported
        )

    def get_interval_rule(self, alpha: float, calibration: HeldOutData | None) -> AnyIntervalRule:
        """Return the uncorrected fit's rule, which is calibrated on held-out rows."""
        return self._uncorrected.get_interval_rule(alpha, calibration)

    def select_taus(self, indices: list[int], *, is_single: bool) -> LiveSource:
        """Return the source for the taus with the given indices."""
        uncorrected = self._uncorrected.select_taus(indices, is_single=is_single)
        return CorrectedSource(uncorrected, self.estimate.select_taus(indices))
