"""Conversion of labels, constants and arrays to and from JSON-compatible values."""

import datetime
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from qrci._typing import Array
from qrci.errors import InputError


def _decode_timestamp(iso_text: str, zone: str | None) -> pd.Timestamp:
    timestamp = pd.Timestamp(iso_text)
    return timestamp if zone is None else timestamp.tz_convert(zone)


_DECODERS: dict[str, Callable[..., Any]] = {
    "float": float,
    "decimal": Decimal,
    "tuple": lambda *items: tuple(map(decode_value, items)),
    "array": lambda *items: np.array(list(map(decode_value, items))),
    "timestamp": _decode_timestamp,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": lambda nanoseconds: pd.Timedelta(nanoseconds, "ns"),
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "interval": lambda left, right, closed: pd.Interval(
        decode_value(left), decode_value(right), closed
    ),
}


def encode_value(value: Any) -> Any:
    """Encode a label or a constant: unchanged if JSON has its type, else ``{kind: [parts]}``."""
    match value:
        case np.datetime64() | datetime.datetime():
            timestamp = pd.Timestamp(value)
            zone = getattr(timestamp.tz, "key", getattr(timestamp.tz, "zone", None))
            return {"timestamp": [timestamp.isoformat(), zone]}
        case np.timedelta64() | datetime.timedelta():
            return {"timedelta": [pd.Timedelta(value).value]}
        case np.number() | np.bool() | np.str_():
            return encode_value(value.item())
        case float() if not math.isfinite(value):
            return {"float": [str(value)]}
        case None | str() | int() | float():
            return value
        case list() | range():
            return list(map(encode_value, value))
        case tuple():
            return {"tuple": list(map(encode_value, value))}
        case np.ndarray() | pd.Index():
            return (
                {"array": list(map(encode_value, value))} if value.ndim else encode_value(value[()])
            )
        case Decimal() | datetime.date() | datetime.time():
            return {type(value).__name__.lower(): [str(value)]}
        case pd.Period():
            return {"period": [value.ordinal, value.freqstr]}
        case pd.Interval():
            return {"interval": [encode_value(value.left), encode_value(value.right), value.closed]}
    raise InputError(f"A value of type {type(value).__name__} cannot be saved: {value!r:.60}.")


def decode_value(value: Any) -> Any:
    """Decode a label or a constant."""
    if isinstance(value, dict):
        [(kind, parts)] = value.items()
        return _DECODERS[kind](*parts)
    return list(map(decode_value, value)) if isinstance(value, list) else value


def require_type[Value](value: Any, expected: type[Value], name: str) -> Value:
    """Return ``value``, from a file. Raise TypeError unless it has the ``expected`` type."""
    if not isinstance(value, expected):
        raise TypeError(f"{name} is {value!r:.60}, not of type {expected.__name__}")
    return value


def encode_labels(labels: pd.Index) -> list[Any]:
    """Encode an index as a list of labels."""
    values: list[Any] = labels.tolist()
    is_json_type = labels.inferred_type in ("string", "integer", "boolean")
    return values if is_json_type and labels.dtype != object else list(map(encode_value, values))


def decode_labels(values: list[Any], name: Any = None) -> pd.Index:
    """Decode a list of labels into an index."""
    labels = decode_value(require_type(values, list, "a list of labels"))
    hash(tuple(labels))  # raises TypeError for a nested list, which pandas would accept
    return pd.Index(labels, name=name, tupleize_cols=False)


def encode_array(values: Array) -> Any:
    """Encode an array as nested lists, with None for NaN and a string for an infinity."""
    if np.isfinite(values).all():
        return values.tolist()
    cells = np.where(np.isnan(values), np.array(None), values)
    cells[np.isinf(values)] = [str(value) for value in values[np.isinf(values)]]
    return cells.tolist()


def decode_array(values: Any, *shape: int, finite: bool = False) -> Array:
    """Decode an array, and require ``shape``, in which -1 matches any length."""
    array = np.array(values, dtype=float)
    array = array.reshape([max(size, 0) for size in shape]) if not array.size else array
    if array.ndim != len(shape) or any(
        expected not in (actual, -1) for actual, expected in zip(array.shape, shape, strict=True)
    ):
        raise ValueError(f"an array has the shape {array.shape}, not {shape}")
    if finite and not np.isfinite(array).all():
        raise ValueError("an array has a missing or infinite value")
    return array


def decode_indices(values: Any, size: int) -> Array:
    """Decode a vector of indices into a sequence of length ``size``."""
    array = decode_array(values, -1, finite=True)
    if (array % 1).any() or (array < 0).any() or (array >= size).any():
        raise ValueError(f"an index is not an integer from 0 to {size - 1}")
    return array.astype(np.intp)
