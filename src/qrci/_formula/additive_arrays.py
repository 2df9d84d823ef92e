"""The formula that an additive model's array constructor implies."""

import keyword
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from qrci._data import containers, matrices
from qrci._data.auxiliary_columns import AuxiliaryColumns
from qrci._data.model_data import ModelData
from qrci._formula.builder import read_formula
from qrci._formula.formula import Formula
from qrci._formula.namespace import resolve_formula
from qrci._typing import ColumnLike, MatrixLike
from qrci._validation import suggest_choices
from qrci.errors import InputError

# Columns by name or index, or for a smooth, a term in the syntax of a formula.
type TermsArgument = str | int | Sequence[str | int]


def _quote_name(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"Q({name!r})"


def _list_items(argument: TermsArgument | None) -> list[Any]:
    items: Any = [] if argument is None else [argument] if np.isscalar(argument) else argument
    return list(items)


def _find_column(item: Any, names: list[str], parameter: str) -> str:
    if isinstance(item, Integral) and not isinstance(item, bool):
        if not -len(names) <= int(item) < len(names):
            raise InputError(
                f"{parameter} has the index {item}, but exog has {len(names)} columns."
            )
        return names[int(item)]
    if not isinstance(item, str) or item not in names:
        raise InputError(
            f"{parameter} has {item!r:.60}, which is neither the name nor the index of a column of "
            f"exog.{suggest_choices(item, names)}"
        )
    return item


def _is_constant(column: Any, name: str) -> bool:
    values = containers.as_column(column, name)
    values = values[~containers.find_missing_rows(values)]
    return containers.is_numeric_column(values) and len(pd.unique(values)) == 1


def read_additive_arrays(
    endog: ColumnLike,
    exog: MatrixLike,
    smooths: TermsArgument,
    random: TermsArgument,
    scope: Mapping[str, Any],
    columns: AuxiliaryColumns,
    missing: str,
    collinear: str,
) -> ModelData:
    """Return the data of `AdditiveQuantReg`. New rows may be a matrix with the same columns."""
    containers.check_row_alignment({"endog": endog, "exog": exog})
    table = containers.as_table(exog)
    if table is None or not all(isinstance(name, str) for name in table.names):
        X, labels, _, _ = matrices.as_matrix(exog, "exog")
        if not labels or not all(isinstance(label, str) for label in labels):
            labels = matrices.make_default_names(X)
        table = matrices.name_columns(exog, labels)
    names = list(map(str, table.names))
    response = containers.get_column_name(endog, "y")
    if response in names:
        raise InputError(f"endog is called {response!r}, and so is a column of exog. Rename one.")
    terms = []
    for item in _list_items(smooths):
        is_term = isinstance(item, str) and item not in names and item.lstrip().startswith("s(")
        terms.append(item if is_term else f"s({_quote_name(_find_column(item, names, 'smooths'))})")
    factors = [_find_column(item, names, "random") for item in _list_items(random)]
    variables, index = table.select_columns(names)
    index = containers.get_row_index(endog) if index is None else index
    columns.table = containers.Table({response: endog, **variables}, [response, *names], index)

    prefix = f"{_quote_name(response)} ~ "
    smooth_formula = resolve_formula(
        prefix + " + ".join(["1", *terms]), columns.table, scope, lambda _: None, additive=True
    )
    used = {*factors, *Formula(smooth_formula).predictor_names}
    linear = [name for name in names if name not in used]
    has_constant = any(_is_constant(table[name], name) for name in linear)
    terms = [*["0"] * has_constant, *map(_quote_name, linear), *terms]
    terms += [f"(1 | {_quote_name(name)})" for name in factors]
    text = prefix + (" + ".join(terms) or "1")
    data = read_formula(text, scope, columns, missing, collinear, additive=True)
    assert isinstance(data.encoder, Formula)
    data.encoder.matrix_columns = names
    return data
