"""The data of a penalised quantile regression, and its solution."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qrci._typing import Array


@dataclass(frozen=True, eq=False)
class QuadraticProblem:
    """Minimise ``sum(weights * rho(y - X @ b - effects))`` plus the penalties.

    The penalties are ``(b - center)' penalty (b - center) / 2``, ``sum(abs(absolute_rows @ b))``,
    and ``level_penalties[f] * |u - level_centers[f]|^2 / 2`` for the effects u of the factor with
    the codes ``levels[f]``. The constraints are ``inequalities @ b >= 0``. X may be rank-deficient
    in the directions that are penalised.
    """

    X: Array
    y: Array
    weights: Array
    penalty: Array
    center: Array
    levels: tuple[Array, ...] = ()
    level_penalties: tuple[float, ...] = ()
    level_centers: tuple[Array, ...] = ()
    absolute_rows: Array | None = None
    inequalities: Array | None = None

    @cached_property
    def effect_centers(self) -> tuple[Array, ...]:
        """``level_centers``, or zeros if it is empty."""
        return self.level_centers or tuple(np.zeros(codes.max() + 1) for codes in self.levels)


@dataclass(frozen=True, eq=False)
class QuadraticSolution:
    """An optimum. ``dual`` is in ``[tau - 1, tau]``; ``objective`` includes the penalties.

    In a certified solution, ``residuals`` is exactly 0 in the interpolated rows.
    """

    coef: Array
    effects: tuple[Array, ...]
    residuals: Array
    dual: Array
    objective: float
    duality_gap: float
