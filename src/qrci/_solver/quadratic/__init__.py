"""The check loss with a quadratic penalty, random factors, absolute rows and inequalities."""

from qrci._solver.quadratic.problem import QuadraticProblem, QuadraticSolution
from qrci._solver.quadratic.solve import solve_noncrossing_quadratic, solve_quadratic

__all__ = [
    "QuadraticProblem",
    "QuadraticSolution",
    "solve_noncrossing_quadratic",
    "solve_quadratic",
]
