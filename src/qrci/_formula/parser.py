"""Parsing of a formula into terms, and compilation of each factor's Python code."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import patsy
from patsy.parse_formula import parse_formula

from qrci._data.error_hints import get_random_effect_advice, get_syntax_advice
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import InputError

# The code of each factor in a term. The intercept has none.
type Term = tuple[str, ...]

# Subscripts that select from a column, whereas any other looks up a column's values in a table.
_SELECTION_SUBSCRIPTS = (ast.Slice, ast.Tuple, ast.Constant)
# A string literal is matched as one token, so that bars and brackets inside it are skipped.
BAR_OR_BRACKET = re.compile(r"""[|()\[\]{}]|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_INTERPOLATED_STRING = re.compile(r"""\b(r?[ft]|[ft]r)['"]""", re.IGNORECASE)


def _create_syntax_error(text: str, error: Exception) -> InputError:
    return InputError(f"The formula cannot be used: {error}\n{get_syntax_advice(text)}")


def _parse_with_patsy(text: str) -> tuple[Any, Any]:
    """Return patsy's parse tree and model description for ``text``."""
    try:
        for node in _iterate_nodes(tree := parse_formula(text)):
            if node.type == "PYTHON_EXPR":
                _require_same_strings(node.origin.relevant_code(), node.token.extra)
        return tree, patsy.ModelDesc.from_formula(tree)
    except (patsy.PatsyError, SyntaxError) as error:
        raise _create_syntax_error(text, error) from error


def _require_same_strings(source: str, respaced: str) -> None:
    """Raise if patsy changed an f-string or a t-string, whose literal text it reads as tokens."""
    if not _INTERPOLATED_STRING.search(source):
        return
    expected = ast.dump(ast.parse(source, mode="eval"))
    with suppress(SyntaxError):
        if ast.dump(ast.parse(respaced, mode="eval")) == expected:
            return
    raise InputError(
        f"The formula parser would change the f-string in {source} to {respaced}. Use str.format, "
        "as in '{}/{}'.format(a, b), or compute the term as a column first."
    )


def _extract_terms(description: Any) -> tuple[Term, ...]:
    return tuple(tuple(factor.code for factor in term.factors) for term in description.rhs_termlist)


@lru_cache(maxsize=256)
def split_at_bar(text: str) -> tuple[str, tuple[Term, ...]]:
    """Return the text before the top-level ``|``, and the absorbed terms after it."""
    bar_offsets, depth = [], 0
    for token in BAR_OR_BRACKET.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "|" and not depth:
            bar_offsets.append(token.start())
    if not bar_offsets:
        return text, ()
    regression_part = text[: bar_offsets[0]]
    absorbed_part = text[bar_offsets[0] + 1 :]
    if "~" in regression_part and re.search(r"[\w)]\s*~", absorbed_part):
        raise InputError(f"The formula {text!r} cannot be used. {get_syntax_advice(text)}")
    if len(bar_offsets) > 1 or "~" not in regression_part:
        raise InputError(f"A formula has at most one |, as in y ~ x | a + b; got {text!r}.")
    description = _parse_with_patsy(absorbed_part.strip() or "1")[1]
    if description.lhs_termlist or not (terms := tuple(filter(None, _extract_terms(description)))):
        raise InputError(f"After |, name the factors to absorb; got {text!r}.")
    return regression_part, terms


@lru_cache(maxsize=4096)
def strip_categorical_call(code: str) -> str:
    """Return ``x`` for the code ``C(x)`` or ``factor(x)``, and any other code unchanged."""
    match parse_python(code).body:
        case ast.Call(ast.Name("C" | "factor"), [argument], []):
            return str(ast.get_source_segment(code, argument))
    return code


@lru_cache(maxsize=256)
def parse_terms(text: str) -> tuple[str, tuple[Term, ...]]:
    """Return the code of the response, and of the factors of each term."""
    tree, description = _parse_with_patsy(text)
    if len(description.lhs_termlist) != 1 or len(description.lhs_termlist[0].factors) != 1:
        raise InputError(f"A formula requires one response to the left of ~; got {text!r}.")
    terms = _extract_terms(description)
    response = description.lhs_termlist[0].factors[0].code
    _reject_arithmetic(tree, {response, *(code for term in terms for code in term)})
    return response, terms


@lru_cache(maxsize=256)
def list_written_codes(text: str) -> tuple[str, ...]:
    """Return the code of each factor in a formula, as often as it is written."""
    return tuple(_list_factor_codes(_parse_with_patsy(text)[0]))


def _iterate_nodes(node: Any) -> Iterator[Any]:
    yield node
    for child in node.args:
        yield from _iterate_nodes(child)


def _list_factor_codes(node: Any) -> list[str]:
    return [child.token.extra for child in _iterate_nodes(node) if child.type == "PYTHON_EXPR"]


def _reject_arithmetic(tree: Any, used_codes: set[str]) -> None:
    """Raise if a formula operator has no effect, which shows that arithmetic was intended."""
    code_counts = Counter(_list_factor_codes(tree))
    for node in _iterate_nodes(tree):
        if node.type not in ("**", "*", ":", "-") or len(node.args) != 2:
            continue
        left, right = (set(_list_factor_codes(side)) for side in node.args)
        if node.type == "-":
            is_redundant = any(code_counts[code] == 1 and code not in used_codes for code in right)
        elif node.type == "**":
            operators = {child.type for child in _iterate_nodes(node.args[0])}
            is_redundant = operators.isdisjoint(["+", "*", "/"]) or len(left) == 1
        else:
            operators = {child.type for child in _iterate_nodes(node)}
            is_redundant = bool(left & right) and "+" not in operators
        if is_redundant:
            source = node.origin.relevant_code()
            if node.type == "-":
                last_term = node.args[0]
                while last_term.type == "+":
                    last_term = last_term.args[-1]
                source = source[last_term.origin.start - node.origin.start :]
            raise InputError(
                f"In a formula, {node.type} combines terms, and it has no effect in {source}. "
                f"For arithmetic, write I({source.replace(':', '*')})."
            )


class Expression(NamedTuple):
    """A factor's code, compiled to read ``_0``, ``_1``... and to call ``_f0``, ``_f1``...

    Attributes
    ----------
    value_names : tuple
        The names that the code reads.
    function_names : tuple of str
        The function of each call. A transform that is called twice has two states.
    required_columns : frozenset
        The names that must be columns: those in ``Q()``, or the code itself if it is a name.
    lookup_tables : frozenset
        The names that are subscripted by an expression, as in ``table[k]``.
    is_name : bool
        Whether the code is a single name.
    """

    code: str
    bytecode: CodeType
    value_names: tuple[Any, ...]
    function_names: tuple[str, ...]
    required_columns: frozenset[Any]
    lookup_tables: frozenset[str]
    is_name: bool


@lru_cache(maxsize=4096)
def find_dotted_names(code: str) -> tuple[str, ...]:
    """Return each attribute access in ``code``. It may be a column name, like Sepal.Length."""
    return tuple(
        ast.unparse(n) for n in ast.walk(parse_python(code)) if isinstance(n, ast.Attribute)
    )


def parse_python(code: str) -> ast.Expression:
    """Return the syntax tree of a factor's code."""
    try:
        return ast.parse(code, mode="eval")
    except SyntaxError as error:
        raise _create_syntax_error(code, error) from error


@lru_cache(maxsize=4096)
def compile_factor(code: str, dotted_columns: tuple[str, ...]) -> Expression:
    """Compile a factor, in which the names in ``dotted_columns`` are not attribute accesses."""
    tree = parse_python(code)
    if isinstance(tree.body, ast.BinOp) and isinstance(tree.body.op, ast.BitOr):
        advice = get_random_effect_advice(*map(ast.unparse, (tree.body.left, tree.body.right)))
        raise InputError(
            f"The term {code!r} cannot be used. {advice} For a logical or, write I({code})."
        )
    rewriter = _NameRewriter(tree, dotted_columns)
    tree = ast.fix_missing_locations(rewriter.visit(tree))
    is_name = isinstance(tree.body, ast.Name)
    return Expression(
        code=code,
        bytecode=compile(tree, "<formula>", "eval"),
        value_names=tuple(rewriter.value_indices),
        function_names=tuple(rewriter.function_names),
        required_columns=frozenset(rewriter.value_indices if is_name else rewriter.quoted_names),
        lookup_tables=frozenset(rewriter.lookup_tables),
        is_name=is_name,
    )


def _make_call(function_name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function_name), list(args))


class _NameRewriter(ast.NodeTransformer):
    """Replaces free names by numbered identifiers, so that a column can have any name, even C."""

    def __init__(self, tree: ast.AST, dotted_columns: tuple[str, ...]) -> None:
        nodes = list(ast.walk(tree))
        self.dotted_columns = dotted_columns
        self.bound_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self.bound_names |= {
            n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store
        }
        self.value_indices: dict[Any, int] = {}
        self.function_names: list[str] = []
        self.quoted_names: set[Any] = set()
        self.lookup_tables: set[str] = set()

    def _make_placeholder(self, name: Any) -> ast.Name:
        return ast.Name(f"_{self.value_indices.setdefault(name, len(self.value_indices))}")

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node if node.id in self.bound_names else self._make_placeholder(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        source = ast.unparse(node)
        is_column = source in self.dotted_columns
        return self._make_placeholder(source) if is_column else self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if isinstance(node.value, ast.Name) and not isinstance(node.slice, _SELECTION_SUBSCRIPTS):
            self.lookup_tables.add(node.value.id)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name) or node.func.id in self.bound_names:
            return self.generic_visit(node)
        if node.func.id == "Q":
            try:
                [name] = map(ast.literal_eval, node.args)
            except ValueError:
                raise InputError(
                    f'Q takes one literal name, as in Q("my column"); got {ast.unparse(node)}.'
                ) from None
            self.quoted_names.add(name)
            return self._make_placeholder(name)
        self.function_names.append(node.func.id)
        function = ast.Name(f"_f{len(self.function_names) - 1}")
        return ast.Call(function, [*map(self.visit, node.args)], [*map(self.visit, node.keywords)])

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        left, right = self.visit(node.left), self.visit(node.right)
        if isinstance(node.op, ast.BitXor):
            return _make_call("_apply_xor", left, right)
        if isinstance(node.op, ast.Add | ast.Sub):
            left, right = (_make_call("_to_integer", side) for side in (left, right))
        return ast.BinOp(left, node.op, right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.USub):
            operand = _make_call("_to_integer", operand)
        return ast.UnaryOp(node.op, operand)


def _is_boolean(values: Any) -> bool:
    return getattr(getattr(values, "dtype", None), "kind", "") == "b"


def _to_integer(values: Any) -> Any:
    """Return booleans as 0 and 1, since numpy would add them by a logical or."""
    return values.astype(int) if _is_boolean(values) else values


def _apply_xor(left: Any, right: Any) -> Any:
    if not (_is_boolean(left) and _is_boolean(right)):
        raise InputError(f"In Python, ^ is not a power. {get_syntax_advice('^')}")
    return left ^ right


# The functions that the code from `compile_factor` calls in place of operators.
OPERATOR_FUNCTIONS = {"_to_integer": _to_integer, "_apply_xor": _apply_xor}


def normalize_name_spacing(text: str, names: Iterable[Any]) -> str:
    """Respace the column names in ``text`` as patsy does: ``I(x**2)`` becomes ``I(x ** 2)``."""
    compact_text = "".join(text.split())
    candidates = [name for name in map(str, names) if "(" in name]
    for name in sorted(candidates, key=len, reverse=True):
        if "".join(name.split()) in compact_text:
            tokens = re.findall(r"""'[^']*'|"[^"]*"|\w+|\S""", name)
            pattern = r"(?<![\w.])" + r"\s*".join(map(re.escape, tokens))
            text = re.sub(pattern, name.replace("\\", r"\\"), text)
    return text


def parse_equations(constraints: Any, names: list[Any]) -> tuple[Array, Array]:
    """Return L and q of ``L @ coef = q``, from any form of linear constraint that patsy accepts."""
    if isinstance(constraints, str):
        constraints = normalize_name_spacing(constraints, names)
    try:
        parsed = patsy.DesignInfo([str(name) for name in names]).linear_constraint(constraints)
    except (patsy.PatsyError, ValueError) as error:
        raise InputError(
            f"Unknown term or invalid constraint: {error}\n"
            f"The columns are {format_items(names, 20)}."
        ) from None
    return parsed.coefs, parsed.constants[:, 0]
