"""The `Dependence` interface, and its kinds for independent rows and for clusters."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import ClassVar, Protocol

import numpy as np

from qrci._dependence.codes import cross_codes, draw_multinomial_counts, encode_folds
from qrci._dependence.effect_counts import is_short_panel
from qrci._solver import Problem, Solution
from qrci._solver.problem import get_unit_codes
from qrci._typing import Array

# With fewer clusters than this, intervals may have less than their nominal coverage.
MIN_RELIABLE_CLUSTERS = 20
# With fewer clusters, Student's t alone makes a 95% interval over 42% longer than the normal does.
MIN_CLUSTERS = 5


class Dependence:
    """The dependence between the rows of a sample. This base class has independent rows.

    A *unit* is a set of rows that is independent of the others: an observation, a cluster or a
    block of time. Bootstraps, sandwiches, cross-validation and summaries use the units through the
    members below, so another sampling design is a subclass that overrides them.

    Attributes
    ----------
    groups : ndarray of shape (n,), or None
        Each row's unit, numbered from 0; None if each observation is a unit.
    times : ndarray of shape (n,), or None
        Each row's time, if the dependence is serial.
    has_user_groups : bool
        Whether the user specified the units. If not, the default method may replace them with the
        levels of a factor whose scores are dependent.
    unit_label : str
        The plural noun for the units, in messages.
    min_default_group_count : int
        The default method warns if `n_groups` is positive and less than this.
    has_random_folds : bool
        Whether `assign_folds` assigns whole units at random.
    requires_scores : bool
        Whether the units depend on the solutions that are passed to `estimate_from_scores`.
    """

    groups: Array | None = None
    times: Array | None = None
    has_user_groups = False
    unit_label: ClassVar[str] = "rows"
    min_default_group_count: ClassVar[int] = MIN_CLUSTERS
    has_random_folds: ClassVar[bool] = True
    requires_scores: ClassVar[bool] = False

    @cached_property
    def n_groups(self) -> int:
        """The number of distinct `groups`; 0 for independent rows."""
        return 0 if self.groups is None else int(self.groups.max()) + 1

    @property
    def argument_name(self) -> str | None:
        """The model's argument that specified the dependence; None if there is none."""
        return None

    @property
    def variance_scale(self) -> float:
        """The small-sample factor on a variance, for the part that fitting removes from scores."""
        return 1.0

    @property
    def unsampled_share(self) -> float:
        """The share of the population outside the sample; 1 for an infinite population."""
        return 1.0

    @property
    def ways(self) -> tuple[Dependence, ...]:
        """The one-way terms of the covariance: `marginal_ways`, then any intersection of them."""
        return (self,)

    @property
    def marginal_ways(self) -> tuple[Dependence, ...]:
        """Each way of clustering on its own; the dependence itself unless it is two-way."""
        return self.ways[:2]

    def combine_ways[T](
        self, compute: Callable[[Dependence], T], combine: Callable[[T, T, T], T]
    ) -> T:
        """Return ``compute`` under a one-way dependence, such as a covariance.

        With two ways, ``combine`` reduces the results for each way and for their intersection.
        """
        return compute(self)

    def estimate_from_scores(self, solutions: Sequence[Solution]) -> Dependence:
        """Estimate any parameter of the dependence, such as a block length, from the scores."""
        return self

    def select_ways(self, selector: WaySelector) -> Dependence:
        """Add the ways of clustering that the scores show, for the default method."""
        if self.has_user_groups or (primary := selector.find_way(selector.factors, None)) is None:
            return self
        return selector.add_second_way(primary, selector.factors)

    def build_default(self, problem: Problem) -> Dependence:
        """Build the dependence that the same arguments, without ``groups``, give ``problem``."""
        return build_cluster_dependence(problem, ())

    def count_units(self, problem: Problem) -> int:
        """Count the units, including the repeats of independent rows."""
        return self.n_groups or problem.design.nobs

    def compute_df(self, problem: Problem, equality_count: int = 0) -> int:
        """Compute the degrees of freedom for tests, given the rank of any equality constraints."""
        return problem.design.nobs - problem.design.rank + equality_count

    def draw_replicate_weights(
        self, problem: Problem, rng: np.random.Generator, size: int
    ) -> Array:
        """Draw a standard exponential weight for each unit, in ``size`` replicates.

        The result, of shape (size, n), is summed over each row's repeats, and replaces
        ``problem.counts``.
        """
        if problem.counts is None:
            return rng.standard_exponential((size, len(problem.y)))
        return rng.standard_gamma(problem.counts, (size, len(problem.y)))

    def resample_units(
        self, problem: Problem, rng: np.random.Generator, size: int, sample_size: int
    ) -> Array:
        """Draw ``sample_size`` units with replacement, in each of ``size`` replicates.

        The result, of shape (size, n), is each row's frequency, and replaces ``problem.counts``.
        """
        return draw_multinomial_counts(rng, size, len(problem.y), sample_size, problem.counts)

    def compute_inflation(self, solution: Solution) -> Array | None:
        """Compute the factor on standard errors for the variance that resampling units omits.

        There is one for each of the p whitened coefficients, or the result is None.
        """
        return None

    def compute_squared_sums(self, problem: Problem, scores: Array) -> Array:
        """Compute the square of the sum of ``scores`` for each of `groups`.

        ``scores`` has each row's sum over its repeats, as does the result for independent rows.
        """
        return scores**2 if problem.counts is None else scores**2 / problem.counts

    def aggregate_scores(self, scores: Iterable[Array]) -> Array:
        """Sum the n scores of each of p columns by unit.

        The result F has the shape (p, q), and ``F @ F.T`` is the middle matrix of a sandwich.
        """
        return np.array(list(scores))

    def compute_tau_coupling(self, taus: Array) -> Array:
        """Compute the (K, K) factors on the middle matrix of a sandwich, for each pair of taus."""
        return np.asarray(np.minimum.outer(taus, taus) - np.outer(taus, taus))

    def assign_folds(
        self, problem: Problem, fold_count: int, order: Array, rng: np.random.Generator
    ) -> Array:
        """Return how many of each row's repeats each fold holds out, of shape (fold_count, n).

        Folds are drawn in the canonical ``order`` of the row indices, so they are invariant to the
        order of the data.
        """
        held_out = np.zeros((fold_count, len(order)))
        if problem.counts is None:
            held_out[rng.permutation(len(order)) % fold_count, order] = 1
        else:
            repeats = problem.counts[order].astype(np.int64)
            held_out[:, order] = rng.multinomial(repeats, np.full(fold_count, 1 / fold_count)).T
        return held_out

    def describe_units(self, labels: Sequence[tuple[str, Array]]) -> dict[str, str]:
        """Return the entries on the units for the header of a summary.

        ``labels`` has the name and the row codes of each absorbed factor, then of each cluster
        column.
        """
        return {}


class ClusterDependence(Dependence):
    """Base class of the kinds whose units are clusters of rows. A subclass supplies ``groups``."""

    groups: Array
    unit_label: ClassVar[str] = "clusters"

    def __init__(self, *, has_user_groups: bool = False) -> None:
        self.has_user_groups = has_user_groups

    @property
    def argument_name(self) -> str | None:
        """The name "groups", unless the clusters were selected automatically."""
        return "groups" if self.has_user_groups else None

    @property
    def variance_scale(self) -> float:
        """G / (G - 1), for G clusters."""
        return self.n_groups / (self.n_groups - 1)

    def select_ways(self, selector: WaySelector) -> Dependence:
        """Add an absorbed factor as a second way, unless the user specified the clusters."""
        return self if self.has_user_groups else selector.add_second_way(self, selector.factors)

    def compute_df(self, problem: Problem, equality_count: int = 0) -> int:
        """Return one less than the number of clusters."""
        return self.n_groups - 1

    def _expand_to_rows(self, problem: Problem, cluster_weights: Array) -> Array:
        counts: Array = cluster_weights.take(self.groups, axis=1)
        return counts if problem.counts is None else counts * problem.counts

    def draw_replicate_weights(
        self, problem: Problem, rng: np.random.Generator, size: int
    ) -> Array:
        """Draw a standard exponential weight for each cluster."""
        return self._expand_to_rows(problem, rng.standard_exponential((size, self.n_groups)))

    def resample_units(
        self, problem: Problem, rng: np.random.Generator, size: int, sample_size: int
    ) -> Array:
        """Draw clusters with replacement."""
        frequencies = draw_multinomial_counts(rng, size, self.n_groups, sample_size, None)
        return self._expand_to_rows(problem, frequencies)

    def compute_squared_sums(self, problem: Problem, scores: Array) -> Array:
        """Return the square of each cluster's sum of ``scores``."""
        return np.bincount(self.groups, scores) ** 2

    def aggregate_scores(self, scores: Iterable[Array]) -> Array:
        """Return each cluster's sum of each column's scores."""
        return np.array([np.bincount(self.groups, column) for column in scores])

    def compute_tau_coupling(self, taus: Array) -> Array:
        """Return `variance_scale`: the cluster sums contain the covariance between taus."""
        return np.full((len(taus),) * 2, self.variance_scale)

    def assign_folds(
        self, problem: Problem, fold_count: int, order: Array, rng: np.random.Generator
    ) -> Array:
        """Assign whole clusters to folds at random."""
        first_indices = np.unique(self.groups[order], return_index=True)[1]
        folds = rng.permutation(len(first_indices))[np.argsort(first_indices).argsort()]
        return encode_folds(problem, (folds % fold_count)[self.groups], fold_count)

    def describe_units(self, labels: Sequence[tuple[str, Array]]) -> dict[str, str]:
        """Return the number of clusters, and their source if they were selected automatically."""
        if self.has_user_groups:
            return {"Clusters": f"{self.n_groups:,}"}
        # Whole series are numbered in the order of their codes, so they equal those codes.
        names = (name for name, codes in labels if np.array_equal(codes, self.groups))
        return {"Clusters": f"{self.n_groups:,} ({next(names, 'blocks in time')})"}


class Clustered(ClusterDependence):
    """One-way clusters. ``groups`` numbers them from 0, with no number unused."""

    def __init__(self, groups: Array, *, has_user_groups: bool = False) -> None:
        super().__init__(has_user_groups=has_user_groups)
        self.groups = groups


class TwoWay(Clustered):
    """Rows are independent unless they share a cluster in ``first`` or in ``second``.

    ``groups`` is the way with fewer clusters. The covariance is ``V_a + V_b - V_ab``, from the
    clusters of each way and from their intersections (Cameron, Gelbach and Miller, 2011).
    """

    def __init__(self, first: Array, second: Array, *, has_user_groups: bool = False) -> None:
        groups, self._other_groups = sorted((first, second), key=np.max)
        super().__init__(groups, has_user_groups=has_user_groups)
        self._user_order = first, second

    @cached_property
    def ways(self) -> tuple[Dependence, ...]:
        """Each way on its own, then their intersection."""
        cells = cross_codes(self.groups, self._other_groups)
        return Clustered(self.groups), Clustered(self._other_groups), Clustered(cells)

    def combine_ways[T](
        self, compute: Callable[[Dependence], T], combine: Callable[[T, T, T], T]
    ) -> T:
        """Combine the results for the three `ways`."""
        return combine(*map(compute, self.ways))

    def describe_units(self, labels: Sequence[tuple[str, Array]]) -> dict[str, str]:
        """Describe both ways, in the user's order if the user specified them."""
        user_ways = (Clustered(groups, has_user_groups=True) for groups in self._user_order)
        ways = user_ways if self.has_user_groups else self.marginal_ways
        return {"Clusters": " and ".join(way.describe_units(labels)["Clusters"] for way in ways)}


class WaySelector(Protocol):
    """Tests a fit's scores for dependence within clusters. ``factors`` are the absorbed ones."""

    problem: Problem
    solutions: tuple[Solution, ...]
    factors: list[Clustered]

    def find_way(
        self, candidates: Sequence[ClusterDependence], primary: Array | None
    ) -> ClusterDependence | None:
        """Return the candidate with the most significant dependence beyond ``primary``, if any."""

    def add_second_way(
        self, primary: ClusterDependence, *candidate_lists: Sequence[ClusterDependence]
    ) -> Dependence:
        """Cross ``primary`` with a significant candidate from the first list that has one."""


def build_cluster_dependence(problem: Problem, clusters: tuple[Array, ...]) -> Dependence:
    """Return the dependence for zero, one or two ways of clustering.

    In a short panel, a row's weight changes its level's effect too much for rows to be resampled
    individually. Without ``clusters``, the levels of the largest factor are then the clusters.
    """
    if len(clusters) == 2:
        return TwoWay(*clusters, has_user_groups=True)
    if clusters:
        return Clustered(clusters[0], has_user_groups=True)
    if (
        is_short_panel(problem)
        and (units := get_unit_codes(problem)).max() + 1 >= MIN_RELIABLE_CLUSTERS
    ):
        return Clustered(units)
    return Dependence()
