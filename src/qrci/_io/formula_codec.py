"""Conversion of a trained formula to and from JSON-compatible values.

A saved file is not trusted. Its code is parsed, and runs only if it consists of columns, constants,
operators, and calls to numpy's elementwise functions, to the formula library or to functions that
the caller passes. So it cannot access an attribute, import a module or define a function.
`operation_limits` bounds the memory and time that the code can use.
"""

import ast
import math
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from qrci._formula import parser
from qrci._formula.coding import Coding
from qrci._formula.consistency_check import INDEX_KEY
from qrci._formula.factor import Factor
from qrci._formula.formula import Formula
from qrci._formula.namespace import Namespace, ResolvedFormula
from qrci._formula.scope import resolve_name
from qrci._formula.smooth import list_smooth_terms
from qrci._formula.transforms import (
    LIBRARY,
    PATSY_BUILTINS,
    SAFE_NAMES,
    TRANSFORM_CLASSES,
    is_stateful_transform,
)
from qrci._io.json_codec import (
    decode_array,
    decode_labels,
    decode_value,
    encode_labels,
    encode_value,
    require_type,
)
from qrci._io.operation_limits import (
    CHECK_FUNCTIONS,
    MAX_VALUE_SIZE,
    add_size_check,
    insert_size_checks,
    require_size,
)
from qrci._io.smooth_codec import decode_smooth, encode_smooth
from qrci._validation import format_items
from qrci.errors import FormatError, InputError, SizeLimitError

_NUMPY_FUNCTIONS = {
    *(name for name, f in vars(np).items() if isinstance(f, np.ufunc) and f.signature is None),
    *("where", "clip", "round", "sinc", "digitize", "isin", "interp"),
}
_NUMPY_CONSTANTS = {"pi", "e", "inf"}
_COMPOUND_NODES = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.List, ast.Tuple)
_LEAF_NODES = (ast.operator, ast.unaryop, ast.cmpop, ast.Load, ast.Constant)
_DTYPES = {"b": "bool", "i": "int64", "u": "uint64", "f": "float64"}
_CHECKED_NUMPY = SimpleNamespace(
    {name: add_size_check(getattr(np, name)) for name in _NUMPY_FUNCTIONS},
    **{name: getattr(np, name) for name in _NUMPY_CONSTANTS},
)
# patsy's classes and the stateful transforms are not elementwise, and `c` only builds a list.
_CHECKED_LIBRARY = {
    name: add_size_check(function)
    for name in SAFE_NAMES.difference(PATSY_BUILTINS, ["c", "factor"])
    if callable(function := LIBRARY[name]) and not is_stateful_transform(function)
}


def encode_formula(formula: Formula) -> dict[str, Any]:
    """Encode a formula without its rows. Raise if `SavedFormula` could not decode it."""
    if isinstance(formula, SavedFormula):
        return dict(formula.encoded)
    factors, namespace = formula.list_trained_factors(), formula.namespace
    used_names = {name for factor in factors for name in factor.expression.value_names}
    constants = {
        name: value
        for name, value in namespace.constants.items()
        if name in used_names and value is not LIBRARY.get(name, ...)
    }
    numpy_aliases = [name for name, value in constants.items() if value is np]
    constants = {name: value for name, value in constants.items() if value is not np}
    numpy_names = {id(getattr(np, name)): name for name in sorted(_NUMPY_FUNCTIONS)}
    encoded: dict[str, Any] = {
        "kind": "formula",
        "text": formula.text,
        "response": formula.response,
        "terms": [list(term) for term in formula.terms],
        "has_effects": formula.has_effects,
        "columns": formula.names,
        "spans": {term: [span.start, span.stop] for term, span in formula.slices.items()},
        "dummies": formula.categorical_terms,
        "variables": [
            _encode_variable(name, x) for name, x in formula.variables.items() if name in used_names
        ],
        "spelling": namespace.column_aliases,
        "numpy": numpy_aliases,
        "constants": [name for name, value in constants.items() if not callable(value)],
        "functions": {name: numpy_names.get(id(f)) for name, f in namespace.functions.items()},
        "factors": list(map(_encode_factor, factors)),
    }
    if formula.smooths:
        encoded["smooths"] = list(map(encode_smooth, formula.smooths))
        encoded["dropped_count"] = formula.dropped_count
    # Check the code before encoding the constants: its message explains a module or a dict better.
    _require_safe_code(encoded, InputError)
    encoded["constants"] = {name: encode_value(value) for name, value in constants.items()}
    SavedFormula(encoded, namespace.functions)
    return encoded


def _encode_variable(name: Any, column: Any) -> dict[str, Any]:
    if isinstance(column, pd.Categorical):
        kind = "ordered" if column.ordered else "category"
        return {
            "name": encode_value(name),
            "type": kind,
            "levels": encode_labels(column.categories),
        }
    return {"name": encode_value(name), "type": _DTYPES.get(column.dtype.kind, "object")}


def _decode_variable(encoded: Mapping[str, Any]) -> Any:
    """Return an empty column with the dtype to which new data are cast."""
    if (kind := encoded["type"]) in ("category", "ordered"):
        return pd.Categorical([], decode_labels(encoded["levels"]), kind == "ordered")
    return np.empty(0, kind if kind in _DTYPES.values() else object)


def _encode_factor(factor: Factor) -> dict[str, Any]:
    transforms = [call.transform for call in factor.transform_calls]
    if any(type(transform) not in TRANSFORM_CLASSES.values() for transform in transforms):
        raise InputError(
            f"The term {factor.code!r} cannot be saved: the state of a user-defined stateful "
            "transform is unknown. Compute it as a column, or use a stateless function."
        )
    return {
        "code": factor.code,
        "is_boolean": bool(factor.is_boolean),
        "levels": None if factor.levels is None else encode_labels(factor.levels),
        "transforms": [transform.get_state() for transform in transforms],
    }


def _decode_factor(encoded: Mapping[str, Any], namespace: Namespace) -> Factor:
    factor = namespace.create_factor(encoded["code"])
    factor.is_boolean = bool(encoded["is_boolean"])
    factor.levels = None if encoded["levels"] is None else decode_labels(encoded["levels"])
    if factor.levels is not None and (factor.levels.empty or not factor.levels.is_unique):
        raise ValueError(f"the levels of {factor.code!r} are empty or have duplicates")
    for call, state in zip(factor.transform_calls, encoded["transforms"], strict=True):
        _check_state(state)
        call.transform = call.transform_class()
        call.transform.set_state(**state)
    return factor


def _require_safe_code(encoded: Mapping[str, Any], error_type: type[Exception]) -> None:
    """Raise ``error_type`` if a factor has syntax or names that a saved formula does not allow."""
    data_names = {decode_value(variable["name"]) for variable in encoded["variables"]}
    # A dotted name is an attribute access unless it is a column.
    data_names |= {n for n in (*encoded["spelling"], *encoded["constants"]) if "." not in n}
    numpy_aliases = {"np", *encoded["numpy"]} - data_names
    value_names = (data_names | SAFE_NAMES) - numpy_aliases
    function_names = (SAFE_NAMES - {"np"}) | set(encoded["functions"])
    for code in (factor["code"] for factor in encoded["factors"]):
        tree = ast.parse(code, mode="eval").body
        unsafe_code = _find_unsafe_code(tree, value_names, function_names, numpy_aliases)
        if unsafe_code is None:
            # The argument of Q("name") is a string in the syntax tree, but is resolved as a name.
            quoted_names = parser.compile_factor(code, ()).required_columns
            unsafe_code = next((repr(n) for n in quoted_names if n not in data_names), None)
        if unsafe_code is not None:
            raise error_type(
                f"A saved formula may hold only arithmetic, numpy's elementwise functions and "
                f"qrci's transforms, but the term {code!r} contains {unsafe_code}. Compute it as a "
                "column, or wrap it in a function and pass that to load(functions=...)."
            )


def _find_unsafe_code(
    node: ast.AST,
    value_names: Collection[Any],
    function_names: Collection[str],
    numpy_aliases: Collection[str],
) -> str | None:
    """Return the source of the first subexpression of ``node`` that is not allowed, or None."""

    def is_numpy_attribute(candidate: ast.AST, attributes: Collection[str]) -> bool:
        return (
            isinstance(candidate, ast.Attribute)
            and getattr(candidate.value, "id", "") in numpy_aliases
            and candidate.attr in attributes
        )

    if isinstance(node, _LEAF_NODES) or is_numpy_attribute(node, _NUMPY_CONSTANTS):
        return None
    if isinstance(node, ast.Name | ast.Attribute):
        source = ast.unparse(node)
        is_name = all(part.isidentifier() for part in source.split("."))
        return None if is_name and source in value_names else source
    if isinstance(node, _COMPOUND_NODES):
        children = list(ast.iter_child_nodes(node))
    elif not isinstance(node, ast.Call) or any(keyword.arg is None for keyword in node.keywords):
        return ast.unparse(node)
    elif getattr(node.func, "id", "") in function_names or is_numpy_attribute(
        node.func, _NUMPY_FUNCTIONS
    ):
        children = [*node.args, *(keyword.value for keyword in node.keywords)]
    else:
        return ast.unparse(node.func)
    results = (_find_unsafe_code(c, value_names, function_names, numpy_aliases) for c in children)
    return next(filter(None, results), None)


class _SizeCheckedNamespace(Namespace):
    """A namespace whose factors check the size of each operation before they run it."""

    def compile_factor(self, code: str, source: str | None = None) -> parser.Expression:
        source = source or code
        return super().compile_factor(code, insert_size_checks(source))._replace(code=source)


def _decode_namespace(encoded: Mapping[str, Any], functions: Mapping[str, Any]) -> Namespace:
    variables = {
        decode_value(item["name"]): _decode_variable(item) for item in encoded["variables"]
    }
    column_aliases = dict(encoded["spelling"])
    if unknown_names := set(column_aliases.values()).difference(variables):
        raise ValueError(
            f"spelling refers to {format_items(unknown_names)}, which is not a variable"
        )
    constants = dict.fromkeys(["np", *encoded["numpy"]], _CHECKED_NUMPY)
    constants |= {name: decode_value(value) for name, value in encoded["constants"].items()}
    resolved = _CHECKED_LIBRARY | _resolve_functions(encoded["functions"], functions)
    namespace = _SizeCheckedNamespace(
        variables, constants, resolved | CHECK_FUNCTIONS, column_aliases
    )
    namespace.register_factors((factor["code"] for factor in encoded["factors"]), variables)
    return namespace


def _resolve_functions(
    numpy_names: Mapping[str, str | None], user_functions: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the function for each key of ``numpy_names``: numpy's, or the user's if it is None."""
    if unknown_names := set(numpy_names.values()) - {None, *_NUMPY_FUNCTIONS}:
        raise ValueError(
            f"{format_items(unknown_names)} is not one of numpy's elementwise functions"
        )
    functions = {
        name: resolve_name(user_functions, name)
        if numpy_name is None
        else getattr(_CHECKED_NUMPY, numpy_name)
        for name, numpy_name in numpy_names.items()
    }
    if missing := [name for name, function in functions.items() if not callable(function)]:
        raise InputError(
            f"The formula calls {format_items(missing)}, which a saved file cannot contain. "
            f"Pass it by name, as in load(path, functions={{{missing[0]!r}: {missing[0]}}})."
        )
    return functions


class SavedFormula(Formula):
    """A formula decoded from a file. It has trained factors, but no training rows.

    ``functions`` has the user-defined functions that the formula calls, by name.
    """

    def __init__(
        self, encoded: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]]
    ) -> None:
        _require_safe_code(encoded, FormatError)
        text = require_type(encoded["text"], str, "text")
        terms = tuple(map(tuple, encoded["terms"]))
        namespace = _decode_namespace(encoded, functions)
        factors = {item["code"]: _decode_factor(item, namespace) for item in encoded["factors"]}
        smooths = [decode_smooth(item, factors) for item in encoded.get("smooths", ())]
        specs = tuple(smooth.spec for smooth in smooths)
        super().__init__(ResolvedFormula(text, encoded["response"], terms, namespace, specs))
        self.smooths = smooths
        self.dropped_count = require_type(encoded.get("dropped_count", 0), int, "dropped_count")
        self.encoded, self._user_functions = encoded, functions
        self.has_effects = require_type(encoded["has_effects"], bool, "has_effects")
        # The saved names are kept, since the format of a level can change with pandas's version.
        self.names = [require_type(name, str, "a column name") for name in encoded["columns"]]
        term_count = len(terms) + sum(len(smooth.term_names) for smooth in smooths)
        self.slices = _decode_spans(encoded["spans"], term_count, len(self.names))
        self._check_smooth_spans()
        self.categorical_terms = [
            require_type(term, str, "a term in dummies") for term in encoded["dummies"]
        ]
        self._cache.factors = {code: factors[code] for code in (self.response, *self._factor_codes)}
        for factor in factors.values():
            if functions.keys().isdisjoint(factor.expression.function_names):
                _check_constants(factor)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.encoded, self._user_functions)

    def _check_smooth_spans(self) -> None:
        try:
            start = self.linear_count
        except SizeLimitError as error:
            raise FormatError(str(error)) from None
        for term in list_smooth_terms(self.smooths, start):
            if self.slices[term.name] != term.columns:
                raise ValueError(f"the span of {term.name!r} does not match its knots")

    def _create_coding(self, values: Mapping[str, Any]) -> Coding:
        """Check the coding, at the first prediction: contrasts are unknown until the code runs."""
        max_cell_count = max(MAX_VALUE_SIZE, len(self.names) ** 2)
        for term in self.terms:
            # patsy enumerates the cells of an interaction before its columns can be counted.
            cell_count = math.prod(_count_cells(values[code]) for code in term)
            description = f"The cell count of the term {':'.join(term)!r}"
            require_size(cell_count, description, max_cell_count)
        coding = super()._create_coding(values)
        if len(coding.names) != self.linear_count:
            raise FormatError(
                f"The saved formula produces {len(coding.names)} columns, not {self.linear_count}."
            )
        return coding


def _decode_spans(spans: Mapping[str, Any], term_count: int, column_count: int) -> dict[str, slice]:
    """Return each term's columns. Raise unless the spans partition the columns."""
    for term, span in require_type(spans, dict, "spans").items():
        if not isinstance(span, list) or list(map(type, span)) != [int, int]:
            raise ValueError(f"the span of {term!r} is {span!r:.60}, not [start, stop]")
    # A JSON tool may have sorted the keys.
    slices, stop = {}, 0
    for term in sorted(spans, key=spans.__getitem__):
        if spans[term][0] != stop:
            raise ValueError(f"the span of {term!r} starts at {spans[term][0]}, not {stop}")
        slices[term] = slice(stop, stop := max(spans[term]))
    if (len(slices), stop) != (term_count, column_count):
        raise ValueError(
            f"spans has {len(slices)} terms and {stop} columns, not {term_count} and {column_count}"
        )
    return slices


def _check_state(state: Mapping[str, Any]) -> None:
    """Require a transform's state to be numeric, with a degree consistent with its other values."""
    for value in state.values():
        if value is not None:
            decode_array(value, *np.shape(value))
    degree = require_type(state.get("degree", 0), int, "degree")
    require_size(degree, f"The degree {degree:,}")
    if state.get("raw") is False and len(state["steps"]) != degree:
        raise ValueError(f"poly has degree {degree} but {len(state['steps'])} steps")


def _check_constants(factor: Factor) -> None:
    """Evaluate a factor on zero rows, so that an oversized constant is reported on loading."""
    columns = dict.fromkeys(factor.variable_names, np.empty(0))
    try:
        factor.predict({INDEX_KEY: pd.RangeIndex(0)} | columns, None)
    except InputError as error:
        # Any other error may be caused by the empty columns, and is left to the first prediction.
        if isinstance(error.__cause__, FormatError):
            raise FormatError(f"In the term {factor.code!r:.80}: {error.__cause__}") from None


def _count_cells(values: Any) -> int:
    """Return the number of levels or columns in a factor's values."""
    if isinstance(values, pd.Categorical):
        return max(len(values.categories), 2)
    return 2 if values.dtype == bool else math.prod(values.shape[1:])
