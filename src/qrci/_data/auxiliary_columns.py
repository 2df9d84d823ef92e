"""The columns that accompany a design: weights, clusters, times, keys, factors and named others."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qrci._data.absorbed import AbsorbedFactor, build_absorbed_factor
from qrci._data.containers import (
    Table,
    as_column,
    as_columns,
    as_floats,
    get_common_index,
    is_real_numpy_dtype,
)
from qrci._data.labels import Labels, read_labels
from qrci._data.row_selection import GroupKeys, RowSelection, select_rows
from qrci._data.survey_design import SurveyDesign
from qrci._data.survey_replicates import ReplicateColumns, ReplicateSample, read_replicate_sample
from qrci._data.survey_strata import StratifiedSample, read_stratified_sample
from qrci._data.times import read_times
from qrci._typing import Array, ColumnLike, FactorsLike
from qrci.errors import InputError

# Converts an argument's column to floats, with NaN where it is missing, given the argument's name.
type ColumnReader = Callable[[Any, str], Array]

_SURVEY_ADVICE = {
    "weights": "Pass them as SurveyDesign(weights=...).",
    "freq_weights": "Repeat the rows, or multiply SurveyDesign's weights by the frequencies.",
    "groups": "Pass the clusters as SurveyDesign(psu=...). Replicate weights already contain them.",
    "time": "Omit it: a PSU's rows may have any dependence, so pass the same PSU in every wave.",
}


def read_factors(values: Any, role: str) -> dict[Any, Any]:
    """Return the columns of ``absorb=`` or ``by=``, by name. A MultiIndex gives one per level."""
    if isinstance(values, pd.MultiIndex):
        values = [values.get_level_values(k) for k in range(values.nlevels)]
    return as_columns(values, role)


def _is_column_names(values: Any, table: Table | None) -> bool:
    """Return whether ``values`` names columns. A list as long as the table may hold values."""
    if table is None or not isinstance(values, list | tuple):
        return isinstance(values, str)
    if not all(isinstance(value, str) for value in values):
        return False
    return len(values) != len(table) or set(values) <= set(table.variables)


def _resolve_column(values: Any, table: Table | None, role: str) -> Any:
    """Return the table's column if ``values`` is a name, and otherwise ``values``."""
    if table is None or not isinstance(values, str):
        return values
    table.require_columns([values], suffix=f" for {role}")
    return table[values]


class FactorColumns:
    """The label columns that ``absorb`` or ``by`` gives or names, and the ``terms`` they form.

    A variable is ``derived`` if it has the name of a column of the table but other values.
    """

    def __init__(self, values: Any, table: Table | None, role: str) -> None:
        self.table, self.role = table, role
        self.variables: dict[Any, Any] = {}
        self.terms: list[tuple[Any, ...]] = []
        self.derived: set[Any] = set()
        is_list = isinstance(values, list | tuple)
        item_types = set(map(type, values)) if is_list else set()
        is_mixed = str in item_types and not item_types.isdisjoint({pd.Series, np.ndarray})
        if _is_column_names(values, table) or is_mixed:
            for item in values if is_list else [values]:
                (self._add_name if isinstance(item, str) else self._add_values)(item)
        elif values is not None and not (is_list and not values):
            self._add_values(values)

    def _add_name(self, name: str) -> None:
        if self.table is None:
            raise InputError(
                f"Without a formula, {self.role} takes the factors' values, not a name."
            )
        parts = [name] if name in self.table.variables else map(str.strip, name.split(":"))
        self.add_factor({part: _resolve_column(part, self.table, self.role) for part in parts})

    def _add_values(self, values: Any) -> None:
        for name, column in read_factors(values, self.role).items():
            self.add_factor({name: column})
            if self.table is not None and name in self.table.variables:
                passed, stored = (pd.Series(as_column(x, name)) for x in (column, self.table[name]))
                self.derived |= set() if passed.equals(stored) else {name}

    def add_factor(self, columns: dict[Any, Any]) -> None:
        """Add the interaction of ``columns`` as one factor."""
        if set(columns) in map(set, self.terms):
            usage = "absorbed" if self.role == "absorb" else "a key"
            raise InputError(f"{':'.join(map(str, columns))!r} is {usage} twice.")
        self.variables |= columns
        self.terms.append(tuple(columns))

    def add_random_factor(self, columns: dict[Any, Any]) -> None:
        """Add the factor of a term ``(1 | g)``."""
        if set(columns) in map(set, self.terms):
            raise InputError(f"The formula has (1 | {':'.join(map(str, columns))}) twice.")
        self.add_factor(columns)

    def read_labels(self, missing_masks: dict[Any, Array]) -> dict[Any, Labels]:
        """Return each variable's labels, and add its missing rows to ``missing_masks``."""
        labels = {name: read_labels(x, repr(name), sort=True) for name, x in self.variables.items()}
        for name, (codes, _) in labels.items():
            missing_masks[name] = (codes < 0) | missing_masks.get(name, False)
        return labels

    def build_factor(
        self, term: tuple[Any, ...], labels: dict[Any, Labels]
    ) -> tuple[AbsorbedFactor, Array]:
        """Return the factor of one term, and each row's level in it."""
        factor, codes = build_absorbed_factor(term, [labels[name] for name in term])
        return factor._replace(is_derived=term[0] in self.derived), codes


def _require_column(values: Any, table: Table | None, role: str) -> Any:
    """Return `_resolve_column`, but raise for a name that there is no table to resolve."""
    if table is None and isinstance(values, str):
        raise InputError(f"Without a formula, {role} takes values, not the name {values!r}.")
    return _resolve_column(values, table, role)


class SurveyColumns:
    """The columns of a `SurveyDesign`. ``others`` are the model's arguments that it replaces."""

    def __init__(self, design: SurveyDesign, table: Table | None, **others: Any) -> None:
        if not isinstance(design, SurveyDesign):
            raise TypeError(
                "survey must be a SurveyDesign, such as SurveyDesign(weights='w', psu='psu'); got "
                f"{type(design).__name__}."
            )
        for role, values in others.items():
            if values is not None:
                raise InputError(f"survey cannot be used with {role}. {_SURVEY_ADVICE[role]}")
        self.design = design
        self.columns = {
            role: _require_column(values, table, role)
            for role in ("weights", "strata", "psu", "fpc")
            if (values := getattr(design, role)) is not None
        }
        self.fpc = self.columns.pop("fpc") if isinstance(design.fpc, Real) else None
        self.replicates = self._resolve_replicates(design.replicate_weights, table)

    def _resolve_replicates(self, values: Any, table: Table | None) -> Array | dict[Any, Any]:
        if values is None:
            return {}
        if type(values) is np.ndarray and values.ndim == 2 and is_real_numpy_dtype(values.dtype):
            return values
        if isinstance(values, pd.Index | pd.Series | np.ndarray) and values.ndim == 1:
            values = values.tolist()
        role, weights = "replicate_weights", self.design.weights
        if isinstance(values, list | tuple) and all(isinstance(name, str) for name in values):
            if table is None:
                raise InputError(f"Without a formula, {role} takes values, not names.")
            table.require_columns(values, suffix=f" for {role}")
            if len(set(values)) < len(values):
                raise InputError(f"{role} names a column twice. List each replicate once.")
            columns = {name: table[name] for name in values}
        else:
            columns = as_columns(values, role)
        if isinstance(weights, str) and weights in columns:
            raise InputError(f"{role} include the full sample's weights, {weights!r}. Omit those.")
        return columns

    def name_columns(self) -> dict[str, Any]:
        """Return all the columns, under the names that messages use."""
        if isinstance(self.replicates, np.ndarray):
            return self.columns | {"replicate_weights": self.replicates}
        replicates = {f"the replicate {name!r}": x for name, x in self.replicates.items()}
        return self.columns | replicates

    def read_sample(self, rows: RowSelection) -> StratifiedSample | ReplicateSample:
        """Read the whole design, for a model of the selected ``rows``."""
        is_used = np.ones(len(rows.index), dtype=bool) if rows.row_mask is None else rows.row_mask
        if self.design.replicate_weights is not None:
            assert rows.weights is not None
            replicates = ReplicateColumns(self.replicates)
            return read_replicate_sample(self.design, replicates, is_used, rows.weights)
        columns = dict(self.columns)
        if self.fpc is not None:
            columns["fpc"] = np.full(len(is_used), self.fpc)
        return read_stratified_sample(columns, is_used, self.design.df)


class SelectedRows(NamedTuple):
    """The rows to use, with their absorbed factors and levels, and their named columns."""

    rows: RowSelection
    absorbed: list[tuple[AbsorbedFactor, Array]]
    auxiliary: dict[str, Array]


class AuxiliaryColumns:
    """A model's column arguments. With a ``table``, each may be given by name.

    One of ``named`` may also be a number, and is converted by any function in ``readers``.
    """

    def __init__(
        self,
        weights: ColumnLike | None = None,
        freq_weights: ColumnLike | None = None,
        groups: FactorsLike | None = None,
        absorb: FactorsLike | None = None,
        time: ColumnLike | None = None,
        by: FactorsLike | None = None,
        table: Table | None = None,
        named: Mapping[str, Any] | None = None,
        readers: Mapping[str, ColumnReader] | None = None,
        *,
        survey: SurveyDesign | None = None,
        subpopulation: ColumnLike | None = None,
    ) -> None:
        self.survey = None
        if survey is not None:
            self.survey = SurveyColumns(
                survey, table, weights=weights, freq_weights=freq_weights, groups=groups, time=time
            )
            weights = survey.weights
        self.subpopulation = _require_column(subpopulation, table, "subpopulation")
        weight_arguments = {"weights": weights, "freq_weights": freq_weights}
        if time is not None and not isinstance(time, str) and _is_column_names(time, table):
            raise InputError("time takes one column. Join a year and a month with pd.to_datetime.")
        self.table = table
        self.time = _resolve_column(time, table, "time")
        self.weights = {
            role: _resolve_column(values, table, role) for role, values in weight_arguments.items()
        }
        self.weight_names = {
            role: values if isinstance(values, str) else None
            for role, values in weight_arguments.items()
            if values is not None
        }
        self.groups = {} if groups is None else self._read_cluster_columns(groups)
        self.absorbed = FactorColumns(absorb, table, "absorb")
        self.keys = FactorColumns(by, table, "by")
        named = {role: x for role, x in (named or {}).items() if x is not None}
        self.readers = readers or {}
        self.constants = {role: x for role, x in named.items() if isinstance(x, Real | np.bool_)}
        self.named = {
            role: self._list_columns(x, role)
            for role, x in named.items()
            if role not in self.constants
        }
        self.auxiliary_sources = {
            role: x if isinstance(x, str) else float(x) if role in self.constants else None
            for role, x in named.items()
        }
        if by is not None and not self.keys.terms:
            raise InputError("by needs at least one key.")
        if time is not None and len(self.groups) > 1:
            raise InputError("With time, groups takes one column: the series that each row is in.")

    def _list_columns(self, values: Any, role: str) -> list[Any]:
        """Return the columns of an argument: one or several, by name or by value."""
        table = self.table
        is_short_list = isinstance(values, list | tuple) and len(values) <= 2
        if is_short_list or (not isinstance(values, str) and _is_column_names(values, table)):
            values = [_resolve_column(item, table, role) for item in values]
        return list(as_columns(_require_column(values, table, role), role).values())

    def _read_cluster_columns(self, groups: Any) -> dict[str, Any]:
        columns = self._list_columns(groups, "groups")
        if not 1 <= len(columns) <= 2:
            raise InputError("groups takes one column, or two for two-way clusters.")
        return _name_columns("groups", columns)

    def select_rows(
        self, inputs: dict[Any, Any], missing_masks: dict[Any, Array], missing: str
    ) -> SelectedRows:
        """Check that all columns are aligned with ``inputs``, and drop the unusable rows."""
        columns = {f"the absorbed {name!r}": x for name, x in self.absorbed.variables.items()}
        columns |= {f"the key {name!r}": x for name, x in self.keys.variables.items()}
        for role, parts in self.named.items():
            columns |= _name_columns(role, parts)
        columns["subpopulation"] = self.subpopulation
        if self.survey is not None:
            columns |= self.survey.name_columns()
        index = get_common_index(
            {**inputs, **self.weights, **self.groups, **columns, "time": self.time}
        )
        missing_masks = dict(missing_masks)
        labels = self.absorbed.read_labels(missing_masks)
        key_labels = self.keys.read_labels(missing_masks)
        constants = {role: [np.full(len(index), x)] for role, x in self.constants.items()}
        numeric = {
            role: np.column_stack([self.readers.get(role, as_floats)(x, role) for x in parts])
            for role, parts in (self.named | constants).items()
        }
        times = None if self.time is None else read_times(self.time)
        for role, values in (numeric | ({} if times is None else {"time": times[:, None]})).items():
            missing_masks[role] = np.isnan(values).any(axis=1) | missing_masks.get(role, False)
        rows = select_rows(
            index,
            missing_masks,
            missing,
            groups=self.groups,
            subpopulation=self.subpopulation,
            **self.weights,
        )
        rows = replace(
            rows,
            times=None if times is None else rows.take_rows(times),
            keys=self._build_keys(key_labels, rows) if key_labels else None,
            weight_names=self.weight_names,
            auxiliary_sources=self.auxiliary_sources,
            survey=None if self.survey is None else self.survey.read_sample(rows),
        )
        labels = {name: x._replace(codes=rows.take_rows(x.codes)) for name, x in labels.items()}
        return SelectedRows(
            rows,
            [self.absorbed.build_factor(term, labels) for term in self.absorbed.terms],
            {role: rows.take_rows(x if x.shape[1] > 1 else x[:, 0]) for role, x in numeric.items()},
        )

    def _build_keys(self, labels: dict[Any, Labels], rows: RowSelection) -> GroupKeys:
        """Return the groups of ``by``. One whose rows are all dropped is kept, to be reported."""
        if rows.row_mask is None:
            return GroupKeys(*self.keys.build_factor(tuple(labels), labels))
        has_key = np.all([x.codes >= 0 for x in labels.values()], axis=0)
        labels = {name: x._replace(codes=x.codes[has_key]) for name, x in labels.items()}
        factor, codes = self.keys.build_factor(tuple(labels), labels)
        return GroupKeys(factor, codes[rows.row_mask[has_key]])


def _name_columns(role: str, columns: list[Any]) -> dict[str, Any]:
    """Return an argument's columns under the names that messages use."""
    if len(columns) == 1:
        return {role: columns[0]}
    return {f"{role}[{k}]": column for k, column in enumerate(columns)}
