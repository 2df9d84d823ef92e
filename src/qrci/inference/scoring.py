"""Evaluating a fit on held-out rows: scores, and conformal margins for prediction intervals."""

from typing import NamedTuple

import numpy as np

from qrci._data.design_spec import DesignRows
from qrci._estimators.base import compute_r1
from qrci._solver import check_loss
from qrci._typing import Array
from qrci.errors import InputError

SCORE_COLUMNS = ["loss", "r1", "below", "nobs"]


class HeldOutData(NamedTuple):
    """Held-out rows, with their response, weights and frequencies."""

    rows: DesignRows
    y: Array
    weights: Array
    counts: Array

    def select_usable(self, fitted: Array) -> tuple[Array, Array, Array, Array]:
        """Return y, ``fitted``, the loss weights and the counts of the complete, weighted rows."""
        y, loss_weights = self.y, self.weights * self.counts
        if count := np.isinf(y).sum():
            raise InputError(f"The response is infinite in {count:,} of the held-out rows.")
        if not (is_usable := ~np.isnan(y + fitted.sum(axis=1)) & (loss_weights > 0)).any():
            raise InputError("No held-out row is complete and of positive weight.")
        return y[is_usable], fitted[is_usable], loss_weights[is_usable], self.counts[is_usable]


def compute_scores(
    held_out: HeldOutData, fitted: Array, taus: Array
) -> list[tuple[float, float, float, int]]:
    """Return the `SCORE_COLUMNS` at each tau, given the fitted quantiles of shape (m, K)."""
    y, fitted, weights, counts = held_out.select_usable(fitted)
    scores = []
    for tau, quantiles in zip(taus, fitted.T, strict=True):
        loss = np.average(check_loss(y - quantiles, tau), weights=weights)
        share_below = np.average(y < quantiles, weights=weights)
        scores.append((loss, compute_r1(loss, y, tau, weights), share_below, int(counts.sum())))
    return scores


def compute_conformal_margins(held_out: HeldOutData, fitted: Array, tail: float) -> Array:
    """Return what to add to a lower and an upper quantile, so that each has ``tail`` beyond it.

    Of m exceedances of a bound, a new one is above the ``ceil((m + 1) (1 - tail))``-th smallest
    with probability at most ``tail`` (Romano, Patterson and Candes, 2019, theorem 2). With weights,
    the new row is assumed to have the mean weight.
    """
    y, fitted, weights, counts = held_out.select_usable(fitted)
    shares = weights / (weights.sum() * (1 + 1 / counts.sum()))
    margins = []
    for sign, bound in zip((-1, 1), fitted.T, strict=True):
        order = np.argsort(exceedances := sign * (y - bound))
        index = shares[order].cumsum().searchsorted((1 - tail) * (1 - 1e-12))
        if index == len(y):
            raise InputError(
                f"calibration has {int(counts.sum()):,} usable rows, and this alpha needs "
                f"{int(np.ceil(1 / tail - 1 - 1e-9)):,}."
            )
        margins.append(sign * exceedances[order[index]])
    return np.array(margins)
