"""Monte Carlo studies of the coverage and length of confidence intervals."""

from qrci.simulation.designs import DESIGNS, Dataset, Design
from qrci.simulation.study import CoverageStudy, coverage

__all__ = ["DESIGNS", "CoverageStudy", "Dataset", "Design", "coverage"]
