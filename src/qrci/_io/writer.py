"""Writing a saved file."""

import json
import os
import shutil
import uuid
from operator import attrgetter
from pathlib import Path

from qrci._io.fit_codec import encode_fit
from qrci._io.schema import SavedFit
from qrci._typing import FilePath


def write_fit(path: FilePath, fit: SavedFit) -> None:
    """Write one JSON object, with a line for each key."""
    lines = (
        f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}"
        for key, value in encode_fit(fit).items()
    )
    text = "{" + ",\n".join(lines) + "}\n"
    _write_file(Path(path).expanduser().resolve(), text.encode("ascii"))


def _write_file(target: Path, data: bytes) -> None:
    """Write a temporary file and rename it to ``target``, so that a failure leaves that intact.

    Renaming would change the owner or group of another user's file, and detach a hard link. Such a
    file is overwritten in place, once the temporary file has shown that ``data`` fits on the disk.
    """
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"There is no directory {str(target.parent)!r} to save {target.name!r} in."
        )
    if exists := target.exists():
        if not target.is_file():
            raise OSError(f"Cannot save to {str(target)!r}: it is not a regular file.")
        # Renaming ignores the file's permissions; opening it checks them.
        os.close(os.open(target, os.O_WRONLY))
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if exists:
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        get_ownership = attrgetter("st_uid", "st_gid", "st_nlink")
        if exists and get_ownership(target.stat()) != get_ownership(temporary.stat()):
            temporary.unlink()
            target.write_bytes(data)
        else:
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
