"""Which terms a table or a plot shows, under which labels, and to how many digits."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from qrci._data.design_spec import DesignSpec
from qrci._data.smooth_terms import get_smooth_terms
from qrci._formula.parser import normalize_name_spacing
from qrci._summary import format_interval, format_number, format_pvalue
from qrci._typing import Array, LabelsLike, TermsLike
from qrci._validation import check_choice, check_count, format_items
from qrci.errors import InputError

_STARS = {0.01: "***", 0.05: "**", 0.1: "*"}
# A double has no more significant decimal digits than this.
_MAX_DIGITS = 17

# A table's header, its rows, and the notes that explain its layout.
type TextTable = tuple[list[str], list[list[str]], list[str]]


def apply_labels(
    names: Sequence[Any], labels: LabelsLike | None, other_names: Sequence[Any] = ()
) -> list[str]:
    """Return a label for each name. That of a variable also serves its dummies and interactions.

    One dict may serve several models, so it is an error only if it matches none of ``names`` or
    ``other_names``.
    """
    if labels is None:
        return list(map(str, names))
    if not isinstance(labels, Mapping | pd.Series):
        raise InputError("labels must be a dict, from the names of terms to what to show.")
    all_names = [*names, *other_names]
    lookup = {normalize_name_spacing(str(key), all_names): str(x) for key, x in labels.items()}
    matches = [_find_label(str(name), lookup) for name in all_names]
    if lookup and not any(matches):
        raise InputError(
            f"None of the labels' keys, {format_items(lookup)}, is among {format_items(all_names)}."
        )
    return [label or str(name) for name, label in zip(names, matches, strict=False)]


def _find_label(name: str, lookup: dict[str, str]) -> str | None:
    if name in lookup:
        return lookup[name]
    if additive := re.fullmatch(r"(?s)(s\(|\(1 \| )(.*?)(\)(?:\[.*\])?)", name):
        # The separators of a smooth's arguments are kept, at the odd indices.
        parts = re.split(r"(, (?:by=)?)", additive[2])
        text = "".join(lookup.get(part, part) for part in parts)
        return f"{additive[1]}{text}{additive[3]}" if text != additive[2] else None
    # A colon inside brackets does not join two factors.
    factors = re.split(r":(?![^(\[]*[)\]])", name)
    if len(factors) > 1:
        labels = [_find_label(factor, lookup) for factor in factors]
        parts = [label or factor for label, factor in zip(labels, factors, strict=True)]
        return " x ".join(parts) if any(labels) else None
    if not (dummy := re.fullmatch(r"(?s)(.*?)\[(?:T\.)?(.*)\]", name)):
        return None
    variable = re.fullmatch(r"(?:C|factor)\((\w+)(?:,.*)?\)", dummy[1])
    label = lookup.get(dummy[1], variable and lookup.get(variable[1]))
    return label and (label if dummy[2] == "True" else f"{label}: {dummy[2]}")


def list_inference_headings(alpha: float) -> list[str]:
    """Return the headings of the five columns that follow an estimate."""
    return ["std err", "t", "P>|t|", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]


def _find_dropped_columns(spec: DesignSpec, drop: Any) -> list[int]:
    """Return the columns that ``drop`` names. Absorbed factors and their intercept have none."""
    absorbed = {form.format(f.name) for f in spec.absorbed for form in ("{}", "C({})", "Intercept")}
    terms = [] if drop is None else [drop] if np.isscalar(drop) else list(drop)
    terms = [term for term in terms if term in spec.terms or term not in absorbed]
    return spec.find_columns(terms) if terms else []


class TableLayout:
    """The display options of a summary. ``labels`` has those of the columns to show, in order.

    Unless ``terms`` is given, only the columns in ``default_mask`` are shown. Those of smooths are
    in ``basis_columns``, and not in ``labels``.
    """

    def __init__(
        self,
        spec: DesignSpec,
        terms: TermsLike | None,
        labels: LabelsLike | None,
        default_mask: Array | None,
        drop: TermsLike | None = None,
        stars: bool = False,
        digits: int | None = None,
    ) -> None:
        check_choice(stars, "value of stars", (True, False))
        self.stars = stars
        self.digits = digits if digits is None else check_count(digits, "digits", 0, _MAX_DIGITS)
        p = len(spec.names)
        candidates = range(p) if default_mask is None else np.flatnonzero(default_mask).tolist()
        if terms is None:
            dummies = {
                j for term in spec.encoder.categorical_terms for j in spec.terms.get(term, ())
            }
            columns = sorted(candidates, key=dummies.__contains__)
        else:
            columns = spec.find_columns(terms)
        dropped = set(_find_dropped_columns(spec, drop))
        if not (columns := [j for j in columns if j not in dropped]) and candidates:
            raise InputError("terms and drop leave nothing to show.")
        factors = [factor.name for factor in (*spec.absorbed, spec.keys) if factor is not None]
        all_names = [spec.encoder.response, *spec.names, *factors]
        term_names = [term.name for term in get_smooth_terms(spec.encoder)]
        self._response, *texts = apply_labels(all_names, labels, term_names)
        self._user_labels, self._all_names = labels, all_names
        self._factor_labels = dict(zip(factors, texts[p:], strict=True))
        self.labels = {j: texts[j] for j in columns if spec.linear_mask[j]}
        self.basis_columns = set(columns).difference(self.labels)
        self.notes = list[str]()
        if stars:
            legend = (f"{mark} p < {level:g}" for level, mark in reversed(_STARS.items()))
            self.notes.append(", ".join(legend) + ".")
        if omitted := set(candidates).difference(columns):
            names = []
            for term, span in spec.terms.items():
                is_whole = omitted.issuperset(span)
                names += [term] if is_whole else [spec.names[j] for j in span if j in omitted]
            names = apply_labels(names, labels, all_names)
            self.notes.append(f"Fitted, but not shown: {format_items(names)}.")

    def label_terms(self, names: Sequence[str]) -> list[str]:
        """Return the labels of smooths and random intercepts."""
        return apply_labels(names, self._user_labels, self._all_names)

    def relabel_facts(self, facts: dict[str, str]) -> dict[str, str]:
        """Return the facts, with the response, absorbed factors and keys under their labels."""
        headings = {
            f"{prefix} {name}": f"{prefix} {label}"
            for name, label in self._factor_labels.items()
            for prefix in ("Absorbed", "Random", "Groups by")
        }
        relabelled = {headings.get(heading, heading): value for heading, value in facts.items()}
        return relabelled | {"Response": self._response}

    def format_number(self, value: float, significant: int = 4) -> str:
        """Format a number. One that ``digits`` would round to zero keeps two significant digits."""
        if self.digits is None or not math.isfinite(value):
            return format_number(value, significant)
        text = f"{value + 0:.{self.digits}f}"
        return format_number(value, 2) if value and not float(text) else text

    def format_estimate(self, values: Array) -> list[str]:
        """Format the six columns of ``summary_frame``."""
        estimate, se, t, pvalue, lower, upper = values.tolist()
        if self.digits is None:
            coef, *bounds = format_interval(estimate, lower, upper)
        else:
            coef, *bounds = map(self.format_number, (estimate, lower, upper))
        if self.stars:
            coef += next((mark for level, mark in _STARS.items() if pvalue < level), "").ljust(3)
        return [
            coef,
            self.format_number(se),
            self.format_number(t, 3),
            format_pvalue(pvalue),
            *bounds,
        ]

    def format_one_tau(self, table: Array, alpha: float) -> TextTable:
        """Format a table of shape (p, 6), without its empty columns."""
        header = ["", "coef", *list_inference_headings(alpha)]
        rows = [[label, *self.format_estimate(table[j])] for j, label in self.labels.items()]
        columns = [0, *(1 + np.flatnonzero(~np.isnan(table).all(axis=0)))] if rows else [0, 1]
        header, *rows = ([row[j] for j in columns] for row in (header, *rows))
        return header, rows, []

    def format_across_taus(self, label: str, values: Array) -> list[list[str]]:
        """Format one coefficient's values, of shape (K, 6), as up to three rows."""
        coefs, errors, _, _, lowers, uppers = zip(*map(self.format_estimate, values), strict=True)
        padding = "  " * self.stars
        intervals = [low and f"[{low}, {high}]" for low, high in zip(lowers, uppers, strict=True)]
        lower_rows = ([text and f"({text}){padding}" for text in errors], intervals)
        return [[label, *coefs], *(["", *cells] for cells in lower_rows if any(cells))]


def create_tau_table(taus: Array, rows: list[list[str]], table: Array) -> TextTable:
    """Return formatted ``rows`` with a column for each tau, given their values in ``table``."""
    notes = []
    if not np.isnan(table[..., 1]).all():
        notes = ["Standard errors are in parentheses, and intervals in brackets."]
    elif not np.isnan(table[..., 4:]).all():
        notes = ["Intervals are in brackets."]
    return ["tau", *(f"{tau:g}" for tau in taus)], rows, notes
