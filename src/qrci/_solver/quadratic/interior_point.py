"""Mehrotra's predictor-corrector method for a piecewise linear loss with a quadratic penalty.

The program is ``min sum(max(lower r, upper r)) + x'Sx / 2 - fixed_score'x``, with the residuals
``r = targets - W x``. At its optimum, ``Sx = W'd + fixed_score`` for dual values d in
``[lower, upper]``, at the lower bound where r < 0 and at the upper bound where r > 0.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from qrci._solver.quadratic.gram import EPSILON, NormalEquations, RowBlock
from qrci._typing import Array

_MAX_ITERATIONS = 200
_STEP_FRACTION = 0.9995
# The extra rows' weights in the normal matrix are at most this, over the barrier parameter. That
# is a proximal term on their dual values, which keeps huge bounds from swamping the observations.
_MAX_EXTRA_WEIGHT = 1e3
# Below this barrier parameter, over the loss unit, the normal matrix is ill-conditioned.
_REFINEMENT_BARRIER = 1e-6
_SIGNS = np.array([[1.0], [-1.0]])


class Tolerances(NamedTuple):
    """Absolute bounds on the duality gap, the gradient's norm and the extra rows' residuals."""

    gap: float
    gradient: float
    feasibility: float


@dataclass(frozen=True, eq=False)
class Program:
    """The program, in whitened coordinates in which an observation's loss is about ``loss_unit``.

    The rows after ``observation_count`` are penalties and constraints, and have unit norm.
    """

    blocks: list[RowBlock]
    targets: Array
    lower: Array
    upper: Array
    observation_count: int
    fixed_score: Array
    penalty: Array
    effect_penalties: Array
    eliminated_count: int
    loss_unit: float

    @cached_property
    def row_slices(self) -> list[slice]:
        """The rows of each block."""
        boundaries = accumulate((len(block.X) for block in self.blocks), initial=0)
        return [slice(start, stop) for start, stop in pairwise(boundaries)]

    def compute_fitted(self, x: Array) -> Array:
        """Return ``W x``."""
        return np.concatenate([block.compute_fitted(x) for block in self.blocks])

    def compute_descent(self, x: Array, dual: Array) -> Array:
        """Return ``W' dual + fixed_score - S x``, the negative gradient of the Lagrangian."""
        p = len(self.penalty)
        descent = self.fixed_score.copy()
        descent[:p] -= self.penalty @ x[:p]
        descent[p:] -= self.effect_penalties * x[p:]
        for block, rows in zip(self.blocks, self.row_slices, strict=True):
            block.add_score(descent, dual[rows])
        return descent

    def factorize_normal_matrix(self, q: Array) -> NormalEquations:
        """Return the factorised ``W' diag(q) W + S``."""
        blocks = [(b, q[rows]) for b, rows in zip(self.blocks, self.row_slices, strict=True)]
        return NormalEquations(blocks, self.penalty, self.effect_penalties, self.eliminated_count)

    def compute_gap(self, residuals: Array, slacks: Array, feasibility: float) -> float:
        """Return the duality gap, given the dual values' distances from their two bounds.

        Extra rows' residuals below ``feasibility`` count as 0.
        """
        gaps = np.maximum(-slacks[0] * residuals, slacks[1] * residuals)
        count = self.observation_count
        return float(gaps[:count].sum() + gaps[count:] @ (np.abs(residuals[count:]) > feasibility))


def run_interior_point(
    program: Program, x: Array, barrier: float, tolerances: Tolerances, max_shift: float
) -> tuple[Array, Array, bool]:
    """Iterate from x. Return the parameters, the dual values and whether they have converged.

    The program on a band of rows can be unbounded, so the iterations stop once the fitted values
    have moved by more than ``max_shift`` on average.
    """
    initial_residuals = program.targets - program.compute_fitted(x)
    residuals, count = initial_residuals.copy(), program.observation_count
    dual, slacks, parts = _initialize_variables(program, residuals, barrier)
    for _ in range(_MAX_ITERATIONS):
        has_converged = (
            program.compute_gap(residuals, slacks, tolerances.feasibility) <= tolerances.gap
            and np.linalg.norm(program.compute_descent(x, dual)) <= tolerances.gradient
        )
        products = slacks * parts
        total = products.sum()
        if has_converged or not total > EPSILON * tolerances.gap:
            break
        if max_shift < np.inf and np.abs(residuals - initial_residuals)[:count].mean() > max_shift:
            break
        barrier = total / products.size
        ratios = parts / slacks
        inverse_q = ratios[0] + ratios[1]
        inverse_q[count:] += barrier / program.loss_unit / _MAX_EXTRA_WEIGHT
        system = _NewtonSystem(program, x, dual, 1 / inverse_q)

        # The predictor aims at products of 0.
        dual_step = system.solve_step(residuals)[2]
        slack_changes = _SIGNS * dual_step / slacks
        part_changes = -1 - slack_changes
        length = _find_step_length(slack_changes, part_changes)
        second_order = products * slack_changes * part_changes
        reduction = max(1 - length + length**2 * second_order.sum() / total, 0)

        # The corrector aims at the central path, and cancels the predictor's second-order term.
        offsets = (barrier * reduction**3 - length * second_order) / slacks
        x_step, fitted_step, dual_step = system.solve_step(residuals + offsets[0] - offsets[1])
        if barrier < _REFINEMENT_BARRIER * program.loss_unit:
            x_step, fitted_step, dual_step = system.refine_step(x_step, fitted_step, dual_step)
        slack_changes = _SIGNS * dual_step / slacks
        part_changes = offsets / parts - 1 - slack_changes
        length = _STEP_FRACTION * _find_step_length(slack_changes, part_changes)
        x = x + length * x_step
        residuals -= length * fitted_step
        dual += length * dual_step
        slacks *= 1 + length * slack_changes
        parts *= 1 + length * part_changes
    # A dual value within rounding of a bound is set to it, since its residual may be huge.
    is_at_bound = slacks < 1e-14 * slacks[::-1]
    is_at_bound[:, count:] = False
    dual = np.where(is_at_bound[0], program.lower, np.where(is_at_bound[1], program.upper, dual))
    return x, dual.clip(program.lower, program.upper), bool(has_converged)


class _NewtonSystem:
    """The linearised optimality conditions at one iterate, for the row weights q."""

    def __init__(self, program: Program, x: Array, dual: Array, q: Array) -> None:
        self.program, self.x, self.dual, self.q = program, x, dual, q
        self.equations = program.factorize_normal_matrix(q)

    def solve_step(self, residuals: Array) -> tuple[Array, Array, Array]:
        """Return the steps in x, in the fitted values and in the dual values."""
        descent = self.program.compute_descent(self.x, self.dual + self.q * residuals)
        x_step = self.equations.solve_system(descent)
        fitted_step = self.program.compute_fitted(x_step)
        return x_step, fitted_step, self.q * (residuals - fitted_step)

    def refine_step(
        self, x_step: Array, fitted_step: Array, dual_step: Array
    ) -> tuple[Array, Array, Array]:
        """Return the steps after one round of iterative refinement."""
        error = self.program.compute_descent(self.x + x_step, self.dual + dual_step)
        correction = self.equations.solve_system(error)
        fitted = self.program.compute_fitted(correction)
        return x_step + correction, fitted_step + fitted, dual_step - self.q * fitted


def _find_step_length(slack_changes: Array, part_changes: Array) -> float:
    """Return the longest step up to 1 that keeps variables with these relative changes positive."""
    return float(-1 / min(slack_changes.min(), part_changes.min(), -1))


def _initialize_variables(
    program: Program, residuals: Array, barrier: float
) -> tuple[Array, Array, Array]:
    """Return dual values, their two slacks, and the residuals' negative and positive parts.

    The observations start on the central path, where each slack times its part is ``barrier``.
    """
    lower, upper = program.lower, program.upper
    signed = -_SIGNS * residuals
    margin = barrier / (upper - lower)
    parts = margin + np.maximum(signed, 0)
    parts += 2 * margin**2 / (np.hypot(residuals, 2 * margin) + np.abs(residuals))
    slacks = barrier / parts
    dual = lower + slacks[0]
    if (count := program.observation_count) < len(dual):
        # The extra rows' bounds can be huge, so they start near 0, and may be primal infeasible.
        dual_unit = np.sqrt(program.loss_unit)
        dual[count:] = np.where(lower[count:] == 0, dual_unit, 0)
        slacks[:, count:] = dual[count:] - lower[count:], upper[count:] - dual[count:]
        fractions = np.minimum(1, 10 * dual_unit / slacks[:, count:])
        parts[:, count:] = barrier / slacks[:, count:] + fractions * np.abs(residuals[count:])
    return dual, slacks, parts
