"""Results from a saved file: the live classes, on a source that has no rows."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from qrci._estimators.base import Estimator
from qrci._estimators.count import CountEstimator
from qrci._estimators.grouped import GroupedEstimator
from qrci._estimators.linear import LinearEstimator
from qrci._estimators.location_scale import LocationScaleEstimator
from qrci._estimators.peng_huang import PengHuangEstimator
from qrci._estimators.powell import PowellEstimator
from qrci._io.reader import read_fit
from qrci._typing import FilePath
from qrci.errors import InputError
from qrci.results.additive import AdditiveQuantiles, AdditiveResults
from qrci.results.censored import CensoredQuantiles, CensoredResults
from qrci.results.grouped import GroupedResults, ResultClasses
from qrci.results.lasso import RegularizedQuantiles, RegularizedResults
from qrci.results.location_scale import LocationScaleQuantiles, LocationScaleResults
from qrci.results.path import QuantRegPath
from qrci.results.single import QuantRegResults
from qrci.results.source import SavedSource
from qrci.results.summary import BaseResults


class SavedResults[Scalar, Vector](BaseResults[Scalar, Vector]):
    """A fit without ``by`` from `qrci.load`, at one tau or several.

    It is also an instance of the class that was saved, and has all its members. Those that require
    the fitted rows raise `qrci.errors.DataRequiredError`. Its intervals and tests are by Student's
    t and F, on the covariance that was last computed.
    """

    _accepts_any_rearrange = True

    @property
    def alpha(self) -> Scalar | None:
        """A lasso's alpha; None for other fits."""
        source = self._source
        return self._label_scalars(source.get_statistic("alpha")) if source.is_penalized else None


class _SavedSingle(QuantRegResults, SavedResults[float, Any]):
    pass


class _SavedPath(QuantRegPath, SavedResults[Any, Any]):
    _member_class = _SavedSingle


class _SavedLasso(RegularizedResults, SavedResults[float, Any]):
    pass


class _SavedLassoQuantiles(RegularizedQuantiles, SavedResults[Any, Any]):
    _member_class = _SavedLasso


class _SavedAdditive(AdditiveResults, SavedResults[float, Any]):
    pass


class _SavedAdditiveQuantiles(AdditiveQuantiles, SavedResults[Any, Any]):
    _member_class = _SavedAdditive


class _SavedCensored(CensoredResults, SavedResults[float, Any]):
    pass


class _SavedCensoredQuantiles(CensoredQuantiles, SavedResults[Any, Any]):
    _member_class = _SavedCensored


class _SavedLocationScale(LocationScaleResults, SavedResults[float, Any]):
    pass


class _SavedLocationScaleQuantiles(LocationScaleQuantiles, SavedResults[Any, Any]):
    _member_class = _SavedLocationScale


_SAVED_CLASSES: ResultClasses = {
    ("plain", True): _SavedSingle,
    ("plain", False): _SavedPath,
    ("lasso", True): _SavedLasso,
    ("lasso", False): _SavedLassoQuantiles,
    ("additive", True): _SavedAdditive,
    ("additive", False): _SavedAdditiveQuantiles,
    ("censored", True): _SavedCensored,
    ("censored", False): _SavedCensoredQuantiles,
    ("count", True): _SavedSingle,
    ("count", False): _SavedPath,
    ("location_scale", True): _SavedLocationScale,
    ("location_scale", False): _SavedLocationScaleQuantiles,
}


# The built-in estimators that a file may name, since their results differ from a plain fit's.
_BUILT_IN_ESTIMATORS: dict[str | None, type[Estimator]] = {
    cls.__name__: cls
    for cls in (CountEstimator, LocationScaleEstimator, PengHuangEstimator, PowellEstimator)
}


class SavedGroups(GroupedResults):
    """The fits of a model with ``by``, from `qrci.load`. See `SavedResults`.

    ``summary_frame`` returns the table that was last computed. ``fits[key]`` has that group's
    coefficients and predictions, but no covariance.
    """

    _member_classes: ClassVar[ResultClasses] = _SAVED_CLASSES

    @property
    def nobs(self) -> int:
        """The number of observations in all groups. ``fits[key].nobs`` is that of one."""
        return self._source.nobs


def load(
    path: FilePath,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    *,
    estimator: Estimator | None = None,
) -> Any:
    """Read a result that ``save`` wrote. No code from the file runs, beyond a formula's arithmetic.

    Parameters
    ----------
    path : str or Path
    functions : dict, optional
        Any user-defined functions that the formula calls, by name.
    estimator : Estimator, optional
        An instance of a user-defined estimator, if it overrides ``predict_quantiles``.

    Returns
    -------
    SavedResults or SavedGroups

    Raises
    ------
    qrci.errors.FormatError
        If the file is truncated, damaged, of another format, or from a newer version.
    """
    if not isinstance(functions := {} if functions is None else functions, Mapping):
        raise InputError("functions must be a dict, from the formula's names to your functions.")
    saved = read_fit(path, functions)
    if estimator is not None and not isinstance(estimator, Estimator):
        raise InputError(f"estimator must be an instance of an Estimator; got {estimator!r}.")
    name = None if estimator is None or estimator.is_linear else type(estimator).__name__
    if estimator is None and saved.estimator_name in _BUILT_IN_ESTIMATORS:
        estimator = _BUILT_IN_ESTIMATORS[saved.estimator_name]()
    elif name != saved.estimator_name:
        remedy = f"Pass estimator={saved.estimator_name}()" if saved.estimator_name else "Omit it"
        raise InputError(
            f"The saved fit predicts by {saved.estimator_name or 'its linear predictor'}, but "
            f"estimator is {estimator!r}. {remedy}."
        )
    estimator = estimator or LinearEstimator()
    if saved.spec.keys is not None:
        return SavedGroups(SavedSource(saved, GroupedEstimator(estimator)))
    source = SavedSource(saved, estimator)
    return _SAVED_CLASSES[source.family, source.is_single](source)
