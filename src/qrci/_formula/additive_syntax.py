"""Parsing of an additive model's terms: ``s(...)`` with its options, and ``(1 | g)``."""

import ast
import re
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from qrci._formula import parser
from qrci._formula.scope import resolve_name
from qrci._formula.smooth_basis import SHAPES
from qrci._formula.transforms import LIBRARY
from qrci._validation import suggest_choices
from qrci.errors import InputError

_OPTION_NAMES = ("k", "by", "shape", "cyclic", "penalty", "smoothing")
# The degree of the spline for each penalty.
_DEGREES = {"quadratic": 3, "total_variation": 1}


class SmoothSpec(NamedTuple):
    """A validated call to ``s``. ``variables`` and ``by`` are code, and ``k`` has one size each."""

    variables: tuple[str, ...]
    by: str | None
    k: tuple[int, ...] | None
    shape: tuple[str, ...]
    cyclic: tuple[float, float] | None
    penalty: str
    smoothing: float | None

    @property
    def name(self) -> str:
        """The call without any option but ``by``."""
        return _format_name(self.variables, self.by)

    @property
    def factor_codes(self) -> tuple[str, ...]:
        """The code of the arguments, and then of ``by``."""
        return self.variables if self.by is None else (*self.variables, self.by)

    @property
    def degree(self) -> int:
        """The degree of the spline."""
        return _DEGREES[self.penalty]

    @property
    def min_size(self) -> int:
        """The least k, and the least number of distinct values, for a nonzero penalty."""
        return max(self.degree + 1, 3)


def _format_name(variables: tuple[str, ...], by: str | None) -> str:
    return f"s({', '.join(variables)}{'' if by is None else f', by={by}'})"


def _as_tuple(value: Any) -> tuple[Any, ...]:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return tuple(value) if is_sequence else (value,)


def _is_finite_number(value: Any) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and bool(abs(value) <= sys.float_info.max)


def create_smooth_spec(
    variables: tuple[str, ...],
    by: str | None = None,
    k: Any = None,
    shape: Any = None,
    cyclic: Any = None,
    penalty: Any = "quadratic",
    smoothing: Any = None,
) -> SmoothSpec:
    """Validate the options of a smooth, from a formula or from a saved file."""

    def require(condition: object, message: str) -> None:
        if not condition:
            raise InputError(f"In {_format_name(variables, by)}, {message}")

    require(len(variables) in (1, 2), f"there must be 1 or 2 variables; got {len(variables)}.")
    require(len(set(variables)) == len(variables), "the two variables must differ.")
    shapes = () if shape is None else _as_tuple(shape)
    choices = [("penalty", penalty, list(_DEGREES))]
    choices += [("shape", item, list(SHAPES)) for item in shapes]
    for option, value, valid in choices:
        if not (isinstance(value, str) and value in valid):
            require(False, f"the {option} {value!r:.60} is unknown.{suggest_choices(value, valid)}")
    require(
        len({SHAPES[item][0] for item in shapes}) == len(shapes),
        f"shape={shape!r} is contradictory or repetitive. Combine at most one of 'increasing' and "
        "'decreasing' with one of 'convex' and 'concave'.",
    )
    if cyclic is not None:
        bounds = _as_tuple(cyclic)
        require(
            len(bounds) == 2 and all(map(_is_finite_number, bounds)) and bounds[0] < bounds[1],
            f"cyclic must be finite numbers (low, high) with low < high; got {cyclic!r:.60}.",
        )
        require(
            not shapes,
            f"shape={shape!r} contradicts cyclic={cyclic!r}: a periodic function of that shape is "
            "constant. Remove one of them.",
        )
        cyclic = float(bounds[0]), float(bounds[1])
    if smoothing is not None:
        require(
            _is_finite_number(smoothing) and smoothing > 0,
            f"smoothing must be a positive, finite number or None; got {smoothing!r:.60}.",
        )
        smoothing = float(smoothing)
    spec = SmoothSpec(variables, by, None, shapes, cyclic, penalty, smoothing)
    for option, value, is_set in (
        ("shape", shape, shapes),
        ("cyclic", cyclic, cyclic),
        ("penalty", penalty, penalty != "quadratic"),
    ):
        require(
            len(variables) == 1 or not is_set,
            f"{option}={value!r} is not supported: it requires a smooth of one variable.",
        )
    if k is None:
        return spec
    sizes = _as_tuple(k) * (len(variables) if np.isscalar(k) else 1)
    require(
        len(sizes) == len(variables)
        and all(isinstance(size, Integral) and int(size) >= spec.min_size for size in sizes),
        f"k must be an integer of at least {spec.min_size}, or one for each variable; "
        f"got {k!r:.60}.",
    )
    return spec._replace(k=tuple(map(int, sizes)))


def _evaluate_option(keyword: ast.keyword, code: str, scope: Mapping[str, Any]) -> Any:
    names = {node.id for node in ast.walk(keyword.value) if isinstance(node, ast.Name)}
    bindings = {name: LIBRARY[name] for name in names if name in LIBRARY}
    called = {getattr(getattr(node, "func", None), "id", None) for node in ast.walk(keyword.value)}
    for name in filter(scope.__contains__, names):
        # A variable named c must not hide the function in c(0, 24).
        if callable(value := resolve_name(scope, name)) or name not in called:
            bindings[name] = value
    try:
        return eval(compile(ast.Expression(keyword.value), "<formula>", "eval"), bindings)
    except Exception as error:
        raise InputError(
            f"In {code}, {ast.unparse(keyword)} cannot be computed: {error}. An option is a "
            "constant or a variable of the caller, and a string requires quotes."
        ) from error


def _parse_smooth(code: str, scope: Mapping[str, Any]) -> SmoothSpec | None:
    """Return the smooth that ``code`` specifies, or None if it is not a call to ``s``."""
    call = parser.parse_python(code).body
    if not isinstance(call, ast.Call) or getattr(call.func, "id", "") != "s":
        return None
    options: dict[str, Any] = {}
    columns = list(call.args)
    for keyword in call.keywords:
        if keyword.arg not in _OPTION_NAMES:
            name = keyword.arg or ast.unparse(keyword)
            suggestion = suggest_choices(name, _OPTION_NAMES)
            raise InputError(f"In {code}, the option {name!r} is unknown.{suggestion}")
        if keyword.arg in options:
            raise InputError(f"In {code}, the option {keyword.arg!r} appears twice.")
        if keyword.arg != "by":
            options[keyword.arg] = _evaluate_option(keyword, code, scope)
        elif (by := ast.unparse(keyword.value)) != "None":
            options["by"] = by
            columns.append(keyword.value)
    for node in columns:
        if isinstance(node, ast.Constant | ast.Starred):
            raise InputError(
                f"In {code}, {ast.unparse(node)} is not a column. Write columns without quotes and "
                "options by name, as in s(x, k=10, by=g)."
            )
    return create_smooth_spec(tuple(map(ast.unparse, call.args)), **options)


def split_smooths(
    text: str, terms: tuple[parser.Term, ...], scope: Mapping[str, Any]
) -> tuple[tuple[parser.Term, ...], tuple[SmoothSpec, ...]]:
    """Return the linear terms and the smooths among the ``terms`` of the formula ``text``."""
    specs = {code: spec for t in terms for code in t if (spec := _parse_smooth(code, scope))}
    for term in terms:
        if len(term) > 1 and not specs.keys().isdisjoint(term):
            raise InputError(
                f"A smooth cannot be in the interaction {':'.join(term)}. Write s(x, by=g) for a "
                "curve in each level or a varying coefficient, or s(x, z) for a surface."
            )
    # patsy merges identical terms, so they are counted in the text.
    code_by_key: dict[Any, str] = {}
    for code in filter(specs.__contains__, parser.list_written_codes(text)):
        variables, by = specs[code][:2]
        key = frozenset(variables), by and parser.strip_categorical_call(by)
        if key in code_by_key:
            raise InputError(
                f"The formula has the same smooth twice: {code_by_key[key]} and {code}. Remove one."
            )
        code_by_key[key] = code
    return tuple(term for term in terms if specs.keys().isdisjoint(term)), tuple(specs.values())


def _find_random_term(text: str) -> tuple[int, int, int] | None:
    """Return the start, the bar's offset and the end of the first ``(a | b)`` outside any call."""
    # For each open bracket, its offset if it groups terms, or None if it is part of Python code.
    brackets: list[int | None] = []
    bar_offset, bar_depth = 0, None
    for token in parser.BAR_OR_BRACKET.finditer(text):
        if token[0] in "([{":
            is_call = re.search(r"[\w)\]]\s*$", text[: token.start()])
            is_group = token[0] == "(" and not is_call and None not in brackets
            brackets.append(token.start() if is_group else None)
        elif token[0] in ")]}" and brackets:
            if (start := brackets.pop()) is not None and len(brackets) + 1 == bar_depth:
                return start, bar_offset, token.end()
        elif token[0] == "|" and bar_depth is None and brackets and None not in brackets:
            bar_offset, bar_depth = token.start(), len(brackets)
    return None


def split_random_terms(text: str) -> tuple[str, tuple[parser.Term, ...]]:
    """Return the formula without its random intercepts, and the factors of each of them."""
    text, absorbed_terms = parser.split_at_bar(text)
    if absorbed_terms:
        name = ":".join(absorbed_terms[0])
        raise InputError(
            f"An additive model cannot absorb {name!r} after a |. Write + (1 | {name}) for random "
            f"intercepts, or + {':'.join(f'C({code})' for code in absorbed_terms[0])} for dummies."
        )
    terms: list[parser.Term] = []
    while offsets := _find_random_term(text):
        start, bar_offset, end = offsets
        before, source, after = text[:start].rstrip(), text[start:end], text[end:].lstrip()
        group = text[bar_offset + 1 : end - 1].lstrip("|").strip()
        if text[start + 1 : bar_offset].strip() != "1":
            raise InputError(
                f"Random slopes, as in {source}, are not supported. Write (1 | {group}) for random "
                "intercepts, and an interaction for fixed slopes. For a logical or, write I(a | b)."
            )
        is_added = before.endswith(("~", "+")) and after[:1] in ("", "+", "-")
        brackets = parser.BAR_OR_BRACKET.findall(before)
        if not is_added or "~" not in before or brackets.count("(") != brackets.count(")"):
            raise InputError(f"{source} must be a separate term, as in y ~ x + {source}.")
        if not group or group.isdigit() or "|" in parser.BAR_OR_BRACKET.findall(group):
            raise InputError(f"{source} must have one |, followed by a factor, as in (1 | g).")
        terms += parser.split_at_bar(f"y ~ 1 | {group}")[1]
        text = f"{before[:-1]} {after}" if before.endswith("+") else f"{before} 1 {after}"
    return text, tuple(terms)
