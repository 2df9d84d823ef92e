"""Time qrci against other libraries: python tests/benchmarks/run.py [SECTION ...].

Runs all sections by default. Requires R with quantreg, conquer and qgam; pyfixest is timed if
it is installed. Each ratio is the peer's time divided by qrci's.
"""

import sys
import warnings

import matplotlib.pyplot as plt
from additive import benchmark_additive, benchmark_additive_scaling
from analysis import benchmark_analysis, benchmark_new_calls
from censoring import benchmark_censoring
from counts import benchmark_count_scaling, benchmark_counts
from fitting import (
    benchmark_corners,
    benchmark_fits,
    benchmark_formulas,
    benchmark_other_peers,
    benchmark_start_up,
)
from groups import benchmark_group_scaling, benchmark_many_groups
from intervals import (
    benchmark_awkward_intervals,
    benchmark_defaults,
    benchmark_intervals,
    benchmark_scaling,
    benchmark_study,
    benchmark_summaries,
)
from limits import benchmark_limits, benchmark_limits_scaling
from location_scale import benchmark_location_scale
from panels import benchmark_panel_scaling, benchmark_panels, benchmark_wide
from penalties import benchmark_lasso_estimator, benchmark_lasso_paths, benchmark_noncrossing
from screening import benchmark_large_screen, benchmark_screening
from surveys import benchmark_surveys

SECTIONS = [
    benchmark_fits,
    benchmark_other_peers,
    benchmark_new_calls,
    benchmark_summaries,
    benchmark_defaults,
    benchmark_formulas,
    benchmark_start_up,
    benchmark_intervals,
    benchmark_study,
    benchmark_analysis,
    benchmark_screening,
    benchmark_large_screen,
    benchmark_corners,
    benchmark_awkward_intervals,
    benchmark_scaling,
    benchmark_panels,
    benchmark_panel_scaling,
    benchmark_wide,
    benchmark_lasso_paths,
    benchmark_lasso_estimator,
    benchmark_noncrossing,
    benchmark_many_groups,
    benchmark_group_scaling,
    benchmark_additive,
    benchmark_additive_scaling,
    benchmark_censoring,
    benchmark_limits,
    benchmark_limits_scaling,
    benchmark_counts,
    benchmark_count_scaling,
    benchmark_surveys,
    benchmark_location_scale,
]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    plt.switch_backend("agg")
    sections = {section.__name__.removeprefix("benchmark_"): section for section in SECTIONS}
    for name in sys.argv[1:] or sections:
        print(f"\n## {name}: {sections[name].__doc__}", flush=True)
        sections[name]()
