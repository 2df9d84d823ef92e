"""The panels of ``plot_terms``, from an additive fit without its rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from qrci._data.smooth_terms import SmoothTerm, get_smooth_terms, list_term_names
from qrci._formula.formula import evaluate_term
from qrci._typing import Array, LabelsLike, TermsLike
from qrci._validation import suggest_choices
from qrci.errors import InputError
from qrci.plotting.additive_terms import CurvePanel, EffectsPanel, SurfacePanel, TermPanel
from qrci.results.estimates import Estimates
from qrci.results.source import ResultSource
from qrci.results.tables import apply_labels

# The points along a curve, and along each side of a surface.
_CURVE_POINTS, _SURFACE_POINTS = 200, 50


def _select_terms(source: ResultSource, terms: TermsLike | None) -> list[int]:
    """Return the indices of named terms. A variable, or a name without its level, selects all."""
    smooths, factors = get_smooth_terms(source.spec.encoder), source.spec.absorbed
    names = list_term_names(smooths, factors)
    if terms is None:
        return list(range(len(names)))
    aliases = [(term.name.rpartition(")[")[0] + ")", *term.variables) for term in smooths]
    aliases += [(factor.name,) for factor in factors]
    keys = [{x.replace(" ", "") for x in (name, *aliases[j])} for j, name in enumerate(names)]
    indices = list[int]()
    requested: Any = [terms] if np.isscalar(terms) else terms
    for term in requested:
        if not (matches := [j for j, x in enumerate(keys) if str(term).replace(" ", "") in x]):
            raise InputError(
                f"{term!r} is not a smooth or a random intercept.{suggest_choices(term, names)}"
            )
        indices += matches
    if not indices:
        raise InputError("Name at least one term.")
    return list(dict.fromkeys(indices))


def _compute_curve(
    source: ResultSource, term: SmoothTerm, band: str | None, alpha: float
) -> tuple[Array, Array]:
    """Return a grid, and the estimates and bounds on it, of shape (K, m, 3)."""
    grid, K = np.linspace(*term.ranges[0], _CURVE_POINTS), len(source.taus)
    rows = np.zeros((len(grid), len(source.spec.names)))
    rows[:, term.columns] = evaluate_term(source.spec.encoder, term, grid)
    values = np.full((K, len(grid), 3), np.nan)
    values[..., 0] = source.estimate.coef @ rows.T
    if band is not None:
        inference, index = source.get_inference(None, {}).raw, pd.RangeIndex(K * len(grid))
        estimates = Estimates(inference, rows, np.eye(K), index, None)
        bounds = estimates.conf_int(alpha, simultaneous=band == "simultaneous")
        values[..., 1:] = bounds.to_numpy().reshape(K, -1, 2)
    return grid, values


def _build_surfaces(
    source: ResultSource, term: SmoothTerm, title: str, axis_labels: list[str]
) -> Iterator[SurfacePanel]:
    grids = [np.linspace(*bounds, _SURFACE_POINTS) for bounds in term.ranges]
    points = np.stack(np.meshgrid(*grids), axis=-1).reshape(-1, 2)
    rows = evaluate_term(source.spec.encoder, term, points)
    surfaces = (source.estimate.coef[:, term.columns] @ rows.T).reshape(-1, *map(len, grids))
    limit = float(np.abs(surfaces).max()) or 1.0
    for k in np.argsort(source.taus):
        yield SurfacePanel(
            f"{title}, tau = {source.taus[k]:g}", axis_labels, grids, surfaces[k], limit
        )


def build_term_panels(
    source: ResultSource,
    terms: TermsLike | None,
    band: str | None,
    alpha: float,
    labels: LabelsLike | None,
) -> tuple[list[TermPanel], str]:
    """Return the panels of `Additive.plot_terms`, and the response's label."""
    spec, smooths = source.spec, get_smooth_terms(source.spec.encoder)
    names = list_term_names(smooths, spec.absorbed)
    keys = [spec.encoder.response, *names, *(x for term in smooths for x in term.variables)]
    texts = dict(zip(keys, apply_labels(keys, labels, spec.names), strict=True))
    panels = list[TermPanel]()
    for j in _select_terms(source, terms):
        title = texts[names[j]]
        if j >= len(smooths):
            effects = [factors[j - len(smooths)][:-1] for factors in source.estimate.effects]
            panels.append(EffectsPanel(title, np.array(effects)))
            continue
        axis_labels = [texts[name] for name in smooths[j].variables]
        if len(axis_labels) == 2:
            panels += _build_surfaces(source, smooths[j], title, axis_labels)
        else:
            curve = _compute_curve(source, smooths[j], band, alpha)
            panels.append(CurvePanel(title, axis_labels[0], *curve))
    return panels, texts[spec.encoder.response]
