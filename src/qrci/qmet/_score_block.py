"""A block of predictors in the form that their scores require, built cheaply for a large X."""

from typing import NamedTuple

import numpy as np

from qrci._typing import Array
from qrci.qmet._inputs import Candidates, PredictorBlock
from qrci.qmet._null_distribution import NullDistribution

# Single precision suffices for a column if its residual on the covariates retains this fraction of
# its sum of squares, and that sum lies in this range.
_MIN_RESIDUAL_FRACTION = 0.01
_MIN_SUM_SQUARES, _MAX_SUM_SQUARES = 1e-25, 1e30


class ScoreBlock(NamedTuple):
    """The q columns of k predictors, as ``x - loadings @ covariates``, and their scores' whiteners.

    x has shape (k, q, n), ``loadings`` (k, q, g) and ``whiteners`` (K, k, q, q), for K taus.
    """

    x: Array
    loadings: Array
    whiteners: Array
    widths: Array

    def multiply_vectors(self, vectors: Array) -> Array:
        """Return the inner products of x with ``vectors`` of shape (B, n), with shape (k, q, B)."""
        k, q, n = self.x.shape
        products = vectors.astype(self.x.dtype, copy=False) @ self.x.reshape(-1, n).T
        return np.asarray(products.T.reshape(k, q, len(vectors)))

    def select_predictors(self, mask: Array) -> ScoreBlock:
        """Return the block of the predictors in ``mask``."""
        x, loadings, whiteners, widths = self
        return ScoreBlock(x[mask], loadings[mask], whiteners[:, mask], widths[mask])


def build_score_block(block: PredictorBlock, nulls: list[NullDistribution]) -> ScoreBlock:
    """Return the score block of predictors that are already orthonormal."""
    k, q, _ = block.columns.shape
    g = len(nulls[0].candidates.whitened_covariates)
    covariances = np.array([null.compute_covariance(block.columns) for null in nulls])
    # An unused column gets variance 1. The ridge keeps a constant score's variance positive.
    covariances += np.eye(q) * ((np.arange(q) >= block.widths[:, None]) + 1e-12)[:, None]
    whiteners = np.linalg.inv(np.linalg.cholesky(covariances)) if q > 1 else covariances**-0.5
    return ScoreBlock(block.columns, np.zeros((k, q, g)), whiteners, block.widths)


def read_score_block(
    candidates: Candidates, nulls: list[NullDistribution], span: range, vectors: Array
) -> tuple[ScoreBlock, Array, Array]:
    """Return the block for ``span``, its raw values in X, and its products with ``vectors``."""
    column_indices = candidates.active_indices[span.start : span.stop]
    raw = candidates.reader.read_columns(column_indices)
    if not candidates.is_large:
        block = build_score_block(candidates.read_block(span), nulls)
    elif candidates.basis is not None or candidates.has_sampling_design:
        block = build_score_block(candidates.build_block(raw, column_indices), nulls)
        block = block._replace(x=block.x.astype(np.float32))
    else:
        return _build_unprojected_block(candidates, nulls, raw, column_indices, vectors)
    return block, raw, block.multiply_vectors(vectors)


def _build_unprojected_block(
    candidates: Candidates,
    nulls: list[NullDistribution],
    raw: Array,
    column_indices: Array,
    vectors: Array,
) -> tuple[ScoreBlock, Array, Array]:
    """Compute the result of `read_score_block` with one cast and one matrix product.

    x is not projected, since the scores are already orthogonal to the covariates.
    """
    n = raw.shape[1]
    x = np.empty_like(raw, np.float32)
    with np.errstate(all="ignore"):
        if raw.dtype.itemsize == 1:
            x[:] = raw
        else:
            # A large offset would use up the significant digits of single precision.
            np.subtract(raw, raw[:, :1], out=x, dtype=float, casting="unsafe")
        stacked = np.vstack([vectors, candidates.projector.T], dtype=np.float32) @ x.T
        products, loadings = np.hsplit(stacked.T.astype(float), [len(vectors)])
        sum_squares = np.einsum("ki,ki->k", x, x).astype(float)
        residual_squares = sum_squares - n * (loadings**2).sum(axis=1)
    is_accurate = (
        (residual_squares > _MIN_RESIDUAL_FRACTION * sum_squares)
        & (sum_squares > _MIN_SUM_SQUARES)
        & (sum_squares < _MAX_SUM_SQUARES)
    )
    widths = np.ones(len(x), dtype=int)
    # The others are constant, incomplete, nearly collinear with the covariates, or out of range.
    if len(others := np.flatnonzero(~is_accurate)):
        columns, widths[others], _, _ = candidates.build_block(raw[others], column_indices[others])
        x[others] = columns[:, 0]
        products[others] = columns[:, 0] @ vectors.T
        loadings[others], residual_squares[others] = 0, n
    whiteners = np.array([(null.within_variance * residual_squares) ** -0.5 for null in nulls])
    block = ScoreBlock(x[:, None], loadings[:, None], whiteners[..., None, None], widths)
    return block, raw, products[:, None]
