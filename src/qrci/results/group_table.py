"""The coefficient table of all the groups of ``by``."""

from functools import partial

import numpy as np

from qrci import _parallel
from qrci._estimators.grouped import BatchEstimation, GroupedEstimation
from qrci._io.schema import GroupTable
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import InferenceError, NothingEstimableError, SolverError, emit_warning
from qrci.inference import NID, Method
from qrci.inference.grouped import build_t_table, compute_nid_standard_errors
from qrci.inference.registry import resolve_method
from qrci.inference.runner import get_incompatibility_reason, get_method_name, run_inference
from qrci.results.estimates import InferenceResults, fill_table, label_posterior
from qrci.results.labels import TABLE_COLUMNS


def compute_group_table(estimation: GroupedEstimation, method: Method, alpha: float) -> GroupTable:
    """Run a method on every group: nid in batches where it can be, and otherwise in a loop."""
    rows, sizes, estimate = estimation.data.rows, estimation.grouping.sizes, estimation.estimate
    coef = estimate.reported_coef
    errors, notes = np.full(coef.shape, np.nan), np.full(len(coef), "", dtype=object)
    df = np.ones_like(sizes)
    is_independent = (
        not (rows.clusters or rows.survey) and rows.times is None and rows.counts is None
    )
    if isinstance(estimation, BatchEstimation) and type(method) is NID and is_independent:
        ranks = estimation.group_fits.is_kept.sum(axis=1)
        grouping, taus = estimation.grouping, estimation.taus
        errors, notes = compute_nid_standard_errors(grouping, ranks, taus, method.bandwidth)
        df = (sizes - ranks).clip(1)
    values = build_t_table(coef, errors, df[:, None, None], alpha)
    pending = np.flatnonzero(np.isnan(errors[:, 0, 0]) & ~np.isnan(coef).all(axis=(1, 2))).tolist()
    progress = getattr(method, "progress", None)
    quiet_method = resolve_method(method, progress=False) if progress else method
    job = partial(_tabulate_group, estimation, quiet_method, alpha)
    outcomes = _parallel.run_tasks(job, pending, 1, progress, "groups")
    # Only a lasso's table has estimates that differ from the coefficients: the debiased ones.
    columns = slice(0 if estimation.member_estimator.is_penalized else 1, None)
    for g, (table, note) in zip(pending, outcomes, strict=True):
        np.copyto(
            values[g, ..., columns], table[..., columns], where=~np.isnan(table[..., columns])
        )
        notes[g] = note
    values[np.isnan(coef)] = np.nan
    if len(flagged := np.flatnonzero(notes != "")):
        assert rows.keys is not None
        first_key = format_items(rows.keys.factor.levels[flagged[:1]])
        emit_warning(
            f"{len(flagged):,} of {len(coef):,} groups' intervals are missing or unreliable; see "
            f"the notes of summary_frame. For {first_key}: {notes[flagged[0]]}"
        )
    is_incomplete = estimate.reasons != ""
    pairs = zip(estimate.reasons[is_incomplete], notes[is_incomplete], strict=True)
    notes[is_incomplete] = [f"No full fit: {reason}. {note}".strip() for reason, note in pairs]
    return GroupTable(get_method_name(method), alpha, values, notes)


def _tabulate_group(
    estimation: GroupedEstimation, method: Method, alpha: float, index: int
) -> tuple[Array, str]:
    """Return one group's table, of shape (K, p, 6), and its warnings or its reason for failure."""
    table = np.full((len(estimation.taus), len(estimation.data.names), len(TABLE_COLUMNS)), np.nan)
    try:
        member = estimation.get_member(index)
        parts = [member]
        if member.estimator.is_penalized:
            parts = [member.select_taus([k]) for k in range(len(member.taus))]
        fits = [] if member.estimator.is_additive else [part.fit for part in parts]
    except (NothingEstimableError, SolverError) as error:
        return table, str(error)
    try:
        inferences: list[InferenceResults[Array]] = [
            InferenceResults(
                run_inference(method, fit), method, part.data.labels, None, *part.inference_columns
            )
            for part, fit in zip(parts, fits, strict=False)
        ] or [label_posterior(member.estimate, member.data.problem.nobs, member.data.labels, None)]
    except (InferenceError, SolverError) as error:
        # A method that does not suit the model is a usage error, and not one group's failure.
        if get_incompatibility_reason(method, fits[0]):
            raise
        return table, str(error)
    columns = member.data.design_spec.fitted_columns
    member_table = table[:, columns]
    fill_table(member_table, inferences, alpha)
    table[:, columns] = member_table
    return table, " ".join(text for inference in inferences for text in inference.warnings)
