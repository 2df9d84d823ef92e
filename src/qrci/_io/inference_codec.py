"""Encoding a `StoredInference` as JSON values, and decoding it with a check on every value."""

from typing import Any

import numpy as np

from qrci._io.json_codec import decode_array, decode_indices, encode_array, require_type
from qrci._io.schema import Record
from qrci._typing import Array
from qrci.inference.contrasts import Gap, SampleSummary
from qrci.inference.stored import StoredDesign, StoredInference
from qrci.inference.stored_df import StoredDegreesOfFreedom


def _encode_optional(values: Array | None) -> Any:
    return None if values is None else encode_array(values)


def _decode_optional(values: Any, *shape: int) -> Array | None:
    return None if values is None else decode_array(values, *shape, finite=True)


def _decode_count(record: Record, key: str, minimum: int = 0) -> int:
    if not minimum <= (count := require_type(record[key], int, key)) < 2**63:
        raise ValueError(f"{key} is {count}, not a count of at least {minimum}")
    return count


def _decode_positive(record: Record, key: str, *shape: int) -> Array:
    if not ((values := decode_array(record[key], *shape)) > 0).all():
        raise ValueError(f"{key} has a value that is not positive")
    return values


def encode_inference(inference: StoredInference) -> Record:
    """Return the value of the key ``errors``."""
    return {
        "method": inference.name,
        "notes": list(inference.notes),
        "details": inference.details,
        "columns": inference.columns.tolist(),
        "estimates": encode_array(inference.coef),
        "df": encode_array(inference.coefficient_df),
        "roots": list(map(encode_array, inference.roots)),
        "joint_root": _encode_optional(inference.joint_root),
        "is_diagonal": inference.is_diagonal,
        "draw_count": inference.draw_count,
        "gaps": list(map(_encode_gap, inference.gaps)),
        "design": inference.design and _encode_design(inference.design),
        "corrected": inference.corrected and encode_inference(inference.corrected),
    }


def decode_inference(record: Record, taus: Array, p: int) -> StoredInference:
    """Invert `encode_inference`, for a model with p columns."""
    columns = decode_indices(record["columns"], p)
    K, q = len(taus), len(columns)
    if len(record["roots"]) != K:
        raise ValueError(f"there are roots for {len(record['roots'])} taus, not {K}")
    design, corrected = record["design"], record["corrected"]
    return StoredInference(
        name=str(record["method"]),
        columns=columns,
        tau_values=taus,
        estimates=decode_array(record["estimates"], K, q),
        coefficient_df=decode_array(record["df"], K, q),
        roots=[decode_array(root, q, -1, finite=True) for root in record["roots"]],
        joint_root=_decode_optional(record["joint_root"], K, q, -1),
        replicate_count=_decode_count(record, "draw_count"),
        gaps=tuple(_decode_gap(gap, K, q) for gap in require_type(record["gaps"], list, "gaps")),
        design=None if design is None else _decode_design(design, K, q),
        is_diagonal=require_type(record["is_diagonal"], bool, "is_diagonal"),
        corrected=None if corrected is None else decode_inference(corrected, taus, p),
        notes=tuple(map(str, record["notes"])),
        details={str(name): str(value) for name, value in record["details"].items()},
    )


def _encode_gap(gap: Gap) -> Record:
    return {
        "k": int(gap.k),
        "reason": gap.reason,
        "directions": _encode_optional(gap.directions),
        "share": gap.share,
        "is_expected": gap.is_expected,
    }


def _decode_gap(record: Record, K: int, q: int) -> Gap:
    [k] = decode_indices([record["k"]], K).tolist()
    if not 0 <= (share := float(record["share"])) <= 1:
        raise ValueError(f"share is {share}, not between 0 and 1")
    directions = _decode_optional(record["directions"], q, -1)
    return Gap(k, str(record["reason"]), directions, share, bool(record["is_expected"]))


def _encode_design(design: StoredDesign) -> Record:
    sample, df = design.sample, design.satterthwaite
    return {
        "nobs": int(sample.nobs),
        "df": int(sample.df),
        "cluster_count": sample.cluster_count,
        "factor_width": sample.factor_width,
        "support": _encode_optional(sample.support),
        "has_common_df": design.common_df is not None,
        "whitening": _encode_optional(design.whitening),
        "satterthwaite": df
        and {
            "tau_contrasts": encode_array(df.tau_contrasts),
            "coefficient_df": encode_array(df.coefficient_df),
            "forms": encode_array(df.forms),
            "min_df": encode_array(df.min_df),
            "level_steps": encode_array(df.level_steps),
            "level_caps": encode_array(df.level_caps),
            "working_cov": encode_array(df.working_cov),
            "leverage_form": encode_array(df.leverage_form),
        },
    }


def _decode_design(record: Record, K: int, q: int) -> StoredDesign:
    sample = SampleSummary(
        _decode_count(record, "nobs", 1),
        _decode_count(record, "df"),
        _decode_count(record, "cluster_count"),
        _decode_count(record, "factor_width", 1),
        None if record["support"] is None else _decode_positive(record, "support", K),
    )
    whitening = _decode_optional(record["whitening"], q, q)
    if whitening is not None and not np.linalg.slogdet(whitening).sign:
        raise ValueError("whitening is singular")
    has_common_df = require_type(record["has_common_df"], bool, "has_common_df")
    satterthwaite = None
    if (values := record["satterthwaite"]) is not None:
        tau_contrasts = decode_array(values["tau_contrasts"], -1, K, finite=True)
        level_steps = decode_array(
            require_type(values["level_steps"], list, "level_steps"), -1, q, finite=True
        )
        satterthwaite = StoredDegreesOfFreedom(
            decode_array(record["whitening"], q, q),
            tau_contrasts,
            _decode_positive(values, "coefficient_df", len(tau_contrasts), q),
            decode_array(values["forms"], K + 1, q, q, finite=True),
            _decode_positive(values, "min_df", K + 1),
            level_steps,
            _decode_positive(values, "level_caps", K + 1, len(level_steps)),
            decode_array(values["working_cov"], q, q, finite=True),
            decode_array(values["leverage_form"], q, q, finite=True),
        )
        np.linalg.cholesky(satterthwaite.working_cov)  # raises unless it is positive definite
    return StoredDesign(sample, whitening, sample.df if has_common_df else None, satterthwaite)
