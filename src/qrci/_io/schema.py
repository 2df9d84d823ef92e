"""The content of a saved file, and the migrations between its versions. See docs/saving.md."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qrci._data.design_spec import DesignSpec
from qrci._estimators.estimate import ParameterEstimate
from qrci._io.json_codec import decode_array
from qrci._typing import Array
from qrci.inference.contrasts import factor_covariance
from qrci.inference.interval_rules import AnyIntervalRule
from qrci.inference.stored import StoredInference, build_coefficient_gaps

FORMAT, VERSION = "qrci", 2

type Record = dict[str, Any]


class GroupTable(NamedTuple):
    """The ``values`` of a grouped ``summary_frame``, of shape (G, K, p, 6), and each one's note."""

    method_name: str
    alpha: float
    values: Array
    notes: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedFit:
    """A result without its rows.

    ``estimator_name`` is given if the result needs that class, as for its ``predict_quantiles``.
    ``saturated_taus`` pairs each set of indistinguishable taus with its message.
    """

    spec: DesignSpec
    estimate: ParameterEstimate
    is_single: bool
    is_penalized: bool
    nobs: int
    title: str
    estimator_name: str | None
    facts: dict[str, str]
    is_additive: bool = False
    notes: Sequence[str] = ()
    constraint_labels: Sequence[str] = ()
    saturated_taus: Sequence[tuple[list[float], str]] = ()
    inference: StoredInference | None = None
    group_table: GroupTable | None = None
    interval_rules: Mapping[float, AnyIntervalRule] = field(default_factory=dict)


def _migrate_from_1(record: Record) -> Record:
    """Move a lasso's alphas among the statistics, and factor the covariances."""
    alphas = record.pop("alphas") if record["kind"] == "fit" else None
    record |= {
        "title": "Quantile regression" if alphas is None else "Lasso quantile regression",
        "is_penalized": alphas is not None,
        "statistics": {} if alphas is None else {"alpha": alphas},
        "estimator": None,
        "constraints": [],
        "saturated_taus": [],
        "prediction_intervals": [],
        "members": [],
    }
    if record["kind"] == "fit" and (errors := record["errors"]) is not None:
        by_tau = errors.pop("by_tau")
        joint = errors.pop("joint")
        errors |= {"columns": by_tau[0]["columns"], "details": {}, "corrected": None}
        errors |= {"draw_count": 0, "design": None, "joint_root": None, "is_diagonal": False}
        errors |= {key: [part[key] for part in by_tau] for key in ("estimates", "df")}
        errors |= _migrate_covariances([part["cov"] for part in by_tau])
        if any("corrected" in part for part in by_tau):
            estimates, covariances = zip(*map(_migrate_corrected, by_tau), strict=True)
            changes = _migrate_covariances(covariances)
            errors["corrected"] = errors | changes | {"estimates": estimates, "is_diagonal": True}
        if joint is not None:
            K, q = len(by_tau), len(errors["columns"])
            root = factor_covariance(np.nan_to_num(decode_array(joint, K * q, K * q)))[0]
            errors["joint_root"] = root.reshape(K, q, -1)
        if alphas is not None:
            record["statistics"]["target_columns"] = [errors["columns"]] * len(by_tau)
    return record


def _migrate_covariances(values: Sequence[Any]) -> Record:
    """Return the keys that replace a covariance for each tau, in which NaN marks a gap."""
    covariances = decode_array(values, -1, -1, -1)
    gaps = build_coefficient_gaps(np.isnan(np.diagonal(covariances, axis1=1, axis2=2)))
    roots = factor_covariance(np.nan_to_num(covariances))[0]
    records = [
        {"k": k, "reason": reason, "directions": directions, "share": share, "is_expected": False}
        for k, reason, directions, share, _ in gaps
    ]
    return {"roots": roots, "gaps": records}


def _migrate_corrected(part: Record) -> tuple[Any, Any]:
    """Return one tau's bias-corrected estimates, and a covariance with the correct diagonal."""
    if "corrected" not in part:
        return part["estimates"], part["cov"]
    estimates, standard_errors = part["corrected"]
    return estimates, np.diag(decode_array(standard_errors, -1) ** 2)


# Each converts a record of its version to the next.
_MIGRATIONS: dict[int, Callable[[Record], Record]] = {1: _migrate_from_1}


def migrate_record(record: Record) -> Record:
    """Return a file's record in the current version."""
    for version in range(record["version"], VERSION):
        record = _MIGRATIONS[version](record)
    return record
