"""Size checks on the operations of a saved formula, so that a small file cannot exhaust memory.

A saved formula has no loops or variables. Its values can outgrow the file and the data only by
repetition, integer powers, shifts, rounding, format widths, broadcasting and tensor products. Each
of those is checked on its operands, before it runs.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import numpy as np

from qrci.errors import FormatError

# The maximum number of bits, characters, items or columns that one operation may create for each
# row. An integer with a quarter as many bits already overflows float64.
MAX_VALUE_SIZE = 4096
# A format width or precision that is an argument, or has as many digits as MAX_VALUE_SIZE.
_WIDE_FORMAT = re.compile(r"%(\(.*\))?[-+ #.\d]*(\*|\d{4})", re.DOTALL)
_OPERATOR_NAMES = {ast.Mult: "mul", ast.Pow: "pow", ast.LShift: "lshift", ast.Mod: "mod"}


def require_size(size: float, description: str, limit: int = MAX_VALUE_SIZE) -> None:
    """Raise if ``size`` exceeds ``limit``."""
    if size > limit:
        raise FormatError(f"{description} exceeds the limit of {limit:,} for a saved formula")


def _get_elements(value: Any) -> Iterable[Any]:
    """Return the Python objects that an operation acts on. Integer arrays return their range."""
    if not hasattr(value, "dtype"):
        return [value]
    if (array := np.asarray(value)).dtype.kind in "iu":
        return [int(array.min(initial=0)), int(array.max(initial=0))]
    return array.ravel().tolist() if array.dtype.kind in "OUT" else []


def _get_length(value: Any) -> int:
    """Return a sequence's total items and characters, or a column's maximum; 0 for numbers."""
    if isinstance(value, list | tuple):
        return sum(max(_get_length(item), 1) for item in value)
    if not hasattr(value, "dtype"):
        return len(value) if isinstance(value, str | bytes) else 0
    if value.dtype.kind in "biuf":
        return 0
    return max(map(_get_length, _get_elements(value)), default=0)


def _get_magnitude(value: Any) -> int:
    """Return the largest absolute value among the integers in ``value``; 0 if it has none."""
    if isinstance(value, list | tuple):
        return max(map(_get_magnitude, value), default=0)
    if hasattr(value, "dtype"):
        return max(map(_get_magnitude, _get_elements(value)), default=0)
    return abs(int(value)) if isinstance(value, Integral) else 0


def _check_product(left: Any, right: Any, *_: Any, **__: Any) -> None:
    for sequence, count in ((left, right), (right, left)):
        if length := _get_length(sequence):
            require_size(length * _get_magnitude(count), "The length of a repeated sequence")


def _is_fixed_width(*operands: Any) -> bool:
    """Return whether the operands are, or are cast to, numpy numbers, which cannot grow."""
    return {getattr(x, "dtype", np.dtype(bool)).kind for x in operands} <= set("biuf") and any(
        hasattr(x, "dtype") for x in operands
    )


def _check_power(base: Any, exp: Any = 2, *_: Any, **__: Any) -> None:
    if (magnitude := _get_magnitude(base)) > 1 and not (
        _is_fixed_width(base, exp) and max(magnitude, _get_magnitude(exp)) < 2**64
    ):
        require_size(magnitude.bit_length() * _get_magnitude(exp), "The bit length of a power")


def _check_square(base: Any, *_: Any, **__: Any) -> None:
    _check_power(base, 2)


def _check_shift(value: Any, count: Any, *_: Any, **__: Any) -> None:
    require_size(_get_magnitude(count), "A shift count")


def _check_rounding(number: Any, ndigits: Any = None) -> None:
    require_size(_get_magnitude(ndigits), "The ndigits of round")


def _check_format(template: Any, *_: Any, **__: Any) -> None:
    if isinstance(template, list | tuple):
        for item in template:
            _check_format(item)
    elif any(
        isinstance(x, str | bytes) and _WIDE_FORMAT.search(str(x)) for x in _get_elements(template)
    ):
        raise FormatError("A format width in a saved formula must be a number below 1,000")


def _check_broadcast(*operands: Any) -> None:
    try:
        shapes = [np.shape(x) for x in operands]
        cell_count = math.prod(np.broadcast_shapes(*shapes))
    except ValueError:  # ragged or mismatched: the operation does not broadcast, or fails itself
        return
    limit = max(MAX_VALUE_SIZE, *map(math.prod, shapes))
    require_size(cell_count, "The size of a broadcast array", limit)


_CHECKS: dict[Any, Callable[..., None]] = {
    operator.mul: _check_product,
    np.multiply: _check_product,
    operator.pow: _check_power,
    pow: _check_power,
    np.power: _check_power,
    np.square: _check_square,
    operator.lshift: _check_shift,
    np.left_shift: _check_shift,
    operator.mod: _check_format,
    np.remainder: _check_format,
    round: _check_rounding,
}


def _check_call(function: Any, *args: Any, **options: Any) -> None:
    if len(operands := (*args, *options.values())) > 1:
        _check_broadcast(*operands)
    if check := _CHECKS.get(function):
        check(*args, **options)


def add_size_check(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return an elementwise function that checks the size of its result first."""

    def call_checked(*args: Any, **options: Any) -> Any:
        _check_call(function, *args, **options)
        return function(*args, **options)

    vars(call_checked)["unchecked_function"] = function
    return call_checked


def _check_operator(name: str, left: Any, right: Any) -> Any:
    _check_call(getattr(operator, name), left, right)
    return right


def _check_tensor_product(*bases: Any) -> tuple[Any, ...]:
    column_count = math.prod(math.prod(np.shape(basis)[1:]) for basis in bases)
    require_size(column_count, "The column count of te")
    return bases


# The functions that the code from `insert_size_checks` calls.
CHECK_FUNCTIONS = {
    function.__name__: function for function in (_check_operator, _check_tensor_product)
}


def _make_call(function: Callable[..., Any], *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function.__name__), list(args))


class _CheckInserter(ast.NodeTransformer):
    """Rewrites ``a * b`` as ``(_left0 := a) * _check_operator("mul", _left0, b)``."""

    operator_count = 0

    def _wrap_operands(
        self, name: str, left: ast.expr, right: ast.expr
    ) -> tuple[ast.expr, ast.expr]:
        variable = f"_left{self.operator_count}"
        self.operator_count += 1
        checked = _make_call(_check_operator, ast.Constant(name), ast.Name(variable), right)
        return ast.NamedExpr(ast.Name(variable, ast.Store()), left), checked

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        name = _OPERATOR_NAMES.get(type(node.op), "add")
        node.left, node.right = self._wrap_operands(name, node.left, node.right)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, node.comparators[0] = self._wrap_operands("eq", node.left, node.comparators[0])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if getattr(node.func, "id", "") != "Q":  # whose argument must stay a literal
            self.generic_visit(node)
        if getattr(node.func, "id", "") == "te":
            node.args = [ast.Starred(_make_call(_check_tensor_product, *node.args))]
        return node


def insert_size_checks(code: str) -> str:
    """Return a factor's code with a size check before each operator and tensor product."""
    return ast.unparse(_CheckInserter().visit(ast.parse(code, mode="eval")))
