"""Name resolution: the column, constant or function that each name in a formula refers to."""

import math
import unicodedata
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from qrci._data.containers import Table, as_table
from qrci._data.error_hints import get_function_advice, get_name_advice
from qrci._formula import parser
from qrci._formula.additive_syntax import SmoothSpec, split_random_terms, split_smooths
from qrci._formula.consistency_check import freeze_value
from qrci._formula.factor import Factor
from qrci._formula.scope import resolve_name
from qrci._formula.transforms import LIBRARY, PATSY_BUILTINS
from qrci._validation import suggest_choices
from qrci.errors import InputError


@dataclass(eq=False)
class Namespace:
    """The bindings of a formula's names. A name without a binding comes from `LIBRARY`.

    Attributes
    ----------
    variables : dict
        The columns, whether from the data or from the caller's scope.
    constants, functions : dict
        Snapshots of the other values and of the functions from the caller's scope.
    column_aliases : dict
        The column name for each identifier that Python's NFKC normalisation has changed.
    dotted_columns : dict
        For each factor's code, the dotted names in it that are columns, such as Sepal.Length.
    """

    variables: dict[Any, Any] = field(default_factory=dict)
    constants: dict[Any, Any] = field(default_factory=dict)
    functions: dict[str, Any] = field(default_factory=dict)
    column_aliases: dict[Any, Any] = field(default_factory=dict)
    dotted_columns: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def __getstate__(self) -> bytes:
        # The standard pickle cannot serialise the modules and lambdas from the caller's scope.
        return bytes(cloudpickle.dumps([getattr(self, item.name) for item in fields(self)]))

    def __setstate__(self, state: bytes) -> None:
        Namespace.__init__(self, *cloudpickle.loads(state))

    def register_factors(self, codes: Iterable[str], column_names: Iterable[Any]) -> None:
        """Record which dotted names in each factor are among ``column_names``."""
        columns = set(column_names)
        for code in codes:
            self.dotted_columns[code] = tuple(
                name for name in parser.find_dotted_names(code) if name in columns
            )

    def compile_factor(self, code: str, source: str | None = None) -> parser.Expression:
        """Compile the factor ``code``, or ``source`` if that is a part or a rewrite of it."""
        expression = parser.compile_factor(source or code, self.dotted_columns[code])
        if not self.column_aliases:
            return expression
        names = tuple(self.column_aliases.get(name, name) for name in expression.value_names)
        return expression._replace(value_names=names)

    def create_factor(self, code: str) -> Factor:
        """Return an untrained factor, bound to its constants and functions."""
        expression = self.compile_factor(code)
        constants = {
            name: self.constants[name] if name in self.constants else LIBRARY[name]
            for name in expression.value_names
            if name not in self.variables
        }
        return Factor(expression, constants, ChainMap(self.functions, LIBRARY))


class ResolvedFormula(NamedTuple):
    """A parsed formula and the bindings of its names. ``response`` is the code left of the ~.

    ``terms`` are the linear terms. ``smooths`` is None unless the model is additive.
    """

    text: str
    response: str
    terms: tuple[parser.Term, ...]
    namespace: Namespace
    smooths: tuple[SmoothSpec, ...] | None = None


def resolve_formula(
    formula: str,
    table: Table,
    scope: Mapping[str, Any],
    on_absorbed: Callable[[dict[Any, Any]], None],
    *,
    additive: bool = False,
) -> ResolvedFormula:
    """Parse ``formula``, and look up its names in ``table``, then ``scope``, then `LIBRARY`.

    ``on_absorbed`` receives the columns of each term after the ``|``, which are not stored. If
    ``additive``, those are the terms ``(1 | g)``, and ``s`` is a smooth whatever ``scope`` defines.
    """
    if not isinstance(formula, str):
        type_name = type(formula).__name__
        raise InputError(f"formula must be a string, such as 'y ~ x', not {type_name}.")
    split_formula = split_random_terms if additive else parser.split_at_bar
    regression_part, absorbed_terms = split_formula(formula)
    response, terms = parser.parse_terms(regression_part)
    terms, smooths = split_smooths(regression_part, terms, scope) if additive else (terms, None)
    all_terms = [*terms, *(smooth.factor_codes for smooth in smooths or ())]
    codes = dict.fromkeys([response, *(code for term in all_terms for code in term)])
    namespace = Namespace()
    namespace.register_factors(codes, table.variables)
    resolver = _Resolver(namespace, table, scope)
    for term in absorbed_terms:
        on_absorbed(dict(map(resolver.resolve_absorbed_variable, term)))
    for code in codes:
        expression = namespace.compile_factor(code)
        if additive and "s" in expression.function_names:
            raise InputError(
                f"A smooth must be a separate term to the right of ~, but {code!r} contains one. "
                "Transform its argument instead, as in s(log(x))."
            )
        for name in expression.value_names:
            resolver.bind_value(name, expression)
        for name in expression.function_names:
            resolver.bind_function(name)
    return ResolvedFormula(formula, response, terms, namespace, smooths)


class _Resolver:
    """Adds bindings to a namespace, from the data and from the caller's scope."""

    def __init__(self, namespace: Namespace, table: Table, scope: Mapping[str, Any]) -> None:
        self.namespace, self.table, self.scope = namespace, table, scope
        self.column_names = set(table.variables)

    def bind_value(self, name: Any, expression: parser.Expression) -> None:
        """Bind a name that ``expression`` reads, to a column or to a value in the scope."""
        if name not in self.column_names:
            # Python normalises identifiers to NFKC: a micro sign becomes a mu, for example.
            for column in self.table.variables:
                if isinstance(column, str) and unicodedata.normalize("NFKC", column) == name:
                    self.namespace.column_aliases[name] = name = column
                    break
        if name in self.column_names:
            self.namespace.variables[name] = self.table[name]
        else:
            self._bind_scope_value(name, expression)

    def _bind_scope_value(self, name: Any, expression: parser.Expression) -> None:
        value = resolve_name(self.scope, name)
        advice = get_name_advice(str(name), expression.code, self.column_names)
        # Stata's i.g is still a mistake if a loop variable i is in scope: it has no attribute g.
        if advice and (value is None or np.isscalar(value)):
            raise InputError(f"The data have no column {name!r}. {advice}")
        shape, row_count = getattr(value, "shape", None), len(self.table)
        is_lookup_table = name in expression.lookup_tables
        must_be_column = name in expression.required_columns
        if shape == (row_count,) and not is_lookup_table:
            self.namespace.variables[name] = value
        elif must_be_column and isinstance(value, list | np.ndarray):
            raise InputError(
                f"{name!r} is not a column of the data, nor an array of shape ({row_count},)."
            )
        elif must_be_column or (name not in self.scope and name not in LIBRARY):
            suggestion = suggest_choices(name, self.table.variables)
            raise InputError(f"The data have no column {name!r}.{suggestion}")
        elif (
            isinstance(shape, tuple)
            and shape[:1] == (row_count,)
            and (not is_lookup_table or as_table(value) is not None)
        ):
            raise InputError(
                f"The formula reads the table {name!r}. Name columns of the data instead."
            )
        elif name in self.scope:
            self.namespace.constants[name] = freeze_value(value)

    def bind_function(self, name: str) -> None:
        """Bind the caller's function, unless the library's function of that name supersedes it."""
        function = resolve_name(self.scope, name)
        is_superseded = name in LIBRARY and (
            name in ("C", "I")
            or function is PATSY_BUILTINS.get(name)
            or function is getattr(math, name, None)
        )
        if callable(function) and not is_superseded:
            self.namespace.functions[name] = freeze_value(function)
        elif name not in LIBRARY:
            advice = get_function_advice(name) or (f"Write np.{name}." if hasattr(np, name) else "")
            raise InputError(f"The formula calls {name!r}, which is not defined. {advice}".strip())

    def resolve_absorbed_variable(self, code: str) -> tuple[Any, Any]:
        """Return the name and the column of a variable after the ``|``, without binding it."""
        name = parser.strip_categorical_call(code)
        expression = parser.compile_factor(name, (name,) if name in self.column_names else ())
        if not expression.is_name:
            raise InputError(
                f"A term after | must be a column or an interaction such as a:b; got {code!r}. "
                "Make it a column first. For a logical or, write I(a | b)."
            )
        self.bind_value(expression.value_names[0], expression)
        return self.namespace.variables.popitem()
