"""Estimators for scikit-learn. They require it, from the ``sklearn`` extra."""

from qrci.interop._sklearn import QuantileRegressor, QuantileRegressorCV

__all__ = ["QuantileRegressor", "QuantileRegressorCV"]
