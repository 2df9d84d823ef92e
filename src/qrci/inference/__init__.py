"""The interval methods, and the pieces from which to write another."""

from qrci._dependence.base import Dependence
from qrci._estimators.fit import Fit
from qrci.inference.base import Inference, Method
from qrci.inference.bootstrap import PWY, WXY, XY, Boot, Cluster, Wild
from qrci.inference.conformance import check_inference
from qrci.inference.contrasts import Gap
from qrci.inference.mcmb import MCMB
from qrci.inference.rank import RIID, RNID
from qrci.inference.resampling import Bootstrap, Perturbation
from qrci.inference.sandwich import IID, NID, Ker, Sandwich

__all__ = [
    "IID",
    "MCMB",
    "NID",
    "PWY",
    "RIID",
    "RNID",
    "WXY",
    "XY",
    "Boot",
    "Bootstrap",
    "Cluster",
    "Dependence",
    "Fit",
    "Gap",
    "Inference",
    "Ker",
    "Method",
    "Perturbation",
    "Sandwich",
    "Wild",
    "check_inference",
]
