"""Testing and selecting among many predictors by their marginal quantile regressions.

The test is that of Wang, McKeague and Qian (2018).
"""

from qrci.qmet.marginal import marginal_fit, marginal_test
from qrci.qmet.screen import MarginalTest
from qrci.qmet.selection import ForwardSelection, forward_select

__all__ = ["ForwardSelection", "MarginalTest", "forward_select", "marginal_fit", "marginal_test"]
