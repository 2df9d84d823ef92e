"""Additive quantile regression: the selection of smoothness, the covariance and the tests."""

from qrci._estimators.additive.fit import AdditiveFit, fit_additive

__all__ = ["AdditiveFit", "fit_additive"]
