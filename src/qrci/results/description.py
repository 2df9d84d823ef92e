"""What a summary states about the data and the fit, whichever method it shows."""

from qrci._data.absorbed import count_singletons
from qrci._data.model_data import ModelData
from qrci._data.smooth_terms import get_smooth_terms
from qrci._dependence.base import Dependence
from qrci._dependence.serial import compute_adjacent_score_correlation
from qrci._estimators.additive.estimator import AdditiveEstimation
from qrci._estimators.constraints import MAX_LISTED_CONSTRAINTS
from qrci._estimators.fit import Fit
from qrci._typing import Array
from qrci._validation import format_items

# An edf above this share of a smooth's columns means that the basis limits it, and not the penalty.
_MAX_EDF_SHARE = 0.85
_SMALL_BASIS_NOTE = (
    "The edf of {} is near the size of its basis. If the variable has more distinct values, "
    "increase k."
)
_JOINT_FIT_NOTE = "The taus were fitted jointly, so as not to cross."


def describe_data(data: ModelData, dependence: Dependence) -> dict[str, str]:
    """Return the facts above a summary's table: the rows, absorbed factors and clusters."""
    rows, problem = data.rows, data.problem
    facts = {"Response": data.encoder.response, "Observations": f"{problem.nobs:,}"}
    dropped = {"missing": rows.n_missing, "of zero weight": rows.n_zero_weight}
    dropped["outside the subpopulation"] = rows.n_outside_subpopulation
    facts["Rows dropped"] = ", ".join(f"{n:,} {cause}" for cause, n in dropped.items() if n) or "0"
    weights = {"sampling": rows.weights, "frequency": rows.counts}
    if kinds := [kind for kind, values in weights.items() if values is not None]:
        facts["Weights"] = " and ".join(kinds)
    for factor in data.absorbed:
        count = len(factor.levels)
        kind = "Random" if factor.is_random else "Absorbed"
        facts[f"{kind} {factor.name}"] = f"{count:,} level" + "s" * (count > 1)
    if data.row_problem.levels and rows.keys is None:
        facts["Singletons"] = f"{count_singletons(problem.levels, problem.counts):,}"
    labels = [(f.name, codes) for f, codes in zip(data.absorbed, problem.levels, strict=True)]
    return facts | dependence.describe_units([*labels, *(("groups", x) for x in rows.clusters)])


def describe_additive_data(estimation: AdditiveEstimation) -> dict[str, str]:
    """Return `describe_data`, without a block length that the pilot selected and did not keep."""
    if estimation.dependence.times is None or estimation.block_length is not None:
        return describe_data(estimation.data, estimation.dependence)
    return describe_data(estimation.data, Dependence()) | {"Blocks in time": "automatic"}


def describe_smooths(estimation: AdditiveEstimation) -> list[str]:
    """Return the notes on bases that are too small, and on a joint fit."""
    terms = get_smooth_terms(estimation.data.encoder)
    edf = map(max, zip(*(fit.term_edf for fit in estimation.fits), strict=True))
    names = [
        term.name
        for term, value in zip(terms, edf, strict=True)
        if term.smoothing is None
        and value > _MAX_EDF_SHARE * (term.columns.stop - term.columns.start)
    ]
    notes = [_SMALL_BASIS_NOTE.format(format_items(names))] * bool(names)
    return notes + [_JOINT_FIT_NOTE] * (estimation.estimator.noncrossing is not False)


def describe_design(data: ModelData, fit: Fit) -> list[str]:
    """Return the notes on dropped columns, and on rows that appear dependent."""
    notes = []
    if dropped := data.dropped:
        has_effects = data.row_problem.levels
        cause = "absorbed or collinear" if has_effects else "collinear with earlier columns"
        notes.append(f"Dropped as {cause}: {format_items(dropped, len(dropped))}.")
    if fit.groups is None and (rho := max(map(compute_adjacent_score_correlation, fit.solutions))):
        notes.append(
            f"Neighbouring rows' scores are correlated ({rho:.2f}). That is harmless if the rows "
            "are sorted by the response, or by something that it determines. Otherwise the "
            "standard errors may be far too small: if the rows are in time order, pass time=; if "
            "they are sorted by cluster, groups=. If they are sorted by a predictor, the model "
            "omits a nonlinear term in it."
        )
    return notes


def describe_uniqueness(data: ModelData, taus: Array, is_unique: Array) -> list[str]:
    """Return the note on whether other coefficients attain the minimum."""
    if listed_taus := ", ".join(f"{tau:g}" for tau in taus[~is_unique]):
        subject = "slopes are" if data.absorbed else "solution is"
        return [
            f"At tau = {listed_taus}, the {subject} not unique: other coefficients fit equally "
            "well."
        ]
    if data.absorbed and data.names:
        return ["The slopes are unique. The absorbed effects need not be."]
    return []


def describe_restrictions(fit: Fit) -> list[str]:
    """Return the notes on which constraints bind, and on their effect on the intervals."""
    if (restrictions := fit.restrictions) is None:
        return []
    taus = fit.taus.tolist()
    labels_by_status = dict[str, list[str]]()
    for i, label in enumerate(restrictions.labels):
        active_taus = [f"{tau:g}" for tau in taus if restrictions.binding[tau][i]]
        status = (
            "bind" if len(active_taus) == len(taus) else f"bind at tau = {', '.join(active_taus)}"
        )
        labels_by_status.setdefault(status if active_taus else "do not bind", []).append(label)
    notes = [
        f"Constraints that {status}: {format_items(labels, MAX_LISTED_CONSTRAINTS)}."
        for status, labels in labels_by_status.items()
    ]
    if restrictions.noncrossing:
        notes.append(_JOINT_FIT_NOTE)
    is_shifted = any(
        (s.coef != restrictions.unconstrained[s.tau].coef).any() for s in fit.solutions
    )
    if is_shifted and (restrictions.noncrossing or not restrictions.constraints.is_equality.all()):
        notes.append(
            "The standard errors are those of the fit without inequalities, enlarged by the shift "
            "that the inequalities cause."
        )
    return notes
