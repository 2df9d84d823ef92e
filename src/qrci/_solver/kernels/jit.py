"""The decorators that compile kernels with numba."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np

# Reassociation lets sums be vectorised. The flags that assume finite values are omitted.
_njit = partial(
    numba.njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"}
)

# Literal and unsigned integers are distinct numba types, and each would recompile a callee.
as_index = cast(Callable[[Any], int], np.int64)


# numba's cache is invalidated by a change in a kernel's file, not in a callee's, and persists
# across upgrades. Its key is the qualified name, so each name includes a digest of all these files.
_DIRECTORY = Path(__file__).parent
_SOURCES = [
    *_DIRECTORY.glob("*.py"),
    *(_DIRECTORY.parent / name for name in ("status.py", "tie_break.py")),
]
_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_SOURCES)))).hexdigest()[:12]


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile on first use, and cache on disk if numba finds a writable directory."""
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return cast(F, _njit(function, cache=True))
    except RuntimeError:
        return cast(F, _njit(function))


def compile_inline[F: Callable[..., Any]](function: F) -> F:
    """Inline into the calling kernels, without a Python entry point.

    Inlining avoids reference counting on each array argument, a fifth of a small refit's
    time. Omitting the wrappers shortens the first compilation.
    """
    return cast(
        F, _njit(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    )
