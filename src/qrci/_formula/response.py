"""The inverse of a formula's response, read from its code.

An increasing function commutes with quantiles, so its inverse maps a fitted quantile to that of the
variable. A function is recognised by its identity, and never by its name.
"""

import ast
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from qrci._data.encoder import MonotoneMap, create_affine_map
from qrci._formula import parser
from qrci._formula.namespace import Namespace
from qrci._formula.transforms import LIBRARY
from qrci._typing import Array
from qrci.errors import InputError

_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}
_NOT_INCREASING = "is not increasing, so it does not preserve quantiles"


def _compute_square(roots: Array) -> Array:
    return np.asarray(np.square(np.maximum(roots, 0)))


def _compute_square_slope(roots: Array) -> Array:
    return np.asarray(2 * np.maximum(roots, 0))


def _compute_expit_slope(values: Array) -> Array:
    return np.asarray(special.expit(values) * special.expit(-values))


def _invert_log(base: float = math.e) -> list[MonotoneMap] | None:
    return [create_affine_map(0, math.log(base)), MonotoneMap(np.exp, np.exp)] if base > 1 else None


def _invert_logit(low: float = 0, high: float = 1) -> list[MonotoneMap]:
    return [MonotoneMap(special.expit, _compute_expit_slope), create_affine_map(low, high - low)]


# Each function, and what builds its inverse from the constant arguments after the first.
_INVERSES: list[tuple[Any, Callable[..., list[MonotoneMap] | None]]] = [
    (LIBRARY["I"], lambda: []),
    (LIBRARY["log"], _invert_log),
    (np.log, partial(_invert_log, math.e)),
    (np.log2, partial(_invert_log, 2)),
    (np.log10, partial(_invert_log, 10)),
    (np.log1p, lambda: [MonotoneMap(np.expm1, np.exp)]),
    (np.sqrt, lambda: [MonotoneMap(_compute_square, _compute_square_slope)]),
    (LIBRARY["logit"], _invert_logit),
    (special.logit, partial(_invert_logit, 0, 1)),
]


class _Inverter:
    """Inverts the code of a response, from its outermost operation to its variable."""

    def __init__(self, code: str, namespace: Namespace) -> None:
        self.code, self.namespace = code, namespace

    def invert_node(self, node: ast.expr) -> list[MonotoneMap]:
        """Return the maps that lead from the value of ``node`` to that of its variable."""
        match node:
            case ast.Name() | ast.Attribute() if self._is_variable(ast.unparse(node)):
                return []
            case ast.Call(ast.Name("Q")):
                return []
            case ast.Call(_, [argument, *_]):
                return self._invert_call(node) + self.invert_node(argument)
            case ast.UnaryOp(ast.USub()):
                raise self._create_error(node, _NOT_INCREASING)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
                is_left_constant = self._evaluate_constant(left) is not None
                variable, constant = (right, left) if is_left_constant else (left, right)
                return [self._invert_arithmetic(node, constant), *self.invert_node(variable)]
        raise self._create_error(node)

    def _is_variable(self, name: str) -> bool:
        return self.namespace.column_aliases.get(name, name) in self.namespace.variables

    def _invert_arithmetic(self, node: ast.BinOp, operand: ast.expr) -> MonotoneMap:
        if (constant := self._evaluate_constant(operand)) is None:
            raise self._create_error(node, "does not combine one variable with a constant")
        match node.op:
            case ast.Add():
                return create_affine_map(-constant, 1)
            case ast.Sub() if operand is node.right:
                return create_affine_map(constant, 1)
            case ast.Mult() if constant > 0:
                return create_affine_map(0, 1 / constant)
            case ast.Div() if operand is node.right and constant > 0:
                return create_affine_map(0, constant)
        raise self._create_error(node, _NOT_INCREASING)

    def _invert_call(self, node: ast.Call) -> list[MonotoneMap]:
        if isinstance(node.func, ast.Name):
            function = self.namespace.functions.get(node.func.id, LIBRARY.get(node.func.id))
        else:
            function = self._resolve_value(node.func)
        # A loaded formula wraps each function in a size check.
        function = getattr(function, "unchecked_function", function)
        if (invert := next((x for known, x in _INVERSES if known is function), None)) is None:
            if getattr(node.func, "id", None) in self.namespace.functions and not (
                isinstance(function, np.ufunc) or function in LIBRARY.values()
            ):
                raise self._create_error(node, "calls a user-defined function")
            raise self._create_error(node)
        args = list(map(self._evaluate_constant, node.args[1:]))
        options = {str(item.arg): self._evaluate_constant(item.value) for item in node.keywords}
        if None in (*args, *options.values()):
            raise self._create_error(node, "has a further argument that is not a constant")
        try:
            maps = invert(*args, **options)
        except TypeError:
            raise self._create_error(node) from None
        if maps is None:
            raise self._create_error(node, _NOT_INCREASING)
        return maps

    def _resolve_value(self, node: ast.expr) -> Any:
        """Return the object that a name or an attribute refers to; None for a column."""
        if isinstance(node, ast.Attribute):
            return getattr(self._resolve_value(node.value), node.attr, None)
        if isinstance(node, ast.Name) and not self._is_variable(node.id):
            return self.namespace.constants.get(node.id, LIBRARY.get(node.id))
        return node.value if isinstance(node, ast.Constant) else None

    def _evaluate_constant(self, node: ast.expr) -> float | None:
        """Return the value of arithmetic on numbers, and None for any other code."""
        match node:
            case ast.UnaryOp(ast.USub(), operand):
                return None if (value := self._evaluate_constant(operand)) is None else -value
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                first, second = map(self._evaluate_constant, (left, right))
                if first is not None and second is not None:
                    with suppress(ArithmeticError, ValueError):
                        return _OPERATORS[type(operation)](first, second)
        return float(value) if isinstance(value := self._resolve_value(node), Real) else None

    def _create_error(self, node: ast.expr, reason: str = "has no known inverse") -> InputError:
        return InputError(
            f"scale='response' cannot invert the response {self.code!r}: {ast.unparse(node)} "
            f"{reason}. It inverts log, log2, log10, log1p, sqrt, logit, a constant shift and a "
            "positive constant factor. Omit scale, and transform the predictions yourself."
        )


def invert_response(code: str, namespace: Namespace) -> list[MonotoneMap]:
    """Return the maps that, applied in order, undo the response ``code``. Raise if none do."""
    return _Inverter(code, namespace).invert_node(parser.parse_python(code).body)
