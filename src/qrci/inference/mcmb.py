"""The Markov chain marginal bootstrap."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import numpy as np

from qrci import _parallel
from qrci._dependence.codes import draw_multinomial_counts
from qrci._estimators.density import estimate_kernel_densities
from qrci._estimators.fit import Fit
from qrci._solver.refit.refitters import NormalizedDesign
from qrci._typing import Array
from qrci._validation import check_choice
from qrci.inference.base import Inference
from qrci.inference.contrasts import Gap
from qrci.inference.resampling import Resampler
from qrci.inference.runner import require_linear_program
from qrci.inference.sandwich import compute_inverse_hessian
lazy from qrci._solver.kernels.mcmb import update_coordinates


@dataclass(frozen=True, kw_only=True)
class MCMB(Resampler):
    r"""Solve for one coefficient at a time against a resampled score (He and Hu, 2002).

    The chain runs in coordinates ``A`` with ``A'JA = I``. Its variance is correct only if ``A'HA``
    is also diagonal. It gives no covariance between taus.

    Parameters
    ----------
    transform : {"diagonal", "symmetric"}
        "diagonal" makes ``A'HA`` diagonal, with H from `Ker`. "symmetric" takes the symmetric root
        of ``inv(J)``, as Kocherginsky, He and Mu (2005) and quantreg do, and is invalid under
        heteroscedasticity.
    n_boot, interval, rng, n_jobs, progress
        See `Bootstrap`. Only the resampling of the scores runs in parallel.

    Notes
    -----
    In the coordinates z, one sweep solves for each j in turn, with the others fixed,

    .. math:: \sum_i z_{ij} \psi_\tau(y_i - z_i'c) = S^*_j

    The right side is the sum of a resample of the fit's scores, times ``sqrt(n / (n - p))``.

    References
    ----------
    He, X. and Hu, F. (2002). Markov chain marginal bootstrap. *Journal of the American Statistical
    Association*.

    Kocherginsky, M., He, X. and Mu, Y. (2005). Practical confidence intervals for regression
    quantiles. *Journal of Computational and Graphical Statistics*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets
    >>> engel = datasets.load_engel()
    >>> model = QuantReg.from_formula("foodexp ~ income", engel)
    >>> model.fit(0.5).conf_int(se="mcmb").loc["income"].round(2).tolist()
    [0.49, 0.63]
    """

    transform: Literal["diagonal", "symmetric"] = "diagonal"
    name: ClassVar[str] = "mcmb"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.transform, "transform", ("diagonal", "symmetric"))

    def compute(self, fit: Fit) -> Inference:
        """Return the chain's draws and their covariance, for every tau of ``fit``."""
        require_linear_program(self, fit)
        self._check_size(fit)
        rows = NormalizedDesign(fit.problem)
        seed = _parallel.derive_seed(self.rng)
        chains = [self._run_chain(fit, k, rows, seed) for k in range(len(fit.solutions))]
        gaps = (gap for k, chain in enumerate(chains) for gap in _diagnose_chain(fit, k, chain))
        result = self._build_inference(fit, np.stack(chains, axis=1), joint=False)
        return replace(result, gaps=tuple(gaps))

    def _compute_rotation(self, fit: Fit, k: int) -> Array:
        """Return the orthogonal Q for which A is the whitening matrix times Q."""
        design = fit.problem.design
        if self.transform == "symmetric":
            left, _, right = np.linalg.svd(design.unwhiten(np.eye(design.shape[1])))
            return np.asarray(left @ right)
        densities = estimate_kernel_densities(fit.solutions[k], "hall-sheather")
        inverse = compute_inverse_hessian(fit, densities)[0]
        eigenvectors = np.linalg.eigh(inverse)[1]
        return np.asarray(eigenvectors * np.where(design.orientation @ eigenvectors < 0, -1, 1))

    def _run_chain(self, fit: Fit, k: int, rows: NormalizedDesign, seed: int) -> Array:
        """Return the draws minus the estimate at the k-th tau, of shape (n_boot, p)."""
        n, p = fit.X.shape
        solution = fit.solutions[k]
        rotation = self._compute_rotation(fit, k)
        Xt = rows.rotate_rows(rotation)
        scores = solution.compute_dual() * np.sqrt(fit.nobs / (fit.nobs - p))
        blocks = _parallel.split_range(self.n_boot, 2**19 // (n * p))
        job = partial(_sum_resampled_scores, Xt, scores, fit.problem.counts, fit.nobs, seed)
        targets = np.vstack(
            _parallel.run_tasks(job, blocks, self.n_jobs, self.progress, "mcmb scores")
        )
        residuals = solution.compute_weighted_residuals()
        steps = np.empty_like(targets)

        def advance_chain(block: range) -> None:
            sweeps = slice(block.start, block.stop)
            update_coordinates(
                Xt, rows.counts, solution.tau, targets[sweeps], residuals, steps[sweeps]
            )

        _parallel.run_tasks(advance_chain, blocks, 1, self.progress, "mcmb chain")
        return fit.problem.design.to_coefficients(steps.cumsum(axis=0) @ rotation.T)


def _diagnose_chain(fit: Fit, k: int, chain: Array) -> list[Gap]:
    """Return gaps for the coefficients whose variance is dominated by a few extreme draws."""
    lower, upper = np.quantile(chain, [0.1, 0.9], axis=0)
    is_unconverged = np.abs(chain).mean(axis=0) > 3 * (upper - lower)
    reason = "the chain did not converge, as happens with rare levels or few rows. Use se='boot'"
    return [Gap.of_coefficient(fit, k, j, reason) for j in np.flatnonzero(is_unconverged).tolist()]


def _sum_resampled_scores(
    Xt: Array, scores: Array, counts: Array | None, nobs: int, seed: int, block: range
) -> Array:
    """Sum an independent resample of each coordinate's scores, for each sweep of the block."""
    rng = _parallel.create_rng(seed, block.start)
    sums = [
        np.einsum(
            "bi,i->b",
            draw_multinomial_counts(rng, len(block), len(scores), nobs, counts),
            x * scores,
        )
        for x in Xt
    ]
    return np.column_stack(sums)
