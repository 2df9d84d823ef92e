"""Attaching pandas labels to arrays whose first axis is tau."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from qrci._typing import Array
from qrci._validation import format_items

TABLE_COLUMNS = ["coef", "se", "t", "pvalue", "lower", "upper"]
# Two taus are equal if they differ by less than this share of the tail probability.
_TAU_TOLERANCE = 1e-7


def label_vectors(values: Array, index: pd.Index, taus: Array | None) -> Any:
    """Return a frame with a column for each tau, or a Series if ``taus`` is None."""
    index = index.view()  # A view, so that renaming it leaves the caller's index unchanged.
    if taus is None:
        return pd.Series(values[0], index=index, copy=True)
    return pd.DataFrame(values.T, index=index, columns=pd.Index(taus, name="tau"), copy=True)


def label_scalars(values: Sequence[Any] | Array, taus: Array | None, dtype: type = float) -> Any:
    """Return a Series by tau, or the one value if ``taus`` is None."""
    if taus is None:
        return dtype(values[0])
    return pd.Series(np.array(values, dtype=dtype), pd.Index(taus, name="tau"))


def stack_labels(labels: pd.Index, taus: Array | None) -> pd.Index:
    """Return an index by tau and term, or by term alone if ``taus`` is None."""
    if taus is None:
        return labels
    return pd.MultiIndex.from_product([taus, labels], names=["tau", "term"])


def contains_tau(taus: Array, tau: float) -> bool:
    """Return whether ``tau`` is among ``taus``, up to rounding."""
    return bool(np.abs(taus - tau).min() < _TAU_TOLERANCE * min(tau, 1 - tau))


def find_tau(taus: Array, tau: float) -> int:
    """Return the index of ``tau`` in ``taus``."""
    if not contains_tau(taus, tau):
        raise KeyError(f"No fit at tau = {tau}; there are fits at {format_items(taus.tolist())}.")
    return int(np.abs(taus - tau).argmin())
