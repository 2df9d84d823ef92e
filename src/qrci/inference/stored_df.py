"""Satterthwaite degrees of freedom without the rows: exact for coefficients, bounded otherwise.

The reciprocal of a contrast's degrees of freedom is close to a quartic form in its whitened unit
vector a, which takes the rows to evaluate. It is replaced by a quadratic form ``a' Q a`` that is at
least as large on a set of probe directions. A quadratic decays more slowly than a quartic away from
a peak, so the approximation is conservative between the probes too. The cap for a rare level
is a step function, so it is stored separately.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrci import _parallel
from qrci._typing import Array
from qrci.inference.base import Inference
from qrci.inference.degrees_of_freedom import (
    compute_level_caps,
    find_indicator_levels,
    select_level_cap,
)

# The number of probes of each kind: rows of highest leverage, typical rows, and random directions.
_PROBE_COUNT = 64


def _normalize_rows(rows: Array) -> Array:
    return np.asarray(rows / np.hypot.reduce(rows, axis=1, keepdims=True).clip(1e-300))


@dataclass(frozen=True, eq=False)
class StoredDegreesOfFreedom:
    """A `DegreesOfFreedom` for K taus and p columns, with the design's (p, p) ``whitening``.

    ``coefficient_df`` has the exact values for each row of ``tau_contrasts``. ``forms`` has a
    matrix Q for each tau, then one for all combinations of taus; ``min_df`` has their minimum df,
    and ``level_caps`` their maximum df along each of the ``level_steps``.
    """

    whitening: Array
    tau_contrasts: Array
    coefficient_df: Array
    forms: Array
    min_df: Array
    level_steps: Array
    level_caps: Array
    working_cov: Array
    leverage_form: Array

    @classmethod
    def from_inference(cls, inference: Inference, *, has_joint: bool) -> StoredDegreesOfFreedom:
        """Evaluate the degrees of freedom of ``inference`` on its probe directions."""
        (K, p), satterthwaite = inference.coef.shape, inference.satterthwaite
        units = np.eye(K)
        combinations = np.empty((0, K))
        if has_joint:
            # Those of `test_equal_slopes`, and the closest pairs, which have the fewest df.
            tested = units - units.mean(axis=0) if inference.draw_count else np.diff(units, axis=0)
            adjacent = np.diff(units[np.argsort(inference.taus)], axis=0)
            combinations = np.unique(np.vstack([tested, adjacent]), axis=0)
        tau_contrasts = np.vstack([units, combinations])
        whitening = inference.whiten(np.eye(p))
        contrasts = np.vstack([np.eye(p), inference.unwhiten(_build_probes(inference))])
        df = np.array([satterthwaite.compute_df(contrasts, weights) for weights in tau_contrasts])
        # The last row is the minimum over everything, including the combinations.
        probe_df = np.vstack([df[:K], df.min(axis=0)])
        probes = _normalize_rows(contrasts @ whitening)
        steps, sizes = find_indicator_levels(inference.fit)
        if inference.fit.n_groups:
            steps, sizes = steps[:0], sizes[:0]
        tau_sets = [*inference.taus[:, None], inference.taus]
        level_caps = np.array([compute_level_caps(sizes, taus) for taus in tau_sets])
        forms = []
        for values, caps in zip(probe_df, level_caps, strict=True):
            is_uncapped = values < select_level_cap(probes, steps, caps)
            forms.append(_fit_envelope(probes[is_uncapped], 1 / values[is_uncapped]))
        return cls(
            whitening,
            tau_contrasts,
            df[:, :p],
            np.array(forms),
            probe_df.min(axis=1),
            steps,
            level_caps,
            satterthwaite.working_cov,
            satterthwaite.leverage_form,
        )

    def select_taus(self, indices: Sequence[int]) -> StoredDegreesOfFreedom:
        """Return the values for the taus with the given indices."""
        is_kept = ~np.delete(self.tau_contrasts, indices, axis=1).any(axis=1)
        return replace(
            self,
            tau_contrasts=self.tau_contrasts[is_kept][:, indices],
            coefficient_df=self.coefficient_df[is_kept],
            forms=self.forms[[*indices, -1]],
            min_df=self.min_df[[*indices, -1]],
            level_caps=self.level_caps[[*indices, -1]],
        )

    def compute_df(self, contrasts: Array, tau_weights: Array, /) -> Array:
        """Return the degrees of freedom of each of ``contrasts @ (tau_weights @ coef)``."""
        tau_indices = np.flatnonzero(tau_weights)
        k = tau_indices[0] if len(tau_indices) == 1 else -1
        directions = _normalize_rows(contrasts @ self.whitening)
        inverse_df = ((directions @ self.forms[k]) * directions).sum(axis=1)
        df: Array = np.maximum(1 / inverse_df.clip(1e-300), self.min_df[k])
        df = np.minimum(df, select_level_cap(directions, self.level_steps, self.level_caps[k]))
        [match] = _find_parallel_rows(tau_weights[None], self.tau_contrasts)
        if match < 0:
            return df
        columns = _find_parallel_rows(directions, self.whitening)
        return np.where(columns < 0, df, self.coefficient_df[match, columns])


def _find_parallel_rows(rows: Array, candidates: Array) -> Array:
    """Return the index of the candidate that is parallel to each row, or -1."""
    cosines = np.abs(_normalize_rows(rows) @ _normalize_rows(candidates).T)
    return np.where(cosines.max(axis=1) > 1 - 1e-12, cosines.argmax(axis=1), -1)


def _build_probes(inference: Inference) -> Array:
    """Return whitened directions: rows, random vectors, and the covariance's principal axes."""
    fit, rng = inference.fit, _parallel.create_rng(0)
    n, (K, p) = len(fit.y), fit.coef.shape
    indices = np.union1d(np.argsort(-fit.leverage)[:_PROBE_COUNT], rng.choice(n, _PROBE_COUNT))
    design = fit.problem.design
    factor = np.vstack([design.to_steps(inference.factor(unit[None])[0].T) for unit in np.eye(K)])
    factor /= np.abs(factor).max() or 1
    principal_axes = np.linalg.eigh(factor.T @ factor)[1].T
    rows = design.get_whitened_rows(indices).T
    random_vectors = rng.standard_normal((_PROBE_COUNT, p))
    return np.vstack([rows[rows.any(axis=1)], random_vectors, principal_axes])


def _fit_envelope(probes: Array, values: Array) -> Array:
    """Return Q with ``a' Q a >= value`` for each unit vector a, by greedy rank-one updates."""
    baseline = np.median(values) if len(values) else 1.0
    form, shortfalls = baseline * np.eye(probes.shape[1]), values - baseline
    for _ in probes:
        if (shortfall := shortfalls.max()) <= 0:
            break
        probe = probes[shortfalls.argmax()]
        form += shortfall * np.outer(probe, probe)
        shortfalls -= shortfall * (probes @ probe) ** 2
    return np.asarray(form)
