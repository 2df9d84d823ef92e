"""The location-scale model, ``y = location + scale * U``, by moments."""

from qrci._estimators.location_scale.estimator import LocationScaleEstimator

__all__ = ["LocationScaleEstimator"]
