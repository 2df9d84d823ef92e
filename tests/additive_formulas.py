"""Data and helpers for the tests of an additive model's terms."""

import json

import numpy as np
import pandas as pd

from qrci._data.auxiliary_columns import AuxiliaryColumns
from qrci._data.containers import require_table
from qrci._data.smooth_terms import get_smooth_terms
from qrci._formula.builder import read_formula
from qrci._io.design_codec import decode_spec, encode_spec


def make_frame(n=120):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.normal(size=n),
            "x": rng.lognormal(size=n),
            "z": rng.uniform(-2, 3, n),
            "w": rng.normal(size=n),
            "hour": rng.integers(0, 24, n),
            "g": rng.choice(["f", "m"], n),
            "subject": np.arange(n) % 15,
        }
    )


def read_additive(terms, frame=None, collinear="raise", scope=None, **arguments):
    table = require_table(make_frame() if frame is None else frame)
    columns = AuxiliaryColumns(table=table, **arguments)
    return read_formula(f"y ~ {terms}", scope or {}, columns, "drop", collinear, additive=True)


def read_smooth(terms, frame=None, **arguments):
    data = read_additive(terms, frame, **arguments)
    [term] = get_smooth_terms(data.encoder)
    return data, term


def encode_design(data):
    return json.loads(json.dumps(encode_spec(data.design_spec), allow_nan=False)) | {"kind": "fit"}


def reload_design(data):
    return decode_spec(encode_design(data), {})
