"""Labelled results: coefficients, intervals, tests and predictions."""

from qrci._summary import Summary
from qrci.results.additive import Additive, AdditiveQuantiles, AdditiveResults
from qrci.results.base import Coefficients
from qrci.results.censored import Censored, CensoredQuantiles, CensoredResults
from qrci.results.comparison import Comparison
from qrci.results.estimates import Estimates, InferenceResults
from qrci.results.grouped import GroupedResults
from qrci.results.hypotheses import HypothesisTest
from qrci.results.intervals import Intervals
from qrci.results.lasso import LassoResults, RegularizedQuantiles, RegularizedResults
from qrci.results.location_scale import LocationScaleQuantiles, LocationScaleResults
from qrci.results.measures import Measures
from qrci.results.path import QuantRegPath
from qrci.results.prediction import Predictions
from qrci.results.saved import SavedGroups, SavedResults
from qrci.results.single import QuantRegResults, SingleResults
from qrci.results.summary import BaseResults
from qrci.results.unpenalized import Results

__all__ = [
    "Additive",
    "AdditiveQuantiles",
    "AdditiveResults",
    "BaseResults",
    "Censored",
    "CensoredQuantiles",
    "CensoredResults",
    "Coefficients",
    "Comparison",
    "Estimates",
    "GroupedResults",
    "HypothesisTest",
    "InferenceResults",
    "Intervals",
    "LassoResults",
    "LocationScaleQuantiles",
    "LocationScaleResults",
    "Measures",
    "Predictions",
    "QuantRegPath",
    "QuantRegResults",
    "RegularizedQuantiles",
    "RegularizedResults",
    "Results",
    "SavedGroups",
    "SavedResults",
    "SingleResults",
    "Summary",
]
