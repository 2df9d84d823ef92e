"""Encoding a `DesignSpec` as JSON values, and decoding it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from qrci._data.absorbed import AbsorbedFactor
from qrci._data.collinearity import AliasedColumns
from qrci._data.design_spec import DesignSpec
from qrci._data.encoder import Encoder, MatrixEncoder
from qrci._formula.formula import Formula
from qrci._io.formula_codec import SavedFormula, encode_formula
from qrci._io.json_codec import (
    decode_array,
    decode_indices,
    decode_labels,
    decode_value,
    encode_labels,
    encode_value,
    require_type,
)
from qrci._io.schema import Record
from qrci._typing import Array


def _encode_factor(factor: AbsorbedFactor) -> Record:
    columns = [factor.levels.get_level_values(k) for k in range(factor.levels.nlevels)]
    return {
        "variables": encode_value(list(factor.variables)),
        "levels": list(map(encode_labels, columns)),
        "is_derived": factor.is_derived,
    } | ({"is_random": True} if factor.is_random else {})


def _decode_factor(record: Record) -> AbsorbedFactor:
    variables = tuple(decode_value(record["variables"]))
    columns = [decode_labels(*pair) for pair in zip(record["levels"], variables, strict=True)]
    levels = columns[0] if len(columns) == 1 else pd.MultiIndex.from_arrays(columns)
    if not levels.is_unique:
        raise ValueError("a factor has duplicate levels")
    is_random = require_type(record.get("is_random", False), bool, "is_random")
    return AbsorbedFactor(variables, levels, bool(record["is_derived"]), is_random)


def encode_effects(effects: Sequence[Array]) -> list[Any]:
    """Encode a number for each level of each factor."""
    return [values.tolist() for values in effects]


def decode_effects(encoded: list[Any], factors: Sequence[AbsorbedFactor]) -> tuple[Array, ...]:
    """Invert `encode_effects`. A random factor has one more number, for an unseen level."""
    pairs = zip(encoded, factors, strict=True)
    return tuple(decode_array(x, len(f.levels) + f.is_random, finite=True) for x, f in pairs)


def encode_columns(spec: DesignSpec) -> Record:
    """Encode what a fit, or one group's fit, does to the encoder's columns."""
    aliases = spec.aliases or AliasedColumns(np.empty(0), [], [], [])
    return {
        "null_effects": encode_effects(spec.null_effects),
        "dropped": [
            {"column": j, "coef": coef.tolist(), "effects": encode_effects(effects), "slack": slack}
            for j, (coef, effects), slack in zip(*aliases[1:], strict=True)
        ],
        "chosen": None if spec.selected_columns is None else spec.selected_columns.tolist(),
    }


def decode_columns(record: Record, spec: DesignSpec) -> DesignSpec:
    """Invert `encode_columns`, given a ``spec`` with the encoder and the factors."""
    absorbed, entries, p = spec.absorbed, record["dropped"], len(spec.encoder.names)
    dropped = decode_indices([entry["column"] for entry in entries], p).tolist()
    kept = np.delete(np.arange(p), dropped)
    fixed_factors = [factor for factor in absorbed if not factor.is_random]
    if fixed_factors and len(fixed_factors) < len(absorbed):
        raise ValueError("absorbed has both fixed and random factors")
    if isinstance(encoder := spec.encoder, Formula) and encoder.smooths:
        is_linear = all(j < encoder.linear_count for j in dropped)
        if len(dropped) != encoder.dropped_count or not is_linear:
            raise ValueError(f"the dropped columns {dropped} do not match those of the smooths")
    expressions = [
        (decode_array(entry["coef"], len(kept)), decode_effects(entry["effects"], fixed_factors))
        for entry in entries
    ]
    tolerances = [float(entry["slack"]) for entry in entries]
    return DesignSpec(
        spec.encoder,
        absorbed,
        decode_effects(record["null_effects"], absorbed) if record["null_effects"] else (),
        AliasedColumns(kept, dropped, expressions, tolerances) if dropped else None,
        None if record["chosen"] is None else decode_indices(record["chosen"], len(kept)),
        spec.weight_names,
        spec.keys,
        spec.auxiliary_sources,
    )


def encode_spec(spec: DesignSpec) -> Record:
    """Encode everything that builds a model's columns and levels."""
    if isinstance(encoder := spec.encoder, Formula):
        encoded = encode_formula(encoder)
        if encoder.matrix_columns is not None:
            encoded = encoded | {"matrix_columns": encoder.matrix_columns}
    else:
        assert isinstance(encoder, MatrixEncoder)
        encoded = {"kind": "matrix", "response": encoder.response, "by_name": encoder.by_name}
        encoded["columns"] = encode_value(encoder.names)
    record: dict[str, Any] = {
        "encoder": encoded,
        "absorbed": list(map(_encode_factor, spec.absorbed)),
    }
    record |= encode_columns(spec) | {"weights": dict(spec.weight_names)}
    if "exposure" in spec.auxiliary_sources:
        record["exposure"] = spec.auxiliary_sources["exposure"]
    return record | ({} if spec.keys is None else {"keys": _encode_factor(spec.keys)})


def _decode_exposure(source: Any) -> str | float | None:
    """Return the exposure's column name, its constant value, or None if it was given as values."""
    if source is None or isinstance(source, str):
        return source
    if type(source) not in (int, float) or not 0 < source < np.inf:
        raise ValueError(f"exposure is {source!r:.60}, not a name, a positive number or null")
    return float(source)


def decode_spec(record: Record, functions: Mapping[str, Any]) -> DesignSpec:
    """Invert `encode_spec`, with the caller's ``functions`` for a formula."""
    encoded = record["encoder"]
    encoder: Encoder
    if encoded["kind"] == "matrix":
        names = decode_value(encoded["columns"])
        encoder = MatrixEncoder(encoded["response"], names, by_name=encoded["by_name"])
    else:
        encoder = formula = SavedFormula(encoded, functions)
        if "matrix_columns" in encoded:
            names = require_type(encoded["matrix_columns"], list, "matrix_columns")
            formula.matrix_columns = [require_type(x, str, "a column name") for x in names]
    absorbed = list(map(_decode_factor, record["absorbed"]))
    keys = _decode_factor(record["keys"]) if record["kind"] == "groups" else None
    sources = {"exposure": _decode_exposure(record["exposure"])} if "exposure" in record else {}
    weight_names = dict(record["weights"])
    spec = DesignSpec(
        encoder, absorbed, weight_names=weight_names, keys=keys, auxiliary_sources=sources
    )
    return decode_columns(record, spec)
