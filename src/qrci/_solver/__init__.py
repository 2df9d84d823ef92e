"""The exact solver: whiten the design, select a working set, solve it with HiGHS, and certify."""

from qrci._solver.design import DenseDesign, Design, SingularDesignError
from qrci._solver.problem import Problem
from qrci._solver.solution import Solution, check_loss
from qrci._solver.solve import UnboundedError, is_unique, solve_path, solve_problem

__all__ = [
    "DenseDesign",
    "Design",
    "Problem",
    "SingularDesignError",
    "Solution",
    "UnboundedError",
    "check_loss",
    "is_unique",
    "solve_path",
    "solve_problem",
]
