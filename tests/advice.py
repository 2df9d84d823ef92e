"""Helpers for tests that extract the advice from an error or warning message and apply it."""

import re
import warnings

import pytest

from qrci import errors


def capture_error_message(function, *args, **options):
    """Return the message of the first error or warning."""
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises((errors.QrciError, Warning)) as exc_info,
    ):
        function(*args, **options)
    return str(exc_info.value)


def extract_advice(pattern, function, *args, **options):
    """Assert that the message matches ``pattern``, and return the last group or the match."""
    message = capture_error_message(function, *args, **options)
    match = re.search(pattern, message)
    assert match, message
    return match[match.lastindex or 0]
