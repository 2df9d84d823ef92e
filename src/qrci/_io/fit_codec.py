"""Encoding a `SavedFit` as JSON values, and decoding it with a check on every shape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrci._data.design_spec import DesignSpec
from qrci._data.smooth_terms import get_smooth_terms, list_penalty_names
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.grouped_estimate import GroupedEstimate, GroupMember
from qrci._io import design_codec
from qrci._io.design_codec import decode_effects, encode_effects
from qrci._io.inference_codec import decode_inference, encode_inference
from qrci._io.json_codec import decode_array, decode_indices, encode_array, require_type
from qrci._io.schema import FORMAT, VERSION, GroupTable, Record, SavedFit
from qrci._typing import Array
from qrci.inference.interval_rules import AnyIntervalRule, GroupedIntervalRule, IntervalRule
from qrci.inference.pooling import PooledInference, pool_inferences
from qrci.inference.stored import StoredInference

# The columns of ``summary_frame``.
_TABLE_WIDTH = 6
# These statistics have this many values for each column.
_COLUMN_STATISTICS = {
    **dict.fromkeys(["bias", "column_scales", "constant_coef", "penalties"], 1),
    **dict.fromkeys(["location", "scale", "uncorrected"], 1),
    **dict.fromkeys(["moment_bse", "moment_df", "shape_statistics"], 2),
}


def encode_fit(fit: SavedFit) -> Record:
    """Return the record of the current version."""
    estimate = fit.estimate
    record: Record = {
        "format": FORMAT,
        "version": VERSION,
        "kind": "groups" if isinstance(estimate, GroupedEstimate) else "fit",
        "title": fit.title,
        "estimator": fit.estimator_name,
        "is_single": fit.is_single,
        "is_penalized": fit.is_penalized,
        "nobs": fit.nobs,
        "facts": fit.facts,
        "notes": list(fit.notes),
        "constraints": list(fit.constraint_labels),
        "saturated_taus": list(fit.saturated_taus),
        **design_codec.encode_spec(fit.spec),
        **_encode_estimate(estimate),
        "errors": fit.inference and encode_inference(fit.inference),
        "prediction_intervals": [
            {"alpha": alpha} | _encode_rule(rule) for alpha, rule in fit.interval_rules.items()
        ],
    }
    if fit.is_additive:
        record["is_additive"] = True
    if isinstance(fit.inference, PooledInference):
        record["imputations"] = list(map(encode_inference, fit.inference.members))
    if isinstance(estimate, GroupedEstimate):
        record |= {
            "hidden": np.flatnonzero(~estimate.is_reported).tolist(),
            "null": encode_array(estimate.null_vectors),
            "owners": estimate.null_groups.tolist(),
            "reasons": _encode_texts(estimate.reasons),
            "members": _encode_members(estimate.members, _encode_estimate),
        }
    if (table := fit.group_table) is not None:
        record["errors"] = {
            "method": table.method_name,
            "alpha": table.alpha,
            "table": encode_array(table.values),
            "notes": _encode_texts(table.notes),
        }
    return record


def decode_fit(record: Record, functions: Mapping[str, Any]) -> SavedFit:
    """Invert `encode_fit`, with the caller's ``functions`` for a formula."""
    if record["kind"] not in ("fit", "groups"):
        raise ValueError(f"its kind is {record['kind']!r}")
    spec = design_codec.decode_spec(record, functions)
    is_grouped, errors = spec.keys is not None, record["errors"]
    estimate = (_decode_grouped_estimate if is_grouped else _decode_estimate)(record, spec)
    is_additive = require_type(record.get("is_additive", False), bool, "is_additive")
    if is_additive != bool(
        get_smooth_terms(spec.encoder) or any(f.is_random for f in spec.absorbed)
    ):
        raise ValueError(f"is_additive is {is_additive}, which contradicts the terms")
    if is_additive and isinstance(estimate, GroupedEstimate):
        if not estimate.members:
            raise ValueError("an additive model's groups have no members")
        for member in filter(None, estimate.members):
            _check_additive_statistics(member.value, member.spec)
    elif is_additive:
        _check_additive_statistics(estimate, spec)
    fit = SavedFit(
        spec=spec,
        estimate=estimate,
        is_single=bool(record["is_single"]) and len(estimate.taus) == 1,
        is_penalized=bool(record["is_penalized"]),
        is_additive=is_additive,
        nobs=int(record["nobs"]),
        title=str(record["title"]),
        estimator_name=record["estimator"] and str(record["estimator"]),
        facts={str(name): str(value) for name, value in record["facts"].items()},
        notes=list(map(str, record["notes"])),
        constraint_labels=list(map(str, record["constraints"])),
        saturated_taus=[(list(map(float, x)), str(text)) for x, text in record["saturated_taus"]],
        interval_rules={
            float(rule["alpha"]): _decode_rule(rule, spec)
            for rule in record["prediction_intervals"]
        },
    )
    if errors is None:
        return fit
    if not is_grouped:
        inference = decode_inference(errors, estimate.taus, len(spec.names))
        if "imputations" in record:
            inference = _decode_pooled(record["imputations"], inference, len(spec.names))
        return replace(fit, inference=inference)
    values = decode_array(errors["table"], *estimate.coef.shape, _TABLE_WIDTH)
    notes = _decode_texts(errors["notes"], len(values))
    table = GroupTable(str(errors["method"]), float(errors["alpha"]), values, notes)
    return replace(fit, group_table=table)


def _decode_pooled(records: Any, stored: StoredInference, p: int) -> PooledInference:
    """Pool the imputations' inferences again, with the text of the ``stored`` pooled one."""
    records = require_type(records, list, "imputations")
    members = [decode_inference(record, stored.taus, p) for record in records]
    if len(members) < 2 or not all(np.array_equal(x.columns, np.arange(p)) for x in members):
        raise ValueError(f"imputations must have at least 2 entries, each with all {p} columns")
    return replace(pool_inferences(members), notes=stored.notes, details=stored.details)


def _check_additive_statistics(estimate: ParameterEstimate, spec: DesignSpec) -> None:
    terms, (K, p), statistics = (
        get_smooth_terms(spec.encoder),
        estimate.coef.shape,
        estimate.statistics,
    )
    decode_array(statistics["edf"], K, len(terms) + len(spec.absorbed))
    decode_array(statistics["smoothing"], K, len(list_penalty_names(terms, spec.absorbed)))
    decode_array(statistics["smooth_tests"], K, 3 * len(terms))
    decode_array(statistics["covariance"], K, p, p, finite=True)
    level_count = sum(len(factor.levels) for factor in spec.absorbed)
    decode_array(statistics["effect_covariance"], K, level_count * (p + 1), finite=True)
    if not (decode_array(statistics["df"], K, finite=True) >= 1).all():
        raise ValueError("df has a value below 1")


def _encode_estimate(estimate: ParameterEstimate) -> Record:
    return {
        "taus": estimate.taus.tolist(),
        "coef": encode_array(estimate.coef),
        "effects": list(map(encode_effects, estimate.effects)),
        "statistics": {
            name: [encode_array(np.array([x], dtype=float))[0] for x in values]
            for name, values in estimate.statistics.items()
        },
    }


def _decode_taus_and_statistics(record: Record) -> tuple[Array, dict[str, list[Array]]]:
    taus = decode_array(record["taus"], -1)
    if not 0 < taus.min() <= taus.max() < 1:
        raise ValueError("a tau is not between 0 and 1")
    return taus, {
        str(name): [np.array(x, dtype=float) for x, _ in zip(values, taus, strict=True)]
        for name, values in record["statistics"].items()
    }


def _decode_estimate(record: Record, spec: DesignSpec) -> ParameterEstimate:
    taus, statistics = _decode_taus_and_statistics(record)
    K, p = len(taus), len(spec.names)
    for name in statistics.keys() & _COLUMN_STATISTICS:
        decode_array(statistics[name], K, p * _COLUMN_STATISTICS[name])
    effects = [decode_effects(values, spec.absorbed) for values in record["effects"]]
    if spec.absorbed and len(effects) != K:
        raise ValueError(f"there are effects for {len(effects)} taus, not {K}")
    coef = decode_array(record["coef"], K, p)
    # Only a tau outside the identified range has no estimate.
    low, high = np.transpose(statistics.get("identified_range", [(0, 1)]))
    decode_array(coef[(low <= taus) & (taus <= high)], -1, p, finite=True)
    return ParameterEstimate(spec.names, taus, coef, effects, statistics)


def _decode_grouped_estimate(record: Record, spec: DesignSpec) -> ParameterEstimate:
    assert spec.keys is not None
    taus, statistics = _decode_taus_and_statistics(record)
    G, p = len(spec.keys.levels), len(spec.names)
    coef = decode_array(record["coef"], G, len(taus), p)
    is_reported = np.ones((G, p), dtype=bool)
    is_reported.flat[decode_indices(record["hidden"], G * p)] = False
    reasons = _decode_texts(record["reasons"], G)
    if (np.isnan(coef).any(axis=(1, 2)) & (reasons == "")).any():
        raise ValueError("a coefficient is missing")
    null_groups = decode_indices(record["owners"], G)
    return GroupedEstimate(
        spec.names,
        taus,
        coef,
        statistics=statistics,
        is_reported=is_reported,
        reasons=reasons,
        members=_decode_members(record["members"], spec, _decode_estimate),
        null_vectors=decode_array(record["null"], len(null_groups), p),
        null_groups=null_groups,
    )


def _encode_members[Value](
    members: Sequence[GroupMember[Value] | None], encode: Callable[[Value], Record]
) -> list[Record | None]:
    return [
        member
        and {"levels": encode_effects(member.level_codes)}
        | design_codec.encode_columns(member.spec)
        | encode(member.value)
        for member in members
    ]


def _decode_members[Value](
    records: list[Record | None], spec: DesignSpec, decode: Callable[[Record, DesignSpec], Value]
) -> list[GroupMember[Value] | None]:
    def decode_member(record: Record) -> GroupMember[Value]:
        pairs = list(zip(record["levels"], spec.absorbed, strict=True))
        codes = tuple(decode_indices(x, len(factor.levels)) for x, factor in pairs)
        absorbed = [
            f._replace(levels=f.levels[x]) for f, x in zip(spec.absorbed, codes, strict=True)
        ]
        member_spec = design_codec.decode_columns(
            record, replace(spec, absorbed=absorbed, keys=None)
        )
        return GroupMember(member_spec, codes, decode(record, member_spec))

    assert spec.keys is not None
    if len(records) not in (0, len(spec.keys.levels)):
        raise ValueError(f"there are {len(records)} members for {len(spec.keys.levels)} groups")
    return [None if record is None else decode_member(record) for record in records]


def _encode_texts(texts: Array) -> dict[str, list[int]]:
    """Return the indices of the groups that have each nonempty text."""
    groups: dict[str, list[int]] = {}
    for index in np.flatnonzero(texts != "").tolist():
        groups.setdefault(texts[index], []).append(index)
    return groups


def _decode_texts(groups: Mapping[str, Any], group_count: int) -> Array:
    texts = np.full(group_count, "", dtype=object)
    for text, indices in groups.items():
        texts[decode_indices(indices, group_count)] = text
    return texts


def _encode_rule(rule: AnyIntervalRule) -> Record:
    if isinstance(rule, GroupedIntervalRule):
        return {"members": _encode_members(rule.members, _encode_rule)}
    return {
        "tails": _encode_estimate(rule.tails),
        "margins": rule.margins.tolist(),
        "is_calibrated": rule.is_calibrated,
        "variance_root": None if rule.variance_root is None else rule.variance_root.tolist(),
        "level_variances": encode_effects(rule.level_variances),
        "rare": encode_array(np.array([rule.rare_variance, rule.unit_width])),
        "median": rule.median and _encode_estimate(rule.median),
        "level_scales": encode_effects(rule.level_scales),
        "features": None if rule.feature_columns is None else rule.feature_columns.tolist(),
    }


def _decode_rule(record: Record, spec: DesignSpec) -> AnyIntervalRule:
    if spec.keys is not None:
        return GroupedIntervalRule(_decode_members(record["members"], spec, _decode_single_rule))
    return _decode_single_rule(record, spec)


def _decode_single_rule(record: Record, spec: DesignSpec) -> IntervalRule:
    median = features = None
    if record["median"] is None:
        tails = _decode_estimate(record["tails"], spec)
    else:
        median = _decode_estimate(record["median"], spec)
        # The features are 1, the columns, the levels' variance, and a scale for each factor.
        features = decode_indices(record["features"], len(spec.names) + len(spec.absorbed) + 2)
        coef = decode_array(record["tails"]["coef"], 2, len(features), finite=True)
        taus = decode_array(record["tails"]["taus"], 2)
        tails = ParameterEstimate(features.tolist(), taus, coef)
    root, variances, scales = (
        record[k] for k in ("variance_root", "level_variances", "level_scales")
    )
    rare_variance, unit_width = decode_array(record["rare"], 2).tolist()
    return IntervalRule(
        tails,
        decode_array(record["margins"], len(tails.taus), finite=True),
        bool(record["is_calibrated"]),
        None if root is None else decode_array(root, len(tails.names), -1),
        decode_effects(variances, spec.absorbed) if variances else (),
        rare_variance,
        unit_width,
        median,
        decode_effects(scales, spec.absorbed) if scales else (),
        features,
    )
