"""Rubin's rules for the inferences from m imputed data sets.

The covariance is ``W + (1 + 1/m) B``, for the mean covariance W and the covariance B between the
estimates. B has a rank below m, so a joint test cannot invert the sum as it is. It uses the test of
a bootstrap, which shrinks a covariance by more where its factor has few columns: here, m - 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
lazy from scipy.linalg import orth

from qrci._typing import Array
from qrci.errors import DataRequiredError
from qrci.inference.contrasts import SampleSummary, combine_taus, triangularize_factor
from qrci.inference.degrees_of_freedom import DegreesOfFreedom
from qrci.inference.hypothesis_tests.wald import run_wald_test
from qrci.inference.stored import StoredInference, build_coefficient_gaps

# This share of the diagonal keeps a covariance positive definite under equality constraints.
_DIAGONAL_RIDGE = 1e-12


@dataclass(frozen=True, eq=False, kw_only=True)
class PooledInference(StoredInference):
    """The inference from the ``members``. A contrast is estimable if it is so in each of them.

    It is its own `DegreesOfFreedom`, in the whitened coordinates of the first member.
    """

    members: Sequence[StoredInference]

    def select_taus(self, indices: Sequence[int]) -> PooledInference:
        """Return the inference at the taus with the given indices."""
        pooled = pool_inferences([member.select_taus(indices) for member in self.members])
        return replace(pooled, notes=self.notes, details=self.details)

    def affected(self, rows: Array, mix: Array) -> Array:
        """Return a mask of the contrasts that some imputation does not estimate."""
        return np.any([member.affected(rows, mix) for member in self.members], axis=0)

    def require_estimable(self, rows: Array, mixes: Array, *, together: bool = False) -> None:
        """Raise InferenceError if some imputation could not test the contrasts."""
        for member in self.members:
            member.require_estimable(rows, mixes, together=together)
        if together and not self.members[0].draw_count:
            # A sandwich refuses the joint tests in which it would reject too often.
            is_used = mixes.any(axis=0)
            run_wald_test(self.members[0], rows, orth(mixes.T).T * is_used)

    def _decompose_variance(self, rows: Array, mix: Array) -> tuple[Array, Array]:
        """Return the share of each contrast's variance that is due to imputation, and its df.

        Those are Barnard and Rubin's (1999), from the members' mean degrees of freedom.
        """
        m = len(self.members)
        estimates = np.array([rows @ combine_taus(mix, x.coef) for x in self.members])
        within = np.hypot.reduce([x.stderr(rows, mix) for x in self.members]) / np.sqrt(m)
        between = np.hypot.reduce(estimates - estimates.mean(axis=0)) * np.sqrt(
            (1 + 1 / m) / (m - 1)
        )
        share = np.nan_to_num(between / np.hypot(within, between).clip(1e-300)) ** 2
        complete_df = np.mean([x.df(rows, mix) for x in self.members], axis=0)
        observed_df = (complete_df + 1) / (complete_df + 3) * complete_df * (1 - share)
        return share, observed_df / (1 + observed_df * share**2 / (m - 1))

    def compute_df(self, contrasts: Array, tau_weights: Array, /) -> Array:
        """Return the df of the intervals for ``contrasts @ (tau_weights @ coef)``."""
        if self.corrected is not None:
            return self.corrected.df(contrasts, tau_weights)
        return self._decompose_variance(contrasts, tau_weights)[1]

    def compute_effective_df(self, rows: Array, mix: Array) -> Array:
        """Return `compute_df`, in which the members' values allow for their number of draws."""
        return self.compute_df(rows, mix)

    def compute_missing_information(self) -> Array:
        """Return each coefficient's fraction of missing information, of shape (K, p)."""
        rows, mixes = self._build_unit_contrasts()
        share, df = np.swapaxes([self._decompose_variance(rows, mix) for mix in mixes], 0, 1)
        return np.where(self.missing(), np.nan, share + (1 - share) * 2 / (df + 3))

    @property
    def common_df(self) -> None:
        """None, since each contrast has its own degrees of freedom."""
        return None

    @property
    def draw_count(self) -> int:
        """The members' number of draws or, to select a bootstrap's tests, of observations."""
        first = self.members[0]
        return first.draw_count or first.sample.nobs

    @property
    def sample(self) -> SampleSummary:
        """The counts that joint tests and bands use. B is the noisiest part of the covariance."""
        return self.members[0].sample._replace(factor_width=len(self.members) - 1)

    @property
    def satterthwaite(self) -> DegreesOfFreedom:
        """The degrees of freedom that joint tests use, which are those of the intervals."""
        return self

    @cached_property
    def _design_df(self) -> DegreesOfFreedom | None:
        design = self.members[0].design
        return design and design.satterthwaite

    @property
    def working_cov(self) -> Array:
        """The whitened covariance of the design or, failing that, the members' mean one."""
        if self._design_df is not None:
            return self._design_df.working_cov
        root = np.hstack([root for member in self.members for root in member.roots])
        root = np.linalg.solve(self.whiten(np.eye(len(root))), root)
        cov = root @ root.T
        return np.asarray(cov + np.diag(_DIAGONAL_RIDGE * cov.diagonal() + 1e-300))

    @property
    def leverage_form(self) -> Array:
        """As for `DegreesOfFreedom`."""
        df = self._design_df
        return np.zeros((len(self.columns),) * 2) if df is None else df.leverage_form

    def whiten(self, rows: Array) -> Array:
        """Transform contrasts to the coordinates of `working_cov`."""
        return self.members[0].whiten(rows)

    def factor(self, mixes: Array) -> Array:
        """Return a covariance factor, of shape (M, q, r), for M rows of tau weights."""
        try:
            return super().factor(mixes)
        except DataRequiredError as error:
            message = str(error).replace("The saved file", "The pooled result")
            raise DataRequiredError(message) from None


def pool_inferences(members: Sequence[StoredInference]) -> PooledInference:
    """Combine two or more inferences for the same columns and taus."""
    first, m = members[0], len(members)
    coef = np.array([member.coef for member in members])
    # Adding the mean difference to the first estimate is exact if all are equal.
    mean = coef[0] + (coef - coef[0]).mean(axis=0)
    between = np.moveaxis(np.nan_to_num(coef - mean), 0, -1) * np.sqrt((1 + 1 / m) / (m - 1))

    def combine_roots(within: Sequence[Array], between: Array) -> Array:
        return triangularize_factor(np.hstack([np.hstack(within) / np.sqrt(m), between]))

    joint_root = corrected = None
    if all(member.joint_root is not None for member in members):
        joint_roots = [np.reshape(np.asarray(x.joint_root), (mean.size, -1)) for x in members]
        joint_root = combine_roots(joint_roots, between.reshape(-1, m)).reshape(*mean.shape, -1)
    if any(member.corrected for member in members):
        corrected = pool_inferences(
            [replace(member.interval_inference, corrected=None) for member in members]
        )
    pooled = PooledInference(
        name=first.name,
        columns=first.columns,
        tau_values=first.taus,
        estimates=mean,
        coefficient_df=first.coefficient_df,
        roots=[combine_roots([x.roots[k] for x in members], B) for k, B in enumerate(between)],
        joint_root=joint_root,
        is_diagonal=any(member.is_diagonal for member in members),
        corrected=corrected,
        members=members,
    )
    # These two serve a reader of the saved file that ignores the members.
    return replace(
        pooled, coefficient_df=pooled.dfs(), gaps=build_coefficient_gaps(pooled.missing())
    )
