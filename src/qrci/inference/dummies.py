"""Inference for slopes beside a factor's dummy columns, as if the factor were absorbed.

Dummies and absorbed effects are one model, with the same bias and the same dependence within
levels. So the slopes' covariance comes from the model with the factor absorbed. The dummies keep
their covariance for known slopes, plus the part that propagates from the slopes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrci._dependence.base import MIN_CLUSTERS, MIN_RELIABLE_CLUSTERS, Clustered
from qrci._dependence.effect_counts import has_many_effects, has_short_levels
from qrci._estimators.fit import Fit
from qrci._solver import Problem, solve_path
from qrci._typing import Array
from qrci.inference.base import Inference
from qrci.inference.clustering import DependenceTest
from qrci.inference.degrees_of_freedom import SatterthwaiteDegreesOfFreedom
from qrci.inference.diagnostics import find_single_unit_directions
from qrci.inference.dynamic import find_lag_columns
from qrci.inference.panel_inference import PanelInference
from qrci.inference.restricted import transform_inference


class DummyPanel(NamedTuple):
    """The ``fit`` of the ``slopes`` with the factor absorbed, and `Fit.compute_sensitivity`."""

    fit: Fit
    slopes: Array
    sensitivity: Array


def _find_factor(fit: Fit) -> tuple[Array, Array] | None:
    """Return each row's level in the longest run of disjoint indicators, and the slope columns."""
    X, indicators = fit.X, fit.indicator_columns
    if len(indicators) < MIN_CLUSTERS - 1:
        return None
    overlaps = np.tril(fit.problem.design.J[np.ix_(indicators, indicators)] != 0, -1)
    stops = np.arange(1, len(indicators) + 1)
    run_lengths = stops - np.maximum.accumulate((overlaps * stops).max(axis=1, initial=0))
    if run_lengths.max(initial=0) < MIN_CLUSTERS - 1:
        return None
    stop = stops[run_lengths.argmax()]
    dummies = indicators[stop - run_lengths.max() : stop]
    levels = np.unique(X[:, dummies] @ (1.0 + dummies), return_inverse=True)[1].astype(np.int32)
    other_columns = np.setdiff1d(np.arange(X.shape[1]), dummies)
    slopes = other_columns[np.ptp(X[:, other_columns], axis=0) > 0]
    # The reference level has an effect only if there is an intercept.
    is_complete = levels.max() + 1 == X.shape[1] - len(slopes)
    return (levels, slopes) if is_complete and len(slopes) else None


def find_panel(fit: Fit) -> DummyPanel | None:
    """Return the model with a factor absorbed, if that changes the slopes' inference.

    A factor with few levels and many rows in each is treated as fixed categories, such as regions,
    and not as a sample of units.
    """
    if not fit.is_linear_program or fit.problem.levels or (factor := _find_factor(fit)) is None:
        return None
    (levels, slopes), problem, dependence = factor, fit.problem, fit.dependence
    level_count = int(levels.max()) + 1
    absorbed = Problem(fit.X[:, slopes], problem.y, problem.weights, problem.counts, (levels,))
    has_many_levels = level_count >= MIN_RELIABLE_CLUSTERS
    can_cluster = has_many_levels or has_short_levels(level_count, fit.nobs)
    can_cluster &= not dependence.has_user_groups
    test = DependenceTest(fit, slopes, np.arange(0))
    if not (
        (has_many_levels and has_many_effects(level_count, fit.nobs))
        or find_lag_columns(absorbed, levels).any()
        or (can_cluster and test.find_way([Clustered(levels)], dependence.groups))
    ):
        return None
    solutions = solve_path(absorbed, fit.taus)
    if not dependence.has_user_groups:
        dependence = dependence.build_default(absorbed).estimate_from_scores(solutions)
    absorbed_fit = Fit(absorbed, solutions, dependence)
    # An interaction with the factor has level-specific slopes, which have no clustered variance.
    if 2 * find_single_unit_directions(absorbed_fit).shape[1] >= level_count:
        return None
    return DummyPanel(absorbed_fit, slopes, fit.compute_sensitivity(slopes))


class _SumDegreesOfFreedom(SatterthwaiteDegreesOfFreedom):
    """Satterthwaite's degrees of freedom for the sum of the variances of some ``parts``."""

    def __init__(self, fit: Fit, *parts: Inference) -> None:
        super().__init__(fit)
        self._parts = [replace(part, gaps=(), corrected=None) for part in parts]

    def compute_df(self, contrasts: Array, tau_weights: Array, /) -> Array:
        bse = np.array([part.stderr(contrasts, tau_weights) for part in self._parts]).clip(1e-300)
        shares = (bse / np.hypot.reduce(bse, axis=0)) ** 2
        dfs = [
            part.freedom.compute_df(contrasts, tau_weights) for part in self._parts if part.freedom
        ]
        return np.asarray(1 / (shares**2 / dfs).sum(axis=0))


def combine_inferences(dense: Inference, absorbed: Inference, dummy_panel: DummyPanel) -> Inference:
    """Replace the slopes' part of the ``dense`` model's covariance with the ``absorbed`` one's."""
    fit, (_, slopes, sensitivity) = dense.fit, dummy_panel
    assert dense.root is not None
    assert dense.draws is not None
    conditional_root = dense.root - sensitivity @ dense.root[:, slopes]
    changes = dense.draws - fit.coef
    changes -= changes[..., slopes] @ sensitivity.T
    dependence = absorbed.fit.dependence
    details = {}
    if not np.array_equal(np.asarray(dependence.groups), np.asarray(fit.groups)):
        cluster_counts = (f"{way.n_groups:,}" for way in dependence.marginal_ways)
        details["Clusters for slopes"] = " and ".join(cluster_counts)

    def add_dummy_variance(inference: Inference) -> Inference:
        assert inference.root is not None
        assert inference.draws is not None
        draw_count = min(len(changes), len(inference.draws))
        return replace(
            inference,
            root=np.dstack([conditional_root, inference.root]),
            # Both bootstraps may use the same random numbers, so the order of one is reversed.
            draws=inference.draws[:draw_count] + changes[:draw_count][::-1],
            details=details | dense.details,
            cautions=tuple(dict.fromkeys(dense.cautions + inference.cautions)),
            gaps=dense.gaps + inference.gaps,
            freedom=_SumDegreesOfFreedom(fit, replace(dense, root=conditional_root), inference),
            corrected=inference.corrected and add_dummy_variance(inference.corrected),
        )

    def expand_inference(inference: Inference) -> Inference:
        return add_dummy_variance(transform_inference(inference, fit, sensitivity))

    combined = expand_inference(absorbed)
    if isinstance(combined, PanelInference):
        return replace(combined, debiased=expand_inference(combined.debiased))
    return combined
