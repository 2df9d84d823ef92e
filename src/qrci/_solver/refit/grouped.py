"""A separate exact fit for each group of rows, by a compiled kernel with a HiGHS fallback."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qrci import _parallel
from qrci._solver.design import SingularDesignError
from qrci._solver.problem import Problem
from qrci._solver.solve import solve_problem
from qrci._solver.tie_break import build_fixed_direction
from qrci._typing import Array
from qrci.errors import SolverError
lazy from qrci._solver.kernels.groups import fit_groups, sort_by_group

# Tuned by timing, in rows times columns squared: the cost of a block, and the cost of a group above
# which the general solver is faster than the kernel.
_BLOCK_COST, _MAX_KERNEL_GROUP_COST = 2**19, 2**22
# In a null vector, a term below this fraction of the largest is rounding error.
_NULL_VECTOR_TOLERANCE = 1e-9


class GroupBlock(NamedTuple):
    """The rows of consecutive groups. Group g has the rows ``starts[g] : starts[g + 1]``."""

    problem: Problem
    starts: Array


class BlockFits(NamedTuple):
    """The fits of G groups, at K taus with p columns. A fit that could not be certified is NaN.

    ``T[g]`` has one row per column. The rows for the kept columns whiten the design, and the others
    are null vectors: combinations of the columns that are zero in every row.
    """

    coef: Array
    loss: Array
    zero_residual_counts: Array
    T: Array
    is_kept: Array


class GroupFits(NamedTuple):
    """The fits of all groups. Of T, only the null vectors are kept, with their group indices."""

    coef: Array
    loss: Array
    is_kept: Array
    null_vectors: Array
    null_groups: Array


class GroupedProblem:
    """A problem whose rows belong to ``n_groups`` groups, some of which may be empty."""

    def __init__(self, problem: Problem, codes: Array, n_groups: int) -> None:
        self.problem = problem
        self.sizes = np.bincount(codes, minlength=n_groups)
        self.starts = np.append(0, self.sizes.cumsum())
        self.order = sort_by_group(codes.astype(np.int64), self.starts)

    def get_rows(self, g: int) -> Array:
        """Return the row indices of group g."""
        return np.asarray(self.order[self.starts[g] : self.starts[g + 1]])

    def partition_groups(self) -> list[range]:
        """Partition the groups into blocks of about equal cost. A large group is its own block."""
        costs = (self.sizes + 1) * self.problem.X.shape[1] ** 2
        large = np.flatnonzero(costs > _MAX_KERNEL_GROUP_COST)
        ends = np.flatnonzero(np.diff(costs.cumsum() // _BLOCK_COST)) + 1
        boundaries = np.unique(np.concatenate([[0, len(costs)], ends, large, large + 1]))
        return [range(*pair) for pair in pairwise(boundaries.tolist())]

    def extract_block(self, groups: range) -> GroupBlock:
        """Return a copy of the rows of ``groups``."""
        starts = self.starts[groups.start : groups.stop + 1]
        rows = self.order[starts[0] : starts[-1]]
        return GroupBlock(self.problem.select_rows(rows), starts - starts[0])

    def find_sensitive_groups(self, errors: Array) -> list[int]:
        """Return the groups in which weighted ``errors`` in X could make a column collinear."""
        sensitive = list[int]()
        for groups in self.partition_groups():
            block = self.extract_block(groups)
            fits = fit_block(block, np.empty((len(groups), 0)))
            T = fits.T * fits.is_kept[..., None]
            rows = self.order[self.starts[groups.start] : self.starts[groups.stop]]
            codes = np.repeat(np.arange(len(groups)), np.diff(block.starts))
            squared_norms = np.zeros(T.shape[:2])
            np.add.at(squared_norms, codes, errors[rows] ** 2)
            # By the triangle inequality, this bounds the norm of each whitened column's error.
            bounds = np.einsum("gjk,gk->gj", np.abs(T), np.sqrt(squared_norms))
            sensitive += (groups.start + np.flatnonzero(bounds.max(axis=1) >= 1)).tolist()
        return sensitive

    def fit_groups(self, taus: Array, n_jobs: int | None = None) -> GroupFits:
        """Fit every group at each tau."""
        task = partial(self._fit_range, taus)
        fits = _parallel.run_tasks(task, self.partition_groups(), n_jobs, None, "groups")
        return GroupFits(*map(np.concatenate, zip(*fits, strict=True)))

    def _fit_range(self, taus: Array, groups: range) -> GroupFits:
        block = self.extract_block(groups)
        fits = fit_block(block, np.tile(taus, (len(groups), 1)))
        null_groups, redundant_columns = np.nonzero(~fits.is_kept)
        null_vectors = fits.T[null_groups, redundant_columns]
        if len(null_groups) and len(X := block.problem.X):
            first_rows = block.starts[:-1].clip(None, len(X) - 1)
            terms = np.abs(null_vectors) * np.maximum.reduceat(np.abs(X), first_rows)[null_groups]
            null_vectors[terms <= _NULL_VECTOR_TOLERANCE * terms.max(axis=1, keepdims=True)] = 0
            null_vectors[np.arange(len(null_vectors)), redundant_columns] = 1
        null_groups = null_groups + groups.start
        return GroupFits(fits.coef, fits.loss, fits.is_kept, null_vectors, null_groups)


def is_large_group(block: GroupBlock) -> bool:
    """Return whether ``block`` is one group on which the general solver beats the kernel."""
    n, p = block.problem.X.shape
    return bool(len(block.starts) == 2 and n * p**2 > _MAX_KERNEL_GROUP_COST)


def fit_block(block: GroupBlock, taus: Array) -> BlockFits:
    """Fit each group g of ``block`` at the quantile levels ``taus[g]``."""
    problem, starts = block
    G, K = taus.shape
    n, p = problem.X.shape
    fits = BlockFits(
        np.zeros((G, K, p)),
        np.zeros((G, K)),
        np.full((G, K), -1),
        np.zeros((G, p, p)),
        np.zeros((G, p), bool),
    )
    weights, counts = (np.ones(n) if a is None else a for a in (problem.weights, problem.counts))
    jitter = np.random.default_rng(0).uniform(-1, 1, np.diff(starts).max())
    kernel_taus = taus[:, :0].copy() if is_large_group(block) else taus
    data = (np.ascontiguousarray(problem.X), problem.y, weights, counts, starts, kernel_taus)
    fit_groups(*data, jitter, build_fixed_direction(p), *fits)
    for g, k in np.argwhere(fits.zero_residual_counts < 0).tolist():
        fits.coef[g, k] = fits.loss[g, k] = np.nan
        if not len(kept := np.flatnonzero(fits.is_kept[g])):
            continue
        group_problem = problem.select_rows(np.arange(starts[g], starts[g + 1]))
        try:
            solution = solve_problem(group_problem.select_columns(kept), taus[g, k])
        except SingularDesignError, SolverError:
            continue
        fits.coef[g, k] = np.bincount(kept, solution.coef, p)
        fits.loss[g, k] = solution.objective
        fits.zero_residual_counts[g, k] = len(solution.zero_residual_rows)
    return fits
