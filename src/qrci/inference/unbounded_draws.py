"""Bootstrap draws whose estimate is infinite at some tau, as past the last event of a resample.

Such a draw is among the most extreme, so omitting it would shorten the intervals. With the share q
of the draws infinite, the others are taken to be the central 1 - q of a normal distribution in
every contrast. Its variance is ``1 - 2 z phi(z) / (1 - q)`` of the whole, for z at 1 - q / 2.
"""

import numpy as np
from scipy.special import ndtri

from qrci._estimators.fit import Fit
from qrci._typing import Array
from qrci._validation import format_taus
from qrci.inference.contrasts import Gap

# Beyond this share, an end of a 90% percentile interval could be infinite.
MAX_UNBOUNDED_SHARE = 0.05
_WITHHELD_REASON = (
    f"over {MAX_UNBOUNDED_SHARE:.0%} of the bootstrap draws stop early, for want of events or of "
    "rows inside the limits, so the data do not bound an interval. Use a tau further from the "
    "censored side"
)


def replace_unbounded_draws(fit: Fit, changes: Array) -> tuple[tuple[Gap, ...], dict[str, str]]:
    """Make the (B, K, p) ``changes`` finite in place, and widen them or withhold their interval.

    Returns the gaps, and the counts for a summary.
    """
    gaps, counts = [], []
    is_unbounded = np.isinf(changes).any(axis=2)
    for k in np.flatnonzero(is_unbounded.any(axis=0)).tolist():
        mask = is_unbounded[:, k]
        counts.append(f"{(count := np.count_nonzero(mask)):,} at {fit.taus[k]:g}")
        if (share := count / len(mask)) > MAX_UNBOUNDED_SHARE:
            gaps.append(Gap(k, _WITHHELD_REASON))
            changes[mask, k] = 0
            continue
        changes[mask, k] = changes[~mask, k][:count]
        z = -ndtri(share / 2)
        changes[:, k] /= np.sqrt(1 - z * np.exp(-z * z / 2) * np.sqrt(2 / np.pi) / (1 - share))
    return tuple(gaps), {"Draws that stop early": format_taus(counts)} if counts else {}
