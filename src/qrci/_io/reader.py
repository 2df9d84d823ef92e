"""Reading a saved file of any released version."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qrci._io.fit_codec import decode_fit
from qrci._io.schema import FORMAT, VERSION, Record, SavedFit, migrate_record
from qrci._typing import FilePath
from qrci._validation import format_items
from qrci.errors import FormatError, InputError

# What decoding raises when a value has the wrong type, shape or content.
_DECODING_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    NotImplementedError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)


def read_fit(path: FilePath, functions: Mapping[str, Callable[..., Any]]) -> SavedFit:
    """Return a file's content, with the caller's ``functions`` for its formula."""
    name = repr(os.fspath(path))
    record = _parse_record(Path(path).expanduser().read_bytes(), name)
    try:
        fit = decode_fit(migrate_record(record), functions)
    except FormatError as error:
        raise FormatError(f"Cannot load {name}. {str(error).rstrip('.')}.") from None
    except InputError:
        raise
    except _DECODING_ERRORS as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"{name} is damaged: {cause}.") from error
    if unused := set(functions).difference(record["encoder"].get("functions", ())):
        raise InputError(
            f"The formula calls no user-defined function named {format_items(unused)}."
        )
    return fit


def _parse_record(data: bytes, name: str) -> Record:
    """Return the JSON object, if it is complete, in this format and not from a later version."""
    try:
        record = json.loads(data)
    except (ValueError, RecursionError) as error:
        prefix = f'{{"format": "{FORMAT}"'.encode()
        if prefix.startswith(data[: len(prefix)]):
            raise FormatError(f"{name} is truncated or damaged: {error}.") from None
        raise FormatError(f"{name} is not a saved qrci model: it is not JSON ({error}).") from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise FormatError(f'{name} is not a saved qrci model: it has no "format": "{FORMAT}".')
    if type(version := record.get("version")) is not int or version < 1:
        raise FormatError(f"{name} is damaged: its version is {version!r}.")
    if version > VERSION:
        raise FormatError(
            f"{name} has format {version}, from a newer qrci; this one reads up to {VERSION}. "
            "Upgrade qrci."
        )
    return record
