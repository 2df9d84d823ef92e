"""Estimators: from `ModelData` to a `ParameterEstimate`."""
