"""The arithmetic of the nid sandwich, shared by single fits, grouped fits and marginal fits.

The covariance is ``tau (1 - tau) inv(H) J inv(H)``, with ``H = sum(f x x')`` for the densities f.
A *spacing* is ``x'(b(tau + h) - b(tau - h))``, and the *window* is 2h. Each caller solves the fits
and accumulates H in the way that suits its batch.
"""

import numpy as np

from qrci._typing import Array

# The rounding error of a spacing, relative to the sum of the absolute values of its terms.
_SPACING_ROUNDING = 16 * float(np.finfo(float).eps)
# The smallest spacing, in typical residuals per unit of tau. It covers tied responses, where an
# ill-conditioned basis amplifies the rounding error.
_MIN_SPARSITY = 1e-10
# The fraction of its diagonal that is added to H: about the size of its rounding errors.
_ROUNDING_RIDGE = 1e-15
# The fraction of a typical diagonal entry that makes a singular H of a batch invertible.
_BATCH_RIDGE = 1e-12
# The geometric mean of 1 and 1 / _BATCH_RIDGE: the relative sizes of a regular and a singular
# direction in inv(H).
_MAX_CONDITION = 1e6


def compute_crossing_threshold(
    magnitude: Array | float, residual_window: float = 0.0
) -> Array | float:
    """Return the spacing at or below which the fits at ``tau +/- h`` coincide or cross.

    ``magnitude`` is the sum of the absolute values of the spacing's terms. ``residual_window`` is
    the window times a typical residual, and is required if responses may be tied at the quantile.
    """
    return _SPACING_ROUNDING * magnitude + _MIN_SPARSITY * residual_window


def invert_spacings(spacings: Array, window: Array | float, threshold: Array | float) -> Array:
    """Return the densities ``window / spacings``, with 0 where ``spacings <= threshold``."""
    densities = np.zeros(len(spacings))
    np.divide(window, spacings, out=densities, where=spacings > threshold)
    return densities


def invert_hessian(H: Array) -> Array:
    """Invert H, or each matrix of a stack. A direction of zero density gets a huge variance."""
    diagonal = np.einsum("...jj->...j", H)
    ridge = _ROUNDING_RIDGE * diagonal + 1e-30 * diagonal.max(axis=-1, keepdims=True) + 1e-300
    return np.linalg.inv(H + ridge[..., None] * np.eye(H.shape[-1]))


def invert_hessian_batch(H: Array, scales: Array) -> tuple[Array, Array]:
    """Invert a stack of whitened Hessians, any of which may be singular.

    ``scales`` contains a typical diagonal entry of each. H is regularized in place. The second
    result, of shape ``H.shape[:2]``, marks the coefficients that a singular direction affects.
    """
    H += _BATCH_RIDGE * scales[:, None, None] * np.eye(H.shape[-1])
    inverse = invert_hessian(H)
    relative = inverse * scales[:, None, None]
    squared_norms = np.einsum("tjk,tjk->tj", relative, relative)
    return inverse, ~((squared_norms > 0) & (squared_norms < _MAX_CONDITION**2))


def compute_covariance(inverse_hessian: Array, J: Array, tau: float) -> Array:
    """Return ``tau (1 - tau) inv(H) J inv(H)`` for a stack of small, well-scaled fits."""
    product = np.einsum("tij,tjk,tlk->til", inverse_hessian, J, inverse_hessian)
    return np.asarray(tau * (1 - tau) * product)
