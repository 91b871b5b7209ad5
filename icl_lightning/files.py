"""Writing a file so that it is either whole or untouched."""

import os
from collections.abc import Iterable
from pathlib import Path

from icl_lightning.errors import RunFailed


def write_atomically(path: Path, content: str | Iterable[bytes | memoryview]) -> None:
    """Write text, or pieces of bytes, beside `path`, then rename the file over it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # Left by a kill. It could also be a link, in a folder from someone else.
        try:
            with partial.open("xb") as file:
                file.writelines([content.encode()] if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise RunFailed(f"Could not write {path}: {error.strerror}. What was saved before is unchanged.") from error
