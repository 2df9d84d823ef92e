"""The ``event`` column of a censored model: which responses are observed."""

from typing import Any

import numpy as np
import pandas as pd

from qrci._data import containers
from qrci._data.model_data import ModelData
from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import InputError

# These name the censored rows, so the suggested comparison takes another label.
_CENSORED_LABELS = ("0", "alive", "c", "censor", "censored", "f", "false", "n", "no")


def read_events(values: Any, role: str) -> Array:
    """Return 1 for an event, 0 for a censored row and NaN for a missing one; raise for others."""
    column = containers.as_column(values, role)
    is_missing = containers.find_missing_rows(column)
    codes = pd.unique(observed := np.asarray(column[~is_missing])).tolist()
    if all(code in (0, 1) for code in codes):
        events = np.full(len(is_missing), np.nan)
        events[~is_missing] = observed == 1
        return events
    codes.sort(key=lambda code: (isinstance(code, str), str(code)))
    event_code = max(reversed(codes), key=lambda x: str(x).strip().lower() not in _CENSORED_LABELS)
    name = containers.get_column_name(values, "")
    variable = f"data[{name!r}]" if name else "column"
    advice = " Drop the rows where it is missing first." * bool(is_missing.any())
    raise InputError(
        f"{role} must be True or 1 where the response is observed, and False or 0 where it is "
        f"censored; got the values {format_items(codes)}. Compare with the value that marks an "
        f"event, as in {role}={variable} == {event_code!r}.{advice}"
    )


def check_events(data: ModelData) -> None:
    """Raise unless ``event`` is one column that marks some events, and no limits are given."""
    if len(data.auxiliary) > 1:
        raise InputError(
            "Pass event=, or the limits lower= and upper=, not both. If every row's limit is "
            "known, the limits suffice; otherwise event= does."
        )
    if (events := data.auxiliary["event"]).ndim > 1:
        raise InputError(f"event takes one column; got {events.shape[1]}.")
    if not events.any():
        raise InputError(
            f"There are no events: event is False or 0 in all {len(events):,} rows, so no quantile "
            "is identified. It must be True or 1 where the response is observed."
        )
