"""The model classes, which read arguments, build `ModelData` and select an estimator."""

from qrci.models.additive import AdditiveQuantReg
from qrci.models.base import Model
from qrci.models.censored import CensoredQuantReg
from qrci.models.count import CountQuantReg
from qrci.models.location_scale import LocationScaleQuantReg
from qrci.models.quantreg import QuantReg

__all__ = [
    "AdditiveQuantReg",
    "CensoredQuantReg",
    "CountQuantReg",
    "LocationScaleQuantReg",
    "Model",
    "QuantReg",
]
