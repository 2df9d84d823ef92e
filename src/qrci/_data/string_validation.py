"""Checks on string columns: blanks, numbers, dates, missing-value codes and near-duplicates.

A function that describes a defect returns a sentence without its subject, such as "contains
strings". The caller prefixes the name of the column.
"""

import re
import unicodedata
from collections import defaultdict
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from qrci._typing import Array
from qrci._validation import format_items
from qrci.errors import InputError

# One column after conversion from the user's container.
type Column = Array | pd.api.extensions.ExtensionArray | pd.Index

# The missing-value codes of Stata, SAS, R, SQL and spreadsheets.
_MISSING_CODES = {".", ".a", ".b", ".c", "?", "na", "n/a", "n.a.", "nan", "null", "<na>", "\\n"}
_MISSING_CODES |= {"#n/a", "#div/0!", "#null!", "#num!", "#ref!", "#value!"}
_MISSING_CODES |= {code.upper() for code in _MISSING_CODES}
_FLOAT_LITERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_SIGNS = r"[-+\u2212($\u00a2-\u00a5\u20a0-\u20bf\s]*"
_FORMATTED_NUMBER = re.compile(
    rf"'?{_SIGNS}[.,]?\d[\d.,'\u2019\s]*(e[-+]?\d+)?[%)]?{_SIGNS}", re.IGNORECASE
)
_CURRENCY = r"USD|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR|Rs\.?|[A-Z]{1,2}\$"
_NUMBER_WITH_UNIT = re.compile(
    rf"({_CURRENCY}|[<>~\u2264\u2265]=?)?{_SIGNS}\d[\d.,]*(:\d\d){{0,2}}(?!st|nd|rd|th)\D{{0,12}}"
)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){{1,2}}"
    rf"|\d\d?[- ]?{_MONTH}[- ]?(\d\d){{1,2}}|{_MONTH} \d\d?, \d{{4}})([ T].*)?",
    re.IGNORECASE,
)
# Doses such as "5 mg" are valid levels. More distinct values than this indicate measurements.
_MAX_LEVELS_WITH_UNITS = 10
# This many levels suffice to classify a column.
_MAX_EXAMINED_LEVELS = 2000
# float64 represents every integer below this exactly.
_MAX_EXACT_INTEGER = 2**53


def infer_value_type(column: Column) -> str:
    """Return the type that pandas infers for the non-missing values, such as "string"."""
    if isinstance(column, pd.arrays.NumpyExtensionArray):
        column = np.asarray(column)
    return str(pd.api.types.infer_dtype(column))


def get_distinct_values(column: Column) -> list[Any]:
    """Return the distinct non-missing values."""
    try:
        return list(pd.Series(column, copy=False).drop_duplicates().dropna().tolist())
    except (TypeError, NotImplementedError) as error:
        raise InputError(f"A column must contain one number or label per row: {error}") from None


def find_blank_levels(levels: list[Any]) -> list[int]:
    """Return the indices of empty or whitespace strings: missing in Stata and spreadsheets."""
    return [i for i, level in enumerate(levels) if isinstance(level, str) and not level.strip()]


def find_blank_rows(column: Column) -> Array:
    """Return the mask of rows that contain an empty or whitespace string."""
    levels = get_distinct_values(column)
    if not (blank_levels := [levels[i] for i in find_blank_levels(levels)]):
        return np.zeros(len(column), dtype=bool)
    return np.asarray(pd.Series(column, copy=False).isin(blank_levels))


def describe_non_numeric_column(column: Column) -> str:
    """Describe what a column contains instead of numbers, with an example and a remedy."""
    levels = get_distinct_values(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return (
            describe_labelled_codes(levels)
            or "is categorical. If the categories are numbers, convert it with .astype(float)."
        )
    if strings := [level for level in levels if isinstance(level, str)]:
        return (
            diagnose_string_column(levels)
            or f"contains strings, such as {strings[0]!r}. Encode them as numbers."
        )
    example = next(iter(levels), None)
    return (
        f"contains {infer_value_type(column)} values, such as {example!r}. Convert them to floats."
    )


def describe_labelled_codes(levels: list[Any]) -> str | None:
    """Describe categories that are mostly numbers plus a few strings, and how to convert them.

    ``pd.read_stata`` produces these from a numeric variable in which only some codes, such as 999,
    have a value label.
    """
    labels = [level for level in levels if isinstance(level, str)]
    if not labels or sum(isinstance(level, Real) for level in levels) <= len(labels):
        return None
    return (
        f"contains numbers stored as categories, because of the label {format_items(labels)}. "
        "If that denotes a missing value, use pd.to_numeric(column.astype(object), "
        "errors='coerce'). For the numeric codes of the labels, pass convert_categoricals=False "
        "to pd.read_stata."
    )


def describe_missing_codes(levels: list[Any]) -> str | None:
    """Describe any levels that are common missing-value codes, and how to mask them."""
    codes = [
        level
        for level in levels
        if isinstance(level, str) and level.strip().lower() in _MISSING_CODES
    ]
    if not codes:
        return None
    return (
        f"contains {format_items(codes)}, which may be a missing-value code. If so, replace it "
        f"with .mask(lambda s: s.isin({codes!r}))."
    )


def diagnose_string_column(levels: list[Any]) -> str | None:
    """Describe why strings should not be treated as the levels of a factor, and the remedy."""
    level_by_string = {str(level).strip(): level for level in levels[:_MAX_EXAMINED_LEVELS]}
    strings = [text for text in level_by_string if text and text.lower() not in _MISSING_CODES]
    dates = [text for text in strings if _DATE.fullmatch(text)]
    if 2 * len(dates) > len(strings):
        return (
            f"contains dates stored as strings, such as {dates[0]!r}. For a trend, parse them with "
            "pd.to_datetime and their format=, and count the days from a fixed date."
        )
    numbers = {text for text in strings if _FORMATTED_NUMBER.fullmatch(text)}
    measurements = {text for text in strings if _NUMBER_WITH_UNIT.fullmatch(text)}
    if len(measurements) > _MAX_LEVELS_WITH_UNITS:
        numbers |= measurements
    if 2 * len(numbers) <= len(strings):
        return describe_missing_codes(levels)
    defect = "contains numbers stored as strings"
    formatted = [text for text in strings if text in numbers and not _FLOAT_LITERAL.fullmatch(text)]
    if formatted:
        return (
            f"{defect}, such as {formatted[0]!r}. Write them with a decimal point, a leading - if "
            "negative, and no symbols, units or thousands separators. Then use pd.to_numeric. "
            "pd.read_csv takes thousands= and decimal=."
        )
    if non_numbers := [level for text, level in level_by_string.items() if text not in numbers]:
        return (
            f"{defect}, because of {format_items(non_numbers)}. If that denotes a missing value, "
            f"use pd.to_numeric(column.replace({non_numbers[:8]!r}, None))."
        )
    return f"{defect}, such as {level_by_string[strings[0]]!r}. Convert it with pd.to_numeric."


def require_exact_identifiers(levels: Column, name: str) -> None:
    """Raise for identifiers stored as floats that are too large to represent every integer."""
    if levels.dtype.kind != "f":
        return
    floats = np.asarray(levels, dtype=float)
    if (is_inexact := np.abs(floats) >= _MAX_EXACT_INTEGER).any():
        raise InputError(
            f"{name} contains floats too large to distinguish consecutive integers, such as "
            f"{floats[is_inexact][0]:.17g}, so distinct identifiers may have been merged. Read the "
            "column again as strings, or with dtype='Int64'."
        )


def is_normalized_ascii(levels: list[Any]) -> bool:
    """Return whether the levels can skip the checks for blanks, codes and near-duplicates.

    They can if all are non-empty ASCII strings in one case, without surrounding whitespace or a
    trailing period, and none is a missing-value code.
    """
    try:
        joined = "\0".join(levels)
    except TypeError:
        return False
    if not _MISSING_CODES.isdisjoint(levels):
        return False
    if not joined.isascii() or ".\0" in joined or joined.endswith("."):
        return False
    is_single_case = joined == joined.lower() or joined == joined.upper()
    return is_single_case and all(levels) and list(map(str.strip, levels)) == levels


def reject_near_duplicate_levels(levels: list[Any], name: str, override_hint: str) -> None:
    """Raise if two levels differ only in case, whitespace, a trailing period, encoding or type."""
    if not any(isinstance(level, str) for level in levels):
        return
    is_all_strings = all(isinstance(level, str) for level in levels)
    strings = levels if is_all_strings else [str(level).removesuffix(".0") for level in levels]
    keys = [unicodedata.normalize("NFKC", text).casefold().strip().rstrip(".") for text in strings]
    if len(set(keys)) == len(keys):
        return
    levels_by_key = defaultdict(list)
    for key, level in zip(keys, levels, strict=True):
        levels_by_key[key].append(level)
    duplicates = next(spellings for spellings in levels_by_key.values() if len(spellings) > 1)
    merge_code = ".str.normalize('NFKC').str.casefold().str.strip().str.rstrip('.')"
    if not is_all_strings:
        merge_code = ".map(lambda v: str(v).removesuffix('.0'), na_action='ignore')" + merge_code
    raise InputError(
        f"{name} has the near-duplicate levels {format_items(duplicates)}. If they denote the same "
        f"level, merge them with {merge_code}. If not, {override_hint}."
    )
