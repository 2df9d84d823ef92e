"""Parsing of linear constraints on the coefficients, from text or matrices."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from qrci._data.containers import as_floats, as_table, check_row_alignment, is_scalar
from qrci._data.matrices import as_matrix
from qrci._formula.parser import normalize_name_spacing, parse_equations
from qrci._solver.constraints import Constraints
from qrci._typing import Array, EquationsLike
from qrci._validation import MAX_COLUMNS, check_choice, check_size, format_items
from qrci.errors import InputError

_RELATION_SIGNS = {">=": 1, "<=": -1, "=": 1, "==": 1}
_ACCEPTED_FORMS = (
    'as text, such as "x >= 0, a + b = 1"; as (R, r), for R @ b >= r; or as (R, r, "=")'
)


def format_constraint(row: Array, relation: str, target: float, names: list[Any]) -> str:
    """Format the constraint ``row @ coef <relation> target`` as text."""
    terms = (
        f"{'-' if c < 0 else '+'} {'' if abs(c) == 1 else f'{abs(c):g} * '}{name}"
        for c, name in zip(row, names, strict=True)
        if c
    )
    return f"{' '.join(terms).removeprefix('+ ')} {relation} {target + 0:g}"


def read_constraints(constraints: EquationsLike, names: list[Any]) -> tuple[Constraints, list[str]]:
    """Return the constraints, and a label for each."""
    if not (parsed := list(_iterate_constraints(constraints, names))):
        raise InputError(
            f"`constraints` is empty. Pass at least one constraint: {_ACCEPTED_FORMS}."
        )
    check_size(len(parsed) * len(names), 4 * MAX_COLUMNS**2, "constraints times columns")
    rows, targets, relations = map(np.array, zip(*parsed, strict=True))
    if not (is_finite := np.isfinite(rows).all(axis=1) & np.isfinite(targets)).all():
        index = is_finite.argmin()
        raise InputError(f"`constraints` must be finite; row {index} has NaN or inf.")
    if not (is_nonzero := rows.any(axis=1)).all():
        raise InputError(
            "Each constraint must involve at least one coefficient; row "
            f"{is_nonzero.argmin()} of `constraints` is all zeros."
        )
    signs = np.array([_RELATION_SIGNS[relation] for relation in relations])
    is_equality = np.isin(relations, ["=", "=="])
    labels = [format_constraint(row, relation, target, names) for row, target, relation in parsed]
    return Constraints(rows * signs[:, None], targets * signs, is_equality), labels


def _iterate_constraints(constraints: Any, names: list[Any]) -> Iterator[tuple[Array, float, str]]:
    """Yield each constraint's row, target and relation."""
    if isinstance(constraints, str):
        yield from _parse_text(constraints, names)
    elif not isinstance(constraints, list | tuple):
        raise InputError(
            f"Pass constraints {_ACCEPTED_FORMS}; or a list of those. "
            f"Got {type(constraints).__name__}."
        )
    elif len(constraints) in (2, 3) and not isinstance(constraints[0], str | tuple):
        yield from _parse_matrix(names, *constraints)
    else:
        for part in constraints:
            yield from _iterate_constraints(part, names)


def _parse_matrix(
    names: list[Any], R: Any, r: Any, relation: str = ">="
) -> Iterator[tuple[Array, float, str]]:
    check_choice(relation, "relation", _RELATION_SIGNS)
    if (table := as_table(R.to_frame().T if hasattr(R, "to_frame") else R)) is None:
        rows = as_matrix([R] if np.ndim(R) == 1 else R, "R").values
    elif unknown_names := [name for name in table.names if name not in names]:
        raise InputError(
            f"R has the column {format_items(unknown_names)}; the model's are "
            f"{format_items(names)}."
        )
    else:
        rows = np.zeros((len(table), len(names)))
        rows[:, [names.index(name) for name in table.names]] = table.to_float_matrix(
            table.names, False
        )[0]
    if table is not None and not is_scalar(r):
        check_row_alignment({"R": table if table.index is not None else rows, "r": r})
    targets = as_floats([r] * len(rows) if is_scalar(r) else r, "r")
    if rows.shape != (len(targets), len(names)):
        raise InputError(
            f"R has the shape {rows.shape}. It requires a row for each of the {len(targets)} "
            f"values of r, and a column for each of {format_items(names)}."
        )
    return zip(rows, targets.tolist(), [relation] * len(rows), strict=True)


def _parse_text(text: str, names: list[Any]) -> Iterator[tuple[Array, float, str]]:
    """Split at commas and relations, which may be chained, as in ``0 <= x <= 1``."""
    if numeric_names := [name for name in names if re.fullmatch(r"[\d.]+", str(name))]:
        raise InputError(
            f"The columns {format_items(numeric_names)} cannot be told from numbers in text. Pass "
            "`constraints` as (R, r), or rename the columns."
        )
    text = normalize_name_spacing(text, names)
    # A column name that contains a separator is matched as one token, and skipped.
    skipped_names = [name for name in map(str, names) if re.search("[,<>=!]", name)]
    skipped_names.sort(key=len, reverse=True)
    pattern = "|".join([*map(re.escape, skipped_names), r"(,|[<>=!]+|\Z)"])
    start, left, relation = 0, "", ","
    for token in re.finditer(pattern, text):
        if (separator := token[1]) is None:
            continue
        right = text[start : token.start()].strip()
        start = token.end()
        if relation == "," and separator in (",", ""):
            if right:
                raise InputError(
                    f"The constraint {right!r} has no >=, <= or =. Name any of "
                    f"{format_items(names)}."
                )
        elif relation in _RELATION_SIGNS:
            try:
                [row], [target] = parse_equations(f"{left} = {right}", names)
            except InputError as error:
                raise InputError(f"In '{left} {relation} {right}': {error}") from None
            if (row <= 0).all():  # label 0 <= x as x >= 0
                yield -row, -float(target), {">=": "<=", "<=": ">="}.get(relation, relation)
            else:
                yield row, float(target), relation
        elif relation != ",":
            raise InputError(f"A constraint takes >=, <= or =, not {relation!r}.")
        left, relation = right, separator
