"""Checks that a user's function computes the same values in prediction as it did in training.

A prediction must depend neither on the other rows in its batch nor on state that has changed since
the fit. State that can be copied is copied at the fit. To detect any other dependence, a sample of
training rows is evaluated together with the new rows, and must reproduce its training values.
"""

import copy
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qrci._formula.scope import resolve_name
from qrci._typing import Array
from qrci.errors import InputError

# The number of evenly spaced reference rows is limited, since each prediction evaluates them.
_MAX_SPACED_ROWS = 500
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

type Columns = Mapping[Any, Any]
# The key of the row index in a `Columns` mapping. No column can have this name.
INDEX_KEY = ...


def freeze_value(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """Copy a container, or a user's function with the globals and closure cells that it reads."""
    memo = {} if memo is None else memo
    if isinstance(value, np.ndarray | pd.Series | pd.DataFrame | list | dict | set):
        return copy.copy(value) if isinstance(value, list | dict | set) else value.copy()
    if not isinstance(value, FunctionType):
        return value
    if (code := value.__code__).co_filename.startswith(_LIBRARY_DIRECTORIES):
        return value
    if id(value) not in memo:
        scope, cells = value.__globals__, value.__closure__ or ()
        frozen_globals = {"__name__": scope.get("__name__")}
        frozen_cells = tuple(CellType() for _ in cells)
        frozen = FunctionType(code, frozen_globals, None, value.__defaults__, frozen_cells or None)
        frozen.__kwdefaults__, frozen.__dict__ = value.__kwdefaults__, value.__dict__
        memo[id(value)] = frozen
        for name in filter(scope.__contains__, _iterate_names(code)):
            # A lazy import that fails stays undefined, since the function may never use it.
            with suppress(InputError):
                frozen_globals[name] = freeze_value(resolve_name(scope, name), memo)
        for frozen_cell, cell in zip(frozen_cells, cells, strict=True):
            with suppress(ValueError):  # the variable is not yet assigned
                frozen_cell.cell_contents = freeze_value(cell.cell_contents, memo)
    return memo[id(value)]


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in ``code`` and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


class ReferenceRows(NamedTuple):
    """A sample of training rows, and a function's values for them.

    The first ``extreme_count`` rows are the extremes, which are also checked one at a time.
    """

    columns: Columns
    values: Any
    extreme_count: int

    @classmethod
    def from_training_values(cls, columns: Columns, values: Any) -> ReferenceRows:
        """Select evenly spaced rows and each numeric column's extremes, which reveal clipping."""
        n = len(values)
        numeric = [
            x for key, x in columns.items() if key is not INDEX_KEY and x.dtype.kind in "iuf"
        ]
        extremes = [n - 1, *(i for x in numeric for i in (x.argmin(), x.argmax()))]
        rows = np.concatenate([extremes, np.arange(0, n, n // _MAX_SPACED_ROWS + 1)])
        return cls({name: x[rows] for name, x in columns.items()}, values[rows], len(extremes))

    def evaluate_checked(
        self, function: Callable[[Columns], Any], new_columns: Columns, message: str
    ) -> Any:
        """Return ``function(new_columns)``. Raise ``message`` if a reference value has changed."""
        for i in range(self.extreme_count):
            try:
                actual = function({name: x[i : i + 1] for name, x in self.columns.items()})
            except InputError:
                continue  # a valid function may still fail on a single row
            if not _is_close(actual, self.values[i : i + 1], self.values):
                raise InputError(message)
        reference_count = len(self.values)
        actual = function(
            {name: _concatenate_columns(x, new_columns[name]) for name, x in self.columns.items()}
        )
        if not _is_close(actual[:reference_count], self.values, self.values):
            raise InputError(message)
        return actual[reference_count:]


def _concatenate_columns(first: Any, second: Any) -> Any:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.concatenate([first, second])
    if isinstance(first, pd.Index):
        return first.append(second)
    return pd.concat([pd.Series(first), pd.Series(second)]).array


def _is_close(actual: Any, expected: Any, reference: Any) -> bool:
    """Compare floats to within rounding, relative to the range of ``reference``; others exactly."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return False
    if not actual.dtype.kind == expected.dtype.kind == "f":
        return bool((actual.astype(object) == expected.astype(object)).all())
    # SIMD instructions may round differently in a batch of another length.
    tolerance: Array = 1e-10 * np.ptp(np.asarray(reference), axis=0) + 1e-14 * np.abs(expected)
    return bool((np.abs(actual - expected) <= tolerance).all())
