"""`StoredInference`: a covariance without the rows, as a saved file contains it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from qrci._typing import Array
from qrci.errors import DataRequiredError
from qrci.inference.base import Inference
from qrci.inference.contrasts import BaseInference, Gap, SampleSummary, triangularize_factor
from qrci.inference.degrees_of_freedom import DegreesOfFreedom
from qrci.inference.stored_df import StoredDegreesOfFreedom

# The covariance between taus is stored for up to this many coefficients, which takes 3 MB.
MAX_JOINT_COEFFICIENTS = 500
_DESIGN_REQUIRED = (
    "This test or interval requires a summary of the design, which is absent from a file of format "
    "1 and from a lasso's. Fit the model again."
)


class StoredDesign(NamedTuple):
    """What contrasts and joint tests use of a fit, besides the covariance.

    ``satterthwaite`` is None for a sandwich on independent rows, which never uses it. Without gaps,
    such a sandwich needs no ``whitening`` either.
    """

    sample: SampleSummary
    whitening: Array | None
    common_df: int | None
    satterthwaite: StoredDegreesOfFreedom | None

    def select_taus(self, indices: Sequence[int]) -> StoredDesign:
        """Return the values for the taus with the given indices."""
        support = self.sample.support
        return self._replace(
            sample=self.sample._replace(support=None if support is None else support[indices]),
            satterthwaite=self.satterthwaite and self.satterthwaite.select_taus(indices),
        )


def build_coefficient_gaps(is_missing: Array) -> tuple[Gap, ...]:
    """Return unwhitened gaps for all contrasts that involve a coefficient in a (K, q) mask."""
    reason, identity = "a coefficient has no saved standard error", np.eye(is_missing.shape[1])
    return tuple(
        Gap(k, reason, identity[:, mask], share=0)
        for k, mask in enumerate(is_missing)
        if mask.any()
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredInference(BaseInference):
    """The inference for q ``columns`` of a model, at K taus.

    ``estimates`` and ``coefficient_df`` have the shape (K, q). ``roots`` has a covariance factor of
    q rows for each tau, and ``joint_root``, of shape (K, q, r), has those with shared columns.
    Without a ``design``, ``gaps`` are not whitened. With ``is_diagonal``, correlations are unknown.
    """

    name: str
    columns: Array
    tau_values: Array
    estimates: Array
    coefficient_df: Array
    roots: Sequence[Array]
    joint_root: Array | None = None
    replicate_count: int = 0
    gaps: tuple[Gap, ...] = ()
    design: StoredDesign | None = None
    is_diagonal: bool = False
    corrected: StoredInference | None = None
    notes: tuple[str, ...] = ()
    details: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_inference(
        cls, inference: Inference, name: str, columns: Array, is_reported: Array
    ) -> StoredInference:
        """Store the reported columns of an inference, whose columns are the model's ``columns``."""
        (K, p), q = inference.coef.shape, np.count_nonzero(is_reported)
        factors = (inference.factor(unit[None])[0, is_reported] for unit in np.eye(K))
        joint_root = design = corrected = None
        if K > 1 and K * p <= MAX_JOINT_COEFFICIENTS and inference.coupling is not None:
            joint_root = inference.factor(np.eye(K))[:, is_reported]
            if joint_root.shape[-1] > K * q:
                joint_root = triangularize_factor(np.vstack(list(joint_root))).reshape(K, q, -1)
        if is_reported.all():
            gaps, sample, satterthwaite = inference.gaps, inference.sample, None
            if inference.draw_count or sample.cluster_count or inference.common_df is None:
                has_joint = joint_root is not None
                satterthwaite = StoredDegreesOfFreedom.from_inference(
                    inference, has_joint=has_joint
                )
            whitening = inference.whiten(np.eye(p)) if gaps or satterthwaite else None
            design = StoredDesign(sample, whitening, inference.common_df, satterthwaite)
        else:
            gaps = build_coefficient_gaps(inference.missing()[:, is_reported])
        if inference.corrected is not None:
            corrected = cls.from_inference(
                replace(inference.interval_inference, corrected=None), name, columns, is_reported
            )
        return cls(
            name=name,
            columns=columns[is_reported],
            tau_values=inference.taus,
            estimates=inference.coef[:, is_reported],
            coefficient_df=inference.dfs()[:, is_reported],
            roots=list(map(triangularize_factor, factors)),
            joint_root=joint_root,
            replicate_count=inference.draw_count,
            gaps=gaps,
            design=design,
            corrected=corrected,
            details=inference.details,
        )

    @classmethod
    def concatenate_taus(cls, parts: Sequence[StoredInference]) -> StoredInference:
        """Join separate inferences for the same columns, which have no covariance between them."""
        if len(parts) == 1:
            return parts[0]
        corrected = None
        if any(part.corrected for part in parts):
            corrected = cls.concatenate_taus([part.interval_inference for part in parts])
        return replace(
            parts[0],
            tau_values=np.concatenate([part.taus for part in parts]),
            estimates=np.concatenate([part.coef for part in parts]),
            coefficient_df=np.concatenate([part.coefficient_df for part in parts]),
            roots=[root for part in parts for root in part.roots],
            gaps=build_coefficient_gaps(np.concatenate([part.missing() for part in parts])),
            design=None,
            corrected=corrected,
            notes=tuple(note for part in parts for note in part.notes),
        )

    def select_taus(self, indices: Sequence[int]) -> StoredInference:
        """Return the inference at the taus with the given indices."""
        gaps = (x._replace(k=i) for i, k in enumerate(indices) for x in self.gaps if x.k == k)
        return replace(
            self,
            tau_values=self.taus[indices],
            estimates=self.coef[indices],
            coefficient_df=self.coefficient_df[indices],
            roots=[self.roots[k] for k in indices],
            joint_root=None if self.joint_root is None else self.joint_root[indices],
            gaps=tuple(gaps),
            design=self.design and self.design.select_taus(indices),
            corrected=self.corrected and self.corrected.select_taus(indices),
        )

    @property
    def coef(self) -> Array:
        """The estimates, of shape (K, q)."""
        return self.estimates

    @property
    def taus(self) -> Array:
        """The quantile levels, of shape (K,)."""
        return self.tau_values

    @property
    def interval_inference(self) -> StoredInference:
        """The inference that intervals and tests use."""
        return self.corrected or self

    @property
    def draw_count(self) -> int:
        """The number of bootstrap replicates; 0 for other methods, or if it is unknown."""
        return self.replicate_count

    @property
    def common_df(self) -> int | None:
        """The degrees of freedom of every contrast; None if they differ."""
        if self.design is not None:
            return self.design.common_df
        df = self.coefficient_df
        return None if np.ptp(df) or df.flat[0] % 1 else int(df.flat[0])

    @property
    def sample(self) -> SampleSummary:
        """The counts that joint tests and bands use."""
        if self.design is None:
            raise DataRequiredError(_DESIGN_REQUIRED)
        return self.design.sample

    @property
    def satterthwaite(self) -> DegreesOfFreedom:
        """The stored approximation to the degrees of freedom from the effective unit count."""
        if self.design is None or self.design.satterthwaite is None:
            raise DataRequiredError(_DESIGN_REQUIRED)
        return self.design.satterthwaite

    def whiten(self, rows: Array) -> Array:
        """Transform contrasts to the coordinates of `gaps` and `satterthwaite`."""
        whitening = None if self.design is None else self.design.whitening
        return np.asarray(rows.astype(float) if whitening is None else rows @ whitening)

    def unwhiten(self, rows: Array) -> Array:
        """Invert `whiten`."""
        return np.asarray(np.linalg.solve(self.whiten(np.eye(len(self.columns))).T, rows.T).T)

    def factor(self, mixes: Array) -> Array:
        """Return a covariance factor, of shape (M, q, r), for M rows of tau weights."""
        if len(tau_indices := np.flatnonzero(mixes.any(axis=0))) == 1:
            return np.asarray(mixes[:, tau_indices[0], None, None] * self.roots[tau_indices[0]])
        if self.joint_root is None:
            raise DataRequiredError(
                "The saved file contains no covariance between taus: the method has none, or there "
                f"are more than {MAX_JOINT_COEFFICIENTS} coefficients in all."
            )
        return np.tensordot(mixes, self.joint_root, axes=1)

    def stderr(self, rows: Array, mix: Array) -> Array:
        """Return the standard errors of ``rows @ (mix @ coef)``."""
        if self.is_diagonal:
            _require_single_coefficients(rows, mix)
        return super().stderr(rows, mix)

    def compute_effective_df(self, rows: Array, mix: Array) -> Array:
        """Return the degrees of freedom that the default method gives ``rows @ (mix @ coef)``."""
        if self.design is not None:
            return super().compute_effective_df(rows, mix)
        _require_single_coefficients(rows, mix)
        return np.asarray(self.coefficient_df[np.abs(mix).argmax(), np.abs(rows).argmax(axis=1)])

    def cov(self) -> Array:
        """Return the joint covariance, with NaN between taus if that was not stored."""
        if self.joint_root is not None:
            return super().cov()
        K, q = self.coef.shape
        cov = np.full((K, q, K, q), np.nan)
        for k, (root, is_missing) in enumerate(zip(self.roots, self.missing(), strict=True)):
            cov[k, :, k] = np.where(is_missing[:, None] | is_missing, np.nan, root @ root.T)
        return cov.reshape(K * q, K * q)


def _require_single_coefficients(rows: Array, mix: Array) -> None:
    if np.count_nonzero(mix) > 1 or (np.count_nonzero(rows, axis=1) > 1).any():
        raise DataRequiredError(_DESIGN_REQUIRED)
