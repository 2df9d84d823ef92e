"""The dependence of a survey: stratified PSUs, or the replicate weights that stand for them.

``groups`` numbers the PSUs in which the model has rows. The design's other PSUs have scores of
zero, and still count in their strata.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd

from qrci._data.survey_replicates import ReplicateSample
from qrci._data.survey_strata import StratifiedSample
from qrci._dependence.base import ClusterDependence
from qrci._parallel import split_range
from qrci._solver import Problem
from qrci._solver.refit.refitters import replace_zero_counts
from qrci._typing import Array

# The multipliers of this many PSUs and replicates fit in the CPU cache.
_BLOCK_CELLS = 2**17
# With more PSUs than this, the number of replicates limits the degrees of freedom, and not strata.
_MAX_CORRELATED_UNITS = 1000
# The multipliers of two PSUs in a stratum of n have the squared correlation 1 / (n - 1)**2. This
# threshold detects n = 2 and 3. A larger n costs at most a quarter of the degrees of freedom.
_MIN_SQUARED_CORRELATION = 0.2


class Survey(ClusterDependence, ABC):
    """Base class of the survey designs."""

    sample: StratifiedSample | ReplicateSample
    unit_label: ClassVar[str] = "PSUs"

    def __init__(self) -> None:
        super().__init__(has_user_groups=True)

    @property
    def argument_name(self) -> str:
        """The name "survey"."""
        return "survey"

    @property
    def variance_scale(self) -> float:
        """1, since the replicate weights and `aggregate_scores` include each stratum's factor."""
        return 1.0

    @property
    @abstractmethod
    def variance_factors(self) -> Array:
        """One minus the sampling fraction, for each of `groups`."""

    @property
    @abstractmethod
    def unit_df(self) -> Array:
        """The degrees of freedom that each of `groups` adds, such as 1/2 for each of a pair.

        That is 1 over the sum of its multiplier's squared correlations with those of all groups.
        """

    @cached_property
    def unsampled_share(self) -> float:
        """The mean of `variance_factors` over the rows."""
        return min(float(self.variance_factors[self.groups].mean()), 1.0)

    @cached_property
    def _subpopulation_df(self) -> int:
        is_sampled = self.variance_factors > 0
        df = min(round(self.unit_df[is_sampled].sum()), np.count_nonzero(is_sampled) - 1)
        return int(np.clip(df, 1, self.sample.df))

    def compute_df(self, problem: Problem, equality_count: int = 0) -> int:
        """Return the design's degrees of freedom, or fewer if the rows are in few of its PSUs."""
        return self._subpopulation_df

    def _describe_df(self) -> dict[str, str]:
        design_df, df = self.sample.df, self._subpopulation_df
        return {"Design df": f"{design_df:,}" + f" ({df:,} in these rows)" * (df < design_df)}


class StratifiedSurvey(Survey):
    """PSUs that were sampled within strata, with or without replacement."""

    sample: StratifiedSample

    def __init__(self, sample: StratifiedSample) -> None:
        super().__init__()
        self.sample = sample

    @cached_property
    def _psus(self) -> tuple[Array, Array]:
        """The design's PSUs that have rows, and each row's index among them."""
        return np.unique(self.sample.psu_codes, return_inverse=True)

    @cached_property
    def groups(self) -> Array:  # type: ignore[override]
        """Each row's PSU, in the order of the strata."""
        return self._psus[1]

    @cached_property
    def _strata(self) -> tuple[Array, Array, Array]:
        """For each stratum with rows: its first group, its number of groups, and of PSUs."""
        strata, starts, group_counts = np.unique(
            self.sample.psu_strata[self._psus[0]], return_index=True, return_counts=True
        )
        # Only a certainty stratum has 1 PSU. Its variance factor of 0 cancels any count.
        return starts, group_counts, self.sample.psu_counts[strata].clip(2)

    @cached_property
    def variance_factors(self) -> Array:
        """One minus the sampling fraction, for each of `groups`."""
        return np.asarray(1 - self.sample.fractions[self.sample.psu_strata[self._psus[0]]])

    @cached_property
    def unit_df(self) -> Array:
        """The degrees of freedom of each of `groups`. They sum to n - 1 in a whole stratum."""
        _, m, n = self._strata
        return np.repeat(1 / (1 + (m - 1) / (n - 1) ** 2), m)

    @cached_property
    def _multiplier_terms(self) -> tuple[Array, Array]:
        """The intercept and slope of each group's multiplier, in the times that it is drawn."""
        _, m, n = self._strata
        shrinkage = np.sqrt(self.variance_factors)
        return 1 - shrinkage, shrinkage * np.repeat(n / (n - 1), m)

    def draw_replicate_weights(
        self, problem: Problem, rng: np.random.Generator, size: int
    ) -> Array:
        """Draw n - 1 of each stratum's n PSUs, and rescale (Rao, Wu and Yue, 1992)."""
        counts = np.empty((size, len(self.groups)))
        for block in split_range(size, _BLOCK_CELLS // self.n_groups):
            multipliers = replace_zero_counts(self._draw_multipliers(rng, len(block)))
            # Unlike the default mode, "clip" writes to ``out`` without a buffer.
            multipliers.take(self.groups, 1, counts[block.start : block.stop], "clip")
        return counts

    def _draw_multipliers(self, rng: np.random.Generator, size: int) -> Array:
        """Return each group's multiplier. Draws that select no group are not generated."""
        (starts, m, n), G = self._strata, self.n_groups
        intercepts, slopes = self._multiplier_terms
        draw_counts = rng.binomial(n - 1, m / n, (size, len(n))).ravel()
        offsets = rng.random(draw_counts.sum())
        offsets *= np.repeat(np.tile(m, size), draw_counts)
        indices = offsets.astype(np.intp)
        indices += np.repeat(np.add.outer(G * np.arange(size), starts), draw_counts)
        multipliers = slopes * np.bincount(indices, minlength=size * G).reshape(size, G)
        multipliers += intercepts
        return np.asarray(multipliers)

    def aggregate_scores(self, scores: Iterable[Array]) -> Array:
        """Return F, for which ``F F'`` is the stratified variance of the total of the scores."""
        sums, (starts, m, n) = super().aggregate_scores(scores), self._strata
        # With this share of a stratum's total subtracted, the m sums have the sum of squares that
        # all n have about their mean.
        centers = np.add.reduceat(sums, starts, axis=1) * (1 - np.sqrt(1 - m / n)) / m
        sums -= np.repeat(centers, m, axis=1)
        return np.asarray(sums * np.sqrt(self.variance_factors * np.repeat(n / (n - 1), m)))

    def describe_units(self, labels: Sequence[tuple[str, Array]]) -> dict[str, str]:
        """Return the numbers of strata and PSUs, any sampling fractions, and the df."""
        sample = self.sample
        psu_count = len(sample.psu_strata)
        facts = {
            "Strata": f"{len(sample.psu_counts):,}",
            "PSUs": f"{psu_count:,}" + f" ({self.n_groups:,} used)" * (self.n_groups < psu_count),
        }
        if sample.fractions.any():
            limits = (f"{x:.3g}" for x in (sample.fractions.min(), sample.fractions.max()))
            facts["Sampling fraction"] = " to ".join(dict.fromkeys(limits))
        return facts | self._describe_df()


class ReplicateSurvey(Survey):
    """Given replicate weights. Rows that the replicates treat alike form a PSU."""

    sample: ReplicateSample

    def __init__(self, sample: ReplicateSample) -> None:
        super().__init__()
        self.sample = sample

    @cached_property
    def groups(self) -> Array:  # type: ignore[override]
        """Each row's PSU, as far as the replicates reveal it."""
        return np.asarray(pd.factorize(self.sample.patterns)[0])

    @cached_property
    def _representative_rows(self) -> Array:
        """One row of each of `groups`."""
        rows = np.empty(self.n_groups, dtype=np.intp)
        rows[self.groups] = np.arange(len(self.groups))
        return rows

    @cached_property
    def variance_factors(self) -> Array:
        """The variance of each group's multiplier; 0 for the rows that no replicate perturbs."""
        rows = self._representative_rows
        return np.asarray(self.sample.variance_factors[rows] * (self.sample.patterns[rows] > 0))

    @cached_property
    def unit_df(self) -> Array:
        """The degrees of freedom of each of `groups`, from the correlations that show strata."""
        if self.n_groups > _MAX_CORRELATED_UNITS:
            return np.ones(self.n_groups)
        sample = self.sample.select_rows(self._representative_rows)
        sample.require_unchanged()
        deviations = (sample.read_multipliers() - 1) * np.sqrt(sample.scales[:, None])
        deviations /= np.sqrt(sample.variance_factors).clip(1e-300)
        squares = np.square(deviations.T @ deviations)
        return np.asarray(1 / squares.sum(axis=1, where=squares > _MIN_SQUARED_CORRELATION).clip(1))

    def aggregate_scores(self, scores: Iterable[Array]) -> Array:
        """Return each replicate's scaled change in the total of each column's scores."""
        sample, matrix = self.sample, np.array(list(scores))
        sample.require_unchanged()
        blocks = sample.columns.split_rows(len(sample.rows))
        changes = sum(matrix[:, rows] @ (sample.read_multipliers(rows) - 1).T for rows in blocks)
        return np.asarray(changes * np.sqrt(sample.scales))

    def describe_units(self, labels: Sequence[tuple[str, Array]]) -> dict[str, str]:
        """Return the number of replicates, their method, and the df."""
        replicates = f"{len(self.sample.scales):,} ({self.sample.method})"
        return {"Replicate weights": replicates} | self._describe_df()


def build_survey_dependence(sample: StratifiedSample | ReplicateSample) -> Survey:
    """Return the dependence of a model's rows under its survey design."""
    if isinstance(sample, StratifiedSample):
        return StratifiedSurvey(sample)
    return ReplicateSurvey(sample)
