"""The tests by which the default method selects absorbed factors, or blocks of time, as clusters.

An absorbed effect removes a level's mean, but neither a level-specific slope nor serial dependence
in its rows. Clustering allows for both, at the cost of a longer interval when the levels are few.
So a factor becomes a way of clustering if the scores show dependence within its levels.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc

from qrci._dependence.base import MIN_CLUSTERS, ClusterDependence, Clustered, Dependence, TwoWay
from qrci._dependence.codes import cross_codes
from qrci._estimators.fit import Fit
from qrci._typing import Array
from qrci.inference.diagnostics import find_single_cluster_directions
from qrci.inference.specification import MIN_MATERIAL_RATIO

# The significance levels for one coefficient. At the first, undetected dependence leaves a 95%
# interval with over 90% coverage from 8 clusters up, and a false rejection only lengthens it. A
# second way also triples the run time.
_FIRST_WAY_LEVEL, _SECOND_WAY_LEVEL = 0.1, 0.02


class DependenceTest:
    """The `WaySelector` that tests the scores of the ``columns`` of a ``fit``.

    The scores of ``feedback_columns`` have a nonzero mean in each period even if rows are
    independent. For those, the rank scores alone are tested, which detects a cluster-wide shock.
    """

    def __init__(self, fit: Fit, columns: Array, feedback_columns: Array) -> None:
        self.problem, self.solutions = fit.problem, fit.solutions
        self.factors = [Clustered(levels) for levels in fit.problem.levels]
        self._fit, self._columns, self._feedback_columns = fit, columns, feedback_columns

    def find_way(
        self, candidates: Sequence[ClusterDependence], primary: Array | None
    ) -> ClusterDependence | None:
        """Return the candidate with the most significant dependence beyond ``primary``, if any."""
        pvalues = [self._compute_pvalue(way.groups, primary) for way in candidates]
        level = _FIRST_WAY_LEVEL if primary is None else _SECOND_WAY_LEVEL
        # Bonferroni's division by p would leave too little power for one dependent coefficient.
        level /= len(self._columns) ** 0.5
        return candidates[int(np.argmin(pvalues))] if min(pvalues, default=1) < level else None

    def add_second_way(
        self, primary: ClusterDependence, *candidate_lists: Sequence[ClusterDependence]
    ) -> Dependence:
        """Cross ``primary`` with a significant candidate from the first list that has one."""
        ways = (self.find_way(candidates, primary.groups) for candidates in candidate_lists)
        second = next(filter(None, ways), None)
        # If the columns include a dummy for each of its clusters, those have no standard error.
        if second is None or find_single_cluster_directions(self._fit, second.groups).size:
            return primary
        is_nested = cross_codes(second.groups, primary.groups).max() == primary.groups.max()
        return second if is_nested else TwoWay(primary.groups, second.groups)

    def _compute_pvalue(self, groups: Array, primary: Array | None) -> float:
        """Return the smallest p-value of any coefficient whose variance ratio is material.

        That is the ratio of its score's variance by ``groups`` to its variance by rows or, with
        ``primary`` clusters, by the intersections of the two.
        """
        G, design = int(groups.max()) + 1, self.problem.design
        cells, cell_groups = Dependence(), groups
        if primary is not None:
            codes = cross_codes(groups, primary)
            cells, cell_groups = Clustered(codes), groups[np.unique(codes, return_index=True)[1]]
        if G < MIN_CLUSTERS or len(cell_groups) == G:
            return 1.0
        duals = [design.apply_weights(solution.compute_dual()) for solution in self.solutions]
        pvalues = [1.0]
        axes = design.to_coefficients(design.axes[self._columns])
        for j, axis in zip(self._columns, axes, strict=True):
            influence = 1.0 if j in self._feedback_columns else design.X @ axis
            between, within = np.zeros(G), np.zeros(G)
            for dual in duals:
                scores = dual * influence
                between += np.bincount(groups, scores) ** 2
                within += np.bincount(cell_groups, cells.compute_squared_sums(self.problem, scores))
            if not (total := within.sum()):
                continue
            # The effective number of clusters (Satterthwaite, 1946), less one for the fit.
            df = max(1 / float(np.square(within / total).sum()) - 1, 1)
            ratio = between.sum() / total * (df + 1) / df
            pvalues.append(chdtrc(df, df * ratio) if ratio > MIN_MATERIAL_RATIO else 1.0)
        return min(pvalues)
