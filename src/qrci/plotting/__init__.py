"""The implementation of every ``plot`` method. Requires matplotlib, from the ``plot`` extra."""

from qrci.plotting.additive_terms import plot_additive_terms
from qrci.plotting.coefficient_paths import plot_coefficients
from qrci.plotting.interval_comparison import plot_intervals
from qrci.plotting.predictor_screening import (
    plot_forward_selection,
    plot_manhattan,
    plot_marginal_test,
    plot_qq,
)
from qrci.plotting.quantile_curves import plot_fitted_quantiles
from qrci.plotting.regularization_paths import plot_lasso_paths
from qrci.plotting.simulation_study import plot_study
from qrci.plotting.term_family import plot_term_family

__all__ = [
    "plot_additive_terms",
    "plot_coefficients",
    "plot_fitted_quantiles",
    "plot_forward_selection",
    "plot_intervals",
    "plot_lasso_paths",
    "plot_manhattan",
    "plot_marginal_test",
    "plot_qq",
    "plot_study",
    "plot_term_family",
]
