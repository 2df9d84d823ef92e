"""The exceptions and warnings that qrci raises."""

import inspect
import warnings

__all__ = [
    "CollinearityError",
    "CrossingWarning",
    "DataRequiredError",
    "FormatError",
    "InferenceError",
    "InferenceWarning",
    "InputError",
    "NothingEstimableError",
    "PredictionWarning",
    "QrciError",
    "QrciWarning",
    "SizeLimitError",
    "SolverError",
]


class QrciError(Exception):
    """Base class of qrci's exceptions."""


class InputError(QrciError, ValueError):
    """The data, the formula or an argument is invalid."""


class CollinearityError(InputError):
    """Some columns of the design are linear combinations of others."""


class FormatError(InputError):
    """A file is not a saved model that this version can read."""


class SizeLimitError(InputError):
    """The problem exceeds one of the documented size limits."""


class SolverError(QrciError, RuntimeError):
    """No solution could be certified as optimal."""


class InferenceError(QrciError, ValueError):
    """The inference method cannot compute the requested quantity for this fit."""


class NothingEstimableError(InferenceError):
    """No coefficient has a confidence interval that can be estimated from the data."""


class DataRequiredError(InferenceError, AttributeError):
    """The operation requires the fitted rows, which a result from `qrci.load` does not have.

    It is an ``AttributeError`` too, so ``hasattr`` shows what a loaded result can provide.
    """


class QrciWarning(UserWarning):
    """Base class of qrci's warnings."""


class InferenceWarning(QrciWarning):
    """Some standard errors, intervals or p-values are unavailable or unreliable."""


class CrossingWarning(QrciWarning):
    """Predicted quantiles are not monotone in tau."""


class PredictionWarning(QrciWarning):
    """Predictions for some new rows extrapolate a spline, or are NaN."""


def emit_warning(message: str, category: type[Warning] = InferenceWarning) -> None:
    """Emit a warning attributed to the innermost stack frame outside the package."""
    frame = inspect.currentframe()
    stacklevel = 1
    skipped_packages = ("qrci", "functools")
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in skipped_packages:
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, category, stacklevel=stacklevel)
