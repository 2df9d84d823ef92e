"""Building `ModelData` from a formula and a table."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qrci._data import containers, rounding
from qrci._data.auxiliary_columns import AuxiliaryColumns, SelectedRows
from qrci._data.model_data import ModelData, build_model_data
from qrci._data.unpenalized import UnpenalizedDesign
from qrci._formula.formula import Formula
from qrci._formula.namespace import resolve_formula
from qrci._parallel import limit_blas_threads
from qrci._typing import Array
from qrci._validation import check_choice
from qrci.errors import InputError


def read_formula(
    text: str,
    scope: Mapping[str, Any],
    columns: AuxiliaryColumns,
    missing: str,
    collinear: str,
    *,
    additive: bool = False,
) -> ModelData:
    """Evaluate a formula on ``columns.table``, with the caller's variables in ``scope``.

    If ``additive``, it may have the terms ``s(...)`` and ``(1 | g)``, and absorbs no fixed effects.
    """
    table = columns.table
    assert table is not None
    factors = columns.absorbed
    if additive and factors.terms:
        raise InputError("An additive model cannot use absorb=. Write + (1 | g) or + C(g).")
    add_factor = factors.add_random_factor if additive else factors.add_factor
    formula = Formula(resolve_formula(text, table, scope, add_factor, additive=additive))
    inputs = {"data": None if table.index is None else table, **formula.variables}
    containers.check_row_alignment(inputs)
    rows, explicit, auxiliary = columns.select_rows(inputs, formula.convert_variables(), missing)
    if additive:
        explicit = [(factor._replace(is_random=True), codes) for factor, codes in explicit]
        for factor, codes in explicit:
            factor.require_variance(codes, rows.counts)
    y, X, implicit = formula.fit_transform(rows, [factor.variables for factor, _ in explicit])
    selection = SelectedRows(rows, implicit + explicit, auxiliary)
    fields = {"table": table.take_snapshot(), "implicit_factor_count": len(implicit)}
    build_data = _build_additive_data if additive and (formula.smooths or explicit) else _build_data
    with limit_blas_threads(*X.shape):
        return build_data(y, X, formula, selection, collinear, **fields)


def _build_additive_data(
    y: Array, X: Array, formula: Formula, selection: SelectedRows, collinear: str, **fields: Any
) -> ModelData:
    """Check the unpenalised directions alone. They must be independent, so "keep" raises too."""
    check_choice(collinear, "value of collinear", ("raise", "drop", "keep"))
    variables = {name: formula.variables[name] for name in formula.predictor_names}
    # A view is frozen, so that X stays writable for the correction of rounding errors.
    data = build_model_data(y, X.view(), formula, selection, "keep", variables=variables, **fields)
    errors = np.zeros(X.shape[1])
    if (count := formula.linear_count) > 1 and rounding.has_rounded_column(variables.values()):
        linear = replace(data.problem, X=X[:, :count], levels=())
        linear, errors[:count] = rounding.restore_collinearity(linear, formula.perturb_design, None)
        X[:, :count] = linear.X
    X.flags.writeable = False
    data = replace(data, collinear=collinear, rounding_errors=errors)
    design = UnpenalizedDesign(data.problem, formula.smooth_terms)
    if design.has_full_rank:
        return replace(data, has_full_rank=True)
    if collinear != "drop" or (aliases := design.find_aliases(errors)) is None:
        raise design.explain_collinearity(data.names, data.design_spec.terms)
    formula.dropped_count = len(aliases.dropped_indices)
    problem = replace(data.problem, X=X.take(aliases.kept_indices, axis=1))
    return replace(data, problem=problem, aliases=aliases, has_full_rank=True).freeze_arrays()


def _build_data(
    y: Array, X: Array, formula: Formula, selection: SelectedRows, collinear: str, **fields: Any
) -> ModelData:
    variables = {name: formula.variables[name] for name in formula.predictor_names}
    perturb = formula.perturb_design if rounding.has_rounded_column(variables.values()) else None
    return build_model_data(
        y, X, formula, selection, collinear, perturb, variables=variables, **fields
    )


def _retrain_formula(data: ModelData) -> tuple[Formula, Callable[[], Array]]:
    formula = copy.copy(data.encoder)
    assert isinstance(formula, Formula)
    has_effects = len(data.absorbed) > data.implicit_factor_count
    return formula, formula.refit_with_dummies(has_effects=has_effects)


def list_expanded_names(data: ModelData) -> list[Any]:
    """Return the column names of `expand_implicit_factors`, before any is dropped."""
    return _retrain_formula(data)[0].names


def expand_implicit_factors(data: ModelData) -> ModelData:
    """Return the data with dummies for any factors that were absorbed for their size."""
    if not data.implicit_factor_count:
        return data
    formula, build_design = _retrain_formula(data)
    factors = list(zip(data.absorbed, data.problem.levels, strict=True))
    selection = SelectedRows(data.rows, factors[data.implicit_factor_count :], dict(data.auxiliary))
    return _build_data(data.y, build_design(), formula, selection, data.collinear, table=data.table)
