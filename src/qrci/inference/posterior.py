"""The inference method of an additive model, whose estimate includes its covariance."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.fit import Fit
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import InferenceError
from qrci.inference.base import Inference, Method
from qrci.inference.contrasts import SampleSummary, factor_covariance
from qrci.inference.degrees_of_freedom import LOW_DF_THRESHOLD
from qrci.inference.runner import get_method_name
from qrci.inference.stored import StoredDesign, StoredInference

# Temporary arrays of this many cells take 32 MB.
_BLOCK_CELLS = 2**22
# The outermost bin of the pilot's residual distribution has this many observations.
_MIN_TAIL_ROWS = 2


@dataclass(frozen=True)
class Posterior:
    """The covariance that treats the penalties as priors, so it allows for their bias."""

    name: ClassVar[str] = "posterior"

    def compute(self, fit: Fit) -> Inference:
        """Raise, since the covariance is computed with the fit. See `build_posterior`."""
        raise InferenceError("se='posterior' requires an AdditiveQuantReg.")


def require_posterior(se: str | Method | None, options: dict[str, object]) -> Posterior:
    """Return an additive model's only method. Raise if ``se`` or ``options`` ask for another."""
    name = Posterior.name if se is None else se if isinstance(se, str) else get_method_name(se)
    if name != Posterior.name:
        raise InferenceError(
            f"se={name!r} cannot be used with an additive model: the other methods ignore the "
            "penalties and their bias. Omit se, for se='posterior', which allows for "
            "heteroscedasticity and for the model's groups= and time=."
        )
    if options:
        raise TypeError(f"se='posterior' has no options; got {format_items(options)}.")
    return Posterior()


@dataclass(frozen=True, eq=False, kw_only=True)
class PosteriorInference(StoredInference):
    """A covariance and degrees of freedom for each tau, with no covariance between taus.

    ``cautions`` are those of the ``notes`` that are also emitted as warnings.
    """

    cautions: tuple[str, ...] = ()

    def compute_effective_df(self, rows: Array, mix: Array) -> Array:
        """Return the tau's degrees of freedom, which all contrasts share."""
        return np.full(len(rows), self.coefficient_df[np.abs(mix).argmax(), 0])

    def stderr(self, rows: Array, mix: Array) -> Array:
        """Return the standard errors, in blocks, since ``rows`` may be the whole basis."""
        blocks = np.array_split(rows, rows.size // _BLOCK_CELLS + 1)
        return np.concatenate([StoredInference.stderr(self, block, mix) for block in blocks])

    def factor(self, mixes: Array) -> Array:
        """Return a covariance factor, for rows of tau weights that select one tau."""
        if np.count_nonzero(mixes.any(axis=0)) > 1:
            raise InferenceError(
                "An additive model has no covariance between taus. For intervals that hold at all "
                f"{len(self.taus)} taus at once, pass alpha / {len(self.taus)} instead."
            )
        return super().factor(mixes)


def build_posterior(estimate: ParameterEstimate, nobs: int) -> PosteriorInference:
    """Return the inference from an additive estimate's ``covariance`` and ``df``."""
    df, p = np.array(estimate.statistics["df"], dtype=float), len(estimate.names)
    roots = factor_covariance(np.array(estimate.statistics["covariance"]))[0]
    cautions, notes = [], []
    if taus := [f"{tau:g}" for tau in estimate.taus if nobs * min(tau, 1 - tau) < _MIN_TAIL_ROWS]:
        cautions.append(
            f"At tau = {', '.join(taus)}, fewer than {_MIN_TAIL_ROWS} of the {nobs:,} observations "
            "are expected beyond the fit, so the intervals and tests are unreliable."
        )
    if df.min() < LOW_DF_THRESHOLD:
        notes.append(f"The intervals and tests have as few as {df.min():.1f} degrees of freedom.")
    return PosteriorInference(
        name=Posterior.name,
        columns=np.arange(p),
        tau_values=estimate.taus,
        estimates=estimate.coef,
        coefficient_df=np.outer(df, np.ones(p)),
        roots=list(roots),
        design=StoredDesign(SampleSummary(nobs, int(df.min()), 0, p, None), None, None, None),
        notes=(*cautions, *notes),
        cautions=tuple(cautions),
    )
