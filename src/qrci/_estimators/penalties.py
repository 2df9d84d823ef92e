"""Reading the options of ``fit_regularized``: alpha, and each column's penalty."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from qrci._data.collinearity import build_collinearity_error
from qrci._data.containers import as_floats
from qrci._data.model_data import ModelData
from qrci._estimators.lasso_tuning import RULES
from qrci._solver.lasso import ColumnScales
from qrci._typing import Array, ColumnLike, TermsLike
from qrci._validation import MAX_TAUS, check_choice, check_size
from qrci.errors import InputError

# The name of a rule, one value, or a sequence of values.
type AlphaLike = str | float | Sequence[float] | Array
# One weight for each column, weights by term, or "adaptive".
type PenaltyWeightsLike = ColumnLike | Mapping[Any, float] | str


def read_alpha(alpha: Any) -> str | float | Array:
    """Return the name of a rule, a number, or several numbers in decreasing order."""
    if isinstance(alpha, str):
        check_choice(alpha, "rule for alpha", RULES)
        return alpha
    values = np.array(alpha if np.ndim(alpha) or np.isscalar(alpha) else np.asarray(alpha)[()])
    items = values.ravel().tolist()
    is_numeric = all(isinstance(item, Real) and not isinstance(item, bool) for item in items)
    is_vector = is_numeric and values.ndim <= 1 and values.size > 0
    if not is_vector or not 0 <= values.min() <= values.max() < np.inf:
        raise InputError(
            "alpha must be 'cv', 'bic', 'pivotal', a finite number from 0 up, or a sequence of "
            f"such numbers; not {alpha!r}."
        )
    if len(np.unique(values)) < values.size:
        raise InputError(
            "A sequence of alphas is a path, and must not contain duplicates. For a penalty on "
            "each column, use penalty_weights."
        )
    check_size(values.size, MAX_TAUS, "values of alpha")
    return np.unique(values.astype(float))[::-1] if values.ndim else float(values)


def read_penalty_factors(
    data: ModelData, unpenalized: TermsLike | None, weights: PenaltyWeightsLike | None
) -> Array:
    """Return the factor on each column's penalty: its weight, or 0 if it is unpenalised."""
    factors = np.ones(len(data.names))
    if isinstance(weights, str):
        check_choice(weights, "penalty_weights", ["adaptive"])
    elif isinstance(weights, Mapping | pd.Series):
        values = as_floats([value for _, value in weights.items()], "penalty_weights")
        indices = {name: [j] for j, name in enumerate(data.names)}
        for (term, _), value in zip(weights.items(), values, strict=True):
            factors[indices.get(term) or data.design_spec.find_columns([term])] = value
    elif weights is not None:
        if np.shape(weights) != factors.shape:
            raise InputError(
                f"penalty_weights needs a value for each of the {len(factors):,} columns, any "
                "intercept included; or a dict by name; or 'adaptive'."
            )
        factors[:] = as_floats(weights, "penalty_weights")
    if not (factors >= 0).all():
        raise InputError("penalty_weights must be 0 or more, and not missing.")
    terms: Any = [unpenalized] if np.isscalar(unpenalized) else unpenalized
    if terms is not None and len(terms):
        factors[data.design_spec.find_columns(terms)] = 0
        # A full vector of weights has a value for every column, so only a dict can conflict.
        for term in terms if isinstance(weights, Mapping) else ():
            if dict[Any, Any](weights).get(term):  # type: ignore[arg-type]
                raise InputError(
                    f"penalty_weights[{term!r}] has no effect, since unpenalized names that term. "
                    "Omit one of them."
                )
    return factors


def compute_penalties(
    data: ModelData, scales: ColumnScales, factors: Array, *, standardize: bool
) -> Array:
    """Return each column's penalty: 0 if it is unpenalised, and infinite if it is excluded."""
    penalties = scales.compute_penalties(factors, standardize=standardize)
    free_columns = np.flatnonzero(penalties == 0)
    problem = data.problem.select_columns(free_columns)
    names = [data.names[j] for j in free_columns]
    if len(names) > len(problem.y):
        raise InputError(
            f"{len(names):,} unpenalised columns are too many for {len(problem.y):,} rows."
        )
    if names and problem.design.find_singularity() is not None:
        terms = {name: range(j, j + 1) for j, name in enumerate(names)}
        advice = "Unpenalised columns must be independent: penalise it, or leave it out."
        absorbed_names = [factor.name for factor in data.absorbed]
        raise build_collinearity_error(problem, names, terms, absorbed_names, advice)
    return penalties
