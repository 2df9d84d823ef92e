"""Pooling the results from multiply imputed data."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrci._data.design_spec import DesignSpec
from qrci._estimators.estimate import ParameterEstimate
from qrci._io.schema import SavedFit
from qrci._typing import Array
from qrci.errors import InferenceError, InputError
from qrci.inference import Inference
from qrci.inference.pooling import PooledInference, pool_inferences
from qrci.results.base import Coefficients, get_source
from qrci.results.factor_coding import list_factor_codings
from qrci.results.grouped import RESULT_CLASSES, GroupedResults
from qrci.results.source import MethodLike, SavedSource
from qrci.results.unpenalized import Results

# These describe the optimum or the sampling error for one data set, so their mean would mislead.
_UNPOOLED_STATISTICS = {
    *("objective", "is_unique", "binding"),
    *("moment_bse", "moment_df", "shape_statistics"),
}
_TRANSFORM_ADVICE = (
    " Their coefficients then have different meanings. Give the knots, bounds, centre or scale as "
    "the same numbers in every fit, as in bs(x, knots=[2, 5], lower_bound=0, upper_bound=9) or "
    "I(x - 40), and the same levels to each factor."
)


def pool_imputations(results: Iterable[Any], *, se: MethodLike = None, **options: Any) -> Any:
    """Combine the fits of one model to several imputed data sets, by Rubin's rules.

    Parameters
    ----------
    results : iterable of QuantRegResults or QuantRegPath
        Two or more results of any unpenalised model, live or loaded, with the same terms and taus.
        A generator is read once, and no result's rows are kept.
    se, **options
        As for `Results.infer`. The method must give a covariance.

    Returns
    -------
    QuantRegResults or QuantRegPath
        Like a loaded result, it has no rows. It also has ``fraction_missing_information``.

    Raises
    ------
    qrci.errors.InputError
        If the models differ, including in a spline's knots or a variable's centre.

    Notes
    -----
    For m imputations with the mean covariance W, and the covariance B between their estimates,

    .. math:: V = W + (1 + 1/m) B

    Each contrast has Barnard and Rubin's degrees of freedom, from those of the results.

    References
    ----------
    Barnard, J. and Rubin, D. B. (1999). Small-sample degrees of freedom with multiple imputation.
    *Biometrika*.

    Examples
    --------
    >>> from qrci import QuantReg, datasets, pool_imputations
    >>> engel = datasets.load_engel()
    >>> copies = (engel.assign(income=engel.income + shift) for shift in (-10, 0, 10))
    >>> fits = (QuantReg.from_formula("foodexp ~ income", data).fit(0.5) for data in copies)
    >>> pool_imputations(fits, se="nid").params.round(2).tolist()
    [81.48, 0.56]
    """
    if isinstance(results, Coefficients | Mapping | str) or not isinstance(results, Iterable):
        raise InputError(
            "results must be a list or other iterable with one result for each imputation; got a "
            f"single {type(results).__name__}."
        )
    fits, first_model = list[SavedFit](), None
    for index, result in enumerate(results):
        _require_poolable(result, index)
        model = _describe_model(result)
        first_model = first_model or model
        _require_same_model(first_model, model, index)
        fits.append(_export_fit(result, index, se, options))
        estimator = get_source(result).estimator
    if len(fits) < 2:
        raise InputError(f"pool_imputations requires at least 2 results; got {len(fits)}.")
    source = SavedSource(_pool_fits(fits), estimator)
    return RESULT_CLASSES[source.family, source.is_single](source)


def _require_poolable(result: Any, index: int) -> None:
    if isinstance(result, GroupedResults):
        raise InputError(
            f"results[{index}] has by=. Pool one group at a time: "
            "{key: pool_imputations(fits[key] for fits in results) for key in results[0]}."
        )
    if not isinstance(result, Results):
        raise InputError(
            f"results[{index}] must be the result of fit() for an unpenalised model; got "
            f"{type(result).__name__}."
        )
    source = get_source(result)
    if isinstance(source, SavedSource) and isinstance(source.saved.inference, PooledInference):
        raise InputError(f"results[{index}] is pooled already. Pass each imputation's own result.")


def _describe_model(result: Results[Any, Any]) -> dict[str, Any]:
    """Return what must be equal in all imputations, by its name in an error message."""
    source = get_source(result)
    return {
        "kind of model": (source.title, type(source.estimator).__name__),
        "response": result.endog_names,
        "taus": result.taus.round(12).tolist(),
        "terms": source.spec.names,
        "constraints": list(source.constraint_labels),
        "absorbed factors": [factor.name for factor in source.spec.absorbed],
        "codings": _describe_codings(source.spec),
    }


def _describe_codings(spec: DesignSpec) -> dict[str, Any]:
    """Return each factor's levels, and the constants and fitted transforms in its code."""
    codings: dict[str, Any] = {f.name: f.levels.tolist() for f in spec.absorbed}
    for factor in list_factor_codings(spec.encoder):
        text = json.dumps(factor.state, default=_convert_array, skipkeys=True)
        # Rounding error from another row order must not count as a difference.
        values = json.loads(text, parse_float=lambda number: f"{float(number):.10g}")
        levels = None if factor.levels is None else factor.levels.tolist()
        codings[factor.code] = levels, [value for value in values if value is not None]
    return codings


def _convert_array(value: Any) -> Any:
    """Return an array's values; None for other objects, such as modules."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None


def _require_same_model(first: dict[str, Any], other: dict[str, Any], index: int) -> None:
    prefix = f"results[0] and results[{index}] differ in"
    for name, value in first.items():
        if name != "codings" and value != other[name]:
            raise InputError(f"{prefix} their {name}: {value!r:.300} and {other[name]!r:.300}.")
    for code, coding in first["codings"].items():
        if coding != other["codings"].get(code, coding):
            raise InputError(f"{prefix} the coding of {code!r}.{_TRANSFORM_ADVICE}")


def _export_fit(
    result: Results[Any, Any], index: int, se: MethodLike, options: dict[str, Any]
) -> SavedFit:
    """Return a result without its rows, and with the requested inference."""
    inference = result.infer(se, **options)
    if isinstance(raw := inference.raw, Inference) and (raw.root is None or raw.percentile):
        raise InferenceError(
            f"Rubin's rules combine covariances, but results[{index}] has rank or percentile "
            f"intervals, by se={inference.name!r}. Pass se='boot' to pool_imputations."
        )
    return get_source(result).export_fit()


def _pool_fits(fits: Sequence[SavedFit]) -> SavedFit:
    members = [fit.inference for fit in fits if fit.inference is not None]
    if len(names := sorted({member.name for member in members})) > 1:
        raise InputError(f"The results use different methods, {names}. Pass one of them as se=.")
    inference = pool_inferences(members)
    largest = np.nanmax(inference.compute_missing_information(), initial=0)
    note = (
        f"{len(fits)} imputations are pooled by Rubin's rules, with Barnard and Rubin's degrees of "
        f"freedom. The largest fraction of missing information is {largest:.2f}."
    )
    if all(np.array_equal(x.coef, members[0].coef, equal_nan=True) for x in members):
        note += " Every imputation has the same estimates: check that their data differ."
    details = _merge_facts([member.details for member in members])
    notes = (note, *_merge_notes([member.notes for member in members]))
    return replace(
        fits[0],
        estimate=_pool_estimates([fit.estimate for fit in fits], inference.coef),
        nobs=round(np.mean([fit.nobs for fit in fits])),
        facts=_merge_facts([fit.facts for fit in fits]) | {"Imputations": f"{len(fits):,}"},
        notes=[text for text in fits[0].notes if all(text in fit.notes for fit in fits)],
        inference=replace(inference, notes=notes, details=details),
        interval_rules={},
    )


def _pool_estimates(estimates: Sequence[ParameterEstimate], coef: Array) -> ParameterEstimate:
    """Return ``coef``, with the mean effects, and the mean of each statistic that all have."""
    first, statistics = estimates[0], {}
    for name in first.statistics:
        if name not in _UNPOOLED_STATISTICS and all(name in x.statistics for x in estimates):
            values = np.array([x.statistics[name] for x in estimates], dtype=float)
            statistics[name] = values.mean(axis=0)
            if name == "identified_range":
                statistics[name] = np.column_stack([values[..., 0].max(0), values[..., 1].min(0)])
    effects = [
        tuple(np.mean(values, axis=0) for values in zip(*tau_effects, strict=True))
        for tau_effects in zip(*(x.effects for x in estimates), strict=False)
    ]
    return ParameterEstimate(first.names, first.taus, coef, effects, statistics)


def _merge_facts(facts: Sequence[dict[str, str]]) -> dict[str, str]:
    return {
        name: value if all(x.get(name) == value for x in facts) else "varies"
        for name, value in facts[0].items()
    }


def _merge_notes(notes: Sequence[Sequence[str]]) -> list[str]:
    """Return each note once. Of those that differ only in numbers, the first is returned."""
    occurrences = defaultdict(list)
    for index, texts in enumerate(notes):
        for text in texts:
            occurrences[re.sub(r"-?\d[\d.,]*", "", text)].append((index, text))
    merged = []
    for pairs in occurrences.values():
        first_index = pairs[0][0]
        for text in (text for index, text in pairs if index == first_index):
            is_shared = all(text in texts for texts in notes)
            merged.append(text if is_shared else f"In results[{first_index}]: {text}")
    return merged
