"""What determines the meaning of a formula's columns, for a live or a loaded result."""

from typing import Any, NamedTuple

import pandas as pd

from qrci._data.encoder import Encoder
from qrci._formula.formula import Formula
from qrci._io.formula_codec import SavedFormula
from qrci._io.json_codec import decode_labels


class FactorCoding(NamedTuple):
    """One factor's ``code``, the variables that it reads, and its ``levels`` if it is categorical.

    ``state`` has that of each of its transforms, and then the value of each of its constants.
    """

    code: str
    variable_names: list[Any]
    levels: pd.Index | None
    state: list[Any]


def list_factor_codings(encoder: Encoder) -> list[FactorCoding]:
    """Return the coding of each factor, including the response. A matrix has none."""
    if not isinstance(encoder, Formula):
        return []
    entries: list[tuple[str, pd.Index | None, list[Any]]] = []
    if isinstance(encoder, SavedFormula):
        for item in encoder.encoded["factors"]:
            levels = None if item["levels"] is None else decode_labels(item["levels"])
            entries.append((item["code"], levels, item["transforms"]))
    else:
        for factor in encoder.list_trained_factors():
            transforms = (call.transform for call in factor.transform_calls)
            states = [x.get_state() if hasattr(x, "get_state") else vars(x) for x in transforms]
            entries.append((factor.code, factor.levels, states))
    codings, constants = [], encoder.namespace.constants
    for code, levels, states in entries:
        names = encoder.namespace.compile_factor(code).value_names
        values = [constants[name] for name in names if name in constants]
        variable_names = [name for name in names if name not in constants]
        codings.append(FactorCoding(code, variable_names, levels, states + values))
    return codings
