"""Exact, fast quantile regression, with intervals that cover."""

from qrci import datasets, errors, inference, interop, qmet, simulation
from qrci._data.design_spec import DesignRows
from qrci._data.model_data import ModelData
from qrci._data.survey_design import SurveyDesign
from qrci._estimators.base import Estimator
from qrci._estimators.estimate import ParameterEstimate, Unidentified
from qrci._estimators.linear import LinearEstimator
from qrci.models import (
    AdditiveQuantReg,
    CensoredQuantReg,
    CountQuantReg,
    LocationScaleQuantReg,
    Model,
    QuantReg,
)
from qrci.results import QuantRegPath, QuantRegResults
from qrci.results.imputation import pool_imputations
from qrci.results.saved import load

__version__ = "0.2.0"
__all__ = [
    "AdditiveQuantReg",
    "CensoredQuantReg",
    "CountQuantReg",
    "DesignRows",
    "Estimator",
    "LinearEstimator",
    "LocationScaleQuantReg",
    "Model",
    "ModelData",
    "ParameterEstimate",
    "QuantReg",
    "QuantRegPath",
    "QuantRegResults",
    "SurveyDesign",
    "Unidentified",
    "datasets",
    "errors",
    "inference",
    "interop",
    "load",
    "pool_imputations",
    "qmet",
    "simulation",
]
