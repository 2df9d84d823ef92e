"""The strata, primary sampling units and sampling fractions of a survey."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qrci._data.containers import as_floats
from qrci._data.labels import Labels, read_labels
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import InputError


@dataclass(frozen=True, eq=False)
class StratifiedSample:
    """The whole design, and the PSU of each row that a model uses.

    PSUs are numbered through all the strata in order, and ``psu_strata`` has the stratum of each.
    ``psu_counts`` and ``fractions`` have each stratum's sampled PSUs and its sampling fraction.
    """

    psu_codes: Array
    psu_strata: Array
    psu_counts: Array
    fractions: Array
    df: int

    def select_rows(self, indices: Array) -> Self:
        """Return the same design for a subset of the rows."""
        return replace(self, psu_codes=self.psu_codes[indices])


def read_stratified_sample(
    columns: Mapping[str, Any], is_used: Array, df: int | None
) -> StratifiedSample:
    """Read the design from the ``columns`` "strata", "psu" and "fpc", on all the rows."""
    n = len(is_used)
    strata = _read_design_labels(columns, "strata", is_used, np.zeros(n, dtype=np.intp))
    psus = _read_design_labels(columns, "psu", is_used, np.arange(n))
    in_design = (strata.codes >= 0) & (psus.codes >= 0)
    pairs = (strata.codes.astype(np.int64) * len(psus.levels) + psus.codes)[in_design]
    pairs, psu_codes = np.unique(pairs, return_inverse=True)
    used_strata, psu_strata, psu_counts = np.unique(
        pairs // len(psus.levels), return_inverse=True, return_counts=True
    )
    labels = np.asarray(strata.levels)[used_strata]
    fractions = np.zeros(len(labels))
    if "fpc" in columns:
        fpc = as_floats(columns["fpc"], "fpc")[in_design]
        fractions = _compute_fractions(fpc, psu_strata[psu_codes], psu_counts, labels)
    is_sampled = fractions < 1
    if not is_sampled.any():
        raise InputError(
            "fpc states that every stratum was sampled in full, so there is no sampling variance. "
            "For inference on the process that generated the population, omit fpc."
        )
    if (is_single := is_sampled & (psu_counts == 1)).any():
        subject = "The design has"
        if "strata" in columns:
            subject = f"The strata {format_items(labels[is_single].tolist())} each have"
        raise InputError(
            f"{subject} only 1 PSU, and a variance requires 2. If you filtered the rows, pass all "
            "of them, and select with subpopulation=. If the PSU was selected with certainty, give "
            "its stratum the fpc 1. Otherwise merge the stratum with a similar one, as in "
            "data['stratum'].replace({7: 8}), and keep their PSU labels distinct."
        )
    df = df or int((psu_counts[is_sampled] - 1).sum())
    return StratifiedSample(psu_codes[is_used[in_design]], psu_strata, psu_counts, fractions, df)


def _read_design_labels(
    columns: Mapping[str, Any], role: str, is_used: Array, default_codes: Array
) -> Labels:
    """Factorize a column. It may be missing only in rows that are not used."""
    if role not in columns:
        return Labels(default_codes, np.arange(default_codes.max() + 1))
    labels = read_labels(columns[role], role, sort=True)
    if count := np.count_nonzero((labels.codes < 0) & is_used):
        raise InputError(
            f"The survey's {role} is missing in {count:,} rows of positive weight. Fill in the "
            "labels or, if those rows are not in the sample, set their weights to 0."
        )
    return labels


def _compute_fractions(fpc: Array, strata: Array, psu_counts: Array, labels: Array) -> Array:
    """Return each stratum's sampling fraction, from each row's ``fpc`` and stratum."""
    if count := np.count_nonzero(~(fpc >= 0)):
        raise InputError(
            f"fpc is missing or negative in {count:,} rows. Give each row the number of PSUs in "
            "its stratum's population, or the fraction of them that was sampled."
        )
    values = np.empty(len(psu_counts))
    values[strata] = fpc
    if len(varying := strata[~np.isclose(fpc, values[strata], atol=0)]):
        raise InputError(
            "fpc must be constant within a stratum, but it varies in "
            f"{format_items(labels[np.unique(varying)].tolist())}. Give the first stage's number "
            "of PSUs in the population, or its sampling fraction."
        )
    if values.max() <= 1:
        return values
    if len(invalid := np.flatnonzero(values < psu_counts)):
        h = invalid[0]
        raise InputError(
            f"fpc is {values[h]:g} in the stratum {labels.tolist()[h]!r}, which has "
            f"{psu_counts[h]:,} sampled PSUs. Give population counts of PSUs for all the strata, "
            "or sampling fractions for all of them."
        )
    return np.asarray(psu_counts / values)
