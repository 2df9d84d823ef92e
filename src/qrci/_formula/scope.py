"""The caller's scope, in which a formula looks up the names that are not columns."""

from collections import ChainMap
from collections.abc import Mapping
from types import FrameType, LazyImportType
from typing import Any

from qrci.errors import InputError


def get_frame_scope(frame: FrameType) -> Mapping[str, Any]:
    """Return the local and global variables that are visible in ``frame``.

    A comprehension or a lambda has a separate frame, so the enclosing frames' locals are added.
    """
    scopes = [frame.f_locals]
    code, outer_frame = frame.f_code, frame.f_back
    while outer_frame and code.co_name.startswith("<") and code.co_name != "<module>":
        if any(constant is code for constant in outer_frame.f_code.co_consts):
            scopes.append(outer_frame.f_locals)
            code = outer_frame.f_code
        outer_frame = outer_frame.f_back
    return ChainMap(*scopes, frame.f_globals)


def resolve_name(scope: Mapping[str, Any], name: str) -> Any:
    """Return the value of ``name``, or None. A dict lookup does not run a ``lazy import``."""
    value = scope.get(name)
    try:
        return value.resolve() if isinstance(value, LazyImportType) else value
    except ImportError as error:
        raise InputError(f"The lazy import of {name!r} failed: {error}") from error
