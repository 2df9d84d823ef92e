"""A family of coefficients along one axis, as ``plot_coefficients`` draws it."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qrci import plotting
from qrci._data.design_spec import DesignSpec
from qrci._estimators.estimate import ParameterEstimate
from qrci._summary import format_confidence_level
from qrci._typing import Array, AxesLike, Figure, LabelsLike, TermsLike
from qrci.errors import InputError
from qrci.inference.hypothesis_tests.wald import compute_band_over_contrasts
from qrci.results.estimates import InferenceResults
from qrci.results.factor_coding import FactorCoding, list_factor_codings
from qrci.results.tables import apply_labels

# The column index of a reference level, which has no column.
_REFERENCE = -1


class TermFamily(NamedTuple):
    """The ``columns`` in the order drawn, with `_REFERENCE` for a reference level."""

    columns: Array
    positions: Array
    tick_labels: list[str]
    axis_labels: tuple[str, str]


def find_term_family(
    spec: DesignSpec, terms: TermsLike, labels: LabelsLike | None, reference: str | float | None
) -> TermFamily:
    """Return the columns of ``terms``, with their positions. See `Results.plot_coefficients`."""
    columns = spec.find_columns(_expand_variable(spec, terms))
    matches = ((factor, _match_levels(spec, factor, columns)) for factor in _list_factors(spec))
    factor, levels = next((match for match in matches if match[1]), (None, []))
    variable = "" if factor is None else _get_variable_name(factor)
    response, x_label, *names = apply_labels([spec.encoder.response, variable, *spec.names], labels)
    if factor is None:
        values = texts = [names[j] for j in columns]
        if reference is not None:
            columns, values = [_REFERENCE, *columns], [str(reference), *texts]
            texts = values
    elif reference is not None:
        raise InputError(
            f"reference={reference!r} is for columns that are not a factor's dummies. Set the "
            f"reference level of {factor.code!r} in the formula, by Treatment()."
        )
    else:
        columns, values = [j for j, _ in levels], [text for _, text in levels]
        given = () if labels is None else labels.keys()
        texts = [names[j] if j >= 0 and spec.names[j] in given else text for j, text in levels]
    positions = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float)
    if not np.isfinite(positions).all() or len(set(positions)) < len(positions):
        positions = np.arange(len(columns), dtype=float)
    order = np.argsort(positions)
    axis_labels = x_label, f"Effect on the quantile of {response}"
    return TermFamily(
        np.array(columns)[order], positions[order], [texts[i] for i in order], axis_labels
    )


def _expand_variable(spec: DesignSpec, terms: TermsLike) -> TermsLike:
    """Return the term ``C(x, ...)`` for the name x, if there is no other term of that name."""
    if not isinstance(terms, str) or terms in spec.terms:
        return terms
    pattern = rf"C\({re.escape(terms)},[^:]*\)"
    return next((term for term in spec.terms if re.fullmatch(pattern, str(term))), terms)


def _list_factors(spec: DesignSpec) -> list[FactorCoding]:
    """Return a formula's factors; none for a matrix, or if a term cannot be evaluated again."""
    try:
        return list_factor_codings(spec.encoder)
    except InputError:
        return []


def _get_variable_name(factor: FactorCoding) -> str:
    return str(factor.variable_names[0]) if len(factor.variable_names) == 1 else factor.code


def _match_levels(
    spec: DesignSpec, factor: FactorCoding, columns: list[int]
) -> list[tuple[int, str]]:
    """Return each level's column and text, if ``columns`` differ only in the factor's level.

    A level without a fitted column is a reference, unless its column was dropped for being zero.
    """
    if factor.levels is None or not (template := _find_template(spec.names[columns[0]], factor)):
        return []
    indices = {name: j for j, name in enumerate(spec.names)}
    empty_names, matches = _find_zero_columns(spec), []
    for level, text in zip(factor.levels.tolist(), factor.levels.astype(str), strict=True):
        names = {spelling.join(template) for spelling in (str(level), repr(level))}
        column = next((indices[name] for name in names if name in indices), _REFERENCE)
        if column in columns or (column == _REFERENCE and names.isdisjoint(empty_names)):
            matches.append((column, text.removesuffix(".0") if isinstance(level, float) else text))
    if sum(column != _REFERENCE for column, _ in matches) < len(columns):
        return []
    if list(factor.levels) == sorted(factor.levels, key=str):
        # The levels have no declared order, so "week 2" precedes "week 10".
        matches.sort(key=lambda match: re.sub(r"\d+", lambda x: x[0].zfill(20), match[1]))
    return matches


def _find_template(name: str, factor: FactorCoding) -> tuple[str, str] | None:
    """Return the text before and after the factor's level in the name of a column."""
    pattern = rf"(?s)((?:.*:)?{re.escape(factor.code)}\[(?:T\.)?).*?(\](?::.*)?)"
    match = re.fullmatch(pattern, name)
    return match and (match[1], match[2])


def _find_zero_columns(spec: DesignSpec) -> set[Any]:
    """Return the names of the columns that were dropped because they are zero in every row."""
    if spec.aliases is None:
        return set()
    _, dropped, expressions, _ = spec.aliases
    pairs = zip(dropped, expressions, strict=True)
    return {
        spec.encoder.names[j]
        for j, (coef, effects) in pairs
        if not any(map(np.any, (coef, *effects)))
    }


def plot_family_estimates(
    family: TermFamily,
    estimate: ParameterEstimate,
    inference: InferenceResults[Any] | None,
    alpha: float,
    simultaneous: bool,
    ax: AxesLike | None,
) -> Figure:
    """Draw the family's coefficients at each tau, with intervals from any ``inference``."""
    is_reference, (K, p) = family.columns == _REFERENCE, estimate.coef.shape
    columns = family.columns[~is_reference]
    bounds, interval_label = np.full((K, len(columns), 2), np.nan), None
    if inference is not None:
        kind = "simultaneous" if simultaneous else "pointwise"
        interval_label = f"{format_confidence_level(alpha)} {kind} intervals ({inference.name})"
        if simultaneous:
            L, raw = np.eye(p)[columns], inference.raw
            bounds = np.array([compute_band_over_contrasts(raw, L, w, alpha) for w in np.eye(K)])
        else:
            bounds = inference.raw.conf_int(alpha)[:, columns]
    order = np.argsort(estimate.taus)
    return plotting.plot_term_family(
        estimate.taus[order],
        dict(zip(family.positions.tolist(), family.tick_labels, strict=True)),
        is_reference,
        np.dstack([estimate.coef[:, columns], bounds])[order],
        family.axis_labels,
        interval_label,
        ax,
    )
